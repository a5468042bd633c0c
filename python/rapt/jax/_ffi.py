"""One call of the C library, as an operation that vmap can map. See binding/xla.h."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from .. import _binding, _library
from .._arrays import _DTYPES

Arrays = dict[str, Any]  # by the names of the C fields
Settings = tuple[tuple[str, int | float], ...]  # likewise, and hashable

_TARGET = "rapt_attention"
_CPU, _CUDA = 0, 1
_OF_GRADIENTS = ("d_", "deterministic")

for _platform, _handler in _binding.xla_handlers().items():
    jax.ffi.register_ffi_target(_TARGET, _handler, _platform)


def _describe(name: str, array: Any, first: int, place: tuple[int, int]) -> tuple[Any, ...]:
    """As the handler will see it, but with no memory."""
    if name == "seed_offset":
        return 0, _DTYPES["int64"], (1,), (1,), *place, 0
    shape = array.shape
    strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    if shape[0] == 1 != first:
        shape, strides[0] = (first, *shape[1:]), 0
    return 0, _DTYPES[array.dtype.name], shape, tuple(strides), *place, 0


def _gpus() -> list[int]:
    """The CUDA ordinal of one of each kind."""
    devices = [device for device in jax.local_devices() if device.platform == "gpu"]
    return list({device.device_kind: device.local_hardware_id for device in devices}.values())


def _workspace_bytes(arrays: Arrays, firsts: Mapping[str, int], settings: Settings) -> int:
    """What any of this process's GPUs would need. Raises if the call has no meaning."""
    gpus, most = _gpus(), 1
    for place in [(_CUDA, index) for index in gpus] or [(_CPU, 0)]:
        fields = dict(settings) | {
            name: _describe(name, array, firsts[name], place) for name, array in arrays.items()
        }
        gradients = {name: fields.pop(name) for name in [*fields] if name.startswith(_OF_GRADIENTS)}
        # The call may run elsewhere. If it does run where it is refused, the handler says why.
        with suppress(RuntimeError):
            needed = _library.explain(fields, True, gradients if "d_out" in arrays else None)[2]
            most = max(most, needed if gpus else 0)
    return most


def _run(inputs: Arrays, results: Arrays, batch: int, settings: Settings) -> Arrays:
    arrays = inputs | results
    firsts = dict.fromkeys(arrays, batch)
    if "d_bias" in results:
        firsts["bias"] = firsts["d_bias"] = results["d_bias"].shape[0]
    workspace = jax.ShapeDtypeStruct((_workspace_bytes(arrays, firsts, settings),), np.uint8)
    tensors = {name: np.array([i, firsts[name]], np.int64) for i, name in enumerate(arrays)}
    options = {name: (np.float64 if type(x) is float else np.int64)(x) for name, x in settings}
    operation = jax.ffi.ffi_call(_TARGET, [*results.values(), workspace])
    return dict(zip(results, operation(*inputs.values(), **tensors, **options), strict=False))


def call(inputs: Arrays, results: Arrays, batch: int, settings: Settings) -> Arrays:
    """`results` holds the types of those to return. An input's batch of 1 stands for `batch`."""

    def under_vmap(count: int, flags: list[dict[str, bool]], given: Arrays) -> Any:
        mapped = {name: array for name, array in given.items() if flags[0][name]}
        shared = {name: array for name, array in given.items() if name not in mapped}
        # The mapped axis joins the batch, unless that would copy an input, sum d_bias over the
        # axis, or give dropout other coordinates.
        if (
            "seed_offset" in given
            or any(array.shape[1] != batch for array in mapped.values())
            or any(array.shape[0] != 1 for array in shared.values())
            or any(result.shape[0] != batch for result in results.values())
        ):
            found = jax.lax.map(lambda one: call(shared | one, results, batch, settings), mapped)
        else:
            whole = count * batch
            joined = {name: jax.lax.collapse(array, 0, 2) for name, array in mapped.items()}
            types = {name: x.update(shape=(whole, *x.shape[1:])) for name, x in results.items()}
            found = call(shared | joined, types, whole, settings)
            found = {name: x.reshape(count, batch, *x.shape[1:]) for name, x in found.items()}
        return found, dict.fromkeys(found, True)

    operation = custom_vmap(lambda given: _run(given, results, batch, settings))
    operation.def_vmap(under_vmap)
    return dict(operation(inputs))
