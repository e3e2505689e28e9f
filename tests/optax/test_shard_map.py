"""Inside shard_map a step gives the unsharded result, or refuses. This file runs itself in a process with 4 devices."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optgen
import optgen.optax
from optgen.emit.python import export_module
from optgen.emit.python_module import execute
from optgen.language.resolve import load_spec
from optgen.optax.factory import spec_factory
from tests.optax.devices import on_four_devices
from tests.support.whole_array import EVERYTHING, spec_of

P = jax.P
SHAPES = {"bias": (4,), "kernel": (4, 64), "stack": (4, 2, 6)}
FIRST_AXES = {"bias": P(), "kernel": P(("x", "y")), "stack": P("y")}
ANY_AXES = {"bias": P("y"), "kernel": P("y", "x"), "stack": P(None, None, "x")}
STACK_ONLY = {"bias": P(), "kernel": P(), "stack": P("x")}
WHOLE = dict.fromkeys(SHAPES, P())

PER_TENSOR = "state m = param\nm += grad / norm(grad) + mean(param) + amax(grad) + amin(m)\nparam -= m / numel"
PER_AXIS = "param -= mean(grad, per=row) + amax(grad, per=column) + normal() + mean(amin(grad, per=row)) / rows"
PRODUCT = "param -= grad @ transpose(grad) @ grad / norm(grad) ** 2 if ndim > 1 else grad"
REFRESHED = """
    if ndim > 2:
        state P = normal(rows, 2)
        if step == 2:
            P, _ = qr(grad @ transpose(grad) @ P / norm(grad @ transpose(grad)) + eye(rows, 2))
        param -= P @ transpose(P) @ grad
