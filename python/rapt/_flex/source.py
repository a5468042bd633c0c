"""Writes a score program and its derivatives in C, for src/cuda/common/score_function.h.

The text is made of this file's templates and of numbers of nodes and arguments, and nothing else.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from . import analysis
from .program import BOOL, FLOAT, POSITION, Function, Node, nodes_of

_TYPES = ("bool", "int32_t", "int64_t", "float")
_ELEMENTS = {
    torch.bool: ("uint8_t", "{} != 0"),
    torch.uint8: ("uint8_t", "{}"),
    torch.int8: ("int8_t", "{}"),
    torch.int16: ("int16_t", "{}"),
    torch.int32: ("int32_t", "{}"),
    torch.int64: ("int64_t", "{}"),
    torch.float16: ("uint16_t", "widen_f16({})"),
    torch.bfloat16: ("uint16_t", "float_from_bf16({})"),
    torch.float32: ("float", "{}"),
    torch.float64: ("double", "(float){}"),
}

# A value from the operands a, b and c. Then each operand's gradient, from the value y and its
# gradient g.
_OPERATIONS: dict[str, tuple[str, ...]] = {
    "convert": ("{a}", "{g}"),
    "detach": ("{a}",),
    "where": ("{a} ? {b} : {c}", "", "{a} ? {g} : 0", "{a} ? 0 : {g}"),
    "add": ("{a} + {b}", "{g}", "{g}"),
    "sub": ("{a} - {b}", "{g}", "-{g}"),
    "mul": ("{a} * {b}", "{g} * {b}", "{g} * {a}"),
    "div": (
        "{a} * fast_reciprocal({b})",
        "{g} * fast_reciprocal({b})",
        "-{g} * {y} * fast_reciprocal({b})",
    ),
    "neg": ("-{a}", "-{g}"),
    "abs": ("fabsf({a})", "{a} > 0 ? {g} : {a} < 0 ? -{g} : 0"),
    "sign": ("({a} > 0) - ({a} < 0)",),
    "minimum": (
        "{a} < {b} || {a} != {a} ? {a} : {b}",
        "{a} == {b} ? 0.5F * {g} : {a} > {b} ? 0 : {g}",
        "{a} == {b} ? 0.5F * {g} : {a} < {b} ? 0 : {g}",
    ),
    "maximum": (
        "{a} > {b} || {a} != {a} ? {a} : {b}",
        "{a} == {b} ? 0.5F * {g} : {a} < {b} ? 0 : {g}",
        "{a} == {b} ? 0.5F * {g} : {a} > {b} ? 0 : {g}",
    ),
    "floor_divide": ("rintf(({a} - real_remainder({a}, {b})) / {b})",),
    "remainder": ("real_remainder({a}, {b})", "{g}", "-{g} * rintf(({a} - {y}) / {b})"),
    "fmod": ("fmodf({a}, {b})", "{g}", "-{g} * rintf(({a} - {y}) / {b})"),
    "pow": (
        "powf({a}, {b})",
        "{b} == 0 ? 0 : {g} * {b} * powf({a}, {b} - 1)",
        "{a} == 0 && {b} >= 0 ? 0 : {g} * {y} * logf({a})",
    ),
    "exp": ("fast_exp2({a} * LOG2_E)", "{g} * {y}"),
    "exp2": ("fast_exp2({a})", "{g} * {y} * LN_2"),
    "expm1": ("expm1f({a})", "{g} * ({y} + 1)"),
    "log": ("fast_log2({a}) * LN_2", "{g} * fast_reciprocal({a})"),
    "log2": ("fast_log2({a})", "{g} * fast_reciprocal({a} * LN_2)"),
    "log10": ("log10f({a})", "{g} * fast_reciprocal({a} * 2.30258509F)"),
    "log1p": ("log1pf({a})", "{g} * fast_reciprocal({a} + 1)"),
    "sqrt": ("sqrtf({a})", "{g} * fast_reciprocal(2 * {y})"),
    "rsqrt": ("fast_reciprocal(sqrtf({a}))", "-0.5F * {g} * {y} * {y} * {y}"),
    "sin": ("sinf({a})", "{g} * cosf({a})"),
    "cos": ("cosf({a})", "-{g} * sinf({a})"),
    "tan": ("tanf({a})", "{g} * (1 + {y} * {y})"),
    "asin": ("asinf({a})", "{g} * fast_reciprocal(sqrtf(1 - {a} * {a}))"),
    "acos": ("acosf({a})", "-{g} * fast_reciprocal(sqrtf(1 - {a} * {a}))"),
    "atan": ("atanf({a})", "{g} * fast_reciprocal(1 + {a} * {a})"),
    "atan2": (
        "atan2f({a}, {b})",
        "{g} * {b} * fast_reciprocal({a} * {a} + {b} * {b})",
        "-{g} * {a} * fast_reciprocal({a} * {a} + {b} * {b})",
    ),
    "sinh": ("sinhf({a})", "{g} * coshf({a})"),
    "cosh": ("coshf({a})", "{g} * sinhf({a})"),
    "tanh": ("fast_tanh({a})", "{g} * (1 - {y} * {y})"),
    "sigmoid": ("fast_reciprocal(1 + fast_exp2({a} * -LOG2_E))", "{g} * {y} * (1 - {y})"),
    "erf": ("erff({a})", "{g} * 1.12837917F * fast_exp2({a} * {a} * -LOG2_E)"),
    "floor": ("floorf({a})",),
    "ceil": ("ceilf({a})",),
    "round": ("rintf({a})",),
    "trunc": ("truncf({a})",),
    "eq": ("{a} == {b}",),
    "ne": ("{a} != {b}",),
    "lt": ("{a} < {b}",),
    "le": ("{a} <= {b}",),
    "gt": ("{a} > {b}",),
    "ge": ("{a} >= {b}",),
    "bitwise_and": ("{a} & {b}",),
    "bitwise_or": ("{a} | {b}",),
    "bitwise_xor": ("{a} ^ {b}",),
    "bitwise_not": ("~{a}",),
    "bitwise_left_shift": ("(uint64_t){b} < 64 ? (int64_t)((uint64_t){a} << {b}) : 0",),
    "bitwise_right_shift": ("(int64_t){a} >> ((uint64_t){b} < 64 ? {b} : 63)",),
}
_OF_INTEGERS = {
    "abs": "{a} < 0 ? -{a} : {a}",
    "minimum": "{a} < {b} ? {a} : {b}",
    "maximum": "{a} > {b} ? {a} : {b}",
    "floor_divide": "{b} ? {a} / {b} - ({a} % {b} && ({a} ^ {b}) < 0) : 0",
    "remainder": "{b} ? {a} % {b} + ({a} % {b} && ({a} ^ {b}) < 0 ? {b} : 0) : 0",
    "fmod": "{b} ? {a} % {b} : 0",
}
# As PyTorch rounds them, or a distance on the edge of a bucket might fall into the next one.
_ROUNDED = {
    "mul": "rounded_product({a}, {b})",
    "div": "{a} / {b}",
    "exp": "expf({a})",
    "exp2": "exp2f({a})",
    "log": "logf({a})",
    "log2": "log2f({a})",
    "rsqrt": "1 / sqrtf({a})",
}
# These bound the time to compile, which follows the number of the function's copies.
_MOST_UNROLLED_COST, _MOST_DOUBLED_COST, _MOST_SUMMED_LOADS = 64, 40, 16

Layouts = tuple[tuple[torch.dtype, int, bool], ...]  # dtype, rank, and whether rows are dense


class Source(NamedTuple):
    defines: str  # for before the kernel's sources
    function: str  # and for after them


def layouts_of(function: Function) -> Layouts:
    return tuple((x.dtype, x.ndim, x.stride()[-1:] == (1,)) for x in function.tensors)


def pack_arguments(function: Function, gradients: Sequence[Tensor | None]) -> bytes:
    """Words of 64 bits: for each tensor its address, its gradient's, and for each dimension the
    size, the stride and the gradient's stride; then the integers; then the reals."""
    words: list[int] = []
    for x, gradient in zip(function.tensors, gradients, strict=True):
        twin = x if gradient is None else gradient
        words += x.data_ptr(), twin.data_ptr()
        words += chain(*zip(x.shape, x.stride(), twin.stride(), strict=True))
    words += function.integers
    reals = (ctypes.c_float(x).value for x in function.reals)  # which may overflow to infinity
    return struct.pack(f"<{len(words)}q{'f4x' * len(function.reals)}8x", *words, *reals)


