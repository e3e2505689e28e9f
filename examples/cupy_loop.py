"""Fits a small network with CuPy, and replays the optimizer's step from a CUDA graph while its rate decays.

python examples/cupy_loop.py
"""

import cupy
import numpy as np

import optgen

FEATURES, HIDDEN, SAMPLES = 16, 64, 512


def main(steps: int = 300) -> list[float]:
    random = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0) -> cupy.ndarray:
        return cupy.asarray(scale * random.standard_normal(shape, np.float32))

    x = normal(SAMPLES, FEATURES)
    y = cupy.sin(x @ normal(FEATURES, 1, scale=FEATURES**-0.5))
    params = {"hidden": normal(FEATURES, HIDDEN, scale=0.2), "output": normal(HIDDEN, 1, scale=0.1)}
    # A graph keeps addresses, so the gradients and the rate are written in place.
    grads = {name: cupy.zeros_like(param) for name, param in params.items()}
    rate = cupy.zeros((), np.float32)
    schedule = optgen.schedules.linear(0.02, 0.0, steps)
    opt = optgen.load("adamw")(params, lr=rate, max_grad_norm=1.0)

    losses, graph = [], None
    for step in range(steps):
        hidden = cupy.tanh(x @ params["hidden"])
        error = hidden @ params["output"] - y
        grads["output"][...] = hidden.T @ error / SAMPLES
        grads["hidden"][...] = x.T @ (error @ params["output"].T * (1 - hidden**2)) / SAMPLES
        losses.append(cupy.mean(error**2) / 2)
        rate.fill(schedule(step))
        if graph is not None:
            graph.launch()
            continue
        opt.step(grads)  # The first step compiles and allocates, which a capture may not.
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            opt.step(grads)
            graph = stream.end_capture()

    print(f"loss {float(losses[0]):.4f} -> {float(losses[-1]):.4f}")
    return [float(loss) for loss in losses]


if __name__ == "__main__":
    main()
