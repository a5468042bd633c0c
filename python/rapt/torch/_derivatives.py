"""Attention with the derivatives that PyTorch has and the kernels lack.

The kernels compute the output and an ordinary gradient. Batched gradients and second derivatives
come from the formula in PyTorch's operators, and only when they are asked for.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _operators, _tensors
from .._frameworks import Fields
from .._kernels import DIFFERENTIABLE
from .._tensors import is_tracked
from ._weights import attention_weights

_Tensors = Sequence[Any]  # with None for those that are absent


def _kept_weights(fields: Fields) -> Tensor:
    """Which weights the kernels' dropout keeps.

    With equal scores and values of 1, a bias has the gradient (kept / (1 - p) - out) / keys.
    """
    q, k = (x.new_ones((*x.shape[:3], 1), dtype=torch.float32) for x in (fields["q"], fields["k"]))
    bias = q.new_zeros(*q.shape[:3], k.shape[2])
    call = {"q": q, "k": k, "v": k, "bias": bias}
    call |= {name: fields[name] for name in ("dropout", "seed_offset")}
    call |= _operators.named(_operators.RESULTS, _tensors.forward(call, False, False))
    wanted = [name == "bias" for name in DIFFERENTIABLE]
    (d_bias,) = _tensors.backward(call, False, q, None, wanted)
    kept: Tensor = d_bias * k.shape[2] + call["out"] > 0.5
    return kept


def _formula(fields: Fields, *inputs: Any) -> _Tensors:
    q, k, v, bias, _ = inputs
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    weights = attention_weights(q, k, fields | {"bias": bias})
    if rate := fields["dropout"]:
        weights = weights * _kept_weights(fields) * (1 / (1 - rate) if rate < 1 else 0)
    return [(weights @ v.to(weights.dtype)).to(q.dtype)]


def _pull_back(
    function: Callable[..., _Tensors], inputs: _Tensors, directions: _Tensors
) -> _Tensors:
    """The gradient of each input that needs one. It is differentiable if gradients are on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep inputs apart that are the same tensor, or were computed from each other.
        inputs = [x.view_as(x) if is_tracked(x) else x for x in inputs]
        outputs = function(*inputs)
        used = [i for i, x in enumerate(outputs) if is_tracked(x) and directions[i] is not None]
        found = torch.autograd.grad(
            [outputs[i] for i in used],
            list(filter(is_tracked, inputs)),
            [directions[i] for i in used],
            create_graph=create_graph,
            allow_unused=True,
        )
        remaining = iter(found)
        return [next(remaining) if is_tracked(x) else None for x in inputs]


def _formula_gradients(fields: Fields, d_out: Tensor, *inputs: Any) -> _Tensors:
    return _pull_back(partial(_formula, fields), inputs, [d_out])


def _kernel_gradients(fields: Fields, d_out: Tensor, wanted: list[bool]) -> _Tensors:
    found = iter(_tensors.backward(fields, False, d_out, None, wanted))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fields: Fields, d_out: Tensor, *inputs: Any) -> Any:
        ctx.save_for_backward(d_out, *inputs)
        ctx.fields = fields
        ctx.set_materialize_grads(False)
        return _kernel_gradients(fields, d_out, list(ctx.needs_input_grad[2:]))

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        gradients = partial(_formula_gradients, ctx.fields)
        return None, *_pull_back(gradients, ctx.saved_tensors, directions)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fields: Fields, *_: Tensor | None) -> Any:
        results = _tensors.forward(fields, False, False)
        _operators.save_call(ctx, fields, False, results)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, *_: Any) -> Any:
        if d_out is None:
            return None, *(None for _ in DIFFERENTIABLE)
        fields = _operators.saved_call(ctx)
        inputs = [fields[name] for name in DIFFERENTIABLE]
        if _tensors.is_transforming() or torch._C._functorch.is_legacy_batchedtensor(d_out):
            return None, *_formula_gradients(fields, d_out, *inputs)
        if torch.is_grad_enabled():
            return None, *_Gradients.apply(fields, d_out, *inputs)
        return None, *_kernel_gradients(fields, d_out, list(ctx.needs_input_grad[1:]))


_apply_attention = _tensors.direct_apply(_Attention)


def attend_with_all_derivatives(fields: Fields) -> Tensor:
    """Takes the fields that PyTorch's function can give, outside torch.func transforms."""
    inputs = [fields.get(name) for name in DIFFERENTIABLE]
    if torch.compiler.is_compiling() or not any(map(is_tracked, inputs)):
        return _tensors.attend(fields, False, False)[0]
    out: Tensor = _apply_attention(_tensors.completed(fields), *inputs)[0]
    return out
