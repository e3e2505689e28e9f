"""Prints IR as the body of a Python function over whole arrays, for NumPy or for jax.numpy.

Every value is an array with exactly the shape of its level, so that broadcasting does the rest. The helpers that the
printed code calls are in `support/`, and the printer records which.
"""

from __future__ import annotations

import builtins
import itertools
import keyword
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optgen.emit.operators import BITWISE, OPERATORS, Binds, Code
from optgen.emit.render import Names
from optgen.emit.statements import Loop, Statement, described, in_spec_order, lay_out, rolled, temporary, variables
from optgen.ir.branches import ALWAYS, When, in_blocks, needed_when
from optgen.ir.labels import Labels
from optgen.ir.node import (
    BATCH_AXIS,
    COLUMN_AXIS,
    ONE,
    ROW_AXIS,
    Level,
    Node,
    Operand,
    argument_levels,
    find,
    in_order,
    length_text,
)
from optgen.ir.ops import (
    BLOCK,
    BLOCK_OPS,
    COSTLY_OPS,
    DECOMPOSITIONS,
    IDENTITIES,
    MATRIX_OPS,
    OPS,
    PRODUCT_OPS,
    REDUCTIONS,
    REORDERINGS,
    SOLVES,
    UNARY_FUNCTIONS,
    Type,
)


def _calls(*same: str, **renamed: str) -> dict[str, Code]:
    names = {name: name for name in same} | renamed
    return {op: Code(f"{{xp}}.{name}({', '.join(['{}'] * len(OPS[op].arguments))})") for op, name in names.items()}


SPELLINGS: dict[str, Code] = {
    **_calls(*UNARY_FUNCTIONS, "isfinite"),
    **_calls(atan2="arctan2", min="minimum", max="maximum", bits_min="minimum", bits_max="maximum", select="where"),
    **OPERATORS,
    "mod": Code("{} % {}", Binds.PRODUCT),
    "pow": Code("{} ** {}", Binds.POWER),
    "neg": Code("-{}", Binds.UNARY),
    "not": Code("~{}", Binds.UNARY),
    "number": Code("{real}({})"),
    "from_bits": Code("{real}({})"),
    "to_bits": Code("u32({})"),
    "seldom": Code("u32({})"),
    "pattern": Code("f32({}).view(u32)"),
    "from_pattern": Code("u32({}).view(f32)"),
}

FOLLOWS_PARAM = "real"  # in place of a dtype: float64 for such a param, and else float32
_CASTS = {"float32": "f32", "float64": "f64", FOLLOWS_PARAM: FOLLOWS_PARAM}
_MODULE_NAMES = """math np jnp computed_once f32 f64 u32 tensor model batch rows columns shape name hypers axis_length
named positions repeated block_max product sum_of sum_squares_of amax_of amin_of touched rounded keeping_nan
whole_shape shard_of across_shards eigh qr svd solve_triangular diagonal argsort take eye places only_if branch
real view into_blocks from_blocks"""
RESERVED = frozenset([*keyword.kwlist, *dir(builtins), *_MODULE_NAMES.split()])
_WIDEST_LINE = 112


def quoted(text: str) -> str:
    escaped = ascii(text)
    return escaped if '"' in escaped else f'"{escaped[1:-1]}"'


def literal(value: object) -> str:
    """Returns the Python for a setting's value. A schedule or an array cannot be written down, and becomes `...`."""
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' * (value < 0)}np.{abs(value)}"
    return quoted(value) if isinstance(value, str) else repr(value) if isinstance(value, int | float | None) else "..."


def _split_values(roots: Sequence[Node]) -> set[Node]:
    """Finds the values that a codec spreads over two arrays.

    XLA would compute each twice, and might round them apart.
    """
    scaled = in_order(
        (node for node in in_order(roots) if node.op == "block_max"), stop=lambda node: node.op == "pattern"
    )
    patterns = [node for node in in_order(roots) if node.op == "pattern" and node.arguments[0].arguments]
    return {node.arguments[0] for node in patterns if node in roots or node.arguments[0] in roots or node in scaled}


