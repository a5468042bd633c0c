"""Where the sequences of a block-diagonal bias lie: its `q_seqinfo` and `k_seqinfo`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor


def counts(name: str, numbers: Iterable[int], expected: int | None = None) -> list[int]:
    """A list of an argument's lengths or starts, of which there must be `expected`."""
    found = [int(number) for number in numbers]
    if expected is not None and len(found) != expected:
        raise ValueError(f"{name} has {len(found)} entries; expected {expected}")
    if any(number < 0 for number in found):
        raise ValueError(f"{name} holds {min(found)}; expected no negative number")
    return found


@dataclass
class Sequences:
    """Sequence i has `seqlen_py[i]` tokens from `seqstart_py[i]` on. A last start ends them all.

    The kernels read the tensors `seqstart` and `seqlen`, which callers may update in place. Unless
    a device is given, they are made by their first use: on the query's device by a call, and on
    xformers' default device by anything else.
    """

    seqstart_py: list[int]
    seqlen_py: list[int]
    max_seqlen: int
    min_seqlen: int
    padding: int | None = None
    _tensors: dict[str, Tensor] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def at(
        cls, starts: list[int], lengths: list[int], device: Any, padding: int | None = None
    ) -> Self:
        made = cls(starts, lengths, max(lengths or [0]), min(lengths or [0]), padding)
        return made if device is None else made.to(device)

    @classmethod
    def packed(cls, lengths: list[int], device: Any) -> Self:
        return cls.at([0, *accumulate(lengths)], lengths, device)

    @classmethod
    def padded(cls, lengths: list[int], padding: int, device: Any) -> Self:
        if any(length > padding for length in lengths):
            raise ValueError(
                f"kv_seqlen holds {max(lengths)}; expected at most the room, {padding}"
            )
        return cls.at([i * padding for i in range(len(lengths) + 1)], lengths, device, padding)

    def tensor(self, name: str, device: Any = None) -> Tensor:
        if name not in self._tensors:
            home = "cuda" if device is None and torch.cuda.is_available() else device
            with torch.inference_mode(False):  # a bias that is kept may serve training later
                numbers = self.seqlen_py if name == "seqlen" else self.seqstart_py
                self._tensors[name] = torch.tensor(numbers, dtype=torch.int32, device=home)
        return self._tensors[name] if device is None else self._tensors[name].to(device)

    @property
    def seqstart(self) -> Tensor:
        return self.tensor("seqstart")

    @seqstart.setter
    def seqstart(self, starts: Tensor) -> None:
        self._tensors["seqstart"] = starts

    @property
    def seqlen(self) -> Tensor:
        return self.tensor("seqlen")

    @seqlen.setter
    def seqlen(self, lengths: Tensor) -> None:
        self._tensors["seqlen"] = lengths

    def to(self, device: Any) -> Self:
        return replace(self, _tensors={x: self.tensor(x, device) for x in ("seqstart", "seqlen")})

    def intervals(self) -> Iterator[tuple[int, int]]:
        for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False):
            yield start, start + length

    def check_extent(self, name: str, tokens: int) -> None:
        if tokens != self.seqstart_py[-1]:
            raise ValueError(
                f"attn_bias covers {self.seqstart_py[-1]} tokens; expected {name}'s {tokens}"
            )

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts (1, tokens, ...) into batches of sequences, which have one sequence by default."""
        self.check_extent("the tensor", x.shape[1])
        starts, firsts = self.seqstart_py, accumulate(batch_sizes or [1] * len(self.seqlen_py))
        return [
            x[:, starts[a] : starts[b]].reshape(
                b - a, (starts[b] - starts[a]) // (b - a), *x.shape[2:]
            )
            for a, b in pairwise([0, *firsts])
        ]
