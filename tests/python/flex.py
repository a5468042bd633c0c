"""What the tests of flex_attention share: PyTorch's result, and generated kernels to emulate."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch._dynamo import _trace_wrapped_higher_order_op as indexing
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention.flex_attention import AuxRequest, noop_mask

import emulator
import rapt.torch
from plain import assert_near
from rapt._flex import compiler, formula

ROOT = Path(__file__).parents[2]
LN_2 = torch.tensor(2.0, dtype=torch.float64).log().item()


def same_score(score, b, h, i, j):
    return score


def inputs(device, dtype=torch.float32, shape=(2, 2, 150, 16), keys=None, kv_heads=None):
    batch, heads, queries, width = shape
    kv_shape = batch, kv_heads or heads, keys or queries, width
    return [
        torch.randn(each, device=device).to(dtype).requires_grad_()
        for each in (shape, kv_shape, kv_shape)
    ]


def uncompiled(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """PyTorch's own uncompiled flex_attention, in fp64: output, LSE and largest logit. It is called
    below the entry point, which refuses gradients on the CPU."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    wide = q.double(), k.double(), v.double()
    functions = score_mod or same_score, (mask_mod or noop_mask,)
    with patch.object(indexing, "mod_index", torch.ops.aten.index):  # its own cannot learn vectors
        out, *rest = math_attention(*wide, *functions, scale, {})
    return out, *(x * LN_2 for x in rest)


def assert_matches(
    q, k, v, score_mod=None, block_mask=None, learnt=(), attend=None, factor=1, exact_mask=None
):
    """In the output, the LSE, and the gradients of both for q, k, v and the `learnt` tensors."""
    out, aux = (attend or rapt.torch.flex_attention)(
        q, k, v, score_mod, block_mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    exact, exact_lse, _ = uncompiled(
        q, k, v, score_mod, exact_mask or (block_mask and block_mask.mask_mod)
    )
    sees = exact_lse.isfinite()
    assert_near(out, exact, factor=factor)
    assert torch.equal(aux.lse.isfinite(), sees)
    assert_near(aux.lse[sees], exact_lse[sees], torch.float32, 5 * factor)
    tracked = [x for x in (q, k, v, *learnt) if x.requires_grad and torch.is_grad_enabled()]
    if not tracked:
        return
    d_out, d_lse = torch.randn_like(out), torch.randn_like(aux.lse)
    results, exact_results = ((out, aux.lse), (exact, exact_lse)) if sees.all() else (out, exact)
    directions = (d_out, d_lse) if sees.all() else (d_out,)
    found = torch.autograd.grad(results, tracked, directions)
    wanted = torch.autograd.grad(exact_results, tracked, [x.double() for x in directions])
    for x, one, other in zip(tracked, found, wanted, strict=True):
        is_input = any(x is each for each in (q, k, v))
        rows = (one, other) if is_input else (one.flatten(), other.flatten())
        assert_near(*rows, torch.float32 if q.dtype == torch.float64 else q.dtype, 2 * factor)


def _emulated_image(folder, kernel, source):
    """The emulator's driver takes the path of a shared library."""
    text = compiler.kernel_text(kernel, source, '#include "ptx.h"\n#include "generated_ptx.h"')
    library = folder / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
    driver = os.path.abspath(os.environ.get("RAPT_EMULATOR") or emulator.BUILT)
    command = [os.environ.get("CC", "cc"), "-xc", "-", "-xnone", driver, "-lm", "-o", library]
    command += "-std=c11", "-shared", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-w", "-O0"
    command += (f"-I{ROOT / each}" for each in ("include", "src", "tests/emulator"))
    subprocess.run(command, input=text.encode(), check=True)
    ctypes.CDLL(library)  # says what is missing, which the driver would not
    return bytes(library)


@pytest.fixture
def fused(gpu, monkeypatch, tmp_path):
    """The device for a test in which only generated kernels may serve a score function."""

    def refuse(*_):
        raise AssertionError("the score function was not fused")

    monkeypatch.setattr(formula, "forward", refuse)
    monkeypatch.setattr(formula, "backward", refuse)
    if gpu == "cpu":
        monkeypatch.setattr(
            compiler,
            "image_of",
            lambda kernel, source, _: _emulated_image(tmp_path, kernel, source),
        )
    return gpu
