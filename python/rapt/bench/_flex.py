"""Masks and score functions, beside compiled FlexAttention, which is this group's `torch`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .. import torch as rapt_torch
from ._cases import MASKED, Case
from ._inputs import Inputs

_DOCUMENT_ENDS = (300, 1000, 1100, 2300, 3500)  # of 4,096 tokens; the sixth takes the rest
_PATTERNS = {
    "documents": "causal within six documents",
    "table": "score plus a table of distances",
    "distance": "score over distance",
    "learnt": "the table with its gradient",
}


def flex_cases() -> Iterator[Case]:
    for pattern, words in _PATTERNS.items():
        for task in ("train",) if pattern == "learnt" else ("forward", "train"):
            yield replace(MASKED, group="flex", name=f"{words}, {task}", mask=pattern, task=task)


def _functions(case: Case, device: str) -> tuple[Any, Any, list[Tensor]]:
    """The score_mod and the mask_mod, or None for either, and what is learnt."""
    length = case.keys
    if case.mask == "documents":
        ends = torch.tensor(_DOCUMENT_ENDS, device=device) * length // 4096
        documents = torch.bucketize(torch.arange(length, device=device), ends, right=True)
        return None, lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j), []
    if case.mask == "distance":
        return lambda s, b, h, i, j: s / (1 + 0.01 * abs(i - j)), None, []
    table = torch.randn(case.heads, 2 * length, device=device, requires_grad=case.mask == "learnt")
    learnt = [table] if table.requires_grad else []
    return lambda s, b, h, i, j: s + table[h, j - i + length], None, learnt


def _exact(case: Case, x: Inputs, score_mod: Any, visible: Tensor) -> list[Tensor]:
    """As `_inputs.exact_results`."""
    q, k, v = (t[-1, -1:].detach().double().requires_grad_() for t in (x.q, x.k, x.v))
    scores, j = q @ k.mT * case.width**-0.5, torch.arange(case.keys, device=q.device)
    if score_mod:
        scores = score_mod(scores, case.batch - 1, case.heads - 1, j[:, None], j)
    out = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
    if x.gradient is None:
        return [out.detach()]
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), x.gradient[-1, -1:].double())]


def flex_runs(
    case: Case, sets: list[Inputs], device: str
) -> tuple[dict[str, list[Callable[[], list[Tensor]]]], list[Tensor], float]:
    """The calls by contender, the exact results, and the work in FLOPs."""
    score_mod, mask_mod, learnt = _functions(case, device)
    j = torch.arange(case.keys, device=device)
    visible = mask_mod(0, 0, j[:, None], j) if mask_mod else (j >= 0).expand(case.queries, -1)
    block_mask = mask_mod and create_block_mask(mask_mod, None, None, len(j), len(j), device)

    def run(attend: Callable[..., Tensor], x: Inputs) -> list[Tensor]:
        out = attend(x.q, x.k, x.v, score_mod, block_mask)
        if x.gradient is None:
            return [out]
        return [out.detach(), *torch.autograd.grad(out, (x.q, x.k, x.v, *learnt), x.gradient)[:3]]

    contenders: dict[str, Callable[..., Any]] = {
        "rapt": rapt_torch.flex_attention,
    }
    if case.peers is None or "torch" in case.peers:
        torch.compiler.reset()  # or the cases would use up its recompilations
        contenders["torch"] = torch.compile(flex_attention, dynamic=False)
    runs: dict[str, list[Callable[[], list[Tensor]]]] = {
        name: [partial(run, attend, x) for x in sets] for name, attend in contenders.items()
    }
    pairs = int(visible.count_nonzero()) * case.batch * case.heads
    flops = 4 * pairs * case.width * (3.5 if case.task == "train" else 1)
    return runs, _exact(case, sets[0], score_mod, visible), flops
