"""Turns transformers' request for a mask into flags, a key mask, offsets and lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from ._lazy_mask import Keywords, LazyMask, additive, visible
from ._patterns import Pattern, recognise


def _queries(request: Keywords) -> tuple[int, int | Tensor, torch.device]:
    """How many there are, the position of the first, and their device."""
    if "q_length" in request:
        return request["q_length"], request.get("q_offset", 0), request.get("device", "cpu")
    positions = request["cache_position"]  # before transformers 5.4
    is_whole = len(positions) == request["kv_length"] and not request.get("kv_offset")
    return len(positions), 0 if is_whole else positions[0], positions.device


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
    queries, q_offset, device = _queries(request)
    used, keys = q_offset - request.get("kv_offset", 0) + queries, request["kv_length"]
    keywords: Keywords = {"causal": pattern.causal and "bottom_right", "window": pattern.window}
    if isinstance(used, int) and used == keys:
        return keywords
    if not pattern.causal:  # keys after the last query are seen, so they cannot be cut off
        return None
    if isinstance(used, Tensor):
        return {**keywords, "k_lengths": used.expand(request["batch_size"])}
    if used == queries:
        return {**keywords, "causal": "top_left"}
    if 0 <= used < keys:
        return {**keywords, "k_lengths": torch.full((request["batch_size"],), used, device=device)}
    return None


def _translated(request: Keywords) -> tuple[Keywords, Keywords] | None:
    """A LazyMask's keywords and documents, unless only the whole mask says the same."""
    pattern = recognise(request.get("mask_function", masking_utils.causal_mask_function))
    keywords = None if pattern is None else _aligned(pattern, request)
    if pattern is None or keywords is None:
        return None
    queries, q_offset, device = _queries(request)
    keys, first = request["kv_length"], request.get("kv_offset", 0)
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
        chunks = (torch.arange(keys, device=device) - starts[:, None]) // size
        return {**keywords, **_kept_apart(chunks)}, {}
    if pattern.documents is not None and padding is None:
        return keywords, _kept_apart(pattern.documents)
    return None


def make_mask(**request: Any) -> Tensor:
    """What transformers calls for each kind of layer, before the first layer runs."""
    queries, q_offset, device = _queries(request)
    if isinstance(request.get("q_offset"), Tensor):  # a static cache advances it in place
        request["q_offset"] = q_offset + 0
    shape = request["batch_size"], 1, queries, request["kv_length"]
    dtype = request.get("dtype", torch.float32)
    shell = torch.empty_strided(shape, (0, 0, 0, 0), dtype=dtype, device=device)
    # These tracers record operators and replace tensors, so a subclass would not last.
    if type(shell) is not Tensor or torch.jit.is_tracing() or torch.compiler.is_exporting():
        return additive(visible(request), dtype)
    mask = shell.as_subclass(LazyMask)
    mask.request, mask.elements = request, None
    mask.keywords, mask.documents = _translated(request) or ({"mask": visible(request)}, {})
    return mask
