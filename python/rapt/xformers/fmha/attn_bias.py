"""The biases of xformers. Each becomes flags, offsets, lengths or pages; none becomes a mask.

A bias is a layout of sequences and a band of keys that each query sees within its own. The layouts
are one for each batch entry, packed, padded, gappy and paged. The band is causal, local or both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from ..._attention import BOTTOM_RIGHT, TOP_LEFT
from ..._frameworks import Fields
from ._sequences import Sequences, counts

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalGappyKeysMask",
    "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
    "PagedBlockDiagonalCausalLocalPaddedKeysMask",
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalGappyKeysMask",
    "PagedBlockDiagonalPaddedKeysMask",
]

_Lengths = Sequence[int]
_PagedBias = TypeVar("_PagedBias", bound="_Paged")


class AttentionBias:
    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        """The additive bias, of shape (..., queries, keys): 0 attends, and -inf hides."""
        raise NotImplementedError(f"{type(self).__name__} does not define materialize")

    def _add_to(self, fields: Fields) -> None:
        """Change the fields of a token-major call."""
        raise NotImplementedError(f"{type(self).__name__} is not a bias that rapt knows")


# Bands.


class _Band(AttentionBias):
    _CAUSAL: ClassVar[int] = 0

    def _window(self) -> Fields:
        return {}

    def _add_to(self, fields: Fields) -> None:
        fields.update(self._window(), causal=self._CAUSAL)

    def _block(self, queries: int, keys: int, dtype: torch.dtype, device: Any) -> Tensor:
        """One sequence's additive bias."""
        window, shift = self._window(), 0 if self._CAUSAL == TOP_LEFT else keys - queries
        left = window.get("window_left", keys + queries)
        right = 0 if self._CAUSAL else window.get("window_right", keys + queries)
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        seen = seen.triu(shift - left).tril(shift + right)
        return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        return self._block(shape[-2], shape[-1], dtype, device).expand(shape).contiguous()

    def to(self, device: Any) -> Self:
        return self

    def __post_init__(self) -> None:
        pass


@dataclass
class _Recent(_Band):
    """With a causal band, a query sees its own key and those before it, this many in all."""

    _window_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._window_size < 1:
            raise ValueError(f"window_size is {self._window_size}; expected at least 1")

    def _window(self) -> Fields:
        return {"window_left": self._window_size - 1}


@dataclass
class _Nearby(_Band):
    """A query sees this many keys on each side of its own, counting from the bottom right."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, keys in self._window().items():
            if keys < 0:
                raise ValueError(f"{name} is {keys}; expected at least 0")

    def _window(self) -> Fields:
        return {"window_left": self.window_left, "window_right": self.window_right}


# One sequence for each batch entry.


class LowerTriangularMask(_Band):
    _CAUSAL = TOP_LEFT

    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _add_to(self, fields: Fields) -> None:
        super()._add_to(fields)
        fields["bias"] = self._bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias.to(device)

    def to(self, device: Any) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(_Band):
    _CAUSAL = BOTTOM_RIGHT

    def make_local_attention(
        self, window_size: int
    ) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_Recent, LowerTriangularFromBottomRightMask):
    pass


@dataclass
class LocalAttentionFromBottomRightMask(_Nearby):
    pass


# Several sequences in a batch of 1.


@dataclass
class _Blocks(_Band):
    q_seqinfo: Sequences
    k_seqinfo: Sequences

    def _add_to(self, fields: Fields) -> None:
        super()._add_to(fields)
        if (batches := [len(fields[name]) for name in "qkv"]) != [1, 1, 1]:
            raise ValueError(
                f"query, key and value have batches {batches}; expected 1 with this attn_bias"
            )
        self.q_seqinfo.check_extent("q", fields["q"].shape[1])
        fields["q_offsets"] = self.q_seqinfo.tensor("seqstart", fields["q"].device)
        self._add_keys_to(fields, fields["q"].device)

    def _add_keys_to(self, fields: Fields, device: torch.device) -> None:
        self.k_seqinfo.check_extent("k", fields["k"].shape[1])
        fields["k_offsets"] = self.k_seqinfo.tensor("seqstart", device)

    def _columns(self, keys: int) -> tuple[int, Iterator[Tensor]]:
        """How many columns the additive bias has, and which are each sequence's."""
        self.k_seqinfo.check_extent("shape[-1]", keys)
        return keys, (torch.arange(*bounds) for bounds in self.k_seqinfo.intervals())

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        self.q_seqinfo.check_extent("shape[-2]", shape[-2])
        width, columns = self._columns(shape[-1])
        bias = torch.full((shape[-2], width), -torch.inf, dtype=dtype, device=device)
        for (first, end), own in zip(self.q_seqinfo.intervals(), columns, strict=True):
            bias[first:end, own.to(device)] = self._block(end - first, len(own), dtype, device)
        return bias.expand(*shape[:-1], width)

    def to(self, device: Any) -> Self:
        return replace(
            self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device)
        )

    def _paged(
        self, kind: type[_PagedBias], keys: Sequences, tables: Tensor, page_size: int
    ) -> _PagedBias:
        if isinstance(self, _Recent) and issubclass(kind, _Recent):
            return kind(self.q_seqinfo, keys, tables, page_size, self._window_size)
        if self._window():
            raise ValueError(f"paged_type is {kind.__name__}; expected one with this bias's window")
        return kind(self.q_seqinfo, keys, tables, page_size)


