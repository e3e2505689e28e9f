"""NaNs and infinities in arrays large enough for XLA's CPU backend to hand their reductions to a library."""

import numpy as np
import pytest

from tests.support.whole_array import assert_same_run, draw, optimizer

REDUCTIONS = """
    state r = 0 per row
    state c = 0 per column
    state t = 0 per tensor
    state m = 0 per model
    r, c, t, m = {0}({1}, per=row), {0}({1}, per=column), {0}({1}), {0}({1}, per=model)
    param -= grad
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("reduction", "value"),
    [("amax", "grad"), ("amin", "min(grad, 2)"), ("sum", "max(0, grad)"), ("norm", "clip(grad, -1, 1)")],
)
def test_a_reduction_keeps_nans_and_infinities_apart(reduction, value, dtype):
    shapes = [(72, 66), (2, 2)]
    grads = draw(shapes, 1, dtype)
    grads[0][[0, 1, 2, 3, 3], [3, 4, 5, 6, 7]] = np.nan, np.inf, 1e30, np.inf, -np.inf
    body = REDUCTIONS.format(reduction, value)
    ours, reference = (optimizer(body, draw(shapes, 0, dtype), backend) for backend in ("xla", "numpy"))
    ours.step(grads)
    reference.step(grads)
    assert [np.isnan(ours.state[0][name]).sum() for name in "rct"] == [1, 1, 1]
    assert_same_run(ours, reference)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("value", ["amax(max(grad, 0))", "sum(max(grad, 0))", "max(grad, 0) @ param"])
def test_a_nan_survives_a_max_that_is_fused_into_one_reader(value, dtype):
    (param,), (grad,) = draw([(64, 64)], 0, dtype), draw([(64, 64)], 1, dtype)
    grad[0, 3] = np.nan
    optimizer(f"param -= {value}", [param], "xla").step([grad])
    assert np.isnan(param[0]).all()


def test_8_bit_blocks_with_a_nan_have_the_reference_s_bits():
    (grad,) = draw([(64, 128)], 1)
    grad[0, 3] = np.nan
    body = "state m = 0\nm = 0.5 * m + grad\nparam -= m"
    ours, reference = (optimizer(body, draw([(64, 128)], 0), each, state_dtype="int8") for each in ("xla", "numpy"))
    for opt in (ours, reference, ours, reference):
        opt.step([grad])
    assert np.isnan(ours.params[0][0, 3])
    assert_same_run(ours, reference, 0)
