"""The rules that torch.optim has keep its settings, state and results."""

import inspect

import numpy as np
import pytest
import torch

import optgen
from optgen.ir.program import FLAG_SUFFIX
from optgen.language.resolve import load_spec
from tests.support.peers import Pair

CLASSES = {
    "sparse_adam" if name == "SparseAdam" else name.lower(): getattr(torch.optim, name)
    for name in torch.optim.__all__
    if name[0].isupper() and name not in ("LBFGS", "Optimizer")
}
NOT_OF_THE_RULE = {"params", "foreach", "fused", "capturable", "differentiable", "maximize"}


@pytest.fixture
def float64_scalars():
    """torch keeps `eta`, `mu` and `mu_product` in its default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", CLASSES)
def test_settings_have_torchs_order_and_defaults(name):
    parameters = inspect.signature(CLASSES[name]).parameters.values()
    expected = [(p.name, p.default) for p in parameters if p.name not in NOT_OF_THE_RULE]
    actual = [(setting.name, setting.default) for setting in load_spec(name).settings.values()]
    extras = [("gram", False), ("stacked", None), ("stacked_names", ()), ("output_axis", 0), ("polar_express", False)]
    assert actual == expected + extras * (name == "muon")


@pytest.mark.usefixtures("float64_scalars")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CLASSES if name not in ("muon", "sparse_adam")),
        ("adam", {"weight_decay": 0.3, "amsgrad": True, "decoupled_weight_decay": True}),
        ("adamw", {"amsgrad": True}),
        ("asgd", {"t0": 3, "lambd": 0.1}),
        ("rmsprop", {"momentum": 0.5, "centered": True}),
        ("sgd", {"momentum": 0.5, "dampening": 0.2}),
    ],
    ids=str,
)
def test_state_has_torchs_names_shapes_and_values(name, settings):
    pair = Pair(name, settings, lambda tensors: CLASSES[name](tensors.values(), **settings))
    pair.run()
    for key, tensor in pair.tensors.items():
        expected = pair.peer.state[tensor]
        state = pair.opt.state[key]
        assert {name for name in state if not name.endswith(FLAG_SUFFIX)} == {"step", *expected}
        for state_name, value in expected.items():
            np.testing.assert_allclose(state[state_name], value.numpy(), rtol=0, atol=1e-12, strict=True)


def test_sgd_starts_its_buffer_whenever_momentum_is_switched_on():
    pair = Pair("sgd", {"dampening": 0.4}, lambda tensors: torch.optim.SGD(tensors.values(), dampening=0.4))
    pair.run(2)
    pair.opt.groups[0]["momentum"] = pair.peer.param_groups[0]["momentum"] = 0.8
    pair.run(3)


def test_asgd_evaluates_with_its_average():
    pair = Pair("asgd", {"t0": 1}, lambda tensors: torch.optim.ASGD(tensors.values(), t0=1))
    pair.run(6, atol=1e-7)
    average = pair.opt.state["matrix"]["ax"]
    assert not np.array_equal(pair.opt.params["matrix"], average)
    pair.opt.eval()
    np.testing.assert_array_equal(pair.opt.params["matrix"], average)


@pytest.mark.parametrize(
    ("name", "settings"), [("sgd", {}), ("sgd", {"momentum": 0.9}), ("adagrad", {"lr_decay": 0.1})], ids=str
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients_give_what_torch_gives(name, settings):
    pair = Pair(name, settings, lambda tensors: CLASSES[name](tensors.values(), **settings), {"table": (9, 2)})
    for _ in range(5):
        ids, values = pair.random.integers(9, size=4), pair.random.normal(size=(4, 2))
        pair.tensors["table"].grad = torch.sparse_coo_tensor(torch.tensor(ids[None]), torch.tensor(values), (9, 2))
        pair.peer.step()
        pair.opt.step({"table": optgen.Rows(ids, values)})
        pair.assert_same()


@pytest.mark.parametrize("name", ["adam", "adamw", "adamax", "radam", "rmsprop", "rprop", "sgd"])
def test_a_float32_gradient_of_1e20_overflows_no_sooner_than_in_torch(name):
    tensor = torch.nn.Parameter(torch.zeros(2))
    peer, opt = CLASSES[name]([tensor]), optgen.load(name)([np.zeros(2, np.float32)], backend="numpy")
    for grad in ([1e20, -1e20], [1, 1]):
        tensor.grad = torch.tensor(grad, dtype=torch.float32)
        peer.step()
        opt.step([np.array(grad, np.float32)])
    assert tensor.isfinite().all() and tensor.all()
    np.testing.assert_allclose(opt.params[0], tensor.detach(), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adadelta", {"rho": 1.1}),
        ("adafactor", {"beta2_decay": 0.1}),
        ("adafactor", {"d": 0.5}),
        ("adafactor", {"eps": (-1, 0)}),
        ("adagrad", {"initial_accumulator_value": -1}),
        ("adam", {"betas": (0.9, 1.0)}),
        ("muon", {"adjust_lr_fn": "other"}),
        ("nadam", {"momentum_decay": -0.2}),
        ("rmsprop", {"momentum": -1}),
        ("rprop", {"etas": (1.0, 1.5)}),
        ("sgd", {"nesterov": True}),
        ("sgd", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}),
        ("sparse_adam", {"eps": 0}),
    ],
    ids=str,
)
def test_refuses_what_torch_refuses(name, settings):
    with pytest.raises(ValueError):
        CLASSES[name]([torch.zeros(2, 2)], **settings)
    with pytest.raises(optgen.Error, match=next(iter(settings))):
        optgen.load(name)([np.zeros((2, 2))], backend="numpy", **settings)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("name", ["adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "sgd"])
def test_an_infinite_weight_stays_so_without_decay(name, backend):
    theirs = torch.tensor([-np.inf, 1.0], dtype=torch.float64)
    ours = theirs.numpy().copy()
    theirs.grad = torch.ones_like(theirs)
    CLASSES[name]([theirs]).step()
    optgen.load(name)([ours], backend=backend).step([np.ones(2)])
    np.testing.assert_allclose(ours, theirs.numpy())
