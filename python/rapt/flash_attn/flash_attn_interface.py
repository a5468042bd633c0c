"""The attention functions of flash-attn 2.

Tensors are (batch, length, heads, width), diagonals are aligned to the bottom right, and a row
that sees no key has an LSE of +inf. `return_attn_probs` gives (out, lse, None).
"""

from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._cache import append
from .._frameworks import SCALES
from ._latent import joined

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Window = tuple[int, int]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: _Window,
    softcap: float,
    alibi: Tensor | None,
    deterministic: bool,
    with_lse: bool,
    qv: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, Any]:
    if qv is not None:
        q, k, v = joined(qv, q, k, v)
    left, right = (side if side >= 0 else None for side in window)
    result = attention(
        q,
        k,
        v,
        layout="blhd",
        causal="bottom_right" if causal else False,
        window=(left, right),
        scale=scale,
        softcap=softcap if softcap > 0 else None,
        alibi=alibi,
        dropout=dropout,
        return_lse=with_lse,
        deterministic=deterministic or None,
        **more,
    )
    if not with_lse:
        return result, None
    return result[0], result[1].masked_fill(result[1] == -torch.inf, torch.inf)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    out, lse = _attend(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *arguments, **keywords)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *arguments, **keywords)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is None:
        k, v, keys = k[None], v[None], {"k_offsets": cu_seqlens_k}
    else:
        keys = {"pages": block_table, "k_lengths": cu_seqlens_k.diff()}
    out, lse = _attend(
        q[None],
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
        q_offsets=cu_seqlens_q,
        **keys,
    )
    return (out.squeeze(0), lse.squeeze(0), None) if return_attn_probs else out.squeeze(0)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *arguments, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **keywords: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **keywords
    )


def _rotated(q: Tensor, lengths: Tensor, rotary: dict[str, Any]) -> Any:
    """Rotates query i to position lengths + i, by an append into a page that nobody reads."""
    unread = [q.new_empty(1, 1, 1, q.shape[-1]) for _ in range(2)]
    pages = lengths.new_zeros(1, 1).expand(q.shape[0], rotary["cos"].shape[0] + q.shape[1])
    k = q.detach()[:, :, :1]  # so that a gradient is refused by q's name
    return append(unread[0], unread[1], k, k, lengths, layout="blhd", pages=pages, q=q, **rotary)[1]


def _attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: _Window,
    softcap: float,
    rotary_interleaved: bool,
    alibi_slopes: Tensor | None,
    with_lse: bool,
    q_offsets: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, Any]:
    batch = len(q) if q_offsets is None else len(q_offsets) - 1
    lengths, pages, mask = cache_seqlens, block_table, None
    if isinstance(lengths, int):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx and block_table are both given; expected one")
        pages = cache_batch_idx[:, None]  # each sequence is one large page
    elif block_table is None and len(k_cache) > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if k is not None or v is not None or rotary_cos is not None:
        if k is None or v is None or lengths is None:
            raise ValueError(
                "k, v or cache_seqlens is None; expected all three to append or rotate"
            )
        rotary: dict[str, Any] = {
            "cos": rotary_cos,
            "sin": rotary_sin,
            "interleaved": rotary_interleaved,
        }
        follows_keys = causal or max(window_size) >= 0 or q.shape[1] == 1
        cache: dict[str, Any] = {"layout": "blhd", "pages": pages, **rotary}
        cache |= {name: more.get(name) for name in SCALES}
        if rotary_cos is not None and follows_keys and q.shape[1] == k.shape[1]:
            lengths, q = append(k_cache, v_cache, k, v, lengths, q=q, **cache)
        else:
            if rotary_cos is not None:  # as the heads of one token, queries share its position
                tokens = q if follows_keys else q.flatten(1, 2)[:, None]
                q = _rotated(tokens, lengths, rotary).reshape(q.shape)
            lengths = append(k_cache, v_cache, k, v, lengths, **cache)
    if cache_leftpad is not None:
        capacity = k_cache.shape[1] * (1 if pages is None else pages.shape[1])
        mask = torch.arange(capacity, device=q.device) >= cache_leftpad.view(-1, 1, 1, 1)
    return _attend(
        q,
        k_cache,
        v_cache,
        0.0,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        False,
        with_lse,
        q_offsets=q_offsets,
        k_lengths=lengths,
        pages=pages,
        mask=mask,
        **more,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Pages may have any size. `num_splits` is ignored."""
    new = (k, v, rotary_cos, rotary_sin)
    places = (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    options = (softmax_scale, causal, window_size, softcap, rotary_interleaved, alibi_slopes)
    arguments: Any = (q, k_cache, v_cache, *new, *places, *options, return_softmax_lse)
    out, lse = _attend_to_cache(*arguments)
    return (out, lse) if return_softmax_lse else out
