"""A score or mask function as a list of scalar operations, of which the last gives the result.

A program holds no value, size or name of the user's. Captured tensors and Python numbers are its
arguments, so one kernel serves whatever they are.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

BOOL, INT, LONG, FLOAT = range(4)  # kinds, in the order of promotion
POSITION = ("batch", "head", "query", "key")


class Node(NamedTuple):
    """The operation is an elementwise function of `torch`, "score", a part of POSITION, or:

    literal         the small number `slot`
    integer, real   the argument of that sort with the number `slot`
    load            an element of the tensor with the number `slot`; the operands are its indices
    convert         its operand, as another kind
    """

    operation: str
    kind: int
    slot: int = 0
    operands: tuple[int, ...] = ()


class Function(NamedTuple):
    """The program is text, so that it passes through operators and keys caches."""

    program: str
    tensors: Sequence[Tensor]
    integers: Sequence[int]
    reals: Sequence[float]


class Load(NamedTuple):
    slot: int
    indices: tuple[Tensor, ...]
    value: Tensor


def as_text(nodes: Sequence[Node]) -> str:
    return ",".join(" ".join(map(str, (*node[:3], *node.operands))) for node in nodes)


@lru_cache(256)
def nodes_of(program: str) -> tuple[Node, ...]:
    return tuple(
        Node(operation, int(kind), int(slot), tuple(map(int, operands)))
        for operation, kind, slot, *operands in map(str.split, program.split(","))
    )


SAME_SCORE = as_text([Node("score", FLOAT), Node("convert", FLOAT, 0, (0,))])
ALL_VISIBLE = as_text([Node("literal", BOOL, 1), Node("convert", BOOL, 0, (0,))])


def reads(program: str, operation: str) -> bool:
    return any(node.operation == operation for node in nodes_of(program))


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """A scalar from the CPU is filled in, as a copy would wait and could not be captured."""
    return x if x.device == device else torch.full((), x.item(), dtype=x.dtype, device=device)


def _inside(index: Tensor, size: int) -> Tensor:
    """The CPU raises an IndexError. A GPU would lose its context instead."""
    return index if index.is_cpu else index.clamp(-size, size - 1)


def evaluate(
    function: Function,
    inputs: dict[str, Tensor],
    real: torch.dtype = torch.float32,
    tracked: Sequence[bool] = (),
) -> tuple[Tensor, list[Load]]:
    """For inputs that broadcast. Loads from `tracked` tensors become autograd's leaves."""
    nodes, device = nodes_of(function.program), inputs["key"].device
    last_uses = {i: user for user, node in enumerate(nodes) for i in node.operands}
    numbers = {"literal": range(2**31), "integer": function.integers, "real": function.reals}
    values: list[Any] = []
    loads = []
    for user, (operation, kind, slot, operands) in enumerate(nodes):
        given = [values[i] for i in operands]
        dtype = (torch.bool, torch.int64, torch.int64, real)[kind]
        if operation in inputs:
            value = inputs[operation]
        elif operation in numbers:
            wide = torch.float64 if kind == FLOAT else dtype  # a number may overflow to infinity
            value = torch.full((), numbers[operation][slot], dtype=wide, device=device).to(dtype)
        elif operation == "load":
            tensor = on_device(function.tensors[slot].detach(), device)
            indices = tuple(map(_inside, given, tensor.shape))
            value = torch.ops.aten.index(tensor, indices) if indices else tensor
            value = value.to(dtype).detach()
            if tracked and tracked[slot]:
                loads.append(Load(slot, indices, value.requires_grad_()))
        elif operation == "convert":
            value = given[0].to(dtype)
        else:
            value = getattr(torch, operation)(*given)
        values.append(value)
        for i in operands:
            if last_uses[i] == user:
                values[i] = None
    return values[-1], loads
