"""The group `tangent`: a whole `torch.func.jvp` in Q, K and V, beside the forward pass alone."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, bfloat16, float16, float32

from ..torch import scaled_dot_product_attention
from ._cases import Case
from ._inputs import Inputs, exact_attention

TANGENT, FORWARD_ALONE = "tangent", "rapt-forward"


def tangent_cases() -> Iterator[Case]:
    wide = Case(TANGENT, "d128 4k full", 2, 16, 16, 4096, 4096, 128, bfloat16, task=TANGENT)
    narrow = replace(wide, name="d64 4k full", heads=32, kv_heads=32, width=64, dtype=float16)
    for full in (wide, narrow):
        yield full
        yield replace(full, name=full.name.replace("full", "causal"), causal=True)
    yield replace(wide, name="d128 4k causal, 32 over 8", heads=32, kv_heads=8, causal=True)
    yield replace(wide, name="d128 4k documents", mask="documents")
    yield replace(wide, name="d128 4k bias", mask="bias")
    yield replace(narrow, name="d64 1k full", batch=8, queries=1024, keys=1024)
    yield Case(TANGENT, "d64, 256 patches", 128, 12, 12, 256, 256, 64, bfloat16, task=TANGENT)
    yield Case(TANGENT, "d72, 256 patches", 64, 16, 16, 256, 256, 72, bfloat16, task=TANGENT)
    yield replace(wide, name="d256 4k full", heads=8, kv_heads=8, width=256)
    yield replace(narrow, name="d64 1k full, float32", queries=1024, keys=1024, dtype=float32)


def tangent_runs(
    case: Case, sets: list[Inputs]
) -> tuple[dict[str, list[Callable[[], list[Tensor]]]], dict[str, list[Tensor]]]:
    """By contender: a call for each input set, and the first's exact last K/V head."""

    def attend(x: Inputs, *qkv: Tensor) -> Tensor:
        q, k, v = qkv
        return scaled_dot_product_attention(q, k, v, x.mask, is_causal=case.causal, enable_gqa=True)

    def run_forward(x: Inputs) -> list[Tensor]:
        return [attend(x, x.q, x.k, x.v)]

    def run_jvp(x: Inputs, tangents: tuple[Tensor, ...]) -> list[Tensor]:
        return list(torch.func.jvp(partial(attend, x), (x.q, x.k, x.v), tangents))

    def last_head(*qkv: Tensor) -> tuple[Tensor, ...]:
        return tuple(x[-1, -(x.shape[1] // case.kv_heads) :].double() for x in qkv)

    # Forward mode would copy a tangent whose view of its storage is not like its tensor's.
    sets = [replace(x, q=x.q.clone(), k=x.k.clone(), v=x.v.clone()) for x in sets]
    directions = [tuple(map(torch.randn_like, (x.q, x.k, x.v))) for x in sets]
    first = sets[0]
    exact = torch.func.jvp(
        partial(exact_attention, case, first),
        last_head(first.q, first.k, first.v),
        last_head(*directions[0]),
    )
    runs: dict[str, list[Callable[[], list[Tensor]]]] = {
        "rapt": [partial(run_jvp, *each) for each in zip(sets, directions, strict=True)],
        FORWARD_ALONE: [partial(run_forward, x) for x in sets],
    }
    return runs, {"rapt": list(exact), FORWARD_ALONE: [exact[0]]}
