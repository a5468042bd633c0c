"""FlashAttention-3's `flash_attn_interface`, which differs from version 2 in its arguments.

A row that sees no key has an LSE of -inf. `num_splits`, `pack_gqa`, `sm_margin` and
`scheduler_metadata` only tune its kernels, and are ignored.
"""

from typing import Any

import torch
from torch import Tensor

from .flash_attn import flash_attn_interface as _version_2

__version__ = "3.0.0"  # of the interface that this module follows
__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]


def _refuse(attention_chunk: int, **tensors: Tensor | None) -> None:
    if attention_chunk:
        raise ValueError(f"attention_chunk is {attention_chunk}; expected 0, as rapt lacks it")
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"{name} is given; expected None, as rapt lacks it")


def _result(out: Tensor, lse: Tensor | None) -> Any:
    return out if lse is None else (out, lse.masked_fill(lse == torch.inf, -torch.inf))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = (0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    return _result(*_version_2._attend(q, k, v, *options, return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, length, 3, heads, width), or has all the heads of Q, K and V in a row."""
    _refuse(attention_chunk, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if qkv.ndim == 5:
        q, k, v = qkv.unbind(2)
    elif num_heads_q is None:
        raise ValueError(f"num_heads_q is None; expected a number, as qkv has rank {qkv.ndim}")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    options = (0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    return _result(*_version_2._attend(q, k, v, *options, return_attn_probs))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    _refuse(0, seqused_q=seqused_q)
    options = (0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    packing: Any = {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k, "k_lengths": seqused_k}
    out, lse = _version_2._attend(q[None], k[None], v[None], *options, return_attn_probs, **packing)
    return _result(out.squeeze(0), None if lse is None else lse.squeeze(0))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    _refuse(
        0,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens,
    )
    new = (k, v, rotary_cos, rotary_sin)
    places = (cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    options = (softmax_scale, causal, window_size, softcap, rotary_interleaved)
    arguments: Any = (q, k_cache, v_cache, *new, *places, *options, None, 0, return_softmax_lse)
    found = _version_2.flash_attn_with_kvcache(*arguments)
    return _result(*found) if return_softmax_lse else found
