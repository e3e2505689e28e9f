"""The contract of torch.optim.Optimizer, and what optgen adds to it."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch.optim import lr_scheduler

import optgen
from optgen.language.settings import loss_input
from optgen.torch import SGD, AdamW
from optgen.torch.classes import class_name
from tests.support.torch_steps import (
    assert_same_weights,
    copies_of,
    give_gradients,
    make_params,
    params_of,
    random,
    run,
    through_a_file,
)

BOTH = (AdamW, torch.optim.AdamW)
RULE = """
optimizer my_rule:
    \"\"\"Mine.\"\"\"
    hyper lr = 0.5
    hyper pull
    option frozen = []
    input loss per model
    if not named(frozen):
        param -= lr * pull * grad * (1 if loss is none else loss)
"""


class Subclass(AdamW):
    pass


@pytest.fixture
def my_rule(tmp_path):
    (tmp_path / "my.opt").write_text(RULE)
    return tmp_path / "my.opt"


@pytest.mark.parametrize("name", optgen.catalogue())
def test_every_spec_is_a_class_that_steps_as_the_core_does(name):
    cls = getattr(optgen.torch, class_name(name))
    assert cls is optgen.torch.load(name) is pickle.loads(pickle.dumps(cls))
    assert cls.__name__ in dir(optgen.torch)
    shapes = {"a": (4, 6), "b": (6, 2)}
    mine = dict(zip(shapes, make_params(shapes.values()), strict=True))
    inputs = loss_input(cls.spec, 1.0)
    optimizer = run(cls(mine.items(), backend="numpy"), 2, **inputs)
    resumed = cls(zip(shapes, copies_of(optimizer), strict=True), backend="numpy")
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    run(resumed, [2], **inputs)

    params = dict(zip(shapes, make_params(shapes.values()), strict=True))
    core = optgen.load(name)(params, backend="numpy")
    for step in range(3):
        give_gradients(params.values(), step)
        core.step({key: param.grad for key, param in params.items()}, **inputs)
    torch.testing.assert_close(params_of(resumed), list(params.values()), rtol=0, atol=0)


def test_names():
    assert optgen.torch.LAMB is optgen.torch.Lamb
    assert optgen.torch.AdEMAMix is optgen.torch.load("ademamix")
    assert optgen.torch.ScheduleFreeAdamW.__name__ == "ScheduleFreeAdamW"
    with pytest.raises(optgen.UsageError, match="has no rule"):
        optgen.torch.Optimizer(make_params())
    with pytest.raises(AttributeError, match="Prodigy"):
        optgen.torch.Prodigi  # noqa: B018


def test_a_users_spec_has_a_signature_names_and_inputs(my_rule):
    cls = optgen.torch.load(my_rule)
    assert str(inspect.signature(cls)).startswith("(params, lr=0.5, *, ")
    assert (cls.__name__, cls.__doc__) == ("MyRule", "Mine.")
    with pytest.raises(optgen.UsageError, match="pull"):
        cls(make_params())
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer = cls([("a.weight", a), ("a.bias", b)], pull=2, frozen=["bias"], backend="numpy")
    a.grad, b.grad = torch.ones(2), torch.ones(2)
    optimizer.step(loss=torch.tensor(3.0))
    assert (a.tolist(), b.tolist()) == ([-2, -2], [1, 1])


def test_a_users_class_is_pickled_with_its_text(my_rule):
    optimizer = optgen.torch.load(my_rule)(make_params(), pull=1, backend="numpy")
    data = pickle.dumps(optimizer)
    my_rule.unlink()
    optgen.torch.classes._text_class.cache_clear()
    assert_same_weights(run(pickle.loads(data), 1), run(optimizer, 1), 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize("cls", [AdamW, Subclass, optgen.torch.Prodigy])
def test_copies_go_on_alone(cls, duplicate):
    original = run(cls(make_params(), backend="numpy"), 2)
    twin = duplicate(original)
    assert type(twin) is cls
    assert_same_weights(run(twin, range(2, 4)), run(original, range(2, 4)), 0)


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"differentiable": True}, RuntimeError, "differentiable=True"),
        ({"fused": True, "foreach": True}, RuntimeError, "cannot be `True` together"),
        ({"max_grad_nrom": 1}, TypeError, "max_grad_norm"),
        ({"state_dtype": "int4"}, ValueError, "state_dtype"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm"),
        ({"lr": "fast"}, TypeError, "str"),
    ],
)
def test_bad_arguments(kwargs, error, message):
    with pytest.raises(error, match=message) as caught:
        AdamW(make_params(), **kwargs)
    assert isinstance(caught.value, optgen.Error)


@pytest.mark.parametrize("group", [{"lr": -1.0}, {"decoupled_weight_decay": False}, {"differentiable": True}])
def test_a_bad_group_is_not_added(group):
    optimizer = AdamW(make_params())
    with pytest.raises(optgen.Error, match=next(iter(group))):
        optimizer.add_param_group({"params": make_params(), **group})
    assert len(optimizer.param_groups) == 1


def test_groups_may_be_empty_added_late_and_carry_unknown_keys():
    def train(cls):
        params = make_params()
        optimizer = cls([{"params": []}, {"params": params[:2], "lr": 0.1, "tag": "mine"}], foreach=False)
        run(optimizer, 2).add_param_group({"params": params[2:], "betas": (0.5, 0.6), "weight_decay": 0})
        return run(optimizer, range(2, 4))

    assert_same_weights(*map(train, BOTH))


def test_the_closure_runs_first_with_grad_enabled_between_the_hooks():
    (param,), events = make_params([(3,)]), []
    optimizer = AdamW([param])
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append(int(optimizer.state[param]["step"])))

    def closure():
        events.append("closure")
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        expected = param.square().sum()
        assert optimizer.step(closure) == expected
    assert events == ["before", "closure", 1]


def test_tensors_without_a_gradient_get_no_state_until_they_thaw():
    def train(cls):
        params = make_params()
        params[0].requires_grad_(False)
        quantized = torch.nn.Parameter(torch.zeros(1, dtype=torch.int8).expand(4), requires_grad=False)
        optimizer = cls([*params, quantized])
        optimizer.step()
        assert not optimizer.state
        give_gradients(params[2:], 0)
        optimizer.step()
        assert set(optimizer.state) == set(params[2:])
        give_gradients([params[0].requires_grad_(), *params[1:]], 1)
        optimizer.step()
        return optimizer

    assert_same_weights(*map(train, BOTH))


def swap_objects(optimizer):
    new = copies_of(optimizer)
    optimizer.state.update({n: optimizer.state.pop(old) for old, n in zip(params_of(optimizer), new, strict=True)})
    optimizer.param_groups[0]["params"][:] = new


def swap_data(optimizer):
    for param in params_of(optimizer):
        param.data = param.data * 2


def replace_entries(optimizer):
    for param, state in optimizer.state.items():
        optimizer.state[param] = {name: value * 2 for name, value in state.items()}


def replace_one_tensor(optimizer):
    state = optimizer.state[params_of(optimizer)[0]]
    state["exp_avg"] = torch.ones_like(state["exp_avg"])


def reset_count_after_a_copy_has_stepped(optimizer):
    copy.copy(optimizer).step()
    next(iter(optimizer.state.values()))["step"] = torch.tensor(0.0)


def reset_count(optimizer):
    first, second, *_ = optimizer.state.values()
    first["step"].zero_()
    second["step"] = torch.tensor(0.0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "edit",
    [
        swap_objects,
        swap_data,
        replace_entries,
        replace_one_tensor,
        reset_count,
        reset_count_after_a_copy_has_stepped,
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: setattr(optimizer, "state", type(optimizer.state)(dict)),
        lambda optimizer: optimizer.state[params_of(optimizer)[1]].clear(),
        lambda optimizer: optimizer.param_groups[0]["params"].pop(0),
        lambda optimizer: setattr(optimizer, "param_groups", [optimizer.param_groups[0] | {"eps": 0.1}]),
    ],
)
def test_edits_between_steps_are_honoured(edit, dtype):
    def train(cls):
        edit(optimizer := run(cls(make_params(dtype=dtype), lr=0.1), 2))
        return run(optimizer, range(2, 4))

    assert_same_weights(*map(train, BOTH))


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.5),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, total_iters=2),
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.5),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("rule", "lr"), [("AdamW", 0.1), ("AdamW", torch.tensor(0.1).double()), ("SGD", 0.1)])
def test_schedulers(name, rule, lr):
    def train(home):
        optimizer = getattr(home, rule)(make_params(), copy.copy(lr) * 1)
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(6):
            run(optimizer, [step])
            scheduler.step(*([1.0] if name == "ReduceLROnPlateau" else []))
        return optimizer

    assert_same_weights(train(optgen.torch), train(torch.optim))


def test_a_schedule_resumes_from_a_file_of_plain_values():
    def make(params):
        return AdamW(params, lr=lambda calls: 0.1 / (1 + calls))

    before = run(make(make_params()), 3)
    after = make(copies_of(before))
    after.load_state_dict(through_a_file(before.state_dict()))
    oracle = torch.optim.AdamW(make_params())
    for step in range(5):
        oracle.param_groups[0]["lr"] = 0.1 / (1 + step)
        run(oracle, [step])
    assert_same_weights(run(after, range(3, 5)), oracle)


def test_autograd_notices_a_step_between_forward_and_backward():
    (param,) = make_params([(3,)])
    loss = param.square().sum()
    run(AdamW([param]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_clipping_is_torchs_and_reports_the_norm():
    mine, theirs = AdamW(make_params(), eps=1.0), torch.optim.AdamW(make_params(), eps=1.0)
    mine.param_groups[0]["max_grad_norm"] = 0.5
    assert mine.grad_norm is None
    for step in range(3):
        give_gradients(params_of(theirs), step)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        theirs.step()
        torch.testing.assert_close(run(mine, [step]).grad_norm, norm)
    assert_same_weights(mine, theirs)


def test_inputs_come_as_a_list_or_by_parameter():
    listed, keyed, without = (optgen.torch.Sophia(make_params(), backend="numpy") for _ in range(3))
    hessians = [random(param.shape, 7).abs() * 1e4 for param in params_of(listed)]
    for optimizer in (listed, keyed, without):
        give_gradients(params_of(optimizer), 0)
    listed.step(None, hessian=hessians)
    keyed.step(hessian=dict(zip(params_of(keyed), hessians, strict=True)))
    without.step(hessian=None)
    assert_same_weights(listed, keyed, 0)
    torch.testing.assert_close(listed.state[params_of(listed)[0]]["exp_avg_hessian"], 0.01 * hessians[0])
    assert not without.state[params_of(without)[0]]["exp_avg_hessian"].any()
    for bad in ({"hessian": hessians[:1]}, {"hessian": hessians[0]}, {"hessian": {"w": 1}}, {"hesian": hessians}):
        with pytest.raises(optgen.Error, match="hessian"):
            listed.step(**bad)


def test_a_skipped_step_says_so():
    optimizer = run(AdamW(make_params(), skip_nonfinite=True, backend="numpy"), 1)
    assert optimizer.updated
    params_of(optimizer)[1].grad[3] = torch.nan
    optimizer.step()
    assert not optimizer.updated
    assert_same_weights(optimizer, run(torch.optim.AdamW(make_params()), 1))


def test_eval_swaps_in_the_average_and_a_checkpoint_taken_then_trains_on():
    def make(params):
        return SGD(params, lr=1, ema_decay=0.5, backend="numpy")

    optimizer, start = make(make_params()), make_params()
    optimizer.eval()
    trained = copies_of(run(optimizer, 1))
    optimizer.eval()
    torch.testing.assert_close(params_of(optimizer), [(a + b) / 2 for a, b in zip(start, trained, strict=True)])
    with pytest.raises(optgen.UsageError, match=r"train\(\)"):
        optimizer.step()
    resumed = make(copies_of(optimizer))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, resumed):
        each.train()
        torch.testing.assert_close(params_of(each), trained, rtol=0, atol=0)
    assert_same_weights(run(resumed, [1]), run(optimizer, [1]), 0)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_overflows_whole(fused, unscales):
    optimizer = SGD(make_params(dtype=torch.float32), lr=0.1, momentum=0.9, dampening=0.5, fused=fused)
    assert getattr(optimizer, "_step_supports_amp_scaling", False) is fused
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in (None, 0, None, 1):
        give_gradients(params_of(optimizer), step or 0)
        for param in params_of(optimizer):
            param.grad = scaler.scale(param.grad)
        if step is None:
            params_of(optimizer)[1].grad[0] = torch.inf
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(optimizer, run(torch.optim.SGD(make_params(), lr=0.1, momentum=0.9, dampening=0.5), 2), 1e-6)
    assert [state["step"] for state in optimizer.state.values()] == [2] * 4


def test_a_compiled_training_step_is_compiled_once_under_one_cycle():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    def train(cls, prepare):
        (param,) = make_params([(5,)])
        optimizer = cls([param])
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

        def step():
            optimizer.zero_grad()
            param.sin().sum().backward()
            optimizer.step()

        step = prepare(step)
        for index in range(6):
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                step()
            scheduler.step()
        return optimizer

    compiled = train(AdamW, torch.compile(backend=backend))
    assert len(graphs) == 1
    assert_same_weights(compiled, train(torch.optim.AdamW, lambda step: step))


def test_dropping_the_optimizer_frees_its_state_at_once():
    optimizer = run(AdamW(make_params()), 1)
    gc.collect()
    gc.disable()
    try:
        state = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
        del optimizer
        assert state() is None
    finally:
        gc.enable()


def test_a_key_that_is_removed_from_a_group_returns_to_its_default():
    optimizer = run(AdamW(make_params(), max_grad_norm=1.0), 1)
    del optimizer.param_groups[0]["max_grad_norm"]
    assert run(optimizer, 1).grad_norm is None


def test_groups_must_share_a_backend():
    groups = [{"params": make_params(), "backend": backend} for backend in ("cpu", "numpy")]
    with pytest.raises(optgen.SettingError, match="`backend` is one for the whole optimizer"):
        AdamW(groups).step()


def test_lazy_modules_join_when_they_have_run():
    layers = torch.nn.ModuleList(torch.nn.LazyLinear(3) for _ in range(2))
    optimizer = AdamW(layers.parameters())
    for layer in layers:
        layer(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [2, 2, 1, 1]


@pytest.mark.parametrize("name", ["lambda", "self"])
def test_a_setting_may_have_a_name_that_python_reserves(my_rule, name):
    my_rule.write_text(f"optimizer rule:\n  hyper lr = 1\n  hyper {name}\n  param -= lr * {name} * grad\n")
    cls, param = optgen.torch.load(my_rule), torch.ones(1, requires_grad=True)
    with pytest.raises(optgen.UsageError, match=f"needs a value for `{name}`"):
        cls([param])
    param.grad = torch.ones(1)
    cls([param], 0.5, backend="numpy", **{name: 0.5}).step()
    assert param.item() == 0.75


def test_groups_that_served_another_optimizer_bring_none_of_its_state():
    def make(groups):
        return optgen.torch.Prodigy(groups, backend="numpy")

    first = run(make(make_params()), [0] * 5)
    grown, fresh = first.model_state["d"].item(), make(copies_of(first))
    assert_same_weights(run(make(first.param_groups), 2), run(fresh, 2), 0)
    assert first.model_state["d"] == grown > fresh.model_state["d"]


@pytest.mark.parametrize("edit", [list.reverse, lambda groups: groups.pop(0)])
def test_model_state_outlives_the_first_group(edit):
    optimizer = run(optgen.torch.Prodigy([{"params": param} for param in make_params()], backend="numpy"), [0] * 5)
    grown = optimizer.model_state["d"].item()
    edit(optimizer.param_groups)
    assert run(optimizer, 1).model_state["d"] >= grown > 1e-5


def test_requirements_are_checked_at_construction_on_the_trainable_parameters():
    with pytest.raises(optgen.SpecError, match="not both"):
        optgen.torch.HfAdamWeightDecay(make_params(), clipnorm=1, global_clipnorm=1)
    weight, bias = make_params([(2, 2), (2,)])
    with pytest.raises(optgen.SpecError, match=r"matrices.*'bias' has shape"):
        optgen.torch.NorMuon([("weight", weight), ("bias", bias)])
    optgen.torch.NorMuon([weight, bias.requires_grad_(False)])


@pytest.mark.parametrize("declaration", ["hyper param_names = 1", "hyper model_state = 1", "input closure"])
def test_a_name_that_torch_uses_is_refused(my_rule, declaration):
    my_rule.write_text(f"optimizer rule:\n  {declaration}\n  param -= grad\n")
    with pytest.raises(optgen.SettingError, match=f"own use for `{declaration.split()[1]}`"):
        optgen.torch.load(my_rule)


def test_a_wrapper_takes_complex_parameters_though_its_library_has_matrix_rules():
    pairs = make_params([(3, 4, 2)])
    joined = [torch.view_as_complex(pairs[0].detach().clone()).requires_grad_()]
    pairs[0].grad = torch.randn_like(pairs[0])
    joined[0].grad = torch.view_as_complex(pairs[0].grad)
    for params in (pairs, joined):
        optgen.torch.load("cautious(lion)")(params, backend="numpy").step()
    assert torch.equal(torch.view_as_real(joined[0]), pairs[0])


@pytest.mark.parametrize("rule", ["muon_adamw", "optimizer rule:\n    param -= grad if ndim > 1 else 2 * grad\n"])
def test_a_rule_that_reads_the_shape_refuses_complex_parameters(rule):
    with pytest.raises(RuntimeError, match="does not support complex parameters"):
        run(optgen.torch.load(rule)(make_params([(3, 4)], dtype=torch.complex128)), 1)
