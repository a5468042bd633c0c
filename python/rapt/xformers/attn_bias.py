"""The causal, local and block-diagonal biases of xformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from .._attention import BOTTOM_RIGHT, TOP_LEFT
from .._frameworks import Fields


class AttentionBias:
    def _add_to(self, fields: Fields) -> None:
        """Change the fields of a token-major call."""
        raise NotImplementedError(f"{type(self).__name__} is not a bias that rapt knows")


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)

    def _add_to(self, fields: Fields) -> None:
        fields["causal"] = TOP_LEFT


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _add_to(self, fields: Fields) -> None:
        fields.update(causal=TOP_LEFT, bias=self._bias)


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> "LocalAttentionFromBottomRightMask":
        return LocalAttentionFromBottomRightMask(window_size - 1, 0)

    def _add_to(self, fields: Fields) -> None:
        fields["causal"] = BOTTOM_RIGHT


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int

    def _add_to(self, fields: Fields) -> None:
        fields.update(window_left=self.window_left, window_right=self.window_right)


@dataclass
class _Blocks(AttentionBias):
    _numbers: dict[str, list[int]]  # by the field that they fill
    _tensors: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict)

    def _add_to(self, fields: Fields) -> None:
        device = fields["q"].device
        for name, numbers in self._numbers.items():
            if name != "k_lengths" and numbers[-1] != fields[name[0]].shape[1]:
                raise ValueError(
                    f"attn_bias covers {numbers[-1]} tokens; "
                    f"expected {name[0]}'s {fields[name[0]].shape[1]}"
                )
            if (name, device) not in self._tensors:
                self._tensors[name, device] = torch.tensor(
                    numbers, dtype=torch.int32, device=device
                )
            fields[name] = self._tensors[name, device]


def _offsets(lengths: Sequence[int]) -> list[int]:
    return list(accumulate(lengths, initial=0))


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: list[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Self:
        return cls({"q_offsets": _offsets(q_seqlen), "k_offsets": _offsets(kv_seqlen or q_seqlen)})

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        mask = cls.from_seqlens([x.shape[1] for x in tensors for _ in range(len(x))])
        mask._batch_sizes = [len(x) for x in tensors]
        return mask, torch.cat([x.flatten(0, 1) for x in tensors])[None]

    def split(self, tensor: Tensor) -> list[Tensor]:
        starts = self._numbers["q_offsets"]
        firsts = _offsets(self._batch_sizes or [1] * (len(starts) - 1))
        return [
            tensor[0, starts[a] : starts[b]].unflatten(0, (b - a, -1)) for a, b in pairwise(firsts)
        ]

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self._numbers, self._tensors, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(
            self._numbers, self._tensors, self._batch_sizes
        )


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _add_to(self, fields: Fields) -> None:
        super()._add_to(fields)
        fields["causal"] = TOP_LEFT


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def _add_to(self, fields: Fields) -> None:
        super()._add_to(fields)
        fields["causal"] = BOTTOM_RIGHT


class BlockDiagonalPaddedKeysMask(_Blocks):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        *,
        device: Any = None,
    ) -> Self:
        return cls(
            {
                "q_offsets": _offsets(q_seqlen),
                "k_offsets": _offsets([kv_padding] * len(kv_seqlen)),
                "k_lengths": list(kv_seqlen),
            }
        )


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def _add_to(self, fields: Fields) -> None:
        super()._add_to(fields)
        fields["causal"] = BOTTOM_RIGHT
