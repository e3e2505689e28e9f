"""Runs cases on backends, shrinks the first failure on each, and reports what it found."""

from __future__ import annotations

import importlib.util
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from optgen.check.admission import kernels
from optgen.check.arrays import Placed, gpu_library
from optgen.check.case import Case, decode, encode
from optgen.check.cases import draw_cases
from optgen.check.compare import Mismatch, Tally
from optgen.check.drivers import ADAPTERS
from optgen.check.shrink import shrink
from optgen.check.trial import run_case
from optgen.errors import BackendError, Error, SettingError
from optgen.language.diagnostics import counted
from optgen.language.spec import Spec
from optgen.runtime.groups import has_schedule
from optgen.runtime.libraries import library_of
from optgen.runtime.runner import BACKENDS, create_backend
from optgen.runtime.toolchain import require_cxx

DEFAULT_EXAMPLES = 40

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Result:
    """The outcome of a check on one backend."""

    backend: str
    status: Literal["passed", "failed", "unavailable"]
    text: str  # what was checked, the failure, or why the backend cannot run
    case: str | None = None  # of a failure: the shrunk case, for `replay`

    @property
    def label(self) -> str:
        return "cuda (emulated)" if self.backend == "emulated" else self.backend

    def __str__(self) -> str:
        return f"{self.label}: {self.status}: {self.text}"


@dataclass(frozen=True)
class Report:
    """The outcomes of checking one spec."""

    name: str  # the spec's
    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Says whether some backend ran, and none failed."""
        statuses = {result.status for result in self.results}
        return "passed" in statuses and "failed" not in statuses

    def __str__(self) -> str:
        return "\n".join(f"{self.name} on {result}" for result in self.results)


def check_spec(
    spec: Spec,
    backends: Sequence[str] | None = None,
    examples: int = DEFAULT_EXAMPLES,
    seed: int = 0,
    settings: Mapping[str, Any] = {},
    progress: Progress | None = None,
) -> Report:
    """Runs the same `examples` cases on each backend: by default all four, with "emulated" for "cuda" without a GPU.

    "torch" and "optax" name the adapters, which take the ordinary cases, as far as they can express them.
    `settings` hold in every case; the rest are drawn. Raises if the rule refuses them, or accepts no tensor.
    """
    if not isinstance(examples, int) or examples < 1:
        raise SettingError(f"`examples` must be a positive integer, not {examples!r}")
    if not isinstance(seed, int) or seed < 0:
        raise SettingError(f"`seed` must be an integer from 0, not {seed!r}")
    if "backend" in settings:
        raise SettingError("a check chooses the backend itself: name it in `backends`, not in the settings")
    if scheduled := [name for name, value in settings.items() if has_schedule(value)]:
        raise SettingError(f"a check takes plain values, and `{scheduled[0]}` is a schedule")
    names = dict.fromkeys(map(_stand_in, ("numpy", "cpu", "cuda", "xla") if backends is None else backends))
    progress = progress or (lambda _: None)
    progress(f"{spec.name}: drawing {examples} cases")
    cases = draw_cases(spec, examples, seed, settings)
    return Report(spec.name, tuple(check_cases(spec, backend, cases, progress) for backend in names))


def replay(spec: Spec, case: str) -> Report:
    """Runs one case again, from the text in a failed `Result`."""
    backend, decoded = decode(case)
    backend = _stand_in(backend)
    decoded = _fitted(backend, decoded)
    kernels(spec, decoded)
    if backend in ADAPTERS and not decoded.is_ordinary:
        raise SettingError("an adapter is checked on ordinary values only")
    if reason := _unavailable(backend):
        return Report(spec.name, (Result(backend, "unavailable", reason),))
    tally = Tally()
    failure = _failure(spec, backend, decoded, tally)
    return Report(spec.name, (_failed(backend, decoded, failure) if failure else _passed(backend, 1, tally),))


def check_cases(spec: Spec, backend: str, cases: Sequence[Case], progress: Progress) -> Result:
    if reason := _unavailable(backend):
        return Result(backend, "unavailable", reason)
    if backend in ADAPTERS:
        fitted = (_fitted(backend, case) for case in cases if case.is_ordinary)
        cases = [case for case in fitted if _is_accepted(spec, case)]
        if not cases:
            return Result(backend, "unavailable", "the adapter can express none of the cases that were drawn")
    tally = Tally()
    for index, case in enumerate(cases):
        progress(f"{spec.name} on {backend}: case {index + 1} of {len(cases)}")
        failure = _failure(spec, backend, case, tally)
        if isinstance(failure, SettingError):  # the rule accepts the case, so it is this backend that cannot run it
            return Result(backend, "unavailable", str(failure))
        if failure:
            progress(f"{spec.name} on {backend}: shrinking a failure")
            return _shrunk(spec, backend, case, failure)
    complaint = tally.complaint()
    return Result(backend, "failed", complaint) if complaint else _passed(backend, len(cases), tally)


def _stand_in(backend: str) -> str:
    """Checks a backend's name, and replaces "cuda" with "emulated" where there is no GPU."""
    if backend not in (names := [*BACKENDS, *ADAPTERS]):
        raise SettingError(f"a backend must be one of {', '.join(map(repr, names))}, not {backend!r}")
    if backend == "cuda":
        try:
            gpu_library()
        except BackendError:
            return "emulated"
    return backend


def _unavailable(backend: str) -> str | None:
    if backend in ADAPTERS:
        return None if importlib.util.find_spec(backend) else f"{backend} is not installed"
    like = Placed(np.zeros(1, np.float32), "contiguous", backend == "cuda").array
    library = library_of(like)
    assert library is not None
    try:
        if backend in ("cpu", "emulated"):
            require_cxx()
        create_backend(backend, library, like)
    except BackendError as error:
        return str(error)
    return None


def _fitted(backend: str, case: Case) -> Case:
    return ADAPTERS[backend].fitted(case) if backend in ADAPTERS else case


def _is_accepted(spec: Spec, case: Case) -> bool:
    try:
        kernels(spec, case)
    except Error:
        return False
    return True


def _failure(spec: Spec, backend: str, case: Case, tally: Tally) -> Exception | None:
    try:
        run_case(spec, backend, case, tally)
    except Exception as error:  # the case is one that the rule accepts, so whatever is raised is a finding
        return error
    return None


def _shrunk(spec: Spec, backend: str, case: Case, failure: Exception) -> Result:
    failures = [failure]

    def fails(candidate: Case) -> bool:
        if not _is_accepted(spec, candidate) or _fitted(backend, candidate) != candidate:
            return False
        found = _failure(spec, backend, candidate, Tally())
        if found is None or type(found) is not type(failure):
            return False
        failures.append(found)
        return True

    return _failed(backend, shrink(case, fails), failures[-1])


def _failed(backend: str, case: Case, failure: Exception) -> Result:
    is_worded = isinstance(failure, Mismatch | Error)
    text = str(failure) if is_worded else "".join(traceback.format_exception(failure, limit=-4)).rstrip()
    encoded = encode(backend, case)
    return Result(backend, "failed", f"{text}\n  to replay: {encoded}", encoded)


def _passed(backend: str, cases: int, tally: Tally) -> Result:
    return Result(backend, "passed", f"{counted(cases, 'case')}: {tally.summary()}")
