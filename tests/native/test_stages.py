"""Rules whose matrix products take several stages of the host library, with fused kernels between them."""

import numpy as np
import pytest

import optgen
from optgen.ir.stages import MatrixProducts, Pass
from optgen.plan import waves
from tests.support.rules import NATIVE, contents, native_step, normal, rule, spec_of
from tests.support.staged_rules import CLIPPED_BETWEEN, ROTATED_ADAM

THREE_STAGES = """
    state size = 0 per row
    X = grad
    for _ in range(3):
        X = X @ transpose(grad) @ grad
        size = 0.5 * size + mean(X ** 2, per=row)
        X = X / sqrt(size + mean(X ** 2, per=model))
    param -= X
"""
UNEVEN = """
    X = grad
    if ndim >= 2:
        X = X @ transpose(X) @ X
    X = X / norm(X, per=model)
    if ndim == 3:
        X = X @ transpose(grad) @ grad
    param -= X
"""
SCALED_BETWEEN = "cubed = grad @ transpose(grad) @ grad\nparam -= abs(cubed) @ transpose(grad) @ grad"
MATRICES = [(5, 7), (2, 6, 3), (5, 7), (70, 33)]
CASES = {
    "rotated Adam": (ROTATED_ADAM, MATRICES),
    "clipped between": (CLIPPED_BETWEEN, MATRICES),
    "three stages": (THREE_STAGES, MATRICES),
    "uneven": (UNEVEN, [*MATRICES, (9,)]),
}


def stage_count(spec, **settings):
    return sum(isinstance(stage, MatrixProducts) for stage in native_step(spec, **settings).schedule.stages)


def trained(body, shapes, backend, **settings):
    opt = rule(body)(normal(*shapes, dtype="float64"), backend=backend, **settings)
    for seed in (1, 2, 3):
        opt.step(normal(*shapes, seed=seed, dtype="float64"))
    return opt


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("case", CASES)
def test_stages_agree_with_the_reference(case, backend):
    actual, expected = (trained(*CASES[case], each) for each in (backend, "numpy"))
    for param, reference in zip(actual.params, expected.params, strict=True):
        np.testing.assert_allclose(param, reference, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("body", "count"), [(ROTATED_ADAM, 2), (CLIPPED_BETWEEN, 2), (THREE_STAGES, 3), (SCALED_BETWEEN, 1)]
)
def test_a_stage_is_added_for_a_model_level_value_or_for_enough_elementwise_work(body, count):
    assert stage_count(spec_of(body)) == count


@pytest.mark.parametrize("name", ["muon", "muon_adamw", "normuon"])
def test_an_iteration_of_products_is_one_stage(name):
    assert stage_count(name) == 1


def test_the_work_between_two_stages_is_one_pass():
    stages = native_step(spec_of(ROTATED_ADAM)).schedule.stages
    first, second = (index for index, stage in enumerate(stages) if isinstance(stage, MatrixProducts))
    assert [type(stage) for stage in stages[first + 1 : second]] == [Pass]


def test_waves_change_no_result_of_several_stages(monkeypatch):
    whole = trained(ROTATED_ADAM, MATRICES, "cpu")
    monkeypatch.setattr(waves, "SCRATCH_LIMIT", 16)
    assert contents(trained(ROTATED_ADAM, MATRICES, "cpu")) == contents(whole)


def test_a_skipped_step_stores_nothing_in_any_stage():
    opt = trained(ROTATED_ADAM, MATRICES, "cpu", skip_nonfinite=True)
    before = contents(opt)
    grads = normal(*MATRICES, dtype="float64")
    grads[-1][0, 0] = np.inf
    opt.step(grads)
    assert contents(opt) == before


def test_products_that_wait_for_those_of_other_tensors_are_refused():
    body = """
        X = grad
        if ndim == 2:
            X = X @ transpose(X) @ X
        X = X / norm(X, per=model)
        if ndim == 3:
            X = X @ transpose(X) @ X
        param -= X
    """
    with pytest.raises(optgen.SettingError, match="wait for a model-level reduction"):
        trained(body, MATRICES, "cpu")
