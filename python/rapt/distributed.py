"""Attention over a sequence that is sharded across the ranks of a `torch.distributed` group.

Tensors are (batch, heads, local length, width). `shard` says which tokens each rank holds.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _kernels
from ._attention import TOP_LEFT, attention
from ._frameworks import Fields
from ._operators import refuse_second_derivative
from ._options import with_current_options
from ._tensors import plain_number

__all__ = ["all_to_all_attention", "ring_attention", "shard", "unshard"]

_Group = dist.ProcessGroup | None
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool)


def shard(x: Tensor, dim: int = 2, *, group: _Group = None) -> Tensor:
    """This rank's tokens: chunks r and 2n - 1 - r of 2n, which evens out causal work."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if x.shape[dim] % (2 * ranks):
        raise ValueError(f"x has length {x.shape[dim]}; expected a multiple of {2 * ranks}")
    chunks = x.tensor_split(2 * ranks, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def _in_order(shards: list[Tensor], dim: int) -> Tensor:
    halves = [x.tensor_split(2, dim) for x in shards]
    return torch.cat([first for first, _ in halves] + [second for _, second in halves[::-1]], dim)


def unshard(x: Tensor, dim: int = 2, *, group: _Group = None) -> Tensor:
    """The whole sequence, on every rank. It has no gradient."""
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("x requires a gradient; unshard has none")
    shards = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, x.contiguous(), group)
    return _in_order(shards, dim)


def _check_shards(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool, group: _Group
) -> None:
    """Every rank sees every rank's shapes, so all raise or none does."""
    own = [
        [-1] * 6
        if x is None
        else [
            _DTYPES.index(x.dtype) if x.dtype in _DTYPES else -2,
            x.ndim,
            *(*x.shape, 0, 0, 0, 0)[:4],
        ]
        for x in (q, k, v, key_mask)
    ]
    summary = torch.tensor([*own, [int(causal)] * 6], device=q.device)
    gathered = [torch.empty_like(summary) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, summary, group)
    first, *others = (x.tolist() for x in gathered)
    for rank, other in enumerate(others, 1):
        for name, a, b in zip(("q", "k", "v", "key_mask", "causal"), first, other, strict=True):
            if a != b:
                found = (
                    f"shape {b[2 : 2 + b[1]]} against {a[2 : 2 + a[1]]}"
                    if a[0] == b[0]
                    else "its dtype or value"
                )
                raise ValueError(
                    f"{name} on rank {rank} differs from rank 0's, in {found}; expected the same"
                )
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dtype.itemsize == 1:
            raise ValueError(f"{name} has dtype {x.dtype}; expected a float of 16 bits or more")
    if any(x.ndim != 4 or x.shape[2] != q.shape[2] for x in (q, k, v)) or q.shape[2] % 2:
        raise ValueError(
            f"q, k and v have shapes {[tuple(x.shape) for x in (q, k, v)]}; "
            "expected rank 4 and one even length"
        )
    if key_mask is not None and (
        key_mask.shape != (len(k), k.shape[2]) or key_mask.dtype != torch.bool
    ):
        raise ValueError(
            f"key_mask is {key_mask.dtype} {tuple(key_mask.shape)}; "
            f"expected bool {(len(k), k.shape[2])}"
        )


class _Transfer:
    """Sends tensors to the next rank, and receives their like from the one before."""

    def __init__(self, tensors: list[Tensor], group: _Group, first_tag: int = 0) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        self._sent, self._received = tensors, [torch.empty_like(x) for x in tensors]
        ends = ((dist.isend, self._sent, rank + 1), (dist.irecv, self._received, rank - 1))
        self._requests = dist.batch_isend_irecv(
            [
                dist.P2POp(op, x, group=group, tag=tag, group_peer=peer % ranks)
                for op, side, peer in ends
                for tag, x in enumerate(side, first_tag)
            ]
        )

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


