"""The whole matrix of weights, from PyTorch's operators. It takes quadratic memory."""

import torch
from torch import Tensor

from .._frameworks import Fields


def attention_weights(q: Tensor, k: Tensor, fields: Fields) -> Tensor:
    """In fp32 or wider, for (batch, heads, length, width). `causal` means top-left."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = max(q.shape[-1], 1) ** -0.5 if fields.get("scale") is None else fields["scale"]
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        scores = q.to(wide) @ k.to(wide).mT * scale
    if fields.get("bias") is not None:
        scores = scores + fields["bias"]
    if fields.get("mask") is not None:
        scores = scores.masked_fill(~fields["mask"], -torch.inf)
    if fields.get("causal"):
        ahead = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(ahead, -torch.inf)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    return torch.softmax(scores.masked_fill(empty, 0), -1).masked_fill(empty, 0)
