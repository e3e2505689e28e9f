"""Runs a rule's matrix work in the host library, a batch of equal matrices at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from optgen.emit.support import linalg
from optgen.errors import UsageError
from optgen.ir.calls import as_calls
from optgen.ir.evaluate import calls_of, run
from optgen.ir.known import Known
from optgen.ir.node import BATCH_AXIS, ONE, Hyper, Level, Node, Operand, find
from optgen.ir.ops import DECOMPOSITIONS, REDUCTIONS, SOLVES
from optgen.ir.products import first_stages
from optgen.ir.shapes import level_shape
from optgen.plan.binding import Member
from optgen.plan.geometry import ceil_div
from optgen.plan.waves import Batch, Waves
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.native.algebra import Algebra, algebra_for
from optgen.runtime.native.owners import Owners
from optgen.runtime.runner import Call

_ALIGNMENT = 64  # elements, for the kernels' vectors and the library's fastest routines
Pools = dict[str, Array]  # by dtype; runners that never run at the same time may share them


class _Stack(NamedTuple):
    """One scratch operand of a batch."""

    members: Sequence[Member]  # all of them in the tensor's own frame, and in any other those that this rank owns
    shape: tuple[int, ...]


class MatrixProducts:
    """Owns the scratch operands. Each batch's are stacked, and all waves share the memory of the matrices."""

    def __init__(self, library: Library, like: Array, waves: Waves, pools: Pools) -> None:
        self._library, self._algebra = library, algebra_for(library, like)
        stacks = list(map(_stacks, waves.batches))
        starts: dict[tuple[int, Operand], int] = {}
        used: Counter[tuple[int, str]] = Counter()
        for number, batch in enumerate(waves.batches):
            for operand, stack in stacks[number].items():
                if operand.level.is_fine:
                    starts[number, operand] = used[batch.wave, operand.dtype]
                    used[batch.wave, operand.dtype] += ceil_div(math.prod(stack.shape), _ALIGNMENT) * _ALIGNMENT
        for (_, dtype), size in used.most_common():
            if dtype not in pools or len(pools[dtype]) < size:
                pools[dtype] = library.full(like, (size,), dtype, 0.0)

        def allocated(number: int, operand: Operand, shape: tuple[int, ...]) -> Array:
            if (start := starts.get((number, operand))) is None:
                return library.full(like, shape, operand.dtype, 0.0)
            return pools[operand.dtype][start : start + math.prod(shape)].reshape(shape)

        self._waves: list[list[_Calls]] = [[] for _ in range(waves.count)]
        self._places: dict[tuple[int, str], tuple[Array, int]] = {}
        for number, batch in enumerate(waves.batches):
            arrays = {operand: allocated(number, operand, stack.shape) for operand, stack in stacks[number].items()}
            self._waves[batch.wave].append(_Calls(self._algebra, batch, arrays))
            for operand, stack in stacks[number].items():
                self._places |= {(m.position, operand.name): (arrays[operand], k) for k, m in enumerate(stack.members)}
        results = (value for batch in waves.batches for value in as_calls(batch.program).values())
        self._solvers = {node.op for node in find(results, (*DECOMPOSITIONS, *SOLVES))}

    def array(self, position: int, operand: Operand) -> Array:
        stack, place = self._places[position, operand.name]
        return stack[place]

    def check_capture(self) -> None:
        if not self._library.has_graph_memory:
            raise UsageError(f"{self._library.name}'s matrix products cannot be captured in a CUDA graph")
        if self._solvers:
            raise UsageError(f"the rule calls `{min(self._solvers)}`, which cannot be captured in a CUDA graph")

    def run(self, wave: int, stage: int, call: Call) -> None:
        batches = [calls for calls in self._waves[wave] if stage <= calls.last_stage and calls.has_gradient(call)]
        # All gathers come first and all scatters last, so that ranks work on different batches at the same time.
        with self._algebra.context():
            for calls in batches:
                calls.gather(stage, call)
            for calls in batches:
                calls.compute(stage)
            for calls in batches:
                calls.scatter(stage)


