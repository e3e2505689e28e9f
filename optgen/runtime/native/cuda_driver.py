"""The CUDA driver API, through NVIDIA's bindings. Contexts and streams are plain integers here."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.errors import BackendError
from optgen.runtime.toolchain import cuda_module, load_nvrtc

# This is what torch, CuPy and PyCUDA mean by stream 0. The bindings can be set to read 0 as a stream for each thread.
LEGACY_STREAM = 1
_PAGE_WORDS = 8192


class Driver:
    """Each `cu...` attribute is that call, raising on failure and returning its one result."""

    def __init__(self) -> None:
        self.api = cuda_module("driver")
        try:
            (status,) = self.api.cuInit(0)
        except RuntimeError as error:
            raise BackendError(f"the CUDA driver could not be loaded: {error}") from error
        if status:
            raise self.failure("cuInit", status)
        self._spare_words: dict[int, tuple[npt.NDArray[np.int64], int]] = {}
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.api, name)

        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            if result[0]:
                raise self.failure(name, result[0])
            return result[-1]

        setattr(self, name, call)
        return call

    def failure(self, what: str, status: Any) -> BackendError:
        _, reason = self.api.cuGetErrorString(status)
        return BackendError(f"{what} failed with {status.name}" + (f": {reason.decode()}" if reason else ""))

    def current_context(self) -> int:
        """Returns this thread's context, or 0 if there is none."""
        return int(self.cuCtxGetCurrent())

    def primary_context(self, number: int) -> int:
        """Retains a device's primary context for good, since its modules and graphs may outlive any optimizer."""
        return int(self.cuDevicePrimaryCtxRetain(self.cuDeviceGet(number)))

    def context_of(self, address: int) -> int:
        """Returns the context of an address.

        It is 0 for null, and for memory of a stream-ordered pool, which has none.
        """
        status, context = self.api.cuPointerGetAttribute(
            self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, address
        )
        return 0 if status else int(context)

    @contextlib.contextmanager
    def pushed(self, context: int) -> Iterator[None]:
        self.cuCtxPushCurrent(context)
        try:
            yield
        finally:
            self.cuCtxPopCurrent()

    def capability(self, device: Any) -> int:
        """Returns the compute capability as NVRTC counts it, such as 90 for 9.0."""
        attributes = self.api.CUdevice_attribute
        major = self.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        return int(10 * major + minor)

    def architecture(self, capability: int) -> str:
        """Chooses what NVRTC compiles for. For a GPU newer than NVRTC that is PTX, and the driver does the rest."""
        nvrtc, (major, _) = load_nvrtc()
        _, known = nvrtc.nvrtcGetSupportedArchs()
        if (supported := self.cuDriverGetVersion() // 1000) < major:
            raise BackendError(
                f"this NVIDIA driver runs CUDA {supported}, but NVRTC is from CUDA {major}: update the driver, "
                f"or install `cuda-bindings[all]=={supported}.*` and uninstall nvidia-cuda-nvrtc"
            )
        if capability < min(known):
            raise BackendError(
                f"this GPU has compute capability {capability / 10}, and NVRTC {major} needs {min(known) / 10} or more"
            )
        return f"sm_{capability}" if capability in known else f"compute_{max(x for x in known if x < capability)}"

    def mapped_words(self, count: int) -> tuple[npt.NDArray[np.int64], int]:
        """Returns zeroed host memory that the current context's kernels can write, and its address for them.

        It is never freed: that would wait for the device, and spoil any graph being captured when the collector ran.
        """
        context = int(self.cuCtxGetId(self.current_context()))
        with self._lock:
            words, address = self._spare_words.get(context, (np.empty(0, np.int64), 0))
            if len(words) < count:
                page = ctypes.c_int64 * max(count, _PAGE_WORDS)
                host = int(self.cuMemHostAlloc(ctypes.sizeof(page), self.api.CU_MEMHOSTALLOC_DEVICEMAP))
                words = np.ctypeslib.as_array(page.from_address(host))
                words[:] = 0
                address = int(self.cuMemHostGetDevicePointer(host, 0))
            self._spare_words[context] = words[count:], address + count * words.itemsize
        return words[:count], address


@functools.cache
def driver() -> Driver:
    return Driver()
