"""Prints how compile times grow with a rule's reductions and with a tree's leaves: python -m scripts.time_compiling"""

import os
import tempfile
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import optax

import optgen
import optgen.optax

LEAVES = 300


def seconds(work: Callable[[], object]) -> float:
    """Returns the CPU time that the work takes, a compiler's included."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def step_with_reductions(count: int) -> None:
    terms = "".join(f"    total += sum(grad * grad + {k + 1} * param, per=model)\n" for k in range(count))
    spec = optgen.load(f"optimizer many:\n    total = 0\n{terms}    param -= 1e-9 * total * grad\n")
    spec([np.ones(10, "float32")], backend="cpu").step([np.ones(10, "float32")])


def jit_update(tx: optax.GradientTransformation, leaves: int) -> float:
    shapes = [(8 + leaf % 10, 16) if leaf % 2 else (16,) for leaf in range(leaves)]
    params = [jax.device_put(np.ones(shape, "float32")) for shape in shapes]
    state = tx.init(params)
    return seconds(lambda: jax.jit(tx.update).lower(params, state, params).compile())


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["OPTGEN_CACHE_DIR"]:
        step_with_reductions(1)  # This loads the compiler's own modules.
        for count in (100, 200, 300):
            print(f"{count} model-level reductions: {seconds(partial(step_with_reductions, count)):.2f} s")
    jit_update(optgen.optax.sgd(0.1), 1)
    for name in ("adamw", "lamb", "adafactor"):
        ours, theirs = (jit_update(getattr(library, name)(0.1), LEAVES) for library in (optgen.optax, optax))
        print(f"jit of {name}'s update on {LEAVES} leaves: {ours:.2f} s, and {theirs:.2f} s for optax's")


if __name__ == "__main__":
    main()