def _filled(template: str, node: Node, **names: str) -> str:
    return template.format(
        **dict(zip("abc", (f"v{i}" for i in node.operands), strict=False)), **names
    )


class _Writer:
    """Node i has the value v<i> and the gradient g<i>, and argument i is w<i>."""

    def __init__(self, program: str, layouts: Layouts, integers: int) -> None:
        self.nodes, self.layouts = nodes_of(program), layouts
        *self.tensor_words, self.first_integer = 0, *accumulate(2 + 3 * x[1] for x in layouts)
        self.first_real = self.first_integer + integers
        reals = max((node.slot + 1 for node in self.nodes if node.operation == "real"), default=0)
        self.words = self.first_real + reals
        self.rounded, self.courses = (
            analysis.feeding_steps(self.nodes),
            analysis.courses(self.nodes),
        )
        self.checks: dict[str, None] = {}

    def address(self, load: Node, element: str, of_gradient: bool) -> str:
        """A thread's scores share a start, from which a straight last index is a constant."""
        first, is_dense = self.tensor_words[load.slot], self.layouts[load.slot][2]
        start, rest = f"({element} *)w{first + of_gradient}", "0"
        for dim, i in enumerate(load.operands):
            size, stride = f"w{first + 2 + 3 * dim}", f"w{first + 3 + 3 * dim + of_gradient}"
            inside, clamped = f"v{i}", f"(int64_t)index_within((int32_t)v{i}, {size})"
            is_last, slopes = dim == len(load.operands) - 1, self.courses[i].straight_slopes()
            factor = "" if is_last and (is_dense or of_gradient) else f" * {stride}"
            if slopes:
                self.checks[f"((uint64_t)v{i} < (uint64_t){size})"] = None
            if slopes and is_last:
                inside = f"({slopes[0]} * at.query_offset + {slopes[1]} * at.key_offset)"
                start += f" + (is_inside ? v{i} - {inside} : 0){factor}"
            term = f"(is_inside ? {inside} : {clamped}){factor}" if slopes else clamped + factor
            start, rest = (start, term) if is_last else (f"{start} + {term}", rest)
        return f"({element} *)kept_whole({start}) + {rest}"

    def value(self, i: int) -> str:
        operation, kind, slot, operands = node = self.nodes[i]
        leaves = {
            "score": "score",
            **{part: f"at.{part}" for part in POSITION},
            "literal": str(slot),
            "integer": f"w{self.first_integer + slot}",
            "real": f"float_from_bits((uint32_t)w{self.first_real + slot})",
        }
        if operation in leaves:
            return leaves[operation]
        if operation == "load":
            element, widening = _ELEMENTS[self.layouts[slot][0]]
            return widening.format(f"READ_ONLY({self.address(node, element, False)})")
        if (operation, kind, self.nodes[operands[0]].operation) == ("convert", FLOAT, "abs"):
            return _filled("fabsf((float){a})", self.nodes[operands[0]])  # which costs nothing
        if (operation, kind) == ("bitwise_not", BOOL):
            return _filled("!{a}", node)
        special = _OF_INTEGERS if kind != FLOAT else _ROUNDED if i in self.rounded else {}
        return _filled(special.get(operation, _OPERATIONS[operation][0]), node)

    def gradients(self, leaves: Sequence[int]) -> dict[int, str]:
        """Reverse mode, for the nodes between the result and the leaves, from the last."""
        varies = set(leaves)
        for i, node in enumerate(self.nodes):
            if node.kind == FLOAT and varies.intersection(node.operands):
                varies.add(i)
        terms: dict[int, list[str]] = {len(self.nodes) - 1: ["1"]}
        for i, node in reversed(list(enumerate(self.nodes))):
            rules = _OPERATIONS.get(node.operation, ())[1:] if i in terms else ()
            for j, rule in zip(node.operands, rules, strict=False):
                if j in varies:
                    terms.setdefault(j, []).append(f"({_filled(rule, node, y=f'v{i}', g=f'g{i}')})")
        return {i: " + ".join(terms[i]) for i in sorted(terms, reverse=True)}


