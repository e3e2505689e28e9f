"""Finds the lowered variant for a tensor, so that a model of any size lowers its rule only a few times."""

import functools
import weakref
from collections.abc import Mapping
from dataclasses import replace

from optgen.ir.evaluate import evaluate
from optgen.ir.known import Known
from optgen.ir.node import Hyper, Node, fact, find, in_order
from optgen.language.diagnostics import SpecError, fault
from optgen.language.settings import Configuration
from optgen.language.spec import Spec
from optgen.lowering.expressions import MAX_EXPRESSIONS
from optgen.lowering.lower import Lowered, lower
from optgen.lowering.scope import Requirement

MAX_VARIANTS = 64  # that `lower_every_shape` returns
_MOST_AXES = 64  # of an array, in NumPy and torch

_lowered: weakref.WeakKeyDictionary[Spec, dict[Configuration, list[Lowered]]] = weakref.WeakKeyDictionary()


def select_variant(spec: Spec, configuration: Configuration, known: Known) -> Lowered:
    """Returns the tensor's variant. Raises if the tensor or the known settings break one of its requirements."""
    candidates = _lowered.setdefault(spec, {}).setdefault(configuration, [])
    lowered = next((candidate for candidate in candidates if known.selects(candidate.program)), None)
    if lowered is None:
        lowered = lower(spec, configuration, known.decide)
        lowered = replace(lowered, program=spec.instrument(lowered.program)) if spec.instrument else lowered
        candidates.append(lowered)
    for requirement in lowered.requirements:
        enforce(requirement, known)
    return lowered


@functools.lru_cache(maxsize=8)
def every_variant(spec: Spec, configuration: Configuration, hypers: tuple[tuple[Hyper, float], ...]) -> list[Lowered]:
    """Returns the variants for tensors of any shape and name. Raises if each of them refuses the settings."""
    known = Known((), hypers=dict(hypers))
    variants = lower_every_shape(spec, configuration, known.hypers)

    def is_broken(requirement: Requirement) -> bool:
        return not find([requirement.condition], ["fact", "named"]) and known.decide(requirement.condition) is False

    broken = [list(filter(is_broken, lowered.requirements)) for lowered in variants]
    if all(broken):
        enforce(broken[0][0], known)
    return variants


def enforce(requirement: Requirement, known: Known) -> None:
    if known.decide(requirement.condition) is False:
        tensor = "a tensor" if known.name is None else repr(known.name)
        subject = f" ({tensor} has shape {known.shape})" if find([requirement.condition], ["fact"]) else ""
        raise fault("requirement", requirement.message + subject, requirement.span, requirement.help)


def lower_every_shape(spec: Spec, configuration: Configuration, hypers: Mapping[Hyper, float]) -> list[Lowered]:
    """Lowers one variant for each way that a tensor's shape and name can settle the rule's conditions."""
    known = Known((), hypers=hypers)
    results: list[Lowered] = []
    refusals: list[SpecError] = []
    pending: list[dict[Node, bool]] = [{}]

    def decide(answers: dict[Node, bool], condition: Node) -> bool | None:
        if not find([condition], ["fact", "named"]):
            return known.decide(condition)
        if condition.op == "not":
            return not decide(answers, condition.arguments[0])
        if condition not in answers:
            answers[condition] = _has_some_ndim({**answers, condition: True})
            if answers[condition] and _has_some_ndim(otherwise := {**answers, condition: False}):
                pending.append(otherwise)
        return answers[condition]

    while pending:
        if len(results) + len(refusals) >= MAX_VARIANTS:
            message = f"conditions on shapes and names split the rule into more than {MAX_VARIANTS} variants"
            raise fault("too-large", message, spec.body[0].span)
        if sum(len(in_order(each.program.roots)) for each in results) > MAX_EXPRESSIONS:
            message = f"the rule's variants for shapes and names have more than {MAX_EXPRESSIONS:,} operations in all"
            raise fault("too-large", message, spec.body[0].span)
        try:
            results.append(lower(spec, configuration, functools.partial(decide, pending.pop())))
        except SpecError as error:
            refusals.append(error)
    # A shape that the rule refuses just has no variant; any other fault is the spec's.
    for refusal in refusals:
        if not results or refusal.diagnostics[0].code != "no-such-axis":
            raise refusal
    return results


def _has_some_ndim(answers: Mapping[Node, bool]) -> bool:
    """Says whether a tensor can give these answers, as far as its number of axes tells."""

    def fits(ndim: int) -> bool:
        values = evaluate(list(answers), lambda leaf: float(ndim) if leaf is fact("ndim") else None)
        return all(x is None or bool(x) is answer for x, answer in zip(values, answers.values(), strict=True))

    return any(map(fits, range(_MOST_AXES + 1)))