def _queries(q_seqlen: _Lengths, kv_seqlen: _Lengths, device: Any) -> tuple[Sequences, list[int]]:
    """The queries' layout, and the checked lengths of the keys."""
    lengths = counts("q_seqlen", q_seqlen)
    return Sequences.packed(lengths, device), counts("kv_seqlen", kv_seqlen, len(lengths))


def _use_pages(fields: Fields, pages: Tensor, page_size: int, lengths: Tensor) -> None:
    if (keys := fields["k"].shape[1]) % page_size:
        raise ValueError(f"key has {keys} tokens; expected a multiple of page_size, {page_size}")
    for name in "kv":
        fields[name] = fields[name].squeeze(0).unflatten(0, (keys // page_size, page_size))
    fields.update(pages=pages, k_lengths=lengths)


def _runs(keys: Sequences, device: torch.device) -> Tensor:
    """(sequences, the longest length): the positions that follow each start."""
    steps = torch.arange(max(keys.max_seqlen, 1), dtype=torch.int32, device=device)
    return keys.tensor("seqstart", device)[:-1, None] + steps


# Packed: each sequence's keys follow the last one's.


def _lengths_of(tensors: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in tensors for _ in range(len(x))]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: _Lengths, kv_seqlen: _Lengths | None = None, *, device: Any = None
    ) -> Self:
        if kv_seqlen is None:
            queries = Sequences.packed(counts("q_seqlen", q_seqlen), device)
            return cls(queries, queries)
        queries, lengths = _queries(q_seqlen, kv_seqlen, device)
        return cls(queries, Sequences.packed(lengths, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Pack batches of shape (batch, length, ...). `split` undoes that."""
        mask = cls.from_seqlens(_lengths_of(tensors))
        mask._batch_sizes = [len(x) for x in tensors]
        return mask, _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        batch_sizes, lengths = [len(x) for x in tensors_q], _lengths_of(tensors_k)
        if [len(x) for x in tensors_k] != batch_sizes:
            raise ValueError(f"tensors_k has other batches than tensors_q; expected {batch_sizes}")
        if tensors_v is not None and _lengths_of(tensors_v) != lengths:
            raise ValueError(f"tensors_v has other lengths than tensors_k; expected {lengths}")
        mask = cls.from_seqlens(_lengths_of(tensors_q), lengths)
        mask._batch_sizes = batch_sizes
        v = None if tensors_v is None else _joined(tensors_v)
        return mask, _joined(tensors_q), _joined(tensors_k), v

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes
        )

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )


class BlockDiagonalCausalMask(BlockDiagonalMask):
    _CAUSAL = TOP_LEFT


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    _CAUSAL = BOTTOM_RIGHT


@dataclass
class BlockDiagonalCausalLocalAttentionMask(_Recent, BlockDiagonalCausalMask):
    _window_size: int = 0  # refused, but a field after `_batch_sizes` needs a default


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(
    _Recent, BlockDiagonalCausalFromBottomRightMask
):
    _window_size: int = 0


# Padded: each sequence has the same room for keys, and uses the start of it.


def _padded(
    q_seqlen: _Lengths, kv_padding: int, kv_seqlen: _Lengths, device: Any = None
) -> tuple[Sequences, Sequences]:
    queries, lengths = _queries(q_seqlen, kv_seqlen, device)
    return queries, Sequences.padded(lengths, kv_padding, device)


class BlockDiagonalPaddedKeysMask(_Blocks):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: _Lengths,
        kv_padding: int,
        kv_seqlen: _Lengths,
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> Self:
        """`causal_diagonal` has no effect, as in xformers."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def _add_keys_to(self, fields: Fields, device: torch.device) -> None:
        super()._add_keys_to(fields, device)
        fields["k_lengths"] = self.k_seqinfo.tensor("seqlen", device)

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )

    def make_paged(
        self, block_tables: Tensor, page_size: int, paged_type: type[_PagedBias]
    ) -> _PagedBias:
        """The two biases share their tensors of lengths."""
        keys = replace(self.k_seqinfo, padding=block_tables.shape[1] * page_size)
        return self._paged(paged_type, keys, block_tables, page_size)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _CAUSAL = BOTTOM_RIGHT


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(_Nearby, BlockDiagonalPaddedKeysMask):
    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: _Lengths,
        kv_padding: int,
        kv_seqlen: _Lengths,
        window_left: int,
        window_right: int,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_Recent, BlockDiagonalPaddedKeysMask):
    _CAUSAL = BOTTOM_RIGHT

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: _Lengths, kv_padding: int, kv_seqlen: _Lengths, window_size: int
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


# Gappy: each sequence's keys start anywhere, and may be another's too.


def _gappy(
    q_seqlen: _Lengths, kv_seqstarts: _Lengths, kv_seqlen: _Lengths, device: Any
) -> tuple[Sequences, Sequences]:
    queries, lengths = _queries(q_seqlen, kv_seqlen, device)
    starts = counts("kv_seqstarts", kv_seqstarts, len(lengths) + 1)
    keys = Sequences.at(starts, lengths, device)
    if (end := max([0, *(end for _, end in keys.intervals())])) > starts[-1]:
        raise ValueError(
            f"kv_seqstarts ends with {starts[-1]}; expected all the keys, {end} or more"
        )
    return queries, keys


class BlockDiagonalGappyKeysMask(_Blocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: _Lengths, kv_seqstarts: _Lengths, kv_seqlen: _Lengths, *, device: Any = None
    ) -> Self:
        """`kv_seqstarts` has one more entry, the number of keys."""
        return cls(*_gappy(q_seqlen, kv_seqstarts, kv_seqlen, device))

    def _add_keys_to(self, fields: Fields, device: torch.device) -> None:
        keys, lengths = self.k_seqinfo, self.k_seqinfo.tensor("seqlen", device)
        followed = zip(keys.intervals(), keys.seqstart_py[1:], strict=True)
        if all(end <= next_start for (_, end), next_start in followed):
            super()._add_keys_to(fields, device)
            fields["k_lengths"] = lengths
        else:  # offsets must rise, but pages of one key may lie anywhere
            keys.check_extent("k", fields["k"].shape[1])
            _use_pages(fields, _runs(keys, device), 1, lengths)

    def make_paged(
        self,
        block_tables: Tensor,
        page_size: int,
        notional_padding: int,
        paged_type: type[_PagedBias],
    ) -> _PagedBias:
        """Sequence i's pages stand for this bias's keys from `i * notional_padding` on."""
        old, device = self.k_seqinfo, block_tables.device
        starts = [start - i * notional_padding for i, start in enumerate(old.seqstart_py)]
        if min(starts[:-1], default=0) < 0:
            raise ValueError(
                f"notional_padding is {notional_padding}; expected no keys before their room"
            )
        keys = _within_pages(starts[:-1], old.seqlen_py, None)
        rooms = torch.arange(len(starts), dtype=torch.int32, device=device) * notional_padding
        keys.seqstart = old.tensor("seqstart", device) - rooms
        keys.seqlen = old.tensor("seqlen", device) + keys.seqstart[:-1]
        return self._paged(paged_type, keys, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    _CAUSAL = BOTTOM_RIGHT


@dataclass
class BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask(_Nearby, BlockDiagonalGappyKeysMask):
    @classmethod
    def from_seqlens_local_gappy(
        cls,
        q_seqlen: _Lengths,
        kv_seqstarts: _Lengths,
        kv_seqlen: _Lengths,
        window_left: int,
        window_right: int,
        device: Any = None,
    ) -> Self:
        return cls(*_gappy(q_seqlen, kv_seqstarts, kv_seqlen, device), window_left, window_right)


# Paged: K and V are (1, pages * page_size, ...), and a row of `block_tables` lists a sequence's.


@dataclass
class _Paged(_Blocks):
    """`k_seqinfo.seqlen` is where each sequence's keys end, counted through its own pages."""

    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        shape, ends = tuple(self.block_tables.shape), self.k_seqinfo.seqlen_py
        if self.page_size < 1:
            raise ValueError(f"page_size is {self.page_size}; expected at least 1")
        pages = -(-max([0, *ends]) // self.page_size)
        if len(shape) != 2 or shape[0] != len(ends) or shape[1] < pages:
            raise ValueError(
                f"block_tables has shape {shape}; expected ({len(ends)}, {pages} or more)"
            )

    def _first_keys(self) -> list[int]:
        return [0] * len(self.block_tables)

    def _columns(self, keys: int) -> tuple[int, Iterator[Tensor]]:
        """As in xformers, `keys` counts the table's entries, and the result the pool's."""
        size, tables = self.page_size, self.block_tables.cpu().long()
        if keys != tables.numel() * size:
            raise ValueError(
                f"shape[-1] is {keys}; expected the room in block_tables, {tables.numel() * size}"
            )
        places = (tables[..., None] * size + torch.arange(size)).flatten(1)
        rows = zip(places, self._first_keys(), self.k_seqinfo.seqlen_py, strict=True)
        return (int(tables.max()) + 1) * size, (row[first:end] for row, first, end in rows)

    def to(self, device: Any) -> Self:
        return replace(super().to(device), block_tables=self.block_tables.to(device))


class PagedBlockDiagonalPaddedKeysMask(_Paged):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: _Lengths,
        kv_seqlen: _Lengths,
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Self:
        room = block_tables.shape[-1] * page_size
        return cls(*_padded(q_seqlen, room, kv_seqlen, device), block_tables, page_size)

    def _add_keys_to(self, fields: Fields, device: torch.device) -> None:
        lengths = self.k_seqinfo.tensor("seqlen", device)
        _use_pages(fields, self.block_tables.to(device), self.page_size, lengths)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    _CAUSAL = BOTTOM_RIGHT


@dataclass
class PagedBlockDiagonalCausalLocalPaddedKeysMask(_Recent, PagedBlockDiagonalPaddedKeysMask):
    _CAUSAL = BOTTOM_RIGHT

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: _Lengths,
        kv_seqlen: _Lengths,
        block_tables: Tensor,
        page_size: int,
        window_size: int,
        *,
        device: Any = None,
    ) -> Self:
        room = block_tables.shape[-1] * page_size
        return cls(
            *_padded(q_seqlen, room, kv_seqlen, device), block_tables, page_size, window_size
        )


def _within_pages(starts: list[int], lengths: list[int], device: Any) -> Sequences:
    ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    keys = replace(Sequences.at([*starts, -1], lengths, None), seqlen_py=ends)
    return keys if device is None else keys.to(device)


class PagedBlockDiagonalGappyKeysMask(_Paged):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: _Lengths,
        kv_seqstarts: _Lengths,
        kv_seqlen: _Lengths,
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Self:
        """Sequence i has `kv_seqlen[i]` keys, after the first `kv_seqstarts[i]` on its pages."""
        queries, lengths = _queries(q_seqlen, kv_seqlen, device)
        keys = _within_pages(counts("kv_seqstarts", kv_seqstarts, len(lengths)), lengths, device)
        return cls(queries, keys, block_tables, page_size)

    def _first_keys(self) -> list[int]:
        return self.k_seqinfo.seqstart_py[:-1]

    def _add_keys_to(self, fields: Fields, device: torch.device) -> None:
        """A sequence may start inside a page, so each key becomes a page of its own."""
        keys, size, tables = self.k_seqinfo, self.page_size, self.block_tables.to(device)
        runs = _runs(keys, device).clamp(max=tables.shape[1] * size - 1)
        places = tables.gather(1, (runs // size).long()) * size + runs % size
        lengths = keys.tensor("seqlen", device) - keys.tensor("seqstart", device)[:-1]
        _use_pages(fields, places, 1, lengths)


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    _CAUSAL = BOTTOM_RIGHT
