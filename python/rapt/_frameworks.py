"""What the entry points need from a kind of array."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

Array = Any
Fields = dict[str, Any]

INPUTS = (
    "q",
    "k",
    "v",
    "mask",
    "bias",
    "alibi",
    "sinks",
    "q_offsets",
    "k_offsets",
    "k_lengths",
    "pages",
)
TENSOR_FIELDS = frozenset((*INPUTS, "out", "lse"))


class Framework(Protocol):
    """Its modules are `_arrays`, for NumPy and CuPy, and `_tensors`, for PyTorch."""

    def attend(self, fields: Fields, token_major: bool, return_lse: bool) -> tuple[Array, Array]:
        """Run attention. The output is made here unless `fields` has one."""

    def new_output(self, q: Array, v: Array) -> Array: ...

    def exported(self, fields: Fields) -> Fields:
        """The fields as the binding reads them."""


_known: dict[type, Framework] = {}


def framework_of(array: Array, name: str) -> Framework:
    framework = _known.get(type(array))
    if framework is None:
        if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
            from . import _tensors

            framework = _tensors
        elif type(array).__module__.partition(".")[0] in ("numpy", "cupy"):
            from . import _arrays

            framework = _arrays
        else:
            raise TypeError(f"{name} is of {type(array)}; expected a PyTorch, NumPy or CuPy array")
        _known[type(array)] = framework
    return framework


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from the outermost in. Those that broadcast keep their places."""
    moving = sorted(
        (i for i, stride in enumerate(strides) if stride), key=lambda i: -abs(strides[i])
    )
    return [moving.pop(0) if stride else i for i, stride in enumerate(strides)]


def lse_shape(q: Array, token_major: bool) -> tuple[int, int, int]:
    batch, middle, inner, _ = q.shape
    return (batch, inner, middle) if token_major else (batch, middle, inner)
