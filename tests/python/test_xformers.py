"""Every bias of xformers, and its partial results."""

import pytest
import torch

import rapt.xformers as xops
from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt.xformers import fmha
from rapt.xformers.fmha import attn_bias as biases

pytestmark = pytest.mark.emulated

QUERIES, KEYS, ROOM, PAGE = [3, 0, 1, 5], [7, 2, 8, 4], 8, 4
TABLES = [[5, 2], [7, -1], [5, 0], [3, -1]]  # with a shared page, and entries that are not used
POOL = len(QUERIES) * ROOM


def runs(starts, lengths=KEYS):
    return [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def on_pages(positions):
    return [
        [TABLES[s][j // PAGE] * PAGE + j % PAGE for j in own] for s, own in enumerate(positions)
    ]


# Whether query i of m sees key j of n.
def everything(i, j, m, n):
    return True


def top_left(size=99):
    return lambda i, j, m, n: i - size < j <= i


def bottom_right(size=99):
    return lambda i, j, m, n: (m - i) <= (n - j) < (m - i) + size


def nearby(left, right):
    return lambda i, j, m, n: -right <= (n - j) - (m - i) <= left


def cases(device="cpu"):
    """name: (the bias, how many keys there are, each sequence's keys, what its queries see)."""
    tables = torch.tensor(TABLES, dtype=torch.int32, device=device)
    whole, zeros = [range(12)], torch.zeros(1, 1, 9, 12, device=device)
    packed, packed_keys = biases.BlockDiagonalMask.from_seqlens(QUERIES, KEYS), runs([0, 7, 9, 17])
    padded, padded_keys = (QUERIES, ROOM, KEYS), runs([0, 8, 16, 24])
    apart, mixed = [1, 10, 16, 27], [20, 0, 18, 3]
    in_order, shuffled = (QUERIES, [*apart, POOL], KEYS), (QUERIES, [*mixed, POOL], KEYS)
    paged, paged_keys = (QUERIES, KEYS, tables, PAGE), on_pages(runs([0] * 4))
    inner = [1, 2, 0, 0]
    paged_gappy, inner_keys = (QUERIES, inner, KEYS, tables, PAGE), on_pages(runs(inner))
    corner = biases.LowerTriangularFromBottomRightMask()
    gappy = biases.BlockDiagonalGappyKeysMask.from_seqlens
    causal_gappy = biases.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens
    local_gappy = biases.BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask
    padded_full = biases.BlockDiagonalPaddedKeysMask.from_seqlens(*padded)
    padded_causal = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*padded)
    padded_nearby = biases.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local
    padded_recent = biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local
    paged_full = biases.PagedBlockDiagonalPaddedKeysMask
    paged_causal = biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    paged_recent = biases.PagedBlockDiagonalCausalLocalPaddedKeysMask
    inner_full = biases.PagedBlockDiagonalGappyKeysMask
    inner_causal = biases.PagedBlockDiagonalCausalWithOffsetGappyKeysMask
    rows = [
        (biases.LowerTriangularMask(), 12, whole, top_left()),
        (biases.LowerTriangularMask().add_bias(zeros), 12, whole, top_left()),
        (corner, 12, whole, bottom_right()),
        (corner.make_local_attention(3), 12, whole, bottom_right(3)),
        (biases.LocalAttentionFromBottomRightMask(2, 1), 12, whole, nearby(2, 1)),
        (packed, 21, packed_keys, everything),
        (packed.make_causal(), 21, packed_keys, top_left()),
        (packed.make_causal_from_bottomright(), 21, packed_keys, bottom_right()),
        (packed.make_local_attention(2), 21, packed_keys, top_left(2)),
        (packed.make_local_attention_from_bottomright(2), 21, packed_keys, bottom_right(2)),
        (padded_full, POOL, padded_keys, everything),
        (padded_causal, POOL, padded_keys, bottom_right()),
        (padded_nearby(*padded, 2, 1), POOL, padded_keys, nearby(2, 1)),
        (padded_full.make_local_attention(0, 3), POOL, padded_keys, nearby(0, 3)),
        (padded_recent(*padded, 3), POOL, padded_keys, bottom_right(3)),
        (gappy(*in_order), POOL, runs(apart), everything),
        (gappy(*shuffled), POOL, runs(mixed), everything),
        (causal_gappy(*in_order), POOL, runs(apart), bottom_right()),
        (causal_gappy(*shuffled), POOL, runs(mixed), bottom_right()),
        (local_gappy.from_seqlens_local_gappy(*shuffled, 1, 2), POOL, runs(mixed), nearby(1, 2)),
        (paged_full.from_seqlens(*paged), POOL, paged_keys, everything),
        (paged_causal.from_seqlens(*paged), POOL, paged_keys, bottom_right()),
        (paged_recent.from_seqlens_local(*paged, 3), POOL, paged_keys, bottom_right(3)),
        (padded_causal.make_paged(tables, PAGE, paged_causal), POOL, paged_keys, bottom_right()),
        (
            padded_recent(*padded, 2).make_paged(tables, PAGE, paged_recent),
            *(POOL, paged_keys, bottom_right(2)),
        ),
        (inner_full.from_seqlens(*paged_gappy), POOL, inner_keys, everything),
        (inner_causal.from_seqlens(*paged_gappy), POOL, inner_keys, bottom_right()),
        (
            causal_gappy(QUERIES, [1, 10, 16, 24, POOL], KEYS).make_paged(
                tables, PAGE, ROOM, inner_causal
            ),
            *(POOL, inner_keys, bottom_right()),
        ),
    ]
    return {f"{i}-{type(row[0]).__name__}": row for i, row in enumerate(rows)}


def mask_of(total, keys, sees):
    rows = []
    for m, own in zip(QUERIES if len(keys) > 1 else [sum(QUERIES)], keys, strict=True):
        for i in range(m):
            seen = {key for j, key in enumerate(own) if sees(i, j, m, len(own))}
            rows.append([key in seen for key in range(total)])
    return torch.tensor(rows)


def plain(*tensors, **keywords):
    return plain_attention(*(x.transpose(1, 2) for x in tensors), **keywords).transpose(1, 2)


def test_the_cases_cover_every_class():
    assert {name.split("-")[1] for name in cases()} == set(biases.__all__) - {"AttentionBias"}


@pytest.mark.parametrize("name", cases())
def test_bias(device, name):
    bias, total, keys, sees = cases(device)[name]
    mask = mask_of(total, keys, sees).to(device)
    inputs = normal((1, 9, 2, 16), *[(1, total, 2, 16)] * 2, device=device, grad=True)
    out = xops.memory_efficient_attention(*inputs, bias)
    assert_same_gradients(out, plain(*inputs, mask=mask), inputs)

    moved = bias.to(device)
    additive = torch.where(mask, 0, -torch.inf).expand(1, 2, -1, -1)
    assert type(moved) is type(bias)
    assert torch.equal(moved.materialize(additive.shape, device=device), additive)


def test_paged_decoding_follows_updates_in_place(device):
    q, k, v = normal((1, 2, 2, 3, 16), *[(1, 16, 2, 1, 16)] * 2, dtype=torch.float16, device=device)
    tables = torch.tensor([[2, 0], [1, 0]], dtype=torch.int32, device=device)
    padded = biases.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 8, [4, 2], device=device)
    bias = padded.make_paged(tables, 4, biases.PagedBlockDiagonalPaddedKeysMask)
    for own in ([8, 9, 10, 11], [8, 9, 10, 11, 12]):
        out = xops.memory_efficient_attention(
            q, *(x.expand(-1, -1, -1, 3, -1) for x in (k, v)), bias
        )
        expected = plain(q[:, :1].flatten(2, 3), k[:, own, :, 0], v[:, own, :, 0])
        assert_near(out[:, :1].flatten(2, 3), expected)
        padded.k_seqinfo.seqlen.add_(1)
        tables[0, 1] = 3


def test_a_bias_from_inference_trains(device):
    (x,) = normal((1, 5, 1, 8), device=device, grad=True)
    bias = biases.BlockDiagonalMask.from_seqlens([5])
    with torch.inference_mode():
        xops.memory_efficient_attention(x, x, x, bias)
    assert_same_gradients(xops.memory_efficient_attention(x, x, x, bias), plain(x, x, x), [x])


def test_lists_of_tensors(device):
    qs = normal((2, 3, 2, 8), (1, 4, 2, 8), device=device)
    kvs = normal((2, 5, 2, 2, 8), (1, 2, 2, 2, 8), device=device)
    ks, vs = zip(*(xops.unbind(kv, 2) for kv in kvs), strict=True)
    bias, q, k, v = biases.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, vs)
    outs = bias.split_queries(xops.memory_efficient_attention(q, k, v, bias))
    for out, one, kv in zip(outs, qs, kvs, strict=True):
        assert_near(out, plain(one, kv[:, :, 0], kv[:, :, 1]))
    assert all(map(torch.equal, bias.split_kv(v), vs))
    assert bias.q_seqinfo.seqstart.tolist() == [0, 3, 6, 10] and bias.k_seqinfo.max_seqlen == 5


