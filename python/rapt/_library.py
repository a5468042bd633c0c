"""The C calls that take a layout, with errors that show shapes as the caller passed them."""

import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import _binding

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# An error starts with its argument's name. Masks and biases have their heads first in any layout.
_FOLLOWS_LAYOUT = re.compile(r"([dt]_)?(q|k|v|out)(_cache|_out|s\[\d+\])? ")
_FOUR_ITEMS = re.compile(r"\(([^,()]+), ([^,()]+), ([^,()]+), ([^,()]+)\)")


def _with_errors_in_layout(
    function: Callable[_Arguments, _Result], token_major_at: int
) -> Callable[_Arguments, _Result]:
    """C sees only (batch, heads, length, width) views, and prints those."""
    name = function.__name__  # looked up at each call, so that one wrapper on _binding sees all

    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            result: _Result = getattr(_binding, name)(*arguments, **keywords)
        except ValueError as error:
            if arguments[token_major_at] and _FOLLOWS_LAYOUT.match(str(error)):
                error.args = (_FOUR_ITEMS.sub(r"(\1, \3, \2, \4)", str(error)),)
            raise
        return result

    return call


attention = _with_errors_in_layout(_binding.attention, 1)
attention_backward = _with_errors_in_layout(_binding.attention_backward, 2)
attention_tangent = _with_errors_in_layout(_binding.attention_tangent, 2)
cache_append = _with_errors_in_layout(_binding.cache_append, 1)
explain = _with_errors_in_layout(_binding.explain, 1)
merge = _with_errors_in_layout(_binding.merge, 3)
