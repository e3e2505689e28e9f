"""The rules with preconditioners or projections, against their upstreams in float64, through several refreshes."""

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytest
import pytorch_optimizer as upstream
import torch
from pytorch_optimizer.optimizer.scion import LMONorm
from pytorch_optimizer.optimizer.utils.galore import GaLoreProjector
from pytorch_optimizer.optimizer.utils.matrix import compute_power_schur_newton

import optgen
from optgen.language.resolve import load_spec
from tests.support.peers import Pair
from tests.support.upstream import float64_by_default, iterate_in_float64, mended

# The Gram matrix of an oblong gradient has repeated eigenvalues, for which any basis is right.
SQUARE = {"square": (5, 5), "vector": (4,)}
OBLONG = {"wide": (3, 7), "tall": (7, 3), "vector": (4,)}
ALL = SQUARE | OBLONG
ADAM = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}


class Run(NamedTuple):
    """Settings that both have, and those that each spells its own way."""

    shapes: dict
    shared: dict
    ours: Mapping = {}
    theirs: Mapping = {}


def beside(name, peer_class, run, spec=None):
    def make_peer(tensors):
        return peer_class(list(tensors.values()), **run.shared, **run.theirs)

    return Pair(spec or name, {"matmul_dtype": "full"} | run.shared | run.ours, make_peer, run.shapes)


def with_text(name, old, new):
    """The rule with its noise replaced, so that a peer can be given the same."""
    text = load_spec(name).source.text
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.fixture(autouse=True)
def float64():
    with float64_by_default():
        yield


SOAP = ADAM | {"precondition_frequency": 3, "shampoo_beta": 0.7}


@pytest.mark.parametrize(
    "run",
    [
        Run(SQUARE, {}),
        Run(SQUARE, SOAP | {"correct_bias": False, "normalize_gradient": True}),
        Run(ALL, SOAP | {"max_precondition_dim": 5}),
        Run(SQUARE, {"precondition_frequency": 1}),
    ],
)
def test_soap(run):
    beside("soap", mended(upstream.SOAP, {"power_iter.to(torch.float32)": "power_iter"}), run).run(23, atol=1e-9)


@pytest.mark.parametrize(
    "run",
    [
        Run(SQUARE, {}),
        Run(SQUARE, SOAP | {"init_factor": 0.5, "max_preconditioner_value": 1.2}),
        Run(SQUARE, SOAP | {"max_precondition_dim": 4}),
    ],
)
def test_kl_soap(run):
    beside("kl_soap", functools.partial(upstream.KLSOAP, foreach=False), run).run(23, atol=1e-9)


SHAMPOO = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.2, "diagonal_eps": 0.01, "matrix_eps": 1e-3}
SHAMPOO |= {"preconditioning_compute_steps": 3, "start_preconditioning_step": 5}
GRAFTS = ["none", "sgd", "adagrad", "rmsprop", "sign"]
SIDES = ["all", "left", "right"]


@pytest.mark.parametrize(
    ("settings", "graft", "sides"),
    [
        ({}, "sgd", "all"),
        *((SHAMPOO, graft, "all") for graft in GRAFTS),
        (SHAMPOO | {"nesterov": False, "decoupled_learning_rate": False, "betas": (0.8, 1)}, "sgd", "left"),
        (SHAMPOO | {"moving_average_for_momentum": True, "decoupled_weight_decay": True}, "rmsprop", "right"),
        (SHAMPOO | {"inverse_exponent_override": 3, "statistics_compute_steps": 2}, "sgd", "all"),
        (SHAMPOO | {"start_preconditioning_step": 1, "no_preconditioning_for_layers_with_dim_gt": 2}, "sign", "all"),
        (SHAMPOO | {"block_size": 2}, "adagrad", "all"),
        (SHAMPOO | {"block_size": 3}, "none", "all"),
        (SHAMPOO | {"block_size": 0}, "sgd", "all"),
    ],
)
def test_shampoo(monkeypatch, settings, graft, sides):
    converged = mended(compute_power_schur_newton, {"power_iteration(mat_g) *": "torch.linalg.eigvalsh(mat_g)[-1] *"})
    exact_root = functools.partial(converged, error_tolerance=1e-13, max_error_ratio=np.inf)
    monkeypatch.setattr("pytorch_optimizer.optimizer.shampoo.utils.compute_power_schur_newton", exact_root)
    ours = {"graft_type": graft, "pre_conditioner_type": sides, "use_adamw": False}
    theirs = {"graft_type": GRAFTS.index(graft), "pre_conditioner_type": SIDES.index(sides)}
    run = Run(ALL, settings, ours, theirs | {"shape_interpretation": False})
    peer_class = mended(upstream.ScalableShampoo, {"self.validate_betas(betas)": "pass"})  # It refuses a beta2 of 1.
    beside("shampoo", peer_class, run).run(27, atol=1e-9)


