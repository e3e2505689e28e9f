"""Real processes over gloo. One set of four runs every scenario, in worlds of two, three and four ranks."""

import contextlib
import datetime
import functools
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optgen
from optgen.runtime.native.owners import Owners
from optgen.torch import AdamW, buckets
from optgen.torch.classes import spec_class
from optgen.torch.saved_state import as_used
from tests.support.rules import spec_of
from tests.support.staged_rules import CLIPPED_BETWEEN, PRECONDITIONED, ROTATED_ADAM
from tests.support.torch_steps import make_params, params_of, random, through_a_file

SCENARIOS = {}  # by name: the size of the world, and a function of a folder that all ranks share
# On three ranks the shards are uneven, and the last one of the second and third tensor is empty.
SHAPES = ((7, 64), (2, 32), (4,), (7, 64), (5, 2, 32))
MATRICES = ((7, 5), (7, 5), (2, 6), (7, 5), (7, 5))
BLOCKS = {"block_size": 4, "preconditioning_compute_steps": 1, "matrix_eps": 1e-3, "pre_conditioner_type": "left"}
RULES = {  # the class, its settings, the parameters' dtype and shapes, and the tolerance
    "clipped_adamw": ("AdamW", {"max_grad_norm": 0.5, "eps": 0.1}, torch.float64, SHAPES, 1e-13),
    "lamb": ("Lamb", {}, torch.float64, SHAPES, 1e-13),
    "adafactor": ("Adafactor", {}, torch.float64, SHAPES, 1e-13),
    "convolutions": ("Adafactor", {}, torch.float64, ((2, 4, 3, 3), (6, 4, 3, 3), (2, 5, 3, 3), (3, 1, 3, 3)), 1e-13),
    "prodigy": ("Prodigy", {"d0": 0.01}, torch.float64, SHAPES, 1e-13),
    "muon": ("Muon", {}, torch.float64, MATRICES, 1e-13),
    "preconditioned": (PRECONDITIONED, {}, torch.float64, (*MATRICES, (4,), (2, 4, 3)), 1e-10),
    "blocks": ("Shampoo", BLOCKS, torch.float64, ((10, 4), (10, 4)), 1e-10),
    "low_rank_int8": ("Apollo", {"state_dtype": "int8", "rank": 2}, torch.float32, ((7, 64), (7, 64)), 1e-6),
    "sgld": ("Sgld", {"seed": 5}, torch.float64, SHAPES, 0),
    "bfloat16": ("AdamW", {"lr": 0.01}, torch.bfloat16, SHAPES, 0),
    "int8": ("AdamW", {"state_dtype": "int8", "master_weights": True}, torch.bfloat16, SHAPES, 0),
}


def scenario(size, *cases):
    def register(function):
        for case in cases or [None]:
            name = f"{function.__name__}[{case}]" if case else function.__name__
            SCENARIOS[name] = size, functools.partial(function, rule=case) if case else function
        return function

    return register


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def build(rule, place=None):
    name, settings, dtype, shapes, _ = RULES[rule]
    params = make_params(shapes, dtype)
    model = nn.ParameterList(params if place is None else [nn.Parameter(place(param.detach())) for param in params])
    kind = spec_class(spec_of(name)) if name is PRECONDITIONED else getattr(optgen.torch, name)
    return model, kind(model.parameters(), **settings)


def by_rows():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)


def run(optimizer, steps):
    for step in steps:
        for index, param in enumerate(params_of(optimizer)):
            grad = random(param.shape, 100 * step + index + 50, param.dtype) + 1
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
            param.grad = grad
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def assert_same(sharded, plain, tolerance, state=True):
    def contents(optimizer):
        saved = optimizer.state_dict()["state"] if state else {}
        states = {key: as_used({name: whole(value) for name, value in each.items()}) for key, each in saved.items()}
        return [whole(param) for param in params_of(optimizer)], states

    torch.testing.assert_close(contents(sharded), contents(plain), rtol=tolerance, atol=tolerance)


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def fit(model, optimizer, steps, ranks):
    """On the mean loss of these ranks' batches."""
    for step in steps:
        batch = torch.cat([random((4, 6), 10 * step + rank, params_of(optimizer)[0].dtype) for rank in ranks])
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
    return optimizer


@scenario(2)
def ddp_replicas_stay_identical_also_after_a_resume(folder):
    model = nn.parallel.DistributedDataParallel(network(torch.bfloat16), gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank())
    before = fit(model, AdamW(model.parameters(), lr=0.01), range(3), [dist.get_rank()])
    after = AdamW(model.parameters())
    after.load_state_dict(through_a_file(before.state_dict()))
    fit(model, after, range(3, 6), [dist.get_rank()])
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    replicas = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(replicas, mine)
    assert torch.equal(*replicas)
    assert not torch.equal(mine, nn.utils.parameters_to_vector(network(torch.bfloat16).parameters()))


