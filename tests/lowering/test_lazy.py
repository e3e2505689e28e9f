"""When a rule turns lazy by itself, and what an untouched row's state starts from."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import optgen
from optgen import Rows
from optgen.ir.known import Known
from optgen.language.resolve import load_spec, spec_from_text
from optgen.language.settings import configuration_of, known_hypers
from optgen.lowering.access import sparse_access
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.variants import select_variant
from optgen.optimizer import optimizer_class

HARMLESS = {"max_grad_norm": 1, "skip_nonfinite": True, "grad_scale": 2, "maximize": True}
SETTINGS = [  # and whether they leave a row without a gradient alone
    ({}, True),
    (HARMLESS | {"gradient_clipping_limits": (-0.1, 0.1), "weight_decay_factor": 0}, True),
    ({"state_dtype": "int8"}, True),
    ({"gradient_clipping_limits": (0.1, None)}, False),
    ({"gradient_clipping_limits": (None, -0.1)}, False),
    ({"clipping_limits": (-0.5, 0.5)}, False),
    ({"weight_decay_factor": 0.1}, False),
    ({"ema_decay": 0.5}, False),
    ({"weight_decay": 0.1}, False),
    ({"weight_decay": lambda count: 0.1 * count}, False),
]


def spec_of(body):
    return spec_from_text("optimizer rule:\n" + "".join(f"    {line}\n" for line in body.split("; ")))


def is_lazy(spec, **settings):
    values = resolve_settings(spec, settings)
    known = Known((6, 32), "table", known_hypers(spec, values))
    return sparse_access(select_variant(spec, configuration_of(spec, values), known), known, None, True)[1].is_lazy


def assert_sparse_equals_dense(spec, dtype="f4", backend="numpy", overrides=({}, {}, {}), **settings):
    random = np.random.default_rng(0)
    table = random.normal(size=(6, 32)).astype(dtype)
    sparse, dense = (optimizer_class(spec)({"table": table.copy()}, backend=backend, **settings) for _ in range(2))
    for step, hypers in enumerate(overrides):
        ids, grad = np.array([step + 1, 0]), np.zeros_like(table)
        grad[ids] = random.integers(-8, 9, size=(2, 32)) / 4  # whose squares add up exactly, in any order
        sparse.step({"table": Rows(ids, grad[ids])}, **hypers)
        dense.step({"table": grad}, **hypers)
        np.testing.assert_equal(
            (sparse.params, dict(sparse.state["table"])), (dense.params, dict(dense.state["table"]))
        )


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
@pytest.mark.parametrize(("settings", "expected"), SETTINGS)
def test_the_step_options_decide_too(name, settings, expected):
    assert is_lazy(load_spec(name), **settings) is expected
    assert_sparse_equals_dense(load_spec(name), **settings)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("param -= sign(grad)", True),
        ("param -= grad / (norm(grad) + 1)", True),
        ("state s = 1 per row; s += sum(grad ** 2, per=row); param -= grad / s", True),
        ("state s = 1 per column; s = s / 2 + sum(grad ** 2, per=column); param -= grad / s", True),
        ("hyper decay = 0; param = param * (1 - decay) - grad", True),
        ("state first = param; param -= grad * first", True),
        ("hyper lr = 0; param -= lr * (grad + param)", False),
        ("param -= grad + normal()", False),
        ("state age = 0; age += 1; param -= grad / age", False),
        ("param -= grad * sum(grad + 1)", False),
        ("param -= grad * amax(-abs(grad) - 1)", False),
        ("param -= grad * norm(param)", False),
        ("param -= grad + sum(grad) - sum(grad ** 2)", False),
        ("state first = grad; param -= grad * first", False),
        ("old = param; param *= 2; state first = param; param = old - grad * first", False),
    ],
)
def test_any_rule_is_lazy_where_that_changes_nothing(body, expected):
    assert is_lazy(spec_of(body)) is expected
    assert_sparse_equals_dense(spec_of(body))


def test_only_rules_with_a_lazy_upstream_declare_themselves_lazy():
    declared = {name for name in optgen.catalogue() if resolve_settings(load_spec(name), {}).get("lazy")}
    assert {name for name in declared if not name.startswith("tpu_")} == {
        "sparse_adam",
        "rowwise_adagrad",
        "partial_rowwise_adam",
    }


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_optaxs_rules_average_the_untouched_rows_too(name):
    tx, averages = getattr(optgen.optax, name)(1.0, ema_decay=0.5), []
    for as_given in (lambda row: Rows(jnp.array([row]), jnp.ones((1, 1))), lambda row: jnp.eye(2)[:, row, None]):
        table = jnp.zeros((2, 1))
        state = tx.init(table)
        for row in (0, 1, 1):
            table, state = tx.step(as_given(row), state, table)
        averages.append(tx.eval_params(state, table))
    np.testing.assert_array_equal(*averages)


def test_the_choice_follows_the_hypers():
    changes = [{}, {"weight_decay": 0.5}, {}, {"gradient_clipping_limits": (1, 2)}]
    assert_sparse_equals_dense(load_spec("sgd"), overrides=changes, gradient_clipping_limits=(-1, 1))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_narrow_first_values_are_rounded_as_in_a_dense_step(backend):
    assert_sparse_equals_dense(load_spec("adagrad"), ml_dtypes.bfloat16, backend, initial_accumulator_value=0.1)


def test_ids_are_applied_one_by_one_only_where_rows_may_be_left_alone():
    opt = optgen.load("sgd")([np.ones((2, 1))], use_gradient_accumulation=False, backend="numpy")
    grads = [Rows(np.array([0]), np.ones((1, 1)))]
    assert opt.step(grads)
    with pytest.raises(optgen.SettingError, match="needs lazy=True"):
        opt.step(grads, weight_decay_factor=0.5)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(("accumulates", "touched"), [(True, 2), (False, 8)])
def test_an_untouched_rows_state_starts_from_its_own_weight(backend, accumulates, touched):
    rule = optimizer_class(spec_of("param /= 2; state first = param; param -= grad * first"))
    settings = {"lazy": True, "use_gradient_accumulation": accumulates, "weight_decay_factor": 0.5}
    opt = rule([np.full((2, 1), 8.0)], backend=backend, **settings)
    opt.step([Rows(np.array([0, 0]), np.ones((2, 1)))])
    assert opt.state[0]["first"].tolist() == [[touched], [8]]


BATCHES = [([0, 0, 1], True), ([1, 1, 1], False), ([2, 1, 2], True), ([1, 1, 1], True), ([1, 1, 1], True)]


def weights_and_averages_of_core(name, backend, **settings):
    opt = optgen.load(name)([np.ones((4, 32), "f4")], lr=0.5, backend=backend, **settings)
    for ids, applies in BATCHES:
        opt.step([Rows(np.array(ids), np.ones((3, 32), "f4"))], update_signal=applies)
        weights = opt.params[0].copy()
        opt.eval()
        yield weights, opt.params[0].copy()
        opt.train()


def weights_and_averages_of_optax(name, **settings):
    tx, table = optgen.optax.load(name)(0.5, **settings), jnp.ones((4, 32))
    state = tx.init(table)
    for ids, applies in BATCHES:
        table, state = tx.step(Rows(jnp.array(ids), jnp.ones((3, 32))), state, table, update_signal=jnp.array(applies))
        yield np.array(table), np.array(tx.eval_params(state, table))


def assert_every_row_is_averaged(run, decay):
    expected = np.ones((4, 32))
    for (weights, average), (_, applies) in zip(run, BATCHES, strict=True):
        expected += applies * (1 - decay) * (weights - expected)
        np.testing.assert_allclose(average, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [
        *(("sparse_adam", backend, {}) for backend in ("numpy", "cpu", "emulated")),
        ("rowwise_adagrad", "numpy", {"weight_decay_factor": 0.1}),
        ("tpu_adagrad", "numpy", {"state_dtype": "int8"}),
        ("tpu_momentum", "cpu", {"use_gradient_accumulation": False, "clipping_limits": (-1, 0.9)}),
        ("adam", "numpy", {"lazy": "except_ema"}),
    ],
)
def test_a_rule_that_is_lazy_by_definition_averages_every_row(name, backend, settings):
    run = list(weights_and_averages_of_core(name, backend, ema_decay=0.75, **settings))
    assert_every_row_is_averaged(run, 0.75)
    *_, (unaveraged, _) = weights_and_averages_of_core(name, "numpy", **settings)
    np.testing.assert_allclose(run[-1][0], unaveraged, atol=0.02 if "state_dtype" in settings else 1e-6)


def test_a_lazy_rule_averages_every_row_through_optax():
    assert_every_row_is_averaged(weights_and_averages_of_optax("tpu_adagrad", ema_decay=0.75), 0.75)


def test_a_step_that_is_asked_to_be_lazy_averages_only_its_own_rows():
    *_, (_, average) = weights_and_averages_of_core("tpu_sgd", "numpy", ema_decay=0.75, lazy=True)
    assert average[0, 0] == 0.75
