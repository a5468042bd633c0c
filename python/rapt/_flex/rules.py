"""PyTorch's functions and methods, by name, in terms of a program's operations.

A rule takes the graph and then the function's own arguments.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from .program import BOOL, FLOAT, INT, LONG
from .symbols import COMPARISONS, Graph, Symbol, UntranslatableError, kind_of

Rule = Callable[..., Any]
_Typed = TypeVar("_Typed", bound=Rule)
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[_Typed], _Typed]:
    def register(rule: _Typed) -> _Typed:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _unary(operation: str, least: int, g: Graph, input: Any) -> Symbol:
    return g.apply(operation, input, least=least)


def _binary(operation: str, least: int, g: Graph, input: Any, other: Any) -> Symbol:
    return g.apply(operation, input, other, least=least)


def _rounding(operation: str, g: Graph, input: Any) -> Symbol:
    x = g.lift(input)
    return g.apply(operation, x) if x.kind == FLOAT else _copy(g, x)


def _scaled(operation: str, g: Graph, input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return g.apply(operation, input, other if alpha == 1 else g.apply("mul", other, alpha))


def _logical(operation: str, g: Graph, *values: Any) -> Symbol:
    return g.apply(operation, *(g.lift(x, BOOL) for x in values))


def _reduction(
    operation: str, g: Graph, input: Any, dim: Any = None, keepdim: bool = False
) -> Symbol:
    x = g.lift(input, BOOL if operation.startswith("bitwise") else None)
    counts = x.kind == BOOL and operation in ("add", "mul")
    return g.fold(operation, g.lift(x, INT) if counts else x, dim, keepdim)


def _extreme(operation: str, g: Graph, input: Any, other: Any = None) -> Symbol:
    if other is not None and not isinstance(other, Tensor):
        raise UntranslatableError(f"{operation[:3]} over a dimension, with its indices")
    return _reduction(operation, g, input) if other is None else g.apply(operation, input, other)


_REAL = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh"
_REAL += " sigmoid erf detach"
_BITWISE = ("and", "or", "xor", "not")
RULES |= {name: partial(_unary, name, FLOAT) for name in _REAL.split()}
RULES |= {name: partial(_unary, name, INT) for name in ("neg", "abs", "sign")}
RULES |= {name: partial(_rounding, name) for name in ("floor", "ceil", "round", "trunc", "detach")}
RULES |= {
    name: partial(_binary, name, BOOL) for name in (*COMPARISONS, "mul", "minimum", "maximum")
}
RULES |= {name: partial(_binary, name, INT) for name in ("remainder", "fmod", "floor_divide")}
RULES |= {name: partial(_scaled, name) for name in ("add", "sub")}
RULES |= {f"logical_{name}": partial(_logical, f"bitwise_{name}") for name in _BITWISE}
RULES |= {name: partial(_binary, f"bitwise_{name}", BOOL) for name in _BITWISE[:3]}
RULES |= {
    "invert": partial(_unary, "bitwise_not", BOOL),
    "lshift": partial(_binary, "bitwise_left_shift", INT),
    "rshift": partial(_binary, "bitwise_right_shift", INT),
    "atan2": partial(_binary, "atan2", FLOAT),
    "sum": partial(_reduction, "add"),
    "prod": partial(_reduction, "mul"),
    "amin": partial(_reduction, "minimum"),
    "amax": partial(_reduction, "maximum"),
    "any": partial(_reduction, "bitwise_or"),
    "all": partial(_reduction, "bitwise_and"),
    "min": partial(_extreme, "minimum"),
    "max": partial(_extreme, "maximum"),
    "getitem": Graph.index,
    "index": lambda g, x, key: g.index(x, [slice(None) if i is None else i for i in key]),
    "reciprocal": lambda g, x: g.apply("div", 1, x, least=FLOAT),
    "square": lambda g, x: g.apply("mul", x, x),
    "isnan": lambda g, x: g.apply("ne", x, x),
    "isinf": lambda g, x: g.apply("eq", g.apply("abs", x), math.inf),
    "isfinite": lambda g, x: g.apply("lt", g.apply("abs", x), math.inf),
    "where": lambda g, condition, input, other: g.apply("where", condition, input, other),
    "masked_fill": lambda g, x, mask, value: g.apply("where", mask, g.lift(value, _kind(x)), x),
    "dim": lambda g, x: x.ndim,
    "len": lambda g, x: x.sizes[0],
    "size": lambda g, x, dim=None: x.shape if dim is None else x.sizes[dim],
    "numel": lambda g, x: math.prod(x.sizes),
    "is_floating_point": lambda g, x: x.kind == FLOAT,
}


def _kind(x: Tensor) -> int:
    return kind_of(x.dtype)


@_rule("clone", "contiguous", "positive", "pos", "alias", "lift_fresh_copy")
def _copy(g: Graph, x: Any, kind: int | None = None) -> Symbol:
    own = g.lift(x, kind)
    return g.symbol(own.kind, own.sizes, own.element)


@_rule("to", "type", "type_as", "_to_copy")
def _to(g: Graph, x: Any, *given: Any, dtype: Any = None, **_: Any) -> Symbol:
    for each in given:
        if isinstance(each, Tensor | torch.dtype):
            dtype = each.dtype if isinstance(each, Tensor) else each
        elif not isinstance(each, torch.device | bool | int) and "Tensor" in str(each):
            raise UntranslatableError("a conversion to a type of tensor")
    if dtype in (torch.uint8, torch.int8, torch.int16):
        raise UntranslatableError(f"a conversion to {dtype}")
    return _copy(g, x, None if dtype is None else kind_of(dtype))


RULES |= {
    name: partial(_copy, kind=kind)
    for kind, names in {BOOL: "bool", INT: "int", LONG: "long", FLOAT: "float double"}.items()
    for name in names.split()
}
RULES["half"] = RULES["bfloat16"] = RULES["float"]


def constant(g: Graph, sizes: Any, value: Any, dtype: torch.dtype | None) -> Symbol:
    kind = None if dtype is None else kind_of(dtype)
    is_flag = kind == BOOL and not isinstance(value, Tensor)
    x = g.lift(bool(value) if is_flag else value, kind)
    return g.symbol(x.kind, tuple(sizes), lambda _: x.element(()))


@_rule("new_full")
def _new_full(g: Graph, x: Any, size: Any, fill_value: Any, dtype: Any = None, **_: Any) -> Symbol:
    return constant(g, size, fill_value, dtype or x.dtype)


RULES |= {
    "new_ones": lambda g, x, size, **options: _new_full(g, x, size, 1, **options),
    "new_zeros": lambda g, x, size, **options: _new_full(g, x, size, 0, **options),
    "new_tensor": lambda g, x, data, **options: _new_full(g, x, (), data, **options),
    "ones_like": lambda g, x, **options: _new_full(g, x, x.shape, 1, **options),
    "zeros_like": lambda g, x, **options: _new_full(g, x, x.shape, 0, **options),
    "full_like": lambda g, x, fill_value, **options: _new_full(
        g, x, x.shape, fill_value, **options
    ),
}


@_rule("div")
def _divide(g: Graph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return g.apply("div", input, other, least=FLOAT)
    if rounding_mode == "trunc":
        input = g.apply("sub", input, g.apply("fmod", input, other))
    return g.apply("floor_divide", input, other, least=INT)


@_rule("pow")
def _power(g: Graph, input: Any, exponent: Any) -> Symbol:
    if type(exponent) in (int, float) and exponent in (1, 2, 3, 4):
        base = _copy(g, input, g.common_kind(input, exponent))
        return reduce(partial(g.apply, "mul"), [base] * int(exponent))
    kind, power = g.common_kind(input, exponent), g.apply("pow", input, exponent, least=FLOAT)
    return power if kind == FLOAT else g.lift(g.apply("round", power), kind)


@_rule("clamp", "clip")
def _clamp(g: Graph, input: Any, min: Any = None, max: Any = None) -> Symbol:
    """At a bound the whole gradient goes to the input, which `minimum` would halve."""
    x = g.lift(input)
    for bound, beyond in ((min, "lt"), (max, "gt")):
        if bound is not None:
            bound = g.lift(bound, g.common_kind(x, bound))
            x = g.apply("where", g.apply(beyond, x, bound), bound, x)
    return x


RULES["clamp_min"] = lambda g, x, min: _clamp(g, x, min=min)
RULES["clamp_max"] = lambda g, x, max: _clamp(g, x, max=max)


@_rule("embedding")
def _embedding(g: Graph, index: Any, weight: Any, **options: Any) -> Symbol:
    used = {name for name, x in options.items() if x is not None and x is not False}
    if used - {"norm_type"}:
        raise UntranslatableError(f"embedding with {min(used - {'norm_type'})}")
    return g.index(weight, index)


@_rule("unsqueeze")
def _unsqueeze(g: Graph, x: Symbol, dim: int) -> Symbol:
    return g.index(x, (*[slice(None)] * (dim % (x.ndim + 1)), None))


@_rule("squeeze")
def _squeeze(g: Graph, x: Symbol, dim: int | None = None) -> Symbol:
    goes = [n == 1 and dim in (None, d, d - x.ndim) for d, n in enumerate(x.sizes)]
    return g.index(x, [0 if each else slice(None) for each in goes])


@_rule("select")
def _select(g: Graph, x: Symbol, dim: int, index: Any) -> Symbol:
    return g.index(x, (*[slice(None)] * (dim % x.ndim), index))


@_rule("unbind")
def _unbind(g: Graph, x: Symbol, dim: int = 0) -> tuple[Symbol, ...]:
    return tuple(_select(g, x, dim, i) for i in range(x.sizes[dim]))


@_rule("dot", "inner", "matmul")
def _dot(g: Graph, x: Tensor, other: Tensor) -> Symbol:
    if not x.ndim or other.ndim != 1:
        raise UntranslatableError("a product whose second factor is not a vector")
    return g.fold("add", g.apply("mul", x, other), -1, False)


@_rule("mean")
def _mean(g: Graph, x: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    total = g.fold("add", g.lift(x), dim, keepdim)
    return _divide(g, total, math.prod(x.sizes) // math.prod(total.sizes))


@_rule("norm", "linalg_norm", "linalg_vector_norm")
def _norm(
    g: Graph, x: Symbol, p: Any = None, dim: Any = None, keepdim: bool = False, **rest: Any
) -> Symbol:
    if (
        p not in (None, "fro", 2)
        or any(rest.values())
        or (p == 2 and x.ndim > 1 and type(dim) is not int)
    ):
        raise UntranslatableError("a norm that is not a vector's length")
    squares = g.fold("add", g.apply("mul", x, x, least=FLOAT), dim, keepdim)
    return g.apply("sqrt", g.apply("where", g.apply("eq", squares, 0), 0, squares))  # of slope 0


def _activation(*names: str) -> Callable[[Rule], Rule]:
    """Those of `torch.nn.functional`, which may work in place."""

    def register(formula: Rule) -> Rule:
        def rule(g: Graph, x: Any, *options: Any, inplace: bool = False, **named: Any) -> Any:
            result = formula(g, x, *options, **named)
            if inplace:
                x.element = result.element
            return result

        return _rule(*names)(rule)

    return register


@_activation("relu")
def _relu(g: Graph, x: Any) -> Symbol:
    return g.apply("where", g.apply("le", x, 0), 0, x)


@_activation("leaky_relu")
def _leaky_relu(g: Graph, x: Any, negative_slope: float = 0.01) -> Symbol:
    return g.apply("where", g.apply("gt", x, 0), x, g.apply("mul", x, negative_slope))


@_activation("elu")
def _elu(g: Graph, x: Any, alpha: float = 1.0) -> Symbol:
    below = g.apply("expm1", _clamp(g, x, max=0))
    return g.apply("where", g.apply("gt", x, 0), x, g.apply("mul", below, alpha))


@_activation("silu")
def _silu(g: Graph, x: Any) -> Symbol:
    return g.apply("mul", x, g.apply("sigmoid", x))


@_rule("gelu")
def _gelu(g: Graph, x: Any, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        cubic = g.apply("add", x, g.apply("mul", _power(g, x, 3), 0.044715))
        step = g.apply("tanh", g.apply("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = g.apply("erf", g.apply("mul", x, math.sqrt(0.5)))
    return g.apply("mul", g.apply("mul", x, 0.5), g.apply("add", step, 1))


@_rule("softplus")
def _softplus(g: Graph, x: Any, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    scaled = g.apply("mul", x, beta, least=FLOAT)
    soft = g.apply("log1p", g.apply("exp", _clamp(g, scaled, max=threshold)))
    return g.apply("where", g.apply("gt", scaled, threshold), x, g.apply("div", soft, beta))


@_rule("log_sigmoid")
def _log_sigmoid(g: Graph, x: Any) -> Symbol:
    return _softplus(g, x, -1.0)


@_rule("approx::tanh")
def _approximate_tanh(g: Graph, x: Any) -> Symbol:
    """The operator and Function that FlexAttention's own examples define for a softcap."""
    result = g.apply("tanh", x, least=FLOAT)
    result.knows_derivative = True
    return result


_SYNONYMS = {
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "mul": "multiply",
    "sub": "subtract",
    "neg": "negative",
    "abs": "absolute",
    "sign": "sgn",
    "atan": "arctan",
    "sigmoid": "special_expit",
    "erf": "special_erf",
    "exp2": "special_exp2",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
RULES |= {other: RULES[name] for name, others in _SYNONYMS.items() for other in others.split()}
