"""The operators under vmap: the mapped dimension joins the batch or the heads of one call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress, cycle
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import _operators
from ._formula import SLOTS
from ._frameworks import BROADCAST_RANKS, SCALES, Fields
from ._kernels import DIFFERENTIABLE
from ._operators import RESULTS, argument_names, named

_TIED_TO_BATCH = ("q_offsets", "k_offsets", "pages", "sinks")  # a longer batch would upset these
_OF_SCORES = ("mask", "bias", "alibi", "block_mask", "partial_blocks")
_OF_KV_HEADS = (*SCALES, "indices")


def _kinds(call: Fields) -> list[str]:
    """For each argument, and each item of a list, the name of what it is shaped like."""
    items = {
        "directions": ("d_out", "d_lse", *DIFFERENTIABLE),
        "tangents": DIFFERENTIABLE,
        "outs": ["out"],
        "lses": ["lse"],
    }
    return [
        kind
        for name, value in call.items()
        for kind, _ in zip(cycle(items.get(name, [name])), tree_flatten(value)[0])
    ]


@dataclass(frozen=True)
class _Folding:
    into_heads: bool  # or else into the batch
    token_major: bool
    shapes: dict[str, torch.Size]  # of each kind of tensor, with the mapped dimension first

    def axis(self, kind: str) -> Any:
        """Where the mapped dimension goes, or None if there is no place for it."""
        if kind in ("q", "k", "v", "out", "d_out"):
            return self.into_heads * (1 + self.token_major)
        if kind in ("lse", "lse_rest", "d_lse", *_OF_SCORES, *_OF_KV_HEADS):
            return int(self.into_heads)
        return (
            0 if kind in (("sinks",) if self.into_heads else ("k_lengths", "tree_mask")) else None
        )

    def extent(self, kind: str) -> int:
        """The batch or the heads of one sample, once it is broadcast."""
        kind = "k" if kind in _OF_KV_HEADS else kind
        kind = kind if kind in ("k", "v") else "q" if "q" in self.shapes else "out"
        return int(self.shapes[kind][1 + self.axis(kind)])

    def fold(self, kind: str, x: Tensor, is_shared: bool) -> Tensor:
        axis = self.axis(kind)
        if axis is None:
            return x[0]
        if kind in BROADCAST_RANKS:
            x = x[(slice(None), *[None] * (BROADCAST_RANKS[kind] + 1 - x.ndim))]
            if is_shared and x.shape[1 + axis] == 1:
                return x[0]
            x = x.expand(*x.shape[: 1 + axis], self.extent(kind), *x.shape[2 + axis :])
        return x.movedim(0, axis).flatten(axis, axis + 1)

    def unfold(self, size: int, kind: str, x: Tensor) -> Tensor:
        axis = self.axis(kind)
        x = torch.unflatten(x, axis, (size, self.extent(kind))).movedim(axis, 0)
        if kind not in BROADCAST_RANKS:
            return x
        shape = self.shapes[kind]
        return x.sum_to_size(size, *[1] * (x.ndim - len(shape)), *shape[1:]).reshape(shape)


def _mapped_first(size: int, x: Any, dim: int | None) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _run_batched(operator: Any, size: int, dims: list[int | None], arguments: Any) -> list[Tensor]:
    """`dims` gives the mapped dimension of each flattened argument. The results' is the first."""
    call = named(argument_names(operator)[: len(arguments)], arguments)
    values, structure = tree_flatten(arguments)
    stacks = list(zip(_kinds(call), map(partial(_mapped_first, size), values, dims), strict=True))
    mapped = {kind for (kind, _), dim in zip(stacks, dims, strict=True) if dim is not None}
    folding = _Folding(
        any(call.get(name) is not None for name in _TIED_TO_BATCH),
        call["token_major"],
        {kind: x.shape for kind, x in stacks if isinstance(x, Tensor)},
    )

    def run(change: Callable[[str, Tensor], Tensor]) -> Any:
        changed = [change(kind, x) if isinstance(x, Tensor) else x for kind, x in stacks]
        return operator(*tree_unflatten(changed, structure))

    def run_sample(i: int) -> Any:
        return run(lambda _, x: x[i])

    if {"seed_offset", "pages"} <= mapped:  # it would loop, and its backward pass would not
        raise NotImplementedError("pages is mapped, with dropout; expected randomness='same'")
    # Dropout depends on a weight's place, so samples that share a seed must keep their places.
    shares_seed = call.get("seed_offset") is not None and "seed_offset" not in mapped
    if shares_seed or any(folding.axis(kind) is None for kind in mapped - {"seed_offset"}):
        return [torch.stack(x) for x in zip(*map(run_sample, range(size)), strict=True)]
    gives = list(compress(cycle(SLOTS), call["wanted"])) if "wanted" in call else RESULTS
    results = run(lambda kind, x: folding.fold(kind, x, kind not in {*mapped, *gives}))
    return list(map(partial(folding.unfold, size), gives, results))


def _under_vmap(operator: Any, info: Any, dims: Any, *arguments: Any, **_: bool) -> Any:
    return tuple(_run_batched(operator, info.batch_size, tree_flatten(dims)[0], arguments)), 0


def _innermost_level(x: Any) -> int:
    level = 0
    while isinstance(x, Tensor) and is_legacy_batchedtensor(x):
        level += 1
        x = torch._remove_batch_dim(x, level, 1, 0)
    return level


def _under_legacy_vmap(operator: Any, *arguments: Any, **_: bool) -> Any:
    """`is_grads_batched` and `vectorize` use an older vmap, which does not tell its level."""
    values, structure = tree_flatten(arguments)
    levels = list(map(_innermost_level, values))
    level = max(levels)
    dims = [0 if own == level else None for own in levels]
    values = [
        x if dim is None else torch._remove_batch_dim(x, level, 1, 0)
        for x, dim in zip(values, dims, strict=True)
    ]
    size = values[levels.index(level)].shape[0]
    results = _run_batched(operator, size, dims, tree_unflatten(values, structure))
    return tuple(torch._add_batch_dim(x, 0, level) for x in results)


for _operator in (
    _operators.attention,
    _operators.attention_backward,
    _operators.attention_tangent,
    _operators.higher_derivative,
    _operators.merge,
):
    torch.library.register_vmap(_operator, partial(_under_vmap, _operator), lib=_operators.library)
    _operators.library.impl(_operator, partial(_under_legacy_vmap, _operator), "Batched")
