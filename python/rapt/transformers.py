"""rapt as an `attn_implementation` of Hugging Face transformers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as masks

from ._attention import BOTTOM_RIGHT, TOP_LEFT
from ._frameworks import Fields
from ._tensors import attend, autocast, is_autocasting

__all__ = ["register"]

_METADATA = tuple(
    getattr(Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda")
)


class _LazyMask(Tensor):
    """Stands for a (batch, 1, queries, keys) mask, which is built if a model computes with it."""

    fields: Fields
    build: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (*_METADATA, Tensor.size, Tensor.dim):
            args, kwargs = tree_map_only(cls, lambda mask: mask.build(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _closed_over(function: Any, like: Any) -> Any:
    """What `function` closes over, if it was made by the same factory as `like`."""
    return (
        function.__closure__[0].cell_contents
        if getattr(function, "__code__", None) is like.__code__
        else None
    )


def _recognise(function: Any) -> Fields | None:
    if function is masks.bidirectional_mask_function:
        return {}
    if function is masks.causal_mask_function:
        return {"causal": True}
    parts = list(_closed_over(function, masks.and_masks()) or ())
    if len(parts) == 2 and parts[1] is masks.causal_mask_function:
        window = _closed_over(parts[0], masks.sliding_window_overlay(1))
        if isinstance(window, int):
            return {"causal": True, "window_left": window - 1}
    return None


def _make_mask(**request: Any) -> Tensor | None:
    """Flags and a key mask, but only for mask functions that are known to mean just that."""
    if torch.compiler.is_compiling():
        return masks.sdpa_mask(**request)
    queries, keys = request["q_length"], request["kv_length"]
    q_offset, kv_offset = request.get("q_offset", 0), request.get("kv_offset", 0)
    fields = _recognise(request.get("mask_function", masks.causal_mask_function))
    if fields is None or not (isinstance(q_offset, int) and isinstance(kv_offset, int)):
        return masks.sdpa_mask(**request)
    if "causal" in fields:
        if q_offset - kv_offset not in (0, keys - queries):
            return masks.sdpa_mask(**request)
        fields["causal"] = TOP_LEFT if q_offset == kv_offset else BOTTOM_RIGHT
    padding = masks.prepare_padding_mask(request.get("attention_mask"), keys, kv_offset)
    if padding is not None:
        fields["mask"] = padding[:, None, None, kv_offset : kv_offset + keys].bool()
    shell = torch.ones((), dtype=torch.bool, device=request.get("device", "cpu"))
    mask = shell.expand(request["batch_size"], 1, queries, keys).as_subclass(_LazyMask)
    in_full = {**request, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask.fields, mask.build = fields, cache(partial(masks.sdpa_mask, **in_full))  # type: ignore[assignment]
    return mask


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    fields: Fields = {
        "scale": scaling,
        "dropout": dropout,
        "softcap": more.get("softcap"),
        "sinks": more.get("s_aux"),
    }
    bias = more.get("position_bias")
    if isinstance(attention_mask, _LazyMask):
        fields.update(attention_mask.fields)
    elif attention_mask is None:
        if query.shape[2] > 1 and (
            getattr(module, "is_causal", True) if is_causal is None else is_causal
        ):
            fields["causal"] = TOP_LEFT
    elif attention_mask.dtype == torch.bool:
        fields["mask"] = attention_mask[..., : key.shape[2]]
    else:
        added = attention_mask[..., : key.shape[2]]
        bias = added if bias is None else bias + added
    if more.get("cu_seq_lens_q") is not None and len(query) == 1:
        fields.update(q_offsets=more["cu_seq_lens_q"], k_offsets=more["cu_seq_lens_k"])
    if is_autocasting(query):
        query, key, value, bias = autocast(query, key, value, bias)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return attend({"q": q, "k": k, "v": v, "bias": bias, **fields}, True, False)[
        0
    ].contiguous(), None


def register() -> None:
    """Enable `attn_implementation="rapt"`."""
    AttentionInterface.register("rapt", _attention)
    AttentionMaskInterface.register("rapt", _make_mask)
