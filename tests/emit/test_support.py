"""The fixed code in optgen/emit/support, and what the exports import of it."""

import ast
import builtins
import dis
import importlib
import types
from pathlib import Path

import pytest

from optgen.emit import support
from optgen.emit.python import export_module
from optgen.emit.python_module import Emitter, execute
from optgen.emit.python_printer import RESERVED
from optgen.language.resolve import load_spec
from tests.support.whole_array import EVERYTHING, draw, optimizer, spec_of

flavors = pytest.mark.parametrize("flavor", ["numpy", "jax"])
MODULES = [path.stem for path in Path(support.__file__).parent.glob("[!_]*.py")]


def globals_read(code):
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(globals_read(each) for each in code.co_consts if isinstance(each, types.CodeType)))


@pytest.mark.parametrize("module", MODULES)
def test_a_support_module_imports_nothing_of_optgen(module):
    path = Path(importlib.import_module(f"{support.__name__}.{module}").__file__)
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert "optgen" not in {name.split(".")[0] for name in names}


@flavors
@pytest.mark.parametrize("name", ["everything", "muon_adamw", "adafactor", "prodigy"])
def test_an_export_defines_every_name_that_it_reads(flavor, name):
    spec = spec_of(EVERYTHING) if name == "everything" else load_spec(name)
    source = export_module(spec, flavor, {"max_grad_norm": 1.0}, "bfloat16")
    assert globals_read(compile(source, name, "exec")) <= {*vars(execute(source)), *vars(builtins)}


@flavors
def test_an_export_holds_only_what_its_rule_needs(flavor):
    plain, clipped = (vars(execute(export_module(load_spec("adamw"), flavor, x))) for x in ({}, {"max_grad_norm": 1}))
    assert "sum_squares_of" in clipped
    assert not {"sum_of", "math", "ml_dtypes"} & plain.keys()
    assert not {"Part", "restricted", "product", "positions", "across_shards"} & clipped.keys()


@flavors
def test_text_that_looks_like_a_call_picks_no_helper(flavor):
    spec = spec_of('hyper lr = 1\nrequire lr > 0, "product(*batch) is too small"\nparam -= lr * grad')
    assert "product" not in vars(execute(export_module(spec, flavor, {})))


@flavors
def test_no_variable_can_hide_a_helper(flavor):
    opt = optimizer(EVERYTHING, draw([(2, 64)], 0), "numpy", state_dtype="int8")
    opt.step(draw([(2, 64)], 1))
    emitter = Emitter(opt._engine._prepared[0].runner.step.unit, flavor, has_shards=flavor == "jax")
    assert {"positions", "block_max"} <= emitter.emit().used
    assert emitter.printer.used - {"Dense", "NumPyRule", "JaxRule"} <= RESERVED


def test_a_hyper_cannot_hide_the_helper_that_gives_a_state_s_shape():
    body = 'hyper reduced = 0.5\nrequire reduced > 0, "x"\nstate r = 1 per row\nr *= reduced\nparam -= r'
    module, params = execute(export_module(spec_of(body), "numpy", {})), draw([(2, 3)], 0)
    assert module.init(params)["tensors"][0]["r"].shape == (2, 1)
