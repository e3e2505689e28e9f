"""Takes the CPU's figures, as a JSON report for each command. It installs nothing."""

import argparse
import importlib.util
import shlex
import subprocess
import sys
import time
from pathlib import Path

from scripts.figures import DEFAULT_FOLDER, ROOT
from scripts.figures.benchmarks import BENCHMARKS, report_paths

# The bench passes over a peer that is not installed, and the figures would then flatter optgen.
_PEERS = {
    "torch": "torch",
    "optax": "optax",
    "timm": "timm",
    "pytorch_optimizer": "pytorch_optimizer",
    "heavyball": "heavyball",
    "fbgemm_gpu": "fbgemm-gpu-cpu",
}
# A step that falls back from the kernels warns, and here that is a failure.
_BENCH = (sys.executable, "-W", "error:optgen", "-m", "optgen", "bench", "--device=cpu")


def take(name: str, folder: Path, rounds: int | None) -> bool:
    """Replaces the reports of one benchmark, and says whether all its commands succeeded."""
    paths = report_paths(folder, name)
    for path in paths:
        path.unlink(missing_ok=True)
    statuses = []
    for arguments, path in zip(BENCHMARKS[name].commands, paths, strict=True):
        print(f"\n$ optgen bench {arguments}", flush=True)
        command = [*_BENCH, *shlex.split(arguments), f"--json={path}", *[f"--rounds={rounds}"] * bool(rounds)]
        statuses.append(subprocess.run(command, cwd=ROOT, check=False).returncode)
    return not any(statuses)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.figures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=f"any of {', '.join(BENCHMARKS)}; by default, all")
    parser.add_argument("--out", type=Path, default=DEFAULT_FOLDER, help="for the reports")
    parser.add_argument("--rounds", type=int, help="in place of each command's own; 1 is enough to fill the caches")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no table `{unknown[0]}`: the tables are {', '.join(BENCHMARKS)}")
    if missing := [package for module, package in _PEERS.items() if importlib.util.find_spec(module) is None]:
        sys.exit(f"error: {sys.executable} lacks some of the peers: pip install {' '.join(missing)}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name in arguments.names or BENCHMARKS:
        start = time.monotonic()
        outcomes[name] = take(name, arguments.out.resolve(), arguments.rounds), time.monotonic() - start
    print()
    for name, (is_taken, seconds) in outcomes.items():
        print(f"{name}: {'taken' if is_taken else 'FAILED'}, after {seconds:.0f} s")
    return 0 if all(is_taken for is_taken, _ in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
