"""Batches equal matrices for the host library, and splits a model into waves that share one bounded scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from optgen.dtypes import itemsize
from optgen.ir.node import Level
from optgen.ir.program import Program
from optgen.ir.shapes import level_shape
from optgen.ir.stages import MatrixProducts, Pass, Schedule, Stage
from optgen.plan.binding import Binding, Member

# The most bytes of scratch between the kernels and the library. A larger matrix is a wave by itself.
SCRATCH_LIMIT = 512 * 2**20
# A CPU gains nothing from batching matrices with more elements, and reads a lone one where it lies.
LARGEST_CPU_BATCHED = 128 * 128


@dataclass(frozen=True)
class Batch:
    """Tensors whose matrices the library stacks, and computes in the same calls."""

    wave: int
    program: Program
    members: list[Member]  # in the order of their owners


@dataclass(frozen=True)
class Waves:
    stages: range  # those that run once for each wave, on its tensors
    count: int
    of_members: list[int]
    batches: list[Batch]


def plan_waves(schedule: Schedule, members: Sequence[Member], programs: Sequence[Program], is_cuda: bool) -> Waves:
    sharing = [index for index, stage in enumerate(schedule.stages) if _uses_shared_scratch(stage)]
    stages = range(sharing[0], sharing[-1] + 1) if sharing else range(0)
    # A model-level value needs every tensor's part before any tensor can go on.
    is_divisible = not any(
        isinstance(x, Pass) and x.level == Level.MODEL for x in map(schedule.stages.__getitem__, stages)
    )
    alike: dict[object, list[int]] = {}
    for index, (member, program) in enumerate(zip(members, programs, strict=True)):
        if program.products is not None:
            shard = member.binding.shard
            key = (program, member.binding.known.shape, member.tensor.group, shard.splits if shard else ())
            alike.setdefault(key, []).append(index)

    limit = SCRATCH_LIMIT if is_cuda else SCRATCH_LIMIT // 16  # a CPU gains nothing from waves beyond its cache
    of_members, batches = [0] * len(members), list[Batch]()
    wave, used = 0, 0.0
    # On a CPU the small matrices come first, so that their batches are the same with or without the others.
    for indices in sorted(alike.values(), key=lambda each: not is_cuda and _is_large(members[each[0]].binding)):
        program, binding = programs[indices[0]], members[indices[0]].binding
        size, ranks = _scratch_bytes(program, binding), math.prod(ranks.size for _, ranks in binding.matrix_splits)
        is_alone = not is_cuda and ranks == 1 and _is_large(binding)
        for place, index in enumerate(indices):
            if place % ranks == 0:  # Each rank has room for one more matrix.
                if is_divisible and used and used + size > limit:
                    wave, used = wave + 1, 0.0
                used += size
            if place == 0 or is_alone or batches[-1].wave != wave:
                batches.append(Batch(wave, program, []))
            batches[-1].members.append(members[index])
            of_members[index] = wave
    for batch in batches:
        batch.members.sort(key=lambda member: member.binding.owner)
    return Waves(stages, wave + 1, of_members, batches)


def _is_large(binding: Binding) -> bool:
    return math.prod(binding.whole) > LARGEST_CPU_BATCHED


def _scratch_bytes(program: Program, binding: Binding) -> int:
    assert program.products is not None
    shared = (operand for operand in (*program.products.inputs, *program.products.outputs) if operand.level.is_fine)
    return sum(math.prod(level_shape(operand.level, binding.whole)) * itemsize(operand.dtype) for operand in shared)


def _uses_shared_scratch(stage: Stage) -> bool:
    if not isinstance(stage, Pass):
        return isinstance(stage, MatrixProducts)
    return any(o.role == "scratch" and o.level == Level.ELEMENT for o in (*stage.reads, *stage.writes))
