"""Joins consecutive passes into one, for tensors whose chunks each hold whole rows or whole matrices.

Such a chunk needs nothing from any other to finish a reduction per row, or per matrix. So it can go straight on to the
next pass over the same elements, which are still in the cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from optgen.ir.node import Level
from optgen.ir.stages import MODEL, Chain, Pass, Stage, Work

# For each level that a chunk may hold whole values of: the passes that it can then run by itself.
_CHAINABLE = {
    Level.ELEMENT: (),
    Level.ROW: (Level.ELEMENT, Level.ROW),
    Level.MATRIX: (Level.ELEMENT, Level.ROW, Level.COLUMN, Level.MATRIX),
}


def fuse(stages: Sequence[Stage], chunk_levels: Sequence[Level]) -> tuple[Stage, ...]:
    """Joins passes. `chunk_levels` has, for each variant, the coarsest level of which its chunks hold whole values."""
    fused = [replace(stage, work=dict(stage.work)) if isinstance(stage, Pass) else stage for stage in stages]
    for variant, chunk_level in enumerate(chunk_levels):
        for run in _runs(fused, variant, chunk_level):
            if sweeps := [stage for stage in run if stage.level == Level.ELEMENT]:
                links = tuple(link for stage in run for link in stage.work.pop(variant).links)
                work: Work = Chain(links) if len(links) > 1 else links[0]
                sweeps[-1].work[variant] = work
    return tuple(stage for stage in fused if not isinstance(stage, Pass) or stage.work)


def _runs(stages: Sequence[Stage], variant: int, chunk_level: Level) -> list[list[Pass]]:
    """Lists the variant's chainable passes, split wherever another stage that concerns it comes between."""
    own = [stage for stage in stages if not isinstance(stage, Pass) or variant in stage.work or MODEL in stage.work]
    groups = itertools.groupby(own, lambda stage: isinstance(stage, Pass) and stage.level in _CHAINABLE[chunk_level])
    return [[stage for stage in run if isinstance(stage, Pass)] for is_chainable, run in groups if is_chainable]
