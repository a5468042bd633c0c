"""rapt and its peers, as functions whose outputs are (batch, heads, length, width)."""

from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import attention, merge, options
from ..torch import scaled_dot_product_attention
from ._cases import Case
from ._inputs import Inputs
from ._libraries import Contender, installed_libraries

# What a serving case is timed beside.
TWO_CALLS, ONE_CALL, WITHOUT_TREE, WITHOUT_OPTIONS, INDEX_COPY = SERVING_BASELINES = (
    "rapt-two-calls",
    "rapt-one-call",
    "rapt-causal",
    "rapt-by-default",
    "two-index-copies",
)


def _rapt(case: Case, x: Inputs) -> Tensor:
    if x.lengths is not None:
        step: dict[str, Any] = (
            {"q_offsets": x.offsets, "causal": "bottom_right", "tree_mask": x.tree, **x.scales}
            if case.chunks
            else {}
        )
        out: Tensor = attention(x.q, x.k, x.v, k_lengths=x.lengths, pages=x.pages, **step)
    elif case.window:
        out = attention(x.q, x.k, x.v, window=(case.window - 1, 0))
    else:
        out = scaled_dot_product_attention(
            x.q, x.k, x.v, x.mask, case.dropout, case.causal, enable_gqa=True
        )
    return out


def _rapt_in_two_calls(case: Case, x: Inputs) -> Tensor:
    """A serving step split by hand: its prefills packed, and its decodes as a plain batch."""
    assert x.offsets is not None and x.lengths is not None and x.pages is not None
    prefills = sum(new > 16 for new in case.chunks)
    decodes, rows = len(case.chunks) - prefills, sum(case.chunks[:prefills])
    out = torch.empty_like(x.q)
    attend = partial(attention, k=x.k, v=x.v, causal="bottom_right", **x.scales)
    if prefills:
        q, part = (t[:, :, :rows] for t in (x.q, out))
        lengths, pages = x.lengths[:prefills], x.pages[:prefills]
        attend(q=q, q_offsets=x.offsets[: prefills + 1], k_lengths=lengths, pages=pages, out=part)
    if decodes:
        q, part = (t[0, :, rows:].unflatten(1, (decodes, -1)).transpose(0, 1) for t in (x.q, out))
        attend(q=q, k_lengths=x.lengths[prefills:], pages=x.pages[prefills:], out=part)
    return out


def _rapt_merged(case: Case, x: Inputs) -> Tensor:
    """Decodes, as the manual shows: one sequence over the shared pages, and each over its own."""
    assert x.pages is not None
    shared = case.prefix // case.page_size
    attend = partial(attention, k=x.k, v=x.v, return_lse=True)
    parts = attend(x.q.reshape(1, case.kv_heads, -1, case.width), pages=x.pages[:1, :shared])
    prefix = (part.view(x.q.shape[: part.ndim]).transpose(0, 2) for part in parts)
    own = attend(x.q.transpose(0, 2), k_lengths=x.lengths_after_prefix, pages=x.pages[:, shared:])
    out: Tensor = merge(*zip(prefix, own, strict=True))[0]
    return out.transpose(0, 2)


def _serving_contenders(case: Case) -> dict[str, Contender]:
    if case.prefix:
        return {"rapt": _rapt_merged, ONE_CALL: _rapt}
    if case.tree:
        return {WITHOUT_TREE: lambda case, x: _rapt(case, replace(x, tree=None))}
    if case.options:
        return {WITHOUT_OPTIONS: _rapt}
    return {TWO_CALLS: _rapt_in_two_calls} if max(case.chunks) > 1 else {}


def _rapt_with(chosen: dict[str, Any], case: Case, x: Inputs) -> Tensor:
    with options(**chosen):
        return _rapt(case, x)


def _torch(case: Case, x: Inputs) -> Tensor:
    if x.lengths is not None:
        raise NotImplementedError("it takes no lengths or pages")
    return torch.nn.functional.scaled_dot_product_attention(
        x.q, x.k, x.v, x.mask, case.dropout, case.causal, enable_gqa=case.heads != case.kv_heads
    )


def _torch_with(backend: SDPBackend, case: Case, x: Inputs) -> Tensor:
    with sdpa_kernel(backend):
        return _torch(case, x)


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
    if case.group == "serving":
        return found | _serving_contenders(case)
    if case.chunks:
        found[TWO_CALLS] = _rapt_in_two_calls
        return found | (installed_libraries() if device == "cuda" else {})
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
    return found | installed_libraries()
