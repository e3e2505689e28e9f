"""The CPU and a CUDA device: how to wait for one, how much memory it has left, and how fast it copies."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import platform
import re
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from optgen.bench.case import Stepper
from optgen.errors import BackendError


def optional_module(name: str) -> Any:
    """Imports a module, or gives None if it is not installed, or does not load here."""
    try:
        return importlib.import_module(name)
    except Exception:  # a build for another torch, or for a GPU, fails in ways of its own
        return None


class Host:
    name = "cpu"  # also that of its fastest backend
    backends: tuple[str, ...] = ("cpu", "numpy", "xla")
    copy_size = 2**28  # well beyond the caches
    fewest_steps = 1  # between two syncs

    def describe(self) -> str:
        model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
        return f"{model[1] if model else platform.machine()}, {_core_count()} cores"

    def synchronize(self) -> None:
        pass

    def free_bytes(self) -> float:
        gc.collect()
        available = re.search(r"MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"))
        free = int(available[1]) * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
        with contextlib.suppress(ValueError):  # a container's limit, where there is one
            held = re.search(r"^anon (\d+)", _read("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
            free = min(free, int(_read("/sys/fs/cgroup/memory.max")) - (int(held[1]) if held else 0))
        return free

    def copier(self) -> Stepper:
        """Reads `copy_size` bytes and writes as many, on every core.

        In place, as a step does: a CPU would first read a separate target, and so seem slower than it is.
        """
        source = np.resize(np.random.default_rng(0).random(4099), self.copy_size // 8)
        sources = np.array_split(source, _core_count())
        pool = ThreadPoolExecutor(len(sources))
        return lambda: list(pool.map(np.negative, sources, sources))

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Measures the most that Python and NumPy hold during the work, beyond what they held before."""
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class Gpu:
    name = "cuda"
    backends: tuple[str, ...] = ("cuda", "xla")
    copy_size = 2**30
    fewest_steps = 10

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def describe(self) -> str:
        return str(self._torch.cuda.get_device_name())

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()

    def free_bytes(self) -> float:
        gc.collect()
        self._torch.cuda.empty_cache()
        return float(self._torch.cuda.mem_get_info()[0])

    def copier(self) -> Stepper:
        source = self._torch.randn(self.copy_size // 4, device="cuda")
        target = self._torch.empty_like(source)
        return lambda: target.copy_(source)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        cuda = self._torch.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        work()
        return int(cuda.max_memory_allocated() - before)


Device = Host | Gpu


def find_device(name: str | None) -> Device:
    """Returns the named device, or by default the GPU if torch sees one."""
    # Left alone, JAX takes three quarters of a GPU at once.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if name == "cpu":
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    elif (torch := optional_module("torch")) is not None and torch.cuda.is_available():
        return Gpu(torch)
    if name == "cuda":
        raise BackendError("timing on a GPU needs torch, and a CUDA device that it can see")
    return Host()


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
