"""Launches a kernel with a bug, to show that a sanitizer's tool sees optgen's launches: planted memcheck|racecheck"""

import sys

import numpy as np

from optgen.runtime.native.cuda_driver import LEGACY_STREAM, driver
from optgen.runtime.toolchain import build_cuda

THREADS = 256
SOURCE = """
extern "C" __global__ void optgen_planted_for_memcheck(int* values) { values[threadIdx.x + 1] = 1; }

extern "C" __global__ void optgen_planted_for_racecheck(int* values) {
    __shared__ volatile int shared[256];
    shared[threadIdx.x] = threadIdx.x;
    values[threadIdx.x] = shared[255 - threadIdx.x];
}
"""


def launch(tool: str) -> None:
    cuda = driver()
    with cuda.pushed(cuda.primary_context(0)):
        module = cuda.cuModuleLoadData(build_cuda(SOURCE, cuda.architecture(cuda.capability(cuda.cuCtxGetDevice()))))
        kernel = cuda.cuModuleGetFunction(module, f"optgen_planted_for_{tool}".encode())
        values = np.array([int(cuda.cuMemAlloc(4 * THREADS))], np.uint64)
        arguments = np.array([values.ctypes.data], np.uint64)
        cuda.cuLaunchKernel(kernel, 1, 1, 1, THREADS, 1, 1, 0, LEGACY_STREAM, arguments.ctypes.data, 0)
        cuda.cuCtxSynchronize()


if __name__ == "__main__":
    launch(sys.argv[1])
