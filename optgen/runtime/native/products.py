"""Runs a rule's matrix products in the host library, a batch of equal matrices at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from optgen.ir.calls import as_calls
from optgen.ir.evaluate import Known, calls_of, run
from optgen.ir.node import Level, Node, Operand, load
from optgen.ir.ops import REDUCTIONS
from optgen.ir.products import first_stages
from optgen.ir.program import level_shape
from optgen.plan.geometry import ceil_div
from optgen.runtime.groups import Group
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.native.algebra import Algebra, algebra_for
from optgen.runtime.native.owners import Owners
from optgen.runtime.native.waves import Batch, Waves

_ALIGNMENT = 64  # elements, for the kernels' vectors and the library's fastest routines


class MatrixProducts:
    """Owns the scratch operands. Each batch's are stacked, and all waves share the element-level ones' memory."""

    def __init__(self, library: Library, like: Array, waves: Waves) -> None:
        self._algebra, batches = algebra_for(library, like), waves.batches
        starts: dict[tuple[int, Operand], int] = {}
        used: Counter[tuple[int, str]] = Counter()
        for number, batch in enumerate(batches):
            for operand, shape in _stacks(batch).items():
                if operand.level == Level.ELEMENT:
                    starts[number, operand] = used[batch.wave, operand.dtype]
                    used[batch.wave, operand.dtype] += ceil_div(math.prod(shape), _ALIGNMENT) * _ALIGNMENT
        sizes = {dtype: max(size for (_, other), size in used.items() if other == dtype) for _, dtype in used}
        pools = {dtype: library.full(like, (size,), dtype, 0.0) for dtype, size in sizes.items()}

        def stack(number: int, operand: Operand, shape: tuple[int, ...]) -> Array:
            if (start := starts.get((number, operand))) is None:
                return library.full(like, shape, operand.dtype, 0.0)
            return pools[operand.dtype][start : start + math.prod(shape)].reshape(shape)

        self._waves: list[list[_Calls]] = [[] for _ in range(waves.count)]
        self._places: dict[int, tuple[dict[Operand, Array], int]] = {}
        for number, owners in enumerate(Owners.of_batches(library, like, self._algebra, batches)):
            batch = batches[number]
            arrays = {operand: stack(number, operand, shape) for operand, shape in _stacks(batch).items()}
            self._waves[batch.wave].append(_Calls(self._algebra, batch, owners, arrays))
            self._places |= {member.position: (arrays, place) for place, member in enumerate(batch.members)}

    def array(self, position: int, operand: Operand) -> Array:
        arrays, place = self._places[position]
        return arrays[operand][place]

    def run(self, wave: int, stage: int, groups: Sequence[Group]) -> None:
        # All gathers come first and all scatters last, so that ranks work on different batches at the same time.
        with self._algebra.context():
            for calls in self._waves[wave]:
                calls.gather(stage)
            for calls in self._waves[wave]:
                calls.compute(stage, groups)
            for calls in self._waves[wave]:
                calls.scatter(stage)


def _stacks(batch: Batch) -> dict[Operand, tuple[int, ...]]:
    scratch = (operand for operand in batch.program.operands if operand.role == "scratch")
    return {o: (len(batch.members), *level_shape(o.level, batch.members[0].binding.viewed)) for o in scratch}


class _Calls:
    """One batch's work, as a flat list of calls for each stage."""

    def __init__(self, algebra: Algebra, batch: Batch, owners: Owners, arrays: Mapping[Operand, Array]) -> None:
        self._algebra, self._owners, self._arrays = algebra, owners, arrays
        self._group, self._outputs = batch.members[0].tensor.group, as_calls(batch.program)
        stages = first_stages((value, operand.stage) for operand, value in self._outputs.items())
        self._constants = {node: node.attribute for node in stages if node.op == "const"}
        kept = {*self._outputs.values(), *self._constants}
        calls = calls_of([node for node in stages if node.arguments], kept, self._meaning)
        self._stages = {stage: [c for c in calls if stages[c.result] == stage] for stage in set(stages.values())}
        self._last_stage = max(operand.stage for operand in arrays)
        self._values: dict[Node, Array] = dict(self._constants)

    def gather(self, stage: int) -> None:
        for operand, array in self._arrays.items():
            if operand.stage == stage and operand not in self._outputs:
                self._values[load(operand)] = self._owners.gather(operand, array)

    def compute(self, stage: int, groups: Sequence[Group]) -> None:
        self._known = Known((), hypers=groups[self._group].known)
        run(self._stages.get(stage, ()), self._values)

    def scatter(self, stage: int) -> None:
        for operand, value in self._outputs.items():
            if operand.stage == stage:
                self._owners.scatter(operand, self._values[value], self._arrays[operand])
        if stage == self._last_stage:
            self._values = dict(self._constants)

    def _meaning(self, node: Node) -> Callable[..., Array]:
        algebra, shape = self._algebra, (self._owners.count, *level_shape(node.level, self._owners.viewed))
        table: dict[str, Callable[..., Array]] = {
            **{op: functools.partial(algebra.reduce, op, shape) for op in REDUCTIONS},
            **dict.fromkeys(("cast", "number"), functools.partial(algebra.cast, node.attribute)),
            "product": functools.partial(algebra.product, node.attribute),
            "broadcast": lambda value: algebra.xp.broadcast_to(value, shape),
            "transpose": operator.methodcaller("swapaxes", -1, -2),
            "recast": lambda value: value,
            # A zero stays an array, since a library would ignore the term that it scales, and lose its NaNs.
            "on_host": lambda value: float(self._known.value(node.attribute) or 0) or value,
        }
        return table.get(node.op) or algebra.elementwise(node.op)
