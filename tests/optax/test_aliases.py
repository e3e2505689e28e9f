"""Every rule that optax has too gives optax's results, from the same arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Axes

import optgen
import optgen.optax
from optgen.optax.aliases import ALIASES

SHAPES = {"wide": (3, 5), "bias": (4,)}
MASK = {"wide": True, "bias": False}
SCHEDULE = optax.linear_schedule(0.1, 0.02, 6)
MOMENTS = {"b1": 0.8, "b2": 0.7, "eps": 0.03}
DECAY = {"weight_decay": 0.2, "mask": MASK}
NAMED_DECAY = {"weight_decay": 0.2, "weight_decay_mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params)}

CHANGED = [
    ("adabelief", MOMENTS | NAMED_DECAY | {"eps_root": 0.01, "nesterov": True}),
    ("adadelta", NAMED_DECAY | {"rho": 0.5, "eps": 0.01}),
    ("adadelta", {"learning_rate": None}),
    ("adafactor", {"min_dim_size_to_factor": 3, "momentum": 0.5, "weight_decay_rate": 0.1, "weight_decay_mask": MASK}),
    ("adafactor", {"clipping_threshold": None, "multiply_by_parameter_scale": False, "decay_offset": -2, "eps": 0.1}),
    ("adagrad", {"initial_accumulator_value": 0.5, "eps": 0.1}),
    ("adam", MOMENTS | {"eps_root": 0.1}),
    ("adamax", MOMENTS),
    ("adamw", MOMENTS | {"weight_decay": SCHEDULE, "mask": MASK, "nesterov": True}),
    ("adan", MOMENTS | DECAY | {"b3": 0.6, "eps_root": 0.1}),
    ("ademamix", MOMENTS | DECAY | {"b3": optax.linear_schedule(0.5, 0.9, 5), "alpha": SCHEDULE, "eps_root": 0.1}),
    ("adopt", MOMENTS | {"nesterov": True, "use_clipping": False}),
    ("lamb", MOMENTS | DECAY | {"eps_root": 0.1}),
    ("lars", NAMED_DECAY | {"trust_ratio_mask": MASK, "trust_coefficient": 0.3, "eps": 0.1, "nesterov": True}),
    ("lion", DECAY | {"b1": 0.6, "b2": 0.8}),
    ("madgrad", {"momentum": 0.5, "weight_decay": 0.2, "eps": 0.1}),
    (
        "muon",
        NAMED_DECAY | {"ns_coeffs": "dion", "adaptive": True, "adam_learning_rate": 0.3, "adam_weight_decay": 0.1},
    ),
    ("muon", {"preconditioning": "schatten", "ns_steps": 2, "consistent_rms": 0.2, "nesterov": False, "adam_b1": 0.5}),
    ("novograd", MOMENTS | {"eps_root": 0.1, "weight_decay": 0.2}),
    ("prodigy", NAMED_DECAY | {"betas": (0.5, 0.8), "estim_lr0": 0.5, "estim_lr_coef": 90.0, "safeguard_warmup": True}),
    ("radam", MOMENTS | {"b2": 0.9, "eps_root": 0.1, "threshold": 4.2, "nesterov": True}),
    ("rmsprop", {"centered": True, "momentum": 0.7, "nesterov": True, "initial_scale": 1.0, "bias_correction": True}),
    ("rmsprop", {"eps_in_sqrt": False, "eps": 0.1, "decay": 0.5}),
    ("rprop", {"learning_rate": 0.1, "eta_minus": 0.3, "eta_plus": 1.5, "min_step_size": 0.02, "max_step_size": 0.2}),
    ("schedule_free_adamw", MOMENTS | {"learning_rate": 0.1, "warmup_steps": 3, "weight_decay": 0.2}),
    ("sgd", {"momentum": 0.7, "nesterov": True}),
    ("sophia", MOMENTS | NAMED_DECAY | {"gamma": 3.0, "update_interval": 2, "clip_threshold": 5.0}),
    ("yogi", MOMENTS),
]


def falling(count):
    """A schedule in float64. optax's own are in float32."""
    return 0.1 / (1 + count.astype(float))


