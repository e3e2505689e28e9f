"""The state as the user's own data: edited, converted, counted, and stored by release 0.1.0."""

import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization

import optgen
import optgen.optax
from optgen import PADDING_ID, Rows
from optgen.emit.python import export_module
from optgen.emit.python_module import execute
from optgen.language.resolve import spec_from_text
from optgen.optax.factory import spec_factory
from tests.optax.released import runs
from tests.support.whole_array import spec_of

pytestmark = pytest.mark.filterwarnings("error")


def assert_close(actual, expected, tolerance=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance), actual, expected
    )


def edited(state, **tensors):
    return state._replace(tensors=state.tensors | tensors)


@pytest.mark.parametrize("method", ["update", "step"])
def test_filled_in_elements_are_kept_even_if_zero_and_the_others_start(method):
    tx = spec_factory(spec_of("state m = param + grad\nm += 1\nparam -= m"))()
    params = {"kept": jnp.ones(2), "mixed": jnp.ones(2), "untouched": jnp.ones(2)}
    state = tx.init(params)
    m = state.tensors["m"]
    state = edited(state, m=m | {"kept": np.zeros(2, "float32"), "mixed": m["mixed"].at[0].set(7)})
    params = jax.tree.map(lambda x: 2 * x, params)  # as when weights are loaded after init
    state = jax.jit(getattr(tx, method))(jax.tree.map(jnp.ones_like, params), state, params)[1]
    assert {k: x.tolist() for k, x in state.tensors["m"].items()} == {
        "kept": [1, 1],
        "mixed": [8, 4],
        "untouched": [4, 4],
    }


@pytest.mark.parametrize("settings", [{"state_dtype": "int8"}, {"state_dtype": "bfloat16"}, {"lazy": True}])
def test_first_values_wait_through_a_skip_in_every_format(settings):
    tx, table = optgen.optax.adagrad(0.1, 4.0, **settings), jnp.ones((3, 32))
    step, rows = jax.jit(lambda *a, **k: tx.step(*a, **k)[1]), Rows(jnp.array([0]), jnp.zeros((1, 32)))
    state = step(rows, step(rows, tx.init(table), table, update_signal=0.0), table, update_signal=1.0)
    wide = optgen.optax.adagrad(0.1).convert_state(state, table)
    assert (wide.tensors["sum_of_squares"] == 4).all()


def test_a_lazy_table_keeps_the_rows_that_were_filled_in():
    tx, table = optgen.optax.adagrad(0.1, 4.0, lazy=True), jnp.ones((3, 1))
    state = tx.init(table)
    state = edited(state, sum_of_squares=state.tensors["sum_of_squares"].at[2].set(9))
    state = tx.step(Rows(jnp.array([0]), jnp.ones((1, 1))), state, table)[1]
    assert state.tensors["sum_of_squares"].ravel().tolist() == [5, 4, 9]


def test_a_state_of_zeros_starts_again():
    tx, params = optgen.optax.adagrad(0.1, 4.0), jnp.ones(2)
    first = tx.update(params, tx.init(params))
    assert_close(tx.update(params, optax.tree.zeros_like(first[1])), first, 0)


def test_a_float16_state_takes_its_first_value():
    tx, params = optgen.optax.schedule_free_adamw(0.0, state_dtype=jnp.float16), jnp.full(2, 3.0)
    assert tx.update(params, tx.init(params), params)[1].tensors["z"].tolist() == [3, 3]


def test_scalars_may_be_set_to_whole_numbers():
    body = "hyper a = 1\nstate t = a per tensor\nstate d = a per model\nt *= 0.5\nd *= 0.5\nparam -= t + d + step"
    tx, params = spec_factory(spec_of(body))(), jnp.zeros(1)
    fresh = tx.init(params)
    state = edited(fresh, t=3)._replace(count=9, model=fresh.model | {"d": jnp.array(5), "step": 7})
    updates, state = tx.update(params, state, params)
    assert (updates[0], state.tensors["t"], state.model["d"], state.skipped) == (-12, 1.5, 2.5, 2)
    assert jax.tree.map(lambda x: x.dtype, state) == jax.tree.map(lambda x: x.dtype, fresh)


