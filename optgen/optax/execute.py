"""Runs a planned step on flat lists of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optgen.emit.python_module import load_rule
from optgen.emit.support.core import Tensor
from optgen.emit.support.jax_dense import Dense
from optgen.errors import ArrayError
from optgen.ir.node import Operand
from optgen.ir.program import STEP
from optgen.optax.derivatives import differentiated_as
from optgen.optax.rewrites import DELTA
from optgen.optax.tree_step import TreeStep, is_shared
from optgen.plan.binding import Member
from optgen.runtime.native import ffi
from optgen.runtime.native.ffi_choice import on_one_device

Arrays = dict[str, Any]


class Held(NamedTuple):
    """The arrays that a step replaces."""

    params: list[Any]  # in the result of `update`, the deltas
    states: list[Arrays]
    model: Arrays
    reports: Arrays
    count: Any


class Given(NamedTuple):
    """The arrays and numbers that a step only reads."""

    grads: list[Any]
    inputs: list[Arrays]
    hypers: Arrays


def check_donatable(held: Held, given: Given) -> None:
    """Raises if a donated array is also passed elsewhere, which XLA refuses outside a jit."""
    donated, read = ([id(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] for tree in (held, given))
    is_repeated = len(set(donated)) < len(donated) or not set(donated).isdisjoint(read)
    if is_repeated and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((held, given))):
        raise ArrayError("step() donates the params and the state, so the same array cannot be given twice: copy it")


def _advance(
    planned: TreeStep, held: Held, given: Given, platform: str | None = None, is_reversible: bool = False
) -> Held:
    if not planned.step.members:  # A step with no tensors still counts as applied.
        held = held._replace(model=held.model | {STEP.name: optax.safe_increment(held.model[STEP.name])})
    return _run(planned, held, given, platform, is_reversible)._replace(count=optax.safe_increment(held.count))


def _advance_by_kernels(planned: TreeStep, held: Held, given: Given) -> Held:
    """Steps with optgen's CPU or CUDA kernels where they can run. A rule with matrix products stays with XLA."""
    if not planned.step.members or any(binding.program.has_products for binding in planned.step.bindings):
        return _advance(planned, held, given)
    return on_one_device(functools.partial(_advance, planned), held, given)


def _evaluate(planned: TreeStep, held: Held, given: Given, is_reversible: bool = False) -> list[Any]:
    return _run(planned, held, given, None, is_reversible).params


def _jitted(function: Callable[..., Any], plain: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Jits a function of a `TreeStep`, a `Held` and a `Given`, and gives it the derivatives of `plain`."""
    compiled = jax.jit(differentiated_as(plain, function), static_argnums=0, **options)

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):  # Otherwise the hypers would be rounded to float32 on their way in.
            return compiled(*arguments)

    return call


_reversible = functools.partial(_advance, is_reversible=True)
pure_step = _jitted(_advance, _reversible)
fused_step = _jitted(_advance_by_kernels, _reversible, donate_argnums=1)  # It may reuse the buffers of `Held`.
evaluation = _jitted(_evaluate, functools.partial(_evaluate, is_reversible=True))


def _run(planned: TreeStep, held: Held, given: Given, platform: Any = None, is_reversible: bool = False) -> Held:
    if not (step := planned.step).members:
        return held
    rule = load_rule(step.unit, "jax", any(split.mesh_axes for split in planned.splits))
    variants = list(map(_for_derivatives if is_reversible else _traced_once_a_shape, rule.variants))
    tensors = []
    for index, _, binding in step.members:
        param, variant = held.params[index], variants[step.variant_of(binding)]
        state = {
            o.name: jnp.zeros_like(param, o.dtype) if o.name == DELTA else _home(held, index, o)[o.name]
            for o in binding.program.tensor_states
        }
        arrays = param, given.grads[index], state, given.hypers, given.inputs[index]
        tensors.append(Tensor(variant, index, param.shape, binding.viewed, *arrays, planned.splits[index].mesh_axes))
    run: Any = rule.run if platform is None else functools.partial(ffi.run, replace(step, target=platform))
    results, model, _, reports = run(tensors, given.hypers, held.model)
    reports = {name: _report(step.members, reports.get(name), old) for name, old in held.reports.items()}
    new = Held(list(held.params), list(map(dict, held.states)), model, reports, held.count)
    for (index, _, binding), arrays in zip(step.members, results, strict=True):
        new.params[index] = arrays.get(DELTA, arrays["param"])
        for operand in (operand for operand in binding.program.tensor_states if operand.name != DELTA):
            _home(new, index, operand)[operand.name] = arrays[operand.name]
    return new


def _for_derivatives(variant: Any) -> Any:
    """Returns the variant without loops of unknown length, which jax.grad cannot go back through."""
    return replace(variant, may_loop=False) if hasattr(variant, "may_loop") else variant


def _traced_once_a_shape(variant: Any) -> Any:
    """Jits a dense variant's functions, so that JAX traces them and XLA simplifies them once for all leaves alike.

    XLA then inlines the calls. Derivatives do without them, for the reason that `derivatives.py` gives.
    """

    def once(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(lambda tensor, index, model: function(replace(tensor, index=index), model))
        return lambda tensor, model: jitted(replace(tensor, index=0), tensor.index, model)

    if type(variant) is not Dense:
        return variant
    return replace(variant, update=once(variant.update), shares=[share and once(share) for share in variant.shares])


def _report(members: Sequence[Member], new: Any, old: Any) -> Any:
    """Gives a new report the structure and dtype of the old. At the tensor level that is a number for each leaf."""
    leaves, structure = jax.tree.flatten(old)
    if isinstance(new, list):
        numbers = {member.position: number for member, number in zip(members, new, strict=True)}
        return jax.tree.unflatten(
            structure, [jnp.asarray(numbers.get(i, jnp.nan), x.dtype) for i, x in enumerate(leaves)]
        )
    return old if new is None else jax.tree.map(lambda leaf: new.astype(leaf.dtype), old)


def _home(held: Held, index: int, operand: Operand) -> Arrays:
    """Returns the dict that holds this state of the leaf at this index."""
    return held.model if is_shared(operand) else held.states[index]
