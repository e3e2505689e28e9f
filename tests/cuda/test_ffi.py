"""`tx.step` through JAX's FFI, against the same step in plain XLA. It runs on JAX's default device."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optgen
from optgen.runtime.native import ffi_choice
from scripts.gpu.needs import has_jax_plugin

SHAPES = {"scalar": (), "empty": (0, 3), "odd": (7, 33), "matrix": (64, 96), "long": (40_000,)}
CALL = re.compile(r"custom.call.*optgen_step_")


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and not has_jax_plugin():
        pytest.skip("needs JAX's CUDA plugin")
    with jax.default_device(jax.devices(request.param)[0]):
        yield


def draw(seed, shapes=SHAPES, dtype="float32"):
    random = np.random.default_rng(seed)
    return {name: jnp.asarray(random.standard_normal(shape), dtype) for name, shape in shapes.items()}


def adamw(**settings):
    return optgen.optax.load("adamw")(**{"learning_rate": 0.1} | settings)


def by_xla(function):
    """Exports hold no custom call. This also shows that they do not."""

    def run(*arguments):
        leaves, structure = jax.tree.flatten(arguments)
        shapes = jax.eval_shape(function, *arguments)
        flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
        platform = "cpu" if leaves[0].device.platform == "cpu" else "cuda"
        exported = jax.export.export(flat, platforms=[platform])(*leaves)
        assert not CALL.search(exported.mlir_module())
        return jax.tree.structure(shapes).unflatten(exported.call(*leaves))

    return run


def by_kernels(function):
    def run(*arguments):
        lowered = jax.jit(function).lower(*arguments)
        assert len(CALL.findall(lowered.as_text())) == 1
        return lowered.compile()(*arguments)

    return run


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(np.asarray(found, float), np.asarray(wanted, float), rtol=tolerance, atol=tolerance)


def scanned(tx):
    def train(params, grads):
        def step(carry, each):
            return tx.step(each[0], carry[1], carry[0], **each[1]), None

        return jax.lax.scan(step, (params, tx.init(params)), grads)[0]

    return train


def stacked(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "prodigy"])
def test_a_scan_with_a_scheduled_rate(name):
    tx = optgen.optax.load(name)(learning_rate=lambda count: 0.1 / (1 + count))
    arguments = draw(0), (stacked(draw(1), draw(2), draw(3)), {})
    assert_close(by_kernels(scanned(tx))(*arguments), by_xla(scanned(tx))(*arguments))


def test_a_skipped_step_and_a_report():
    train = scanned(adamw(max_grad_norm=1.0, skip_nonfinite=True))
    bad = draw(2) | {"scalar": jnp.float32(np.inf)}
    arguments = draw(0), (stacked(draw(1), bad, draw(3)), {})
    _, state = result = by_kernels(train)(*arguments)
    assert (state.count, state.model["step"]) == (3, 2)
    assert_close(result, by_xla(train)(*arguments))


def test_an_input_for_each_element():
    train = scanned(optgen.optax.load("sophia")(learning_rate=0.1))
    arguments = draw(0), (stacked(draw(1), draw(2)), {"hessian": jax.tree.map(abs, stacked(draw(3), draw(4)))})
    assert_close(by_kernels(train)(*arguments), by_xla(train)(*arguments))


def test_narrow_storage_rounds_with_the_same_noise():
    train, shapes = scanned(adamw(state_dtype="int8")), {"a": (64, 96), "b": (64, 96)}
    arguments = draw(0, shapes, "bfloat16"), (stacked(draw(1, shapes, "bfloat16"), draw(2, shapes, "bfloat16")), {})
    results = (jax.tree.leaves(by(train)(*arguments)) for by in (by_kernels, by_xla))
    for found, wanted in zip(*results, strict=True):
        assert found.dtype == wanted.dtype
        assert np.mean(np.asarray(found) == np.asarray(wanted)) > 0.99  # the rest fall near a tie


@pytest.mark.parametrize(("lazy", "count"), [(True, 300), (True, 0), (False, 300)])
def test_sparse_rows_and_a_bad_id(lazy, count):
    train = scanned(adamw(lazy=lazy))
    ids = np.random.default_rng(0).integers(0, 70, (3, count), np.int32)
    ids[1, :1] = 70
    values = jnp.round(8 * draw(1, {"values": (3, count, 12)})["values"]) / 8  # whose sums are exact in any order
    arguments = draw(0, {"table": (70, 12)}), ({"table": optgen.Rows(jnp.asarray(ids), values)}, {})
    _, state = result = by_kernels(train)(*arguments)
    assert state.model["step"] == (2 if count else 3)
    assert_close(result, by_xla(train)(*arguments))


@pytest.mark.parametrize("count", [300, 0])
def test_bags_and_bad_offsets(count):
    train = scanned(adamw(lazy=True))
    ids = jnp.asarray(np.random.default_rng(0).integers(0, 70, (3, count), np.int32))
    offsets = jnp.array([[0, 0, count // 3, count // 2], [0, 2, 1, 3], [0, count // 4, count, count]])
    values = jnp.round(8 * draw(1, {"values": (3, 4, 12)})["values"]) / 8
    arguments = draw(0, {"table": (70, 12)}), ({"table": optgen.Bags(ids, offsets, values, ids % 3 - 0.5)}, {})
    _, state = result = by_kernels(train)(*arguments)
    assert state.model["step"] == 2
    assert_close(result, by_xla(train)(*arguments))


def test_donated_buffers_are_updated_in_place():
    tx, params = adamw(), draw(0)
    state = tx.init(params)
    address = params["long"].unsafe_buffer_pointer()
    step = jax.jit(lambda params, state, grads: tx.step(grads, state, params), donate_argnums=(0, 1))
    compiled = step.lower(params, state, params).compile()
    assert not re.search(r"f32\[40000\]\S* copy", compiled.as_text())
    params, state = tx.step(draw(1), state, params)
    assert params["long"].unsafe_buffer_pointer() == address


def test_arrays_that_are_kept_or_shared_stay_whole():
    tx = adamw()

    def step(params):
        return params, tx.step(params, tx.init(params), params)

    assert_close(by_kernels(step)(draw(0)), by_xla(step)(draw(0)))


def test_vmap_and_grad_go_through_xla():
    tx, params = adamw(), draw(0, {"w": (5,)})

    def step(grads):
        return tx.step(grads, tx.init(params), jax.tree.map(jnp.copy, params))[0]["w"]

    def by_update(grads):
        return params["w"] + tx.update(grads, tx.init(params), params)[0]["w"]

    grads = draw(1, {"w": (3, 5)})
    assert not CALL.search(jax.jit(jax.vmap(step)).lower(grads).as_text())
    assert_close(jax.jit(jax.vmap(step))(grads), jax.vmap(by_update)(grads))
    small = {"w": 1e-8 * grads["w"][0]}  # near eps, where the update depends on the gradient's size
    slopes = [jax.jit(jax.grad(lambda grads, f=f: 1e-8 * f(grads).sum()))(small) for f in (step, by_update)]
    assert abs(slopes[0]["w"]).min() > 1e-3
    assert_close(*slopes)


def test_products_and_a_missing_compiler_keep_to_xla(monkeypatch):
    params = draw(0, {"w": (8, 9)})
    muon = optgen.optax.load("muon")(learning_rate=0.1)
    assert not CALL.search(jax.jit(muon.step).lower(params, muon.init(params), params).as_text())
    monkeypatch.setattr(ffi_choice, "find_cxx", lambda: None)
    jax.clear_caches()
    assert not CALL.search(jax.jit(adamw().step).lower(params, adamw().init(params), params).as_text())
    jax.clear_caches()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_cpu_s_call_is_kept_from_the_fusion_pass_that_takes_cubic_time():
    params = draw(0)
    assert "has_side_effect = true" in jax.jit(adamw().step).lower(params, adamw().init(params), params).as_text()


SHARDED = """
import jax, jax.numpy as jnp, optgen
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
tx, params = optgen.optax.load("adamw")(learning_rate=0.1), {"w": jnp.ones((64, 8))}
split = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))

def step(params):
    return tx.step(params, tx.init(params), params)[0]

def constrained(params):
    return jax.lax.with_sharding_constraint(step(params), split)

assert "optgen_step" in jax.jit(step).lower(params).as_text()
for function, given in [
    (jax.jit(step), jax.device_put(params, split)),
    (jax.jit(step, in_shardings=split), params),
    (jax.jit(step, out_shardings=split), params),
    (jax.jit(constrained), params),
    (jax.jit(jax.shard_map(step, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec)), params),
]:
    text = function.lower(given).compile().as_text()
    assert 'custom_call_target="optgen' not in text and "all-gather" not in text
    assert jnp.allclose(function(given)["w"], 0.899)
"""


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_sharded_steps_keep_to_xla_even_where_tracing_cannot_tell():
    result = subprocess.run(
        [sys.executable, "-c", SHARDED], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
