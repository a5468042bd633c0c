"""Exact attention for PyTorch, NumPy and CuPy arrays, on CPUs and NVIDIA GPUs."""

from importlib import import_module
from types import ModuleType

from . import _binding
from ._attention import Explanation, attention, explain
from ._binding import UnsupportedError
from ._cache import append
from ._merge import merge
from ._options import options, set_options
from ._stand_in import stand_in

__version__ = (
    f"{_binding.version // 10000}.{_binding.version // 100 % 100}.{_binding.version % 100}"
)
__all__ = [
    "Explanation",
    "UnsupportedError",
    "append",
    "attention",
    "explain",
    "merge",
    "options",
    "set_options",
    "stand_in",
]

_ADAPTERS = (
    "distributed",
    "flash_attn",
    "flash_attn_3",
    "jax",
    "torch",
    "transformers",
    "xformers",
)


def __getattr__(name: str) -> ModuleType:
    """Import an adapter, and with it its framework, only when it is first used."""
    if name in _ADAPTERS:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
