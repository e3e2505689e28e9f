"""Builds the C++ handler that XLA calls, and hands it each step's layout and kernels."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from typing import Any

import jax
import jaxlib.version
import numpy as np
import numpy.typing as npt

from optgen.bundled import bundled
from optgen.emit.native.module import UPLOAD_WORDS, emit_cpp
from optgen.errors import BackendError
from optgen.plan.geometry import THREADS
from optgen.runtime.native import cpu, cuda
from optgen.runtime.native.cuda_driver import driver
from optgen.runtime.native.ffi_layout import CallLayout
from optgen.runtime.toolchain import build_library

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # as JAX's lowering names them, and as its registry of targets does
_DLOPEN = ("-Wl,--no-as-needed", "-ldl") if sys.platform == "linux" else ()  # apart from libc before glibc 2.34
# Each plan and what it points to, kept for good, since an executable may run at any time.
_registered: dict[int, tuple[npt.NDArray[np.int64], object]] = {}


def target_name(platform: str) -> str:
    return f"optgen_step_{platform}"


@functools.cache
def handler() -> ctypes.CDLL:
    macros = {"THREADS": THREADS, "SMALL_UPLOAD": UPLOAD_WORDS[0], "LARGE_UPLOAD": UPLOAD_WORDS[1]}
    # Naming jaxlib's version keeps each one's build apart in the cache.
    flags = (*(f"-D{name}={value}" for name, value in macros.items()), f"-DJAXLIB={jaxlib.version.__version__}")
    source = (bundled("templates") / "ffi.cpp").read_text(encoding="utf-8")
    module = build_library(source, ("-O1", "-w", *flags, "-isystem", jax.ffi.include_dir(), *_DLOPEN))
    module.optgen_register.argtypes = (ctypes.c_int64, ctypes.c_void_p)
    module.optgen_register.restype = None
    return module


@functools.cache
def _register_target(platform: str) -> None:
    name = target_name(platform)
    capsule = jax.ffi.pycapsule(getattr(handler(), name))  # type: ignore[no-untyped-call]
    jax.ffi.register_ffi_target(name, capsule, PLATFORMS[platform])


def _capability() -> int:
    """Returns the GPUs' compute capability. They must all be alike, since lowering is not told which will run."""
    api = driver()
    found = {api.capability(api.cuDeviceGet(number)) for number in range(api.cuDeviceGetCount())}
    if len(found) != 1:
        raise BackendError("the visible GPUs differ in compute capability")
    return found.pop()


def register(layout: CallLayout, platform: str) -> int:
    """Hands a step to the handler. Returns a key that follows from the content, so that JAX's caches stay right."""
    _register_target(platform)
    schedule = layout.schedule
    names = [f"optgen_{launch.kernel}".encode() for launch in layout.launches]
    kernels = (ctypes.c_char_p * len(names))(*names)
    code: Any
    if platform == "cuda":
        code = identity = cuda.image(schedule, _capability())
        launches = np.array([(0, first, count, *rest) for _, first, count, rest in layout.launches], np.int64)
        threads = 0
    else:
        module = cpu.build(schedule)
        code, identity = module.optgen_run, emit_cpp(schedule).encode()
        launches, threads = cpu.launch_table(schedule, layout.launches), cpu.thread_count(module, 0, layout.elements)
    arrays = (layout.words, layout.relocations, launches)
    digest = hashlib.sha256(b"".join([identity, *names, *(array.tobytes() for array in arrays)])).digest()
    key = int.from_bytes(digest[:8], signed=True)
    fields = {  # those of `Plan` in templates/ffi.cpp, in its order
        "words": layout.words.ctypes.data,
        "word_count": len(layout.words),
        "step_words": layout.step_words,
        "block_words": layout.block_words,
        "relocations": layout.relocations.ctypes.data,
        "relocation_count": len(layout.relocations),
        "launches": launches.ctypes.data,
        "launch_count": len(launches),
        "setup_count": layout.setup_count,
        "kernels": ctypes.addressof(kernels),
        "code": ctypes.cast(code, ctypes.c_void_p).value,
        "threads": threads,
    }
    plan, _ = _registered.setdefault(key, (np.array([*fields.values()], np.int64), (arrays, kernels, code)))
    handler().optgen_register(key, plan.ctypes.data)
    return key
