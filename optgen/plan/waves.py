"""Batches equal matrices for the host library, and splits a model into waves that share one bounded scratch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from optgen.dtypes import itemsize
from optgen.ir.node import Level
from optgen.ir.program import Program
from optgen.ir.shapes import level_shape
from optgen.ir.stages import MatrixProducts, Pass, Schedule, Stage
from optgen.plan.binding import Binding, Member
from optgen.plan.packing import pack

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

    # On a CPU the small matrices come first, so that their batches are the same with or without the others.
    kinds = sorted(alike.values(), key=lambda each: not is_cuda and _is_large(members[each[0]].binding))
    # Ranks take matrices in turn, so only the first matrix of each turn needs more scratch on any rank.
    sizes: dict[int, int] = {}
    for indices in kinds:
        binding = members[indices[0]].binding
        size, ranks = _scratch_bytes(programs[indices[0]], binding), _rank_count(binding)
        sizes |= {index: 0 if place % ranks else size for place, index in enumerate(indices)}
    limit = SCRATCH_LIMIT if is_cuda else SCRATCH_LIMIT // 16  # a CPU gains nothing from waves beyond its cache
    wave_of = dict(zip(sizes, pack(sizes.values(), limit if is_divisible else math.inf), strict=True))

    batches = []
    for indices in kinds:
        program, binding = programs[indices[0]], members[indices[0]].binding
        is_alone = not is_cuda and _rank_count(binding) == 1 and _is_large(binding)
        for wave, in_wave in itertools.groupby(indices, wave_of.__getitem__):
            by_owner = sorted((members[index] for index in in_wave), key=lambda member: member.binding.owner)
            batches += [Batch(wave, program, [x]) for x in by_owner] if is_alone else [Batch(wave, program, by_owner)]
    of_members = [wave_of.get(index, 0) for index in range(len(members))]
    return Waves(stages, max(of_members, default=0) + 1, of_members, batches)


def _rank_count(binding: Binding) -> int:
    """Returns how many ranks each of the tensor's matrices is split among."""
    return math.prod(ranks.size for _, ranks in binding.matrix_splits)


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
