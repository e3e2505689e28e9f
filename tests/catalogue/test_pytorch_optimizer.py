"""The rules that follow pytorch_optimizer, against it in float64: at the defaults, and with every setting moved."""

import functools
import inspect
from typing import NamedTuple

import numpy as np
import pytest
import pytorch_optimizer as upstream
import schedulefree
from adam_atan2_pytorch import AdamAtan2
from adam_mini import Adam_mini

import optgen
from optgen.language.resolve import load_spec
from tests.support.peers import SHAPES, Pair
from tests.support.rules import normal
from tests.support.upstream import float64_by_default, mended


class Rule(NamedTuple):
    peer: type
    moved: dict  # other values for the rule's own settings; those of the weight decay are moved for every rule
    also: dict | None = None  # further options, for a second run
    changes: dict | None = None  # of the peer's source, where the rule's docstring says that it departs


ADAM = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 0.01}
AMS = ADAM | {"ams_bound": True}
PROJECTION = {"delta": 2.5, "wd_ratio": 0.4, "nesterov": True}
ESTIMATE = {"lr": 0.7, "d0": 1e-3}
MAXIMIZE = "self.maximize_gradient(grad, maximize=self.maximize)"
PENALTY_FIRST = {MAXIMIZE: "grad.add_(p, alpha=0 if group['weight_decouple'] else group['weight_decay'])"}
PROJECTED_PENALTY = PENALTY_FIRST | {
    "projection(\n                        p,\n                        grad,": "projection(p, grad - p * "
    "(0 if group['weight_decouple'] else group['weight_decay']),"
}
RULES = {
    "adabound": Rule(upstream.AdaBound, AMS | {"final_lr": 0.05, "gamma": 0.5}),
    "adagc": Rule(
        upstream.AdaGC,
        ADAM | {"beta": 0.7, "lambda_abs": 2, "lambda_rel": 1.5, "warmup_steps": 4},
        changes={
            "global_norm = get_global_gradient_norm(self.param_groups).sqrt_()": "global_norm = joint_norm",
            "        global_norm = None\n": "        global_norm = None\n"
            "        penalty = 0 if can_cache_norm else self.defaults['weight_decay']\n"
            "        params = self.param_groups[0]['params']\n"
            "        joint_norm = sum((p.grad + penalty * p).square().sum() for p in params).sqrt()\n",
        },
    ),
    "adai": Rule(
        upstream.Adai, {"lr": 0.05, "betas": (0.4, 0.9), "eps": 0.1, "dampening": 0.7}, {"stable_weight_decay": True}
    ),
    "adam_atan2": Rule(AdamAtan2, {"lr": 0.05, "betas": (0.8, 0.9), "a": 2, "b": 3}),
    "adamod": Rule(upstream.AdaMod, ADAM | {"betas": (0.8, 0.9, 0.6)}),
    "adamp": Rule(upstream.AdamP, ADAM | PROJECTION, {"delta": 1.5}, PROJECTED_PENALTY),
    "adanorm": Rule(upstream.AdaNorm, AMS | {"r": 0.5}),
    "came": Rule(
        upstream.CAME,
        {"lr": 0.05, "betas": (0.8, 0.9, 0.7), "eps1": 0.01, "eps2": 0.02, "clip_threshold": 0.8},
        {"ams_bound": True},
        {"torch.rsqrt(exp_avg_sq_hat / beta2, out=update)": "torch.reciprocal(exp_avg_sq_hat, out=update)"},
    ),
    "dadapt_adagrad": Rule(upstream.DAdaptAdaGrad, ESTIMATE | {"growth_rate": 1.2, "momentum": 0.5, "eps": 0.01}),
    "dadapt_adan": Rule(
        upstream.DAdaptAdan,
        ESTIMATE | {"growth_rate": 1.2, "betas": (0.8, 0.7, 0.9), "eps": 0.01},
        changes={"grad_diff = to_real(grad_diff * grad_diff.conj())": "pass"},
    ),
    "dadapt_lion": Rule(upstream.DAdaptLion, ESTIMATE | {"betas": (0.8, 0.99)}),
    "dadapt_sgd": Rule(
        upstream.DAdaptSGD,
        ESTIMATE | {"growth_rate": 1.2, "momentum": 0.5},
        changes={  # It takes this norm in float32.
            "get_global_gradient_norm(self.param_groups)": "sum(p.grad.square().sum() for p in group['params'])"
        },
    ),
    "diffgrad": Rule(upstream.DiffGrad, AMS | {"rectify": True, "n_sma_threshold": 6}, {"degenerated_to_sgd": False}),
    "grams": Rule(upstream.Grams, ADAM, changes=PENALTY_FIRST),
    "laprop": Rule(
        upstream.LaProp,
        ADAM | {"centered": True, "steps_before_using_centered": 3},
        {"ams_bound": True},
        PENALTY_FIRST,
    ),
    "madgrad": Rule(upstream.MADGRAD, {"lr": 0.05, "eps": 0.01, "momentum": 0.5}, {"momentum": 0}),
    "nero": Rule(upstream.Nero, {"lr": 0.05, "beta": 0.9, "eps": 0.01}, {"constraints": False}),
    "qhadam": Rule(upstream.QHAdam, ADAM | {"nus": (0.7, 0.8)}, changes={"torch.float32": "torch.float64"}),
    "qhm": Rule(upstream.QHM, {"lr": 0.05, "momentum": 0.9, "nu": 0.7}),
    "ranger": Rule(
        upstream.Ranger,
        ADAM | {"alpha": 0.3, "k": 4, "n_sma_threshold": 6, "degenerated_to_sgd": True, "gc_conv_only": True},
        {"use_gc": False},
        {"p.add_(exp_avg, alpha=-step_size)": "p.add_(exp_avg, alpha=-max(step_size, 0))"},
    ),
    "schedule_free_radam": Rule(
        upstream.ScheduleFreeRAdam,
        ADAM | {"r": 0.5, "weight_lr_power": 1.5},
        {"silent_sgd_phase": False},
        {"float(not group['silent_sgd_phase'])": "group['lr'] * (not group['silent_sgd_phase'])"},
    ),
    "sgdp": Rule(
        upstream.SGDP,
        PROJECTION | {"lr": 0.05, "momentum": 0.8, "dampening": 0.1, "eps": 0.01},
        {"delta": 1.5},
        PROJECTED_PENALTY,
    ),
    "stable_spam": Rule(
        upstream.StableSPAM,
        ADAM | {"gamma1": 0.6, "gamma2": 0.8, "theta": 0.7, "t_max": 9, "eta_min": 0.3, "update_proj_gap": 5},
    ),
}
LAYOUT = ("output_axis", "stacked", "stacked_names")
DECAYS = [{"weight_decouple": False}, {"weight_decouple": True}, {"weight_decouple": True, "fixed_decay": True}]


