"""What only a fresh process can tell: the time from a spec to its first step, and the memory beyond the state."""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from optgen.bench.case import BenchCase, numpy_arrays, torch_arrays
from optgen.bench.contenders import optimizer_step
from optgen.bench.devices import find_device, optional_module

_IMPORTED_ON_FIRST_USE = ("filelock", "jinja2", "platformdirs", "cuda.bindings.driver", "cuda.bindings.nvrtc")


def measure_cold(case: BenchCase, device_name: str) -> tuple[float, int]:
    """The milliseconds to a first step with an empty cache, imports aside, and the peak bytes beyond the state."""
    with (
        tempfile.TemporaryDirectory(prefix="optgen-") as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_measure, case, device_name, cache).result()


def _measure(case: BenchCase, device_name: str, cache: str) -> tuple[float, int]:
    os.environ["OPTGEN_CACHE_DIR"] = cache
    device = find_device(device_name)
    for name in _IMPORTED_ON_FIRST_USE:
        optional_module(name)
    arrays = numpy_arrays(case) if device.name == "cpu" else torch_arrays(case, device.name)

    def run(steps: int) -> None:
        step = optimizer_step(case, arrays, device.name)
        for _ in range(steps):
            step()
        device.synchronize()

    device.synchronize()
    start = time.perf_counter()
    run(1)
    elapsed = time.perf_counter() - start
    device.free_bytes()  # collects the first optimizer
    return 1e3 * elapsed, device.peak_bytes(functools.partial(run, 3)) - case.state_bytes
