"""Second and higher derivatives, which autograd takes from the formula, a few queries at a time.

Each is the gradient of a sum over queries. The first is that of <out, d_out> + <lse, d_lse>, with
respect to the seven SLOTS. Each later one pairs the one before with a direction for each of its
slots, so the list of slots doubles.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, cycle, pairwise
from typing import Any

import torch
from torch import Tensor, inf
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from . import _kernels
from ._frameworks import TOP_LEFT, Fields
from ._kernels import DIFFERENTIABLE

SLOTS = (*DIFFERENTIABLE, "d_out", "d_lse")
_ROWS = 64  # so that a piece's scores take about as much memory as the keys
_ALL = slice(None)

_Slots = Sequence[Any]  # tensors, with None for those that are absent
_Formula = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Piece:
    """Some queries, and the keys that they may see."""

    sequences: slice
    q_batch: slice
    k_batch: slice
    rows: slice
    keys: slice
    shift: int = 0  # query i stands at key i + shift

    def cut(self, name: str, x: Tensor) -> Tensor:
        """Its part of a tensor whose heads come first."""
        if name in ("k", "v"):
            return x[self.k_batch, :, self.keys]
        if name in ("q", "d_out", "d_lse"):
            return x[self.q_batch, :, self.rows]
        scores = self.q_batch, _ALL, self.rows, self.keys
        parts = {"sinks": (_ALL,), "alibi": (self.sequences, _ALL)}.get(name, scores)
        x = x[(None,) * (len(parts) - x.ndim)]
        return x[tuple(_ALL if n == 1 else part for n, part in zip(x.shape, parts, strict=True))]


def _spans(offsets: Tensor | None, count: int, length: int) -> list[tuple[slice, int, int]]:
    """Each sequence's batch entry, start and end, clamped as a GPU clamps them."""
    if offsets is None:
        return [(slice(i, i + 1), 0, length) for i in range(count)]
    bounds = offsets.clamp(0, length).tolist()
    return [(_ALL, start, max(start, end)) for start, end in pairwise(bounds)]


def _sequences(fields: Fields, batch: int, queries: int, keys: int) -> Iterator[_Piece]:
    q_offsets, k_offsets, lengths = fields["q_offsets"], fields["k_offsets"], fields["k_lengths"]
    if q_offsets is None and k_offsets is None and lengths is None:
        yield _Piece(_ALL, _ALL, _ALL, slice(0, queries), slice(0, keys))
        return
    q_spans = _spans(q_offsets, batch, queries)
    k_spans = _spans(k_offsets, len(q_spans), keys)
    used = [keys] * len(q_spans) if lengths is None else lengths.clamp(min=0).tolist()
    for i, (q_batch, first, last) in enumerate(q_spans):
        k_batch, start, end = k_spans[i]
        seen = slice(start, min(end, start + used[i]))
        yield _Piece(slice(i, i + 1), q_batch, k_batch, slice(first, last), seen)
    if q_spans:  # the LSE of a row outside every sequence still depends on the sink
        for rows in (slice(0, q_spans[0][1]), slice(q_spans[-1][2], queries)):
            yield _Piece(slice(1), _ALL, slice(1), rows, slice(0, 0))


def _reach(fields: Fields) -> list[int]:
    """How many keys a query sees before and after its own."""
    sides = fields["window_left"], 0 if fields["causal"] else fields["window_right"]
    return [2**31 if side is None else side for side in sides]


def _pieces(fields: Fields) -> Iterator[_Piece]:
    (batch, _, queries, _), (left, right) = fields["q"].shape, _reach(fields)
    for whole in _sequences(fields, batch, queries, fields["k"].shape[2]):
        rows, keys = whole.rows, whole.keys
        shift = keys.start - rows.start if fields["causal"] == TOP_LEFT else keys.stop - rows.stop
        for first in range(rows.start, rows.stop, _ROWS):
            last = min(first + _ROWS, rows.stop)
            start = min(max(first + shift - left, keys.start), keys.stop)
            end = min(max(last + shift + right, start), keys.stop)
            yield replace(whole, rows=slice(first, last), keys=slice(start, end), shift=shift)


def _dropout_factors(fields: Fields, piece: _Piece) -> Tensor:
    """What the kernels multiply the piece's weights by, which depends on their places alone.

    Where every weight is 1 and d_out picks one query for each column, these are V's gradient.
    """
    q, rows = fields["q"], piece.rows
    new = partial(torch.zeros, dtype=torch.float32, device=q.device)
    lead, count = (piece.q_batch.stop or q.shape[0], q.shape[1]), rows.stop - rows.start
    picks, mask = new(rows.stop, count), new(lead[0], 1, rows.stop, 1, dtype=torch.bool)
    picks[rows].fill_diagonal_(1)
    mask[piece.q_batch, :, rows] = True
    call = {name: fields[name] for name in ("dropout", "seed_offset")}
    call |= {name: new(*lead, rows.stop, count) for name in ("q", "out")}
    call |= {name: new(*lead, piece.keys.stop, count) for name in ("k", "v")}
    call |= {"lse": new(*lead, rows.stop), "mask": mask}
    wanted = [name == "v" for name in DIFFERENTIABLE]
    (d_v,) = _kernels.backward(call, False, picks.expand(*lead, -1, -1), None, wanted)
    return d_v[piece.q_batch, :, piece.keys].mT


