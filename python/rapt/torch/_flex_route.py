"""Stands in for PyTorch's flex_attention, at the higher-order operator that every call reaches."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from ._flex import attend_as_captured
from ._route import Router

_thread = threading.local()  # a call that was handed back comes by again, for each dispatch key


def _serve(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Tensor, ...]:
    out, *statistics = attend_as_captured(*arguments, **keywords)
    options = arguments[6] if len(arguments) > 6 else keywords["kernel_options"]
    # The operator's are in powers of two, but for the backend whose own are natural.
    unit = 1 if options.get("BACKEND") == "FLASH" and _has_natural_flash() else math.log2(math.e)
    return out, *(x * unit for x in statistics)


def _has_natural_flash() -> bool:
    function = import_module("torch.nn.attention.flex_attention").flex_attention
    inner = (each for each in function.__code__.co_consts if hasattr(each, "co_varnames"))
    return any("stats_are_log2" in each.co_varnames for each in inner)


def _hand_back(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    _thread.hands_back = True
    try:
        return original(*arguments, **keywords)
    finally:
        _thread.hands_back = False


def flex_replacements(router: Router) -> Iterator[tuple[Any, str, Any]]:
    """Attributes to replace, as their owner, name and value."""
    module = import_module("torch.nn.attention.flex_attention")
    if not hasattr(module, "AuxRequest"):  # before 2.9 the operator had other results
        return
    operator_type = type(module.flex_attention_hop)
    original, check_device = operator_type.__call__, module._validate_device

    def route(operator: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(_thread, "hands_back", False):
            return original(operator, *arguments, **keywords)
        return router.serve_or_hand_back(
            partial(_serve, arguments, keywords),
            partial(_hand_back, original, operator, *arguments, **keywords),
            router.reason_to_hand_back(*arguments[:3]),
        )

    def check_other_devices(query: Tensor, key: Tensor, value: Tensor) -> None:
        """PyTorch refuses to train on the CPU."""
        if query.device.type != "cpu":
            check_device(query, key, value)

    yield operator_type, "__call__", route
    yield module, "_validate_device", check_other_devices
    yield module, "_WARNINGS_SHOWN", {*module._WARNINGS_SHOWN, "flex_attention_performance"}
