"""A step as one custom call into the CPU or CUDA kernels, in place, for use under jit."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optgen.ir.node import Hyper
from optgen.plan.step import Step
from optgen.plan.tensors import Layout, row_major
from optgen.rows import Sparse, map_arrays
from optgen.runtime.native.ffi_handler import register, target_name
from optgen.runtime.native.ffi_layout import CallLayout, Use

Arrays = dict[str, Any]


def run(
    step: Step, tensors: Sequence[Any], hypers: Mapping[str, Any], state: Arrays
) -> tuple[list[Arrays], Arrays, Any, Arrays]:
    """Stands in for `run` of an emitted JAX module, for a step with a member for each tensor. Needs x64 on."""
    grads = {member.position: tensors[member.position].grad for member in step.members}
    sparse = {position: map_arrays(_layout, grad) for position, grad in grads.items() if isinstance(grad, Sparse)}
    layout, platform = CallLayout(step, sparse), step.target
    key = register(layout, platform)
    arrays, state = [tensor.arrays for tensor in tensors], dict(state)

    def home(use: Use) -> Arrays:
        return state if use.position is None else arrays[use.position]

    def number(source: Hyper | Use | float) -> Any:
        if isinstance(source, Hyper):
            return functools.reduce(operator.getitem, source.path, hypers[source.name])
        return home(source)[source.operand.name] if isinstance(source, Use) else source

    read = [_given(tensors[use.position or 0], use) for use in layout.read]
    written = [home(use)[use.operand.name].astype(use.operand.dtype) for use in layout.written]
    in_place = [_packed([number(source) for source in layout.numbers]), *written]
    shapes = [((layout.scratch_bytes,), np.uint8), ((), np.bool_), *((x.shape, x.dtype) for x in in_place)]
    _, applied, numbers, *written = jax.ffi.ffi_call(
        target_name(platform),
        [jax.ShapeDtypeStruct(*each) for each in shapes],  # type: ignore[no-untyped-call]
        input_output_aliases={len(read) + i: 2 + i for i in range(len(in_place))},
        # Otherwise XLA's CPU compiler weighs fusing the call with each neighbour, in time cubic in the arrays.
        has_side_effect=platform == "cpu",
    )(*read, *in_place, key=np.int64(key))

    scalars = [
        (use, jax.lax.slice(numbers, [i], [i + 1])) for i, use in enumerate(layout.numbers) if isinstance(use, Use)
    ]
    for use, new in (*zip(layout.written, written, strict=True), *scalars):
        old = home(use)[use.operand.name]
        home(use)[use.operand.name] = new.reshape(old.shape).astype(old.dtype)
    decision = layout.schedule.unit.applied
    reports = jax.tree.map(lambda place: jax.lax.index_in_dim(numbers, place, keepdims=False), layout.reports)
    return arrays, state, jnp.asarray(decision.attribute) if decision.op == "const" else applied, reports


def _given(tensor: Any, use: Use) -> Any:
    if use.operand.role == "input":
        return tensor.inputs[use.operand.name]
    return getattr(tensor.grad, use.part) if isinstance(tensor.grad, Sparse) else tensor.grad


def _layout(array: Any) -> Layout:
    return row_major(array.shape, array.dtype.name)


def _packed(scalars: Sequence[Any]) -> Any:
    """Packs scalars into a float64 vector. Most are the same count of steps, which one gather repeats."""
    distinct = {id(scalar): scalar for scalar in (*scalars, 0.0)}
    places = {identity: place for place, identity in enumerate(distinct)}
    stacked = jnp.stack([jnp.asarray(scalar, jnp.float64).reshape(()) for scalar in distinct.values()])
    return stacked.at[np.array([places[id(scalar)] for scalar in (*scalars, 0.0)])].get(mode="promise_in_bounds")
