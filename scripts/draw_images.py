"""Draws the pictures of docs/cli.md and docs/rates.md."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import optgen
from optgen import plot, schedules
from optgen.language.resolve import load_spec

IMAGES = Path(__file__).parent.parent / "docs" / "images"


def weights(spec: str, gradient: float, steps: int, **settings: Any) -> np.ndarray:
    """Follows one weight from 1, through steps that all have this gradient."""
    weight = np.ones(1)
    optimizer = optgen.load(spec)([weight], backend="numpy", **settings)
    history = [weight[0]]
    for _ in range(steps):
        optimizer.step([np.full(1, gradient)])
        history.append(weight[0])
    return np.array(history)


def weight_decay() -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    rate = schedules.cosine(0.01, 1000, 200)
    left.plot(rate(np.arange(1000.0)), color="0.3")
    left.set(title="the rate", xlabel="step", ylabel="lr")
    right.plot(weights("adamw", 0.0, 1000, lr=rate, weight_decay=0.2), label="adamw, weight_decay=0.2")
    right.plot(
        weights("declearn_momentum", 0.0, 1000, lr=rate, w_decay=0.002), label="declearn_momentum, w_decay=0.002"
    )
    right.plot(weights("adam", 0.0, 1000, lr=rate, weight_decay=0.2), label="adam, weight_decay=0.2 (L2)")
    right.set(title="a weight whose gradient is zero", xlabel="step", ylabel="weight")
    right.legend(fontsize="small")
    return figure


def momentum() -> Figure:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for spec, label, style in (("sgd", "rate outside", "-"), ("classical_momentum", "rate inside", "--")):
        history = weights(spec, 1.0, 160, lr=lambda count: 0.1 if count < 100 else 0.01, momentum=0.9)
        axes.plot(np.arange(1, 161), -np.diff(history), style, label=f"{spec} ({label})")
    axes.set(title="a constant gradient; lr drops from 0.1 to 0.01", xlabel="step", ylabel="size of the step")
    axes.legend(fontsize="small", loc=(0.15, 0.1))
    return figure


def main() -> None:
    specs = [load_spec(name) for name in ("classical_momentum", "adamw", "lion")]
    plot.save(plot.draw_paths(specs, ("valley", "rosenbrock"), {}, 200), IMAGES / "paths.png")
    plot.save(weight_decay(), IMAGES / "weight_decay.png")
    plot.save(momentum(), IMAGES / "momentum.png")


if __name__ == "__main__":
    main()
