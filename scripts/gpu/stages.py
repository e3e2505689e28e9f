"""The jobs of each stage."""

import itertools
import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from scripts.gpu import ROOT, needs
from scripts.gpu.benchmarks import BENCHMARKS
from scripts.gpu.jobs import RESULTS, Job, Judge, Verdict, by_exit_code
from scripts.gpu.needs import JAX, TORCH
from tests.cuda.kinds import KINDS

# A step that falls back from the kernels warns, and here that is a failure.
_PYTHON = (sys.executable, "-W", "error:optgen")
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# With a pool, a kernel could run past the end of an array and still be inside an allocation.
_NO_POOLS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_SANITIZER_OPTIONS = {"memcheck": ("--padding=256", "--report-api-errors=no"), "racecheck": ()}
# A sanitizer reaches its program through one of ten local ports, and more than ten run at once, so each gets its own.
_FIRST_PORT, _PORTS_EACH = 49152, 10
_FINDINGS = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")


def jobs_of(stage: str, width: int) -> list[Job]:
    makers = {"smoke": _smoke(), "tests": _tests(width), "sanitize": _sanitize()}
    return list(makers[stage] if stage in makers else _benchmarks(stage))


def _smoke_command(library: str) -> list[str]:
    return [*_PYTHON, "-m", "scripts.gpu.smoke", library]


def _smoke() -> Iterator[Job]:
    for library, wanted in (("torch", TORCH), ("cupy", ["cupy"]), ("jax", JAX)):
        yield Job(library, _smoke_command(library), wanted, _ONE_THREAD, most_seconds=180)
    yield Job("pycuda", [*_PYTHON, "-m", "examples.pycuda_loop"], ["pycuda"], _ONE_THREAD, most_seconds=180)


def pytest_job(name: str, arguments: Sequence[str], workers: int) -> Job:
    command = [*_PYTEST, "-p", "scripts.gpu.pytest_plugin", f"--results={RESULTS}", "--continue-on-collection-errors"]
    command += [f"--numprocesses={workers}", "--maxschedchunk=1", "--max-worker-restart=1000", "--durations=10"]
    command += ["-o", "faulthandler_timeout=150", "-o", "faulthandler_exit_on_timeout=true"]  # for a kernel that hangs
    wanted = [*TORCH, "pytest", "pytest-xdist"]
    return Job(name, [*command, *arguments], wanted, _ONE_THREAD, is_alone=True)


def _tests(width: int) -> Iterator[Job]:
    files = [str(path.relative_to(ROOT)) for path in needs.gpu_test_files() if not needs.missing_imports(path)]
    yield pytest_job("tests", ["-m", "gpu and not whole_gpu", *files], width)
    yield pytest_job("tests that need the whole GPU", ["-m", "gpu and whole_gpu", *files], 1)


def _sanitize() -> Iterator[Job]:
    ports = itertools.count(_FIRST_PORT, _PORTS_EACH)

    def job(tool: str, name: str, program: Sequence[str], wanted: Sequence[str], judge: Judge = finds_nothing) -> Job:
        command = [needs.find_sanitizer() or "compute-sanitizer", f"--tool={tool}", *_SANITIZER_OPTIONS[tool]]
        command += ["--kernel-name=kns=optgen_", "--target-processes=application-only", "--print-limit=10"]
        command += ["--launch-timeout=180"]  # Python can take longer than the default to reach its first CUDA call
        command += [f"--port={next(ports)}", *program]
        wanted, environment = ("compute-sanitizer", *wanted), _ONE_THREAD | _NO_POOLS
        return Job(f"{tool}: {name}", command, wanted, environment, most_seconds=240, judge=judge)

    for tool in _SANITIZER_OPTIONS:
        yield job(tool, "a planted bug", [*_PYTHON, "-m", "scripts.gpu.planted", tool], (), finds_the_planted_bug)
        yield job(tool, "the JAX handler", _smoke_command("jax"), JAX)
    for kind, tool in itertools.product(KINDS, _SANITIZER_OPTIONS):
        test = f"tests/cuda/test_kinds.py::test_matches_the_reference[torch-{kind}]"
        yield job(tool, kind, [*_PYTEST, test], (*TORCH, "pytest"))


def finds_nothing(code: int, output: str) -> Verdict:
    if "Device not supported" in output:
        return "skipped", "compute-sanitizer does not support this device"
    if (findings := _FINDINGS.search(output)) is None:
        return "failed", "compute-sanitizer gave no summary"
    if int(findings[1]):
        return "failed", f"compute-sanitizer reported {findings[1]}"
    if re.search(r"^1 skipped", output, re.MULTILINE):
        return "failed", "the test was skipped"
    return by_exit_code(code, output)


def finds_the_planted_bug(code: int, output: str) -> Verdict:
    if re.search(r"(Invalid __global__|Race reported)[^\n]*(\n[^\n]*)?optgen_planted", output):
        return "passed", ""
    verdict = finds_nothing(code, output)
    return verdict if verdict[0] == "skipped" else ("failed", "the bug went unseen, so this tool's passes say nothing")


def _benchmarks(stage: str) -> Iterator[Job]:
    for title, arguments, wanted in BENCHMARKS[stage]:
        command = [*_PYTHON, "-m", "optgen", "bench", *shlex.split(arguments), "--device=cuda", f"--json={RESULTS}"]
        yield Job(title, command, [*TORCH, *wanted], most_seconds=180, is_alone=True)
