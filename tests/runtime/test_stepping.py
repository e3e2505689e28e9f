"""Settings, counts, skips and the evaluation weights, through `opt.step`."""

import gc
import tracemalloc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optgen
from optgen.runtime.native.runner import NativeRunner
from tests.support.rules import BACKENDS, NATIVE, contents, normal, rule

SGD, AdamW = optgen.load("sgd"), optgen.load("adamw")


def ones(*sizes):
    return [np.ones(size, "f4") for size in sizes]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "settings", "grad", "expected"),
    [("adamw", {"weight_decay": 0.5}, 1, 0.85), ("lion", {"weight_decay": 0.1}, -0.01, 1.09)],
)
def test_decay_is_the_same_on_every_backend(backend, name, settings, grad, expected):
    opt = optgen.load(name)(ones(1), lr=0.1, backend=backend, **settings)
    opt.step([np.full(1, grad, "f4")])
    assert opt.params[0][0] == pytest.approx(expected, rel=2e-7)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_tensor_counts_its_own_steps(backend):
    opt = AdamW([np.zeros(2, "f4"), np.zeros(2, "bfloat16"), np.zeros(2)], backend=backend)
    for count in range(4):
        opt.step([np.ones(2, "f4"), np.ones(2, "bfloat16") if count % 2 else None, np.ones(2)])
    assert opt.step([None] * 3) is False
    assert [state["step"] for state in opt.state] == [4, 2, 4]


@pytest.mark.parametrize("backend", BACKENDS)
def test_edits_to_the_state_are_honoured(backend):
    edited, fresh = (AdamW(ones(3), backend=backend) for _ in range(2))
    edited.step(normal(3))
    edited.params[0][...] = 1
    edited.state[0]["exp_avg"][...] = 0
    edited.state[0]["step"] = 0
    del edited.state[0]["exp_avg_sq"]
    for opt in (edited, fresh):
        opt.step(normal(3, seed=1))
    assert contents(edited) == contents(fresh)


@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_overrides_schedules_and_scalars(backend):
    rate = np.array(10.0, "f4")
    groups = [{"params": ["a"], "lr": lambda count: count}, {"params": ["b"], "lr": rate, "maximize": True}]
    opt = SGD({name: np.zeros(1, "f4") for name in "abc"}, lr=1, groups=groups, backend=backend)
    grads = dict(zip("cba", ones(1, 1, 1), strict=True))
    opt.step(grads)
    opt.step(grads, lr=100)
    rate[...], opt.groups[2]["lr"] = 20, 2
    opt.step(grads)
    assert [param[0] for param in opt.params.values()] == [-102, 130, -103]


def test_a_list_of_hypers_can_be_edited_in_place():
    opt = rule("hyper pair = (0, 0)\nparam += pair[1]")(ones(1), backend="numpy")
    pair = opt.groups[0]["pair"] = [0, 1]
    opt.step(ones(1))
    pair[1] = 5
    opt.step(ones(1))
    assert opt.params[0] == 7


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lr": -1}, ValueError, r"`lr` must be in \[0, inf\), not -1"),
        ({"lr": float("nan")}, ValueError, "must be in"),
        ({"lr": "1e-3"}, TypeError, "must be a number"),
        ({"lr": np.ones(2)}, ValueError, "must hold one number"),
        ({"lr": lambda count: -1}, ValueError, "must be in"),
        ({"betas": (0.9,)}, ValueError, "tuple of 2"),
        ({"betas": (0.9, 1)}, ValueError, r"\[0, 1\)"),
        ({"amsgrad": "yes"}, TypeError, "true or false"),
        ({"weight_deacy": 0}, TypeError, "did you mean `weight_decay`"),
        ({"backend": "cuda"}, ValueError, "does not update NumPy arrays on cpu"),
        ({"backend": "gpu"}, ValueError, "must be one of"),
        ({"state_dtype": "int4"}, ValueError, "must be one of"),
        ({"seed": -1}, ValueError, "`seed`"),
        ({"clipping_limits": (1, 0)}, ValueError, "lower limit is above"),
        ({"groups": [{"params": [7]}]}, ValueError, "not a key of the params"),
        ({"groups": [{"params": [0]}, {"params": [0]}]}, ValueError, "in both group 0 and group 1"),
    ],
)
def test_a_wrong_setting_is_refused(settings, error, message):
    with pytest.raises(error, match=message) as caught:
        AdamW(ones(1), **settings)
    assert isinstance(caught.value, optgen.Error)


