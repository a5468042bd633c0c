"""Translates the conventions of `jax.nn.dot_product_attention`, and Flax's."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from .._options import with_current_options
from ._ffi import Settings
from ._gradients import attend, wide_dtype

_TOP_LEFT = 1
_Window = tuple[int, int]


def _number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; expected a number that is known while tracing")
    return float(value)


def _with_one_batch(name: str, array: Any, batches: tuple[int, ...]) -> Any:
    """Gives an array rank 4. Flax may have several batch dimensions, and JAX none."""
    if array.ndim > len(batches) + 3:
        raise ValueError(f"{name} has rank {array.ndim}; expected at most {len(batches) + 3}")
    array = jax.lax.broadcast_to_rank(array, len(batches) + 3)
    own = array.shape[:-3]
    if len(batches) > 1 and own != batches and math.prod(own) != 1:
        array = jnp.broadcast_to(array, (*batches, *array.shape[-3:]))
    return jax.lax.collapse(array, 0, len(batches))


def _like_query(name: str, given: Any, q: Any, batches: tuple[int, ...]) -> Any:
    array = _with_one_batch(name, given, batches)
    if len(array) != len(q) or array.dtype != q.dtype:
        raise ValueError(f"{name} is {jax.typeof(given)}; expected the query's batch and dtype")
    return array


def _as_bias(given: ArrayLike, q: Any) -> Any:
    bias = jnp.asarray(given)
    return bias if bias.dtype == q.dtype else bias.astype(wide_dtype(q))


def _as_mask(given: ArrayLike) -> Any:
    mask = jnp.asarray(given)
    if mask.dtype != bool:
        raise ValueError(f"mask has dtype {mask.dtype}; expected bool")
    return mask


def _lengths(name: str, lengths: Any, batch: int) -> Any:
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    if lengths.shape != (batch,) or lengths.dtype != jnp.int32:
        raise ValueError(f"{name} is {jax.typeof(lengths)}; expected int32[{batch}]")
    return lengths


def _sides(size: Any) -> _Window:
    sides = size if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size is {size!r}; expected an integer, or (left, right)")
    return operator.index(sides[0]), operator.index(sides[1])


def _both(mask: Any, other: Any) -> Any:
    return other if mask is None else mask & other


@partial(jax.jit, static_argnames=("causal", "window", "settings", "with_lse"))
def _attention(
    arrays: dict[str, Any], causal: bool, window: _Window | None, settings: Settings, with_lse: bool
) -> tuple[Any, Any]:
    q, k = arrays["q"], arrays["k"]
    queries, keys, fields = q.shape[1], k.shape[1], dict(settings)
    mask, q_lengths, k_lengths = (arrays.pop(name) for name in ("mask", "q_lengths", "k_lengths"))
    rows, columns = jnp.arange(queries).reshape(1, 1, -1, 1), jnp.arange(keys).reshape(1, 1, 1, -1)

    if window is not None:
        left, right = window
        causal, right = (True, min(right, 0)) if causal or right == 0 else (False, right)
        # Unless it is causal, rapt aligns a window to a sequence's last key, and JAX to its first.
        shift = 0 if causal else keys - queries
        if left + shift < 0 or right - shift < 0:
            mask = _both(mask, (columns >= rows - left) & (columns <= rows + right))
        else:
            fields |= {"window_left": left + shift, "window_right": right - shift}
            if k_lengths is not None and not causal:
                mask, k_lengths = _both(mask, columns < k_lengths.reshape(-1, 1, 1, 1)), None
    if causal:
        fields["causal"] = _TOP_LEFT
    if k_lengths is not None:
        arrays["k_lengths"] = k_lengths.clip(0, keys)
    is_query = None if q_lengths is None else rows < q_lengths.reshape(-1, 1, 1, 1)
    if mask is None:  # joined with another, it might become quadratic
        mask, is_query = is_query, None

    inputs = {name: x for name, x in (arrays | {"mask": mask}).items() if x is not None}
    out, lse = attend(inputs, tuple(fields.items()), with_lse)
    if is_query is not None:
        out = jnp.where(is_query.swapaxes(1, 2), out, 0)
        lse = jnp.where(is_query[..., 0], lse, -jnp.inf) if with_lse else None
    return out, lse.mT.astype(q.dtype) if with_lse else None


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | _Window | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    # Flax's. Its linen layers drop a keyword that a function does not name, even dropout's.
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool | None = None,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """`jax.nn.dot_product_attention`, which also serves as a Flax layer's `attention_fn`.

    Arrays are (batch, length, heads, width), and diagonals are aligned to the top left. A query
    that sees no key gets zeros. `implementation` and `precision` are ignored: sums are in fp32.

    Returns:
        The output; with `return_residual`, also the log-sum-exp, as (batch, length, heads).
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; expected None, 'xla' or 'cudnn'")
    for name, given in (
        ("module", module),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if given is not None:
            raise ValueError(f"{name} is given; expected None, as rapt never holds the weights")

    shape = jnp.shape(query)
    batches = shape[:-3] or (1,)
    if deterministic is not None:  # the caller is Flax, which promotes, and has masks of floats
        dtype = dtype or jnp.result_type(query, key, value)
        mask = None if mask is None else jnp.asarray(mask, bool)
    q = _with_one_batch("query", jnp.asarray(query, dtype), batches)
    if not jnp.issubdtype(q.dtype, jnp.floating) or q.dtype.itemsize < 2:
        raise ValueError(f"query has dtype {q.dtype}; expected a float of 16 bits or more")
    arrays = {
        "q": q,
        "k": _like_query("key", jnp.asarray(key, dtype), q, batches),
        "v": _like_query("value", jnp.asarray(value, dtype), q, batches),
        "bias": None if bias is None else _with_one_batch("bias", _as_bias(bias, q), batches),
        "mask": None if mask is None else _with_one_batch("mask", _as_mask(mask), batches),
        "q_lengths": _lengths("query_seq_lengths", query_seq_lengths, len(q)),
        "k_lengths": _lengths("key_value_seq_lengths", key_value_seq_lengths, len(q)),
    }

    fields = {} if scale is None else {"scale": _number("scale", scale)}
    if not deterministic and (rate := _number("dropout_rate", dropout_rate)):
        if broadcast_dropout:
            raise ValueError("broadcast_dropout is True; expected False, with a dropout_rate")
        if dropout_rng is None:
            raise ValueError("dropout_rng is None; expected a key, with a dropout_rate")
        fields["dropout"] = rate
        arrays["seed_offset"] = jax.random.bits(dropout_rng, (2,), jnp.uint32)

    settings = tuple(with_current_options(fields).items())
    window = None if local_window_size is None else _sides(local_window_size)
    out, lse = _attention(arrays, bool(is_causal), window, settings, bool(return_residual))
    out = out.reshape(*shape[:-1], out.shape[-1])
    return (out, lse.reshape(shape[:-1])) if return_residual else out
