"""What scripts do to `optimizer.state` and to state dicts, with torch's own classes as the oracle."""

import copy
import pickle
import signal
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils.checkpoint import checkpoint

import optgen
from optgen.runtime.memory import Memory
from optgen.runtime.native.products import MatrixProducts
from optgen.runtime.native.runner import NativeRunner
from optgen.torch import SGD, AdamW
from tests.support import released_runs
from tests.support.torch_steps import (
    assert_same_weights,
    copies_of,
    give_gradients,
    make_params,
    params_of,
    run,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
HOMES = (optgen.torch, torch.optim)
FLAGGED = {  # torch's classes whose state has a computed first value
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    "Adagrad": {"lr": 0.1, "initial_accumulator_value": 0.25},
    "Rprop": {"lr": 0.125},
    "ASGD": {"lr": 0.125},
}


def assign_data(optimizer):
    for entry in optimizer.state.values():
        for value in entry.values():
            value.data = value.data.clone()


def resize_storage(optimizer):
    for value in (value for entry in optimizer.state.values() for value in entry.values()):
        kept = value.untyped_storage().clone()
        value.untyped_storage().resize_(0)
        optimizer.__dict__.setdefault("bystanders", []).append(torch.zeros_like(value))
        value.untyped_storage().resize_(kept.nbytes()).copy_(kept)


def replace_values(optimizer):
    for entry in optimizer.state.values():
        entry.update({name: value.clone() for name, value in entry.items()})


def replace_entries(optimizer):
    optimizer.state.update({param: copy.deepcopy(entry) for param, entry in optimizer.state.items()})


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("offload", [assign_data, resize_storage, replace_values, replace_entries])
def test_offloading_between_steps_needs_no_new_plan(monkeypatch, offload, dtype):
    built, build = [], NativeRunner.__init__
    monkeypatch.setattr(NativeRunner, "__init__", lambda *arguments: built.append(build(*arguments)))

    def train(home):
        optimizer = home.AdamW(make_params(dtype=dtype), lr=0.1)
        for step in range(4):
            offload(run(optimizer, [step]))
        return optimizer

    mine, theirs = map(train, HOMES)
    assert_same_weights(mine, theirs)
    torch.testing.assert_close(mine.state_dict()["state"], theirs.state_dict()["state"], check_dtype=False)
    assert not any(bystander.any() for bystander in getattr(mine, "bystanders", []))
    assert len(built) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_offloaded_state_gives_its_memory_back(dtype):
    optimizer = run(AdamW(make_params(dtype=dtype)), 3)
    storage = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"].untyped_storage())
    replace_values(optimizer)
    assert storage() is None


@pytest.mark.parametrize("kept", [4, 10])
@pytest.mark.parametrize("part", [slice(8, 12), slice(0, 16, 4)])
def test_a_view_of_a_flat_buffer_that_was_cut_short_is_refused(part, kept):
    flat = torch.zeros(16, dtype=torch.float64)
    optimizer = run(AdamW([torch.nn.Parameter(flat[part])]), 2)
    flat.untyped_storage().resize_(kept * flat.element_size())
    with pytest.raises(optgen.ArrayError, match="parameter 0 has been freed"):
        optimizer.step()


def test_an_entry_that_the_user_made_stays_live():
    def train(home):
        (param,) = make_params([(3,)])
        optimizer = home.SGD([param], lr=0.1, momentum=0.9)
        entry = optimizer.state[param] = {"momentum_buffer": torch.ones_like(param)}
        run(optimizer, 2)
        entry["momentum_buffer"] = entry["momentum_buffer"] * 2
        return run(optimizer, [2])

    assert_same_weights(*map(train, HOMES))


def test_shared_state_advances_if_it_needs_no_conversion():
    (param,) = make_params([(3,)])
    optimizer, count = AdamW([param]), torch.zeros(()).share_memory_()
    optimizer.state[param] = {"step": count}
    with pytest.raises(optgen.ArrayError, match=r"`step` of parameter 0 is in shared memory.*make it float64"):
        run(optimizer, 1)
    optimizer.state[param]["step"] = count = count.double().share_memory_()
    run(optimizer, 2)
    assert count == 2


@pytest.mark.parametrize("name", [*FLAGGED, "AdamW", "Muon", "NAdam", "RMSprop"])
def test_a_state_dict_has_torchs_keys(name):
    pair = (getattr(home, name)(make_params([(4, 3)] * 2), **FLAGGED.get(name, {})) for home in HOMES)
    mine, theirs = (run(optimizer, 2).state_dict() for optimizer in pair)
    if name == "ASGD":  # it has weights to evaluate with, and a distributed checkpoint must be able to say so
        assert mine["param_groups"][0].pop("is_evaluating") is False
    assert mine["param_groups"] == theirs["param_groups"]
    assert {key: set(entry) for key, entry in mine["state"].items()} == {k: set(e) for k, e in theirs["state"].items()}


@pytest.mark.parametrize("name", FLAGGED)
def test_pruning_every_state_but_the_count(name):
    def train(home):
        optimizer = run(getattr(home, name)(make_params([(5, 3)]), **FLAGGED[name]), 2)
        (old,) = params_of(optimizer)
        new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(old.detach()[1:])
        optimizer.state[new] = {key: x[1:] if x.ndim else x for key, x in optimizer.state.pop(old).items()}
        return set(optimizer.state_dict()["state"][0]), run(optimizer, range(2, 4))

    (my_keys, mine), (their_keys, theirs) = map(train, HOMES)
    assert my_keys == their_keys
    assert_same_weights(mine, theirs, 1e-6)


def test_sgd_saves_its_count_where_rounding_reads_it():
    assert not run(SGD(make_params()), 2).state_dict()["state"]
    before = run(SGD(make_params(dtype=torch.bfloat16), backend="numpy"), 2)
    after = SGD(copies_of(before), backend="numpy")
    after.load_state_dict(through_a_file(before.state_dict()))
    assert_same_weights(run(after, range(2, 6)), run(before, range(2, 6)), 0)


@pytest.mark.parametrize("name", FLAGGED)
def test_state_that_has_not_started_resumes_here_and_in_torch(name):
    def make(home, **extra):
        return getattr(home, name)(make_params(), **FLAGGED[name], **extra)

    skipped = make(optgen.torch, backend="numpy")
    give_gradients(params_of(skipped), 0)
    skipped.step(update_signal=False)
    loaded = [make(optgen.torch, backend="numpy"), *([] if name == "SGD" else [make(torch.optim)])]
    for optimizer in loaded:
        optimizer.load_state_dict(through_a_file(skipped.state_dict()))
    for optimizer in (*loaded, copy.deepcopy(skipped), skipped):
        assert_same_weights(run(optimizer, 3), run(make(torch.optim), 3), 1e-6)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_started_state_of_negative_zeros_stays_started(is_copied):
    def train(home):
        (param,) = make_params([(3,)])
        optimizer = home.SGD([param], maximize=True, **FLAGGED["SGD"])
        param.grad = torch.zeros_like(param)
        optimizer.step()
        optimizer.state[param]["momentum_buffer"].fill_(-0.0)
        if is_copied:
            return run(copy.deepcopy(optimizer), 2)
        optimizer.load_state_dict(optimizer.state_dict())
        return run(optimizer, 2)

    assert_same_weights(*map(train, HOMES))


def model_and(home, name, **settings):
    model = torch.nn.ParameterList(make_params([(4, 64), (5,)], torch.float32))
    return model, getattr(home, name)(model.parameters(), **settings)


def load_distributed(model, optimizer, folder, sets=True):
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    if sets:
        set_optimizer_state_dict(model, optimizer, state)


@pytest.mark.parametrize("sets", [True, False])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Rprop"])
def test_torchs_distributed_checkpoint_fills_state_that_has_not_started(tmp_path, name, sets):
    model, theirs = model_and(torch.optim, name, **FLAGGED[name])
    dcp.save(get_optimizer_state_dict(model, run(theirs, 3)), checkpoint_id=tmp_path)
    other, mine = model_and(optgen.torch, name, **FLAGGED[name])
    other.load_state_dict(model.state_dict())
    load_distributed(other, mine, tmp_path, sets)
    assert_same_weights(run(mine, [3]), run(theirs, [3]), 1e-5)


@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Lion", {})])
def test_8_bit_codes_that_were_cast_are_refused(tmp_path, name, settings):
    model, narrow = model_and(optgen.torch, name, state_dtype="int8", backend="numpy", **settings)
    dcp.save(get_optimizer_state_dict(model, run(narrow, 2)), checkpoint_id=tmp_path)
    with pytest.raises(optgen.CheckpointError, match="8-bit codes that have been cast"):
        load_distributed(*model_and(optgen.torch, name, **settings), tmp_path)


@pytest.mark.parametrize("sign", [1, -1])
def test_cast_codes_are_refused_though_a_block_holds_an_infinity(sign):
    model, narrow = model_and(optgen.torch, "SGD", momentum=0.9, state_dtype="int8", backend="numpy")
    give_gradients(model, 0)
    model[0].grad[0, 0] = sign * torch.inf
    narrow.step()
    _, theirs = model_and(torch.optim, "SGD", momentum=0.9)
    theirs.load_state_dict(narrow.state_dict())
    with pytest.raises(optgen.CheckpointError, match="8-bit codes that have been cast"):
        narrow.load_state_dict(theirs.state_dict())


def test_the_bits_of_master_weights_are_refused_once_cast():
    narrow = run(AdamW(make_params(dtype=torch.bfloat16), master_weights=True, backend="numpy"), 2)
    theirs = torch.optim.AdamW(make_params(dtype=torch.float32))
    theirs.load_state_dict(narrow.state_dict())
    with pytest.raises(optgen.CheckpointError, match=r"`param.remainder` of parameter 0 holds bits"):
        narrow.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_zeros_that_the_user_wrote_pass_through_a_distributed_checkpoint(tmp_path, name):
    model, optimizer = model_and(optgen.torch, name, **FLAGGED[name])
    for entry in get_optimizer_state_dict(model, optimizer)["state"].values():
        for value in entry.values():
            value.zero_()
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    other, resumed = model_and(optgen.torch, name, **FLAGGED[name])
    load_distributed(other, resumed, tmp_path)
    assert_same_weights(run(resumed, 2), run(optimizer, 2), 0)


def test_a_state_dict_that_is_held_follows_the_steps():
    optimizer = run(AdamW(make_params()), 1)
    held = optimizer.state_dict()
    torch.testing.assert_close(held["state"], run(optimizer, [1]).state_dict()["state"], rtol=0, atol=0)


def test_whole_numbers_are_not_taken_for_codes():
    model, optimizer = model_and(optgen.torch, "SGD", momentum=0.9)
    model[0].grad = torch.arange(256.0).view(4, 64) % 5 - 2
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert torch.equal(optimizer.state[model[0]]["momentum_buffer"], model[0].grad)


def test_a_sparse_momentum_of_torchs_goes_on():
    theirs = run(torch.optim.SGD(make_params([(6, 3)]), lr=0.1, momentum=0.9), 2, sparse=True)
    mine = SGD(copies_of(theirs))
    mine.load_state_dict(theirs.state_dict())
    assert_same_weights(run(mine, [2], sparse=True), run(theirs, [2], sparse=True))


def test_a_gradient_of_single_elements_is_dense_unless_the_step_is_lazy():
    def train(cls):
        (param,) = make_params([(3, 2)])
        param.grad = torch.eye(3, 2, dtype=param.dtype).to_sparse()
        (optimizer := cls([param], lr=0.1)).step()
        return optimizer

    assert_same_weights(train(SGD), train(torch.optim.SGD))
    with pytest.raises(optgen.ArrayError, match="sparse in single elements"):
        train(optgen.torch.SparseAdam)


def test_a_setting_ends_though_another_key_takes_its_place():
    optimizer = run(AdamW(make_params(), max_grad_norm=1.0), 1)
    optimizer.param_groups[0]["note"] = optimizer.param_groups[0].pop("max_grad_norm")
    assert run(optimizer, 1).grad_norm is None


def test_a_checkpoint_without_clipping_keeps_ours():
    optimizer = AdamW(make_params(), max_grad_norm=1.0, skip_nonfinite=True)
    optimizer.load_state_dict(AdamW(make_params(), max_grad_norm=None, skip_nonfinite=False).state_dict())
    assert optimizer.param_groups[0].items() >= {"max_grad_norm": 1.0, "skip_nonfinite": True}.items()


def test_a_rate_that_a_scheduler_takes_below_zero_is_used_as_in_torch():
    def train(home):
        optimizer = home.AdamW(make_params())
        optimizer.param_groups[0]["lr"] = -1e-3
        optimizer.load_state_dict(run(optimizer, 1).state_dict())
        return run(optimizer, [1])

    assert_same_weights(*map(train, HOMES))


def test_loading_fills_a_tensor_hyper_in_place():
    rate, (first, second) = torch.tensor(1.0), make_params([(2,), (2,)])
    optimizer = AdamW([{"params": [first]}, {"params": [second]}], lr=rate)
    optimizer.load_state_dict(AdamW([{"params": [first]}, {"params": [second], "lr": 0.25}], lr=0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] is rate
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25]


@pytest.mark.parametrize(("home", "name"), [(optgen.torch, "SGD"), (optgen.torch, "AdamW"), (torch.optim, "AdamW")])
def test_the_count_of_calls_resumes_for_a_schedule_that_comes_later(home, name):
    seen, resumed = [], getattr(optgen.torch, name)(make_params())
    resumed.load_state_dict(through_a_file(run(getattr(home, name)(make_params()), 3).state_dict()))
    resumed.param_groups[0]["lr"] = lambda calls: seen.append(calls) or 0.1
    run(resumed, 1)
    assert seen == [3]


def test_the_training_weights_are_not_lost_during_evaluation():
    optimizer = run(SGD(make_params(), lr=1, ema_decay=0.5, backend="numpy"), 1)
    saved, trained = through_a_file(optimizer.state_dict()), copies_of(optimizer)
    optimizer.eval()
    with pytest.raises(optgen.CheckpointError, match=r"call train\(\) before loading"):
        optimizer.load_state_dict(saved)
    optimizer.state.clear()
    optimizer.add_param_group({"params": []})
    for each in (copy.deepcopy(optimizer), optimizer):
        each.train()
        torch.testing.assert_close(params_of(each), trained, rtol=0, atol=0)


def test_a_first_step_with_zero_gradients_and_no_rate_counts_as_in_torch():
    def train(home):
        optimizer = home.AdamW(make_params(), lr=0.0)
        for param in params_of(optimizer):
            param.grad = torch.zeros_like(param)
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        return run(optimizer, 2)

    assert_same_weights(*map(train, HOMES))


def test_the_probes_rate_is_not_held_against_the_rule(tmp_path):
    (tmp_path / "my.opt").write_text(
        "optimizer my:\n  hyper lr = 2 in (0, 5]\n  state m = 1 / lr\n  param -= m * grad\n"
    )
    model = torch.nn.ParameterList(make_params([(2,)]))
    optimizer, before = optgen.torch.load(tmp_path / "my.opt")(model.parameters(), backend="numpy"), model[0].clone()
    assert "m" in get_optimizer_state_dict(model, optimizer)["state"]["0"]
    run(optimizer, 1)
    torch.testing.assert_close(model[0], before - 0.5 * model[0].grad)


def test_every_group_shows_the_models_state_and_an_edit_there_acts():
    model = torch.nn.ParameterList(make_params())
    optimizer = run(optgen.torch.Prodigy([{"params": param} for param in model], backend="numpy"), 2)
    optimizer.zero_grad()
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer, options=flat), options=flat)
    assert all(group["d"] is optimizer.model_state["d"] for group in optimizer.param_groups)
    optimizer.param_groups[2].update(d=0.5, d_max=0.5)
    assert [group["d"] for group in run(optimizer, 1).param_groups] == [0.5] * 4


