"""`in_backward=True` must leave the bits of the ordinary step, or raise."""

import contextlib
import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optgen
import optgen.torch
from optgen.torch import buckets

LAYER_BYTES = 4 * (32 * 32 + 32)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2 * LAYER_BYTES)


class Model(nn.Module):
    """Its first and last weights are tied, and `spare` runs only on request."""

    def __init__(self, reentrant=None, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(32, 32, sparse=sparse)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))
        self.spare, self.head = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        self.head.weight = self.head.weight if sparse else self.embedding.weight
        self.reentrant = reentrant

    def forward(self, number, uses_spare=False):
        x = self.embedding((torch.arange(6) * 3 + number) % 32)
        for layer in [*self.layers, *[self.spare] * uses_spare]:
            block = nn.Sequential(layer, nn.Tanh())
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x).float().square().mean()


def train(model, optimizer, steps=range(4), passes=1, scheduler=None):
    for number in steps:
        optimizer.zero_grad()
        with optimizer.accumulating():
            for extra in range(1, passes):
                model(number + 10 * extra, uses_spare=True).backward()
        model(number, uses_spare=number == 2).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def assert_same(one, other):
    (model, optimizer), (other_model, other_optimizer) = one, other
    torch.testing.assert_close(model.state_dict(), other_model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], other_optimizer.state_dict()["state"], rtol=0, atol=0)


def both_ways(rule, settings, dtype=torch.float32, passes=1, **shape):
    for in_backward in (False, True):
        model = Model(**shape).to(dtype)
        optimizer = optgen.torch.load(rule)(model.named_parameters(), lr=0.01, in_backward=in_backward, **settings)
        train(model, optimizer, passes=passes, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7))
        yield model, optimizer


@pytest.mark.parametrize(
    ("rule", "settings", "dtype"),
    [
        ("adamw", {}, torch.float32),
        ("adamw", {"state_dtype": "int8"}, torch.bfloat16),
        ("sgd", {"momentum": 0.9, "ema_decay": 0.9}, torch.float32),
        ("sgld", {"seed": 3}, torch.float32),
        ("adafactor", {}, torch.float32),
        ("muon_adamw", {}, torch.float32),
        ("clip_tensors(adamw)", {"max_tensor_norm": 0.01}, torch.float32),
    ],
)
def test_the_bits_are_those_of_the_ordinary_step(rule, settings, dtype):
    assert_same(*both_ways(rule, settings, dtype))


@pytest.mark.parametrize("case", [{"passes": 3}, {"reentrant": False}, {"reentrant": True}, {"sparse": True}], ids=str)
def test_accumulation_checkpointing_and_sparse_gradients(case):
    assert_same(*both_ways("adamw", {}, **case))


def test_the_reports_are_the_ordinary_steps_and_in_its_order():
    runs = both_ways("sgd", {"stats": True, "backend": "numpy"})
    ordinary, in_backward = (list(map(float, optimizer.reports["grad_norms"].values())) for _, optimizer in runs)
    assert in_backward == ordinary


@pytest.mark.parametrize("uses_spare", [False, True])
def test_it_holds_one_bucket_of_gradients_at_most(uses_spare):
    model, made, most = Model(), [], 0

    def record(param):
        nonlocal most
        most = max(most, sum(grad.nbytes for ref in made if (grad := ref()) is not None))
        made.append(weakref.ref(param.grad))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(record)
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    for number in range(3):
        model(number, uses_spare).backward()
        with pytest.warns(RuntimeWarning, match="has taken the gradient"):
            assert all(param.grad is None for param in model.parameters())
        optimizer.step()
        assert not any(ref() is not None for ref in made)
    assert 0 < most <= buckets.BUCKET_BYTES


@pytest.mark.parametrize("route", ["state_dict", "pickle", "deepcopy"])
def test_a_run_resumes(route):
    runs = [(model := Model(), optgen.torch.AdamW(model.parameters(), in_backward=True)) for _ in range(2)]
    train(*runs[0])
    train(*runs[1], range(2))
    if route == "state_dict":
        saved, model = copy.deepcopy(runs[1][1].state_dict()), runs[1][0]
        optgen.torch.AdamW(model.parameters()).load_state_dict(saved)
        resumed = model, optgen.torch.AdamW(model.parameters(), in_backward=True)
        resumed[1].load_state_dict(saved)
    else:
        resumed = copy.deepcopy(runs[1]) if route == "deepcopy" else pickle.loads(pickle.dumps(runs[1]))
    train(*resumed, range(2, 4))
    assert_same(runs[0], resumed)
    assert resumed[0].embedding.weight.grad is None


