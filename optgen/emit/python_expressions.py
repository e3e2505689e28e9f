"""Prints the operations of the IR as Python expressions over whole arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from optgen.emit.operators import BITWISE, OPERATORS, Binds, Code
from optgen.emit.python_leaves import LeafPrinter
from optgen.emit.python_text import literal, quoted
from optgen.ir.branches import ALWAYS, When
from optgen.ir.node import BATCH_AXIS, COLUMN_AXIS, ONE, ROW_AXIS, Level, Node, argument_levels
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


@dataclass(frozen=True, kw_only=True)
class ExpressionPrinter(LeafPrinter):
    given: Mapping[Node, str] = field(default_factory=dict)  # values computed elsewhere, and how to read each
    extremes: frozenset[Node] = frozenset()  # each `min` and `max` that needs a helper to keep a NaN
    needs: Mapping[Node, When] = field(default_factory=dict)  # when the body being printed reads each value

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

    def _structural(self, node: Node, texts: list[str]) -> str:
        x, *others = (
            self._spread(text, argument.level, level)
            for text, argument, level in zip(texts, node.arguments, argument_levels(node), strict=True)
        )
        if node.op in REDUCTIONS:
            return self._reduction(node, x)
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

    def _reduction(self, node: Node, x: str) -> str:
        source, target = node.attribute, node.level
        reduced = source & ~target
        if self.has_padding and reduced & ROW_AXIS:
            x = f"{self.use('touched')}({x}, tensor, {literal(IDENTITIES[REDUCTIONS[node.op]])})"
        axes = (-2,) * (source.down is not target.down) + (-1,) * (source.across is not target.across)
        axis = "" if target == Level.TENSOR else f", axis={axes[0] if len(axes) == 1 else axes}"
        text = f"{self.use(f'{node.op}_of')}({x}{axis})"
        if not self.has_shards:
            return text
        crossed = {"batch": BATCH_AXIS, "rows": ROW_AXIS, "columns": COLUMN_AXIS}
        kinds = tuple(kind for kind, bits in crossed.items() if reduced & bits)
        return f"{self.use('across_shards')}({text}, tensor, {quoted(REDUCTIONS[node.op])}, {literal(kinds)})"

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
