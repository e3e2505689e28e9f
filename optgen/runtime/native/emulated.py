"""The CUDA backend without a GPU: the same kernel.cu, tables and launches, run by `templates/emulator.cpp.j2`."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optgen.emit.native.headers import pasted
from optgen.emit.native.module import emit_cuda
from optgen.emit.render import render
from optgen.errors import BackendError
from optgen.ir.stages import Schedule
from optgen.plan import geometry
from optgen.plan.step import Target
from optgen.runtime.libraries.base import Array
from optgen.runtime.native.cuda import CudaKernels
from optgen.runtime.native.runner import Kernels, NativeBackend
from optgen.runtime.toolchain import build_library

# The emulator is unoptimized, since compiling takes longer than any test's run. The sanitizer's hooks call its own race
# detector, so that flag goes to the compiler proper, where the linker does not see it and add its library.
FLAGS = (
    *("-O0", "-fno-strict-aliasing", "-fvisibility=hidden", "-w"),
    *("-Xpreprocessor", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
)
FAULTS = (
    None,
    "threads wait for each other",
    "an access is misaligned",
    "a warp mask leaves a lane out",
    "two threads of a block race",
    "two blocks race",
    "shared memory is read before it is written",
)
_GARBAGE = 0x7FF47FC47FF47FC4  # a NaN in each float format, and a huge index
_ONE_AT_A_TIME = threading.Lock()  # The emulator's threads and shared memory are static.


class _Emulator(NamedTuple):
    """The context of `emulator.cpp.j2`."""

    math: str
    machine: str
    source: str
    threads: int = geometry.THREADS
    warp: int = geometry.WARP


def emulator_source(kernel: str) -> str:
    machine = "\n".join(map(pasted, ["emulator_machine.h", "race_detector.h", "emulator_threads.h"]))
    return render("emulator.cpp.j2", _Emulator(pasted("math.h"), machine, kernel))


def build_emulator(kernel: str) -> ctypes.CDLL:
    return build_library(emulator_source(kernel), FLAGS)


def emulate(module: ctypes.CDLL, name: str, blocks: int, arguments: Any) -> str | None:
    """Runs a kernel, given the address of its arguments' addresses. Returns the fault that it has, if any."""
    with _ONE_AT_A_TIME:
        return FAULTS[int(module.emulate(getattr(module, name), blocks, ctypes.cast(arguments, ctypes.c_void_p)))]


@functools.lru_cache(maxsize=128)
def _build(schedule: Schedule) -> ctypes.CDLL:
    return build_emulator(emit_cuda(schedule))


class EmulatedBackend(NativeBackend):
    target: Target = "cuda"

    def scratch(self, words: int) -> Array:
        """Returns scratch that is full of garbage, as a GPU's allocator may leave it."""
        block = super().scratch(words)
        self.library.to_numpy(block).view(np.int64).fill(_GARBAGE)
        return block

    def load(self, schedule: Schedule) -> Kernels:
        module = _build(schedule)

        def launcher(name: str, blocks: int, arguments: int) -> Callable[[int], None]:
            def launch(_stream: int) -> None:
                if fault := emulate(module, name, blocks, arguments):
                    raise BackendError(f"in the emulated kernel {name}, {fault}")

            return launch

        return CudaKernels(launcher)
