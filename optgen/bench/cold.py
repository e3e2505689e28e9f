"""Measures what it costs to start: the time to the first step with empty caches, and the memory beyond the state."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

from optgen.bench.case import BenchCase, numpy_arrays, torch_arrays
from optgen.bench.contenders import Lineup, contenders_of, optimizer_step, shared_arrays
from optgen.bench.devices import Device, find_device, optional_module

_IMPORTED_ON_FIRST_USE = (
    *("filelock", "jinja2", "platformdirs", "cuda.bindings.driver", "cuda.bindings.nvrtc"),  # by optgen
    "torch._dynamo",  # by every torch optimizer
)
# torch.compile keeps its precompiled headers under TMPDIR, wherever the rest of its cache is.
_CACHE_VARIABLES = ("OPTGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


def cold_first_step_ms(case: BenchCase, device_name: str, lineup: Lineup, name: str) -> float:
    """Times one contender to the end of its first step, imports aside, in a new process."""
    with (
        tempfile.TemporaryDirectory(prefix="optgen-") as caches,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_first_step_ms, case, device_name, lineup, name, caches).result()


def _first_step_ms(case: BenchCase, device_name: str, lineup: Lineup, name: str, caches: str) -> float:
    os.environ.update(dict.fromkeys(_CACHE_VARIABLES, caches))
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    tempfile.tempdir = None  # so that TMPDIR is read again
    device = find_device(device_name)
    for module in _IMPORTED_ON_FIRST_USE:
        optional_module(module)
    contenders = contenders_of(case, device, lineup, shared_arrays(case, device))
    return next(contender for contender in contenders if contender.name == name).start(device.synchronize)[1]


def memory_beyond_state(case: BenchCase, device: Device) -> int:
    """Measures the peak bytes of making an optimizer and taking three steps, less those of its state."""
    # On the CPU the arrays are NumPy's, since Python cannot trace what torch allocates.
    arrays = numpy_arrays(case) if device.name == "cpu" else torch_arrays(case, device.name)

    def run() -> None:
        step = optimizer_step(case, arrays, device.name)
        for _ in range(3):
            step()
        device.synchronize()

    run()  # Compiling is left out of the count.
    device.free_bytes()  # This collects the first optimizer.
    return device.peak_bytes(run) - case.state_bytes
