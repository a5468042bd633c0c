"""Attention for JAX and Flax, on the CPU and on NVIDIA GPUs."""

from ._attention import dot_product_attention

__all__ = ["dot_product_attention"]
