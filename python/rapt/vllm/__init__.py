"""rapt as an attention backend of vLLM: `vllm serve ... --attention-backend RAPT`."""

from contextlib import suppress
from importlib import import_module
from typing import Any

__all__ = ["register"]

_REGISTRY = "vllm.v1.attention.backends.registry"


def _member() -> Any:
    backends = import_module(_REGISTRY).AttentionBackendEnum
    if "RAPT" not in backends.__members__:
        member = backends.register("RAPT", f"{__name__}._backend.RaptBackend")
        # A spawned process unpickles the user's selection before it loads any plugin.
        member.__reduce_ex__ = lambda protocol: (_member, ())
    return backends.RAPT


def register() -> None:
    """Add the name RAPT to vLLM's backends. vLLM calls this itself, in each of its processes."""
    # An error would stop every vLLM beside rapt, so one too old to take new names is left alone.
    with suppress(ImportError, AttributeError):
        _member()
