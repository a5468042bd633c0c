"""DTensors. Each rank attends to its own share of the batch and the heads."""

from collections.abc import Callable
from typing import Any

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ._frameworks import BROADCAST_RANKS, FORWARD_INPUTS, INPUTS, Fields

_PACKING = ("q_offsets", "k_offsets", "pages")

_Split = str | None  # what one dimension of the mesh divides: "batch", "heads" or nothing


def _splits(fields: Fields, token_major: bool) -> list[_Split]:
    """They follow q. What cannot be divided is gathered, as it is for PyTorch's operators."""
    q, axis = fields["q"], 1 + token_major
    heads, kv_heads = q.shape[axis], fields["k"].shape[axis]
    splits: list[_Split] = []
    ranks = 1  # that divide the heads
    for i, placement in enumerate(q.placements):
        dim = placement.dim if type(placement) is Shard else None
        more = ranks * q.device_mesh.size(i)
        if dim == 0 and not any(name in fields for name in _PACKING):
            splits.append("batch")
        elif dim == axis and (kv_heads in (1, heads) or kv_heads % more == 0):
            splits.append("heads")
            ranks = more
        else:
            splits.append(None)
    return splits


def _placement(name: str, shape: Any, split: _Split, token_major: bool) -> Placement:
    undivided = ("sinks",) if split == "batch" else ("k_lengths", "tree_mask")
    if split is None or name in (*_PACKING, "partial_bits", *undivided):
        return Replicate()
    axis = 0 if split == "batch" else 1
    if name in BROADCAST_RANKS:
        axis = len(shape) - BROADCAST_RANKS[name] + (0 if name == "sinks" else axis)
    elif name != "lse":
        axis *= 1 + token_major
    is_shared = name in BROADCAST_RANKS or (name in ("k", "v") and split == "heads")
    return Replicate() if axis < 0 or (is_shared and shape[axis] == 1) else Shard(axis)


def _own_seed(seed: Tensor, mesh: Any, splits: list[_Split]) -> Tensor:
    """Ranks with the same share must drop the same weights, and others must not."""
    agreed = DTensor.from_local(seed, mesh, [Partial("max")] * len(splits)).full_tensor()
    share = 0
    for i, split in enumerate(splits):
        if split:
            share = share * mesh.size(i) + mesh.get_local_rank(i)
    return agreed + share


def _joined(local: Tensor, shape: list[int], mesh: Any, placements: list[Placement]) -> Tensor:
    """The whole tensor is dense in the order of the local one."""
    strides, stride = [0] * len(shape), 1
    for i in reversed(local.dim_order()):
        strides[i], stride = stride, stride * shape[i]
    return DTensor.from_local(local, mesh, placements, shape=Size(shape), stride=tuple(strides))


def attend(
    attend_locally: Callable[..., Any], fields: Fields, token_major: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    """q is a DTensor. Any other tensor that is not one counts as replicated."""
    fields = {name: x for name, x in fields.items() if x is not None}
    q, splits = fields["q"], _splits(fields, token_major)
    mesh, local = q.device_mesh, dict(fields)
    for name in (*INPUTS, *FORWARD_INPUTS):
        if name == "seed_offset" and name in fields:
            local[name] = _own_seed(fields[name], mesh, splits)
        elif name in fields:
            x = fields[name]
            if not isinstance(x, DTensor):
                x = DTensor.from_local(x, mesh, [Replicate()] * len(splits))
            placements = [_placement(name, x.shape, split, token_major) for split in splits]
            of_gradient = [
                Partial() if split and placement.is_replicate() else placement
                for split, placement in zip(splits, placements, strict=True)
            ]
            if list(x.placements) != placements:
                x = x.redistribute(mesh, placements)
            local[name] = x.to_local(grad_placements=of_gradient)
    out, lse = attend_locally(local, token_major, True, wide)
    heads_first = [q.shape[0], q.shape[1 + token_major], q.shape[2 - token_major]]
    shapes = {"out": [*q.shape[:3], out.shape[3]], "lse": heads_first}
    out, lse = (
        _joined(x, shape, mesh, [_placement(name, shape, split, token_major) for split in splits])
        for x, (name, shape) in zip((out, lse), shapes.items(), strict=True)
    )
    return out, lse