def test_parameters_that_are_added_or_unfrozen_later_join_in():
    runs = []
    for in_backward in (False, True):
        model = Model()
        model.layers[0].requires_grad_(False)
        optimizer = optgen.torch.AdamW(model.layers.parameters(), in_backward=in_backward)
        train(model, optimizer, range(2))
        model.layers[0].requires_grad_(True)
        model.zero_grad()
        optimizer.add_param_group({"params": model.embedding.parameters()})
        train(model, optimizer, range(3, 5))
        runs.append((model, optimizer))
    assert_same(*runs)
    assert model.layers[0].weight.grad is model.embedding.weight.grad is None


@pytest.mark.parametrize("has_state", [False, True])
def test_a_parameter_that_is_only_unfrozen_is_stepped_at_once(has_state):
    runs = []
    for in_backward in (False, True):
        model = Model()
        train(model, earlier := optgen.torch.AdamW(model.parameters()), range(has_state))
        model.layers[0].requires_grad_(False).zero_grad()
        optimizer = optgen.torch.AdamW(model.parameters(), in_backward=in_backward)
        optimizer.load_state_dict(earlier.state_dict())
        train(model, optimizer, range(2))
        model.layers[0].requires_grad_(True)
        train(model, optimizer, range(3, 5))
        runs.append((model, optimizer))
    assert_same(*runs)
    assert model.layers[0].weight.grad is None


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_optimizer_whose_gradients_a_later_one_has_taken_raises(in_backward):
    model = Model()
    earlier = optgen.torch.AdamW(model.parameters(), in_backward=in_backward)
    later = optgen.torch.AdamW(model.parameters(), in_backward=True)
    train(model, later, [0])
    with pytest.raises(optgen.UsageError, match="a later optimizer"):
        earlier.step()
    with later.accumulating():
        model(0).backward()
    earlier.step()
    assert earlier.state[model.layers[0].weight]["step"] == later.state[model.layers[0].weight]["step"] == 1


def test_an_earlier_optimizer_does_not_take_the_parameters_back():
    models = Model(), Model()
    for model, in_backward in zip(models, (False, True), strict=True):
        optimizers = [optgen.torch.AdamW(model.parameters(), in_backward=on) for on in (in_backward, False)]
        for number in range(2):
            model.zero_grad()
            model(number).backward()
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_the_buckets_of_a_matrix_rule_share_their_scratch():
    def tensor_bytes():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.layout == torch.strided]
        storages = [each.untyped_storage() for each in tensors]
        return sum({storage._cdata: storage.nbytes() for storage in storages}.values())

    model = nn.Sequential(*(nn.Linear(136, 136, bias=False) for _ in range(16)))
    before = tensor_bytes()
    optimizer = optgen.torch.Muon(model.parameters(), in_backward=True)
    model(torch.ones(136)).sum().backward()
    optimizer.step()
    momentum = sum(param.nbytes for param in model.parameters())
    assert momentum <= tensor_bytes() - before < 1.5 * momentum


def test_a_compiled_function_does_not_trace_the_hooks():
    def run(model, optimizer):
        optimizer.zero_grad()
        with optimizer.accumulating():
            model(torch.ones(4)).sum().backward()
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    torch.compiler.reset()
    model = nn.Linear(4, 4)
    ordinary = copy.deepcopy(model)
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    traced = []
    with torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: traced.append(code.co_name)):
        torch.compile(run, backend="eager")(model, optimizer)
    assert "run" in traced and not {"on_gradient", "_on_gradient", "take", "prepare"} & set(traced)
    run(ordinary, optgen.torch.AdamW(ordinary.parameters()))
    torch.testing.assert_close(model.state_dict(), ordinary.state_dict(), rtol=0, atol=0)