@scenario(2, "lamb", "bfloat16", "int8")
def zero_equals_one_optimizer_also_after_a_resume(folder, rule):
    name, settings, dtype, shapes, _ = RULES[rule]

    def make(params):
        # A group of one tensor is empty on the other rank.
        groups = [{"params": params[:1]}, {"params": params[1:]}]
        return ZeroRedundancyOptimizer(groups, getattr(optgen.torch, name), **settings)

    before = run(make(make_params(shapes, dtype)), range(2))
    for rank in range(2):
        before.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = through_a_file(before.state_dict())
    after = make(params_of(before))
    after.load_state_dict(saved)
    assert_same(run(after, range(2, 4)), run(build(rule)[1], range(4)), 0, state=False)


@scenario(2, "clipped_adamw", "prodigy")
def zero_refuses_a_value_for_the_whole_model(folder, rule):
    name, settings, *_ = RULES[rule]
    optimizer = ZeroRedundancyOptimizer(make_params(), getattr(optgen.torch, name), **settings)
    with pytest.raises(optgen.Error, match="ZeroRedundancyOptimizer gives each rank only some"):
        run(optimizer, [0])
    torch.testing.assert_close(params_of(optimizer), make_params(), rtol=0, atol=0)


@scenario(2)
def the_first_fsdp_takes_elementwise_rules_only(folder):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    fit(model, AdamW(model.parameters()), range(2), [dist.get_rank()])
    plain = network()
    fit(plain, torch.optim.AdamW(plain.parameters()), range(2), range(2))
    with torch.no_grad():
        torch.testing.assert_close(model(random((3, 6), 0)), plain(random((3, 6), 0)), rtol=1e-12, atol=1e-12)
    for refused in (AdamW(model.parameters(), max_grad_norm=1.0), optgen.torch.Lamb(model.parameters())):
        with pytest.raises(optgen.Error, match="use fully_shard"):
            fit(model, refused, [0], [0])


def save(model, optimizer, folder):
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    saved = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"])


@scenario(2, *RULES)
def checkpoint_is_saved_on_two_ranks(folder, rule):
    model, optimizer = build(rule, by_rows())
    save(model, run(optimizer, range(3)), folder / rule)
    assert_same(optimizer, run(build(rule)[1], range(3)), RULES[rule][-1])


@scenario(3, *RULES)
def checkpoint_resumes_on_three_ranks(folder, rule):
    model, optimizer = build(rule, by_rows())
    load(model, optimizer, folder / rule)
    assert_same(run(optimizer, range(3, 5)), run(build(rule)[1], range(5)), RULES[rule][-1])


@scenario(3, *RULES)
def sharded_equals_unsharded(folder, rule):
    sharded, plain = (run(build(rule, place)[1], range(4)) for place in (by_rows(), None))
    assert_same(sharded, plain, RULES[rule][-1])
    torch.testing.assert_close(dict(sharded.reports), dict(plain.reports), rtol=1e-13, atol=0)
    torch.testing.assert_close(dict(sharded.model_state), dict(plain.model_state), rtol=1e-12, atol=0)


@scenario(2, "clipped_adamw", "adafactor", "int8")
def shards_and_their_state_can_move(folder, rule):
    optimizer = build(rule, by_rows())[1]
    for step in range(4):
        for param, entry in run(optimizer, [step]).state.items():
            if step % 2:
                entry.update({name: value.clone() for name, value in entry.items()})
                continue
            for value in (param, *entry.values()):
                local = getattr(value, "_local_tensor", value)
                old, local.data = local.data, local.data.clone()
                old.zero_()
    assert_same(optimizer, run(build(rule)[1], range(4)), RULES[rule][-1])


@scenario(3)
def distributed_checkpoints_cross_with_torchs_class(folder):
    def make(cls):
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (3,)))
        return model, cls(model.parameters(), lr=0.01)

    plain = network()
    oracle = fit(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), range(4), range(3))
    for number, (first, second) in enumerate([(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)]):
        model, optimizer = make(first)
        save(model, fit(model, optimizer, range(2), [dist.get_rank()]), folder / f"cross{number}")
        model, optimizer = make(second)
        load(model, optimizer, folder / f"cross{number}")
        assert_same(fit(model, optimizer, range(2, 4), [dist.get_rank()]), oracle, 1e-12, state=False)


