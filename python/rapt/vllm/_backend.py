"""The three classes that vLLM asks of a backend. It imports them only if rapt is selected."""

from typing import Any, ClassVar

import torch
import vllm
from vllm.v1.attention import backend

from .._frameworks import MAX_WIDTH
from ._layer import CACHES, Batch, Layer

_OLDEST = (0, 36)

if vllm.__version_tuple__[:2] < _OLDEST:  # whose caches have other layouts
    raise ImportError(
        f"vLLM is at version {vllm.__version__}; rapt needs {_OLDEST[0]}.{_OLDEST[1]} or later"
    )


class RaptImpl(Layer, backend.AttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.batch_invariant = vllm.envs.VLLM_BATCH_INVARIANT or None


class RaptBuilder(backend.AttentionMetadataBuilder):
    _cudagraph_support = backend.AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # which is abstract

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        unserved = {
            "causal, as a tensor,": isinstance(common.causal, torch.Tensor),
            "mm_req_doc_ranges": any((common.mm_req_doc_ranges or {}).values()),
            "rswa_prefix_lens": common.rswa_prefix_lens is not None,
        }
        for name, is_given in unserved.items():
            if is_given:
                raise NotImplementedError(f"{name} is given; rapt does not serve it")
        return Batch(
            common.num_actual_tokens,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.causal,
        )


class RaptBackend(backend.AttentionBackend):
    """vLLM refuses by name whatever is not declared here."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(CACHES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "RAPT"

    @staticmethod
    def get_impl_cls() -> type[RaptImpl]:
        return RaptImpl

    @staticmethod
    def get_builder_cls() -> type[RaptBuilder]:
        return RaptBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_WIDTH

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_non_causal = _yes
    supports_per_head_quant_scales = supports_batch_invariance = _yes
