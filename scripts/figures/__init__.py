"""`make figures`: the benchmarks on a CPU, and the tables and charts that they share with those of `make gpu`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_FOLDER = ROOT / "build" / "figures"
