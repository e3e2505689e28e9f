"""The bundled wrappers, against other packages' implementations in float64, and through every interface."""

import importlib
import itertools
import pickle
import random

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer
import schedulefree
import torch
from click.testing import CliRunner
from pytorch_optimizer.optimizer.agc import agc

import optgen
from optgen.check import check_spec
from optgen.cli import main
from optgen.language.imports import wrappers
from optgen.language.resolve import load_spec
from tests.support.peers import SHAPES, Pair

DECAYING = {"lr": 0.1, "weight_decay": 0.3}
FLAX_SHAPES = {"matrix": (6, 4), "vector": (5,), "kernel": (3, 3, 2, 4)}


def arrays(seed, shapes=SHAPES):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(size=shape) for name, shape in shapes.items()}


def trained(spec, steps=6, shapes=SHAPES, **settings):
    opt = optgen.load(spec)(arrays(0, shapes), backend="numpy", **settings)
    for step in range(steps):
        opt.step(arrays(1 + step, shapes))
    return opt


def assert_close(ours, theirs, atol=1e-12):
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


def beside_optax(ours, theirs, steps=12):
    """Both get the gradients of a noisy quadratic."""
    with jax.enable_x64(True):
        results = []
        for tx in (ours, theirs):
            params = jax.tree.map(jax.numpy.asarray, arrays(0, FLAX_SHAPES))
            state, update = tx.init(params), jax.jit(tx.update)
            for step in range(steps):
                grads = jax.tree.map(lambda p, noise: p + 0.3 * noise, params, arrays(1 + step, FLAX_SHAPES))
                changes, state = update(grads, state, params)
                params = optax.apply_updates(params, changes)
            results.append(params)
        assert_close(*results, atol=1e-11)
        assert abs(results[0]["matrix"] - arrays(0, FLAX_SHAPES)["matrix"]).max() > 1e-3


def adamw_after(prepare, **settings):
    """Makes torch's AdamW, with a change to each gradient before its step."""

    def make(tensors):
        peer = torch.optim.AdamW(tensors.values(), **settings)
        peer.register_step_pre_hook(lambda *_: [prepare(p.detach(), p.grad) for p in tensors.values()] and None)
        return peer

    return make


# Cautious AdamW as one would write it out, with a mask that reads only the momentum.
WRITTEN_OUT = """optimizer written_out:
    state exp_avg = 0
    state exp_avg_sq = 0
    exp_avg = 0.9 * exp_avg + 0.1 * grad
    exp_avg_sq = 0.999 * exp_avg_sq + 0.001 * grad * grad
    agrees = exp_avg * grad > 0
    update = exp_avg / (1 - 0.9 ** step) / (sqrt(exp_avg_sq / (1 - 0.999 ** step)) + 1e-8)
    param = 0.97 * param - 0.1 / max(mean(agrees), 1e-3) * agrees * update
"""


@pytest.mark.parametrize("spec", ["cautious(adamw)", "cautious_adamw"])
def test_cautious_adamw_has_the_results_and_the_bytes_of_the_rule_written_out(spec):
    def traffic(source):
        lines = CliRunner().invoke(main, ["explain", source, "--shape", "64,64"]).output.splitlines()
        return [line for line in lines if "bytes per element;" in line]

    wrapped, written = trained(spec, **DECAYING), trained(WRITTEN_OUT)
    assert_close(wrapped.params, written.params)
    assert_close(wrapped.state["matrix"], written.state["matrix"])
    assert traffic(spec) == traffic(WRITTEN_OUT) != []


@pytest.mark.parametrize("rule", ["adamw", "lion", "adan", "ort_adamw", "muon_adamw", "stable_adamw"])
def test_cautious_leaves_the_decay_unmasked(rule):
    """After one step the momentum is not zero, and with a zero gradient no element agrees with it."""
    opt = trained(f"cautious({rule})", steps=1, shapes={"w": (6, 4)}, **DECAYING)
    before = opt.params["w"].copy()
    opt.step({"w": np.zeros((6, 4))})
    np.testing.assert_allclose(opt.params["w"], 0.97 * before, rtol=1e-12)


