"""rapt under PyTorch's names and conventions."""

from ._activate import activate, deactivate, stats
from ._layer import MultiheadAttention, convert
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "MultiheadAttention",
    "activate",
    "convert",
    "deactivate",
    "scaled_dot_product_attention",
    "stats",
]
