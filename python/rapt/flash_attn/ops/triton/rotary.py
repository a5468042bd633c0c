"""The rotation that models call from autograd functions of their own."""

from torch import Tensor

from ..._rotation import embedded, overwritten

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """As `layers.rotary.apply_rotary_emb`. `conjugate` turns the other way."""
    result = embedded(x, cos, -sin if conjugate else sin, interleaved, seqlen_offsets, cu_seqlens)
    return overwritten(x, result) if inplace else result
