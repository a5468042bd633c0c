"""PyTorch tensors. A call goes straight to C, through autograd, or through an operator."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, empty_like
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _autograd, _batching, _binding, _duals, _flops, _kernels, _library, _operators  # noqa: F401
from ._explain import explain_both_passes
from ._frameworks import Fields
from ._kernels import DIFFERENTIABLE, allocate, new_lse, new_output
from ._options import with_current_options
from ._seed import draw_seed

PLAIN, TRACKED, TRACED = 0, 1, 2
MANY_QUERIES = 128  # with fewer, a call is bound by memory
_NUMBERS = ("scale", "softcap", "dropout")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
is_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_in_transform = torch._C._are_functorch_transforms_active


def route_for(values: Collection[Any]) -> int:
    """TRACKED if a gradient is needed; TRACED if something must see the call as an operator."""
    if is_compiling():
        return TRACED
    if _dispatch_modes():
        _flops.inform_counters()
        return TRACED
    if _in_transform() or is_tracing() or forward_ad._current_level >= 0:
        return TRACED
    if _duals.were_compiled and _duals.is_in_forward_mode(*values):
        return TRACED
    route, tracks = PLAIN, torch.is_grad_enabled()
    for x in values:
        if type(x) in _PLAIN_TYPES:
            if x.is_neg():
                return TRACED
            if tracks and x.requires_grad:
                route, tracks = TRACKED, False
        elif x is not None and type(x) is not int and isinstance(x, Tensor):
            return TRACED
    return route


def is_autocasting(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") and not x.is_meta


def autocast(first: Tensor, *others: Tensor | None) -> list[Any]:
    dtype = torch.get_autocast_dtype(first.device.type)
    return [
        x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in (first, *others)
    ]


def is_tracked(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _has_derivative(name: str, x: Any) -> bool:
    """Whether it requires a gradient under any transform. A tangent is refused here."""
    if not isinstance(x, Tensor) or is_compiling():
        return is_tracked(x)
    if forward_ad.unpack_dual(x).tangent is not None:
        _autograd.refuse_tangent(name)
    if is_tracked(x) or not _functorch.is_functorch_wrapped_tensor(x):
        return is_tracked(x)
    if forward_ad._current_level >= 0:  # an outer transform's tangent cannot be seen from here
        _autograd.refuse_tangent(name)
    return _has_derivative(name, _functorch.get_unwrapped(x))


def plain_number(name: str, value: Any) -> Any:
    """A tensor's value as it is now. Reading it must not cut it off from its gradient."""
    if _has_derivative(name, value):
        raise TypeError(f"{name} requires a gradient; expected a number, as rapt has none for it")
    return float(value) if isinstance(value, Tensor) else value


def _backward(
    fields: Fields, token_major: bool, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]
) -> Any:
    """`_kernels.backward`, through its operator if something must see that."""
    indirect = (
        torch.is_grad_enabled()
        or route_for((fields["q"], d_out, d_lse))
        or _functorch.is_legacy_batchedtensor(d_out)
        or (d_lse is not None and _functorch.is_legacy_batchedtensor(d_lse))
    )
    return (_operators if indirect else _kernels).backward(
        fields, token_major, d_out, d_lse, wanted
    )


class _Attention(torch.autograd.Function):
    """The same as the operator, at a third of its cost."""

    @staticmethod
    def forward(ctx: Any, fields: Fields, token_major: bool, wide: bool, *_: Tensor | None) -> Any:
        results = _kernels.forward(fields, token_major, wide)
        _autograd.save_call(ctx, fields, token_major, results)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
        wanted = list(ctx.needs_input_grad[3:])
        return None, None, None, *_autograd.differentiate(ctx, d_out, d_lse, wanted, _backward)


_apply_attention = _autograd.direct_apply(_Attention)


def is_sharded(x: Any) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return type(x).__name__ == "DTensor"


def _refuse_missing_gradients(fields: Fields) -> None:
    tracked = [name for name in _autograd.TRACKABLE if is_tracked(fields.get(name))]
    _autograd.refuse_missing_derivatives(fields, tracked)


