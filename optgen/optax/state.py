"""The state of a transformation. Its structure, dtypes and shardings never change after `init`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgen.errors import ArrayError
from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.node import Level, Node, Operand
from optgen.ir.program import STEP
from optgen.language.diagnostics import SpecError
from optgen.optax.leaves import describe, flatten
from optgen.optax.rule import ConfiguredRule
from optgen.optax.shards import Split, splits_of, varying_axes
from optgen.optax.tree_step import TreeStep, is_shared, own_buffers, possible_programs, tree_step
from optgen.plan.placeholders import first_fill, flags_of
from optgen.runtime.libraries.jax import LIBRARY

_ADVICE = (
    "it was made for other params or settings, or update() was not given the params. "
    "tx.convert_state(state, params) converts a state of other settings or dtypes, but changes no shape"
)
_SCALAR_DTYPES = (jnp.dtype("float32"), jnp.dtype("float64"))


class State(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # calls so far, skipped ones included: what schedules are given
    tensors: dict[str, Any]  # each state in the params' structure, with a MaskedNode for a leaf that lacks it
    model: dict[str, jax.Array]  # `step`, which counts the applied updates, and the rule's model-level state
    reports: dict[str, Any]  # of the last call, such as "grad_norm"; those of the tensor level in the params' structure

    @property
    def skipped(self) -> jax.Array:
        """Counts the calls that changed nothing, for a bad row id, a non-finite gradient or any other `skip`."""
        return self.count - self.model[STEP.name]


def initial_state(rule: ConfiguredRule, tree: Any) -> State:
    names, params, structure = flatten(tree)
    like = params[0] if params else None
    count = _full(like, (), "int32", 0)
    operands, reports = [STEP], list[tuple[str, Node]]()
    wanted: dict[tuple[str, int], tuple[Operand, tuple[int, ...]]] = {}  # by name and leaf
    computed: set[tuple[str, int]] = set()  # A first value may be computed for one leaf, and constant for another.
    splits = splits_of(rule.partition_specs, tree, params)
    numbers = rule.numbers(count, {})
    # A state that only some steps reach must be there from the start, so plan with every input and with none.
    for inputs in (frozenset(rule.inputs), frozenset[str]()):
        for given in rule.every_leaf_settings(numbers, inputs):
            for program in possible_programs(rule.spec, given.settings):
                operands += program.states
                reports += program.reports.items()
        leaf_settings = rule.leaf_settings(tree, numbers, inputs)
        leaves = tuple(map(describe, names, leaf_settings, params, params, [{}] * len(params), splits))
        try:
            planned = tree_step(rule.spec, leaves, "step")
        except SpecError:
            if inputs:
                raise
            continue  # The rule requires an input.
        for member in planned.step.members:
            operands += member.program.states
            reports += member.program.reports.items()
            computed |= {(name, member.position) for name in flags_of(member.program.states)}
            for operand, layout, _ in own_buffers(member.binding):
                wanted.setdefault((operand.name, member.position), (operand, layout.shape))
    distinct = dict.fromkeys(operands)
    fills = {operand: first_fill(operand, distinct) for operand in distinct}
    arrays = {}
    for (name, index), (operand, shape) in wanted.items():
        fill = fills[operand] if (operand.of or name, index) in computed else operand.fill
        arrays[name, index] = _full(params[index], shape, operand.dtype, fill, splits[index])
    tensors = {
        name: structure.unflatten([arrays.get((name, index), optax.MaskedNode()) for index in range(len(params))])
        for name in sorted({operand.name for operand in distinct if not is_shared(operand)})
    }
    shared = {operand.name: operand for operand in distinct if is_shared(operand)}
    model = {name: _full(like, (), "int32" if name == STEP.name else o.dtype, fills[o]) for name, o in shared.items()}
    per_tensor = {name for name, value in reports if value.level == Level.TENSOR}
    zeros = {name: _full(like, (), "float64", 0) for name in sorted(dict(reports))}
    zeros |= {name: structure.unflatten([_full(like, (), "float64", 0) for _ in params]) for name in per_tensor}
    return State(count, tensors, model, zeros)


def check_state(
    planned: TreeStep, names: Sequence[str], states: Sequence[dict[str, Any]], model: dict[str, Any]
) -> None:
    """Raises unless the state fits the step. A scalar that the user set to a plain or whole number becomes a float."""
    for index, _, binding in planned.step.members:
        state, name = states[index], names[index]
        for operand, (shape, *_), _ in own_buffers(binding):
            if operand.level == Level.TENSOR:
                state[operand.name] = _scalar(state.get(operand.name), f"`{operand.name}` of {name!r}")
                continue
            array: Any = state.get(operand.name)
            if getattr(array, "shape", None) != shape or array.dtype != operand.dtype:
                wanted = f"a {operand.dtype} array of shape {shape}"
                raise ArrayError(f"the state `{operand.name}` of {name!r} should be {wanted}: {_ADVICE}")
            if "float" in operand.dtype and hasattr(state.get(operand.name + SCALE_SUFFIX), "shape"):
                raise ArrayError(
                    f"the state `{operand.name}` of {name!r} has scales, so it holds 8-bit codes that were cast to "
                    f"{operand.dtype}: restore it in its saved dtype, and give it to tx.convert_state(state, params)"
                )
    for operand in planned.shared_states:
        if operand.name != STEP.name:
            model[operand.name] = _scalar(model.get(operand.name), f"`{operand.name}`")
    model[STEP.name] = as_count(model.get(STEP.name), STEP.name)


def as_count(value: Any, name: str) -> Any:
    _check_one_number(value, f"`{name}`")
    return value if getattr(value, "dtype", None) == jnp.int32 else jnp.asarray(value, jnp.int32)


def _check_one_number(value: Any, label: str) -> None:
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        raise ArrayError(f"the state {label} should be one number: {_ADVICE}")


def _scalar(value: Any, label: str) -> Any:
    """Returns a scalar state as a float array, since a step stores the new value in the dtype of the old."""
    _check_one_number(value, label)
    return value if hasattr(value, "dtype") and value.dtype in _SCALAR_DTYPES else jnp.asarray(value, float)


def _full(like: Any, shape: tuple[int, ...], dtype: str, fill: float, split: Split | None = None) -> Any:
    """Returns a new array, which is sharded as `like` is along the axes that they share."""
    dtype = jax.dtypes.canonicalize_dtype(dtype).name
    if isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer):
        return LIBRARY.full(like, shape, dtype, fill)
    if shape and like.shape == shape:
        return jnp.full_like(like, fill, dtype)
    # Under shard_map a loop's carry keeps its type, so the array must vary from the start as its later values will.
    kept = zip(split.mesh_axes, shape, like.shape, strict=False) if split else ()
    names = tuple(name for names, length, whole in kept if length == whole for name in names)
    array = jnp.full(shape, fill, dtype)
    return jax.lax.pcast(array, names, to="varying") if names and varying_axes(like) else array
