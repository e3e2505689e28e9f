"""Splits a simplified program among the host library, the tensor's own kernels, and kernels over other shapes.

A frame is the shape that a kernel goes over. The tensor's is `Level.ELEMENT`. Each other one, such as that of a
preconditioner, gets a program of its own, which is written as if that were the tensor's shape. The library works in
stages, with the usual fused passes between them. A value reaches another frame only through a stage, as scratch.
A scratch matrix is in `matmul_dtype` only where the rule rounds it anyway.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from optgen.ir.codecs import HALF, Codec
from optgen.ir.hosting import hosted_nodes, in_step_order
from optgen.ir.labels import relabelled
from optgen.ir.node import BATCH_AXIS, COLUMNS, ROWS, Level, Node, Operand, apply, find, in_order, load, make
from optgen.ir.ops import OPS, PRODUCT_OPS, REDUCTIONS, Type
from optgen.ir.program import Access, Products, Program
from optgen.ir.simplify import simplify

_REARRANGEMENTS = ("transpose", "recast")
_LIBRARY = Level.CONSTANT  # stands among the frames for the host library


def split_products(program: Program, sharded_axes: int = 0) -> Program:
    return _Splitter(program, sharded_axes).split() if program.has_products else program


def first_stages(results: Iterable[tuple[Node, int]]) -> dict[Node, int]:
    """Returns the first stage that needs each node, with the nodes in order, given the stage of each result."""
    needed: dict[Node, int] = {}
    for result, stage in sorted(results, key=lambda each: each[1]):
        needed |= {node: stage for node in in_order([result]) if node not in needed}
    return needed


def read_unrounded(nodes: Sequence[Node], results: Iterable[Node]) -> set[Node]:
    """Returns the values that are needed at full precision: the results, and what the nodes read without rounding."""
    exact = set(results)
    for node in reversed(nodes):
        if node.op not in PRODUCT_OPS or (node.op in _REARRANGEMENTS and node in exact):
            exact.update(node.arguments)
    return exact


def is_rounded(node: Node) -> bool:
    """Says whether the value loses nothing in `matmul_dtype`."""
    while node.op in _REARRANGEMENTS:
        node = node.arguments[0]
    return node.op == "rounded"


class _Splitter:
    """Decides which frames compute each node, and adds the scratch that carries values between them."""

    def __init__(self, program: Program, sharded_axes: int) -> None:
        self._program, self._sharded_axes = program, sharded_axes
        self._order, self._hosted = in_step_order(program), hosted_nodes(program, sharded_axes)
        self._stores = {o: x for o, x in program.stores.items() if not (o.level.has_own_shape and x is load(o))}
        self._homes: dict[Node, Level] = {}  # for the nodes that only one frame can compute
        self._anchors: dict[Node, Level] = {}  # for those that read such a node, its frame
        for node in self._order:
            self._find_home(node)
        # The frames that read each node, and those that compute it. What has no home is computed wherever it is read.
        self._readers: dict[Node, dict[Level, None]] = defaultdict(dict)
        self._makers: dict[Node, dict[Level, None]] = {}
        self._find_makers()
        self._ready: dict[tuple[Node, Level], int] = {}  # how many stages must end before a frame has a node
        self._find_ready()

        self._results = [node for node in self._order if self._receivers(node)]
        self._exact = read_unrounded([node for node in self._order if node in self._hosted], self._results)
        self._values: dict[Level, dict[Node, Node]] = defaultdict(dict)  # each frame's form of each node
        self._frame_stores: dict[Level, dict[Operand, Node]] = defaultdict(dict)
        self._inputs: dict[Operand, Node] = {}
        self._outputs: dict[Operand, Node] = {}

    def split(self) -> Program:
        for node in self._order:
            for frame in self._makers[node]:
                self._values[frame][node] = _rebuilt(node, [self._values[frame][x] for x in node.arguments], frame)
            receivers = self._receivers(node)
            if (receivers or _LIBRARY in self._readers[node]) and _LIBRARY not in self._makers[node]:
                self._give(node)
            for frame in receivers:
                self._take(node, frame)
        for operand, value in self._stores.items():
            frame = _frame_of(operand.level)
            self._frame_stores[frame][_within(operand, frame)] = self._values[frame][value]

        program, own = self._program, self._values[Level.ELEMENT]
        frames = [self._program_of(frame) for frame in self._frame_stores if frame != Level.ELEMENT]
        return replace(
            program,
            stores=self._frame_stores[Level.ELEMENT],
            contributions={gather: own[share] for gather, share in program.contributions.items()},
            reports={name: own[value] for name, value in program.reports.items()},
            labels=relabelled(program.labels, own),
            products=Products(self._inputs, self._outputs, frames),
        )

    def _program_of(self, frame: Level) -> Program:
        program = self._program
        dtype = program.dtype if frame.is_fine else "float64"
        labels = relabelled(program.labels, self._values[frame])
        return simplify(Program(program.name, dtype, self._frame_stores[frame], labels=labels, frame=frame))

    def _find_home(self, node: Node) -> None:
        level = node.attribute if node.op in REDUCTIONS else node.level
        anchors = (self._anchors[x] for x in sorted(node.arguments, key=lambda x: -x.level.depth) if x in self._anchors)
        anchor = next((frame for frame in anchors if frame != _LIBRARY and level.within(frame)), None)
        if node in self._hosted:
            self._homes[node] = _LIBRARY
        elif node.op in REDUCTIONS or (node.op == "load" and level != Level.MODEL):
            self._homes[node] = anchor or _frame_of(level)
        elif node.op == "from_bits" and find([node], ["place"]):  # Only a pass over its own shape can count places.
            self._homes[node] = level
        if anchor := self._homes.get(node, anchor):
            self._anchors[node] = anchor

    def _find_makers(self) -> None:
        for value in (*self._program.contributions.values(), *self._program.reports.values()):
            self._readers[value][Level.ELEMENT] = None
        for operand, value in self._stores.items():
            self._readers[value][_frame_of(operand.level)] = None
        for node in reversed(self._order):
            self._makers[node] = dict.fromkeys(self._maker(node, reader) for reader in self._readers[node])
            for argument in node.arguments:
                self._readers[argument] |= self._makers[node]

    def _maker(self, node: Node, reader: Level) -> Level:
        if reader == _LIBRARY and node.op != "const":
            return self._anchors.get(node) or _frame_of(node.level)
        return self._homes.get(node, reader)

    def _receivers(self, node: Node) -> list[Level]:
        """Lists the frames that get the node from the library."""
        return [frame for frame in self._readers[node] if frame not in (_LIBRARY, *self._makers[node])]

    def _find_ready(self) -> None:
        ready = self._ready
        for node, sources in self._order.items():
            for frame in self._makers[node]:
                where = Level.ELEMENT if node.op == "gather" else frame
                ready[node, frame] = max((ready[source, where] for source in sources), default=0)
            if self._receivers(node) or _LIBRARY in self._readers[node]:
                stage = ready[node, _LIBRARY] = ready[node, self._maker(node, _LIBRARY)]
                ready |= {(node, frame): stage + 1 for frame in self._receivers(node)}

    def _give(self, node: Node) -> None:
        """Hands a kernel's value to the library."""
        if self._is_read_in_place(node):
            self._values[_LIBRARY][node] = node
            return
        frame = self._maker(node, _LIBRARY)
        operand = self._scratch(f"factor.{len(self._inputs)}", node, may_round=node not in self._exact)
        stored, value = _within(operand, frame), _as_number(self._values[frame][node])
        self._inputs[operand] = _as_number(node)
        self._frame_stores[frame][stored] = Codec(stored, stored.dtype).encode(value, HALF)[0]
        self._values[_LIBRARY][node] = _loaded(node, operand)

    def _take(self, node: Node, frame: Level) -> None:
        """Hands the library's value to a frame."""
        operand = self._scratch(f"product.{len(self._outputs)}", node, may_round=is_rounded(node))
        self._outputs[operand] = _as_number(self._values[_LIBRARY][node])
        self._values[frame][node] = _loaded(node, _within(operand, frame))

    def _scratch(self, name: str, node: Node, may_round: bool) -> Operand:
        program = self._program
        dtype = program.matmul_dtype if may_round and program.rounds_factors else program.dtype
        stage = self._ready[node, _LIBRARY]
        return Operand(
            "scratch", name, node.level | Level.TENSOR, dtype if node.level.is_fine else "float64", stage=stage
        )

    def _is_read_in_place(self, node: Node) -> bool:
        """Says whether the library can read this array where it lies, and is done before a kernel replaces it."""
        program, operand = self._program, node.attribute
        if node.op != "load" or not node.level.is_fine or operand.role == "input" or program.access is not Access.DENSE:
            return False
        is_split = operand.level & self._sharded_axes & ~BATCH_AXIS
        if is_split or operand.dtype != program.dtype or (program.rounds_factors and node not in self._exact):
            return False
        if (stored := self._stores.get(operand, node)) is node:
            return True
        later = [x for x in self._results if self._ready[x, _LIBRARY] >= self._ready[stored, _frame_of(operand.level)]]
        return node not in in_order(later, stop=lambda x: x not in self._hosted)


