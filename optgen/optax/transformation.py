"""A rule as optax's `init` and `update`, over any pytree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import optax

from optgen.errors import UsageError
from optgen.language.settings import input_names, refuse_unknown
from optgen.optax.conversion import converted
from optgen.optax.execute import Given, Held, check_donatable, evaluation, fused_step, pure_step
from optgen.optax.leaves import as_array, as_gradient, by_leaf, describe, flatten, has_rows, leaves_like, without_absent
from optgen.optax.rule import ConfiguredRule
from optgen.optax.shards import splits_of
from optgen.optax.state import State, as_count, check_state, initial_state
from optgen.optax.tree_step import Purpose, TreeStep, tree_step
from optgen.process import is_called_through
from optgen.runtime.patterns import warn_of_unmatched_patterns


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """optax's `init` and `update`, and beside them:

    - `step(grads, state, params, **inputs)`: the new params and state, in the buffers of the old ones;
    - `eval_params(state, params)`: the weights to evaluate with;
    - `convert_state(state, params)`: a state of other settings or dtypes, as one of this transformation.
    """

    step: Callable[..., tuple[Any, Any]]
    eval_params: Callable[[Any, Any], Any]
    convert_state: Callable[[Any, Any], Any]
    partition_specs: Any = None  # the factory's setting, which wrappers that move a leaf's axes need

    def laid_out(self, tree: Any, params: Any) -> Any:
        """Lays out arrays of the params' shapes as the state holds them. Wrappers that move axes replace this."""
        return tree


def bundle(init: Any, update: Any, step: Any, eval_params: Any, convert_state: Any, **more: Any) -> Transformation:
    """Makes a `Transformation` from its functions. optax's base class is a named tuple of just the first two."""
    transformation = Transformation(init, update)
    transformation.__dict__.update(step=step, eval_params=eval_params, convert_state=convert_state, **more)
    return transformation


def transformation_of(rule: ConfiguredRule) -> Transformation:
    def init(params: Any) -> State:
        warn_of_unmatched_patterns(rule.spec, [rule.values], flatten(params)[0])
        return initial_state(rule, params)

    def update(updates: Any, state: State, params: Any = None, **extra_args: Any) -> tuple[Any, State]:
        if has_rows(updates):
            raise UsageError("update() returns dense deltas: give sparse gradients to tx.step(grads, state, params)")
        # A chain gives every link all of its extra arguments.
        inputs = {name: value for name, value in extra_args.items() if name in rule.inputs}
        tree = updates if params is None else without_absent(params, updates)
        # `apply_if_finite` has a branch that returns zeros like the gradients, so there the deltas must have the
        # gradients' dtypes. Elsewhere they keep their precision.
        purpose: Purpose = "conditional update" if is_called_through(optax.apply_if_finite) else "update"
        structure, planned, held, given = _prepare(rule, purpose, updates, state, tree, inputs, params is not None)
        if params is None and planned.reads_params:
            raise UsageError(
                f"{rule.spec.name} needs the params for this update, as any rule does that reads the weights or "
                "rounds 16-bit ones: call update(grads, state, params)"
            )
        return _rebuilt(structure, state, pure_step(planned, held, given))

    def step(grads: Any, state: State, params: Any, **inputs: Any) -> tuple[Any, State]:
        refuse_unknown(inputs, rule.inputs, "step()")
        structure, planned, held, given = _prepare(rule, "step", grads, state, params, inputs)
        check_donatable(held, given)
        return _rebuilt(structure, state, fused_step(planned, held, given))

    def eval_params(state: State, params: Any) -> Any:
        structure, planned, held, given = _prepare(rule, "evaluate", params, state, params, {})
        return structure.unflatten(evaluation(planned, held, given))

    def convert_state(state: State, params: Any) -> State:
        _check_is_state(state)
        return converted(rule, state, params)

    return bundle(init, update, step, eval_params, convert_state, partition_specs=rule.partition_specs)


def _check_is_state(state: object) -> None:
    if not isinstance(state, State):
        raise UsageError(f"expected the state that init() made, not a {type(state).__name__}")


def _prepare(
    rule: ConfiguredRule,
    purpose: Purpose,
    grad_tree: Any,
    state: State,
    tree: Any,
    extra: Mapping[str, Any],
    has_params: bool = True,
) -> tuple[Any, TreeStep, Held, Given]:
    """Checks a call, and returns the params' structure, the planned step, and the arrays in flat lists."""
    _check_is_state(state)
    names, params, structure = flatten(tree)
    grads = list(map(as_gradient, leaves_like(structure, grad_tree, "the gradients"), names))
    given = {key: value for key, value in extra.items() if value is not None}
    count = as_count(state.count, "count")
    numbers = rule.numbers(count, {key: x for key, x in given.items() if rule.inputs[key].level == "model"})
    inputs = [
        {key: as_array(item, f"`{key}` of {name!r}") for key, item in items.items()}
        for name, items in zip(
            names, by_leaf(structure, {k: x for k, x in given.items() if k not in numbers}), strict=True
        )
    ]
    # A rule may insist on its inputs, though `evaluate` never reads them.
    leaf_settings = rule.leaf_settings(
        tree, numbers, input_names(rule.spec) if purpose == "evaluate" else given, has_params
    )
    splits = splits_of(rule.partition_specs, tree, params)
    planned = tree_step(rule.spec, tuple(map(describe, names, leaf_settings, params, grads, inputs, splits)), purpose)
    held = Held(params, by_leaf(structure, state.tensors), dict(state.model), dict(state.reports), count)
    check_state(planned, names, held.states, held.model)
    return structure, planned, held, Given(grads, inputs, numbers)


def _rebuilt(structure: Any, state: State, held: Held) -> tuple[Any, State]:
    tensors = {name: structure.unflatten([each[name] for each in held.states]) for name in state.tensors}
    return structure.unflatten(held.params), State(held.count, tensors, held.model, held.reports)
