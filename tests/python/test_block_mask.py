"""A block mask, with or without partial blocks, acts as the dense mask that it stands for."""

import random
from dataclasses import dataclass, field

import pytest
import torch

import rapt
from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt import _tensors
from rapt._attention import _translated
from rapt._options import option_fields


def spread(blocks, size, queries, keys):
    rows = blocks.repeat_interleave(size[0], -2)[..., :queries, :]
    return rows.repeat_interleave(size[1], -1)[..., :keys]


def packed_bits(bits):
    """The last dimension, 32 to an int32."""
    words = bits.unflatten(-1, (-1, 32)).long() << torch.arange(32, device=bits.device)
    return words.sum(-1).int()


def with_partial_blocks(kept, size):
    """Makes half of the blocks partial. Returns their fields, and the dense mask."""
    device = kept.device
    patterns = torch.rand(3, *size, device=device) < 0.6
    patterns[..., 5::7] = False  # so that some keys are hidden by patterns alone
    patterns[0] &= torch.ones(size, dtype=torch.bool, device=device).tril()
    numbers = torch.randint(-3, 3, kept.shape, dtype=torch.int32, device=device).clamp_min(-1)
    bits = torch.stack([packed_bits(x.flatten(1)) for x in (patterns, patterns.mT)], 1)
    dense = (patterns[numbers] | (numbers < 0)[..., None, None]) & kept[..., None, None]
    fields = {"partial_blocks": numbers, "partial_bits": bits}
    return fields, dense.transpose(-2, -3).flatten(-4, -3).flatten(-2)


def attend(q, k, v, size, backend=None, causal=False, window=None, deterministic=None, **fields):
    """rapt.attention, with the fields that only flex_attention gives."""
    fields |= {"q": q, "k": k, "v": v, "block_rows": size[0], "block_keys": size[1]}
    fields |= option_fields(backend, None, deterministic, None)
    return _tensors.attend(_translated(fields, False, causal, window), False, False)[0]


@dataclass
class Call:
    queries: int
    keys: int
    size: tuple[int, int]
    heads: tuple[int, int] = (2, 1)
    batch: int = 1
    width: int = 64
    partial: bool = False
    by_head: bool = True
    mask: str | None = None  # "keys" or "rows"
    bias: bool = False
    length: int | None = None
    starts: tuple[int, int] | None = None  # of the second of two packed sequences
    dtype: torch.dtype = torch.bfloat16
    options: dict = field(default_factory=dict)


