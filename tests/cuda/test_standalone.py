"""examples/standalone, the C++ program that uses an exported kernel.cu."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen.runtime.native import emulated
from optgen.runtime.toolchain import build_library

ROOT = Path(__file__).parents[2]
MAIN = ROOT / "examples" / "standalone" / "main.cu"
KERNEL = ROOT / "generated" / "adamw" / "kernel.cu"
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def build(folder, architecture):
    options = ["-std=c++17", "--fmad=false", f"-arch={architecture}"]
    command = ["nvcc", *options, "-I", KERNEL.parent, MAIN, "-o", folder / "adamw"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder / "adamw"


def check(output):
    param = np.ones(1, np.float32)
    reference = optgen.load("adamw")([param], lr=0.01, weight_decay=0.1, backend="numpy")
    for _ in range(100):
        reference.step([param.copy()])
    np.testing.assert_allclose(np.array(re.findall(r"-?\d+\.\d+", output), float), [param[0]] * 4, rtol=1e-5)


@needs_nvcc
def test_nvcc_builds_it(tmp_path):
    assert b"optgen_pass_1" in build(tmp_path, "sm_90").read_bytes()


def test_it_runs_on_the_emulator(capfd):
    runtime = (ROOT / "tests" / "support" / "fake_cudart.h").read_text()
    entry = 'extern "C" __attribute__((visibility("default"))) int run()'
    program = MAIN.read_text().replace('#include "kernel.cu"', runtime).replace("int main()", entry)
    assert build_library(emulated.emulator_source(KERNEL.read_text()) + program, emulated.FLAGS).run() == 0
    ctypes.CDLL(None).fflush(None)
    check(capfd.readouterr().out)


@needs_nvcc
@pytest.mark.gpu
def test_it_runs_on_a_gpu(tmp_path):
    check(subprocess.run([build(tmp_path, "native")], capture_output=True, text=True, check=True).stdout)
