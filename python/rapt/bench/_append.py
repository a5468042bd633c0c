"""Writes a step's new tokens into zeroed pages. They are in L2, as after a projection."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import append
from ._cases import Case
from ._contenders import INDEX_COPY
from ._inputs import make_inputs

_BY_LENGTHS, _BY_SLOTS, _WITH_ROTARY = TASKS = ("append", "append-slots", "append-rotary")


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.double().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def append_runs(
    case: Case, device: str
) -> tuple[dict[str, list[Callable[[], list[Tensor]]]], dict[str, list[Tensor]]]:
    """By contender: a call that returns views of what it wrote, and their exact last head."""
    x = make_inputs(case, device)
    assert x.lengths is not None and x.pages is not None and x.offsets is not None
    x.memory.view(torch.uint8).zero_()
    new = torch.randn(2, case.queries, case.kv_heads, case.width, dtype=case.dtype, device=device)
    k, v = new.transpose(1, 2)[:, None]
    counts, tokens = x.offsets.diff(), torch.arange(case.queries, device=device)
    sequences = torch.repeat_interleave(counts.long())
    positions = tokens + (x.lengths - x.offsets[1:])[sequences]
    slots = x.pages[sequences, positions // case.page_size] * case.page_size
    slots = slots + positions % case.page_size

    keywords: dict[str, Any] = {"slots": slots, **x.scales}
    stored, exact_q = [k[0, -1].double(), v[0, -1].double()], []
    if case.task == _BY_LENGTHS:
        keywords = {"k_lengths": x.lengths - counts, "pages": x.pages, "offsets": x.offsets}
    elif case.task == _WITH_ROTARY:
        angles = 6 * torch.rand(case.keys, case.width // 2, device=device)
        cos, sin = angles.cos(), angles.sin()
        keywords |= {"cos": cos, "sin": sin, "positions": positions, "q": x.q}
        stored[0] = _rotated(stored[0], cos[positions], sin[positions])
        exact_q = [_rotated(x.q[0, -1:], cos[positions], sin[positions])]
    if case.fp8:
        quotients = zip(stored, x.scales.values(), strict=True)
        stored = [(rows / scale).float().to(x.memory.dtype).double() for rows, scale in quotients]

    own_rows = x.memory.flatten(1, 2)
    copied_rows = torch.zeros_like(own_rows, dtype=case.dtype)
    own_views, copied_views = (list(r.transpose(1, 2)[:, None]) for r in (own_rows, copied_rows))

    def run_rapt() -> list[Tensor]:
        result = append(x.k, x.v, k, v, **keywords)
        return [*own_views, result[1]] if exact_q else own_views

    def run_copies() -> list[Tensor]:
        for rows, written in zip(copied_rows, new, strict=True):
            rows.index_copy_(0, slots, written)
        return copied_views

    def in_zeros(rows: Tensor) -> Tensor:
        return rows.new_zeros(1, own_rows.shape[1], case.width).index_copy_(1, slots, rows[None])

    return {"rapt": [run_rapt], INDEX_COPY: [run_copies]}, {
        "rapt": [*map(in_zeros, stored), *exact_q],
        INDEX_COPY: [in_zeros(rows[:, -1].double()) for rows in new],
    }
