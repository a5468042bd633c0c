"""NumPy and CuPy arrays."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any

from . import _library
from ._frameworks import FORWARD_INPUTS, INPUTS, Array, Fields, lse_shape, memory_order
from ._options import with_current_options

_DTYPES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "float64": 4,
    "bool": 5,
    "int32": 6,
    "int64": 7,
    "float8_e4m3fn": 8,
}
_WRITTEN = ("out", "k_cache", "v_cache")
_OF_APPEND = ("offsets", "new_lengths", "cos", "sin", "q_out", "slots", "positions")
_ARRAYS = frozenset((*INPUTS, *FORWARD_INPUTS, *_WRITTEN, *_OF_APPEND, "lse"))


def _is_on_gpu(array: Array) -> bool:
    return type(array).__module__.startswith("cupy")


def _describe(array: Array, name: str) -> tuple[Any, ...]:
    if not hasattr(array, "flags"):
        raise TypeError(f"{name} is of {type(array)}; expected a NumPy or CuPy array, like q")
    dtype = _DTYPES.get(array.dtype.name) if array.dtype.isnative else None
    if dtype is None:
        raise ValueError(f"{name} has dtype {array.dtype}; expected one of {', '.join(_DTYPES)}")
    if any(stride % array.itemsize for stride in array.strides):
        raise ValueError(f"{name} has strides {array.strides}; expected whole elements")
    layout = (dtype, array.shape, tuple(stride // array.itemsize for stride in array.strides))
    if _is_on_gpu(array):
        with array.device:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr
        return (array.data.ptr, *layout, 1, array.device.id, stream)
    if name in _WRITTEN and not array.flags.writeable:
        raise ValueError(f"{name} is read-only; expected an array that can be written")
    return (array.__array_interface__["data"][0], *layout, 0, 0, 0)


def _exported(fields: Fields) -> Fields:
    return {
        name: _describe(value, name) if name in _ARRAYS and value is not None else value
        for name, value in fields.items()
    }


def _new_array(like: Array, shape: Sequence[int], dtype: Any) -> Array:
    if not _is_on_gpu(like):
        return sys.modules["numpy"].empty(shape, dtype)
    with like.device:
        return sys.modules["cupy"].empty(shape, dtype)


def _new_output(q: Array, v: Array) -> Array:
    shape, order = (*q.shape[:-1], v.shape[-1]), memory_order(q.strides)
    dense = _new_array(q, [shape[i] for i in order], q.dtype)
    return dense.transpose([order.index(i) for i in range(q.ndim)])


def _allocate(size: int, index: int) -> tuple[int, Any]:
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(index):
        memory = cuda.alloc(size)
    return memory.ptr, memory


def attend(fields: Fields, token_major: bool, return_lse: bool) -> tuple[Array, Array]:
    q = fields["q"]
    if fields.get("dropout"):
        fields["seed"] = secrets.randbits(63)
    if fields.get("out") is None:
        fields["out"] = _new_output(q, fields["v"])
    fields["lse"] = _new_array(q, lse_shape(q, token_major), "float32") if return_lse else None
    _library.attention(_exported(with_current_options(fields)), token_major, _allocate)
    return fields["out"], fields["lse"]


def explain(fields: Fields, token_major: bool) -> tuple[str, str, int, str]:
    fields = {"out": _new_output(fields["q"], fields["v"]), **with_current_options(fields)}
    return _library.explain(_exported(fields), token_major)


def merge(
    outs: list[Array], lses: list[Array], token_major: bool, wide: bool
) -> tuple[Array, Array]:
    last = outs[-1]
    out = _new_array(last, last.shape, "float64") if wide else _new_output(last, last)
    results = {"out": out, "lse": _new_array(out, lse_shape(out, token_major), "float32")}
    parts = [_describe(x, "outs") for x in outs], [_describe(x, "lses") for x in lses]
    _library.merge(*parts, _exported(results), token_major)
    return out, results["lse"]


def append(fields: Fields, token_major: bool) -> tuple[Array, Array]:
    lengths, q = fields["k_lengths"], fields["q"]
    if lengths is not None:
        fields["new_lengths"] = _new_array(lengths, lengths.shape, lengths.dtype)
    fields["q_out"] = None if q is None else _new_output(q, q)
    _library.cache_append(_exported(fields), token_major)
    return fields.get("new_lengths"), fields["q_out"]
