"""Reads what one of transformers' mask functions means, without evaluating it."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

_COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"


@dataclass
class Pattern:
    """A query sees the keys that meet all of these conditions."""

    causal: bool = False
    window: tuple[int, int | None] | None = None
    documents: Tensor | None = None  # (batch, length): a number that a document's tokens share
    chunks: tuple[int, Tensor] | None = None  # their size, and where each row's first one starts


def _variables(function: Any, factory: str) -> dict[str, Any]:
    """What `function` closes over, if that factory of transformers made it."""
    if torch.compiler.is_compiling() and not _COMPILER_READS_CLOSURES:
        return {}
    if not isinstance(function, FunctionType) or function.__module__ != masking_utils.__name__:
        return {}
    if not function.__qualname__.startswith(f"{factory}.<locals>."):
        return {}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _conditions(function: Any) -> list[Any]:
    """The functions that must all hold."""
    parts = _variables(function, "and_masks").get("mask_functions")
    if parts is None:
        return [function]
    # Inside a document, position_ids differ as indices do, and a chunk is all that can tell.
    if len(parts) == 2 and _variables(parts[1], "packed_sequence_mask_function"):
        remapped = _variables(parts[0], "remap_positions_for_packed_sequence")
        parts = remapped.get("mask_function", parts[0]), parts[1]
    return [condition for part in parts for condition in _conditions(part)]


def recognise(function: Any) -> Pattern | None:
    """None unless every part of `function` is known."""
    pattern = Pattern()
    for part in _conditions(function):
        behind = _variables(part, "sliding_window_overlay")
        around = _variables(part, "sliding_window_bidirectional_overlay")
        packed = _variables(part, "packed_sequence_mask_function")
        chunked = _variables(part, "chunked_overlay")
        is_whole = pattern.documents is None and pattern.chunks is None
        if part is masking_utils.causal_mask_function:
            pattern.causal = True
        elif behind and behind["sliding_window"] > 0 and pattern.window is None:
            pattern.window = behind["sliding_window"] - 1, None
        elif around and pattern.window is None:
            pattern.window = around["sliding_window"], around["sliding_window"]
        elif packed and is_whole:
            pattern.documents = packed["packed_sequence_mask"]
        elif chunked and is_whole:
            pattern.chunks = chunked["chunk_size"], chunked["left_padding"]
        elif part is not getattr(masking_utils, "bidirectional_mask_function", None):
            return None
    return pattern
