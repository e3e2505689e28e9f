"""Costly branches, which the host settles before a step, and the kernels over shapes other than the tensor's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from optgen.ir.node import find
from optgen.lowering.defaults import resolve_settings
from optgen.plan import waves
from optgen.plan.driver import plan
from optgen.plan.forecast import forecast, period
from optgen.plan.settings import settings_of
from optgen.plan.tensors import typical_tensor
from optgen.runtime.native.algebra import Algebra
from tests.support.rules import contents, normal, rule, spec_of
from tests.support.staged_rules import DRIFTING, PRECONDITIONED

SHAPES = [(5, 7), (5, 7), (2, 6, 3), (4,)]


def gradients(step, absent=()):
    return [None if (step, place) in absent else x for place, x in enumerate(normal(*SHAPES, seed=step, dtype="f8"))]


def trained(body, backend, steps=4, absent=(), convert=np.asarray, **settings):
    opt = rule(body)(list(map(convert, normal(*SHAPES, dtype="f8"))), backend=backend, **settings)
    for step in range(1, steps + 1):
        opt.step([None if x is None else convert(x) for x in gradients(step, absent)])
    return opt


def assert_agree(actual, expected):
    for mine, theirs in zip([actual.params, *actual.state], [expected.params, *expected.state], strict=True):
        for key in mine if isinstance(mine, dict) else range(len(mine)):
            np.testing.assert_allclose(mine[key], theirs[key], rtol=1e-9, atol=1e-11, err_msg=str(key))


@pytest.fixture
def decomposed(monkeypatch):
    """How many matrices each call of a decomposition has got."""
    counts, decompose = [], Algebra.decompose

    def counting(self, op, rank, parts, matrices):
        counts.append(int(np.prod(matrices.shape[:-2])))
        return decompose(self, op, rank, parts, matrices)

    monkeypatch.setattr(Algebra, "decompose", counting)
    return counts


def step_of(body, shape=(8, 6), **settings):
    spec = spec_of(body)
    groups = [settings_of(spec, resolve_settings(spec, settings), ())]
    return plan(spec, groups, [typical_tensor("float32", shape)], "cpu")


@pytest.mark.parametrize(("backend", "convert"), [("cpu", np.asarray), ("cpu", torch.tensor), ("emulated", np.asarray)])
def test_other_shapes_agree_with_the_reference(backend, convert):
    assert_agree(trained(PRECONDITIONED, backend, 2, convert=convert), trained(PRECONDITIONED, "numpy", 2))


def test_a_refresh_runs_only_for_the_tensors_that_take_it(decomposed):
    absent = {(2, 1)}  # From then on the second tensor is a step behind.
    opt = trained(PRECONDITIONED, "cpu", 1)
    for step, matrices in ((2, 4), (3, 1), (4, 4)):
        decomposed.clear()
        opt.step(gradients(step, absent))
        assert sum(decomposed) == matrices + (step == 2)  # On step 2 it is in a batch with the first.
    assert_agree(opt, trained(PRECONDITIONED, "numpy", 4, absent))


def test_an_edited_count_is_followed():
    pair = [trained(PRECONDITIONED, backend, 2) for backend in ("cpu", "numpy")]
    for opt in pair:
        for state in opt.state:
            state["step"][...] = 7
        opt.step(gradients(3))
    assert_agree(*pair)


def test_a_skipped_refresh_stores_nothing_and_comes_again():
    settings = {"skip_nonfinite": True, "stats": True}
    opt = trained(PRECONDITIONED, "cpu", 1, **settings)
    before, grads = contents(opt), gradients(2)
    grads[0][0, 0] = np.nan
    assert not opt.step(grads)
    assert contents(opt) == before
    opt.step(gradients(2))
    reference = trained(PRECONDITIONED, "numpy", 2, **settings)
    assert_agree(opt, reference)
    np.testing.assert_allclose(opt.reports["update_norms"], reference.reports["update_norms"], rtol=1e-9)


def test_a_condition_on_values_is_probed(decomposed):
    opt = trained(DRIFTING, "cpu", 6)
    refreshes = [int(state["refreshes"]) for state in opt.state]
    assert 0 < sum(refreshes) < 3 * len(SHAPES)
    assert sum(decomposed) == sum(refreshes) + refreshes[2]  # That tensor is a stack of two.
    assert_agree(opt, trained(DRIFTING, "numpy", 6))


def test_waves_and_lone_matrices_change_no_result(monkeypatch):
    whole = trained(PRECONDITIONED, "cpu")
    monkeypatch.setattr(waves, "SCRATCH_LIMIT", 16)
    assert contents(trained(PRECONDITIONED, "cpu")) == contents(whole)


def test_a_step_that_may_be_skipped_still_runs_in_waves(monkeypatch):
    monkeypatch.setattr(waves, "SCRATCH_LIMIT", 16)
    step = step_of(PRECONDITIONED, skip_nonfinite=True, stats=True)
    assert replace(step, members=step.members * 3).waves.count == 3


def test_an_ordinary_step_reads_its_basis_where_it_lies_and_fuses_the_rest():
    step = step_of(PRECONDITIONED)
    ordinary = next(each.program for each in forecast(step.bindings[0]) if 3 in each.steps)
    *frames, own = step.running([ordinary]).unit.variants
    assert {frame.frame.lengths for frame in frames} == {"(rows, rows)", "(rows, 2)"}
    assert "Q" not in {operand.name for program in (*frames, own) for operand in program.operands}
    assert {node.attribute.name for node in find(own.products.outputs.values(), ["load"])} >= {"Q", "grad"}


def test_a_state_that_is_replaced_early_is_copied_for_the_library():
    body = """
        state L = zeros(rows, rows)
        X = grad @ transpose(grad) @ grad
        param -= L @ (X / (1 + abs(X) + X ** 2))
        L = 0.5 * L + grad @ transpose(grad)
    """
    assert_agree(trained(body, "cpu", 2), trained(body, "numpy", 2))


@pytest.mark.parametrize(("every", "expected"), [(10, 10), (1, 1), (500, 1)])
def test_the_period_of_refreshes(every, expected):
    body = f"state Q = eye(rows)\nif step % {every} == 0:\n    Q, _ = qr(grad @ transpose(grad))\nparam -= Q @ grad"
    assert period(step_of(body).bindings[0], longest=200) == expected


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_the_short_side_of_an_svd_is_found_alone(convert):
    body = """
        U, S, V = svd(grad, 2)
        state P = zeros(rows if rows < columns else columns, 2)
        P = (U if rows < columns else V) * (1 + S)
        param += 0
    """
    grads = normal((3, 3, 8), (3, 8, 3), dtype="f8")
    grads[0][1], grads[1][1] = np.nan, np.inf
    mine, reference = (
        rule(body)([convert(np.zeros_like(x)) for x in grads], backend=each) for each in ("cpu", "numpy")
    )
    for opt in (mine, reference):
        opt.step(list(map(convert, grads)))
    for found, expected in zip(mine.state, reference.state, strict=True):
        np.testing.assert_allclose(found["P"], expected["P"], rtol=1e-9)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_decomposition_that_does_not_converge_raises_nothing(monkeypatch, failures):
    eigh, left = np.linalg.eigh, iter(range(failures))

    def failing(matrices):
        if next(left, None) is not None:
            raise np.linalg.LinAlgError
        return eigh(matrices)

    monkeypatch.setattr(np.linalg, "eigh", failing)
    opt = rule("param = eigh(grad)[1]")([np.zeros((2, 2), "f4")], backend="cpu")
    opt.step([np.float32([[3, 0], [0, 1]])])
    np.testing.assert_array_equal(opt.params[0], np.eye(2) if failures == 1 else np.nan)
