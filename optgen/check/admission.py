"""Finds the program that each of a case's tensors should run, without asking the engine, whose plans are on trial."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from optgen.check.case import Case
from optgen.errors import SettingError
from optgen.ir.link import link
from optgen.ir.node import Hyper, Level, find
from optgen.ir.noise import SEED
from optgen.ir.program import Access, Program
from optgen.language.settings import (
    all_settings,
    check_value,
    input_names,
    refuse_unknown,
)
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_live_settings, with_runtime_defaults
from optgen.plan.binding import Binding
from optgen.plan.driver import plan
from optgen.plan.settings import Settings, seed_word, settings_of
from optgen.plan.tensors import GPU, HOST, Layout, RowsSignature, TensorType, row_major


class Admitted(NamedTuple):
    binding: Binding
    numbers: Mapping[Hyper, float]
    input_shapes: Mapping[str, tuple[int, ...]]  # of the step's inputs that are finer than the model
    unlazy: Binding | None  # one that updates every row, where the compiler has chosen to be lazy by itself


def admit(spec: Spec, case: Case, keywords: Mapping[str, Any], on_gpu: bool = False) -> list[Admitted]:
    """For each tensor, in a step with these keywords. Raises where the rule or the runtime would refuse."""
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
    admitted = []
    for key, tensor in zip(case.keys, case.tensors, strict=True):
        settings = with_runtime_defaults(spec, groups[tensor.grouped])
        param = row_major(tensor.shape, tensor.dtype, device)
        grad: Layout | RowsSignature = param._replace(dtype=tensor.grad_dtype)
        if tensor.id_dtype is not None:
            if not tensor.shape:
                raise SettingError("a tensor without axes has no rows")
            grad = RowsSignature(0, tensor.id_dtype, tensor.grad_dtype, device)
        group, described = settings_of(spec, settings, given), TensorType(param, grad, name=key)
        bare = _binding(spec, group, described)
        read = {o.name: bare.shape_of(o) for o in bare.lowered.program.operands if o.role == "input"}
        shapes = {name: read.get(name, tensor.shape) for name, level in given.items() if level != "model"}
        layouts = tuple((name, row_major(shape, tensor.grad_dtype, device)) for name, shape in shapes.items())
        described = described._replace(inputs=layouts)
        binding, unlazy = _binding(spec, group, described), None
        if binding.program.access is Access.LAZY and not group.runtime.lazy:
            unlazy = _binding(spec, group._replace(runtime=group.runtime._replace(lazy=False)), described)
        numbers = {**dict(group.known), **shared, SEED: seed_word(group.runtime.seed)}
        admitted.append(Admitted(binding, numbers, shapes, unlazy))
    link(_programs(admitted))
    if len(groups) > 1:
        _require_agreement(admitted)
    return admitted


def kernels(spec: Spec, case: Case) -> set[tuple[Program, ...]]:
    """The sets of variants that the case has a backend compile. Raises if the case would be refused."""
    admit(spec, case, dict.fromkeys(input_names(spec), 1.0))  # as the constructor does
    distinct = [step for index, step in enumerate(case.steps) if step not in case.steps[:index]]
    return {_programs(admit(spec, case, keywords)) for keywords in distinct}


def _programs(admitted: list[Admitted]) -> tuple[Program, ...]:
    return tuple(dict.fromkeys(each.binding.program for each in admitted))


def _require_agreement(admitted: list[Admitted]) -> None:
    agreed: dict[Hyper, float] = {}
    for binding, numbers, *_ in admitted:
        for hyper in (
            node.attribute for node in find(binding.lowered.program.roots, ["hyper"]) if node.level == Level.MODEL
        ):
            if agreed.setdefault(hyper, numbers[hyper]) != numbers[hyper]:
                raise SettingError(f"`{hyper.name}` goes into a value for the whole model, but groups differ in it")


def _binding(spec: Spec, settings: Settings, tensor: TensorType) -> Binding:
    return plan(spec, [settings], [tensor], "numpy").members[0].binding
