"""Makes cases that the rule accepts: it applies each freely drawn choice in turn, and drops those that are refused.

Compiling costs far more than stepping, so there are few setups, and all the cases of one run the same kernels.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from optgen.check import strategies
from optgen.check.admission import admit, kernels
from optgen.check.arrays import ORDINARY_VALUES, VALUES
from optgen.check.case import Case, CaseTensor
from optgen.check.strategies import Alternatives, Example, Setup
from optgen.errors import Error, SettingError
from optgen.ir.program import Program
from optgen.language.settings import all_settings, structure_of
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_settings
from optgen.plan.binding import Binding
from optgen.plan.geometry import matrices_of

CASES_PER_SETUP = 8
RUN_LENGTH = 10  # the steps that a case with ordinary values takes
_MAX_VARIANTS = 3  # in one setup
_MAX_PRODUCT = 100**2  # elements of the largest matrix product that a tensor can lead to
_ROW_SETTINGS = ("lazy", "use_gradient_accumulation")
_PROBES = ((4, 64), (5,), (3, 5), (5, 3), (8, 8), (2, 3, 4, 5), (), (2, 3, 32), (128, 128), (256,))

VariantSets = set[tuple[Program, ...]]  # A backend compiles one module for each.


def draw_cases(spec: Spec, count: int, seed: int, fixed: Mapping[str, Any], setup: Setup | None = None) -> list[Case]:
    """Draws `count` cases that all have the `fixed` settings. Raises if the rule accepts nothing with those.

    The first setup has the rule's defaults, in float32, unless one is given. The others are drawn.
    """
    fitter = _Fitter(spec, fixed)
    setups = strategies.sample(strategies.setups(spec), (count - 1) // CASES_PER_SETUP, seed)
    # A GPU multiplies in bfloat16 by default, so that is not left to chance.
    setups[:1] = [replace(each, settings={**each.settings, "matmul_dtype": ("bfloat16",)}) for each in setups[:1]]
    templates = [fitter.template(setup) if setup else fitter.plain, *map(fitter.template, setups)]
    ordinary, wild = (
        strategies.sample(strategies.examples(spec, _MAX_VARIANTS + 1, values), share, (seed, len(values)))
        for values, share in ((ORDINARY_VALUES, count - count // 2), (VALUES, count // 2))
    )
    examples = [(wild if index % 2 else ordinary)[index // 2] for index in range(count)]
    return [fitter.case(templates[index // CASES_PER_SETUP], example) for index, example in enumerate(examples)]


class _Fitter:
    """Turns freely drawn choices into cases that one rule accepts."""

    def __init__(self, spec: Spec, fixed: Mapping[str, Any]) -> None:
        self._spec, self._fixed = spec, fixed
        self._inputs = {
            name: 1.0 if s.level == "model" else "positive" for name, s in all_settings(spec, "input").items()
        }
        self.plain = self._plain()

    def _plain(self) -> Case:
        required = {n: s for n, s in self._spec.settings.items() if s.required and n not in self._fixed}
        own_inputs = {name: value for name, value in self._inputs.items() if name in self._spec.settings}
        refusals = []
        for values in itertools.islice(itertools.product(*map(strategies.guesses, required.values())), 64):
            case = Case(settings={**dict(zip(required, values, strict=True)), **self._fixed}, steps=(own_inputs,))
            if (filled := self._with_tensors(case, CaseTensor())).tensors:
                return filled
            refusals.append(case)
        kernels(self._spec, replace(refusals[0], tensors=(CaseTensor(_PROBES[0]),)))
        raise SettingError(f"{self._spec.name} accepts none of the tensors that the check can draw")

    def template(self, setup: Setup) -> Case:
        """Returns the case that a setup's cases are varied from: one step or two, on a tensor of each variant."""
        # The tensors come before the settings for rows, so that a rule which cannot be lazy still gets sparse ones.
        for_rows = {name: values for name, values in setup.settings.items() if name in _ROW_SETTINGS}
        others = {name: values for name, values in setup.settings.items() if name not in for_rows}
        case = self._with_settings(self.plain, "settings", others, self._is_accepted)
        steps = tuple({name: self._inputs[name] for name in sorted(given)} for given in setup.inputs)
        case = _first(
            case,
            (replace(case, steps=s) for s in (steps, tuple({**case.steps[0], **x} for x in steps))),
            self._is_accepted,
        )
        filled = replace(case, tensors=())
        for wish in setup.tensors:
            choices = (self._with_tensors(filled, each, 2) for each in (wish, replace(wish, id_dtype=None)))
            filled = _first(filled, choices, functools.partial(_has_more_tensors, filled))
        case = self._with_settings(filled if filled.tensors else case, "settings", for_rows, self._is_accepted)
        if any(tensor.grouped for tensor in case.tensors):
            case = self._with_settings(case, "group", setup.group, self._is_accepted)
        return case

    def case(self, template: Case, example: Example) -> Case:
        """Varies a template by those of the example's choices that need no other kernels."""
        # The template's own tensors come first and start together, so that the variants always come in one order.
        models = [*template.tensors, template.tensors[example.tensors[-1][0].seed % len(template.tensors)]]
        tensors = []
        for position, (model, (wish, _)) in enumerate(zip(models, example.tensors, strict=False)):
            starts = len(template.steps) if position < len(template.tensors) else 0
            gaps = {index for index in example.gaps if index >= starts and position in example.absent}
            grads = tuple(None if index in gaps else wish.grads[index] for index in range(len(example.inputs)))
            varied = {name: getattr(wish, name) for name in ("layout", "grad_layout", "values", "seed")}
            tensors.append(replace(model, grads=grads, **varied))
        case = replace(template, tensors=tuple(tensors), earlier_steps=example.earlier_steps)
        wanted = self._kernels(template)

        def is_same(candidate: Case) -> bool:
            return self._kernels(candidate) == wanted

        for position, (_, shapes) in enumerate(example.tensors[: len(tensors)]):
            case = _first(case, (case.with_tensor(position, shape=shape) for shape in shapes), is_same)
        case = self._with_settings(
            case, "settings", self._alike(case, example.hypers) | {"seed": (example.seed,)}, is_same
        )
        given = itertools.cycle(template.steps)
        case = replace(case, steps=tuple({name: values[name] for name in next(given)} for values in example.inputs))
        for name, values in self._alike(case, example.overrides).items():
            last = len(case.steps) - 1
            case = _first(case, (case.with_step(last, {**case.steps[last], name: value}) for value in values), is_same)
        return replace(case, later_steps=RUN_LENGTH - len(case.steps)) if case.is_ordinary else case

    def _alike(self, case: Case, hypers: Alternatives) -> dict[str, tuple[Any, ...]]:
        """Keeps the values that are none in the same places as the case's, and so need no other kernel."""
        current = resolve_settings(self._spec, case.settings)
        return {
            name: tuple(
                value for value in values if value is not None and structure_of(value) == structure_of(current[name])
            )
            for name, values in hypers.items()
            if name not in self._fixed
        }

    def _with_settings(self, case: Case, field: str, wishes: Alternatives, accept: Callable[[Case], bool]) -> Case:
        for name, values in wishes.items():
            if name not in self._fixed:
                changes: list[dict[str, Any]] = [{field: {**getattr(case, field), name: value}} for value in values]
                case = _first(case, (replace(case, **change) for change in changes), accept)
        return case

    def _with_tensors(self, case: Case, model: CaseTensor, most: int = _MAX_VARIANTS) -> Case:
        """Adds tensors like the model, in shapes and with names that each run another variant."""
        limit = min(len(case.tensors) + most, _MAX_VARIANTS)
        count = _variant_count(self._kernels(case)) if case.tensors else 0
        for shape, name in _probes(model):
            larger = replace(case, tensors=(*case.tensors, replace(model, shape=shape, name=name)))
            if len(case.tensors) < limit and (more := _variant_count(self._kernels(larger))) > count:
                case, count = larger, more
        return case

    def _kernels(self, case: Case) -> VariantSets:
        """Returns what the case compiles, or an empty set if it is refused or too slow to check."""
        try:
            found = kernels(self._spec, case)
        except Error:
            return set()
        has_products = any(program.has_products for programs in found for program in programs)
        bindings = (binding for step in case.steps for binding in admit(self._spec, case, step))
        return set() if has_products and any(map(_is_too_large, bindings)) else found

    def _is_accepted(self, case: Case) -> bool:
        return bool(self._kernels(case))


def _is_too_large(binding: Binding) -> bool:
    batch, rows, columns = matrices_of(binding.viewed)
    return binding.lowered.program.has_products and batch * max(rows, columns) ** 2 > _MAX_PRODUCT


def _probes(model: CaseTensor) -> Iterator[tuple[tuple[int, ...], str]]:
    yield from ((shape, model.name) for shape in dict.fromkeys([model.shape or _PROBES[0], *_PROBES]))
    yield from ((_PROBES[0], other) for other in strategies.NAMES if other != model.name)


def _variant_count(found: VariantSets) -> int:
    return max(map(len, found), default=0)


def _has_more_tensors(case: Case, other: Case) -> bool:
    return len(other.tensors) > len(case.tensors)


def _first(fallback: Case, candidates: Iterable[Case], accept: Callable[[Case], bool]) -> Case:
    return next(filter(accept, candidates), fallback)