def _attend_indirectly(
    fields: Fields, token_major: bool, route: int, wide: bool
) -> tuple[Tensor, Tensor]:
    given = fields.pop("out", None)
    for name in _NUMBERS:
        if name in fields and type(fields[name]) is not float:
            fields[name] = plain_number(name, fields[name])
    if (
        "alibi" in fields
        or "tree_mask" in fields
        or "indices" in fields
        or fields["k"].dtype.itemsize == 1
    ):
        _refuse_missing_gradients(fields)
    if given is not None and any(map(is_tracked, (given, *map(fields.get, DIFFERENTIABLE)))):
        raise ValueError("out is given, and a gradient is required; expected one of the two")
    wide = wide or (given is not None and given.dtype == torch.float32)
    if route == TRACKED:
        out, lse, _ = _apply_attention(fields, token_major, wide, *map(fields.get, DIFFERENTIABLE))
    elif is_sharded(fields["q"]):
        from . import _sharded

        out, lse = _sharded.attend(attend, fields, token_major, wide)
    else:
        out, lse, _ = _operators.forward(fields, token_major, wide)
    return out if given is None else given.copy_(out), lse


def attend(
    fields: Fields, token_major: bool, return_lse: bool, wide: bool = False
) -> tuple[Tensor, Any]:
    """May change `fields`. With `wide` the output is float32."""
    q, fields = fields["q"], with_current_options(fields)
    if fields.get("dropout") and "seed_offset" not in fields:
        fields["seed_offset"] = draw_seed(q.device)
    if route := TRACED if q.is_meta else route_for(fields.values()):
        return _attend_indirectly(fields, token_major, route, wide)
    if "out" in fields:
        torch.autograd.graph.increment_version(fields["out"])
    else:
        fields["out"] = new_output(q, fields["v"], torch.float32 if wide else None)
    if return_lse:
        fields["lse"] = new_lse(q, token_major)
    _library.attention(fields, token_major, allocate)
    return fields["out"], fields.get("lse")


def attend_quickly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: int,
    scale: Any,
    gqa: bool,
    declines: Callable[..., bool] | None = None,
) -> Tensor | None:
    """A short cut for the commonest eager calls. Returns None for any other, valid or not.

    The caller has ruled out compilation, tracing and autocast. It is asked whether it `declines` a
    call with MANY_QUERIES.
    """
    if (
        not type(q) is type(k) is type(v) is Tensor
        or ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
        or q.is_neg()
        or k.is_neg()
        or v.is_neg()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _in_transform()
        or not len(q_shape := q.shape) == len(k_shape := k.shape) == 4
        or q.dtype is not k.dtype
        or not (gqa or q_shape[1] == k_shape[1])
        or (q_shape[2] >= MANY_QUERIES and declines and declines(q, k, mask))
    ):
        return None
    fields: Fields = {"q": q, "k": k, "v": v}
    if mask is not None:
        if type(mask) is not Tensor or mask.requires_grad or mask.is_neg():
            return None
        fields["mask" if mask.dtype is torch.bool else "bias"] = mask
    if scale is not None:
        if type(scale) is not float:
            return None
        fields["scale"] = scale
    if causal:
        fields["causal"] = causal
    try:
        out = fields["out"] = empty_like(q)
        _binding.attention(with_current_options(fields), False, allocate)
    except (ValueError, BufferError, RuntimeError):  # the general way broadcasts, or raises again
        return None
    return out


def explain(fields: Fields, token_major: bool) -> tuple[str, str, int, str]:
    fields = with_current_options(fields)
    wanted = [is_tracked(fields.get(name)) for name in DIFFERENTIABLE]
    if any(wanted) and "out" not in fields:  # which rules out a gradient
        _refuse_missing_gradients(fields)
        return explain_both_passes(fields, token_major, wanted)
    return _library.explain({"out": new_output(fields["q"], fields["v"]), **fields}, token_major)


def merge(
    outs: list[Tensor], lses: list[Tensor], token_major: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    way = _operators if route_for(outs + lses) or outs[0].is_meta else _kernels
    results: tuple[Tensor, Tensor] = way.merge(outs, lses, token_major, wide)
    return results


def append(fields: Fields, token_major: bool) -> tuple[Tensor | None, Tensor | None]:
    if route_for(fields.values()) or fields["k_cache"].is_meta:
        for name, x in fields.items():
            if _has_derivative(name, x):
                raise NotImplementedError(f"{name} requires a gradient; a cache update has none")
        results = _operators.append(
            token_major, *[fields.get(name) for name in _operators.CACHE_FIELDS]
        )
    else:
        results = _kernels.append(fields, token_major)
        torch.autograd.graph.increment_version([fields["k_cache"], fields["v_cache"]])
    return None if fields["k_lengths"] is None else results[0], results[1]
