"""Runs commands side by side under a deadline, each in a process of its own, and keeps a record of each."""

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from scripts.gpu import ROOT

RESULTS = "{results}"  # in a command, stands for a JSON file that the job rewrites as it goes
_KEPT_CHARACTERS = 30_000  # from each end of a job's output
_POLL_SECONDS = 0.1
_SAVE_SECONDS = 2

Status = Literal["not started", "running", "passed", "failed", "skipped", "cut short"]
Verdict = tuple[Status, str]  # and the reason
Judge = Callable[[int, str], Verdict]  # of the exit status and the output


def by_exit_code(code: int, output: str) -> Verdict:
    return ("failed", f"exit status {code}") if code else ("passed", "")


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    needs: Sequence[str] = ()  # as `needs.missing_options` names them
    environment: Mapping[str, str] = field(default_factory=dict)
    most_seconds: float = math.inf
    is_alone: bool = False  # no other job may run beside it
    judge: Judge = by_exit_code


@dataclass
class Record:
    name: str
    command: str
    status: Status = "not started"
    reason: str = ""
    seconds: float = 0
    output: str = ""
    results: Any = None

    @staticmethod
    def of(job: Job, missing: Mapping[str, str]) -> "Record":
        lacking = [name for name in job.needs if name in missing]
        verdict: Verdict = ("skipped", f"needs {' and '.join(lacking)}") if lacking else ("not started", "")
        return Record(job.name, shlex.join(job.command), *verdict)


class _Process:
    def __init__(self, job: Job, record: Record, stem: Path) -> None:
        self.job, self.record, self._start = job, record, time.monotonic()
        self._log, self._results = stem.with_suffix(".log"), stem.with_suffix(".json")
        command = [word.replace(RESULTS, str(self._results)) for word in job.command]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **job.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # so that its own children can be stopped with it
            )
        record.status = "running"

    def has_ended(self) -> bool:
        """Stops it if it is over its limit."""
        if (code := self._process.poll()) is not None:
            self.stop("")
            self.record.status, self.record.reason = self.job.judge(code, self.record.output)
        elif time.monotonic() - self._start > self.job.most_seconds:
            self.stop(f"took more than {self.job.most_seconds:.0f} s")
        return self.record.status != "running"

    def stop(self, reason: str) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            self._process.wait(1)
        self.record.status, self.record.reason = "cut short", reason
        self.read()

    def read(self) -> None:
        output = self._log.read_text(encoding="utf-8", errors="replace")
        if len(output) > 2 * _KEPT_CHARACTERS:
            output = f"{output[:_KEPT_CHARACTERS]}\n[...]\n{output[-_KEPT_CHARACTERS:]}"
        self.record.output, self.record.seconds = output, round(time.monotonic() - self._start, 1)
        with contextlib.suppress(FileNotFoundError):
            self.record.results = json.loads(self._results.read_bytes())


def run_jobs(
    jobs: Sequence[tuple[Job, Record]],
    scratch: Path,
    width: int,
    seconds: float,
    save: Callable[[], None],
    on_end: Callable[[Record], None],
) -> None:
    """Starts them in order, `width` at a time. `save` is called every few seconds, and once more however this ends."""
    waiting = [(job, record) for job, record in jobs if record.status == "not started"]
    running: list[_Process] = []
    deadline, next_save = time.monotonic() + seconds, 0.0
    reason = "interrupted"

    def has_room_for(job: Job) -> bool:
        return not running or (len(running) < width and not job.is_alone and not running[0].job.is_alone)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and has_room_for(waiting[0][0]):
                running.append(_Process(*waiting.pop(0), scratch / str(len(waiting))))
            if time.monotonic() > next_save:
                for process in running:
                    process.read()
                save()
                next_save = time.monotonic() + _SAVE_SECONDS
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.has_ended()]:
                running.remove(process)
                on_end(process.record)
        reason = "the stage ran out of time"
    finally:
        for process in running:
            process.stop(reason)
        save()
    for process in running:
        on_end(process.record)
