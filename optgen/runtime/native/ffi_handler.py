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

from optgen.emit.native.module import UPLOAD_WORDS, emit_cpp
from optgen.emit.native.tables import Field
from optgen.emit.render import render
from optgen.errors import BackendError
from optgen.plan.geometry import THREADS
from optgen.runtime.native import cpu, cuda
from optgen.runtime.native.cuda_driver import driver
from optgen.runtime.native.ffi_layout import CallLayout
from optgen.runtime.toolchain import build_library

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # as JAX's lowering names them, and as its registry of targets does
_DLOPEN = ("-Wl,--no-as-needed", "-ldl") if sys.platform == "linux" else ()  # apart from libc before glibc 2.34
_PLAN = (
    Field("const i64*", "words", "the kernels' Step, and then the start of the block"),
    Field("i64", "word_count"),
    Field("i64", "step_words"),
    Field("i64", "block_words"),
    Field("const Relocation*", "relocations", "the words that are offsets into a buffer"),
    Field("i64", "relocation_count"),
    Field("const Launch*", "launches"),
    Field("i64", "launch_count"),
    Field("i64", "setup_count", "the first launches, which a block needs only once"),
    Field("const char* const*", "kernels", "CUDA: the name for each launch"),
    Field("void*", "code", "optgen_run, or the image of a CUDA module"),
    Field("i64", "threads", "of the CPU"),
)
# Each plan and what it points to, kept for good, since an executable may run at any time.
_registered: dict[int, tuple[npt.NDArray[np.int64], object]] = {}


def target_name(platform: str) -> str:
    return f"optgen_step_{platform}"


@functools.cache
def handler() -> ctypes.CDLL:
    source = render(
        "ffi.cpp.j2", jaxlib=jaxlib.version.__version__, plan=_PLAN, threads=THREADS, upload_words=UPLOAD_WORDS
    )
    module = build_library(source, ("-O1", "-w", "-isystem", jax.ffi.include_dir(), *_DLOPEN))
    module.optgen_register.argtypes = (ctypes.c_int64, ctypes.c_void_p)
    module.optgen_register.restype = None
    return module


@functools.cache
def _register_target(platform: str) -> None:
    name = target_name(platform)
    capsule = jax.ffi.pycapsule(getattr(handler(), name))  # type: ignore[no-untyped-call]
    jax.ffi.register_ffi_target(name, capsule, PLATFORMS[platform])


def _capability() -> int:
    """Lowering is not told which device will run the step, so all must be alike."""
    api = driver()
    found = {api.capability(api.cuDeviceGet(number)) for number in range(api.cuDeviceGetCount())}
    if len(found) != 1:
        raise BackendError("the visible GPUs differ in compute capability")
    return found.pop()


def register(layout: CallLayout, platform: str, elements: int) -> int:
    """The key under which the handler finds this step. It follows from the content, so JAX's own caches stay right."""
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
        launches, threads = cpu.launch_table(schedule, layout.launches), cpu.thread_count(module, 0, elements)
    arrays = (layout.words, layout.relocations, launches)
    digest = hashlib.sha256(b"".join([identity, *names, *(array.tobytes() for array in arrays)])).digest()
    key = int.from_bytes(digest[:8], signed=True)
    fields = {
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
    plan, _ = _registered.setdefault(
        key, (np.array([fields[field.name] for field in _PLAN], np.int64), (arrays, kernels, code))
    )
    handler().optgen_register(key, plan.ctypes.data)
    return key