def test_a_later_optimizer_takes_the_parameters_over_and_a_dropped_one_lets_go():
    model = Model()
    earlier = optgen.torch.AdamW(model.parameters(), in_backward=True)
    later = optgen.torch.SGD(model.parameters())
    train(model, later)
    assert not earlier.state
    dropped = weakref.ref(optgen.torch.AdamW(model.parameters(), in_backward=True))
    gc.collect()
    model.zero_grad()
    model(0).backward()
    assert dropped() is None
    assert model.embedding.weight.grad is not None


@pytest.mark.parametrize(
    ("rule", "settings"), [("adamw", {"max_grad_norm": 1.0}), ("adamw", {"skip_nonfinite": True}), ("prodigy", {})]
)
def test_a_value_for_the_whole_model_is_refused(rule, settings):
    with pytest.raises(optgen.Error, match="clip_tensors"):
        optgen.torch.load(rule)(Model().parameters(), in_backward=True, **settings)


def refused_backward(model, optimizer, loss, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(optgen.Error, match=message):
        loss.backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_clipping_that_is_switched_on_later_is_refused():
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    train(model, optimizer)
    optimizer.param_groups[0]["max_grad_norm"] = 1.0
    refused_backward(model, optimizer, model(0), "clip_tensors")


@pytest.mark.parametrize("reentrant", [None, True])
def test_a_second_pass_raises_and_the_step_can_still_end(reentrant):
    (model, optimizer), ordinary = (
        (m := Model(reentrant), optgen.torch.AdamW(m.parameters(), in_backward=on)) for on in (True, False)
    )
    model(0).backward()
    refused_backward(model, optimizer, model.spare(torch.ones(32)).sum(), "call step")
    with optimizer.accumulating():
        refused_backward(model, optimizer, model(1), "call step")
    optimizer.step()
    train(*ordinary, [0])
    assert_same((model, optimizer), ordinary)


def test_a_weight_in_two_reentrant_checkpoints_is_refused():
    layer = nn.Linear(4, 4)
    optimizer = optgen.torch.SGD(layer.parameters(), in_backward=True)
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(optgen.Error, match="use_reentrant=False"):
        checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True).sum().backward()
    with pytest.warns(RuntimeWarning, match="some of the parameters"):
        optimizer.zero_grad()


@pytest.mark.parametrize("rule", ["psgd_kron", "soap"])
def test_small_matrices_are_batched_as_in_the_ordinary_step(rule):
    runs = []
    for in_backward in (False, True):
        torch.manual_seed(0)
        widths = [37, 37, 37, 450, 37, 37, 37]
        model = nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))
        optimizer = optgen.torch.load(rule)(model.parameters(), in_backward=in_backward, backend="cpu")
        for batch in torch.randn(3, 8, 37):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        runs.append((model, optimizer))
    assert_same(*runs)


def loss_through(model, read, reentrant):
    """An early checkpoint calls `read`, for a matrix from a later layer."""
    x = model.embedding(torch.arange(6))
    x = checkpoint(lambda x: (x @ read()).tanh(), x, use_reentrant=reentrant)
    return nn.Sequential(*model.layers)(x).square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", [lambda x: x.detach(), lambda x: x.data, torch.no_grad()(lambda x: torch.eye(32) @ x)])
def test_a_checkpoint_that_reads_a_stepped_weight_is_refused(read, reentrant):
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    with pytest.raises(optgen.Error, match="detach the weight before the checkpoint"):
        loss_through(model, lambda: read(model.layers[4].weight), reentrant).backward()
    with pytest.warns(RuntimeWarning, match="some of the parameters"):
        optimizer.zero_grad()
    assert model.embedding.weight not in optimizer.state
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("takes_values", [False, True])
def test_a_checkpoint_may_read_an_earlier_alias_or_the_form_of_a_weight(takes_values, reentrant):
    def run(in_backward):
        model = Model()
        optimizer = optgen.torch.AdamW(model.parameters(), lr=0.1, in_backward=in_backward)
        weight = model.layers[4].weight
        alias = weight.data if takes_values else 1

        def read():
            return alias * torch.ones(weight.shape, dtype=weight.dtype).type_as(weight) + torch.zeros_like(weight)

        for _ in range(2):
            optimizer.zero_grad()
            loss_through(model, read, reentrant).backward()
            optimizer.step()
        return model, optimizer

    assert_same(run(False), run(True))


