"""PyTorch's two ways to pack sequences: jagged nested tensors and `varlen_attn`."""

from contextlib import nullcontext
from inspect import signature
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock

from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt.torch import activate, scaled_dot_product_attention, stats

Q_BOUNDS, K_BOUNDS = [0, 3, 4, 24], [0, 5, 12, 40]


def one_by_one(q, k, v, q_bounds, k_bounds, **keywords):
    """On (tokens, heads, width). Returns the output, and the LSE as (heads, tokens)."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    parts = [
        plain_attention(q[:, :, a:b], k[:, :, c:d], v[:, :, c:d], return_lse=True, **keywords)
        for (a, b), (c, d) in zip(pairwise(q_bounds), pairwise(k_bounds), strict=True)
    ]
    out, lse = (torch.cat(x, 2)[0] for x in zip(*parts, strict=True))
    return out.transpose(0, 1), lse


def jagged(x, offsets):
    return torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("way", ["drop-in", "activate"])
@pytest.mark.parametrize(
    "wrap",
    [pytest.param(lambda f: f, marks=pytest.mark.emulated), compiled],
    ids=["eager", "compiled"],
)
def test_jagged(device, way, wrap):
    inputs = normal((24, 4, 16), (40, 2, 16), (40, 2, 8), device=device, grad=True)
    q_offsets, k_offsets = (torch.tensor(x, device=device) for x in (Q_BOUNDS, K_BOUNDS))
    q, k, v = map(jagged, inputs, (q_offsets, k_offsets, k_offsets))
    function = stock if way == "activate" else scaled_dot_product_attention
    served = stats()["served"]
    with activate() if way == "activate" else nullcontext():
        out = wrap(lambda *x: function(*x, scale=0.2, enable_gqa=True))(q, k, v)
        causal = function(k, k, v, is_causal=True)
    assert (stats()["served"] - served >= 2) == (way == "activate")
    assert out.shape == (*q.shape[:3], 8)  # so it may be added to what q came from
    expected, _ = one_by_one(*inputs, Q_BOUNDS, K_BOUNDS, scale=0.2)
    expected_causal, _ = one_by_one(inputs[1], *inputs[1:], K_BOUNDS, K_BOUNDS, causal=True)
    assert_near(causal.transpose(1, 2).values(), expected_causal)
    assert_same_gradients(out.transpose(1, 2).values(), expected, inputs)


def test_jagged_calls_that_are_refused():
    values, offsets = torch.randn(24, 2, 8), torch.tensor(Q_BOUNDS)
    x, other = jagged(values, offsets), jagged(values, torch.tensor([0, 9, 10, 24]))
    gappy = torch.nested.nested_tensor_from_jagged(values, offsets, offsets.diff() - 1)
    for arguments, message in (
        ((x, x, x, torch.ones(1, dtype=torch.bool)), "attn_mask is given"),
        ((x, x, other), "value has other offsets"),
        ((x, torch.randn(3, 2, 4, 8), x), "key has layout"),
        ((gappy.transpose(1, 2), x, x), "query has gaps"),
        ((x.transpose(1, 2), x, x), "query has rank"),
    ):
        with pytest.raises(ValueError, match=message):
            scaled_dot_product_attention(*arguments)


def test_jagged_batches_of_dense_sequences_go_back_to_pytorch():
    x = torch.nested.nested_tensor_from_jagged(torch.randn(24, 5, 8), torch.tensor(Q_BOUNDS))
    expected = stock(x, x, x).values()
    with activate(), pytest.warns(match="query has rank"):
        assert_near(stock(x, x, x).values(), expected)


@pytest.fixture
def varlen():
    module = pytest.importorskip("torch.nn.attention.varlen", reason="PyTorch has it from 2.10")
    if "window_size" not in signature(module.varlen_attn).parameters:
        pytest.skip("this PyTorch's varlen_attn has no windows")
    return module


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("window", "meaning", "wrap"),
    [
        ((-1, -1), {}, lambda f: f),
        ((-1, 0), {"causal": "bottom_right"}, compiled),
        ((4, 1), {"window": (4, 1)}, lambda f: f),
    ],
    ids=["full", "causal and compiled", "window"],
)
def test_varlen(device, varlen, window, meaning, wrap):
    inputs = normal((24, 2, 16), *[(40, 2, 16)] * 2, dtype=torch.half, device=device, grad=True)
    offsets = torch.tensor([Q_BOUNDS, K_BOUNDS], dtype=torch.int32, device=device)
    served, both = stats()["served"], varlen.AuxRequest(lse=True)
    with activate():
        out, lse = wrap(varlen.varlen_attn)(
            *inputs, *offsets, 20, 28, return_aux=both, scale=0.2, window_size=window
        )
    assert stats()["served"] > served
    expected, expected_lse = one_by_one(*inputs, Q_BOUNDS, K_BOUNDS, scale=0.2, **meaning)
    assert_near(lse, expected_lse, torch.half)
    assert_same_gradients(out, expected, inputs)


@pytest.mark.emulated
def test_varlen_under_sdpa_kernel_is_pytorchs(device, varlen):
    (x,) = normal((24, 2, 16), dtype=torch.half, device=device)
    offsets = torch.tensor(Q_BOUNDS, dtype=torch.int32, device=device)
    served, has_none = stats()["served"], pytest.raises(NotImplementedError, match="'CPU' backend")
    with (
        activate(),
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        has_none if x.is_cpu else nullcontext(),
    ):
        out = varlen.varlen_attn(x, x, x, offsets, offsets, 20, 20)
        assert_near(out, one_by_one(x, x, x, Q_BOUNDS, Q_BOUNDS)[0])
    assert stats()["served"] == served


@pytest.mark.emulated
def test_varlen_on_a_paged_cache(device, varlen):
    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("this PyTorch's varlen_attn takes no cache")
    q, k, v = normal((24, 4, 16), *[(4, 8, 2, 16)] * 2, dtype=torch.half, device=device)
    offsets, used, pages = (
        torch.tensor(x, dtype=torch.int32, device=device)
        for x in ([0, 4, 24], [16, 11], [[3, 0], [1, 2]])
    )
    out, cache = torch.empty_like(q), {"seqused_k": used, "block_table": pages, "num_splits": 1}
    with activate():
        varlen.varlen_attn_out(out, q, k, v, offsets, None, 20, 16, enable_gqa=True, **cache)
    gathered = (x[pages].flatten(0, 2) for x in (k, v))
    assert_near(out, one_by_one(q, *gathered, [0, 4, 24], [0, 16, 27])[0])
