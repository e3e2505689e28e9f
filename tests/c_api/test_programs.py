"""Programs in C that link compiled packages, built as their authors would."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen.runtime.toolchain import build_library
from tests.support.c_package import FAKE_RUNTIME, Optimizer, Package, flattened
from tests.support.rules import normal

EXAMPLE = Path(__file__).parents[2] / "examples" / "standalone"
STRICT_C = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"needs {program}")


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def check_training(output):
    """Against the same network, in NumPy."""
    x = np.linspace(-3, 3, 64, dtype="float32")[:, None]
    inner, bias, outer = np.ones(16, "float32"), np.linspace(-3, 3, 16, dtype="float32"), np.zeros(16, "float32")
    opt, losses = optgen.load("adamw")([inner, bias, outer], backend="numpy"), []
    for step in range(200):
        hidden = np.tanh(inner * x + bias)
        error = hidden @ outer[:, None] - np.sin(x)
        losses.append(np.mean(error**2))
        slopes = 2 * error * outer * (1 - hidden**2)
        opt.step([(slopes * x).mean(0), slopes.mean(0), (2 * error * hidden).mean(0)], lr=0.05 * (200 - step) / 200)
    printed = np.array(re.findall(r"step +(\d+): loss (\S+)", output), float)
    assert printed[-1, 0] == 199
    np.testing.assert_allclose(printed[:, 1], np.take(losses, printed[:, 0].astype(int)), atol=2e-6)


def test_the_trainer_is_clean_under_the_sanitizers_and_needs_no_cxx_library(compiled, tmp_path):
    package = compiled("adamw")
    run("cc", *STRICT_C, "-I", package.parent, "-fsyntax-only", EXAMPLE / "train.c")
    sources = EXAMPLE / "train.c", package / "cpu.cpp"
    checks = "-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"
    run("cc", *checks, "-I", package.parent, *sources, "-lm", "-o", tmp_path / "train")
    check_training(run(tmp_path / "train"))


def test_the_trainers_cuda_form_runs_on_the_emulator(compiled, tmp_path):
    package = compiled("adamw")
    shutil.copy(FAKE_RUNTIME, tmp_path / "cuda_runtime_api.h")
    sources = EXAMPLE / "train.c", Package(package, "cuda").library._name
    run("cc", "-DON_CUDA", "-I", tmp_path, "-I", package.parent, *sources, "-lm", "-o", tmp_path / "train")
    check_training(run(tmp_path / "train"))


def built_by_cmake(package, folder, *definitions):
    run("cmake", "-S", EXAMPLE, "-B", folder, f"-DPACKAGE={package}", *definitions)
    run("cmake", "--build", folder, "--target", "train")
    return folder / "train"


@needs("cmake")
def test_cmake_builds_the_trainer(compiled, tmp_path):
    check_training(run(built_by_cmake(compiled("adamw"), tmp_path)))


@needs("cmake")
@needs("nvcc")
@pytest.mark.gpu
def test_the_trainer_runs_on_a_gpu(compiled, tmp_path):
    check_training(
        run(built_by_cmake(compiled("adamw"), tmp_path, "-DON_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"))
    )


@needs("nvcc")
def test_nvcc_links_both_devices_and_two_packages_without_a_warning(compiled, tmp_path):
    adamw, sparse = compiled("adamw"), compiled("tpu_sgd", "--sparse")
    (other := tmp_path / "other.cu").write_text(f'#include "{sparse / "kernel.cu"}"\n')
    sources = EXAMPLE / "train.c", adamw / "kernel.cu", adamw / "cpu.cpp", other
    assert not run("nvcc", "-std=c++17", "-DON_CUDA", "-I", adamw.parent, *sources, "-o", tmp_path / "train")


TWO_VARIANTS = """
#include <stdio.h>
#include "down/down.h"
#include "up/up.h"

int main(void) {
    float weights[2] = {0, 0}, grad = 1;
    down_tensor first = {.param = weights, .grad = &grad};
    up_tensor second = {.param = weights + 1, .grad = &grad};
    down_cpu *down = down_cpu_create(&first, 1);
    up_cpu *up = up_cpu_create(&second, 1);
    down_hypers down_settings = down_defaults();
    up_hypers up_settings = up_defaults();
    for (int step = 0; step < 2; ++step)
        if (down_cpu_step(down, &down_settings) || up_cpu_step(up, &up_settings)) return 1;
    return printf("%g %g", weights[0], weights[1]), 0;
}
"""


def test_two_variants_of_a_rule_share_a_program_statically_and_as_shared_libraries(compiled, tmp_path):
    down = compiled("sgd", "--name=down", "--set=lr=1")
    up = compiled("sgd", "--name=up", "--set=lr=2", "--set=momentum=0.5", "--set=maximize=true")
    (main := tmp_path / "main.c").write_text(TWO_VARIANTS)
    for package in (down, up):
        built = tmp_path / package.name
        run("c++", "-std=c++17", "-fPIC", "-c", package / "cpu.cpp", "-o", f"{built}.o")
        run("cc", "-shared", f"{built}.o", "-lm", "-o", f"{built}.so")
    for suffix in (".o", ".so"):
        built = (tmp_path / (name + suffix) for name in ("down", "up"))
        run("cc", *STRICT_C, "-I", down.parent, "-I", up.parent, main, *built, "-lm", "-o", tmp_path / "main")
        assert run(tmp_path / "main") == "-2 5"


@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=needs("clang++"))])
def test_an_unoptimized_sparse_package_needs_no_cxx_library(compiled, tmp_path, compiler):
    run(compiler, "-std=c++17", "-fPIC", "-c", compiled("tpu_sgd", "--sparse") / "cpu.cpp", "-o", tmp_path / "cpu.o")
    run("cc", "-shared", "-Wl,--no-undefined", tmp_path / "cpu.o", "-lm", "-o", tmp_path / "cpu.so")


def test_every_name_in_the_header_starts_with_the_packages(compiled):
    header = (compiled("tpu_sgd", "--sparse") / "tpu_sgd.h").read_text()
    outer = re.sub(r"(?s)/\*.*?\*/|//[^\n]*|#(?!define)[^\n]*|\([^()]*\)|(?<!enum )(?<!\"C\" )\{.*?\}", " ", header)
    words = {word for word in re.findall(r"\w+", outer) if not word.startswith("tpu_sgd_")}
    assert words == {"define", "extern", "C", "typedef", "struct", "enum", "const", "char", "int", "void", "1"}


@pytest.mark.parametrize("compiler", ["g++", pytest.param("clang++", marks=needs("clang++"))])
def test_a_build_for_this_processor_fuses_no_multiply_and_add(compiled, tmp_path, compiler):
    package = compiled("adamw")
    run(
        compiler, "-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", package / "cpu.cpp", "-o", tmp_path / "a.so"
    )
    params, grads = {"w": normal((999,))[0]}, {"w": normal((999,), seed=1)[0]}
    python = optgen.load("adamw")({"w": params["w"].copy()})
    with Optimizer(Package(package, "cpu", ctypes.CDLL(str(tmp_path / "a.so"))), params) as opt:
        for _ in range(3):
            opt.step(grads), python.step(grads)
        assert opt.state(0, "exp_avg_sq").tobytes() == python.state["w"]["exp_avg_sq"].tobytes()
    assert params["w"].tobytes() == python.params["w"].tobytes()


def test_fast_math_is_refused(compiled):
    with pytest.raises(optgen.BackendError, match="without -ffast-math"):
        build_library(flattened(compiled("adamw") / "cpu.cpp"), ["-ffast-math"])
