"""What a score program's form says about how to compute it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .program import FLOAT, INT, LONG, Node

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert": (1,)}  # of the linear operations
_STEPS = ("floor", "ceil", "round", "trunc", "floor_divide", "remainder", "fmod")
_LENGTHY = ("pow", "sin", "cos", "tan", "atan2", "floor_divide", "remainder", "fmod")


def feeding_steps(nodes: Sequence[Node]) -> set[int]:
    """The nodes from which an integer, a comparison or a step is computed."""
    found: set[int] = set()
    for i, node in reversed(list(enumerate(nodes))):
        if i in found or node.kind != FLOAT or node.operation in _STEPS:
            found.update(node.operands)
    return found


def only_adds(nodes: Sequence[Node]) -> bool:
    """Whether the derivative by the score is 1."""
    slopes: list[float] = []  # NaN unless it is constant
    for operation, kind, _, operands in nodes:
        if kind == FLOAT and (signs := _SIGNS.get(operation)):
            slopes.append(sum(sign * slopes[i] for sign, i in zip(signs, operands, strict=True)))
        else:
            slopes.append(math.nan if any(slopes[i] for i in operands) else operation == "score")
    return slopes[-1] == 1


class Course(NamedTuple):
    """How a node changes within one head's scores."""

    follows: frozenset[str]  # some of ROW, COLUMN and DIAGONAL
    slopes: tuple[int, ...] | None  # by the query and the key, if it is linear in them

    def sum_order(self) -> str:
        return "ELEMENT" if len(self.follows) > 1 else min(self.follows, default="ROW")

    def straight_slopes(self) -> tuple[int, ...] | None:
        """If its values in a tile lie between those at the corners, without overflow."""
        return self.slopes if self.slopes and max(map(abs, self.slopes)) == 1 else None


def cost(nodes: Sequence[Node]) -> int:
    """Roughly, the instructions that each score takes."""
    varying = (node for node, course in zip(nodes, courses(nodes), strict=True) if course.follows)
    return sum(
        5 if x.operation == "load" else 20 if x.kind == FLOAT and x.operation in _LENGTHY else 1
        for x in varying
    )


_LEAVES = {
    "score": Course(frozenset({"ROW", "COLUMN"}), None),
    "query": Course(frozenset({"ROW"}), (1, 0)),
    "key": Course(frozenset({"COLUMN"}), (0, 1)),
}


def courses(nodes: Sequence[Node]) -> list[Course]:
    found: list[Course] = []
    for operation, kind, _, operands in nodes:
        follows = frozenset(way for i in operands for way in found[i].follows)
        course = _LEAVES.get(operation) or Course(follows, None if follows else (0, 0))
        signs, parts = _SIGNS.get(operation, ()), [x for i in operands if (x := found[i].slopes)]
        if follows and kind in (INT, LONG) and len(signs) == len(parts) == len(operands):
            by_query, by_key = (
                sum(sign * slope for sign, slope in zip(signs, column, strict=True))
                for column in zip(*parts, strict=True)
            )
            is_diagonal = by_query == -by_key != 0
            course = Course(frozenset({"DIAGONAL"}) if is_diagonal else follows, (by_query, by_key))
        found.append(course)
    return found
