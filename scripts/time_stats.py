"""Prints what `stats=True` adds to AdamW's step on the CPU: `python -m scripts.time_stats`."""

import functools

import numpy as np

import optgen
from optgen.bench.workloads import select_workloads
from scripts.timing import seconds_in_turns

ROUNDS = 30


def main() -> None:
    random = np.random.default_rng(0)
    for name, workload in select_workloads(["resnet50", "gpt2"]).items():
        params, grads = ([random.standard_normal(shape, np.float32) for shape in workload.shapes] for _ in range(2))
        optimizers = [optgen.load("adamw")(params, stats=stats, backend="cpu") for stats in (False, True)]
        optimizers[0].step(grads)
        for own, shared in zip(optimizers[1].state, optimizers[0].state, strict=True):
            own.update(shared)  # so that both stream the same pages
        optimizers[1].step(grads)
        seconds = seconds_in_turns([functools.partial(optimizer.step, grads) for optimizer in optimizers], ROUNDS)
        for summary in (np.min, np.median):
            plain, watched = summary(seconds, axis=0)
            cost = watched / plain - 1
            print(f"{name}, {summary.__name__}: {1e3 * plain:.2f} ms, {1e3 * watched:.2f} ms with stats: {cost:+.1%}")


if __name__ == "__main__":
    main()
