"""Runs stages, keeps a report of each up to date on disk, and ends with a short summary."""

import dataclasses
import json
import os
import platform
import re
import signal
import sys
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optgen.errors import BackendError
from optgen.files import write_atomically
from optgen.runtime.native.cuda_driver import driver
from optgen.runtime.toolchain import load_nvrtc, require_cxx
from scripts.figures.rows import untimed
from scripts.gpu import ROOT, needs
from scripts.gpu.benchmarks import BENCHMARKS
from scripts.gpu.jobs import Record, run_jobs
from scripts.gpu.stages import jobs_of
from scripts.gpu.tables import read_reports, tally, targets_table

_BYTES_PER_PROCESS = 3 * 2**30  # of GPU memory: a context, the libraries' code, and a test's arrays
_MOST_PROCESSES = 16
_NOTED_PACKAGES = re.compile(
    r"numpy|torch|jax|optax|cupy.*|pycuda|cuda-bindings|timm|flashoptim|pytorch.optimizer|heavyball"
)
_SHOWN_LINES, _SHOWN_FAILURES = 25, 20


def describe_machine() -> dict[str, Any]:
    """Raises if optgen cannot use the first GPU."""
    cuda = driver()
    device = cuda.cuDeviceGet(0)
    version = cuda.cuDriverGetVersion()
    return {
        "gpu": cuda.cuDeviceGetName(256, device).partition(b"\0")[0].decode(),
        "architecture": cuda.architecture(cuda.capability(device)),
        "memory": int(cuda.cuDeviceTotalMem(device)),
        "cores": len(os.sched_getaffinity(0)),
        "versions": {
            "CUDA driver": f"{version // 1000}.{version % 1000 // 10}",
            "NVRTC": "{}.{}".format(*load_nvrtc()[1]),
            "Python": platform.python_version(),
            **{name: version for name, version in sorted(needs.versions().items()) if _NOTED_PACKAGES.fullmatch(name)},
        },
    }


def run_stages(stages: Sequence[str], folder: Path, seconds: float, missing: Mapping[str, str]) -> int:
    """Gives the exit status: 0 if each stage ran something, and nothing failed or was cut short."""
    try:
        machine = describe_machine()
        require_cxx()
    except BackendError as error:
        sys.exit(f"error: {error}")
    print(machine["gpu"], *(f"{name} {version}" for name, version in machine["versions"].items()), sep=", ", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONUNBUFFERED"] = "1"  # or a job that is stopped would lose the end of its output
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX's first process would take most of the GPU
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    done: dict[str, list[Record]] = {}
    try:
        for stage in stages:
            _run_stage(stage, done.setdefault(stage, []), machine, folder, seconds, missing)
            statuses = {record.status for record in done[stage]}
            if stage == "smoke" and "failed" in statuses and "passed" not in statuses:
                print("No smoke test passed, so the other stages are left out. Name them to run them anyway.")
                break
    except KeyboardInterrupt:
        print("Interrupted.")
    _print_summary(done, folder, missing)
    is_green = list(done) == list(dict.fromkeys(stages)) and all(map(_is_green, done.values()))
    return 0 if is_green else 1


def _run_stage(
    stage: str, records: list[Record], machine: dict[str, Any], folder: Path, seconds: float, missing: Mapping[str, str]
) -> None:
    width = max(1, min(machine["cores"], machine["memory"] // _BYTES_PER_PROCESS, _MOST_PROCESSES))
    jobs = jobs_of(stage, width)
    records[:] = [Record.of(job, missing) for job in jobs]

    def save() -> None:
        report = {"machine": machine, "missing": missing, "jobs": list(map(dataclasses.asdict, records))}
        text = json.dumps(report, indent=1) + "\n"
        write_atomically(folder / f"{stage}.json", lambda path: path.write_text(text, encoding="utf-8"))

    def on_end(record: Record) -> None:
        print(f"{stage}: {_headline(record)}, after {record.seconds:.0f} s", flush=True)
        if record.status in ("failed", "cut short"):
            print(textwrap.indent("\n".join(record.output.splitlines()[-_SHOWN_LINES:]), "    "), flush=True)

    with tempfile.TemporaryDirectory(prefix="optgen-") as scratch:
        run_jobs(list(zip(jobs, records, strict=True)), Path(scratch), width, seconds, save, on_end)


def _is_green(records: Sequence[Record]) -> bool:
    return {record.status for record in records} - {"skipped"} == {"passed"}


def _headline(record: Record) -> str:
    return f"{record.name}: {record.status}" + (f" ({record.reason})" if record.reason else "")


def _print_summary(done: Mapping[str, Sequence[Record]], folder: Path, missing: Mapping[str, str]) -> None:
    if "targets" in done:
        print(f"\n{targets_table(read_reports([folder]))}")
    print()
    for stage, records in done.items():
        print(f"{stage}: {tally(stage, list(map(dataclasses.asdict, records)))}")
        faults = [_headline(record) for record in records if record.status in ("failed", "cut short")]
        if stage == "tests":
            tests = {name: result for record in records for name, result in (record.results or {}).items()}
            faults += [name for name, result in tests.items() if result["status"] == "failed"]
        if stage in BENCHMARKS:
            faults += [note for record in records if record.results for note in untimed(record.results)]
        faults += dict.fromkeys(f"skipped: {record.reason}" for record in records if record.status == "skipped")
        for fault in faults[:_SHOWN_FAILURES]:
            print(f"    {fault}")
    if missing:
        print(f"missing: {', '.join(missing)}")
    print(f"The reports are in {folder}.")
