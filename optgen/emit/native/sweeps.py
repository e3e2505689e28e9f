"""One variant's element pass, as the pieces of a C++ struct that `native/sweep.h.j2` lays out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optgen.emit.native.expressions import C_TYPES, VALUE_TYPES, WorkCode, declared, identifier
from optgen.emit.native.folds import exported, reduction_entry
from optgen.emit.native.lanes import Body, BodyWriter, Effect, Source
from optgen.emit.native.occupancy import occupancy
from optgen.emit.native.tables import Tables
from optgen.emit.render import Names, ascii_identifier
from optgen.emit.statements import described
from optgen.ir.contract import contract
from optgen.ir.cut import Sweep
from optgen.ir.guess import guess
from optgen.ir.labels import Labels, relabelled
from optgen.ir.node import Level, Node, Operand
from optgen.ir.ops import Type
from optgen.ir.periodic import quiet_form
from optgen.ir.program import Access
from optgen.plan.geometry import Walk
from optgen.plan.strides import POSITION

_MOST_TERMS = 16  # of reductions in one loop on the CPU, since GCC takes a time that is quadratic in a loop's length


@dataclass(kw_only=True)
class SweepCode(WorkCode):
    resident_blocks: int
    skipped: str  # the condition under which it does nothing, and nor does the rest of its chain
    members: list[str]
    vectors: list[str]  # the members that must allow vector loads and stores
    inputs: list[str]  # the members of `Inputs`
    reads: list[str]
    before: list[str]  # the lines that each body starts with
    writes: list[str]  # the lines that each body ends with
    bodies: dict[str, Body]  # "compute", and "guess" if there is anything to guess
    quiet: SweepCode | None = None  # what runs in its place while a periodic branch is not taken
    is_quiet: str = ""  # the condition under which `quiet` runs


def sweep_code(name: str, tables: Tables, variant: int, sweep: Sweep, walk: Walk) -> SweepCode:
    labels = tables.schedule.unit.labels
    code = _Writer(tables, variant, sweep, walk, labels).code(name, sweep.reductions)
    if quiet := quiet_form(sweep):
        writer = _Writer(tables, variant, quiet.sweep, walk, {**labels, **relabelled(labels, quiet.values)})
        code.quiet = writer.code(f"{name}Quiet", sweep.reductions)
        tests = (f"{'' if holds else '!'}is_set({exported(tables, variant, x)})" for x, holds in quiet.outcomes.items())
        code.is_quiet = " && ".join(tests)
        code.constants.append(("bool", "HAS_QUIET_FORM = true"))
    if not walk.is_cuda:
        for each in filter(None, (code, code.quiet)):
            each.constants += _sparse_constants(tables, variant, sweep)
    return code


def _sparse_constants(tables: Tables, variant: int, sweep: Sweep) -> list[tuple[str, str]]:
    """On the CPU, the first sweep that reads the gradient sums its repeats, and keeps them as long as others need."""
    schedule, grad = tables.schedule, tables.variants[variant].grad
    constants = [("int", f"COLUMNS = {columns}")] if (columns := schedule.columns[variant]) else []
    readers = [
        (stage, link)
        for stage in schedule.passes
        if variant in stage.work
        for link in stage.work[variant].links
        if isinstance(link, Sweep) and grad in link.loads().values()
    ]
    if readers and schedule.unit.variants[variant].access in (Access.LAZY, Access.SCATTERED):
        constants += [("bool", "MERGES = true")] * (readers[0][1] is sweep)
        if len(readers) > 1:
            constants.append(("Level", f"SUMS = {'ROW' if readers[0][0] is readers[-1][0] else 'TENSOR'}"))
    return constants


class _Writer:
    def __init__(self, tables: Tables, variant: int, sweep: Sweep, walk: Walk, labels: Labels) -> None:
        unit = tables.schedule.unit
        self._tables, self._variant, self._sweep, self._walk = tables, variant, sweep, walk
        self._program, self._slots, self._labels = unit.variants[variant], tables.variants[variant], labels
        self._names = Names()
        self._arrays: dict[object, str] = {}
        self._scalars: dict[Node, str] = {}  # the same for every lane
        self._sources: dict[Node, Source] = {}
        self._members, self._inputs, self._locals = (list[tuple[str, str]]() for _ in range(3))  # for `declared`
        self._views: dict[str, list[tuple[str, str]]] = {}  # by holder, since one `auto` stands for one type
        self._vectors, self._reads, self._before, self._writes = (list[str]() for _ in range(4))

    def code(self, name: str, reductions: Sequence[Node]) -> SweepCode:
        """`reductions` are the nodes by which the tables know the sweep's reductions."""
        program, sweep, walk = self._program, self._sweep, self._walk
        nodes, loads = sweep.nodes(), sweep.loads()
        # A gradient is the likeliest to be misaligned, and the loads after such a one wait for it.
        for node in sorted(nodes, key=lambda node: node in loads and loads[node].role == "grad"):
            if node in loads:
                self._load(node, loads[node])
            elif node.op == "position":
                self._position(node)
            elif node.level not in (Level.ELEMENT, Level.CONSTANT):
                self._import(node)
        bodies = self._bodies()
        unroll, resident_blocks = occupancy(program, sweep, walk, self._tables.schedule.has_layouts)
        return SweepCode(
            name=name,
            level=Level.ELEMENT.name,
            reductions=[reduction_entry(node, self._slots) for node in reductions],
            types=[f"using real = {C_TYPES[program.dtype]};"]
            + [f"using Gradient = {C_TYPES[self._slots.grad.dtype]};"] * self._tables.is_sparse,
            constants=[
                ("int", f"WIDTH = {walk.width}, CHUNK = {walk.chunk}" + f", UNROLL = {unroll}" * walk.is_cuda),
                *[("Access", f"ACCESS = {program.access.name}")] * (program.access is not Access.DENSE),
                *[("bool", "IS_TILED = true")] * walk.is_tiled,
                *[("bool", "GUESSES = true")] * ("guess" in bodies),
            ],
            resident_blocks=resident_blocks,
            skipped=self._skipped(),
            members=declared(self._members),
            vectors=self._vectors,
            inputs=declared(self._inputs),
            reads=self._reads,
            before=[*itertools.chain(*map(declared, [*self._views.values(), self._locals])), *self._before],
            writes=self._writes,
            bodies=bodies,
        )

    def _skipped(self) -> str:
        applied, stores = self._tables.schedule.unit.applied, self._sweep.stores
        if applied.op == "const":
            return "true" if stores and not applied.attribute else ""
        is_final = any(operand.role != "scratch" for operand in stores)
        return f"!{exported(self._tables, self._variant, applied)}" if is_final else ""

    def _array(self, key: object, wanted: str, type: str, place: str, is_vector: bool) -> str:
        if key not in self._arrays:
            name = self._arrays[key] = identifier(self._names, f"{wanted} array")
            self._members.append((f"const Array<{type}>", f"{name} = array_of<{type}>({place})"))
            self._vectors += [name] * is_vector
        return self._arrays[key]

    def _operand(self, operand: Operand) -> str:
        slots = self._slots
        fixed = operand in slots.operands
        data = f"tensor.operands[{slots.operands[operand]}]" if fixed else f"arrays[{slots.arrays[operand]}]"
        layout = f", tensor.layouts[{slots.layouts[operand]}]" if operand in slots.layouts else ""
        return self._array(operand, operand.name, C_TYPES[operand.dtype], data + layout, is_vector=operand.block == 1)

    def _loaded(self, node: Node, wanted: str, holder: str, read: str, is_per_block: bool = False) -> None:
        """Adds a member to `Inputs`, of the type `holder`.

        `read` is the statement that fills it, with `{}` for the member.
        """
        name = identifier(self._names, f"{wanted} lanes")
        self._inputs.append((holder, name))
        self._reads.append(read.format(f"in.{name}"))
        self._views.setdefault(holder, []).append(("const auto", f"{name} = in.{name}.data()"))
        text = f"decode<{VALUE_TYPES[node.type]}>({name}[{'block' if is_per_block else 'lane'}])"
        self._sources[node] = Source(text, described(node, self._labels), is_per_block)

    def _load(self, node: Node, operand: Operand) -> None:
        array, type = self._operand(operand), C_TYPES[operand.dtype]
        if operand.role == "grad" and self._program.access is not Access.DENSE:
            self._loaded(
                node, operand.name, "Loaded<real, WIDTH>", "read_row<FAST, Gradient>({}, {{tensor, arrays, FAST}}, at);"
            )
        elif operand.block > 1:
            self._loaded(node, operand.name, f"Scales<{type}, WIDTH>", f"read_scales({{}}, {array}, at);", True)
        else:
            self._loaded(node, operand.name, f"Loaded<{type}, WIDTH>", f"read<FAST>({{}}, {array}, at.index, at);")

    def _position(self, node: Node) -> None:
        if POSITION not in self._arrays:
            self._arrays[POSITION] = "positions"
            layout = f"tensor.layouts[{self._slots.layouts[POSITION]}]"
            self._members.append(("const Positions", f"positions = {{tensor.first_position, {layout}}}"))
            if self._walk.is_cuda:
                self._before += ["u32 position[2][WIDTH];", "positions.fill<FAST>(position, at);"]
            else:
                self._before += ["PositionLanes<WIDTH> found;", "const auto position = found.find(positions, at);"]
            self._vectors.append("positions")
        self._sources[node] = Source(f"position[{node.attribute}][lane]", ("low", "high")[node.attribute])

    def _import(self, node: Node) -> None:
        wanted, type = described(node, self._labels), VALUE_TYPES[node.type]
        if node.level.within(Level.TENSOR):
            name = self._scalars[node] = identifier(self._names, wanted)
            cast = "is_set" if node.type is Type.BOOL else type
            self._members.append((f"const {type}", f"{name} = {cast}({exported(self._tables, self._variant, node)})"))
            return
        index = self._slots.exports[node]
        stored = C_TYPES[self._slots.buffers[index].dtype]
        array = self._array(node, wanted, stored, f"tensor.buffers[{index}]", is_vector=node.level == Level.COLUMN)
        if self._walk.has_patches:
            self._loaded(
                node, wanted, f"Loaded<{stored}, WIDTH>", f"spread<FAST, {node.level.name}>({{}}, {array}, at);"
            )
        elif node.level == Level.COLUMN:
            self._loaded(node, wanted, f"Loaded<{stored}, WIDTH>", f"read<FAST>({{}}, {array}, at.column, at);")
        else:
            name = self._scalars[node] = identifier(self._names, wanted)
            self._locals.append((f"const {type}", f"{name} = {type}({array}.data[at.{node.level}])"))

    def _store(self, operand: Operand, value: Node) -> Effect:
        array, type = self._operand(operand), C_TYPES[operand.dtype]
        if operand.block > 1:
            return Effect(value, f"write_scale<WIDTH>({array}, at, block, {{}});", is_per_block=True)
        if not self._walk.is_cuda and operand not in self._sweep.loads().values():
            self._reads.append(f"if (FAST) fetch({array}, at.index, at);  // The cache needs a line to write to it.")
        lanes, name = (identifier(self._names, f"{operand.name} {suffix}") for suffix in ("output", "new"))
        self._locals.append((f"Lanes<{type}, WIDTH>", lanes))
        self._before.append(f"const auto {name} = {lanes}.destination({array}, at.index);")
        self._writes.append(f"write<FAST>({lanes}, {array}, at.index, at);")
        return Effect(value, f"{name}[lane] = held<{type}>({{}});")

    def _bodies(self) -> dict[str, Body]:
        program, sweep, walk = self._program, self._sweep, self._walk
        totals = {node: ascii_identifier(described(node, self._labels)) for node in sweep.reductions}
        terms = (Effect(x.arguments[0], f"add({k}, lane, {{}});  // to {totals[x]}") for k, x in enumerate(totals))
        effects = [*terms, *itertools.starmap(self._store, sweep.stores.items())]
        leaves, labels = [*self._scalars, *self._sources], self._labels
        # With 8-bit state, arithmetic would set a GPU's pace rather than memory.
        is_quick = walk.is_cuda and program.dtype == "float32" and program.has_blocks

        def write(effects: list[Effect], labels: Labels, *checks: Effect) -> Body:
            writer = BodyWriter(
                program.dtype, walk.is_cuda, is_quick, self._names, labels, self._scalars, self._sources
            )
            while not (walk.is_cuda or program.has_blocks) and len(effects) - len(sweep.stores) > _MOST_TERMS:
                part, effects = effects[:_MOST_TERMS], effects[_MOST_TERMS:]
                writer.write_part(part, effects)
            return writer.write(effects, checks)

        bodies = {}
        if is_quick:
            effects, labels = _replaced(effects, labels, contract((each.value for each in effects), leaves))
        # On CUDA a thread that has guessed wrong changes loops, which it cannot do in a team that folds a row.
        if not (walk.is_cuda and walk.is_tiled) and (usual := guess((each.value for each in effects), leaves)):
            check = Effect(usual.doubt, "if ({}) return false;", is_per_block=True)
            bodies["guess"] = write(*_replaced(effects, labels, usual.values), check)
        return bodies | {"compute": write(effects, labels)}


def _replaced(effects: list[Effect], labels: Labels, new: Mapping[Node, Node]) -> tuple[list[Effect], Labels]:
    return [effect._replace(value=new[effect.value]) for effect in effects], relabelled(labels, new)
