"""The standalone `reference.py` and `xla.py`: the module that the runtime runs, with `init` and `step` around it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optgen.backends.placeholders import first_fill, keeping_edits
from optgen.backends.python_module import Flavor, Function, dict_lines, emit_module, suffixes
from optgen.backends.python_printer import Printer, literal, quoted
from optgen.compiler import Storage, optimize, specialize, working_dtype
from optgen.errors import SettingError
from optgen.ir.link import Unit, link
from optgen.ir.node import Level, Node, Operand, apply, find
from optgen.ir.program import Program
from optgen.language.diagnostics import SpecError
from optgen.language.settings import all_settings, input_names, known_hypers, variant_of
from optgen.language.spec import Interval, Spec
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.locality import reads_whole_tensor
from optgen.lowering.lower import lower_every_shape
from optgen.lowering.scope import Requirement
from optgen.runtime.groups import check_runtime_settings, seed_word

_HOST = Printer("np", on_host=True)


def export_module(spec: Spec, flavor: Flavor, settings: Mapping[str, Any], dtype: str = "float32") -> str:
    """The standalone module for parameters of this dtype and of every shape, with these settings as its defaults."""
    values = resolve_settings(spec, settings)
    storage = export_storage(values, dtype)

    def emit(*choices: frozenset[str]) -> str:
        variants = [variant_of(spec, values, inputs, working_dtype(dtype)) for inputs in choices]
        pairs = [(v, each) for v in variants for each in lower_every_shape(spec, v, known_hypers(spec, values))]
        specialized = [specialize(each, storage) for _, each in pairs]
        programs = [keeping_edits(each.program, each) for each in specialized]
        unit = link(tuple(map(optimize, programs) if flavor == "jax" else programs))
        required, given = [each.requirements for _, each in pairs], [variant.inputs for variant, _ in pairs]
        reads_whole_tensors = any(reads_whole_tensor(each) for _, each in pairs)
        return _emit_standalone(unit, flavor, spec, values, required, given, reads_whole_tensors)

    every = input_names(spec)
    per_model = frozenset(name for name in every if spec.settings[name].level == "model")
    if every != per_model:
        # Unless the rule insists on them, or its model-level values depend on it, a step may leave the others out.
        with contextlib.suppress(SpecError, SettingError):
            return emit(every, per_model)
    return emit(every)


def export_storage(values: Mapping[str, Any], dtype: str) -> Storage:
    runtime = check_runtime_settings(values)
    if runtime.state_dtype == "int8":
        raise SettingError("8-bit state depends on each tensor's shape, so only optgen.load has it, not an export")
    return Storage(dtype, dtype, runtime.state_dtype, runtime.master_weights, matmul=runtime.matmul_dtype)


def _emit_standalone(
    unit: Unit,
    flavor: Flavor,
    spec: Spec,
    values: Mapping[str, Any],
    requirements: Sequence[Sequence[Requirement]],
    inputs: Sequence[Collection[str]],
    reads_whole_tensors: bool,
) -> str:
    """The unit's variants are dense ones from `lower_every_shape`.

    `requirements` and `inputs` have, for each in turn, what it requires and the inputs that it was lowered with.
    """
    hypers = all_settings(spec, "hyper")
    functions = []
    for program, suffix, required in zip(unit.variants, suffixes(unit), requirements, strict=True):
        functions += [_selects(program, suffix), _view(program, suffix, required), _fresh(program, suffix)]
    given = [tuple(sorted(names)) for names in inputs]
    levels = {
        name: setting.level for name, setting in all_settings(spec, "input").items() if name in set().union(*given)
    }
    return emit_module(
        unit,
        flavor,
        functions=functions,
        reads_whole_tensors=reads_whole_tensors,
        suffixes=suffixes(unit),
        docstring=_docstring(spec.docstring),
        defaults=dict_lines({name: _default(values[name]) for name in hypers}, "HYPERS = "),
        options=dict_lines({name: literal(values[name]) for name in all_settings(spec, "option")}, "OPTIONS = "),
        ranges=dict_lines({name: _range(s.interval) for name, s in hypers.items() if s.interval}, "RANGES = "),
        seed=literal(seed_word(check_runtime_settings(values).seed)),
        given=literal(tuple(given)),
        tensor_inputs=literal(tuple(name for name, level in levels.items() if level != "model")),
        model_inputs=literal(tuple(name for name, level in levels.items() if level == "model")),
        model_state=dict_lines(_allocations(unit.model_states), "model = "),
        reports=literal(tuple(unit.reports)),
        dtypes=literal(tuple(next(o.dtype for o in p.stores if o.role == "param") for p in unit.variants)),
    )


def _docstring(text: str) -> str:
    """The text as the start of a docstring, whatever it holds."""
    lines = (line.encode("unicode_escape").decode().replace('"', '\\"') for line in text.split("\n"))
    return "\n".join(lines)


def _default(value: object) -> str:
    """A schedule or an array cannot be written down, so each step has to be given that number."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_default, value))}{',' * (len(value) == 1)})"
    return literal(value) if value is None or isinstance(value, float) else "REQUIRED"


