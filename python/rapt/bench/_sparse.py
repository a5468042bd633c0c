"""Block-sparse attention, beside compiled FlexAttention on the same blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .. import attention
from ._cases import Case
from ._inputs import Inputs
from ._libraries import Contender

FLEX = "torch-flex"
_EXACT_ROWS = 2048  # whose float64 scores exist at once


def _tiles(heads: int, blocks: int) -> Tensor:
    """Every head keeps the same tenth of each row of blocks."""
    return torch.rand(1, 1, blocks, blocks).argsort() < blocks / 10


def _by_head(heads: int, blocks: int) -> Tensor:
    """Heads keep from 2% to 18%. The first block's tokens see all, and all see them."""
    kept = torch.rand(1, heads, blocks, blocks) < torch.linspace(0.02, 0.18, heads).view(-1, 1, 1)
    kept[..., 0, :] = kept[..., 0] = True
    return kept


# By a case's name: the side of a block, and what chooses the blocks.
_PATTERNS: dict[str, tuple[int, Callable[[int, int], Tensor]]] = {
    "tiles": (128, _tiles),
    "tiles of 64": (64, _tiles),
    "uneven heads": (128, _by_head),
}


def sparse() -> Iterator[Case]:
    for name in _PATTERNS:
        case = Case("sparse", name, 1, 16, 16, 32768, 32768, 128, torch.bfloat16, memory="bhld")
        yield replace(case, mask=name)
        yield replace(case, mask=name, name=f"{name}, train", task="train")


@cache
def _compiled_flex() -> Any:
    return torch.compile(flex_attention, dynamic=False)


class SparseCall:
    """A case's blocks, and what follows from them."""

    def __init__(self, case: Case, device: str) -> None:
        self.side, choose = _PATTERNS[str(case.mask)]
        self.kept = choose(case.heads, case.keys // self.side).to(device)
        pairs = float(self.kept.float().mean()) * case.queries * case.keys
        passes = 3.5 if case.task == "train" else 1
        self.flops = 4 * pairs * case.batch * case.heads * case.width * passes

    def contenders(self) -> dict[str, Contender]:
        """FlexAttention's lists are made beforehand, while rapt's work on the mask is timed."""
        counts = self.kept.sum(-1, dtype=torch.int32)
        lists = self.kept.byte().argsort(descending=True, stable=True).int()
        blocks = BlockMask.from_kv_blocks(0 * counts, lists, counts, lists, self.side)
        tiles = {f"BLOCK_{name}": 64 for name in ("M", "N", "M1", "N1", "M2", "N2")}
        flex = {"block_mask": blocks, "kernel_options": tiles if self.side == 64 else None}
        size = self.side, self.side
        return {
            "rapt": lambda _, x: attention(x.q, x.k, x.v, block_mask=self.kept, block_size=size),
            FLEX: lambda _, x: _compiled_flex()(x.q, x.k, x.v, **flex),
        }

    def exact_results(self, x: Inputs) -> list[Tensor]:
        """The output, then any gradients, in float64, of the last batch entry's last head."""
        q, k, v = (t[-1, -1:].detach().double().requires_grad_() for t in (x.q, x.k, x.v))
        outs = []
        for first in range(0, q.shape[1], _EXACT_ROWS):
            rows = slice(first, first + _EXACT_ROWS)
            kept = self.kept[-1, -1, rows.start // self.side : rows.stop // self.side]
            visible = kept.repeat_interleave(self.side, 0).repeat_interleave(self.side, 1)
            scores = q[:, rows] * q.shape[-1] ** -0.5 @ k.mT
            out = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
            if x.gradient is not None:
                out.backward(x.gradient[-1, -1:, rows].double())
            outs.append(out.detach())
        return [torch.cat(outs, 1), *(t.grad for t in (q, k, v) if t.grad is not None)]
