"""Warnings about specs that compile."""

import pickle
import textwrap

import pytest
from click.testing import CliRunner

import optgen
from optgen.bundled import bundled
from optgen.cli import main
from optgen.language.imports import wrappers
from optgen.language.lint import lint
from optgen.language.resolve import catalogue, load_spec, spec_from_text, step_options

TYPO = "optimizer typo:\n    state m = 0\n    mm = 0.9 * m + grad\n    param -= m\n"
GRAM = "state L = zeros(rows, rows)\nL = lerp(L, 0.5 * grad @ transpose(grad), 0.1)\n"


def found(body, before=""):
    spec = spec_from_text(f"{before}optimizer rule:\n{textwrap.indent(body, '    ')}\n")
    return [(each.code, each.span.source.text[each.span.start : each.span.end]) for each in lint(spec)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x = grad\nx = 2 * grad\nparam -= x", [("unused-value", "x")]),
        ("a, b = grad, 1\nparam -= a", [("unused-value", "b")]),
        ("param -= grad\ngrad *= 2", [("unused-value", "grad")]),
        ("x = grad\nif step > 1:\n    x = 0\nparam -= x", []),
        ("x, y = grad, 0\nfor i in range(3):\n    x += y\n    y = x\nparam -= x", []),
        ("_, _spare, x = 1, 2, grad\nreport n = norm(x)\nparam -= x", []),
        ("hyper lr = 1\noption on = true\nparam -= grad", [("unused-setting", "lr"), ("unused-setting", "on")]),
        ("input x\nparam -= grad", [("unused-setting", "x")]),
        ("state v = 0\nv = 0.9 * v + grad ** 2\nparam -= grad", [("unused-state", "v")]),
        ("state v = 0\nv += param\nevaluate v\nparam -= grad", []),
        ("state m = 0\nparam -= grad + m", [("unassigned-state", "m")]),
        ("state start = param\nstate P = normal(rows, rows)\nparam -= P @ grad + start", []),
        ("hyper lr = 1\nstate first = lr per tensor\nparam -= lr / first * grad", []),
        ("state m = 0\nm = 0.9 * m + 1\nparam -= m", [("ignored-gradient", "param")]),
        ("state m = 0\nparam -= m\nm = grad", []),
        ("if grad > 0:\n    param -= 1", []),
        (GRAM + "param -= (L + eye(rows)) ** -0.25 @ grad", [("gram-power", "(L + eye(rows)) ** -0.25")]),
        (GRAM + "option p = 4\nparam -= L ** (-1 / p) @ grad", [("gram-power", "L ** (-1 / p)")]),
        ("param -= grad @ rsqrt(transpose(grad) @ grad)", [("gram-power", "rsqrt(transpose(grad) @ grad)")]),
        (GRAM + "param -= L ** 2 @ grad / sqrt(sum(L ** 2)) / transpose(diagonal(L)) ** 0.5", []),
    ],
)
def test_warnings(body, expected):
    assert found(body) == expected


@pytest.mark.parametrize(
    ("body", "is_misused"),
    [
        ("param -= adam(grad)", True),
        ("param = adam(grad)", True),
        ("param *= 0.99\n_, update = split_decay(adam(grad))\nparam = param - 0.1 * sign(update)", True),
        ("param += adam(grad)", False),
        ("param -= adam(-grad)", False),
        ("change = adam(grad)\nchange = -change\nparam -= change", False),
        ("change = adam(grad)\nparam += change\nparam -= change / 2", False),
        ("param -= norm(adam(grad)) * sign(grad)", False),
    ],
)
def test_a_change_that_is_not_added(body, is_misused):
    assert found(body, "from adam import adam\n") == [("misused-change", body.splitlines()[-1])] * is_misused


def test_defs_are_checked_too():
    before = "def f(x, unread):\n    y = x\n    return x * grad\n"
    assert found("grad *= 2\nparam -= f(1, 2)", before) == [("unused-value", "unread"), ("unused-value", "y")]


def test_the_gradient_is_followed_through_a_long_chain_and_warnings_are_capped():
    states = "".join(f"state s{i} = 0\n" for i in range(1001))
    delays = "".join(f"s{i} = s{i + 1}\nunused = 1\n" for i in range(1000))
    assert found(f"{states}param -= s0\n{delays}s1000 = grad") == [("unused-value", "unused")] * 20


def test_nothing_bundled_has_a_warning():
    combinations = [f"{name}({', '.join(['sgd'] * len(each.parameters))})" for name, each in wrappers().items()]
    adapters = [str(path) for path in (bundled("specs") / "optax").iterdir()]
    specs = [step_options(), *map(load_spec, [*catalogue(), *combinations, *adapters])]
    assert [str(warning) for spec in specs for warning in lint(spec)] == []


@pytest.mark.parametrize("interface", [optgen, optgen.torch, optgen.optax], ids=lambda module: module.__name__)
def test_loading_warns_at_the_users_line(interface):
    with pytest.warns(optgen.SpecWarning) as caught:
        interface.load(TYPO)
    assert {each.filename for each in caught} == {__file__}
    warnings = [pickle.loads(pickle.dumps(each.message)) for each in caught]
    assert [each.diagnostic.code for each in warnings] == ["unassigned-state", "unused-value", "ignored-gradient"]
    assert str(warnings[1]) == textwrap.dedent("""\
        warning[unused-value]: the value given to `mm` is never used
         --> <spec>:3:5
          |
        3 |     mm = 0.9 * m + grad
          |     ^^
        help: did you mean `m`?""")


@pytest.mark.parametrize("command", [["list"], ["explain"], ["compile", "--backend", "numpy"]], ids=lambda x: x[0])
def test_commands_print_warnings_and_go_on(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.opt").write_text(TYPO)
    result = CliRunner().invoke(main, [*command, "graft(typo.opt, typo.opt)"])
    assert result.exit_code == 0
    assert result.stderr.startswith("warning[unassigned-state]: the state `m` is never assigned")
    assert result.stderr.count("warning[unused-value]") == 1
