"""Compiled packages and a pickled class, as optgen 0.1.0 wrote them, give the results that they gave there."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen.emit.python_module import execute
from optgen.export import Request, compile_package
from optgen.language.resolve import spec_from_text
from optgen.language.spec import LANGUAGE

RELEASED = Path(__file__).parent / "released"
# The rule's five sums, three digits each, for a gradient of ones with shape (2, 3).
BROADCAST_FIRST, OWN_SHAPES = 6_006_012_012_018, 1_001_012_006_018


def stepped(Optimizer, grad, backend="numpy"):
    opt = Optimizer([np.zeros_like(grad)], backend=backend)
    opt.step([grad])
    return opt.params[0].ravel().tolist()


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_package_keeps_the_meaning_that_it_was_compiled_with(backend):
    Optimizer = runpy.run_path(RELEASED / "broadcasting-0.1.0.txt")["Optimizer"]
    assert stepped(Optimizer, np.ones((2, 3)), backend) == [BROADCAST_FIRST] * 6


def test_a_package_of_the_catalogue_steps_as_it_did():
    Optimizer = runpy.run_path(RELEASED / "normuon-0.1.0.txt")["Optimizer"]
    expected = [0.009604228544172796, -0.008883821538593779, -0.008441703855086611, -0.007696738305238209]
    assert stepped(Optimizer, np.arange(4.0).reshape(2, 1, 2)) == pytest.approx(expected, rel=1e-12)


def test_a_new_package_of_the_same_text_has_todays_meaning():
    spec = spec_from_text(runpy.run_path(RELEASED / "broadcasting-0.1.0.txt")["SOURCE"])
    package = execute(compile_package(Request(spec, backends=["numpy"])).files["__init__.py"])
    assert stepped(package.Optimizer, np.ones((2, 3))) == [OWN_SHAPES] * 6


def test_a_pickled_class_keeps_its_meaning_through_another_pickle(tmp_path):
    torch = pytest.importorskip("torch")
    old = pickle.loads((RELEASED / "broadcasting-0.1.0.pickle").read_bytes())
    (tmp_path / "new.opt").write_text(old.spec.source.text)
    for cls, expected in ((old, BROADCAST_FIRST), (optgen.torch.load(tmp_path / "new.opt"), OWN_SHAPES)):
        param = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
        param.grad = torch.ones_like(param)
        pickle.loads(pickle.dumps(cls))([param]).step()
        assert (param == expected).all()


def test_a_package_of_a_later_language_is_refused():
    with pytest.raises(optgen.Error, match=f"version {LANGUAGE + 1} of the language"):
        spec_from_text("optimizer later:\n    param -= grad\n", "later.opt", {}, language=LANGUAGE + 1)
