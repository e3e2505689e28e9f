"""Rehearses `make gpu` without a GPU. The times here are made up, and are written only to temporary folders."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from optgen.bench import run
from optgen.bench.case import make_case
from optgen.bench.contenders import PEERS, Lineup, contenders_of
from optgen.bench.devices import Gpu, Host
from optgen.bench.results import Measurement, Timing
from optgen.bench.workloads import select_workloads
from optgen.cli import main
from scripts.figures.rows import rows_of, untimed
from scripts.gpu import ROOT, docs, needs, stages, tables
from scripts.gpu.benchmarks import BENCHMARKS, TARGETS
from scripts.gpu.jobs import RESULTS, Job, Record, run_jobs
from tests.support.pages import copy_pages


def python(name, code, **options):
    return Job(name, [sys.executable, "-u", "-c", code, RESULTS], **options)


def outcomes(tmp_path, *jobs, width=2, seconds=60):
    records = [Record.of(job, {"absent": "a test"}) for job in jobs]
    run_jobs(list(zip(jobs, records, strict=True)), tmp_path, width, seconds, lambda: None, lambda _: None)
    return records


@pytest.fixture
def make_gpu(tmp_path):
    """Starts the real command, with the fake driver, CuPy and PyCUDA in each of its processes."""
    if shutil.which("nvidia-smi"):
        pytest.skip("here the real libraries would run beside the fake ones")
    (tmp_path / "sitecustomize.py").write_text("from tests.support import fake_gpu\nfake_gpu.install()\n")
    for name in ("scripts", "tests", "examples"):  # as some wheels install by mistake
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}", "OUT": str(tmp_path / "out")}

    def start(*arguments):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **options)

    return start


def jobs_in(path):
    return {job["name"]: job for job in json.loads(path.read_text())["jobs"]}


def test_the_smoke_stage_on_the_fake_driver(make_gpu, tmp_path):
    if "torch for CUDA" not in needs.missing_options():
        pytest.skip("the fake driver cannot serve torch's CUDA build")
    process = make_gpu("-m", "scripts.gpu", "smoke", "targets")
    output = process.communicate()[0]
    jobs = jobs_in(tmp_path / "out" / "smoke.json")
    assert [jobs[name]["status"] for name in ("cupy", "pycuda", "torch")] == ["passed", "passed", "skipped"], output
    assert output.startswith("missing: torch for CUDA")
    assert "Of 18 targets: 18 not measured" in output
    assert process.returncode == 1  # since a stage could run nothing


HANGING_STAGE = """
import sys
from scripts.gpu import __main__, jobs, run
code = "import os, pathlib, sys, time; print(os.getpid()); pathlib.Path(sys.argv[1]).write_text('[1]'); time.sleep(20)"
hangs = jobs.Job("hangs", [sys.executable, "-S", "-c", code, jobs.RESULTS], is_alone=True)
run.jobs_of = lambda stage, width: [jobs.Job("quick", ["true"]), hangs, jobs.Job("late", ["true"])]
jobs._SAVE_SECONDS = 0
sys.exit(__main__.main())
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "cut short"), (signal.SIGKILL, "running")])
def test_a_run_that_is_stopped_leaves_its_report(make_gpu, tmp_path, number, status):
    process, report = make_gpu("-c", HANGING_STAGE, "smoke", "tests"), tmp_path / "out" / "smoke.json"
    while not (report.exists() and jobs_in(report)["hangs"]["results"] and jobs_in(report)["hangs"]["output"]):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)
    process.send_signal(number)
    process.communicate()
    jobs = jobs_in(report)
    assert [job["status"] for job in jobs.values()] == ["passed", status, "not started"]
    assert process.returncode and jobs["hangs"]["results"] == [1]
    if number == signal.SIGKILL:
        os.kill(int(jobs["hangs"]["output"]), signal.SIGKILL)
    else:
        with pytest.raises(ProcessLookupError):
            os.kill(int(jobs["hangs"]["output"]), 0)


