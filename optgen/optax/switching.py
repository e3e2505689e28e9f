"""Converts a state that optax made, so that a run can switch to optgen in the middle."""

from __future__ import annotations

import contextvars
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgen.errors import CheckpointError
from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.program import FLAG_SUFFIX, STEP, companions
from optgen.optax.leaves import flatten
from optgen.optax.state import State
from optgen.optax.transformation import Transformation, bundle
from optgen.optax.upstream_states import RENAMED, SAME_STATE, TRANSLATED, Entry

_COUNTS = {"count": 0, "count_m2": 0, "t": 0, "step_count": 1}  # optax's names, and the number that each starts at
_FIRST_STEP_FLAGS = ("is_init_step", "is_initial_step")
# optax keeps these in its state, but optgen takes them as the factory's arguments.
_SETTINGS = ("b1", "ns_coeffs", "rng_key")
_ESTIMATOR = "hessian_fn_state"
_OTHER = "it was made for another rule, other arguments or other params"


class _Link(NamedTuple):
    """One call of a drop-in factory's `init`, somewhere inside optax's chains and masks."""

    name: str
    transformation: Transformation
    params: Any
    state: Any


_links: contextvars.ContextVar[list[_Link]] = contextvars.ContextVar("links")


def switchable(name: str, inner: Transformation) -> Transformation:
    """Makes a transformation known to `from_optax` through its `init`, which all of optax's wrappers call."""

    def init(params: Any) -> Any:
        state = inner.init(params)
        _links.get([]).append(_Link(name, inner, params, state))
        return state

    return bundle(init, inner.update, inner.step, inner.eval_params, inner.convert_state)


