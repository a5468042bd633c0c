"""Continuous batching, as in `generate_batch`, with the paged cache read in place.

transformers admits only its own implementations there, and has no hook for others.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from .._cache import append
from ._lazy_mask import Keywords
from ._loading import NAME

# The cache's layout is private to transformers, and changes between its minor versions.
_SERVED_VERSIONS = ("5.27",)
_BATCH_ARGUMENTS = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "block_table"),
    *("read_index", "write_index", "logits_indices", "logits_processor_args"),
)


class Step(NamedTuple):
    """What a layer's update of the cache hands to its attention."""

    keywords: Keywords
    pages: tuple[Tensor, Tensor] | None = None  # K and V, unless transformers has gathered them


def _uses_rapt(config: Any) -> bool:
    return bool(config.get_text_config()._attn_implementation == NAME)


def _write_places(allocator: Any, batch: Keywords, lengths: Tensor) -> Keywords:
    """Where `append` writes, among the pages of one layer. A block has a page of each layer."""
    page_size, block_size = allocator.tokens_per_page, allocator.block_physical_stride
    if batch["block_table"] is not None:
        pages = batch["block_table"][allocator.index] // (block_size // page_size)
        offsets = batch["cu_seq_lens_q"]
        return {"k_lengths": lengths - offsets.diff(), "pages": pages, "offsets": offsets}
    rows = batch["write_index"][allocator.index]
    slots = rows // block_size * page_size + rows % block_size
    return {"slots": slots.masked_fill(rows == allocator.write_trash_index, -1)}


def _page_table(allocator: Any, batch: Keywords, page_size: int) -> Any:
    if batch["block_table"] is not None:
        return batch["block_table"][allocator.index]
    # There is only a list of every key's row. Each page's first key gives the page's number.
    rows, new_rows = (batch[name][allocator.index] for name in ("read_index", "write_index"))
    offsets, longest = (batch[x][allocator.layer_type] for x in ("cu_seq_lens_k", "max_length_k"))
    firsts = offsets[:-1, None] + torch.arange(0, longest, page_size, device=rows.device)
    rows = rows[firsts.clamp(max=len(rows) - 1)]
    if hasattr(allocator, "sliding_window"):  # whose list leaves a gap for the new token
        rows = torch.where(rows == allocator.sentinel_index, new_rows[:, None], rows)
    return rows // page_size


def _update(
    stock: Callable[..., Any],
    paged_cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: Keywords,
) -> Any:
    allocator = paged_cache.layer_to_allocator[layer_idx]
    batch = {name: kwargs.pop(name) for name in _BATCH_ARGUMENTS}
    window = getattr(allocator, "sliding_window", None)
    keywords = {"causal": "bottom_right", "window": window and (window - 1, None)}
    is_decoding = batch["max_length_q"] == 1
    has_past = batch["block_table"] is not None or len(batch["read_index"][allocator.index]) > 0
    # A window is kept in a ring, where several new tokens overwrite keys that the first still sees.
    would_overwrite = window and not is_decoding
    holds_latents = allocator.rows_per_token == 1
    if not has_past or would_overwrite or holds_latents:
        gathered = stock(paged_cache, key_states, value_states, layer_idx, batch)
        offsets = {"q_offsets": batch["cu_seq_lens_q"], "k_offsets": batch["cu_seq_lens_k"]}
        kwargs["rapt_step"] = Step(keywords | offsets)
        return gathered

    pages = allocator._kv_page_views[layer_idx]
    # A ring starts anywhere in a page, so it is read as pages of one key.
    k, v = ((x.flatten(0, 1)[:, None] if window else x).transpose(1, 2) for x in pages)
    if layer_idx == allocator.layer_indices[0]:  # the later layers have the same places
        lengths = batch["cu_seq_lens_k"][allocator.layer_type].diff()
        read = {"k_lengths": lengths, "pages": _page_table(allocator, batch, k.shape[2])}
        allocator.rapt_places = _write_places(allocator, batch, lengths), read
    written, read = allocator.rapt_places
    # The views of K and V run over each other, and over other layers. Only inputs may overlap.
    pages_per_block = allocator.block_physical_stride // allocator.tokens_per_page
    own_k, own_v = (x[::pages_per_block].transpose(1, 2) for x in pages)
    append(own_k, own_v, key_states, value_states, **written)
    offsets = {} if is_decoding else {"q_offsets": batch["cu_seq_lens_q"]}
    kwargs["rapt_step"] = Step(keywords | read | offsets, (k, v))
    return k, v


def _divert(
    owner: Any, name: str, is_ours: Callable[..., bool], ours: Callable[..., Any]
) -> Callable[..., Any]:
    """Sends the calls that `is_ours` picks to `ours`, which gets the stock function first."""
    stock = getattr(owner, name)

    @wraps(stock)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        return (partial(ours, stock) if is_ours(*args, **kwargs) else stock)(*args, **kwargs)

    setattr(owner, name, diverted)
    return diverted


def _refuse_version(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        f"transformers is at version {transformers.__version__}; continuous batching with"
        f' attn_implementation="{NAME}" needs {" or ".join(_SERVED_VERSIONS)}'
    )


def _is_served() -> bool:
    return ".".join(transformers.__version__.split(".")[:2]) in _SERVED_VERSIONS


@cache
def admit_to_continuous_batching() -> None:
    from transformers.generation import continuous_batching as batching

    _divert(
        batching.ContinuousMixin,
        "init_continuous_batching",
        lambda model, *_, **__: not _is_served() and _uses_rapt(model.config),
        _refuse_version,
    )
    if not _is_served():
        return
    from transformers.generation.continuous_batching import initialization

    _divert(
        batching.ContinuousBatchingManager,
        "switch_to_cb_friendly_attn",
        lambda _, model, *__, **___: _uses_rapt(model.config),
        lambda *_, **__: None,
    )
    # Like flash attention, rapt needs no mask, so CUDA graphs are on by default.
    _divert(
        initialization,
        "is_flash_attention_requested",
        lambda config, version=None: version is None and _uses_rapt(config),
        lambda *_: True,
    )
    # Decoding then gets a page table, rather than a list of every key's row.
    _divert(
        initialization,
        "ensure_block_table_is_available",
        lambda config, *_: (
            _uses_rapt(config)
            and list(batching.cache.group_layers_by_attn_type(config)) == ["full_attention"]
        ),
        lambda *_: None,
    )
    paged: Any = batching.PagedAttentionCache
    update = _divert(paged, "update", lambda self, *_, **__: _uses_rapt(self.config), _update)
    paged.update = torch.compiler.disable(update)
