"""Stands in for PyTorch's attention: serves a call, or hands it back."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_cudnn_sdp_enabled,
    _get_flash_sdp_enabled,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
)
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.attention import SDPBackend

from .. import _binding, _duals
from .._frameworks import MAX_WIDTH, TOP_LEFT
from .._options import options, with_current_options
from .._tensors import MANY_QUERIES, attend_quickly, is_sharded
from ._jagged import fault_of_nested
from ._sdpa import attend_generally

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_decomposed = partial(_OPERATOR._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
_OWN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor, NestedTensor)
_HALVES = (torch.float16, torch.bfloat16)
_DTYPES = (*_HALVES, torch.float32, torch.float64, torch.bool)
_MATH = SDPBackend.MATH.value
_MATH_ALONE = (True, False, False, False)
_LARGEST_SCALE = torch.finfo(torch.float32).max
OUTRUN = "a large unmasked call is on an sm_100 GPU"
_MANY_PRODUCTS = 2**30  # from here on the tensor cores' rate counts, and not the launch

_served = 0
_handed_back: Counter[str] = Counter()


def stats() -> dict[str, Any]:
    """{"served": count, "handed_back": {reason: count}}. Compiled code counts when it is traced."""
    return {"served": _served, "handed_back": dict(_handed_back)}


def count_hand_back(reason: str, detail: str = "") -> None:
    _handed_back[reason] += 1
    if _handed_back[reason] == 1:
        warnings.warn(f"rapt leaves attention to PyTorch where {reason}{detail}", stacklevel=4)


def allowed_kernels() -> tuple[bool, ...]:
    """What `sdpa_kernel` allows."""
    return (
        _get_math_sdp_enabled(),
        _get_flash_sdp_enabled(),
        _get_mem_efficient_sdp_enabled(),
        _get_cudnn_sdp_enabled(),
    )


@cache
def _fault_of(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"it cannot use {device}"
    try:
        _binding.describe_device(int(device.type == "cuda"), device.index or 0)
    except RuntimeError as error:
        return f"it cannot use {device}: {error}"
    return None


@cache
def _has_unused_cores(index: int) -> bool:
    """Whether a GPU is of the sm_100 family, whose tensor cores outrun mma.sync."""
    try:
        return bool(
            re.search(r", sm_10\d,", _binding.describe_device(int(index >= 0), max(index, 0)))
        )
    except RuntimeError:
        return False


def is_outrun(query: Tensor, queries: int, keys: int) -> bool:
    """Whether PyTorch is the faster without a mask. Options ask for what it does not give."""
    return (
        _has_unused_cores(query.get_device())
        and query.dtype in _HALVES
        and not any(with_current_options({}).values())
        and queries >= MANY_QUERIES
        and query.numel() * keys >= _MANY_PRODUCTS
    )


def _is_call_outrun(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    if mask is not None or not _has_unused_cores(query.get_device()):
        return False
    is_dense = not (query.is_nested or key.is_nested) and query.ndim == key.ndim == 4
    return is_dense and is_outrun(query, query.shape[2], key.shape[2])


def _is_split_by_heads_or_batch(x: Any) -> bool:
    """Context parallelism, which splits the length, has attention of its own."""
    return x.ndim == 4 and all(
        p.is_replicate() or p.is_shard(0) or p.is_shard(1) for p in x.placements
    )


def _fault_of_tensor(x: Tensor) -> str | None:
    if x.is_nested and type(x) is not NestedTensor:
        return "a tensor is nested"
    if type(x) not in _OWN_TYPES and not (is_sharded(x) and _is_split_by_heads_or_batch(x)):
        return f"a tensor is a {type(x).__name__}"
    return None if x.dtype in _DTYPES else f"a tensor is of {x.dtype}"


def _fault_of_jagged(arguments: tuple[Any, ...]) -> str | None:
    query, key, _, _, _, is_causal = arguments
    if fault := fault_of_nested(*arguments[:4]):
        return fault
    if is_causal and query.shape[-2] != key.shape[-2]:  # PyTorch's kernels align it differently
        return "causal queries and keys are nested with different offsets"
    return None


def _serve(arguments: tuple[Any, ...], keywords: dict[str, Any], chosen: bool) -> Tensor:
    is_math = chosen and allowed_kernels() == _MATH_ALONE
    if is_math:
        with options(precise=True):
            out = attend_generally(*arguments, **keywords)
    else:
        out = attend_generally(*arguments, **keywords)
    # The math backend's gradient does not need its output, so programs change that in place.
    if _are_functorch_transforms_active():  # which hide both the gradient and the choice
        return out.clone()
    if not out.requires_grad or type(out) is not Tensor:
        return out
    if is_math or (not chosen and torch._fused_sdp_choice(*arguments, **keywords) == _MATH):
        return out.clone()
    return out


@dataclass(frozen=True, slots=True)
class Router:
    usual_kernels: tuple[bool, ...]  # any others mean a call under `sdpa_kernel`
    force: bool

    def reason_to_hand_back(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> str | None:
        """What can be known without running, as it must be while a call is compiled."""
        if not self.force and allowed_kernels() != self.usual_kernels:
            return "sdpa_kernel chose a backend"
        for x in (query, key, value, mask):
            if x is not None and (fault := _fault_of_tensor(x)):
                return fault
        if (query.ndim and query.shape[-1] > MAX_WIDTH) or (
            value.ndim and value.shape[-1] > MAX_WIDTH
        ):
            return f"a head is wider than {MAX_WIDTH}"
        return _fault_of(query.device)

    @staticmethod
    def serve_or_hand_back(
        serve: Callable[[], Any], original: Callable[[], Any], reason: str | None
    ) -> Any:
        global _served
        detail = ""
        if reason is None:
            try:
                result = serve()
            except (_binding.UnsupportedError, torch.OutOfMemoryError):
                raise  # the caller forced that backend, or is waiting to hear of this
            except (ValueError, BufferError, RuntimeError) as error:
                reason, detail = "it refuses the call", f": {error}"
            else:
                _served += 1
                return result
        result = original()
        count_hand_back(reason, detail)  # not before: an invalid call gets PyTorch's error alone
        return result

    def stand_in_for(self, original: Callable[..., Tensor] = _decomposed) -> Callable[..., Tensor]:
        """A replacement for scaled_dot_product_attention's kernel."""
        usual_kernels, declines = self.usual_kernels, None if self.force else _is_call_outrun

        def route(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Tensor | None = None,
            dropout_p: float = 0.0,
            is_causal: bool = False,
            scale: float | None = None,
            enable_gqa: bool = False,
        ) -> Any:
            global _served
            chosen = usual_kernels != (  # allowed_kernels(), without the cost of calling it
                _get_math_sdp_enabled(),
                _get_flash_sdp_enabled(),
                _get_mem_efficient_sdp_enabled(),
                _get_cudnn_sdp_enabled(),
            )
            if not (chosen or dropout_p or _duals.were_compiled):  # autocast and tracing are done
                causal = TOP_LEFT if is_causal else 0
                out = attend_quickly(
                    query, key, value, attn_mask, causal, scale, enable_gqa, declines
                )
                if out is not None:
                    _served += 1
                    return out
            arguments = query, key, value, attn_mask, dropout_p, is_causal
            keywords = {"scale": scale, "enable_gqa": enable_gqa}
            if declines and declines(query, key, attn_mask):
                reason: str | None = OUTRUN
            elif not (0 <= dropout_p <= 1 and abs(scale or 0) <= _LARGEST_SCALE):
                reason = "dropout_p or scale is out of range"
            else:
                reason = self.reason_to_hand_back(query, key, value, attn_mask)
            if reason is None and query.is_nested:
                reason = _fault_of_jagged(arguments)
            return self.serve_or_hand_back(
                partial(_serve, arguments, keywords, chosen),
                partial(original, *arguments, **keywords),
                reason,
            )

        return route
