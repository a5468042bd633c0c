"""The forward and the backward pass, joined into one differentiable function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ._ffi import Arrays, Settings, call


def wide_dtype(q: Any) -> Any:
    """Not by promotion, which a program may have forbidden."""
    return q.dtype if q.dtype == jnp.float64 else jnp.dtype("float32")


def _type_like(array: Any, **changes: Any) -> Any:
    """It varies over the same axes of a shard_map as the array does."""
    return jax.typeof(array).update(weak_type=False, **changes)


def _forward(inputs: Arrays, settings: Settings, names: tuple[str, ...]) -> Arrays:
    q = inputs["q"]
    out = _type_like(q, shape=(*q.shape[:-1], inputs["v"].shape[-1]))
    lse = _type_like(q.sum(-1).mT, dtype=jnp.dtype("float32"))
    return call(inputs, {name: out if name == "out" else lse for name in names}, len(q), settings)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(inputs: Arrays, settings: Settings, names: tuple[str, ...]) -> Arrays:
    return _forward(inputs, settings, names)


def _forward_and_save(primals: Arrays, settings: Settings, names: tuple[str, ...]) -> Any:
    inputs = {name: primal.value for name, primal in primals.items()}
    results = _forward(inputs, settings, ("out", "lse", "lse_rest"))
    # Only these get a gradient: a bias's is costly, and most biases are constants.
    wanted = {
        name: None
        for name in ("q", "k", "v", "bias")
        if name in primals and primals[name].perturbed
    }
    return {name: results[name] for name in names}, (inputs, results, wanted)


def _backward(settings: Settings, names: tuple[str, ...], saved: Any, given: Arrays) -> Any:
    inputs, results, wanted = saved
    q, d_out, gradients = inputs["q"], given["out"], dict.fromkeys(inputs)
    if wanted and not isinstance(d_out, jax.custom_derivatives.SymbolicZero):
        types = {
            f"d_{name}": _type_like(
                inputs[name], dtype=wide_dtype(q) if name == "bias" else q.dtype
            )
            for name in wanted
        }
        found = call(inputs | results | {"d_out": d_out}, types, len(q), settings)
        gradients |= {name: found[f"d_{name}"].astype(inputs[name].dtype) for name in wanted}
    return (gradients,)


_attend.defvjp(_forward_and_save, _backward, symbolic_zeros=True)


def _varying_axes(array: Any) -> frozenset[Any]:
    kind: Any = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _vary_alike(inputs: Arrays) -> Arrays:
    """Under shard_map, this is what sums the gradient of an input that the shards share."""
    axes = frozenset().union(*map(_varying_axes, inputs.values()))
    lax: Any = jax.lax
    vary = partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary
    return {name: vary(x, tuple(axes - _varying_axes(x))) for name, x in inputs.items()}


def attend(inputs: Arrays, settings: Settings, with_lse: bool) -> tuple[Any, Any]:
    """The output, and None or the LSE, which has no gradient."""
    results = _attend(_vary_alike(inputs), settings, ("out", "lse") if with_lse else ("out",))
    return results["out"], jax.lax.stop_gradient(results.get("lse"))
