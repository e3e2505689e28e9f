"""A run that switches from optax to optgen in the middle takes the steps that optax would have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Axes

import optgen
import optgen.optax
from optgen.optax import from_optax
from optgen.optax.aliases import ALIASES
from tests.optax.test_aliases import CHANGED, EXACT, MASK, SCHEDULE, SHAPES, objective, upstream, with_rate

ARGUMENTS = dict(reversed(CHANGED + EXACT))
PARAMS = {"wide": jnp.ones((3, 5)), "bias": jnp.ones(4)}


def assert_carries_on(theirs, ours, made_by, shapes=SHAPES, tolerance=1e-6):
    """Returns the converted state."""
    random = np.random.default_rng(0)

    def draw():
        return {name: jnp.asarray(random.normal(0.5, size=shape)) for name, shape in shapes.items()}

    def stepper(tx):
        def step(grads, state, params):
            updates, state = optax.with_extra_args_support(tx).update(grads, state, params, obj_fn=objective, value=3.0)
            return updates, state, optax.apply_updates(params, updates)

        return jax.jit(step, compiler_options={"xla_backend_optimization_level": 0})

    with jax.enable_x64(True):
        params, their_step, our_step = draw(), stepper(theirs), stepper(ours)
        state = theirs.init(params)
        for _ in range(3):
            _, state, params = their_step(draw(), state, params)
        first = switched = from_optax(ours, state, params, made_by=made_by)
        assert jax.tree.structure(switched) == jax.tree.structure(ours.init(params))
        for grads in (draw(), draw()):
            updates, switched, _ = our_step(grads, switched, params)
            expected, state, params = their_step(grads, state, params)
            for name in shapes:
                np.testing.assert_allclose(updates[name], expected[name], 0, tolerance * np.abs(expected[name]).max())
    return first


def both(make, **keywords):
    """`make` builds a transformation from a function that finds factories by name."""
    names = []
    theirs = make(lambda name: names.append(name) or upstream(name))
    return assert_carries_on(theirs, make(lambda name: getattr(optgen.optax, name)), names, **keywords)


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", sorted(ALIASES))
def test_every_factory(name):
    both(lambda find: find(name)(**with_rate(name, SCHEDULE) | ARGUMENTS.get(name, {})))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adafactor", {"min_dim_size_to_factor": 3, "momentum": 0.5}),
        ("muon", {"ns_steps": 1, "muon_weight_dimension_numbers": {"apart": Axes(2, 0), "tall": None, "kernel": None}}),
        ("sm3", {}),
    ],
)
def test_states_that_optax_lays_out_otherwise(name, arguments):
    both(lambda find: find(name)(0.1, **arguments), shapes={"apart": (5, 2, 4), "tall": (6, 3), "kernel": (3, 2, 2, 4)})


@pytest.mark.parametrize(
    "make",
    [
        lambda find: optax.chain(optax.ema(0.5), optax.masked(find("adam")(SCHEDULE), MASK), optax.trace(0.5)),
        lambda find: optax.partition({0: find("lion")(0.1), 1: find("adagrad")(SCHEDULE)}, {"wide": 0, "bias": 1}),
        lambda find: optax.MultiSteps(optax.inject_hyperparams(find("adam"))(SCHEDULE), 2).gradient_transformation(),
    ],
)
def test_inside_optax_s_wrappers(make):
    both(make)


def test_a_chain_becomes_one_rule_with_other_storage():
    links = optax.clip_by_global_norm(1.0), optax.scale_by_adam(), optax.scale_by_learning_rate(SCHEDULE)
    ours = optgen.optax.adam(SCHEDULE, max_grad_norm=1.0, state_dtype="int8", ema_decay=0.9)
    state = assert_carries_on(optax.chain(*links), ours, "adam", {"table": (2, 32)}, tolerance=0.2)
    assert (state.count, state.skipped, state.tensors["mu"]["table"].dtype) == (3, 0, jnp.int8)


def with_counts(first, second):
    moments, rate = optax.adam(SCHEDULE).init(PARAMS)
    return moments._replace(count=first), rate._replace(count=second)


@pytest.mark.parametrize(
    ("ours", "state", "message"),
    [
        (optgen.optax.adam(0.1), optax.amsgrad(0.1).init(PARAMS), "has `nu_max`, which this adam does not"),
        (optgen.optax.adam(0.1), optax.adabelief(0.1).init(PARAMS), "has a ScaleByBeliefState"),
        (optgen.optax.adabelief(0.1), optax.adam(0.1).init(PARAMS), "has a ScaleByAdamState"),
        (optgen.optax.adagrad(0.1), optax.sgd(0.1).init(PARAMS), "lacks `sum_of_squares` of 'bias'"),
        (optgen.optax.adam(0.1), optax.masked(optax.adam(0.1), MASK).init(PARAMS), "lacks `mu` of 'bias'"),
        (optgen.optax.sophia(0.1), optax.adam(0.1).init(PARAMS), "lacks `hessian_fn_state`"),
        (optgen.optax.adam(0.1), optax.adam(0.1).init(PARAMS | {"bias": jnp.ones(2)}), r"shape \(2,\), not \(4,\)"),
        (optgen.optax.adam(0.1), optax.adam(0.1).init([jnp.ones(2)]), "structure of these params"),
        (optgen.optax.adam(0.1), [optax.adam(0.1).init(PARAMS)] * 2, "`mu` twice"),
        (optgen.optax.adam(0.1), with_counts(2, 9), r"counted \[2, 9\] steps"),
        (optgen.optax.adam(0.1), [{"count": 1, "mu": PARAMS}], "restore the checkpoint into optax's own init"),
        (optgen.optax.adam(0.1), optgen.optax.adam(0.1).init(PARAMS), "optgen's already"),
        (optgen.optax.load("adam")(0.1), optax.adam(0.1).init(PARAMS), "only the rules that optax has too"),
        (optax.chain(optgen.optax.adam(0.1)), optax.adam(0.1).init(PARAMS), "chains and wrappers"),
        (optax.trace(0.5), optax.trace(0.5).init(PARAMS | {"bias": jnp.ones(2)}), r"should have the shape \(4,\)"),
    ],
)
def test_what_cannot_be_converted_is_refused(ours, state, message):
    with pytest.raises(optgen.CheckpointError, match=message):
        from_optax(ours, state, PARAMS, made_by="adam")


@pytest.mark.parametrize(
    ("old", "new"), [("adamax", "adam"), ("adam", "adamax"), ("yogi", "adamw"), ("adopt", "adam"), ("lars", "sgd")]
)
def test_a_state_with_the_same_fields_and_another_meaning_is_refused(old, new):
    ours = getattr(optgen.optax, new)(0.1, **{"momentum": 0.9} if new == "sgd" else {})
    with pytest.raises(optgen.CheckpointError, match=f"optax's {old} does not mean the same to {new}"):
        from_optax(ours, upstream(old)(0.1).init(PARAMS), PARAMS, made_by=old)


@pytest.mark.parametrize("old", ["lamb", "radam", "nadamw"])
def test_rules_that_keep_adam_s_moments_exchange_them(old):
    def moments(tx):
        return tx.update(PARAMS, tx.init(PARAMS), PARAMS)[1]

    ours = optgen.optax.adam(0.1)
    switched = from_optax(ours, moments(upstream(old)(0.1, eps=1e-8)), PARAMS, made_by=old)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), switched.tensors, moments(ours).tensors)
