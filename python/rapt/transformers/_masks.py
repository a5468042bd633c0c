"""Turns transformers' request for a mask into flags, a key mask, offsets and lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing
from torch.nn.functional import pad
from transformers import masking_utils

from ._lazy_mask import Keywords, LazyMask, additive, visible
from ._patterns import Pattern, recognise

_DEFAULTS = {
    "mask_function": masking_utils.causal_mask_function,
    "q_offset": 0,
    "kv_offset": 0,
    "allow_is_causal_skip": True,
    "dtype": torch.float32,
    "device": "cpu",
}


def _first_position(positions: Tensor) -> int | None:
    """None unless the host can tell that the rest follow it."""
    if torch.compiler.is_compiling() or (positions.is_cuda and is_current_stream_capturing()):
        return None
    first, *rest = positions.tolist()
    return int(first) if rest == list(range(first + 1, first + len(positions))) else None


def _kept_apart(groups: Tensor) -> Keywords:
    """Confines attention to the runs of equal numbers in (batch, length)."""
    if torch.compiler.is_compiling():  # where no shape may depend on how many runs there are
        return {"mask": groups[:, None, :, None] == groups[:, None, None, :]}
    starts = pad(groups[:, 1:] != groups[:, :-1], (1, 0), value=True)
    offsets = pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()
    return {"q_offsets": offsets, "k_offsets": offsets}


def _aligned(pattern: Pattern, request: Keywords) -> Keywords | None:
    """The flags and lengths that put each query at its place among the keys."""
    if not pattern.causal and pattern.window is None:
        return {}
    queries, keys = request["q_length"], request["kv_length"]
    used = request["q_offset"] - request["kv_offset"] + queries
    keywords: Keywords = {"causal": pattern.causal and "bottom_right", "window": pattern.window}
    # Each step on a static cache takes the same form, or it would be compiled again.
    is_static_step = pattern.causal and queries == 1 and not request["allow_is_causal_skip"]
    if not isinstance(used, Tensor) and used == keys and not is_static_step:
        return keywords
    if not pattern.causal:  # keys after the last query are seen, so they cannot be cut off
        return None
    if not isinstance(used, Tensor):
        if not 0 <= used <= keys:
            return None
        if used == queries and not is_static_step:
            return {**keywords, "causal": "top_left"}
        used = torch.full((), used, device=request["device"])
    return {**keywords, "k_lengths": used.expand(request["batch_size"])}


def _translated(request: Keywords) -> tuple[Keywords, Keywords] | None:
    """A LazyMask's keywords and documents, unless only the whole mask says the same."""
    pattern = recognise(request["mask_function"])
    if pattern is None or request["q_offset"] is None:
        return None
    if (keywords := _aligned(pattern, request)) is None:
        return None
    queries, q_offset = request["q_length"], request["q_offset"]
    keys, first = request["kv_length"], request["kv_offset"]
    if (padding := request.get("attention_mask")) is not None:
        if padding.ndim != 2:
            return None
        if padding.shape[1] < first + keys:  # a static cache's unused keys
            padding = pad(padding, (0, first + keys - padding.shape[1]))
        keywords["mask"] = padding[:, None, None, first : first + keys].bool()
    if pattern.documents is None and pattern.chunks is None:
        return keywords, {}
    if queries != keys or isinstance(q_offset, Tensor) or q_offset != 0 or first != 0:
        return None
    if pattern.chunks is not None and not torch.compiler.is_compiling():
        size, starts = pattern.chunks
        chunks = (torch.arange(keys, device=starts.device) - starts[:, None]) // size
        return {**keywords, **_kept_apart(chunks)}, {}
    if pattern.documents is not None and padding is None:
        return keywords, _kept_apart(pattern.documents)
    return None


def make_mask(**request: Any) -> Tensor:
    """What transformers calls for each kind of layer, before the first layer runs."""
    request = {**_DEFAULTS, **request}
    if "q_length" not in request:  # before transformers 5.4
        positions = request["cache_position"]
        request |= {"q_length": len(positions), "device": positions.device}
        request["q_offset"] = _first_position(positions)
    elif isinstance(request["q_offset"], Tensor):  # a static cache advances it in place
        request["q_offset"] = request["q_offset"].clone()
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    dtype, device = request["dtype"], request["device"]
    # NaN, so that native code which reads the storage behind the subclass cannot go unnoticed.
    shell = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    # torch.export and torch.jit record operators alone, so keywords would not last.
    if type(shell) is not Tensor or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return additive(visible(request), dtype)
    mask = shell.as_subclass(LazyMask)
    mask.request, mask.elements = request, None
    mask.keywords, mask.documents = _translated(request) or ({"mask": visible(request)}, {})
    return mask
