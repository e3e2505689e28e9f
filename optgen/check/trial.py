"""Runs one case on one backend or adapter. Each of a backend's first steps is checked from the state before it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from optgen.check import storage
from optgen.check.admission import admit
from optgen.check.arithmetic import Arithmetic
from optgen.check.arrays import Placed
from optgen.check.case import Case
from optgen.check.compare import Mismatch, Tally, require_unbiased, require_unchanged, require_within
from optgen.check.drivers import ADAPTERS, CoreDriver, InterfaceDriver, gradient
from optgen.check.intervals import ANYTHING, Array, Interval, grid_of, where
from optgen.check.oracle import JudgedTensor, Oracle, TensorOracle, codec_of
from optgen.check.reference import reference_for
from optgen.check.witness import WITNESS_PREFIX, require_sound, testimony, witnessed, witnesses
from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.node import ROW_AXIS, Level
from optgen.ir.program import FLAG_SUFFIX, Access
from optgen.language.spec import Spec
from optgen.plan.binding import Binding
from optgen.rows import Sparse
from optgen.runtime.libraries import to_numpy


def run_case(spec: Spec, backend: str, case: Case, tally: Tally) -> None:
    """Raises `Mismatch` at the first step that goes wrong, or at the end of a run that has strayed."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the pattern .* matches no")  # Patterns and names are drawn apart.
        # The oracle reads state as the core interface lays it out, so an adapter is judged by its whole run alone.
        checked_steps = 0 if backend in ADAPTERS else len(case.steps)
        programs = (each.lowered.program for step in case.steps for each in admit(spec, case, step))
        if checked_steps and any(map(witnesses, programs)):
            # Every step is checked, since few may decompose. The whole run is then made by the rule as it is written.
            _Trial(witnessed(spec), backend, case, tally).run(case.length)
            if not case.is_ordinary:
                return
            checked_steps = 0
        trial = _Trial(spec, backend, case, tally)
        trial.run(checked_steps)
        if case.is_ordinary:
            tally.add_run(reference_for(spec, case, backend == "cuda").require_near(trial.driver))


