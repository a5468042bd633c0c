"""Explains a PyTorch call that needs gradients."""

from textwrap import indent

import torch

from . import _kernels, _library, _pages
from ._binding import UnsupportedError
from ._frameworks import Fields
from ._operators import RESULTS, named


def _explain_backward(fields: Fields, token_major: bool, wanted: list[bool]) -> str:
    if "pages" in fields:
        places = _pages.places_of(fields["pages"], fields["k"])
        copies = {name: _pages.gather(fields[name], places, token_major) for name in ("k", "v")}
        fields = {**fields, **copies, "pages": None}
    given = _kernels.backward_inputs(fields, d_out=fields["out"], d_lse=None)
    gradients = _kernels.new_gradients(fields, wanted)
    try:
        return _library.explain(fields, token_major, given | gradients)[3]
    except UnsupportedError as refusal:  # the forward call would still run
        return str(refusal)


@torch.no_grad()
def explain_both_passes(
    fields: Fields, token_major: bool, wanted: list[bool]
) -> tuple[str, str, int, str]:
    """The forward call's explanation, whose text goes on with the backward pass's."""
    fields = fields | named(RESULTS, _kernels.new_results(fields, token_major, wide=False))
    backend, kernel, workspace_bytes, text = _library.explain(fields, token_major)
    backward = indent(_explain_backward(fields, token_major, wanted), "  ")
    return backend, kernel, workspace_bytes, f"{text}backward pass:\n{backward}"
