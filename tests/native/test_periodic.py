"""A periodic branch costs nothing on the steps that do not take it."""

import numpy as np
import pytest
from click.testing import CliRunner

import optgen
from optgen.bench.case import make_case
from optgen.bench.workloads import Workload
from optgen.cli import main

SHAPES = [(70, 33), (5,), (4, 2, 3, 3)]


@pytest.mark.parametrize(("backend", "stats"), [("cpu", {}), ("emulated", {"stats": True})])
def test_both_forms_give_the_references_results(backend, stats):
    random = np.random.default_rng(0)
    start = [random.normal(size=shape).astype("float32") for shape in SHAPES]
    settings = {"lr": 0.1, "sync_period": 3, **stats}
    ours, reference = (
        optgen.load("lookahead(agc(adamw))")([x.copy() for x in start], backend=each, **settings)
        for each in (backend, "numpy")
    )
    for step in range(7):
        grads = [random.normal(size=shape).astype("float32") for shape in SHAPES]
        grads[1] = grads[1] if step else None  # so that the tensors take the branch on different steps
        ours.step(grads)
        reference.step(grads)
        for found, expected in zip(ours.params, reference.params, strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)
        for name, norms in reference.reports.items():
            np.testing.assert_allclose(ours.reports[name][0], norms[0], rtol=1e-5)


def test_explain_gives_both_costs():
    output = CliRunner().invoke(main, ["explain", "lookahead(agc(adamw))", "--shape", "64,64"]).output
    assert "36 bytes per element" in output
    assert "The steps that do not take its periodic branch move 28." in output


def test_the_norms_of_vectors_do_not_split_the_matrices_pass():
    shapes = Workload([(64, 64), (64,)])
    assert make_case("lookahead(agc(adamw))", shapes, "float32", {}).moved_bytes == 28 * 64 * 64 + 36 * 64
