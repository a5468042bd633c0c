"""Gradients of gradients."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import hessian

import rapt
from plain import assert_near, normal, plain_attention

QUERIES, KEYS = 70, 90  # more than one piece of rows


def wide(*shapes, device):
    return normal(*shapes, dtype=torch.float64, device=device, grad=True)


def penalty_gradients(attend, inputs):
    """Every input's gradient of a sum of squares of every input's gradient."""
    out, lse = attend(*inputs)
    loss = out.double().sin().sum() + lse.nan_to_num(neginf=0).sum()
    gradients = torch.autograd.grad(loss, inputs, create_graph=True)
    return torch.autograd.grad(sum(x.double().square().sum() for x in gradients), inputs)


def assert_same_penalty(attend, exact, inputs):
    wanted = penalty_gradients(exact, [x.detach().double().requires_grad_() for x in inputs])
    for one, other in zip(penalty_gradients(attend, inputs), wanted, strict=True):
        assert_near(one, other, factor=2)  # two passes


def with_every_option(device, keywords):
    """rapt's function, the plain one, and their inputs."""
    shapes = (2, 4, QUERIES, 4), (2, 2, KEYS, 4), (2, 2, KEYS, 3), (1, 4, 1, KEYS), 4
    mask = torch.rand(2, 1, QUERIES, KEYS, device=device) > 0.3
    mask[0, 0, 66] = False
    keywords = keywords | {"mask": mask, "alibi": torch.rand(2, 4, device=device) / 9}

    def using(function):
        return lambda q, k, v, bias, sinks: function(
            q, k, v, bias=bias, sinks=sinks, return_lse=True, **keywords
        )

    return using(rapt.attention), using(plain_attention), wide(*shapes, device=device)


OPTIONS = [
    {"causal": "top_left", "softcap": 2.0},
    {"causal": "bottom_right", "window": (9, None), "scale": 0.3},
    {"window": (5, 7)},
]


@pytest.mark.parametrize("keywords", OPTIONS, ids=str)
@pytest.mark.emulated
def test_every_option(device, keywords):
    assert_same_penalty(*with_every_option(device, keywords))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.emulated
def test_narrow_dtypes_and_empty_rows(device, dtype):
    inputs = normal((1, 2, KEYS, 16), *[(1, 1, QUERIES, 16)] * 2, dtype=dtype, device=device)
    keywords = {"causal": "bottom_right", "return_lse": True}
    assert_same_penalty(
        lambda *x: rapt.attention(*x, **keywords),
        lambda *x: plain_attention(*x, **keywords),
        [x.requires_grad_() for x in inputs],
    )


@pytest.mark.parametrize("keys", ["offsets", "lengths", "pages"])
@pytest.mark.emulated
def test_packed_sequences_with_nan_in_their_padding(device, keys):
    bounds, used = [1, 68, 68, 73], [7, 3, 0]
    shape = (1, 24, 1, 4) if keys == "offsets" else (3, 8, 1, 4)
    inputs = wide((1, 75, 2, 4), shape, shape, 2, device=device)
    given = {"q_offsets": bounds, "k_lengths": used}
    given |= {"offsets": {"k_offsets": [0, 8, 16, 24]}, "pages": {"pages": [[0], [1], [2]]}}.get(
        keys, {}
    )
    given = {name: torch.tensor(x, device=device) for name, x in given.items()}
    keywords = {"causal": "top_left", "return_lse": True}
    padding = (torch.arange(8, device=device) >= given["k_lengths"][:, None]).view(*shape[:2], 1, 1)
    poison = torch.where(padding, torch.nan, 0)

    def attend(q, k, v, sinks):
        k, v = k + poison, v + poison
        return rapt.attention(q, k, v, layout="blhd", sinks=sinks, **given, **keywords)

    def exact(q, k, v, sinks):
        k, v = (x.view(3, 1, 8, 4) for x in (k, v))
        parts = [
            plain_attention(
                q[:, a:b].transpose(1, 2),
                k[i, None, :, :n],
                v[i, None, :, :n],
                sinks=sinks,
                **keywords,
            )
            for (a, b), i, n in zip(
                pairwise([0, *bounds, 75]), [0, 0, 1, 2, 0], [0, *used, 0], strict=True
            )
        ]
        return [torch.cat(x, 2) for x in zip(*parts, strict=True)]

    assert_same_penalty(attend, exact, inputs)


@pytest.mark.parametrize("packing", [None, "k_lengths", "k_offsets"])
def test_finite_differences_with_dropout(device, packing):
    """The kernels' gradients are the judge, so the same weights must be dropped."""
    batch = 1 if packing == "k_offsets" else 2
    inputs = wide((2, 2, 66, 2), *[(batch, 1, 5, 2)] * 2, (2, 1, 66, 5), 2, device=device)
    numbers = {"k_lengths": [5, 3], "k_offsets": [0, 2, 5]}
    keywords = {packing: torch.tensor(numbers[packing], device=device)} if packing else {}

    def attend(q, k, v, bias, sinks):
        torch.manual_seed(1)
        return rapt.attention(q, k, v, bias=bias, sinks=sinks, dropout=0.3, softcap=2.0, **keywords)

    assert gradgradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.emulated
def test_pytorchs_checks_to_the_third_order(device):
    inputs = wide((1, 2, 3, 2), *[(1, 1, 3, 2)] * 2, device=device)

    def attend(q, k, v):
        return rapt.torch.scaled_dot_product_attention(q, k, v, is_causal=True)

    def gradients(*inputs):
        return torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)

    assert gradcheck(attend, inputs, check_batched_grad=True)
    assert gradgradcheck(attend, inputs, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(gradients, inputs, fast_mode=True)


@pytest.mark.emulated
def test_a_small_layer(device):
    stock = torch.nn.MultiheadAttention(4, 2, batch_first=True, device=device)
    (x,) = normal((1, 3, 4), device=device)

    def second(**keywords):
        return hessian(lambda x: stock(x, x, x, **keywords)[0].square().sum(), x, vectorize=True)

    expected = second()
    rapt.torch.convert(stock)
    assert_near(second(need_weights=False), expected)


def peak_bytes(program, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        program()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        program()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def tangent_gradients(attend, inputs):
    _, (t_out, _) = torch.func.jvp(attend, tuple(inputs), tuple(inputs))
    return torch.autograd.grad(t_out.square().sum(), inputs)


@pytest.mark.parametrize("gradients", [penalty_gradients, tangent_gradients])
def test_memory_is_linear(device, gradients):
    def peak(length):
        inputs = normal(*[(1, 1, length, 8)] * 3, device=device, grad=True)
        keywords = {"causal": True, "dropout": 0.1, "return_lse": True}
        return peak_bytes(
            lambda: gradients(lambda *x: rapt.attention(*x, **keywords), inputs), device
        )

    length = 16384 if device == "cuda" else 2048
    peak(64)  # cuBLAS takes its workspace once
    small, large = peak(length // 4), peak(length)
    assert small < large <= 4.4 * small and large < 4 * length**2
