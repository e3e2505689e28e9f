"""Divides a sequence of tensors into consecutive groups of a bounded size."""

import itertools
from collections.abc import Iterable, Sequence


def pack(sizes: Iterable[int], limit: float) -> list[int]:
    """Returns each item's group, filling one group up to the limit before the next. A larger item gets its own."""
    groups, group, used = [], 0, 0
    for size in sizes:
        if used and size and used + size > limit:
            group, used = group + 1, 0
        used += size
        groups.append(group)
    return groups


def ranges_of(groups: Sequence[int]) -> list[range]:
    """Returns the positions of each group's items, given each item's group."""
    ends = itertools.accumulate(len(list(run)) for _, run in itertools.groupby(groups))
    return list(itertools.starmap(range, itertools.pairwise([0, *ends])))
