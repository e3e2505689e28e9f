"""Products that the compiler knows to be symmetric, and the routines that large products and sums take."""

from collections import Counter

import numpy as np
import pytest
import torch

from optgen.ir.calls import as_calls
from optgen.ir.node import find
from optgen.runtime.libraries import library_of
from optgen.runtime.native.algebra import algebra_for
from tests.support.rules import native_step, rule, spec_of

SETUP = "state Q = zeros(rows, rows)\nA = grad @ transpose(grad)\nB = param @ transpose(param)\n"


def symmetric_products(body, matmul=None):
    program = native_step(spec_of(body), matmul_dtype=matmul).unit.variants[-1]
    return len(find(as_calls(program).values(), ["symmetric_product"]))


@pytest.mark.parametrize(
    ("matrix", "count"),
    [
        ("A", 1),
        ("grad @ transpose(param)", 0),
        ("A @ B", 2),
        ("A @ B @ A", 3),
        ("2 * A + A @ A", 2),
        ("Q + A @ A", 1),
        ("(A + A @ A) @ A", 3),
        ("(A + B) @ A", 2),
        ("(A * A) @ A", 1),
        ("(A + 1) @ A", 1),
        ("transpose(Q) @ A @ Q", 2),
        ("Q @ A @ Q", 1),
        ("Q @ Q", 0),
        ("(eigh(Q)[1] * eigh(Q)[0]) @ transpose(eigh(Q)[1])", 1),
        ("(eigh(Q)[1] * transpose(eigh(Q)[0])) @ transpose(eigh(Q)[1])", 0),
    ],
)
def test_which_products_are_symmetric(matrix, count):
    assert symmetric_products(f"{SETUP}param -= ({matrix}) @ param") == count


def test_a_processor_without_bfloat16_multiplies_the_rounded_factors_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch, "bmm", None)
    factor = torch.randn(2, 8, 8).bfloat16()
    result = algebra_for(library_of(factor), factor).product("bfloat16", None, factor, factor)
    assert result.equal((factor.float() @ factor.float()).bfloat16())


def test_rounded_polynomials_do_not_commute():
    assert symmetric_products(f"{SETUP}param -= (A + A @ A) @ A @ param", "bfloat16") == 2


@pytest.mark.parametrize("has_terms", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("library", "dtype"), [("numpy", "float32"), ("torch", "float32"), ("torch", "float64"), ("torch", "bfloat16")]
)
def test_bands_give_the_whole_product(library, dtype, is_transposed, has_terms):
    # Small integers in few places, so that every dtype holds every sum exactly.
    random = np.random.default_rng(0)
    exact = random.integers(-1, 2, (2, 1, 300, 1030)) * (random.random((2, 1, 300, 1030)) < 0.05) * 1.0
    gram = exact @ exact.mT
    arrays = [np.ascontiguousarray(exact.mT) if is_transposed else exact, gram, np.full_like(gram, np.nan)]
    factor, addend, target = (
        torch.tensor(x, dtype=getattr(torch, dtype)) if library == "torch" else x.astype(dtype) for x in arrays
    )
    factor = factor.mT if is_transposed else factor
    algebra, terms = algebra_for(library_of(factor), factor), (addend, 2.0, -1.0) * has_terms
    for product in (algebra.product, algebra.symmetric_product):
        for given in (None, target):
            result = product(dtype, given, factor, factor.mT, *terms)
            assert np.array_equal(algebra.cast("float64", result), gram)


@pytest.mark.parametrize("matmul_dtype", ["full", "bfloat16"])
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_multiple_of_the_identity_is_added_on_the_diagonal_alone(convert, matmul_dtype):
    body = """
        hyper ridge = 1
        A, B = rounded(grad @ transpose(grad) @ grad), rounded(transpose(grad) @ grad @ transpose(grad))
        param += (ridge * eye(rows, columns) + A) @ (B + eye(columns, rows)) @ (A + transpose(B))
    """
    program = native_step(spec_of(body), matmul_dtype=matmul_dtype).unit.variants[-1]
    assert Counter(x.op for x in find(as_calls(program).values(), ["plus_diagonal", "eye"])) == {"plus_diagonal": 2}
    grads = [np.random.default_rng(0).integers(-1, 2, shape).astype("f4") for shape in [(2, 3, 5), (6, 2)]]
    mine, reference = (
        rule(body)([convert(0 * x) for x in grads], backend=each, matmul_dtype=matmul_dtype)
        for each in ("cpu", "numpy")
    )
    for ridge in (2, 2, 0, -3):
        for opt in (mine, reference):
            opt.step(list(map(convert, grads)), ridge=ridge)
        for found, expected in zip(mine.params, reference.params, strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=0)