def test_a_hook_that_makes_a_gradient_from_a_stepped_weight_is_refused():
    model = Model()
    model.optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    model.embedding.weight.register_hook(lambda grad: grad + model.layers[4].weight)
    with pytest.raises(optgen.Error, match="has already stepped"):
        model(0).backward()


def stepped_layers(loss, in_backward, edit=lambda layers: None):
    edit(layers := Model().layers)
    optimizer = optgen.torch.AdamW(layers.parameters(), lr=0.1, in_backward=in_backward)
    loss(layers, torch.ones(2, 3, 32)).square().mean().backward()
    optimizer.step()
    return layers, optimizer


def test_a_checkpoint_may_run_a_layer_again_after_the_gradient_of_its_bias(monkeypatch):
    def loss(layers, x):
        for layer in layers:  # With a strided input, the bias is added by an operation of its own.
            x = checkpoint(lambda x, layer: layer(x.tanh().transpose(0, 1)), x, layer, use_reentrant=False)
        return x

    monkeypatch.setattr(buckets, "BUCKET_BYTES", LAYER_BYTES + 4 * 32)
    assert_same(stepped_layers(loss, False), stepped_layers(loss, True))


def test_a_frozen_parameter_may_share_the_memory_of_a_weight():
    def tie(layers):
        layers[1].weight = nn.Parameter(layers[4].weight.data, requires_grad=False)

    def loss(layers, x):
        return layers[4](layers[3](layers[0](x) @ layers[1].weight))

    assert_same(stepped_layers(loss, False, tie), stepped_layers(loss, True, tie))


def test_aliases_that_cost_the_saving_are_named_and_the_parameters_own_are_not():
    model = nn.Sequential(*Model().layers)
    nn.utils.vector_to_parameters(torch.ones(32 * 33), model[4].parameters())
    optimizer = optgen.torch.SGD(model.parameters(), in_backward=True)
    for holds_state_dict in (False, True):
        before = model[4].weight.detach().clone()
        held = model.state_dict() if holds_state_dict else None
        with pytest.warns(RuntimeWarning, match="state_dict") if held else contextlib.nullcontext():
            model(torch.ones(32)).sum().backward()
        assert torch.equal(model[4].weight, before) == holds_state_dict
        optimizer.step()
        assert not torch.equal(model[4].weight, before)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("bucket_bytes", [LAYER_BYTES, 100 * LAYER_BYTES])
def test_torchs_clipping_is_refused(clip, bucket_bytes, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucket_bytes)
    model, other = Model(), Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    (model(0) + other(0)).backward()
    clip(other.parameters(), 1.0)
    with pytest.raises(optgen.Error, match="clip_tensors"):
        clip(model.parameters(), 1.0)
    optimizer.step()
    with optimizer.accumulating():
        model(0).backward()
    clip(model.parameters(), 1e-3)
    assert model.layers[0].weight.grad.abs().max() <= 1e-3


def test_clipping_by_hand_gets_a_warning_at_its_own_line():
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    model(0).backward()
    with pytest.warns(RuntimeWarning, match="register_hook") as warned:
        model.zero_grad()
        if model.head.weight.grad is not None:
            model.head.weight.grad.clamp_(-1, 1)
    assert [each.filename for each in warned] == [__file__]
    optimizer.step()


def test_between_backward_and_step_the_parameters_act_as_usual():
    model, seen = Model(), []
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    model.embedding.weight.register_post_accumulate_grad_hook(lambda _: seen.append(model.layers[4].weight.sum()))
    model(0).backward()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert [each(1) for each in copies] == [model(1)] * 2 and seen == [model.layers[4].weight.sum()]
    assert type(model.layers[4].weight * 2) is torch.Tensor
    del optimizer
    gc.collect()
    assert {type(param) for each in (model, *copies) for param in each.parameters()} == {nn.Parameter}