def test_an_edit_of_the_models_state_acts_before_or_after_a_copy():
    original = run(optgen.torch.Prodigy(make_params(), backend="numpy"), 2)
    earlier = copy.deepcopy(original)
    for optimizer in (original, earlier):
        optimizer.param_groups[0]["d"] = 0.5
    later = copy.deepcopy(original)
    run(original, 2)
    for optimizer in (earlier, later):
        assert_same_weights(run(optimizer, 2), original, 0)


def test_complex_gradients_may_turn_conjugated_or_absent():
    def train(home):
        optimizer = run(home.SGD(make_params(dtype=torch.complex128), lr=0.1, momentum=0.9), 3)
        for change in (torch.conj, torch.conj, torch.conj, lambda _: None, lambda _: None, lambda _: None):
            give_gradients(params := params_of(optimizer), 3)
            params[0].grad = change(params[0].grad)
            optimizer.step()
        return optimizer

    mine, theirs = map(train, HOMES)
    assert_same_weights(mine, theirs)
    params_of(mine)[1].grad.untyped_storage().resize_(0)
    with pytest.raises(optgen.ArrayError, match="gradient of parameter 1 has been freed"):
        mine.step()


def test_no_step_follows_one_that_was_half_applied(monkeypatch):
    optimizer = run(optgen.torch.Muon(make_params([(4, 3)])), 1)
    saved, oracle = through_a_file(optimizer.state_dict()), copy.deepcopy(optimizer)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="part of the way through"):
        patch.setattr(MatrixProducts, "run", mock.Mock(side_effect=torch.OutOfMemoryError))
        run(optimizer, [1])
    with pytest.warns(RuntimeWarning, match="part of the way through"):
        copied = copy.deepcopy(optimizer)
    for each in (optimizer, copied):
        with pytest.raises(optgen.BackendError, match=r"\(OutOfMemoryError\).*load a checkpoint"):
            each.step()
    optimizer.load_state_dict(saved)
    assert_same_weights(run(optimizer, [1]), run(oracle, [1]), 0)


