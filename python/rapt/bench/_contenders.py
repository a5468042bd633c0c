"""rapt and its peers, as functions whose outputs are (batch, heads, length, width)."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import attention, options
from ..torch import scaled_dot_product_attention
from ._cases import Case
from ._inputs import Inputs

Contender = Callable[[Case, Inputs], Tensor]


def _rapt(case: Case, x: Inputs) -> Tensor:
    if x.lengths is not None:
        out: Tensor = attention(x.q, x.k, x.v, k_lengths=x.lengths, pages=x.pages)
        return out
    return scaled_dot_product_attention(
        x.q, x.k, x.v, x.mask, is_causal=case.causal, enable_gqa=True
    )


def _rapt_with(chosen: dict[str, Any], case: Case, x: Inputs) -> Tensor:
    with options(**chosen):
        return _rapt(case, x)


def _torch(case: Case, x: Inputs) -> Tensor:
    if x.lengths is not None:
        raise NotImplementedError("it takes no lengths or pages")
    return torch.nn.functional.scaled_dot_product_attention(
        x.q, x.k, x.v, x.mask, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
    )


def _torch_with(backend: SDPBackend, case: Case, x: Inputs) -> Tensor:
    with sdpa_kernel(backend):
        return _torch(case, x)


def _token_major(x: Inputs) -> list[Tensor]:
    if x.mask is not None or x.lengths is not None:
        raise NotImplementedError("it is only timed without masks and lengths")
    return [t.transpose(1, 2) for t in (x.q, x.k, x.v)]


def _flash_attn(module: str, case: Case, x: Inputs) -> Tensor:
    decodes = {"num_splits": 0} if module == "flash_attn_interface" and case.queries <= 16 else {}
    out: Tensor = import_module(module).flash_attn_func(
        *_token_major(x), causal=case.causal, **decodes
    )
    return out.transpose(1, 2)


def _xformers(case: Case, x: Inputs) -> Tensor:
    ops = import_module("xformers.ops")
    q, k, v = (t.unflatten(2, (case.kv_heads, -1)) for t in _token_major(x))
    k, v = (t.expand(-1, -1, -1, q.shape[3], -1) for t in (k, v))
    bias = ops.LowerTriangularMask() if case.causal else None
    out: Tensor = ops.memory_efficient_attention(q, k, v, bias)
    return out.flatten(2, 3).transpose(1, 2)


def _flashinfer(case: Case, x: Inputs) -> Tensor:
    if case.batch != 1:
        raise NotImplementedError("it is only timed on one sequence")
    flashinfer, (q, k, v) = import_module("flashinfer"), (t[0] for t in _token_major(x))
    if case.queries == 1:
        out: Tensor = flashinfer.single_decode_with_kv_cache(q[0], k, v)[None]
    else:
        out = flashinfer.single_prefill_with_kv_cache(q, k, v, causal=case.causal)
    return out[None].transpose(1, 2)


@cache
def _onnx_session(causal: bool, masked: bool, dtype: torch.dtype) -> Any:
    if dtype == torch.bfloat16:
        raise NotImplementedError("it has no bfloat16 attention on the CPU")
    kind = "float" if dtype == torch.float32 else "float16"
    mask, argument = (", bool[B, X, L, S] mask", ", mask") if masked else ("", "")
    model = import_module("onnx.parser").parse_model(f"""
        <ir_version: 10, opset_import: ["": 23]>
        attention ({kind}[B, H, L, D] q, {kind}[B, G, S, D] k, {kind}[B, G, S, D] v{mask})
            => ({kind}[B, H, L, D] out)
        {{ out = Attention <is_causal = {int(causal)}> (q, k, v{argument}) }}""")
    runtime = import_module("onnxruntime")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model.SerializeToString(), settings)


def _onnxruntime(case: Case, x: Inputs) -> Tensor:
    if case.task != "forward":
        raise NotImplementedError("it has no backward pass")
    session = _onnx_session(case.causal, x.mask is not None, case.dtype)
    feeds = {"q": x.q, "k": x.k, "v": x.v}
    if x.mask is not None:
        feeds["mask"] = x.mask.expand(case.batch, -1, case.queries, -1)
    return torch.from_numpy(
        session.run(None, {n: t.contiguous().numpy() for n, t in feeds.items()})[0]
    )


def contenders_for(case: Case, device: str, variants: list[str]) -> dict[str, Contender]:
    """Each of `variants`, a backend or an option, adds a second rapt with that setting."""
    chosen = dict.fromkeys(case.options, True)
    found: dict[str, Contender] = {"rapt": partial(_rapt_with, chosen) if chosen else _rapt}
    for name in variants:
        is_option = name in ("precise", "deterministic", "batch_invariant")
        setting = {name: True} if is_option else {"backend": name}
        found[f"rapt-{name}"] = partial(_rapt_with, {**chosen, **setting})
    found["torch"] = found["torch-again"] = _torch
    if case.batch * case.heads * case.queries * case.keys <= 2**30:
        found["torch-math"] = partial(_torch_with, SDPBackend.MATH)
    if device == "cpu":
        return found | (
            {"onnxruntime": _onnxruntime} if find_spec("onnxruntime") and find_spec("onnx") else {}
        )
    found["torch-cudnn"] = partial(_torch_with, SDPBackend.CUDNN_ATTENTION)
    found["torch-flash"] = partial(_torch_with, SDPBackend.FLASH_ATTENTION)
    found["torch-efficient"] = partial(_torch_with, SDPBackend.EFFICIENT_ATTENTION)
    optional: list[tuple[str, str, Contender]] = [
        ("flash-attn", "flash_attn", partial(_flash_attn, "flash_attn")),
        ("flash-attn-3", "flash_attn_interface", partial(_flash_attn, "flash_attn_interface")),
        ("xformers", "xformers", _xformers),
        ("flashinfer", "flashinfer", _flashinfer),
    ]
    return found | {name: contender for name, module, contender in optional if find_spec(module)}
