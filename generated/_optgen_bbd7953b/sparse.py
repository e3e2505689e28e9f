"""What NumPy and JAX share for a table whose gradient is (ids, values), or (ids, offsets, values, weights)."""

from dataclasses import dataclass
from typing import Any

from .core import Array, Function, Shape, Tensor, Variant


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

    def check(self, what: str, grad: Any, shape: Shape, is_traced: Function) -> None:
        """Checks an exported module's sparse gradient.

        Under `jit` a bad id or offset cannot raise, and skips the step.
        """
        parts: Any = grad if len(grad) == 4 else (grad[0], None, *grad[1:], None)
        ids, offsets, values, weights = parts
        if len(grad) == 2:
            lengths = [ids.shape]
        elif offsets is None:
            lengths = [ids.shape[:1]] * (ids.ndim == 2)
        else:
            is_flat = ids.ndim == offsets.ndim == 1 and offsets.dtype.kind == "i"
            lengths = [(bags,) for bags in (offsets.size, offsets.size - 1) if is_flat and (bags or not ids.size)]
        if not shape or ids.dtype.kind != "i" or values.shape not in [length + shape[1:] for length in lengths]:
            raise ValueError(f"{what} must be signed integer ids, and for each id or bag a row of shape {shape[1:]}")
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"{what} must have a weight for each id, or none")
        if not is_traced(ids) and ((ids < 0) & (ids != self.padding_id) | (ids >= shape[0])).any():
            raise ValueError(f"{what} has an id outside [0, {shape[0]})")
        if not is_traced(offsets) and not has_good_offsets(grad):
            raise ValueError(f"{what} has offsets that do not rise from 0 to the number of ids")


def restricted(table: Tensor, ids: Array, grad: Array, repeats: Array = None) -> Part:
    by_row, view = table.variant.by_row, (len(ids), *table.view[1:])
    state, inputs = ({k: x[ids] if k in by_row else x for k, x in d.items()} for d in (table.state, table.inputs))
    rows = {"param": table.param[ids], "grad": grad, "state": state, "inputs": inputs, "ids": ids, "repeats": repeats}
    return Part(**{**vars(table), **rows, "view": view})


def flat_rows(xp: Any, table: Tensor) -> tuple[Array, Array]:
    """Returns the ids, and a row of values for each. Bags are looked up, which XLA fuses into whatever reads them."""
    if len(table.grad) == 2:
        ids, values = table.grad
        return ids.reshape(ids.size), values.reshape((ids.size, *table.shape[1:]))
    ids, offsets, values, weights = table.grad
    if offsets is None:
        values = xp.repeat(values, ids.shape[1], axis=0)
    else:
        values = values[xp.searchsorted(offsets[1 : len(values)], xp.arange(ids.size), side="right")]
    if weights is not None:
        dtype = xp.promote_types(table.param.dtype, xp.float32)
        values = weights.astype(dtype).reshape(ids.size, *[1] * (values.ndim - 1)) * values.astype(dtype)
    return ids.reshape(ids.size), values


def has_good_offsets(grad: tuple[Array, ...]) -> Array:
    """Whether the offsets rise from 0, and any that follows the last bag's is the number of ids."""
    if len(grad) == 2 or grad[1] is None:
        return True
    ids, offsets, values, _ = grad
    rises = (offsets[:1] == 0).all() & (offsets[:-1] <= offsets[1:]).all() & (offsets <= ids.size).all()
    return rises & (offsets[len(values) :] == ids.size).all()


def repeated(position: Array, part: Part) -> Array:
    """Moves the high half of each position, so that each repeat of an id has its own noise."""
    return position + (part.repeats.astype("uint32").reshape(-1, *[1] * (position.ndim - 1)) << 16)

# optgen replaces this file only while it is unedited: 18ec3308ced830e6
