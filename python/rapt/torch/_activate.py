"""Routes PyTorch's own attention operators to rapt."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch.nested._internal import ops as jagged

from .. import _binding
from ._flex_route import flex_replacements
from ._fused_layer import route_fused_layer
from ._route import Router, allowed_kernels
from ._varlen import route_varlen, varlen_operators

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_KEYS = ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA")  # inference mode skips autograd's
_VMAP_KEYS = ("FuncTorchBatched", "FuncTorchVmapMode")
_FUSED_LAYER = torch.ops.aten._native_multi_head_attention.default


@dataclass
class _Activation:
    force: bool
    undo: ExitStack


_active: _Activation | None = None


def _replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _override(
    library: torch.library.Library, operator: Any, key: str, route: Callable[..., Any]
) -> None:
    original = torch.library.get_kernel(operator, key).call_boxed
    library.impl(operator, partial(route, original), key, with_keyset=True)


def _override_fused_layer(library: torch.library.Library, device: str) -> None:
    nested = f"NestedTensor{device}"
    if hasattr(torch.library, "get_kernel"):
        for key in (device, nested):
            _override(library, _FUSED_LAYER, key, route_fused_layer)
        return

    def original(_: Any, *arguments: Any) -> Any:  # one kernel has both keys, so this one stays
        return _FUSED_LAYER._op_dk(getattr(DispatchKey, nested), *arguments)

    library.impl(_FUSED_LAYER, partial(route_fused_layer, original), device, with_keyset=True)


def _override_all(library: torch.library.Library, router: Router) -> None:
    for key in (*_KEYS, *_VMAP_KEYS):
        library.impl(_SDPA, router.stand_in_for(), key)
    for device in ("CPU", "CUDA"):
        if has_kernel(_FUSED_LAYER.name(), device):
            _override_fused_layer(library, device)


def _tag_compiled_code(undo: ExitStack, tag: str) -> None:
    """Or a warm cache would bring back PyTorch's kernels."""
    config = import_module("torch.compiler.config")
    if hasattr(config, "cache_key_tag"):
        _replace(undo, config, "cache_key_tag", config.cache_key_tag + tag)
    else:  # the one cache that is consulted before attention is traced
        _replace(undo, import_module("torch._functorch.config"), "enable_autograd_cache", False)


def _forget_compiled_code() -> None:
    for operator in (_SDPA, *varlen_operators()):
        operator._dispatch_cache.clear()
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
    """Serve PyTorch's scaled_dot_product_attention, varlen_attn and flex_attention.

    It holds for the process, or until the end of a `with` block. What rapt cannot serve goes back
    to PyTorch, with one warning for each reason. So do a call under `sdpa_kernel` and a large
    unmasked one on sm_100, unless `force` is set; the math backend then means `precise`. Code that
    was compiled before is compiled again.
    """
    global _active
    before = _active
    deactivate()
    router, undo = Router(allowed_kernels(), force), ExitStack()
    aten, varlen = (torch.library.Library(name, "IMPL") for name in ("aten", "torch_attn"))
    undo.callback(aten._destroy)
    undo.callback(varlen._destroy)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
        _override_all(aten, router)
        for operator in varlen_operators():
            for key in _KEYS:
                _override(varlen, operator, key, partial(route_varlen, router, operator))
    name = "jagged_scaled_dot_product_attention"  # these calls never reach the dispatcher
    _replace(undo, jagged, name, router.stand_in_for(getattr(jagged, name)))
    for replacement in flex_replacements(router):
        _replace(undo, *replacement)
    _tag_compiled_code(undo, f" rapt {_binding.version} {force}")
    _active = _Activation(force, undo)
    _forget_compiled_code()
    return _Restore(before)


def deactivate() -> None:
    """Undo `activate`."""
    global _active
    if _active is not None:
        _active.undo.close()
        _active = None
        _forget_compiled_code()
