"""One variant's element pass, as the pieces of a C++ struct that `native/sweep.h.j2` lays out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from optgen.backends.native.expressions import C_TYPES, VALUE_TYPES, Statements, identifier
from optgen.backends.native.folds import exported, name_of, reduction_entry
from optgen.backends.native.geometry import Walk, has_blocks
from optgen.backends.native.occupancy import occupancy
from optgen.backends.native.tables import POSITION, Tables
from optgen.backends.render import Names
from optgen.ir.contract import contract
from optgen.ir.cut import Sweep
from optgen.ir.guess import guess
from optgen.ir.node import Level, Node, Operand, in_order
from optgen.ir.ops import Type
from optgen.ir.program import Access

_LIBRARY_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "atan2", "pow")


@dataclass
class Body:
    """A function that runs the rule on loaded lanes."""

    before: list[str] = field(default_factory=list)
    loops: list[tuple[list[str], list[str]]] = field(default_factory=list)  # a loop over lanes, and what follows it


@dataclass
class SweepCode:
    name: str
    real: str
    gradient: str
    walk: Walk
    access: str
    unroll: int
    resident_blocks: int
    reductions: list[str]
    level: str = Level.ELEMENT.name
    skipped: str = ""  # the condition under which the pass does nothing
    members: list[tuple[str, str, str]] = field(default_factory=list)  # type, name, initial value
    fast: list[str] = field(default_factory=list)  # what must hold for vector loads and stores
    loaded: list[tuple[str, str]] = field(default_factory=list)  # type and name of each member of `Inputs`
    reads: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)  # what each body starts with
    bodies: dict[str, Body] = field(default_factory=dict)  # "compute", and "guess" if there is anything to guess


def sweep_code(name: str, tables: Tables, variant: int, sweep: Sweep, walk: Walk) -> SweepCode:
    return _Writer(name, tables, variant, sweep, walk).code


def _may_be_root(node: Node) -> bool:
    """Whether it is a power whose exponent is the same for all lanes, and is or could be a half."""
    exponent = node.arguments[-1]
    is_steady = abs(exponent.attribute) == 0.5 if exponent.op == "const" else exponent.level.within(Level.TENSOR)
    return node.op == "pow" and is_steady


def _takes_all_lanes(node: Node) -> bool:
    """Whether the node is computed by a loop of its own, as a function of a block or of the C library must be."""
    return node.op in ("block_max", "any_block", *_LIBRARY_FUNCTIONS)


class _Writer:
    def __init__(self, name: str, tables: Tables, variant: int, sweep: Sweep, walk: Walk) -> None:
        unit = tables.schedule.unit
        self._tables, self._variant, self._sweep = tables, variant, sweep
        self._program, self._slots, self._labels = unit.variants[variant], tables.variants[variant], unit.labels
        # With 8-bit state, arithmetic would set a GPU's pace rather than memory.
        self._is_quick = walk.is_cuda and self._program.dtype == "float32" and has_blocks(self._program)
        self._names = Names()
        self._arrays: dict[object, str] = {}
        self._scalars: dict[Node, str] = {}  # the same for every lane
        self._lanes: dict[Node, tuple[str, str]] = {}  # how to read one lane, and what to call it
        self.code = SweepCode(
            name,
            C_TYPES[self._program.dtype],
            C_TYPES[self._slots.grad.dtype],
            walk,
            self._program.access.name,
            *occupancy(self._program, sweep, walk),
            [reduction_entry(node, self._slots) for node in sweep.reductions],
        )
        if unit.applied.op != "const" and any(operand.role != "scratch" for operand in sweep.stores):
            self.code.skipped = f"!{exported(tables, variant, unit.applied)}"
        elif unit.applied.op == "const" and not unit.applied.attribute and sweep.stores:
            self.code.skipped = "true"
        nodes, loads = sweep.nodes(), sweep.loads()
        # A gradient is the likeliest to be misaligned, and the loads after such a one wait for it.
        for node in sorted(nodes, key=lambda node: node in loads and loads[node].role == "grad"):
            if node in loads:
                self._load(node, loads[node])
            elif node.op == "position":
                self._position(node)
            elif node.level not in (Level.ELEMENT, Level.CONSTANT):
                self._import(node)
        self._outputs = {operand: self._output(operand) for operand in sweep.stores}
        results = [*(reduction.arguments[0] for reduction in sweep.reductions), *sweep.stores.values()]
        leaves, labels = [*self._scalars, *self._lanes], unit.labels
        if self._is_quick:
            results, labels = _replaced(results, labels, contract(results, leaves))
        # On CUDA a thread that has guessed wrong changes loops, which it cannot do in a team that folds a row.
        if not (walk.is_cuda and walk.is_tiled) and (usual := guess(results, leaves)):
            self.code.bodies["guess"] = self._body(*_replaced(results, labels, usual.values), [usual.is_wrong])
        self.code.bodies["compute"] = self._body(results, labels, [])

    def _array(
        self, key: object, wanted: str, type: str, data: str, layout: str = "nullptr", vector: bool = True
    ) -> str:
        if key not in self._arrays:
            name = self._arrays[key] = identifier(self._names, f"{wanted} array")
            self.code.members.append((f"Array<{type}>", name, f"array_of<{type}>({data}, {layout})"))
            self.code.fast += [f"{name}.is_fast<WIDTH>()"] * vector
        return self._arrays[key]

    def _operand(self, operand: Operand) -> str:
        slots = self._slots
        fixed = operand in slots.operands
        data = f"tensor.operands[{slots.operands[operand]}]" if fixed else f"arrays[{slots.arrays[operand]}]"
        layout = f"tensor.layouts[{slots.layouts[operand]}]" if operand in slots.layouts else "nullptr"
        return self._array(operand, operand.name, C_TYPES[operand.dtype], data, layout, vector=operand.block == 1)

    def _loaded(self, node: Node, wanted: str, holder: str, read: str) -> None:
        """`read` fills the holder, whose place it takes as `{}`."""
        name = identifier(self._names, f"{wanted} lanes")
        self.code.loaded.append((holder, name))
        self.code.reads.append(read.format(f"in.{name}"))
        self.code.before.append(f"const auto {name} = in.{name}.data();")
        self._lanes[node] = f"decode<{VALUE_TYPES[node.type]}>({name}[lane])", wanted

    def _load(self, node: Node, operand: Operand) -> None:
        array, type = self._operand(operand), C_TYPES[operand.dtype]
        if operand.role == "grad" and self._program.access is not Access.DENSE:
            self._loaded(node, operand.name, "Loaded<real, WIDTH>", "read_row<FAST, Gradient>({}, at);")
        elif operand.block > 1:
            self._loaded(node, operand.name, f"Scales<{type}, WIDTH>", f"read_scales({{}}, {array}, at);")
        else:
            self._loaded(node, operand.name, f"Loaded<{type}, WIDTH>", f"read<FAST>({{}}, {array}, at.index, at);")

    def _position(self, node: Node) -> None:
        if POSITION not in self._arrays:
            self._arrays[POSITION] = "positions"
            layout = f"tensor.layouts[{self._slots.layouts[POSITION]}]"
            self.code.members.append(("Positions", "positions", f"Positions{{tensor.first_position, {layout}}}"))
            self.code.before += ["u32 position[2][WIDTH];", "positions.fill<FAST>(position, at);"]
            self.code.fast.append("positions.is_fast<WIDTH>()")
        self._lanes[node] = f"position[{node.attribute}][lane]", ("low", "high")[node.attribute]

    def _import(self, node: Node) -> None:
        wanted, type = name_of(node, self._labels), VALUE_TYPES[node.type]
        if node.level.within(Level.TENSOR):
            name = self._scalars[node] = identifier(self._names, wanted)
            self.code.members.append((type, name, f"{type}({exported(self._tables, self._variant, node)})"))
            return
        index = self._slots.exports[node]
        stored = C_TYPES[self._slots.buffers[index].dtype]
        array = self._array(node, wanted, stored, f"tensor.buffers[{index}]", vector=node.level == Level.COLUMN)
        if node.level == Level.COLUMN:
            self._loaded(node, wanted, f"Loaded<{stored}, WIDTH>", f"read<FAST>({{}}, {array}, at.column, at);")
        else:
            name = self._scalars[node] = identifier(self._names, wanted)
            self.code.before.append(f"const {type} {name} = {type}({array}.data[at.{node.level}]);")

    def _body(self, results: list[Node], labels: Mapping[Node, str], checks: list[Node]) -> Body:
        """An operation on all lanes ends one loop, and is read in the next. Only the last loop changes anything."""
        body, lanes = Body(), dict(self._lanes)
        leaves = {*self._scalars, *lanes}
        nodes = [x for x in in_order([*checks, *results], leaves.__contains__) if x not in leaves and x.op != "const"]
        loop_of: dict[Node, int] = {}
        for node in nodes:
            loop_of[node] = max((loop_of.get(x, 0) for x in node.arguments), default=0) + _takes_all_lanes(node)
        last = max(loop_of.values(), default=0)
        reads = sorted(((loop_of[x] - _takes_all_lanes(x), x) for x in nodes), key=lambda pair: pair[0])
        last_use = {argument: loop for loop, node in reads for argument in node.arguments}
        last_use |= dict.fromkeys(results, last)

        def carry(statements: Statements, node: Node) -> str:
            name = identifier(self._names, "carried")
            # Booleans as words too: a loop over lanes of one byte would not vectorise with the rest.
            body.before.append(f"{'real' if node.type is Type.REAL else 'u32'} {name}[WIDTH];")
            statements.lines.append(f"{name}[lane] = {statements.text(node)};")
            return name

        for loop in range(last + 1):
            here = [node for node in nodes if loop_of[node] == loop and not _takes_all_lanes(node)]
            joint = [node for node in nodes if loop_of[node] == loop + 1 and _takes_all_lanes(node)]
            carried = [node for node in here if last_use[node] > loop]
            roots = results if loop == last else [*carried, *(x for node in joint for x in node.arguments)]
            statements = self._statements(here, roots, lanes, labels)
            after = []
            for node in (*carried, *joint):
                name = carry(statements, node.arguments[0] if node in joint else node)
                lanes[node] = f"{name}[lane]", labels.get(node, "t")
                if node in joint:
                    after.append(_on_all_lanes(node, name, statements, functools.partial(carry, statements)))
            if loop == last:
                statements.lines += self._results(list(map(statements.text, results)))
                after = [write for _, write in self._outputs.values()]
            body.loops.append((statements.lines, after))
        return body

    def _statements(
        self, nodes: list[Node], roots: list[Node], lanes: Mapping[Node, tuple[str, str]], labels: Mapping[Node, str]
    ) -> Statements:
        statements = Statements(self._program.dtype, self._names, labels, self._is_quick)
        for node, name in self._scalars.items():
            statements.bind(node, name)
        # Every lane is read before any is written, since on the CPU both go straight to the arrays.
        needed = {*roots, *(argument for node in nodes for argument in node.arguments)}
        for node, (text, wanted) in lanes.items():
            if node in needed:
                statements.declare(node, text, wanted)
        statements.compute(nodes, roots)
        return statements

    def _output(self, operand: Operand) -> tuple[str, str]:
        """The lanes to write the operand's new values to, and the statement that then stores them."""
        array, type = self._operand(operand), C_TYPES[operand.dtype]
        lanes, name = (identifier(self._names, f"{operand.name} {suffix}") for suffix in ("output", "new"))
        is_blocked = operand.block > 1
        destination = "own()" if is_blocked else f"destination({array}, at.index)"
        self.code.before += [f"Lanes<{type}, WIDTH> {lanes};", f"auto* const {name} = {lanes}.{destination};"]
        if is_blocked:
            return name, f"write_scales({lanes}, {array}, at);"
        return name, f"write<FAST>({lanes}, {array}, at.index, at);"

    def _results(self, texts: list[str]) -> list[str]:
        """`texts` has each reduction's term, and then each stored value."""
        terms = len(self._sweep.reductions)
        stores = zip(self._outputs.items(), texts[terms:], strict=True)
        return [
            *(f"add({index}, lane, {text});" for index, text in enumerate(texts[:terms])),
            *(f"{name}[lane] = held<{C_TYPES[o.dtype]}>({text});" for (o, (name, _)), text in stores),
        ]


def _replaced(
    results: list[Node], labels: Mapping[Node, str], new: Mapping[Node, Node]
) -> tuple[list[Node], dict[Node, str]]:
    return [new[node] for node in results], {new[node]: label for node, label in labels.items() if node in new}


def _on_all_lanes(node: Node, lanes: str, statements: Statements, carry: Callable[[Node], str]) -> str:
    """The statement that turns these lanes from the node's first argument into its value."""
    if node.op == "any_block":
        return f"if (any_block({lanes}, at.count)) return false;"
    if node.op == "block_max":
        return f"block_max({lanes}, at.count);"
    if _may_be_root(node):
        return f"raise_lanes({lanes}, {statements.text(node.arguments[1])}, at.count);"
    second, arguments = (carry(node.arguments[1]), "x, y") if len(node.arguments) == 2 else (lanes, "x")
    return f"map_lanes({lanes}, {second}, at.count, [](real x, real y) {{ return {node.op}({arguments}); }});"
