"""The shapes that the benchmark times."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import bfloat16, float16, float32


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype = float16
    causal: bool = False
    mask: str | None = None  # one of _inputs.MASKS
    memory: str = "blhd"  # or "bhld", or "packed" for views of one projection
    task: str = "forward"  # or "train", "layer", "layer-no-grad" or one of _append.TASKS
    clock: str = "graph"  # or another of _timing's
    options: tuple[str, ...] = ()  # of rapt.options, to turn on
    lengths: tuple[int, ...] = ()  # of a cache whose capacity is `keys`
    page_size: int = 0
    chunks: tuple[int, ...] = ()  # each sequence's queries, packed into a batch of 1
    fp8: bool = False  # whether the pages hold float8_e4m3fn
    tree: bool = False  # whether each chunk is a binary tree of drafts
    prefix: int = 0  # keys in the pages that all sequences share
    window: int = 0  # of keys up to a query's own; PyTorch gets it as a mask
    dropout: float = 0  # each contender drops other weights, so no error is measured
    q_times: float = 1  # the standard deviation of the scores
    rise: float = 0  # of the scores, from the first key to the last
    captured: tuple[torch.Tensor, ...] = field(default=(), compare=False)  # a sequence's q, k, v
    peers: tuple[str, ...] | None = None  # to time, if not all
    rounds: int = 9


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


CAUSAL_BLOCK = Case(
    "founding", "causal-block", 1, 8, 8, 2048, 2048, 64, causal=True, memory="packed"
)
DIT = Case("founding", "dit", 1, 30, 30, 5759, 5759, 128, bfloat16, mask="tail")
TINY_LAYER = Case("layer", "tiny-layer", 2, 4, 4, 8, 8, 4, float32, task="layer", clock="synced")
MASKED = Case("masks", "", 4, 16, 16, 4096, 4096, 128, bfloat16, memory="bhld")


def _grid(group: str, widths: tuple[int, ...]) -> Iterator[Case]:
    for width in widths:
        for length in (1024, 4096, 16384):
            for causal in (False, True):
                name = f"d{width} {length // 1024}k {'causal' if causal else 'full'}"
                shape = (16384 // length, 2048 // width, 2048 // width, length, length, width)
                yield Case(group, name, *shape, float16 if width == 64 else bfloat16, causal)


def _decode() -> Iterator[Case]:
    for kv_heads in (1, 2):
        for power in range(8, 18):
            batch, keys = 2 ** max(16 - power, 0), 2**power
            yield Case(
                "decode", f"{batch} x {keys}, {kv_heads} kv", batch, 16, kv_heads, 1, keys, 128
            )


def _caches() -> Iterator[Case]:
    large = Case("caches", "64 x 8192", 64, 32, 8, 1, 8192, 128)
    yield large
    for case in (large, replace(large, name="16 x 1024", batch=16, keys=1024)):
        lengths = (case.keys,) * case.batch
        yield replace(case, name=f"{case.name}, lengths", lengths=lengths)
        yield replace(case, name=f"{case.name}, pages of 16", lengths=lengths, page_size=16)
    yield replace(large, name="64 x 2032, even", keys=2032, lengths=(2032,) * 64)
    yield replace(large, name="63 x 1024 and 65536", keys=65536, lengths=(1024,) * 63 + (65536,))


def _layers() -> Iterator[Case]:
    tiny = replace(TINY_LAYER, task="layer-no-grad")
    yield TINY_LAYER
    yield replace(tiny, name="tiny-layer, no_grad")
    yield replace(tiny, name="tiny-layer, graph", clock="warm")
    for batch, length, heads, dtype in (
        (8, 128, 12, float32),
        (8, 512, 12, float16),
        (1, 2048, 8, float16),
    ):
        shape = (batch, heads, heads, length, length, 64)
        yield Case(
            "layer",
            f"{batch} x {length} x {64 * heads}",
            *shape,
            dtype,
            task="layer-no-grad",
            clock="warm",
        )


# Heads, K/V heads and width.
_LANGUAGE_MODELS = (
    (32, 8, 128),
    (28, 4, 128),
    (32, 32, 96),
    (16, 8, 256),
    (12, 12, 64),
    (32, 32, 80),
    (64, 8, 64),
)
# Heads, width and tokens.
_DIFFUSION_MODELS = (
    (8, 40, 4096),
    (8, 80, 1024),
    (8, 160, 256),
    (10, 64, 4096),
    (20, 64, 1024),
    (24, 128, 4608),
    (24, 64, 4429),
    (16, 72, 1024),
)


def _model_draws() -> Iterator[Case]:
    """Seeded shapes without end, in the manner of common model families."""
    pick = random.Random(0).choice
    while True:
        batch, tokens = pick((1, 2, 4, 8)), pick((333, 512, 1000, 1537, 2048, 3001, 4096))
        heads, kv_heads, width = pick(_LANGUAGE_MODELS)
        yield Case(
            "models", "prefill", batch, heads, kv_heads, tokens, tokens, width, bfloat16, True
        )
        keys = pick((200, 1111, 4096, 9000, 20000))
        batch, queries = pick((1, 3, 8, 32)), pick((1, 1, 4))
        yield Case("models", "step", batch, heads, kv_heads, queries, keys, width, bfloat16)
        heads, width = pick(((12, 64), (16, 64), (16, 72), (16, 80), (16, 88), (6, 64)))
        tokens = pick((50, 128, 197, 257, 384, 577, 729, 1370))
        yield Case("models", "encoder", pick((1, 8, 32, 64)), heads, heads, tokens, tokens, width)
        heads, width, tokens = pick(_DIFFUSION_MODELS)
        yield Case("models", "diffusion", pick((1, 2, 4)), heads, heads, tokens, tokens, width)
        batch, keys = pick((1, 2, 8)), pick((77, 77, 120, 512))
        yield Case("models", "cross", batch, heads, heads, tokens, keys, width)


def _models() -> Iterator[Case]:
    draws = _model_draws()
    distinct: dict[Case, None] = {}
    while len(distinct) < 200:
        distinct[next(draws)] = None
    for case in distinct:
        shape = f"{case.batch}x{case.heads}/{case.kv_heads}x{case.queries}x{case.keys}x{case.width}"
        yield replace(case, name=f"{case.name} {shape}")


def gpu_cases() -> Iterator[Case]:
    yield CAUSAL_BLOCK
    for options in ((), ("precise",)):
        name = ", ".join(("dit", *options))
        yield replace(DIT, name=name, options=options)
        yield replace(DIT, name=f"{name}, copies", options=options, memory="bhld")
    yield Case("founding", "host time", 1, 8, 8, 128, 128, 64, clock="queued")
    for mask in ("padded", "documents", "window", "bias"):
        yield replace(MASKED, name=mask, mask=mask)
    yield from _grid("grid", (64, 128, 256))
    yield from _decode()
    yield from (replace(case, group="decode-warm", clock="warm") for case in _decode())
    yield from _caches()
    yield Case("fp32", "4 x 16 x 2048", 4, 16, 16, 2048, 2048, 64, float32)
    yield from _layers()
    yield from (replace(case, task="train") for case in _grid("train", (64, 128)))
    for mask in ("padded", "documents"):
        yield replace(MASKED, group="train-masks", name=mask, mask=mask, task="train")
    yield from _models()


def cpu_cases() -> Iterator[Case]:
    shapes = (
        CAUSAL_BLOCK,
        replace(DIT, heads=6, kv_heads=6, queries=2048, keys=2048),
        Case("", "vision", 8, 12, 12, 197, 197, 64),
        Case("", "decode 16 x 4096", 16, 16, 2, 1, 4096, 128),
        Case("", "decode 1 x 65536", 1, 16, 1, 1, 65536, 128),
    )
    for task, chosen in (("forward", shapes), ("train", shapes[:3])):
        for case in chosen:
            for dtype in (float32, bfloat16, float16):
                name = f"{case.name}, {dtype_name(dtype)}"
                yield replace(case, group=task, name=name, dtype=dtype, task=task, clock="synced")
    yield TINY_LAYER
    yield replace(TINY_LAYER, name="tiny-layer, no_grad", task="layer-no-grad")
