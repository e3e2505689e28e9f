"""The CPU takes several short rows or small matrices at once. Whole numbers make each result exact."""

import numpy as np
import pytest

from tests.support.rules import rule

Mixed = rule("""
    state by_row = 0 per row
    state by_column = 0 per column
    by_row = sum(grad, per=row) + amin(grad, per=row)
    by_column = sum(grad ** 2, per=column) - amax(grad, per=column) + sum(by_row, per=matrix)
    param += 3 * by_row - by_column + amax(by_row, per=matrix) + amax(grad) * (by_row > 0)
""")
# Each length at which a patch changes form, with a last patch, tile or chunk that is only part full.
ROWS = [(rows, columns) for rows in (1, 5, 531) for columns in (1, 2, 3, 4, 7, 8, 9, 17, 77, 248, 249, 256, 257, 700)]
STACKS = [(301, 3, 3), (70, 5, 5), (33, 7, 7), (40, 1, 9), (40, 9, 1), (3, 22, 22), (3, 23, 22), (3, 32, 32)]
STACKS += [(7, 33, 3), (3, 700, 3), (3, 2, 300), (1, 3, 3), (2, 16_390)]


@pytest.mark.parametrize("order", ["C", "F"])
def test_reductions_are_exact_for_every_form_of_patch(order):
    random = np.random.default_rng(0)
    grads = [np.asarray(random.integers(-4, 5, shape), "f4", order) for shape in ROWS + STACKS]
    found, expected = (Mixed([np.zeros_like(grad) for grad in grads], backend=each) for each in ("cpu", "numpy"))
    for opt in (found, expected):
        opt.step(grads)
    for a, b, state, other in zip(found.params, expected.params, found.state, expected.state, strict=True):
        np.testing.assert_array_equal(a, b, err_msg=str(a.shape))
        for name in ("by_row", "by_column"):
            np.testing.assert_array_equal(state[name], other[name], err_msg=str(a.shape))
