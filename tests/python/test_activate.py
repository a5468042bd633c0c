"""A program that runs without `activate` runs with it."""

import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt
from plain import assert_near, assert_same_gradients, normal, plain_attention
from rapt import _binding, _duals
from rapt.torch import _route, activate, stats


@pytest.fixture(autouse=True)
def fresh_counts(monkeypatch):
    monkeypatch.setattr(_route, "_served", 0)
    monkeypatch.setattr(_duals, "were_compiled", False)
    _route._handed_back.clear()


def assert_handed_back(program, reason):
    expected = program()
    with activate(), pytest.warns(match=reason) as warned:
        torch.testing.assert_close(program(), expected, equal_nan=True)
        program()
    assert sum("rapt leaves" in str(warning.message) for warning in warned) == 1
    assert stats()["served"] == 0


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_wide_heads(device, wrap):
    x, wide = normal((1, 2, 3, 8), (1, 2, 3, 1025), device=device)
    program = wrap(lambda: (stock(wide, wide, x), stock(x, x, wide)))
    assert_handed_back(program, "wider than 1024")


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_device_that_rapt_cannot_use(device, wrap, monkeypatch, request):
    def refuse(*_):
        raise RuntimeError("the driver is too old")

    for name in ("attention", "describe_device"):
        monkeypatch.setattr(_binding, name, refuse)
    _route._fault_of.cache_clear()
    request.addfinalizer(_route._fault_of.cache_clear)
    (x,) = normal((1, 2, 3, 8), device=device)
    assert_handed_back(wrap(lambda: stock(x, x, x)), "driver is too old")


@pytest.mark.parametrize("architecture", [90, 100, 103, 120])
def test_large_unmasked_calls_stay_with_pytorch_on_sm_100(
    device, architecture, monkeypatch, request
):
    monkeypatch.setattr(_binding, "describe_device", lambda *_: f"A card, sm_{architecture}, 148")
    monkeypatch.setattr(_route, "_MANY_PRODUCTS", 2**18)
    _route._has_unused_cores.cache_clear()
    request.addfinalizer(_route._has_unused_cores.cache_clear)
    (x,) = normal((1, 2, 128, 8), dtype=torch.bfloat16, device=device)
    with activate(), warnings.catch_warnings(action="ignore"):
        stock(x, x, x, is_causal=True)
        stock(x, x, x, x[0, 0, :, :1] > -9)
        stock(x[:, :1], x[:, :1], x[:, :1])
        stock(x[:, :, :8], *[x.repeat(1, 1, 16, 1)] * 2)
        stock(*[x.float()] * 3)
        with rapt.options(batch_invariant=True):
            stock(x, x, x)
        with activate(force=True):
            stock(x, x, x)
    left = {"a large unmasked call is on an sm_100 GPU": 1} if architecture in (100, 103) else {}
    assert stats() == {"served": 7 - len(left), "handed_back": left}


def test_forward_mode(device):
    x, tangent = normal(*[(3, 8)] * 2, dtype=torch.float64, device=device)

    def attend(x):
        return stock(x, x, x[:, :2]).square().sum()  # which the math backend serves

    def program():
        with forward_ad.dual_level():
            found = forward_ad.unpack_dual(attend(forward_ad.make_dual(x, tangent))).tangent
        return found, torch.func.hessian(attend)(x)

    expected = program()
    with activate():
        torch.testing.assert_close(program(), expected)
    assert stats() == {"served": 2, "handed_back": {}}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_forward_mode(backend):
    def program(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, 2 * x)
            return forward_ad.unpack_dual(stock(dual, dual, dual[:, :2])).tangent

    (x,) = normal((3, 8))
    expected = program(x)
    with activate():
        assert_near(torch.compile(program, backend=backend, fullgraph=True)(x), expected)
        compiled_calls = stats()["served"]  # each trace counts
        with torch.inference_mode():
            y = x.clone()
            stock(x, y, y)
        stock(x, y, y)
        with torch.no_grad():
            nn.MultiheadAttention(8, 2, batch_first=True).eval()(*[x[None]] * 3, need_weights=False)
    assert compiled_calls and stats() == {"served": compiled_calls + 3, "handed_back": {}}


def test_a_scale_beyond_fp32(device):
    (x,) = normal((2, 3, 8), dtype=torch.float64, device=device)
    assert_handed_back(lambda: stock(x, x, x, scale=1e50), "out of range")


def test_any_other_refusal(device):
    (x,) = normal((2, 3, 8), device=device, grad=True)
    with torch.inference_mode():  # which cannot be saved for a backward pass
        mask = torch.ones(3, 3, dtype=torch.bool, device=device).tril()
    assert_handed_back(lambda: stock(x, x, x, mask), "refuses the call: Inference tensors")


@pytest.mark.emulated
def test_errors_are_pytorchs_unless_a_backend_is_forced(device):
    (x,) = normal((1, 2, 3, 8), dtype=torch.float64, device=device)
    with activate(), warnings.catch_warnings(action="error"):
        with pytest.raises(RuntimeError, match="same dtype"):
            stock(x, x.float(), x)
        with rapt.options(backend="mma"), pytest.raises(rapt.UnsupportedError):
            stock(x, x, x)


