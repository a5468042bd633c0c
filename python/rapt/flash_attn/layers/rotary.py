"""Rotary position embeddings. `cos` and `sin` are (positions, R / 2), and turn R columns.

`interleaved` pairs columns 2i and 2i + 1, rather than i and i + R / 2. A sequence's first token is
at position `seqlen_offsets`, a number or a tensor with one for each. Where a function works in
place, gradients flow only through the tensor that it returns.
"""

from typing import Any

import torch
from torch import Tensor

from .._rotation import embedded, overwritten, rotated

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
]


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`cos` and `sin` have a row for each token of x, and may have a batch. Dtypes are promoted."""
    return rotated(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is (batch, length, heads, width), or (tokens, heads, width) with `cu_seqlens`."""
    result = embedded(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    return overwritten(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def _head_counts(qkv: Tensor, num_heads_q: int | None) -> list[int]:
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return [qkv.shape[3]] * 3
    if qkv.ndim == 4 and num_heads_q is not None:
        shared, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if shared >= 0 and not odd:
            return [num_heads_q, shared, shared]
    raise ValueError(
        f"qkv has shape {tuple(qkv.shape)}, and num_heads_q is {num_heads_q}; expected "
        "(batch, length, 3, heads, width) or (batch, length, num_heads_q + 2 * K/V heads, width)"
    )


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate Q and K in place. K may have tables of its own.

    qkv is (batch, length, 3, heads, width). With `num_heads_q` it may list all heads in one axis.
    """
    counts = _head_counts(qkv, num_heads_q)
    q, k, v = qkv.flatten(2, -2).split_with_sizes(counts, 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = embedded(q, cos, sin, interleaved, seqlen_offsets)
    k = embedded(k, cos_k, sin_k, interleaved, seqlen_offsets)
    return overwritten(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate K in place. kv is (batch, length, 2, heads, width)."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(
            f"kv has shape {tuple(kv.shape)}; expected (batch, length, 2, heads, width)"
        )
    k, v = kv.unbind(2)
    return overwritten(kv, torch.stack([embedded(k, cos, sin, interleaved, seqlen_offsets), v], 2))


class RotaryEmbedding(torch.nn.Module):
    """Rotates `dim` columns of Q and K in place, by tables that grow on demand.

    With `scale_base` it is xPos, which also scales Q and K so that scores decay with distance.
    Models subclass this and use its tables, so the private names are flash-attn's too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        scale = None if scale_base is None else (self._pair_fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _pair_fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._pair_fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        # Tables that are made during inference may be used for training later.
        with torch.inference_mode(False):
            # A model's cast to 16 bits rounds the frequencies, and positions would magnify that.
            exact = self.inv_freq.dtype == torch.float32
            frequencies = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
            angles = positions * frequencies
            tables = torch.stack([angles.cos(), angles.sin()])
            if self.scale is not None and self.scale_base is not None:
                decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
                tables = tables * decay
            self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Return qkv, rotated. With `kv` the first argument is Q alone, and both are returned.

        The tables reach `max_seqlen`. If `seqlen_offset` is a tensor, this call or an earlier one
        must give that.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen is None; expected a number, as seqlen_offset is a tensor")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