def test_evaluation_sees_an_average_that_was_filled_in():
    tx, params = optgen.optax.sgd(0.1, ema_decay=0.9), jnp.ones(2)
    assert tx.eval_params(tx.init(params), params).tolist() == [1, 1]
    assert tx.eval_params(edited(tx.init(params), param_ema=jnp.array([0.0, 5.0])), params).tolist() == [0, 5]


def test_a_state_called_initialized_is_no_flag():
    function = "def f(g):\n    state initialized = {}\n    initialized += g\n    return initialized\n"
    params = [jnp.ones(2), jnp.full(1, 3.0)]
    for first, expected in (("0", [[1, 1], [3]]), ("param", [[2, 2], [6]])):
        tx = spec_factory(spec_from_text(function.format(first) + "optimizer rule:\n    param += f(grad)\n"))()
        assert [x.tolist() for x in tx.update(params, tx.init(params), params)[0]] == expected


def test_skipped_counts_every_kind_of_skip_under_jit():
    tx, table = optgen.optax.sgd(1.0, skip_nonfinite=True), jnp.zeros((3, 1))
    step, state = jax.jit(tx.step), tx.init(table)
    counts = []
    for ids, last, signal in [([0, 1], 1, 1), ([0, 3], 1, 1), ([-1, 0], 1, 1), ([0, 1], np.inf, 1), ([0, 1], 1, 0)]:
        table, state = step(Rows(jnp.array(ids), jnp.float32([[1], [last]])), state, table, update_signal=signal * 1.0)
        counts.append(int(state.skipped))
    assert (counts, table.ravel().tolist()) == ([0, 1, 2, 3, 4], [-1, -1, 0])
    assert tx.update({}, tx.init({}))[1].skipped == 0


@pytest.mark.parametrize("is_mapped", [False, True])
def test_padding_is_no_bad_id(is_mapped):
    """Under vmap XLA runs the step, and otherwise the CPU kernels do."""
    tx, table = optgen.optax.adam(1.0, lazy=True), jnp.zeros((3, 1))

    def step(values):
        new, state = tx.step(Rows(jnp.array([PADDING_ID, 1, PADDING_ID]), values), tx.init(table), table)
        return new.ravel(), state.skipped

    values = jnp.array([[jnp.nan], [2], [jnp.nan]])
    new, skipped = jax.jit(jax.vmap(step))(values[None]) if is_mapped else jax.jit(step)(values)
    assert_close((new.ravel(), skipped), (np.array([0, -1, 0]), 0))


def trained(tx, params):
    return tx.update(params, tx.init(params), params)[1]


def test_a_state_converts_between_formats():
    params = {"kernel": jnp.linspace(1, 2, 64).reshape(2, 32), "bias": jnp.ones(2)}
    wide, narrow = optgen.optax.adamw(0.1), optgen.optax.adamw(0.1, state_dtype="int8", ema_decay=0.5)
    state = trained(wide, params)
    converted = narrow.convert_state(state, params)
    assert jax.eval_shape(lambda: converted) == jax.eval_shape(narrow.init, params)
    assert_close(narrow.eval_params(converted, params), params)
    ratios = jax.tree.map(jnp.divide, wide.convert_state(converted, params), state)
    assert_close(ratios, jax.tree.map(jnp.ones_like, ratios), 1 / 32)
    filled = narrow.convert_state(edited(converted, mu=jax.tree.map(lambda x: np.full(x.shape, 3.0), params)), params)
    assert (wide.convert_state(filled, params).tensors["mu"]["kernel"] == 3).all()
    with pytest.raises(optgen.CheckpointError, match="another rule"):
        optgen.optax.lion(0.1).convert_state(state, params)


