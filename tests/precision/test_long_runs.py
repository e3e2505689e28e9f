"""Thousands of steps of every spec in each narrow format, beside float32 on the same gradients.

The gradients ignore the weights, so nothing pulls a run that strays back: errors can only add up.
"""

import functools

import numpy as np
import pytest

import optgen
from optgen.language.settings import loss_input
from tests.support.formats import BFLOAT16, BLOCK
from tests.support.sampling import one_in

STEPS, CHANGE = 2000, 500
# Each has four rows of one tensor.
REGIMES = ["noisy", "steady", "rare", "four decades in a block", "drops a hundredfold", "stops"]
DROPS = REGIMES.index("drops a hundredfold")
SHAPE = (4 * len(REGIMES), BLOCK)
STORAGES = [(np.float32, {}), (BFLOAT16, {}), (np.float32, {"state_dtype": "int8"})]
GROUPS = [{"params": [index], **settings} for index, (_, settings) in enumerate(STORAGES)]
D_ADAPTATION = ("dadapt_adagrad", "dadapt_adan", "dadapt_lion", "dadapt_sgd")
SETTINGS = {
    "adam": {"amsgrad": True},
    "rmsprop": {"centered": True, "momentum": 0.9, "lr": 1e-4},
    "sgd": {"momentum": 0.9},
    # These gradients never turn back, so the estimate would grow without end: it starts high, and is held to a pace.
    "prodigy": {"d0": 1e-3, "d_coef": 0.1, "growth_rate": 1.001},
    **{name: {"d0": 1, "lr": 2e-4} for name in D_ADAPTATION},
    "dadapt_adamw": {"estim_lr0": 1, "lr": 2e-4},
    "dog": {"init_step": 1, "lr": 0.01},
    "dowg": {"init_estim_sq_dist": 1, "lr": 0.01},
    "cocob": {"alpha": 1e6},
    # Once the gradients stop, these would follow a vanishing momentum until it underflows.
    "signum": {"beta": 0.99},
    "simplified_ademamix": {"betas": (0.95, 0.99), "lr": 1e-4},
    **{name: {"ns_steps": 1} for name in ("adamuon", "muon", "muon_adamw", "normuon", "scion")},  # for speed
}
# Thousands of their steps take too long. tests/catalogue/test_whole_models.py compares their losses instead.
WITH_DECOMPOSITIONS = ("dion", "galore", "kl_soap", "psgd_kron", "shampoo", "soap", "splus")
# Tensors of one optimizer would share prodigy's estimate, and draw different noise in sgld.
APART = (
    "prodigy",
    "dadapt_adamw",
    "dog",
    "dowg",
    "momo",
    "momo_adam",
    "polyak_sgd",
    "sgld",
    "noisy_sgd",
    "apollo",
    *D_ADAPTATION,
)


@functools.cache
def gradients():
    random = np.random.default_rng(0)
    shape = (STEPS, len(REGIMES), 4, BLOCK)
    mean, noise = random.choice([-0.3, 0.3], shape[1:]), random.normal(size=shape)
    noise[:, 1] *= 0.02
    grads = 0.01 * (mean + noise)
    grads[:, 2] *= random.random(grads[:, 2].shape) < 0.02
    grads[:, 3] *= np.logspace(0, -4, BLOCK)
    grads[CHANGE:, 4] /= 100
    grads[CHANGE:, 5] = 0
    return np.float32(grads).reshape(STEPS, *SHAPE)


def paths(name):
    """The weights by storage and step."""
    first = np.random.default_rng(1).normal(0, 0.05, SHAPE).astype(BFLOAT16)
    params = [first.astype(dtype) for dtype, _ in STORAGES]
    optimizer = functools.partial(optgen.load(name), backend="cpu", **SETTINGS.get(name, {}))
    if name in APART:
        opts = [optimizer([param], **own) for param, (_, own) in zip(params, STORAGES, strict=True)]
    else:
        opts = [optimizer(params, GROUPS)]
    found, loss = [np.stack(params, dtype=np.float32)], loss_input(opts[0].spec, 1e3)
    for step, grad in enumerate(gradients()):
        inputs = {"hessian": 1e4 * grad**2 - 0.1} if name == "sophia" and step % 10 == 0 else {}
        for opt in opts:
            count = len(opt.params)
            opt.step([grad] * count, **{key: [value] * count for key, value in inputs.items()}, **loss)
        found.append(np.stack(params, dtype=np.float32))
    assert all(np.isfinite(np.float64(x)).all() for opt in opts for state in opt.state for x in state.values())
    return np.stack(found, axis=1, dtype=np.float64)


