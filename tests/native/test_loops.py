"""How a pass's work is divided among loops over the lanes."""

import re

import numpy as np
import pytest

from optgen.emit.native.module import emit_cpp
from tests.support.rules import NATIVE, blueprint_of, normal, rule

SHAPES = [(3, 100), (7,)]


def stepped(kind, backend, **settings):
    opt = kind(normal(*SHAPES), backend=backend, **settings)
    opt.step(normal(*SHAPES, seed=1))
    return opt


def assert_as_the_reference(kind, backend, **settings):
    found, expected = (stepped(kind, each, **settings) for each in (backend, "numpy"))
    for a, b in zip(found.params, expected.params, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-6)
    return emit_cpp(blueprint_of(found).schedule)


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("mode", [0, 1])
def test_a_function_runs_only_if_its_branch_is_taken(backend, mode):
    branching = rule("""
        hyper mode = 0
        on_both_sides = tanh(grad)
        param -= sin(grad) + on_both_sides if mode == 1 else cos(grad) * on_both_sides
    """)
    source = assert_as_the_reference(branching, backend, mode=mode)
    tests = {name: test for test, name in re.findall(r"(?:if \((\S+)\) )?map_lanes.*return (\w+)\(x\)", source)}
    assert tests["tanh"] == ""
    assert tests["cos"] == f"!{tests['sin']}"


@pytest.mark.parametrize("mode", [0, 1])
def test_many_reductions_are_spread_over_loops_that_share_their_work(mode):
    """The first loop needs the function in only one branch, and the last always does."""
    lines = ["hyper mode = 0", "bent = tanh(grad)", "x = bent if mode == 1 else grad", "is_up = grad > 0", "total = 0"]
    for count in range(1, 40):
        lines += [f"x = x / 2 + (param if is_up else {count})", "total += mean(x) / 4000"]
    source = assert_as_the_reference(
        rule("\n".join([*lines, "param -= total + mean(bent * x) / 100"])), "cpu", mode=mode
    )
    assert source.count("return tanh(x)") == 1
    assert [loop.count("add(") for loop in source.split("FOR_LANES") if "// to sum" in loop] == [16, 16, 8]