def _reduced_extremes(roots: Sequence[Node]) -> frozenset[Node]:
    """Finds each `min` and `max` of arrays that XLA may fuse into a reduction or a product, where it drops NaNs."""
    extremes = find(find(roots, [*REDUCTIONS, *COSTLY_OPS]), ["min", "max"])
    return frozenset(node for node in extremes if not node.level.within(Level.TENSOR))


def _side_by_side(reads: Iterable[Statement]) -> list[str]:
    """Joins assignments that do not depend on each other, as many to a line as fit."""

    def joined(row: Sequence[Statement]) -> str:
        return f"{', '.join(each.variable for each in row)} = {', '.join(each.text for each in row)}"

    rows: list[list[Statement]] = []
    for read in (each for each in reads if each.variable != each.text):
        if not rows or len(joined([*rows[-1], read])) > _WIDEST_LINE:
            rows.append([])
        rows[-1].append(read)
    return list(map(joined, rows))


def _lines(steps: Iterable[Statement | Loop]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Loop):
            yield from [f"for _ in range({step.rounds}):", *(f"    {line}" for line in _lines(step.body))]
        else:
            yield from [f"# {step.quote}"] * bool(step.quote)
            yield f"{step.variable} = {step.text}"


class Body(NamedTuple):
    lines: list[str]
    results: list[str]


