"""Stands in for PyTorch's flex_attention, at the higher-order operator that every call reaches."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .._operators import named
from .._tensors import is_sharded
from ._flex import attend_as_captured
from ._route import Router

_ARGUMENTS = ("query", "key", "value", "score_mod", "block_mask", "scale", "kernel_options")
_thread = threading.local()  # a call that was handed back comes by again, for each dispatch key


def _serve(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """The operator's LSE and maxima are in powers of two."""
    out, lse, maxima = attend_as_captured(*arguments, **keywords)
    return out, lse / math.log(2), maxima / math.log(2)


def _reason_to_hand_back(router: Router, *arguments: Any, **keywords: Any) -> str | None:
    call = named(_ARGUMENTS, arguments[: len(_ARGUMENTS)]) | keywords
    inputs, options = [call[name] for name in _ARGUMENTS[:3]], call["kernel_options"]
    if any(x.is_nested or is_sharded(x) for x in inputs):
        return "flex_attention gets a nested or a sharded tensor"
    if options.get("BACKEND") == "FLASH":
        return "kernel_options chose a backend"
    if options.get("OUTPUT_MAX") and not router.force:
        return "max_scores is asked for, which its kernels do not give"
    return router.reason_to_hand_back(*inputs)


def _hand_back(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    _thread.hands_back = True
    try:
        return original(*arguments, **keywords)
    finally:
        _thread.hands_back = False


def flex_replacements(router: Router) -> Iterator[tuple[Any, str, Any]]:
    """Attributes to replace, as their owner, name and value."""
    if torch.__version__ < "2.9":  # whose operator has other results
        return
    module = import_module("torch.nn.attention.flex_attention")
    operator_type = type(module.flex_attention_hop)
    original, check_device = operator_type.__call__, module._validate_device

    def route(operator: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(_thread, "hands_back", False):
            return original(operator, *arguments, **keywords)
        return router.serve_or_hand_back(
            partial(_serve, *arguments, **keywords),
            partial(_hand_back, original, operator, *arguments, **keywords),
            _reason_to_hand_back(router, *arguments, **keywords),
        )

    def check_other_devices(query: Tensor, key: Tensor, value: Tensor) -> None:
        """PyTorch refuses to train on the CPU."""
        if query.device.type != "cpu":
            check_device(query, key, value)

    yield operator_type, "__call__", route
    yield module, "_validate_device", check_other_devices
    yield module, "_WARNINGS_SHOWN", {*module._WARNINGS_SHOWN, "flex_attention_performance"}
