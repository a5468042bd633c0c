"""The kernels as differentiable PyTorch operators, for torch.compile and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from . import _kernels
from ._frameworks import INPUTS, Fields
from ._kernels import DIFFERENTIABLE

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
    ctx.save_for_backward(*map(fields.get, INPUTS), *results)
    ctx.settings = {name: fields.get(name) for name in _SETTINGS}
    ctx.token_major = token_major
    ctx.mark_non_differentiable(results[2])
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, wanted: list[bool], direct: bool
) -> list[Tensor | None]:
    """The gradients of DIFFERENTIABLE. Unless `direct`, they come through the operator."""
    fields = named(INPUTS + RESULTS, ctx.saved_tensors) | ctx.settings
    if d_out is None:
        d_out = torch.zeros_like(fields["out"])
    if direct:
        found = _kernels.backward(fields, ctx.token_major, d_out, d_lse, wanted)
    else:
        found = attention_backward(
            ctx.token_major, d_out, d_lse, wanted, *(fields[name] for name in FIELDS + RESULTS)
        )
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_call(ctx, named(FIELDS, inputs[2:]), inputs[0], output)


def _differentiate_attention(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
    needed = named(FIELDS, ctx.needs_input_grad[2:])
    gradients = differentiate(ctx, d_out, d_lse, [needed[name] for name in DIFFERENTIABLE], False)
    return None, None, *map(named(DIFFERENTIABLE, tuple(gradients)).get, FIELDS)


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
        ignored = part_lse == -torch.inf
        share = (part_lse - lse).exp().masked_fill(ignored, 0)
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
