"""From a BlockMask to the C call's fields: the blocks that are kept, and bits for partial ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from .._frameworks import Fields
from .program import ALL_VISIBLE, POSITION, Function, evaluate, reads

_HIDDEN, _PARTIAL, _WHOLE = range(3)
_PAIRS_AT_ONCE = 2**22


class Mask(NamedTuple):
    function: Function
    lists: Sequence[Tensor]  # counts and indices of the partial blocks, and of any whole ones
    block_size: Sequence[int]
    has_versions: bool  # its tensors outlive the call, and count their changes


def _states(mask: Mask, rows: int, columns: int) -> Tensor:
    """Of each block, as (batch, heads, rows, columns)."""
    all_states = []
    kinds = _WHOLE if mask.function.program == ALL_VISIBLE else _PARTIAL, _WHOLE
    for counts, indices, kind in zip(mask.lists[::2], mask.lists[1::2], kinds, strict=False):
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = indices.where(is_listed & (indices >= 0), columns).clamp(max=columns).long()
        states = places.new_full((*places.shape[:-1], columns + 1), _HIDDEN, dtype=torch.uint8)
        all_states.append(states.scatter_(-1, places, kind)[..., :rows, :columns])
    states = torch.maximum(all_states[0], all_states[-1])
    return states[(None,) * (4 - states.ndim)]


def _resized(states: Tensor, dim: int, length: int, given: int, size: int) -> Tensor:
    """A new block is whole or hidden if all that it overlaps are."""
    if given == size:
        return states
    starts = torch.arange(0, length, size, device=states.device)
    first, end = starts // given, ((starts + size).clamp(max=length) - 1) // given + 1
    sums = torch.nn.functional.pad(states.movedim(dim, -1).cumsum(-1), (1, 0))
    totals = sums[..., end] - sums[..., first]
    return ((totals > 0).byte() + (totals == _WHOLE * (end - first))).movedim(-1, dim)


def _packed(visible: Tensor) -> Tensor:
    weights = 1 << torch.arange(8, dtype=torch.uint8, device=visible.device)
    eights = visible.reshape(len(visible), -1, 8) * weights
    return eights.sum(2, dtype=torch.uint8).view(torch.int32)


def _block_sizes(mask: Mask) -> list[int]:
    return [64 if size % 128 else 128 for size in mask.block_size]


def _is_made_of_blocks(mask: Mask) -> bool:
    return mask.function.program == ALL_VISIBLE and not any(size % 64 for size in mask.block_size)


def _visible(mask: Mask, given: Tensor, places: Tensor, shape: Sequence[int]) -> Tensor:
    """The pairs of some partial blocks. Positions past the end repeat the last."""
    (height, width), device = _block_sizes(mask), places.device
    batch, head, row, column = places.T[..., None, None]
    query = (row * height + torch.arange(height, device=device)[:, None]).clamp(max=shape[2] - 1)
    key = (column * width + torch.arange(width, device=device)).clamp(max=shape[3] - 1)
    inputs = dict(zip(POSITION, (batch, head, query, key), strict=True))
    visible = evaluate(mask.function, inputs)[0]
    if any(size % 64 for size in mask.block_size):
        states = given[batch, head, query // mask.block_size[0], key // mask.block_size[1]]
        visible = (states == _WHOLE) | ((states == _PARTIAL) & visible)
    return visible.expand(len(places), height, width)


def _build(mask: Mask, shape: Sequence[int]) -> Fields:
    (height, width), (queries, keys) = _block_sizes(mask), shape[2:]
    given = _states(mask, -(-queries // mask.block_size[0]), -(-keys // mask.block_size[1]))
    given = given.expand(*map(max, given.shape[:2], shape[:2]), -1, -1)
    states = _resized(given, 2, queries, mask.block_size[0], height)
    states = _resized(states, 3, keys, mask.block_size[1], width)
    kept = (states != _HIDDEN).contiguous()
    fields = {"block_mask": kept, "block_rows": height, "block_keys": width}
    if _is_made_of_blocks(mask):
        return fields
    numbers = torch.full_like(kept, -1, dtype=torch.int32)
    bits: list[Tensor] = []
    for places in (states == _PARTIAL).nonzero().split(_PAIRS_AT_ONCE // (height * width)):
        if not len(places):
            break
        visible = _visible(mask, given, places, shape)
        any_visible, all_visible = visible.flatten(1).any(1), visible.flatten(1).all(1)
        kept[tuple(places.T)] = any_visible
        (mixed,) = (any_visible & ~all_visible).nonzero(as_tuple=True)
        if len(mixed):
            counted = torch.arange(len(mixed), dtype=torch.int32, device=kept.device)
            numbers[tuple(places[mixed].T)] = counted + sum(len(each) for each in bits)
            bits.append(torch.stack([_packed(visible[mixed]), _packed(visible[mixed].mT)], 1))
    return fields | ({"partial_blocks": numbers, "partial_bits": torch.cat(bits)} if bits else {})


@dataclass
class _Entry:
    settings: Any
    stamps: list[Any] | None  # or, where versions say nothing,
    copies: list[Tensor]
    fields: Fields
    captured: list[Fields] = field(default_factory=list)  # which CUDA graphs may still read


_entries: Any = WeakIdKeyDictionary()  # by a BlockMask's kv_indices, and then by program


def _stamp(x: Tensor) -> Any:
    return StorageWeakRef(x.untyped_storage()), x._version, x.storage_offset(), x.stride()


def _have_same_values(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> bool:
    differences = [(x != copy).any().to(copies[0].device) for x, copy in zip(tensors, copies)]  # noqa: B905
    return bool(copies) and not torch.stack(differences).any()


def fields_of(mask: Mask, q: Tensor, k: Tensor) -> Fields:
    """Builds them once for a BlockMask, and again if anything that they depend on has changed."""
    if not mask.lists:
        return {}
    program, captured, integers, reals = mask.function
    batch, heads = (q.shape[i] if reads(program, POSITION[i]) else 1 for i in range(2))
    shape, tensors = (batch, heads, q.shape[2], k.shape[2]), [*mask.lists, *captured]
    has_versions = mask.has_versions and not any(x.is_inference() for x in tensors)
    is_capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    waits = not _is_made_of_blocks(mask)  # for a GPU, after which any stream may use the result
    if not waits and (is_capturing or not has_versions):
        return _build(mask, shape)

    layouts = [(x.shape, x.dtype) for x in tensors]
    stream = torch.cuda.current_stream(q.device) if q.is_cuda and not waits else None
    settings = shape, tuple(mask.block_size), tuple(integers), tuple(reals), layouts, stream
    stamps = list(map(_stamp, tensors)) if has_versions else None
    entries = _entries.setdefault(mask.lists[1], {})
    old: _Entry | None = entries.get(program)
    if old and old.settings == settings and old.stamps == stamps:
        if is_capturing and not any(each is old.fields for each in old.captured):
            old.captured.append(old.fields)
        if has_versions or is_capturing or _have_same_values(tensors, old.copies):
            return old.fields
    if is_capturing:
        raise RuntimeError(
            "block_mask is new or has changed during a CUDA graph's capture; "
            "expected one call with it before the capture"
        )
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        copies = [] if has_versions else [x.clone() for x in tensors]
        entry = _Entry(settings, stamps, copies, _build(mask, shape), old.captured if old else [])
    if q.is_cuda and waits:
        torch.cuda.current_stream(q.device).synchronize()
    entries[program] = entry
    return entry.fields


def visible_in(fields: Fields, rows: Tensor, keys: Tensor) -> Tensor:
    """As (batch, heads, rows, keys), for rows of one block."""
    height, width = fields["block_rows"], fields["block_keys"]
    blocks = ..., rows[:1, None] // height, keys // width
    kept: Tensor = fields["block_mask"][blocks]
    if "partial_bits" not in fields:
        return kept
    numbers, bit = fields["partial_blocks"][blocks], rows[:, None] % height * width + keys % width
    words: Tensor = fields["partial_bits"][numbers.clamp(min=0), 0, bit // 32]
    return torch.logical_and(kept, (numbers < 0) | (words >> (bit % 32).int() & 1).bool())
