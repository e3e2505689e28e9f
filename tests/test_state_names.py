"""A state in a function `f` is saved as `f.NAME`, which is not the flag or the scale of a state `f`."""

import numpy as np
import pytest
import torch

import optgen
from optgen.explain import explain
from optgen.lowering.defaults import resolve_settings
from optgen.optax.factory import spec_factory
from optgen.optimizer import optimizer_class
from optgen.torch.classes import spec_class
from tests.support.rules import normal, spec_of

FUNCTION = """
    def f(g):
        state {0} = {2}
        state {1} = {3}
        {0} = 0.5 * {0} + g
        {1} = 0.25 * {1} + g
        return {0} + 2 * {1}
"""


def named(first, second, starts=("3", "3")):
    return spec_of("param -= f(grad)", FUNCTION.format(first, second, *starts))


def core(spec, param, grad):
    saved = None
    for _ in range(3):
        opt = optimizer_class(spec)([param])
        if saved is not None:
            opt.load_state_dict(saved)
        opt.step([grad])
        saved = opt.state_dict()
    return param


def torch_adapter(spec, param, grad):
    param, saved = torch.nn.Parameter(torch.from_numpy(param)), None
    param.grad = torch.from_numpy(grad)
    for _ in range(3):
        opt = spec_class(spec)([param])
        if saved is not None:
            opt.load_state_dict(saved)
        opt.step()
        saved = opt.state_dict()
    return param.detach().numpy()


def optax_adapter(spec, param, grad):
    tx = spec_factory(spec)()
    state = tx.init(param)
    for _ in range(3):
        updates, state = tx.update(grad, tx.convert_state(state, param), param)
        param = param + updates
    return np.asarray(param)


@pytest.mark.parametrize("train", [core, torch_adapter, optax_adapter])
@pytest.mark.parametrize("starts", [("3", "3"), ("g + 1", "3"), ("3", "g + 1")], ids=" and ".join)
def test_a_states_name_changes_no_result(train, starts):
    odd, plain = (train(named(*names, starts), *normal((2, 3), (2, 3))) for names in (("initialized", "scale"), "ab"))
    np.testing.assert_array_equal(odd, plain)


@pytest.mark.parametrize("name", ["f.initialized", "f.scale"])
def test_a_checkpoint_without_such_a_state_is_refused(name):
    spec, (param,) = named("initialized", "scale"), normal((2, 3))
    opt = spec_class(spec)([torch.nn.Parameter(torch.from_numpy(param))])
    opt.param_groups[0]["params"][0].grad = torch.ones(2, 3)
    opt.step()
    saved = opt.state_dict()
    del saved["state"][0][name]
    with pytest.raises(optgen.CheckpointError, match=name):
        opt.load_state_dict(saved)

    tx = spec_factory(spec)()
    state = tx.init(param)
    del state.tensors[name]
    with pytest.raises(optgen.CheckpointError, match=name):
        tx.convert_state(state, param)


def test_explain_lists_them_as_saved():
    spec = named("initialized", "scale")
    (explanation,) = explain(spec, resolve_settings(spec, {}), "float32")
    assert {state.kind for state in explanation.states} == {"saved"}


@pytest.mark.parametrize(
    ("body", "functions", "message"),
    [
        *(
            ("x = f(grad)\nstate f = 0\nparam -= x + f", FUNCTION.format(name, "b", 1, 1), f"saved as `f.{name}`")
            for name in ("initialized", "scale")
        ),
        ("param -= param(grad)", "def param(g):\n    state master = 1\n    return g", "the weights' own state"),
        ("state param_ema = 0\nparam_ema += grad\nparam -= param_ema", "", "a step option has a state `param_ema`"),
    ],
)
def test_two_states_cannot_share_a_name(body, functions, message):
    with pytest.raises(optgen.SpecError, match=message):
        optimizer_class(spec_of(body, functions))(normal((2, 32)), ema_decay=0.9).step(normal((2, 32)))


@pytest.mark.parametrize("name", ["seed", "max_grad_norm"])
def test_a_models_state_does_not_replace_a_torch_groups_setting(name):
    body = "state {0} = 1 per model\n{0} += mean(grad, per=model)\nparam -= {0} * grad"
    odd, plain = (torch_adapter(spec_of(body.format(each)), *normal((3,), (3,))) for each in (name, "size"))
    np.testing.assert_array_equal(odd, plain)