@dataclass(frozen=True)
class Printer:
    xp: str  # "np" or "jnp"
    labels: Labels = field(default_factory=dict)
    given: Mapping[Node, str] = field(default_factory=dict)  # values computed elsewhere, and how to read each
    dtype: str = "float64"
    matmul_dtype: str = "float64"
    has_matrices: bool = False  # whether arrays are seen as (*batch, rows, columns)
    has_padding: bool = False  # whether some rows are only there to keep shapes static
    has_ids: bool = False  # whether the arrays hold only the rows `tensor.ids`
    has_repeats: bool = False  # whether an id may come more than once
    has_shards: bool = False  # whether an array may be one shard of its tensor, under shard_map
    on_host: bool = False  # whether the function takes `shape`, `name` and `hypers` in place of a tensor
    extremes: frozenset[Node] = frozenset()  # each `min` and `max` that needs a helper to keep a NaN
    # for the body being printed: when each node's value is read
    needs: Mapping[Node, When] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # the names that the printed code needs from outside its function

    def use(self, name: str) -> str:
        """Records that the printed code needs this name, and returns it."""
        self.used.add(name)
        return name

    def took(self, name: str) -> bool:
        """Whether the code printed since the last call has used this name, which each function defines for itself."""
        was_used = name in self.used
        self.used.discard(name)
        return was_used

    def body(self, roots: Sequence[Node]) -> Body:
        """Prints the statements that compute the roots, and an expression for each root."""
        printer = replace(self, needs=needed_when(roots, self.given.__contains__))
        if self.xp == "jnp":
            return replace(printer, extremes=_reduced_extremes(roots))._body(roots, _split_values(roots))
        return printer._body(roots, set())

    def _body(self, roots: Sequence[Node], split: set[Node]) -> Body:
        needs, is_leaf = self.needs, self.given.__contains__
        tests = {node: [test.condition for case in when for test in case] for node, when in needs.items()}
        apart = {node for node, when in needs.items() if when != ALWAYS}
        nodes = in_blocks(needs) if apart else in_spec_order(roots, self.labels, is_leaf)
        crossing = {x for node in nodes if not is_leaf(node) for x in node.arguments if needs[x] != needs[node]}
        layout = lay_out(nodes, roots, self.labels, is_leaf, split | crossing, tests)
        arguments = {node: name for node in layout.nodes if node not in apart and (name := self._argument(node))}
        names = variables(layout, self._wanted_name, Names(self._reserved()).fresh, arguments, apart)

        def statement(node: Node) -> Statement:
            text = self._definition(node, names).text
            text = f"{self.use('computed_once')}({text})" if node in split else text
            return Statement(layout.quotes.get(node), names[node], text)

        lines, end = [], 0
        for when, run in itertools.groupby(layout.nodes, needs.__getitem__):
            block = list(run)
            end += len(block)
            leaves = list(itertools.takewhile(lambda node: is_leaf(node) or not node.arguments, block))
            kinds = [[x for x in leaves if (x.op == "hyper") == is_hyper] for is_hyper in (True, False)]
            body = [line for kind in kinds for line in _side_by_side(map(statement, kind))]
            body += _lines(rolled(map(statement, block[len(leaves) :])))
            lines += self._under(when, body, [names[node] for node in block if layout.last_use[node] >= end], names)
        return Body(lines, [self._code(root, names).text for root in roots])

    def _reserved(self) -> Collection[str]:
        return {*RESERVED, *self.given.values()}

    def _argument(self, node: Node) -> str | None:
        """Returns the variable that already holds this leaf, if one does."""
        return self.given.get(node) if self.on_host else None

    def _under(self, when: When, lines: list[str], results: list[str], variables: Mapping[Node, str]) -> list[str]:
        """Puts the lines under the condition on which they are needed. Later lines read the variables in `results`."""
        if when == ALWAYS:
            return lines
        negation, both, either = ("not ", " and ", " or ") if self.xp == "np" else ("~", " & ", " | ")
        cases = (both.join(negation * (not test.outcome) + variables[test.condition] for test in case) for case in when)
        condition, indented, names = either.join(cases), [f"    {line}" for line in lines], ", ".join(results)
        if self.xp == "np":
            return [f"if {condition}:", *indented]
        call = f"{names} = {self.use('only_if')}({condition}, branch)"
        return ["", "def branch():", *indented, f"    return {names}", "", call]

    def stored(self, operand: Operand, value: Node, text: str) -> str:
        """Returns the text of a value to store: a scalar, or an array with as many elements as the operand."""
        if value.level.within(Level.TENSOR):
            return text
        text = self._spread(text, value.level, operand.level)
        return f"({text}).reshape(tensor.param.size // {BLOCK}, {BLOCK})[:, 0]" if operand.block > 1 else text

    def _wanted_name(self, node: Node) -> str:
        if node in self.labels:
            return self.labels[node].name
        if node.op in ("load", "fact"):
            return described(node, {})
        if node.op == "hyper":
            return "_".join([node.attribute.name, *map(str, node.attribute.path)])
        if node in self.given:
            return "total"
        return "position" if node.op == "position" else temporary(node, {})

    def _code(self, node: Node, variables: Mapping[Node, str]) -> Code:
        return Code(variables[node]) if node in variables else self._definition(node, variables)

    def _definition(self, node: Node, variables: Mapping[Node, str]) -> Code:
        if node in self.given:
            return Code(self.given[node])
        if node.op == "const":
            return self._constant(node.attribute, node.type)
        if not node.arguments:
            return Code(self._leaf(node))
        arguments = [self._code(argument, variables) for argument in node.arguments]
        if node.op in OPS:
            is_branch = self.xp == "np" and any(self._may_be_skipped(x, node) for x in node.arguments[1:])
            return self._choice(node, arguments) if is_branch else self._elementwise(node, arguments)
        if node.op in ("matmul", "rounded") and self._rounds_nothing(node):
            if node.op == "rounded":
                return arguments[0]
            if self.xp == "np":
                return Code(f"{arguments[0].within(Binds.PRODUCT)} @ {arguments[1].within(Binds.UNARY)}", Binds.PRODUCT)
            return Code(f"{self.use('product')}({arguments[0].text}, {arguments[1].text}, {self._cast(node.level)})")
        if node.op == "part":
            return Code(self._converted(f"{arguments[0].text}[{node.attribute}]", self.dtype, node.level))
        return Code(self._structural(node, [argument.text for argument in arguments]))

    def _rounds_nothing(self, node: Node) -> bool:
        """Whether a product's factors are whole matrices that already have `matmul_dtype`, as its result does."""
        levels = argument_levels(node)
        are_whole = levels == tuple(argument.level for argument in node.arguments)
        return self.matmul_dtype == self.dtype and are_whole and all(x.is_fine for x in (node.level, *levels))

    def _constant(self, value: float, type: Type) -> Code:
        if type is Type.BITS:
            return Code(f"0x{int(value):X}" if value > 255 else str(value))
        text = literal(value)
        return Code(text, Binds.UNARY if text.startswith("-") else Binds.ATOM)

    def _dtype(self, level: Level) -> str:
        return self.dtype if level.is_fine else "float64"

    def _cast(self, level: Level) -> str:
        return "np.float64" if self.on_host else self.use(_CASTS[self._dtype(level)])

    def _matmul_dtype(self) -> str:
        return self.use(FOLLOWS_PARAM) if self.matmul_dtype == FOLLOWS_PARAM else quoted(self.matmul_dtype)

    def _leaf(self, node: Node) -> str:
        owner = "" if self.on_host else "model." if node.level == Level.MODEL else "tensor."
        if node.op == "hyper":
            path = "".join(f"[{index}]" for index in node.attribute.path)
            return f"{self._cast(node.level)}({self._hyper(node.attribute.name, owner)}{path})"
        if node.op == "named":
            return f"{self.use('named')}(name, [{', '.join(map(quoted, node.attribute))}])"
        if node.op == "position":
            return self._shaped(self._positions(node.attribute), node.level)
        if node.op == "load":
            return self._load(node.attribute, owner)
        if node.op == "eye":
            return f"{self._cast(node.level)}({self.use('eye')}({self.xp}, {self._shape(node.level)}))"
        if node.op == "place":
            firsts = f"{self._shaped(self._positions(0), Level.ELEMENT)}[..., :1, :1]" if self.has_shards else ""
            matrices = f", {firsts} // max(rows * columns, 1)" * self.has_shards
            return f"{self.use('places')}({self.xp}, {self._shape(node.level)}{matrices})"
        kind, axis = node.attribute
        if kind == "extent":
            text = f"{self.use('axis_length')}({self._whole_shape()}, {axis})"
        elif kind == "numel":
            text = f"{self.use('math')}.prod({self._whole_shape()})"
        else:
            text = f"len({self._whole_shape()})" if kind == "ndim" else "tensor.index"
        return f"{self._cast(node.level)}({text})"

    def _whole_shape(self) -> str:
        return f"{self.use('whole_shape')}(tensor)" if self.has_shards else "shape" if self.on_host else "tensor.shape"

    def _positions(self, half: int) -> str:
        ids = ", tensor.ids" if self.has_ids else ""
        shard = f", shard={self.use('shard_of')}(tensor)" if self.has_shards else ""
        text = f"{self.use('positions')}({self.xp}, tensor, {half}, {self._whole_shape()}{ids}{shard})"
        return f"{self.use('repeated')}({text}, tensor)" if half and self.has_repeats else text

    def _hyper(self, name: str, owner: str) -> str:
        return f"{owner}hypers[{quoted(name)}]"

    def _array(self, operand: Operand, owner: str) -> str:
        holder = {"state": "state", "input": "inputs"}.get(operand.role)
        return f"{owner}{holder}[{quoted(operand.name)}]" if holder else f"tensor.{operand.role}"

    def _load(self, operand: Operand, owner: str) -> str:
        text = self._array(operand, owner)
        if operand.block > 1:
            text = f"{text}.repeat({BLOCK}, axis=1).reshape(tensor.param.shape)"
        cast = self.use("u32") if operand.type is Type.BITS else self._cast(operand.level)
        return f"{cast}({self._shaped(text, operand.level)})"

    def _shape(self, level: Level) -> str:
        return self.level_shape(level) if self.has_matrices else "tensor.param.shape"

    def level_shape(self, level: Level) -> str:
        """Prints a level's shape in terms of the names that `axes_of` defines."""
        return f"(*{self.use('batch')}, {', '.join(map(self._length, level.axes))})"

    def axes_of(self, view: str) -> list[str]:
        """Returns the line that names the axes, if the code printed since the last call needs them."""
        return [f"*batch, rows, columns = (1, 1)[len({view}):] + {view}"] * self.took("batch")

    def dtype_of(self, param: str) -> list[str]:
        """Returns the line that names the working dtype, if the code printed since the last call needs it."""
        line = f"{FOLLOWS_PARAM} = {self.xp}.float64 if {param}.dtype == np.float64 else {self.xp}.float32"
        return [line] * self.took(FOLLOWS_PARAM)

    def view_lines(self, view: Sequence[Node]) -> list[str]:
        lines, lengths = self.body(view)
        return [*lines, f"view = tuple(map(int, [{', '.join(lengths)}]))"]

    def _length(self, length: Node | None) -> str:
        text = re.sub("floor|ceil|sqrt", lambda name: f"{self.use('math')}.{name[0]}", length_text(length))
        return f"int({text})" if re.search("[/.]", text) else text

    def _shaped(self, text: str, level: Level) -> str:
        return f"{text}.reshape{self._shape(level)}" if self.has_matrices and not level.within(Level.TENSOR) else text

    def _spread(self, text: str, level: Level, target: Level) -> str:
        return text if level == target else f"{self.xp}.broadcast_to({text}, {self._shape(target)})"

    def _elementwise(self, node: Node, arguments: list[Code]) -> Code:
        real = self._cast(node.level)
        for index, argument in enumerate(node.arguments):
            is_wider = argument.type is Type.REAL and self._dtype(argument.level) != self._dtype(node.level)
            if is_wider and argument.op != "const":
                arguments[index] = Code(f"{real}({arguments[index].text})")
        pattern, binds = SPELLINGS[node.op]
        if binds is Binds.ATOM:
            texts = [argument.text for argument in arguments]
        elif binds is Binds.POWER:
            texts = [arguments[0].within(Binds.ATOM), arguments[1].within(Binds.UNARY)]
        elif binds in BITWISE:  # Few readers know how tightly these bind.
            left, right = arguments
            texts = [left.within(binds if left.binds is binds else Binds.UNARY), right.within(Binds.UNARY)]
        else:
            texts = [argument.within(binds + index) for index, argument in enumerate(arguments)]
        text = pattern.format(*texts, xp=self.xp, real=real)
        self.used.update(("u32", "f32") if node.op in ("to_bits", "seldom", "pattern", "from_pattern") else ())
        if node in self.extremes:
            text = f"{self.use('keeping_nan')}({text.replace('(', ', ', 1)}"
        is_untyped = node.op == "select" and all(side.op == "const" for side in node.arguments[1:])
        is_narrower = node.op == "from_pattern" and self._dtype(node.level) != "float32"
        return Code(f"{real}({text})") if is_untyped or is_narrower else Code(text, binds)

    def _may_be_skipped(self, argument: Node, reader: Node) -> bool:
        is_branch = reader.op in ("select", "and", "or") and reader.arguments[0].level.within(Level.TENSOR)
        return is_branch and argument.op != "const" and self.needs[argument] not in (ALWAYS, self.needs[reader])

    def _choice(self, node: Node, arguments: list[Code]) -> Code:
        """Prints a branch for NumPy, which reads only the side that is taken."""
        pairs = zip(arguments[1:], node.arguments[1:], strict=True)
        sides = [self._held(code.within(Binds.COMPARISON), side, node.level) for code, side in pairs]
        if node.op != "select":
            settled = self._spread(f"np.{node.op == 'or'}_", Level.TENSOR, node.level | Level.TENSOR)
            sides.insert(node.op == "and", settled)
        return Code(f"{sides[0]} if {arguments[0].within(Binds.COMPARISON)} else {sides[1]}", Binds.CHOICE)

    def _held(self, text: str, value: Node, level: Level) -> str:
        """Converts a value's text to the dtype and the shape of a level."""
        if value.type is Type.REAL:
            text = self._converted(text, None if value.op == "const" else self._dtype(value.level), level)
        return text if level.within(Level.TENSOR) else self._spread(text, value.level, level)

    def _converted(self, text: str, dtype: str | None, level: Level) -> str:
        return text if dtype == self._dtype(level) else f"{self._cast(level)}({text})"

    def _linear_algebra(self, node: Node, texts: list[str]) -> str:
        """Prints a matrix function. Decompositions and solves run in the working dtype; the rest only move numbers."""
        if node.op in COSTLY_OPS:
            dtypes = (None if x.op == "const" else self._dtype(x.level) for x in node.arguments)
            texts = [self._converted(text, dtype, Level.ELEMENT) for text, dtype in zip(texts, dtypes, strict=True)]
        if node.op in DECOMPOSITIONS:
            rank = f", {self._length(node.level.across)}" * (node.op == "svd")
            return f"{self.use(node.op)}({self.xp}, {texts[0]}{rank})"
        if node.op in SOLVES:
            transposed = ", transposed=True" * (node.op == "solve_transposed")
            text = f"{self.use('solve_triangular')}({', '.join(texts)}{transposed})"
        elif node.op in REORDERINGS:
            axis = -1 if argument_levels(node)[-1].down in (None, ONE) else -2
            text = f"{self.use(node.op.split('_')[0])}({self.xp}, {', '.join(texts)}, axis={axis})"
        elif node.op in BLOCK_OPS:
            self.use("batch")  # which defines the rows and the columns too
            if (partition := node.level.partition) is None:
                text = f"{self.use(node.op)}({self.xp}, rows, columns, {', '.join(texts)})"
            else:
                edges = ", is_bottom=True" * partition.is_bottom + ", is_right=True" * partition.is_right
                lengths = f"{self._length(partition.down)}, {self._length(partition.across)}"
                text = f"{self.use(node.op)}({texts[0]}, {lengths}{edges})"
        elif node.op == "triu":
            text = f"{self.xp}.triu({texts[0]})"
        else:
            text = f"{self.use('diagonal')}({self.xp}, {texts[0]})"
        return f"{self._cast(node.level)}({text})"

    def _structural(self, node: Node, texts: list[str]) -> str:
        x, *others = (
            self._spread(text, argument.level, level)
            for text, argument, level in zip(texts, node.arguments, argument_levels(node), strict=True)
        )
        if node.op in REDUCTIONS:
            reduced = node.attribute & ~node.level
            if self.has_padding and reduced & ROW_AXIS:
                x = f"{self.use('touched')}({x}, tensor, {literal(IDENTITIES[REDUCTIONS[node.op]])})"
            source, target = node.attribute, node.level
            axes = (-2,) * (source.down is not target.down) + (-1,) * (source.across is not target.across)
            axis = "" if node.level == Level.TENSOR else f", axis={axes[0] if len(axes) == 1 else axes}"
            text = f"{self.use(f'{node.op}_of')}({x}{axis})"
            if not self.has_shards:
                return text
            crossed = {"batch": BATCH_AXIS, "rows": ROW_AXIS, "columns": COLUMN_AXIS}
            kinds = tuple(kind for kind, bits in crossed.items() if reduced & bits)
            return f"{self.use('across_shards')}({text}, tensor, {quoted(REDUCTIONS[node.op])}, {literal(kinds)})"
        if node.op == "matmul":
            return f"{self._cast(node.level)}({self.use('product')}({x}, {others[0]}, {self._matmul_dtype()}))"
        if node.op == "rounded":
            cast = self._cast(node.level)
            return f"{cast}({self.use('rounded')}({cast}({x}), {self._matmul_dtype()}))"
        if node.op in MATRIX_OPS and node.op not in PRODUCT_OPS:
            return self._linear_algebra(node, [x, *others])
        if node.op == "block_max":
            return f"{self.use('block_max')}({x}, {BLOCK})"
        if node.arguments[0].op == "const" or self._dtype(node.arguments[0].level) != self._dtype(node.level):
            x = f"{self._cast(node.level)}({x})"
        return f"{self.xp}.matrix_transpose({x})" if node.op == "transpose" else f"{self.xp}.asarray({x})"
