"""PyTorch tensors."""

from typing import Any

import torch
from torch import Tensor

from . import _binding
from ._frameworks import Fields, lse_shape, memory_order
from ._options import with_current_options


def exported(fields: Fields) -> Fields:
    return fields


def new_output(q: Tensor, v: Tensor) -> Tensor:
    if q.shape[-1] == v.shape[-1]:
        return torch.empty_like(q)
    shape = (*q.shape[:-1], v.shape[-1])
    return torch.empty_permuted(shape, memory_order(q.stride()), dtype=q.dtype, device=q.device)


def allocate(size: int, index: int) -> tuple[int, Any]:
    memory = torch.empty(size, dtype=torch.uint8, device=index)
    return memory.data_ptr(), memory


def _run(fields: Fields, token_major: bool, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, out, lse = fields["q"], fields.get("out"), None
    if out is None:
        out = new_output(q, fields["v"])
    if return_lse:
        lse = q.new_empty(lse_shape(q, token_major), dtype=torch.float32)
    _binding.attention({**fields, "out": out, "lse": lse}, token_major, allocate)
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fields: Fields, token_major: bool, return_lse: bool, *_: Tensor) -> Any:
        return _run(fields, token_major, return_lse)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("rapt has no backward pass")


def attend(fields: Fields, token_major: bool, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    fields = with_current_options(fields)
    tracked = [x for x in fields.values() if isinstance(x, Tensor) and x.requires_grad]
    if tracked and torch.is_grad_enabled():
        return _Attention.apply(fields, token_major, return_lse, *tracked)
    return _run(fields, token_major, return_lse)
