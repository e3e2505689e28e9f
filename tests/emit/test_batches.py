"""Padding ids and repeated ids mean the same on every backend."""

import numpy as np
import pytest

import optgen
from optgen import PADDING_ID, Rows
from tests.support.whole_array import assert_same_run, draw, optimizer

BACKENDS = ["numpy", "xla", "cpu", "emulated"]
ACCESSES = {
    "every row": {"lazy": False},
    "lazy": {"lazy": True},
    "one by one": {"lazy": True, "use_gradient_accumulation": False},
}
# A padding entry that reached any row, or the reduction, would show.
RULE = "state m = 1\nm = 0.5 * m + grad\nparam -= m * amin(abs(grad) + 1) + uniform()"


def padded(rows, places):
    return Rows(np.insert(rows.indices, places, PADDING_ID), np.insert(rows.values, places, np.nan, axis=0))


def batches(index_dtype):
    return [Rows(np.array(ids, index_dtype), *draw([(len(ids), 4)], 1)) for ids in ([7, 0, 7], [], [3])]


@pytest.mark.parametrize("access", ACCESSES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_padding_entry_is_not_in_the_batch(backend, access):
    ours, reference = (optimizer(RULE, draw([(8, 4)], 0), each, **ACCESSES[access]) for each in (backend, "numpy"))
    for rows in batches("int64"):
        assert ours.step([padded(rows, [0, 0, len(rows.indices)])])
        reference.step([rows])
    assert_same_run(ours, reference)
    with pytest.raises(optgen.ArrayError, match="row id"):
        ours.step([Rows(np.array([PADDING_ID, -1]), np.ones((2, 4), "float32"))])
        ours.step([rows])  # the emulated GPU raises a step late


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_repeat_of_an_id_draws_its_own_noise(backend):
    def noise(ids, chosen):
        table = np.zeros((3, 256), "float32")
        values = np.repeat(np.float32(np.arange(len(ids)) == chosen), 256).reshape(-1, 256)
        optimizer("param += grad * uniform()", [table], backend, **ACCESSES["one by one"]).step(
            [Rows(np.array(ids), values)]
        )
        return table[1]

    first, second, third = (noise([1, 2, 1, PADDING_ID, 1], chosen) for chosen in (0, 2, 4))
    assert abs(np.corrcoef([first, second, third]) - np.eye(3)).max() < 0.25
    np.testing.assert_array_equal(first, noise([1], 0))
    np.testing.assert_array_equal(second, noise([0, 1, 1], 2))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_repeats_are_rounded_to_the_reference_s_bits(backend):
    rows = Rows(np.array([2, 0, 2, PADDING_ID, 2, 0]), *draw([(6, 64)], 1))
    ours, reference = (
        optimizer("param -= grad / 64", draw([(3, 64)], 0, "bfloat16"), each, **ACCESSES["one by one"])
        for each in (backend, "numpy")
    )
    ours.step([rows])
    reference.step([rows])
    assert_same_run(ours, reference, 0)
