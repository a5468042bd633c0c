"""Options that hold for every entry point: for the process, for a block, or for one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count, takewhile
from typing import Any

from . import _binding

BACKENDS = list(takewhile(bool, map(_binding.backend_name, count())))

_defaults: dict[str, int] = {}
_overrides: ContextVar[dict[str, int] | None] = ContextVar("rapt_options", default=None)


def option_fields(backend: str | None = None, **switches: bool | None) -> dict[str, int]:
    """The options that are given, as fields of the C call."""
    fields = {name: int(bool(on)) for name, on in switches.items() if on is not None}
    if backend is not None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; expected one of {BACKENDS}")
        fields["backend"] = BACKENDS.index(backend)
    return fields


def with_current_options(fields: dict[str, Any]) -> dict[str, Any]:
    overrides = _overrides.get()
    return {**_defaults, **(overrides or {}), **fields} if overrides or _defaults else fields


def set_options(
    *,
    backend: str | None = None,
    precise: bool | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
) -> None:
    """Change the defaults of the whole process. An option that is None stays as it is."""
    _defaults.update(
        option_fields(
            backend, precise=precise, deterministic=deterministic, batch_invariant=batch_invariant
        )
    )


@contextmanager
def options(
    *,
    backend: str | None = None,
    precise: bool | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Override options for a block, in this thread or task. Blocks nest."""
    given = option_fields(
        backend, precise=precise, deterministic=deterministic, batch_invariant=batch_invariant
    )
    token = _overrides.set({**(_overrides.get() or {}), **given})
    try:
        yield
    finally:
        _overrides.reset(token)
