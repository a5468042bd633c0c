"""Runs a GPU call with its score function inside the kernels that the planner chooses."""

import ctypes
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import compress

import torch
from torch import Tensor

from .. import _binding, _kernels, _library
from .._frameworks import Fields
from . import compiler
from .program import Function
from .source import Source, layouts_of, pack_arguments, source_of

_MOST_KERNELS = 3  # a precise backward pass also runs the forward one
_ATTENTION_LAUNCH = re.compile(r"^launch: (\w+_d\d+v\d+_\w+)", re.MULTILINE)

_images: dict[tuple[str, Source, int], bytes] = {}  # the library knows them by their addresses


class _ScoreFunction(ctypes.Structure):
    """As in src/core/plan.h."""

    _fields_ = (
        ("arguments", ctypes.c_char_p),
        ("names", ctypes.c_char_p * _MOST_KERNELS),
        ("images", ctypes.c_char_p * _MOST_KERNELS),
    )


@cache
def _architecture(index: int) -> int:
    return int(_binding.describe_device(1, index).partition(", sm_")[2].partition(",")[0])


def _prepare(
    fields: Fields, gradients: Fields | None, function: Function, sums: Sequence[Tensor | None]
) -> _ScoreFunction | None:
    """Points `fields` at the result, which must outlive the call. None if no kernel serves it."""
    call = _ScoreFunction(pack_arguments(function, sums))
    fields["score_function"] = ctypes.addressof(call)
    text = _library.explain(fields, False, gradients)[3]
    if "launch: reference" in text or not (kernels := _ATTENTION_LAUNCH.findall(text)):
        return None
    architecture = _architecture(fields["q"].device.index or 0)
    program = function.program, layouts_of(function), len(function.integers)
    tracked = tuple(x is not None for x in sums)
    keys = [
        (name, source_of(*program, tracked if "_dq_" in name else ()), architecture)
        for name in kernels
    ]
    if missing := [key for key in keys if key not in _images]:
        with ThreadPoolExecutor() as pool:
            images = list(pool.map(lambda key: compiler.image_of(*key), missing))
        for key, image in zip(missing, images, strict=True):
            _images.setdefault(key, image)
    for i, key in enumerate(keys):
        call.names[i], call.images[i] = key[0].encode(), _images[key]
    return call


def _readable(x: Tensor) -> Tensor:
    """Kernels clamp an index to a tensor's last element."""
    if not x.numel():
        raise IndexError("score_mod indexes a tensor that is empty")
    return x.resolve_neg()


def forward(
    fields: Fields, function: Function, inference: bool
) -> tuple[Tensor, Tensor, Tensor] | None:
    function = function._replace(tensors=list(map(_readable, function.tensors)))
    results = _kernels.new_results(fields, False, False, inference)
    fields = _kernels.with_results(fields, *results)
    if not (call := _prepare(fields, None, function, [None] * len(function.tensors))):
        return None
    _library.attention(fields, False, _kernels.allocate)
    del call
    return results


def backward(
    fields: Fields, function: Function, d_out: Tensor, d_lse: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor] | None:
    """The wanted gradients. The pass for d_q adds up those of the function's tensors."""
    function = function._replace(tensors=list(map(_readable, function.tensors)))
    given, has_sums = _kernels.backward_inputs(fields, d_out, d_lse), any(wanted[3:])
    if has_sums and given["deterministic"]:  # they are added atomically
        return None
    given["deterministic"] |= has_sums  # which gives d_q a pass of its own
    gradients = _kernels.new_gradients(fields, [wanted[0] or has_sums, *wanted[1:3], False, False])
    sums = [
        x.new_zeros(x.shape, dtype=torch.float32) if is_wanted else None
        for x, is_wanted in zip(function.tensors, wanted[3:], strict=True)
    ]
    fields = dict(fields)
    if not (call := _prepare(fields, given | gradients, function, sums)):
        return None
    _library.attention_backward(fields, given | gradients, False, _kernels.allocate)
    del call
    found = [*(gradients.get(f"d_{name}") for name in "qkv"), *sums]
    return [x for x in compress(found, wanted) if x is not None]
