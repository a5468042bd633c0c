"""Rotary embeddings in PyTorch's operators, so that they have gradients and compile."""

import torch
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first R columns of x, (..., heads, width), by cos and sin, (..., R / 2)."""
    columns = 2 * cos.shape[-1]
    if sin.shape != cos.shape or columns > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"expected one shape, with at most {x.shape[-1] // 2} columns"
        )
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    pair_axis, pairs = (-1, (columns // 2, 2)) if interleaved else (-2, (2, columns // 2))
    # A copy, since the gradients of cos and sin must not see x once it is overwritten.
    wide = x[..., :columns].to(torch.promote_types(x.dtype, torch.float32), copy=True)
    a, b = wide.unflatten(-1, pairs).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2).to(x.dtype)
    return turned if columns == x.shape[-1] else torch.cat([turned, x[..., columns:]], -1)


def _packed_positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor) -> Tensor:
    """Each token's position, or -1 outside every sequence."""
    tokens = torch.arange(len(x), device=x.device)
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    positions = (tokens - (cu_seqlens[:-1] - offsets)[sequences]).long()
    return positions.masked_fill((tokens < cu_seqlens[0]) | (tokens >= cu_seqlens[-1]), -1)


def embedded(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Turns token i of each sequence by row `offsets + i` of the tables.

    Positions that come from tensors are not read on the host. A token whose position the tables
    lack is then left as it is, as in flash-attn.
    """
    rank, sequences = (4, len(x)) if cu_seqlens is None else (3, len(cu_seqlens) - 1)
    if x.ndim != rank or cos.ndim != 2:
        raise ValueError(f"x and cos have ranks {x.ndim} and {cos.ndim}; expected {rank} and 2")
    if isinstance(offsets, Tensor) and offsets.shape != (sequences,):
        raise ValueError(
            f"seqlen_offsets has shape {tuple(offsets.shape)}; expected ({sequences},)"
        )

    if cu_seqlens is not None:
        positions = _packed_positions(x, offsets, cu_seqlens)
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        end = offsets + x.shape[1]
        if offsets < 0 or end > len(cos):
            raise ValueError(
                f"seqlen_offsets is {offsets}, with {x.shape[1]} tokens; "
                f"expected positions among cos's {len(cos)}"
            )
        return rotated(x, cos[offsets:end], sin[offsets:end], interleaved)
    rows = positions.clamp(0, len(cos) - 1)
    missing = (rows != positions)[..., None]
    return rotated(
        x, cos[rows].masked_fill(missing, 1), sin[rows].masked_fill(missing, 0), interleaved
    )


def overwritten(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into x. Gradients flow through the tensor that is returned.

    flash-attn's kernels write unseen by autograd, and callers rely on that: they pass leaves and
    the results of `split` or `unbind`, which autograd would not let anything change.
    """
    (x if torch.compiler.is_compiling() else x.data).copy_(result.detach())
    return result if result.requires_grad else x
