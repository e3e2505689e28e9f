"""Graphs, streams and loss scaling on a CUDA device, against torch's float64 result on the CPU."""

import contextlib

import pytest
import torch

import optgen
from optgen.torch import AdamW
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