@pytest.mark.parametrize("overrides", [{"lr": -1}, {"amsgrad": True}, {"rate": 1}, {"stream": 0}, {"betas": None}])
def test_a_refused_override_leaves_no_trace(overrides):
    refused, plain = (AdamW(ones(3), backend="cpu") for _ in range(2))
    for _ in range(2):
        with pytest.raises(optgen.Error):
            refused.step(normal(3), **overrides)
        for opt in (refused, plain):
            opt.step(normal(3))
    assert contents(refused) == contents(plain)


@pytest.mark.parametrize("backend", BACKENDS)
def test_step_options_apply_in_their_order(backend):
    settings = {"grad_scale": 2, "maximize": True, "max_grad_norm": 2.5, "gradient_clipping_limits": (-1.75, None)}
    settings |= {"weight_decay_factor": 0.5, "clipping_limits": (None, 2.125), "ema_decay": 0.75}
    opt = SGD([np.ones(2)], lr=1, backend=backend, **settings)
    opt.step([np.array([6.0, 8.0])])
    assert opt.grad_norm == 5
    np.testing.assert_allclose(opt.params[0], [0.5 + 3 * 2.5 / (5 + 1e-6), 2.125], rtol=1e-15)
    trained = opt.params[0].copy()
    opt.eval()
    np.testing.assert_allclose(opt.params[0], 0.75 + 0.25 * trained, rtol=1e-15)
    with pytest.raises(optgen.UsageError, match=r"call train\(\)"):
        opt.step([np.ones(2)])
    opt.eval()
    opt.train()
    assert opt.params[0].tobytes() == trained.tobytes()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_skipped_step_changes_nothing(backend):
    skipping, plain = (
        SGD(ones(3, 2), momentum=0.9, dampening=0.5, skip_nonfinite=True, backend=backend) for _ in range(2)
    )
    for seed in range(2):
        before = contents(skipping)
        assert not skipping.step([np.ones(3, "f4"), np.array([1, np.inf], "f4")], update_signal=True)
        assert not skipping.step(ones(3, 2), update_signal=np.array(False))
        assert contents(skipping) == before
        assert all(opt.step(normal(3, 2, seed=seed), update_signal=True) for opt in (skipping, plain))
    assert contents(skipping) == contents(plain)


@pytest.mark.parametrize("backend", NATIVE)
def test_each_step_has_its_own_norm(backend):
    opt, norms = SGD(ones(1), max_grad_norm=1, backend=backend), []
    for size in (2, 3):
        opt.step([np.full(1, size, "f4")])
        norms.append(opt.grad_norm)
    assert norms == [2, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_at_each_level(backend):
    body = (
        "input e\ninput r per row\ninput t per tensor\ninput m per model\nparam += (0 if e is none else e + r) + t + m"
    )
    opt = rule(body)([np.zeros((2, 2)), np.zeros(1)], backend=backend)
    e, r = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[10.0, 0.0], [20.0, 0.0]])[:, :1]
    opt.step([np.zeros((2, 2)), np.zeros(1)], e=[e.T, None], r=[r, None], t=[100, np.array(200.0)], m=1000)
    assert [param.tolist() for param in opt.params] == [[[1111, 1113], [1122, 1124]], [1200]]


