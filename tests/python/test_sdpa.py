"""PyTorch's function: rapt's version of it, and routing the original to rapt."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as stock

import rapt
from plain import assert_near, assert_same_gradients, normal
from rapt.torch import activate, scaled_dot_product_attention, stats


def exact(*tensors, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return stock(*(x.double() if x.is_floating_point() else x for x in tensors), **keywords)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "gqa"),
    [
        ((5, 8), (7, 8), (7, 3), (), False),
        ((3, 5, 8), (7, 8), (1, 7, 8), (7,), False),
        ((2, 3, 5, 8), (2, 1, 7, 8), (2, 1, 7, 8), (3, 5, 7), False),
        ((1, 1, 5, 8), (2, 3, 7, 8), (3, 7, 8), (2, 1, 1, 7), False),
        ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8), (5, 7), True),
        ((2, 6, 5, 8), (1, 1, 7, 8), (2, 3, 7, 8), (5, 1), True),
        ((2, 3, 4, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (5, 7), True),
        ((2, 3, 2, 2, 5, 8), (2, 1, 2, 2, 7, 8), (3, 1, 2, 7, 8), (2, 1, 1, 1, 5, 7), False),
    ],
)
def test_ranks_and_broadcasts(device, q, k, v, mask, gqa):
    inputs = normal(q, k, v, mask, device=device, grad=True)
    assert_same_gradients(
        scaled_dot_product_attention(*inputs, enable_gqa=gqa),
        exact(*inputs, enable_gqa=gqa),
        inputs[:3],
    )


def test_pytorchs_own_samples(device):
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations")
    (info,) = (
        op for op in database.op_db if op.name == "nn.functional.scaled_dot_product_attention"
    )
    compared = 0
    for sample in info.sample_inputs(device, torch.float32):
        tensors, keywords = (
            (sample.input, *sample.args),
            sample.kwargs | {"dropout_p": 0.0},
        )  # the generators differ
        torch.testing.assert_close(
            scaled_dot_product_attention(*tensors, **keywords),
            stock(*tensors, **keywords),
            atol=1e-3,
            rtol=1e-4,
        )
        compared += 1
    assert compared >= 10


@pytest.mark.emulated
def test_conventions(device):
    q, k, v = normal((1, 2, 5, 8), *[(1, 2, 9, 8)] * 2, device=device)
    visible = torch.ones(5, 9, dtype=torch.bool, device=device)
    assert_near(
        scaled_dot_product_attention(q, k, v, causal_lower_right(5, 9)),
        exact(q, k, v, visible.tril(4)),
    )
    assert_near(
        scaled_dot_product_attention(q, k, v, visible.triu(-1), is_causal=True),
        exact(q, k, v, visible.triu(-1).tril()),
    )
    assert_near(
        scaled_dot_product_attention(q[..., :0], k[..., :0], v),
        v.mean(2, keepdim=True).expand_as(q),
    )
    with torch.autocast(device, torch.bfloat16):
        assert scaled_dot_product_attention(q, k.half(), v).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q.repeat(1, 2, 1, 1), k, v)


@pytest.mark.emulated
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_activate(device, mode):
    x, layer = (
        normal((2, 6, 16), device=device, grad=True)[0],
        torch.nn.MultiheadAttention(16, 2, batch_first=True).to(device).eval(),
    )
    before = stats()["served"]
    with mode(), activate():
        out = stock(x, x, x, is_causal=True)
        layer(x, x, x, need_weights=False)
    stock(x, x, x)
    assert stats()["served"] == before + 2
    assert torch.equal(out, scaled_dot_product_attention(x, x, x, is_causal=True))
    if mode is torch.enable_grad:
        assert_same_gradients(out, exact(x, x, x, is_causal=True), [x])


@pytest.mark.emulated
def test_hands_back_what_it_cannot_serve(device):
    (x,) = normal((2, 2, 40, 16), dtype=torch.bfloat16, device=device)
    expected = exact(x, x, x)
    rapt.torch._route._handed_back.clear()
    with activate():
        with sdpa_kernel(SDPBackend.MATH), pytest.warns(match="sdpa_kernel") as warnings:
            assert_near(stock(x, x, x), expected)
            stock(x, x, x)
        assert len(warnings) == 1 and stats()["handed_back"] == {"sdpa_kernel chose a backend": 2}
    with activate(force=True), sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(stock(x, x, x), rapt.attention(x, x, x, precise=True))


@pytest.mark.emulated
def test_options_keep_the_short_cut(device, monkeypatch):
    x, bias = normal((1, 2, 40, 16), (40, 40), device=device)
    calls = [(x, x, x), (x, x, x, bias), (x, x, x, bias > 0)]
    with rapt.options(backend="reference"):
        slow = rapt.attention(x, x, x)
    monkeypatch.setattr(rapt.torch._sdpa, "attend", None)  # the general way
    rapt.set_options(backend="reference", precise=True)
    try:
        forced = scaled_dot_product_attention(x, x, x)
    finally:
        rapt.set_options(backend="auto", precise=False)
    assert torch.equal(forced, slow)
    assert not torch.equal(scaled_dot_product_attention(x, x, x), slow)
    for call in calls:
        assert_near(scaled_dot_product_attention(*call), exact(*call))
