"""Routes PyTorch's own attention operator to rapt."""

import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.backends import cuda, mha
from torch.compiler import config

from .. import __version__
from .._options import options
from ._sdpa import scaled_dot_product_attention

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_KEYS = ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA")  # inference mode skips the autograd ones
_OWN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class _Activation:
    library: torch.library.Library
    force: bool
    kernels: tuple[bool, ...]  # what sdpa_kernel allowed at the time
    fast_path: bool
    cache_tag: str


_active: _Activation | None = None
_served = 0
_handed_back: Counter[str] = Counter()


def _allowed_kernels() -> tuple[bool, ...]:
    return (
        cuda.math_sdp_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


def _reason_to_hand_back(tensors: tuple[Tensor | None, ...], chosen: bool) -> str | None:
    if chosen:
        return "sdpa_kernel chose a backend"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward mode is active"
    for x in tensors:
        if x is not None and x.is_nested:
            return "a tensor is nested"
        if x is not None and type(x) not in _OWN_TYPES:
            return f"a tensor is a {type(x).__name__}"
        if x is not None and x.dtype not in _FLOATS and x.dtype != torch.bool:
            return f"a tensor is of {x.dtype}"
    return None


def _route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> Tensor:
    global _served
    arguments: tuple[Any, ...] = (query, key, value, attn_mask, *rest)
    kernels, force = _allowed_kernels(), _active and _active.force
    chosen = _active is not None and kernels != _active.kernels
    if reason := _reason_to_hand_back(arguments[:4], chosen and not force):
        _handed_back[reason] += 1
        if _handed_back[reason] == 1:
            warnings.warn(f"rapt leaves attention to PyTorch where {reason}", stacklevel=2)
        out: Tensor = _OPERATOR._op_dk(
            torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords
        )
        return out
    _served += 1
    if chosen and kernels == (True, False, False, False):
        with options(precise=True):
            return scaled_dot_product_attention(*arguments, **keywords)
    return scaled_dot_product_attention(*arguments, **keywords)


def _forget_compiled_code() -> None:
    _OPERATOR._dispatch_cache.clear()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


class _Restore:
    def __init__(self, before: _Activation | None) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._before is None:
            deactivate()
        else:
            activate(force=self._before.force)


def activate(*, force: bool = False) -> _Restore:
    """Serve all calls to PyTorch's scaled_dot_product_attention on the CPU and on CUDA.

    It holds for the process, or until the end of a `with` block. What rapt cannot serve goes back
    to PyTorch, with one warning for each reason. So does a call under `sdpa_kernel`, unless `force`
    is set; the math backend then means `precise`. Code that was compiled before is compiled again.
    """
    global _active
    before = _active
    deactivate()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
        for key in _KEYS:
            library.impl(_OPERATOR, _route, key)
    _active = _Activation(
        library, force, _allowed_kernels(), mha.get_fastpath_enabled(), config.cache_key_tag
    )
    mha.set_fastpath_enabled(False)  # it never reaches the operator
    config.cache_key_tag += (
        f" rapt {__version__} {force}"  # or a warm cache would bring back PyTorch's kernels
    )
    _forget_compiled_code()
    return _Restore(before)


def deactivate() -> None:
    """Undo `activate`."""
    global _active
    if _active is not None:
        _active.library._destroy()
        mha.set_fastpath_enabled(_active.fast_path)
        config.cache_key_tag, _active = _active.cache_tag, None
        _forget_compiled_code()


def stats() -> dict[str, Any]:
    """{"served": count, "handed_back": {reason: count}}. Compiled code counts when it is traced."""
    return {"served": _served, "handed_back": dict(_handed_back)}
