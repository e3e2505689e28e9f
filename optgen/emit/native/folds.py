"""One variant's pass over a coarser level, as the pieces of a C++ struct that `native/fold.h.j2` lays out."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from optgen.emit.native.expressions import C_TYPES, VALUE_TYPES, Statements, WorkCode, literal
from optgen.emit.native.lanes import LIBRARY_FUNCTIONS
from optgen.emit.native.tables import Slots, Tables
from optgen.emit.render import Names
from optgen.emit.statements import described
from optgen.ir.node import TRUE, Level, Node, Operand, const
from optgen.ir.ops import IDENTITIES, REDUCTIONS, Type
from optgen.ir.stages import MODEL, Fold


@dataclass(kw_only=True)
class FoldCode(WorkCode):
    is_lazy: bool
    shares: list[str]  # at the model level: what a tensor of each variant adds to each reduction
    absent: list[str]  # what to do for a slot of a sparse batch that stands for no row
    is_fetched: bool  # whether a CPU asks its cache for some values ahead
    fetched: list[str]  # the arrays that hold those
    body: list[str]


def reduction_entry(node: Node, slots: Slots) -> str:
    squares, local = str(node.op == "sum_squares").lower(), slots.locals.get(node, -1)
    return f"{{{node.level.name}, {REDUCTIONS[node.op].upper()}, {squares}, {slots.partials[node]}, {local}}}"


def exported(tables: Tables, variant: int, node: Node, item: str = "") -> str:
    """Returns the C++ for where a pass leaves a value for other levels.

    `item` indexes a level finer than the tensor.
    """
    if node.op == "const":
        return literal(node, "float64").text
    if node.level == Level.MODEL:
        return f"tables.model_values[{tables.model_values[node]}]"
    slots = tables.variants[variant]
    if node in slots.values:
        return f"tensor.values[{slots.values[node]}]"
    return f"{_buffer(slots, node)}[{item}]"


def _buffer(slots: Slots, node: Node) -> str:
    index = slots.exports[node]
    return f"buffer<{C_TYPES[slots.buffers[index].dtype]}>(tensor, {index})"


class FoldWriter:
    def __init__(self, tables: Tables, variant: int, fold: Fold) -> None:
        self._tables, self._variant, self._fold = tables, variant, fold
        self._unit = tables.schedule.unit
        self._labels = self._unit.labels
        self._statements = Statements("float64", Names(), self._labels)
        self._folded: list[Node] = []

    def code(self, name: str) -> FoldCode:
        tables, variant, fold, statements = self._tables, self._variant, self._fold, self._statements
        commits = {operand: value for operand, value in fold.stores.items() if operand.role == "state"}
        for node in fold.nodes():
            if node.op != "const" and (source := self._source(node)) is not None:
                cast = source if node.type is Type.REAL else f"{VALUE_TYPES[node.type]}({source})"
                statements.declare(node, cast, described(node, self._labels))
        statements.compute(fold.roots)

        body = statements.lines
        body += [f"{exported(tables, variant, node, 'item.index')} = {statements.text(node)};" for node in fold.exports]
        body += [self._partial(node, self._term(node)) for node in fold.reductions]
        body += [self._store(operand, value) for operand, value in fold.stores.items() if operand not in commits]
        for key, value in fold.outputs.items():
            target = "*tables.updated" if key is None else f"*tables.reports[{tables.reports[key]}]"
            body.append(f"{target} = {statements.text(value)};")
        body += [f"if (!({statements.text(fold.applied)})) return;"] if fold.applied is not TRUE else []
        body += itertools.starmap(self._store, commits.items())
        is_lazy = variant != MODEL and self._unit.variants[variant].access.is_lazy and fold.level == Level.ROW
        identities = {x: literal(const(IDENTITIES[REDUCTIONS[x.op]]), "float64").text for x in fold.reductions}
        is_plain = LIBRARY_FUNCTIONS.isdisjoint(node.op for node in fold.nodes() if node.level == fold.level)
        is_vectorised = is_plain and not is_lazy and not fold.level.within(Level.TENSOR)
        return FoldCode(
            name=name,
            level=fold.level.name,
            reductions=[self._entry(node) for node in self._folded],
            constants=[
                ("Level", f"LEVEL = {fold.level.name}"),
                *[("bool", "IS_LAZY = true")] * is_lazy,
                *[("bool", "IS_VECTORISED = true")] * is_vectorised,
            ],
            is_lazy=is_lazy,
            shares=[
                f"if (k == {k} && tensor.variant == {v}) return {exported(tables, v, program.contributions[node])};"
                for k, node in enumerate(self._folded)
                for v, program in enumerate(self._unit.variants)
                if node in program.contributions
            ],
            absent=list(itertools.starmap(self._partial, identities.items())),
            is_fetched=is_lazy or is_vectorised,
            fetched=self._states() + self._export_buffers() if is_vectorised else self._states() if is_lazy else [],
            body=body,
        )

    def _states(self) -> list[str]:
        operands, loaded = self._tables.variants[self._variant].operands, self._fold.loads().values()
        return [f"operand<{C_TYPES[o.dtype]}>(tensor, {slot})" for o, slot in operands.items() if o in loaded]

    def _export_buffers(self) -> list[str]:
        return [_buffer(self._tables.variants[self._variant], node) for node in self._fold.exports]

    def _source(self, node: Node) -> str | None:
        """Returns the C++ that reads a value, or None if this pass computes it."""
        tables, variant = self._tables, self._variant
        if node.level != self._fold.level:
            return exported(tables, variant, node, "item.matrix")
        if node.op in REDUCTIONS or node.op == "gather":
            self._folded.append(node)
            return f"folded[{len(self._folded) - 1}]"
        if node.op == "all_reduce":
            return exported(tables, variant, node.arguments[0], "item.index")
        if node.op == "hyper":
            row = "tables.group_count" if variant == MODEL else "tensor.group"
            return f"hyper(tables, {row}, {tables.hyper_names[node.attribute]})"
        if node.op == "fact":
            return f"tensor.facts[{tables.variants[variant].facts[node]}]"
        return f"decode<real>({self._place(node.attribute)})" if node.op == "load" else None

    def _place(self, operand: Operand) -> str:
        if operand.role == "report":
            return f"tables.reports[{self._tables.reports[operand.of]}][&tensor - tables.tensors]"
        if operand.level == Level.MODEL:
            return f"*tables.model_states[{self._tables.model_states[operand]}]"
        slots, type = self._tables.variants[self._variant], C_TYPES[operand.dtype]
        if operand in slots.operands:
            return f"operand<{type}>(tensor, {slots.operands[operand]})[item.stored]"
        layout = f"tensor.layouts[{slots.layouts[operand]}]"
        return f"array_of<{type}>(arrays[{slots.arrays[operand]}], {layout}).at(item.stored)"

    def _store(self, operand: Operand, value: Node) -> str:
        return f"{self._place(operand)} = encode<{C_TYPES[operand.dtype]}>({self._statements.text(value)});"

    def _term(self, reduction: Node) -> str:
        text = self._statements.text(reduction.arguments[0])
        return f"square({text})" if reduction.op == "sum_squares" else text

    def _partial(self, reduction: Node, text: str) -> str:
        """Prints the store of one item's term, as one of the reduction's partial results."""
        matrix, part = ("0", "item.index") if reduction.level == Level.TENSOR else ("item.origin", "item.within")
        entry = reduction_entry(reduction, self._tables.variants[self._variant])
        return f"parts_of(tensor, {entry}, {matrix}, 0)[{part}] = {text};"

    def _entry(self, node: Node) -> str:
        if node.op == "gather":
            return f"{{MODEL, {node.attribute.combine.upper()}, false, 0, -1}}"
        return reduction_entry(node, self._tables.variants[self._variant])
