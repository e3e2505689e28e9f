"""IR nodes as C++ statements, for the CPU and CUDA alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from optgen.emit.operators import BITWISE, OPERATORS, Binds, Code
from optgen.emit.render import Names
from optgen.emit.statements import Loop, Statement, in_spec_order, lay_out, rolled, temporary, variables
from optgen.ir.labels import Labels
from optgen.ir.node import Node
from optgen.ir.ops import UNARY_FUNCTIONS, Type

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

_PREFIX = {"neg": "-", "not": "!"}
_CALLS = {
    **{name: name for name in (*UNARY_FUNCTIONS, "atan2", "pow", "pattern")},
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
    # A call has both sides computed first, which leaves a loop with no branch to stop it vectorising.
    "select": "choose",
}
_QUICK_CALLS = {"div": "quick_divide", "sqrt": "quick_sqrt", "multiply_add": "fmaf"}
SPELLED = frozenset({*OPERATORS, *_PREFIX, *_CALLS})
# The keywords of C++, and the macros without capitals that the usual compilers and libraries define.
CPP_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t char32_t char8_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto i386 if
    inline int linux long math_errhandling mutable namespace new noexcept not not_eq nullptr operator or or_eq
    private protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef
    typeid typename typeof union unix unsigned using virtual void volatile wchar_t while xor xor_eq
"""
# Windows' macros, and the names that a pass's own code has or calls.
_TAKEN = """
    near far small interface add are_fast array_of arrays as_number at bfloat16 block block_end block_max blocks
    buffer choose compute cos_of_draw decode encode fetch float16 folded found from_pattern guess held hyper i64
    identity in infinity is_fast is_set is_skipped item lane lane_end load log_of_draw map_lanes not_a_number
    operand parts_of position positions raise_lanes read read_row read_scales real reduction round spread square
    tables tensor u32 u64 write write_scale
"""
_RESERVED = frozenset([*CPP_WORDS.split(), *_TAKEN.split(), *_CALLS.values(), *_QUICK_CALLS.values()])
_WIDEST_LINE = 112


def literal(node: Node, dtype: str) -> Code:
    if node.type is not Type.REAL:
        value = node.attribute
        return Code(str(value).lower() if node.type is Type.BOOL else f"{value}u" if value < 1024 else f"0x{value:X}u")
    with np.errstate(all="ignore"):
        number = np.dtype(dtype).type(node.attribute)
    if math.isnan(number):
        return Code("not_a_number<real>()")
    magnitude = "infinity<real>()" if math.isinf(number) else str(abs(number)) + ("f" if dtype == "float32" else "")
    return Code(f"-{magnitude}", Binds.UNARY) if np.signbit(number) else Code(magnitude)


def identifier(names: Names, wanted: str) -> str:
    """Returns a fresh identifier, with a final underscore if it could be a keyword, a macro or a kernel's name."""
    name = names.fresh(wanted)
    return name + "_" * (name in _RESERVED or name == "I" or (len(name) > 1 and not name.islower()))


def declared(variables: Iterable[tuple[str, str]]) -> list[str]:
    """Declares each variable, given as its type and its declarator. Those of one type share lines."""
    groups: dict[str, list[list[str]]] = {}
    for type, declarator in variables:
        lines = groups.setdefault(type, [])
        if not lines or len(", ".join([type, *lines[-1], declarator])) > _WIDEST_LINE:
            lines.append([])
        lines[-1].append(declarator)
    return [f"{type} {', '.join(line)};" for type, lines in groups.items() for line in lines]


@dataclass(kw_only=True)
class WorkCode:
    """The parts that every pass's struct has."""

    name: str
    level: str
    reductions: list[str]
    constants: list[tuple[str, str]]  # the type and the definition of each that differs from its base's
    types: list[str] = field(default_factory=list)
    title: str = ""

    @property
    def declarations(self) -> list[str]:
        constants = self.constants + [("int", f"REDUCTIONS = {len(self.reductions)}")] * bool(self.reductions)
        return [*self.types, *declared((f"static constexpr {type}", text) for type, text in constants)]