@pytest.mark.parametrize("convert", [torch.from_numpy, jnp.asarray])
def test_other_libraries_give_the_same_weights(convert):
    reference = AdamW({"w": normal((3, 5))[0]}, lr=0.1, backend="numpy")
    opt = AdamW({"w": convert(normal((3, 5))[0])}, lr=0.1)
    for seed in range(3):
        (grad,) = normal((3, 5), seed=seed)
        reference.step({"w": grad})
        opt.step({"w": convert(grad)})
    np.testing.assert_allclose(opt.params["w"], reference.params["w"], rtol=1e-6, atol=1e-7)


def test_changing_rates_addresses_and_missing_gradients_need_one_plan(monkeypatch):
    built = []
    build = NativeRunner.__init__
    monkeypatch.setattr(NativeRunner, "__init__", lambda *arguments: built.append(build(*arguments)))
    opt, kept = AdamW(ones(5, 6, 7), backend="cpu"), []
    for count in range(12):
        kept.append([None if index + 1 == count % 4 else grad for index, grad in enumerate(ones(5, 6, 7))])
        opt.step(kept[-1], lr=1 / (count + 1), betas=(0.5 / (count + 1), 0.9))
    assert len(built) == 1


def test_a_hundred_thousand_steps_leak_nothing():
    opt, grads = AdamW(ones(8), lr=lambda count: 1 / (count + 1), max_grad_norm=1, backend="cpu"), ones(8)

    def run(steps):
        for _ in range(steps):
            opt.step(grads)
        gc.collect()
        return len(gc.get_objects())

    objects = run(100)
    assert run(98_000) <= objects + 10
    tracemalloc.start()
    try:
        run(1000)
        before = tracemalloc.get_traced_memory()[0]
        run(1000)
        assert tracemalloc.get_traced_memory()[0] - before < 1000
    finally:
        tracemalloc.stop()


def test_dropping_an_optimizer_frees_its_state_at_once():
    opt = AdamW([torch.ones(3)])
    opt.step([torch.ones(3)])
    state = weakref.ref(opt.state[0]["exp_avg"])
    gc.disable()
    try:
        del opt
        assert state() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(("given", "first"), [(None, 2), (5.0, 5)])
@pytest.mark.parametrize("otherwise", ["h", "5"])
def test_a_first_value_follows_the_inputs_of_the_first_step(otherwise, given, first, backend):
    kind = rule(f"input h per model\nstate v = 2 if h is none else {otherwise}\nv *= 3\nparam -= v * grad")
    opt = kind(ones(2), backend=backend)
    opt.step(ones(2), h=given)
    opt.step(ones(2), h=7.0)
    assert opt.params[0].tolist() == [1 - 12 * first] * 2


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(("before", "after", "first"), [(None, 5.0, 5), (5.0, None, 2)])
@pytest.mark.parametrize("otherwise", ["h", "5"])
def test_a_first_value_follows_the_hypers_of_the_first_step(otherwise, before, after, first, backend):
    kind = rule(f"hyper h = none\nstate v = 2 if h is none else {otherwise}\nv *= 3\nparam -= v * grad")
    opt = kind(ones(2, 2), h=before, backend=backend)
    opt.state[1]["v"][...] = 10
    opt.groups[0]["h"] = after
    opt.step(ones(2, 2))
    opt.groups[0]["h"] = before
    opt.step(ones(2, 2))
    assert [param.tolist() for param in opt.params] == [[1 - 12 * first] * 2, [-119] * 2]


def test_a_first_value_follows_a_hyper_that_changes_after_a_checkpoint_is_loaded():
    kind = rule("hyper h = none\nstate v = 2 if h is none else 5\nparam -= v * grad")
    opt = kind(ones(2), backend="numpy")
    opt.load_state_dict(kind(ones(2), h=1.0, backend="numpy").state_dict())
    opt.groups[0]["h"] = None
    opt.step(ones(2))
    assert opt.params[0].tolist() == [-1] * 2


def test_a_state_that_steps_have_left_at_its_first_value_is_kept():
    opt = rule("hyper h = none\nstate v = 2 if h is none else 5\nparam -= v * grad")(ones(2), backend="numpy")
    opt.step(ones(2))
    opt.step(ones(2), h=1.0)
    assert opt.params[0].tolist() == [-3] * 2