@pytest.mark.parametrize("heads", [(4,), (2, 2)])
@pytest.mark.parametrize("collect", [list, torch.stack])
def test_parts_merge(device, heads, collect):
    q, k, v = inputs = normal(
        (2, 3, *heads, 16), *[(2, 9, *heads, 16)] * 2, dtype=torch.float16, device=device, grad=True
    )
    causal = biases.LowerTriangularFromBottomRightMask()  # so one query sees none of this part
    outs, lses = zip(
        fmha.memory_efficient_attention_partial(q, k[:, :7], v[:, :7]),
        fmha.memory_efficient_attention_partial(q, k[:, 7:], v[:, 7:], causal),
        strict=True,
    )
    assert outs[0].dtype == torch.float32 and lses[0].shape == (2, *heads, 3)
    out, lse = fmha.merge_attentions(collect(outs), collect(lses), output_dtype=torch.float16)
    expected, expected_lse = plain_attention(
        *(x.flatten(2, -2).transpose(1, 2) for x in inputs), causal="bottom_right", return_lse=True
    )
    assert out.dtype == torch.float16
    assert_same_gradients(out, expected.transpose(1, 2).reshape(q.shape), inputs)
    assert_near(lse, expected_lse.view(2, *heads, 3), torch.float16)


def test_merging_rounds_only_to_the_dtype_asked_for(device):
    (outs,) = normal((2, 1, 3, 2, 16), dtype=torch.bfloat16, device=device)
    (lses,) = normal((2, 1, 2, 3), device=device)
    out, lse = fmha.merge_attentions(outs, lses, False, torch.float32)
    assert lse is None and out.dtype == torch.float32
    assert_near(out, (outs * lses.double().softmax(0).mT[..., None]).sum(0))