def settings_of(name):
    """The defaults, then the moved settings with each kind of decay that the rule has, then the further options."""
    rule, known = RULES[name], load_spec(name).settings
    moved = rule.moved | ({"weight_decay": 0.2} if "weight_decay" in known else {})
    decays = [decay for decay in DECAYS if decay.keys() <= known.keys()] or [{}]
    return [{}, *(moved | decay for decay in decays), *([moved | rule.also] if rule.also else [])]


@pytest.mark.parametrize("name", RULES)
def test_steps_as_its_upstream_does(name):
    rule = RULES[name]
    peer_class = mended(rule.peer, rule.changes) if rule.changes else rule.peer
    plain = {"foreach": False} if "foreach" in inspect.signature(peer_class).parameters else {}
    for settings in settings_of(name):
        with float64_by_default():
            pair = Pair(
                name,
                settings,
                lambda tensors, settings=settings: peer_class(list(tensors.values()), **plain, **settings),
                SHAPES | {"window": (3, 2, 2, 2)},
            )
            pair.run(24)
            pair.opt.groups[0]["lr"] = pair.peer.param_groups[0]["lr"] = 0.6 * pair.peer.param_groups[0]["lr"]
            pair.run(5)
        if name.startswith("dadapt"):
            assert pair.opt.model_state["d"] == pytest.approx(float(pair.peer.param_groups[0]["d"]), rel=1e-9)
            assert pair.opt.model_state["d"] > 1.05 * settings.get("d0", 1e-6)


@pytest.mark.parametrize("name", RULES)
def test_has_its_upstreams_settings_and_the_table_moves_each(name):
    theirs = {key: each.default for key, each in inspect.signature(RULES[name].peer).parameters.items()}
    ours = {key: each.default for key, each in load_spec(name).settings.items() if key not in LAYOUT}
    assert ours == {key: theirs[key] for key in ours}
    assert ours.keys() == {key for settings in settings_of(name) for key in settings if settings[key] != ours[key]}
    if name != "adam_atan2":  # It leaves out what its paper does not have.
        assert theirs.keys() - ours.keys() <= {"params", "maximize", "foreach", "kwargs"}


def test_schedule_free_radam_evaluates_the_authors_average():
    settings = ADAM | {"silent_sgd_phase": False}
    pair = Pair("schedule_free_radam", settings, lambda each: schedulefree.RAdamScheduleFree(each.values(), **settings))
    pair.peer.train()
    pair.run()
    pair.peer.eval()
    pair.opt.eval()
    pair.assert_same()


def test_partial_rowwise_adam_is_adam_mini_on_the_rows_that_have_a_gradient():
    settings = ADAM | {"weight_decay": 0.2}
    pair = Pair(
        "partial_rowwise_adam",
        settings,
        lambda tensors: Adam_mini(list(tensors.items()), verbose=False, **settings),
        {"embed": (7, 4)},
    )
    pair.run()
    before = pair.opt.params["embed"].copy()
    pair.opt.step({"embed": optgen.Rows(np.array([2]), np.ones((1, 4)))})
    assert np.flatnonzero((pair.opt.params["embed"] != before).any(axis=1)).tolist() == [2]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("adamp", PROJECTION), ("sgdp", PROJECTION), ("nero", {}), ("ranger", {"degenerated_to_sgd": True})],
)
def test_finds_the_neurons_with_outputs_last_and_in_a_stack(name, settings):
    def layouts(arrays):
        return {"dense": arrays[0].T.copy(), "conv": arrays[1].T.copy(), "experts": np.stack([arrays[0].T] * 2)}

    shapes = (4, 9), (6, 2, 3, 3)
    make = functools.partial(optgen.load(name), backend="numpy", **settings)
    first = make(normal(*shapes, dtype="float64"))
    last = make(layouts(first.params), output_axis=-1, stacked_names=["experts"])
    for seed in (1, 2):
        grads = normal(*shapes, seed=seed, dtype="float64")
        first.step(grads)
        last.step(layouts(grads))
    for key, expected in layouts(first.params).items():
        np.testing.assert_allclose(last.params[key], expected, rtol=0, atol=1e-12)