def _range(interval: Interval) -> str:
    lower, upper = ("<=" if closed else "<" for closed in (interval.includes_lower, interval.includes_upper))
    return (
        f'("{interval}", lambda x: {literal(float(interval.lower))} {lower} x {upper} {literal(float(interval.upper))})'
    )


def _test(condition: Node, failure: str, unknown: str | None = None) -> list[str]:
    """Lines that run `failure` unless the condition holds, and `unknown` if it reads a traced hyper."""
    lines, (holds,) = _HOST.body([condition])
    lines += [f"if not ({holds}):", f"    {failure}"]
    if not (names := dict.fromkeys(node.attribute.name for node in find([condition], ["hyper"]))):
        return lines
    opening = f"if is_known(hypers, {', '.join(map(quoted, names))}):"
    return [opening, *(f"    {line}" for line in lines), *(["else:", f"    {unknown}"] if unknown else [])]


def _selects(program: Program, suffix: str) -> Function:
    guards = [g if outcome else apply("not", g) for g, outcome in program.guards.items() if outcome is not None]
    lines = [line for guard in guards for line in _test(guard, "return False", "return False")]
    doc = "Whether this is the variant for such a tensor."
    return Function(f"selects{suffix}", "shape, name, hypers", doc, [*lines, "return True"])


def _view(program: Program, suffix: str, requirements: Sequence[Requirement]) -> Function:
    lines = [
        line for each in requirements for line in _test(each.condition, f"raise ValueError({quoted(each.message)})")
    ]
    if program.view is None:
        lines.append("return shape")
    else:
        statements, lengths = _HOST.body(program.view)
        lines += [*statements, f"return tuple(map(int, [{', '.join(lengths)}]))"]
    doc = "The shape that the rule sees, once its requirements are met."
    return Function(f"checked_view{suffix}", "shape, hypers", doc, lines)


def _fresh(program: Program, suffix: str) -> Function:
    entries = _allocations(program.tensor_states)
    return Function(f"fresh_state{suffix}", "param, view", "A tensor's state before any step.", dict_lines(entries))


def _allocations(states: Sequence[Operand]) -> dict[str, str]:
    return {operand.name: _allocation(operand, first_fill(operand, states)) for operand in states}


def _allocation(operand: Operand, fill: float) -> str:
    reduced_axes = {Level.ROW: "1", Level.COLUMN: "2", Level.MATRIX: "1, 2"}
    shapes = {Level.ELEMENT: "param"} | {level: f"reduced(view, {axes})" for level, axes in reduced_axes.items()}
    dtype = "int32" if operand.name == "step" else operand.dtype
    return f"full({shapes.get(operand.level, '()')}, {literal(fill)}, {quoted(dtype)})"
