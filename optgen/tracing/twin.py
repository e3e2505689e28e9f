"""Prepares a step on NumPy copies of an optimizer's arrays, and traces it in place of applying it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optgen.errors import UsageError
from optgen.ir.program import Access
from optgen.language.settings import all_settings
from optgen.language.spec import Spec
from optgen.optimizer import Optimizer
from optgen.plan.step import Step
from optgen.plan.tensors import HOST
from optgen.rows import Sparse, map_arrays
from optgen.runtime.engine import Engine
from optgen.runtime.libraries import library_of, to_numpy
from optgen.runtime.tensor import Owner, Tensor
from optgen.tracing.lines import TensorTrace, Trace
from optgen.tracing.values import Values


class _Request(NamedTuple):
    """What an optimizer would give its engine."""

    tensors: Sequence[Tensor]
    model: Owner
    keys: Sequence[Any]
    grads: Sequence[Any]
    groups: Sequence[Mapping[str, Any]]
    inputs: Mapping[str, Any]
    calls: int
    ranges: Spec | None = None


def trace(optimizer: Any, grads: Any = None, /, **arguments: Any) -> Trace:
    """Shows what the next step would compute on each line, and which would first make a NaN. Nothing changes.

    After the optimizer come the arguments of its `step`: one of `optgen.torch` takes the gradients from `.grad`.
    """
    if isinstance(optimizer, Optimizer):
        request = _of_core(optimizer, grads, arguments)
    elif hasattr(optimizer, "spec") and hasattr(optimizer, "param_groups"):
        request = _of_torch(optimizer, grads, arguments)
    else:
        raise UsageError(f"trace() takes an optimizer of optgen or optgen.torch, not a {type(optimizer).__name__}")
    if not request.tensors:
        return Trace({})
    tensors = [
        Tensor(_copied(each.param), each.index, each.name, each.group, backup=each.backup, **_copied_state(each))
        for each in request.tensors
    ]
    engine = Engine(optimizer.spec, tensors, "numpy", Owner(**_copied_state(request.model)), request.ranges)
    # A GPU rounds the factors of products unless it is told otherwise.
    is_on_host = all(_device_of(each.param) == HOST for each in request.tensors)
    is_wide = any(each.param.dtype == np.float64 for each in tensors)
    matmul = None if is_on_host or is_wide else "bfloat16"
    groups = [{**group, "matmul_dtype": group["matmul_dtype"] or matmul} for group in request.groups]
    inputs = {name: _copied(value) for name, value in request.inputs.items()}
    steps: list[Step] = []
    engine.parameters.on_plan = steps.append
    if (checked := engine.check(_copied(list(request.grads)), groups, inputs, request.calls, None)) is None:
        return Trace({})
    members = steps[-1].members
    for member in members:
        if member.program.access is Access.REPEATED:
            raise UsageError(
                f"trace() shows one run of the rule, and {member.tensor.label} gets one for each id: "
                "set use_gradient_accumulation=True"
            )
    values, keys = Values(members, tensors, engine.model, checked[1]), request.keys
    return Trace({keys[member.position]: TensorTrace(keys[member.position], member, values) for member in members})


def _of_core(optimizer: Optimizer, grads: Any, arguments: Mapping[str, Any]) -> _Request:
    grads, groups, inputs = optimizer._step_arguments(grads, arguments)
    engine = optimizer._engine
    return _Request(engine.tensors, engine.model, optimizer._keys, grads, groups, inputs, optimizer.calls)


def _of_torch(optimizer: Any, grads: Any, arguments: Mapping[str, Any]) -> _Request:
    from optgen.torch.inputs import read_inputs
    from optgen.torch.settings import scheduled_ranges

    if grads is not None:
        raise UsageError("a torch optimizer's gradients are its parameters' `.grad`: give trace() none")
    groups = optimizer._stepper.settings(optimizer.param_groups)
    attachment = optimizer._stepper.attach(optimizer, groups)
    tensors = list(attachment.tensors.values())
    if any(tensor.shard is not None or tensor.source.is_complex() for tensor in tensors):
        raise UsageError("trace() needs whole, real tensors, and these are sharded or complex")
    levels = {name: setting.level for name, setting in all_settings(optimizer.spec, "input").items()}
    inputs = {
        name: value if levels[name] == "model" else [value.get(tensor.source) for tensor in tensors]
        for name, value in read_inputs(optimizer.spec, optimizer.param_groups, arguments).items()
    }
    keys = [tensor.index if tensor.name is None else tensor.name for tensor in tensors]
    grads = [tensor.source.grad for tensor in tensors]
    calls, ranges = optimizer._stepper.calls, scheduled_ranges(optimizer.spec)
    return _Request(tensors, attachment.model, keys, grads, groups, inputs, calls, ranges)


def _device_of(array: Any) -> str:
    library = library_of(array)
    assert library is not None
    return library.layout(array).device


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_copied, value))
    if isinstance(value, Sparse):
        return map_arrays(_copied, value)
    if (library := library_of(value)) is None:
        return value
    return _copied(library.as_gradient(value)) if library.is_sparse(value) else np.array(to_numpy(value))


def _copied_state(owner: Owner) -> dict[str, Any]:
    state = {name: _copied(value) for name, value in {**owner.state, **owner.flags}.items()}
    return {"state": state, "unstarted": dict(owner.unstarted)}