@scenario(3, "adafactor", "prodigy", "int8")
def a_full_state_dict_is_sharded_on_loading(folder, rule):
    options = StateDictOptions(full_state_dict=True)
    model, plain = build(rule)
    weights, state = get_state_dict(model, run(plain, range(2)), options=options)
    model, sharded = build(rule, by_rows())
    set_state_dict(model, sharded, model_state_dict=weights, optim_state_dict=through_a_file(state), options=options)
    assert_same(run(sharded, [2]), run(plain, [2]), RULES[rule][-1])


@scenario(3, "clipped_adamw", "adafactor")
def fully_shard_trains_as_one_process_does_from_a_rate_of_zero(folder, rule):
    def train(model, ranks):
        optimizer = getattr(optgen.torch, RULES[rule][0])(model.parameters(), lr=0.0, **RULES[rule][1])
        fit(model, optimizer, [0], ranks).param_groups[0]["lr"] = 0.01
        return fit(model, optimizer, range(1, 4), ranks)

    model, mesh = network(), init_device_mesh("cpu", (3,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    assert_same(train(model, [dist.get_rank()]), train(network(), range(3)), 1e-12)


@scenario(3, "lamb", "sgld", "muon")
def fully_shard_in_backward_has_the_bits_of_the_ordinary_step(folder, rule):
    def train(in_backward):
        model, mesh = network(), init_device_mesh("cpu", (3,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        params = [param for param in model.parameters() if rule != "muon" or param.ndim == 2]
        optimizer = getattr(optgen.torch, RULES[rule][0])(params, in_backward=in_backward, **RULES[rule][1])
        with optimizer.accumulating():
            model(random((4, 6), dist.get_rank())).sum().backward()
        model(random((4, 6), 5 + dist.get_rank())).sum().backward()
        assert all((param.grad is None) == in_backward for param in params)
        optimizer.step()
        return fit(model, optimizer, range(3), [dist.get_rank()])

    with mock.patch.object(buckets, "BUCKET_BYTES", 200):
        assert_same(train(True), train(False), 0)


@scenario(2)
def ddp_in_backward_is_refused_before_any_change(folder):
    plain = network()
    optimizer = AdamW(plain.parameters(), in_backward=True)
    with pytest.raises(optgen.Error, match="before DDP"):
        fit(nn.parallel.DistributedDataParallel(plain), optimizer, [0], [dist.get_rank()])
    torch.testing.assert_close(plain.state_dict(), network().state_dict(), rtol=0, atol=0)


@scenario(3)
def a_rank_with_only_empty_shards_takes_part(folder):
    def train(place):
        optimizer = AdamW([nn.Parameter(place(random((2, 3), 0)))], lr=0.0, max_grad_norm=0.5, eps=0.1)
        run(optimizer, [0]).param_groups[0]["lr"] = 0.1
        return run(optimizer, [1])

    assert_same(train(by_rows()), train(lambda tensor: tensor), 1e-13)


@scenario(3, "clipped_adamw", "lamb")
def one_all_reduce_serves_all_tensors(folder, rule):
    optimizer = run(build(rule, by_rows())[1], [0])
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        run(optimizer, [1])
    assert all_reduce.call_count == 1


@scenario(3)
def extremes_are_exact_and_a_nan_on_any_rank_wins(folder):
    path = folder / f"extremes{dist.get_rank()}.opt"
    path.write_text("optimizer extremes:\n  high, low = amax(grad), amin(grad)\n  param = high if param > 0 else low\n")
    grads = [[-3, -1, -2], [0.5, -torch.inf, 2], *([torch.nan if i == at else i for i in range(3)] for at in range(3))]
    grads, place = torch.tensor(grads, dtype=torch.float64)[..., None].repeat(1, 1, 2), by_rows()
    params = [nn.Parameter(place(torch.tensor([[1, -1]] * 3, dtype=torch.float64))) for _ in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = place(grad)
    optgen.torch.load(path)(params).step()
    expected = [torch.stack([grad.max(), grad.min()]).expand(3, 2) for grad in grads]
    torch.testing.assert_close(list(map(whole, params)), expected, rtol=0, atol=0, equal_nan=True)


@scenario(3)
def weights_that_a_forward_pass_left_gathered_follow_eval_and_train(folder):
    def outputs(model, ranks):
        optimizer = fit(model, AdamW(model.parameters(), lr=0.1, ema_decay=0.5), range(2), ranks)
        with torch.no_grad():
            return [(swap(), model(random((3, 6), 0)))[1] for swap in (optimizer.train, optimizer.eval) * 2]

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (3,)))
    torch.testing.assert_close(outputs(model, [dist.get_rank()]), outputs(network(), range(3)), rtol=1e-12, atol=1e-12)


@scenario(3)
def a_checkpoint_saved_during_evaluation_needs_its_training_weights(folder):
    def make():
        model = nn.ParameterList(nn.Parameter(by_rows()(param.detach())) for param in make_params(SHAPES))
        return model, optgen.torch.ScheduleFreeAdamW(model.parameters(), backend="cpu")

    model, before = make()
    run(before, range(3)).eval()
    save(model, before, folder / "evaluating")
    before.train()
    model, after = make()
    with pytest.raises(optgen.CheckpointError, match=r"saved after eval\(\)"):
        load(model, after, folder / "evaluating")
    after.eval()
    load(model, after, folder / "evaluating")
    after.train()
    assert_same(run(after, [3]), run(before, [3]), 0)


@scenario(3)
def each_matrix_is_orthogonalized_on_one_rank(folder):
    optimizer = run(build("muon", by_rows())[1], [0])
    with mock.patch.object(Owners, "scatter", autospec=True, side_effect=Owners.scatter) as scatter:
        run(optimizer, [1])
    counts = [None] * 3
    dist.all_gather_object(counts, sum(len(call.args[1]) for call in scatter.call_args_list))
    assert sorted(counts) == [1, 2, 2]


@scenario(3)
def each_preconditioner_lives_on_one_rank(folder):
    model, optimizer = build("preconditioned", by_rows())
    run(optimizer, range(2))
    sizes = [None] * 3
    dist.all_gather_object(sizes, [optimizer.state[param]["L"].numel() for param in list(model)[:5]])
    assert sizes == [[49, 0, 0, 0, 49], [0, 49, 4, 0, 0], [0, 0, 0, 49, 0]]


@scenario(3, "on_its_owner", "everywhere", "everywhere_and_saved")
def a_preconditioner_can_be_set_before_the_first_step(folder, rule):
    states = "state L = zeros(rows, rows)\nstate Q = qr(grad @ transpose(grad) + eye(rows))[0]"
    kind = spec_class(spec_of(f"{states}\nL += Q\nparam -= L @ grad"))

    def stepped(place):
        params = [nn.Parameter(place(param.detach())) for param in make_params(MATRICES[:2], torch.float64)]
        optimizer = kind(params)
        if dist.get_rank() == 0 or rule != "on_its_owner" or not isinstance(params[0], DTensor):
            optimizer.state[params[0]]["Q"] = random((7, 7), 0, torch.float64)
        if rule == "everywhere_and_saved":
            optimizer.state_dict()
        return run(optimizer, range(2))

    assert_same(stepped(by_rows()), stepped(lambda tensor: tensor), 1e-12)


STACKS = ((5, 4, 6), (2, 7, 3), (5, 4, 6), (7, 5))
OWN_SHAPES = """
    state size = 0 per matrix
    R, C = sum(grad, per=row), sum(grad, per=column)
    size += norm(grad, per=matrix) + amax(R, per=matrix)
    report total = sum(norm(grad) ** 2, per=model) + mean(C, per=model) + sum(1, per=model)
    param -= grad / size + norm(R) / total + mean(C) / sum(size)
"""
ACROSS_THE_STACK = "A = grad @ transpose(grad)\nparam -= (A / norm(A)) @ grad"


def assert_sharding_changes_nothing(make, mesh, layout):
    def stepped(place):
        params = [nn.Parameter(place(param.detach())) for param in make_params(STACKS, torch.float64)]
        return run(make(params), range(2))

    sharded = stepped(
        lambda t: distribute_tensor(t, mesh, [Shard(axis % t.ndim) for axis in layout], src_data_rank=None)
    )
    plain = stepped(lambda t: t)
    assert_same(sharded, plain, 1e-12)
    torch.testing.assert_close(dict(sharded.reports), dict(plain.reports), rtol=1e-13, atol=0)


@scenario(3)
def stacks_and_coarse_values_are_split_along_any_axis(folder):
    mesh = init_device_mesh("cpu", (3,))
    normuon = functools.partial(optgen.torch.NorMuon, stacked=True, ns_steps=2)
    for make in (spec_class(spec_of(OWN_SHAPES)), spec_class(spec_of(ACROSS_THE_STACK)), normuon):
        for axis in (0, -2, -1):
            assert_sharding_changes_nothing(make, mesh, [axis])


@scenario(3)
def shards_pass_between_stages_of_products(folder):
    mesh = init_device_mesh("cpu", (3,))
    for body in (ROTATED_ADAM, CLIPPED_BETWEEN, PRECONDITIONED):
        for axis in (0, -1):
            assert_sharding_changes_nothing(spec_class(spec_of(body)), mesh, [axis])


@scenario(4)
def experts_stay_on_their_ranks(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    (stack,) = make_params([(5, 4, 6)], torch.float64)
    plain = run(optgen.torch.Muon([nn.Parameter(stack.detach().clone())], stacked=True), range(2))
    for layout, exchanges in (([Shard(0), Replicate()], False), ([Shard(0), Shard(2)], True)):
        param = nn.Parameter(distribute_tensor(stack.detach().clone(), mesh, layout, src_data_rank=None))
        with mock.patch.object(Owners, "gather", autospec=True, side_effect=Owners.gather) as gather:
            assert_same(run(optgen.torch.Muon([param], stacked=True), range(2)), plain, 1e-13)
        assert gather.called == exchanges


@scenario(3)
def partial_gradients_are_summed_and_plain_tensors_count_once(folder):
    mesh = init_device_mesh("cpu", (3,))
    plain = AdamW(make_params([(4, 2), (3,), (5,)]), max_grad_norm=0.5, eps=0.1)
    a, b, c = (param.detach().clone() for param in params_of(plain))
    params = [nn.Parameter(x) for x in (by_rows()(a), distribute_tensor(b, mesh, [Replicate()]), c)]
    for param in params_of(plain):
        param.grad = torch.full_like(param, 3)
    params[0].grad, params[2].grad = torch.full_like(params[0], 3), torch.full_like(c, 3)
    params[1].grad = DTensor.from_local(torch.ones_like(b), mesh, [Partial()])
    mixed, version = AdamW(params, max_grad_norm=0.5, eps=0.1), params[0]._version
    for optimizer in (mixed, plain):
        optimizer.step()
    assert params[0]._version > version
    assert_same(mixed, plain, 1e-13)


@scenario(4, "clipped_adamw", "adafactor", "sgld", "muon")
def meshes_of_two_axes(folder, rule):
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [lambda t: [Replicate(), Shard(0)], lambda t: [Shard(t.ndim - 1), Replicate()]]
    if rule != "muon":
        layouts.append(lambda t: [Shard(0), Shard(t.ndim - 1)])
    for layout in layouts:
        sharded = build(rule, lambda t, layout=layout: distribute_tensor(t, mesh, layout(t), src_data_rank=None))[1]
        assert_same(run(sharded, range(3)), run(build(rule)[1], range(3)), RULES[rule][-1])


@scenario(4, "clipped_adamw", "sgld")
def fully_shard_over_tensor_parallelism(folder, rule):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    pair = [
        fit(each, getattr(optgen.torch, RULES[rule][0])(each.parameters(), **RULES[rule][1]), range(3), ranks)
        for each, ranks in ((model, [mesh["data"].get_local_rank()]), (network(), range(2)))
    ]
    assert_same(*pair, 1e-12)


@scenario(4)
def int8_state_has_the_true_shape_on_uneven_shards(folder):
    param = nn.Parameter(by_rows()(torch.ones(1601, 1280, dtype=torch.bfloat16)))
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], **RULES["int8"][1])
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    assert (state["exp_avg"].shape, state["exp_avg"].dtype) == ((1601, 1280), torch.int8)
    assert whole(state["exp_avg.scale"]).shape == (1601, 40)


def work(rank, folder, names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for size in range(max(rank + 1, 2), 5):
        store = dist.FileStore(str(folder / f"store{size}"), size)
        store.set(f"ready{rank}", "")
        store.wait([f"ready{other}" for other in range(size)], datetime.timedelta(minutes=10))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(minutes=1))
        for name in (name for name in names if SCENARIOS[name][0] == size):
            try:
                SCENARIOS[name][1](folder)
                outcome = "passed"
            except (Exception, pytest.fail.Exception):
                outcome = traceback.format_exc()
            (folder / f"{name}.{rank}").write_text(outcome)
            dist.barrier()
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    chosen = {item.callspec.params["name"] for item in request.session.items if item.path == Path(__file__)}
    chosen |= {name.replace("resumes_on_three", "is_saved_on_two") for name in chosen}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": str(root), "GLOO_SOCKET_IFNAME": loopback}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(4):
            command = [sys.executable, __file__, str(rank), folder, *(name for name in SCENARIOS if name in chosen)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        for process in processes:
            if process.wait(600):
                break
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    for rank in range(SCENARIOS[name][0]):
        path = results / f"{name}.{rank}"
        outcome = path.read_text() if path.exists() else "the process ended before this scenario did"
        if outcome != "passed":
            pytest.fail(f"rank {rank}: {outcome}", pytrace=False)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