def test_every_missing_package_is_named_before_anything_runs():
    result = subprocess.run([sys.executable, "-E", "-S", "-m", "scripts.gpu"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert {"lark", "platformdirs", "numpy", "cuda-bindings"} < set(result.stderr.split())
    assert "missing: pytest-xdist" in result.stdout


def test_every_test_with_the_gpu_mark_is_picked_up(request):
    marked = {item.path for item in request.session.items if item.get_closest_marker("gpu")}
    assert marked | {ROOT / "tests" / "cuda" / "test_ffi.py"} <= set(needs.gpu_test_files())
    assert ROOT / "tests" / "test_docs.py" not in needs.gpu_test_files()


def test_a_file_is_picked_up_through_its_helpers_and_its_missing_imports_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(needs, "ROOT", tmp_path)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "helper.py").write_text("import pytest, no_such_peer.sub\nCUDA = pytest.mark." + "gpu\n")
    (tmp_path / "tests" / "test_one.py").write_text("from tests import helper\n")
    (tmp_path / "tests" / "test_other.py").write_text("import another_absent_one\n")
    assert needs.gpu_test_files() == [tmp_path / "tests" / "test_one.py"]
    assert needs.missing_options()["no_such_peer"] == "the tests in tests/test_one.py"
    assert "another_absent_one" not in needs.missing_options()


def test_a_job_that_fails_or_hangs_costs_no_other(tmp_path):
    records = outcomes(
        tmp_path,
        python("crashes", "import os; print('last words'); os._exit(3)"),
        python("hangs", "import time; time.sleep(60)", most_seconds=0.2),
        python("lacks", "", needs=["absent"]),
        python("works", "import sys; open(sys.argv[1], 'w').write('7')", is_alone=True),
    )
    assert [record.status for record in records] == ["failed", "cut short", "skipped", "passed"]
    assert (records[0].output, records[2].reason, records[3].results) == ("last words\n", "needs absent", 7)


def test_a_stage_ends_at_its_deadline(tmp_path):
    jobs = [python(name, "import time; time.sleep(60)", is_alone=name == "alone") for name in ("a", "b", "alone", "c")]
    records = outcomes(tmp_path, *jobs, width=4, seconds=0.2)
    assert [record.status for record in records] == ["cut short", "cut short", "not started", "not started"]


STICKY = """
import os, pytest
errors = []

@pytest.mark.parametrize("name", ["before", "faults", "after", "crashes", "last"])
def test(name):
    assert not errors, "an earlier test's error"
    if name == "faults":
        errors.append(name)
        raise RuntimeError("an illegal memory access")
    if name == "crashes":
        os._exit(9)
"""


def test_an_error_that_sticks_to_a_process_fails_one_test(tmp_path):
    (tmp_path / "test_sticky.py").write_text(STICKY)
    job = stages.pytest_job("tests", [str(tmp_path / "test_sticky.py"), "-p", "xdist.plugin"], workers=1)
    job = dataclasses.replace(job, environment={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""})
    (record,) = outcomes(tmp_path, job)
    results = {name.partition("[")[2][:-1]: result for name, result in record.results.items()}
    assert {name for name, result in results.items() if result["status"] == "failed"} == {"faults", "crashes"}
    assert "an illegal memory access" in results["faults"]["text"]
    assert tables.tally("tests", [dataclasses.asdict(record)]) == "3 passed, 2 failed"
    assert tables.tally("tests", [{"status": "cut short", "results": None}]) == "1 run cut short"


OVERRUN = "========= Invalid __global__ write of size 4 bytes\n=========     at optgen_planted_for_memcheck+0x50\n"
RACE = "========= Error: Race reported between Write access at optgen_planted_for_racecheck+0x70\n"


@pytest.mark.parametrize(
    ("code", "output", "of_ours", "of_the_planted"),
    [
        (0, "1 passed\n========= ERROR SUMMARY: 0 errors", "passed", "failed"),
        (0, "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "passed", "failed"),
        (1, OVERRUN + "========= ERROR SUMMARY: 1 error", "failed", "passed"),
        (0, RACE + "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)", "failed", "passed"),
        (1, "1 failed\n========= ERROR SUMMARY: 0 errors", "failed", "failed"),
        (0, "1 skipped\n========= ERROR SUMMARY: 0 errors", "failed", "failed"),
        (0, "1 passed", "failed", "failed"),
        (1, "========= Error: Device not supported.\n========= ERROR SUMMARY: 2 errors", "skipped", "skipped"),
    ],
)
def test_the_sanitizers_verdicts(code, output, of_ours, of_the_planted):
    assert stages.finds_nothing(code, output)[0] == of_ours
    assert stages.finds_the_planted_bug(code, output)[0] == of_the_planted


def test_the_sanitizers_programs_exist():
    tests = sorted({job.command[-1] for job in stages.jobs_of("sanitize", 1) if "pytest" in job.command})
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", *tests]
    assert f"{len(stages.KINDS)} tests collected" in subprocess.check_output(command, cwd=ROOT, text=True)


def options_of(benchmark):
    return main.commands["bench"].make_context("bench", shlex.split(benchmark.arguments)).params


EVERY_BENCHMARK = {benchmark.title: benchmark for stage in BENCHMARKS.values() for benchmark in stage}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.benchmark}-{target.workload}-{target.dtype}")
def test_each_target_is_timed_beside_its_peer(monkeypatch, target):
    monkeypatch.setitem(sys.modules, "flashoptim", type("Module", (), {"FlashAdamW": lambda params: None}))
    monkeypatch.setitem(sys.modules, "heavyball", type("Module", (), {"SOAP": lambda params: None}))
    (benchmark,) = (each for each in BENCHMARKS["targets"] if each.title == target.benchmark)
    options = options_of(benchmark)
    workload = select_workloads(options["workloads"])[target.workload]
    assert target.dtype in (options["dtypes"] or ["float32"])
    small = dataclasses.replace(workload, shapes=[(64, 64)], ids=min(workload.ids, 8))
    case = make_case(*options["specs"], small, target.dtype, options["settings"])
    lineup = Lineup(options["interfaces"], (), options["peers"])
    names = {contender.name for contender in contenders_of(case, Gpu(None), lineup, None)}
    assert {"opt.step (cuda)", target.peer} - {None} <= names


@pytest.mark.parametrize("title", EVERY_BENCHMARK)
def test_each_benchmark_is_well_formed(title):
    options = options_of(EVERY_BENCHMARK[title])
    assert select_workloads(options["workloads"])
    assert set(options["peers"]) <= {*PEERS, "none"}
    for spec in options["specs"]:
        assert make_case(spec, select_workloads(["64x64"])["64x64"], "float32", options["settings"]).moved_bytes


def write_report(folder, stage, gpu="made-up GPU", **results):
    jobs = [dataclasses.asdict(Record(name, "", "passed", results=each)) for name, each in results.items()]
    machine = {"gpu": gpu, "cores": 4, "versions": {"torch": "2"}}
    folder.mkdir(exist_ok=True)
    (folder / f"{stage}.json").write_text(json.dumps({"machine": machine, "jobs": jobs}))
    return folder


def timed(workload, dtype, ours, **peers):
    timings = [Timing("opt.step (cuda)", "optgen", ms=ours), Timing("optgen.torch (cuda)", "optgen", ms=2 * ours)]
    timings += [Timing(name.replace("_", " "), "peer", ms=ms) for name, ms in peers.items()]
    result = Measurement("adamw", workload, dtype, {}, moved_bytes=1e6, timings=timings)
    result.compare(1e9)
    return dataclasses.asdict(result)


def test_reports_become_the_manuals_tables_and_chart(tmp_path, capsys):
    readme, page = copy_pages(tmp_path)
    adamw = [timed("gpt2", "float32", 1.04, torch_fused=2), timed("gpt2", "bfloat16", 1.25, torch_fused=2)]
    adamw += [timed("tiny", "float32", 1, torch_fused=4.9), timed("lora_8b", "float32", 1, torch_fused=None)]
    int8 = [timed("llama_1b", "bfloat16", 1, torch_fused=1.5, flashoptim=3)]
    results = {"AdamW": adamw, "8-bit AdamW": int8}
    first = write_report(tmp_path / "a", "targets", **{k: {"device": "x", "results": v} for k, v in results.items()})
    second = write_report(tmp_path / "b", "tests", tests={"one": {"status": "passed"}, "two": {"status": "skipped"}})
    before = page.read_text()
    for _ in range(2):
        docs.write_docs([first, second], tmp_path)
    text = page.read_text()
    for row in (
        "| AdamW | gpt2 | 96% of copy speed | 96.2% | 48.1% | met |",
        "| AdamW, bfloat16 | gpt2 | 90% of copy speed | 80.0% | 40.0% | missed |",
        "| AdamW | tiny | 5x torch fused | 4.90x | 2.45x | missed |",
        "| AdamW | lora_8b | 3x torch fused |  |  | not measured |",
        "| 8-bit AdamW, bfloat16 | llama_1b | 2x flashoptim | 3.00x | 1.50x | met |",
        "| adamw | gpt2 | **1.04** | 2.08 | 2.00 | 0.96x | 48% |",
        "| adamw, bfloat16 | gpt2 | torch fused | 0.80x |",
        "| Tests | 1 passed, 1 skipped |",
    ):
        assert text.count(row) == 1, row
    assert "Of 18 targets: 2 met, 2 missed, 14 not measured." in capsys.readouterr().out
    assert (tmp_path / docs.CHART).read_bytes().startswith(b"\x89PNG")
    assert text.endswith(before.partition("### Machine code")[2])
    assert "On one made-up GPU, a step is" in readme.read_text()

    with pytest.raises(SystemExit, match="different GPUs"):
        docs.write_docs([first, write_report(tmp_path / "c", "bench", gpu="another")], tmp_path)
    with pytest.raises(SystemExit, match="run `make gpu` first"):
        docs.write_docs([second], tmp_path)
    assert page.read_text() == text


def test_the_tables_read_what_the_bench_command_writes(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "_TURN_SECONDS", 0)
    monkeypatch.setattr(Host, "copy_size", 2**16)
    arguments = ["bench", "adamw", "-w", "8x8", "--interface", "step", "--peer", "torch fused", "--device", "cpu"]
    arguments += ["-w", "1000000x1000000", "--json", str(tmp_path / "cpu.json")]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    report = json.loads((tmp_path / "cpu.json").read_text().replace("(cpu)", "(cuda)").replace("8x8", "tiny"))
    reports = tables.read_reports([write_report(tmp_path, "targets", AdamW=report)])
    (target,) = (target for target in TARGETS if target.workload == "tiny")
    assert tables.measured(reports, target) == report["results"][0]["timings"][0]["speedup"]
    assert list(untimed(report)) == ["adamw was not timed on 1000000x1000000: does not fit in memory"]
    assert [list(row.ms) for row in rows_of([report])] == [["opt.step", "torch fused"]]


def test_the_manual_states_each_target():
    text = (ROOT / "docs" / "benchmarks.md").read_text()
    for row in tables.targets_table({}).splitlines()[2 : 2 + len(TARGETS)]:
        assert row.removesuffix(" not measured |") in text
