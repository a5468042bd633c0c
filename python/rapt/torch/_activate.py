"""Routes PyTorch's own attention operator to rapt."""

import sys
import warnings
from dataclasses import dataclass
from functools import partial

import torch
from torch.compiler import config

from .. import _binding
from ._fused_layer import route_fused_layer
from ._route import allowed_kernels, router

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_SDPA_KEYS = ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA")  # inference mode skips autograd's
_FUSED_LAYER = torch.ops.aten._native_multi_head_attention.default
_FUSED_LAYER_KEYS = ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA")


@dataclass
class _Activation:
    library: torch.library.Library
    force: bool
    cache_tag: str


_active: _Activation | None = None


def _forget_compiled_code() -> None:
    _SDPA._dispatch_cache.clear()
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
    library, route = torch.library.Library("aten", "IMPL"), router(allowed_kernels(), force)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
        for key in _SDPA_KEYS:
            library.impl(_SDPA, route, key)
        for key in _FUSED_LAYER_KEYS:
            if torch._C._dispatch_has_kernel_for_dispatch_key(_FUSED_LAYER.name(), key):
                original = torch.library.get_kernel(_FUSED_LAYER, key).call_boxed
                library.impl(
                    _FUSED_LAYER, partial(route_fused_layer, original), key, with_keyset=True
                )
    _active = _Activation(library, force, config.cache_key_tag)
    # Or a warm cache would bring back PyTorch's kernels.
    config.cache_key_tag += f" rapt {_binding.version} {force}"
    _forget_compiled_code()
    return _Restore(before)


def deactivate() -> None:
    """Undo `activate`."""
    global _active
    if _active is not None:
        _active.library._destroy()
        config.cache_key_tag, _active = _active.cache_tag, None
        _forget_compiled_code()
