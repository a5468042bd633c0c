"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention import attention
from .._duals import is_differentiated
from .._tensors import autocast, is_autocasting
from ._continuous import Step
from ._lazy_mask import Keywords, LazyMask, visible
from ._loading import model_arguments, refuse_attention_weights

# These only repeat what the mask or the offsets say, or are meant for other layers.
_WITHOUT_EFFECT = {
    *("max_length_q", "max_length_k", "position_ids", "cache_position", "seq_idx", "use_cache"),
    *("cache", "past_key_values", "encoder_hidden_states", "encoder_attention_mask"),
    *("token_type_ids", "mm_token_type_ids", "block_sequence_ids", "pixel_position_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "interpolate_pos_encoding"),
}
# These would change the result, though they may be among a model's own arguments.
_UNSERVED = {"head_mask", "layer_head_mask", "block_indices", "block_table"}


def _refuse_unknown(others: Keywords) -> None:
    for name, value in others.items():
        is_harmless = (
            name in _WITHOUT_EFFECT
            or name.startswith(("output_", "return_"))
            or name in model_arguments
        )
        if value is not None and (name in _UNSERVED or not is_harmless):
            raise TypeError(f'{name} is given; attn_implementation="rapt" does not serve it')


def _with_mask(keywords: Keywords, mask: Tensor) -> Keywords:
    """Hides more keys if `mask` is bool, and otherwise adds to the scores."""
    mask = mask[(None,) * (4 - mask.ndim)]
    name = "mask" if mask.dtype == torch.bool else "bias"
    if name in keywords:
        mask = keywords[name] & mask if name == "mask" else keywords[name] + mask
    return {**keywords, name: mask}


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The mask of the keys that each query lists. Numbers out of range fill up short lists."""
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    mask = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    return mask.scatter(-1, columns, True)[..., :keys]


def _listed(indices: Tensor, keys: int | Tensor) -> Tensor:
    """The same for `attention`, which would count a repeated key again."""
    ordered = indices.sort().values
    is_new = ordered != pad(ordered[..., :-1], (1, 0), value=-1)
    return torch.where(is_new & (ordered >= 0) & (ordered < keys), ordered, -1)


def _lists_save_work(indices: Tensor, query: Tensor, key: Tensor) -> bool:
    """A list's keys are read for 16 heads of one query, and all keys for 128 rows of any."""
    (_, heads, queries, width), (_, kv_heads, keys, _) = query.shape, key.shape
    lacks_kernel = query.is_cuda and query.dtype.itemsize > 2 and width > 128
    if indices.shape[1] not in (1, kv_heads) or lacks_kernel:
        return False
    group = heads // kv_heads
    return 2 * indices.shape[-1] * queries * -(-group // 16) <= keys * -(-group * queries // 128)


def _with_indices(keywords: Keywords, indices: Tensor, *qkv: Tensor) -> Keywords:
    """Lists have no derivatives, and count within a packed sequence; a mask serves those calls."""
    query, key, _ = qkv
    indices = indices[:, None] if indices.ndim == 3 else indices
    floats = [*qkv, *(x for name in ("bias", "sinks") if (x := keywords.get(name)) is not None)]
    is_packed = any(keywords.get(name) is not None for name in ("q_offsets", "k_offsets"))
    if is_packed or is_differentiated(*floats) or not _lists_save_work(indices, query, key):
        return _with_mask(keywords, _selected(indices, key.shape[2]))
    lengths = keywords.get("k_lengths")
    keys = key.shape[2] if lengths is None else lengths.view(-1, 1, 1, 1)
    return {**keywords, "indices": _listed(indices, keys)}


def _from_lazy_mask(
    mask: LazyMask, shape: tuple[int, ...], has_offsets: bool, can_pack: bool
) -> Keywords:
    if mask.may_be_edited():
        return {"bias": mask.built()[..., : shape[-1]]}
    # The caller's offsets name the documents too, and need no mask even under torch.compile.
    keywords = mask.keywords if has_offsets else {**mask.keywords, **mask.documents}
    is_packed = "q_offsets" in keywords
    if mask.shape != shape or (is_packed and (has_offsets or not can_pack)):
        return {"mask": visible(mask.request)[..., : shape[-1]]}
    return keywords


def _as_one_row(q: Tensor, k: Tensor, v: Tensor, keywords: Keywords) -> tuple[Any, ...]:
    """Offsets count the tokens of a whole batch, row after row."""
    mask = keywords.get("mask")
    if "bias" in keywords or (mask is not None and mask.shape[:3] != (len(q), 1, 1)):
        raise ValueError(f"cu_seq_lens_q is given with a full mask and {len(q)} rows; expected 1")
    q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    return q, k, v, keywords if mask is None else {**keywords, "mask": mask.reshape(1, 1, 1, -1)}


def _from_step(step: Step, key: Tensor, value: Tensor, **unserved: Tensor | None) -> Keywords:
    for name, given in unserved.items():
        if given is not None:
            raise TypeError(f"{name} is given; rapt does not serve it in continuous batching")
    if step.pages and (key is not step.pages[0] or value is not step.pages[1]):
        raise NotImplementedError(
            "the model changes its keys or values after caching them;"
            " in continuous batching rapt reads them from the cache"
        )
    return step.keywords


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    rapt_step: Step | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, width), and returns (batch, length, heads, width)."""
    _refuse_unknown(others)
    refuse_attention_weights(output_attentions)
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    has_offsets = cu_seq_lens_q is not None or cu_seq_lens_k is not None

    keywords: Keywords = {}
    if rapt_step is not None:
        masks = {"attention_mask": attention_mask, "position_bias": position_bias}
        keywords = _from_step(rapt_step, key, value, indices=indices, **masks)
    elif isinstance(attention_mask, LazyMask):
        can_pack = batch == 1 or (position_bias is None and indices is None)
        keywords = _from_lazy_mask(attention_mask, (batch, 1, queries, keys), has_offsets, can_pack)
    elif attention_mask is not None:
        keywords = _with_mask(keywords, attention_mask[..., :keys])
    elif getattr(module, "is_causal", False) if is_causal is None else is_causal:
        # Several queries start an empty cache, and a single one ends a full cache.
        keywords["causal"] = "bottom_right" if has_offsets or queries == 1 else "top_left"
        keywords["window"] = None if sliding_window is None else (sliding_window - 1, None)
    if position_bias is not None:
        keywords = _with_mask(keywords, position_bias)
    if has_offsets:
        keywords = {**keywords, "q_offsets": cu_seq_lens_q, "k_offsets": cu_seq_lens_k}

    bias = keywords.get("bias")
    if is_autocasting(query):
        query, key, value, bias = autocast(query, key, value, bias)
    if bias is not None:
        keywords = {**keywords, "bias": bias if bias.dtype == query.dtype else bias.float()}
    keywords = {**keywords, "sinks": s_aux}
    if indices is not None:
        keywords = _with_indices(keywords, indices, query, key, value)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if batch > 1 and "q_offsets" in keywords:
        q, k, v, keywords = _as_one_row(q, k, v, keywords)
    if "pages" in keywords and "q_offsets" not in keywords:  # each token is a sequence
        q = q.transpose(0, 1)

    out = attention(
        q,
        k,
        v,
        layout="blhd",
        scale=scaling,
        softcap=softcap,
        dropout=dropout,
        deterministic=deterministic or None,
        return_lse=sinks is not None,
        **keywords,
    )
    if sinks is not None:  # one for each query, which takes its share of the softmax afterwards
        out, lse = out
        logits = sinks.view(-1, 1, 1) if sinks.ndim == 1 else sinks
        logits = logits.expand(batch, heads, queries, 1).transpose(1, 2).reshape(*out.shape[:3], 1)
        out = (out * torch.sigmoid(lse.mT[..., None] - logits)).to(out.dtype)
    return out.reshape(batch, queries, heads, -1).contiguous(), None
