"""What callers pass as `op`. rapt picks its own kernels, so every operator is the same."""

from typing import ClassVar

import torch

__all__ = ["BwOp", "FwOp"]


class AttentionOpBase:
    NAME = "rapt"
    SUPPORTED_DTYPES: ClassVar = (torch.float16, torch.bfloat16, torch.float32)


class FwOp(AttentionOpBase):
    pass


class BwOp(AttentionOpBase):
    pass


AttentionOp = tuple[type[FwOp] | None, type[BwOp] | None]