class _Trial:
    def __init__(self, spec: Spec, backend: str, case: Case, tally: Tally) -> None:
        self._spec, self._case, self._tally = spec, case, tally
        self._on_gpu = backend == "cuda"
        self._arithmetic = Arithmetic.of(backend)
        self._admitted = [admit(spec, case, keywords, self._on_gpu) for keywords in case.steps]
        self._params = [Placed(case.first_param(p), t.layout, self._on_gpu) for p, t in enumerate(case.tensors)]
        driver = ADAPTERS.get(backend) or functools.partial(CoreDriver, backend=backend)
        self.driver: InterfaceDriver = driver(spec, case, [param.array for param in self._params])

    def run(self, checked_steps: int) -> None:
        for index in range(self._case.length):
            try:
                self._step(index, index < checked_steps)
            except Mismatch as mismatch:
                raise Mismatch(f"in step {index + 1}, {mismatch}") from None

    def _step(self, index: int, is_checked: bool) -> None:
        admitted = self._admitted[index % len(self._admitted)]
        given = [self._draw(position, index, each) for position, each in enumerate(admitted)]
        arrays = [{name: placed.array for name, placed in each.items()} for each in given]
        if not is_checked:
            self.driver.step(arrays, self._case.keywords(index))
            return
        memory_before, before = self._memory(given), self.driver.variables()
        judged_tensors = {p: _judged(admitted[p], before[p], each) for p, each in enumerate(given) if each}
        updated = bool(to_numpy(self.driver.step(arrays, self._case.keywords(index))))

        for what, memory in self._memory(given).items():
            require_unchanged(what, memory_before[what], memory)
        after = self.driver.variables()
        for position, judged in judged_tensors.items() if updated else ():
            judged_tensors[position] = replace(judged, shown=testimony(judged.binding.lowered.program, after[position]))
        oracle = Oracle(list(judged_tensors.values()), before[-1], self._arithmetic)
        self._check_outcome(oracle, updated)
        stepped = dict(zip(judged_tensors, oracle.tensors, strict=True)) if updated else {}
        for position, key in enumerate(self._case.keys):
            if position in stepped:
                require_sound(key, stepped[position], after[position])
                self._check_update(key, stepped[position], before[position], after[position], after[-1])
            else:
                _require_kept(key, before[position].keys(), before[position], after[position])
        written = {o.name for tensor in stepped.values() for o in tensor.program.stores if o.level == Level.MODEL}
        _require_kept("the model", before[-1].keys() - written, before[-1], after[-1])
        if updated and self._case.is_ordinary and any(each.program.access is Access.LAZY for each in admitted):
            unlazy = admit(self._spec, self._case, self._case.keywords(index), self._on_gpu, may_turn_lazy=False)
            if any(a.program.access is not b.program.access for a, b in zip(admitted, unlazy, strict=True)):
                every_row = [replace(judged, binding=unlazy[p]) for p, judged in judged_tensors.items()]
                for p, tensor in zip(
                    judged_tensors, Oracle(every_row, before[-1], self._arithmetic).tensors, strict=True
                ):
                    _check_laziness(self._case.keys[p], tensor, after[p])
        self._tally.steps += 1

    def _draw(self, position: int, index: int, binding: Binding) -> dict[str, Placed]:
        layout = self._case.tensors[position].grad_layout
        arrays = self._case.draw(position, index, binding.inputs)
        return {name: Placed(values, layout, self._on_gpu) for name, values in arrays.items()}

    def _memory(self, given: list[dict[str, Placed]]) -> dict[str, Array]:
        """Copies all the memory that no step may write."""
        memory = {}
        for key, param, arrays in zip(self._case.keys, self._params, given, strict=True):
            memory[f"the memory around {key}"] = param.surroundings(param.snapshot())
            memory |= {f"the buffer of {key}'s {name}": placed.snapshot() for name, placed in arrays.items()}
        return memory

    def _check_outcome(self, oracle: Oracle, updated: bool) -> None:
        if not (oracle.applied.holds(float(updated)) if oracle.tensors else not updated):
            raise Mismatch(f"step() returned {updated}, but should have returned {not updated}")
        found, reports = self.driver.reports, oracle.reports
        if missing := reports.keys() - found.keys():
            raise Mismatch(f"{', '.join(sorted(missing))} should have been reported")
        for name, value in reports.items():
            report = to_numpy(found[name])
            if any(name in tensor.program.reports for tensor in oracle.tensors):  # a tensor's own are too many to list
                self._compare(name, value)
            require_within(f"the report {name}", report.astype(float), grid_of(report.dtype.name).outward(value))

    def _check_update(
        self, key: str, oracle: TensorOracle, before: storage.Arrays, after: storage.Arrays, model: storage.Arrays
    ) -> None:
        judged = oracle.judged
        context = {"param": before["param"], **judged.inputs}
        if not isinstance(judged.grad, Sparse):
            context["grad"] = judged.grad
        context |= {name: x for name, x in before.items() if x.dtype.kind not in "iu"}
        untouched = set(before)
        # States first: the param is computed from them, so they are nearer to a fault.
        for variable, value in sorted(oracle.results().items(), key=lambda item: item[0].role == "param"):
            codec = codec_of(judged.binding, variable)
            owner, arrays = ("the model", model) if variable.level == Level.MODEL else (key, after)
            for operand in codec.operands:
                if operand.name not in arrays or arrays[operand.name].dtype != operand.dtype:
                    raise Mismatch(f"{owner} should have a {operand.dtype} array named {operand.name}")
            names = {operand.name for operand in codec.operands} if arrays is after else set()
            is_lazy = oracle.rows is not None and variable not in judged.binding.lowered.every_row
            has_started = before.get(variable.name + FLAG_SUFFIX, True)
            if is_lazy and variable.level & ROW_AXIS and has_started:
                _require_kept(key, names & untouched, before, after, oracle.rows)
            untouched -= names
            self._compare(variable.name, value)
            what = f"{owner}'s {variable.name}"
            found, allowed = storage.decode(codec, arrays), storage.stored(codec, value)
            require_within(what, found, allowed, **context)
            if codec.needs_noise:
                require_unbiased(what, found, value, allowed)
        _require_kept(key, untouched, before, after)

    def _compare(self, name: str, value: Interval) -> None:
        if not name.startswith(WITNESS_PREFIX):
            self._tally.add(name, value, self._case.is_ordinary)


def _check_laziness(key: str, oracle: TensorOracle, after: storage.Arrays) -> None:
    """Raises unless a step that turned lazy unasked gave what updating every row does, where that is not NaN."""
    for variable, value in oracle.results().items():
        if variable.level & ROW_AXIS:
            codec = codec_of(oracle.judged.binding, variable)
            allowed = storage.stored(codec, value)
            allowed = where(allowed.nan, ANYTHING, allowed)
            require_within(f"with lazy rows, {key}'s {variable.name}", storage.decode(codec, after), allowed)


def _require_kept(
    owner: str, names: Iterable[str], before: storage.Arrays, after: storage.Arrays, rows: Array | None = None
) -> None:
    """Raises if an array changed outside these rows, unless the runtime converted it to another format."""
    for name in sorted(names):
        variable = name.removesuffix(SCALE_SUFFIX)
        if variable in before and variable in after and before[variable].dtype != after[variable].dtype:
            continue
        if name not in after:
            raise Mismatch(f"{owner} has lost its {name}")
        kept = np.ones(before[name].shape, bool)
        if rows is not None:
            kept[rows] = False
        require_unchanged(f"{owner}'s {name}", before[name], after[name], kept)


def _judged(binding: Binding, variables: storage.Arrays, given: dict[str, Placed]) -> JudgedTensor:
    arrays = {name: placed.view(placed.snapshot()) for name, placed in given.items()}
    return JudgedTensor(binding, variables, gradient(arrays), {name: arrays[name] for name in binding.inputs})