def _kept_by_blocks(fields: Fields, piece: _Piece, rows: Tensor, keys: Tensor) -> Tensor:
    height, width = fields["block_rows"], fields["block_keys"]

    def spread(blocks: Tensor) -> Tensor:
        blocks = replace(piece, rows=_ALL, keys=_ALL).cut("mask", blocks)
        return blocks[
            :, :, rows[:, None] // height % blocks.shape[2], keys // width % blocks.shape[3]
        ]

    kept = spread(fields["block_mask"])
    if fields["partial_blocks"] is None:
        return kept
    patterns, bit = spread(fields["partial_blocks"]), rows[:, None] % height * width + keys % width
    words = fields["partial_bits"][patterns.clamp(min=0), 0, bit // 32]
    is_set: Tensor = (words >> bit % 32 & 1).bool()
    return kept & ((patterns < 0) | is_set)


def _grouped_product(x: Tensor, shared: Tensor) -> Tensor:
    batch, heads, rows, width = x.shape
    stacked = x.reshape(batch, shared.shape[1], heads // shared.shape[1] * rows, width)
    return (stacked @ shared).view(batch, heads, rows, shared.shape[3])


def _attend(fields: Fields, piece: _Piece, *inputs: Any) -> tuple[Tensor, Tensor]:
    """The piece's output and LSE, from its parts of the differentiable inputs."""
    q, k, v, bias, sinks = inputs
    rows, keys = (torch.arange(x.start, x.stop, device=q.device) for x in (piece.rows, piece.keys))
    ahead, (left, right) = keys - rows[:, None] - piece.shift, _reach(fields)
    visible = (ahead >= -left) & (ahead <= right)
    if fields["mask"] is not None:
        visible = visible & piece.cut("mask", fields["mask"])
    if fields["block_mask"] is not None:
        visible = visible & _kept_by_blocks(fields, piece, rows, keys)
    if bias is not None:
        visible = visible & (bias != -inf)
    visible = visible.expand(*q.shape[:3], -1)
    sees = visible.any(3, keepdim=True)
    seen = visible.any(2).unflatten(1, (k.shape[1], -1)).any(2)[..., None]
    q, k, v = q.where(sees, 0), k.where(seen, 0), v.where(seen, 0)  # padding may hold NaN

    scale = max(q.shape[3], 1) ** -0.5 if fields["scale"] is None else fields["scale"]
    scores = _grouped_product(q * scale, k.mT)
    if cap := fields["softcap"]:
        scores = cap * torch.tanh(scores / cap)
    if fields["alibi"] is not None:
        scores = scores - piece.cut("alibi", fields["alibi"]).to(q)[..., None, None] * ahead.abs()
    if bias is not None:
        scores = scores + bias
    sink = q.new_full((1,), -inf) if sinks is None else sinks[:, None, None]
    sink = sink.where(sees | (sink != -inf), 0)  # or an empty row would be 0 / 0
    scores = torch.cat([scores.where(visible, -inf), sink], 3)
    weights = scores.softmax(3)[..., :-1]
    if fields["dropout"]:
        weights = weights * _dropout_factors(fields, piece)
    return _grouped_product(weights, v), scores.logsumexp(3)


def _gradients(formula: _Formula, slots: _Slots, wanted: list[bool], again: bool) -> _Slots:
    if len(slots) == len(SLOTS):
        directions = slots[len(DIFFERENTIABLE) :]
        paired = list(compress(formula(*slots[: len(DIFFERENTIABLE)]), _given(directions)))
    else:
        directions = slots[len(slots) // 2 :]
        paired = list(_gradients(formula, slots[: len(slots) // 2], _given(directions), True))
    pairs = zip(paired, compress(directions, _given(directions)), strict=True)
    total = torch.stack([(x * direction).sum() for x, direction in pairs]).sum()
    inputs = list(compress(slots, wanted))
    return torch.autograd.grad(total, inputs, create_graph=again, materialize_grads=True)


def _given(slots: _Slots) -> list[bool]:
    return [x is not None for x in slots]


def new_derivatives(fields: Fields, directions: _Slots, wanted: list[bool]) -> list[Tensor]:
    wide = torch.promote_types(fields["q"].dtype, torch.float32)
    slots = [*(fields[name] for name in DIFFERENTIABLE), *directions]
    return [torch.zeros_like(x, dtype=wide) for x in compress(slots, wanted)]


def derivatives(
    fields: Fields, token_major: bool, directions: _Slots, wanted: list[bool]
) -> list[Tensor]:
    """The gradients of the wanted slots. `directions` are all slots after the inputs."""

    def heads_first(name: str, x: Any) -> Any:
        follows = token_major and x is not None and name in ("q", "k", "v", "d_out")
        return x.transpose(1, 2) if follows else x

    sums = new_derivatives(fields, directions, wanted)
    slots = list(map(heads_first, cycle(SLOTS), (*map(fields.get, DIFFERENTIABLE), *directions)))
    fields = {name: heads_first(name, x) for name, x in fields.items()}
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),  # off in a kernel
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        for piece in _pieces(fields) if fields["q"].shape[1] else ():
            parts = [
                x if x is None else piece.cut(name, x).to(sums[0].dtype).detach().requires_grad_()
                for name, x in zip(cycle(SLOTS), slots)
            ]
            with torch.enable_grad():
                found = _gradients(partial(_attend, fields, piece), parts, wanted, False)
            for name, total, part in zip(compress(cycle(SLOTS), wanted), sums, found, strict=False):
                piece.cut(name, heads_first(name, total)).add_(part)
    return sums
