"""Runs a plan on flat lists of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgen.emit.python_module import load_rule
from optgen.emit.support.core import Tensor
from optgen.errors import ArrayError
from optgen.ir.program import STEP
from optgen.optax.derivatives import differentiated_as
from optgen.optax.plan import Plan
from optgen.optax.rewrites import DELTA
from optgen.runtime.native import ffi
from optgen.runtime.native.ffi_choice import on_one_device

Arrays = dict[str, Any]


class Held(NamedTuple):
    """What a step replaces."""

    params: list[Any]  # in the result of `update`, the deltas
    states: list[Arrays]
    model: Arrays
    reports: Arrays
    count: Any


class Given(NamedTuple):
    """What a step only reads."""

    grads: list[Any]
    inputs: list[Arrays]
    hypers: Arrays


def fused_step(plan: Plan) -> Callable[[Held, Given], Held]:
    """What `tx.step` runs. This is the one place that chooses how; the result may reuse the buffers of `Held`."""
    return functools.partial(_call, _advance_in_place, plan)


def check_donatable(held: Held, given: Given) -> None:
    """Outside a jit, XLA refuses a buffer that is donated and also passed elsewhere."""
    donated, read = ([id(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] for tree in (held, given))
    is_shared = len(set(donated)) < len(donated) or not set(donated).isdisjoint(read)
    if is_shared and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((held, given))):
        raise ArrayError("step() donates the params and the state, so the same array cannot be given twice: copy it")


def pure_step(plan: Plan) -> Callable[[Held, Given], Held]:
    return functools.partial(_call, _advance_to_copies, plan)


def evaluation(plan: Plan) -> Callable[[Held, Given], list[Any]]:
    return functools.partial(_call, _new_params, plan)


def _call(compiled: Callable[[Plan, Held, Given], Any], plan: Plan, held: Held, given: Given) -> Any:
    with jax.enable_x64(True):  # or the hypers would be rounded to float32 on their way in
        return compiled(plan, held, given)


def _advance(plan: Plan, held: Held, given: Given, platform: str | None = None, may_loop: bool = True) -> Held:
    if plan.unit is None:  # a step with nothing to do is not a skipped one
        held = held._replace(model=held.model | {STEP.name: optax.safe_increment(held.model[STEP.name])})
    if plan.initialization is not None:
        _, applied = _run(plan, held, given)  # XLA drops the rest of this trial
        held = _initialized(plan.initialization, held, given, applied, may_loop)
    return _run(plan, held, given, platform)[0]._replace(count=optax.safe_increment(held.count))


def _advance_by_kernels(plan: Plan, held: Held, given: Given) -> Held:
    """By the CPU or CUDA kernels where they can run. They leave matrix products to their caller."""
    if plan.unit is None or any(program.has_products for program in plan.unit.variants):
        return _advance(plan, held, given)
    return on_one_device(functools.partial(_advance, plan), held, given)


def _evaluate(plan: Plan, held: Held, given: Given) -> list[Any]:
    return _run(plan, held, given)[0].params


_reversible = functools.partial(_advance, may_loop=False)  # jax.grad cannot go back through a loop of unknown length
_advance_to_copies = jax.jit(differentiated_as(_reversible, _advance), static_argnums=0)
_advance_in_place = jax.jit(differentiated_as(_reversible, _advance_by_kernels), static_argnums=0, donate_argnums=1)
_new_params = jax.jit(differentiated_as(_evaluate, _evaluate), static_argnums=0)


def _initialized(plan: Plan, held: Held, given: Given, applied: Any, may_loop: bool) -> Held:
    """Gives every row of the lazy tables its first state, in the first step that applies.

    Where the same pass keeps the average of `ema_decay`, it runs in every step that applies.
    """
    flags = {operand.name for member in plan.members for operand in member.shared if operand != STEP}
    is_permanent = any(member.binding.lowered.every_row for member in plan.bound.members)
    is_due = applied & jnp.any(jnp.array([is_permanent, *(held.model[flag] < 1 for flag in sorted(flags))]))

    def holding(tables: dict[int, Arrays]) -> Held:
        return held._replace(states=[tables.get(index, state) for index, state in enumerate(held.states)])

    def initialize(tables: dict[int, Arrays]) -> dict[int, Arrays]:
        states = _run(plan, holding(tables), given)[0].states
        return {index: states[index] for index in tables}

    tables = {member.index: held.states[member.index] for member in plan.members}
    if not may_loop:
        return holding(jax.lax.cond(is_due, initialize, lambda same: same, tables))
    # A loop of one round or none: XLA updates a loop's arrays in place, but copies those of a conditional.
    return holding(jax.lax.fori_loop(0, is_due.astype(int), lambda _, old: initialize(old), tables))


def _run(plan: Plan, held: Held, given: Given, platform: str | None = None) -> tuple[Held, Any]:
    """The new arrays, and whether the step applied."""
    if plan.unit is None:
        return held, True
    rule = load_rule(plan.unit, "jax", any(member.mesh_axes for member in plan.members))
    tensors = []
    for index, number, view, own, shared, mesh_axes in plan.members:
        param = held.params[index]
        state = {operand.name: held.states[index][operand.name] for operand, _ in own}
        state |= {operand.name: held.model[operand.name] for operand in shared}
        stores = plan.unit.variants[number].stores
        state |= {operand.name: jnp.zeros_like(param, operand.dtype) for operand in stores if operand.name == DELTA}
        grad, inputs = given.grads[index], given.inputs[index]
        variant = rule.variants[number]
        tensors.append(Tensor(variant, index, param.shape, view, param, grad, state, given.hypers, inputs, mesh_axes))
    run: Any = rule.run if platform is None else functools.partial(ffi.run, platform, plan.bound.members)
    results, model, applied, reports = run(tensors, given.hypers, held.model)
    params, states = list(held.params), list(held.states)
    for member, arrays in zip(plan.members, results, strict=True):
        params[member.index] = arrays.get(DELTA, arrays["param"])
        states[member.index] = states[member.index] | {operand.name: arrays[operand.name] for operand, _ in member.own}
        model |= {operand.name: arrays[operand.name] for operand in member.shared}
    reports = {name: reports.get(name, old).astype(old.dtype) for name, old in held.reports.items()}
    return Held(params, states, model, reports, held.count), applied
