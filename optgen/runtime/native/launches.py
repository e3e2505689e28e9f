"""Lists what one step does: kernels to launch, and between them what the host has to do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from optgen.ir.node import Level
from optgen.ir.program import Access
from optgen.ir.schedule import AllReduce, Pass
from optgen.plan.geometry import CHUNKED, DIRECTORY_ROWS, MERGE_COLUMNS, SORT_TILE, THREADS, WARP, ceil_div
from optgen.plan.tensors import RowsSignature
from optgen.runtime.native.blueprint import Blueprint, Exchange

_MOST_JOINED_TILES = 32  # Each id searches every tile, so past this a radix sort is worth its launches.
_MOST_MERGE_BLOCKS = 2**16  # for each table; that fills any GPU, and a block can take several strips of columns


class Launch(NamedTuple):
    kernel: str
    first: int
    count: int  # type: ignore[assignment]
    arguments: tuple[int, int, int] = (0, 0, 0)


class Multiply(NamedTuple):
    wave: int
    stage: int


Action = list[Launch] | Exchange | Multiply


def actions_of(blueprint: Blueprint) -> list[Action]:
    """Consecutive launches come as one list."""
    stages, first = range(len(blueprint.schedule.stages)), blueprint.waves.first_stage
    steps = [
        *_sparse_launches(blueprint),
        *(step for stage in stages[:first] for step in _stage(blueprint, stage, None)),
        *(
            step
            for wave in range(blueprint.waves.count)
            for stage in stages[first:]
            for step in _stage(blueprint, stage, wave)
        ),
    ]
    actions: list[Action] = []
    for is_launch, group in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
        run = list(group)
        if is_launch:
            actions.append([step for step in run if isinstance(step, Launch) and step.count])
        else:
            actions += [step for step in run if not isinstance(step, Launch)]
    return actions


def index_launch(blueprint: Blueprint) -> Launch:
    """Finds each CUDA block's tensor, once."""
    chunks = int(blueprint.first_chunks[-1, 0])
    return Launch("index", 0, ceil_div(chunks, THREADS), (chunks, 0, 0))


def _stage(blueprint: Blueprint, number: int, wave: int | None) -> Iterator[Launch | Exchange | Multiply]:
    stage = blueprint.schedule.stages[number]
    if isinstance(stage, AllReduce):
        yield from blueprint.exchanges.get((number, wave or 0), ())
    elif not isinstance(stage, Pass):
        yield Multiply(wave or 0, stage.stage)
    else:
        kernel = f"pass_{blueprint.schedule.passes.index(stage)}"
        rows = [i for i, e in enumerate(blueprint.entries) if e.variant in stage.work and wave in (None, e.wave)]
        if stage.level == Level.MODEL:
            yield Launch(kernel, 0, 1)
        elif rows:
            first, end = rows[0], rows[-1] + 1
            if stage.level != Level.TENSOR:
                first, end = blueprint.first_chunks[[first, end], CHUNKED.index(stage.level)].tolist()
            yield Launch(kernel, first, end - first)


def _sparse_launches(blueprint: Blueprint) -> Iterator[Launch]:
    sparse = {row: entry for row, entry in enumerate(blueprint.entries) if entry.program.access is not Access.DENSE}
    if not sparse:
        return
    grads = [entry.member.binding.grad for entry in sparse.values()]
    capacity = max(grad.capacity for grad in grads if isinstance(grad, RowsSignature))
    table_rows = max(entry.member.binding.param.shape[0] for entry in sparse.values())
    accesses = {entry.program.access for entry in sparse.values()}

    def for_each_table(kernel: str, blocks: int, second: int = 0, third: int = 0) -> Launch:
        return Launch(kernel, min(sparse), (max(sparse) + 1 - min(sparse)) * blocks, (blocks, second, third))

    tiles = ceil_div(capacity, SORT_TILE)
    if not blueprint.is_cuda:
        yield for_each_table("sort", 1)
    elif tiles <= _MOST_JOINED_TILES:
        yield for_each_table("sort_tiles", tiles, 0, int(tiles > 1))
        yield for_each_table("join_tiles", ceil_div(capacity, THREADS) * (tiles > 1))
    else:
        rounds = ceil_div(max(table_rows, 1).bit_length(), 8)  # the key of padding is the number of rows
        for done in range(rounds):
            for kernel, blocks in (("count", tiles), ("scan", WARP), ("scatter", tiles)):
                yield for_each_table(kernel, blocks, 8 * done, (rounds - 1 - done) % 2)
    if accesses == {Access.REPEATED}:
        return
    columns = max(entry.geometry.columns for entry in sparse.values()) * blueprint.is_cuda
    directory = (ceil_div(table_rows, DIRECTORY_ROWS) + 1) * (Access.SCATTERED in accesses)
    stride = 1
    while stride == 1 or stride < capacity:
        spans = ceil_div(capacity, stride * THREADS)
        strips = max(min(ceil_div(columns, MERGE_COLUMNS), _MOST_MERGE_BLOCKS // max(spans, 1)), 1)
        # The first launch also fills the directory, with a thread for each entry.
        blocks = max(spans * strips, ceil_div(directory, THREADS) * (stride == 1))
        yield for_each_table("merge", blocks, stride, strips)
        stride *= THREADS
