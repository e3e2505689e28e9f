"""`make gpu`: the tests, sanitizer runs and benchmarks that need a GPU. docs/cuda.md describes the stages."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGES = ("smoke", "tests", "sanitize", "targets", "bench")
DEFAULT_FOLDER = ROOT / "build" / "gpu"
