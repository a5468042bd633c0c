"""Groups that look beyond unit normal data on an idle card. They run only when named."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import bfloat16, float16, float32

from ._append import TASKS
from ._cases import Case, dtype_name

# PyTorch's slower backends would take most of the time.
FAST_PEERS = ("torch", "torch-again", "torch-cudnn", "flash-attn-3", "flash-attn-4", "flashinfer")
_LARGE = Case("", "", 2, 16, 16, 4096, 4096, 128, bfloat16, peers=FAST_PEERS)


def serving_step(name: str, sequences: Sequence[tuple[int, int]]) -> Case:
    """Each sequence is (new tokens, tokens before them). Decodes come last, and are alike."""
    chunks = tuple(new for new, _ in sequences)
    lengths = tuple(new + old for new, old in sequences)
    shape = (1, 32, 8, sum(chunks), max(lengths), 128)
    step = Case("mixed", name, *shape, bfloat16, causal=True, peers=FAST_PEERS)
    return replace(step, chunks=chunks, lengths=lengths, page_size=16)


def _ragged(count: int, new: int, longest: int = 4000) -> list[tuple[int, int]]:
    draw = random.Random(0).randint
    return [(new, draw(100, longest) - 1) for _ in range(count)]


def mixed() -> Iterator[Case]:
    steps = {
        "1024 after 4096, 127 decodes": [(1024, 4096), *_ragged(127, 1)],
        "2 x 2048 after 2048, 8 decodes": [(2048, 2048)] * 2 + _ragged(8, 1),
        "48 chunks of 40, 32 decodes": _ragged(48, 40) + _ragged(32, 1),
        "512 after 2048, 64 steps of 4": [(512, 2048), *_ragged(64, 4)],
        "256 after 0, 4 decodes of 32768": [(256, 0)] + [(1, 32767)] * 4,
        "128 decodes": _ragged(128, 1),
        "6 prefills": [(2048, 0), (1000, 0), (512, 1536), (333, 0), (128, 4000), (75, 0)],
    }
    for name, sequences in steps.items():
        yield serving_step(name, sequences)
    one_head = replace(_LARGE, group="mixed", batch=1, heads=1, kv_heads=1)
    yield replace(one_head, name="1 head x 4096, causal", causal=True)
    yield replace(one_head, name="1 head x 4096, window of 512", window=512)


def serving() -> Iterator[Case]:
    def step(name: str, sequences: Sequence[tuple[int, int]]) -> Case:
        return replace(serving_step(name, sequences), group="serving", peers=None)

    mixed_step = [(1024, 4096), *_ragged(127, 1)]
    steps = [
        step("decode 1 x 32768", [(1, 32767)]),
        step("decode 16 x 4096", [(1, 4095)] * 16),
        step("decode 128 x 2048", [(1, 2047)] * 128),
        step("decode 64 ragged", _ragged(64, 1, longest=16000)),
        step("1024 after 4096, 127 decodes", mixed_step),
    ]
    yield from steps
    yield from (replace(case, name=f"{case.name}, fp8", fp8=True) for case in steps)
    for nodes in (8, 32):
        yield replace(step(f"16 trees of {nodes} after 4096", [(nodes, 4096)] * 16), tree=True)
    yield replace(step("64 decodes, 8192 shared and 256 own", [(1, 8447)] * 64), prefix=8192)
    decodes = step("127 decodes, table for 131072, batch_invariant", _ragged(127, 1))
    yield replace(decodes, keys=131072, options=("batch_invariant",))
    by_lengths, by_slots, with_rotary = (
        replace(step(f"{task} 1151", mixed_step), task=task) for task in TASKS
    )
    yield from (by_lengths, by_slots, with_rotary)
    yield replace(by_slots, name=f"{by_slots.name}, fp8", fp8=True)


def training() -> Iterator[Case]:
    def case(name: str, batch: int, heads: int, kv_heads: int, tokens: int, width: int) -> Case:
        shape = (batch, heads, kv_heads, tokens, tokens, width)
        return Case("training", name, *shape, bfloat16, True, task="train", peers=FAST_PEERS)

    shared_heads = case("64/8 heads, 8192", 2, 64, 8, 8192, 128)
    yield shared_heads
    yield replace(shared_heads, name="64/8 heads, 8192, deterministic", options=("deterministic",))
    yield case("32/8 heads, 4096", 2, 32, 8, 4096, 128)
    yield case("width 256", 2, 16, 8, 4096, 256)
    encoder = replace(case("dropout", 32, 12, 12, 512, 64), dtype=float16, causal=False)
    yield replace(encoder, dropout=0.1, peers=("torch", "torch-again"))
    for mask in ("bias", "learnt bias"):
        yield replace(case(mask, 4, 16, 16, 4096, 128), causal=False, mask=mask, memory="bhld")


def peaked() -> Iterator[Case]:
    for width in (128, 64):
        for dtype in (bfloat16, float16):
            kind, is_main = f"d{width} {dtype_name(dtype)}", (width, dtype) == (128, bfloat16)
            plain = replace(_LARGE, group="peaked", width=width, dtype=dtype)
            for causal in (False, True):
                for factor in (1, 3, 5, 10) if is_main else (1, 5, 10):
                    name = f"{kind} {'causal' if causal else 'full'}, Q x {factor}"
                    yield replace(plain, name=name, causal=causal, q_times=factor)
            yield replace(plain, name=f"{kind} full, falling by 300", rise=-300)
            if is_main:
                yield replace(plain, name=f"{kind} full, rising by 300", rise=300)


def shared() -> Iterator[Case]:
    for task in ("forward", "train"):
        for causal in (False, True):
            name = f"{task}, {'causal' if causal else 'full'}"
            case = replace(_LARGE, group="shared", task=task, causal=causal)
            yield replace(case, name=f"{name}, alone")
            yield replace(case, name=f"{name}, 8 held", clock="shared")


def sustained() -> Iterator[Case]:
    peers = ("torch", "flash-attn-3", "flash-attn-4")
    case = replace(_LARGE, group="sustained", clock="sustained", peers=peers, rounds=3)
    yield replace(case, name="forward, full")
    yield replace(case, name="train, causal", task="train", causal=True)


def _random_call(source: random.Random) -> Case:
    def log_uniform(least: int, most: int) -> int:
        return int(least * ((most + 1) / least) ** source.random())

    def length() -> int:
        return log_uniform(1, 16) if source.random() < 0.1 else log_uniform(17, 16384)

    group = source.choice((1, 1, 4, 8))
    kv_heads, queries = log_uniform(1, 128 // group), length()
    hiding = source.choice((None, "causal", "keys", "bias"))
    keys = queries if hiding == "causal" or source.random() < 0.5 else length()
    width = source.choice((32, 48, 64, 64, 80, 96, 128, 128, 160, 192, 256, 512))
    shape = (log_uniform(1, 256), kv_heads * group, kv_heads, queries, keys, width)
    dtype, task = source.choice((bfloat16, float16, float32)), source.choice(("forward", "train"))
    name = "{}x{}/{}x{}x{}x{}".format(*shape) + f" {dtype_name(dtype)} {hiding or 'full'} {task}"
    mask = None if hiding == "causal" else hiding
    case = Case("random", name, *shape, dtype, hiding == "causal", mask, task=task)
    return replace(case, peers=("torch",), rounds=5)


def _takes_milliseconds(case: Case) -> bool:
    pairs = case.batch * case.heads * case.queries * case.keys
    rows = case.batch * max(case.heads * case.queries, case.kv_heads * case.keys)
    return pairs <= 2**28 and pairs * case.width <= 2**35 and rows * case.width <= 2**26


def random_calls(seed: int) -> Iterator[Case]:
    source = random.Random(seed)
    for number in range(160):
        while not _takes_milliseconds(case := _random_call(source)):
            pass
        yield replace(case, name=f"#{number:03} {case.name}")
