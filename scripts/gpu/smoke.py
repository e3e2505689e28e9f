"""The main job on one library's GPU arrays: python -m scripts.gpu.smoke torch|cupy|jax

It compiles specs/adamw.opt, and fits a linear model with the package while the NumPy reference follows each step.
Nothing imports another array library, since users will not either.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import optgen
from scripts.gpu import ROOT

SPEC = ROOT / "specs" / "adamw.opt"
SETTINGS: dict[str, Any] = {"weight_decay": 0.01, "max_grad_norm": 1.0}
RATE, STEPS = 0.05, 60

Arrays = dict[str, Any]
Step = Callable[[Arrays], Arrays]  # from the gradients to the new params


def compile_package(folder: Path) -> Any:
    subprocess.run([sys.executable, "-m", "optgen", "compile", SPEC, "-o", folder], check=True)
    return runpy.run_path(str(folder / "adamw" / "__init__.py"))["__getattr__"]("Optimizer")


def train(name: str, start: Callable[[Arrays], Step], put: Callable[[Any], Any], get: Callable[[Any], Any]) -> None:
    random = np.random.default_rng(0)
    inputs = random.standard_normal((256, 33), np.float32)
    x, y = put(inputs), put(inputs @ random.uniform(-1, 1, (33, 70)).astype(np.float32) + 1)
    expected = {"weight": np.zeros((33, 70), np.float32), "bias": np.zeros(70, np.float32)}
    params = {key: put(value.copy()) for key, value in expected.items()}
    step, reference = start(params), optgen.load(SPEC)(expected, lr=RATE, **SETTINGS, backend="numpy")
    losses = []
    for _ in range(STEPS):
        error = x @ params["weight"] + params["bias"] - y
        grads = {"weight": x.T @ error / len(inputs), "bias": error.mean(0)}
        losses.append(float((error * error).mean()))
        reference.step({key: get(grad) for key, grad in grads.items()})
        params = step(grads)
        for key, param in params.items():
            np.testing.assert_allclose(get(param), expected[key], rtol=1e-4, atol=1e-5, err_msg=f"{name}: {key}")
    print(f"{name}: the loss went from {losses[0]:.3g} to {losses[-1]:.3g}")
    assert losses[-1] < 0.01 * losses[0]


def with_package(package: Any) -> Callable[[Arrays], Step]:
    def start(params: Arrays) -> Step:
        opt = package(params, lr=RATE, **SETTINGS)
        return lambda grads: (opt.step(grads), opt.params)[1]

    return start


def on_torch(package: Any) -> None:
    import torch

    def with_adapter(params: Arrays) -> Step:
        opt = optgen.torch.load(SPEC)(list(params.values()), lr=RATE, **SETTINGS)

        def step(grads: Arrays) -> Arrays:
            for key, param in params.items():
                param.grad = grads[key]
            opt.step()
            return params

        return step

    for name, start in (("the package", with_package(package)), ("optgen.torch", with_adapter)):
        train(name, start, lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy())


def on_cupy(package: Any) -> None:
    import cupy

    train("the package", with_package(package), cupy.asarray, lambda array: array.get())


def on_jax(package: Any, platform: str = "cuda") -> None:
    import jax

    def with_adapter(params: Arrays) -> Step:
        tx = optgen.optax.load(SPEC)(learning_rate=RATE, **SETTINGS)
        carry: tuple[Arrays, Any] = params, tx.init(params)
        lowered = jax.jit(lambda carry, grads: tx.step(grads, carry[1], carry[0]), donate_argnums=0).lower(
            carry, params
        )
        assert "optgen_step_cuda" in lowered.as_text(), "tx.step fell back to plain XLA"
        compiled = lowered.compile()

        def step(grads: Arrays) -> Arrays:
            nonlocal carry
            carry = compiled(carry, grads)
            return carry[0]

        return step

    device = jax.devices(platform)[0]
    for name, start in (("the package", with_package(package)), ("tx.step", with_adapter)):
        train(name, start, lambda array: jax.device_put(array, device).copy(), np.array)


LIBRARIES: dict[str, Callable[[Any], None]] = {"torch": on_torch, "cupy": on_cupy, "jax": on_jax}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="optgen-") as scratch:
        os.environ["OPTGEN_CACHE_DIR"] = scratch  # an empty cache, so that NVRTC has to work in this process
        LIBRARIES[sys.argv[1]](compile_package(Path(scratch, "generated")))
