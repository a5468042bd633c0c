"""The native call."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from ._dispatch import framework_of
from ._frameworks import BOTTOM_RIGHT as BOTTOM_RIGHT
from ._frameworks import TOP_LEFT as TOP_LEFT
from ._frameworks import Array, Fields
from ._options import option_fields

_ALIGNMENTS = {False: 0, "top_left": TOP_LEFT, "bottom_right": BOTTOM_RIGHT}


def is_token_major(layout: str) -> bool:
    if layout not in ("bhld", "blhd"):
        raise ValueError(f"layout is {layout!r}; expected 'bhld' or 'blhd'")
    return layout == "blhd"


def _alignment(causal: bool | str, fields: Fields, token_major: bool) -> int:
    if causal is not True:
        if causal not in _ALIGNMENTS:
            raise ValueError(f"causal is {causal!r}; expected 'top_left', 'bottom_right' or a bool")
        return _ALIGNMENTS[causal]
    axis = 1 if token_major else 2
    if "k_lengths" in fields or "pages" in fields:
        doubt = "a cache"
    elif fields.get("q_offsets") is not fields.get("k_offsets"):
        doubt = "q_offsets that are not k_offsets"
    elif fields["q"].shape[axis] != fields["k"].shape[axis]:
        doubt = f"{fields['q'].shape[axis]} queries and {fields['k'].shape[axis]} keys"
    else:
        return TOP_LEFT
    raise ValueError(f"causal is True, with {doubt}; expected 'top_left' or 'bottom_right'")


def check_rank(name: str, array: Array) -> None:
    if getattr(array, "ndim", None) != 4:
        framework_of(array, name)
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected rank 4")


def scale_fields(k_scale: Any, v_scale: Any) -> Fields:
    """An array and a number have different fields."""
    fields = {}
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if isinstance(scale, Real):
            if not float(scale) > 0:  # C would take 0 for no scale
                raise ValueError(f"{name} is {scale}; expected a positive number")
            name, scale = f"{name}_value", float(scale)
        if scale is not None:
            fields[name] = scale
    return fields


def _block_fields(block_size: tuple[int, int] | None) -> Fields:
    if block_size is None:
        return {}
    if not isinstance(block_size, (tuple, list)) or len(block_size) != 2:
        raise ValueError(f"block_size is {block_size!r}; expected (queries, keys)")
    return {"block_rows": block_size[0], "block_keys": block_size[1]}


def _translated(
    fields: Fields,
    token_major: bool,
    causal: bool | str,
    window: tuple[int | None, int | None] | None,
) -> Fields:
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in ("q", "k", "v"):
        if getattr(fields.get(name), "ndim", None) != 4:  # which saves small calls a call
            check_rank(name, fields.get(name))
    for name in ("mask", "bias", "block_mask"):
        if name in fields:
            check_rank(name, fields[name])
    if causal is not False:
        fields["causal"] = _alignment(causal, fields, token_major)
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise ValueError(f"window is {window!r}; expected (left, right)")
        fields["window_left"], fields["window_right"] = window
    return fields


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: Literal["bhld", "blhd"] = "bhld",
    mask: Array | None = None,
    bias: Array | None = None,
    causal: bool | Literal["top_left", "bottom_right"] = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    q_offsets: Array | None = None,
    k_offsets: Array | None = None,
    k_lengths: Array | None = None,
    pages: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    tree_mask: Array | None = None,
    indices: Array | None = None,
    block_mask: Array | None = None,
    block_size: tuple[int, int] | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    backend: str | None = None,
    precise: bool | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool | None = None,
) -> Any:
    """Compute softmax(scale * q @ k.T + bias) @ v for arrays of rank 4 with any strides.

    Args:
        q, k, v: PyTorch, NumPy or CuPy arrays. Consecutive heads of q share a head of k and v.
        layout: what the dimensions mean: batch, heads, length and width in this order.
        mask: bool, broadcast to (batch, heads, queries, keys). True attends.
        bias: added to the scores, and broadcast likewise. -inf hides a key.
        causal: which corner the diagonal touches. True is allowed where the two agree.
        window: how many keys a query sees before and after its own; None for all.
        scale: 1 / sqrt(width) by default.
        softcap: scores become softcap * tanh(scores / softcap), before the bias.
        alibi: slopes, (heads) or (sequences, heads).
        sinks: a logit for each head, which joins the softmax's denominator.
        dropout: the probability of zeroing each weight. With PyTorch it follows its seed.
        q_offsets, k_offsets: the bounds of sequences that are packed into a batch of 1.
        k_lengths: how many keys each sequence uses.
        pages: each sequence's page numbers. The batch dimension of k and v then counts pages.
        k_scale, v_scale: what the numbers in k and v of float8_e4m3fn are multiplied by. Each is a
            positive number, or float32 that broadcasts to (sequences, K/V heads).
        tree_mask: bool, broadcast to (sequences, n, n): which of a sequence's last n keys each of
            its n queries may see. A packed sequence with fewer queries takes the top left corner,
            and one with more has no tree.
        indices: integers, broadcast to (batch, K/V heads, queries, n): the only keys that each
            query sees, by position in its sequence. -1 is no key.
        block_mask: a mask with one element for each block of queries and keys.
        block_size: a block's queries and keys, in multiples of 64.
        return_lse: also return each row's log-sum-exp, as float32 (batch, heads, queries).
        out: where to write, in q's dtype or float32.
        backend, precise, deterministic, batch_invariant: see `set_options`; for this call alone.

    Returns:
        The output, dense and in q's memory order; or (output, lse).
    """
    token_major = is_token_major(layout)
    framework = framework_of(q, "q")
    fields = {
        "q": q, "k": k, "v": v, "mask": mask, "bias": bias, "scale": scale, "softcap": softcap,
        "alibi": alibi, "sinks": sinks, "dropout": dropout or None, "q_offsets": q_offsets,
        "k_offsets": k_offsets, "k_lengths": k_lengths, "pages": pages, "out": out,
        **option_fields(backend, precise, deterministic, batch_invariant),
    }  # fmt: skip
    if k_scale is not None or v_scale is not None or tree_mask is not None:
        fields.update(scale_fields(k_scale, v_scale), tree_mask=tree_mask)
    if indices is not None or block_mask is not None or block_size is not None:
        fields.update(_block_fields(block_size), indices=indices, block_mask=block_mask)
    fields = _translated(fields, token_major, causal, window)
    result = framework.attend(fields, token_major, return_lse)
    return result if return_lse else result[0]


@dataclass(frozen=True)
class Explanation:
    """How a call would run. Printing it also shows every launch, and why other backends lost.

    If an input requires a gradient, `text` goes on with the backward pass. The other attributes
    describe the forward call alone.
    """

    backend: str
    kernel: str
    workspace_bytes: int
    text: str

    def __str__(self) -> str:
        return self.text.rstrip()


def explain(q: Array, k: Array, v: Array, **keywords: Any) -> Explanation:
    """Say how `attention` would run with the same arguments, without running it."""
    defaults = attention.__kwdefaults__ or {}
    if unknown := keywords.keys() - defaults.keys():
        raise TypeError(f"explain() got an unexpected keyword argument {unknown.pop()!r}")
    given = {"q": q, "k": k, "v": v, **defaults, **keywords, "return_lse": None}
    token_major, causal, window = (
        is_token_major(given.pop("layout")),
        given.pop("causal"),
        given.pop("window"),
    )
    options = [
        given.pop(name) for name in ("backend", "precise", "deterministic", "batch_invariant")
    ]
    scales = scale_fields(given.pop("k_scale"), given.pop("v_scale"))
    given |= _block_fields(given.pop("block_size"))
    fields = _translated(given | scales | option_fields(*options), token_major, causal, window)
    return Explanation(*framework_of(q, "q").explain(fields, token_major))
