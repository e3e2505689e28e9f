"""The ways in which JAX steps a table with a sparse gradient. Shapes are static, so padding ids stay in the batch."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from .core import Array, Arrays, Model, Tensor, stored
from .jax_dense import STATIC, TRACED, Dense, commit
from .sparse import Part, Sparse, flat_rows, has_good_offsets, restricted

jax.tree_util.register_dataclass(Part, [*TRACED, "ids", "repeats", "sums"], STATIC)


def touched(x: Array, part: Part, identity: float) -> Array:
    """Blanks the rows that pad the ids to a static length."""
    return jnp.where((part.ids < part.shape[0]).reshape(len(x), *[1] * (x.ndim - 1)), x, identity)


def padded(table: Tensor) -> tuple[Array, Array]:
    """Returns the ids and values, with each padding id moved past the table, where writes are dropped."""
    length = table.shape[0]
    ids, values = flat_rows(jnp, table)
    ids = ids.astype(jnp.int32 if length < 2**31 else jnp.int64)
    ids = jnp.where(ids == table.variant.padding_id, length, ids)
    return (ids, values) if length else (ids[:0], values[:0])  # An empty table cannot be indexed.


def summed_rows(table: Tensor) -> tuple[Array, Array]:
    ids, values = padded(table)
    places = jnp.arange(len(ids), dtype=jnp.int32)
    ids, order = jax.lax.sort_key_val(ids, places)
    slots = jnp.cumsum((ids != jnp.roll(ids, 1)) & (places > 0), dtype=jnp.int32)
    unique = jnp.full_like(ids, table.shape[0]).at[slots].set(ids)
    summed = jnp.zeros(values.shape, jnp.float64).at[slots].add(jnp.float64(values[order]), indices_are_sorted=True)
    return unique, summed.astype(jnp.promote_types(table.param.dtype, jnp.float32))


def repeats_of(ids: Array) -> Array:
    """Counts how often each id has come before."""
    places = jnp.arange(len(ids), dtype=jnp.int32)
    ids, order = jax.lax.sort_key_val(ids, places)
    first_places = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1), places, 0))
    return places.at[order].set(places - first_places, unique_indices=True)


def commit_rows(table: Tensor, part: Part, model: Model, applied: Array) -> Arrays:
    values = stored(jnp, table.variant.update(part, model), part.arrays)
    ids = jnp.where(applied, part.ids, table.shape[0])
    by_row = [name for name in values if name in table.variant.by_row]
    tables = {name: table.arrays[name].at[ids].set(values.pop(name), mode="drop") for name in by_row}
    return commit(table.arrays, values, applied) | tables


def after_prelude(table: Tensor, part: Part, model: Model, applied: Array) -> tuple[Tensor, Part]:
    if table.variant.prelude is None:
        return table, part
    when, stores = table.variant.prelude
    is_due = jnp.asarray(applied & when(table, model))

    def run(number: Array, state: Arrays) -> Arrays:
        # Adding the round's number, which is 0, keeps XLA from moving a whole table of noise out of the loop.
        whole = Part(**{**vars(table), "state": state, "ids": jnp.arange(table.shape[0]) + number})
        return commit(state, stores(whole, model), True)

    if table.variant.may_loop:
        # A loop of one round or none: XLA updates a loop's arrays in place, but copies those of a conditional.
        state = jax.lax.fori_loop(0, is_due.astype(int), run, table.state)
    else:
        state = jax.lax.cond(is_due, lambda old: run(0, old), lambda same: same, table.state)
    table = replace(table, state=state)
    return table, restricted(table, part.ids, part.grad, part.repeats)


@dataclass(frozen=True, eq=False)
class Scattered(Sparse, Dense):
    may_loop: bool = True  # It is false under jax.grad, which cannot go back through a loop of unknown length.

    def allows(self, tensor: Tensor, applied: Array) -> Array:
        ids = tensor.grad[0].astype(jnp.int64)
        has_good_ids = jnp.all((ids >= 0) & (ids < tensor.shape[0]) | (ids == self.padding_id))
        return applied & has_good_ids & has_good_offsets(tensor.grad)

    def reached(self, tensor: Tensor) -> Tensor:
        unique, summed = summed_rows(tensor)
        # A lookup, unlike a scatter, can fuse into the rule's own loop.
        slots = jnp.arange(len(unique), dtype=jnp.int32)
        slot_of_row = jnp.full(tensor.shape[0], len(unique), jnp.int32).at[unique].set(slots, mode="drop")
        summed = jnp.concatenate([summed, jnp.zeros((1, *tensor.shape[1:]), summed.dtype)])
        return replace(tensor, grad=summed.at[slot_of_row].get(mode="promise_in_bounds"))


class Lazy(Scattered):
    def reached(self, tensor: Tensor) -> Part:
        return restricted(tensor, *summed_rows(tensor))

    def apply(self, tensor: Tensor, part: Part, model: Model, applied: Array) -> Arrays:
        return commit_rows(*after_prelude(tensor, part, model, applied), model, applied)


class Repeated(Scattered):
    def reached(self, tensor: Tensor) -> Part:
        ids, values = padded(tensor)
        return restricted(tensor, ids, values, repeats_of(ids) if self.has_noise else None)

    def apply(self, tensor: Tensor, batch: Part, model: Model, applied: Array) -> Arrays:
        tensor, batch = after_prelude(tensor, batch, model, applied)
        once, sums = self.update_batch(batch, model)

        def apply_one(carry: tuple[Tensor, Part], following: Any) -> tuple[tuple[Tensor, Part], None]:
            table, part = carry
            arrays = commit_rows(table, replace(part, sums=sums), model, applied)
            table = replace(table, param=arrays.pop("param"), state=arrays)
            # Each round reads the next one's row last: were it read first, XLA would copy the table to write to it.
            return (table, restricted(table, *following)), None

        if len(batch.ids):
            entries = batch.ids, batch.grad, batch.repeats
            first = restricted(tensor, *jax.tree.map(lambda x: x[:1], entries))
            following = jax.tree.map(lambda x: jnp.roll(x, -1, axis=0)[:, None], entries)
            (tensor, _), _ = jax.lax.scan(apply_one, (tensor, first), following)
        return commit(tensor.arrays, once, applied)
