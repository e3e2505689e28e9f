"""The CUDA backend: NVRTC and the driver API, on the caller's context and stream. It never syncs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.emit.native.module import UPLOAD_WORDS, emit_cuda, without_spills
from optgen.errors import BackendError
from optgen.ir.stages import Schedule
from optgen.plan.geometry import THREADS, ceil_div
from optgen.plan.step import Target
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.native.blueprint import WORD
from optgen.runtime.native.cuda_driver import LEGACY_STREAM, driver
from optgen.runtime.native.filler import Words
from optgen.runtime.native.launches import Launch
from optgen.runtime.native.runner import Kernels, NativeBackend
from optgen.runtime.toolchain import build_cuda

# From a kernel's name, its number of blocks and the address of its arguments' addresses, to a function of the stream.
Launcher = Callable[[str, int, int], Callable[[int], None]]
_AS_IT_IS = contextlib.nullcontext()


class CudaKernels(Kernels):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._upload = np.zeros(2 + max(UPLOAD_WORDS), np.int64)
        self._upload_arguments = np.array([self._upload.ctypes.data], np.uint64)
        address = self._upload_arguments.ctypes.data
        self._uploads = [launcher(f"optgen_upload_{size}", ceil_div(size, THREADS), address) for size in UPLOAD_WORDS]

    def bind(self, step: npt.NDArray[Any], launches: Sequence[Launch], elements: int) -> Callable[[int], None]:
        table = np.array([(0, first, count, *rest) for _, first, count, rest in launches], np.int64)
        arguments = np.array([(step.ctypes.data, row.ctypes.data) for row in table], np.uint64)
        calls = [
            self._launcher(f"optgen_{launch.kernel}", launch.count, row.ctypes.data)
            for launch, row in zip(launches, arguments, strict=True)
        ]

        def run(stream: int, _alive: object = (table, arguments)) -> None:
            for call in calls:
                call(stream)

        return run

    def write(self, address: int, words: Words, stream: int) -> None:
        small, large = UPLOAD_WORDS
        for start in range(0, len(words), large):
            part = words[start : start + large]
            self._upload[0], self._upload[1], self._upload[2 : 2 + len(part)] = address + WORD * start, len(part), part
            self._uploads[len(part) > small](stream)


@functools.lru_cache(maxsize=128)
def image(schedule: Schedule, capability: int) -> bytes:
    """Compiles the module for a GPU of this compute capability, in the form that cuModuleLoadData takes."""
    return build_cuda(emit_cuda(schedule), driver().architecture(capability), without_spills(schedule))


@functools.cache
def _module(context_id: int, code: bytes) -> Any:
    """Loads a module for good, since a captured graph may launch its kernels at any time."""
    return driver().cuModuleLoadData(code)


class CudaBackend(NativeBackend):
    target: Target = "cuda"

    def __init__(self, library: Library, like: Array) -> None:
        super().__init__(library, like)
        self._driver = driver()
        _, _, number = self.device.partition(":")
        self._number = int(number or 0)
        # PyCUDA's arrays name no device, and it allocates in whichever context is current.
        self._may_switch = bool(number)
        self._context = self._driver.context_of(*library.addresses([like])) or (
            self._driver.primary_context(self._number) if number else self._driver.current_context()
        )
        if not self._may_switch:
            self.current()

    def current(self) -> contextlib.AbstractContextManager[object]:
        context = self._driver.current_context()
        if context and context == self._context:
            return _AS_IT_IS
        if self._may_switch:
            return self._driver.pushed(self._context)
        which = "another" if context else "no"
        raise BackendError(f"{which} CUDA context is current in this thread: push the one that holds the parameters")

    def stream(self, given: int | None) -> int:
        return (self.library.stream(self._number) if given is None else given) or LEGACY_STREAM

    def is_capturing(self, stream: int | None) -> bool:
        handle = self.stream(stream)
        with self.current():  # Every step asks this first, so a wrong context is refused before any allocation.
            return handle != LEGACY_STREAM and bool(self._driver.cuStreamIsCapturing(handle))

    def shared_words(self, count: int) -> tuple[Words, int]:
        return self._driver.mapped_words(count)

    def load(self, schedule: Schedule) -> Kernels:
        cuda = self._driver
        module = _module(int(cuda.cuCtxGetId(self._context)), image(schedule, cuda.capability(cuda.cuCtxGetDevice())))
        launch_kernel, stream_of = cuda.api.cuLaunchKernel, functools.lru_cache(maxsize=8)(cuda.api.CUstream)

        def launcher(name: str, blocks: int, arguments: int) -> Callable[[int], None]:
            # This also loads the kernel's code, which the driver would otherwise put off until its first launch.
            function = cuda.cuModuleGetFunction(module, name.encode())

            def launch(stream: int) -> None:
                (status,) = launch_kernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream_of(stream), arguments, 0)
                if status:
                    raise cuda.failure(f"launching {name}", status)

            return launch

        return CudaKernels(launcher)
