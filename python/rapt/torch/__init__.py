"""rapt under PyTorch's names and conventions."""

from . import _script  # noqa: F401
from ._activate import activate, deactivate
from ._flex import flex_attention
from ._layer import MultiheadAttention, convert
from ._route import stats
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "MultiheadAttention",
    "activate",
    "convert",
    "deactivate",
    "flex_attention",
    "scaled_dot_product_attention",
    "stats",
]
