"""Appending to caches, decoding from them, and merging results."""

import pytest
import torch

import rapt
from plain import assert_near, assert_same_gradients, normal, plain_attention


def rotate(x, angles, interleaved):
    """x is (..., tokens, width) and angles is (tokens, pairs)."""
    pairs = angles.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned, result = (
        torch.complex(x[..., first], x[..., second]) * torch.polar(torch.ones_like(angles), angles),
        x.clone(),
    )
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@pytest.mark.emulated
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_paged_generation_matches_one_causal_call(device, layout, interleaved):
    def laid_out(x):
        return x.transpose(1, 2).contiguous() if layout == "blhd" else x

    q, k, v, angles = normal((2, 4, 23, 16), *[(2, 2, 23, 16)] * 2, (23, 6), device=device)
    caches = [laid_out(torch.full((10, 2, 5, 16), torch.nan, device=device)) for _ in range(2)]
    pages, lengths = (
        torch.randperm(10, device=device).view(2, 5),
        torch.zeros(2, dtype=torch.int32, device=device),
    )
    expected = plain_attention(
        rotate(q, angles, interleaved), rotate(k, angles, interleaved), v, causal=True
    )
    for rows in (slice(0, 19), slice(19, 20), slice(20, 23)):
        new_q, new_k, new_v = (laid_out(x[:, :, rows]) for x in (q, k, v))
        lengths, new_q = rapt.append(
            *caches,
            new_k,
            new_v,
            lengths,
            layout=layout,
            pages=pages,
            cos=angles.cos(),
            sin=angles.sin(),
            interleaved=interleaved,
            q=new_q,
        )
        out = rapt.attention(
            new_q, *caches, layout=layout, k_lengths=lengths, pages=pages, causal="bottom_right"
        )
        assert_near(out, laid_out(expected[:, :, rows]))
    assert lengths.tolist() == [23, 23]


@pytest.mark.emulated
def test_packed_append(device):
    k_cache, v_cache = torch.zeros(2, 3, 1, 4, 8, dtype=torch.float16, device=device)
    new = torch.arange(1.0, 6, device=device).view(1, 1, 5, 1).expand(1, 1, 5, 8)
    offsets, lengths = (
        torch.tensor([0, 1, 1, 4], device=device),
        torch.tensor([2, 4, 1], device=device),
    )
    assert rapt.append(k_cache, v_cache, new, -new, lengths, offsets=offsets).tolist() == [3, 4, 4]
    assert (
        k_cache[:, 0, :, 0].tolist()
        == (-v_cache)[:, 0, :, 7].tolist()
        == [[0, 0, 1, 0], [0, 0, 0, 0], [0, 2, 3, 4]]
    )


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("lengths", "pages", "message"),
    [
        ([0, 4], [[0], [1]], "capacity"),
        ([0, -1], [[0], [1]], "k_lengths"),
        ([0, 0], [[0], [2]], "pages"),
        ([0, 0], [[0], [-1]], "pages"),
    ],
)
def test_append_out_of_range(device, on_gpu, lengths, pages, message):
    memory, new = torch.zeros(2, 4, 1, 4, 8, device=device), torch.ones(2, 1, 1, 8, device=device)
    lengths, pages = torch.tensor(lengths, device=device), torch.tensor(pages, device=device)
    if not on_gpu:
        with pytest.raises(ValueError, match=message):
            rapt.append(*memory[:, 1:3], new, new, lengths, pages=pages)
        assert not memory.any()
    else:
        rapt.append(*memory[:, 1:3], new, new, lengths, pages=pages)
        assert memory.any(-1).nonzero().tolist() == [[0, 1, 0, 0], [1, 1, 0, 0]]


