"""Graphs, streams and loss scaling on a CUDA device, against torch's float64 result on the CPU."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import optgen
from optgen.runtime.native.runner import NativeBackend
from optgen.torch import AdamW
from optgen.torch.distributed import wrapped_shard
from tests.support.torch_steps import give_gradients, make_params, params_of, random, run, through_a_file

pytestmark = pytest.mark.gpu


def gpu_params():
    return make_params(dtype=torch.float32, device="cuda")


def assert_follows(mine, oracle):
    checks = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False, "check_device": False}
    torch.testing.assert_close(params_of(mine), params_of(oracle), **checks)


def fill_gradients(params, step):
    """In place, as a graph needs."""
    twins = make_params()
    give_gradients(twins, step)
    for param, twin in zip(params, twins, strict=True):
        param.grad.copy_(twin.grad)


def capture(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph


@contextlib.contextmanager
def without_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_replay_reads_tensor_hypers_and_counts_its_steps():
    lr, decay = torch.tensor(0.1, device="cuda"), torch.tensor(0.5, device="cuda")
    mine = run(AdamW(gpu_params(), lr, weight_decay=decay, capturable=True), 1)
    oracle = run(torch.optim.AdamW(make_params(), 0.1, weight_decay=0.5), 1)
    graph = capture(mine)
    assert_follows(mine, oracle)
    for step in range(1, 4):
        lr.fill_(0.1 / step)
        decay.fill_(0.1 * step)
        fill_gradients(params_of(mine), step)
        graph.replay()
        oracle.param_groups[0].update(lr=0.1 / step, weight_decay=0.1 * step)
        run(oracle, [step])
    assert_follows(run(mine, [4]), run(oracle, [4]))
    assert [state["step"] for state in mine.state_dict()["state"].values()] == [5] * 4


def test_a_replay_reports_the_norm_and_skips_a_tensor_that_had_no_gradient():
    mine = run(AdamW(gpu_params(), max_grad_norm=1.0), 1)
    absent, *others = params_of(mine)
    absent.grad, before = None, absent.detach().clone()
    graph = capture(mine)
    for param in others:
        param.grad.fill_(2)
    graph.replay()
    assert mine.grad_norm.item() == pytest.approx(2 * sum(param.numel() for param in others) ** 0.5)
    assert torch.equal(absent, before)
    assert [state["step"].item() for state in mine.state.values()] == [1, 2, 2, 2]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_schedule_is_refused_in_a_graph():
    optimizer = run(AdamW(gpu_params(), lr=lambda calls: 0.1), 1)
    with pytest.raises(optgen.UsageError, match="freeze"):
        capture(optimizer)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_rate_on_the_host_is_refused_in_a_graph():
    optimizer = run(AdamW(gpu_params(), lr=torch.tensor(0.1)), 1)
    with pytest.raises(optgen.UsageError, match="`lr` is an array that the host reads, so it would freeze"):
        capture(optimizer)


def test_a_rate_stays_live_after_loading_a_checkpoint_on_the_host():
    lr, oracle = torch.tensor(1.0, device="cuda"), run(torch.optim.AdamW(make_params(), torch.tensor(0.125)), 1)
    mine = AdamW([torch.nn.Parameter(param.detach().float().cuda()) for param in params_of(oracle)], lr)
    mine.load_state_dict(through_a_file(oracle.state_dict()))
    graph = capture(run(mine, [1]))
    run(oracle, [1]).param_groups[0]["lr"] = 0.5
    lr.fill_(0.5)
    fill_gradients(params_of(mine), 2)
    graph.replay()
    assert_follows(mine, run(oracle, [2]))


def test_a_capture_keeps_no_gradients():
    optimizer = run(AdamW(gpu_params(), max_grad_norm=1.0), 2)
    capture(optimizer)
    memory = weakref.ref(params_of(optimizer)[0].grad.untyped_storage())
    optimizer.zero_grad()
    assert memory() is None


def test_a_replay_follows_state_that_a_step_has_seen_move():
    mine = run(AdamW(gpu_params(), lr=0.1), 1)
    graph = capture(mine)
    for entry in mine.state.values():
        for value in entry.values():
            value.data = value.data.cpu().cuda()
    fill_gradients(params_of(mine), 1)
    mine.step()
    fill_gradients(params_of(mine), 2)
    graph.replay()
    assert_follows(mine, run(torch.optim.AdamW(make_params(), lr=0.1), 3))


def test_offloaded_state_frees_the_device_and_comes_back():
    mine = run(AdamW(gpu_params(), lr=0.1), 2)
    memory = weakref.ref(mine.state[params_of(mine)[0]]["exp_avg"].untyped_storage())
    for entry in mine.state.values():
        entry.update({name: value.cpu() for name, value in entry.items()})
    gc.collect()
    assert memory() is None
    assert not mine.state_dict()["state"][0]["exp_avg"].is_cuda
    assert_follows(run(mine, [2]), run(torch.optim.AdamW(make_params(), lr=0.1), 3))


def test_scratch_is_not_reused_while_a_side_stream_has_launches_pending(monkeypatch):
    blocks, scratch = [], NativeBackend.scratch
    monkeypatch.setattr(NativeBackend, "scratch", lambda *given: blocks.append(scratch(*given)) or blocks[-1])
    optimizer = run(AdamW(gpu_params()), 1)
    address, size = blocks[0].data_ptr(), blocks.pop().numel()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(4_000_000_000)
        optimizer.step()
        finished = torch.cuda.current_stream().record_event()
    kept = params_of(optimizer), dict(optimizer.state)
    del optimizer
    gc.collect()
    others = [torch.empty(size, dtype=torch.float64, device="cuda") for _ in range(50)]
    if finished.query():
        pytest.skip("the launches had already finished")
    assert not any(other.data_ptr() <= address < other.data_ptr() + other.nbytes for other in others)
    torch.cuda.synchronize()
    assert all(entry["step"] == 2 for entry in kept[1].values())


def test_a_step_with_a_tensor_rate_and_clipping_does_not_sync():
    optimizer = run(AdamW(gpu_params(), torch.tensor(0.1, device="cuda"), max_grad_norm=1.0, skip_nonfinite=True), 1)
    with without_syncs():
        optimizer.step()
    assert optimizer.updated.item()


def test_the_step_runs_on_the_current_stream():
    mine = run(AdamW(gpu_params(), lr=0.1), 1)
    fresh = gpu_params()
    give_gradients(fresh, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a step on another stream would overtake the copies
        for param, twin in zip(params_of(mine), fresh, strict=True):
            param.grad.copy_(twin.grad)
        mine.step()
    torch.cuda.synchronize()
    assert_follows(mine, run(torch.optim.AdamW(make_params(), lr=0.1), 2))


@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_skips_an_overflow_without_a_sync(unscales):
    mine, scaler = AdamW(gpu_params(), lr=0.1, eps=1.0, fused=True), torch.amp.GradScaler(init_scale=64)
    for index, step in enumerate((None, 0, None, 1)):
        give_gradients(params_of(mine), step or 0)
        for param in params_of(mine):
            param.grad = scaler.scale(param.grad)
        if step is None:
            params_of(mine)[1].grad[0] = torch.inf
        if unscales:
            scaler.unscale_(mine)
        with without_syncs() if index else contextlib.nullcontext():
            scaler.step(mine)
        scaler.update()
        assert mine.updated.item() is (step is not None)
    assert_follows(mine, run(torch.optim.AdamW(make_params(), lr=0.1, eps=1.0), 2))


def test_grad_scaler_does_not_sync_with_two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    params = [*gpu_params()[:2], *make_params(dtype=torch.float32, device="cuda:1")[2:]]
    mine, scaler = AdamW(params, lr=0.1, eps=1.0, fused=True), torch.amp.GradScaler(init_scale=64)
    for step in range(2):
        give_gradients(params, step)
        for param in params:
            param.grad = scaler.scale(param.grad)
        with without_syncs() if step else contextlib.nullcontext():
            scaler.step(mine)
        scaler.update()
    assert_follows(mine, run(torch.optim.AdamW(make_params(), lr=0.1, eps=1.0), 2))


def test_state_with_a_first_value_stops_syncing_once_it_has_started():
    optimizer = run(optgen.torch.SGD(gpu_params(), momentum=0.9, skip_nonfinite=True), 2)
    with without_syncs():
        optimizer.step()
    assert optimizer.updated.item()


@pytest.mark.parametrize(("name", "settings"), [("AdamW", {"max_grad_norm": 0.5, "eps": 0.1}), ("Muon", {})])
def test_shards_offloaded_to_the_host_travel_through_the_device(name, settings):
    """As under fully_shard with CPU offload, where NCCL takes CUDA tensors only. The other rank's shard is empty."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.tensor import Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def all_reduce(tensor, *_):
        carried.append(tensor.device.type)

    def all_to_all(target, source, *_):
        carried.extend([target.device.type, source.device.type])
        target.copy_(source)

    carried = []
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cuda", (2,))
        plain = getattr(optgen.torch, name)(make_params([(1, 6)]), **settings)
        model = torch.nn.ParameterList([wrapped_shard(random((1, 6), 0), mesh, [Shard(0)], (1, 6), (6, 1))])
        sharded = getattr(optgen.torch, name)(model.parameters(), **settings)
        with mock.patch.multiple(dist, all_reduce=all_reduce, all_to_all_single=all_to_all):
            get_optimizer_state_dict(model, sharded)
            assert not carried
            for step in range(2):
                (twin,) = params_of(run(plain, [step]))
                model[0].grad = wrapped_shard(twin.grad, mesh, [Shard(0)], (1, 6), (6, 1))
                sharded.step()
        assert set(carried) == {"cuda"}
        torch.testing.assert_close(model[0].to_local(), twin)
        for key, value in sharded.state[model[0]].items():
            torch.testing.assert_close(getattr(value, "_local_tensor", value), plain.state[twin][key])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"foreach": False}])