def test_cautious_lion_is_pytorch_optimizers_but_for_the_rescaling():
    """It divides by (kept + 1) / numel, where timm and the paper's code divide by kept / numel."""
    pair = Pair(
        "cautious(lion)",
        {"lr": 0.1, "weight_decay": 0},
        lambda tensors: pytorch_optimizer.Lion(tensors.values(), lr=0.1, cautious=True),
    )
    for _ in range(5):
        starts = {name: (x.copy(), pair.tensors[name].detach().numpy().copy()) for name, x in pair.opt.params.items()}
        pair.step()
        for name, (ours, theirs) in starts.items():
            ours, theirs = pair.opt.params[name] - ours, pair.tensors[name].detach().numpy() - theirs
            kept = np.count_nonzero(theirs)
            np.testing.assert_allclose(ours * kept / (kept + 1), theirs, rtol=0, atol=1e-12)


def test_cautious_decay_is_the_papers():
    weights, m, v = arrays(0)["matrix"], 0, 0
    for step in range(1, 7):
        gradient = arrays(step)["matrix"]
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        u = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
        weights = weights - 0.1 * (u + 0.3 * (u * weights >= 0) * weights)
    assert_close(trained("cautious_decay(adamw)", **DECAYING).params, {"matrix": weights})


def test_lookahead_is_pytorch_optimizers():
    def make(tensors):
        return pytorch_optimizer.Lookahead(torch.optim.NAdam(tensors.values(), lr=0.1), k=3, alpha=0.4)

    Pair("lookahead(nadam)", {"lr": 0.1, "sync_period": 3, "slow_step_size": 0.4}, make).run(atol=1e-7)


def test_lookahead_adamw_is_the_catalogues():
    wrapped, written = (trained(spec, steps=7, **DECAYING) for spec in ("lookahead(adamw)", "lookahead"))
    assert_close(wrapped.params, written.params)
    wrapped.eval()
    written.eval()
    assert_close(wrapped.params, written.params)


def test_schedule_free_is_optaxs():
    ours = optgen.optax.load("schedule_free(adamw)")(0.1, betas=(0, 0.99), weight_decay=0.3, interpolation=0.75)
    beside_optax(ours, optax.contrib.schedule_free(optax.adamw(0.1, 0, 0.99, weight_decay=0.3), 0.1, b1=0.75))


def test_schedule_free_is_its_authors():
    def make(tensors):
        peer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(tensors.values(), lr=0.1, momentum=0.5))
        peer.train()
        return peer

    pair = Pair("schedule_free(sgd)", {"lr": 0.1, "momentum": 0.5}, make)
    pair.run()
    pair.opt.eval()
    pair.peer.eval()
    pair.assert_same()


def test_mechanic_is_optaxs():
    ours = optgen.optax.load("mechanic(adamw)")(weight_decay=0.3, s_init=1e-3)
    beside_optax(ours, optax.contrib.mechanize(optax.adamw(1.0, weight_decay=0.3), s_init=1e-3), steps=30)


def test_graft_has_one_rules_norms_and_the_others_direction():
    size, way = optax.adam(0.1), optax.lion(1.0, b2=0.999, weight_decay=0)

    def update(grads, states, params):
        (sizes, first), (ways, second) = size.update(grads, states[0], params), way.update(grads, states[1], params)
        norm = jax.numpy.linalg.norm
        changes = jax.tree.map(lambda a, b, p: norm(a) / norm(b) * b - 0.03 * p, sizes, ways, params)
        return changes, (first, second)

    theirs = optax.GradientTransformation(lambda params: (size.init(params), way.init(params)), update)
    beside_optax(optgen.optax.load("graft(adamw, lion)")(0.1, weight_decay=0.3), theirs)


def test_agc_is_pytorch_optimizers():
    make = adamw_after(lambda p, grad: grad.copy_(agc(p, grad, agc_clip_val=1.2)), **DECAYING)
    Pair("agc(adamw)", {**DECAYING, "agc_clipping": 1.2}, make, SHAPES | {"kernel": (4, 3, 2, 2)}).run()


def test_agc_is_optaxs_with_outputs_last():
    theirs = optax.chain(optax.adaptive_grad_clip(1.0), optax.sgd(0.1))
    beside_optax(optgen.optax.load("agc(sgd)")(0.1, agc_clipping=1.0), theirs)


@pytest.mark.parametrize("conv_only", [False, True])
def test_centralize_is_pytorch_optimizers(conv_only):
    make = adamw_after(lambda _, grad: pytorch_optimizer.centralize_gradient(grad, conv_only), **DECAYING)
    Pair("centralize(adamw)", {**DECAYING, "kernels_only": conv_only}, make, SHAPES | {"wide": (4, 3, 2, 2)}).run()


