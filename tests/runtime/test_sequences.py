"""Runs in which something changes between steps, so that whatever the runtime remembers must not go stale."""

import numpy as np
import pytest
import torch

import optgen
from optgen import Rows
from optgen.plan import waves
from optgen.runtime.native.runner import NativeRunner
from tests.support.rules import NATIVE, contents, normal, rule

SGD, Adagrad = optgen.load("sgd"), optgen.load("tpu_adagrad")
ONE = np.ones(1)


def rows(ids, dtype="f4"):
    return Rows(np.array(ids, int), np.ones((len(ids), 1), dtype))


def test_a_first_batch_that_is_empty_still_starts_every_row():
    opt = Adagrad([torch.zeros(3, 1)], initial_accumulator=5)
    for ids in ([], [1]):
        opt.step([Rows(torch.tensor(ids, dtype=torch.long), torch.ones(len(ids), 1))])
    assert opt.state[0]["accumulators"].ravel().tolist() == [5, 6, 5]


def test_a_first_batch_of_narrow_values():
    opt = Adagrad([np.zeros((3, 1), "f4")], initial_accumulator=5, backend="cpu")
    opt.step([rows([1] * 2**20, "bfloat16")])
    assert opt.state[0]["accumulators"].ravel().tolist() == [5, 2**40, 5]


def test_state_that_is_first_reached_later_starts_then():
    opt = Adagrad([np.full((2, 1), 3, "f4")], ema_decay=0.5, backend="cpu")
    for _ in range(3):
        opt.step([rows([0])], ema_decay=None)
    opt.eval()
    assert opt.params[0][1] == 3
    opt.train()
    opt.step([rows([0])])
    assert opt.state[0]["param_ema"][1] == 3


def test_batches_of_similar_size_share_a_plan(monkeypatch):
    built = []
    build = NativeRunner.__init__
    monkeypatch.setattr(NativeRunner, "__init__", lambda *arguments: built.append(build(*arguments)))
    opt = SGD([np.zeros((2, 1), "f4"), np.zeros((2, 1), "f4")], lr=1, backend="cpu")
    for sizes in [(1020, 1030), (1030, 1020), (1020, 1020), (1030, 1030), (600, 1030)]:
        opt.step([rows([0] * size) for size in sizes])
    assert (len(built), opt.params[0][0], opt.params[1][0]) == (2, -4700, -5130)


def test_the_default_for_lazy_follows_the_hypers():
    opt = SGD([np.ones((2, 1), "f4")], lr=1, backend="cpu")
    opt.step([rows([0])])
    opt.step([rows([0])], weight_decay=0.5)
    assert opt.params[0].tolist() == [[-1], [0.5]]


@pytest.mark.parametrize("backend", NATIVE)
def test_sparse_values_may_be_the_table(backend):
    table = np.array([[1], [2]], "f4")
    SGD([table], lr=1, backend=backend).step([Rows(np.array([1, 0]), table)])
    assert table.tolist() == [[-1], [1]]


def test_a_tensor_that_sits_out_has_no_say_in_the_model_level():
    body = """
        if ndim == 2:
            state s = 0 per model
            s += mean(grad, per=model)
            if norm(grad, per=model) == 0:
                skip
        param += grad
    """
    opt = rule(body)([np.zeros((1, 1)), np.zeros(1)], backend="numpy")
    assert [bool(opt.step([grad, ONE])) for grad in (None, np.ones((1, 1)), None)] == [True] * 3
    assert (opt.model_state["s"], opt.params[1]) == (1, 3)


def test_the_model_counts_steps_that_do_not_read_its_count():
    body = """
        input loss per model
        state seen = 0 per model
        if loss is not none:
            seen = step + 0 * norm(grad / loss, per=model)
        param += grad
        evaluate seen / step
    """
    opt = rule(body)([np.zeros(1)], backend="numpy")
    for loss in (None, None, 1.0, None):
        opt.step([ONE], loss=loss)
    opt.eval()
    assert opt.params[0] == 3 / 4


def test_a_schedule_can_break_a_requirement():
    opt = SGD([np.zeros(1)], clipping_limits=(lambda count: count - 0.5, 1), backend="numpy")
    opt.step([ONE])
    opt.step([ONE])
    with pytest.raises(optgen.SpecError, match="lower limit is above"):
        opt.step([ONE])


def test_removed_state_starts_again_and_read_only_state_is_copied():
    opt = rule("state start = param\nstate n = 0\nn += 1\nparam = start + n")([np.zeros(1)], backend="cpu")
    opt.step([ONE])
    del opt.state[0]["start"]
    opt.step([ONE])
    opt.state[0]["n"] = frozen = np.broadcast_to(10.0, 1)
    opt.step([ONE])
    assert (opt.params[0], frozen) == (12, 10)


def test_loading_cannot_lose_the_training_weights():
    opt = SGD(normal(2), ema_decay=0.5, backend="numpy")
    opt.step(normal(2))
    saved, before = opt.state_dict(), contents(opt)
    opt.eval()
    with pytest.raises(optgen.CheckpointError, match=r"call train\(\)"):
        opt.load_state_dict(saved)
    opt.train()
    assert contents(opt) == before


def test_gradients_that_torch_has_not_computed():
    param = torch.ones(2)
    opt = SGD([param], lr=1, weight_decay=0.5)
    for _ in range(3):
        opt.step([torch.zeros(2)], weight_decay=0)
    opt.step([torch._efficientzerotensor(2)])
    opt.step([torch.tensor([2.0, 4.0])._neg_view()], weight_decay=0)
    assert param.tolist() == [2.5, 4.5]
    with pytest.raises(optgen.ArrayError, match=r"has shape \(1,\), but should have \(2,\)"):
        opt.step([torch.ones(1).to_sparse()])


def test_an_outer_product_in_several_waves(monkeypatch):
    monkeypatch.setattr(waves, "SCRATCH_LIMIT", 1)
    opt = rule("param += mean(grad, per=row) @ mean(grad, per=column)")(
        [np.zeros((2, 2)) for _ in range(3)], backend="cpu"
    )
    opt.step([np.full((2, 2), value) for value in (1.0, 2.0, 3.0)])
    assert [param[0, 0] for param in opt.params] == [1, 4, 9]
