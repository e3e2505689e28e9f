"""Writes the reports of `make figures` into the README and the manual.

python -m scripts.figures.docs [FOLDER]
"""

import json
import sys
from pathlib import Path

from optgen import plot
from scripts.figures import DEFAULT_FOLDER, ROOT
from scripts.figures.benchmarks import BENCHMARKS, report_paths
from scripts.figures.chart import chart
from scripts.figures.pages import fill
from scripts.figures.rows import compared, rows_of, untimed
from scripts.figures.tables import benchmark_block, losses_table, paragraph, summary

CHART = "docs/images/speed.png"


def write_docs(folder: Path, root: Path = ROOT) -> None:
    """A table without a report says so, since older figures would not agree with the summary and the chart."""
    reports = {
        name: [json.loads(path.read_bytes()) for path in report_paths(folder, name) if path.exists()]
        for name in BENCHMARKS
    }
    every_report = [report for each in reports.values() for report in each]
    every_row = rows_of(every_report)
    if not compared(every_row):
        sys.exit(f"error: no report in {folder} holds a time beside a peer's; run `make figures` first")
    if len(devices := {report["device"] for report in every_report}) > 1:
        sys.exit(f"error: the reports are from different machines: {' and '.join(sorted(devices))}")
    device = f"a CPU ({devices.pop()})"
    versions = {name: version for report in every_report for name, version in report["versions"].items() if version}
    blocks = {
        "CPU summary": summary(device, every_row),
        "CPU versions": paragraph(f"The run had {', '.join(map(' '.join, versions.items()))}."),
        "CPU losses": losses_table(every_row),
        **{name: benchmark_block(BENCHMARKS[name].commands, rows_of(each)) for name, each in reports.items()},
    }
    groups = {BENCHMARKS[name].title: rows_of(each) for name, each in reports.items()}
    plot.save(chart(device, groups), root / CHART)
    fill(root, blocks)
    print(blocks["CPU summary"], *(note for report in every_report for note in untimed(report)), sep="\n")


if __name__ == "__main__":
    write_docs(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_FOLDER)
