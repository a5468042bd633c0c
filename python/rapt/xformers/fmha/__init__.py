"""memory_efficient_attention, its parts and their merging, and the names of its operators."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._frameworks import Fields
from ..._merge import merge
from ..._tensors import attend
from . import _operators, attn_bias
from ._operators import AttentionOp, AttentionOpBase, BwOp, FwOp
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "attn_bias",
    "ck",
    "ck_splitk",
    "cutlass",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "triton_splitk",
]

# xformers has a module for each family of kernels. Here one module is importable by all the names.
ck = ck_splitk = cutlass = flash = flash3 = triton_splitk = _operators
for _name in ("ck", "ck_splitk", "cutlass", "flash", "flash3", "triton_splitk"):
    sys.modules[f"{__name__}.{_name}"] = _operators

MemoryEfficientAttentionCkOp = (FwOp, BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (FwOp, BwOp)
MemoryEfficientAttentionCutlassOp = (FwOp, BwOp)
MemoryEfficientAttentionFlashAttentionOp = (FwOp, BwOp)
MemoryEfficientAttentionSplitKCkOp = (FwOp, BwOp)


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


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None,
    p: float,
    scale: float | None,
    dtype: torch.dtype,
    with_lse: bool,
) -> tuple[Tensor, Any]:
    q, k, v = _with_plain_heads(query, key, value)
    fields: Fields = {"q": q, "k": k, "v": v, "scale": scale, "dropout": p}
    if isinstance(attn_bias, AttentionBias):
        attn_bias._add_to(fields)
    elif attn_bias is None or isinstance(attn_bias, Tensor):
        fields["bias"] = attn_bias
    else:
        raise TypeError(f"attn_bias is of {type(attn_bias)}; expected a tensor or a bias of rapt's")
    if (bias := fields.get("bias")) is not None:
        if query.ndim == 3 and bias.ndim == 3:
            fields["bias"] = bias[:, None]
        elif bias.ndim == 5:
            fields["bias"] = bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    wide = query.element_size() == 2 and dtype != query.dtype  # so that it is rounded only once
    out, lse = attend(fields, True, with_lse, wide)
    return out.reshape(*query.shape[:-1], out.shape[-1]).to(dtype), lse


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
    """Tensors are (batch, length, [[K/V groups,] heads,] width). `op` is ignored."""
    return _attend(query, key, value, attn_bias, p, scale, output_dtype or query.dtype, False)[0]


def memory_efficient_attention_forward(*arguments: Any, **keywords: Any) -> Tensor:
    """The same, without gradients."""
    with torch.no_grad():
        return memory_efficient_attention(*arguments, **keywords)


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """(out, lse) over some of the keys, for `merge_attentions`. `out` is at least fp32 by default.

    The LSE is (batch, [K/V groups,] heads, queries), and -inf for a query that sees no key.
    """
    dtype = output_dtype or torch.promote_types(query.dtype, torch.float32)
    out, lse = _attend(query, key, value, attn_bias, p, scale, dtype, True)
    return out, lse.unflatten(1, query.shape[2:4]) if query.ndim == 5 else lse


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Join partial results, which are listed or stacked along a first dimension."""
    outs, lses = list(attn_split), list(lse_split)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"attn_split and lse_split have {len(outs)} and {len(lses)} parts; "
            "expected as many of each, and some"
        )
    shape, dtype = outs[0].shape, output_dtype or outs[0].dtype
    lse_shape = (*shape[:1], *shape[2:-1], *shape[1:2])
    for out, lse in zip(outs, lses, strict=True):
        if out.ndim not in (4, 5) or out.shape != shape or lse.shape != lse_shape:
            raise ValueError(
                f"attn_split and lse_split hold {tuple(out.shape)} and {tuple(lse.shape)}; "
                f"expected {tuple(shape)}, of rank 4 or 5, and {lse_shape}"
            )
    outs, lses = [x.flatten(2, -2) for x in outs], [x.flatten(1, -2) for x in lses]
    outs[-1] = outs[-1].to(torch.promote_types(outs[-1].dtype, dtype))  # the result takes its dtype
    out, lse = merge(outs, lses, layout="blhd")
    return out.reshape(shape).to(dtype), lse.reshape(lse_shape) if write_lse else None
