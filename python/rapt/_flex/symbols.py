"""What a traced function gets for tensors, and the operations that all others are made of."""

from collections.abc import Callable
from functools import cache, reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .program import BOOL, FLOAT, INT, LONG, Node

Index = tuple[int, ...]  # a node for each dimension

_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
_MOST_TERMS = 1024  # of a sum, which is written out
_PYTORCHS_INDEXING = "ModIndexBackward"
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# The first call may be what imports this module, under a tracer or in inference mode.
with _disable_current_modes(), torch.inference_mode(False):
    _NO_DATA = torch.empty((), device="meta")


class UntranslatableError(NotImplementedError):
    """Its argument names what a score or mask function does."""


def kind_of(dtype: torch.dtype) -> int:
    if dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return FLOAT
    if dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        return INT
    if dtype not in _DTYPES:
        raise UntranslatableError(f"the dtype {dtype}")
    return _DTYPES.index(dtype)


class Symbol(Tensor):
    """Any element of it can be asked for, so a captured tensor is read only where it is used."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    graph: "Graph"
    kind: int
    sizes: tuple[int, ...]
    element: Callable[[Index], int]
    knows_derivative: bool  # even if it comes out of an autograd.Function

    shape = property(lambda self: torch.Size(self.sizes))
    ndim = property(lambda self: len(self.sizes))
    dtype = property(lambda self: _DTYPES[self.kind])
    device = property(lambda self: self.graph.device)


class Graph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.nodes: dict[Node, int] = {}
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[float] = []

    def node(self, operation: str, kind: int, slot: int = 0, operands: Index = ()) -> int:
        return self.nodes.setdefault(Node(operation, kind, slot, operands), len(self.nodes))

    def literal(self, number: int) -> int:
        return self.node("literal", INT, number)

    def symbol(self, kind: int, sizes: tuple[int, ...], element: Callable[[Index], int]) -> Symbol:
        """It requires a gradient, so that an autograd.Function leaves its mark."""
        x = Tensor._make_subclass(Symbol, _NO_DATA, kind == FLOAT and torch.is_grad_enabled())
        x.graph, x.kind, x.sizes, x.element, x.knows_derivative = self, kind, sizes, element, False
        return x

    def scalar(self, kind: int, node: int) -> Symbol:
        return self.symbol(kind, (), lambda _: node)

    def leaf(self, operation: str, kind: int, slot: int = 0) -> Symbol:
        return self.symbol(kind, (), lambda _: self.node(operation, kind, slot))

    def lift(self, x: Any, kind: int | None = None) -> Symbol:
        """From a symbol, a captured tensor or a number."""
        if not isinstance(x, Tensor):
            x = self._number(x, kind == FLOAT)
        elif not isinstance(x, Symbol):
            x = self._capture(x)
        elif x.grad_fn and not x.knows_derivative and x.grad_fn.name() != _PYTORCHS_INDEXING:
            raise UntranslatableError(f"the autograd.Function of {x.grad_fn.name()}")
        own: Symbol = x
        if kind is None or kind == own.kind:
            return own
        element = own.element
        return self.symbol(kind, own.sizes, lambda i: self.node("convert", kind, 0, (element(i),)))

    def _number(self, x: Any, as_real: bool) -> Symbol:
        if isinstance(x, bool):
            return self.leaf("literal", BOOL, int(x))
        if isinstance(x, torch.SymInt) or (hasattr(x, "__index__") and not as_real):
            is_symbolic = isinstance(x, torch.SymInt)
            self.integers.append(x if is_symbolic else int(x))
            kind = INT if is_symbolic or -(2**31) <= x < 2**31 else LONG
            return self.leaf("integer", kind, len(self.integers) - 1)
        if not hasattr(x, "__float__"):
            raise UntranslatableError(f"a value of type {type(x).__name__}")
        self.reals.append(float(x))
        return self.leaf("real", FLOAT, len(self.reals) - 1)

    def _capture(self, x: Tensor) -> Symbol:
        if x.is_meta and self.device.type != "meta":  # only that makes one out of a symbol
            raise UntranslatableError("an autograd.Function or a meta tensor")
        slot = next((i for i, known in enumerate(self.tensors) if known is x), len(self.tensors))
        if slot == len(self.tensors):
            self.tensors.append(x)
        kind = kind_of(x.dtype)
        return self.symbol(kind, tuple(x.shape), lambda i: self.node("load", kind, slot, i))

    def common_kind(self, *values: Any) -> int:
        def kind(x: Any) -> int:
            if isinstance(x, Tensor):
                return kind_of(x.dtype)
            if isinstance(x, bool | torch.SymInt):
                return BOOL if isinstance(x, bool) else INT
            if hasattr(x, "__index__"):
                return INT if -(2**31) <= x < 2**31 else LONG
            return FLOAT

        return max(map(kind, values))

    def apply(self, operation: str, *values: Any, least: int = BOOL) -> Symbol:
        """An elementwise operation, on operands that are promoted to one kind and broadcast."""
        conditions = [self.lift(x, BOOL) for x in values[: operation == "where"]]
        kind = max(self.common_kind(*values[len(conditions) :]), least)
        operands = [*conditions, *(self.lift(x, kind) for x in values[len(conditions) :])]
        kind = BOOL if operation in COMPARISONS else kind
        if not any(x.sizes for x in operands):
            return self.scalar(
                kind, self.node(operation, kind, 0, tuple(x.element(()) for x in operands))
            )
        sizes = tuple(torch.broadcast_shapes(*(x.sizes for x in operands)))
        readers = [self._broadcast(x, sizes) for x in operands]
        return self.symbol(
            kind,
            sizes,
            cache(lambda i: self.node(operation, kind, 0, tuple(read(i) for read in readers))),
        )

    def _broadcast(self, x: Symbol, sizes: tuple[int, ...]) -> Callable[[Index], int]:
        first, element = len(sizes) - x.ndim, x.element
        repeats = [bool(own != size) for own, size in zip(x.sizes, sizes[first:], strict=True)]
        return lambda index: element(
            tuple(self.literal(0) if r else i for r, i in zip(repeats, index[first:], strict=True))
        )

    def fold(self, operation: str, x: Symbol, dim: Any, keepdim: bool) -> Symbol:
        """A reduction."""
        given = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        dims = sorted({d % x.ndim for d in given}) if x.ndim else []
        ranges = [range(int(x.sizes[d])) for d in dims]
        if not 0 < (count := torch.Size(map(len, ranges)).numel()) <= _MOST_TERMS:
            raise UntranslatableError(f"a reduction over {count} elements")
        kept, term_at = [d for d in range(x.ndim) if keepdim or d not in dims], x.element

        def element(index: Index) -> int:
            def term(numbers: tuple[int, ...]) -> int:
                nodes = dict(zip(kept, index, strict=True))
                nodes.update(zip(dims, map(self.literal, numbers), strict=True))
                return term_at(tuple(nodes[d] for d in range(len(nodes))))

            return reduce(
                lambda *pair: self.node(operation, x.kind, 0, pair), map(term, product(*ranges))
            )

        sizes = tuple(1 if d in dims else x.sizes[d] for d in kept)
        return self.symbol(x.kind, sizes, cache(element))

    def index(self, tensor: Any, key: Any) -> Symbol:
        """By scalars, slices, None and an ellipsis."""
        x, parts = self.lift(tensor), list(key) if isinstance(key, tuple | list) else [key]
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        rest = x.ndim - sum(part is not None and part is not ... for part in parts)
        if rest < 0:
            raise IndexError(f"too many indices for a tensor of dimension {x.ndim}")
        parts[at : at + 1] = [slice(None)] * rest
        sizes: list[int] = []
        readers: list[Callable[[Index], int]] = []
        for part in parts:
            if part is None:
                sizes.append(1)
            elif isinstance(part, slice):
                size, reader = self._slice(part, x.sizes[len(readers)], len(sizes))
                sizes.append(size)
                readers.append(reader)
            else:
                readers.append(self._position(part))
        element = x.element
        return self.symbol(x.kind, tuple(sizes), lambda i: element(tuple(r(i) for r in readers)))

    def _position(self, part: Any) -> Callable[[Index], int]:
        position = self.lift(part)
        if position.sizes or position.kind not in (INT, LONG):
            raise UntranslatableError("an index that is not one integer")
        node = position.element(())
        return lambda _: node

    def _slice(self, part: slice, size: int, dim: int) -> tuple[int, Callable[[Index], int]]:
        if any(isinstance(x, Tensor) for x in (part.start, part.stop, part.step)):
            raise UntranslatableError("a slice whose bounds are tensors")
        if part == slice(None):
            return size, lambda index: index[dim]
        taken = range(*part.indices(int(size)))
        end = taken.start + len(taken) * taken.step  # which negative indices count from

        def reader(index: Index) -> int:
            own = self.scalar(INT, index[dim])
            first = self.apply("where", self.apply("lt", own, 0), end, taken.start)
            return self.apply("add", self.apply("mul", own, taken.step), first).element(())

        return len(taken), reader