def by_regime(x):
    return np.linalg.norm(x.reshape(len(REGIMES), -1), axis=1)


def rounding_walk(path):
    """How far stochastic rounding alone should carry bfloat16 weights from this path."""
    spacing = 2.0 ** (np.frexp(path[1:])[1] - 8)
    share = np.abs(np.diff(path, axis=0)) / spacing % 1
    return by_regime(np.sqrt((share * (1 - share) * spacing**2).sum(axis=0)))


@pytest.mark.parametrize("name", [one_in(3, name) for name in optgen.catalogue() if name not in WITH_DECOMPOSITIONS])
def test_tracks_float32(name):
    exact, bfloat16, int8 = paths(name)
    moved = by_regime(exact[-1] - exact[0])
    np.testing.assert_array_less(by_regime(bfloat16[-1] - exact[-1]), 1.25 * rounding_walk(exact) + 0.03 * moved)
    # A second moment with 3 bits of mantissa wanders by a fifth, and its root by a tenth.
    np.testing.assert_array_less(by_regime(int8[-1] - exact[-1]), 0.2 * moved)
    late, exact_late = (path[-1] - path[CHANGE] for path in (int8, exact))
    assert by_regime(late - exact_late)[DROPS] <= 0.35 * by_regime(exact_late)[DROPS]
    assert np.abs(np.diff(int8, axis=0)).max() < 2 * np.abs(np.diff(exact, axis=0)).max()


def after_an_outlier(outlier):
    """The float32 and int8 runs' weights. Every other row has had the outlier once, in its first column."""
    params = [np.zeros((64, BLOCK), dtype) for dtype, _ in STORAGES]
    opt = optgen.load("adamw")(params, GROUPS, weight_decay=0, backend="cpu")
    for step in range(200):
        grad = np.ones(params[0].shape, np.float32)
        grad[::2, 0] = outlier if step == 50 else 1
        opt.step([grad] * len(params))
    return params[0], params[2]


@pytest.mark.parametrize("outlier", [1e8, 1e30])
def test_one_huge_gradient_never_makes_its_block_take_larger_steps(outlier):
    exact, int8 = after_an_outlier(outlier)
    np.testing.assert_allclose(int8[1::2].mean(), exact[1::2].mean(), rtol=0.02)
    assert (np.abs(int8[::2, 1:]) <= np.abs(exact[::2, 1:])).all()


@pytest.mark.parametrize("outlier", [np.inf, -np.inf, np.nan])
def test_one_nonfinite_gradient_changes_nothing_else_in_its_block(outlier):
    (_, int8), (_, undisturbed) = after_an_outlier(outlier), after_an_outlier(1)
    assert np.isnan(int8[::2, 0]).all()
    np.testing.assert_array_equal(int8[:, 1:], undisturbed[:, 1:])


def test_prodigy_finds_its_rate_from_first_steps_far_below_a_bfloat16s_spacing():
    def rate_and_error(dtype, settings):
        random = np.random.default_rng(0)
        weights, target = random.normal(0, 0.05, (2, *SHAPE)).astype(BFLOAT16).astype(dtype)
        opt = optgen.load("prodigy")([weights], backend="cpu", **settings)
        for step in range(STEPS):
            error = np.float32(weights) - np.float32(target)
            opt.step([error + np.float32(random.normal(0, 0.05, SHAPE))], lr=1 - step / STEPS)
        return float(opt.model_state["d"]), error.std()

    exact, *narrow = (rate_and_error(*storage) for storage in STORAGES)
    np.testing.assert_allclose(narrow, [exact] * 2, rtol=0.1)