LOSS_MODEL = {"learning_rate": lambda count: 30 * falling(count), "weight_decay": 0.2, "lower_bound": -1.0}
# optax computes these in float64 throughout. Each is run with its defaults too.
EXACT = [
    ("acprop", MOMENTS | DECAY | {"eps_root": 0.1}),
    ("adamaxw", MOMENTS | DECAY),
    ("amsgrad", MOMENTS | {"eps_root": 0.1, "bias_correction_mu": False, "bias_correction_nu": False}),
    ("cocob", DECAY | {"alpha": 3.0, "eps": 0.05}),
    ("dadapt_adamw", NAMED_DECAY | {"learning_rate": 2.0, "betas": (0.5, 0.8), "eps": 0.03, "estim_lr0": 0.1}),
    ("dog", DECAY | {"learning_rate": 0.9, "init_step": ("distance", 0.3), "eps": 0.1}),
    ("dog", {"init_step": ("learning_rate", 0.3)}),
    ("dowg", DECAY | {"learning_rate": 0.9, "init_estim_sq_dist": 0.3, "eps": 0.1}),
    ("fromage", {"min_norm": 2.5}),
    ("momo", LOSS_MODEL | {"beta": 0.6, "adapt_lower_bound": True}),
    ("momo_adam", LOSS_MODEL | MOMENTS | {"adapt_lower_bound": True}),
    ("noisy_sgd", {"eta": 0.0, "key": 3}),
    ("optimistic_adam", MOMENTS | {"learning_rate": 0.1, "optimism": 0.3, "nesterov": False}),
    ("optimistic_adam_v2", MOMENTS | {"alpha": 0.5, "beta": 2.0, "eps_root": 0.1}),
    ("optimistic_gradient_descent", {"alpha": 0.5, "beta": 2.0}),
    ("polyak_sgd", {"max_learning_rate": 0.2, "scaling": falling, "f_min": 2.5, "eps": 9.0, "variant": "sps+"}),
    ("schedule_free_sgd", {"learning_rate": 0.1, "warmup_steps": 3, "b1": 0.7, "weight_decay": 0.2}),
    ("sign_sgd", {}),
    ("signum", {"beta": 0.5}),
    ("simplified_ademamix", MOMENTS | DECAY | {"alpha": falling, "eps_root": 0.1}),
    ("sm3", {"learning_rate": 0.1, "momentum": 0.5, "eps": 0.1}),
]


def upstream(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name, None)


def objective(params):
    return sum(jnp.sum(x**4) for x in jax.tree.leaves(params))


