"""Random inputs for a case, the work that they stand for, and the error of a result."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ._cases import Case

MASKS = ("tail", "padded", "documents", "window", "bias", "learnt bias", "keys")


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
    offsets: Tensor | None
    scales: dict[str, Any] = field(default_factory=dict)  # of an FP8 cache, as rapt's keywords
    tree: Tensor | None = None
    lengths_after_prefix: Tensor | None = None
    flashinfer_plan: Any = None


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
    if case.mask == "window" or case.window:
        return (key <= query) & (query - key < (case.window or 512))
    if case.mask == "keys":  # the last sequence is padded by a quarter, and the others by less
        padding = torch.arange(1, case.batch + 1, device=device) * case.keys // (4 * case.batch)
        return key < case.keys - padding.view(-1, 1, 1, 1)
    if case.mask in ("bias", "learnt bias"):
        bias = torch.randn(1, case.heads, case.queries, case.keys, dtype=case.dtype, device=device)
        return bias.requires_grad_(case.mask == "learnt bias")
    return None


def _shuffled_pages(case: Case, device: str) -> Tensor:
    """Entries past a sequence's length are 0."""
    lengths = torch.tensor(case.lengths).view(-1, 1)
    used = torch.arange(0, case.keys, case.page_size) < lengths
    shared = case.prefix // case.page_size
    used[1:, :shared] = False
    numbers = torch.randperm(int(used.sum()), dtype=torch.int32)
    pages = torch.zeros_like(used, dtype=torch.int32).masked_scatter(used, numbers)
    pages[1:, :shared] = pages[0, :shared]
    return pages.to(device)


def _binary_tree(nodes: int) -> Tensor:
    """Each node sees itself and its ancestors."""
    tree = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        tree[node] |= tree[(node - 1) // 2]
    return tree[None]


def _shape_scores(case: Case, q: Tensor, k: Tensor, v: Tensor) -> None:
    for x, captured in zip((q, k, v), case.captured, strict=False):
        x.copy_(captured.to(x.device))
    if case.q_times != 1:
        q *= case.q_times
    if case.rise:
        q[..., 0] = case.width**0.5
        k[..., 0] = torch.linspace(-case.rise / 2, case.rise / 2, case.keys, device=k.device)


def make_inputs(case: Case, device: str) -> Inputs:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=case.dtype, device=device)

    def integers(values: tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    pages = _shuffled_pages(case, device) if case.page_size else None
    if case.memory == "packed":
        memory = normal(case.batch, case.keys, 3, case.heads, case.width)
        q, k, v = memory.permute(2, 0, 3, 1, 4)
    elif case.memory == "bhld":
        q = normal(case.batch, case.heads, case.queries, case.width)
        k, v = memory = normal(2, case.batch, case.kv_heads, case.keys, case.width)
    else:
        q = normal(case.batch, case.queries, case.heads, case.width).transpose(1, 2)
        blocks = case.batch if pages is None else int(pages.max()) + 1
        memory = normal(2, blocks, case.page_size or case.keys, case.kv_heads, case.width)
        memory = memory.to(torch.float8_e4m3fn) if case.fp8 else memory
        k, v = memory.transpose(2, 3)
    _shape_scores(case, q, k, v)
    trains = case.task == "train"
    q, k, v = (x.detach().requires_grad_(trains) for x in (q, k, v))
    lengths = integers(case.lengths) if case.lengths else None
    offsets = integers((0, *accumulate(case.chunks))) if case.chunks else None
    gradient = torch.randn_like(q) if trains else None
    inputs = Inputs(q, k, v, memory, _mask(case, device), gradient, lengths, pages, offsets)
    if case.fp8:  # on the device, as engines keep them
        k_scale, v_scale = (torch.tensor(scale, device=device) for scale in (0.75, 1.5))
        inputs.scales = {"k_scale": k_scale, "v_scale": v_scale}
    if case.tree:
        inputs.tree = _binary_tree(case.chunks[0]).to(device)
    if case.prefix:
        inputs.lengths_after_prefix = integers(case.lengths) - case.prefix
    return inputs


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
    if case.chunks:
        sequences = zip(case.chunks, case.lengths, strict=True)
        pairs = sum(new * (length - (new - 1) / 2) for new, length in sequences)
    else:
        visible = _visible(case, inputs)
        pairs = int(visible.count_nonzero()) * case.batch / len(visible)
    return 4 * pairs * case.heads * case.width * (3.5 if case.task == "train" else 1)


def count_cache_bytes(case: Case) -> int:
    keys = sum(case.lengths) - case.prefix * len(case.lengths[1:]) or case.batch * case.keys
    return 2 * keys * case.kv_heads * case.width * (1 if case.fp8 else case.dtype.itemsize)


def _exact_step(case: Case, inputs: Inputs) -> Tensor:
    assert inputs.pages is not None
    queries = inputs.q[0, -(case.heads // case.kv_heads) :].double().split(list(case.chunks), 1)
    k_head = inputs.k[:, -1].double() * inputs.scales.get("k_scale", 1)
    v_head = inputs.v[:, -1].double() * inputs.scales.get("v_scale", 1)
    outs = []
    for q, pages, length in zip(queries, inputs.pages, case.lengths, strict=True):
        k, v = (x[pages].flatten(0, 1)[:length] for x in (k_head, v_head))
        scores = q @ k.mT * case.width**-0.5
        later = torch.ones_like(scores[0], dtype=torch.bool).triu(length - q.shape[1] + 1)
        if inputs.tree is not None:
            later[:, -q.shape[1] :] = ~inputs.tree[0]
        outs.append(scores.masked_fill(later, -torch.inf).softmax(-1) @ v)
    return torch.cat(outs, 1)


def exact_attention(case: Case, inputs: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Takes the last batch entry's last K/V head, and its query heads."""
    scores: Tensor = q @ k.mT * case.width**-0.5
    if inputs.mask is not None and inputs.mask.is_floating_point():
        scores = scores + inputs.mask[-1, -len(q) :].detach()
    visible = _visible(case, inputs)[-1]
    return (scores.masked_fill(~visible, -1e300).softmax(-1) * visible) @ v


def exact_results(case: Case, inputs: Inputs) -> list[Tensor]:
    """The output, then any gradients, in float64, of the last batch entry's last K/V head."""
    if case.chunks:
        return [_exact_step(case, inputs)]
    group = case.heads // case.kv_heads
    cache = slice(-1, None) if inputs.pages is None else inputs.pages[-1]
    q = inputs.q[-1, -group:].detach().double().requires_grad_()
    k, v = (
        x[cache, -1].detach().flatten(0, 1)[None].double().requires_grad_()
        for x in (inputs.k, inputs.v)
    )
    out = exact_attention(case, inputs, q, k, v)
    if inputs.gradient is None:
        return [out.detach()]
    return [
        out.detach(),
        *torch.autograd.grad(out, (q, k, v), inputs.gradient[-1, -group:].double()),
    ]


def relative_error(results: list[Tensor], exact: list[Tensor]) -> float:
    """The worst relative L2 error of the parts that `exact` covers."""
    errors = []
    for x, e in zip(results, exact, strict=True):
        size = float(e.norm())
        if size < 1e-9:  # as dQ is under a single key: the error is then absolute
            size = e.numel() ** 0.5
        errors.append((x.detach()[-1, -len(e) :].double() - e).norm() / size)
    return float(torch.stack(errors).max())
