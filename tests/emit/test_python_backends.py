"""What the NumPy and XLA backends both promise, against results worked out here."""

import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import optgen
from optgen import Rows
from optgen.emit.support import core
from optgen.plan.tensors import Shard
from optgen.runtime.engine import Engine
from optgen.runtime.tensor import Tensor
from tests.support.whole_array import EVERYTHING, assert_same_run, draw, optimizer, spec_of

pytestmark = pytest.mark.filterwarnings("error")
both = pytest.mark.parametrize("backend", ["numpy", "xla"])

COUNTING = """
    state visits = 10 + 0 * param
    state total = 0 per tensor
    visits += 1
    total += norm(grad) ** 2 + amax(grad) + numel
    param = 0.5 * param + grad * visits + total
"""


def test_xla_agrees_with_numpy_on_every_construct_and_shape():
    shapes = [(2, 3, 2), (4,), (), (0, 3)]
    runs = [optimizer(EVERYTHING, draw(shapes, 0), backend, seed=5) for backend in ("xla", "numpy")]
    for seed in (1, 2):
        for run in runs:
            assert run.step(draw(shapes, seed), weight=[abs(x) for x in draw([(2, 1), (1,), (1,), (0, 1)], 3)]) is True
    assert_same_run(*runs)


@both
def test_reductions_are_wide_and_empty_ones_give_the_identity(backend):
    body = "\n".join(f"state {op}_ = 0 per tensor\n{op}_ = {op}(grad)" for op in ("norm", "sum", "amax", "amin"))
    grads = [np.float32([1e20, 1e20]), np.float32([1e8, 1, -1e8]), np.float32([]), np.float32([1, np.nan, 2])]
    opt = optimizer(body + "\nparam -= 0", [np.zeros_like(grad) for grad in grads], backend)
    opt.step(grads)
    huge, cancelling, empty, poisoned = ({name: float(x) for name, x in state.items()} for state in opt.state)
    assert huge["norm_"] == pytest.approx(2**0.5 * 1e20)
    assert cancelling["sum_"] == 1
    assert empty == {"norm_": 0, "sum_": 0, "amax_": -np.inf, "amin_": np.inf, "step": 1}
    assert np.isnan([poisoned["amax_"], poisoned["amin_"]]).all()


def test_xla_s_sums_of_large_arrays_are_as_wide():
    sums = {"row": "sum(grad, per=row)", "column": "sum(grad, per=column)", "tensor": "sum(grad)"}
    body = "\n".join(f"state {level}_ = 0 per {level}\n{level}_ = {value}" for level, value in sums.items())
    body += "\nstate size = 0 per tensor\nsize = norm(1e12 * grad)"
    grads = [np.round(8 * grad) for grad in draw([(2, 128, 256), (257, 272)], 0)]
    for grad in grads:
        grad[..., :2, :2] = [[1e9, -1e9], [-1e9, 1e9]]
    runs = [optimizer(body + "\nparam -= 0", draw([x.shape for x in grads], 1), b) for b in ("xla", "numpy")]
    for run in runs:
        run.step(grads)
    assert_same_run(*runs, tolerance=1e-6)


@both
def test_scalars_are_float64_and_elements_float32(backend):
    opt = optimizer(
        "hyper tiny = 1e-12\nparam = grad * ((1 + tiny) - 1) + ((grad + tiny) - grad)", [np.ones(1, "f4")], backend
    )
    opt.step([np.float32([3])])
    assert opt.params[0][0] == pytest.approx(3e-12, rel=1e-3, abs=0)


@both
def test_a_state_may_keep_the_weights_that_the_step_overwrites(backend):
    opt = optimizer("state previous = 0\nprevious = param\nparam -= grad", [np.float64([5])], backend)
    opt.step([np.float64([2**-40])])
    assert (opt.params[0][0], opt.state[0]["previous"][0]) == (5 - 2**-40, 5)


@both
def test_a_skipped_step_writes_nothing(backend):
    opt = optimizer(COUNTING, [np.ones((3, 2), "f4")], backend, skip_nonfinite=True, lazy=True)
    assert opt.step([Rows(np.array([1]), np.float32([[1, np.inf]]))]) is False
    assert (opt.params[0] == 1).all()
    assert not any(array.any() for array in opt.state[0].values())


@both
@pytest.mark.parametrize("matmul_dtype", ["float32", "bfloat16"])
def test_only_the_factors_of_a_product_are_rounded(backend, matmul_dtype):
    (grad,) = draw([(2, 3, 5)], 0)
    opt = optimizer("param = grad @ transpose(grad) @ grad", [np.zeros_like(grad)], backend, matmul_dtype=matmul_dtype)
    opt.step([grad])

    def rounded(x):
        return x.astype(matmul_dtype).astype(float)

    expected = rounded(rounded(grad) @ rounded(grad).mT) @ rounded(grad)
    np.testing.assert_allclose(opt.params[0], expected, rtol=1e-5)


def test_narrow_storage_has_the_same_bits_on_both():
    body = """
        state m = 0
        state v = 0
        m = 0.5 * m + 0.5 * grad
        v = max(0.5 * v, abs(grad))
        param += m if sqrt(v) > 1 else grad
    """
    runs = [optimizer(body, draw([(2, 64)], 0, ml_dtypes.bfloat16), b, state_dtype="int8") for b in ("xla", "numpy")]
    for seed in (1, 2):
        for run in runs:
            run.step(draw([(2, 64)], seed))
    assert runs[0].state[0]["m"].dtype == np.int8
    assert_same_run(*runs, tolerance=0)


