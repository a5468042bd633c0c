"""PyTorch tensors. A call goes straight to C, through autograd, or through an operator."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _binding, _kernels, _operators
from ._frameworks import Fields
from ._kernels import DIFFERENTIABLE, allocate, new_lse, new_output
from ._options import has_options, with_current_options

PLAIN, TRACKED, TRACED = 0, 1, 2
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_in_transform = torch._C._are_functorch_transforms_active


def route_for(values: Iterable[Any]) -> int:
    """TRACKED if a gradient is needed; TRACED if something must see the call as an operator."""
    if is_compiling():
        return TRACED
    if forward_ad._current_level >= 0:
        values = list(values)
        if any(
            isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values
        ):
            raise NotImplementedError("rapt does not support forward-mode derivatives")
    if _dispatch_modes() or _in_transform() or _is_tracing():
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
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def autocast(first: Tensor, *others: Tensor | None) -> list[Any]:
    dtype = torch.get_autocast_dtype(first.device.type)
    return [
        x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in (first, *others)
    ]


def _is_tracked(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


class _Attention(torch.autograd.Function):
    """The same as the operator, at a third of its cost."""

    @staticmethod
    def forward(ctx: Any, fields: Fields, token_major: bool, wide: bool, *_: Tensor | None) -> Any:
        results = _kernels.forward(fields, token_major, wide)
        _operators.save_call(ctx, fields, token_major, results)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
        direct = not torch.is_grad_enabled() and route_for((d_out, d_lse)) == PLAIN
        return (
            None,
            None,
            None,
            *_operators.differentiate(ctx, d_out, d_lse, list(ctx.needs_input_grad[3:]), direct),
        )


def _without_pages(fields: Fields, token_major: bool) -> Fields:
    """Gathers the pages, so that autograd sums the gradients of those that are shared."""
    pages = fields["pages"].clamp(0, len(fields["k"]) - 1)  # unused entries may hold anything
    k, v = (
        x[pages].flatten(1, 2) if token_major else x[pages].transpose(1, 2).flatten(2, 3)
        for x in (fields["k"], fields["v"])
    )
    return {**fields, "k": k, "v": v, "pages": None}


def _attend_indirectly(
    fields: Fields, token_major: bool, route: int, wide: bool
) -> tuple[Tensor, Tensor]:
    given = fields.get("out")
    tracked = any(_is_tracked(fields.get(name)) for name in DIFFERENTIABLE)
    if _is_tracked(fields.get("alibi")):
        raise NotImplementedError("alibi requires a gradient; rapt has none for the slopes")
    if given is not None and (tracked or _is_tracked(given)):
        raise ValueError("out is given, and a gradient is required; expected one of the two")
    if tracked and fields.get("pages") is not None:
        fields = _without_pages(fields, token_major)
    wide = wide or (given is not None and given.dtype == torch.float32)
    if route == TRACKED:
        out, lse, _ = _Attention.apply(fields, token_major, wide, *map(fields.get, DIFFERENTIABLE))
    else:
        out, lse, _ = _operators.attention(
            token_major, wide, *[fields.get(name) for name in _operators.FIELDS]
        )
    return out if given is None else given.copy_(out), lse


def attend(
    fields: Fields, token_major: bool, return_lse: bool, wide: bool = False
) -> tuple[Tensor, Any]:
    """May change `fields`. With `wide` the output is float32."""
    fields = with_current_options(fields)
    q = fields["q"]
    if fields.get("dropout") and "seed_offset" not in fields:
        fields["seed_offset"] = torch.randint(2**62, (1,), device=q.device)
    if route := route_for(fields.values()):
        return _attend_indirectly(fields, token_major, route, wide)
    if "out" in fields:
        torch.autograd.graph.increment_version(fields["out"])
    else:
        fields["out"] = new_output(q, fields["v"], torch.float32 if wide else None)
    if return_lse:
        fields["lse"] = new_lse(q, token_major)
    _binding.attention(fields, token_major, allocate)
    return fields["out"], fields.get("lse")


def attend_quickly(
    q: Tensor, k: Tensor, v: Tensor, causal: int | None, scale: float | None, gqa: bool
) -> Tensor | None:
    """A short cut for the commonest eager call. Returns None for any other, valid or not."""
    if (
        is_compiling()
        or not type(q) is type(k) is type(v) is Tensor
        or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
        or q.is_neg()
        or k.is_neg()
        or v.is_neg()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _in_transform()
        or _is_tracing()
        or is_any_autocast_enabled()
        or has_options()
        or not q.ndim == k.ndim == 4
        or q.dtype is not k.dtype
        or not (gqa or q.size(1) == k.size(1))
    ):
        return None
    out = torch.empty_like(q)
    try:
        _binding.attention(
            {"q": q, "k": k, "v": v, "out": out, "causal": causal, "scale": scale}, False, allocate
        )
    except (ValueError, BufferError, RuntimeError):  # the general way broadcasts, or raises again
        return None
    return out


def explain(fields: Fields, token_major: bool) -> tuple[str, str, int, str]:
    return _binding.explain(
        {"out": new_output(fields["q"], fields["v"]), **with_current_options(fields)}, token_major
    )


def merge(
    outs: list[Tensor], lses: list[Tensor], token_major: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    return (_operators.merge if route_for(outs + lses) else _kernels.merge)(
        outs, lses, token_major, wide
    )


def append(fields: Fields, token_major: bool) -> tuple[Tensor, Tensor | None]:
    for name, x in fields.items():
        if _is_tracked(x):
            raise NotImplementedError(f"{name} requires a gradient; a cache update has none")
    if route_for(fields.values()):
        results = _operators.append(
            token_major, *[fields[name] for name in _operators.CACHE_FIELDS]
        )
    else:
        results = _kernels.append(fields, token_major)
        torch.autograd.graph.increment_version([fields["k_cache"], fields["v_cache"]])
    return results[0], results[1]
