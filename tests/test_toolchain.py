"""Machines whose compiler, NVRTC or file system falls short."""

import errno
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

import optgen
from optgen.cache import cached_bytes
from optgen.runtime import toolchain
from optgen.runtime.native import cpu
from tests.support.rules import rule

CXX = shlex.join(toolchain.require_cxx().command)


def use_compiler(monkeypatch, path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def refusing(pattern):
    return f'for flag; do case $flag in {pattern}) echo "unsupported option $flag" >&2; exit 1;; esac; done; {CXX} "$@"'


def ignoring(flag):
    return f'for flag; do shift; [ "$flag" = {flag} ] || set -- "$@" "$flag"; done; {CXX} "$@"'


@pytest.mark.parametrize(
    ("factor", "script", "has_threads"),
    [
        (11, refusing("-fopenmp"), False),
        (12, refusing("-fopenmp*"), False),
        (13, ignoring("-fopenmp"), False),
        (14, refusing("-march=*|-mcpu=*"), True),
    ],
    ids=["no_openmp", "no_openmp_simd", "ignores_openmp", "no_native_target"],
)
def test_a_compiler_that_lacks_a_flag_still_builds_the_kernels(monkeypatch, tmp_path, factor, script, has_threads):
    use_compiler(monkeypatch, tmp_path / "cxx", script)
    built = []
    monkeypatch.setattr(cpu, "build_library", lambda *given: built.append(toolchain.build_library(*given)) or built[-1])
    param = np.zeros(10**6, np.float32)  # enough for several threads
    with warnings.catch_warnings(action="error"):
        rule(f"param -= {factor} * grad")([param]).step([np.ones_like(param)])
    assert (param == -factor).all()
    assert [cpu.thread_count(module, 2, param.size) for module in built] == [2 if has_threads else 1]


BROKEN = {
    "fails": 'echo "cannot execute cc1plus" >&2; exit 1',
    "writes_nothing": "exit 0",
    "writes_no_library": 'for last; do :; done; [ "$last" = - ] || echo text > "$last"',
    "too_old": f'{CXX} "$@" -D__builtin_bit_cast=unknown',
}


@pytest.mark.parametrize("script", BROKEN.values(), ids=BROKEN)
def test_a_broken_compiler_gives_a_warning_and_numpy(monkeypatch, tmp_path, script):
    use_compiler(monkeypatch, tmp_path / "cxx", script)
    Optimizer, param = rule("param -= 16 * grad"), np.zeros(3)
    with pytest.warns(UserWarning, match=r"the C\+\+ compiler does not work"):
        Optimizer([param]).step([np.ones(3)])
    assert (param == -16).all()
    with warnings.catch_warnings(action="error"):
        Optimizer([param], backend="numpy").step([np.ones(3)])
        with pytest.raises(optgen.BackendError, match=r"the C\+\+ compiler does not work"):
            Optimizer([param], backend="cpu").step([np.ones(3)])
    assert (param == -32).all()


def test_a_broken_compiler_gives_a_warning_and_plain_xla(monkeypatch, tmp_path):
    import jax

    use_compiler(monkeypatch, tmp_path / "cxx", BROKEN["fails"])
    tx, params = optgen.optax.load("sgd")(learning_rate=0.25), [jax.numpy.ones(3)]
    with pytest.warns(UserWarning, match="cannot execute cc1plus"):
        lowered = jax.jit(tx.step).lower(params, tx.init(params), params)
    assert "optgen_step" not in lowered.as_text()
    assert lowered.compile()(params, tx.init(params), params)[0][0].tolist() == [0.75] * 3


def test_a_broken_compiler_on_the_path_gives_way_to_the_next(monkeypatch, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    use_compiler(monkeypatch, tmp_path / "c++", BROKEN["fails"])
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    script = "from optgen.runtime.toolchain import require_cxx; print(*require_cxx().command)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "g++\n"


LOADED_BY_ANOTHER = """
import ctypes, importlib.metadata
ctypes.CDLL(next(file.locate() for file in importlib.metadata.files("nvidia-cuda-nvrtc") if "libnvrtc.so" in file.name))
from optgen.runtime.toolchain import build_cuda
print(build_cuda('extern "C" __global__ void sine(float* x) { x[0] = sinf(x[1]); }', "sm_90")[:4])
"""


def test_nvrtc_compiles_after_another_library_has_loaded_it(monkeypatch, tmp_path):
    """JAX's plugin loads it so, without the library of builtins beside it."""
    monkeypatch.setenv("OPTGEN_CACHE_DIR", str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", LOADED_BY_ANOTHER], text=True) == "b'\\x7fELF'\n"


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_the_cache_works_on_a_file_system_without_locks(monkeypatch, tmp_path, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setenv("OPTGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert [cached_bytes(["key"], ".bin", lambda x=x: x) for x in (b"first", b"second")] == [b"first"] * 2
