import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import emulator
from rapt import _binding

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
WHY_NO_EMULATOR = emulator.load()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the GPU


def pytest_collection_modifyitems(items):
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or given.get("device") == "cuda":
            item.add_marker("gpu")


def take_gpu(request, monkeypatch):
    """Where to make tensors for the GPU backends. The emulator's are on the CPU."""
    if torch.cuda.is_available():
        return "cuda"
    if not request.node.get_closest_marker("emulated"):
        pytest.skip("there is no GPU")
    if WHY_NO_EMULATOR:
        pytest.skip(f"there is no GPU, and no emulator as {WHY_NO_EMULATOR}")
    emulator.divert(monkeypatch)
    return "cpu"


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Makes tensors on each device in turn."""
    name = take_gpu(request, monkeypatch) if request.param == "cuda" else "cpu"
    torch.manual_seed(0)
    return name


@pytest.fixture
def on_gpu(request, device):
    """Whether the GPU backends serve `device`, which its name does not tell on the emulator."""
    return request.node.callspec.params["device"] == "cuda"


@pytest.fixture
def gpu(request, monkeypatch):
    name = take_gpu(request, monkeypatch)
    torch.manual_seed(0)
    return name


@pytest.fixture
def hopper(gpu):
    if "sm_90," not in _binding.describe_device(1, 0):
        pytest.skip("the GPU is not a Hopper")


@pytest.fixture(params=["decode", "hopper", "mma"])
def gpu_backend(request, gpu):
    """Each in turn, for a test that must reach it whatever the costs say."""
    if request.param == "hopper":
        request.getfixturevalue("hopper")
    return request.param
