import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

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


@pytest.mark.parametrize("backend", ["auto", "reference"])
@settings(max_examples=25)
@given(
    queries=st.integers(8, 140),
    keys=st.integers(20, 200),
    dtype=st.sampled_from(FLOATS),
    causal=st.sampled_from([False, "top_left", "bottom_right"]),
    shared=st.sets(st.integers(0, 2)),
    chosen=st.sets(st.sampled_from(["mask", "bias", "alibi", "sinks", "softcap", "window"])),
)
def test_options_combine(device, backend, queries, keys, dtype, causal, shared, chosen):
    bias_shape = [1 if i in shared else extent for i, extent in enumerate((2, 4, queries, keys))]
    q, k, v, bias, sinks = normal(
        (2, 4, queries, 40),
        (2, 2, keys, 40),
        (2, 2, keys, 24),
        bias_shape,
        4,
        dtype=dtype,
        device=device,
        grad=True,
    )
    given = {
        "mask": bias.detach().flip(3) > -1,
        "bias": bias,
        "alibi": sinks.detach().abs() / 50,
        "sinks": sinks,
        "softcap": 3.0,
        "window": (30, 9),
    }
    keywords = {name: given[name] for name in chosen} | {"causal": causal}
    inputs = [q, k, v, *(given[name] for name in ("bias", "sinks") if name in chosen)]
    out = rapt.attention(q, k, v, backend=backend, **keywords)
    assert_same_gradients(
        out, plain_attention(q, k, v, **keywords), inputs, factor=2 if "sinks" in chosen else 1
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("length", "width"),
    [pytest.param(100, 64, marks=pytest.mark.emulated), (2000, 128), (600, 256)],
)
def test_accuracy(device, on_gpu, dtype, length, width):
    inputs = normal(*[(1, 2, length, width)] * 3, dtype=dtype, device=device, grad=True)
    wide, direction = (
        [x.detach().double().requires_grad_() for x in inputs],
        torch.randn_like(inputs[0]),
    )
    exact = torch.autograd.grad(plain_attention(*wide), wide, direction.double())
    for backend in ("auto", "mma") if on_gpu else ("auto",):
        found = torch.autograd.grad(rapt.attention(*inputs, backend=backend), inputs, direction)
        for one, wanted in zip(found, exact, strict=True):
            assert relative_error(one, wanted) <= (
                3 * relative_error(wanted.to(dtype), wanted) if dtype in HALVES else 2e-6
            )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [64, 96, 128, 256])
def test_many_tiles_for_each_multiprocessor(gpu, width, causal):
    """Races between a block's items only show when the GPU is full."""
    shapes = (3, 22, 2100, width), *[(3, 11, 2100, width)] * 2
    inputs = normal(*shapes, dtype=torch.float16, device=gpu, grad=True)
    direction = torch.randn_like(inputs[0])

    def results(**options):
        out = rapt.attention(*inputs, causal=causal, **options)
        return out, *torch.autograd.grad(out, inputs, direction)

    wanted, repeatable = results(backend="mma"), results(deterministic=True)
    assert all(map(torch.equal, repeatable, results(deterministic=True)))
    for found in (results(), repeatable):
        for one, other in zip(found, wanted, strict=True):
            torch.testing.assert_close(one, other, atol=4e-3, rtol=4e-3)