def _visits(
    q: Tensor, shards: list[Tensor], settings: Fields, causal: bool, group: _Group
) -> Iterator[tuple[Fields, slice, slice]]:
    """Each rank's K and V in turn, as a call and its rows and keys, while the next ones travel."""
    rank, ranks, half = dist.get_rank(group), dist.get_world_size(group), q.shape[2] // 2
    shards = [x.contiguous() for x in shards]
    for step in range(ranks):
        transfer = _Transfer(shards, group) if step < ranks - 1 else None
        owner = (rank - step) % ranks
        rows = slice(half if causal and owner > rank else 0, None)
        keys = slice(half if causal and owner < rank else None)
        fields = {
            "q": q[:, :, rows],
            "k": shards[0][:, :, keys],
            "v": shards[1][:, :, keys],
            **settings,
        }
        if len(shards) > 2:
            fields["mask"] = shards[2][:, None, None, keys]
        if causal and owner == rank:
            fields["causal"] = TOP_LEFT
        yield fields, rows, keys
        shards = transfer.wait() if transfer else shards


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Fields, causal: bool, group: _Group, q: Tensor, *shards: Tensor
    ) -> Tensor:
        wide = q.dtype.itemsize == 2
        visits = _visits(q, list(shards), settings, causal, group)
        out, lse, _ = _kernels.forward(next(visits)[0], False, wide)
        for fields, rows, _ in visits:
            part, part_lse, _ = _kernels.forward(fields, False, wide)
            out[:, :, rows], lse[:, :, rows] = _kernels.merge(
                [out[:, :, rows], part], [lse[:, :, rows], part_lse], False, False
            )
        rounded = out.to(q.dtype)
        # A precise backward pass would work out a rounded output again, from one shard's keys.
        ctx.save_for_backward(q, out if settings.get("precise") else rounded, lse, *shards)
        ctx.call = settings, causal, group
        return rounded

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        """The sums for K and V follow their shards round the ring, a step behind."""
        if torch.is_grad_enabled():
            refuse_second_derivative()
        q, out, lse, *shards = ctx.saved_tensors
        group, wide = ctx.call[2], torch.promote_types(q.dtype, torch.float32)
        d_q, *sums = (x.new_zeros(x.shape, dtype=wide) for x in (q, *shards[:2]))
        transfer = None
        for fields, rows, keys in _visits(q, shards, *ctx.call):
            fields.update(out=out[:, :, rows], lse=lse[:, :, rows])
            parts = _kernels.backward(
                fields, False, d_out[:, :, rows], None, [True, True, True, False, False]
            )
            sums = transfer.wait() if transfer else sums
            d_q[:, :, rows] += parts[0]
            for total, part in zip(sums, parts[1:], strict=True):
                total[:, :, keys] += part
            transfer = (
                _Transfer(sums, group, len(shards)) if dist.get_world_size(group) > 1 else None
            )
        return (
            None,
            None,
            None,
            d_q,
            *(transfer.wait() if transfer else sums),
            *[None] * (len(shards) - 2),
        )


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    group: _Group = None,
) -> Tensor:
    """K and V travel round the ranks while each computes. `key_mask` is (batch, local length)."""
    _check_shards(q, k, v, key_mask, causal, group)
    settings = with_current_options(
        {"scale": plain_number("scale", scale), "softcap": plain_number("softcap", softcap)}
    )
    out: Tensor = _Ring.apply(
        settings, causal, group, q, k, v, *([] if key_mask is None else [key_mask])
    )
    return out


class _Exchange(torch.autograd.Function):
    """Sends x[r] to rank r. It is its own inverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: _Group) -> Tensor:
        ctx.group, received = group, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Exchange.apply(gradient, ctx.group), None


def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    group: _Group = None,
) -> Tensor:
    """Each rank takes the whole sequence for an equal share of the K/V heads."""
    _check_shards(q, k, v, key_mask, causal, group)
    ranks = dist.get_world_size(group)
    if k.shape[1] % ranks or q.shape[1] % ranks or v.shape[1] % ranks:
        raise ValueError(
            f"q and k have {q.shape[1]} and {k.shape[1]} heads; "
            f"expected multiples of the {ranks} ranks"
        )
    q, k, v = (
        _in_order(_Exchange.apply(x.unflatten(1, (ranks, -1)).movedim(1, 0), group).unbind(), 2)
        for x in (q, k, v)
    )
    mask = None if key_mask is None else unshard(key_mask, 1, group=group)[:, None, None]
    chunks = attention(
        q, k, v, causal=bool(causal), mask=mask, scale=scale, softcap=softcap
    ).tensor_split(2 * ranks, 2)
    shards = torch.stack([torch.cat([chunks[rank], chunks[-1 - rank]], 2) for rank in range(ranks)])
    out: Tensor = _Exchange.apply(shards, group)
    return out.movedim(0, 1).flatten(1, 2)
