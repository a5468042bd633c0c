"""The kernels as PyTorch operators, for compilers, transforms, modes and tensor subclasses.

`_autograd`, `_batching` and `_flops` teach PyTorch more about them.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from . import _formula, _kernels
from ._frameworks import INPUTS, SCALES, Fields

SETTINGS = {
    "scale": "float",
    "softcap": "float",
    "dropout": "float",
    "causal": "int",
    "window_left": "SymInt",
    "window_right": "SymInt",
    "backend": "int",
    "precise": "bool",
    "deterministic": "bool",
    "batch_invariant": "bool",
    "block_rows": "int",
    "block_keys": "int",
}
FIELDS = (*INPUTS, *SETTINGS)
_SCALE_VALUES = ("k_scale_value", "v_scale_value")
# Later arguments come last and have defaults, so that saved programs keep working.
_LATER_FIELDS = (
    *SCALES,
    "tree_mask",
    *_SCALE_VALUES,
    "indices",
    "block_mask",
    "partial_blocks",
    "partial_bits",
    "block_rows",
    "block_keys",
)
_FIRST_FIELDS = tuple(name for name in FIELDS if name not in _LATER_FIELDS)
FORWARD_FIELDS = (*_FIRST_FIELDS, *_LATER_FIELDS)
RESULTS = ("out", "lse", "lse_rest")
CACHE_FIELDS = (
    "k_cache",
    "v_cache",
    "k",
    "v",
    "k_lengths",
    "pages",
    "offsets",
    "cos",
    "sin",
    "q",
    "interleaved",
    "slots",
    "positions",
    *SCALES,
    *_SCALE_VALUES,
)


def _schema(names: tuple[str, ...], default: str = "") -> str:
    types = SETTINGS | dict.fromkeys(_SCALE_VALUES, "float")
    return ", ".join(f"{types.get(name, 'Tensor')}? {name}{default}" for name in names)


_FIELDS_SCHEMA = _schema(FIELDS)

library = torch.library.Library("rapt", "FRAGMENT")


def named(names: tuple[str, ...], values: tuple[Any, ...]) -> Fields:
    """PyTorch leaves out the last arguments if they have their default, which is None."""
    return dict(zip_longest(names, values))


def argument_names(operator: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


def refuse_second_derivative() -> None:
    raise NotImplementedError("ring_attention does not support second derivatives")


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.rapt, name).default
    library.impl(operator, _disable_dynamo(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    return operator


# `inference` is a hint, which autograd and vmap drop wherever a derivative may follow.
attention = _define(
    "attention",
    f"(bool token_major, bool wide, {_schema(_FIRST_FIELDS)}, {_schema(_LATER_FIELDS, '=None')},"
    " *, bool inference=False) -> (Tensor, Tensor, Tensor)",
    lambda token_major, wide, *fields, inference=False: _kernels.forward(
        named(FORWARD_FIELDS, fields), token_major, wide, inference
    ),
    lambda token_major, wide, *fields, inference=False: _kernels.forward_without_data(
        named(FORWARD_FIELDS, fields), token_major, wide, inference
    ),
)

attention_backward = _define(
    "attention_backward",
    f"(bool token_major, Tensor d_out, Tensor? d_lse, bool[] wanted, {_FIELDS_SCHEMA},"
    " Tensor out, Tensor lse, Tensor lse_rest) -> Tensor[]",
    lambda token_major, d_out, d_lse, wanted, *fields: _kernels.backward(
        named(FIELDS + RESULTS, fields), token_major, d_out, d_lse, wanted
    ),
    lambda token_major, d_out, d_lse, wanted, *fields: list(
        _kernels.new_gradients(named(FIELDS + RESULTS, fields), wanted).values()
    ),
)

attention_tangent = _define(
    "attention_tangent",
    f"(bool token_major, Tensor?[] tangents, {_FIELDS_SCHEMA},"
    " Tensor out, Tensor lse, Tensor lse_rest) -> (Tensor, Tensor)",
    lambda token_major, tangents, *fields: _kernels.tangent(
        named(FIELDS + RESULTS, fields), token_major, tangents
    ),
    lambda token_major, tangents, *fields: _kernels.new_tangents(named(FIELDS + RESULTS, fields)),
)

higher_derivative = _define(
    "higher_derivative",
    f"(bool token_major, Tensor?[] directions, bool[] wanted, {_FIELDS_SCHEMA}) -> Tensor[]",
    lambda token_major, directions, wanted, *fields: _formula.derivatives(
        named(FIELDS, fields), token_major, directions, wanted
    ),
    lambda token_major, directions, wanted, *fields: _formula.new_derivatives(
        named(FIELDS, fields), directions, wanted
    ),
)

merge = _define(
    "merge",
    "(Tensor[] outs, Tensor[] lses, bool token_major, bool wide) -> (Tensor, Tensor)",
    _kernels.merge,
    _kernels.new_merged,
)


def _with_empty_for_none(results: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if x is None else x for x in results)


append = torch.library.custom_op(
    "rapt::append",
    lambda token_major, *fields: _with_empty_for_none(
        _kernels.append(named(CACHE_FIELDS, fields), token_major), fields[2]
    ),
    mutates_args=("k_cache", "v_cache"),
    schema="(bool token_major, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v,"
    " Tensor? k_lengths, Tensor? pages, Tensor? offsets, Tensor? cos, Tensor? sin, Tensor? q,"
    " bool interleaved, Tensor? slots=None, Tensor? positions=None,"
    f" {_schema((*SCALES, *_SCALE_VALUES), '=None')}) -> (Tensor, Tensor)",
)
append.register_fake(
    lambda token_major, *fields: _with_empty_for_none(
        _kernels.new_appended(named(CACHE_FIELDS, fields)), fields[2]
    )
)


def forward(fields: Fields, token_major: bool, wide: bool) -> Any:
    """`_kernels.forward`, through its operator."""
    values = [fields.get(name) for name in FORWARD_FIELDS]
    return attention(token_major, wide, *values, inference=True)


def backward(
    fields: Fields, token_major: bool, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]
) -> Any:
    """`_kernels.backward`, through its operator."""
    return attention_backward(token_major, d_out, d_lse, wanted, *map(fields.get, FIELDS + RESULTS))
