"""Nested tensors of the jagged layout, which are packed sequences with their offsets."""

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets

from .._frameworks import Fields
from .._tensors import attend


def fault_of_nested(query: Any, key: Any, value: Any, attn_mask: Tensor | None) -> str | None:
    """Why a call with nested tensors cannot be served, if it cannot."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.layout != torch.jagged:
            return f"{name} has layout {x.layout}; expected three nested tensors of torch.jagged"
        if x.ndim not in (3, 4) or x._ragged_idx != x.ndim - 2 or x.ndim != query.ndim:
            found = f"rank {x.ndim} and ragged dimension {x._ragged_idx}"
            return f"{name} has {found}; expected (batch, heads, ragged length, width)"
        if x.lengths() is not None:
            return f"{name} has gaps between its sequences; expected offsets without lengths"
    if attn_mask is not None:
        return "attn_mask is given; expected none with nested tensors"
    if key.shape[-2] != value.shape[-2] and not torch.equal(key.offsets(), value.offsets()):
        return "value has other offsets than key; expected the same"
    return None


def attend_jagged(query: Any, key: Any, value: Any, settings: Fields, gqa: bool) -> Tensor:
    has_heads = query.ndim == 4
    q, k, v = (
        x.transpose(1, 2).values()[None] if has_heads else x.values()[None, :, None]
        for x in (query, key, value)
    )
    if not gqa and k.shape[2] not in (1, q.shape[2]):
        raise ValueError(f"key has {k.shape[2]} heads; expected {q.shape[2]}, or enable_gqa=True")
    fields = {"q": q, "k": k, "v": v, "q_offsets": query.offsets(), "k_offsets": key.offsets()}
    packed = attend({**fields, **settings}, True, False)[0][0].contiguous()
    out: Tensor = nested_view_from_values_offsets(  # the public way refuses to be traced
        packed if has_heads else packed[:, 0],
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return out.transpose(1, 2) if has_heads else out
