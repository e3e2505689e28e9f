"""Finds the program that each of a case's tensors should run, without asking the engine, whose plans are on trial."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optgen.check.case import Case
from optgen.errors import SettingError
from optgen.ir.link import link
from optgen.ir.node import Hyper, Level, find
from optgen.ir.noise import SEED
from optgen.ir.program import Program
from optgen.language.settings import all_settings, check_value, input_names, refuse_unknown
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_live_settings, with_runtime_defaults
from optgen.plan.binding import Binding
from optgen.plan.driver import plan
from optgen.plan.settings import Settings, seed_word, settings_of
from optgen.plan.tensors import GPU, HOST, Layout, RowsSignature, TensorType, row_major


def admit(
    spec: Spec, case: Case, keywords: Mapping[str, Any], on_gpu: bool = False, may_turn_lazy: bool = True
) -> list[Binding]:
    """Plans each tensor for a step with these keywords. Raises where the rule or the runtime would refuse.

    Each binding's `known` has every number that the step reads, and the tensor's index.
    """
    hypers, inputs = all_settings(spec, "hyper"), all_settings(spec, "input")
    refuse_unknown(keywords, [*hypers, *inputs], "step()")
    overrides = {name: check_value(hypers[name], value) for name, value in keywords.items() if name in hypers}
    given = {name: inputs[name].level for name in keywords if name not in hypers}
    shared = {Hyper(name): float(keywords[name]) for name, level in given.items() if level == "model"}
    groups = {
        grouped: resolve_live_settings(spec, {**case.settings, **(case.group if grouped else {})}) | overrides
        for grouped in {tensor.grouped for tensor in case.tensors}
    }
    device = GPU if on_gpu else HOST  # It decides the default precision of products.
    bindings = []
    for index, (key, tensor) in enumerate(zip(case.keys, case.tensors, strict=True)):
        group = settings_of(spec, with_runtime_defaults(spec, groups[tensor.grouped]), given)
        if not may_turn_lazy and group.runtime.lazy is None and group.runtime.use_gradient_accumulation:
            group = group._replace(runtime=group.runtime._replace(lazy=False))
        param = row_major(tensor.shape, tensor.dtype, device)
        grad: Layout | RowsSignature = param._replace(dtype=tensor.grad_dtype)
        if tensor.id_dtype is not None:
            if not tensor.shape:
                raise SettingError("a tensor without axes has no rows")
            grad = RowsSignature(0, tensor.id_dtype, tensor.grad_dtype, device)
        described = TensorType(param, grad, name=key)
        bare = _binding(spec, group, described)
        read = {o.name: bare.shape_of(o) for o in bare.lowered.program.operands if o.role == "input"}
        shapes = {name: read.get(name, tensor.shape) for name, level in given.items() if level != "model"}
        layouts = tuple((name, row_major(shape, tensor.grad_dtype, device)) for name, shape in shapes.items())
        binding = _binding(spec, group, described._replace(inputs=layouts))
        numbers = {**dict(group.known), **shared, SEED: seed_word(group.runtime.seed)}
        bindings.append(replace(binding, known=replace(binding.known, hypers=numbers, index=index)))
    link(_programs(bindings))
    if len(groups) > 1:
        _require_agreement(bindings)
    return bindings


def kernels(spec: Spec, case: Case) -> set[tuple[Program, ...]]:
    """Returns the sets of variants that the case makes a backend compile. Raises if the case would be refused."""
    admit(spec, case, dict.fromkeys(input_names(spec), 1.0))  # as the constructor does
    distinct = [step for index, step in enumerate(case.steps) if step not in case.steps[:index]]
    return {_programs(admit(spec, case, keywords)) for keywords in distinct}


def _programs(bindings: list[Binding]) -> tuple[Program, ...]:
    return tuple(dict.fromkeys(binding.program for binding in bindings))


def _require_agreement(bindings: list[Binding]) -> None:
    agreed: dict[Hyper, float] = {}
    for binding in bindings:
        for node in find(binding.lowered.program.roots, ["hyper"]):
            hyper, numbers = node.attribute, binding.known.hypers
            if node.level == Level.MODEL and agreed.setdefault(hyper, numbers[hyper]) != numbers[hyper]:
                raise SettingError(f"`{hyper.name}` goes into a value for the whole model, but groups differ in it")


def _binding(spec: Spec, settings: Settings, tensor: TensorType) -> Binding:
    return plan(spec, [settings], [tensor], "numpy").members[0].binding
