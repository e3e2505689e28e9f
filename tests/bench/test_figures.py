"""Rehearses `make figures`. The times here are made up, and are written only to temporary folders."""

import dataclasses
import json
import re
import shlex

import pytest

from optgen.bench.case import make_case
from optgen.bench.contenders import PEERS
from optgen.bench.results import Measurement, Timing
from optgen.bench.workloads import select_workloads
from optgen.cli import main
from scripts.figures import __main__ as runner
from scripts.figures import docs
from scripts.figures.benchmarks import BENCHMARKS, Benchmark, report_paths
from scripts.figures.rows import compared, rows_of
from tests.support.pages import copy_pages


def timed(workload, times, settings=None, field="ms"):
    timings = [
        Timing(name, "optgen" if name.startswith(("opt.", "optgen")) else "peer", **{"ms": 1, field: time})
        for name, time in times.items()
    ]
    result = Measurement("adamw", workload, "float32", settings or {}, moved_bytes=1e6, timings=timings)
    result.compare(1e9)
    return dataclasses.asdict(result)


def write_report(folder, name, *results, device="made-up"):
    report = {"device": device, "versions": {"torch": "2", "fbgemm_gpu": None}, "results": results}
    report_paths(folder, name)[0].write_text(json.dumps(report))


def test_reports_become_tables_a_summary_and_a_chart_with_the_losses(tmp_path):
    readme, page = copy_pages(tmp_path)
    ours = "optgen.torch (cpu)"
    write_report(
        tmp_path,
        "adamw",
        timed("won", {ours: 1, "torch": 20, "torch foreach": 16}, {"max_grad_norm": 1}),
        timed("level", {ours: 2, "optgen.optax": 4, "optax": 4}),
        timed("lost", {ours: 2, "torch": 9, "torch.compile": 1}),
        timed("alone", {ours: 2, "fbgemm": None}),
    )
    write_report(tmp_path, "start", timed("cold", {ours: 1200, "torch.compile": 40000}, field="cold_first_step_ms"))
    before = page.read_text()
    for _ in range(2):
        docs.write_docs(tmp_path, tmp_path)
    text = page.read_text()
    for line in (
        "| Rule | Workload | `optgen.torch` | `optgen.optax` | torch | optax | torch.compile | Speedup |",
        "| adamw, clipped | won | **1.00** |  | 16.0 |  |  | 16.00x | 100% |",
        "| adamw | level | **2.00** | 4.00 |  | 4.00 |  | 1.00x | 25% |",
        "| adamw | lost | 2.00 |  | 9.00 |  | **1.00** | 0.50x | 50% |",
        "| adamw | alone | 2.00 |  |  |  |  |  | 50% |",
        "| adamw | lost | torch.compile | 0.50x |",
        "| adamw | cold | **1.20 s** | 40.0 s |",
        "The run had torch 2.",
    ):
        assert text.count(line) == 1, line
    assert text.count("The last run did not take these figures.") == len(BENCHMARKS) - 2
    for each in (readme, page):
        summary = " ".join(each.read_text().split())
        assert "is **2.0x** as fast" in summary and "faster in 1 of them, within 5% in 1, and slower in 1" in summary
        assert "adamw on cold takes 1.2 s with `optgen.torch`, against 40.0 s with torch.compile." in summary
    blocks = re.compile(r"<!-- figures: (?!GPU).*?<!-- end -->", re.DOTALL)
    assert blocks.split(text) == blocks.split(before)
    assert (tmp_path / docs.CHART).read_bytes().startswith(b"\x89PNG")

    write_report(tmp_path, "jax", device="another")
    with pytest.raises(SystemExit, match="different machines"):
        docs.write_docs(tmp_path, tmp_path)
    with pytest.raises(SystemExit, match="run `make figures` first"):
        docs.write_docs(tmp_path / "docs", tmp_path)
    assert page.read_text() == text


def test_a_case_that_is_timed_again_counts_once_against_its_fastest_peer():
    peers = [{"timm": 16}, {"optax": 2}, {"optax": 1.9}, {"torch": 4}]
    rows = rows_of([{"results": [timed("gpt2", {"opt.step (cpu)": 1, **peer}) for peer in peers]}])
    assert [(row.peer, row.speedup) for row in compared(rows)] == [("optax", 2)]


def test_a_command_that_fails_leaves_no_old_report_and_costs_no_other(tmp_path, monkeypatch):
    code = "import sys; 'bad' in sys.argv and sys.exit(1); open(sys.argv[-1].removeprefix('--json='), 'w').write('new')"
    monkeypatch.setattr(runner, "_BENCH", (runner.sys.executable, "-S", "-c", code))
    monkeypatch.setitem(BENCHMARKS, "adamw", Benchmark("AdamW", ("bad", "good")))
    failed, taken = report_paths(tmp_path, "adamw")
    failed.write_text("old")
    assert not runner.take("adamw", tmp_path, None)
    assert not failed.exists() and taken.read_text() == "new"


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_command_is_well_formed(name):
    for arguments in BENCHMARKS[name].commands:
        options = main.commands["bench"].make_context("bench", shlex.split(arguments)).params
        assert set(options["peers"]) <= {*PEERS, "none"}
        workload, *_ = select_workloads(options["workloads"]).values()
        small = dataclasses.replace(workload, shapes=[(64, 64)])
        for spec in options["specs"]:
            assert make_case(spec, small, "float32", options["settings"]).moved_bytes
