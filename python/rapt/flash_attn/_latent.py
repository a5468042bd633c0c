"""Turns FlashAttention-3's scores `q k + qv v` into those of one wider query and key."""

import torch
from torch import Tensor

from .._duals import is_differentiated


def _follows(first: Tensor, second: Tensor) -> bool:
    """Whether each row of `second` starts where that of `first` ends, in the same storage."""
    return bool(
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.storage_offset() + first.shape[-1] == second.storage_offset()
        and first.stride() == second.stride()
        and first.stride(-1) == 1
    )


def _widened(first: Tensor, second: Tensor) -> Tensor:
    return first.as_strided((*first.shape[:-1], first.shape[-1] + second.shape[-1]), first.stride())


def check_qv(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
    wanted = (*q.shape[:-1], v.shape[-1])
    if qv.shape != wanted or qv.dtype != q.dtype:
        raise ValueError(f"qv is {qv.dtype} {tuple(qv.shape)}; expected {q.dtype} {wanted}")
    if (k.dtype, k.shape[:-1]) != (v.dtype, v.shape[:-1]):
        raise ValueError("v differs from k; expected the same dtype and shape, but for the width")


def joined(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The q, k and v of `attention`. The keys are a view if k and v lie side by side."""
    # Neither autograd nor the compiler can follow a view that reaches beyond its source.
    if not (torch.compiler.is_compiling() or is_differentiated(k, v)):
        if _follows(v, k):
            return torch.cat([qv, q], -1), _widened(v, k), v
        if _follows(k, v):
            return torch.cat([q, qv], -1), _widened(k, v), v
    keys = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), keys, keys[..., : v.shape[-1]]