def _stacks(batch: Batch) -> dict[Operand, _Stack]:
    products, binding = batch.program.products, batch.members[0].binding
    assert products is not None
    own, owned = _in_own_frame(batch), _owned(batch)
    stacks = {}
    for operand in (*products.inputs, *products.outputs):
        members, viewed = (batch.members, binding.viewed) if operand.name in own else (owned, binding.held)
        stacks[operand] = _Stack(members, (len(members), *level_shape(operand.level, viewed)))
    return stacks


def _in_own_frame(batch: Batch) -> set[str]:
    return {operand.name for operand in batch.program.operands if operand.role == "scratch"}


def _owners(batch: Batch, operands: Iterable[Operand]) -> dict[Operand, Owners]:
    """Makes an `Owners` for each scratch operand that travels between the ranks with shards and its owner."""
    bindings, label, own = [m.binding for m in batch.members], batch.members[0].tensor.label, _in_own_frame(batch)
    whole, axes = bindings[0].whole, bindings[0].sharded_axes & ~BATCH_AXIS
    return {
        operand: Owners(bindings, label, level_shape(operand.level, whole) if operand.level & axes else None)
        for operand in operands
        if axes and operand.name in own
    }


def _owned(batch: Batch) -> list[Member]:
    return [member for member in batch.members if member.binding.is_owner]


