"""Stands in for PyTorch's attention operator: serves a call, or hands it back."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _get_cudnn_sdp_enabled,
    _get_flash_sdp_enabled,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
)
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.attention import SDPBackend

from .. import _binding
from .._attention import TOP_LEFT
from .._frameworks import MAX_WIDTH
from .._options import options
from .._tensors import attend_quickly, is_transforming
from ._derivatives import attend_with_all_derivatives
from ._sdpa import attend_generally

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_OWN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool)
_MATH = SDPBackend.MATH.value
_MATH_ALONE = (True, False, False, False)
_LARGEST_SCALE = torch.finfo(torch.float32).max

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
    try:
        _binding.describe_device(int(device.type == "cuda"), device.index or 0)
    except RuntimeError as error:
        return f"it cannot use {device}: {error}"
    return None


def _reason_to_hand_back(arguments: tuple[Any, ...], scale: float | None) -> str | None:
    """What can be known without running, as it must be while a call is compiled."""
    query, _, value, _, dropout, _ = arguments
    if is_transforming():
        return "a torch.func transform or forward mode is active"
    for x in arguments[:4]:
        if x is not None and x.is_nested:
            return "a tensor is nested"
        if x is not None and type(x) not in _OWN_TYPES:
            return f"a tensor is a {type(x).__name__}"
        if x is not None and x.dtype not in _DTYPES:
            return f"a tensor is of {x.dtype}"
    if any(x.ndim and x.shape[-1] > MAX_WIDTH for x in (query, value)):
        return f"a head is wider than {MAX_WIDTH}"
    if not (0 <= dropout <= 1 and abs(scale or 0) <= _LARGEST_SCALE):
        return "dropout_p or scale is out of range"
    return _fault_of(query.device)


def _serve(arguments: tuple[Any, ...], keywords: dict[str, Any], chosen: bool) -> Tensor:
    math = chosen and allowed_kernels() == _MATH_ALONE
    with options(precise=True) if math else nullcontext():
        out = attend_generally(attend_with_all_derivatives, *arguments, **keywords)
    if not out.requires_grad or type(out) is not Tensor:
        return out
    # The math backend's gradient does not need its output, so programs change that in place.
    if math or (not chosen and torch._fused_sdp_choice(*arguments, **keywords) == _MATH):
        return out.clone()
    return out


def _hand_back(
    arguments: tuple[Any, ...], keywords: dict[str, Any], reason: str, detail: str = ""
) -> Tensor:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    out: Tensor = _OPERATOR._op_dk(key, *arguments, **keywords)
    count_hand_back(reason, detail)  # not before: an invalid call gets PyTorch's error alone
    return out


def router(usual_kernels: tuple[bool, ...], force: bool) -> Callable[..., Tensor]:
    """The operator's kernel. Other kernels than the usual ones mean a call under `sdpa_kernel`."""

    def route(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        global _served
        chosen = allowed_kernels() != usual_kernels
        if not (chosen or dropout_p):  # the dispatcher has dealt with autocast and tracing
            causal = TOP_LEFT if is_causal else 0
            out = attend_quickly(query, key, value, attn_mask, causal, scale, enable_gqa)
            if out is not None:
                _served += 1
                return out
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        keywords = {"scale": scale, "enable_gqa": enable_gqa}
        if chosen and not force:
            return _hand_back(arguments, keywords, "sdpa_kernel chose a backend")
        if reason := _reason_to_hand_back(arguments, scale):
            return _hand_back(arguments, keywords, reason)
        try:
            out = _serve(arguments, keywords, chosen)
        except (_binding.UnsupportedError, torch.OutOfMemoryError):
            raise  # the caller forced that backend, or is waiting to hear of this
        except (ValueError, BufferError, RuntimeError) as error:
            refusal = f": {error}"
        else:
            _served += 1
            return out
        return _hand_back(arguments, keywords, "it refuses the call", refusal)

    return route
