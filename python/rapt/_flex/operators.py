"""Both passes of a call with a score or mask function, as PyTorch operators."""

import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .. import _kernels
from .._autograd import _spread
from .._duals import is_differentiated
from .._frameworks import Fields
from .._operators import RESULTS, library
from . import formula, fused, pattern
from .program import SAME_SCORE, Function, on_device

OPTIONS = ("backend", "precise", "deterministic", "batch_invariant")


class Call(NamedTuple):
    """The operators' arguments, with two Functions spread out."""

    q: Tensor
    k: Tensor
    v: Tensor
    score_program: str
    score_tensors: Sequence[Tensor]
    score_integers: Sequence[int]
    score_reals: Sequence[float]
    mask_program: str
    mask_tensors: Sequence[Tensor]
    mask_integers: Sequence[int]
    mask_reals: Sequence[float]
    block_lists: Sequence[Tensor]
    block_size: Sequence[int]
    has_versions: bool
    scale: float
    options: Sequence[int]

    def score(self) -> Function:
        tensors = [on_device(x, self.q.device) for x in self.score_tensors]
        return Function(self.score_program, tensors, self.score_integers, self.score_reals)

    def differentiable(self) -> list[Tensor]:
        return [self.q, self.k, self.v, *self.score_tensors]

    def fields(self) -> Fields:
        function = Function(
            self.mask_program, self.mask_tensors, self.mask_integers, self.mask_reals
        )
        mask = pattern.Mask(function, self.block_lists, self.block_size, self.has_versions)
        fields = {"q": self.q, "k": self.k, "v": self.v, "scale": self.scale}
        options = {name: x for name, x in zip(OPTIONS, self.options, strict=True) if x}
        return fields | options | pattern.fields_of(mask, self.q, self.k)


_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, "
    + "".join(
        f"str {each}_program, Tensor[] {each}_tensors, SymInt[] {each}_integers, "
        f"float[] {each}_reals, "
        for each in ("score", "mask")
    )
    + "Tensor[] block_lists, int[] block_size, bool has_versions, float scale, int[] options"
)


def _forward(with_maxima: bool, *arguments: Any, inference: bool = False) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    fields, score = call.fields(), call.score()
    if not with_maxima:
        if score.program == SAME_SCORE:
            return *_kernels.forward(fields, False, False, inference), call.q.new_empty(0)
        if results := fused.forward(fields, score, inference):
            return *results, call.q.new_empty(0)
    *results_by_formula, maxima = formula.forward(fields, score, inference)
    return *results_by_formula, maxima if with_maxima else call.q.new_empty(0)


def _new_results(
    with_maxima: bool, q: Tensor, k: Tensor, v: Tensor, *_: Any, inference: bool = False
) -> tuple[Tensor, ...]:
    results = _kernels.new_results({"q": q, "v": v}, False, False, inference)
    return *results, torch.empty_like(results[1]) if with_maxima else q.new_empty(0)


def _backward(
    d_out: Tensor, d_lse: Tensor | None, wanted: list[bool], results: list[Tensor], *arguments: Any
) -> list[Tensor]:
    call = Call(*arguments)
    fields, score = call.fields() | dict(zip(RESULTS, results, strict=True)), call.score()
    if score.program == SAME_SCORE and not score.tensors:
        return _kernels.backward(fields, False, d_out, d_lse, [*wanted, False, False])
    found = fused.backward(fields, score, d_out, d_lse, wanted)
    found = found or formula.backward(fields, score, d_out, d_lse, wanted)
    inputs = compress(call.differentiable(), wanted)
    return [_laid_out_as(x, gradient) for x, gradient in zip(inputs, found, strict=True)]


def _laid_out_as(x: Tensor, gradient: Tensor) -> Tensor:
    like = torch.empty_like(x)
    is_same = (like.dtype, like.device, like.stride()) == (
        gradient.dtype,
        gradient.device,
        gradient.stride(),
    )
    return gradient if is_same else like.copy_(gradient)


def _new_gradients(d_out: Any, d_lse: Any, wanted: list[bool], _: Any, *arguments: Any) -> Any:
    return [torch.empty_like(x) for x in compress(Call(*arguments).differentiable(), wanted)]


def _define(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    """A graph's replay could not see that a mask has changed."""
    names = ("pt2_compliant_tag", "cudagraph_unsafe", "needs_fixed_stride_order")
    library.define(
        name + schema, tags=[getattr(torch.Tag, n) for n in names if hasattr(torch.Tag, n)]
    )
    operator = getattr(torch.ops.rapt, name).default
    hidden = _disable_dynamo(kernel)  # whose first call takes seconds to import Dynamo

    def run(*arguments: Any, **hints: bool) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else kernel)(*arguments, **hints)

    library.impl(operator, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    return operator


flex_attention = _define(
    "flex_attention",
    f"(bool with_maxima, {_CALL_SCHEMA}, *, bool inference=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _new_results,
)
flex_attention_backward = _define(
    "flex_attention_backward",
    f"(Tensor d_out, Tensor? d_lse, bool[] wanted, Tensor[] results, {_CALL_SCHEMA}) -> Tensor[]",
    _backward,
    _new_gradients,
)


class _FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, with_maxima: bool, call: Call, *inputs: Tensor) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = flex_attention(with_maxima, *call)
        ctx.save_for_backward(*results[:3], *inputs, *call.mask_tensors, *call.block_lists)
        ctx.call = call._replace(**dict.fromkeys(("q", "k", "v", "score_tensors"), ()))  # type: ignore[arg-type]
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: Any) -> Any:
        out, lse, rest, q, k, v, *others = ctx.saved_tensors
        d_out, wanted = torch.zeros_like(out) if d_out is None else d_out, ctx.needs_input_grad[2:]
        call = ctx.call._replace(q=q, k=k, v=v, score_tensors=others[: len(wanted) - 3])
        found = flex_attention_backward(d_out, d_lse, wanted, [out, lse, rest], *call)
        return None, None, *_spread(found, wanted)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor | None) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(flex_attention_backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("flex_attention has no second derivatives through a score_mod")


def _track_forward(with_maxima: bool, *arguments: Any, inference: bool = False) -> Any:
    call = Call(*arguments)
    if is_differentiated(*call.differentiable()):
        return _FlexAttention.apply(with_maxima, call, *call.differentiable())
    with torch._C._AutoDispatchBelowAutograd():
        return flex_attention(with_maxima, *call, inference=inference)


def _track_backward(*arguments: Any) -> Any:
    inputs = *arguments[:2], *Call(*arguments[4:]).differentiable()
    return list(_NoDerivative.apply(arguments, *inputs))


library.impl(flex_attention, _track_forward, "Autograd")
library.impl(flex_attention_backward, _track_backward, "Autograd")
