import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as stock

import rapt.torch
from flex import fused  # noqa: F401
from plain import assert_near, assert_same_gradients, normal
from rapt import _binding, _operators


def merged(q, k, v):
    parts = [
        rapt.attention(q, k, v, return_lse=True),
        rapt.attention(q, v, k, causal=True, return_lse=True),
    ]
    return rapt.merge(*zip(*parts, strict=True))[0]


ENTRY_POINTS = {
    "native": lambda q, k, v: rapt.attention(
        q, k, v[..., :8], bias=q[..., :1] * k[..., 0].unsqueeze(2), window=(5, None)
    ),
    "sdpa": lambda q, k, v: rapt.torch.scaled_dot_product_attention(q[0], k, v, is_causal=True),
    "flash_attn": lambda q, k, v: rapt.flash_attn.flash_attn_func(q, k, v, causal=True),
    "xformers": lambda q, k, v: rapt.xformers.memory_efficient_attention(
        q, k, v, rapt.xformers.LowerTriangularMask()
    ),
    "merge": merged,
    "pages": lambda q, k, v: rapt.attention(
        q, k, v, pages=torch.tensor([[1, 0], [1, 1]], device=q.device)
    ),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_one_graph_serves_every_length(device, name):
    compiled = torch.compile(ENTRY_POINTS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, length in (("default", 20), ("fail_on_recompile", 37)):
        inputs = normal(*[(2, 3, length, 16)] * 3, device=device, grad=True)
        expected = ENTRY_POINTS[name](*inputs)
        with torch.compiler.set_stance(stance):
            assert_same_gradients(compiled(*inputs), expected, inputs)


def test_layer(device):
    layer, (x,) = (
        rapt.torch.MultiheadAttention(16, 4).to(device),
        normal((8, 2, 16), device=device, grad=True),
    )
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_gradients(
        compiled(x, x, x, need_weights=False)[0], layer(x, x, x)[0], [x, layer.in_proj_weight]
    )


@pytest.mark.emulated
def test_append(device):
    k_cache, v_cache, new = normal(*[(1, 1, 4, 8)] * 2, (1, 1, 1, 8), device=device)
    lengths = torch.compile(rapt.append, fullgraph=True, backend="aot_eager")(
        k_cache, v_cache, new, -new, torch.tensor([2], device=device)
    )
    assert (
        lengths.item() == 3
        and torch.equal(k_cache[:, :, 2:3], new)
        and torch.equal(v_cache[:, :, 2:3], -new)
    )


def test_changed_options_recompile(device):
    (x,) = normal((1, 2, 30, 16), device=device)
    compiled = torch.compile(lambda x: rapt.attention(x, x, x), fullgraph=True, backend="aot_eager")
    fast = compiled(x)
    with rapt.options(backend="reference"):
        assert torch.equal(compiled(x), rapt.attention(x, x, x)) and not torch.equal(
            compiled(x), fast
        )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("budget", [0.9, 0.0])
def test_recomputed_dropout_drops_the_same_weights(device, budget, backend):
    """With the identity as V, the output is the weights."""

    def attend(q, k, v, w):
        return rapt.attention(q, k, v, dropout=0.5), stock(q, k, w, dropout_p=0.5)

    q, k, d_out = normal(*[(2, 2, 64, 64)] * 3, device=device)
    values = [torch.eye(64, device=device).repeat(2, 2, 1, 1).requires_grad_() for _ in range(2)]
    with rapt.torch.activate(), torch._functorch.config.patch(activation_memory_budget=budget):
        outs = torch.compile(attend, fullgraph=True, backend=backend)(q, k, *values)
        gradients = torch.autograd.grad(outs, values, [d_out] * 2)
    assert not torch.equal(*outs)
    for out, d_v in zip(outs, gradients, strict=True):
        assert_near(d_v, out.double().mT @ d_out.double())


@pytest.mark.emulated
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_inference_takes_the_eager_kernels(gpu, monkeypatch, backend, mode):
    """A call that a backward pass may follow cannot decode such wide heads."""
    taken, attention = [], _binding.attention

    def record(fields, token_major, allocate):
        taken.append(_binding.explain(fields, token_major, None)[0])
        attention(fields, token_major, allocate)

    monkeypatch.setattr(_binding, "attention", record)
    q, k, v = normal((1, 4, 1, 512), *[(1, 1, 2000, 512)] * 2, dtype=torch.bfloat16, device=gpu)
    with mode():
        out = torch.compile(rapt.attention, fullgraph=True, backend=backend)(q, k, v)
    assert torch.equal(out, rapt.attention(q, k, v)) and taken == ["decode"] * 2


def with_score_mod(q, k, v):
    return rapt.torch.flex_attention(q, k, v, lambda s, b, h, i, j: s.abs())


@pytest.mark.emulated
@pytest.mark.parametrize("attend", [rapt.attention, with_score_mod])
def test_a_program_that_was_exported_for_inference_trains(fused, attend):  # noqa: F811
    """Under such scores the gradient needs the rest of the LSE."""

    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v)

    q, k, v = (torch.full((1, 1, 20, 16), x, device=fused) for x in (2.0**17, 2.0**17, 1.0))
    with torch.no_grad():
        program = torch.export.export(Model(), (q, k, v), strict=False).module()
    program(q, k, v.requires_grad_()).sum().backward()
    assert_near(v.grad, torch.ones_like(v, dtype=torch.float64))


def test_opcheck(device):
    q, k, v, bias = normal(
        (2, 9, 4, 16), (2, 7, 2, 16), (2, 7, 2, 8), (1, 4, 9, 7), device=device, grad=True
    )
    fields = {"q": q, "k": k, "v": v, "bias": bias, "causal": 2}
    values = list(map(fields.get, _operators.FORWARD_FIELDS))
    for hints in ({}, {"inference": True}):
        torch.library.opcheck(_operators.attention, (True, False, *values), hints)
    torch.library.opcheck(
        _operators.merge,
        (
            normal(*[(1, 2, 3, 4)] * 2, device=device, grad=True),
            normal(*[(1, 2, 3)] * 2, device=device, grad=True),
            False,
            False,
        ),
    )


def test_activate_beats_a_warm_cache(device):
    (x,) = normal((1, 2, 50, 16), device=device, grad=True)
    compiled = torch.compile(lambda x: stock(x, x, x), fullgraph=True)
    before = compiled(x)
    with rapt.torch.activate():
        out, expected = compiled(x), rapt.attention(x, x, x)
        assert torch.equal(out, expected) and not torch.equal(out, before)
        assert_same_gradients(out, expected, [x])
    assert torch.equal(compiled(x), before)
    assert_near(before, expected)
