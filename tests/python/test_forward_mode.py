"""Tangents, and training through them."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad, gradcheck
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.utils.flop_counter import FlopCounterMode

import rapt
from plain import FLOATS, assert_near, normal, plain_attention
from rapt import _duals, _formula, _operators
from rapt._kernels import DIFFERENTIABLE
from rapt.bench._measure import measure
from rapt.bench._tangent import tangent_cases
from test_second_derivatives import KEYS, OPTIONS, QUERIES, with_every_option


def wide(*shapes, device="cpu", **keywords):
    return normal(*shapes, dtype=torch.float64, device=device, **keywords)


def assert_same_tangents(attend, exact, inputs):
    """Both functions return an output and an LSE."""
    tangents = tuple(map(torch.randn_like, inputs))
    (out, _), (t_out, t_lse) = jvp(attend, tuple(inputs), tangents)
    doubles = (tuple(x.double() for x in xs) for xs in (inputs, tangents))
    _, wanted = jvp(exact, *doubles)
    assert t_out.dtype == out.dtype
    assert_near(t_out, wanted[0])
    assert_near(t_lse, wanted[1])


@pytest.mark.parametrize("keywords", OPTIONS, ids=str)
@pytest.mark.emulated
def test_every_option(device, keywords):
    attend, exact, inputs = with_every_option(device, keywords)
    assert_same_tangents(attend, exact, [x.detach() for x in inputs])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.emulated
def test_narrow_dtypes_and_empty_rows(device, dtype):
    inputs = normal((1, 2, KEYS, 16), *[(1, 1, QUERIES, 16)] * 2, dtype=dtype, device=device)
    keywords = {"causal": "bottom_right", "return_lse": True}
    assert_same_tangents(
        lambda *x: rapt.attention(*x, **keywords),
        lambda *x: plain_attention(*x, **keywords),
        inputs,
    )


def with_a_bias_and_sinks(function, **keywords):
    return lambda q, k, v, bias, sinks: function(
        q, k, v, bias=bias, sinks=sinks, return_lse=True, **keywords
    )


def small_inputs(dtype, device="cpu"):
    shapes = (1, 2, QUERIES, 16), *[(1, 1, 72, 16)] * 2, (1, 1, QUERIES, 72), 2
    return normal(*shapes, dtype=dtype, device=device)


@pytest.mark.parametrize("moved", range(5), ids=DIFFERENTIABLE)
@pytest.mark.emulated
def test_one_tangent_alone_and_without_the_formula(device, moved, monkeypatch):
    monkeypatch.delattr(_formula, "derivatives")
    inputs = small_inputs(torch.bfloat16, device)
    inputs[3].zero_()  # which hides nothing and adds nothing, and yet has a tangent

    def in_one(function):
        attend = with_a_bias_and_sinks(function, causal="top_left")
        return lambda x: attend(*inputs[:moved], x, *inputs[moved + 1 :])

    assert_same_tangents(in_one(rapt.attention), in_one(plain_attention), [inputs[moved]])


@pytest.mark.parametrize(
    "keywords", [{}, {"causal": "bottom_right"}, {"window": (300, 20)}], ids=str
)
@pytest.mark.parametrize("width", [64, 72, 128, 320])
@pytest.mark.parametrize("dtype", FLOATS)
def test_many_tiles(gpu, dtype, width, keywords):
    inputs = normal((3, 8, 900, width), *[(3, 2, 1100, width)] * 2, dtype=dtype, device=gpu)
    keywords = keywords | {"return_lse": True}
    assert_same_tangents(
        lambda *x: rapt.attention(*x, **keywords),
        lambda *x: plain_attention(*x, **keywords),
        inputs,
    )


def test_precise_tangents_survive_what_the_keys_have_in_common(device):
    q, k, v, t_k = normal(*[(1, 2, 200, 32)] * 4, dtype=torch.bfloat16, device=device)
    t_k = t_k + 60  # which the softmax cancels
    _, found = jvp(lambda k: rapt.attention(q, k, v + 3, precise=True), (k,), (t_k,))
    _, wanted = jvp(lambda k: plain_attention(q, k, v + 3), (k.double(),), (t_k.double(),))
    assert_near(found, wanted)


def test_mapped_tangents_of_the_kernels():
    inputs = small_inputs(torch.float32)
    stacks = tuple(torch.randn(3, *x.shape) for x in inputs)

    def pushed(function, dtype):
        primals = tuple(x.to(dtype) for x in inputs)
        push = vmap(lambda *t: jvp(with_a_bias_and_sinks(function), primals, t)[1])
        return push(*(x.to(dtype) for x in stacks))

    wanted = pushed(plain_attention, torch.float64)
    for one, other in zip(pushed(rapt.attention, torch.float32), wanted, strict=True):
        assert_near(one, other)


def test_flops_are_counted():
    inputs = tuple(normal(*[(1, 2, 5, 4)] * 3))
    with FlopCounterMode(display=False) as counter:
        by_duals(rapt.attention, inputs, inputs)
    assert counter.get_total_flops() == 7 * 2 * (2 * 5 * 5 * 4)


def test_the_benchmark(device):
    case = next(case for case in tangent_cases() if "bias" in case.name)
    small = replace(case, heads=2, kv_heads=1, queries=40, keys=50, clock="synced", rounds=1)
    results = measure(small, device, []).results
    assert results.keys() == {"rapt", "rapt-forward"}
    assert all(0 < result.error < 1e-2 and result.seconds for result in results.values())


@pytest.mark.emulated
def test_pages_with_nan_in_their_padding(device):
    pages, lengths = (torch.tensor(x, device=device) for x in ([[2, 0]], [7]))
    factors = torch.ones(3, 4, 1, 1, device=device)
    factors[1] = factors[0, 3] = torch.nan  # which reaches the tangents too

    def attend(q, k, v):
        paged = {"pages": pages, "k_lengths": lengths, "layout": "blhd"}
        return rapt.attention(q, k * factors, v * factors, return_lse=True, **paged)

    def exact(q, k, v):
        k, v = (x[pages].flatten(1, 2)[:, :7] for x in (k, v))
        out, lse = plain_attention(*(x.transpose(1, 2) for x in (q, k, v)), return_lse=True)
        return out.transpose(1, 2), lse

    assert_same_tangents(attend, exact, wide((1, 5, 2, 4), *[(3, 4, 1, 4)] * 2, device=device))


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
def test_merged_parts_of_which_some_are_empty(layout):
    def laid_out(x):
        return x.transpose(1, 2) if layout == "blhd" else x

    mask = torch.rand(1, 1, 5, 6) > 0.2
    mask[..., 0, :3] = mask[..., 1, :] = False

    def attend(q, k, v):
        parts = [
            rapt.attention(
                *map(laid_out, (q, k[:, :, keys], v[:, :, keys])),
                mask=mask[..., keys],
                layout=layout,
                return_lse=True,
            )
            for keys in (slice(3), slice(3, 6))
        ]
        out, lse = rapt.merge(*zip(*parts, strict=True), layout=layout)
        return laid_out(out), lse

    inputs = normal((2, 3, 5, 8), *[(2, 3, 6, 8)] * 2)
    assert_same_tangents(attend, lambda *x: plain_attention(*x, mask=mask, return_lse=True), inputs)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_finite_differences(dropout):
    def attend(q, k, v):
        torch.manual_seed(1)
        return rapt.torch.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)

    inputs = wide((1, 2, 3, 2), *[(1, 1, 3, 2)] * 2, grad=True)
    assert gradcheck(attend, inputs, check_forward_ad=True, check_batched_forward_grad=not dropout)


def by_duals(function, inputs, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents)))


@pytest.mark.parametrize("push", [jvp, by_duals])
@pytest.mark.emulated
def test_training_through_a_tangent(device, push):
    weight, x, tangent = wide((4, 4), *[(1, 2, QUERIES, 4)] * 2, device=device, grad=True)

    def gradients(attend, push):
        out, t_out = push(lambda x: attend(x @ weight, x, x.sin(), causal=True), (x,), (tangent,))
        return torch.autograd.grad((out - t_out).square().sum(), (weight, x, tangent))

    wanted = gradients(plain_attention, jvp)
    for one, other in zip(gradients(rapt.attention, push), wanted, strict=True):
        assert_near(one, other)


@pytest.mark.parametrize(
    "transform",
    [
        jacfwd,
        hessian,
        lambda f: jacfwd(jacfwd(f)),
        lambda f: jacfwd(jacfwd(grad(f))),
        lambda f: grad(lambda x: jacfwd(f)(x).square().sum()),
        lambda f: lambda x: vmap(jacfwd(f))(torch.stack([x, 2 * x])),
    ],
)
def test_compositions(transform):
    def loss(attend):
        return lambda x: attend(x, x.sin(), x.cos(), causal=True).square().sum()

    (x,) = wide((1, 1, 3, 2))
    assert_near(transform(loss(rapt.attention))(x), transform(loss(plain_attention))(x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("push", [jvp, by_duals])
def test_compiled(backend, push, monkeypatch):
    monkeypatch.setattr(_duals, "were_compiled", False)

    def program(x, attend=rapt.attention):
        return push(lambda x: attend(x, x.sin(), x), (x,), (x.cos(),))[1]

    (x,) = wide((1, 2, 3, 4))
    torch.compiler.reset()
    found = torch.compile(program, backend=backend, fullgraph=True)(x)
    assert_near(found, program(x, plain_attention))


def test_the_operator_as_an_exported_program_calls_it():
    def attend(q, k, v):
        return _operators.forward({"q": q, "k": k, "v": v}, False, False)[:2]

    inputs = wide(*[(1, 2, 3, 4)] * 3)
    assert_same_tangents(attend, lambda *x: plain_attention(*x, return_lse=True), inputs)


def test_a_converted_layer():
    layer = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    x, tangent = normal(*[(1, 3, 4)] * 2)
    _, wanted = jvp(lambda x: layer(x, x, x)[0], (x,), (tangent,))
    rapt.torch.convert(layer)
    assert_near(jvp(lambda x: layer(x, x, x, need_weights=False)[0], (x,), (tangent,))[1], wanted)
