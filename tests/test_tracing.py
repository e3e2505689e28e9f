"""A trace shows what the step would compute, points at the source of a NaN, and changes nothing."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch

import optgen
from optgen.language.settings import loss_input
from tests.support.rules import contents, normal, rule
from tests.support.torch_steps import give_gradients, make_params, params_of, run

MATRICES = """
    state L = eye(rows)
    L += grad @ transpose(grad)
    values, Q = eigh(L)
    U, S, V = svd(grad, 2)
    O, R = qr(take(Q, argsort(-diagonal(L))) + 0.1 * normal(rows, rows))
    param -= solve_triangular(triu(R) + eye(rows), O @ grad, transposed=true) + (U * S) @ transpose(V) * amax(values)
"""


def assert_foretells(opt, shapes, dtype="float64", tolerance=1e-12, **inputs):
    for seed in (1, 2):
        grads, before = normal(*shapes, seed=seed, dtype=dtype), contents(opt)
        trace = optgen.trace(opt, grads, **inputs)
        assert contents(opt) == before and trace.applies and str(trace).startswith("All values are finite")
        opt.step(grads, **inputs)
        for position, param in enumerate(opt.params):
            np.testing.assert_allclose(trace[position].values()["param"], np.float64(param), tolerance, tolerance)


@pytest.mark.parametrize(
    "name", ["adafactor", "dog", "momo_adam", "muon", "sgld", "lookahead(agc(cautious(adamw)))", "route(muon, lion)"]
)
def test_it_computes_what_the_step_does(name):
    shapes = [(4, 6), (4, 3, 2, 2)]
    opt = optgen.load(name)(normal(*shapes, dtype="float64"), backend="numpy", max_grad_norm=1.0)
    assert_foretells(opt, shapes, **loss_input(opt.spec, 2.0))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("adamw", None),
        ("tpu_adagrad", [1, 3]),
        ("agc(partial_rowwise_adam)", [1, 3]),
        ("optimizer least:\n    default lazy = true\n    param -= grad / amin(abs(grad))", [1, 3]),
    ],
)
def test_sparse_gradients(name, rows):
    table, values = normal((5, 4), (2, 4), dtype="float64")
    opt = optgen.load(name)([table], backend="numpy", ema_decay=0.5, max_grad_norm=1.0)
    for grad in (optgen.Rows(np.array([3, 1]), values), optgen.Bags(np.array([1, 3, 3]), np.array([0, 2]), values)):
        (trace,) = optgen.trace(opt, [grad]).values()
        foretold, stepped = trace.values(), slice(None) if rows is None else rows
        opt.step([grad])
        assert trace.first_nan is None and (trace.ids is None if rows is None else trace.ids.tolist() == rows)
        np.testing.assert_allclose(foretold["param"], table[stepped], 1e-12)
        np.testing.assert_allclose(foretold["param_ema"], opt.state[0]["param_ema"][stepped], 1e-12)


def test_a_lazy_step_makes_no_nan_in_the_rows_that_it_leaves_out():
    table = torch.nn.Embedding(5, 2, sparse=True)
    (table(torch.tensor([1, 3])) * torch.tensor([[1, 1], [1, 0]])).sum().backward()
    trace = optgen.trace(optgen.torch.SparseAdam(table.parameters(), eps=1e-300))
    assert trace.first_nan.cause.endswith("is nan at [3, 1]") and trace[0].lines[-1].nans == 1


def test_matrix_operations_views_and_inputs():
    assert_foretells(rule(MATRICES)(normal((2, 3, 4), dtype="float64"), backend="numpy"), [(2, 3, 4)], tolerance=1e-9)
    body = "input w per row\nhyper lr = 1\nview (-1, 2)\nparam -= lr * w * grad / sum(abs(grad), per=row)"
    opt = rule(body)(normal((6,), dtype="float64"), backend="numpy")
    assert_foretells(opt, [(6,)], lr=0.5, w=[np.arange(3.0)[:, None]])


def test_narrow_state_and_master_weights_are_decoded():
    weights = normal((2, 32), dtype=ml_dtypes.bfloat16)
    opt = optgen.load("adamw")(weights, lr=0.1, state_dtype="int8", master_weights=True, backend="numpy")
    assert_foretells(opt, [(2, 32)], "float32", 2**-8)


@pytest.mark.parametrize(
    ("body", "grad", "line", "cause"),
    [
        ("a = 2 * grad\nb = 1 + sqrt(a)\nc = b * b\nparam -= c", [1, -2], "b", "sqrt(-4) is nan at [1]"),
        ("a = grad / norm(grad)\nparam -= a", [0, 0], "a", "0 / 0 is nan at [0]"),
        ("a = log(grad)\nb = a if grad > 0 else grad % 0\nparam -= b", [1, -2], "b", "-2 % 0 is nan at [1]"),
        ("total = sum(1 / grad, per=model)\nparam -= total", [0.0, -0.0], "total", "sum is nan"),
        ("param -= grad", [1, np.nan], "grad", "`grad` is nan at [1] before the step"),
        ("state m = sqrt(grad)\nparam -= m", [-1, 1], "m", "sqrt(-1) is nan at [0]"),
    ],
)
def test_the_first_nan(body, grad, line, cause):
    trace = optgen.trace(rule(body)({"w": np.ones(2)}), {"w": np.float64(grad)})
    assert (trace.first_nan.line.name, trace.first_nan.cause) == (line, cause)
    assert f"The first NaN: {trace.first_nan}" in str(trace)


def test_an_overflow_in_one_tensor_is_found_before_the_nans_of_all():
    opt = rule("square = grad * grad\nsize = sum(square, per=model)\nparam -= square / size")(
        {name: np.ones(3, np.float32) for name in "abc"}
    )
    trace = optgen.trace(opt, {"a": np.ones(3, np.float32), "b": np.float32([1, 1e30, -3]), "c": None})
    assert (list(trace), trace.first_nan.cause) == (["a", "b"], "inf / inf is nan at [1]")
    assert str(trace.first_infinity).endswith("`square = grad * grad`: for 'b', 1e+30 * 1e+30 is inf at [1]")
    square = next(line for line in trace["b"].lines if line.name == "square")
    assert (square.number, square.shape, square.low, square.high, square.infinities) == (3, (3,), 1, 9, 1)


def test_a_nan_that_a_branch_discards_is_no_fault():
    opt = rule("if grad > 0:\n    root = sqrt(grad)\n    param -= root\nif step > 1:\n    param *= 2")([np.ones(3)])
    trace = optgen.trace(opt, [np.float64([4, -1, 9])])
    assert trace.first_nan is None and "[used for 2 of 3]" in str(trace) and "param *= 2  [not used]" in str(trace)


def test_a_step_that_would_be_skipped():
    trace = optgen.trace(optgen.load("sgd")([np.ones(2)], skip_nonfinite=True), [np.float64([np.inf, 1])])
    assert not trace.applies and trace.first_infinity.line.name == "grad" and "would be skipped" in str(trace)


@pytest.mark.parametrize("name", ["adagrad", "prodigy"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_torch_optimizer(name, steps):
    settings = {"initial_accumulator_value": 0.5} if name == "adagrad" else {"d0": 0.1}
    params = dict(zip("abc", make_params([(2, 3), (4,), ()]), strict=True))
    opt = run(optgen.torch.load(name)(params.items(), lr=lambda count: 1 / (1 + count), **settings), steps)
    give_gradients(params_of(opt), 7)
    before = copy.deepcopy((params, opt.state_dict()["state"]))
    trace = optgen.trace(opt)
    torch.testing.assert_close((params, opt.state_dict()["state"]), before, rtol=0, atol=0)
    opt.step()
    for key, param in params.items():
        np.testing.assert_allclose(trace[key].values()["param"], param.detach(), 1e-12)


def test_what_cannot_be_traced_says_so():
    opt, (param,) = optgen.load("sgd")([np.ones((2, 2))]), make_params([(2,)])
    one_by_one = optgen.load("sgd")([np.ones((2, 2))], lazy=True, use_gradient_accumulation=False)
    assert not optgen.trace(opt, [None]) and not optgen.trace(optgen.torch.SGD([param]))
    for arguments, message in [
        ((opt, [optgen.Rows(np.array([-1]), np.ones((1, 2)))]), "not a row id"),
        ((one_by_one, [optgen.Rows(np.array([0]), np.ones((1, 2)))]), "one for each id"),
        ((opt, [np.ones(3)]), "has shape"),
        ((torch.optim.SGD([param]),), "not a SGD"),
        ((optgen.torch.SGD([param]), [param]), "give trace.. none"),
    ]:
        with pytest.raises(optgen.Error, match=message):
            optgen.trace(*arguments)