@pytest.mark.emulated
def test_batched_gradients(device):
    q, k, v = normal((2, 4, 5, 8), *[(2, 2, 7, 8)] * 2, device=device, grad=True)
    k, (directions,) = k.detach(), normal((3, 2, 4, 5, 8), device=device)
    with activate():
        out = stock(q, k, v, is_causal=True, enable_gqa=True)
    assert stats()["served"] == 1

    def gradients(out, direction, **keywords):
        return torch.autograd.grad(out, (q, v), direction, retain_graph=True, **keywords)

    exact = plain_attention(q, k, v, causal=True)
    wanted = gradients(exact, directions.double(), is_grads_batched=True)
    for found in (
        gradients(out, directions, is_grads_batched=True),
        torch.vmap(lambda direction: gradients(out, direction))(directions),
    ):
        for one, other in zip(found, wanted, strict=True):
            assert_near(one, other)
    with forward_ad.dual_level():
        d_q, _ = gradients(out, forward_ad.make_dual(directions[1].clone(), directions[0].clone()))
        assert_near(forward_ad.unpack_dual(d_q).tangent, wanted[0][0])


@pytest.mark.emulated
@pytest.mark.parametrize("dropout", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("tracked", [slice(None), slice(2, 3)], ids=["all", "v"])
def test_second_derivatives(device, dropout, tracked):
    """Finite differences of the kernels' gradients are the judge, so dropout must agree."""
    shapes = (2, 3, 2), (1, 4, 2), (1, 4, 3), (3, 4)
    inputs = normal(*shapes, dtype=torch.float64, device=device)
    inputs[3][0] = -torch.inf
    for x in inputs[tracked]:
        x.requires_grad_()

    def attend(*inputs):
        torch.manual_seed(1)
        return stock(*inputs, dropout, scale=0.7)

    with activate():
        assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)
    assert stats()["served"] and not stats()["handed_back"]


def under_a_dispatch_mode(x):
    with FlopCounterMode(display=False):
        return stock(x, x, x, is_causal=True)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "attend",
    [
        lambda x: stock(x, x, x, is_causal=True),
        lambda x: checkpoint(stock, x, x, x, use_reentrant=False),
        under_a_dispatch_mode,
    ],
    ids=["plain", "checkpointed", "dispatch mode"],
)
def test_a_gradient_penalty(device, attend):
    (x,) = normal((1, 2, 9, 8), dtype=torch.float64, device=device, grad=True)

    def penalty_gradient():
        (d_x,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(d_x.square().sum(), x)[0]

    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradient()
    with activate(force=True), sdpa_kernel(SDPBackend.MATH):
        assert_near(penalty_gradient(), expected, torch.float32)  # as the LSE is fp32
    assert stats()["served"]


def test_a_batched_hessian(device):
    (x,) = normal((3, 4), device=device)

    def program():
        return hessian(lambda x: stock(x, x, x).square().sum(), x, vectorize=True)

    expected = program()
    with activate():
        assert_near(program(), expected)


def test_an_output_of_the_math_backend_may_change_in_place(device):
    (x,) = normal((5, 8), device=device, grad=True)
    expected = stock(x, x, x).add_(x)
    with activate():
        assert_same_gradients(stock(x, x, x).add_(x), expected, [x])


@pytest.fixture
def encoder(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2).to(device).eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_an_encoder_on_nested_input(device, encoder):
    x = torch.nested.nested_tensor(normal((3, 16), (5, 16), device=device))
    if hasattr(torch.library, "get_kernel"):
        assert_handed_back(lambda: encoder(x).unbind(), "nested")
    else:  # the call never reaches rapt
        expected = encoder(x).unbind()
        with activate():
            torch.testing.assert_close(encoder(x).unbind(), expected)


def test_a_compiled_encoder(device, encoder):
    (x,) = normal((2, 6, 16), device=device)
    expected = encoder(x)
    with activate():
        assert_near(torch.compile(encoder, backend="aot_eager")(x), expected)
    assert stats()["served"]


@pytest.mark.emulated
def test_fused_layers_are_served(device, encoder):
    (x,), layer = normal((2, 6, 16), device=device), encoder.layers[0].self_attn
    padding = torch.tensor([[0, 1, 0, 0, 1, 0], [0] * 6], dtype=torch.bool, device=device)
    ahead = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    masks = [(None, None), (padding, None), (None, ahead), (padding, ahead)]

    def program():
        return [
            *(encoder(x, mask, keys) for keys, mask in masks),
            *(layer(x, x, x, keys, False, mask)[0] for keys, mask in masks),
            *layer(x, x, x, padding),
        ]

    torch.backends.mha.set_fastpath_enabled(False)
    expected = program()
    torch.backends.mha.set_fastpath_enabled(True)
    with activate():
        torch.testing.assert_close(program(), expected)
    assert stats() == {"served": 3 * len(masks), "handed_back": {}}