X, TABLE = torch.ones(1, 6, 1, 8), torch.zeros(1, 2, dtype=torch.int32)
PACKED = biases.BlockDiagonalMask.from_seqlens([6])
PAGED = biases.PagedBlockDiagonalPaddedKeysMask
REFUSALS = {
    "kv_seqlen has 1 entries": lambda: PACKED.from_seqlens([1, 2], [3]),
    "q_seqlen holds -1": lambda: PACKED.from_seqlens([7, -1]),
    "window_size is 0": lambda: PACKED.make_local_attention(0),
    "window_right is -1": lambda: biases.LocalAttentionFromBottomRightMask(1, -1),
    "kv_seqlen holds 9": lambda: PAGED.from_seqlens([1], [9], TABLE, 4),
    "block_tables has shape": lambda: PAGED.from_seqlens([1, 1], [2, 2], TABLE, 4),
    "kv_seqstarts ends": lambda: biases.BlockDiagonalGappyKeysMask.from_seqlens([1], [4, 6], [3]),
    "multiple of page_size": lambda: xops.memory_efficient_attention(
        X, X, X, PAGED.from_seqlens([6], [2], TABLE, 4)
    ),
    "paged_type": lambda: (
        biases.BlockDiagonalPaddedKeysMask.from_seqlens([1], 8, [2])
        .make_local_attention(1, 1)
        .make_paged(TABLE, 4, PAGED)
    ),
    "have batches": lambda: xops.memory_efficient_attention(
        X, *[X.expand(2, -1, -1, -1)] * 2, PACKED
    ),
    "covers 6 tokens": lambda: PACKED.materialize((6, 7)),
    "attn_bias is of": lambda: xops.memory_efficient_attention(X, X, X, object()),
    "lse_split hold": lambda: fmha.merge_attentions([X], [X[..., 0]]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()
