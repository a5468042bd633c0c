"""Keys with a large common part, empty tensors, and caches that kernels cannot read as they are."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock

import rapt
from plain import (
    FLOATS,
    HALVES,
    assert_near,
    assert_same_gradients,
    normal,
    plain_attention,
    relative_error,
)

pytestmark = pytest.mark.emulated


def in_place_of_math(q, k, v):
    served = rapt.torch.stats()["served"]
    with rapt.torch.activate(force=True), sdpa_kernel(SDPBackend.MATH):
        out = stock(q, k, v, is_causal=True)
    assert rapt.torch.stats()["served"] == served + 1
    return out


def precisely(q, k, v):
    return rapt.attention(q, k, v, causal=True, precise=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("attend", [precisely, in_place_of_math])
def test_precise_gradients(device, attend, dtype):
    """What all keys share cancels in dQ, but not from rounded weights or a rounded output."""
    q, k, v, d_out, shared = normal(*[(1, 2, 256, 64)] * 4, 64, device=device)
    inputs = [x.to(dtype).requires_grad_() for x in (q, k + 30 * shared, v)]
    wide, d_out = [x.detach().double().requires_grad_() for x in inputs], d_out.to(dtype)
    exact = torch.autograd.grad(plain_attention(*wide, causal=True), wide, d_out.double())
    for one, wanted in zip(torch.autograd.grad(attend(*inputs), inputs, d_out), exact, strict=True):
        assert relative_error(one, wanted) < 0.005


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize(
    ("shape", "v_width"),
    [
        ((2, 3, 5, 0), 0),
        ((2, 3, 200, 0), 0),
        ((2, 3, 200, 64), 0),
        ((0, 0, 0, 0), 0),
        ((2, 0, 5, 8), 8),
        ((0, 3, 5, 8), 8),
        ((2, 3, 0, 8), 8),
    ],
)
def test_empty_output(device, shape, v_width, drop_in, dtype):
    attend = rapt.torch.scaled_dot_product_attention if drop_in else rapt.attention
    inputs = normal(shape, shape, (*shape[:3], v_width), dtype=dtype, device=device, grad=True)
    for out in (attend(*(x.detach() for x in inputs)), attend(*inputs)):
        assert (out.shape, out.dtype) == (inputs[2].shape, dtype)
    for x, gradient in zip(inputs, torch.autograd.grad(out.sum(), inputs), strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


@pytest.mark.parametrize("gqa", [False, True])
@pytest.mark.parametrize("rank", [3, 5])
def test_empty_output_of_other_ranks(device, rank, gqa):
    (x,) = normal((0,) * rank, device=device, grad=True)
    out = rapt.torch.scaled_dot_product_attention(x, x, x, enable_gqa=gqa)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("dtype", FLOATS)
def test_keys_of_width_0_weigh_the_same(device, dtype):
    q, v = normal((2, 3, 200, 0), (2, 3, 200, 16), dtype=dtype, device=device, grad=True)
    assert_same_gradients(rapt.attention(q, q, v), plain_attention(q, q, v, scale=1), [v])


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("q_dtype", "dtype", "columns", "stride"),
    [
        (torch.float16, torch.float16, slice(0, 59), 59),
        (torch.bfloat16, torch.bfloat16, slice(0, 36), 40),
        (torch.float32, torch.float32, slice(1, 9), 9),
        (torch.float32, torch.float16, slice(0, 64), 64),
        (torch.float32, torch.bfloat16, slice(0, 64), 64),
    ],
    ids=["width 59", "width 36 of 40", "misaligned", "fp32 over fp16", "fp32 over bf16"],
)
def test_cache_is_read_where_it_lies(
    device, on_gpu, q_dtype, dtype, columns, stride, queries, paged
):
    def unwritten_pools(capacity):
        shape = (capacity // 8, 2, 16) if paged else (2, 2, capacity)
        return torch.empty((2, *shape, stride), dtype=dtype, device=device)

    width, lengths = columns.stop - columns.start, torch.tensor([37, 320], device=device)
    (q,) = normal((2, 4, queries, width), dtype=q_dtype, device=device)
    used = normal(*[(2, 2, 320, width)] * 2, dtype=dtype, device=device)
    capacity = 2**18 if device == "cuda" else 2**10  # the host fills memory slowly
    pools = unwritten_pools(capacity).fill_(torch.nan)[..., columns]
    pages = torch.randperm(pools.shape[1], device=device)[:40].view(2, 20) if paged else None
    for pool, x in zip(pools, used, strict=True):
        if paged:
            pool[pages] = x.unflatten(2, (20, 16)).transpose(1, 2)
        else:
            pool[:, :, :320] = x
    keywords = {"k_lengths": lengths, "pages": pages}
    mask = torch.arange(320, device=device) < lengths.view(2, 1, 1, 1)
    assert_near(rapt.attention(q, *pools, **keywords), plain_attention(q, *used, mask=mask))
    if on_gpu:
        roomy = unwritten_pools(2**18)[..., columns]
        assert rapt.explain(q, *roomy, **keywords).workspace_bytes < roomy.nbytes / 8


@pytest.mark.parametrize("number", [-1, 2**31 - 1, 2])
@pytest.mark.parametrize(
    ("keywords", "unreached"),
    [({"causal": "top_left"}, 2), ({"causal": "bottom_right", "window": (6, None)}, 0)],
)
def test_a_page_that_no_query_reaches_may_be_anything(device, keywords, unreached, number):
    q, k, v = inputs = normal((1, 2, 10, 16), *[(3, 2, 8, 16)] * 2, device=device)
    pages = torch.tensor([[0, 1, 0]], device=device)
    k[2] = v[2] = torch.nan
    gathered = [x.requires_grad_()[pages].transpose(1, 2).flatten(2, 3) for x in (k, v)]
    expected = plain_attention(q.requires_grad_(), *gathered, **keywords)
    pages = pages.index_fill(1, pages.new_tensor([unreached]), number)
    assert_same_gradients(rapt.attention(q, k, v, pages=pages, **keywords), expected, inputs)
