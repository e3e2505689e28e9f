"""Lists what one step does: kernels to launch, and between them what the host has to do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optgen.ir.node import TRUE, Level
from optgen.ir.program import Access
from optgen.ir.stages import AllReduce, Pass
from optgen.plan.geometry import CHUNKED, SELDOM_BLOCKS, THREADS, ceil_div
from optgen.plan.sorting import merge_launches, sort_bytes, sort_launches
from optgen.plan.step import Run
from optgen.plan.tensors import RowsSignature
from optgen.runtime.native.blueprint import Blueprint, Exchange


class Launch(NamedTuple):
    kernel: str
    first: int
    count: int  # type: ignore[assignment]
    arguments: tuple[int, int, int] = (0, 0, 0)


Action = list[Launch] | Exchange | Run  # The runs that are left are those of the matrix library.


def actions_of(blueprint: Blueprint, runs: Sequence[Run]) -> list[Action]:
    """Lists what the host does to carry out these runs. Consecutive launches come as one list."""
    steps: list[Any] = [*_sparse_launches(blueprint), *(step for run in runs for step in _steps(blueprint, run))]
    actions: list[Action] = []
    for is_launch, group in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
        alike = list(group)
        actions += [[launch for launch in alike if launch.count]] if is_launch else alike
    return actions


def setup_launches(blueprint: Blueprint) -> list[Launch]:
    """Returns the launch that records each CUDA block's tensor, which a new table needs once."""
    chunks = int(blueprint.first_chunks[-1, 0])
    return [Launch("index", 0, ceil_div(chunks, THREADS), (chunks, 0, 0))] if blueprint.is_cuda and chunks else []


def _steps(blueprint: Blueprint, run: Run) -> Sequence[Launch | Exchange | Run]:
    stage, first, end = run.stage, run.rows.start, run.rows.stop
    if not isinstance(stage, Pass):
        return blueprint.exchanges[run] if isinstance(stage, AllReduce) else [run]
    if stage.level == Level.MODEL:
        first, end = 0, 1
    elif stage.level != Level.TENSOR and run.when is not TRUE:
        first, end = first * SELDOM_BLOCKS, end * SELDOM_BLOCKS
    elif stage.level != Level.TENSOR:
        first, end = blueprint.first_chunks[[first, end], CHUNKED.index(stage.level)].tolist()
    return [Launch(f"pass_{blueprint.schedule.passes.index(stage)}", first, end - first)]


def _sparse_launches(blueprint: Blueprint) -> Iterator[Launch]:
    sparse = {index: row for index, row in enumerate(blueprint.rows) if row.program.access is not Access.DENSE}
    if not sparse:
        return
    grads = [row.member.binding.grad for row in sparse.values()]
    capacity = max(grad.capacity for grad in grads if isinstance(grad, RowsSignature))
    table_rows = max(row.member.binding.param.shape[0] for row in sparse.values())
    accesses = {row.program.access for row in sparse.values()}
    launches = list(sort_launches(blueprint.is_cuda, capacity, table_rows))
    if accesses != {Access.REPEATED}:
        columns = max(row.geometry.columns for row in sparse.values())
        directory = max(sort_bytes(blueprint.is_cuda, each, capacity, table_rows, 0).directory for each in accesses)
        launches += merge_launches(blueprint.is_cuda, capacity, columns, directory)
    for kernel, blocks, second, third in launches:
        yield Launch(kernel, min(sparse), (max(sparse) + 1 - min(sparse)) * blocks, (blocks, second, third))
