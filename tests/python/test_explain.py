"""What `explain` says. It reads no data, so the emulator can check calls of any size."""

import re

import pytest
import torch

import rapt
from plain import FLOATS, normal
from rapt import _binding

pytestmark = pytest.mark.emulated


def unwritten(*shapes, device, dtype=torch.float16, grad=False):
    return [torch.empty(x, dtype=dtype, device=device, requires_grad=grad) for x in shapes]


def backward_text(*inputs, **keywords):
    return str(rapt.explain(*inputs, **keywords)).partition("\nbackward pass:\n")[2]


def test_the_backward_pass_is_listed_if_it_would_run(device):
    q, k, bias, sinks = normal((1, 2, 9, 8), (1, 2, 7, 8), (1, 1, 9, 7), 2, device=device)
    inputs = {"q": q, "k": k, "v": k, "bias": bias, "sinks": sinks}
    assert not backward_text(**inputs)
    for name, x in inputs.items():
        tracked = inputs | {name: x.clone().requires_grad_()}
        assert "  launch: " in backward_text(**tracked)
        with torch.no_grad():
            assert not backward_text(**tracked)


@pytest.mark.parametrize("layout", ["bhld", "blhd"])
@pytest.mark.parametrize("case", ["plain", "precise", "paged", "bias"])
def test_both_passes_are_those_that_run(device, layout, case, monkeypatch):
    shapes = *[(2, 3, 3, 16)] * 3, (1, 1, 3, 3)
    q, k, v, bias = normal(*shapes, dtype=torch.float16, device=device, grad=True)
    keywords = {"layout": layout} | {
        "plain": {},
        "precise": {"precise": True, "dropout": 0.5},
        "paged": {"pages": torch.tensor([[0, 1, 0]] * 2, device=device)},
        "bias": {"bias": bias, "deterministic": True},
    }[case]
    said, ran = rapt.explain(q, k, v, **keywords), []
    attend = _binding.attention

    def forward(fields, token_major, allocate):
        ran.append(rapt.Explanation(*_binding.explain(fields, token_major)))
        attend(fields, token_major, allocate)

    def backward(fields, gradients, token_major, allocate):
        ran.append(rapt.Explanation(*_binding.explain(fields, token_major, gradients)))

    monkeypatch.setattr(_binding, "attention", forward)
    monkeypatch.setattr(_binding, "attention_backward", backward)
    out = rapt.attention(q, k, v, **keywords)
    out.backward(torch.ones_like(out))
    first, second = ran
    assert said == rapt.Explanation(first.backend, first.kernel, first.workspace_bytes, said.text)
    assert said.text.replace("\n  ", "\n") == f"{first.text}backward pass:\n{second.text}"


def test_explaining_draws_no_seed(device):
    (x,) = normal((1, 1, 4, 8), device=device, grad=True)
    draws = []
    for call in (lambda: None, lambda: rapt.explain(x, x, x, dropout=0.5)):
        torch.manual_seed(0)
        call()
        draws.append(torch.rand(4, device=device))
    assert torch.equal(*draws)


def test_training_keeps_floats_off_hopper(gpu, hopper):
    (x,) = unwritten((4, 16, 4096, 64), device=gpu, dtype=torch.float32)
    assert "bf16x3" in rapt.explain(x, x, x).kernel
    said = rapt.explain(x, x, x.requires_grad_())
    assert said.backend != "hopper"
    assert "not hopper: no variant serves a call that a backward pass will follow" in said.text


def test_a_backward_pass_that_is_refused(gpu, hopper):
    x, bias = unwritten((1, 2, 256, 64), (1, 1, 256, 256), device=gpu, grad=True)
    capped = {"bias": bias, "softcap": 30.0, "backend": "hopper"}
    assert rapt.explain(x, x, x, **capped).backend == "hopper"
    assert "cannot compute these gradients" in backward_text(x, x, x, **capped)


def test_deterministic_gradients_take_two_passes(gpu, hopper):
    inputs = unwritten(*[(3, 22, 2100, 128)] * 3, device=gpu, grad=True)
    text = backward_text(*inputs, deterministic=True)
    assert "launch: hopper_dq_" in text and "launch: hopper_dkv_" in text


def test_backward_workspace_is_linear(gpu):
    def workspace(length, **keywords):
        inputs = unwritten(*[(1, 8, length, 128)] * 3, device=gpu, grad=True)
        text = backward_text(*inputs, causal=True, **keywords)
        return int(re.search(r"workspace: (\d+)", text)[1])

    assert 0 < workspace(65536, deterministic=True) <= 10.5 * workspace(6554, deterministic=True)
    for length in (6554, 65536, 655360):  # any of them may take an fp32 dQ, and 16 bytes a row
        assert 0 < workspace(length) <= 1.05 * 8 * length * (4 * 128 + 16)


def test_one_query_decodes(gpu):
    q, k = unwritten((1, 16, 1, 128), (1, 1, 30000, 128), device=gpu)
    said = rapt.explain(q, k, k)
    assert said.backend == "decode" and "launch: combine" in said.text


def test_only_awkward_inputs_are_copied(gpu, gpu_backend):
    packed, wide = unwritten((1, 2048, 3, 8, 64), (1, 8, 2048, 65), device=gpu)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    assert "copied" not in str(rapt.explain(q, k, v, causal=True, backend=gpu_backend))
    said = rapt.explain(q, wide[..., 1:], v, causal=True, backend=gpu_backend)
    assert re.findall(r"copied: (\w+)", said.text) == ["k"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_large_call_falls_to_the_reference(gpu, dtype):
    for width in (8, 40, 64, 96, 128, 256):
        inputs = unwritten(*[(1, 2, 66000, width)] * 3, device=gpu, dtype=dtype, grad=True)
        assert "far slower" not in str(rapt.explain(*inputs))
