"""The ways in which NumPy steps a table with a sparse gradient."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from .core import Array, Function, Model, Tensor, stored
from .numpy_dense import Dense, commit
from .sparse import Part, Sparse, flat_rows, restricted


def unpadded(table: Tensor) -> tuple[Array, Array]:
    ids, values = flat_rows(np, table)
    return ids[ids != table.variant.padding_id], values[ids != table.variant.padding_id]


def summed_rows(table: Tensor) -> tuple[Array, Array]:
    ids, values = unpadded(table)
    unique, slots = np.unique(ids, return_inverse=True)
    summed = np.zeros((len(unique), *table.shape[1:]))
    np.add.at(summed, slots, np.float64(values))
    return unique, summed


def dense_gradient(table: Tensor, ids: Array, summed: Array, start: int, stop: int) -> Array:
    inside = slice(*np.searchsorted(ids, [start, stop]))
    grad = np.zeros((stop - start, *table.shape[1:]), np.promote_types(table.param.dtype, np.float32))
    grad[ids[inside].astype(np.int64) - start] = summed[inside]
    return grad


def commit_rows(table: Tensor, parts: Iterable[Part], model: Model) -> None:
    """Updates each part's rows. State that is not held by row is the same from every part, and is written last."""
    for part in parts:
        values = stored(np, table.variant.update(part, model), part.arrays)
        for name in values.keys() & table.variant.by_row:
            table.arrays[name][part.ids] = values.pop(name)
    commit(table.state, values)


def run_prelude(table: Tensor, model: Model) -> None:
    if (prelude := table.variant.prelude) and prelude[0](table, model):
        commit(table.state, prelude[1](table, model))


class Lazy(Sparse):
    def reached(self, tensor: Tensor) -> Part:
        return restricted(tensor, *summed_rows(tensor))

    def apply(self, tensor: Tensor, part: Part, model: Model) -> None:
        run_prelude(tensor, model)
        commit_rows(tensor, [restricted(tensor, part.ids, part.grad) if self.prelude else part], model)


class Repeated(Sparse):
    def reached(self, tensor: Tensor) -> Part:
        ids, values = unpadded(tensor)
        order, repeats = np.argsort(ids, kind="stable"), np.empty(len(ids), int)
        repeats[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        return restricted(tensor, ids, values, repeats)

    def apply(self, tensor: Tensor, batch: Part, model: Model) -> None:
        """Applies the k-th occurrence of every id in round k, since rows are independent."""
        run_prelude(tensor, model)
        once, sums = self.update_batch(batch, model)
        once = stored(np, once, tensor.state)
        for chosen in np.split(np.argsort(batch.repeats), np.cumsum(np.bincount(batch.repeats))[:-1]):
            part = restricted(tensor, batch.ids[chosen], batch.grad[chosen], batch.repeats[chosen])
            commit_rows(tensor, [replace(part, sums=sums)], model)
        commit(tensor.state, once)


class Scattered(Sparse, Dense):
    def reached(self, tensor: Tensor) -> Tensor:
        return replace(tensor, grad=dense_gradient(tensor, *summed_rows(tensor), 0, tensor.shape[0]))


class Blocks:
    """Goes through a table in parts of about 65,536 elements, so that nothing of the table's size is built."""

    def __init__(self, table: Tensor) -> None:
        self.table, self.rows = table, summed_rows(table)
        self.totals: dict[Function, Array] = {}

    def __iter__(self) -> Iterator[Part]:
        length, size = self.table.shape[0], 1 + 2**16 // max(self.table.param[:1].size, 1)
        for start in range(0, max(length, 1), size):
            stop = min(start + size, length)
            grad = dense_gradient(self.table, *self.rows, start, stop)
            yield replace(restricted(self.table, np.arange(start, stop), grad), sums=self)

    def total(self, combine: Function, reduction: Function, model: Model) -> Array:
        """Reduces the whole table, once. The first block asks for each reduction, before anything is written."""
        if reduction not in self.totals:
            self.totals[reduction] = functools.reduce(combine, (reduction(block, model) for block in self))
        return self.totals[reduction]


class ScatteredInBlocks(Sparse):
    def reached(self, tensor: Tensor) -> Part:
        return Part(**vars(tensor), sums=Blocks(tensor))

    def apply(self, tensor: Tensor, part: Part, model: Model) -> None:
        commit_rows(tensor, part.sums, model)

# optgen replaces this file only while it is unedited: aecff001b676d42d
