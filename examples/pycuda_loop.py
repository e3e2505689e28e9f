"""Denoises a signal with PyCUDA: a kernel of your own gives the gradient, and optgen steps on the same stream.

PyCUDA compiles that kernel with nvcc, which must be on the path.

    python examples/pycuda_loop.py
"""

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401
from pycuda import compiler, driver, gpuarray

import optgen

LENGTH, THREADS = 4096, 256

# The gradient of the sum of (x[i] - noisy[i])^2 / 2 + smoothness * (x[i + 1] - x[i])^2 / 2, around a ring.
SOURCE = """
__global__ void gradient(float* grad, const float* x, const float* noisy, float smoothness) {
    const int length = gridDim.x * blockDim.x, i = blockIdx.x * blockDim.x + threadIdx.x;
    grad[i] = x[i] - noisy[i] + smoothness * (2 * x[i] - x[(i + 1) % length] - x[(i + length - 1) % length]);
}
"""


def main(steps: int = 300) -> list[float]:
    """Returns the mean squared distance from the clean signal, every tenth step."""
    clean = np.sin(np.linspace(0, 8 * np.pi, LENGTH, endpoint=False, dtype=np.float32))
    noisy = clean + 0.3 * np.random.default_rng(0).standard_normal(LENGTH, np.float32)
    x, target, grad = (gpuarray.to_gpu(array) for array in (noisy, noisy, np.zeros_like(noisy)))
    gradient = compiler.SourceModule(SOURCE).get_function("gradient")
    opt = optgen.load("adamw")([x], lr=0.05, weight_decay=0.0)

    stream, errors = driver.Stream(), []
    for step in range(steps):
        if step % 10 == 0:
            stream.synchronize()
            errors.append(float(np.mean((x.get() - clean) ** 2)))
        gradient(grad, x, target, np.float32(20), block=(THREADS, 1, 1), grid=(LENGTH // THREADS, 1), stream=stream)
        opt.step([grad], stream=stream)
    stream.synchronize()
    print(f"error {errors[0]:.4f} -> {errors[-1]:.4f}")
    return errors


if __name__ == "__main__":
    main()
