"""Compares the end of a whole run with that of the NumPy backend in float64.

The bound is measured. The rule is run again with every result disturbed by more than the case's formats would round
it, and a backend may end twice as far from the reference as those runs do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from optgen.check import storage
from optgen.check.admission import admit
from optgen.check.case import Case
from optgen.check.compare import Mismatch, index_text
from optgen.check.drivers import CoreDriver, InterfaceDriver, gradient
from optgen.check.intervals import Array, grid_of
from optgen.check.oracle import JudgedTensor, Oracle, codec_of
from optgen.check.perturbation import Perturbed
from optgen.dtypes import working_dtype
from optgen.ir.codecs import Codec
from optgen.ir.node import Level
from optgen.ir.program import STEP
from optgen.language.diagnostics import counted
from optgen.language.spec import Spec
from optgen.plan.binding import Binding
from optgen.runtime.libraries import to_numpy

MARGIN = 2
_RUNS = (1, 2, 4, 8, 16, 40)  # More disturbed runs only widen a bound, so they are made only to confirm a failure.
_LEAST_UNITS = 4  # A bound allows this many units of the working dtype, even if no run was disturbed.
_REPORTS = -2
_MODEL = -1

_NORMS: dict[str, Callable[[Array], float]] = {
    "at most": lambda x: float(np.max(np.abs(x), initial=0)),
    "in root mean square": lambda x: float(np.sqrt(np.sum(x * x) / max(x.size, 1))),
}


class Place(NamedTuple):
    owner: int  # a tensor's position, `_MODEL` or `_REPORTS`
    name: str


Ending = dict[Place, Array]  # every value, in float64


@functools.lru_cache(maxsize=32)
def reference_for(spec: Spec, case: Case, on_gpu: bool) -> Reference:
    """Returns a case's reference runs. The last few are cached, since every backend is compared with the same one."""
    return Reference(spec, case, on_gpu)


