"""Runs the stages of `make gpu` in this Python. It installs nothing."""

import argparse
import os
import sys
from pathlib import Path

from scripts.gpu import DEFAULT_FOLDER, STAGES, needs


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; by default, all")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT") or DEFAULT_FOLDER, help="for the reports")
    parser.add_argument("--minutes", type=float, default=7.5, help="after which a stage is stopped")
    arguments = parser.parse_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage `{unknown[0]}`: the stages are {', '.join(STAGES)}")

    required, optional = needs.missing_requirements(), needs.missing_options()
    for name, use in optional.items():
        print(f"missing: {name}, for {use}", flush=True)
    if required:
        sys.exit(f"error: {sys.executable} lacks packages that optgen needs: pip install {' '.join(required)}")

    from scripts.gpu.run import run_stages  # only now, since it imports the packages that were just looked for

    return run_stages(arguments.stages or STAGES, arguments.out, 60 * arguments.minutes, optional)


if __name__ == "__main__":
    sys.exit(main())
