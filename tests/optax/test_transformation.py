"""The transformation's own contract: deltas, state, step options, narrow storage, the fused step and sparse rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgen
import optgen.optax
from optgen import Rows
from optgen.optax.aliases import ALIASES
from optgen.optax.execute import pure_step
from optgen.optax.factory import spec_factory
from optgen.optimizer import optimizer_class
from tests.support.whole_array import EVERYTHING, draw, spec_of

pytestmark = pytest.mark.filterwarnings("error")
SHAPES = [(3, 32), (4,)]


@pytest.fixture
def plain_xla(monkeypatch):
    """`tx.step` by the emitted JAX module, as on several devices, and not by the kernels that it calls on one."""
    monkeypatch.setattr("optgen.optax.transformation.fused_step", pure_step)


def arrays(seed, dtype="float32", shapes=SHAPES):
    return [jnp.asarray(x) for x in draw(shapes, seed, dtype)]


def updated(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance), actual, expected
    )


@pytest.mark.parametrize("name", sorted(set(optgen.catalogue()) - set(ALIASES)))
def test_every_other_catalogue_rule_keeps_its_state_s_types(name):
    tx, params = getattr(optgen.optax, name)(0.1), {"w": jax.ShapeDtypeStruct((4, 3), jnp.bfloat16)}
    state = jax.eval_shape(tx.init, params)
    updates, new_state = jax.eval_shape(tx.update, params, state, params)
    assert new_state == state
    assert updates == params


def test_a_user_s_file_steps_as_the_runtime_does(tmp_path):
    spec = spec_of(EVERYTHING)
    (tmp_path / "mine.opt").write_text(spec.source.text)
    settings = {"seed": 4, "max_grad_norm": 1.0, "clipping_limits": (-1.0, None), "maximize": True, "ema_decay": 0.5}
    tx = optgen.optax.load(tmp_path / "mine.opt")(lambda count: 0.1 / (count + 1), **settings)
    opt = optimizer_class(spec)(draw(SHAPES, 0), backend="numpy", lr=lambda count: 0.1 / (count + 1), **settings)
    params, weight = arrays(0), [np.full((3, 1), 2, "f4"), np.full(1, 3, "f4")]
    state = tx.init(params)
    for seed, method in enumerate([lambda *a, **k: updated(tx, *a, **k, value=0.0), tx.step], 1):
        params, state = method(arrays(seed), state, params, weight=weight)
        opt.step(draw(SHAPES, seed), weight=weight)
    assert_close(params, opt.params)
    assert state.reports["grad_norm"] == pytest.approx(opt.grad_norm)
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}
    opt.eval()
    assert_close(tx.eval_params(state, params), opt.params)


def test_the_delta_survives_large_weights():
    body = "param *= 1 - 1e-9\nif grad > 0:\n    param = 1e-6 * grad + param"
    tx, params = spec_factory(spec_of(body))(clipping_limits=(None, 2e4)), jnp.array([1e4, 1e4, 3e4])
    updates, _ = tx.update(jnp.array([1.0, -1.0, 1.0]), tx.init(params), params)
    np.testing.assert_allclose(updates, [1e-6 - 1e-5, -1e-5, -1e4], rtol=1e-6)


def test_params_are_needed_only_where_they_are_read():
    tx, params = optgen.optax.adam(optax.constant_schedule(0.1)), arrays(0)
    assert_close(tx.update(params, tx.init(params))[0], [-0.1 * jnp.sign(x) for x in params])
    for tx, params in [(optgen.optax.adamw(0.1), arrays(0)), (optgen.optax.adam(0.1), arrays(0, "bfloat16"))]:
        with pytest.raises(optgen.UsageError, match="needs the params"):
            tx.update(params, tx.init(params))


def test_a_skipped_update_is_zero_and_only_the_schedule_moves_on():
    tx, params = optgen.optax.adagrad(0.1, skip_nonfinite=True), arrays(0)
    before = tx.init(params)
    updates, after = tx.update([params[0], params[1] / 0], before, params)
    assert not any(x.any() for x in updates)
    assert_close(after, before._replace(count=1), 0)


def test_bfloat16_weights_add_up_updates_far_below_their_last_place():
    tx, params = optgen.optax.sgd(1e-4), jnp.ones(4096, jnp.bfloat16)

    def train(method):
        return jax.lax.fori_loop(0, 500, lambda _, held: method(params, held[1], held[0]), (params, tx.init(params)))[0]

    weights = train(lambda *arguments: updated(tx, *arguments))
    assert weights.dtype == jnp.bfloat16
    assert np.float64(weights).mean() == pytest.approx(0.95, abs=1e-3)
    np.testing.assert_array_equal(weights, train(tx.step))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_delta_lands_on_the_rounded_weight_unless_it_rivals_the_weight(dtype):
    tx, (params,), (grads,) = optgen.optax.sgd(0.05), arrays(0, dtype, [4096]), arrays(1, dtype, [4096])
    exact, narrow = (updated(tx, each, tx.init(params), params)[0] for each in (grads.astype("float32"), grads))
    old, exact, narrow = map(np.float64, (params, exact, narrow))
    is_small = abs(exact - old) <= abs(old) / 2
    assert 0.9 < is_small.mean() < 1
    np.testing.assert_array_equal(narrow[is_small], exact[is_small])
    assert (abs(narrow - exact) <= 2 * float(jnp.finfo(dtype).eps) * abs(exact - old)).all()


def test_grad_goes_through_the_first_step_of_a_lazy_table():
    def moved(start):
        tx, table = optgen.optax.adagrad(1.0, start, eps=0.0), jnp.zeros((2, 1))
        return tx.step(Rows(jnp.array([1]), jnp.full((1, 1), 4.0)), tx.init(table), table)[0].sum()

    assert jax.jit(jax.grad(moved))(9.0) == pytest.approx(2 / 125)  # of -4 / sqrt(start + 16)


def test_master_weights_follow_float32_exactly():
    tx = optgen.optax.adamw(1e-3, master_weights=True, state_dtype="float32")
    narrow = arrays(0, "bfloat16")
    wide = [x.astype(jnp.float32) for x in narrow]
    narrow_state, wide_state = tx.init(narrow), tx.init(wide)
    for seed in range(1, 4):
        narrow, narrow_state = updated(tx, arrays(seed), narrow_state, narrow)
        wide, wide_state = tx.step(arrays(seed), wide_state, wide)
    for weight, rest, exact in zip(narrow, narrow_state.tensors["param.remainder"], wide, strict=True):
        np.testing.assert_array_equal(weight.astype(jnp.float32).view(jnp.int32) + rest, exact.view(jnp.int32))


def test_step_reuses_the_buffers_that_it_is_given():
    tx, params, grads = optgen.optax.adamw(0.1, state_dtype="int8"), arrays(0), arrays(1)
    state = tx.init(params)
    assert [x.dtype for x in state.tensors["nu"]] == [jnp.uint8, jnp.bfloat16]
    expected = updated(tx, grads, state, params)
    assert_close(tx.step(grads, state, params), expected)
    assert all(x.is_deleted() for x in jax.tree.leaves((params, state.tensors)))
    assert not grads[0].is_deleted()


@pytest.mark.parametrize(
    "access", [{"lazy": False}, {"lazy": True}, {"lazy": True, "use_gradient_accumulation": False}]
)
def test_step_takes_rows_beside_dense_gradients(plain_xla, access):
    settings = {"lr": 0.1, "initial_accumulator_value": 0.3, "max_grad_norm": 2.0, "ema_decay": 0.5} | access
    opt = optgen.load("adagrad")(draw(SHAPES, 0), backend="numpy", **settings)
    tx, params = optgen.optax.load("adagrad")(settings.pop("lr"), **settings), arrays(0)
    step, state = jax.jit(tx.step), tx.init(params)
    values, bias = draw([(3, 32), (4,)], 1)
    for bad in (-1, 3):
        skipped = step([Rows(jnp.array([0, bad, 1]), values), bias], state, params)
        assert_close(skipped, (params, state._replace(count=1, reports=skipped[1].reports)), 0)
        with pytest.raises(optgen.ArrayError, match="not a row id"):
            tx.step([Rows(jnp.array([0, bad, 1]), values), bias], state, params)
    for ids in ([2, 0, 2], [1, 1, 1]):
        params, state = step([Rows(jnp.array(ids), values), bias], state, params)
        opt.step([Rows(np.array(ids), values), bias])
    assert_close((params, state.tensors["sum"]), (opt.params, [each["sum"] for each in opt.state]))


@pytest.mark.parametrize(
    ("name", "settings", "share"),
    [
        ("adagrad", {}, 0.01),
        ("adam", {"lazy": True}, 0.01),
        ("adagrad", {"use_gradient_accumulation": False}, 0.01),
        ("sgd", {"lazy": False}, 0.1),
    ],
)
def test_a_sparse_step_needs_no_scratch_of_the_table_s_size(plain_xla, name, settings, share):
    tx, table = getattr(optgen.optax, name)(0.1, **settings), jax.ShapeDtypeStruct((100_000, 32), jnp.float32)
    step = jax.jit(lambda params, state, rows: tx.step(rows, state, params), donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), Rows(jnp.arange(8), jnp.ones((8, 32)))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < share * table.size * 4


def test_a_lazy_step_draws_noise_for_the_whole_table_only_when_that_is_due(plain_xla):
    tx, table = optgen.optax.adagrad(0.1, state_dtype="int8"), jax.ShapeDtypeStruct((1000, 32), jnp.float32)
    step = jax.jit(lambda params, state, rows: tx.step(rows, state, params), donate_argnums=(0, 1))
    compiled = step.lower(table, jax.eval_shape(tx.init, table), Rows(jnp.arange(8), jnp.ones((8, 32)))).compile()
    called, _, in_every_step = compiled.as_text().partition("\nENTRY")
    assert "u32[1000,32]" in called
    assert "u32[1000,32]" not in in_every_step


def test_faults_are_named():
    tx, params = optgen.optax.adamw(0.1), {"w": jnp.ones((2, 32))}
    state, rows = tx.init(params), {"w": Rows(jnp.array([0]), jnp.ones((1, 3)))}
    for call, message in [
        (lambda: tx.update({"w": jnp.ones(32)}, state, params), "gradient of parameter 'w' has shape"),
        (lambda: tx.update({"v": params["w"]}, state, params), "differ in structure"),
        (lambda: tx.update({"w": None}, state, params), "differ in structure"),
        (lambda: tx.step({"w": None}, state, params), "not an array"),
        (lambda: tx.update(rows, state, params), "tx.step"),
        (lambda: tx.step(rows, state, params), "need values of shape"),
        (lambda: tx.step(params, state, params, signal=True), "update_signal"),
        (lambda: tx.step(params, state, params), "same array"),
        (lambda: tx.update(params, optax.adamw(0.1).init(params), params), "init"),
        (lambda: optgen.optax.adamw(0.1, state_dtype="int8").update(params, state, params), "other params or settings"),
        (lambda: tx.init({"w": jnp.arange(3)}), "int32"),
        (lambda: optgen.optax.adamw(0.1, mask={"v": True}).init(params), "`mask`"),
        (lambda: optgen.optax.adamw(), "learning_rate"),
        (lambda: optgen.optax.adamw(0.1, seed=-1), "seed"),
    ]:
        with pytest.raises(optgen.Error, match=message):
            call()
    assert not hasattr(optgen.optax, "adamq")


def test_a_rule_may_insist_on_its_inputs():
    body = (
        "input loss per model\ninput scale per tensor\nstate m = 0\nm += loss * scale\nparam -= m\nevaluate 2 * param"
    )
    tx, params = spec_factory(spec_of(body))(), {"w": jnp.zeros(2)}
    params, state = updated(tx, params, tx.init(params), params, loss=jnp.float32(3), scale={"w": 0.5})
    assert tx.eval_params(state, params)["w"].tolist() == [-3, -3]
    with pytest.raises(optgen.SpecError, match="none"):
        tx.update(params, state, params)


def test_step_takes_rows_by_the_path_that_it_chooses():
    tx, table = optgen.optax.adagrad(1.0, initial_accumulator_value=9.0, eps=0.0), jnp.zeros((3, 1))
    table, state = tx.step(Rows(jnp.array([2, 2]), jnp.array([[1.0], [3.0]])), tx.init(table), table)
    assert_close(
        (table.ravel(), state.tensors["sum_of_squares"].ravel()), (np.array([0, 0, -0.8]), np.array([9, 9, 25]))
    )