def gradients_on_hopper(inputs, words, **keywords):
    """Those of two runs, and of the mma backend."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is not Hopper")
    assert words in rapt.explain(*inputs[:3], **keywords).text
    direction = torch.randn_like(inputs[0])
    return [
        torch.autograd.grad(
            rapt.attention(*inputs[:3], **keywords, backend=name), inputs, direction
        )
        for name in ("auto", "auto", "mma")
    ]


@pytest.mark.parametrize(
    ("batch", "kv_heads", "bounds"), [(2, 4, {"causal": True}), (1, 2, {"window": (5000, 4000)})]
)
def test_shared_heads_relay_their_sums(gpu, batch, kv_heads, bounds):
    shapes = (batch, 8 * kv_heads, 6100, 128), *[(batch, kv_heads, 6100, 128)] * 2
    inputs = normal(*shapes, dtype=torch.float16, device=gpu, grad=True)
    found, again, wanted = gradients_on_hopper(inputs, "relay their sums", **bounds)
    assert all(map(torch.equal, found[1:], again[1:]))
    torch.testing.assert_close(found, wanted, atol=4e-3, rtol=4e-3)


def test_shared_heads_relay_their_sums_under_a_bias(gpu):
    shapes = (2, 32, 4104, 128), *[(2, 4, 4104, 128)] * 2, (1, 32, 4104, 4104)
    *inputs, bias = normal(*shapes, dtype=torch.float16, device=gpu, grad=True)
    found, again, wanted = gradients_on_hopper(inputs, "relay their sums", bias=bias.detach())
    assert all(map(torch.equal, found[1:], again[1:]))
    torch.testing.assert_close(found, wanted, atol=4e-3, rtol=4e-3)


def test_few_long_float_heads_split_both_ways(gpu):
    shapes = (1, 8, 3000, 256), *[(1, 2, 3000, 256)] * 2
    inputs = normal(*shapes, device=gpu, grad=True)
    assert "direct_backward" in rapt.explain(*inputs, causal=True).text
    wide, direction = (
        [x.detach().double().requires_grad_() for x in inputs],
        torch.randn_like(inputs[0]),
    )
    found = torch.autograd.grad(rapt.attention(*inputs, causal=True), inputs, direction)
    exact = torch.autograd.grad(plain_attention(*wide, causal=True), wide, direction.double())
    assert all(relative_error(*pair) <= 2e-6 for pair in zip(found, exact, strict=True))


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("bias_shape", [(1, 16, 1100, 1100), (3, 1, 1, 1100)])
def test_a_bias_gets_its_gradient_on_hopper(gpu, width, bias_shape):
    shapes = *[(3, 16, 1100, width)] * 3, bias_shape
    inputs = normal(*shapes, dtype=torch.float16, device=gpu, grad=True)
    found, _, wanted = gradients_on_hopper(inputs, "launch: hopper_d", bias=inputs[3], causal=True)
    assert all(relative_error(*pair) < 1e-3 for pair in zip(found, wanted, strict=True))


@pytest.mark.emulated
def test_finite_differences_with_dropout_and_lse(device):
    def attend(q, k, v, bias, sinks):
        torch.manual_seed(1)
        return rapt.attention(
            q, k, v, bias=bias, sinks=sinks, softcap=2.0, dropout=0.3, causal="bottom_right"
        )

    inputs = normal(
        (1, 2, 3, 4),
        (1, 1, 5, 4),
        (1, 1, 5, 2),
        (1, 1, 1, 5),
        2,
        dtype=torch.float64,
        device=device,
        grad=True,
    )
    assert torch.autograd.gradcheck(attend, inputs)
    assert_same_gradients(
        rapt.attention(*inputs[:3], return_lse=True)[1],
        plain_attention(*inputs[:3], return_lse=True)[1],
        inputs[:2],
    )


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
def test_lowest_bias_shares_the_gradient(device, dtype):
    q, k, v = normal((1, 1, 1, 16), *[(1, 1, 300, 16)] * 2, dtype=dtype, device=device, grad=True)
    bias = torch.full((1, 1, 1, 300), torch.finfo(torch.float32).min, device=device)
    rapt.attention(q, k, v, bias=bias).sum().backward()
    assert_near(v.grad, torch.full_like(v, 1 / 300, dtype=torch.float64))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("query", "rest", "first"), [(256, -220, -200), (57344, 49152, 57344)])
def test_huge_scores_give_the_leading_key_all(device, dtype, query, rest, first):
    q, k, v = (torch.zeros(1, 1, 70, 16, dtype=dtype, device=device) for _ in range(3))
    q[..., 0], k[..., 0], k[:, :, 0, 0] = query, rest, first
    rapt.attention(q, k, v.requires_grad_(), scale=1.5).sum().backward()
    assert (v.grad[:, :, 0] == 70).all() and not v.grad[:, :, 1:].any()


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", FLOATS)
def test_unused_tokens_get_zeros(device, dtype):
    inputs = normal(*[(1, 2, 300, 32)] * 3, dtype=dtype, device=device, grad=True)
    q_offsets, k_offsets = torch.tensor([[0, 100, 100, 290], [0, 50, 200, 280]], device=device)
    rapt.attention(*inputs, q_offsets=q_offsets, k_offsets=k_offsets).square().sum().backward()
    assert not inputs[0].grad[:, :, 290:].any()
    for x in inputs[1:]:
        used = x.grad.any(-1)[0, 0].nonzero().flatten().tolist()
        assert used == [*range(50), *range(200, 280)]


@pytest.mark.emulated
def test_expanded_heads_subsets_and_layout(device):
    q, k, v = normal((2, 70, 4, 16), *[(2, 90, 1, 16)] * 2, device=device, grad=True)
    views = [x.transpose(1, 2).expand(-1, 4, -1, -1) for x in (q, k, v)]
    assert_same_gradients(rapt.attention(*views), plain_attention(*views), [q, k, v])
    for i, x in enumerate((q, k, v)):
        one = [view if j == i else view.detach() for j, view in enumerate(views)]
        assert_same_gradients(rapt.attention(*one), plain_attention(*one), [x])
    assert (
        torch.autograd.grad(rapt.attention(*views).sum(), views[0])[0].stride() == views[0].stride()
    )


@pytest.mark.emulated
def test_shared_pages(device):
    q, k, v = normal((2, 2, 5, 16), *[(3, 2, 4, 16)] * 2, device=device, grad=True)
    pages = torch.tensor([[0, 2], [0, 1]], device=device)
    gathered = [x[pages].transpose(1, 2).flatten(2, 3) for x in (k, v)]
    assert_same_gradients(
        rapt.attention(q, k, v, pages=pages), plain_attention(q, *gathered), [q, k, v]
    )


@pytest.mark.emulated
@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize("number", [-1, 3, 2**40])
def test_a_page_out_of_range(device, on_gpu, layout, number):
    """It is an error on the CPU, and zeros on a GPU, as it is without gradients."""

    def attend(pages, **keywords):
        laid_out = (x.transpose(1, 2) if layout == "blhd" else x for x in inputs)
        out = rapt.attention(*laid_out, pages=pages, layout=layout, **keywords)
        return out.transpose(1, 2) if layout == "blhd" else out

    def expected(mask):
        padded = (torch.cat([x, x[:1] * 0])[places].transpose(1, 2).flatten(2, 3) for x in (k, v))
        return plain_attention(q, *padded, mask=mask)

    q, k, v = inputs = normal((2, 2, 5, 16), *[(3, 2, 4, 16)] * 2, device=device, grad=True)
    pages, places = torch.tensor([[[0, 2], [2, number]], [[0, 2], [2, 3]]], device=device)
    lengths = torch.tensor([8, 4], device=device)
    mask = torch.arange(8, device=device) < lengths.view(2, 1, 1, 1)
    assert_same_gradients(attend(pages, k_lengths=lengths), expected(mask), inputs)
    if not on_gpu:
        with pytest.raises(ValueError, match=rf"pages\[1\]\[1\] is {number}"):
            attend(pages)
    else:
        assert_same_gradients(attend(pages), expected(None), inputs)


def test_paged_gradients_do_not_wait_for_the_gpu(gpu):
    inputs = normal((2, 2, 5, 16), *[(3, 2, 4, 16)] * 2, device=gpu, grad=True)
    pages = torch.tensor([[0, 2], [2, 9]], device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rapt.attention(*inputs, pages=pages).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.emulated
def test_arguments_that_change_before_the_backward_pass(device):
    q, k, v = normal((1, 2, 5, 16), *[(1, 2, 9, 16)] * 2, device=device)
    scale, pages = torch.tensor(0.5), torch.zeros(1, 1, dtype=torch.int32, device=device)
    expected = plain_attention(q.requires_grad_(), k, v, scale=0.5)
    out = rapt.attention(q, k, v, pages=pages, scale=scale)
    for x in (k, v, pages, scale):
        x.add_(1)
    assert_same_gradients(out, expected, [q])


@pytest.mark.emulated
def test_a_gradient_of_zeros_without_memory(device):
    (x,) = normal((1, 2, 5, 16), device=device, grad=True)
    assert not torch.autograd.grad(rapt.attention(x, x, x).sgn().sum(), x)[0].any()


def test_deterministic_bias_gradient(device):
    inputs = normal(*[(8, 4, 200, 32)] * 3, (1, 1, 200, 200), device=device, grad=True)

    def gradients():
        return torch.autograd.grad(
            rapt.attention(*inputs[:3], bias=inputs[3], deterministic=True).square().sum(), inputs
        )

    assert all(map(torch.equal, gradients(), gradients()))


def kept_weights(device, dtype=torch.float32, **keywords):
    q = torch.zeros(2, 2, 128, 128, dtype=dtype, device=device)
    return rapt.attention(
        q, q, torch.eye(128, dtype=dtype, device=device).expand_as(q), dropout=0.25, **keywords
    )


def test_dropout_is_seeded_even_and_the_same_everywhere(device):
    first = kept_weights(device)
    kept = first != 0
    assert_near(first, kept / (128 * 0.75))
    assert abs(kept.float().mean() - 0.75) < 0.01
    assert all(abs((kept & kept.roll(1, dim)).float().mean() - 0.75**2) < 0.01 for dim in range(4))
    assert not torch.equal(kept_weights(device), first)
    for dtype, backend in ((torch.bfloat16, "auto"), (torch.float32, "reference")):
        torch.manual_seed(0)
        assert torch.equal(kept_weights(device, dtype, backend=backend) != 0, kept)


@pytest.mark.emulated
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(device, reentrant):
    (x,) = normal((1, 2, 60, 16), device=device, grad=True)
    gradients = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x.grad = None
        wrap(lambda x: rapt.attention(x, x, x, dropout=0.5), x).square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_dropout_under_capture(gpu):
    q, graph = torch.zeros(1, 1, 128, 128, device=gpu).half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        v = torch.eye(128, device=gpu, dtype=q.dtype).view_as(q).requires_grad_()
        out = rapt.attention(q, q, v, dropout=0.5)
        (d_v,) = torch.autograd.grad(out, v, v.detach())
    seen = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(d_v, out.mT)
        seen.append(out.clone())
    assert not torch.equal(*seen)


def test_memory_is_linear(gpu):
    def extra_bytes(length, **keywords):
        inputs = normal(*[(1, 8, length, 128)] * 3, dtype=torch.bfloat16, device=gpu, grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rapt.attention(*inputs, causal=True, **keywords).backward(inputs[0].detach())
        return torch.cuda.max_memory_allocated() - before

    longer, shorter = (extra_bytes(length, deterministic=True) for length in (65536, 6554))
    assert longer <= 10.5 * shorter
    for length in (6554, 65536):  # the output and three gradients, and perhaps an fp32 dQ
        assert extra_bytes(length) <= 1.05 * 8 * length * 128 * (4 * 2 + 4)


def test_no_silent_detach():
    q, slopes = normal((1, 2, 4, 8), 2, grad=True)
    with pytest.raises(NotImplementedError, match="alibi"):
        rapt.attention(q, q, q, alibi=slopes)
    with pytest.raises(ValueError, match="out is given"):
        rapt.attention(q, q, q, out=torch.empty_like(q))


@pytest.mark.parametrize("backend", ["auto", "mma"])
@pytest.mark.parametrize("shape", [(1, 8, 150, 64), (3, 16, 600, 128)])
def test_launches_side_by_side_read_nothing_stale(gpu, backend, shape):
    """A graph's calls follow each other closely, on other data in the same workspace."""
    batch, heads, length, width = shape
    shapes = shape, *[(batch, 1, length, width)] * 2, (1, heads, length, length), shape
    sets = [normal(*shapes, dtype=torch.bfloat16, device=gpu) for _ in range(2)]
    sets[1][3][..., length // 2 :] = -torch.inf

    def gradients(q, k, v, bias, direction):
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out = rapt.attention(*inputs, bias=bias, backend=backend, deterministic=True)
        return torch.cat([x.flatten() for x in torch.autograd.grad(out, inputs, direction)])

    wanted = [gradients(*tensors).cpu() for tensors in sets]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [gradients(*sets[i % 2]) for i in range(10)]
    for _ in range(5):
        graph.replay()
        assert all(torch.equal(x.cpu(), wanted[i % 2]) for i, x in enumerate(found))