def test_8_bit_codes_never_pass_as_values():
    params = jnp.linspace(1, 2, 64).reshape(2, 32)
    wide, narrow = optgen.optax.adamw(0.1), optgen.optax.adamw(0.1, state_dtype="int8")
    codes = trained(narrow, params)
    cast = edited(codes, **{name: codes.tensors[name].astype("float32") for name in ("mu", "nu")})
    by_flax = serialization.from_bytes(wide.init(params), serialization.to_bytes(codes))
    for tx, state in [(wide, codes), (wide, cast), (narrow, cast), (wide, by_flax)]:
        with pytest.raises(optgen.ArrayError, match="convert_state"):
            tx.update(params, state, params)
    for state, message in [(cast, "8-bit codes"), (by_flax, r"`mu\.scale` is missing")]:
        with pytest.raises(optgen.Error, match=message):
            wide.convert_state(state, params)


@pytest.mark.parametrize("kind", ["pickle", "flax", "orbax"])
def test_states_of_the_first_release_continue_as_they_did(kind, tmp_path):
    fresh = {name: runs.start(name)[1] for name in runs.RUNS}
    if kind == "pickle":
        saved = pickle.loads((runs.HERE / "states.pickle").read_bytes())
    elif kind == "flax":
        saved = serialization.from_bytes(fresh, (runs.HERE / "states.msgpack").read_bytes())
    else:
        shutil.unpack_archive(runs.HERE / "states.orbax.zip", tmp_path)
        with ocp.StandardCheckpointer() as checkpointer:
            saved = checkpointer.restore(tmp_path, fresh)
    assert jax.tree.structure(saved) == jax.tree.structure(fresh)
    expected = serialization.msgpack_restore((runs.HERE / "results.msgpack").read_bytes())
    for name, (make, _, _) in runs.RUNS.items():
        tx = make()
        params, state = runs.train(tx, jax.tree.map(jnp.asarray, saved[name]), 2)
        assert_close({"0": params, "1": tx.eval_params(state, params)}, expected[name])
        assert state.skipped == 0


BY_NAME = 'option frozen = ["kernel$"]\nif not named(frozen):\n    state m = 1\n    param -= m'


def test_flax_s_boxes_add_nothing_to_a_name():
    tx, layer = spec_factory(spec_of(BY_NAME))(), nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    opt = nnx.Optimizer(layer, tx, wrt=nnx.Param)
    opt.update(layer, nnx.state(layer))
    assert (layer.kernel[0, 0], layer.bias[0], opt.opt_state.skipped) == (1, -1, 0)

    one = jnp.ones(1)
    params = {
        "a": {"kernel": nnx.Param(one)},
        "b": {"kernel": linen.Partitioned(one, ("x",))},
        "kernel": {"value": one},
    }
    module = execute(export_module(spec_of(BY_NAME), "jax", {}))
    updated = optax.apply_updates(params, tx.update(params, tx.init(params), params)[0])
    for result in (updated, module.step(params, params, module.init(params))[0]):
        assert [x[0] for x in jax.tree.leaves(result)] == [1, 1, 0]


def test_a_pattern_that_matches_no_leaf_gets_a_warning():
    make, params = spec_factory(spec_of(BY_NAME)), {"kernel": jnp.ones(1)}
    make(frozen=["kern"]).init(params)
    with pytest.warns(UserWarning, match="'kernal' in `frozen` matches no") as caught:
        make(frozen=["kernal"]).init(params)
    assert caught[0].filename == __file__


def test_a_new_leaf_joins_a_trained_state_with_the_flags_of_a_new_init():
    tx, old, both = optgen.optax.adagrad(0.1, 4.0), {"old": jnp.ones(1)}, {"old": jnp.ones(1), "new": jnp.ones(1)}
    state = tx.init(both)
    sums = state.tensors["sum_of_squares"] | trained(tx, old).tensors["sum_of_squares"]
    assert tx.update(both, edited(state, sum_of_squares=sums))[1].tensors["sum_of_squares"] == {"old": 6, "new": 5}
