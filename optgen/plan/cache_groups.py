"""Has a CPU take a few tensors through all their passes before the next few, so that it rereads them from its cache.

Each chunk does the same work as before, in another order, so the results do not change.
"""

import itertools
from collections.abc import Sequence

from optgen.ir.node import TRUE, Level
from optgen.ir.stages import MODEL, Pass, Schedule

# A few arrays of this many elements fit a last-level cache. Smaller groups would leave threads waiting for each other.
CACHED_ELEMENTS = 2**20


def rereading_stages(schedule: Schedule) -> range:
    """The last stages, if any, that pass over the elements twice or more with no tensor waiting for another."""

    def is_local(index: int) -> bool:
        stage = schedule.stages[index]
        return isinstance(stage, Pass) and MODEL not in stage.work and schedule.when(stage) is TRUE

    sweeps = [index for index, x in enumerate(schedule.stages) if isinstance(x, Pass) and x.level == Level.ELEMENT]
    for first in sweeps[:-1]:
        if all(map(is_local, stages := range(first, sweeps[-1] + 1))):
            return stages
    return range(0)


def cached_groups(sizes: Sequence[int]) -> list[range]:
    """Of consecutive tensors, which have these numbers of elements. A larger tensor is a group by itself."""
    numbers, number, used = [], 0, 0
    for size in sizes:
        if used and used + size > CACHED_ELEMENTS:
            number, used = number + 1, 0
        used += size
        numbers.append(number)
    return ranges_of(numbers)


def ranges_of(numbers: Sequence[int]) -> list[range]:
    """Where each run of equal numbers lies."""
    ends = itertools.accumulate(len(list(run)) for _, run in itertools.groupby(numbers))
    return list(itertools.starmap(range, itertools.pairwise([0, *ends])))
