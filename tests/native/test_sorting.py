"""Sorting sparse ids and summing their repeats, in the native kernels."""

import numpy as np
import pytest
import torch

import optgen
from optgen import PADDING_ID, Rows
from tests.support.rules import NATIVE, contents, normal, rule

Last = rule("default lazy = true\nparam = 0.5 * param + grad")


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("count", [1, 2, 255, 2047, 2048, 2049, 5000, 66_000])
def test_repeats_stay_in_their_order(backend, count):
    """Each way of sorting is here: one tile, several tiles, and the radix sort. The table's length is a whole byte."""
    random = np.random.default_rng(count)
    ids = np.where(random.random(count) < 0.1, PADDING_ID, random.integers(0, 256, count))
    values = random.integers(-9, 9, (count, 1)).astype("f4")
    table, expected = np.zeros((2, 256, 1), "f4")
    Last([table], use_gradient_accumulation=False, backend=backend).step([Rows(ids, values)])
    for row, value in zip(ids[ids >= 0], values[ids >= 0], strict=True):
        expected[row] = 0.5 * expected[row] + value
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize(("dtype", "lazy"), [("float32", True), ("bfloat16", False), ("float64", True)])
def test_both_devices_sum_repeats_in_the_same_order_at_any_width(dtype, lazy):
    lengths = [1, 15, 1, 16, 17, 2, 2, 2, 200, 256, 1, 257, 3]
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(lengths)) * 7, lengths))
    shapes = [(100, 1), (100, 129), (100, 300)]
    values = normal(*((len(ids), width) for _, width in shapes), dtype=dtype)

    def run(backend):
        tables = [np.zeros(shape, "f8" if dtype == "float64" else "f4") for shape in shapes]
        opt = Last(tables, lazy=lazy, backend=backend)
        opt.step([Rows(ids, each) for each in values])
        return opt

    cpu, emulated = run("cpu"), run("emulated")
    assert contents(cpu) == contents(emulated)
    for table, each in zip(cpu.params, values, strict=True):
        expected = np.zeros(table.shape)
        np.add.at(expected, ids, np.float64(each))
        np.testing.assert_allclose(table, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("name", "settings"), [("sparse_adam", {}), ("adam", {"lazy": False})])
def test_a_small_batch_takes_at_most_8_launches(launched, name, settings):
    opt = optgen.load(name)(normal((300, 1)), backend="emulated", **settings)
    for count in (10, 10, 2**15 + 1, 2**15 + 1):  # The last two need room for 65,536 ids.
        launched.clear()
        opt.step([Rows(np.where(np.arange(count) < 9, 5, PADDING_ID), np.ones((count, 1), "f4"))])
    assert "join_tiles" in launched
    assert len(launched) <= 8


def test_a_computed_first_value_costs_two_more_launches_only_where_a_user_can_clear_its_flag(launched):
    ids, values = np.arange(2**15 + 1) % 300, np.ones((2**15 + 1, 1), "f4")
    core = optgen.load("rowwise_adagrad")(normal((300, 1)), backend="emulated")
    table = torch.zeros(300, 1, requires_grad=True)
    table.grad = torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=True)
    adapter = optgen.torch.load("rowwise_adagrad")([table], backend="emulated")
    for step, count in ((adapter.step, 8), (lambda: core.step([Rows(ids, values)]), 10)):
        for _ in range(3):
            launched.clear()
            step()
        assert len(launched) == count


@pytest.mark.parametrize("backend", NATIVE)
def test_a_large_batch_is_checked_against_a_table_with_no_rows(backend):
    opt = Last([np.zeros((0, 1), "f4")], use_gradient_accumulation=False, backend=backend)
    with pytest.raises(optgen.ArrayError, match="past its last row"):
        opt.step([Rows(np.zeros(66_000, "i4"), np.ones((66_000, 1), "f4"))])
