"""Batches equal matrices for the host library, and splits a model into waves that share one bounded scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from optgen.ir.cut import bytes_per_element
from optgen.ir.node import Level
from optgen.ir.program import Program
from optgen.ir.schedule import MatrixProducts, Pass, Schedule, Stage
from optgen.plan.binding import Member

# Of the factors and results that the kernels and the library hand each other. A larger matrix is a wave by itself.
SCRATCH_LIMIT = 512 * 2**20


@dataclass(frozen=True)
class Batch:
    wave: int
    program: Program
    members: list[Member]


@dataclass(frozen=True)
class Waves:
    first_stage: int  # this stage and the later ones run once for each wave, on its tensors
    count: int
    of_members: list[int]
    batches: list[Batch]


def plan_waves(schedule: Schedule, members: Sequence[Member], programs: Sequence[Program], is_cuda: bool) -> Waves:
    stages = schedule.stages
    first_stage = next((index for index, stage in enumerate(stages) if _uses_shared_scratch(stage)), len(stages))
    # A model-level value needs every tensor's part before any tensor can go on.
    is_divisible = not any(isinstance(stage, Pass) and stage.level == Level.MODEL for stage in stages[first_stage:])
    alike: dict[object, list[int]] = {}
    for index, (member, program) in enumerate(zip(members, programs, strict=True)):
        if program.products is not None:
            shard = member.binding.shard
            alike.setdefault(
                (program, member.binding.known.shape, member.tensor.group, shard.splits if shard else ()), []
            ).append(index)

    limit = SCRATCH_LIMIT if is_cuda else SCRATCH_LIMIT // 16  # a CPU gains nothing from batches beyond its cache
    of_members, batches = [0] * len(members), list[Batch]()
    wave, used = 0, 0.0
    for indices in alike.values():
        program = programs[indices[0]]
        scratch = [o for o in program.operands if o.role == "scratch" and o.level == Level.ELEMENT]
        size = math.prod(members[indices[0]].binding.known.shape) * sum(map(bytes_per_element, scratch))
        for index in indices:
            if is_divisible and used and used + size > limit:
                wave, used = wave + 1, 0.0
            if index == indices[0] or batches[-1].wave != wave:
                batches.append(Batch(wave, program, []))
            batches[-1].members.append(members[index])
            of_members[index] = wave
            used += size
    return Waves(first_stage, wave + 1, of_members, batches)


def _uses_shared_scratch(stage: Stage) -> bool:
    if not isinstance(stage, Pass):
        return isinstance(stage, MatrixProducts)
    return any(o.role == "scratch" and o.level == Level.ELEMENT for o in stage.writes)