def test_checkpoints_cross_with_each_of_torchs_implementations(flags):
    optimizer = run(AdamW(gpu_params(), lr=0.1, **flags), 1)
    for step, cls in ((1, torch.optim.AdamW), (2, AdamW)):
        saved, optimizer = through_a_file(optimizer.state_dict()), cls(params_of(optimizer), **flags)
        optimizer.load_state_dict(saved)
        run(optimizer, [step])
    assert_follows(optimizer, run(torch.optim.AdamW(make_params(), lr=0.1), 3))


def test_parameters_on_two_devices_step_unless_a_value_spans_them():
    def params():
        return [*gpu_params()[:2], *make_params(dtype=torch.float32)[2:]]

    assert_follows(run(AdamW(params(), lr=0.1), 2), run(torch.optim.AdamW(make_params(), lr=0.1), 2))
    with pytest.raises(optgen.Error, match="cuda:0 and cpu"):
        run(AdamW(params(), max_grad_norm=1.0), 1)


def test_state_follows_a_model_that_moves_to_the_device():
    model = torch.nn.ParameterList(make_params(dtype=torch.float32))
    mine = run(AdamW(model.parameters(), lr=0.1), 1)
    model.cuda()
    assert_follows(run(mine, [1]), run(torch.optim.AdamW(make_params(), lr=0.1), 2))


@pytest.mark.whole_gpu
def test_three_billion_parameters():
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of free GPU memory")
    pattern = random((64,), 0, torch.float32, "cuda")
    params = [torch.nn.Parameter(torch.ones(rows, 64, device="cuda")) for rows in (2**25 + 1, 2**24)]
    small = torch.nn.Parameter(torch.ones(64, device="cuda"))
    for param in (*params, small):
        param.grad = pattern.expand_as(param).contiguous()
    for optimizer in (AdamW(params, lr=0.1), torch.optim.AdamW([small], lr=0.1, foreach=False)):
        for _ in range(3):
            optimizer.step()
    for param in params:
        torch.testing.assert_close(list(param.detach().aminmax(dim=0)), [small.detach()] * 2)
