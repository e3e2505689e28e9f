"""Runs the emitted JAX module for the engine, compiled once for each set of shapes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optgen.emit.support.core import Tensor
from optgen.emit.support.jax_dense import JaxRule
from optgen.ir.program import Access
from optgen.plan.binding import Member
from optgen.plan.geometry import power_of_two
from optgen.plan.step import Step
from optgen.plan.tensors import HOST, RowsSignature
from optgen.rows import PADDING_ID, Bags, Rows
from optgen.runtime.memory import Memory
from optgen.runtime.runner import Backend, Outcome, Runner
from optgen.runtime.whole_array import NumPyRunner


@functools.lru_cache(maxsize=128)
def jitted(rule: JaxRule) -> Callable[..., Any]:
    return jax.jit(rule.run)


def _placed_like(new: Any, old: Any) -> Any:
    return new if len(old.devices()) == 1 or new.sharding == old.sharding else jax.device_put(new, old.sharding)


def _padded(member: Member, tensor: Tensor) -> Tensor:
    """Pads a sparse gradient to the plan's capacity, so that batches of different sizes share a trace."""
    if member.program.access is Access.DENSE or not isinstance(signature := member.binding.grad, RowsSignature):
        return tensor
    xp: Any = np if signature.device == HOST else jnp  # jnp compiles these few operations for each size.
    grad, row = tensor.grad, tensor.shape[1:]

    def grown(array: Any, length: int, filling: int = 0) -> Any:
        return xp.pad(array, [(0, length - len(array)), *[(0, 0)] * (array.ndim - 1)], constant_values=filling)

    count = grad.indices.size
    ids = np.pad(
        np.asarray(grad.indices, np.int64).ravel(), (0, signature.capacity - count), constant_values=PADDING_ID
    )
    if isinstance(grad, Rows):
        return dataclasses.replace(tensor, grad=Rows(ids, grown(grad.values.reshape(count, *row), len(ids))))
    bags, room = len(grad.values), power_of_two(len(grad.values))
    starts = xp.arange(bags) * grad.indices.shape[1] if grad.offsets is None else grad.offsets[:bags]
    weights = None if grad.weights is None else grown(grad.weights.ravel(), len(ids))
    return dataclasses.replace(tensor, grad=Bags(ids, grown(starts, room, count), grown(grad.values, room), weights))


class XlaRunner(NumPyRunner):
    def run(self, members: Sequence[Member], tensors: list[Tensor], hypers: Any, state: Any, memory: Memory) -> Outcome:
        before = [tensor.arrays for tensor in tensors], state
        with jax.enable_x64(True):
            *after, applied, reports = jitted(self.rule)(list(map(_padded, members, tensors)), hypers, state)
            if self.library.is_mutable:
                # XLA may be reading these very buffers until it has finished.
                results = [array.block_until_ready() for array in jax.tree.leaves(after)]
                for old, new in zip(jax.tree.leaves(before), results, strict=True):
                    old[...] = new
                return self.host_outcome(memory, applied, reports)
            arrays, state = jax.tree.map(_placed_like, tuple(after), before)
        for member, renewed in zip(members, arrays, strict=True):
            tensor = memory.tensors[member.position]
            tensor.param = renewed.pop("param")
            tensor.state.update(renewed)
        memory.model.state.update(state)
        decision = self.step.unit.applied
        return Outcome(decision.attribute if decision.op == "const" else applied, reports)


class XlaBackend(Backend):
    target = "xla"

    def prepare(self, step: Step) -> Runner:
        return XlaRunner(self.library, step)
