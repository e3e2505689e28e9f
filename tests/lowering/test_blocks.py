"""`view blocks`, against running the same body on each block as a tensor of its own."""

import itertools

import numpy as np
import pytest
import torch

import optgen
from optgen.check.case import Case, CaseTensor
from optgen.check.harness import check_cases
from optgen.language.resolve import spec_from_text
from tests.support.rules import normal

pytestmark = pytest.mark.filterwarnings("ignore:warning.unused-value")

BODY = """
    state L = eye(rows)
    state Q = eigh(G @ transpose(G) + eye(rows))[1]
    state v = 0
    state size = 1 per matrix
    L = beta * L + G @ transpose(G) / columns
    if step % 2 == 0:
        Q, _ = qr(L @ Q)
    v = beta * v + (grad * param) ** 2
    size += norm(L, per=matrix)
    return Q @ G / (size + sqrt(v)) + sum(G, per=row) * is_positive, amax(G, per=matrix)
"""
RULE = """
def piece(G, is_positive, beta, height, width):
    {view}{body}
optimizer pieces:
    hyper beta = 0.9
    option height = 2
    option width = 3
    update, largest = piece(2 * grad, grad > 0, beta, height, width)
    param -= update + largest
"""
BLOCKED, WHOLE = (RULE.format(view=view, body=BODY) for view in ("view blocks(height, width)", ""))


def with_blocks(body):
    return f"def f(x):\n    view blocks(2, 3)\n    {body}\noptimizer o:\n    param -= f(sum(grad, per=row))\n"


@pytest.mark.parametrize(
    ("backend", "shape", "height", "width"),
    [
        *((backend, (2, 5, 7), 2, 3) for backend in ("numpy", "xla", "cpu", "torch")),
        *(("numpy", shape, 2, 3) for shape in [(4, 6), (5, 3), (2, 8), (1, 2), (7,), (0, 4), (0, 3, 3)]),
        ("numpy", (3, 7), 0, 3),
    ],
)
def test_each_block_is_stepped_as_a_tensor_would_be(backend, shape, height, width):
    first, *grads = (each.astype(float) for each in normal(*[shape] * 4))
    convert = torch.tensor if backend == "torch" else np.array
    settings = {"height": height, "width": width, "backend": backend.replace("torch", "cpu")}
    blocked = optgen.load(BLOCKED)([convert(first)], **settings)
    expected = np.atleast_2d(first.copy())
    sides = [
        [slice(start, start + (size or length)) for start in range(0, length, size or length)]
        for length, size in zip(expected.shape[-2:], (height, width), strict=True)
    ]
    places = [(..., *each) for each in itertools.product(*sides)]
    for grad in grads:
        blocked.step([convert(grad)])
    for place in places:
        whole = optgen.load(WHOLE)([expected[place]], backend="numpy")
        for grad in grads:
            whole.step([np.atleast_2d(grad)[place]])
    np.testing.assert_allclose(blocked.params[0], expected.reshape(shape), rtol=1e-9, atol=1e-9)


def test_blocks_of_each_shape_have_their_own_states():
    state = optgen.load(BLOCKED)([np.zeros((4, 5, 7))]).state[0]
    assert {name: array.shape for name, array in state.items() if name.endswith(".v")} == {
        "piece.v": (4, 4, 2, 3),
        "piece.last_columns.v": (4, 2, 2, 1),
        "piece.last_rows.v": (4, 2, 1, 3),
        "piece.corner.v": (4, 1, 1, 1),
    }


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_each_block_draws_its_own_noise(backend):
    def noise(backend):
        opt = optgen.load(with_blocks("return uniform()"))([np.zeros((2, 5, 7))], backend=backend)
        opt.step([np.zeros((2, 5, 7))])
        return opt.params[0]

    assert len(np.unique(noise(backend))) == 70
    np.testing.assert_array_equal(noise(backend), noise("numpy"))


def test_a_weight_decay_is_told_apart_within_blocks():
    text = with_blocks("return -split_decay(adamw(grad, lr=1, weight_decay=0.5))[0]")
    opt = optgen.load("from adamw import adamw\n" + text)([np.ones((3, 5))], backend="numpy")
    opt.step([np.ones((3, 5))])
    assert (opt.params[0] == 0.5).all()


def test_a_trace_shows_the_values_within_blocks():
    opt = optgen.load(BLOCKED)([np.zeros((5, 7))], backend="numpy")
    assert "size += norm(L, per=matrix)" in str(optgen.trace(opt, normal((5, 7), dtype="float64")))


def test_the_harness_judges_blocks():
    result = check_cases(spec_from_text(BLOCKED), "numpy", [Case((CaseTensor((2, 5, 7)),))], print)
    assert result.status == "passed", result.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_blocks("return norm(grad)"), "`per=matrix` reduces each block"),
        (with_blocks("return x"), "only the tensor's own shape is cut into blocks"),
        (with_blocks("return zeros(4, 4)"), r"returns their shape, and not a \(4, 4\) matrix"),
        (with_blocks("return grad").replace("2, 3", "2"), "takes two sizes"),
        (with_blocks("return grad").replace("2, 3", "2, -1"), "size must be from 1"),
        (with_blocks("return grad").replace("2, 3", "2, rows"), "a constant or an option"),
        (with_blocks("return g()") + "def g():\n    view (-1,)\n    return grad\n", "cannot stand under `view blocks`"),
        ("optimizer o:\n    view blocks(2, 2)\n    param -= grad\n", "only as the first statement of a `def`"),
    ],
)
def test_faults(text, message):
    with pytest.raises(optgen.SpecError, match=message):
        optgen.load(text)([np.zeros((4, 6))])


def test_a_spec_may_have_its_own_function_called_blocks():
    text = "def blocks(n):\n    return -1, n\noptimizer o:\n    view blocks(2)\n    param -= sum(grad, per=row)\n"
    opt = optgen.load(text)([np.zeros(4)], backend="numpy")
    opt.step([np.arange(4.0)])
    assert opt.params[0].tolist() == [-1, -1, -5, -5]
