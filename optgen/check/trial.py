"""Runs one case on one backend through the public `Optimizer`, checking each step from the state that it found."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from optgen.check import storage
from optgen.check.admission import Admitted, admit
from optgen.check.arrays import Placed, draw_ids, draw_values
from optgen.check.case import Case
from optgen.check.compare import Mismatch, Tally, require_unchanged, require_within
from optgen.check.intervals import Array, Interval
from optgen.check.oracle import Oracle, Subject, TensorOracle, codec_of
from optgen.check.rounding import Arithmetic, grid_of
from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.node import ROW_AXIS, Level, Operand
from optgen.ir.program import FLAG_SUFFIX, STEP
from optgen.language.spec import Spec
from optgen.optimizer import optimizer_class
from optgen.rows import Rows
from optgen.runtime.state import to_numpy

_IDS = "row ids"

Given = dict[str, Placed]  # one tensor's arrays for a step: "grad", its ids if sparse, and the inputs


def run_case(spec: Spec, backend: str, case: Case, tally: Tally) -> None:
    """Raises `Mismatch` at the first step that goes wrong."""
    with np.errstate(all="ignore"):
        trial = _Trial(spec, backend, case, tally)
        for index in range(len(case.steps)):
            try:
                trial.step(index)
            except Mismatch as mismatch:
                raise Mismatch(f"in step {index + 1}, {mismatch}") from None


class _Trial:
    def __init__(self, spec: Spec, backend: str, case: Case, tally: Tally) -> None:
        self._spec, self._case, self._tally = spec, case, tally
        self._on_gpu = backend == "cuda"
        self._arithmetic = Arithmetic.of(backend)
        self._params = [
            Placed(draw_values(t.values, t.shape, t.dtype, np.random.default_rng(t.seed)), t.layout, self._on_gpu)
            for t in case.tensors
        ]
        grouped = [key for key, tensor in zip(case.keys, case.tensors, strict=True) if tensor.grouped]
        self._optimizer = optimizer_class(spec)(
            self._by_key([param.array for param in self._params]),
            [{"params": grouped, **case.group}] if grouped else [],
            backend=backend,
            **case.settings,
        )
        for state in self._states():
            if case.earlier_steps and STEP.name in state:
                state[STEP.name] = np.array(float(case.earlier_steps))

    def step(self, index: int) -> None:
        keywords = self._case.steps[index]
        admitted = admit(self._spec, self._case, keywords, self._on_gpu)
        given = [self._draw(position, index, each) for position, each in enumerate(admitted)]
        memory_before, before = self._memory(given), self._variables()
        subjects = {p: _subject(p, admitted[p], before[p], arrays) for p, arrays in enumerate(given) if arrays}

        inputs = {
            name: self._by_key([arrays[name].array if arrays else None for arrays in given])
            for name in admitted[0].input_shapes
        }
        grads = self._by_key([_gradient({name: x.array for name, x in arrays.items()}) for arrays in given])
        updated = bool(to_numpy(self._optimizer.step(grads, **{**keywords, **inputs})))

        for what, memory in self._memory(given).items():
            require_unchanged(what, memory_before[what], memory)
        after = self._variables()
        oracle = Oracle(list(subjects.values()), before[-1], self._arithmetic)
        self._check_outcome(oracle, updated)
        stepped = dict(zip(subjects, oracle.tensors, strict=True)) if updated else {}
        for position, key in enumerate(self._case.keys):
            if position in stepped:
                self._check_update(key, stepped[position], before[position], after[position], after[-1])
            else:
                _require_kept(key, before[position].keys(), before[position], after[position])
        written = {o.name for tensor in stepped.values() for o in tensor.program.stores if o.level == Level.MODEL}
        _require_kept("the model", before[-1].keys() - written, before[-1], after[-1])
        self._tally.steps += 1

    def _draw(self, position: int, index: int, admitted: Admitted) -> Given:
        tensor, keywords = self._case.tensors[position], self._case.steps[index]
        if (kind := tensor.grads[index]) is None:
            return {}
        # Counted from the end, so that dropping earlier steps leaves the failing one its values.
        random = np.random.default_rng([tensor.seed, len(tensor.grads) - index])
        arrays, shape = {}, tensor.shape
        if tensor.id_dtype is not None:
            arrays[_IDS] = draw_ids(shape[0], tensor.id_dtype, tensor.seed, random)
            shape = arrays[_IDS].shape + shape[1:]
        arrays["grad"] = draw_values(kind, shape, tensor.grad_dtype, random)
        for name, shape in admitted.input_shapes.items():
            arrays[name] = draw_values(keywords[name], shape, tensor.grad_dtype, random)
        return {name: Placed(values, tensor.grad_layout, self._on_gpu) for name, values in arrays.items()}

    def _by_key(self, items: list[Any]) -> dict[str, Any]:
        return dict(zip(self._case.keys, items, strict=True))

    def _states(self) -> list[Any]:
        return [*self._optimizer.state.values(), self._optimizer.model_state]

    def _variables(self) -> list[dict[str, Array]]:
        """Copies of each tensor's param and state, and last of the model's state."""
        variables = [{name: to_numpy(array).copy() for name, array in state.items()} for state in self._states()]
        for arrays, param in zip(variables, self._params, strict=False):
            arrays["param"] = param.view(param.snapshot())
        return variables

    def _memory(self, given: list[Given]) -> dict[str, Array]:
        """All that no step may write."""
        memory = {}
        for key, param, arrays in zip(self._case.keys, self._params, given, strict=True):
            memory[f"the memory around {key}"] = param.surroundings(param.snapshot())
            memory |= {f"the buffer of {key}'s {name}": placed.snapshot() for name, placed in arrays.items()}
        return memory

    def _check_outcome(self, oracle: Oracle, updated: bool) -> None:
        if not (oracle.applied.holds(float(updated)) if oracle.tensors else not updated):
            raise Mismatch(f"step() returned {updated}, but should have returned {not updated}")
        found, reports = self._optimizer.reports, oracle.reports
        if missing := reports.keys() - found.keys():
            raise Mismatch(f"{', '.join(sorted(missing))} should have been reported")
        for name, value in reports.items():
            report = to_numpy(found[name])
            self._compare(name, value)
            require_within(f"the report {name}", report.astype(float), grid_of(report.dtype.name).outward(value))

    def _check_update(
        self, key: str, oracle: TensorOracle, before: storage.Arrays, after: storage.Arrays, model: storage.Arrays
    ) -> None:
        subject = oracle.subject
        context = {"param": before["param"], **subject.inputs}
        if not isinstance(subject.grad, Rows):
            context["grad"] = subject.grad
        context |= {name: x for name, x in before.items() if x.dtype.kind not in "iu"}
        untouched = set(before)
        # States first: the param is computed from them, so they are nearer to a fault.
        for variable, value in sorted(oracle.results().items(), key=lambda item: item[0].role == "param"):
            codec = codec_of(subject.binding, variable)
            owner, arrays = ("the model", model) if variable.level == Level.MODEL else (key, after)
            for operand in codec.operands:
                if operand.name not in arrays or arrays[operand.name].dtype != operand.dtype:
                    raise Mismatch(f"{owner} should have a {operand.dtype} array named {operand.name}")
            names = {operand.name for operand in codec.operands} if arrays is after else set()
            if oracle.rows is not None and variable.level & ROW_AXIS and _has_started(variable, before):
                _require_kept(key, names & untouched, before, after, oracle.rows)
            untouched -= names
            self._compare(variable.name, value)
            require_within(
                f"{owner}'s {variable.name}", storage.decode(codec, arrays), storage.stored(codec, value), **context
            )
        _require_kept(key, untouched, before, after)

    def _compare(self, name: str, value: Interval) -> None:
        self._tally.add(name, value, self._case.is_ordinary)


def _require_kept(
    owner: str, names: Iterable[str], before: storage.Arrays, after: storage.Arrays, rows: Array | None = None
) -> None:
    """Bit for bit, outside these rows. The runtime may convert a state for a variant that stores it otherwise."""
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


def _has_started(variable: Operand, arrays: storage.Arrays) -> bool:
    return bool(arrays.get(variable.name + FLAG_SUFFIX, True))


def _gradient(arrays: Mapping[str, Any]) -> Any:
    return Rows(arrays[_IDS], arrays["grad"]) if _IDS in arrays else arrays.get("grad")


def _subject(position: int, admitted: Admitted, variables: storage.Arrays, given: Given) -> Subject:
    arrays = {name: placed.view(placed.snapshot()) for name, placed in given.items()}
    inputs = {name: arrays[name] for name in admitted.input_shapes}
    return Subject(admitted.binding, position, admitted.numbers, variables, _gradient(arrays), inputs)
