"""diagnostics.txt holds bad specs, each with its rendered errors. UPDATE_SNAPSHOTS=1 rewrites the renderings."""

import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from optgen.language.diagnostics import Diagnostic, SpecError, suggest
from optgen.language.resolve import spec_from_text
from optgen.language.spec import LANGUAGE
from optgen.language.syntax import Source, Span
from optgen.optimizer import optimizer_class

SNAPSHOTS = Path(__file__).with_name("diagnostics.txt")
CASE = re.compile(r"^=== (?P<title>[^\n]*)\n(?P<spec>.*?)^--- errors\n(?P<errors>.*?)(?=^=== |\Z)", re.M | re.S)
CASES = list(CASE.finditer(SNAPSHOTS.read_text(encoding="utf-8")))


def render(case):
    main, *libraries = re.split(r"^--- (\w+)\.opt\n", case["spec"], flags=re.M)
    with pytest.raises(SpecError) as caught:
        spec = spec_from_text(main, "bad.opt", dict(zip(libraries[::2], libraries[1::2], strict=True)), LANGUAGE)
        optimizer_class(spec)({"w": np.zeros((4, 6))}, backend="numpy")  # Shapes are checked for each tensor.
    return f"{caught.value}\n\n"


@pytest.mark.parametrize("case", CASES, ids=[case["title"] for case in CASES])
def test_snapshot(case):
    errors = render(case)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        updated = case.group().removesuffix(case["errors"]) + errors
        SNAPSHOTS.write_text(SNAPSHOTS.read_text(encoding="utf-8").replace(case.group(), updated), encoding="utf-8")
    assert errors == case["errors"]


def fault_at(text, part):
    return Diagnostic("code", "message", Span(Source("a.opt", text), text.index(part), text.index(part) + len(part)))


@pytest.mark.parametrize(
    ("text", "part", "line", "carets"),
    [
        ("\tx = y\r\n", "y", "    x = y", "        ^"),
        ("\ufeff速度 = 勾配", "勾配", "速度 = 勾配", "       ^^^^"),
        ("m\u0302 = y", "y", "m\u0302 = y", "    ^"),
        ("x = \x1b[2J", "\x1b", "x = \ufffd[2J", "    ^"),
        ("x = (a +\n b)", "(a +\n b)", "x = (a +", "    ^^^^"),
        ("a" * 500 + "b" + "c" * 500, "b", f"...{'a' * 100}b{'c' * 99}...", " " * 103 + "^"),
    ],
    ids=["tab", "wide", "combining", "control", "wrapped", "long"],
)
def test_carets_stand_under_their_text(text, part, line, carets):
    assert str(fault_at(text, part)).splitlines()[3:] == [f"1 | {line}", f"  | {carets}"]


def test_errors_survive_pickling():
    error = SpecError(fault_at("x = y", "x"), fault_at("x = y", "y"))
    assert pickle.loads(pickle.dumps(error)).diagnostics == error.diagnostics


@pytest.mark.parametrize(("name", "expected"), [("LR", "lr"), ("beta", "betas"), ("momentum", None)])
def test_suggest(name, expected):
    assert suggest(name, ["lr", "betas", "eps"]) == (f"did you mean `{expected}`?" if expected else "")
