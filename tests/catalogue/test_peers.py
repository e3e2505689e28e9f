"""The rules and settings that have no vector, against their authors' packages or other well-known ones."""

import functools
import inspect

import jax
import numpy as np
import optax
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import sophia_opt
from adam_mini import Adam_mini

import optgen
from optgen.language.resolve import load_spec
from tests.support.peers import SHAPES, Pair
from tests.support.upstream import iterate_in_float64

OPTAX_RULES = {
    name: getattr(optax, name, None) or getattr(optax.contrib, name)
    for name in ("adabelief", "adan", "ademamix", "adopt", "lamb", "lars", "lion", "novograd", "yogi")
}


def with_settings(peer_class, settings):
    return lambda tensors: peer_class(list(tensors.values()), **settings)


@pytest.mark.parametrize("name", OPTAX_RULES)
def test_defaults_are_optaxs(name):
    theirs = {p.name: p.default for p in inspect.signature(OPTAX_RULES[name]).parameters.values()}
    if "b1" in theirs:
        theirs["betas"] = tuple(theirs[key] for key in ("b1", "b2", "b3") if key in theirs)
    ours = {key: setting.default for key, setting in load_spec(name).settings.items() if key != "lr"}
    assert ours == {key: theirs[key] or 0 for key in ours}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adabelief", {"nesterov": True, "weight_decay": 0.2}),
        ("adopt", {"nesterov": True}),
        ("lars", {"trust_ratio_mask": False, "weight_decay": 0.2}),
    ],
    ids=str,
)
def test_optax_settings_that_no_vector_has(name, settings):
    random = np.random.default_rng(0)
    expected = random.normal(size=7)
    opt = optgen.load(name)([expected.copy()], lr=0.1, backend="numpy", **settings)
    with jax.enable_x64(True):
        peer = OPTAX_RULES[name](0.1, **settings)
        state, update = peer.init(expected), jax.jit(peer.update)
        for grad in random.normal(size=(6, 7)):
            change, state = update(grad, state, expected)
            expected = expected + np.asarray(change)
            opt.step([grad])
            np.testing.assert_allclose(opt.params[0], expected, rtol=0, atol=1e-12)


def test_lookahead():
    random = np.random.default_rng(0)
    start = random.normal(size=7)
    settings = {"sync_period": 3, "slow_step_size": 0.3}
    opt = optgen.load("lookahead")([start.copy()], lr=0.1, weight_decay=0.2, backend="numpy", **settings)
    with jax.enable_x64(True):
        peer = optax.lookahead(optax.adamw(0.1, weight_decay=0.2), **settings)
        expected = optax.LookaheadParams.init_synced(start)
        state, update = peer.init(expected), jax.jit(peer.update)
        for grad in random.normal(size=(8, 7)):
            change, state = update(grad, state, expected)
            expected = optax.apply_updates(expected, change)
            opt.step([grad])
            np.testing.assert_allclose(opt.params[0], expected.fast, rtol=0, atol=1e-12)
        opt.eval()
        np.testing.assert_allclose(opt.params[0], expected.slow, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "settings",
    [{}, {"lr": 0.1, "eps": 0.01, "weight_decay": 0.2, "warmup_steps": 4, "r": 0.5, "weight_lr_power": 1.5}],
    ids=str,
)
def test_schedule_free_adamw(settings):
    pair = Pair("schedule_free_adamw", settings, with_settings(schedulefree.AdamWScheduleFree, settings))
    pair.peer.train()
    pair.run(8)
    pair.opt.groups[0]["lr"] = pair.peer.param_groups[0]["lr"] = 1e-3
    pair.run(3)
    pair.peer.eval()
    pair.opt.eval()
    pair.assert_same()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lr": 0.5, "d0": 1e-3, "weight_decay": 0.2, "use_bias_correction": True, "d_coef": 2, "eps": 0.01},
        {"d0": 1e-3, "weight_decay": 0.2, "decouple": False, "growth_rate": 1.1, "beta3": 0.8},
        {"lr": 0.7, "d0": 1e-3, "safeguard_warmup": True, "betas": (0.0, 0.9)},
    ],
    ids=str,
)
def test_prodigy(settings):
    pair = Pair("prodigy", settings, with_settings(prodigyopt.Prodigy, settings))
    pair.run(30, atol=1e-10)
    estimate = pair.peer.param_groups[0]["d"]
    assert estimate > 2 * pair.peer.d0
    assert pair.opt.model_state["d"] == pytest.approx(estimate, rel=1e-8)


