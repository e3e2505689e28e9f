"""The harness on rules with decompositions, branches and state of their own shape."""

import functools

import pytest

from optgen.check.case import Case, CaseTensor
from optgen.check.cases import draw_cases
from optgen.check.harness import check_cases
from optgen.language.resolve import load_spec
from tests.support.matrix_rules import MATRIX_RULES
from tests.support.rules import spec_of


@functools.cache
def drawn(name):
    spec = spec_of(MATRIX_RULES[name])
    return spec, draw_cases(spec, 4, 0, {})


@pytest.mark.parametrize(("name", "backend"), [*((name, "numpy") for name in MATRIX_RULES), ("rotated", "xla")])
def test_matrix_rules(name, backend):
    spec, cases = drawn(name)
    result = check_cases(spec, backend, cases[:1] if backend == "xla" else cases, print)  # XLA compiles for every case
    assert result.status == "passed", result.text


def test_a_tie_that_is_exact_does_not_fail_a_chain_of_products():
    body = """
        S = grad @ transpose(grad)
        lengths = norm(S, per=row)
        param += S @ (S @ (S @ (lengths == amax(lengths, per=matrix))))
    """
    result = check_cases(spec_of(body), "numpy", [Case((CaseTensor((4, 6)),))], print)
    assert result.status == "passed", result.text


def test_the_samples_take_both_sides_of_a_branch_that_rounding_could_turn():
    """Kron tests `waited >= 1 / share`, with both at 1. For this shape, twelve coin tosses all fell on one side."""
    result = check_cases(load_spec("psgd_kron"), "numpy", [Case((CaseTensor((63, 7), seed=10),))], print)
    assert result.status == "passed", result.text


def test_some_sample_takes_the_side_of_every_exact_tie():
    """A fit of Kron's has three ties. In this case, no sample that chose their sides apart met all of them."""
    tensors = *[CaseTensor(grads=(None, None))] * 3, CaseTensor((17, 15), grads=("small", "normal"), seed=74)
    case = Case(tensors, {"precondition_lr": 0.9}, steps=({}, {}))
    result = check_cases(load_spec("psgd_kron"), "numpy", [case], print)
    assert result.status == "passed", result.text


def test_8_bit_moments_of_their_own_shape():
    case = Case((CaseTensor((4, 32), grads=("normal",) * 2),), {"state_dtype": "int8", "rank": 2}, steps=({}, {}))
    result = check_cases(load_spec("galore"), "numpy", [case], print)
    assert result.status == "passed", result.text
