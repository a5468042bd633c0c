"""One attention layer in vLLM's conventions. It imports no vLLM, so it can be tested without."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._attention import attention
from .._cache import append

FP8_CACHES = ("fp8", "fp8_e4m3")
CACHES = ("auto", "float16", "bfloat16", *FP8_CACHES)
_WITHOUT_CACHE = ("encoder", "encoder_only")


@dataclass
class Batch:
    """The tensors are views of the engine's own buffers, which it refills before a graph's replay.

    No count of requests and no longest length is kept, as a graph would freeze them.
    """

    num_actual_tokens: int  # under a full graph, with the padding
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    causal: bool = True


class Layer:
    """The arguments' names and order are vLLM's."""

    batch_invariant: bool | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if kv_cache_dtype not in CACHES:
            raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}; expected one of {CACHES}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self.window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.logits_soft_cap, self.sinks = logits_soft_cap or None, sinks

    def _cache(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """K, V and their scales. The cache is (pages, K/V heads, page size, K's and V's widths)."""
        scales = {}
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)  # vLLM allocates bytes
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k, v = kv_cache.transpose(1, 2).tensor_split([self.head_size], -1)
        return k, v, scales

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_CACHE:
            return
        k_cache, v_cache, scales = self._cache(layer, kv_cache)
        k, v = key[None, : len(slot_mapping)], value[None, : len(slot_mapping)]
        append(k_cache, v_cache, k, v, layout="blhd", slots=slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """`query`, `key`, `value` and `output` are (tokens, heads, width)."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale is given; rapt does not quantise its output")
        batch = attn_metadata
        if batch is None:  # the engine is measuring its memory
            return output.zero_()
        tokens = batch.num_actual_tokens
        keywords: dict[str, Any]
        if self.attn_type in _WITHOUT_CACHE:
            k, v = key[None, :tokens], value[None, :tokens]
            keywords = {"k_offsets": batch.query_start_loc}
        else:
            k, v, keywords = self._cache(layer, kv_cache)
            keywords |= {"k_lengths": batch.seq_lens, "pages": batch.block_table}
            keywords["causal"] = "bottom_right" if batch.causal else False
        attention(
            query[None, :tokens],
            k,
            v,
            layout="blhd",
            q_offsets=batch.query_start_loc,
            scale=self.scale,
            window=self.window,
            softcap=self.logits_soft_cap,
            alibi=self.alibi_slopes,
            sinks=self.sinks,
            batch_invariant=self.batch_invariant,
            out=output[None, :tokens],
            **keywords,
        )
        return output