def _frame_of(level: Level) -> Level:
    return level if level.has_own_shape else Level.ELEMENT


def _level_within(level: Level, frame: Level) -> Level:
    """Returns a level as the frame's program sees it, which takes the frame for the tensor's shape."""
    if frame in (_LIBRARY, Level.ELEMENT) or level.within(Level.MATRIX):
        return level
    return Level.ELEMENT if level == frame else Level.matrix(level.down and ROWS, level.across and COLUMNS)


def _within(operand: Operand, frame: Level) -> Operand:
    return replace(operand, level=_level_within(operand.level, frame))


def _rebuilt(node: Node, arguments: Sequence[Node], frame: Level) -> Node:
    if node.op in OPS:
        return apply(node.op, *arguments)
    if node.op == "load":
        return load(_within(node.attribute, frame))
    if node.op == "place":
        return make("position", (), 0, Level.ELEMENT, node.type)
    attribute = _level_within(node.attribute, frame) if node.op in REDUCTIONS else node.attribute
    return make(node.op, tuple(arguments), attribute, _level_within(node.level, frame), node.type)


def _as_number(node: Node) -> Node:
    return apply("number", node) if node.type is Type.BOOL else node


def _loaded(node: Node, operand: Operand) -> Node:
    return apply("ne", load(operand), 0) if node.type is Type.BOOL else load(operand)
