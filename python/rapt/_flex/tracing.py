"""Runs a score or mask function on symbols. That is quick enough for every call, so nothing has
to guard the variables that the function reads."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled
from torch.overrides import TorchFunctionMode

from .program import BOOL, FLOAT, INT, POSITION, Function, Node, as_text
from .rules import RULES, constant
from .symbols import Graph, Symbol, UntranslatableError

_FILLS = {torch.zeros: 0, torch.ones: 1}
_PYTHON_TYPES = ("bool", "int", "float", "index", "item", "tolist")
_VALUES = "a tensor's value in Python, as `if`, `and`, `or` and `item` do"


def _has_symbol(values: Iterable[Any]) -> bool:
    return any(
        isinstance(x, Symbol) or (isinstance(x, tuple | list) and _has_symbol(x)) for x in values
    )


def _name_of(function: Any) -> str:
    packet = getattr(function, "overloadpacket", function)
    name: str = getattr(packet, "_qualified_op_name", None) or function.__name__
    return name.removeprefix("aten::")


class _Tracer(TorchFunctionMode):
    """What touches no symbol runs as usual, and the result counts as captured."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.graph = Graph(device)
        self.computes_tensors = False
        self._tracks = torch.is_grad_enabled()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (_has_symbol(args) or _has_symbol(kwargs.values())):
            return self._run(function, args, kwargs)
        name = _name_of(function)
        if name == "__get__":
            return self._attribute(function, args[0])
        if function is Tensor.where:
            args = *args[1:2], args[0], *args[2:]
        result = self._translate(name, args, kwargs)
        # An autograd.Function turns off both modes, and `no_grad` only this one.
        is_cut_off = self._tracks and not torch.is_grad_enabled() and _is_fwd_grad_enabled()
        if is_cut_off and isinstance(result, Symbol):
            return RULES["detach"](self.graph, result)
        return result

    def _attribute(self, getter: Any, x: Symbol) -> Any:
        value = getter(x)
        if isinstance(value, Tensor):
            raise UntranslatableError(f"the attribute {getter.__self__.__name__}")
        return value

    def _translate(self, given: str, args: Any, kwargs: Any) -> Any:
        name, is_special = given.strip("_"), given.startswith("__")
        is_in_place = given.endswith("_") and not is_special
        if is_special and name not in RULES and name[0] in "ri" and name[1:] in RULES:
            is_in_place, args = name[0] == "i", args if name[0] == "i" else args[::-1]
            name = name[1:]
        if name not in RULES or (is_special and name in _PYTHON_TYPES):
            raise UntranslatableError(
                _VALUES if name in _PYTHON_TYPES else f"the operation {given}"
            )
        if is_in_place and not isinstance(args[0], Symbol):
            raise UntranslatableError(f"the operation {given} on a captured tensor")
        try:
            result = RULES[name](self.graph, *args, **kwargs)
        except TypeError as error:
            raise UntranslatableError(f"the operation {given} with these arguments") from error
        if not is_in_place:
            return result
        args[0].element = self.graph.lift(result, args[0].kind).element
        return args[0]

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Scalars become numbers, which need no copy to a GPU."""
        dtype, first = kwargs.get("dtype"), args[0] if args else None
        if function in (torch.tensor, torch.as_tensor, torch.scalar_tensor):
            if isinstance(first, int | float | torch.SymInt):
                is_real = function is torch.scalar_tensor
                return constant(
                    self.graph, (), first, dtype or (torch.float32 if is_real else None)
                )
        elif isinstance(first, tuple | list) and not first:
            if function in _FILLS:
                return constant(self.graph, (), _FILLS[function], dtype or torch.float32)
            if function is torch.full and len(args) == 2:
                return constant(self.graph, (), args[1], dtype)
        if _name_of(function).startswith("rand"):  # which would be one number for all scores
            raise UntranslatableError(f"the random numbers of {_name_of(function)}")
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result._base is None and result is not first:
            self.computes_tensors = True
        return result


def _trace(
    name: str, function: Callable[..., Any], kind: int, device: torch.device
) -> tuple[Function, bool]:
    tracer = _Tracer(device)
    g = tracer.graph
    inputs = [g.leaf("score", FLOAT)] if kind == FLOAT else []
    inputs += (g.leaf(part, INT) for part in POSITION)
    try:
        with torch._C._EnableTorchFunction(), tracer:
            result = function(*inputs)
        if not isinstance(result, Tensor) or result.shape.numel() != 1:
            raise ValueError(f"{name} returns {_described(result)}; expected a scalar tensor")
        result = g.lift(result)
        if kind == BOOL and result.kind != BOOL:
            raise ValueError(f"{name} returns {_described(result)}; expected the dtype torch.bool")
        node = result.element(tuple(g.literal(0) for _ in result.sizes))
    except UntranslatableError as error:
        raise UntranslatableError(
            f"{name} uses {error}, which rapt cannot translate"
        ).with_traceback(error.__traceback__) from None
    for x in g.tensors:
        if x.device != device and not (x.is_cpu and x.ndim == 0):
            raise ValueError(f"{name} reads a tensor on {x.device}; expected {device}, as query is")
    program = as_text([*g.nodes, Node("convert", kind, 0, (node,))])
    return Function(program, g.tensors, g.integers, g.reals), tracer.computes_tensors


def _described(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"a {x.dtype} tensor of shape {tuple(x.shape)}"
    return f"a value of type {type(x).__name__}"


def trace_score(score_mod: Callable[..., Any], device: torch.device) -> Function:
    return _trace("score_mod", score_mod, FLOAT, device)[0]


def trace_mask(mask_mod: Callable[..., Any], device: torch.device) -> tuple[Function, bool]:
    """Also whether it reads tensors that it computes, and that are therefore new each time."""
    with torch.no_grad():
        return _trace("mask_mod", mask_mod, BOOL, device)
