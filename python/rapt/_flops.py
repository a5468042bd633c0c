"""What `FlopCounterMode` counts. As for PyTorch's own attention, hidden scores count too."""

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ._frameworks import Fields, lse_shape
from ._operators import FIELDS, FORWARD_FIELDS, RESULTS, named

_FORWARD, _BACKWARD = torch.ops.rapt.attention, torch.ops.rapt.attention_backward
_TANGENT = torch.ops.rapt.attention_tangent


def _lengths(offsets: Any, whole: int) -> Any:
    """Each sequence's length, or the whole one where there are no offsets to read."""
    readable = type(offsets) is torch.Tensor and not offsets.is_meta
    return torch.tensor(offsets.tolist(), device="cpu").diff() if readable else whole


def _scores(fields: Fields, token_major: bool) -> Any:
    batch, heads, queries = lse_shape(fields["q"], token_major)
    keys = lse_shape(fields["k"], token_major)[2]
    if fields["pages"] is not None:
        keys *= fields["pages"].shape[1]
    pairs = _lengths(fields["q_offsets"], queries) * _lengths(fields["k_offsets"], keys)
    if fields.get("indices") is not None:
        pairs = queries * fields["indices"].shape[3]
    return heads * (int(pairs.sum()) if isinstance(pairs, torch.Tensor) else batch * pairs)


def _count_forward(token_major: bool, wide: bool, *values: Any, **_: Any) -> Any:
    fields = named(FORWARD_FIELDS, values)
    return 2 * _scores(fields, token_major) * (fields["q"].shape[3] + fields["v"].shape[3])


def _count_derivatives(token_major: bool, *values: Any, **_: Any) -> Any:
    """Five products in either mode: the scores again, and two for each of the forward pass's."""
    fields = named(FIELDS, values[-len(FIELDS + RESULTS) : -len(RESULTS)])
    return 2 * _scores(fields, token_major) * (3 * fields["q"].shape[3] + 2 * fields["v"].shape[3])


register_flop_formula(_FORWARD, get_raw=True)(_count_forward)
register_flop_formula([_BACKWARD, _TANGENT], get_raw=True)(_count_derivatives)


def inform_counters() -> None:
    """A counter copies the formulas when it is made, which may be before rapt's first call."""
    for mode in _get_current_dispatch_mode_stack():
        if (known := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            for operator in (_FORWARD, _BACKWARD, _TANGENT):
                known.setdefault(operator, flop_registry[operator])
