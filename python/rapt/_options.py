"""Options that hold for every entry point: for the process, for a block, or for one call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from typing import Any

from . import _binding

BACKENDS = list(takewhile(bool, map(_binding.backend_name, count())))

_defaults: dict[str, int] = {}
_thread = threading.local()  # which torch.compile can trace and guard, unlike a ContextVar
_thread.overrides = None  # other threads pay a little more, for a missing attribute


def option_fields(
    backend: str | None,
    precise: bool | None,
    deterministic: bool | None,
    batch_invariant: bool | None,
) -> dict[str, int]:
    """The options that are given, as fields of the C call."""
    fields = {}
    if backend is not None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; expected one of {BACKENDS}")
        fields["backend"] = BACKENDS.index(backend)
    if precise is not None:
        fields["precise"] = bool(precise)
    if deterministic is not None:
        fields["deterministic"] = bool(deterministic)
    if batch_invariant is not None:
        fields["batch_invariant"] = bool(batch_invariant)
    return fields


def with_current_options(fields: dict[str, Any]) -> dict[str, Any]:
    overrides = getattr(_thread, "overrides", None)
    return {**_defaults, **(overrides or {}), **fields} if overrides or _defaults else fields


def set_options(
    *,
    backend: str | None = None,
    precise: bool | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
) -> None:
    """Change the defaults of the whole process. An option that is None stays as it is.

    Args:
        backend: "auto", or one to force: "hopper", "decode", "mma", "cpu" or "reference".
        precise: keep a 16-bit call's softmax weights at twice their usual precision.
        deterministic: make every gradient repeat bit for bit.
        batch_invariant: make a sequence's bits independent of its batch and its padding.
    """
    for name, value in option_fields(backend, precise, deterministic, batch_invariant).items():
        if value:
            _defaults[name] = value
        else:  # so that calls are as cheap as before it was set
            _defaults.pop(name, None)


@contextmanager
def options(
    *,
    backend: str | None = None,
    precise: bool | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Override the options of `set_options` for a block, in this thread. Blocks nest."""
    given = option_fields(backend, precise, deterministic, batch_invariant)
    before = getattr(_thread, "overrides", None)
    _thread.overrides = {**(before or {}), **given}
    try:
        yield
    finally:
        _thread.overrides = before
