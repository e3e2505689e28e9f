"""Sizes the scratch and the launches that sort a sparse gradient's ids and sum their repeats.

Like those of `geometry.py`, these sizes are also printed as C++.
"""

from collections.abc import Iterator
from typing import NamedTuple

from optgen.ir.program import Access
from optgen.plan.geometry import DIRECTORY_ROWS, MERGE_COLUMNS, SORT_TILE, THREADS, WARP, ceil_div, power_of_two

MAX_IDS = 2**31 - 1
MAX_TABLE_ROWS = 2**32 - 1
_MOST_JOINED_TILES = 32  # Each id searches every tile, so past this a radix sort is worth its launches.
_MOST_MERGE_BLOCKS = 2**16  # for each table; that fills any GPU, and a block can take several strips of columns


class SortBytes(NamedTuple):
    """The sizes of one table's scratch arrays, each named for the field of `Tensor` that points to it."""

    keys: int
    order: int
    sources: int
    counts: int
    directory: int
    sums: int


class SortLaunch(NamedTuple):
    kernel: str
    blocks: int  # for each table
    second: int  # the kernel's other arguments
    third: int


def capacity_for(id_count: int) -> int:
    """Returns how many ids to plan for, rounded up so that batches of similar size share a plan."""
    return max(power_of_two(id_count), 256)


def has_room(planned: int, needed: int) -> bool:
    """Says whether a plan of one capacity serves a batch of another, without much waste."""
    return needed <= planned and planned <= 4 * needed


def sort_bytes(is_cuda: bool, access: Access, capacity: int, table_rows: int, row_bytes: int) -> SortBytes:
    counts = 4 * THREADS * (1 + ceil_div(capacity, SORT_TILE)) if is_cuda else 4 * (capacity + 2)
    directory = 4 * (ceil_div(table_rows, DIRECTORY_ROWS) + 1) if access == Access.SCATTERED else 0
    sums = 0 if access == Access.REPEATED else capacity * row_bytes
    return SortBytes(4 * capacity, 4 * capacity, 4 * capacity, counts, directory, sums)


def sort_launches(is_cuda: bool, capacity: int, table_rows: int) -> Iterator[SortLaunch]:
    """Yields the launches that sort the ids. Each size is the largest that any of the tables has."""
    tiles = max(ceil_div(capacity, SORT_TILE), 1)  # Empty bags have offsets to check.
    if not is_cuda:
        yield SortLaunch("sort", 1, 0, 0)
    elif tiles <= _MOST_JOINED_TILES:
        yield SortLaunch("sort_tiles", tiles, 0, min(tiles - 1, 1))
        yield SortLaunch("join_tiles", ceil_div(capacity, THREADS) if tiles > 1 else 0, 0, 0)
    else:
        rounds = ceil_div(max(table_rows, 1).bit_length(), 8)  # the key of padding is the number of rows
        for done in range(rounds):
            source = (rounds - 1 - done) % 2
            yield SortLaunch("count", tiles, 8 * done, source)
            yield SortLaunch("scan", WARP, 8 * done, source)
            yield SortLaunch("scatter", tiles, 8 * done, source)


def merge_launches(is_cuda: bool, capacity: int, columns: int, directory_bytes: int) -> Iterator[SortLaunch]:
    """Yields the launches that sum repeated ids. The CPU has none, since it sums within its passes."""
    stride = 1
    while is_cuda and (stride == 1 or stride < capacity):
        spans = ceil_div(capacity, stride * THREADS)
        strips = max(min(ceil_div(columns, MERGE_COLUMNS), _MOST_MERGE_BLOCKS // max(spans, 1)), 1)
        # The first launch also fills the directory, with a thread for each entry.
        blocks = max(spans * strips, ceil_div(directory_bytes // 4, THREADS) if stride == 1 else 0)
        yield SortLaunch("merge", blocks, stride, strips)
        stride *= THREADS
