"""Sharded equals unsharded. This file runs itself in a process with four devices."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgen
import optgen.optax
from tests.optax.devices import on_four_devices

SHAPES = {"kernel": (4, 64), "bias": (4,)}
SPECS = {"kernel": jax.P("x", "y"), "bias": jax.P("y")}
CASES = {
    "adamw with clipping": ("adamw", {"max_grad_norm": 1.0}, "float32", "Explicit"),
    "lamb": ("lamb", {}, "float32", "Auto"),
    "adafactor": ("adafactor", {"min_dim_size_to_factor": 2}, "float32", "Explicit"),
    "prodigy": ("prodigy", {"estim_lr0": 0.1, "estim_lr_coef": 1e3}, "float32", "Auto"),
    "muon": ("muon", {"ns_steps": 2}, "float32", "Explicit"),
    "narrow state": ("adamw", {"state_dtype": "int8"}, "bfloat16", "Auto"),
}


def placed(tree, axis_type):
    if axis_type is None:
        return jax.tree.map(jnp.asarray, tree)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType[axis_type],) * 2)
    return jax.tree.map(lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec)), tree, SPECS)


def drawn(seed, dtype="float32"):
    random = np.random.default_rng(seed)
    return {name: random.normal(1, size=shape).astype(dtype) for name, shape in SHAPES.items()}


def through_optax(name, settings, dtype, axis_type):
    tx, params = getattr(optgen.optax, name)(0.1, **settings), placed(drawn(0, dtype), axis_type)
    state = tx.init(params)
    for seed in (1, 2, 3):
        updates, state = tx.update(placed(drawn(seed, dtype), axis_type), state, params)
        params = optax.apply_updates(params, updates)
    return params, state.tensors


def through_the_runtime(axis_type):
    opt = optgen.load("adafactor")(placed(drawn(0), axis_type), max_grad_norm=1.0)
    opt.step(drawn(1))
    opt.step(drawn(2))
    return opt.params, {"variance": {"bias": opt.state["bias"]["variance"]}}


def compare(run, axis_type):
    sharded, whole = run(axis_type), run(None)
    like = placed(drawn(0), axis_type)
    pairs = zip(jax.tree.leaves(sharded), jax.tree.leaves(whole), strict=True)
    whole_size = [(like[path[-1].key], x) for path, x in jax.tree.leaves_with_path(sharded)]
    return {
        "error": max(
            float(np.abs(np.float64(a) - np.float64(b)).max() / np.abs(np.float64(b)).max()) for a, b in pairs
        ),
        "keeps_sharding": all(
            x.sharding.is_equivalent_to(p.sharding, x.ndim) for p, x in whole_size if x.shape == p.shape
        ),
    }


def equal_matrices_keep_their_own_shardings():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P(None, "x"), jax.P())]
    tx, params = optgen.optax.muon(0.1, ns_steps=1), jax.device_put([np.eye(4, dtype="f4")] * 3, shardings)
    updates, state = tx.update(params, tx.init(params), params)
    return all([x.sharding for x in each] == shardings for each in (updates, state.tensors["mu"]))


@pytest.fixture(scope="module")
def results():
    return on_four_devices(__file__)


@pytest.mark.parametrize("case", [*CASES, "runtime"])
def test_sharded_equals_unsharded(results, case):
    assert results[case]["error"] <= (0 if case == "narrow state" else 1e-5)
    assert results[case]["keeps_sharding"]


def test_equal_matrices_keep_their_own_shardings(results):
    assert results["equal matrices"]


if __name__ == "__main__":
    found = {name: compare(functools.partial(through_optax, *case[:3]), case[3]) for name, case in CASES.items()}
    found["equal matrices"] = equal_matrices_keep_their_own_shardings()
    print(json.dumps(found | {"runtime": compare(through_the_runtime, "Auto")}))
