"""The operators' derivatives.

`torch.library.register_autograd` fails under torch.func, and drops forward mode's tangents without
a word. So these are registered as PyTorch's own are: each transform's level runs them in turn.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _duals, _operators, _pages
from ._formula import SLOTS
from ._frameworks import INPUTS, SCALES, Fields
from ._kernels import DIFFERENTIABLE
from ._operators import FIELDS, RESULTS, SETTINGS, named
from ._seed import forbid_second_draw

TRACKABLE = (*DIFFERENTIABLE, "alibi", *SCALES)
_SAVED = tuple(name for name in INPUTS if name != "seed_offset")
# Checkpointing may keep the output and yet draw another seed, so that is no saved tensor.
_KEPT = ("seed_offset", *SETTINGS)
_SAVED_FOR_TANGENTS = (*_SAVED, "tree_mask", "indices")


def direct_apply(function: Any) -> Any:
    """Function.apply without its slow handling of torch.func transforms."""
    return super(torch.autograd.Function, function).apply


def refuse_tangent(name: str) -> NoReturn:
    raise NotImplementedError(f"{name} may carry a forward-mode tangent; rapt takes none for it")


def refuse_missing_derivatives(
    fields: Fields, tracked: Sequence[str], need: str = "requires a gradient"
) -> None:
    """`tracked` names those of TRACKABLE that have this need."""
    for name in tracked:
        if name not in DIFFERENTIABLE:
            what = "the slopes" if name == "alibi" else "a cache's scales"
            raise NotImplementedError(f"{name} {need}; rapt has none for {what}")
    for name in ("tree_mask", "indices"):
        if tracked and fields.get(name) is not None:
            raise NotImplementedError(
                f"{name} is given, and {tracked[0]} {need}; expected a mask instead"
            )
    if tracked and fields["k"].dtype == torch.float8_e4m3fn:
        raise NotImplementedError(
            f"k has dtype float8_e4m3fn, and {tracked[0]} {need}; "
            "rapt has none through an FP8 cache"
        )


@contextmanager
def _primals(saved: Iterable[Tensor | None]) -> Iterator[list[Any]]:
    """A Function's `jvp` turns forward mode off, which would drop an outer `jvp`'s tangents."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in saved]


def _keep_settings(ctx: Any, fields: Fields, token_major: bool) -> None:
    ctx.kept, ctx.token_major = {name: fields.get(name) for name in _KEPT}, token_major
    ctx.set_materialize_grads(False)


def save_call(ctx: Any, fields: Fields, token_major: bool, results: Sequence[Tensor]) -> None:
    if fields.get("pages") is not None:
        places = _pages.places_of(fields["pages"], fields["k"])
        ctx.pool_shapes = {name: fields[name].shape for name in ("k", "v")}
        with torch.enable_grad():  # second derivatives reach the pools through these copies
            copies = {name: _pages.gather(fields[name], places, token_major) for name in ("k", "v")}
        fields = {**fields, **copies, "pages": places}
    ctx.save_for_backward(*map(fields.get, _SAVED), *results)
    ctx.mark_non_differentiable(results[2])
    _keep_settings(ctx, fields, token_major)


def differentiate(
    ctx: Any,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    wanted: list[bool],
    backward: Callable[..., list[Tensor]],
) -> Iterable[Tensor | None]:
    """The gradients of a saved call's DIFFERENTIABLE inputs."""
    fields = named(_SAVED + RESULTS, ctx.saved_tensors) | ctx.kept
    if fields["seed_offset"] is not None:
        forbid_second_draw(fields["seed_offset"])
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
    return map(gradients.get, DIFFERENTIABLE)


