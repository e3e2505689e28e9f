import functools
import gc
import os
from pathlib import Path

import ml_dtypes  # noqa: F401  # so that tests can name "bfloat16" to NumPy
import pytest

# Kept between runs, and apart from the user's own kernels.
os.environ.setdefault("OPTGEN_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "test-cache"))
# JAX would otherwise take most of a GPU that torch and CuPy also need.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Threads that spin while they wait would take the core of the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# With torch, JAX and every compiled rule in memory, each full collection is slow, so they are made rare.
gc.set_threshold(50_000, 20)


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")
