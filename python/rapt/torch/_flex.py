"""PyTorch's flex_attention."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import _tensors
from .._flex import operators
from .._flex.program import ALL_VISIBLE, SAME_SCORE, Function
from .._flex.tracing import trace_mask, trace_score
from .._options import with_current_options

if TYPE_CHECKING:  # older versions import Dynamo with it, which is slow
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

Mod = Callable[..., Tensor]
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_BLOCKS = 2**30  # the block size by which PyTorch says that there is no mask


def _is_graph_input(x: Tensor) -> bool:
    """A compiled graph reuses the memory of its own tensors without counting that as a change."""
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    if (mode := get_proxy_mode()) is None:
        return True
    plain = x.from_functional() if isinstance(x, FunctionalTensor) else x
    slot = get_proxy_slot(plain, mode.tracer, None)
    return slot is None or slot.proxy.node.op == "placeholder"


def _block_lists(q: Tensor, k: Tensor, lists: Sequence[Any], size: Sequence[int]) -> list[Tensor]:
    given = [x for x in lists if x is not None]
    blocks = -(-q.shape[2] // size[0])
    for counts in given[::2]:
        batch, heads, rows = (1, 1, *counts.shape)[-3:]
        if counts.device != q.device:
            raise ValueError(f"block_mask is on {counts.device}; expected {q.device}, as query is")
        if (batch != 1 and batch != q.shape[0]) or (heads != 1 and heads != q.shape[1]):
            raise ValueError(
                f"block_mask has batch {batch} and {heads} heads; expected 1, "
                f"or query's {q.shape[0]} and {q.shape[1]}"
            )
        if rows < blocks:
            raise ValueError(f"block_mask has {rows} rows of blocks; expected {blocks}")
    return given


def attend(
    inputs: Sequence[Tensor],
    score_mod: Mod | None,
    blocks: Sequence[Any] | None,
    scale: float,
    options: dict[str, int],
    with_maxima: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`blocks` is a BlockMask's `as_tuple`. Returns the output, the LSE and any maxima."""
    if _tensors.is_any_autocast_enabled() and _tensors.is_autocasting(inputs[0]):
        inputs = _tensors.autocast(*inputs)
    q, k, v = inputs
    if k.dtype != q.dtype or v.dtype != q.dtype:
        k, v = k.to(q.dtype), v.to(q.dtype)
    if k.shape[0] != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    score = trace_score(score_mod, q.device) if score_mod else Function(SAME_SCORE, [], [], [])
    mask, computes_tensors = Function(ALL_VISIBLE, [], [], []), False
    lists, size = [], [_NO_BLOCKS, _NO_BLOCKS]
    if blocks is not None and list(blocks[-3:-1]) != size:
        size = [int(n) for n in blocks[-3:-1]]
        lists = _block_lists(q, k, blocks[2:6], size)
        mask, computes_tensors = trace_mask(blocks[-1], q.device)
    is_traced = bool(_tensors._dispatch_modes()) or q.is_meta
    has_versions = not computes_tensors and (
        not is_traced or all(map(_is_graph_input, (*lists, *mask.tensors)))
    )
    mask = mask._replace(tensors=[x.detach() if x.requires_grad else x for x in mask.tensors])
    chosen = [int(options.get(name, 0)) for name in operators.OPTIONS]
    call = operators.Call(q, k, v, *score, *mask, lists, size, has_versions, scale, chosen)
    if score.program == SAME_SCORE and not with_maxima and not (lists and is_traced):
        out, lse = _tensors.attend(call.fields(), False, True)
        return out, lse, lse
    if _tensors._in_transform() or forward_ad._current_level >= 0:
        raise NotImplementedError(
            "score_mod or max_scores is given under torch.func or forward mode; "
            "rapt differentiates them only by autograd's backward pass"
        )
    out, lse, _, maxima = operators.flex_attention(with_maxima, *call, inference=True)
    return out, lse, maxima


def attend_as_captured(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """With the arguments of PyTorch's higher-order operator, for which Dynamo has turned what the
    functions capture into further arguments."""
    return attend(
        (query, key, value),
        lambda *position: score_mod(*position, *score_buffers),
        (*block_mask[:-1], lambda *position: block_mask[-1](*position, *mask_buffers)),
        scale,
        with_current_options(
            {n: kernel_options[n] for n in operators.OPTIONS if n in kernel_options}
        ),
        bool(kernel_options.get("OUTPUT_MAX")),
    )


class _Captured(HigherOrderOperator):
    """Dynamo goes by the name, and so treats it as PyTorch's own. It leaves no node of its own in
    the graphs that follow Dynamo's."""

    def __init__(self) -> None:
        super().__init__("rapt_flex_attention")  # type: ignore[no-untyped-call]
        self.__name__, self.__module__ = "flex_attention", __name__

    def __call__(self, *arguments: Any) -> Any:
        return attend_as_captured(*arguments)


_captured = _Captured()


def _same_score(score: Tensor, *_: Tensor) -> Tensor:
    return score


def _all_visible(batch: Tensor, *_: Tensor) -> Tensor:
    return batch.new_ones((), dtype=torch.bool)


def _check(query: Tensor, key: Tensor, value: Tensor, block_mask: Any, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.is_nested or x.ndim != 4 or x.device != query.device:
            raise ValueError(
                f"{name} is nested, is not of rank 4 or is on another device; "
                f"expected (batch, heads, length, width) on {query.device}"
            )
        if not x.is_floating_point() or query.dtype not in _DTYPES:
            raise ValueError(f"{name} has dtype {x.dtype}; expected a float of 16 bits or more")
    (batch, heads, queries, width), (kv_batch, kv_heads, keys, _) = query.shape, key.shape
    if kv_heads != heads and not (enable_gqa and kv_heads and heads % kv_heads == 0):
        raise ValueError(
            f"key has {kv_heads} heads; expected query's {heads}, or a divisor with enable_gqa"
        )
    if (kv_batch != batch and kv_batch != 1) or key.shape[3] != width:
        raise ValueError(f"key has shape {key.shape}; expected query's batch or 1, and its width")
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(f"value has shape {value.shape}; expected key's, but for the width")
    is_sized = block_mask is not None and block_mask.BLOCK_SIZE[0] != _NO_BLOCKS
    if is_sized and tuple(block_mask.seq_lengths) != (queries, keys):
        raise ValueError(
            f"block_mask was made for the lengths {block_mask.seq_lengths}; "
            f"expected {(queries, keys)}"
        )


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """PyTorch's `flex_attention`, which needs no `torch.compile` and also trains on the CPU.

    On a GPU `score_mod` is compiled into rapt's kernels at its first call. `kernel_options` only
    tune PyTorch's kernels, so they have no effect. An operation that cannot be translated raises a
    NotImplementedError that names it.
    """
    _check(query, key, value, block_mask, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; expected one of them")
    if scale is None:
        scale = max(int(query.shape[3]), 1) ** -0.5
    elif isinstance(scale, Tensor):
        scale = _tensors.plain_number("scale", scale)
    blocks: Any = None if block_mask is None else block_mask.as_tuple()
    options, with_maxima = with_current_options({}), bool(return_aux and return_aux.max_scores)
    if is_dynamo_compiling():
        blocks = blocks or (_NO_BLOCKS, _NO_BLOCKS, _all_visible)
        settings = {**options, "OUTPUT_MAX": with_maxima}
        results = _captured(query, key, value, score_mod or _same_score, blocks, scale, settings)
    else:
        results = attend((query, key, value), score_mod, blocks, scale, options, with_maxima)
    out, lse, maxima = results
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if return_aux.lse else None, maxima if with_maxima else None)
