"""rapt as an attention backend of vLLM: `vllm serve ... --attention-backend RAPT`."""

from importlib import import_module

__all__ = ["register"]


def register() -> None:
    """Add the name RAPT to vLLM's backends. vLLM calls this itself, in each of its processes."""
    # An error here would stop every vLLM beside rapt, so one that takes no new names is left alone.
    try:
        backends = import_module("vllm.v1.attention.backends.registry").AttentionBackendEnum
    except (ImportError, AttributeError):
        return
    if hasattr(backends, "register") and "RAPT" not in backends.__members__:
        backends.register("RAPT", f"{__name__}._backend.RaptBackend")
