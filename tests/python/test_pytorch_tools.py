"""What PyTorch's own attention works with: meta tensors, counters, scripts and the like."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import rapt
from plain import assert_near, assert_same_gradients, normal
from rapt import _binding
from rapt.torch import activate, convert, scaled_dot_product_attention


def test_meta_tensors():
    with torch.device("meta"):
        q, k = normal((2, 9, 4, 16), (2, 7, 2, 16), device="meta", grad=True)
        x, lengths = torch.empty(2, 8, 16), torch.empty(2, dtype=torch.int32)
        layer = convert(nn.MultiheadAttention(16, 4, batch_first=True))
    out, lse = rapt.attention(q, k, k[..., :8], layout="blhd", dropout=0.1, return_lse=True)
    with torch.no_grad():
        found = [
            rapt.merge([out, out], [lse, lse], layout="blhd")[0],
            rapt.append(k.clone(), k.clone(), k, k, lengths, layout="blhd"),
            scaled_dot_product_attention(q, q, q, is_causal=True),
            layer(x, x, x, need_weights=False)[0],
            layer(x, x, x)[1],
        ]
    found += out, lse, *torch.autograd.grad(out.sum(), (q, k))
    shapes = [
        out.shape,
        (2,),
        q.shape,
        x.shape,
        (2, 8, 8),
        (2, 9, 4, 8),
        (2, 4, 9),
        q.shape,
        k.shape,
    ]
    assert all(x.is_meta for x in found) and [x.shape for x in found] == shapes
    with pytest.raises(ValueError, match=r"v has shape \(2, 9, 4, 16\)"):
        rapt.attention(q, k, q, layout="blhd")
    with pytest.raises(ValueError, match="k is on cpu"):
        rapt.attention(q, torch.empty(k.shape), k, layout="blhd")


def flops_of(program):
    with FlopCounterMode(display=False) as counter:
        program()
    return counter.get_total_flops()


def test_flops(device):
    (x,) = normal((1, 12, 64, 64), device=device, grad=True)
    meta, offsets = x.to("meta"), torch.tensor([0, 16, 64], device=device)
    assert flops_of(lambda: rapt.attention(x, x[:, :3], x[:, :3])) == 12_582_912
    assert flops_of(lambda: scaled_dot_product_attention(meta, meta, meta)) == 12_582_912
    packed = partial(rapt.attention, x, x, x, q_offsets=offsets, k_offsets=offsets)
    assert flops_of(packed) == 4 * 12 * 64 * (16**2 + 48**2)
    with activate():
        assert flops_of(lambda: stock(x, x, x).sum().backward()) == 12_582_912 * 7 // 2


@pytest.mark.emulated
@pytest.mark.parametrize("saved", [False, True])
def test_selective_checkpointing(device, saved, monkeypatch):
    """With the identity as V, the output is the weights. A saved one keeps its own dropout."""
    q, d_out = normal(*[(1, 2, 16, 16)] * 2, device=device)
    v = torch.eye(16, device=device).repeat(1, 2, 1, 1).requires_grad_()
    runs, run = [], _binding.attention
    monkeypatch.setattr(_binding, "attention", lambda *given: runs.append(run(*given)))
    policy = [torch.ops.rapt.attention.default] if saved else []
    with activate():
        out = checkpoint(
            lambda v: stock(q, q, v * 1, dropout_p=0.5) * 1,
            v,
            use_reentrant=False,
            preserve_rng_state=not saved,
            context_fn=partial(create_selective_checkpoint_contexts, policy),
        )
        (d_v,) = torch.autograd.grad(out, v, d_out)
    assert len(runs) == (1 if saved else 2)
    assert_near(d_v, out.double().mT @ d_out.double())


def scripted(module, path):
    """Saved and loaded too. The newest PyTorch has these under private names alone."""
    torch.jit._script.script(module).save(path)
    return torch.jit._serialization.load(path)


@pytest.mark.emulated
@pytest.mark.filterwarnings("ignore:.*(deprecated|nested_tensor)")
def test_a_scripted_layer(device, tmp_path):
    layer = nn.MultiheadAttention(16, 4, 0.5, kdim=8, vdim=8, add_bias_kv=True, device=device)
    q, k = normal((5, 2, 16), (7, 2, 8), device=device, grad=True)
    padding = torch.rand(2, 7, device=device) > 0.5
    script = scripted(convert(copy.deepcopy(layer)), str(tmp_path / "layer"))
    assert not torch.equal(script(q, k, k)[0], script(q, k, k)[0])
    out, weights = script.eval()(q, k, k, padding)
    wanted = layer.double().eval()(q.double(), k.double(), k.double(), padding)
    assert_near(weights, wanted[1])
    assert_same_gradients(out, wanted[0], [q, k])

    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    script = scripted(convert(copy.deepcopy(block)), str(tmp_path / "block"))
    assert "rapt::layer" in str(script.inlined_graph)
    assert_same_gradients(script(q), block.double()(q.double()), [q])


FRESH_PROCESS = """
import sys, torch, rapt
program = torch.export.load(sys.argv[1]).module()
x = torch.randn(1, 2, 9, 8, requires_grad=True)
outs = program(x), rapt.attention(x, x, x, causal=True, window=(3, None), scale=0.5)
assert torch.equal(*outs) and torch.equal(*(torch.autograd.grad(y, x, x)[0] for y in outs))
"""


def test_an_exported_program_runs_and_trains_in_another_process(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return rapt.attention(x, x, x, causal=True, window=(3, None), scale=0.5)

    shapes = [{2: torch.export.Dim("length")}]
    program = torch.export.export(Model(), (torch.randn(1, 2, 5, 8),), dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "program.pt2")
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS, path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_drop_in_raises_what_pytorch_does():
    x = torch.zeros(1, 2, 3, 8)
    for arguments, keywords, own in (
        ((x, x.double(), x), {}, ValueError),
        ((x, x, x[:, :, :2]), {}, ValueError),
        ((x, x, x), {"dropout_p": 2.0}, ValueError),
        ((x, x, x), {"scale": "1"}, TypeError),
    ):
        with pytest.raises(RuntimeError, match="expected") as raised:
            scaled_dot_product_attention(*arguments, **keywords)
        assert isinstance(raised.value, own)
