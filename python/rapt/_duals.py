"""Tells whether tensors may carry forward mode's tangents."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

_ASKED_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
were_compiled = False


def is_in_forward_mode(*tensors: Any) -> bool:
    """A compiled graph opens dual levels without telling `forward_ad`, so tensors are asked."""
    global were_compiled
    if forward_ad._current_level >= 0:  # torch.func.jvp sets it too
        were_compiled |= type(tensors[0]) is FakeTensor
        return True
    if not were_compiled or torch._C._are_functorch_transforms_active():
        return False
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality):
        return False  # below autograd there are no tangents, and asking is an error
    return any(
        forward_ad.unpack_dual(x, level=0).tangent is not None
        for x in tensors
        if type(x) in _ASKED_TYPES and not (x.is_nested or x.is_inference())
    )


def is_differentiated(*tensors: torch.Tensor) -> bool:
    """In either mode, or perhaps by a transform of `torch.func`."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    if torch.compiler.is_compiling():
        return forward_ad._current_level >= 0
    return torch._C._are_functorch_transforms_active() or is_in_forward_mode(*tensors)