class Statements:
    """The C++ that computes some values, in a scope of its own."""

    def __init__(self, dtype: str, names: Names, labels: Labels, is_quick: bool = False) -> None:
        """`is_quick` allows a GPU's approximate division and root, and its fused multiply-add."""
        self.lines: list[str] = []
        self._quick_calls = _QUICK_CALLS if is_quick else {}
        self._dtype, self._names, self._labels = dtype, Names(outer=names), labels
        self._codes: dict[Node, Code] = {}
        self._loads: dict[Node, tuple[str, str]] = {}

    def bind(self, node: Node, text: str) -> None:
        """Says that a value is already at hand as this text."""
        self._codes[node] = Code(text)

    def fix(self, node: Node, text: str, wanted: str) -> None:
        """Reads a value into a constant, on a line that comes before all others."""
        self.bind(node, name := identifier(self._names, wanted))
        self.lines.append(f"const {VALUE_TYPES[node.type]} {name} = {text};")

    def declare(self, node: Node, text: str, wanted: str) -> None:
        """Says how to read a value. All are read before anything is computed."""
        self._loads[node] = text, wanted

    def compute(self, roots: Sequence[Node]) -> None:
        def wanted(node: Node) -> str:
            return self._loads[node][1] if node in self._loads else temporary(node, self._labels)

        is_leaf = {*self._codes, *self._loads}.__contains__
        # With 8-bit state every instruction counts, and ptxas needs fewer when each result is finished in turn.
        nodes = in_spec_order(roots, {} if self._quick_calls else self._labels, is_leaf)
        layout = lay_out(nodes, roots, self._labels, is_leaf)
        # A value that is bound keeps its name to itself, by asking for one that no other value has.
        bound = {node: code.text for node, code in self._codes.items()}
        names = variables(layout, lambda x: "" if x in bound else wanted(x), partial(identifier, self._names), bound)
        self._codes |= {node: Code(name) for node, name in names.items()}
        types = {names[node]: VALUE_TYPES[node.type] for node in layout.nodes if node not in bound}
        loads = [(names[node], text) for node, (text, _) in self._loads.items() if node in names]
        self.lines += declared((types.pop(name), f"{name} = {text}") for name, text in loads)
        computed = (node for node in layout.nodes if node not in bound and node not in self._loads)
        steps = rolled(Statement(layout.quotes.get(x), names[x], self._operation(x).text) for x in computed)
        self.lines += _lines(steps, types)

    def text(self, node: Node) -> str:
        return self._code(node).text

    def _code(self, node: Node) -> Code:
        return literal(node, self._dtype) if node.op == "const" else self._codes.get(node) or self._operation(node)

    def _operation(self, node: Node) -> Code:
        arguments = [self._code(argument) for argument in node.arguments]
        if function := self._quick_calls.get(node.op) or _CALLS.get(node.op):
            return Code(f"{function}({', '.join(argument.text for argument in arguments)})")
        if node.op in _PREFIX:
            return Code(_PREFIX[node.op] + arguments[0].within(Binds.ATOM), Binds.UNARY)
        pattern, binds = OPERATORS[node.op]
        if binds in BITWISE:  # Few readers know where C puts these, so they always get parentheses.
            return Code(pattern.format(*(argument.within(Binds.UNARY) for argument in arguments)), Binds.CHOICE)
        return Code(pattern.format(arguments[0].within(binds), arguments[1].within(binds + 1)), binds)


def _lines(steps: Sequence[Statement | Loop], undeclared: dict[str, str]) -> Iterator[str]:
    """Prints statements and loops. `undeclared` holds the type of each variable until its first assignment."""
    for step in steps:
        if isinstance(step, Loop):
            body = [f"    {line}".rstrip() for line in _lines(step.body, {})]
            yield from declared((undeclared.pop(name), name) for name in _assigned(step) if name in undeclared)
            yield from [f"REPEAT({step.rounds}) {{", *body, "}"]
            continue
        if step.quote:
            yield f"// {step.quote}"
        yield f"{undeclared.pop(step.variable, '')} {step.variable} = {step.text};".lstrip()


def _assigned(step: Statement | Loop) -> list[str]:
    return [step.variable] if isinstance(step, Statement) else [name for each in step.body for name in _assigned(each)]