"""
NAN_IN_AMAX = "if not isfinite(amax(grad, per=model)):\n    skip\nparam -= grad"


def rule(body, **settings):
    return spec_factory(spec_of(body))(**settings)


def mapped(function, in_specs, out_specs, check_vma=True):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma))


def distance(ours, theirs):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
    return float(np.max([np.abs(np.float64(a) - np.float64(b)).max() / max(1, np.abs(b).max()) for a, b in pairs]))


def two_steps(tx, specs, check_vma=True, dtype="float32", has_nan=False):
    """How far they end from the same steps on one device."""

    def train(params, grads):
        def step(held, grad):
            updates, state = tx.update(grad, held[1], held[0])
            return (jax.tree.map(jnp.add, held[0], updates), state), None

        params, state = jax.lax.scan(step, (params, tx.init(params)), grads)[0]
        return params, state.skipped, state.reports

    random = np.random.default_rng(0)
    params, grads = ({k: random.normal(1, size=x + s).astype(dtype) for k, s in SHAPES.items()} for x in ((), (2,)))
    if has_nan:
        grads["kernel"][0, 3, 60] = np.nan
    in_specs = specs, {name: P(None, *spec) for name, spec in specs.items()}
    return distance(mapped(train, in_specs, (specs, P(), P()), check_vma)(params, grads), train(params, grads))


def split_table(last_id):
    """Each shard has four rows, and ids that count from its own first."""
    tx = optgen.optax.rowwise_adagrad(0.1, initial_accumulator_value=1.0, max_grad_norm=1.0, partition_specs=P("x"))

    def step(table, ids, values):
        table, state = tx.step(optgen.Rows(ids, values), tx.init(table), table)
        return table, state.skipped

    ids, values = np.array([1, 1, optgen.PADDING_ID, last_id]), np.arange(8, dtype="float32").reshape(4, 2)
    found = mapped(step, P("x"), (P("x"), P()))(jnp.ones((8, 2)), ids, values)
    return distance(found, jax.jit(step)(jnp.ones((8, 2)), np.array([1, 1, 4 + last_id]), values[[0, 1, 3]]))


def under_pmap():
    tx, params = optgen.optax.lamb(0.1, max_grad_norm=1.0), jnp.arange(12.0).reshape(4, 3)

    def update(params):
        return tx.update(params + 1, tx.init(params), params)[0]

    return distance(jax.pmap(update)(params), jax.vmap(update)(params))


def cast_to_varying():
    tx = optgen.optax.lamb(0.1)
    update = lambda x: tx.update(x, tx.init(x), jax.lax.pcast(x, "x", to="varying"))[0]  # noqa: E731
    return mapped(update, P(), P("x"))(jnp.ones(4))


def gathered(**settings):
    """Every device has the whole tensor, though its type says that it varies."""
    tx = optgen.optax.sgd(1.0, max_grad_norm=1.0, **settings)

    def update(shard):
        whole = jax.lax.all_gather(shard, "x", tiled=True)
        return tx.update(whole, tx.init(whole), whole)[0]

    return distance(mapped(update, P("x"), P("x"))(jnp.ones(4)), np.full(8, -0.5))


def standalone(name):
    module = execute(export_module(load_spec(name), "jax", {}))
    step = lambda x: module.step(x, x, module.init(x))[0]  # noqa: E731
    return distance(mapped(step, P("x"), P("x"))(jnp.arange(4.0)), step(jnp.arange(4.0)))


def moved_axes():
    tx = optgen.optax.adafactor(0.1, min_dim_size_to_factor=2, partition_specs=P("x"))
    return mapped(lambda x: tx.init(x).count, P("x"), P())(jnp.ones((8, 2, 6)))


def with_specs(specs, body, **settings):
    return two_steps(rule(body, partition_specs=specs), specs, **settings)


adamw = optgen.optax.adamw
RIGHT = {
    "clipping and a skip": lambda: two_steps(
        adamw(0.1, max_grad_norm=1.0, skip_nonfinite=True, partition_specs=ANY_AXES), ANY_AXES, has_nan=True
    ),
    "per tensor": lambda: with_specs(ANY_AXES, PER_TENSOR),
    "a NaN in one shard's amax": lambda: with_specs(ANY_AXES, NAN_IN_AMAX, has_nan=True),
    "noise": lambda: with_specs(FIRST_AXES, "param += normal()"),
    "rounding": lambda: two_steps(adamw(0.1, state_dtype="int8"), FIRST_AXES, dtype="bfloat16"),
    "rows and columns": lambda: with_specs(ANY_AXES, PER_AXIS),
    "a view": lambda: with_specs(FIRST_AXES, EVERYTHING),
    "a split stack": lambda: with_specs(STACK_ONLY, PRODUCT),
    "a split stack's own state and branches": lambda: with_specs(STACK_ONLY, REFRESHED),
    "unchecked, with specs": lambda: with_specs(ANY_AXES, PER_TENSOR, check_vma=False),
    "unchecked, elementwise": lambda: two_steps(adamw(0.1), ANY_AXES, check_vma=False),
    "whole": lambda: two_steps(rule(PER_AXIS), WHOLE),
    "a table": lambda: split_table(2),
    "a bad id in one shard": lambda: split_table(4),
    "gathered, and said to be whole": lambda: gathered(partition_specs=P()),
    "pmap": under_pmap,
    "standalone, elementwise": lambda: standalone("lion"),
}
REFUSED = {
    "depends on all of": lambda: two_steps(rule(PER_AXIS), FIRST_AXES),
    "each device has whole tensors": gathered,
    "whether that is split": lambda: two_steps(adamw(0.1, max_grad_norm=1.0), WHOLE, check_vma=False),
    "does not show whether": cast_to_varying,
    "whole matrices": lambda: with_specs(FIRST_AXES, PRODUCT),
    "rearranges the axes": moved_axes,
    "the mesh has the axes": lambda: two_steps(adamw(0.1, partition_specs=P("z")), WHOLE),
    "the structure of the params": lambda: two_steps(adamw(0.1, partition_specs={"w": P()}), WHOLE),
    "outside shard_map": lambda: standalone("lamb"),
}


@pytest.fixture(scope="module")
def results():
    return on_four_devices(__file__)


@pytest.mark.parametrize("case", RIGHT)
def test_shards_give_the_unsharded_result(results, case):
    assert results[case] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_known_is_refused(results, message):
    assert message in results[message]


def outcome(case):
    try:
        return case()
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps({name: outcome(case) for name, case in (RIGHT | REFUSED).items()}))
