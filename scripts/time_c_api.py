"""Times a step through a package's C API beside `opt.step`, on one thread: python -m scripts.time_c_api"""

import ctypes
import functools
import os
import tempfile
from pathlib import Path

import numpy as np

import optgen
from optgen.export import Request, compile_package
from optgen.language.resolve import load_spec
from optgen.output import write_packages
from optgen.runtime.toolchain import build_library, require_cxx
from scripts.timing import seconds_in_turns
from tests.support.c_package import Optimizer, Package, flattened

ROUNDS = 30
MODELS = {
    "3 tensors of 16": [(16,)] * 3,
    "300 tensors of 2,048": [(32, 64)] * 300,
    "20,000 tensors of 26": [(26,)] * 20_000,
    "48 tensors, 28 M elements": [(768, 768)] * 48,
}


def print_table(rule: str) -> None:
    with tempfile.TemporaryDirectory() as output:
        write_packages(Path(output), [compile_package(Request(load_spec(rule), backends=["cpu"]))])
        folder = Path(output, rule)
        package = Package(folder, "cpu", build_library(flattened(folder / "cpu.cpp"), require_cxx().cpu_flags))
    print(f"| {rule}, float32 | `{rule}_cpu_step` | `opt.step` |\n| --- | ---: | ---: |")
    for label, shapes in MODELS.items():
        grads, *twins = ({str(k): np.ones(shape, "float32") for k, shape in enumerate(shapes)} for _ in range(3))
        python = optgen.load(rule)(twins[0])
        with Optimizer(package, twins[1]) as opt:
            opt.step(grads)
            in_c = functools.partial(
                getattr(package.library, f"{rule}_cpu_step"), opt.handle, ctypes.byref(package.hypers())
            )
            times = 1e6 * seconds_in_turns([in_c, functools.partial(python.step, grads)], ROUNDS).min(axis=0)
        print(f"| {label} | {times[0]:,.1f} µs | {times[1]:,.1f} µs |")


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    print_table("adamw")
    print_table("lamb")  # which goes over each tensor twice


if __name__ == "__main__":
    main()
