"""Joins attention results."""

from collections.abc import Sequence
from typing import Literal

from ._attention import check_rank, is_token_major
from ._dispatch import framework_of
from ._frameworks import MAX_MERGE_PARTS, Array


def merge(
    outs: Sequence[Array], lses: Sequence[Array], *, layout: Literal["bhld", "blhd"] = "bhld"
) -> tuple[Array, Array]:
    """Join the results of the same queries over disjoint sets of keys. Returns (out, lse).

    Parts may differ in dtype, and the result has the last one's. It is differentiable with PyTorch.
    A row whose LSE is -inf, or flash-attn's +inf, saw no key and is ignored.
    """
    if not len(outs) or len(outs) != len(lses):
        raise ValueError(
            f"there are {len(outs)} outs and {len(lses)} lses; expected as many of each, and some"
        )
    token_major, outs, lses = is_token_major(layout), list(outs), list(lses)
    framework = framework_of(outs[0], "outs[0]")
    for i, out in enumerate(outs):
        check_rank(f"outs[{i}]", out)
    while len(outs) > MAX_MERGE_PARTS:
        out, lse = framework.merge(
            outs[:MAX_MERGE_PARTS], lses[:MAX_MERGE_PARTS], token_major, True
        )
        outs, lses = [out, *outs[MAX_MERGE_PARTS:]], [lse, *lses[MAX_MERGE_PARTS:]]
    return framework.merge(outs, lses, token_major, False)