SPLUS = {"lr": 0.3, "betas": (0.8, 0.9), "weight_decay": 0.2, "ema_rate": 0.7, "nonstandard_constant": 0.1}


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        (SQUARE, {}),
        (SQUARE, SPLUS | {"inverse_steps": 3, "fixed_decay": True}),
        (ALL, SPLUS | {"inverse_steps": 3, "max_dim": 5, "weight_decouple": False}),
    ],
)
def test_splus(shapes, settings):
    peer_class = mended(upstream.SPlus, {".float()": ""})
    pair = beside("splus", peer_class, Run(shapes, settings, {"use_adamw": False}, {"foreach": False}))
    pair.run(10, atol=1e-10)
    pair.peer.eval()
    pair.opt.eval()
    pair.assert_same(atol=1e-10)


KRON = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.2, "pre_conditioner_update_probability": 0.4}


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"memory_save_mode": "all_diag"}, 520),  # The default schedule is flat for 500 steps.
        ({}, 10),
        (KRON | {"weight_decouple": False, "momentum_into_precondition_update": False, "max_size_triangular": 5}, 10),
        *((KRON | {"memory_save_mode": mode}, 10) for mode in ("one_diag", "smart_one_diag")),
    ],
    ids=str,
)
def test_psgd_kron(settings, steps):
    changes = {"torch.randn_like(de_biased_momentum, dtype=precondition_dtype)": "p.probe"}
    peer_class = mended(upstream.Kron, changes | {"dtype=torch.float32": "dtype=torch.float64"})
    spec = with_text("psgd_kron", "normal()", "probe") + "    input probe\n"
    shapes = SQUARE if steps > 100 else ALL | {"row": (1, 4)}
    run = Run(shapes, settings, {"use_adamw": False}, {"precondition_dtype": torch.float64})
    pair = beside("psgd_kron", peer_class, run, spec)
    for _ in range(steps):
        probes = pair.noise()
        for name, tensor in pair.tensors.items():
            tensor.probe = torch.tensor(probes[name])
        pair.step(probe=probes)
        pair.assert_same(atol=1e-10)


def low_rank_group(peer_class, projection):
    return lambda params, **settings: peer_class([{"params": params, **projection}], foreach=False, **settings)


def signed_svd(matrix, full_matrices, svd=torch.linalg.svd):
    """With each left vector's largest entry positive."""
    u, s, vh = svd(matrix, full_matrices=full_matrices)
    signs = u.gather(0, u.abs().argmax(0, keepdim=True)).sign()
    return u * signs, s, vh * signs.T


PROJECTION = {"rank": 2, "update_proj_gap": 3, "scale": 0.5}
DEFAULT_PROJECTION = {"rank": 128, "update_proj_gap": 50, "scale": 1, "projection_type": "std"}


@pytest.mark.parametrize("kind", [None, "std", "reverse_std", "left", "right", "full"])
def test_galore(monkeypatch, kind):
    monkeypatch.setattr(torch.linalg, "svd", signed_svd)
    projector = mended(GaLoreProjector, {"weights.float()": "weights"})
    monkeypatch.setattr(inspect.getmodule(upstream.GaLore), "GaLoreProjector", projector)
    settings, projection = (ADAM, PROJECTION | {"projection_type": kind}) if kind else ({}, {})
    peer_class = low_rank_group(upstream.GaLore, DEFAULT_PROJECTION | projection)
    beside("galore", peer_class, Run(ALL, settings, projection)).run(10, atol=1e-10)


@pytest.mark.parametrize(
    ("settings", "projection"),
    [
        ({}, {}),
        (ADAM | {"scale_type": "channel", "weight_decouple": False}, PROJECTION),
        (ADAM | {"correct_bias": False, "fixed_decay": True}, PROJECTION | {"projection_type": "reverse_std"}),
    ],
    ids=str,
)
def test_apollo(settings, projection):
    as_in_the_paper = {
        "state['projector'].project(grad, group['step'], from_random_matrix=True)": "p.project(grad)",
        "torch.mul(grad, scaling_factor, out=scaling_grad)": "scaling_grad = p.grad * scaling_factor",
        "norm_grad = state['projector'].project_back(norm_grad)": "pass",
    }
    peer_class = low_rank_group(mended(upstream.APOLLO, as_in_the_paper), DEFAULT_PROJECTION | projection)
    pair = beside("apollo", peer_class, Run(OBLONG, settings, projection))
    draws = []
    for _ in range(7):
        grads = pair.noise()
        pair.opt.step(grads)
        for name in ("wide", "tall"):
            basis = torch.tensor(pair.opt.state[name]["P"])
            is_left = len(basis) == OBLONG[name][0]
            pair.tensors[name].project = basis.T.matmul if is_left else functools.partial(torch.matmul, other=basis)
        draws.append(basis)
        pair.give_peer(grads)
        pair.peer.step()
        pair.assert_same(atol=1e-10)
    redrawn = [step for step in range(2, 8) if not draws[step - 1].equal(draws[step - 2])]
    assert redrawn == ([3, 6] if projection else [])
    assert projection or float(basis.var()) == pytest.approx(1 / 128, rel=0.25)


