"""Finds the lowered variant for a tensor, so that a model of any size lowers its rule only a few times."""

import functools
import weakref
from dataclasses import replace

from optgen.ir.evaluate import Known
from optgen.ir.node import Hyper, find
from optgen.language.diagnostics import fault
from optgen.language.settings import Configuration
from optgen.language.spec import Spec
from optgen.lowering.lower import Lowered, lower, lower_every_shape
from optgen.lowering.scope import Requirement

_lowered: weakref.WeakKeyDictionary[Spec, dict[Configuration, list[Lowered]]] = weakref.WeakKeyDictionary()


def select_variant(spec: Spec, configuration: Configuration, known: Known) -> Lowered:
    """Raises if the tensor or the known settings break one of the rule's requirements."""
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
    """For tensors of any shape and name. Raises if each variant refuses the settings."""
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
        raise fault("requirement", requirement.message + subject, requirement.span)
