"""Matrices of their own shape, decompositions and their kin, against NumPy's own routines."""

import numpy as np
import pytest
import torch

import optgen
from tests.support.rules import normal, rule

BACKENDS = ["numpy", "xla", "cpu", "torch"]  # The last is the CPU backend with torch's algebra.
SHAPES = [(5, 3), (2, 3, 5)]
LINALG = "from linalg import matrix_power, spectral_norm"


def stepped(make, grad, backend, **settings):
    convert = torch.tensor if backend == "torch" else np.array
    opt = make([convert(np.zeros_like(grad))], backend=backend.replace("torch", "cpu"), **settings)
    opt.step([convert(grad)])
    return opt


def kept(values, grad, backend="numpy", setup=""):
    """Each named expression after one step, in its own shape, which `zeros` gives to a state."""
    lines = [f"state {name} = zeros({shape})\n{name} = {text}" for name, (shape, text) in values.items()]
    opt = stepped(rule("\n".join([setup, *lines, "param += 0"]), LINALG), grad, backend)
    return [np.asarray(opt.state[0][name]) for name in values]


def close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def largest_entries(vectors):
    return np.take_along_axis(vectors, np.abs(vectors).argmax(-2, keepdims=True), -2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_decompositions(backend, shape):
    setup = "k = min(rows, columns)\nw, E = eigh(grad @ transpose(grad))\nq, r = qr(grad)\nu, s, v = svd(grad, 2)"
    values = {"W": ("1, rows", "w"), "X": ("rows, rows", "E"), "Q": ("rows, k", "q"), "R": ("k, columns", "r")}
    values |= {"U": ("rows, 2", "u"), "S": ("1, 2", "s"), "V": ("columns, 2", "v")}
    (grad,) = normal(shape)
    W, X, Q, R, U, S, V = kept(values, grad, backend, setup)

    close((X * W) @ X.mT, grad @ grad.mT)
    close(W[..., 0, :], np.linalg.eigvalsh(grad @ grad.mT)[..., ::-1])
    close(Q @ R, grad)
    assert np.array_equal(R, np.triu(R)) and (np.linalg.diagonal(R) > 0).all()
    u, s, vt = np.linalg.svd(grad)
    close((U * S) @ V.mT, (u[..., :2] * s[..., None, :2]) @ vt[..., :2, :])
    for basis in (X, Q, U, V):
        close(basis.mT @ basis - np.eye(basis.shape[-1]), 0)
    assert (largest_entries(X) > 0).all() and (largest_entries(U) > 0).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tie_for_the_largest_entry_goes_to_the_first(backend):
    (Q,) = kept({"Q": ("rows, columns", "eigh(grad)[1]")}, np.float32([[2, 0], [2, 2]]), backend)
    close(Q, np.array([[1, 1], [1, -1]]) / 2**0.5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_triangles_and_orders(backend, shape):
    setup = "A = grad @ transpose(grad) + eye(rows)"
    values = {
        "solved": ("rows, columns", "solve_triangular(A, grad)"),
        "backward": ("rows, columns", "solve_triangular(A, grad, transposed=true)"),
        "upper": ("rows, columns", "triu(grad) + eye(rows, columns)"),
        "middle": ("1, min(columns, rows)", "diagonal(grad)"),
        "by_row": ("rows, columns", "take(grad, argsort(sum(grad, per=row) > 0))"),
        "by_column": ("rows, rows", "take(A, argsort(-diagonal(A)))"),
        "root": ("rows, rows", "matrix_power(A, -1 / 2)"),
        "largest": ("1, 1", "spectral_norm(grad)"),
    }
    (grad,) = normal(shape)
    solved, backward, upper, middle, by_row, by_column, root, largest = kept(values, grad, backend, setup)

    A = grad @ grad.mT + np.eye(shape[-2])
    close(np.triu(A) @ solved, grad)
    close(np.triu(A).mT @ backward, grad)
    close(upper, np.triu(grad) + np.eye(*shape[-2:]))
    close(middle[..., 0, :], np.linalg.diagonal(grad))
    close(by_row, np.take_along_axis(grad, np.argsort(grad.sum(-1, keepdims=True) > 0, -2, kind="stable"), -2))
    close(by_column, np.take_along_axis(A, np.argsort(-np.linalg.diagonal(A))[..., None, :], -1))
    close(root @ A @ root - np.eye(shape[-2]), 0)
    close(largest, np.linalg.matrix_norm(grad, ord=2, keepdims=True))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_matrix_raises_nothing_and_spoils_only_itself(backend):
    texts = ["eigh(grad)[1]", "qr(grad)[0]", "svd(grad)[2]", "solve_triangular(grad, 1 + zeros(rows, columns))"]
    values = {f"x{index}": ("rows, columns", text) for index, text in enumerate(texts)}
    (good,) = normal((3, 3))
    grad = np.stack([good, good * 1e37, good * 1e-30, 0 * good, good, good])
    grad[4, 0, 1], grad[5, 2, 2] = np.nan, np.inf
    *bases, solved = kept(values, grad, backend)
    for basis in bases:
        close(basis[1:3], [basis[0]] * 2)
        close(basis[3].T @ basis[3], np.eye(3))
        assert np.isnan(basis[4:]).all()
    assert np.isfinite(solved[0]).all() and np.isnan(solved[3:]).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_order_out_of_range_takes_the_nearest(backend):
    grad = np.float32([[-3, np.nan, 1.5, np.inf]])
    setup = "x = sum(triu(1 + zeros(columns, columns)), per=column)"
    (taken,) = kept({"taken": ("1, columns", "take(x, sum(grad, per=column))")}, grad, backend, setup)
    assert taken.tolist() == [[1, 1, 2, 4]]


def test_shaped_noise_is_the_same_everywhere_and_new_for_each_matrix():
    values = {"N": ("40, rows", "normal(40, rows)"), "U": ("columns, 1", "uniform(columns, 1)")}
    (N, U), *others = (kept(values, np.zeros((2, 50, 9), "float32"), backend) for backend in BACKENDS)
    for other_N, other_U in others:
        close(other_N, N)
        assert np.array_equal(other_U, U)
    assert abs(N.mean()) < 0.05 and abs(N.std() - 1) < 0.05 and abs(np.mean(N[0] * N[1])) < 0.07
    assert len(np.unique(U)) == 18


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("rank", "shape"), [(1, (4, 3)), (9, (3,)), (9, (2, 3, 4)), (9, (0, 3)), (1, (0, 2, 2))])
def test_a_state_has_the_shape_of_its_first_value(backend, rank, shape):
    body = """
        option rank = 2
        r = min(rank, rows, columns)
        state Q = normal(columns, r)
        state low = zeros(rank, columns)
        state wide = sum(grad, per=row)
        P, _ = qr(grad @ Q)
        Q = transpose(grad) @ P
        low += 1
        param -= P @ transpose(Q)
    """
    (grad,) = normal(shape)
    opt = stepped(rule(body), grad, backend, rank=rank)
    *stack, rows, columns = (1, *shape)[len(shape) > 1 :]
    shapes = {name: opt.state[0][name].shape for name in ("Q", "low", "wide")}
    assert shapes == {"Q": (*stack, columns, min(rank, rows, columns)), "low": (*stack, rank, columns), "wide": shape}
    if rank == 9:
        close(opt.params[0], -grad, 1e-4)


@pytest.mark.parametrize(
    ("view", "size", "expected"),
    [
        ("", "shape[0]", 6),
        ("", "numel / 3", 8),
        ("", "ceil(sqrt(rows)) + (columns - 1) % 2", 4),
        ("", "rows if rows < columns else columns", 4),
        ("view (-1, 2)", "max(rows / 4, columns)", 3),
        ("view (-1,)", "columns + rows", 25),
    ],
)
def test_sizes_are_expressions_of_the_view(view, size, expected):
    (x,) = kept({"x": (f"{size}, 2", f"eye({size}, 2)")}, np.zeros((6, 4)), setup=view)
    assert np.array_equal(x, np.eye(expected, 2))


def test_a_name_with_two_shapes_is_no_fault_until_it_is_read():
    body = "x = grad\nif step > 1:\n    x = transpose(grad)\nif step > 2:\n    x = 2\nparam -= {}"
    rule(body.format("grad"))([np.zeros((2, 3))])
    rule(body.format("x"))([np.zeros((2, 2))])
    with pytest.raises(optgen.SpecError, match=r"cannot broadcast the shapes \(columns, rows\) and \(rows, columns\)"):
        rule(body.format("x"))([np.zeros((2, 3))])


@pytest.mark.parametrize(
    ("line", "is_blamed"),
    [
        ("L = 0.9 * L + grad @ transpose(grad)", True),
        ("L = lerp(L, transpose(grad) @ grad, 0.1)", True),
        ("L = grad + L @ transpose(grad)", False),
    ],
)
def test_a_clash_of_shapes_names_the_state_that_has_the_weights_shape(line, is_blamed):
    with pytest.raises(optgen.SpecError, match="cannot broadcast") as raised:
        rule(f"state L = 0\n{line}\nparam -= L")([np.zeros((2, 3))])
    assert ("`L` has the shape of the weights" in str(raised.value)) == is_blamed


def test_a_rule_may_use_the_functions_names_for_its_own():
    body = "hyper eye = 2\nstate zeros = 1\nqr, diagonal = eye, zeros\nparam += svd(qr) + diagonal + take(grad)"
    opt = rule(body, "def svd(triu):\n    return 10 * triu\ndef take(x):\n    return x")([np.zeros(1)])
    opt.step([np.full(1, 100.0)])
    assert opt.params[0] == 121


def test_a_function_with_its_own_view_may_return_a_product():
    gram = "def cubed():\n    view (shape[0], -1)\n    return grad @ transpose(grad) @ grad"
    (grad,) = normal((2, 3, 4))
    flat = grad.reshape(2, 12)
    close(stepped(rule("param += cubed()", gram), grad, "numpy").params[0], (flat @ flat.T @ flat).reshape(2, 3, 4))
