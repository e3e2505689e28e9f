"""Compiles generated source with the system's C++ compiler or NVRTC, through a disk cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optgen.cache import cached, cached_bytes
from optgen.errors import BackendError

# Without contraction a value rounds the same way in every loop, so results do not depend on layout or storage.
CXX_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
NVRTC_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--ptxas-options=-warn-spills")

# The CPU's kernels get the first of each list that the compiler can build with. Apple's clang, for one, has no OpenMP.
_OPENMP_FLAGS = (("-fopenmp",), ("-fopenmp-simd",), ())
_IS_X86 = platform.machine() in ("x86_64", "AMD64")
_TARGET_FLAGS = (("-march=native", "-mprefer-vector-width=512") if _IS_X86 else ("-mcpu=native",), ())
# This needs what the kernels need: C's headers, a builtin of GCC 11 and Clang 9, and with OpenMP its library.
_PROBE = """
#include <limits.h>
extern "C" int bits(float x) { return __builtin_bit_cast(int, x); }
#ifdef _OPENMP
extern "C" int omp_get_max_threads();
extern "C" int threads() { return omp_get_max_threads(); }
#endif
"""


class Compiler(NamedTuple):
    """A C++ compiler that has built a library which this process could load."""

    command: tuple[str, ...]
    cpu_flags: tuple[str, ...]  # the fastest that it takes


def require_cxx() -> Compiler:
    """Returns the compiler in $CXX, or else the first usual one on the path that works."""
    named = tuple(shlex.split(os.environ.get("CXX", "")))
    commands = [named] if named else [("c++",), ("g++",), ("clang++",)]
    faults = []
    for command in commands:
        if shutil.which(command[0]):
            if isinstance(found := _probe(command), Compiler):
                return found
            faults.append(found)
    if faults:
        raise BackendError(f"the C++ compiler does not work, or is older than GCC 11: {faults[0]}")
    hint = f"CXX names `{named[0]}`, which is not a program" if named else "install g++ or clang++, or set CXX"
    raise BackendError(f"no C++ compiler was found: {hint}")


def find_cxx() -> Compiler | None:
    """Returns the compiler, or warns and returns None, for a caller that has a slower way to go on."""
    try:
        return require_cxx()
    except BackendError as error:
        warnings.warn(f"optgen cannot build its kernels, so NumPy or plain XLA runs the step: {error}", stacklevel=1)
        return None


@functools.cache
def _probe(command: tuple[str, ...]) -> Compiler | str:
    """Returns the compiler with its fastest flags, or else the error that it gave with its plainest."""
    for openmp, target in itertools.product(_OPENMP_FLAGS, _TARGET_FLAGS):
        flags = ("-O3", *openmp, *target)
        try:
            _load(_PROBE, (*command, *CXX_FLAGS, *flags))
        except BackendError as error:
            fault = str(error)
        else:
            return Compiler(command, flags)
    return fault


def build_library(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    return _load(source, (*require_cxx().command, *CXX_FLAGS, *flags))


def _load(source: str, command: tuple[str, ...]) -> ctypes.CDLL:
    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="optgen-") as folder:
            output = Path(folder, "kernels.so")
            _run([*command, "-x", "c++", "-", "-o", str(output)], source)
            return output.read_bytes()

    try:
        with cached([source, *command, _identity(command)], ".so", build) as path:
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(f"could not build or load the compiled kernels: {error}") from error


@functools.cache
def _identity(command: tuple[str, ...]) -> str:
    """Hashes the compiler's predefined macros, which tell its version and what -march=native means here."""
    return hashlib.sha256(f"{sys.platform}{_run([*command, '-x', 'c++', '-E', '-dM', '-'], '')}".encode()).hexdigest()


def _run(command: list[str], text: str) -> str:
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode:
        raise BackendError(f"`{shlex.join(command)}` failed:\n{result.stderr[:4000]}")
    return result.stdout


def cuda_module(name: str) -> Any:
    """Imports `driver` or `nvrtc` from NVIDIA's bindings."""
    try:
        return __import__("cuda.bindings", fromlist=[name]).__dict__[name]
    except (ImportError, KeyError) as error:
        raise BackendError("the CUDA backend needs NVIDIA's Python packages: install optgen's `cuda` extra") from error


def load_nvrtc() -> tuple[Any, tuple[int, int]]:
    """Returns NVIDIA's bindings for NVRTC, ready to compile, and NVRTC's version."""
    nvrtc = cuda_module("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise BackendError(f"NVRTC could not be loaded; install optgen's `cuda` extra ({error})") from error
    _load_builtins(major, minor)
    return nvrtc, (major, minor)


@functools.cache
def _load_builtins(major: int, minor: int) -> None:
    """Loads NVRTC's library of builtins. NVRTC opens it by its bare name, which the wheel of 13.0 leaves unfindable.

    NVIDIA's bindings load it only if they are the first to load NVRTC, and JAX's plugin often comes before them.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    if nvrtc_path := load_nvidia_dynamic_lib("nvrtc").abs_path:
        builtins = Path(nvrtc_path).with_name(f"libnvrtc-builtins.so.{major}.{minor}")
        if builtins.exists():
            ctypes.CDLL(str(builtins))


def build_cuda(source: str, architecture: str, revise: Callable[[str, str], str] | None = None) -> bytes:
    """Builds a cubin for an architecture such as "sm_90", or PTX for one such as "compute_90". It needs no GPU.

    `revise` gets the source and the compiler's warnings, spills among them. While it changes the source, that is built.
    """
    nvrtc, version = load_nvrtc()
    options = [*NVRTC_FLAGS, f"--gpu-architecture={architecture}"]

    def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
        if result[0]:
            raise BackendError(f"NVRTC failed: {result[0].name}")
        return result[1:]

    def read(program: Any, kind: str) -> bytes:
        (size,) = checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program))
        buffer = bytearray(size)
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
        return bytes(buffer)

    def build(text: str = source) -> bytes:
        (program,) = checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            log = read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise BackendError(f"NVRTC could not compile for {architecture}:\n{log[:4000]}")
            code = read(program, "CUBIN" if architecture.startswith("sm_") else "PTX")
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        return code if revise is None or (revised := revise(text, log)) == text else build(revised)

    return cached_bytes([source, *options, str(version), str(revise is None)], ".cubin", build)
