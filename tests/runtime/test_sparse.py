import tracemalloc

import numpy as np
import pytest
import torch

import optgen
from optgen import Rows
from tests.support.rules import BACKENDS, NATIVE, contents, normal

SGD, Adagrad = optgen.load("sgd"), optgen.load("tpu_adagrad")


def rows(ids, width=2, value=1.0):
    return Rows(np.array(ids, int), np.full((len(ids), width), value, "f4"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_repeated_ids_are_summed_unless_asked_not_to(backend):
    for accumulate, expected in ((True, 5), (False, 3)):
        opt = Adagrad(normal((5, 2)), initial_accumulator=1, use_gradient_accumulation=accumulate, backend=backend)
        opt.step([rows([3, 3])])
        assert opt.state[0]["accumulators"][:, 0].tolist() == [1, 1, 1, expected, 1]


@pytest.mark.parametrize("backend", NATIVE)
def test_long_runs_of_one_id_are_summed_whole(backend):
    """Whole numbers add exactly in any order; the runs start and end on and around every round's boundaries."""
    lengths = [1, 30, 1, 32, 33, 927, 1024, 1, 1025, 2, 31, 33_000, 64, 1]
    generator = np.random.default_rng(0)
    ids = generator.permutation(np.repeat(np.arange(len(lengths)) * 5000, lengths)).astype("i4")
    values = generator.integers(-3, 4, (len(ids), 3)).astype("f4")
    table, expected = np.zeros((2, 70_000, 3), "f4")
    SGD([table], lr=1, backend=backend).step([Rows(ids, values)])
    np.subtract.at(expected, ids, values)
    assert np.array_equal(table, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bad", [-1, 5, 2**32])
def test_a_bad_id_changes_nothing_even_in_the_first_step(backend, bad):
    opt = Adagrad(normal((5, 2), (5, 2)), initial_accumulator=1, backend=backend)
    for _ in range(2):
        before = contents(opt)
        with pytest.raises(optgen.ArrayError, match="parameter 1"):
            opt.step([normal((5, 2))[0], rows([0, bad])])
        assert contents(opt) == before
        assert opt.step([normal((5, 2))[0], rows([0, 1])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_row_starts_in_the_first_step_that_applies_and_reaches_it(backend):
    opt = Adagrad(normal((3, 2), (3, 2)), initial_accumulator=1, skip_nonfinite=True, backend=backend)
    before = contents(opt)
    assert not opt.step([rows([0], value=np.nan), rows([0])])
    assert contents(opt) == before
    for _ in range(2):
        opt.step([rows([0]), None], initial_accumulator=10)
    opt.step([rows([]), rows([2])], initial_accumulator=20)
    assert [state["accumulators"][:, 0].tolist() for state in opt.state] == [[12, 10, 10], [20, 20, 21]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_whose_gradients_cancel_is_still_touched(backend):
    opt = SGD([np.ones((2, 1), "f4")], lazy=True, weight_decay_factor=0.5, backend=backend)
    opt.step([Rows(np.array([1, 1]), np.array([[1], [-1]], "f4"))])
    assert opt.params[0].tolist() == [[1], [0.5]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_clipping_covers_tables_and_dense_tensors(backend):
    opt = SGD(normal((9, 2), (9, 3), 1), max_grad_norm=1, backend=backend)
    opt.step([rows([4, 4]), rows([[0, 1]][0], width=3), np.full(1, 2**0.5, "f4")])
    assert opt.grad_norm == pytest.approx(4, rel=1e-7)


@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_torch_sparse_gradients(layer):
    table = layer(10, 4, sparse=True)
    expected = table.weight.detach().clone()
    table(torch.tensor([[1, 7], [7, 7]])).sum().backward()
    SGD([table.weight], lr=1).step([table.weight.grad])
    torch.testing.assert_close(table.weight.detach(), expected - table.weight.grad.to_dense())


def test_memory_follows_the_batch():
    def peak(table_rows, lazy):
        opt = optgen.load("adam")([np.zeros((table_rows, 64), "f4")], lazy=lazy, backend="cpu")
        tracemalloc.start()
        opt.step([rows(range(100), width=64)])
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for lazy in (True, False):
        peak(20_000, lazy)
        assert peak(110_000, lazy) - peak(20_000, lazy) < 90_000  # a byte a row; a dense gradient takes 256