def test_apollo_recovers_from_a_gradient_of_zero():
    opt = optgen.load("apollo")([np.zeros((3, 7))], backend="numpy")
    opt.step([np.zeros((3, 7))])
    opt.step([np.ones((3, 7))])
    assert (opt.params[0] < -1e-3).all()


@pytest.mark.parametrize("settings", [{}, {"lr": 0.05, "mu": 0.7, "weight_decay": 0.2, "rank": 2, "epsilon": 0.01}])
@pytest.mark.parametrize("shape", [(3, 7), (7, 3)], ids=str)
def test_dion_is_the_papers_algorithm(shape, settings):
    """The authors publish no package."""
    values = {key: each.default for key, each in load_spec("dion").settings.items()} | settings
    lr, rank = values["lr"], min(values["rank"], *shape)
    random = np.random.default_rng(0)
    weights, momentum, right = random.normal(size=shape), np.zeros(shape), np.eye(shape[1], rank)
    opt = optgen.load(with_text("dion", "normal(", "eye("))([weights.copy()], backend="numpy", **settings)
    for grad in random.normal(size=(8, *shape)):
        buffer = momentum + grad
        left = np.linalg.qr(buffer @ right)[0]
        factor = buffer.T @ left
        momentum = buffer - (1 - values["mu"]) * left @ factor.T
        right = factor / (np.linalg.norm(factor, axis=0) + values["epsilon"])
        weights = (1 - lr * values["weight_decay"]) * weights - lr * np.sqrt(shape[0] / shape[1]) * left @ right.T
        opt.step([grad])
        np.testing.assert_allclose(opt.params[0], weights, rtol=0, atol=1e-12)


SCION = {"lr": 0.05, "momentum": 0.3, "scale": 2}
MATRICES = {"wide": (3, 7), "tall": (7, 3)}


def in_norm(kind, ours, theirs):
    return Run(
        MATRICES, SCION, {"norm_type": kind, **ours}, {"norm_type": LMONorm[kind.upper()], "norm_kwargs": theirs}
    )


@pytest.mark.parametrize(
    "run",
    [
        Run(ALL | {"kernel": (4, 2, 3, 3)}, {}, {"use_adamw": False}),
        Run(MATRICES, SCION | {"constraint": True}),
        *(Run(MATRICES, SCION | {"weight_decay": 0.2, "weight_decouple": each}) for each in (True, False)),
        in_norm("spectral", {"max_scale": True, "ns_steps": 3}, {"max_scale": True, "num_steps": 3}),
        in_norm("spectral", {"normalize": False}, {"normalize": False}),
        *(in_norm(kind, {}, {}) for kind in ("sign", "col", "row")),
        in_norm("sign", {"normalize": False}, {"normalize": False}),
        in_norm("col", {"normalize": True, "output_axis": -1}, {"normalized": True, "transpose": True}),
        in_norm("row", {"normalize": False}, {"normalized": False}),
    ],
)
def test_scion(monkeypatch, run):
    iterate_in_float64(monkeypatch, upstream.SCION)
    beside("scion", functools.partial(upstream.SCION, foreach=False), run).run(5)


@pytest.mark.parametrize(
    "run",
    [
        Run(ALL | {"kernel": (4, 2, 3, 3)}, {}),
        Run(ALL, ADAM | {"use_adjusted_lr": False, "weight_decouple": False, "ns_steps": 3}),
        Run(ALL, {"ns_steps": 9}, {"polar_express": True}, {"ns_coeffs": "polar_express_safer"}),
        Run(ALL, {}, {"gram": False}),
    ],
)
def test_adamuon(monkeypatch, run):
    iterate_in_float64(monkeypatch, upstream.AdaMuon)

    def peer_class(params, **settings):
        vectors = {"params": [each for each in params if each.ndim == 1], "use_muon": False}
        vectors |= {"lr": 0.02, "betas": (0.9, 0.95)} | {key: settings[key] for key in ADAM.keys() & settings.keys()}
        matrices = {"params": [each for each in params if each.ndim > 1], "use_muon": True}
        return upstream.AdaMuon([matrices, vectors], **settings)

    beside("adamuon", peer_class, run).run(5, atol=1e-10)


@pytest.mark.parametrize("decades", [1, 4])
@pytest.mark.parametrize(("name", "peer_class"), [("scion", upstream.SCION), ("adamuon", upstream.AdaMuon)])
def test_the_default_iteration_errs_less_than_twice_as_much_as_upstreams(name, peer_class, decades):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(length, 32)))[0] for length in (32, 128))
    grads = [(left * np.logspace(0, -decades, 32)) @ right.T + 1e-5 * random.normal(size=(32, 128)) for _ in range(3)]
    exact, ours, theirs = (torch.zeros(32, 128) for _ in range(3))
    rule, peer = optgen.load(name), peer_class([{"params": [theirs], "use_muon": True}])
    optimizers = [rule([exact], backend="numpy", matmul_dtype="full"), rule([ours], backend="numpy")]
    for grad in map(torch.tensor, grads):
        for opt in optimizers:
            opt.step([grad])
        theirs.grad = grad
        peer.step()
    assert 0 < (ours - exact).norm() < 2 * (theirs - exact).norm()
