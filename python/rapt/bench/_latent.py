"""The group `latent`: paged caches that are one latent head, and queries that list their keys."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import attention
from ._cases import Case
from ._inputs import _shuffled_pages
from ._limits import plain_read
from ._measure import Measurement, Result
from ._timing import make_sampler, median_seconds

_CHECKED_QUERIES = 16


@dataclass(frozen=True)
class LatentCase(Case):
    v_width: int = 512
    apart: bool = False  # whether V has its own memory
    listed: int = 0  # keys of each query, drawn anew from its whole sequence


def _step(name: str, heads: int, sequences: list[tuple[int, int]], **more: Any) -> LatentCase:
    """Each sequence is (new tokens, all its tokens)."""
    chunks, lengths = zip(*sequences, strict=True)
    shape = (1, heads, 1, sum(chunks), max(lengths), 576)
    case = LatentCase("latent", name, *shape, torch.bfloat16, lengths=lengths, chunks=chunks)
    return replace(case, **{"page_size": 64, **more})


def latent() -> Iterator[Case]:
    draw = random.Random(0).randint
    even, ragged = [(1, 4096)] * 64, [(1, draw(100, 8000)) for _ in range(64)]
    for heads in (16, 128):
        yield _step(f"{heads} heads, 64 x 4096", heads, even)
        yield _step(f"{heads} heads, 64 x 4096, fp8", heads, even, fp8=True)
        yield _step(f"{heads} heads, 64 ragged, pages of 1", heads, ragged, page_size=1)
        yield _step(f"{heads} heads, 1 x 32768", heads, [(1, 32768)])
    yield _step("128 heads, 64 x 4096, 2 queries", 128, [(2, 4096)] * 64)
    yield _step("16 heads, 512 after 4096, 64 decodes", 16, [(512, 4608), *ragged])
    yield _step("top 2048 of 16384, 4096 queries", 128, [(4096, 16384)], listed=2048)
    yield _step("top 2048 of 16384, 128 decodes", 128, [(1, 16384)] * 128, listed=2048)
    yield _step("16 heads of 512, K and V apart, 32 x 4096", 16, even[:32], width=512, apart=True)
    ordinary = {"kv_heads": 8, "width": 128, "v_width": 128, "apart": True, "page_size": 16}
    name = "32/8 heads of 128, top 2048 of 16384, 32 decodes"
    yield _step(name, 32, [(1, 16384)] * 32, listed=2048, **ordinary)


def _inputs(case: LatentCase, device: str) -> tuple[dict[str, Any], Tensor]:
    """The keywords of a call, and the cache's memory."""
    integers = partial(torch.tensor, dtype=torch.int32, device=device)
    normal = partial(torch.randn, dtype=case.dtype, device=device)
    pages, width = _shuffled_pages(case, device), case.width + case.apart * case.v_width
    memory = normal(int(pages.max()) + 1, case.page_size, case.kv_heads, width)
    memory = memory.to(torch.float8_e4m3fn) if case.fp8 else memory
    call = {
        "q": normal(1, case.queries, case.heads, case.width) * case.q_times,
        "k": memory[..., : case.width],
        "v": memory[..., case.width :] if case.apart else memory[..., : case.v_width],
        "q_offsets": integers([0, *accumulate(case.chunks)]),
        "k_lengths": integers(case.lengths),
        "pages": pages,
        "layout": "blhd",
    }
    if not case.listed:
        return call | {"causal": "bottom_right"}, memory
    ranks = torch.rand(case.queries, case.keys, device=device)
    return call | {"indices": ranks.topk(case.listed).indices.int()[None, None]}, memory


def _exact(case: LatentCase, call: dict[str, Any], rows: list[int]) -> Tensor:
    """(rows, heads, width) in float64."""
    ends, outs = list(accumulate(case.chunks)), []
    for row in rows:
        sequence = next(i for i, end in enumerate(ends) if row < end)
        seen = case.lengths[sequence] - (ends[sequence] - 1 - row)
        keys = call["indices"][0, 0, row] if case.listed else torch.arange(seen)
        place = call["pages"][sequence, keys // case.page_size], keys % case.page_size
        k, v = (call[name][place].double().transpose(0, 1) for name in "kv")
        q = call["q"][0, row].double().unflatten(0, (case.kv_heads, -1))
        outs.append(((q @ k.mT * case.width**-0.5).softmax(-1) @ v).flatten(0, 1))
    return torch.stack(outs)


def measure_latent(case: LatentCase, device: str, variants: list[str]) -> Measurement:
    torch.manual_seed(0)
    sets = [_inputs(case, device)]
    new_and_all = zip(case.chunks, case.lengths, strict=True)
    pairs = sum(new * (case.listed or length - (new - 1) / 2) for new, length in new_and_all)
    keys = sum(min(n * case.listed or m, m) for n, m in zip(case.chunks, case.lengths, strict=True))
    read = keys * sets[0][1][0, 0].nbytes
    if device == "cuda":
        count = math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / read)
        sets += [_inputs(case, device) for _ in range(min(count, 4) - 1)]
    flops = 2 * pairs * case.heads * (case.width + case.v_width)
    measured = Measurement(case.group, case.name, flops, read if max(case.chunks) == 1 else 0)

    rows = torch.linspace(0, case.queries - 1, _CHECKED_QUERIES).long().unique().tolist()
    exact, samplers = _exact(case, sets[0][0], rows), {}
    settings: dict[str, dict[str, Any]] = {"rapt": {}}
    for name in variants:
        is_option = name in ("precise", "deterministic", "batch_invariant")
        settings[f"rapt-{name}"] = {name: True} if is_option else {"backend": name}
    for name, setting in settings.items():
        calls = [partial(attention, **call, **setting) for call, _ in sets]
        error = float((calls[0]()[0, rows] - exact).norm() / exact.norm())
        measured.results[name] = Result(error=error)
        samplers[name] = make_sampler(calls, device, case.clock)
    if measured.cache_bytes:
        reads = [plain_read(memory.flatten()[: read // memory.itemsize]) for _, memory in sets]
        reads[0]()
        samplers["plain-read"] = make_sampler(reads, device, case.clock)
    for name, seconds in median_seconds(samplers, case.clock, case.rounds).items():
        measured.results.setdefault(name, Result()).seconds = seconds
    return measured
