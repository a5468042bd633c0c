"""PyTorch's scaled_dot_product_attention."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.attention.bias import CausalBias, CausalVariant

from .._frameworks import BOTTOM_RIGHT, TOP_LEFT, Fields
from .._tensors import (
    attend,
    attend_quickly,
    autocast,
    is_any_autocast_enabled,
    is_autocasting,
    is_tracing,
)
from ._jagged import attend_jagged, fault_of_nested


class ArgumentValueError(ValueError, RuntimeError):
    """PyTorch's function raises RuntimeError where rapt's others raise ValueError."""


class ArgumentTypeError(TypeError, RuntimeError):
    """Likewise."""


class ArgumentBufferError(BufferError, RuntimeError):
    """Likewise, for a tensor that has no strides, such as a sparse one."""


def _attend(fields: Fields) -> Tensor:
    return attend(fields, False, False)[0]


def _share_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Give key and value one head count. Only counts that differ and exceed 1 need a copy."""
    if min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError("enable_gqa is True; expected query, key and value of rank 3 or more")
    for name, x in (("key", key), ("value", value)):
        if x.shape[-3] != query.shape[-3] and (not x.shape[-3] or query.shape[-3] % x.shape[-3]):
            raise ValueError(
                f"{name} has {x.shape[-3]} heads; expected a divisor of query's {query.shape[-3]}"
            )
    if key.shape[-3] == value.shape[-3]:
        return key, value
    heads = math.lcm(key.shape[-3], value.shape[-3])
    key, value = (
        x if x.shape[-3] in (1, heads) else x.repeat_interleave(heads // x.shape[-3], -3)
        for x in (key, value)
    )
    return key, value


def _broadcast(query: Tensor, key: Tensor, value: Tensor, gqa: bool) -> list[Tensor]:
    """Expand all three to the same dimensions before the heads, and key and value in those too."""
    shapes = [tuple(x.shape) for x in (query, key, value)]
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError(f"query, key and value have shapes {shapes}; expected rank 2 or more")
    if gqa:
        key, value = _share_heads(query, key, value)
    try:
        kv_lead = torch.broadcast_shapes(key.shape[:-2], value.shape[:-2], (1, 1))
        lead = torch.broadcast_shapes(query.shape[:-2], (*kv_lead[:-1], 1) if gqa else kv_lead)
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {shapes}; expected leading dimensions that "
            "broadcast, or enable_gqa=True for shared heads"
        ) from None
    return [
        query.expand(*lead, -1, -1),
        *(x.expand(*lead[:-1], kv_lead[-1], -1, -1) for x in (key, value)),
    ]


def _batch_dimensions_merge(x: Tensor) -> bool:
    return bool(x.shape[0] <= 1 or x.shape[1] <= 1 or x.stride(0) == x.stride(1) * x.shape[1])


def _attend_any_rank(tensors: dict[str, Tensor], settings: Fields) -> Tensor:
    """Ranks above 4 lose their first dimension, by a view if they can and else by a loop."""
    q = tensors["q"]
    if q.ndim == 4:
        return _attend({**tensors, **settings})
    tensors = {
        name: x[(None,) * (q.ndim - x.ndim)].expand(*q.shape[:2], *[-1] * (q.ndim - 2))
        for name, x in tensors.items()
    }
    if all(map(_batch_dimensions_merge, tensors.values())):
        merged = {name: x.flatten(0, 1) for name, x in tensors.items()}
        return torch.unflatten(_attend_any_rank(merged, settings), 0, q.shape[:2])
    axis = int(q.shape[1] < q.shape[0])
    parts = ({name: x.select(axis, i) for name, x in tensors.items()} for i in range(q.shape[axis]))
    return torch.stack([_attend_any_rank(part, settings) for part in parts], axis)


def _alignment_of(bias: CausalBias, query: Tensor, key: Tensor, is_causal: bool) -> int:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias and is_causal is True; expected one of them")
    lengths, given = (query.shape[-2], key.shape[-2]), (bias.seq_len_q, bias.seq_len_kv)
    if given != lengths:
        raise ValueError(f"attn_mask is a CausalBias for lengths {given}; expected {lengths}")
    return TOP_LEFT if bias.variant == CausalVariant.UPPER_LEFT else BOTTOM_RIGHT


def attend_generally(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Translates any call of PyTorch's function into calls of rank 4."""
    fields: Fields = {}
    if is_causal:
        fields["causal"] = TOP_LEFT
    if scale is not None:
        fields["scale"] = scale
    if dropout_p:
        fields["dropout"] = dropout_p
    if attn_mask is not None and isinstance(attn_mask, CausalBias):
        fields["causal"], attn_mask = _alignment_of(attn_mask, query, key, is_causal), None
    if is_autocasting(query):
        query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    if key.dtype != query.dtype:
        raise ValueError(f"key has dtype {key.dtype}; expected query's, {query.dtype}")
    if query.is_nested or key.is_nested or value.is_nested:
        if fault := fault_of_nested(query, key, value, attn_mask):
            raise ValueError(fault)
        return attend_jagged(query, key, value, fields, enable_gqa)
    tensors = {"q": query, "k": key, "v": value}
    q, k, v = query.shape, key.shape, value.shape
    if attn_mask is not None:
        tensors["bias" if attn_mask.is_floating_point() else "mask"] = attn_mask
    if (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    ):
        return _attend({**tensors, **fields})
    rank = max(len(q), len(k), len(v))
    if attn_mask is not None and attn_mask.ndim > rank:
        raise ValueError(f"attn_mask has rank {attn_mask.ndim}; expected at most {rank}")
    tensors["q"], tensors["k"], tensors["v"] = _broadcast(query, key, value, enable_gqa)
    out = _attend_any_rank(tensors, fields)
    return out[(0,) * (out.ndim - rank)]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    A mask and `is_causal` may be given together. `sdpa_kernel` has no effect on it. Its errors are
    RuntimeErrors, as PyTorch's are, as well as of the types that rapt raises elsewhere.
    """
    if not (dropout_p or is_compiling() or is_tracing() or is_any_autocast_enabled()):
        causal = TOP_LEFT if is_causal else 0
        out = attend_quickly(query, key, value, attn_mask, causal, scale, enable_gqa)
        if out is not None:
            return out
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    try:
        return attend_generally(*arguments, scale=scale, enable_gqa=enable_gqa)
    except ValueError as error:
        raise ArgumentValueError(*error.args) from None
    except TypeError as error:
        raise ArgumentTypeError(*error.args) from None
    except BufferError as error:
        raise ArgumentBufferError(*error.args) from None
