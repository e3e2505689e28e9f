"""The CPU backend: generated C++, built by the system's compiler, and one native call a step."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.emit.native.module import emit_cpp
from optgen.ir.stages import Schedule
from optgen.plan.geometry import most_threads
from optgen.plan.step import Target
from optgen.process import is_forked
from optgen.runtime.libraries.base import Library
from optgen.runtime.native.filler import Words
from optgen.runtime.native.launches import Launch
from optgen.runtime.native.runner import Kernels, NativeBackend
from optgen.runtime.toolchain import build_library, require_cxx


@functools.lru_cache(maxsize=128)
def build(schedule: Schedule) -> ctypes.CDLL:
    module = build_library(emit_cpp(schedule), require_cxx().cpu_flags)
    module.optgen_run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
    module.optgen_run.restype = None
    return module


def launch_table(schedule: Schedule, launches: Sequence[Launch]) -> Words:
    kernels = [*(f"pass_{index}" for index in range(len(schedule.passes))), "sort"]
    return np.array([(kernels.index(kernel), first, count, *rest) for kernel, first, count, rest in launches], np.int64)


def thread_count(module: ctypes.CDLL, wanted: int, elements: int) -> int:
    """Chooses a step's number of threads. If `wanted` is 0, OpenMP decides. Without OpenMP there is one."""
    most = most_threads(elements)
    # OpenMP's threads do not survive a fork, and it would wait for them.
    is_serial = most == 1 or is_forked() or not hasattr(module, "optgen_threads")
    return 1 if is_serial else min(wanted or module.optgen_threads(), most)


class CpuKernels(Kernels):
    def __init__(self, schedule: Schedule, library: Library) -> None:
        self._schedule, self._module, self._library = schedule, build(schedule), library

    def bind(self, step: npt.NDArray[Any], launches: Sequence[Launch], elements: int) -> Callable[[int], None]:
        module, library, table = self._module, self._library, launch_table(self._schedule, launches)
        arguments = (step.ctypes.data_as(ctypes.c_void_p), table.ctypes.data_as(ctypes.c_void_p), len(launches))
        return lambda _stream: module.optgen_run(*arguments, thread_count(module, library.threads(), elements))

    def write(self, address: int, words: Words, stream: int) -> None:
        ctypes.memmove(address, words.tobytes(), words.nbytes)


class CpuBackend(NativeBackend):
    target: Target = "cpu"

    def load(self, schedule: Schedule) -> Kernels:
        return CpuKernels(schedule, self.library)
