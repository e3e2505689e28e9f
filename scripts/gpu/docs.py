"""Writes the reports of `make gpu` into the manual, and says which targets are met.

python -m scripts.gpu.docs FOLDER...
"""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from scripts.gpu import DEFAULT_FOLDER, ROOT
from scripts.gpu.benchmarks import BENCHMARKS
from scripts.gpu.tables import Reports, bench_report, benchmark_section, checks_table, read_reports, targets_table

PAGE = ROOT / "docs" / "benchmarks.md"
CHART = "images/gpu_speed.png"
START, END = "<!-- `make gpu-docs` writes from here -->\n", "<!-- to here. -->\n"


def section(reports: Reports, has_chart: bool) -> str:
    machine = reports["targets"]["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        textwrap.fill(f"The machine has one {machine['gpu']} and {machine['cores']} CPU cores, with {versions}.", 120),
        checks_table(reports),
        f"![Speedups over the fastest peer on one {machine['gpu']}]({CHART})" if has_chart else None,
        f"### Targets\n\n{targets_table(reports)}",
        *(benchmark_section(reports, benchmark) for stage in BENCHMARKS.values() for benchmark in stage),
    ]
    return "\n\n".join(filter(None, parts))


def write_docs(folders: Sequence[Path], page: Path = PAGE) -> None:
    from optgen import plot
    from scripts.draw_speed import bars, chart

    reports = read_reports(folders)
    timed = [bench_report(reports, benchmark.title) for benchmark in BENCHMARKS["targets"]]
    if not any(report["results"] for report in timed):
        sys.exit(f"error: no targets.json in {' or '.join(map(str, folders))} holds a time; run `make gpu` first")
    if len(gpus := {report["machine"]["gpu"] for report in reports.values()}) > 1:
        sys.exit(f"error: the reports are from different GPUs: {' and '.join(sorted(gpus))}")
    before, rest = page.read_text(encoding="utf-8").split(START)
    _, after = rest.split(END)
    if charted := [report for report in timed if bars(report)]:
        plot.save(chart(charted), page.parent / CHART)
    page.write_text(f"{before}{START}\n{section(reports, bool(charted))}\n\n{END}{after}", encoding="utf-8")
    print(targets_table(reports))


if __name__ == "__main__":
    write_docs([Path(folder) for folder in sys.argv[1:]] or [DEFAULT_FOLDER])
