"""The kernels as differentiable PyTorch operators, for torch.compile and tensor subclasses."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from . import _kernels, _pages
from ._frameworks import INPUTS, Fields
from ._kernels import DIFFERENTIABLE
from ._seed import forbid_second_draw

_SETTINGS = {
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
}
FIELDS = (*INPUTS, *_SETTINGS)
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
)

_FIELDS_SCHEMA = ", ".join(f"{_SETTINGS.get(name, 'Tensor')}? {name}" for name in FIELDS)
_WITH_RESULTS_SCHEMA = f"{_FIELDS_SCHEMA}, Tensor out, Tensor lse, Tensor lse_rest"


def named(names: tuple[str, ...], values: tuple[Any, ...]) -> Fields:
    return dict(zip(names, values, strict=True))


def refuse_second_derivative(*_: Any) -> Any:
    raise NotImplementedError("rapt does not support second derivatives")


attention = custom_op(
    "rapt::attention",
    lambda token_major, wide, *fields: _kernels.forward(named(FIELDS, fields), token_major, wide),
    mutates_args=(),
    schema=f"(bool token_major, bool wide, {_FIELDS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(
    lambda token_major, wide, *fields: _kernels.new_results(
        named(FIELDS, fields), token_major, wide
    )
)

attention_backward = custom_op(
    "rapt::attention_backward",
    lambda token_major, d_out, d_lse, wanted, *fields: _kernels.backward(
        named(FIELDS + RESULTS, fields), token_major, d_out, d_lse, wanted
    ),
    mutates_args=(),
    schema="(bool token_major, Tensor d_out, Tensor? d_lse, bool[] wanted,"
    f" {_WITH_RESULTS_SCHEMA}) -> Tensor[]",
)
attention_backward.register_fake(
    lambda token_major, d_out, d_lse, wanted, *fields: list(
        _kernels.new_gradients(named(FIELDS + RESULTS, fields), wanted).values()
    )
)
attention_backward.register_autograd(refuse_second_derivative)


def save_call(ctx: Any, fields: Fields, token_major: bool, results: tuple[Tensor, ...]) -> None:
    if fields.get("pages") is not None:
        places = _pages.places_of(fields["pages"], fields["k"])
        ctx.pool_shapes = {name: fields[name].shape for name in ("k", "v")}
        copies = {name: _pages.gather(fields[name], places, token_major) for name in ("k", "v")}
        fields = {**fields, **copies, "pages": places}
    ctx.save_for_backward(*map(fields.get, INPUTS), *results)
    ctx.settings = {name: fields.get(name) for name in _SETTINGS}
    ctx.token_major = token_major
    ctx.mark_non_differentiable(results[2])
    ctx.set_materialize_grads(False)


def saved_call(ctx: Any) -> Fields:
    fields: Fields = named(INPUTS + RESULTS, ctx.saved_tensors) | ctx.settings
    if fields["seed_offset"] is not None:
        forbid_second_draw(fields["seed_offset"])
    return fields


def forward(fields: Fields, token_major: bool, wide: bool) -> Any:
    """`_kernels.forward`, through its operator."""
    return attention(token_major, wide, *[fields.get(name) for name in FIELDS])


def backward(
    fields: Fields, token_major: bool, d_out: Tensor, d_lse: Tensor | None, wanted: list[bool]
) -> Any:
    """`_kernels.backward`, through its operator."""
    return attention_backward(token_major, d_out, d_lse, wanted, *map(fields.get, FIELDS + RESULTS))


def differentiate(
    ctx: Any,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    wanted: list[bool],
    backward: Callable[..., list[Tensor]],
) -> Fields:
    """The gradients of a saved call that are wanted, by the names of their inputs."""
    fields = saved_call(ctx)
    if d_out is None:
        d_out = torch.zeros_like(fields["out"])
    places, fields["pages"] = fields["pages"], None
    found = backward(fields, ctx.token_major, d_out, d_lse, wanted)
    gradients = dict(zip(compress(DIFFERENTIABLE, wanted), found, strict=True))
    for name in ("k", "v"):
        if places is not None and name in gradients:
            gradients[name] = _pages.sum_into_pool(
                gradients[name], places, ctx.pool_shapes[name], ctx.token_major
            )
    return gradients


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_call(ctx, named(FIELDS, inputs[2:]), inputs[0], output)


def _differentiate_attention(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
    needed = named(FIELDS, ctx.needs_input_grad[2:])
    wanted = [needed[name] for name in DIFFERENTIABLE]
    return None, None, *map(differentiate(ctx, d_out, d_lse, wanted, backward).get, FIELDS)


attention.register_autograd(_differentiate_attention, setup_context=_save_attention)

merge = custom_op("rapt::merge", _kernels.merge, mutates_args=())
merge.register_fake(_kernels.new_merged)


def _save_merge(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[0], *inputs[1])
    ctx.token_major = inputs[2]


def _differentiate_merge(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
    """With share = exp(part_lse - lse), a part gets share times these two gradients."""

    def heads_first(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if ctx.token_major else x

    out, lse, *parts = ctx.saved_tensors
    d_outs, d_lses, count = [], [], len(parts) // 2
    wide = torch.promote_types(out.dtype, torch.float32)
    for part, part_lse in zip(parts[:count], parts[count:], strict=True):
        ignored = part_lse.isinf()
        share = (part_lse - lse).masked_fill(ignored, -torch.inf).exp()
        d_outs.append(heads_first(heads_first(d_out) * share[..., None]).to(part.dtype))
        gain = heads_first((part.to(wide) - out) * d_out).sum(-1) + d_lse
        d_lses.append((share * gain).masked_fill(ignored, 0).float())
    return d_outs, d_lses, None, None


merge.register_autograd(_differentiate_merge, setup_context=_save_merge)

append = custom_op(
    "rapt::append",
    lambda token_major, *fields: _kernels.append(named(CACHE_FIELDS, fields), token_major),
    mutates_args=("k_cache", "v_cache"),
    schema="(bool token_major, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v,"
    " Tensor k_lengths, Tensor? pages, Tensor? offsets, Tensor? cos, Tensor? sin, Tensor? q,"
    " bool interleaved) -> (Tensor, Tensor)",
)
append.register_fake(
    lambda token_major, *fields: _kernels.new_appended(named(CACHE_FIELDS, fields))
)
