"""A pytest plugin that puts the fake driver, CuPy and PyCUDA in the place of the real ones, for a whole process."""

import ctypes
import dataclasses
import functools
from pathlib import Path

import pytest

from optgen.runtime.toolchain import build_library
from tests.support import fake_cupy, fake_pycuda
from tests.support.fake_driver import GPU


def pytest_plugin_registered(plugin):
    if hasattr(plugin, "has_gpu"):
        plugin.has_gpu = lambda: True


def install():
    """Also for a process that pytest does not run."""
    for fake in (GPU, fake_cupy, fake_pycuda):
        fake.install()
    GPU.stack[:] = GPU.primary[:1]


def pytest_sessionstart():
    install()


@pytest.fixture(autouse=True)
def driver():
    """With the first device's primary context current, as a test must leave it."""
    GPU.stack[:] = GPU.primary[:1]
    GPU.graphs.clear()
    yield GPU
    assert not GPU.has_written_freed_memory()
    assert not GPU.faults
    assert GPU.stack == GPU.primary[:1]


@functools.cache
def _xla_stream():
    import jax

    from optgen.runtime.native import ffi_handler

    source = Path(__file__).with_name("fake_xla_stream.cpp").read_text()
    shim = build_library(f"{source}// {jax.lib.__version__}", ["-w", "-isystem", jax.ffi.include_dir()])
    stream, drain = GPU.new_stream(GPU.primary[1]), ctypes.CFUNCTYPE(None)(GPU.drain)
    shim.fake_install(ffi_handler.handler().optgen_step_cuda, ctypes.c_void_p(stream), drain)
    jax.ffi.register_ffi_target("optgen_step_cuda", jax.ffi.pycapsule(shim.fake_handler), "cpu")
    return stream, drain


@pytest.fixture
def xla_stream(monkeypatch):
    """Sends JAX's steps on the CPU to the CUDA handler, with this stream of the second device."""
    from optgen.runtime.native import ffi

    run = ffi.run
    monkeypatch.setattr(ffi, "run", lambda step, *arguments: run(dataclasses.replace(step, target="cuda"), *arguments))
    return _xla_stream()[0]
