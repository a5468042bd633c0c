"""Latent attention, where V is a view of K's first columns, and other decodes wider than 256."""

from itertools import accumulate

import pytest
import torch

import rapt
from plain import HALVES, assert_near, normal, plain_attention, relative_error

FP8 = torch.float8_e4m3fn


def paged(rows, lengths, page_size):
    """Shuffled pages of (sequences, 1, keys, width), with NaN after each length, and a table."""
    unused = torch.arange(rows.shape[2], device=rows.device) >= lengths[:, None]
    filled = rows.float().masked_fill(unused[:, None, :, None], torch.nan)
    pages = filled.view(-1, 1, page_size, rows.shape[3])
    order = torch.randperm(len(pages), device=rows.device)
    return pages[order].to(rows.dtype), order.argsort().view(len(rows), -1).int()


def check_step(device, heads, sequences, page_size=16, dtype=torch.bfloat16, fp8=False, **more):
    """A packed causal call. Each sequence is (queries, keys). Returns the kernel's name."""
    chunks, lengths = zip(*sequences, strict=True)
    capacity = -(-max(lengths) // page_size) * page_size
    (q,) = normal((1, heads, sum(chunks), 576), dtype=dtype, device=device)
    (rows,) = normal((len(chunks), 1, capacity, 576), dtype=FP8 if fp8 else dtype, device=device)
    k_scale, v_scale = (0.75, 1.5) if fp8 else (1, 1)
    options = {"causal": "bottom_right", "return_lse": True, **more}
    parts = [
        plain_attention(x, k * k_scale, k[..., :512] * v_scale, **options)
        for x, k, n in zip(q.split(list(chunks), 2), rows, lengths, strict=True)
        for k in [k[None, :, :n].double()]
    ]
    expected, expected_lse = (torch.cat(x, 2) for x in zip(*parts, strict=True))

    options |= {"k_scale": k_scale, "v_scale": v_scale} if fp8 else {}
    options["q_offsets"] = torch.tensor([0, *accumulate(chunks)], device=device)
    options["k_lengths"] = torch.tensor(lengths, device=device)
    cache, options["pages"] = paged(rows, options["k_lengths"], page_size)
    out, lse = rapt.attention(q, cache, cache[..., :512], **options)
    assert_near(out, expected)
    assert relative_error(out, expected) <= 1.5 * relative_error(expected.to(dtype), expected)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-4)
    return rapt.explain(q, cache, cache[..., :512], **options).kernel


@pytest.mark.emulated
@pytest.mark.parametrize(("dtype", "fp8"), [(torch.float16, False), (torch.bfloat16, True)])
def test_a_small_ragged_step(device, dtype, fp8):
    (sinks,) = normal((12,), device=device)
    check_step(device, 12, [(1, 400), (7, 30), (2, 0), (1, 1)], 8, dtype, fp8, sinks=sinks)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("heads", "queries", "page_size"),
    [(8, 1, 1), (16, 1, 64), (20, 4, 48), (64, 8, 16), (128, 1, 64), (128, 3, 256)],
)
def test_ragged_decodes_on_hopper(gpu, hopper, heads, queries, page_size, fp8):
    sequences = [(queries, keys) for keys in (4641, 15118, 1730, 9, 1696, 64, 65)]
    kernel = check_step(gpu, heads, sequences, page_size, HALVES[queries % 2], fp8)
    fits_one_small_tile = fp8 and heads * queries <= 16
    assert kernel.startswith("decode_e4m3_d576" if fits_one_small_tile else "hopper_latent")


@pytest.mark.parametrize("count", [60, 66, 70, 150])
def test_about_as_many_tiles_as_multiprocessors(gpu, count):
    check_step(gpu, 128, [(1, 700)] * count)


@pytest.mark.parametrize("window", [(None, None), (300, None)])
def test_prefills_beside_decodes(gpu, window):
    check_step(gpu, 16, [(1, 5000), (300, 2000), (1, 77), (130, 130), (4, 900)], window=window)


