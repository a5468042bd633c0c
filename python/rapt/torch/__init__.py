"""rapt under PyTorch's names and conventions."""

from ._sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
