"""Has a CPU take a few tensors through all their passes before the next few, so that it rereads them from its cache.

Each chunk does the same work as before, in another order, so the results do not change.
"""

from collections.abc import Sequence

from optgen.ir.node import TRUE, Level
from optgen.ir.stages import MODEL, Pass, Schedule
from optgen.plan.packing import pack, ranges_of

# A few arrays of this many elements fit a last-level cache. Smaller groups would leave threads waiting for each other.
CACHED_ELEMENTS = 2**20


def rereading_stages(schedule: Schedule) -> range:
    """Returns the last stages, if any, that pass over the elements twice or more with no tensor awaiting another."""

    def is_local(index: int) -> bool:
        stage = schedule.stages[index]
        return isinstance(stage, Pass) and MODEL not in stage.work and schedule.when(stage) is TRUE

    sweeps = [index for index, x in enumerate(schedule.stages) if isinstance(x, Pass) and x.level == Level.ELEMENT]
    for first in sweeps[:-1]:
        if all(map(is_local, stages := range(first, sweeps[-1] + 1))):
            return stages
    return range(0)


def cached_groups(sizes: Sequence[int]) -> list[range]:
    """Groups consecutive tensors, which have these numbers of elements, so that each group fits the cache."""
    return ranges_of(pack(sizes, CACHED_ELEMENTS))