def test_prodigy_groups_may_differ_in_rate_and_decay():
    groups = [{"params": ["matrix"], "weight_decay": 0.3}, {"params": ["vector"], "lr": 0}, {"params": ["kernel"]}]

    def make_peer(tensors):
        return prodigyopt.Prodigy([group | {"params": [tensors[group["params"][0]]]} for group in groups], d0=1e-3)

    pair = Pair("prodigy", {"groups": groups, "d0": 1e-3}, make_peer)
    frozen = pair.opt.params["vector"].copy()
    pair.run(15, atol=1e-10)
    np.testing.assert_array_equal(pair.opt.params["vector"], frozen)


def test_sophia():
    settings, batch_size = {"lr": 0.05, "betas": (0.8, 0.9)}, 50
    pair = Pair("sophia", settings, with_settings(sophia_opt.SophiaG, settings))
    pair.peer.step = functools.partial(pair.peer.step, bs=batch_size)
    for _ in range(3):
        pair.run(2)
        sampled = pair.noise()
        pair.give_peer(sampled)
        pair.peer.update_hessian()
        pair.step(hessian={name: batch_size * grad**2 for name, grad in sampled.items()})
        pair.assert_same(atol=1e-10)


def test_adam_mini():
    shapes = {"embed": (7, 8), "q_proj": (8, 8), "k_proj": (4, 8), "mlp": (5, 8), "mlp.bias": (5,), "norm": (8,)}
    shared = {"lr": 0.1, "eps": 0.01, "weight_decay": 0.2}
    ours = {"query_key_names": ["[qk]_proj"], "head_dim": 4, "adam_names": ["bias"]}
    ours["groups"] = [{"params": ["mlp.bias", "norm"], "weight_decay": 0}]

    def make_peer(tensors):
        return Adam_mini(list(tensors.items()), dim=8, n_heads=2, n_kv_heads=1, verbose=False, **shared)

    pair = Pair("adam_mini", shared | ours, make_peer, shapes)
    pair.run()
    assert [pair.opt.state[name]["vmean"].size for name in ("embed", "q_proj", "k_proj", "norm")] == [7, 2, 1, 1]


@pytest.mark.parametrize("settings", [{}, {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.1, "weight_decay": 0.3}], ids=str)
def test_stable_adamw(settings):
    peer_class = functools.partial(pytorch_optimizer.StableAdamW, foreach=False)
    Pair("stable_adamw", settings, with_settings(peer_class, settings)).run()


@pytest.mark.parametrize("optimize_1d", [False, True])
def test_mars(optimize_1d):
    # The peer adds eps before the bias correction, and 1e-15 under the root, where the least moment here is 1e-8.
    settings = {"lr": 0.01, "eps": 0, "weight_decay": 0.2, "gamma": 0.1, "optimize_1d": optimize_1d}
    make_peer = with_settings(pytorch_optimizer.MARS, settings | {"lr_1d": 0.02})
    Pair("mars", settings | {"lr_1d_factor": 2}, make_peer).run(atol=1e-8)


@pytest.mark.parametrize("match_rms", [False, True])
def test_normuon(monkeypatch, match_rms):
    iterate_in_float64(monkeypatch, pytorch_optimizer.NorMuon)

    def make_peer(tensors):
        group = {"params": list(tensors.values()), "use_muon": True}
        return pytorch_optimizer.NorMuon([group], beta2=0.8, weight_decay=0.2, use_adjusted_lr=match_rms, foreach=False)

    settings = {"betas": (0.95, 0.8), "weight_decay": 0.2}
    settings["adjust_lr_fn"] = "match_rms_adamw" if match_rms else "original"
    Pair(
        "normuon", settings | {"stacked": False}, make_peer, {name: SHAPES[name] for name in ("matrix", "kernel")}
    ).run()
