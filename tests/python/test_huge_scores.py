"""Scores near 1e10 have weights of 0 and 1 only if every pass adds them up in the same order."""

import pytest
import torch

import rapt
from plain import normal, relative_error
from rapt import _kernels
from rapt._kernels import DIFFERENTIABLE
from rapt._operators import RESULTS
from rapt._options import BACKENDS


def d_v_of_huge_scores(q, k, v, d_out, forward_backend):
    """Whichever backend the costs pick, it must round the scores as the backward pass does."""
    fields = {"q": q * 1e5, "k": k * 1e5, "v": v}
    forced = fields | {"backend": BACKENDS.index(forward_backend)}
    fields.update(zip(RESULTS, _kernels.forward(forced, False, False), strict=True))
    return _kernels.backward(fields, False, d_out, None, [x == "v" for x in DIFFERENTIABLE])[0]


@pytest.mark.emulated
@pytest.mark.parametrize("backend", ["decode", "mma"])
@pytest.mark.parametrize("length", [40, 1024])
def test_huge_float_scores_have_their_gradient(gpu, length, backend):
    q, k, v, d_out = normal(*[(1, 2, length, 64)] * 4, device=gpu)
    d_v = d_v_of_huge_scores(q, k, v, d_out, backend)
    torch.testing.assert_close(d_v.sum(2), d_out.sum(2), atol=1e-3, rtol=1e-4)


@pytest.mark.emulated
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("queries, keys", [(4, 300), (50, 50), (300, 300)])
def test_huge_half_scores_have_their_gradient(gpu, gpu_backend, queries, keys, width):
    shapes = (2, 4, queries, width), (2, 4, keys, width)
    q, k, d_out, v = normal(*shapes, *shapes, dtype=torch.bfloat16, device=gpu)
    d_v = d_v_of_huge_scores(q, k, v, d_out, gpu_backend)
    assert relative_error(d_v.double().sum(2), d_out.double().sum(2)) < 1e-2


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("queries, keys, width", [(3, 90, 512), (40, 40, 160), (40, 40, 512)])
def test_huge_wide_scores_have_their_gradient(gpu, dtype, queries, keys, width):
    """Several warps could share such a head's columns."""
    shapes = (1, 2, queries, width), (1, 2, keys, width)
    q, k, d_out, v = normal(*shapes, *shapes, dtype=dtype, device=gpu)
    d_v = d_v_of_huge_scores(q, k, v, d_out, "auto")
    assert relative_error(d_v.double().sum(2), d_out.double().sum(2)) < 1e-2


@pytest.mark.emulated
def test_huge_scores_in_two_column_slices_have_their_gradient(gpu, hopper):
    q, k, v, d_out = normal(*[(1, 1, 70, 512)] * 4, dtype=torch.bfloat16, device=gpu)
    d_v = d_v_of_huge_scores(q, k, v, d_out, "hopper")
    assert relative_error(d_v.double().sum(2), d_out.double().sum(2)) < 1e-2


@pytest.mark.emulated
def test_every_row_of_floats_that_are_too_wide_for_one_pass(gpu):
    """The pass for d_v multiplies K by Q. Its terms in another order upset only a few rows."""
    q, k, v = normal((1, 1, 1024, 640), (1, 1, 32, 640), (1, 1, 32, 64), device=gpu)
    d_out = torch.eye(64, device=gpu).repeat(1, 1, 16, 1)
    d_v = d_v_of_huge_scores(q, k, v, d_out, "mma")
    torch.testing.assert_close(d_v.sum(2), d_out.sum(2), atol=1e-3, rtol=0)


def assert_weights_agree(q, k, v, **options):
    """Each row's weights sum to 1 in the backward pass, and are the forward pass's in a tangent."""

    def attend(v):
        return rapt.attention(q, k, v, **options)

    out = attend(v.requires_grad_())
    d_out = torch.randn_like(out)
    (d_v,) = torch.autograd.grad(out, v, d_out)
    assert relative_error(d_v.double().sum((1, 2)), d_out.double().sum((1, 2))) < 1e-2
    out, t_out = torch.func.jvp(attend, (v.detach(),), (v.detach(),))
    assert relative_error(t_out, out.double()) < 1e-2


@pytest.mark.parametrize("width", [20, 64, 320])
@pytest.mark.parametrize(
    ("dtype", "heads", "queries"),
    [(torch.bfloat16, 1, 1), (torch.bfloat16, 2, 2), (torch.float32, 4, 3), (torch.float32, 1, 40)],
    ids=str,
)
def test_few_rows_on_the_cpu(dtype, heads, queries, width):
    """They have products of their own. More rows of bf16 could go to AMX, whose order differs."""
    torch.manual_seed(0)
    q, k, v = normal((3, heads, queries, width), *[(3, 1, 900, width)] * 2, dtype=dtype)
    assert_weights_agree(q * 1e5, k * 1e5, v)


def test_expanded_heads_on_the_cpu():
    """Their rows are many in the forward pass, and few in the others."""
    torch.manual_seed(0)
    q, k, v = normal((3, 8, 5, 64), *[(3, 1, 200, 64)] * 2)
    k, v = (x.expand(-1, 8, -1, -1) for x in (k * 1e5, v))
    out = rapt.attention(q * 1e5, k, v.requires_grad_())
    (d_v,) = torch.autograd.grad(out.sum(), v)
    assert relative_error(d_v.sum(2), torch.full((3, 8, 64), 5.0, dtype=torch.float64)) < 1e-6


@pytest.mark.emulated
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("width, v_width", [(320, 320), (576, 512)])
def test_values_that_are_a_view_of_the_keys(gpu, width, v_width, masked):
    q, k = normal((1, 2, 9, width), (1, 1, 90, width), dtype=torch.bfloat16, device=gpu)
    q, k, mask = q * 1e5, k * 1e5, torch.rand(1, 1, 1, 90, device=gpu) < 0.7
    assert_weights_agree(q, k, k[..., :v_width], mask=mask if masked else None)


@pytest.mark.emulated
def test_short_sequences_among_long_ones(gpu):
    q, k, v = normal((1, 4, 66, 320), *[(1, 1, 133, 320)] * 2, dtype=torch.bfloat16, device=gpu)
    q_offsets, k_offsets = torch.tensor([[0, 10, 66], [0, 100, 133]], device=gpu)
    assert_weights_agree(q * 1e5, k * 1e5, v, q_offsets=q_offsets, k_offsets=k_offsets)
