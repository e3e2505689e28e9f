"""A branch that holds a product or a decomposition runs only when it is taken."""

import textwrap
from unittest import mock

import numpy as np
import pytest

from optgen.emit.support import numpy_dense
from optgen.ir.branches import ALWAYS, needed_when
from optgen.ir.ops import COSTLY_OPS
from tests.support.rules import lowered, normal, rule, spec_of

START = "state Q = 0\nA = grad @ transpose(grad)\n"
# Each rule, and the steps of the first six on which it needs its one decomposition.
CASES = {
    "periodic": ("if step % 3 == 1:\n    Q = eigh(A)[1]", [1, 4]),
    "else": ("if step > 2:\n    Q += 1\nelse:\n    Q = eigh(A)[1]", [1, 2]),
    "nested": ("if step > 2:\n    if step % 2:\n        Q = eigh(A)[1]", [3, 5]),
    "first value": ("state P = eigh(A)[1]\nQ += P", [1]),
    "first value and refresh": ("state P = eigh(A)[1]\nif step == 4:\n    P = eigh(A)[1]\nQ += P", [1, 4]),
    "both factors": ("state w = zeros(1, rows)\nif step == 2:\n    w, Q = eigh(A)\nQ *= w", [2]),
    "data": ("state n = 0 per tensor\nn += norm(A) > 0\nQ = eigh(A)[1] if n == 5 else Q", [5]),
    "and": ("if step == 3 and amax(eigh(A)[0]) > 0:\n    Q = A @ A", [3]),
    "or": ("if step > 1 or eigh(A)[1] > 0:\n    Q += A", [1]),
    "model": ("if sum(step, per=model) == 6:\n    Q = eigh(A)[1]", [6]),
    "a reduction over the model": ("if step == 2:\n    Q = norm(eigh(A)[0], per=model)", [2]),
    "a condition that reads the result": (
        "x = eigh(A)[1]\ny = x if step == 2 else 0\nQ = x @ A if norm(y) > 0 else Q",
        [1, 2, 3, 4, 5, 6],
    ),
    "each element": ("if grad > 0:\n    Q = eigh(A)[1]", [1, 2, 3, 4, 5, 6]),
}


def optimizer(case, backend):
    return rule(f"{START}{CASES[case][0]}\nparam -= Q")([np.zeros((3, 3))], backend=backend)


@pytest.mark.parametrize("case", CASES)
def test_numpy_decomposes_only_when_it_must_and_xla_agrees(case):
    opt, other, steps = optimizer(case, "numpy"), optimizer(case, "xla"), []
    for step, grad in enumerate(normal(*[(3, 3)] * 6, dtype="float64"), 1):
        with mock.patch.object(np.linalg, "eigh", wraps=np.linalg.eigh) as eigh:
            opt.step([grad])
        steps += [step] * eigh.call_count
        other.step([grad])
    assert steps == CASES[case][1]
    assert np.any(opt.params[0])
    np.testing.assert_allclose(other.params[0], opt.params[0], atol=1e-9)


def test_numpy_spares_products():
    opt = rule("if step == 2:\n    param -= grad @ grad")([np.zeros((2, 2))], backend="numpy", matmul_dtype="float32")
    with mock.patch.object(numpy_dense, "rounded", wraps=numpy_dense.rounded) as rounded:
        for _ in range(3):
            opt.step([np.ones((2, 2))])
    assert rounded.call_count == 2 and (opt.params[0] == -2).all()


def test_a_branch_of_elementwise_work_stays_a_select():
    (variant,) = lowered(spec_of("A = grad @ grad\nparam -= A + (2 * A if step > 1 else sqrt(A))"))
    assert set(needed_when(variant.program.roots).values()) == {ALWAYS}


def test_a_value_that_many_branches_read_is_always_computed():
    branches = "".join(f"if step == {index}:\n    param -= {index} * A\n" for index in range(2, 40))
    (variant,) = lowered(spec_of(textwrap.dedent(f"A = grad @ grad\n{branches}")))
    needs = needed_when(variant.program.roots)
    assert [when for node, when in needs.items() if node.op in COSTLY_OPS] == [ALWAYS]


def test_a_long_chain_of_branches_stays_right():
    opt = rule("x = grad\nfor i in range(100):\n    x = x @ grad if step < 300 - 3 * i else 0\nparam += x")
    opt = opt([np.zeros((2, 2))], backend="numpy")
    for _ in range(4):
        opt.step([np.eye(2)])
    assert (opt.params[0] == 2 * np.eye(2)).all()
