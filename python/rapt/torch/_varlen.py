"""Stands in for the operators of `torch.nn.attention.varlen`, which gain arguments with time."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .._frameworks import BOTTOM_RIGHT, Fields
from .._tensors import attend
from ._route import OUTRUN, Router, is_outrun

_MODULE = "torch.nn.attention.varlen"
_RENAMED = {
    "query": "q",
    "key": "k",
    "value": "v",
    "cu_seq_q": "q_offsets",
    "cu_seq_k": "k_offsets",
    "seqused_k": "k_lengths",
    "block_table": "pages",
    "scale": "scale",
    "out": "out",
}
_TRANSLATED = ("is_causal", "window_size", "num_splits")
_HINTS = ("max_q", "max_k", "enable_gqa", "backend", "return_lse")  # they change no result


def varlen_operators() -> list[Any]:
    """Those that this PyTorch has."""
    if not find_spec(_MODULE):
        return []
    import_module(_MODULE)
    known, names = torch.ops.torch_attn, ("_varlen_attn", "_varlen_attn_out")
    return [getattr(known, name).default for name in names if hasattr(known, name)]


def _fields(call: Fields) -> Fields:
    if unknown := call.keys() - {*_RENAMED, *_TRANSLATED, *_HINTS}:
        raise ValueError(f"{unknown.pop()} is given, which rapt does not know")
    fields = {ours: call[name] for name, ours in _RENAMED.items() if call.get(name) is not None}
    for name in ("q", "out") if "pages" in fields else ("q", "out", "k", "v"):
        if name in fields:
            fields[name] = fields[name][None]
    if "pages" in fields and "k_lengths" in fields:
        fields.pop("k_offsets", None)
    if call.get("is_causal"):
        fields["causal"] = BOTTOM_RIGHT
    left, right = call.get("window_size") or (-1, -1)
    fields |= {name: n for name, n in (("window_left", left), ("window_right", right)) if n >= 0}
    if call.get("num_splits") == 1:  # which PyTorch documents as its batch invariance
        fields["batch_invariant"] = True
    return fields


def _serve(call: Fields) -> Any:
    out, lse = attend(_fields(call), True, True)
    if "out" in call:
        return lse[0]
    return out[0], lse[0], out.new_zeros(2, dtype=torch.uint64)  # dropout's state, which is unused


def route_varlen(
    router: Router, operator: Any, original: Callable[..., Any], keyset: Any, *arguments: Any
) -> Any:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    call = {x.name: value for x, value in zip(operator._schema.arguments, arguments, strict=False)}
    reason = router.reason_to_hand_back(call["query"], call["key"], call["value"])
    is_plain = max(call.get("window_size") or [0]) <= 0
    if is_plain and not router.force and is_outrun(call["query"], call["max_q"], call["max_k"]):
        reason = OUTRUN
    return router.serve_or_hand_back(
        partial(_serve, call), partial(original, keyset, *arguments), reason
    )