@pytest.mark.parametrize("is_nested", [False, True])
def test_optimizers_in_backward_hooks_draw_their_own_noise_and_resume(is_nested):
    def make():
        params = [torch.nn.Parameter(torch.zeros(1000)) for _ in range(4)]
        optimizers = [optgen.torch.SGLD([param], backend="numpy") for param in params]
        for param, optimizer in zip(params, optimizers, strict=True):
            param.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
        return params, optimizers

    def noise(params):
        x = torch.zeros(1000, requires_grad=True)
        for param in params[:-1]:
            param.detach().zero_()
            x = checkpoint(param.add, x, use_reentrant=True) if is_nested else param + x
        params[-1].detach().zero_()
        (0 * (x + params[-1])).sum().backward()
        return torch.stack(params).detach()

    (params, optimizers), (other_params, others) = make(), make()
    assert (noise(params).corrcoef() - torch.eye(4)).abs().max() < 0.15
    for optimizer, other in zip(optimizers, others, strict=True):
        other.load_state_dict(optimizer.state_dict())
    assert torch.equal(noise(other_params), noise(params))


def test_ctrl_c_waits_until_the_step_is_counted(monkeypatch):
    seen, call = [], NativeRunner.__call__
    optimizer = AdamW(make_params(), lr=lambda calls: seen.append(calls) or 1e-3)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NativeRunner, "__call__", lambda *given: signal.raise_signal(signal.SIGINT) or call(*given))
        run(optimizer, 1)
    signal.signal(signal.SIGINT, usual)
    assert_same_weights(run(optimizer, [1]), run(torch.optim.AdamW(make_params()), 2))
    assert seen == [0, 1]