def from_optax(tx: Any, state: Any, params: Any, *, made_by: str | Collection[str]) -> Any:
    """Converts optax's state into the one with which `tx` carries on. Call it outside jit.

    `tx` is the same transformation with optgen's factories in place of optax's, in any chains, masks and wrappers.
    `made_by` names the factory of optax's that made the state, or each of several. The state itself does not tell:
    adam, adamax and yogi keep different things in the same fields.
    """
    token = _links.set([])
    try:
        fresh = tx.init(params)
        links = {id(link.state): link for link in _links.get()}
    finally:
        _links.reset(token)
    structure: Any
    parts, structure = jax.tree.flatten_with_path(fresh, lambda node: id(node) in links or isinstance(node, State))
    try:
        theirs = structure.flatten_up_to(state)
    except (ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise CheckpointError(
            f"optax's state does not have this transformation's chains and wrappers: {cause}"
        ) from None

    def carried(path: Any, mine: Any, other: Any) -> Any:
        if id(mine) in links:
            return _converted(links[id(mine)], other)
        if isinstance(mine, State):
            raise CheckpointError(
                "only the rules that optax has too can take its state, and `load()` gives none of them"
            )
        if getattr(other, "shape", ()) != jnp.shape(mine) or not jax.tree_util.all_leaves([other]):
            raise CheckpointError(f"optax's state{jax.tree_util.keystr(path)} should have the shape {jnp.shape(mine)}")
        return other

    result = structure.unflatten(carried(path, mine, other) for (path, mine), other in zip(parts, theirs, strict=True))
    _check_rules([made_by] if isinstance(made_by, str) else made_by, [link.name for link in links.values()])
    return result


def _check_rules(old: Collection[str], new: Collection[str]) -> None:
    if {SAME_STATE.get(name, name) for name in old} != {SAME_STATE.get(name, name) for name in new}:
        theirs, ours = (" and ".join(dict.fromkeys(names)) or "none of optgen's rules" for names in (old, new))
        raise CheckpointError(f"the state of optax's {theirs} does not mean the same to {ours}: use the rule that ran")


def _converted(link: _Link, old: Any) -> Any:
    """Converts the part of optax's state that belongs to one factory."""
    fresh: State = link.state if isinstance(link.state, State) else link.state[0]  # Sophia's is a pair.
    _check_second_moment(link.name, old)
    labels, params, structure = flatten(link.params)
    counts, least_count, estimators = set(), 0, []
    model: dict[str, Any] = {}
    entries: list[Entry] = [{} for _ in params]
    other_fields, translate = TRANSLATED.get(link.name, ((), lambda entry, _: entry))
    for field, value in _fields(old):
        name = RENAMED.get(link.name, {}).get(field, field)
        if field in _COUNTS:
            counts.add(int(value) - _COUNTS[field])
        elif field in _FIRST_STEP_FLAGS:
            least_count = int(not value)
        elif field == _ESTIMATOR and fresh is not link.state:
            estimators.append(value)
        elif name in fresh.model:
            model[name] = value
        elif name in fresh.tensors or name in other_fields:
            _add(entries, labels, name, _leaves(structure, field, value))
        elif field not in _SETTINGS:
            raise CheckpointError(f"optax's state has `{field}`, which this {link.name} does not: {_OTHER}")
    if len(counts) > 1:
        raise CheckpointError(f"optax's state has counted {sorted(counts)} steps, and {link.name} keeps one count")
    entries = list(map(translate, entries, params))
    tensors = {
        name: link.transformation.laid_out(
            structure.unflatten(entry.get(name, optax.MaskedNode()) for entry in entries), link.params
        )
        for name in {name for entry in entries for name in entry}
    }
    _check_complete(link, fresh, tensors, model)
    count = max(*counts, least_count, 0)
    flags = {name + FLAG_SUFFIX: 1.0 for name in (*tensors, *model) if name + FLAG_SUFFIX in fresh.model}
    model |= flags | {STEP.name: count}
    state: Any = State(jnp.int32(count), tensors, model, {})
    if fresh is not link.state:
        if len(estimators) != 1:
            raise CheckpointError(f"optax's state lacks `{_ESTIMATOR}`, which {link.name} needs: {_OTHER}")
        state = state, estimators[0]
    return link.transformation.convert_state(state, link.params)


def _check_second_moment(name: str, old: Any) -> None:
    """Raises if `nu` is the gradient's variance in optax's state and its mean square in the rule, or the reverse."""
    other = optax.ScaleByAdamState if name in ("acprop", "adabelief") else optax.ScaleByBeliefState
    if any(isinstance(node, other) for node in jax.tree.leaves(old, lambda node: isinstance(node, other))):
        raise CheckpointError(f"optax's state has a {other.__name__}, which {name} does not keep: {_OTHER}")


def _fields(node: Any) -> Iterator[tuple[str, Any]]:
    """Yields the named fields that hold arrays, from all links of a chain and from inside masks and partitions."""
    if isinstance(node, State):
        raise CheckpointError("this state is optgen's already: tx.convert_state(state, params) converts such a one")
    if hasattr(node, "_fields"):
        for name, value in node._asdict().items():
            if name != _ESTIMATOR and any(map(_is_optax_state, jax.tree.leaves(value, _is_optax_state))):
                yield from _fields(value)
            elif name == _ESTIMATOR or jax.tree.leaves(value):
                yield name, value
    elif isinstance(node, tuple | list | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _fields(child)
    elif node is not None:
        raise CheckpointError(
            "optax's state has an array outside its named tuples: restore the checkpoint into optax's own init(params)"
        )


def _is_optax_state(node: Any) -> bool:
    return type(node).__module__.startswith("optax.") and not isinstance(node, optax.MaskedNode)


def _leaves(structure: Any, field: str, tree: Any) -> list[Any]:
    try:
        return list(structure.flatten_up_to(tree))
    except (ValueError, TypeError):
        raise CheckpointError(f"optax's `{field}` does not have the structure of these params") from None


def _add(entries: list[Entry], labels: list[str], name: str, leaves: list[Any]) -> None:
    """Adds one state to each leaf's entry. In a partition, such as Muon's, each part has it for some leaves only."""
    for entry, label, leaf in zip(entries, labels, leaves, strict=True):
        if not isinstance(leaf, optax.MaskedNode):
            if name in entry:
                raise CheckpointError(f"optax's state has `{name}` twice for {label!r}: {_OTHER}")
            entry[name] = leaf


def _check_complete(link: _Link, fresh: State, tensors: dict[str, Any], model: dict[str, Any]) -> None:
    """Raises if a state is missing or has the wrong shape, apart from those that optax never keeps."""
    names = {*fresh.tensors, *fresh.model}
    exempt = {STEP.name, "param_ema", *companions(names, SCALE_SUFFIX), *companions(names, FLAG_SUFFIX)}
    labels, _, structure = flatten(link.params)
    for name in sorted(name for name in names - exempt if not name.startswith("param.")):
        if name in fresh.model:
            triples = [("the model", fresh.model[name], model.get(name))]
        else:
            given = structure.flatten_up_to(tensors[name]) if name in tensors else [None] * len(labels)
            triples = list(zip(map(repr, labels), structure.flatten_up_to(fresh.tensors[name]), given, strict=True))
        for label, mine, other in triples:
            if hasattr(mine, "shape") and (shape := getattr(other, "shape", None)) != mine.shape:
                fault = "lacks" if shape is None else f"has the shape {shape}, not {mine.shape}, in"
                raise CheckpointError(f"optax's state {fault} `{name}` of {label}: {_OTHER}")
