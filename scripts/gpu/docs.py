"""Writes the reports of `make gpu` into the README and the manual, and says which targets are met.

python -m scripts.gpu.docs FOLDER...
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from optgen import plot
from scripts.figures.chart import chart
from scripts.figures.pages import fill
from scripts.figures.rows import Row, compared, rows_of
from scripts.figures.tables import benchmark_block, losses_table, paragraph, summary
from scripts.gpu import DEFAULT_FOLDER, ROOT
from scripts.gpu.benchmarks import BENCHMARKS
from scripts.gpu.tables import Reports, bench_report, checks_table, read_reports, targets_table

CHART = "docs/images/gpu_speed.png"
_EVERY_BENCHMARK = [benchmark for stage in BENCHMARKS.values() for benchmark in stage]


def _details(reports: Reports, groups: Mapping[str, Sequence[Row]]) -> str:
    machine = reports["targets"]["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        paragraph(f"The machine has {machine['cores']} CPU cores. The run had {versions}."),
        checks_table(reports),
        f"### Targets\n\n{targets_table(reports)}",
        f"### Where a peer is faster (GPU)\n\n{losses_table([row for rows in groups.values() for row in rows])}",
        *(
            f"### {benchmark.title} (GPU)\n\n{benchmark_block([benchmark.arguments], groups[benchmark.title])}"
            for benchmark in _EVERY_BENCHMARK
            if groups[benchmark.title]
        ),
    ]
    return "\n\n".join(filter(None, parts))


def write_docs(folders: Sequence[Path], root: Path = ROOT) -> None:
    reports = read_reports(folders)
    groups = {benchmark.title: rows_of([bench_report(reports, benchmark.title)]) for benchmark in _EVERY_BENCHMARK}
    every_row = [row for rows in groups.values() for row in rows]
    if "targets" not in reports or not compared(every_row):
        sys.exit(f"error: no targets.json in {' or '.join(map(str, folders))} holds a time; run `make gpu` first")
    if len(gpus := {report["machine"]["gpu"] for report in reports.values()}) > 1:
        sys.exit(f"error: the reports are from different GPUs: {' and '.join(sorted(gpus))}")
    device = f"one {gpus.pop()}"
    plot.save(chart(device, groups), root / CHART)
    fill(root, {"GPU summary": summary(device, every_row), "GPU": _details(reports, groups)})
    print(targets_table(reports))


if __name__ == "__main__":
    write_docs([Path(folder) for folder in sys.argv[1:]] or [DEFAULT_FOLDER])