@lru_cache(256)
def source_of(program: str, layouts: Layouts, integers: int, tracked: tuple[bool, ...]) -> Source:
    """With `tracked` tensors, the kernel also adds up their gradients."""
    writer = _Writer(program, layouts, integers)
    nodes = writer.nodes
    scores = [i for i, node in enumerate(nodes) if node.operation == "score"]
    loads = [
        i for i, x in enumerate(nodes) if x.operation == "load" and tracked and tracked[x.slot]
    ]
    gradients = writer.gradients(scores + loads)
    loads = [i for i in loads if i in gradients]
    slope = next((f"g{i}" for i in scores if i in gradients), "0")
    lines = [f"ARGUMENT(w{i}, {i});" for i in range(writer.words)]
    for i, kind in enumerate(_TYPES[node.kind] for node in nodes):
        lines.append(f"const {kind} v{i} = ({kind})({writer.value(i)});")
    lines += (f"const float g{i} = {terms};" for i, terms in gradients.items())
    lines.append(f"Logit logit = {{v{len(nodes) - 1}, {slope}, {' & '.join(writer.checks) or 1}}};")
    for number, i in enumerate(loads):
        lines.append(f"logit.partials[{number}] = g{i};")
        lines.append(f"logit.sums[{number}] = {writer.address(nodes[i], 'float', True)};")

    cost, is_summed = analysis.cost(nodes), len(loads) <= _MOST_SUMMED_LOADS
    orders = (writer.courses[i].sum_order() if is_summed else "ELEMENT" for i in loads)
    defines = {
        "SCORE_FUNCTION": 1,
        "ARGUMENT_WORDS": writer.words + 1,
        "IS_LONG_FUNCTION": int(cost > _MOST_UNROLLED_COST),
        "HAS_STRAIGHT_INDICES": int(bool(writer.checks) and cost <= _MOST_DOUBLED_COST),
        "HAS_SLOPES": int(bool(loads) or not analysis.only_adds(nodes)),
        "TRACKED_LOADS": len(loads),
        "SUMMED_LOADS": len(loads) * is_summed,
        "SUM_ORDERS": ", ".join(f"BY_{order}" for order in orders),
    }
    return Source(
        "".join(f"#define {name} {value}\n" for name, value in defines.items()),
        "DEVICE Logit score_function(float score, Position at, bool is_inside) {\n"
        + "".join(f"    {line}\n" for line in (*lines, "return logit;"))
        + "}\n",
    )
