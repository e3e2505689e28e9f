"""Reads the stages' reports, and makes the tables of the targets and of the checks."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts.figures.tables import table
from scripts.gpu import STAGES
from scripts.gpu.benchmarks import BENCHMARKS, TARGETS, Target

Reports = Mapping[str, Any]  # by stage
Result = Mapping[str, Any]  # one case of `optgen bench --json`

_STEP = "opt.step (cuda)"
_ADAPTERS = ("optgen.torch (cuda)", "optgen.optax")


def read_reports(folders: Iterable[Path]) -> Reports:
    """Where two folders hold the same stage, the later one counts."""
    paths = [folder / f"{stage}.json" for folder in folders for stage in STAGES]
    return {path.stem: json.loads(path.read_bytes()) for path in paths if path.exists()}


def bench_report(reports: Reports, title: str) -> Any:
    """What `optgen bench --json` wrote for one benchmark, as far as it got."""
    jobs = [job for stage in BENCHMARKS if stage in reports for job in reports[stage]["jobs"]]
    return next((job["results"] for job in jobs if job["name"] == title and job["results"]), {"results": []})


def _ms(result: Result, name: str | None) -> float | None:
    return next((timing["ms"] for timing in result["timings"] if timing["name"] == name), None)


def _format_ratio(ratio: float | None, is_share: bool) -> str:
    return "" if ratio is None else f"{ratio:.1%}" if is_share else f"{ratio:.2f}x"


def _label(name: str, dtype: str) -> str:
    return name if dtype == "float32" else f"{name}, {dtype}"


def measured(reports: Reports, target: Target, contender: str = _STEP) -> float | None:
    """The share of a copy's bandwidth, or the speedup over the target's own peer."""
    for result in bench_report(reports, target.benchmark)["results"]:
        if (result["workload"], result["dtype"]) == (target.workload, target.dtype):
            ours, other = _ms(result, contender), _ms(result, target.peer) if target.peer else result["floor_ms"]
            return other / ours if ours and other else None
    return None


def targets_table(reports: Reports) -> str:
    rows = []
    for target in TARGETS:
        ratio, is_share = measured(reports, target), target.peer is None
        adapter = next(filter(None, (measured(reports, target, name) for name in _ADAPTERS)), None)
        rows.append(
            [
                _label(target.benchmark, target.dtype),
                target.workload,
                f"{target.least:.0%} of copy speed" if is_share else f"{target.least:g}x {target.peer}",
                _format_ratio(ratio, is_share),
                _format_ratio(adapter, is_share),
                "not measured" if ratio is None else "met" if ratio >= target.least else "missed",
            ]
        )
    counts = collections.Counter(row[-1] for row in rows)
    verdicts = ", ".join(f"{counts[each]} {each}" for each in ("met", "missed", "not measured") if counts[each])
    headers = ["Step", "Workload", "Target", "`opt.step`", "Its adapter", "Verdict"]
    return f"{table(headers, rows)}\n\nOf {len(rows)} targets: {verdicts}."


def checks_table(reports: Reports) -> str | None:
    rows = []
    for stage, what in (("smoke", "Smoke tests"), ("tests", "Tests"), ("sanitize", "compute-sanitizer's runs")):
        if stage in reports:
            rows.append([what, tally(stage, reports[stage]["jobs"])])
    return table(["Check", "Result"], rows) if rows else None


def tally(stage: str, jobs: Sequence[Mapping[str, Any]]) -> str:
    """Counts the jobs of each status. In the stage of tests it counts those, and any job that did not finish."""
    statuses = [job["status"] for job in jobs]
    if stage == "tests":
        statuses = [result["status"] for job in jobs for result in (job["results"] or {}).values()]
        unexplained = {job["status"] for job in jobs} - {"passed", *{"failed"} & set(statuses)}
        statuses += [f"run {job['status']}" for job in jobs if job["status"] in unexplained]
    return ", ".join(f"{count} {status}" for status, count in collections.Counter(statuses).items())
