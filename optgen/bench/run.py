"""Times the contenders of a case in turns, so that a noisy machine treats them all alike, and takes medians."""

from __future__ import annotations

import contextlib
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from optgen.bench.case import BenchCase, Contender, Stepper, make_case
from optgen.bench.cold import cold_first_step_ms, memory_beyond_state
from optgen.bench.contenders import Lineup, contenders_of, shared_arrays
from optgen.bench.devices import Device
from optgen.bench.results import Measurement, Timing
from optgen.bench.workloads import Workload
from optgen.errors import BackendError, Error
from optgen.language.resolve import load_spec

_TURN_SECONDS = 0.05
_NO_ROOM = "does not fit in memory"

Progress = Callable[[str], None]


@dataclass
class _Entrant:
    timing: Timing
    step: Stepper
    calls: int  # in one turn
    steps_per_call: int = 1
    samples: list[float] = field(default_factory=list)


class Bench:
    def __init__(self, device: Device, lineup: Lineup, rounds: int, cold: bool) -> None:
        lineup.check(device)
        self._device, self._lineup, self._rounds, self._cold = device, lineup, rounds, cold
        self._copy = self._enter(Contender("copy", "reference", device.copier), Timing("copy", "reference"))

    def run(
        self, source: str, name: str, workload: Workload, dtype: str, settings: Mapping[str, Any], progress: Progress
    ) -> Measurement:
        """Times one case. If the rule refuses it or it is too large, it comes back as skipped."""
        result = Measurement(load_spec(source).name, name, dtype, settings)
        try:
            case = make_case(source, workload, dtype, settings)
        except Error as error:
            result.skipped = _first_line(error)
            return result
        result.tensors, result.elements = len(case.workload.shapes), case.workload.elements
        result.param_bytes, result.state_bytes = case.param_bytes, case.state_bytes
        result.moved_bytes, result.has_products = case.moved_bytes, case.has_products
        if not self._fits(case.array_bytes + case.state_bytes):
            result.skipped = _NO_ROOM
            return result
        self._copy.samples.clear()
        self._time_all(case, result, progress)
        result.compare(2 * self._device.copy_size / statistics.median(self._copy.samples))
        if self._cold and self._fits(case.array_bytes + case.state_bytes):
            self._start_cold(case, result, progress)
        return result

    def _start_cold(self, case: BenchCase, result: Measurement, progress: Progress) -> None:
        for timing in result.timings:
            if timing.ms is not None and timing.role != "reference" and not timing.is_replay:
                progress(f"{result.label}: cold start of {timing.name}")
                timing.cold_first_step_ms = cold_first_step_ms(case, self._device.name, self._lineup, timing.name)
        result.bytes_beyond_state = memory_beyond_state(case, self._device)

    def _time_all(self, case: BenchCase, result: Measurement, progress: Progress) -> None:
        """Times the contenders in heats, each with as many as fit in memory together."""
        shared = shared_arrays(case, self._device)
        heat: list[_Entrant] = []
        for contender in contenders_of(case, self._device, self._lineup, shared):
            timing = Timing(contender.name, contender.role, contender.is_replay)
            result.timings.append(timing)
            needed = _bytes_needed(case, contender)
            if heat and not self._fits(needed):
                self._race(heat, result.label, progress)
                heat.clear()
            # A GPU says when it is full, and JAX may have room in a pool of its own; a full host kills the process.
            if self._device.name == "cpu" and not heat and not self._fits(needed):
                timing.skipped = _NO_ROOM
                continue
            progress(f"{result.label}: preparing {contender.name}")
            with _skipping(timing):
                heat.append(self._enter(contender, timing, case.period))
        self._race(heat, result.label, progress)

    def _fits(self, size: float) -> bool:
        return size < 0.9 * self._device.free_bytes()

    def _enter(self, contender: Contender, timing: Timing, period: int = 1) -> _Entrant:
        step, timing.first_step_ms = contender.start(self._device.synchronize)
        seconds = self._seconds(step, 1)
        if seconds < _TURN_SECONDS:
            seconds = self._seconds(step, 2)
        calls = max(self._device.fewest_steps // contender.steps_per_call, round(_TURN_SECONDS / seconds), 1)
        if period > 1:
            self._seconds(step, period)  # The first refresh may have to compile.
            calls += -calls % period
        return _Entrant(timing, step, calls, contender.steps_per_call)

    def _race(self, heat: list[_Entrant], label: str, progress: Progress) -> None:
        for index in range(self._rounds):
            progress(f"{label}: round {index + 1} of {self._rounds}")
            for entrant in (self._copy, *heat):
                if entrant.timing.skipped is None:
                    with _skipping(entrant.timing):
                        entrant.samples.append(self._seconds(entrant.step, entrant.calls) / entrant.steps_per_call)
        for entrant in heat:
            if entrant.timing.skipped is None:
                entrant.timing.ms = 1e3 * statistics.median(entrant.samples)

    def _seconds(self, step: Stepper, calls: int) -> float:
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        self._device.synchronize()
        return (time.perf_counter() - start) / calls


def _bytes_needed(case: BenchCase, contender: Contender) -> float:
    """Peers are allowed two full-size states and as many temporaries, whatever the rule needs here."""
    if contender.role == "reference":
        return 0
    arrays = case.array_bytes if contender.has_own_arrays else 0
    temporaries = 0 if contender.is_in_place else 2 * (case.array_bytes - case.param_bytes)
    state = case.state_bytes if contender.role == "optgen" else max(case.state_bytes, 2 * case.param_bytes)
    return arrays + state + temporaries


@contextlib.contextmanager
def _skipping(timing: Timing) -> Iterator[None]:
    """Records why a contender failed. For optgen that is only a refusal or a lack of memory: the rest are bugs."""
    try:
        yield
    except Exception as error:
        is_full = isinstance(error, MemoryError) or bool(re.search("out.of.memory", str(error), re.IGNORECASE))
        is_refusal = isinstance(error, Error) and not isinstance(error, BackendError)
        if not (is_full or is_refusal or timing.role == "peer"):
            raise
        timing.skipped = _NO_ROOM if is_full else _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
