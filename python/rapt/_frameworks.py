"""What the entry points need from a kind of array."""

from collections.abc import Sequence
from typing import Any, Protocol

Array = Any
Fields = dict[str, Any]  # of a C struct, by name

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
    "seed_offset",
    "block_mask",
    "partial_blocks",
    "partial_bits",
)
SCALES = ("k_scale", "v_scale")
FORWARD_INPUTS = (*SCALES, "tree_mask", "indices")  # which no backward pass takes
BROADCAST_RANKS = {  # they are matched from the right
    "mask": 4,
    "bias": 4,
    "alibi": 2,
    "sinks": 1,
    "k_scale": 2,
    "v_scale": 2,
    "tree_mask": 3,
    "indices": 4,
    "block_mask": 4,
    "partial_blocks": 4,
}
TOP_LEFT, BOTTOM_RIGHT = 1, 2
MAX_MERGE_PARTS = 16
MAX_WIDTH = 1024


class Framework(Protocol):
    """Its modules are `_arrays`, for NumPy and CuPy, and `_tensors`, for PyTorch."""

    def attend(self, fields: Fields, token_major: bool, return_lse: bool) -> tuple[Array, Array]:
        """Run attention. The output is made here unless `fields` has one."""

    def explain(self, fields: Fields, token_major: bool) -> tuple[str, str, int, str]: ...

    def merge(
        self, outs: list[Array], lses: list[Array], token_major: bool, wide: bool
    ) -> tuple[Array, Array]:
        """Join up to MAX_MERGE_PARTS, into the last part's dtype or, if `wide`, at least fp32."""

    def append(self, fields: Fields, token_major: bool) -> tuple[Array, Array]:
        """Return the new lengths and the rotated queries, where old ones are given."""


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from the outermost in. Those that broadcast keep their places."""
    moving = sorted(
        (i for i, stride in enumerate(strides) if stride), key=lambda i: -abs(strides[i])
    )
    return [moving.pop(0) if stride else i for i, stride in enumerate(strides)]


def lse_shape(q: Array, token_major: bool) -> tuple[int, int, int]:
    batch, middle, inner, _ = q.shape
    return (batch, inner, middle) if token_major else (batch, middle, inner)
