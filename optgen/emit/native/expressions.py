"""IR nodes as C++ statements, for the CPU and CUDA alike."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optgen.emit.render import Names
from optgen.ir.labels import Labels
from optgen.ir.node import Node
from optgen.ir.ops import Type

C_TYPES = {
    "float64": "double",
    "float32": "float",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "int16": "short",
    "int8": "signed char",
    "uint8": "unsigned char",
}
VALUE_TYPES = {Type.REAL: "real", Type.BOOL: "bool", Type.BITS: "u32"}

_BITS, _COMPARE, _SUM, _PRODUCT, _UNARY, _ATOM = range(6)
_INFIX = {
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "lt": ("<", _COMPARE),
    "le": ("<=", _COMPARE),
    "eq": ("==", _COMPARE),
    "ne": ("!=", _COMPARE),
    "and": ("&", _BITS),
    "or": ("|", _BITS),
    "bits_add": ("+", _SUM),
    "bits_sub": ("-", _SUM),
    "bits_mul": ("*", _PRODUCT),
    "bits_and": ("&", _BITS),
    "bits_or": ("|", _BITS),
    "bits_xor": ("^", _BITS),
    "shift_left": ("<<", _BITS),
    "shift_right": (">>", _BITS),
}
_PREFIX = {"neg": "-", "not": "!"}
_SAME_NAME = (
    "sign",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "sin",
    "cos",
    "floor",
    "ceil",
    "atan2",
    "pow",
    "pattern",
)
_CALLS = {
    **{name: name for name in _SAME_NAME},
    "abs": "fabs",
    "mod": "modulo",
    "min": "minimum",
    "max": "maximum",
    "isfinite": "is_finite",
    "number": "as_number<real>",
    "bits_min": "minimum",
    "bits_max": "maximum",
    "to_bits": "u32",
    "from_bits": "real",
    "from_pattern": "from_pattern<real>",
    "seldom": "u32",
}
_QUICK_CALLS = {"div": "quick_divide", "sqrt": "quick_sqrt", "multiply_add": "fmaf"}
SPELLED = frozenset({*_INFIX, *_PREFIX, *_CALLS, "select"})
_LONGEST_INLINED = 72
_WIDEST_LINE = 112


class Code(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def literal(node: Node, dtype: str) -> Code:
    if node.type is not Type.REAL:
        value = node.attribute
        return Code(str(value).lower() if node.type is Type.BOOL else f"{value}u" if value < 1024 else f"0x{value:X}u")
    with np.errstate(all="ignore"):
        number = np.dtype(dtype).type(node.attribute)
    if math.isnan(number):
        return Code("not_a_number<real>()")
    magnitude = "infinity<real>()" if math.isinf(number) else str(abs(number)) + ("f" if dtype == "float32" else "")
    return Code(f"-{magnitude}", _UNARY) if np.signbit(number) else Code(magnitude)


def identifier(names: Names, wanted: str) -> str:
    """The trailing underscore keeps a spec's names apart from keywords, macros and the kernels' own names."""
    return names.fresh(wanted) + "_"


def declared(variables: Iterable[tuple[str, str]]) -> list[str]:
    """Lines that declare each variable, given as its type and its declarator. Those of a type share lines."""
    groups: dict[str, list[list[str]]] = {}
    for type, declarator in variables:
        lines = groups.setdefault(type, [])
        if not lines or len(", ".join([type, *lines[-1], declarator])) > _WIDEST_LINE:
            lines.append([])
        lines[-1].append(declarator)
    return [f"{type} {', '.join(line)};" for type, lines in groups.items() for line in lines]


@dataclass(kw_only=True)
class WorkCode:
    """What the structs of all passes have."""

    name: str
    level: str
    reductions: list[str]
    constants: list[tuple[str, str]]  # the type and the definition of each that differs from its base's
    types: list[str] = field(default_factory=list)

    @property
    def declarations(self) -> list[str]:
        constants = self.constants + [("int", f"REDUCTIONS = {len(self.reductions)}")] * bool(self.reductions)
        return [*self.types, *declared((f"static constexpr {type}", text) for type, text in constants)]


class Statements:
    """Writes nodes out in order. One gets a variable if the spec named it, or it is used twice, or it is long."""

    def __init__(self, dtype: str, names: Names, labels: Labels, is_quick: bool = False) -> None:
        """`is_quick` allows a GPU's approximate division and root, and its fused multiply-add."""
        self.lines: list[str] = []
        self._quick_calls = _QUICK_CALLS if is_quick else {}
        self._dtype, self._names, self._labels = dtype, names, labels
        self._codes: dict[Node, Code] = {}

    def bind(self, node: Node, text: str) -> None:
        self._codes[node] = Code(text)

    def declare(self, node: Node, text: str, wanted: str) -> None:
        name = identifier(self._names, wanted)
        self.lines.append(f"const {VALUE_TYPES[node.type]} {name} = {text};")
        self.bind(node, name)

    def compute(self, nodes: Iterable[Node], roots: Iterable[Node]) -> None:
        """`nodes` come after their arguments; those that are already bound are left as they are."""
        pending = [node for node in nodes if node not in self._codes]
        uses = Counter([*roots, *(argument for node in pending for argument in node.arguments)])
        for node in pending:
            if node.op == "const":
                continue
            code = self._codes[node] = self._operation(node)
            if node in self._labels or uses[node] > 1 or len(code.text) > _LONGEST_INLINED:
                self.declare(node, code.text, self._labels[node].name if node in self._labels else "t")

    def text(self, node: Node) -> str:
        return self._code(node).text

    def _code(self, node: Node) -> Code:
        return literal(node, self._dtype) if node.op == "const" else self._codes[node]

    def _operation(self, node: Node) -> Code:
        arguments = [self._code(argument) for argument in node.arguments]
        if node.op in self._quick_calls:
            return Code(f"{self._quick_calls[node.op]}({', '.join(argument.text for argument in arguments)})")
        if node.op in _INFIX:
            symbol, precedence = _INFIX[node.op]
            # Few readers know where C puts its bitwise operators.
            left, right = (_UNARY, _UNARY) if precedence == _BITS else (precedence, precedence + 1)
            return Code(f"{arguments[0].within(left)} {symbol} {arguments[1].within(right)}", precedence)
        if node.op in _PREFIX:
            return Code(_PREFIX[node.op] + arguments[0].within(_ATOM), _UNARY)
        if node.op == "select":
            # A call has both sides computed first, which leaves a loop with no branch to stop it vectorising.
            return Code(f"choose({', '.join(argument.text for argument in arguments)})")
        return Code(f"{_CALLS[node.op]}({', '.join(argument.text for argument in arguments)})")
