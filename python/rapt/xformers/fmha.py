"""memory_efficient_attention, and the operator names that callers pass to it."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._frameworks import Fields
from .._tensors import attend
from . import attn_bias
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "attn_bias",
    "ck",
    "cutlass",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "triton_splitk",
]

ck = cutlass = flash = flash3 = triton_splitk = SimpleNamespace(FwOp="rapt", BwOp="rapt")


def _with_plain_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From BMK, BMHK or BMGHK to BMHK. K and V that are expanded over H lose that dimension."""
    if not query.ndim == key.ndim == value.ndim or not 3 <= query.ndim <= 5:
        ranks = (query.ndim, key.ndim, value.ndim)
        raise ValueError(f"query, key and value have ranks {ranks}; expected one rank, from 3 to 5")
    if query.ndim == 3:
        return query[:, :, None], key[:, :, None], value[:, :, None]
    if query.ndim == 4:
        return query, key, value
    if key.stride(3) == value.stride(3) == 0:
        return query.flatten(2, 3), key[:, :, :, 0], value[:, :, :, 0]
    return query.flatten(2, 3), key.flatten(2, 3), value.flatten(2, 3)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`op` is ignored."""
    q, k, v = _with_plain_heads(query, key, value)
    fields: Fields = {"q": q, "k": k, "v": v, "scale": scale, "dropout": p}
    if isinstance(attn_bias, AttentionBias):
        attn_bias._add_to(fields)
    else:
        fields["bias"] = attn_bias
    if (bias := fields.get("bias")) is not None:
        if query.ndim == 3 and bias.ndim == 3:
            fields["bias"] = bias[:, None]
        elif bias.ndim == 5:
            fields["bias"] = bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    out = attend(fields, True, False, output_dtype == torch.float32)[0]
    return out.reshape(*query.shape[:-1], out.shape[-1]).to(output_dtype or out.dtype)


def memory_efficient_attention_forward(*arguments: Any, **keywords: Any) -> Tensor:
    """The same, without gradients."""
    with torch.no_grad():
        return memory_efficient_attention(*arguments, **keywords)
