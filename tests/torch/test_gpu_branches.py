"""Rules with costly branches on a CUDA device, against the same rule on the CPU."""

import pytest
import torch

import optgen
from optgen.torch.classes import spec_class
from tests.support.rules import spec_of
from tests.support.staged_rules import DRIFTING, PRECONDITIONED
from tests.support.torch_steps import make_params, params_of, random, through_a_file
from tests.torch.test_gpu import capture, without_syncs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]

SHAPES = [(5, 7), (5, 7), (2, 6, 3)]
PERIODIC = "state P = eye(rows)\nif step % 3 == 0:\n    P = grad @ transpose(grad)\nparam -= 0.1 * P @ grad"
STARTED = "state P = eye(rows)\nP = 0.5 * P + grad @ transpose(grad)\nparam -= 0.1 * P @ grad"


def pair_of(body, **settings):
    kind = spec_class(spec_of(body))
    return [kind(make_params(SHAPES, torch.float64, device), **settings) for device in ("cuda", "cpu")]


def give(optimizers, step):
    """In place, as a graph needs."""
    for optimizer in optimizers:
        for place, param in enumerate(params_of(optimizer)):
            param.grad = torch.empty_like(param) if param.grad is None else param.grad
            param.grad.copy_(random(param.shape, 10 * step + place, param.dtype))


def run(optimizers, steps):
    for step in steps:
        give(optimizers, step)
        for optimizer in optimizers:
            optimizer.step()


def assert_alike(mine, oracle):
    torch.testing.assert_close(params_of(mine), params_of(oracle), rtol=1e-8, atol=1e-8, check_device=False)


@pytest.mark.parametrize("body", [PRECONDITIONED, DRIFTING], ids=["periodic", "drifting"])
def test_it_follows_the_cpu(body):
    run(pair := pair_of(body), range(5))
    assert_alike(*pair)


def test_a_steady_run_has_no_sync():
    mine, oracle = pair = pair_of(PERIODIC)
    run(pair, range(3))
    for step in range(3, 7):
        give(pair, step)
        oracle.step()
        with without_syncs():
            mine.step()
    assert_alike(*pair)


def test_counts_that_are_edited_loaded_or_left_by_a_skip_are_followed():
    run(pair := pair_of(PERIODIC), range(3))
    saved = [through_a_file(optimizer.state_dict()) for optimizer in pair]
    for optimizer in pair:
        optimizer.state[params_of(optimizer)[0]]["step"].fill_(5)
    run(pair, range(3, 5))
    for optimizer, state in zip(pair, saved, strict=True):
        optimizer.load_state_dict(state)
    run(pair, range(5, 7))
    for optimizer in pair:
        optimizer.step(update_signal=torch.zeros((), device=params_of(optimizer)[0].device))
    run(pair, range(7, 9))
    assert_alike(*pair)


def test_an_edit_that_leaves_no_mark_is_found_out():
    mine, _ = pair_of(PERIODIC)
    run([mine], range(3))
    mine.state[params_of(mine)[0]]["step"].data.fill_(5)
    mine.step()
    torch.cuda.synchronize()
    with pytest.raises(optgen.UsageError, match=r"through `\.data`"):
        mine.step()
    mine.step()


def test_a_graph_replays_a_rule_whose_steps_are_all_alike_after_the_first():
    mine, oracle = pair = pair_of(STARTED)
    run(pair, range(1))
    with pytest.raises(optgen.UsageError, match="take two"):
        capture(mine)
    run(pair, range(1, 2))
    graph = capture(mine)
    for step in range(2, 4):
        give(pair, step)
        graph.replay()
        oracle.step()
    run(pair, range(4, 6))
    assert_alike(*pair)


@pytest.mark.parametrize(
    ("body", "message"), [(PERIODIC, "other branches on other steps"), ("param -= qr(grad)[0] @ qr(grad)[1]", "`qr`")]
)
def test_a_graph_refuses_the_rest(body, message):
    run(pair := pair_of(body), range(2))
    with pytest.raises(optgen.UsageError, match=message):
        capture(pair[0])
    run(pair, range(2, 4))
    assert_alike(*pair)
