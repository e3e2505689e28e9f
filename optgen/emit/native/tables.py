"""The structs that the host fills and the kernels read, and the slot that each value has in them.

Every field is 8 bytes wide, so one list gives both the C++ declaration and the NumPy dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from optgen.emit.render import Names
from optgen.ir.node import Hyper, Level, Node, Operand, find
from optgen.ir.program import Access
from optgen.ir.stages import MODEL, AllReduce, Chain, Fold, Schedule
from optgen.plan.geometry import CHUNKED, FOLDED, LOCAL_BUFFERS
from optgen.plan.strides import laid_out

# What a hyper in device memory can be; its index here is the top byte of its address.
SCALAR_TYPES = ("float64", "float32", "bfloat16", "float16", "bool", "int32", "int64")

Item = TypeVar("Item")


class Field(NamedTuple):
    type: str
    name: str
    comment: str = ""
    length: int | str | None = None  # of an array: a number, or a key of `Tables.lengths`


STEP = (
    Field("Tensor*", "tensors"),
    Field("i64", "tensor_count"),
    Field("i64", "group_count"),
    Field("double*", "hypers", "[group_count + 1][HYPERS]; the last row is for model-level values"),
    Field("const u64*", "hyper_sources", "the same shape: 0, or a device scalar's address and type"),
    Field("void* const*", "arrays", "[tensor_count][ARRAYS], the gradient first; null skips the tensor"),
    Field("int*", "owners", "CUDA: the tensor of each element chunk, as optgen_index leaves it"),
    Field("double*", "model_values", "scratch: what model passes export"),
    Field("volatile i64*", "status", "sparse: 1 + a tensor with a bad id"),
    Field("bool*", "updated", "written if the step can be skipped"),
    Field("double*", "reports", "one number, or at the tensor level one for each of `tensors`", "REPORTS"),
    Field("double*", "model_states", length="MODEL_STATES"),
)
TENSOR = (
    Field("i64", "variant"),
    Field("i64", "group", "its row of hypers"),
    Field("i64", "batch", "1 without tiles"),
    Field("i64", "rows", "1 without tiles"),
    Field("i64", "columns", "the number of elements without tiles"),
    Field("i64", "first_chunk", "the chunks of all tensors before it, by Level", len(CHUNKED)),
    Field("void*", "operands", "the param and the state", "OPERANDS"),
    Field("const i64*", "layouts", "null where elements are consecutive", "LAYOUTS"),
    Field("double", "values", "scratch: what a tensor pass exports", "VALUES"),
    Field("double", "facts", "numbers from its shape", "FACTS"),
    Field("void*", "buffers", "scratch: partial results, and exports", "BUFFERS"),
    Field("i64", "parts", "of each buffer of partial results", "BUFFERS"),
    Field("i64", "first_position", "of its first element in the whole tensor, if it is a shard"),
    Field("i64", "tile_rows"),
    Field("i64", "tile_columns"),
    Field("i64", "row_tiles"),
    Field("i64", "column_tiles"),
    Field("i64", "tiles_per_chunk"),
    Field("i64", "teams", "CUDA: the threads that fold one value, by Level", len(FOLDED)),
)
SPARSE_TENSOR = (
    Field("i64", "id_bytes", "0 for a dense gradient"),
    Field("i64", "table_rows"),
    Field("u32*", "keys", "the ids, sorted in [0]", 2),
    Field("u32*", "order", "where each one's gradient is", 2),
    Field("u32*", "sources", "if the ids have weights: the bag of each"),
    Field("u32*", "counts", "CUDA: scratch for the sort. CPU: the number of runs, and where each starts"),
    Field("u32*", "directory", "if every row is updated: the first slot at or after each 32nd row"),
    Field("void*", "sums", "if repeated ids are summed: a row for each slot"),
)
LAUNCH = (
    Field("i64", "kernel", "read on the CPU only"),
    Field("i64", "first", "the first chunk; or the first tensor, where each tensor has the same number of blocks"),
    Field("i64", "count", "of chunks or blocks"),
    Field("i64", "arguments", "of the kernels that sort and sum sparse gradients", 3),
)


class SparseArrays(NamedTuple):
    """The addresses and lengths of a sparse gradient's arrays besides its values, as `rows.h` finds them."""

    offset_bytes: int = 0
    offset_count: int = 0
    offsets: int = 0
    bag_count: int = 0
    weights: int = 0
    ids: int = 0
    id_count: int = 0


class Buffer(NamedTuple):
    """Scratch memory of each tensor: a reduction's partial results, or the values that a pass exports."""

    node: Node
    is_partial: bool
    dtype: str


def _numbered(items: Iterable[Item]) -> dict[Item, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}


