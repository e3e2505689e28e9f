"""Converts a state that was saved under other settings, or edited in other dtypes, as loading a checkpoint does."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import optax

from optgen.errors import CheckpointError
from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.optax.leaves import by_leaf, describe, flatten
from optgen.optax.rule import ConfiguredRule
from optgen.optax.shards import Split
from optgen.optax.state import State, initial_state
from optgen.optax.tree_step import tree_step
from optgen.runtime.libraries import to_numpy
from optgen.runtime.libraries.jax import LIBRARY
from optgen.runtime.state import tensor_state


def converted(rule: ConfiguredRule, state: State, tree: Any) -> State:
    """Returns the state with the structure, dtypes and shardings that `init` gives. It cannot run under jit."""
    fresh = initial_state(rule, tree)
    names, params, structure = flatten(tree)
    leaf_settings = rule.leaf_settings(tree, rule.numbers(fresh.count, {}), rule.inputs)
    leaves = tuple(
        describe(n, given, x, x, {}, Split()) for n, given, x in zip(names, leaf_settings, params, strict=True)
    )
    # A state with a computed first value, such as the average of `ema_decay`, can start or stop at any step.
    changed = {*state.tensors, *state.model} ^ {*fresh.tensors, *fresh.model}
    optional = {name for name in changed if name + FLAG_SUFFIX in changed}
    every = {*state.tensors, *state.model, *fresh.tensors, *fresh.model}
    optional |= companions(every, SCALE_SUFFIX) | companions(every, FLAG_SUFFIX)
    saved, wanted = ([_arrays(each) for each in by_leaf(structure, whole.tensors)] for whole in (state, fresh))
    for member in tree_step(rule.spec, leaves, "step").step.members:
        given, new, label = saved[member.position], wanted[member.position], repr(names[member.position])
        _check_names(given, new, optional, label)
        recoded = given | tensor_state(LIBRARY, params[member.position], member.binding, given, label)
        kept = {*given, *(name + SCALE_SUFFIX for name in given)}
        new |= {name: _like(recoded[name], new[name]) for name in new if name in kept}
    _check_names(state.model, fresh.model, optional, "the model")
    return State(
        _like(state.count, fresh.count),
        {name: structure.unflatten([each.get(name, optax.MaskedNode()) for each in wanted]) for name in fresh.tensors},
        {name: _like(state.model.get(name, new), new) for name, new in fresh.model.items()},
        {name: jax.tree.map(_like, state.reports.get(name, new), new) for name, new in fresh.reports.items()},
    )


def _arrays(states: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in states.items() if not isinstance(x, optax.MaskedNode | None)}


def _like(value: Any, array: Any) -> Any:
    return jax.device_put(to_numpy(value).astype(array.dtype).reshape(array.shape), array.sharding)


def _check_names(given: Collection[str], wanted: Collection[str], optional: Collection[str], label: str) -> None:
    for name in sorted({*given} ^ {*wanted}):
        if name not in optional and not name.startswith("param."):
            fault = f"lacks `{name}`" if name in wanted else f"has `{name}`, which this transformation does not"
            raise CheckpointError(f"the state of {label} {fault}: it was made for another rule, or other options")