@pytest.mark.filterwarnings("error")
def test_a_name_pattern_that_matches_no_tensor_gets_a_warning():
    a, b, c = make_params([(2, 2)] * 3)
    groups = [{"params": [("layer", a)]}, {"params": [("embed", b)]}]
    optgen.torch.MuonAdamW(copy.deepcopy(groups), adamw_names=["embed"])
    with pytest.warns(UserWarning, match="'embd' in `adamw_names` .* did you mean `embed`") as caught:
        optimizer = optgen.torch.MuonAdamW(groups, adamw_names=["embd"])
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="'output' in `adamw_names`"):
        optimizer.add_param_group({"params": [("head", c)], "adamw_names": ["output"]})


@pytest.mark.parametrize("form", ["state dict", "pickle", "distributed"])
@pytest.mark.parametrize("name", released_runs.RUNS)
def test_what_release_0_1_0_saved_goes_on_as_it_did_there(tmp_path, name, form):
    record, (*_, steps, is_evaluating) = torch.load(released_runs.TORCH_FILES / f"{name}.pt"), released_runs.RUNS[name]
    model, optimizer = released_runs.make(name, record["weights"], is_torch=True)
    if form == "pickle":
        optimizer = pickle.loads((released_runs.TORCH_FILES / f"{name}.pickle").read_bytes())
    elif form == "state dict":
        optimizer.load_state_dict(record["state_dict"])
    else:
        dcp.save(record["by_name"], checkpoint_id=tmp_path)
        if is_evaluating:
            get_optimizer_state_dict(model, optimizer)
            optimizer.eval()
        load_distributed(model, optimizer, tmp_path)
    optimizer.train()
    torch.testing.assert_close(released_runs.advance(optimizer, range(steps, steps + 2)), record["later"])


@pytest.mark.parametrize("rule", ["sgd", "adamw", "prodigy"])
def test_a_steady_step_passes_the_quick_check(rule, monkeypatch):
    params = [torch.nn.Parameter(torch.ones(3)) for _ in range(4)]
    for param in params:
        param.grad = torch.ones(3)
    optimizer = optgen.torch.load(rule)(params)
    for _ in range(3):
        optimizer.step()
    monkeypatch.setattr(Memory, "arrays", lambda _: pytest.fail("the step looked at each array by itself"))
    before = params[0].detach().clone()
    optimizer.step()
    assert not torch.equal(params[0], before)