class Slots:
    """One variant's indices into the arrays of `Tensor`."""

    def __init__(self, schedule: Schedule, variant: int) -> None:
        program = schedule.unit.variants[variant]
        work = schedule.work_of(variant)
        folds = [each for each in work if isinstance(each, Fold)]
        exports = [node for fold in folds for node in fold.exports]
        stages = (stage for stage in schedule.stages if isinstance(stage, AllReduce))
        shared = {node.arguments[0] for stage in stages for node in stage.nodes.get(variant, ())}
        operands = [operand for operand in program.operands if operand.level != Level.MODEL]
        grad = next((o for o in operands if o.role == "grad"), Operand("grad", "grad", Level.ELEMENT, program.dtype))

        self.grad = grad
        self.operands = _numbered(o for o in operands if o.role in ("param", "state", "scratch"))
        self.arrays = _numbered([grad, *(o for o in operands if o.role == "input")])
        self.layouts = _numbered(laid_out(program))
        self.facts = _numbered(node for fold in folds for node in fold.nodes() if node.op == "fact")
        exports.sort(key=lambda node: node is not program.when)  # `run_pass_if_due` finds it in the first place
        self.values = _numbered(node for node in exports if node.level == Level.TENSOR and node not in shared)
        # Only element passes read a row's or a column's exports, and they want them in their own dtype.
        lines = {node for node in exports if node.level in (Level.ROW, Level.COLUMN)} - shared
        self.buffers = [
            *(Buffer(node, True, "float64") for each in work for node in each.reductions),
            *(Buffer(x, False, program.dtype if x in lines else "float64") for x in exports if x not in self.values),
        ]
        self.partials = {buffer.node: index for index, buffer in enumerate(self.buffers) if buffer.is_partial}
        self.exports = {buffer.node: index for index, buffer in enumerate(self.buffers) if not buffer.is_partial}
        self.locals = _numbered(_local_reductions(schedule, variant)[:LOCAL_BUFFERS])


def _local_reductions(schedule: Schedule, variant: int) -> list[Node]:
    """Finds the reductions whose partial results only their own chunk reads, so that they need no scratch memory."""
    if schedule.chunk_levels[variant] != Level.MATRIX:
        return []
    work = [stage.work[variant] for stage in schedule.passes if variant in stage.work]

    def is_read_outside(node: Node, chain: Chain) -> bool:
        links = (link for other in work if other is not chain for link in other.links)
        return any(isinstance(link, Fold) and link.level == node.level and node in link.nodes() for link in links)

    return [
        node
        for chain in work
        if isinstance(chain, Chain)
        for link in chain.links
        for node in link.reductions
        if not is_read_outside(node, chain)
    ]


@dataclass(frozen=True, eq=False)
class Tables:
    """The slots of all variants and of the model, for one schedule."""

    schedule: Schedule
    variants: tuple[Slots, ...]
    hypers: dict[Hyper, int]
    model_values: dict[Node, int]
    model_states: dict[Operand, int]
    reports: dict[str, int]

    @functools.cached_property
    def hyper_names(self) -> dict[Hyper, str]:
        names = Names()
        return {hyper: "HYPER_" + names.fresh("_".join(map(str, (hyper.name, *hyper.path)))) for hyper in self.hypers}

    @functools.cached_property
    def is_sparse(self) -> bool:
        return any(program.access is not Access.DENSE for program in self.schedule.unit.variants)

    @functools.cached_property
    def arrays_per_tensor(self) -> int:
        """Counts a tensor's words in `Step::arrays`: the gradient's address, each input's, and the `SparseArrays`."""
        return self._most("arrays") + len(SparseArrays._fields) * self.is_sparse

    @functools.cached_property
    def lengths(self) -> dict[str, int]:
        """The lengths of the structs' arrays that depend on the rule."""
        lengths = {kind.upper(): self._most(kind) for kind in ("operands", "layouts", "values", "facts", "buffers")}
        return lengths | {"REPORTS": len(self.reports) or 1, "MODEL_STATES": len(self.model_states) or 1}

    @property
    def step(self) -> np.dtype[Any]:
        return self._dtype_of(STEP)

    @property
    def tensor(self) -> np.dtype[Any]:
        return self._dtype_of(TENSOR + SPARSE_TENSOR * self.is_sparse)

    def _dtype_of(self, fields: Iterable[Field]) -> np.dtype[Any]:
        def shape(length: int | str | None) -> tuple[int, ...]:
            return () if length is None else (self.lengths[length] if isinstance(length, str) else length,)

        return np.dtype([(f.name, "f8" if f.type == "double" else "i8", shape(f.length)) for f in fields])

    def _most(self, kind: str) -> int:
        return max(1, *(len(getattr(slots, kind)) for slots in self.variants))


@functools.lru_cache(maxsize=128)
def tables_of(schedule: Schedule) -> Tables:
    unit = schedule.unit
    model_folds = [fold for fold in schedule.work_of(MODEL) if isinstance(fold, Fold)]
    return Tables(
        schedule,
        tuple(Slots(schedule, variant) for variant in range(len(unit.variants))),
        _numbered(sorted({node.attribute for node in find(unit.roots, ["hyper"])})),
        _numbered(node for fold in model_folds for node in fold.exports),
        _numbered(unit.model_states),
        _numbered([*unit.reports, *(report.of for report in unit.tensor_reports)]),
    )