def trajectories(transformations, shapes, dtype):
    """For each transformation, the updates of eight steps. One compilation serves them all."""
    random = np.random.default_rng(0)
    params = {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    grads = {name: random.normal(0.5, size=(8, *shape)).astype(dtype) for name, shape in shapes.items()}

    def trajectory(tx, params):
        def step(carry, grads):
            params, state = carry
            extra = {"obj_fn": objective, "value": 4 * optax.tree.sum(grads) ** 2 / 50}
            updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
            return (optax.apply_updates(params, updates), state), updates

        return jax.lax.scan(step, (params, tx.init(params)), grads)[1]

    both = jax.jit(lambda params: [trajectory(tx, params) for tx in transformations])
    return both.lower(params).compile({"xla_backend_optimization_level": 0})(params)


def assert_same_updates(name, arguments, shapes=SHAPES, dtype="float64", tolerance=1e-6):
    """optax rounds some of its scalars to float32, and so sets the tolerance even in float64."""
    with jax.enable_x64(dtype == "float64"):
        ours, theirs = trajectories(
            [getattr(optgen.optax, name)(**arguments), upstream(name)(**arguments)], shapes, dtype
        )
    for key in shapes:
        assert ours[key].dtype == dtype
        assert np.abs(np.asarray(theirs[key])).max() > 0
        np.testing.assert_allclose(
            ours[key], theirs[key], rtol=tolerance, atol=tolerance * np.abs(np.asarray(theirs[key])).max()
        )


def test_every_catalogue_rule_that_optax_has_is_an_alias():
    wrappers = {"lookahead"}  # optax's takes another optimizer, and two sets of params
    assert {name for name in optgen.catalogue() if upstream(name)} - wrappers <= set(ALIASES)
    assert {"galore", *(name for name, _ in CHANGED + EXACT)} == set(ALIASES) - {
        "nadam",
        "nadamw",
    }  # They only set nesterov.


@pytest.mark.parametrize("name", sorted(ALIASES))
def test_the_signature_starts_with_optax_s(name):
    theirs = list(inspect.signature(upstream(name)).parameters.values())
    assert list(inspect.signature(getattr(optgen.optax, name)).parameters.values())[: len(theirs)] == theirs


# The other rules' defaults are plain numbers, on the paths that CHANGED takes.
@pytest.mark.parametrize(
    "name",
    [
        "adabelief",
        "adafactor",
        "adamw",
        "adopt",
        "lars",
        "muon",
        "nadam",
        "prodigy",
        "radam",
        "rmsprop",
        "schedule_free_adamw",
        "sgd",
        "sophia",
    ],
)
def test_defaults_match_optax(name):
    assert_same_updates(name, {"learning_rate": 0.05}, {"wide": (3, 5)})


@pytest.mark.parametrize(("name", "arguments"), CHANGED, ids=[name for name, _ in CHANGED])
def test_changed_arguments_match_optax(name, arguments):
    assert_same_updates(name, {"learning_rate": SCHEDULE} | arguments)


def with_rate(name, rate):
    return {} if name == "polyak_sgd" else {"learning_rate": rate}


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize(("name", "arguments"), EXACT, ids=[name for name, _ in EXACT])
def test_rules_match_optax_to_the_precision_of_float64(name, arguments):
    defaults = with_rate(name, 0.5) | (arguments if name == "noisy_sgd" else {})
    for each in (with_rate(name, falling) | arguments, defaults):
        assert_same_updates(name, each, tolerance=1e-11)


def test_sm3_keeps_a_bound_for_each_slice_along_each_axis():
    assert_same_updates("sm3", {"learning_rate": 0.1}, {"stack": (2, 3, 4), "kernel": (3, 2, 2, 3)}, tolerance=1e-11)
    assert_same_updates("sm3", {"learning_rate": 0.1}, {"bias": (4,)}, tolerance=1e-11)


def test_noisy_sgd_has_optax_s_variance_and_follows_its_key():
    def noise(**key):
        tx, zeros = optgen.optax.noisy_sgd(0.5, eta=4.0, gamma=2.0, **key), jnp.zeros(20_000)
        first, state = tx.update(zeros, tx.init(zeros))
        return np.stack([first, tx.update(zeros, state)[0]])

    np.testing.assert_allclose(noise(key=1).std(axis=1), [1, 0.5], rtol=0.02)
    np.testing.assert_array_equal(noise(key=1), noise(seed=1))
    np.testing.assert_array_equal(noise(key=jax.random.key(1)), noise(key=jax.random.PRNGKey(1)))
    assert not np.array_equal(noise(key=jax.random.key(1)), noise(key=jax.random.key(2)))


def test_a_mask_cannot_split_a_value_of_the_whole_model():
    tx = optgen.optax.load("momo")(weight_decay=0.1, mask=MASK, adapt_lower_bound=True)
    with pytest.raises(optgen.SettingError, match="no mask can turn it off"):
        tx.init({"wide": jnp.ones((3, 5)), "bias": jnp.ones(4)})


@pytest.mark.parametrize("name", ["cocob", "dadapt_adamw", "dog", "dowg"])
def test_groups_of_a_self_tuning_rule_may_differ_in_rate_and_decay(name):
    opt = optgen.load(name)([np.ones(2), np.ones(2)], [{"params": [1], "lr": 0, "weight_decay": 0.1}], backend="numpy")
    opt.step([np.ones(2)] * 2)
    assert (opt.params[0] < 1).all() and (opt.params[1] == 1).all()


def test_a_rule_that_needs_the_loss_says_so():
    tx, params = optgen.optax.momo(), jnp.ones(3)
    with pytest.raises(optgen.Error, match="needs the loss"):
        tx.update(params, tx.init(params), params)


def test_adafactor_factors_the_two_longest_axes():
    shapes = {"apart": (5, 2, 4), "first": (4, 6, 2), "short": (2, 2, 9)}
    assert_same_updates("adafactor", {"learning_rate": 0.1, "min_dim_size_to_factor": 3}, shapes)


def test_muon_takes_tall_and_wide_matrices():
    arguments = {"learning_rate": 0.1, "preconditioning": "aol", "ns_steps": 2}
    assert_same_updates("muon", arguments, {"tall": (5, 3), "wide": (3, 5)})


@pytest.mark.parametrize(
    "arguments", [NAMED_DECAY | {"adaptive": True}, {"preconditioning": "schatten", "consistent_rms": 0.2}]
)
def test_muon_takes_dimension_numbers(arguments):
    shapes = {"experts": (2, 3, 5), "heads": (4, 2, 3), "apart": (3, 2, 4, 2), "turned": (5, 3), "embed": (4, 3)}
    axes = {"experts": Axes(1, 2), "heads": Axes(0, (1, 2)), "apart": Axes((3, 0), -2), "turned": Axes(1, 0)}
    numbers = {"muon_weight_dimension_numbers": lambda params: {name: axes.get(name) for name in params}}
    assert_same_updates("muon", {"learning_rate": 0.1, "ns_steps": 2} | numbers | arguments, shapes)


def test_muons_stacked_options_are_short_for_dimension_numbers():
    params = {name: jnp.sin(jnp.arange(24.0) ** 2).reshape(2, 3, 4) for name in ("experts", "other")}

    def stepped(**arguments):
        tx = optgen.optax.muon(0.1, ns_steps=1, **arguments)
        return tx.step(params, tx.init(params), jax.tree.map(jnp.zeros_like, params))[0]

    for short, numbers in [
        ({"stacked_names": ["experts"]}, {"experts": Axes(1, 2), "other": None}),
        ({"stacked": False}, Axes((0, 1), 2)),
    ]:
        np.testing.assert_allclose(
            jax.tree.leaves(stepped(**short)), jax.tree.leaves(stepped(muon_weight_dimension_numbers=numbers)), 1e-5
        )


@pytest.mark.parametrize(
    ("numbers", "message"),
    [(Axes(0, 2), "different axes of 'w'"), (Axes(1, -1), "different axes"), ({"v": None}, "structure"), (1, "hold")],
)
def test_bad_dimension_numbers_raise(numbers, message):
    with pytest.raises(optgen.SettingError, match=message):
        optgen.optax.muon(0.1, muon_weight_dimension_numbers=numbers).init({"w": jnp.ones((2, 3))})


def test_the_catalogues_kernels_have_their_outputs_last():
    kernel = np.random.default_rng(0).normal(size=(3, 3, 2, 20)).astype("float32")
    opt = optgen.load("normuon")([np.zeros_like(kernel)], ns_steps=1, output_axis=-1, backend="numpy")
    opt.step([kernel])
    tx = optgen.optax.normuon(ns_steps=1)
    np.testing.assert_allclose(tx.update(kernel, tx.init(kernel), 0 * kernel)[0], opt.params[0], atol=1e-7)


def test_mu_dtype_narrows_the_first_moment_alone():
    params = {"w": jnp.linspace(-1, 1, 8)}
    ours, theirs = optgen.optax.adamw(0.1, mu_dtype=jnp.bfloat16), optax.adamw(0.1, mu_dtype=jnp.bfloat16)
    state = ours.update(params, ours.init(params), params)[1]
    assert (state.tensors["mu"]["w"].dtype, state.tensors["nu"]["w"].dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_array_equal(
        state.tensors["mu"]["w"], theirs.update(params, theirs.init(params), params)[1][0].mu["w"]
    )
    narrow = {"w": jnp.ones(8, jnp.bfloat16)}
    assert optgen.optax.lion(0.1, mu_dtype="float32").init(narrow).tensors["mu"]["w"].dtype == jnp.float32


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adopt", {"clip_value_fn": jnp.sqrt}, "clip_value_fn"),
        ("muon", {"preconditioning": "spectral"}, "preconditioning"),
        ("muon", {"muon_weight_dimension_numbers": Axes(), "stacked": True}, "cannot go with it"),
        ("muon", {"ns_coeffs": "unheard"}, "ns_coeffs"),
        ("sophia", {"verbose": True}, "verbose"),
        ("dog", {"init_step": 1e-6}, "must be a pair"),
        ("dog", {"init_step": ("radius", 1e-6)}, "radius"),
        ("noisy_sgd", {"key": 1, "seed": 2}, "give one"),
        ("adam", {"mu_dtype": jnp.int8}, "mu_dtype"),
        ("adam", {"mu_dtype": jnp.bfloat16, "state_dtype": "int8"}, "state_dtype"),
        ("adam", {"weight_decay": 0.1}, "weight_decay"),
        ("adamw", {"b2": 1.0}, "betas"),
        ("adamw", {"max_grad_nrom": 1.0}, "max_grad_norm"),
    ],
)
def test_an_argument_that_cannot_act_raises(name, arguments, message):
    with pytest.raises(optgen.Error, match=message):
        getattr(optgen.optax, name)(0.1, **arguments)


def test_galore_through_its_refreshes(monkeypatch):
    """The moments outlive a refresh, so optax's singular vectors need the same signs."""

    def signed_svd(matrix, full_matrices, svd=jnp.linalg.svd):
        u, s, vt = svd(matrix, full_matrices=full_matrices)
        signs = jnp.sign(jnp.take_along_axis(u, jnp.abs(u).argmax(0, keepdims=True), 0))
        return u * signs, s, vt * signs.T

    monkeypatch.setattr(jnp.linalg, "svd", signed_svd)
    arguments = DECAY | {"learning_rate": 0.1, "rank": 2, "update_proj_gap": 3, "scale": 0.5}
    arguments["mask"] = MASK | {"tall": True, "kernel": True}
    assert_same_updates("galore", arguments, SHAPES | {"tall": (6, 4), "kernel": (2, 3, 4)}, tolerance=1e-5)
