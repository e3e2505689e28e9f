"""The faults that only lowering can find."""

import pytest

import optgen
from optgen.ir.schedule import schedule
from optgen.language import limits
from tests.support.rules import lowered, native_step, spec_of

CASES = [
    ("hyper a = none\nparam -= a * grad", "not-a-number", "a"),
    ("hyper b = (1, 2)\nx, y, z = b\nparam -= x", "bad-unpacking", "b"),
    ("hyper b = (1, 2)\nparam -= b[2]", "bad-index", "2"),
    ("hyper b = 1\nparam -= b[0]", "not-a-tuple", "b"),
    ("hyper i = 1\nparam -= (1, 2)[i]", "not-an-integer", "i"),
    ("state s = 0 per row\ns = grad\nparam -= s", "level-mismatch", "grad"),
    ("state s = 0 per tensor\nif grad > 0:\n    s = 1\nparam -= s", "level-mismatch", "1"),
    ("if norm(grad) > 1:\n    skip\nparam -= grad", "level-mismatch", "skip"),
    ("param -= norm(grad) if grad > 0 else 0", "reduction-under-condition", "grad"),
    ("if step > 1:\n    state s = 0\n    param -= s\nparam -= grad", "not-static", "state s = 0"),
    ('require norm(grad) > 0, "no"\nparam -= grad', "not-static", 'require norm(grad) > 0, "no"'),
    ("x = none if grad > 0 else 1\nparam -= x", "unusable-value", "none if grad > 0 else 1"),
    ("x = grad\nview (-1,)\nparam -= x", "late-view", "view (-1,)"),
    ("view (-1, -1)\nparam -= grad", "bad-view", "(-1, -1)"),
    ('param -= named("(")', "bad-pattern", '"("'),
    ("param -= 2 @ grad", "bad-product", "2 @ grad"),
    ("x = 2 * grad\nparam -= x\nevaluate x", "unusable-value", "x"),
    ("for _ in range(1001):\n    param -= grad\nparam -= 0", "too-large", "1001"),
]


@pytest.mark.parametrize(("body", "code", "text"), CASES)
def test_a_fault_points_at_its_cause(body, code, text):
    with pytest.raises(optgen.SpecError) as caught:
        lowered(spec_of(body))
    (diagnostic,) = caught.value.diagnostics
    span = diagnostic.span
    assert diagnostic.code == code
    assert span.source.text[span.start : span.end].strip("()") == text.strip("()")


def test_nested_loops_are_refused_by_their_size():
    body = "for _ in range(1000):\n    for _ in range(1000):\n        for _ in range(1000):\n            param -= 1"
    with pytest.raises(optgen.SpecError, match="more than 50,000 operations"):
        lowered(spec_of(body))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = 1\nfor _ in range(60):\n    t = (t, t)\nparam -= t == t", "50,000 operations"),
        ("for _ in range(100):\n    param /= norm(param)", "101 passes in a row; the most is 64"),
    ],
)
def test_short_rules_that_grow_fast_are_refused(body, message):
    with pytest.raises(optgen.Error, match=message):
        schedule(native_step(spec_of(body)).unit)


def test_row_state_needs_repeated_ids_summed():
    with pytest.raises(optgen.SpecError, match="state for each row"):
        native_step(
            spec_of("state n = 0 per row\nn += 1\nparam -= grad / n"),
            is_sparse=True,
            lazy=True,
            use_gradient_accumulation=False,
        )


def test_the_deepest_rule_that_the_checker_allows_compiles():
    depth = limits.MAX_EXPRESSION_DEPTH - 5
    for expression in ("sqrt(" * depth + "grad" + ")" * depth, "1 if grad > 0 else " * depth + "0"):
        functions = f"def f(x):\n    return {'abs(' * 40}x{')' * 40}"
        assert native_step(spec_of(f"param -= f({expression})", functions)).unit.variants


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("state s = grad\nparam -= s", "first value of `s` reads the gradient"),
        ("param -= grad * norm(param)", "something other than the gradient across rows"),
        ("param -= grad @ transpose(grad) @ grad", "matrix product"),
    ],
)
def test_a_rule_that_cannot_be_lazy_is_refused_at_its_line(body, reason):
    with pytest.raises(optgen.SpecError, match=f"(?s){reason}.*<spec>:3"):
        native_step(spec_of(body), is_sparse=True, lazy=True)
