"""Reports of the tensor level, and the step option `stats`."""

import jax
import numpy as np
import pytest
import torch

import optgen
from optgen.emit.python import export_module
from optgen.emit.python_module import execute
from optgen.language.resolve import load_spec
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.tensors import typical_tensor

SHAPES = {"w": (40, 33), "b": (5,), "empty": (0, 3), "scalar": ()}
BACKENDS = ["numpy", "cpu", "emulated", "xla"]


def arrays(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: np.array(random.normal(size=shape), "float32") for name, shape in shapes.items()}


def assert_stats(reports, before, grads, after):
    for name, grad in grads.items():
        old, new = np.asarray(before[name], float), np.asarray(after[name], float)
        found = [float(reports[kind][name]) for kind in ("grad_norms", "update_norms", "param_norms")]
        np.testing.assert_allclose(found, [np.linalg.norm(x) for x in (grad, new - old, new)], rtol=2e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_stats(backend):
    settings = {"lr": 0.1, "max_grad_norm": 1, "skip_nonfinite": True, "backend": backend}
    opt = optgen.load("adamw")(arrays(0), stats=True, **settings)
    opt.step(arrays(1))
    first, stepped = opt.reports, {name: array.copy() for name, array in opt.params.items()}

    opt.step(arrays(2) | {"b": None})
    assert opt.reports["grad_norms"]["b"] is None
    assert_stats(opt.reports, stepped, {"w": arrays(2)["w"]}, opt.params)

    assert not opt.step(arrays(3) | {"b": np.full(5, np.inf, "float32")})
    assert all(np.isnan(opt.reports[kind]["w"]) for kind in ("grad_norms", "update_norms", "param_norms"))

    assert_stats(first, arrays(0), arrays(1), stepped)
    assert set(opt.state["w"]) == {"exp_avg", "exp_avg_sq", "step"}


@pytest.mark.parametrize("spec", ["adamw", "lamb", "adafactor", "prodigy", "agc(lion)", "muon"])
def test_stats_add_no_pass_over_the_elements(spec):
    def traffic(**given):
        rule = load_spec(spec)
        settings = settings_of(rule, resolve_settings(rule, given), frozenset())
        return plan(rule, [settings], [typical_tensor("float32", (64, 64))], "cuda").schedule.bytes_per_element(0)

    assert traffic(stats=True) == traffic()


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_rules_own_reports(backend):
    text = """optimizer rule:
    state count = 0 per tensor
    count = 3
    report constant = count
    report share = norm(grad) / norm(grad, per=model)
    if ndim == 2:
        report widest = amax(norm(grad, per=row))
        report mixed = sum(grad)
    else:
        report mixed = 7
    param -= grad
"""
    opt = optgen.load(text)([np.zeros((2, 2)), np.zeros(1)], backend=backend)
    opt.step([np.array([[3.0, 0], [0, 0]]), np.array([4.0])])
    expected = {"constant": [3, 3], "share": [0.6, 0.8], "widest": [3, np.nan], "mixed": [3, 7]}
    np.testing.assert_equal({name: list(map(float, report)) for name, report in opt.reports.items()}, expected)


@pytest.mark.parametrize(("backend", "lazy"), [*((each, None) for each in BACKENDS), ("numpy", False), ("cpu", False)])
def test_stats_leave_a_sparse_step_lazy(backend, lazy):
    before = arrays(0, {"table": (9, 4)})
    opt = optgen.load("adagrad")(arrays(0, {"table": (9, 4)}), lr=0.5, stats=True, lazy=lazy, backend=backend)
    opt.step({"table": optgen.Rows(np.array([2, 7, 2]), np.ones((3, 4), "float32"))})
    found = [float(opt.reports[kind]["table"]) for kind in ("grad_norms", "update_norms", "param_norms")]
    after = opt.params["table"]
    whole = np.nan if lazy is None else np.linalg.norm(after)
    np.testing.assert_allclose(found, [20**0.5, np.linalg.norm(after - before["table"]), whole], rtol=1e-6)


def test_a_run_turns_stats_on_as_it_resumes():
    plain, watched = (optgen.load("sgd")(arrays(0), stats=stats, backend="numpy") for stats in (False, True))
    watched.load_state_dict(plain.state_dict())
    watched.step(arrays(1))
    assert_stats(watched.reports, arrays(0), arrays(1), watched.params)


def test_torch_reports_by_parameter():
    params = {name: torch.nn.Parameter(torch.tensor(array)) for name, array in arrays(0).items()}
    opt = optgen.torch.AdamW(params.values(), lr=0.1, stats=True, max_grad_norm=1, skip_nonfinite=True)
    grads = {name: arrays(1)[name] for name in ("w", "scalar")}
    for name, grad in grads.items():
        params[name].grad = torch.tensor(grad)
    opt.step()
    assert len(opt.reports["grad_norms"]) == 2
    reports = {
        kind: {name: opt.reports[kind][params[name]] for name in grads} for kind in opt.reports if kind != "grad_norm"
    }
    assert_stats(reports, arrays(0), grads, {name: param.detach() for name, param in params.items()})


@pytest.mark.parametrize("method", ["update", "step"])
def test_optax_reports_in_the_params_structure(method):
    tx = optgen.optax.adamw(0.1, stats=True)
    params = jax.tree.map(jax.numpy.asarray, arrays(0))
    state = tx.init(params)
    form = jax.tree.map(jax.typeof, state)
    result, state = jax.jit(getattr(tx, method))(arrays(1), state, params)
    assert jax.tree.map(jax.typeof, state) == form == jax.tree.map(jax.typeof, tx.convert_state(state, arrays(0)))
    after = result if method == "step" else jax.tree.map(np.add, arrays(0), result)
    assert_stats(state.reports, arrays(0), arrays(1), after)


@pytest.mark.parametrize("flavor", ["numpy", "jax"])
def test_an_export_reports_in_the_params_structure(flavor):
    module = execute(export_module(load_spec("lion"), flavor, {"stats": True, "lr": 0.1}))
    first = module.init(arrays(0))
    params, state = module.step(arrays(0), arrays(1), first)
    assert jax.tree.structure(state) == jax.tree.structure(module.init(arrays(0)))
    assert_stats(state["reports"], arrays(0), arrays(1), params)


def test_a_step_in_backward_reports_every_bucket(monkeypatch):
    monkeypatch.setattr("optgen.torch.buckets.BUCKET_BYTES", 16)
    params = [torch.nn.Parameter(torch.ones(size)) for size in (4, 9, 16)]
    opt = optgen.torch.SGD(params, lr=0.5, stats=True, in_backward=True, backend="numpy")
    sum(param.sum() for param in params).backward()
    opt.step()
    assert [float(opt.reports["update_norms"][param]) for param in params] == [1, 1.5, 2]
