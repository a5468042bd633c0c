"""A mask that is keywords to rapt, and eager attention's own mask to everything else."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

Keywords = dict[str, Any]

_ALIASES = (Tensor.contiguous, Tensor.detach)
_METADATA = (
    *("size", "dim", "numel", "stride", "storage_offset", "is_floating_point", "is_contiguous"),
    *("is_complex", "is_conj", "is_neg", "is_inference", "untyped_storage", "_is_view"),
    *("get_device", "ndimension", "nelement", "element_size", "is_signed", "is_same_size"),
    *("__get__", "__set__", "__len__"),  # properties, such as shape and requires_grad
)
_VIEWS = tuple(getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real"))


def visible(request: Keywords) -> Tensor:
    """The whole (batch, 1, queries, keys) mask that transformers asked for. True attends."""
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return cast(Tensor, masking_utils.sdpa_mask(**{**request, **never_skip}))


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    zero = torch.zeros((), dtype=dtype, device=mask.device)
    return torch.where(mask, zero, torch.finfo(dtype).min)


class LazyMask(Tensor):
    """Has no elements until a model computes with it.

    Models take any implementation that they do not know for eager, and some add the mask to scores
    of their own. So what they find here is additive, and never bool.
    """

    request: Keywords  # transformers' description of the mask
    keywords: Keywords  # of rapt.attention, which mean the same together with `documents`
    documents: Keywords  # those that keep packed documents apart
    elements: Tensor | None

    def built(self) -> Tensor:
        if self.elements is None:
            with torch.inference_mode(False):  # so that edits are counted
                self.elements = additive(visible(self.request), self.dtype)
        return self.elements

    def may_be_edited(self) -> bool:
        if self.elements is None:
            return False
        return torch.compiler.is_compiling() or self.elements._version > 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ALIASES and not kwargs:
            return args[0]
        if func is Tensor.to and isinstance(args[0], cls):
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if like.to(*args[1:], **kwargs) is like:
                return args[0]
        if func.__name__ not in _METADATA or func in _VIEWS:
            args, kwargs = tree_map_only(cls, cls.built, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
