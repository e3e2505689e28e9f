"""Divides a tensor's elements among CUDA blocks or CPU tasks, which are here both called chunks.

It depends on shapes alone, so a reduction adds in the same order on every run, with any number of threads. A
package for C holds these sizes as C++ that `emit/c_api/sizes.py` prints from here, so they use only what it knows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from optgen.dtypes import itemsize
from optgen.ir.node import Level, find
from optgen.ir.ops import BLOCK, REDUCTIONS
from optgen.ir.program import Access, Program

THREADS = 256  # of a CUDA block
WARP = 32
CPU_WIDTH = 256
CPU_LIGHT_WIDTH = 64  # without noise or blocks memory sets the pace, and short runs spread the prefetches evenly
CPU_PATCH_WIDTH = 512  # A patch takes half of these or more, and leaves a few spare.
CPU_CHUNK = 16384
CPU_TILE_COLUMNS = 16384  # whole rows where it can be, since memory is read fastest in order
CPU_FOLD_ITEMS = 2048
SELDOM_BLOCKS = 256  # the most blocks for each tensor in a pass that seldom has work
FAN = 16  # partial sums of repeated ids that one round of merging joins; a block of THREADS makes two rounds
SORT_TILE = 2048  # ids that one CUDA block ranks
MERGE_COLUMNS = 128  # that one CUDA block merges
DIRECTORY_ROWS = 32  # rows of a table to each entry of its directory
# The levels whose passes have chunks of their own, and the levels that fold partial results.
CHUNKED = (Level.ELEMENT, Level.ROW, Level.COLUMN, Level.MATRIX)
FOLDED = (Level.TENSOR, Level.ROW, Level.COLUMN, Level.MATRIX)
_ELEMENTS_PER_THREAD = 2**17  # Fewer are done before another thread has woken, above all beside a BLAS pool.
_SMALLEST_OWN_BUILD = 2**20  # Tables with this many elements in all get kernels built for their width.
_MOST_ROW_TILES = 256  # bounds the partial results of a column
LONGEST_WHOLE_ROW = 2**16  # A longer row is worth sharing among chunks, though that takes a second pass.
_LARGEST_WHOLE_MATRIX = 32  # rows and columns, so that it is one tile
# A chunk of whole matrices keeps this many buffers of partial results to itself, each with this many values.
LOCAL_BUFFERS, LOCAL_VALUES = 3, 768


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def matrices_of(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns the shape as (batch, rows, columns)."""
    *outer, rows, columns = (1, 1, *shape)
    return math.prod(outer), rows, columns


class Walk(NamedTuple):
    """How one variant's element passes move through memory."""

    is_cuda: bool
    width: int  # consecutive elements that a thread takes at a time
    chunk: int  # elements of a chunk, where there are no tiles
    is_tiled: bool
    folds_columns: bool
    chunk_level: Level  # the coarsest level of which each chunk holds whole values: ELEMENT, ROW or MATRIX
    has_patches: bool  # whether a CPU takes several short rows or small matrices at once: see `cpu_patches.h`


@functools.lru_cache(maxsize=4096)
def chunk_level_of(program: Program, shape: tuple[int, ...]) -> Level:
    """Returns the coarsest level of which each chunk holds whole values, for a tensor that is viewed in this shape."""
    levels = {node.level for node in find(program.roots, REDUCTIONS) if node.attribute == Level.ELEMENT}
    if levels <= {Level.TENSOR}:
        return Level.ELEMENT
    return chunk_level_for(program.access, Level.COLUMN in levels, *matrices_of(shape))


def chunk_level_for(access: Access, folds_columns: bool, batch: int, rows: int, columns: int) -> Level:
    """Returns the chunk level of a program that reduces rows, columns or matrices."""
    if rows == 0 or columns == 0:  # It has no chunks, but may have values at the other levels.
        return Level.ELEMENT
    if batch > 1 and max(rows, columns) <= _LARGEST_WHOLE_MATRIX and access == Access.DENSE:
        return Level.MATRIX
    return Level.ROW if not folds_columns and columns <= LONGEST_WHOLE_ROW else Level.ELEMENT