def test_captured_graph_follows_the_lengths(gpu):
    q, k, v = normal((2, 8, 1, 64), *[(2, 2, 512, 64)] * 2, dtype=torch.float16, device=gpu)
    lengths, graph = torch.full((2,), 128, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rapt.attention(q, k, v, k_lengths=lengths)
    lengths.fill_(512)
    graph.replay()
    assert torch.equal(out, rapt.attention(q, k, v, k_lengths=lengths))
    assert_near(out, plain_attention(q, k, v))


def test_two_streams_decode_at_once(gpu):
    inputs = [
        normal((1, 16, 1, 128), *[(1, 1, 30000, 128)] * 2, dtype=torch.float16, device=gpu)
        for _ in range(2)
    ]
    expected, streams, outs = (
        [rapt.attention(*x) for x in inputs],
        [torch.cuda.Stream() for _ in inputs],
        [],
    )
    torch.cuda.synchronize()
    for i in range(100):
        with torch.cuda.stream(streams[i % 2]):
            outs.append(rapt.attention(*inputs[i % 2]))
    torch.cuda.synchronize()
    assert rapt.explain(*inputs[0]).backend == "decode"
    assert all(torch.equal(out, expected[i % 2]) for i, out in enumerate(outs))


@pytest.mark.emulated
@pytest.mark.parametrize("parts", [1, 3, 20])
def test_merge(device, parts):
    q, k, v = inputs = normal((2, 9, 2, 16), *[(2, 60, 2, 16)] * 2, device=device, grad=True)
    shards = zip((*k.chunk(parts, 1), k[:, :0]), (*v.chunk(parts, 1), v[:, :0]), strict=True)
    outs, lses = zip(
        *(rapt.attention(q, *shard, layout="blhd", return_lse=True) for shard in shards),
        strict=True,
    )
    out, lse = rapt.merge(outs, lses, layout="blhd")
    expected, expected_lse = plain_attention(*(x.transpose(1, 2) for x in inputs), return_lse=True)
    assert_same_gradients(
        out.transpose(1, 2) + lse[..., None], expected + expected_lse[..., None], inputs
    )


@pytest.mark.emulated
@pytest.mark.parametrize("width", [1, 6, 128, 333])
@pytest.mark.parametrize("last", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_merge_takes_any_dtypes_and_strides(device, width, last):
    dtypes = torch.bfloat16, torch.float16, torch.float32, last
    outs = [torch.randn(2, width, 7, 3, device=device).to(d).transpose(1, 3) for d in dtypes]
    lses = 3 * torch.randn(4, 2, 3, 7, device=device)
    lses[0, 0], lses[1, 1], lses[:, :, 2, 5] = -torch.inf, -torch.inf, -torch.inf
    shares = lses.double().softmax(0).nan_to_num()[..., None]
    expected = sum(share * part.double() for share, part in zip(shares, outs, strict=True))
    outs[0][0], outs[1][1] = torch.nan, torch.nan
    out, lse = rapt.merge(outs, lses)
    assert out.dtype == last
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(last).eps, atol=1e-6)
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_merge_ignores_empty_parts():
    out, lse = torch.ones(1, 1, 2, 4).numpy(), torch.tensor([[[0.5, -torch.inf]]]).numpy()
    merged, merged_lse = rapt.merge([out, out * torch.nan], [lse, lse - torch.inf])
    assert merged[0, 0, :, 0].tolist() == [1, 0] and (merged_lse == lse).all()
    with pytest.raises(ValueError, match=r"lses\[1\] has shape"):
        rapt.merge([out, out], [lse, lse[..., :1]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("chunk", [0, 40, 700])
def test_decodes_beside_prefills_read_nothing_stale(gpu, dtype, chunk):
    """Each step of a graph overwrites the queries and the lengths that the last one read."""
    q, k, v = normal((1, 770, 16, 128), *[(70, 900, 4, 128)] * 2, dtype=torch.bfloat16, device=gpu)
    k, v = k.to(dtype), v.to(dtype)
    offsets = torch.tensor([0, *range(chunk, chunk + 70)], device=gpu)
    steps = [(q * n, torch.randint(700, 901, (70,), device=gpu)) for n in (1, -2)]
    queries, lengths = (x.clone() for x in steps[0])
    keywords = {"layout": "blhd", "causal": "bottom_right", "q_offsets": offsets}

    def step(number, **more):
        queries.copy_(steps[number % 2][0])
        torch.add(steps[number % 2][1], 0, out=lengths)
        return rapt.attention(queries, k, v, k_lengths=lengths, **keywords, **more).clone()

    wanted = [step(number) for number in range(2)]
    for number, out in enumerate(wanted):
        expected = step(number, backend="mma").float()
        assert (out - expected).norm(dim=-1).max() < 0.02 * expected.norm(dim=-1).max()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [step(number) for number in range(10)]
    for _ in range(5):
        graph.replay()
        assert all(torch.equal(out, wanted[i % 2]) for i, out in enumerate(found))
