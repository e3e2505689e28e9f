"""Turns the stages' reports into Markdown."""

import collections
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts.gpu import STAGES
from scripts.gpu.benchmarks import BENCHMARKS, TARGETS, Benchmark, Target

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


def untimed(report: Mapping[str, Any]) -> Iterator[str]:
    """Why each case or contender of a benchmark has no time."""
    for result in report["results"]:
        for each in (result, *result["timings"]):
            if each["skipped"]:
                yield f"{each.get('name', result['spec'])} was not timed on {result['workload']}: {each['skipped']}"


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns whose cells are all empty are left out."""
    used = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(line[index] for index in used)} |" for line in lines)


def _ms(result: Result, name: str | None) -> float | None:
    return next((timing["ms"] for timing in result["timings"] if timing["name"] == name), None)


def _format_ms(ms: float | None) -> str:
    return "" if ms is None else f"{ms:,.0f}" if ms >= 99.95 else f"{ms:#.3g}"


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


def _case_rows(result: Result) -> Iterator[list[str]]:
    """One for plain steps, and one for replayed graphs if there are any."""
    for timing in result["timings"]:
        if timing["name"].startswith(_STEP):
            suffix = timing["name"].removeprefix(_STEP)
            peer, cold, extra = timing["best_peer"], timing["cold_first_step_ms"], result["bytes_beyond_state"]
            has_floor = timing["times_floor"] and not result["has_products"]
            yield [
                _label(result["spec"], result["dtype"]) + suffix,
                result["workload"],
                _format_ms(timing["ms"]) or timing["skipped"],
                *(_format_ms(_ms(result, adapter + suffix)) for adapter in _ADAPTERS),
                f"{_format_ms(_ms(result, peer))}, {peer.removesuffix(suffix)}" if peer else "",
                _format_ratio(timing["speedup"], is_share=False),
                f"{1 / timing['times_floor']:.0%}" if has_floor else "",
                "" if cold is None else f"{cold / 1000:.2f} s",
                "" if extra is None else f"{extra / 1e6:.1f} MB",
            ]


def benchmark_section(reports: Reports, benchmark: Benchmark) -> str | None:
    rows = [row for result in bench_report(reports, benchmark.title)["results"] for row in _case_rows(result)]
    headers = ["Rule", "Workload", "`opt.step`", "`optgen.torch`", "`optgen.optax`", "Fastest peer", "Speedup"]
    headers += ["Of copy speed", "To the first step, with an empty cache", "Memory beyond the state"]
    command = f"```sh\noptgen bench {benchmark.arguments}\n```"
    return f"### {benchmark.title}\n\n{command}\n\n{table(headers, rows)}" if rows else None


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
