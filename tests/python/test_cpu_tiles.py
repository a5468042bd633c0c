"""How the CPU cuts sparse and latent calls into tiles and splits, which must never show."""

import re

import pytest
import torch

import rapt
from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt import _tensors

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def on_any_threads(call):
    """The call's results, which must have the same bits on 1 thread and on 7."""
    torch.set_num_threads(7)
    many = call()
    torch.set_num_threads(1)
    for one, other in zip(call(), many, strict=True):
        assert torch.equal(one, other)
    return many


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("heads", "queries"), [(8, 1), (128, 1), (72, 2)])
@pytest.mark.parametrize("listed", [False, True])
def test_latent_keys_are_split(dtype, heads, queries, listed):
    q, k = normal((1, heads, queries, 576), (1, 1, 900, 576), dtype=dtype)
    v, order = k[..., :512], torch.randperm(900).view(1, 1, 1, -1)
    call = {"causal": "bottom_right", "indices": order if listed else None}
    assert re.search(r"key splits: 2\b", str(rapt.explain(q, k, v, **call)))
    (out,) = on_any_threads(lambda: [rapt.attention(q, k, v, **call)])
    assert torch.equal(out, rapt.attention(q, k, v.clone(), **call))
    assert_near(out, plain_attention(q, k, v, causal="bottom_right"))


def block_fields(mask, rows, keys):
    """A dense mask as blocks, of which those that are partly visible have patterns."""
    blocks = mask.unflatten(3, (-1, keys)).unflatten(2, (-1, rows)).transpose(3, 4)
    kept, whole = blocks.flatten(-2).any(-1), blocks.flatten(-2).all(-1)
    partial = kept & ~whole
    bits = torch.stack([x.flatten(1) for x in (blocks[partial], blocks[partial].mT)], 1)
    return {
        "block_mask": kept,
        "block_rows": rows,
        "block_keys": keys,
        "partial_blocks": (partial.flatten().cumsum(0).view_as(kept) * partial - 1).int(),
        "partial_bits": (bits.unflatten(2, (-1, 32)) << torch.arange(32)).sum(-1).int(),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "keys"), [(64, 64), (64, 128), (192, 64)])
@pytest.mark.parametrize(("first_query", "first_key"), [(0, 0), (5, 37), (381, 3)])
def test_partial_blocks_across_tiles(dtype, rows, keys, first_query, first_key):
    """Packing moves the blocks against the tiles, and leaves the last case three queries."""
    kinds = torch.randint(3, (1, 2, 384 // rows, 384 // keys))
    kinds = kinds.repeat_interleave(rows, 2).repeat_interleave(keys, 3)
    mask = (kinds == 2) | (kinds == 1) & (torch.rand(kinds.shape) < 0.3)
    mask[..., 129:200] = False
    q, k, v = inputs = normal((1, 2, 384, 32), *[(1, 1, 384, 32)] * 2, dtype=dtype, grad=True)
    fields = block_fields(mask, rows, keys) | {
        "q_offsets": torch.tensor([first_query, 384]),
        "k_offsets": torch.tensor([first_key, 384]),
    }
    mask[..., :first_query, :] = mask[..., :first_key] = False
    unseen = ~mask.flatten(0, 2).any(0)[:, None]

    def attend():
        spoilt = {"k": k.masked_fill(unseen, torch.nan), "v": v.masked_fill(unseen, torch.nan)}
        return _tensors.attend({"q": q} | spoilt | fields, False, False)[0]

    on_any_threads(lambda: [out := attend(), *torch.autograd.grad(out, inputs, q)])
    assert_same_gradients(attend(), plain_attention(q, k, v, mask=mask), inputs)


def test_blocks_of_a_long_sequence():
    """As a dense mask, these would take 4 GB."""
    length, blocks = 65536, 1024
    q, k, v = inputs = normal(*[(1, 1, length, 8)] * 3, grad=True)
    diagonal = torch.eye(blocks, dtype=torch.bool)[None, None]
    found = rapt.attention(q, k, v, block_mask=diagonal, block_size=(64, 64))
    expected = plain_attention(*(x.view(blocks, 1, 64, 8) for x in inputs)).view_as(q)
    assert_same_gradients(found, expected, inputs)
