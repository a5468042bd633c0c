"""The comparison that the other tests rely on."""

import pytest
import torch

from plain import FLOATS, HALVES, TOLERANCE, assert_near, normal, plain_attention, relative_error


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_wrong_row_fails(dtype):
    torch.manual_seed(0)
    (expected,) = normal((2, 8, 1024, 64), dtype=torch.float64)
    assert_near(expected.to(dtype), expected)
    actual = expected.to(dtype)
    actual[1, 2, 3] *= 0 if dtype == torch.bfloat16 else 1 - 50 * TOLERANCE[dtype]
    assert relative_error(actual, expected) < TOLERANCE[dtype]  # the whole tensor hides it
    with pytest.raises(AssertionError):
        assert_near(actual, expected)


def test_an_error_in_every_row_fails():
    with pytest.raises(AssertionError):
        assert_near(torch.ones(9, 4) + 2 * TOLERANCE[torch.float32], torch.ones(9, 4))


@pytest.mark.parametrize("dtype", HALVES)
def test_the_rounding_of_a_gpu_passes(dtype):
    """Tensor cores take the weights and their gradient in 16 bits, and the output is rounded."""

    def rounded(x):
        return x.to(dtype).double()

    torch.manual_seed(0)
    q, k, v, d_out = map(rounded, normal(*[(1, 4, 512, 64)] * 4))
    hidden = torch.ones(512, 512, dtype=torch.bool).triu(1)
    weights = (q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1)
    out = rounded(rounded(weights) @ v)
    d_scores = rounded(weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True)))
    found = out, d_scores @ k / 8, d_scores.mT @ q / 8, rounded(weights).mT @ d_out
    exact = plain_attention(*(x.requires_grad_() for x in (q, k, v)), causal=True)
    wanted = exact, *torch.autograd.grad(exact, (q, k, v), d_out)
    for one, other in zip(found, wanted, strict=True):
        assert_near(one.to(dtype), other)