class _Calls:
    """One batch's work, as a flat list of calls for each stage."""

    def __init__(self, algebra: Algebra, batch: Batch, arrays: Mapping[Operand, Array]) -> None:
        binding, outputs = batch.members[0].binding, as_calls(batch.program)
        self._algebra, self._arrays, self._held = algebra, arrays, binding.held
        self._group, self._owned = batch.members[0].tensor.group, [member.position for member in _owned(batch)]
        self._positions = [member.position for member in batch.members]
        self._owners = _owners(batch, arrays)
        # A product is written straight to its scratch, where that has its dtype.
        self._targets = {x: arrays[o] for o, x in outputs.items() if o not in self._owners and x.attribute == o.dtype}

        stages = first_stages((value, operand.stage) for operand, value in outputs.items())
        self._constants = {node: node.attribute for node in stages if node.op == "const"}
        self._parts = [node for node in stages if node.op == "part"]
        loads = {node: stage for node, stage in stages.items() if node.op == "load"}
        calls = calls_of([x for x in stages if x.arguments], {*outputs.values(), *self._constants}, self._meaning)
        self.last_stage = max(stages.values(), default=-1)
        each = range(self.last_stage + 1)
        self._loads = [[(x, arrays.get(x.attribute)) for x, first in loads.items() if first == stage] for stage in each]
        self._calls = [[call for call in calls if stages[call.result] == stage] for stage in each]
        self._outputs = [[(o, x, arrays[o]) for o, x in outputs.items() if o.stage == stage] for stage in each]
        self._values: dict[Node, Array] = {}
        self._shapes = {node: self._shape(node) for node in loads}
        self._hypers: Mapping[Hyper, float] = {}
        self._numbers: dict[Node, float] = {}  # what follows from those hypers

    def has_gradient(self, call: Call) -> bool:
        return call.grads.is_complete or any(call.grads.signatures[position] for position in self._positions)

    def gather(self, stage: int, call: Call) -> None:
        if stage == 0:
            self._values = dict(self._constants)
            if self._hypers != (hypers := call.groups[self._group].known):
                self._hypers, self._numbers = dict(hypers), {}
        for node, array in self._loads[stage]:
            if array is None:
                array = self._as_they_lie(node, call)
            elif self._owners and node.attribute in self._owners:
                array = self._owners[node.attribute].gather(array, self._shapes[node])
            self._values[node] = array

    def compute(self, stage: int) -> None:
        run(self._calls[stage], self._values)

    def scatter(self, stage: int) -> None:
        for operand, node, array in self._outputs[stage]:
            if self._owners and operand in self._owners:
                self._owners[operand].scatter(self._values[node], array)
            elif self._values[node] is not array:
                array[...] = self._values[node]
        if stage == self.last_stage:
            self._values = {}

    def _as_they_lie(self, node: Node, call: Call) -> Array:
        """Stacks the batch's params, gradients or one of its states. A lone array is not copied."""
        operand, shape, tensors = node.attribute, self._shapes[node], call.memory.tensors
        if operand.role == "state":
            arrays = [tensors[position].state[operand.name] for position in self._owned]
        else:  # For a tensor that sits the step out, any matrix will do.
            given = (call.grads.items[at] if operand.role == "grad" else None for at in self._owned)
            arrays = [tensors[at].param if x is None else x for at, x in zip(self._owned, given, strict=True)]
        return self._algebra.stacked(operand.dtype, arrays, shape)

    def _number(self, node: Node) -> float:
        """Returns the value of a node over hypers, or 0 where the host does not know it."""
        if node not in self._numbers:
            self._numbers[node] = float(Known((), hypers=self._hypers).value(node) or 0)
        return self._numbers[node]

    def _shape(self, node: Node) -> tuple[int, ...]:
        return (len(self._owned), *level_shape(node.level, self._held))

    def _meaning(self, node: Node) -> Callable[..., Array]:
        """Returns the library's function for a node."""
        algebra, xp, shape, dtype = self._algebra, self._algebra.xp, self._shape(node), node.attribute
        parts = {int(part.arguments[1].attribute) for part in self._parts if part.arguments[0] is node}
        table: dict[str, Callable[..., Array]] = {
            **{op: functools.partial(algebra.reduce, op, shape) for op in REDUCTIONS},
            **{op: functools.partial(algebra.decompose, op, shape[-1], parts) for op in DECOMPOSITIONS},
            **{op: functools.partial(algebra.solve, op == "solve_transposed") for op in SOLVES},
            **dict.fromkeys(("cast", "number"), functools.partial(algebra.cast, dtype)),
            "product": functools.partial(algebra.product, dtype, self._targets.get(node)),
            "symmetric_product": functools.partial(algebra.symmetric_product, dtype, self._targets.get(node)),
            "part": lambda results, index: results[int(index)],
            "eye": functools.partial(algebra.eye, dtype, shape),
            "plus_diagonal": functools.partial(algebra.plus_diagonal, dtype),
            "triu": lambda value: xp.triu(value),
            "diagonal": functools.partial(linalg.diagonal, xp),
            "argsort": functools.partial(linalg.argsort, xp, axis=-1 if node.level.down in (None, ONE) else -2),
            "take_rows": functools.partial(linalg.take, xp, axis=-2),
            "take_columns": functools.partial(linalg.take, xp, axis=-1),
            "into_blocks": lambda value: linalg.into_blocks(value, shape[-2], shape[-1], *node.level.edges),
            "from_blocks": functools.partial(linalg.from_blocks, xp, *shape[-2:]),
            "broadcast": lambda value: xp.broadcast_to(value, shape),
            "transpose": operator.methodcaller("swapaxes", -1, -2),
            "recast": lambda value: value,
            # A zero stays an array, since a library would ignore the term that it scales, and lose its NaNs.
            "on_host": lambda value: self._number(node.attribute) or value,
        }
        function = table.get(node.op) or algebra.elementwise(node.op)
        is_coarse = [x.level in (Level.MODEL, Level.TENSOR) for x in node.arguments]
        is_mixed = node.level.partition and any(is_coarse)
        return functools.partial(_with_axis_of_blocks, function, is_coarse) if is_mixed else function


def _with_axis_of_blocks(function: Callable[..., Array], is_coarse: Sequence[bool], *values: Array) -> Array:
    """Gives each tensor's own numbers one more axis, so that they broadcast over its blocks."""
    pairs = zip(values, is_coarse, strict=True)
    return function(*(x[..., None] if needs_axis and getattr(x, "ndim", False) else x for x, needs_axis in pairs))
