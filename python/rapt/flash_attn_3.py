"""FlashAttention-3's `flash_attn_interface`, which differs from version 2 in its arguments.

Keyword-only arguments are those that vLLM and SGLang add. A row that sees no key has an LSE of
-inf. Arguments that only tune its kernels are ignored. So are the descales of 16-bit tensors, as
they are there. K and V may be float8_e4m3fn, but queries have 16 bits. With `qv`, the cache is
read in place if each row of K lies beside that of V in one buffer, and is otherwise copied.
"""

from typing import Any

import torch
from torch import Tensor

from .flash_attn import flash_attn_interface as _version_2
from .flash_attn._latent import check_qv as _check_qv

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


def _scales(
    q: Tensor, k: Tensor, k_descale: Tensor | None, v_descale: Tensor | None, qv: Tensor | None
) -> dict[str, Any]:
    if q.dtype.itemsize == 1:
        raise ValueError(f"q has dtype {q.dtype}; expected 16 bits, also over an FP8 cache")
    if k.dtype.itemsize > 1:
        return {}
    if qv is not None and k_descale is not v_descale:  # V is then a part of the keys
        raise ValueError("k_descale is not v_descale; expected one tensor for both, with qv")
    return {"k_scale": k_descale, "v_scale": v_descale}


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
    _refuse(attention_chunk)
    scales = _scales(q, k, k_descale, v_descale, qv)
    if qv is not None:
        _check_qv(qv, q, k, v)
    options = (0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    return _result(*_version_2._attend(q, k, v, *options, return_attn_probs, qv, **scales))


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
    _refuse(attention_chunk)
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
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
    scheduler_metadata: Tensor | None = None,
    fa_version: int = 3,
    q_v: Tensor | None = None,
) -> Any:
    _refuse(attention_chunk, seqused_q=seqused_q)
    if qv is not None and q_v is not None:
        raise ValueError("qv and q_v are both given; expected one")
    qv = q_v if qv is None else qv
    if cu_seqlens_k is None and (block_table is None or seqused_k is None):
        raise ValueError("cu_seqlens_k is None; expected it, or block_table and seqused_k")
    more: dict[str, Any] = {"q_offsets": cu_seqlens_q, "k_lengths": seqused_k, "sinks": s_aux}
    more |= _scales(q, k, k_descale, v_descale, qv)
    if qv is not None:
        _check_qv(qv, q, k, v)
        more["qv"] = qv[None]
    if block_table is None:
        k, v, more["k_offsets"] = k[None], v[None], cu_seqlens_k
    else:
        more |= {"pages": block_table, "batch_invariant": num_splits == 1 or None}
        if seqused_k is None and cu_seqlens_k is not None:
            more["k_lengths"] = cu_seqlens_k.diff()
    if out is not None:
        more["out"] = out[None]
    options = (0.0, softmax_scale, causal, window_size or (-1, -1), softcap, alibi_slopes)
    with_lse = return_attn_probs or return_softmax_lse
    found, lse = _version_2._attend(q[None], k, v, *options, deterministic, with_lse, **more)
    return _result(
        found.squeeze(0) if out is None else out, None if lse is None else lse.squeeze(0)
    )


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
    *,
    sinks: Tensor | None = None,
    ver: int = 3,
) -> Any:
    _refuse(attention_chunk, rotary_seqlens=rotary_seqlens)
    if k is not None:  # without new keys, their offsets say nothing
        _refuse(0, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new)
    if cu_seqlens_q is not None:
        _refuse(0, cache_leftpad=cache_leftpad)
    new = (k, v, rotary_cos, rotary_sin)
    places = (cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    options = (softmax_scale, causal, window_size, softcap, rotary_interleaved, None)
    queries = q if cu_seqlens_q is None else q[None]
    arguments: Any = (queries, k_cache, v_cache, *new, *places, *options, return_softmax_lse)
    more = _scales(q, k_cache, k_descale, v_descale, qv)
    if qv is not None:
        _check_qv(qv, q, k_cache, v_cache)
        more["qv"] = qv if cu_seqlens_q is None else qv[None]
    more |= {"q_offsets": cu_seqlens_q, "sinks": sinks, "batch_invariant": num_splits == 1 or None}
    out, lse = _version_2._attend_to_cache(*arguments, **more)
    if cu_seqlens_q is None:
        return _result(out, lse)
    return _result(out.squeeze(0), None if lse is None else lse.squeeze(0))
