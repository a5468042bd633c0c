"""Attention with a score function, as PyTorch operations on a few queries at a time."""

from collections.abc import Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor, inf
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from .._formula import _grouped_product
from .._frameworks import Fields
from .._kernels import new_results
from .pattern import visible_in
from .program import Function, Load, evaluate

_ROWS = 64  # which divides a block's


def _pieces(fields: Fields) -> Iterator[tuple[slice, Tensor]]:
    """Some queries, and the keys of the blocks that any of them keeps."""
    q = fields["q"]
    every_key = torch.arange(fields["k"].shape[2], device=q.device)
    for first in range(0, q.shape[2] if q.shape[:2].numel() else 0, _ROWS):
        keys = every_key
        if "block_mask" in fields:
            kept = fields["block_mask"][:, :, first // fields["block_rows"]].flatten(0, 1).any(0)
            keys = keys[kept[keys // fields["block_keys"]]]
        if len(keys):
            yield slice(first, min(first + _ROWS, q.shape[2])), keys


def _inputs(fields: Fields, rows: slice, keys: Tensor) -> list[Tensor]:
    wide = torch.promote_types(fields["q"].dtype, torch.float32)
    parts = fields["q"][:, :, rows], *(fields[name].index_select(2, keys) for name in "kv")
    return [x.detach().to(wide) for x in parts]


def _attend(
    fields: Fields,
    function: Function,
    rows: slice,
    keys: Tensor,
    inputs: Sequence[Tensor],
    tracked: Sequence[bool] = (),
) -> tuple[Tensor, Tensor, Tensor, list[Load]]:
    """A piece's output, LSE and largest logits."""
    q, k, v = inputs
    batch, head = (torch.arange(n, device=q.device) for n in q.shape[:2])
    query = torch.arange(rows.start, rows.stop, device=q.device)
    visible = None
    if "block_mask" in fields:
        visible = visible_in(fields, query, keys)
        seen = visible.any(2).expand(*q.shape[:2], -1).unflatten(1, (k.shape[1], -1)).any(2)
        k, v = (x.where(seen[..., None], 0) for x in (k, v))  # padding may hold NaN
    scores = _grouped_product(q, k.mT) * fields["scale"]
    position = {"batch": batch.view(-1, 1, 1, 1), "head": head.view(-1, 1, 1), "key": keys}
    logits, loads = evaluate(
        function, {"score": scores, "query": query[:, None], **position}, q.dtype, tracked
    )
    logits = (logits if visible is None else logits.where(visible, -inf)).expand_as(scores)
    top = logits.detach().amax(3, keepdim=True)
    is_empty = top == -inf
    weights = (logits - top.masked_fill(is_empty, 0)).exp()
    total = weights.sum(3, keepdim=True).masked_fill(is_empty, 1)
    return _grouped_product(weights, v) / total, (top + total.log())[..., 0], top[..., 0], loads


def forward(
    fields: Fields, function: Function, inference: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out, lse, lse_rest and each row's largest logit."""
    if fields.get("batch_invariant"):
        raise NotImplementedError(
            "batch_invariant is set; with a score_mod or max_scores, only GPU kernels serve it"
        )
    out, lse, rest = new_results(fields, False, False, inference)
    results = out.zero_(), lse.fill_(-inf), lse.clone()
    with torch._C._DisableAutocast():
        for rows, keys in _pieces(fields):
            parts = _attend(fields, function, rows, keys, _inputs(fields, rows, keys))[:3]
            for whole, part in zip(results, parts, strict=True):
                whole[:, :, rows] = part
    return out, lse, rest.zero_(), results[2]


def _add_load_gradient(total: Tensor, load: Load, gradient: Tensor) -> None:
    if load.indices:
        total.index_put_(load.indices, gradient.to(total.dtype), accumulate=True)
    else:
        total += gradient


def backward(
    fields: Fields, function: Function, d_out: Tensor, d_lse: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor]:
    """The wanted gradients, of q, k, v and the function's tensors, in fp32 or wider."""
    wide = torch.promote_types(fields["q"].dtype, torch.float32)
    tensors = [fields["q"], fields["k"], fields["v"], *function.tensors]
    sums = {i: torch.zeros_like(x, dtype=wide) for i, x in compress(enumerate(tensors), wanted)}
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),  # off in a kernel
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        for rows, keys in _pieces(fields):
            inputs = [x.requires_grad_() for x in _inputs(fields, rows, keys)]
            with torch.enable_grad():
                out, lse, _, loads = _attend(fields, function, rows, keys, inputs, wanted[3:])
                total = (out * d_out[:, :, rows]).sum()
                if d_lse is not None:
                    total = total + (lse * d_lse[:, :, rows]).sum()
                leaves = [*compress(inputs, wanted), *(load.value for load in loads)]
                found = iter(torch.autograd.grad(total, leaves, materialize_grads=True))
            for i in compress(range(3), wanted):
                if i:
                    sums[i].index_add_(2, keys, next(found))
                else:
                    sums[i][:, :, rows] = next(found)
            for load in loads:
                _add_load_gradient(sums[3 + load.slot], load, next(found))
    return list(sums.values())
