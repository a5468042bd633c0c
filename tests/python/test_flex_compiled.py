"""flex_attention inside torch.compile, and PyTorch's own under activate()."""

from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as pytorchs
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

import rapt.torch
from flex import assert_matches, inputs, uncompiled
from plain import assert_near
from rapt._flex import pattern

compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def documents_and_bias(device, length):
    documents = torch.arange(length, device=device) // 60
    table = torch.randn(2, 2 * length, device=device, requires_grad=True)

    def mask_mod(b, h, i, j):
        return (documents[i] == documents[j]) & (i >= j)

    def score_mod(s, b, h, i, j):
        return s * 0.5 + table[h, j - i + length]

    return score_mod, create_block_mask(mask_mod, None, None, length, length, device), [table]


def test_inside_a_compiled_function(device, monkeypatch):
    builds, build = [], pattern._build
    monkeypatch.setattr(pattern, "_build", lambda *given: builds.append(1) or build(*given))
    monkeypatch.setattr(pattern, "_have_same_values", None)  # which would wait for a GPU
    attend = compiled(rapt.torch.flex_attention, dynamic=True)
    for length in (150, 170):
        arguments = documents_and_bias(device, length)
        for _ in range(2):
            assert_matches(*inputs(device, shape=(2, 2, length, 16)), *arguments, attend, 2)
    assert len(builds) == 2


def test_masks_that_a_compiled_function_computes(device):
    """Inductor gives both the same memory, with the same version."""

    def attend(q, limits):
        outs = []
        for shift in (0, 40):
            own = limits + shift + (outs[0].sum() > 1e9 if outs else 0)
            block_mask.mask_mod = lambda b, h, i, j: j < own[i]  # noqa: B023
            outs.append(rapt.torch.flex_attention(q, q, q, None, block_mask))
        block_mask.mask_mod = None
        return outs

    q = inputs(device, shape=(1, 1, 100, 16))[0].detach()
    block_mask = create_block_mask(lambda b, h, i, j: j < 9, None, None, 100, 100, device)
    fast = torch.compile(attend, fullgraph=True, backend="inductor" if q.is_cuda else "aot_eager")
    for limit in (10, 20):
        outs = fast(q, torch.full((100,), limit, device=device))
        for out, keys in zip(outs, (limit, limit + 40), strict=True):
            assert_near(out, uncompiled(q, q[:, :, :keys], q[:, :, :keys])[0])


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_activate_serves_pytorchs_own(device, wrap):
    served = rapt.torch.stats()["served"]
    with rapt.torch.activate():
        attend = wrap(pytorchs.flex_attention)
        assert_matches(*inputs(device), *documents_and_bias(device, 150), attend, 2)
    assert rapt.torch.stats()["served"] > served


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_activate_hands_back_what_cannot_be_translated():
    def score_mod(s, b, h, i, j):
        return (s.abs() + 1).lgamma()

    q, k, v = (x.detach() for x in inputs("cpu", shape=(1, 1, 20, 16)))
    request = AuxRequest(lse=True)
    with rapt.torch.activate(), pytest.warns(UserWarning, match="the operation lgamma"):
        out, aux = pytorchs.flex_attention(q, k, v, score_mod, return_aux=request)
    exact, exact_lse, _ = uncompiled(q, k, v, score_mod)
    assert_near(out, exact)
    assert_near(aux.lse, exact_lse)
    served = rapt.torch.stats()["served"]
    pytorchs.flex_attention(q, k, v)
    assert rapt.torch.stats()["served"] == served


def test_export_keeps_the_gradient():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(40))

        def forward(self, x):
            return rapt.torch.flex_attention(x, x, x, lambda s, b, h, i, j: s + self.table[i - j])

    model, x = Model(), torch.randn(1, 2, 20, 8)
    exported = torch.export.export(model, (x,), strict=False).module()
    gradients = [torch.autograd.grad(m(x).square().sum(), m.table)[0] for m in (model, exported)]
    assert torch.equal(*gradients) and gradients[0].any()


def test_replays_of_a_cuda_graph_read_captured_tensors(gpu):
    score_mod, block_mask, (table,) = documents_and_bias(gpu, 150)
    q, k, v = (x.detach() for x in inputs(gpu))
    attend, graph = partial(rapt.torch.flex_attention, q, k, v, score_mod), torch.cuda.CUDAGraph()
    with torch.no_grad():
        attend(block_mask)
        with torch.cuda.graph(graph):
            out = attend(block_mask)
        table.normal_()
        graph.replay()
        assert_near(out, uncompiled(q, k, v, score_mod, block_mask.mask_mod)[0], factor=2)
