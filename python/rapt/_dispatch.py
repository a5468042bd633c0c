"""Finds the framework of an array, and imports its module when it is first needed."""

import sys

from ._frameworks import Array, Framework


def framework_of(array: Array, name: str) -> Framework:
    # A module is in sys.modules while another thread still runs it. Only an import waits for that.
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        import rapt._tensors as tensors

        return tensors
    if hasattr(array, "__array_interface__") or hasattr(array, "__cuda_array_interface__"):
        import rapt._arrays as arrays

        return arrays
    raise TypeError(f"{name} is of {type(array)}; expected a PyTorch, NumPy or CuPy array")


if sys.modules.get("torch"):  # a policy or a saved program may name the operators before any call
    import rapt._tensors  # noqa: F401
