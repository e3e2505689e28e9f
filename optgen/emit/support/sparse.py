"""What NumPy and JAX share for a table whose gradient is a pair of row ids and values."""

from dataclasses import dataclass
from typing import Any

from .core import Array, Function, Tensor, Variant


@dataclass(frozen=True)
class Part(Tensor):
    """A table whose arrays hold only some of its rows."""

    ids: Array = None
    repeats: Array = None  # where ids are applied one by one: how often each has come before in the batch
    sums: Any = None  # the reductions over more rows than these


@dataclass(frozen=True, eq=False)
class Sparse(Variant):
    by_row: tuple[str, ...]  # the arrays that have a slice for each of the table's rows
    padding_id: int
    update_batch: Any  # where ids are applied one by one: what advances once for them all
    has_noise: bool
    prelude: tuple[Function, Function] | None = None  # whether the whole table is due a pass first, and its stores


def restricted(table: Tensor, ids: Array, grad: Array, repeats: Array = None) -> Part:
    by_row, view = table.variant.by_row, (len(ids), *table.view[1:])
    state, inputs = ({k: x[ids] if k in by_row else x for k, x in d.items()} for d in (table.state, table.inputs))
    rows = {"param": table.param[ids], "grad": grad, "state": state, "inputs": inputs, "ids": ids, "repeats": repeats}
    return Part(**{**vars(table), **rows, "view": view})


def flat_rows(table: Tensor) -> tuple[Array, Array]:
    ids, values = table.grad
    return ids.reshape(ids.size), values.reshape((ids.size, *table.shape[1:]))


def repeated(position: Array, part: Part) -> Array:
    """Moves the high half of each position, so that each repeat of an id has its own noise."""
    return position + (part.repeats.astype("uint32").reshape(-1, *[1] * (position.ndim - 1)) << 16)