class _Attention(_SingleLevelFunction):
    @staticmethod
    def inputs(call: Fields) -> list[Any]:
        return [call[name] for name in TRACKABLE]

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], call: Fields, *_: Tensor | None) -> Any:
        tracked = list(compress(TRACKABLE, ctx.needs_input_grad[2:]))
        refuse_missing_derivatives(call, tracked)
        results = run()
        if tracked:
            save_call(ctx, call, call["token_major"], results)
        else:  # only a tangent can be asked for
            ctx.mark_non_differentiable(results[2])
            _keep_settings(ctx, call, call["token_major"])
        ctx.save_for_forward(*map(call.get, _SAVED_FOR_TANGENTS), *results)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> Any:
        wanted = list(ctx.needs_input_grad[2 : 2 + len(DIFFERENTIABLE)])
        found = differentiate(ctx, d_out, d_lse, wanted, _operators.backward)
        return None, None, *found, *[None] * (len(TRACKABLE) - len(DIFFERENTIABLE))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        given = {n: x for n, x in zip(TRACKABLE, tangents[2:], strict=True) if x is not None}
        with _primals(ctx.saved_tensors) as saved:
            fields = named(_SAVED_FOR_TANGENTS + RESULTS, tuple(saved)) | ctx.kept
            refuse_missing_derivatives(fields, list(given), "requires a forward-mode derivative")
            if fields["pages"] is not None:
                places = _pages.places_of(fields.pop("pages"), fields["k"])
                for pools in (fields, given):
                    for name in pools.keys() & {"k", "v"}:
                        pools[name] = _pages.gather(pools[name], places, ctx.token_major)
            found = _operators.attention_tangent(
                ctx.token_major,
                list(map(given.get, DIFFERENTIABLE)),
                *map(fields.get, FIELDS + RESULTS),
            )
            return *found, None