@pytest.mark.parametrize("spec", ["agc(sgd)", "centralize(sgd)"])
def test_each_matrix_of_a_stack_has_its_own_neurons(spec):
    stack = trained(spec, shapes={"w": (2, 3, 4)}, stacked=True).params["w"]
    np.testing.assert_allclose(stack.reshape(6, 4), trained(spec, shapes={"w": (6, 4)}).params["w"])


def test_route_gives_each_tensor_to_one_rule():
    shapes = {"hidden": (6, 4), "kernel": (8, 2, 3, 3), "bias": (5,), "embed": (7, 4), "embed_up": (4, 4)}
    names = {"rest_names": ["embed"], "matrix_names": ["_up"]}
    routed = trained("route(muon, adamw)", shapes=shapes, **DECAYING, **names, eps=1e-8).params
    adamw = trained("adamw", shapes=shapes, **DECAYING).params
    muon = trained("muon_adamw", shapes=shapes, **DECAYING, adjust_lr_fn="original").params
    assert_close(routed, muon | {"bias": adamw["bias"], "embed": adamw["embed"]})


def test_route_keeps_a_model_level_to_the_tensors_of_its_rule():
    routed = optgen.load("route(sgd, prodigy)")(arrays(0), lr=1, backend="numpy")
    alone = optgen.load("prodigy")({"vector": arrays(0)["vector"]}, backend="numpy")
    for _ in range(8):
        routed.step(arrays(1))
        alone.step({"vector": arrays(1)["vector"]})
    assert_close(routed.params, alone.params)
    assert routed.model_state["rest.d"] == alone.model_state["d"] > 1e-6


def sample():
    """Each wrapper once, over rules of different kinds, and some of them twice over."""
    draw = random.Random(0)
    rules = ["adamw", "lion", "sgd", "lamb", "rmsprop", "adagrad", "sgld", "asgd", "nadam"]
    for name, wrapper in wrappers().items():
        inner = draw.sample(rules, len(wrapper.parameters))
        if draw.random() < 0.4:
            inner[0] = f"{draw.choice(['cautious', 'agc', 'lookahead'])}({inner[0]})"
        yield f"{name}({', '.join(inner)})"


@pytest.mark.parametrize(("spec", "backend"), list(zip(sample(), itertools.cycle(["cpu", "xla", "emulated"]))))
def test_wrappers_pass_the_harness(spec, backend):
    (result,) = check_spec(load_spec(spec), [backend], examples=2).results
    assert result.status == "passed", result


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.opt").write_text(
        "from lion import lion\noptimizer mine:\n    hyper lr = 0.1\n    param += lion(grad, lr=lr)\n"
    )
    return tmp_path / "mine.opt"


def test_a_torch_optimizer_is_pickled_without_its_files(mine):
    params = [torch.nn.Parameter(torch.tensor(array)) for array in arrays(0).values()]
    opt = optgen.torch.load(f"lookahead(agc({mine}))")(params, backend="numpy")
    mine.unlink()
    for step in range(6):
        opt = pickle.loads(pickle.dumps(opt))
        for param, gradient in zip(opt.param_groups[0]["params"], arrays(1 + step).values(), strict=True):
            param.grad = torch.tensor(gradient)
        opt.step()
    results = dict(zip(SHAPES, (param.detach() for param in opt.param_groups[0]["params"]), strict=True))
    assert type(opt).__name__ == "LookaheadAgcMine"
    assert_close(results, trained("lookahead(agc(lion))", lr=0.1).params)


def test_a_compiled_package_resumes_a_checkpoint(mine, tmp_path, monkeypatch):
    spec = f"mechanic({mine})"
    assert CliRunner().invoke(main, ["compile", spec, "-o", str(tmp_path)]).exit_code == 0
    first, whole = trained(spec, steps=5), trained(spec, steps=6)
    first.save(tmp_path / "checkpoint")
    mine.unlink()
    monkeypatch.syspath_prepend(tmp_path)
    resumed = importlib.import_module("mechanic_mine").Optimizer(first.params, backend="numpy")
    resumed.restore(tmp_path / "checkpoint")
    resumed.step(arrays(6))
    assert_close(resumed.params, whole.params, atol=0)
    assert str(tmp_path) not in (tmp_path / "mechanic_mine" / "__init__.py").read_text()


def test_torch_groups_show_a_wrapped_rules_estimate():
    param = torch.nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    opt = optgen.torch.load("cautious(prodigy)")([param], backend="numpy")
    opt.step()
    assert opt.param_groups[0]["d"] == 1e-6
