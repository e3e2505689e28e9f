"""What the checker accepts. What it refuses is in diagnostics.txt."""

import math

import pytest

from optgen.language.resolve import spec_from_text
from optgen.language.spec import Bounds

COUNTER = "def count():\n state n = 0 per tensor\n n += 1\n return n\n"


def rule(body, above=""):
    lines = [*body.split("\n"), "param -= grad"]
    return spec_from_text(above + "optimizer rule:\n" + "".join(f"    {line}\n" for line in lines))


@pytest.mark.parametrize(
    ("body", "above"),
    [
        ("if step > 1: x = 1\nelif step > 0: x = 2\nelse: x = 3\ny = x", ""),
        ("for i in range(3): x = i\ny = x + i", ""),
        ("x = lr\nhyper lr = 1", ""),
        ("norm = norm(grad)\npi = pi + norm", ""),
        ("if ndim > 1: norm = 1\nelse: x = norm(grad)", ""),
        ("if ndim > 1: state v = 0 per row\nelse: state v = 0\nv += 1", ""),
        ("if ndim > 2: view (shape[0], -1)\nelif ndim < 2: view (1, -1)", ""),
        ("x = clip(grad, hi=1, lo=0) + max(1, 2, 3) + sum(grad, per=row)", ""),
        ("x = count() as first + count() as second + count()", COUNTER),
        ("x = outer() as renamed", COUNTER + "def outer(): return count()\n"),
        ("x = f(1, per=2)", "def f(x, y=(-1, 2 * pi), per=none): return x\n"),
        ("x = f(1)", "def f(x):\n if x: return 0\n else: y = 1\n return y\n"),
        ("for _ in range(2): x = f(1)", "def f(x):\n require x > 0, 'positive'\n return x * grad\n"),
        ("hyper decay = 0\ndefault lazy = abs(decay) < inf\ndefault max_grad_norm = 1", ""),
        ("report size = norm(grad, per=model)\nif size > 1: skip\nevaluate param", ""),
    ],
)
def test_accepted(body, above):
    assert rule(body, above).name == "rule"


def test_a_def_wins_over_a_built_in_function():
    spec = rule("x = norm(1, 2) + sqrt(2)", "def norm(a, b): return a\n")
    assert [(call.function.text, len(callee.parameters)) for call, callee in spec.callees.items()] == [("norm", 2)]


def test_settings():
    settings = rule(
        "hyper lr in (0, inf]  # the rate \n"
        "hyper limits = (-2 ** -1, none) in [-1, 2 * 3)\n"
        "option mode = 'a#b' in ('a#b', 'c')\n"
        "option names = ['x', 'y']\n"
        "option rounds = 2 + 3\n"
        "input loss per model\n"
        "input hessian"
    ).settings
    assert {name: (s.kind, s.default, s.required, s.comment) for name, s in settings.items()} == {
        "lr": ("hyper", None, True, "the rate"),
        "limits": ("hyper", (-0.5, None), False, ""),
        "mode": ("option", "a#b", False, ""),
        "names": ("option", ("x", "y"), False, ""),
        "rounds": ("option", 5, False, ""),
        "loss": ("input", None, False, ""),
        "hessian": ("input", None, False, ""),
    }
    assert settings["lr"].bounds == Bounds(0, math.inf, False, True)
    assert settings["limits"].bounds == Bounds(-1, 6, True, False)
    assert settings["mode"].choices == ("a#b", "c")
    assert (settings["loss"].level, settings["hessian"].level) == ("model", "element")
