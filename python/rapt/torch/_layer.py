"""PyTorch's MultiheadAttention."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._jit_internal import is_scripting
from torch.compiler import is_compiling
from torch.nn.functional import dropout, linear, pad

from .. import _binding
from .._autograd import direct_apply
from .._frameworks import TOP_LEFT, Fields
from .._options import with_current_options
from .._tensors import (
    PLAIN,
    TRACED,
    attend,
    autocast,
    is_any_autocast_enabled,
    is_autocasting,
    route_for,
)
from ._weights import attention_weights

_Model = TypeVar("_Model", bound=nn.Module)
_SMALL = 4096  # features in one sequence, up to which one C call beats separate steps


def _project(layer: Fields) -> list[Tensor]:
    """Q, K and V as views of (batch, length, heads, width)."""
    inputs, weight, bias = (
        [layer[name] for name in ("query", "key", "value")],
        layer["q_weight"],
        layer["q_bias"],
    )
    if "k_weight" not in layer and inputs[0] is inputs[1] and inputs[1] is inputs[2]:
        return list(
            linear(inputs[0], weight, bias).unflatten(-1, (3, layer["heads"], -1)).unbind(2)
        )
    weights = (
        (weight, layer["k_weight"], layer["v_weight"]) if "k_weight" in layer else weight.chunk(3)
    )
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return [
        linear(*part).unflatten(-1, (layer["heads"], -1))
        for part in zip(inputs, weights, biases, strict=True)
    ]


def _project_out(layer: Fields, attended: Tensor) -> Tensor:
    return linear(attended.flatten(2), layer["out_weight"], layer["out_bias"])


def _run_small(layer: Fields, masks: Fields) -> Tensor | None:
    out = torch.empty_like(layer["query"], memory_format=torch.contiguous_format)
    return out if _binding.small_layer({**layer, "out": out}, masks) else None


def _run_in_steps(layer: Fields, masks: Fields) -> Tensor:
    q, k, v = _project(layer)
    return _project_out(layer, attend({"q": q, "k": k, "v": v, **masks}, True, False)[0])


class _SmallLayer(torch.autograd.Function):
    """Its backward pass runs the layer again, in steps."""

    @staticmethod
    def forward(ctx: Any, layer: Fields, masks: Fields, *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.call = layer, masks, tensors
        out = _run_small(layer, masks)
        return _run_in_steps(layer, masks) if out is None else out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        (*call, tensors), needs = ctx.call, ctx.needs_input_grad[2:]
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            views = {  # they keep apart inputs that were computed from each other
                id(given): x.view_as(x)
                for given, x, needed in zip(tensors, ctx.saved_tensors, needs, strict=True)
                if needed
            }
            layer, masks = ({name: views.get(id(x), x) for name, x in one.items()} for one in call)
            out = _run_in_steps(layer, masks)
        gradients = torch.autograd.grad(out, list(views.values()), d_out, create_graph=again)
        found = dict(zip(views, gradients, strict=True))
        return None, None, *(found.pop(id(x), None) for x in tensors)  # once, if it is given twice


_apply_small_layer = direct_apply(_SmallLayer)


def _try_in_one_call(layer: Fields, masks: Fields) -> Tensor | None:
    tensors = list(layer.values())
    query = tensors[1]
    del tensors[: 3 if query is tensors[2] is tensors[3] else 1]  # the heads, and repeats
    if masks:
        tensors += masks.get("mask"), masks.get("bias")
    route = route_for(tensors)
    if route == TRACED or query.is_meta or (is_any_autocast_enabled() and is_autocasting(query)):
        return None
    masks = with_current_options(masks)
    if route == PLAIN:
        return _run_small(layer, masks)
    out: Tensor = _apply_small_layer(layer, masks, *tensors)
    return out


def _add_mask(masks: Fields, name: str, mask: Tensor, query: Tensor) -> None:
    if mask.dtype == torch.bool:
        masks["mask"] = masks["mask"] & ~mask if "mask" in masks else ~mask
    elif mask.is_floating_point():
        mask = mask if mask.dtype in (query.dtype, torch.float32) else mask.to(query.dtype)
        masks["bias"] = masks["bias"] + mask if "bias" in masks else mask
    else:
        raise ValueError(f"{name} has dtype {mask.dtype}; expected bool or a float")


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its constructor, call and state dict.

    A query that sees no key gets zeros, not NaN. `is_causal` needs no `attn_mask`.
    """

    def _masks(
        self, query: Tensor, key: Tensor, padding: Tensor | None, mask: Tensor | None, causal: bool
    ) -> Fields:
        masks: Fields = {}
        (batch, queries, _), keys = query.shape, key.shape[1]
        if mask is not None:
            shapes = ((queries, keys), (batch * self.num_heads, queries, keys))
            if tuple(mask.shape) != shapes[mask.ndim != 2]:
                raise ValueError(
                    f"attn_mask has shape {tuple(mask.shape)}; expected {shapes[0]} or {shapes[1]}"
                )
        if causal and self.bias_k is None and not self.add_zero_attn:
            masks["causal"] = TOP_LEFT
        elif mask is not None:
            _add_mask(
                masks,
                "attn_mask",
                mask if mask.ndim == 2 else mask.unflatten(0, (batch, -1)),
                query,
            )
        elif causal:
            masks["mask"] = query.new_ones((queries, keys), dtype=torch.bool).tril()
        if padding is not None:
            if tuple(padding.shape) != (batch, keys):
                raise ValueError(
                    f"key_padding_mask has shape {tuple(padding.shape)}; expected {(batch, keys)}"
                )
            _add_mask(masks, "key_padding_mask", padding[:, None, None], query)
        return masks

    def _layer(self, query: Tensor, key: Tensor, value: Tensor) -> Fields:
        """The fields of the C call. Q's bias holds all three, as may its weight."""
        out_proj: Any = self._modules["out_proj"]
        own, outs = self._parameters, out_proj._parameters
        try:  # several times as fast as attributes, which only parametrised modules need
            weight, bias = own["in_proj_weight"], own["in_proj_bias"]
            out_weight, out_bias = outs["weight"], outs["bias"]
        except KeyError:
            weight, bias = self.in_proj_weight, self.in_proj_bias
            out_weight, out_bias = out_proj.weight, out_proj.bias
        layer = {
            "heads": self.num_heads,
            "query": query,
            "key": key,
            "value": value,
            "q_weight": weight,
            "q_bias": bias,
            "out_weight": out_weight,
            "out_bias": out_bias,
        }
        if weight is None:
            layer.update(
                q_weight=self.q_proj_weight,
                k_weight=self.k_proj_weight,
                v_weight=self.v_proj_weight,
            )
        return layer

    def _with_extra_keys(self, x: Tensor, extra: Tensor | None) -> Tensor:
        if extra is not None:
            x = torch.cat(
                [x, extra.to(x.dtype).view(1, 1, *x.shape[2:]).expand(len(x), -1, -1, -1)], 1
            )
        return pad(x, (0, 0, 0, 0, 0, 1)) if self.add_zero_attn else x

    def _run_generally(
        self, layer: Fields, masks: Fields, need_weights: bool
    ) -> tuple[Tensor, Any]:
        q, k, v = _project(layer)
        if extra := (self.bias_k is not None) + self.add_zero_attn:
            k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
            masks = {name: pad(x, (0, extra), value=name == "mask") for name, x in masks.items()}
        if "bias" in masks and is_autocasting(q):
            masks["bias"] = autocast(masks["bias"])[0]
        rate = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            weights = attention_weights(q.transpose(1, 2), k.transpose(1, 2), masks).to(q.dtype)
        if weights is not None and rate:  # the caller must see the weights that were used
            weights = dropout(weights, rate)
            return _project_out(layer, (weights @ v.transpose(1, 2)).transpose(1, 2)), weights
        return _project_out(
            layer, attend({"q": q, "k": k, "v": v, "dropout": rate, **masks}, True, False)[0]
        ), weights

    def _run(
        self, query: Tensor, key: Tensor, value: Tensor, masks: Fields, need_weights: bool
    ) -> tuple[Tensor, Any]:
        _, longest, features = query.shape
        given = features, features, features
        if key is not query or value is not query:
            longest, given = max(longest, key.shape[1]), (features, key.shape[2], value.shape[2])
        if given != (self.embed_dim, self.kdim, self.vdim):
            raise ValueError(
                f"query, key and value have {given[0]}, {given[1]} and {given[2]} features; "
                f"expected {self.embed_dim}, {self.kdim} and {self.vdim}"
            )
        layer = self._layer(query, key, value)
        plain = not (
            need_weights
            or self.add_zero_attn
            or self.bias_k is not None
            or (self.training and self.dropout)
        )
        out = None
        if plain and not is_compiling() and longest * features <= _SMALL:
            out = _try_in_one_call(layer, masks)
        return self._run_generally(layer, masks, need_weights) if out is None else (out, None)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_scripting():  # TorchScript compiles this branch alone
            results = torch.ops.rapt.layer(
                [
                    self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight,
                    self.in_proj_bias, self.bias_k, self.bias_v,
                ],
                self.out_proj.weight, self.out_proj.bias,
                self.num_heads, self.embed_dim, self.kdim, self.vdim,
                self.dropout if self.training else 0.0, self.add_zero_attn, self.batch_first,
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights,
                is_causal,
            )  # fmt: skip
            return results[0], results[1] if need_weights else None
        rank, is_self = query.ndim, query is key is value
        if rank not in (2, 3) or not (is_self or key.ndim == value.ndim == rank):
            raise ValueError(
                f"query, key and value have ranks {(rank, key.ndim, value.ndim)}; "
                "expected all 2 or all 3"
            )
        if rank == 2 or not self.batch_first:
            query, key, value = (
                x[None] if rank == 2 else x.transpose(0, 1) for x in (query, key, value)
            )
            if is_self:
                key = value = query
            if rank == 2 and key_padding_mask is not None:
                key_padding_mask = key_padding_mask[None]
        unmasked = key_padding_mask is None and attn_mask is None and not is_causal
        masks = {} if unmasked else self._masks(query, key, key_padding_mask, attn_mask, is_causal)
        out, weights = self._run(query, key, value, masks, need_weights)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if rank == 2:
            return out[0], None if weights is None else weights[0]
        return out if self.batch_first else out.transpose(0, 1).contiguous(), weights


def convert(model: _Model) -> _Model:
    """Turn every `nn.MultiheadAttention` of a model, or the model itself, into rapt's, in place.

    Subclasses are left alone. Encoders stop using PyTorch's fused path, which would bypass it.
    """
    for module in model.modules():
        if type(module) is nn.MultiheadAttention:
            module.__class__ = MultiheadAttention
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model
