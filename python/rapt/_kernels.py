"""Calls the C library on plain PyTorch tensors, and makes the tensors that it writes."""

from typing import Any

import torch
from torch import Tensor

from . import _library
from ._arrays import _DTYPES
from ._frameworks import Fields, lse_shape, memory_order

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def allocate(size: int, index: int) -> tuple[int, Any]:
    memory = torch.empty(size, dtype=torch.uint8, device=index)
    return memory.data_ptr(), memory


def new_output(q: Tensor, v: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q) if dtype is None else torch.empty_like(q, dtype=dtype)
    shape = (*q.shape[:-1], v.shape[-1])
    return torch.empty_permuted(
        shape, memory_order(q.stride()), dtype=dtype or q.dtype, device=q.device
    )


def new_lse(q: Tensor, token_major: bool) -> Tensor:
    return q.new_empty(lse_shape(q, token_major), dtype=torch.float32)


def new_results(
    fields: Fields, token_major: bool, wide: bool, inference: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """out, lse and lse_rest. The last rules out some faster kernels, so inference goes without."""
    q = fields["q"]
    out = new_output(q, fields["v"], torch.float32 if wide else None)
    lse = new_lse(q, token_major)
    return out, lse, lse.new_empty(0) if inference else torch.empty_like(lse)


def with_results(fields: Fields, out: Tensor, lse: Tensor, rest: Tensor) -> Fields:
    return {**fields, "out": out, "lse": lse, "lse_rest": rest if rest.numel() else None}


def forward(
    fields: Fields, token_major: bool, wide: bool, inference: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    results = new_results(fields, token_major, wide, inference)
    _library.attention(with_results(fields, *results), token_major, allocate)
    return results


def _described(name: str, x: Any) -> Any:
    """A meta tensor as the binding takes a CPU array, with a null address."""
    if not isinstance(x, Tensor):
        return x
    if not x.is_meta:
        raise ValueError(f"{name} is on {x.device}; expected meta, where another input is")
    dtype = _DTYPES.get(str(x.dtype).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"{name} has dtype {x.dtype}; expected one of {', '.join(_DTYPES)}")
    return 0, dtype, tuple(x.shape), x.stride(), 0, 0, 0


def forward_without_data(
    fields: Fields, token_major: bool, wide: bool, inference: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Meta tensors are checked as real ones are. Fake ones may have symbolic shapes."""
    results = new_results(fields, token_major, wide, inference)
    if type(results[0]) is Tensor:
        call = {**fields, "out": results[0], "backend": None}
        _library.explain({name: _described(name, x) for name, x in call.items()}, token_major)
    return results


def new_gradients(fields: Fields, wanted: list[bool]) -> dict[str, Tensor]:
    dtype = fields["q"].dtype
    wide = torch.promote_types(dtype, torch.float32)
    return {
        f"d_{name}": torch.empty_like(
            fields[name], dtype=dtype if name in ("q", "k", "v") else wide
        )
        for name, is_wanted in zip(DIFFERENTIABLE, wanted, strict=True)
        if is_wanted
    }


def _stored(gradient: Tensor) -> Tensor:
    """Autograd may give a gradient that is lazily negated, or zeros that have no memory."""
    if gradient._is_zerotensor():
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient.resolve_neg()


def backward_inputs(fields: Fields, d_out: Tensor, d_lse: Tensor | None) -> Fields:
    return {
        "d_out": _stored(d_out.to(fields["q"].dtype)),
        "d_lse": d_lse if d_lse is None else _stored(d_lse),
        "deterministic": fields.get("deterministic")
        or torch.are_deterministic_algorithms_enabled(),
    }


def backward(
    fields: Fields, token_major: bool, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]
) -> list[Tensor]:
    """`fields` includes the forward pass's results. Returns the gradients that are wanted."""
    given, gradients = backward_inputs(fields, d_out, d_lse), new_gradients(fields, wanted)
    _library.attention_backward(fields, given | gradients, token_major, allocate)
    return list(gradients.values())


def new_tangents(fields: Fields) -> tuple[Tensor, Tensor]:
    return torch.empty_like(fields["out"]), torch.empty_like(fields["lse"])


def tangent(
    fields: Fields, token_major: bool, tangents: list[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The tangents of out and lse, which `fields` includes, from those of DIFFERENTIABLE."""
    given = {
        f"t_{name}": x.resolve_neg().to(fields[name].dtype)
        for name, x in zip(DIFFERENTIABLE, tangents, strict=True)
        if x is not None and not x._is_zerotensor()
    }
    t_out, t_lse = new_tangents(fields)
    given |= {"t_out": t_out, "t_lse": t_lse}
    _library.attention_tangent(fields, given, token_major, allocate)
    return t_out, t_lse


def new_merged(
    outs: list[Tensor], lses: list[Tensor], token_major: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(outs[-1].dtype, torch.float32) if wide else None
    return torch.empty_like(outs[-1], dtype=dtype), new_lse(outs[-1], token_major)


def merge(
    outs: list[Tensor], lses: list[Tensor], token_major: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    out, lse = new_merged(outs, lses, token_major, wide)
    _library.merge(outs, lses, {"out": out, "lse": lse}, token_major)
    return out, lse


def new_appended(fields: Fields) -> tuple[Tensor | None, Tensor | None]:
    """The new lengths and the rotated queries, or None where no old ones are given."""
    lengths, q = fields["k_lengths"], fields["q"]
    return (
        None if lengths is None else torch.empty_like(lengths),
        None if q is None else torch.empty_like(q),
    )


def append(fields: Fields, token_major: bool) -> tuple[Tensor | None, Tensor | None]:
    lengths, q = new_appended(fields)
    _library.cache_append({**fields, "new_lengths": lengths, "q_out": q}, token_major)
    return lengths, q
