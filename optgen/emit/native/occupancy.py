"""How much of a sweep one CUDA thread takes on at a time, and how many blocks then fit a multiprocessor."""

from __future__ import annotations

from typing import NamedTuple

from optgen.dtypes import itemsize
from optgen.ir.cut import Sweep, bytes_per_element
from optgen.ir.node import Level
from optgen.ir.program import Access, Program
from optgen.plan.geometry import THREADS, Walk

MOST_RESIDENT_BLOCKS = 4  # which leaves each thread 64 registers
_REGISTERS = 65536  # of a multiprocessor
_BYTES_IN_FLIGHT = 64  # for each thread: enough to cover the latency of memory


class Occupancy(NamedTuple):
    unroll: int  # vectors that a thread loads from each array before it uses the first
    resident_blocks: int


def occupancy(program: Program, sweep: Sweep, walk: Walk, has_layouts: bool) -> Occupancy:
    """Estimates a sweep's registers by a formula fitted to the catalogue.

    `without_spills` corrects one that is too low.
    """
    levels = [node.level for node in sweep.nodes()]
    real, is_sparse = itemsize(program.dtype), program.access is not Access.DENSE
    loaded = (sum(map(bytes_per_element, sweep.loads().values())) + real * levels.count(Level.COLUMN)) * walk.width
    most = 4 if walk.is_tiled else walk.chunk // (THREADS * walk.width)
    if not walk.is_cuda or program.access is Access.REPEATED:
        most = 1
    # A sparse row's place takes as many registers as its values.
    affordable = min(most, _BYTES_IN_FLIGHT // max(loaded * (1 + is_sparse), 1))
    unroll = max(rounds for rounds in (1, 2, 4) if rounds == 1 or rounds <= affordable)

    words = unroll * loaded / 4 + (levels.count(Level.TENSOR) + levels.count(Level.MODEL)) * real / 4
    addresses = 2 * len({*sweep.loads().values(), *sweep.stores})
    totals = sum(3 * walk.width if node.level == Level.COLUMN else 4 for node in sweep.reductions)
    working = 14 + walk.width * (1.5 + 5 * (real == 8) + 4 * program.has_blocks)
    places = (10 + (2.5 * (walk.width - 4) + 4 * totals) * is_sparse) * walk.is_tiled
    registers = words + addresses + totals + working + places + 4 * has_layouts
    return Occupancy(unroll, int(min(max(_REGISTERS // THREADS // registers, 1), MOST_RESIDENT_BLOCKS)))
