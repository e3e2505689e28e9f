"""Runs the real host code, NVRTC and NVIDIA's bindings against a fake driver, which takes a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
# These need torch's CUDA build or a real device; or each compiles more kernels, and adds no call to the driver.
LEFT_OUT = ["torch", "2_to_the_31", "side_stream", "not_rounded", "66000"]
KINDS = [f"{library}-{kind}" for library in ("cupy", "pycuda") for kind in ("plain", "clipped", "sparse")]


def test_the_cuda_backend_on_a_fake_driver():
    pytest.importorskip("cuda.bindings")
    files = [str(FOLDER / name) for name in ("on_fake_driver.py", "test_step.py")]
    files += [f"{FOLDER / 'test_kinds.py'}::test_matches_the_reference[{kind}]" for kind in KINDS]
    options = ["-q", "-p", "tests.support.fake_gpu", "-p", "no:cacheprovider", "-k", f"not ({' or '.join(LEFT_OUT)})"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=FOLDER.parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
