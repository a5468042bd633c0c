"""Updates K/V caches."""

from typing import Any, Literal

from ._attention import check_rank, is_token_major, scale_fields
from ._dispatch import framework_of
from ._frameworks import Array


def append(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    k_lengths: Array | None = None,
    *,
    layout: Literal["bhld", "blhd"] = "bhld",
    pages: Array | None = None,
    offsets: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    q: Array | None = None,
    slots: Array | None = None,
    positions: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> Any:
    """Write new tokens into the caches, after each sequence's `k_lengths` keys, or at `slots`.

    On the CPU a token that does not fit is an error. A GPU skips it. There are no gradients.

    Args:
        k_cache, v_cache, pages: as `k`, `v` and `pages` of `attention`.
        k, v: the new tokens, in any float dtype.
        offsets: the bounds of each sequence's new tokens, if they are packed into a batch of 1.
        cos, sin: (positions, R / 2). The first R columns of k are rotated by each token's position.
        interleaved: rotate columns 2i and 2i + 1 together, rather than i and i + R / 2.
        q: queries of the new tokens, to rotate likewise.
        slots: (batch, tokens), or (tokens) for a batch of 1: each token's page * page size + row,
            or -1 to skip it. They take the place of `k_lengths` and `pages`.
        positions: each token's row of cos and sin, broadcast to (batch, tokens). By default it is
            the token's place in its sequence, which slots do not tell.
        k_scale, v_scale: as in `attention`. A float8_e4m3fn cache gets the quotient, within +-448.

    Returns:
        The new lengths, leaving `k_lengths` as it was, or None with `slots`. With `q`,
        (lengths, rotated q).
    """
    for name, array in (
        ("k_cache", k_cache),
        ("v_cache", v_cache),
        ("k", k),
        ("v", v),
        ("q", k if q is None else q),
    ):
        check_rank(name, array)
    if k_lengths is not None:
        framework_of(k_lengths, "k_lengths")
    elif slots is None:
        raise TypeError("k_lengths is None; expected an array, or slots")
    fields = {
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "k_lengths": k_lengths,
        "pages": pages,
        "offsets": offsets,
        "cos": cos,
        "sin": sin,
        "q": q,
        "interleaved": bool(interleaved),
        "slots": slots,
        "positions": positions,
        **scale_fields(k_scale, v_scale),
    }
    result = framework_of(k_cache, "k_cache").append(fields, is_token_major(layout))
    return result[0] if q is None else result
