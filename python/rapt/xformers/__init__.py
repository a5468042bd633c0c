"""The attention functions of `xformers.ops`, by its names and conventions."""

from . import attn_bias, fmha
from .attn_bias import AttentionBias, LowerTriangularMask
from .fmha import memory_efficient_attention, memory_efficient_attention_forward

__all__ = [
    "AttentionBias",
    "LowerTriangularMask",
    "attn_bias",
    "fmha",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]