def test_a_softcap_keeps_heads_packed(gpu):
    assert check_step(gpu, 32, [(1, 5000), (2, 300)], softcap=5.0).startswith("decode")


@pytest.mark.emulated
def test_a_tree_of_drafts(device):
    q, k = normal((2, 16, 5, 576), (2, 1, 131, 576), dtype=torch.bfloat16, device=device)
    trees = (torch.rand(2, 5, 5, device=device) < 0.5).tril() | torch.eye(5, device=device).bool()
    mask = torch.cat([trees.new_ones(2, 5, 126), trees], -1)[:, None]
    out = rapt.attention(q, k, k[..., :512], tree_mask=trees)
    assert_near(out, plain_attention(q, k, k[..., :512], mask=mask))


@pytest.mark.emulated
def test_pages_that_do_not_exist_are_zeros(gpu):
    q, cache = normal((1, 8, 1, 576), (2, 1, 16, 576), dtype=torch.float16, device=gpu)
    pages = torch.tensor([[1, -1, 2, 2**32, 0]], device=gpu)
    k = torch.cat([cache[1], cache.new_zeros(1, 48, 576), cache[0]], 1)[None]
    out = rapt.attention(q, cache, cache[..., :512], pages=pages)
    assert_near(out, plain_attention(q, k, k[..., :512]))


@pytest.mark.emulated
def test_offsets_that_do_not_rise_stay_inside_the_output(gpu):
    q, k = normal((1, 8, 9, 576), (5, 1, 200, 576), dtype=torch.float16, device=gpu)
    offsets = torch.tensor([7, -3, 2**31 - 1, 0, 8, 1], device=gpu)
    lengths = torch.tensor([9, 2**31 - 1, -1, 150, 200], device=gpu)
    room = q.new_full((1, 8, 11, 512), 7)
    rapt.attention(q, k, k[..., :512], q_offsets=offsets, k_lengths=lengths, out=room[:, :, 1:-1])
    assert (room[:, :, [0, -1]] == 7).all()
    assert room.isfinite().all()


@pytest.mark.emulated
@pytest.mark.parametrize(("width", "v_width"), [(512, 512), (576, 512), (320, 256)])
def test_wide_keys_and_values_apart_are_decoded(gpu, width, v_width):
    shapes = (1, 8, 1, width), (1, 2, 300, width), (1, 2, 300, v_width)
    q, k, v = normal(*shapes, dtype=torch.bfloat16, device=gpu)
    assert rapt.explain(q, k, v).backend == "decode"
    assert_near(rapt.attention(q, k, v), plain_attention(q, k, v))


@pytest.mark.emulated
def test_batch_invariance(gpu):
    q, k = normal((2, 8, 3, 576), (2, 1, 150, 576), dtype=torch.bfloat16, device=gpu)
    options = {"causal": "bottom_right", "batch_invariant": True}
    whole = rapt.attention(q, k, k[..., :512], **options)
    alone = q[1:, :, 1:2], k[1:, :, :149], k[1:, :, :149, :512]
    assert rapt.explain(*alone, **options).backend == "decode"
    assert torch.equal(rapt.attention(*alone, **options), whole[1:, :, 1:2])


def test_one_graph_serves_any_lengths(gpu):
    q, k = normal((9, 16, 1, 576), (9, 1, 6000, 576), dtype=torch.bfloat16, device=gpu)
    lengths = torch.zeros(9, dtype=torch.int32, device=gpu)
    rapt.attention(q, k, k[..., :512], k_lengths=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = rapt.attention(q, k, k[..., :512], k_lengths=lengths)
    for longest in (6000, 2, 300, 6000):
        lengths.random_(longest + 1)
        graph.replay()
        mask = torch.arange(6000, device=gpu) < lengths.view(-1, 1, 1, 1)
        assert_near(out, plain_attention(q, k, k[..., :512], mask=mask))