def test_a_pass_is_followed_when_all_weights_are_in_reentrant_checkpoints():
    layers = Model().layers
    optimizer = optgen.torch.AdamW(layers.parameters(), in_backward=True)

    def loss(failing=None):
        def block(layer, x):
            if layer is failing and torch.is_grad_enabled():
                raise MemoryError
            return layer(x)

        x = torch.ones(32, requires_grad=True)
        for layer in layers:
            x = checkpoint(block, layer, x, use_reentrant=True)
        return x.sum()

    with pytest.raises(MemoryError):
        loss(failing=layers[1]).backward()
    with pytest.warns(RuntimeWarning, match="some of the parameters"):
        optimizer.zero_grad()
    loss().backward()
    with pytest.raises(optgen.UsageError, match="call step"):
        optimizer.zero_grad()
    refused_backward(layers, optimizer, loss(), "call step")


def test_after_an_exception_in_mid_backward_each_tensor_is_whole():
    model, ordinary = Model(), Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    untouched = copy.deepcopy(model.state_dict())
    train(ordinary, optgen.torch.AdamW(ordinary.parameters()), [0])
    with model.layers[1].register_full_backward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(0).backward()
    with pytest.raises(optgen.UsageError, match="step"):
        optimizer.state_dict()
    with pytest.warns(RuntimeWarning, match="some of the parameters"):
        optimizer.zero_grad()
    stepped = {name for name, param in model.named_parameters() if param in optimizer.state}
    assert "layers.4.weight" in stepped and "layers.0.weight" not in stepped
    for name, param in model.named_parameters():
        assert torch.equal(param, (ordinary.state_dict() if name in stepped else untouched)[name])
    train(model, optimizer, [1])
    assert optimizer.state[model.layers[0].weight]["step"] == 1
    assert optimizer.state[model.layers[4].weight]["step"] == 2


@pytest.mark.parametrize("call", ["zero_grad", "eval", "state_dict"])
def test_what_needs_a_whole_step_raises_between_backward_and_step(call):
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    model(0).backward()
    with pytest.raises(optgen.UsageError, match="call step"):
        getattr(optimizer, call)()


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
def test_a_rate_that_is_set_after_backward_raises(rate):
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), lr=rate, in_backward=True)
    model(0).backward()
    optimizer.param_groups[0]["lr"] *= 0.5
    with pytest.raises(optgen.UsageError, match="before the backward pass"):
        optimizer.step()
    train(model, optimizer)


def test_inputs_need_the_gradients_to_wait():
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    with optimizer.accumulating():
        model(0).backward()
    optimizer.step(update_signal=False)
    assert not optimizer.updated
    optimizer.zero_grad()
    model(0).backward()
    with pytest.raises(optgen.UsageError, match="`update_signal` comes too late"):
        optimizer.step(update_signal=False)


def test_a_grad_scaler_is_refused_before_any_change_even_if_it_comes_later():
    model = Model()
    optimizer = optgen.torch.AdamW(model.parameters(), in_backward=True)
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    disabled.scale(model(0)).backward()
    disabled.step(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    refused_backward(model, optimizer, scaler.scale(model(0)), "GradScaler")
    del scaler
    train(model, optimizer)


def test_lightning_steps_in_backward_unless_it_clips():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, number):
            return self.model(number)

        def configure_optimizers(self):
            return optgen.torch.AdamW(self.parameters(), in_backward=True)

    module, ordinary = Module(), Model()
    arguments = {"max_epochs": 1, "barebones": True, "accelerator": "cpu"}
    with pytest.raises(optgen.Error, match="gradient_clip_val"):
        lightning.Trainer(gradient_clip_val=1.0, **arguments).fit(module, range(2))
    lightning.Trainer(**arguments).fit(module, range(2))
    train(ordinary, optgen.torch.AdamW(ordinary.parameters()), range(2))
    torch.testing.assert_close(module.model.state_dict(), ordinary.state_dict(), rtol=0, atol=0)


def test_clip_tensors_is_torchs_clipping_of_each_tensor():
    ours, theirs = Model().double(), Model().double()
    train(ours, optgen.torch.load("clip_tensors(sgd)")(ours.parameters(), lr=0.1, max_tensor_norm=0.2), [0])
    theirs(0).backward()
    norms = [nn.utils.clip_grad_norm_(param, 0.2) for param in theirs.parameters() if param.grad is not None]
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert min(norms) < 0.2 < max(norms)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