class Reference:
    """The float64 and the disturbed runs of one case. Each is made when it is first needed."""

    def __init__(self, spec: Spec, case: Case, on_gpu: bool) -> None:
        self._spec, self._case = spec, case
        self._wide = _in_float64(case)
        self._admitted, self._wide_admitted = (
            [admit(spec, each, keywords, on_gpu) for keywords in case.steps] for each in (case, self._wide)
        )
        self._codecs: dict[Place, Codec] = {}  # of the case's own formats
        self._disturbed: list[Ending] = []

    def require_near(self, driver: InterfaceDriver) -> list[bool]:
        """Raises `Mismatch` unless the driver's run ended within bounds. Says for which params the bound is narrow."""
        self._disturbed_run(0)
        found, is_narrow = self._ending(driver, self._codecs), []
        # States first: the param is computed from them, so they are nearer to a fault.
        for place in sorted(self._reference.keys() & found.keys(), key=lambda place: (place.name == "param", place)):
            self._require(place, self._reference[place], self._exact[place], "the reference's", "the rule")
            bound = self._require(place, found[place], self._reference[place], "", "the float64 reference")
            if place.name == "param" and found[place].size:
                is_narrow.append(bound <= self._widest_useful_bound(place))
        return is_narrow

    def _require(self, place: Place, found: Array, wanted: Array, whose: str, source: str) -> float:
        """Raises unless `found` is near `wanted`. Returns the bound on their root mean square distance."""
        exact, found = self._exact[place], found.reshape(wanted.shape)
        dtypes = [tensor.dtype for tensor in self._case.tensors]
        eps = max(grid_of(working_dtype(dtype)).eps for dtype in (dtypes if place.owner < 0 else [dtypes[place.owner]]))
        for count in _RUNS:
            runs = [self._disturbed_run(index).get(place, exact + np.inf) for index in range(count)]
            # An element that is finite in some runs and not in others may be either.
            are_finite = np.isfinite([exact, *runs])
            is_finite, is_lost = are_finite.all(0), ~are_finite.any(0)
            error = np.where(is_finite, np.nan_to_num(found - wanted, nan=np.inf, posinf=np.inf, neginf=np.inf), 0)
            error[is_lost & np.isfinite(found)] = np.inf
            excesses = []
            for measure, norm in _NORMS.items():
                spread, size = max(norm((run - exact)[is_finite]) for run in runs), norm(exact[is_finite])
                # A value that rounding can change by more than itself has no bound that so few runs could show.
                bound = np.inf if spread > size else MARGIN * spread + _LEAST_UNITS * eps * size
                if (distance := norm(error[is_finite | is_lost])) > bound:
                    excesses.append(f"it is off by {distance:.3g} {measure}, where rounding explains {bound:.3g}")
            if not excesses:
                return bound
        at = np.unravel_index(np.abs(error).argmax(), error.shape)
        steps = counted(self._case.length, "step")
        what = f"{whose} {self._label(place)}".lstrip() + index_text(at)
        lines = [f"after {steps}, {what} is {float(found[at])!r}, but {source} gives {float(wanted[at])!r}", *excesses]
        raise Mismatch("\n  ".join(lines))

    def _widest_useful_bound(self, place: Place) -> float:
        """Returns half of the distance that the param has moved, plus what rounding it to its dtype can do."""
        end, norm = self._exact[place], _NORMS["in root mean square"]
        start = self._case.first_param(place.owner).astype(np.float64)
        is_finite, eps = np.isfinite(end), grid_of(self._case.tensors[place.owner].dtype).eps
        return norm((end - start)[is_finite]) / 2 + 16 * eps * norm(end[is_finite])

    def _label(self, place: Place) -> str:
        if place.owner == _REPORTS:
            return f"the report {place.name}"
        return f"{'the model' if place.owner == _MODEL else self._case.keys[place.owner]}'s {place.name}"

    @functools.cached_property
    def _given(self) -> list[list[dict[str, Array]]]:
        """Each step's arrays, with the values that the case's dtypes hold."""
        return [
            [
                {k: x if x.dtype.kind == "i" else x.astype(np.float64) for k, x in arrays.items()}
                for arrays in (self._case.draw(p, index, each.inputs) for p, each in enumerate(admitted))
            ]
            for index, admitted in zip(range(self._case.length), itertools.cycle(self._admitted))
        ]

    def _first_params(self) -> list[Array]:
        return [self._case.first_param(position).astype(np.float64) for position in range(len(self._case.tensors))]

    @functools.cached_property
    def _reference(self) -> Ending:
        driver = CoreDriver(self._spec, self._wide, self._first_params(), "numpy")
        for index, given in enumerate(self._given):
            driver.step(given, self._case.keywords(index))
        ending = self._ending(driver, {place: Codec(c.variable, "float64") for place, c in self._codecs.items()})
        return {place: ending[place].reshape(exact.shape) for place, exact in self._exact.items() if place in ending}

    @functools.cached_property
    def _exact(self) -> Ending:
        """The interpreter's run in float64.

        Bounds are measured from it, so a fault in NumPy's run cannot widen them.
        """
        return self._interpreted(self._wide_admitted, Perturbed(), {})

    def _disturbed_run(self, index: int) -> Ending:
        if index == len(self._disturbed):
            scalar_dtype = "float64" if self._case.has_float64 else "float32"
            arithmetic = Perturbed(
                random=np.random.default_rng(index), is_consistent=index % 2 == 1, scalar_dtype=scalar_dtype
            )
            self._disturbed.append(self._interpreted(self._admitted, arithmetic, self._codecs))
        return self._disturbed[index]

    def _interpreted(
        self, admitted: Sequence[list[Binding]], arithmetic: Perturbed, codecs: dict[Place, Codec]
    ) -> Ending:
        """Runs the rule in this arithmetic, and notes the codec of each variable that it stores."""
        count = np.array(float(self._case.earlier_steps))
        variables = [*({"param": param, STEP.name: count} for param in self._first_params()), {STEP.name: count}]
        ending = {Place(position, "param"): own["param"] for position, own in enumerate(variables[:-1])}
        reports: Mapping[str, Any] = {}
        for arrays, bindings in zip(self._given, itertools.cycle(admitted)):
            judged_tensors = [
                JudgedTensor(binding, dict(own), gradient(given), given)
                for binding, own, given in zip(bindings, variables[:-1], arrays, strict=True)
                if given
            ]
            oracle = Oracle(judged_tensors, dict(variables[_MODEL]), arithmetic)
            reports = oracle.reports
            if not (judged_tensors and oracle.applied.low.item()):
                continue
            for judged, tensor in zip(judged_tensors, oracle.tensors, strict=True):
                for variable, value in tensor.results().items():
                    owner = _MODEL if variable.level == Level.MODEL else judged.binding.known.index
                    codec = codec_of(judged.binding, variable)
                    array = arithmetic.stored(codec, value).low.reshape(judged.binding.shape_of(variable))
                    variables[owner][variable.name] = array
                    if variable.kind != "flag":
                        ending[Place(owner, variable.name)], codecs[Place(owner, variable.name)] = array, codec
        return ending | {Place(_REPORTS, name): value.low.reshape(()) for name, value in reports.items()}

    def _ending(self, driver: InterfaceDriver, codecs: Mapping[Place, Codec]) -> Ending:
        """Returns the values that the driver ended with, without the states that an adapter does not show."""
        variables = driver.variables()
        ending = {Place(owner, "param"): x["param"].astype(np.float64) for owner, x in enumerate(variables[:-1])}
        for place, codec in codecs.items():
            if place.name in variables[place.owner]:
                ending[place] = storage.values(codec, variables[place.owner])
        return ending | {Place(_REPORTS, k): to_numpy(x).astype(np.float64) for k, x in driver.reports.items()}


def _in_float64(case: Case) -> Case:
    wide = {"state_dtype": None, "master_weights": False, "matmul_dtype": "float64"}
    tensors = tuple(replace(tensor, dtype="float64", grad_dtype="float64") for tensor in case.tensors)
    return replace(case, tensors=tensors, settings={**case.settings, **wide}, group={**case.group, **wide})
