"""Random inputs for a case, the work that they stand for, and the error of a result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._cases import Case

MASKS = ("tail", "padded", "documents", "window", "bias")


@dataclass
class Inputs:
    """q, k and v are (batch, heads, length, width), and k and v are views of `memory`."""

    q: Tensor
    k: Tensor
    v: Tensor
    memory: Tensor
    mask: Tensor | None
    gradient: Tensor | None
    lengths: Tensor | None
    pages: Tensor | None


def _mask(case: Case, device: str) -> Tensor | None:
    query = torch.arange(case.queries, device=device).view(1, 1, -1, 1)
    key = torch.arange(case.keys, device=device).view(1, 1, 1, -1)
    if case.mask == "tail":
        return key < case.keys - 64
    if case.mask == "padded":
        padding = torch.tensor(
            [(0, 300, 1000, 2000)[i % 4] for i in range(case.batch)], device=device
        )
        return (key <= query) & (key >= padding.view(-1, 1, 1, 1) * case.keys // 4096)
    if case.mask == "documents":
        return query * 4 // case.queries == key * 4 // case.keys
    if case.mask == "window":
        return (key <= query) & (query - key < 512)
    if case.mask == "bias":
        return torch.randn(1, case.heads, case.queries, case.keys, dtype=case.dtype, device=device)
    return None


def make_inputs(case: Case, device: str) -> Inputs:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=case.dtype, device=device)

    pages = None
    if case.memory == "packed":
        memory = normal(case.batch, case.keys, 3, case.heads, case.width)
        q, k, v = memory.permute(2, 0, 3, 1, 4)
    elif case.memory == "bhld":
        q = normal(case.batch, case.heads, case.queries, case.width)
        k, v = memory = normal(2, case.batch, case.kv_heads, case.keys, case.width)
    else:
        q = normal(case.batch, case.queries, case.heads, case.width).transpose(1, 2)
        rows = case.page_size or case.keys
        memory = normal(2, case.batch * case.keys // rows, rows, case.kv_heads, case.width)
        k, v = memory.transpose(2, 3)
        if case.page_size:
            pages = torch.randperm(len(k), dtype=torch.int32, device=device).view(case.batch, -1)
    trains = case.task == "train"
    q, k, v = (x.detach().requires_grad_(trains) for x in (q, k, v))
    lengths = torch.tensor(case.lengths, dtype=torch.int32, device=device) if case.lengths else None
    gradient = torch.randn_like(q) if trains else None
    return Inputs(q, k, v, memory, _mask(case, device), gradient, lengths, pages)


def _visible(case: Case, inputs: Inputs) -> Tensor:
    visible = torch.ones(1, 1, case.queries, case.keys, dtype=torch.bool, device=inputs.q.device)
    if case.causal:
        visible = visible.tril()
    if inputs.mask is not None and inputs.mask.dtype == torch.bool:
        visible = visible & inputs.mask
    if inputs.lengths is not None:
        visible = visible & (
            torch.arange(case.keys, device=visible.device) < inputs.lengths.view(-1, 1, 1, 1)
        )
    return visible


def count_flops(case: Case, inputs: Inputs) -> float:
    """Only visible pairs count. A backward pass counts as 2.5 forward passes."""
    visible = _visible(case, inputs)
    pairs = int(visible.count_nonzero()) * case.heads * case.batch / len(visible)
    return 4 * pairs * case.width * (3.5 if case.task == "train" else 1)


def count_cache_bytes(case: Case) -> int:
    keys = sum(case.lengths) or case.batch * case.keys
    return 2 * keys * case.kv_heads * case.width * case.dtype.itemsize


def exact_results(case: Case, inputs: Inputs) -> list[Tensor]:
    """The output, then any gradients, in float64, of the last sequence's last K/V head."""
    group = case.heads // case.kv_heads
    cache = slice(-1, None) if inputs.pages is None else inputs.pages[-1]
    q = inputs.q[-1, -group:].detach().double().requires_grad_()
    k, v = (
        x[cache, -1].detach().flatten(0, 1)[None].double().requires_grad_()
        for x in (inputs.k, inputs.v)
    )
    scores = q @ k.mT * case.width**-0.5
    if inputs.mask is not None and inputs.mask.is_floating_point():
        scores = scores + inputs.mask[-1, -group:]
    visible = _visible(case, inputs)[-1]
    out = (scores.masked_fill(~visible, -1e300).softmax(-1) * visible) @ v
    if inputs.gradient is None:
        return [out.detach()]
    return [
        out.detach(),
        *torch.autograd.grad(out, (q, k, v), inputs.gradient[-1, -group:].double()),
    ]


def relative_error(results: list[Tensor], exact: list[Tensor]) -> float:
    """The worst relative L2 error of the parts that `exact` covers."""
    pairs = zip(results, exact, strict=True)
    errors = [(x.detach()[-1, -len(e) :] - e).norm() / e.norm() for x, e in pairs]
    return float(torch.stack(errors).max())
