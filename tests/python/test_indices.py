"""Queries that list their keys."""

import pytest
import torch

import rapt
from plain import assert_near, normal, plain_attention

FP8 = torch.float8_e4m3fn


def random_lists(shape, keys, device):
    """With repeats, and a tenth that is no key."""
    indices = torch.randint(keys, shape, device=device, dtype=torch.int32)
    return indices.masked_fill(torch.rand(shape, device=device) < 0.1, -1)


def plain_listed(q, k, v, indices, **options):
    """Counting a key n times adds log n to its score."""
    keys = k.shape[2]
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    counts = torch.zeros(*indices.shape[:3], keys + 1, dtype=torch.float64, device=q.device)
    counts.scatter_add_(-1, columns, torch.ones_like(columns, dtype=torch.float64))
    bias = counts[..., :keys].log().repeat_interleave(q.shape[1] // indices.shape[1], 1)
    return plain_attention(q, k, v, bias=bias + options.pop("bias", 0), **options)


def tensors(device, batch, heads, kv_heads, queries, keys, width, dtype=torch.bfloat16, cache=None):
    (q,) = normal((batch, heads, queries, width), dtype=dtype, device=device)
    k, v = normal(*[(batch, kv_heads, keys, width)] * 2, dtype=cache or dtype, device=device)
    return q, k, k[..., :512] if width == 576 else v


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kv_heads", "width", "dtype"),
    [(2, 64, torch.float16), (4, 40, torch.float32), (1, 576, torch.bfloat16)],
)
def test_repeats_count_and_an_empty_list_gives_zero(device, kv_heads, width, dtype):
    q, k, v = tensors(device, 2, 4, kv_heads, 3, 50, width, dtype)
    indices = random_lists((2, kv_heads, 3, 150), 50, device)
    indices[0, :, 1] = -1
    options = {"causal": "bottom_right", "return_lse": True}
    out, lse = rapt.attention(q, k, v, indices=indices, **options)
    expected, expected_lse = plain_listed(q, k, v, indices, **options)
    assert_near(out, expected)
    assert not out[0, :, 1].any()
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-4)


@pytest.mark.emulated
def test_what_depends_on_a_position_follows_the_listed_key(device):
    q, k, v = tensors(device, 1, 4, 2, 5, 90, 32)
    indices = random_lists((1, 1, 5, 40), 90, device)
    bias, alibi, sinks = normal((1, 4, 5, 90), (4,), (4,), device=device)
    options = {"bias": bias, "alibi": alibi.abs() / 10, "sinks": sinks, "softcap": 3.0}
    options |= {"mask": bias > -1, "causal": "bottom_right", "window": (60, None)}
    out = rapt.attention(q, k, v, indices=indices, **options)
    assert_near(out, plain_listed(q, k, v, indices, **options))


@pytest.mark.emulated
@pytest.mark.parametrize("width", [64, 576])
def test_a_number_outside_the_sequence(device, on_gpu, width):
    q, k, v = tensors(device, 1, 2, 1, 1, 20, width)
    indices = torch.tensor([3, 10, 19, 20, -2, 2**32 + 1, 5], device=device).view(1, 1, 1, -1)
    options = {"indices": indices, "k_lengths": torch.tensor([10], device=device)}
    if not on_gpu:
        with pytest.raises(ValueError, match="indices"):
            rapt.attention(q, k, v, **options)
        return
    expected = plain_attention(q, k[:, :, [3, 5]], v[:, :, [3, 5]])
    k[:, :, 6:] = v[:, :, 6:] = torch.nan
    assert_near(rapt.attention(q, k, v, **options), expected)


def test_gradients_are_refused():
    q, k, v = normal(*[(1, 1, 4, 8)] * 3, grad=True)
    with pytest.raises(NotImplementedError, match="indices is given"):
        rapt.attention(q, k, v, indices=torch.zeros(1, 1, 4, 2, dtype=torch.int32))


@pytest.mark.parametrize("cache", [None, FP8])
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "width"),
    [(3, 128, 1, 1, 576), (1, 80, 1, 150, 576), (3, 32, 8, 2, 128), (1, 16, 2, 300, 256)],
)
def test_decode_and_prefill_over_pages(gpu, batch, heads, kv_heads, queries, width, cache):
    q, k, v = tensors(gpu, batch, heads, kv_heads, queries, 4096, width, cache=cache)
    indices = random_lists((batch, 1, queries, 1000), 4096, gpu)
    order = torch.randperm(batch * 64, device=gpu)
    k_pages, v_pages = (
        x.float().unflatten(2, (64, 64)).transpose(1, 2).flatten(0, 1)[order].to(x.dtype)
        for x in (k, v)
    )
    call = q, k_pages, k_pages[..., :512] if width == 576 else v_pages
    options = {"indices": indices, "pages": order.argsort().view(batch, 64)}
    assert rapt.explain(*call, **options).backend == "decode"
    assert_near(rapt.attention(*call, **options), plain_listed(q, k, v, indices))


@pytest.mark.emulated
@pytest.mark.parametrize("width", [128, 576])
def test_the_plan_follows_the_list_and_not_the_cache(gpu, width):
    q, k, v = tensors(gpu, 2, 16, 1, 1, 64, width)
    indices = random_lists((2, 1, 1, 512), 64, gpu)
    short, long = (
        rapt.explain(q, k, v, indices=indices, pages=indices.new_zeros(2, count))
        for count in (64, 16384)
    )
    assert str(short) == str(long)