def _spread(values: Iterable[Any], places: Iterable[bool]) -> list[Any]:
    """The inverse of `compress`, with None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if is_taken else None for is_taken in places]


def _next_derivative(
    ctx: Any, saved: Sequence[Any], directions: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    if all(x is None for x in directions):
        return [None] * sum(wanted)
    fields = named(_SAVED, tuple(saved[: len(_SAVED)])) | ctx.kept
    found: list[Tensor] = _operators.higher_derivative(
        ctx.token_major,
        [*saved[len(_SAVED) :], *directions],
        [*wanted, *[False] * len(directions)],
        *map(fields.get, FIELDS),
    )
    return found


class _Gradients(_SingleLevelFunction):
    """Its inputs are the slots of `_formula`. A Hessian is symmetric, so both modes are alike."""

    @staticmethod
    def inputs(call: Fields) -> list[Any]:
        directions = call.get("directions") or (call["d_out"], call["d_lse"])
        return [*map(call.get, DIFFERENTIABLE), *directions]

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], call: Fields, *slots: Tensor | None) -> Any:
        results = run()
        saved = *map(call.get, _SAVED), *slots[len(DIFFERENTIABLE) :]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        _keep_settings(ctx, call, call["token_major"])
        ctx.wanted = [*call["wanted"], *[False] * (len(slots) - len(call["wanted"]))]
        ctx.dtypes = [x.dtype for x in results]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        needed = ctx.needs_input_grad[2:]
        found = _next_derivative(ctx, ctx.saved_tensors, _spread(directions, ctx.wanted), needed)
        return None, None, *_spread(found, needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with _primals(ctx.saved_tensors) as saved:
            found = _next_derivative(ctx, saved, tangents[2:], ctx.wanted)
            return tuple(x.to(dtype) for x, dtype in zip(found, ctx.dtypes, strict=True))


class _Tangents(_Gradients):
    """Gradients are linear in d_out and d_lse, and their derivative in those is the tangent."""

    @staticmethod
    def inputs(call: Fields) -> list[Any]:
        d_out, d_lse = call["out"].detach(), call["lse_rest"].detach()  # any values will do
        return [*map(call.get, DIFFERENTIABLE), d_out, d_lse, *call["tangents"], None, None]

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], call: Fields, *slots: Tensor | None) -> Any:
        wanted = [name not in DIFFERENTIABLE for name in SLOTS]
        return _Gradients.forward(ctx, run, call | {"wanted": wanted}, *slots)


def _heads_first(token_major: bool, x: Tensor) -> Tensor:
    return x.transpose(1, 2) if token_major else x


class _Merge(_SingleLevelFunction):
    @staticmethod
    def inputs(call: Fields) -> list[Any]:
        return [*call["outs"], *call["lses"]]

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], call: Fields, *parts: Tensor) -> Any:
        results = run()
        ctx.save_for_backward(*results, *parts)
        ctx.save_for_forward(*parts)
        ctx.dtype = results[0].dtype
        ctx.token_major = call["token_major"]
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        """With share = exp(part_lse - lse), a part gets share times these two gradients."""
        heads_first = partial(_heads_first, ctx.token_major)
        out, lse, *parts = ctx.saved_tensors
        d_outs, d_lses, count = [], [], len(parts) // 2
        wide = torch.promote_types(out.dtype, torch.float32)
        for part, part_lse in zip(parts[:count], parts[count:], strict=True):
            ignored = part_lse.isinf()
            share = (part_lse - lse).masked_fill(ignored, -torch.inf).exp()
            d_outs.append(heads_first(heads_first(d_out) * share[..., None]).to(part.dtype))
            gain = heads_first((part.to(wide) - out) * d_out).sum(-1) + d_lse
            d_lses.append((share * gain).masked_fill(ignored, 0).float())
        return None, None, *d_outs, *d_lses

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with _primals(ctx.saved_tensors) as parts:
            count = len(parts) // 2
            lses, t_lses = torch.stack(parts[count:]), torch.stack(tangents[2 + count :])
            ignored = lses.isinf()
            lses = lses.masked_fill(ignored, torch.finfo(lses.dtype).min)
            shares, t_lses = lses.softmax(0).masked_fill(ignored, 0), t_lses.masked_fill(ignored, 0)
            t_lse = (shares * t_lses).sum(0)
            t_out: Any = 0
            for i in range(count):
                part, t_part = (
                    _heads_first(ctx.token_major, x).masked_fill(ignored[i, ..., None], 0)
                    for x in (parts[i], tangents[2 + i])
                )
                t_share = shares[i] * (t_lses[i] - t_lse)
                t_out = t_out + shares[i, ..., None] * t_part + t_share[..., None] * part
            return _heads_first(ctx.token_major, t_out).to(ctx.dtype), t_lse


def _register(operator: Any, single_level: Any) -> None:
    names = _operators.argument_names(operator)
    ordinary: Any = type(single_level.__name__, (single_level, torch.autograd.Function), {})

    def kernel(keys: Any, *arguments: Any, **untracked_hints: bool) -> Any:
        def run(**hints: bool) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                below = keys & torch._C._after_autograd_keyset
                return operator.redispatch(below, *arguments, **hints)

        tracks, tracks_forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def run_outer_levels() -> Any:  # a Function turns off both modes, which they need
            with torch.set_grad_enabled(tracks), forward_ad._set_fwd_grad_enabled(tracks_forward):
                return run()

        call = named(names, arguments)
        inputs = single_level.inputs(call)
        if torch._C._are_functorch_transforms_active():
            with enable_single_level_autograd_function():
                return single_level.apply(run_outer_levels, call, *inputs)
        is_tracked = tracks and any(x is not None and x.requires_grad for x in inputs)
        if _duals.is_in_forward_mode(*inputs) or is_tracked:
            return ordinary.apply(run, call, *inputs)
        return run(**untracked_hints)

    _operators.library.impl(operator, kernel, "Autograd", with_keyset=True)


_register(_operators.attention, _Attention)
_register(_operators.attention_backward, _Gradients)
_register(_operators.attention_tangent, _Tangents)
_register(_operators.higher_derivative, _Gradients)
_register(_operators.merge, _Merge)
