"""Sends CPU tensors to the GPU backends, on the stand-in driver of tests/emulator.

Without a GPU, the fixtures do so for tests that are marked `emulated`. RAPT_EMULATOR may name
another build of the driver than that of `make test`.
"""

import ctypes
import math
import os
from pathlib import Path

import pytest
import torch

from rapt import _binding
from rapt._arrays import _DTYPES

BUILT = Path(__file__).parents[2] / "build/main/tests/emulator/libcuda.so.1"
# The planner sees an H100, so every call takes the launches that it would take there.
SETTINGS = {
    "EMULATED_HOST_ACCESS": "1",
    "EMULATED_PROCESSORS": "132",
    "EMULATED_CACHE_BYTES": "52428800",
}
# Work is counted in multiply-adds on tensor cores. A call of the most takes a second or two.
MOST_WORK, NARROWEST_TILE = 7e7, 64
TRAINING_FACTOR, REFERENCE_FACTOR = 3, 16


def load():
    """Returns None, or the reason that the emulator is not in use."""
    torch.cuda.is_available()  # PyTorch keeps this answer, so it never finds the stand-in
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:
        return "an NVIDIA driver is installed"
    path = os.environ.get("RAPT_EMULATOR")
    if not (path or BUILT.exists()):
        return "it is not built"
    os.environ.update(SETTINGS)
    ctypes.CDLL(os.path.abspath(path or BUILT))  # the binding then finds it by its soname
    return None


def _on_gpu(x):
    """With each tensor described as `rapt._arrays` describes a CuPy array."""
    if isinstance(x, dict):
        return {name: _on_gpu(value) for name, value in x.items()}
    if isinstance(x, list):
        return [_on_gpu(value) for value in x]
    if not isinstance(x, torch.Tensor):
        return x
    dtype = _DTYPES[str(x.dtype).removeprefix("torch.")]
    return x.data_ptr(), dtype, tuple(x.shape), x.stride(), 1, 0, 0


def _allocate(size, index):
    memory = torch.full((size,), 255, dtype=torch.uint8)  # NaN in every float dtype
    return memory.data_ptr(), memory


def _forward_work(fields, token_major):
    q, k, v = (fields[name] for name in "qkv")
    keys = k.shape[1 if token_major else 2]
    if fields.get("pages") is not None:
        keys *= fields["pages"].shape[-1]
    if fields.get("k_lengths") is not None:
        keys = max(fields["k_lengths"].tolist(), default=0)
    widths = sum(max(x.shape[-1], NARROWEST_TILE) for x in (q, v))
    return math.prod(q.shape[:-1]) * keys * widths


def _skip_if_slow(fields, token_major, gradients=None):
    backend, *_ = _binding.explain(fields, token_major, gradients)  # refuses at any size
    trains = fields.get("lse_rest") is not None  # in both passes, so the first is not run in vain
    work = _forward_work(fields, token_major) * (TRAINING_FACTOR if trains else 1)
    if work * (REFERENCE_FACTOR if backend == "reference" else 1) > MOST_WORK:
        pytest.skip("there is no GPU, and the call is too large to emulate")


def _diverted(function):
    return lambda *arguments: function(*map(_on_gpu, arguments))


def divert(monkeypatch):
    """Until `monkeypatch` is undone, every tensor that reaches the binding is on GPU 0."""
    forward, backward = _diverted(_binding.attention), _diverted(_binding.attention_backward)
    tangent = _diverted(_binding.attention_tangent)

    def attention(fields, token_major, allocate):
        _skip_if_slow(fields, token_major)
        forward(fields, token_major, _allocate)

    def attention_backward(fields, gradients, token_major, allocate):
        _skip_if_slow(fields, token_major, gradients)
        backward(fields, gradients, token_major, _allocate)

    def attention_tangent(fields, tangents, token_major, allocate):
        tangent(fields, tangents, token_major, _allocate)

    monkeypatch.setattr(_binding, "attention", attention)
    monkeypatch.setattr(_binding, "attention_tangent", attention_tangent)
    monkeypatch.setattr(_binding, "attention_backward", attention_backward)
    for name in ("cache_append", "explain", "merge", "small_layer"):
        monkeypatch.setattr(_binding, name, _diverted(getattr(_binding, name)))