@both
def test_scattered_rows_give_the_dense_result(backend):
    ids, (values,) = np.array([[3, 0], [3, 3]]), draw([(2, 2, 3)], 1)
    dense = np.zeros((5, 3), "f4")
    np.add.at(dense, ids, values)
    sparse, reference = (optimizer(EVERYTHING, draw([(5, 3)], 0), each) for each in (backend, "numpy"))
    sparse.step([Rows(ids, values)])
    reference.step([dense])
    assert_same_run(sparse, reference)


def test_numpy_scatters_into_a_large_table_a_block_at_a_time():
    shape, ids, (values,) = (1_000_000, 3), np.array([999_999, 0, 21_846, 21_845, 0]), draw([(5, 3)], 1)
    dense = np.zeros(shape, "f4")
    np.add.at(dense, ids, values)
    sparse, reference = (optimizer(EVERYTHING, draw([shape], 0), "numpy") for _ in range(2))
    reference.step([dense])
    sparse.step([Rows(ids, values)], update_signal=False)  # allocates the state
    tracemalloc.start()
    sparse.step([Rows(ids, values)], update_signal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dense.nbytes / 2
    assert_same_run(sparse, reference)


@both
def test_lazy_rows_are_summed_and_the_rest_left(backend):
    opt = optimizer(COUNTING, [np.full((4, 1), 8.0)], backend, lazy=True)
    opt.step([Rows(np.array([2, 0, 2, 2]), np.float64([[-1], [-3], [-2], [1]]))])
    total = 9 + 4 - 2 + 4  # the largest of the touched rows is negative, so padding must not count
    assert opt.params[0].ravel().tolist() == pytest.approx([4 - 33 + total, 8, 4 - 22 + total, 8])
    opt.step([Rows(np.array([3, 3, 3, 3]), np.float64([[1], [-1], [2], [-2]]))])
    assert opt.state[0]["visits"].ravel().tolist() == [11, 10, 11, 11]


@both
def test_repeated_ids_are_applied_in_order(backend):
    opt = optimizer(COUNTING, [np.full((3, 1), 8.0)], backend, lazy=True, use_gradient_accumulation=False)
    ids, values = [2, 0, 2, 2], [1.0, 2.0, 3.0, -4.0]
    opt.step([Rows(np.array(ids), np.array(values)[:, None])])
    expected, visits, total = [8.0] * 3, [10] * 3, 30 + 3 + 3
    for row, value in zip(ids, values, strict=True):
        visits[row] += 1
        expected[row] = 0.5 * expected[row] + value * visits[row] + total
    assert opt.params[0].ravel().tolist() == pytest.approx(expected)
    assert (opt.state[0]["step"], opt.state[0]["total"]) == pytest.approx((1, total))


@both
def test_lazy_rows_draw_the_whole_table_s_noise(backend):
    body = "state r = 0 per row\nr += sum(grad, per=row)\nparam += r * uniform()"
    lazy, dense = (optimizer(body, [np.zeros((4, 32), "f4")], backend, lazy=True) for _ in range(2))
    lazy.step([Rows(np.array([2]), np.ones((1, 32), "f4"))])
    dense.step([np.float32(np.arange(4) == 2)[:, None].repeat(32, 1)])
    assert_same_run(lazy, dense, tolerance=0)


@both
@pytest.mark.parametrize("access", [{}, {"lazy": True}, {"lazy": True, "use_gradient_accumulation": False}])
def test_bad_ids_raise_and_empty_batches_count(backend, access):
    opt = optimizer("state m = param\nm += grad\nparam -= grad * m", [np.ones((3, 2), "f4")], backend, **access)
    for bad in (-1, 3, 2**32 + 1):
        with pytest.raises(optgen.ArrayError, match=f"{bad} is not a row id"):
            opt.step([Rows(np.array([0, bad]), np.ones((2, 2), "f4"))])
    assert not any(array.any() for array in opt.state[0].values())
    opt.step([Rows(np.zeros(0, int), np.zeros((0, 2), "f4"))])
    assert opt.state[0]["step"] == 1
    assert (opt.params[0] == 1).all()


def test_a_lazy_numpy_step_needs_no_memory_of_the_table_s_size():
    opt = optimizer(COUNTING, [np.ones((200_000, 8), "f4")], "numpy", lazy=True)
    rows = Rows(np.array([5, 7]), np.ones((2, 8), "f4"))
    for _ in range(2):
        opt.step([rows])
    tracemalloc.start()
    opt.step([rows])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("xp", [np, jax.numpy])
def test_positions_go_past_32_bits(xp):
    row, shape = 2**31 + 5, (2**32 - 1, 3)
    tensor = core.Tensor(None, 0, shape, (), np.zeros((1, 3)), None, {}, {}, {})
    with jax.enable_x64(True):
        low, high = (np.int64(core.positions(xp, tensor, half, shape, np.array([row]))) for half in (0, 1))
    assert (high << 32 | low).tolist() == [[3 * row, 3 * row + 1, 3 * row + 2]]


@both
def test_torch_tensors_are_updated_in_place_unless_sharded(backend):
    param = torch.ones(3, 2, dtype=torch.float64).T
    optimizer("param -= grad", [param], backend).step([torch.arange(6.0).reshape(2, 3)])
    assert param.tolist() == [[1, 0, -1], [-2, -3, -4]]
    engine = Engine(spec_of("param -= grad"), [Tensor(param, 0, shard=Shard((4, 3), (0, 0), ((0, None),)))], backend)
    with pytest.raises(optgen.SettingError, match="sharded"):
        engine.prepare([torch.ones(2, 3)], optimizer("param -= grad", [param], backend).groups, {})