def walk_of(program: Program, chunk_level: Level, is_cuda: bool) -> Walk:
    reductions = find(program.roots, REDUCTIONS)
    is_tiled = program.is_tiled or program.access is not Access.DENSE
    folds_columns = any(node.level == Level.COLUMN for node in reductions)
    if not is_cuda:
        is_light = not (is_tiled or program.has_blocks or find(program.roots, ["position"]))
        has_patches = is_tiled and program.access is Access.DENSE
        width = CPU_PATCH_WIDTH if has_patches else CPU_LIGHT_WIDTH if is_light else CPU_WIDTH
        return Walk(False, width, CPU_CHUNK, is_tiled, folds_columns, chunk_level, has_patches)
    # One 16-byte load a thread from the param. A chunk with much to do at its start or its end is longer.
    size = min((itemsize(o.dtype) for o in program.operands if o.role == "param"), default=4)
    width, rounds = max(16 // size, 4), 4 if reductions or program.has_blocks else 2
    return Walk(True, width, THREADS * width * rounds, is_tiled, folds_columns, chunk_level, False)


def known_columns(tables: Sequence[tuple[int, ...]]) -> int:
    """Returns the width that the CPU's kernels for these tables are built for, or 0 for any width.

    Loops over a short row cost less when their length is known. That is worth a build of its own for large tables.
    """
    widths = {math.prod(shape[1:]) for shape in tables}
    is_large = sum(map(math.prod, tables)) >= _SMALLEST_OWN_BUILD
    return max(widths) if is_large and len(widths) == 1 and max(widths) <= CPU_WIDTH else 0


def fits_blocks(is_tiled: bool, slice_length: int, columns: int) -> bool:
    """Says whether 8-bit blocks stay inside the slices of axis 0, and inside the rows if the rule tells rows apart."""
    return slice_length % BLOCK == 0 and (not is_tiled or columns % BLOCK == 0)


class Geometry(NamedTuple):
    """A tensor as (batch, rows, columns). Without tiles it is one row; a sparse one has a row for each id or slice."""

    walk: Walk
    batch: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    row_tiles: int
    column_tiles: int
    tiles_per_chunk: int

    def items(self, level: Level) -> int:
        """Counts the values of a level that is coarser than the element."""
        if level == Level.TENSOR:
            return 1
        return self.batch * (self.rows if level == Level.ROW else self.columns if level == Level.COLUMN else 1)

    def parts(self, source: Level, target: Level) -> int:
        """Counts the partial results that a pass of the source level leaves for each value of the target level."""
        if source != Level.ELEMENT:
            return self.items(source) // max(self.items(target), 1)
        if target == Level.TENSOR:
            return self.chunks(source)
        return self.column_tiles if target == Level.ROW else self.row_tiles

    def team(self, level: Level) -> int:
        """Counts the CUDA threads that fold one value's partial results."""
        if level == Level.TENSOR:
            return THREADS
        terms = max(self.rows, self.columns) if level == Level.MATRIX else self.parts(Level.ELEMENT, level)
        return min(power_of_two(terms // 8), THREADS)

    def chunks(self, level: Level) -> int:
        if level == Level.ELEMENT:
            return ceil_div(self.batch * self.row_tiles * self.column_tiles, self.tiles_per_chunk)
        if not self.walk.is_tiled:
            return 0
        return ceil_div(self.items(level), THREADS // self.team(level) if self.walk.is_cuda else CPU_FOLD_ITEMS)


def geometry_of(walk: Walk, batch: int, rows: int, columns: int) -> Geometry:
    if not walk.is_tiled:
        size = batch * rows * columns
        return Geometry(walk, 1, 1, size, 1, walk.chunk, 1, ceil_div(size, walk.chunk), 1)
    # A tile belongs to a team of up to a warp's threads, or to one CPU thread. Only columns gain from tall tiles.
    team = min(power_of_two(ceil_div(columns, walk.width)), WARP)
    teams = THREADS // team if walk.is_cuda else 1
    tile_columns = team * walk.width if walk.is_cuda else min(max(columns, 1), CPU_TILE_COLUMNS)
    tile_rows = (
        max(32, ceil_div(rows, _MOST_ROW_TILES)) if walk.folds_columns or walk.chunk_level == Level.MATRIX else 4
    )
    if walk.has_patches:
        tile_rows = max(tile_rows, power_of_two(4 * walk.width // max(columns, 1)))
    if walk.chunk_level == Level.ROW:  # its rows must stay in the cache
        tile_rows = min(tile_rows, ceil_div(walk.chunk, max(columns, 1)))
    tile_rows = min(tile_rows, max(rows, 1))
    tiles = teams * max(walk.chunk // (teams * tile_rows * tile_columns), 1)
    across = ceil_div(columns, tile_columns)
    if walk.chunk_level == Level.ROW:
        tiles = max(tiles // max(across, 1), 1) * max(across, 1)
    elif walk.chunk_level == Level.MATRIX:  # a power of two, so that a mask gives a matrix's place in its chunk
        tiles = power_of_two(min(tiles, LOCAL_VALUES // max(rows, columns)) + 1) // 2
    return Geometry(walk, batch, rows, columns, tile_rows, tile_columns, ceil_div(rows, tile_rows), across, tiles)


def most_threads(elements: int) -> int:
    return max(elements // _ELEMENTS_PER_THREAD, 1)