def check(call, device, backend):
    """Keys that no query sees hold NaN."""
    (heads, kv_heads), queries, keys = call.heads, call.queries, call.keys
    q_shape, k_shape = (call.batch, heads, queries), (call.batch, kv_heads, keys)
    shapes = ((*shape, call.width) for shape in (q_shape, k_shape, k_shape))
    q, k, v = normal(*shapes, dtype=call.dtype, device=device, grad=True)
    blocks = -(-queries // call.size[0]), -(-keys // call.size[1])
    kept = torch.rand(call.batch, heads if call.by_head else 1, *blocks, device=device) < 0.5
    kept[..., 0], kept[..., 1:2] = True, False
    fields, visible = {}, spread(kept, call.size, queries, keys)
    if call.partial:
        fields, visible = with_partial_blocks(kept, call.size)
    visible = visible[..., :queries, :keys].expand(*q_shape, keys)

    row, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    ahead = key - row - (call.length or keys) + queries
    if call.mask:
        rows = queries if call.mask == "rows" else 1
        fields["mask"] = torch.rand(1, 1, rows, keys, device=device) < 0.7
        visible = visible & fields["mask"]
    if call.bias:
        (fields["bias"],) = normal((1, heads, queries, keys), dtype=call.dtype, device=device)
    if call.length:
        fields["k_lengths"] = torch.full((call.batch,), call.length, device=device)
        visible = visible & (key < call.length)
    if call.starts:
        for name, start, end in zip("qk", call.starts, (queries, keys), strict=True):
            fields[f"{name}_offsets"] = torch.tensor([0, start, end], device=device)
        visible = visible & ((row < call.starts[0]) == (key < call.starts[1]))
        ahead = (
            key
            - row
            - torch.where(row < call.starts[0], call.starts[1] - call.starts[0], keys - queries)
        )
    if call.options.get("causal"):
        visible = visible & (ahead <= 0)
    if "window" in call.options:
        visible = visible & (ahead.abs() <= call.options["window"][0])

    unseen = ~visible.reshape(call.batch, kv_heads, -1, keys).any(2)[..., None]
    poison = torch.where(unseen, torch.nan, 0).to(call.dtype)
    found = attend(
        q, k + poison, v + poison, call.size, backend, block_mask=kept, **fields, **call.options
    )
    softcap = call.options.get("softcap")
    wanted = plain_attention(q, k, v, mask=visible, bias=fields.get("bias"), softcap=softcap)
    assert_same_gradients(found, wanted, (q, k, v), factor=1.5)


CAUSAL = {"causal": "bottom_right"}
CALLS = {
    "partial": Call(256, 400, (128, 128), (1, 1), partial=True),
    "partial-64-causal": Call(140, 270, (64, 64), partial=True, mask="keys", options=CAUSAL),
    "partial-packed": Call(
        150, 300, (64, 128), (1, 1), partial=True, mask="rows", starts=(70, 101)
    ),
    "quarters": Call(130, 384, (64, 64), options={"deterministic": True}),
    "draft": Call(3, 700, (64, 192), (4, 2), partial=True, length=650, bias=True),
}


@pytest.mark.emulated
@pytest.mark.parametrize("name", CALLS)
def test_blocks_act_as_a_dense_mask(gpu, gpu_backend, name):
    check(CALLS[name], gpu, gpu_backend)


@pytest.mark.emulated
@pytest.mark.parametrize("start", [0, 37])
def test_blocks_far_apart(gpu, gpu_backend, start):
    """A warp looks at 1,024 blocks at a time, and takes 32 tiles from them."""
    columns = 2200
    q, k = normal((1, 1, 2, 64), (1, 1, 64 * columns, 64), dtype=torch.bfloat16, device=gpu)
    kept = torch.zeros(1, 1, 1, columns, dtype=torch.bool, device=gpu)
    kept[..., [0, 159, 160, 1183, 1184, 2199]] = kept[..., 60:130] = True
    offsets = torch.tensor([[0, 2], [start, 64 * columns]], device=gpu)
    found = attend(
        q, k, k, (64, 64), gpu_backend, block_mask=kept, q_offsets=offsets[0], k_offsets=offsets[1]
    )
    seen = k[:, :, kept.flatten().repeat_interleave(64)][:, :, start:]
    assert_near(found, plain_attention(q, seen, seen))


def random_call(seed):
    source = random.Random(seed)
    pick = source.choice
    queries, keys = pick((1, 5, 200, 384, 1100)), pick((130, 512, 900, 2500))
    packs = queries > 1 and pick((False, False, True))
    options = pick(({}, {}, CAUSAL, {"window": (150, 150)}))
    return Call(
        queries,
        keys,
        (pick((64, 128, 128, 192)), pick((64, 128, 128, 320))),
        pick(((4, 4), (8, 2), (20, 20))),
        1 if packs else pick((1, 3)),
        pick((64, 80, 128, 128, 192, 256)),
        partial=pick((False, True)),
        by_head=pick((False, True)),
        mask=pick((None, None, "keys", "rows")),
        bias=pick((False, False, False, True)),
        length=None if packs else pick((None, None, keys - 37)),
        starts=(source.randrange(1, queries), source.randrange(1, keys)) if packs else None,
        dtype=pick((torch.bfloat16, torch.float16)),
        options=options | pick(({}, {}, {"softcap": 5.0}, {"deterministic": True})),
    )


@pytest.mark.parametrize("seed", range(25))
def test_random_calls(gpu, gpu_backend, seed):
    check(random_call(seed), gpu, gpu_backend)


def test_a_replay_reads_the_new_blocks(gpu):
    q, k, v = normal(*[(2, 8, 2048, 128)] * 3, dtype=torch.bfloat16, device=gpu)
    kept = torch.ones(2, 8, 32, 32, dtype=torch.bool, device=gpu)
    rapt.attention(q, k, v, block_mask=kept, block_size=(64, 64))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rapt.attention(q, k, v, block_mask=kept, block_size=(64, 64))
    for density in (0.1, 0.6):
        kept.copy_(torch.rand_like(kept, dtype=torch.float32) < density)
        kept[:, :, 0] = True  # the longest work tiles, which would start last
        graph.replay()
        assert_near(out, plain_attention(q, k, v, mask=spread(kept, (64, 64), 2048, 2048)))
        assert torch.equal(out, rapt.attention(q, k, v, block_mask=kept, block_size=(64, 64)))


@pytest.mark.parametrize("side", [64, 128])
def test_a_video_trains_in_linear_memory(gpu, side):
    """Each block of queries sees itself and the first, so it is a small call of its own."""
    tokens = 115_200
    q, k, v = normal(*[(1, 2, tokens, 64)] * 3, dtype=torch.bfloat16, device=gpu, grad=True)
    kept = torch.eye(tokens // side, dtype=torch.bool, device=gpu)
    kept[:, 0] = True
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = rapt.attention(q, k, v, block_mask=kept[None, None], block_size=(side, side))
    torch.autograd.grad(out, (q, k, v), out, retain_graph=True)
    assert torch.cuda.max_memory_allocated() - before < 8 * q.nbytes

    own_q, own_k, own_v = (x[0].unflatten(1, (-1, side)).double() for x in (q, k, v))
    both_k, both_v = (torch.cat([x[:, :1].expand_as(x), x], 2) for x in (own_k, own_v))
    assert_same_gradients(out, plain_attention(own_q, both_k, both_v).view_as(out), (q, k, v))


@pytest.mark.emulated
@pytest.mark.parametrize("side", [64, 128])
def test_tiles_match_the_blocks(gpu, hopper, side):
    q = torch.empty(1, 16, 8192, 128, dtype=torch.bfloat16, device=gpu)
    kept = torch.empty(1, 1, 8192 // side, 8192 // side, dtype=torch.bool, device=gpu)
    kernel = rapt.explain(q, q, q, block_mask=kept, block_size=(side, side)).kernel
    assert kernel.startswith("hopper") and f"_{side}x{side}_" in kernel
