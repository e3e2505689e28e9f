"""Short ways to make and run a rule in a test."""

import textwrap
from dataclasses import replace

import numpy as np

from optgen.language.resolve import load_spec, spec_from_text
from optgen.language.settings import configuration_of, known_hypers, loss_input
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.variants import lower_every_shape
from optgen.optimizer import optimizer_class
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.tensors import typical_tensor
from optgen.runtime.native.blueprint import Blueprint

BACKENDS = ["numpy", "cpu", "emulated", "xla"]
NATIVE = ["cpu", "emulated"]


def spec_of(body, functions=""):
    indented = textwrap.indent(textwrap.dedent(body), "    ")
    return spec_from_text(f"{textwrap.dedent(functions)}\noptimizer rule:\n{indented}\n")


def rule(body, functions=""):
    return optimizer_class(spec_of(body, functions))


def lowered(spec, dtype="float32", **settings):
    """Of a spec or a catalogue name: a variant for each kind of shape."""
    spec = load_spec(spec) if isinstance(spec, str) else spec
    values = resolve_settings(spec, settings)
    return lower_every_shape(
        spec, configuration_of(spec, values, loss_input(spec, 1), dtype), known_hypers(spec, values)
    )


def native_step(spec, dtype="float32", grad_dtype=None, is_sparse=False, **settings):
    """Of a spec or a catalogue name, for tensors of every shape."""
    spec = load_spec(spec) if isinstance(spec, str) else spec
    tensor = typical_tensor(dtype, is_sparse=is_sparse)
    tensor = tensor._replace(grad=tensor.grad._replace(dtype=grad_dtype or dtype))
    return plan(spec, [settings_of(spec, resolve_settings(spec, settings), loss_input(spec, 1))], [tensor], "cuda")


def normal(*shapes, seed=0, dtype="float32"):
    generator = np.random.default_rng(seed)
    return [np.asarray(generator.normal(size=shape)).astype(dtype) for shape in shapes]


def contents(opt):
    """Every byte that a step may change, for comparing."""
    states = opt.state.values() if isinstance(opt.state, dict) else opt.state
    params = opt.params.values() if isinstance(opt.params, dict) else opt.params
    arrays = [
        {name: np.asarray(value).tobytes() for name, value in state.items()} for state in (*states, opt.model_state)
    ]
    return [np.asarray(param).tobytes() for param in params], arrays


def blueprint_of(opt):
    """How a GPU would lay out a step of this optimizer, with dense gradients."""
    engine = opt._engine
    return Blueprint(replace(engine.parameters.plan_like_params(engine._groups), target="cuda"))
