"""The standalone `reference.py` and `xla.py`: the module that the runtime runs, with `init` and `step` around it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optgen.emit.bundle import bundle
from optgen.emit.python_module import Emitter, Flavor, dict_text, function_text, suffixes
from optgen.emit.python_printer import Printer, literal, quoted
from optgen.emit.render import ascii_identifier, render
from optgen.errors import SettingError
from optgen.ir.link import Unit
from optgen.ir.node import Level, Node, Operand, apply, find
from optgen.ir.program import Program
from optgen.language.diagnostics import SpecError
from optgen.language.settings import all_settings, input_names
from optgen.language.spec import Interval, Spec
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.locality import reads_whole_tensor
from optgen.lowering.lower import Lowered
from optgen.lowering.scope import Requirement
from optgen.plan.driver import plan
from optgen.plan.placeholders import first_fill
from optgen.plan.settings import check_runtime_settings, seed_word, settings_of
from optgen.plan.tensors import typical_tensor


class Context(NamedTuple):
    """What `standalone.py.j2` lays out. All but the name and the docstring is Python."""

    name: str
    docstring: str
    imports: str
    settings: str
    functions: list[str]
    support: str
    rule_table: str
    library: str
    arguments: dict[str, str]  # of `Standalone`


def export_module(spec: Spec, flavor: Flavor, settings: Mapping[str, Any], dtype: str = "float32") -> str:
    """The standalone module for parameters of this dtype and of every shape, with these settings as its defaults."""
    values = resolve_settings(spec, settings)
    if values.get("state_dtype") == "int8":
        raise SettingError("8-bit state depends on each tensor's shape, so only optgen.load has it, not an export")

    def emit(*choices: frozenset[str]) -> str:
        groups = [settings_of(spec, values, inputs) for inputs in choices]
        tensors = [typical_tensor(dtype)._replace(group=group) for group in range(len(groups))]
        step = plan(spec, groups, tensors, "xla" if flavor == "jax" else "numpy").pure
        origins = [(choices[member.tensor.group], member.binding.lowered) for member in step.members]
        return render("standalone.py.j2", **_context(step.unit, flavor, spec, values, origins)._asdict())

    every = input_names(spec)
    per_model = frozenset(name for name in every if spec.settings[name].level == "model")
    if every != per_model:
        # Unless the rule insists on them, or its model-level values depend on it, a step may leave the others out.
        with contextlib.suppress(SpecError, SettingError):
            return emit(every, per_model)
    return emit(every)


def _context(
    unit: Unit, flavor: Flavor, spec: Spec, values: Mapping[str, Any], origins: Sequence[tuple[frozenset[str], Lowered]]
) -> Context:
    """`origins` has, for each of the unit's variants, the inputs that it takes and the rule that it came from."""
    functions, table, modules, used = Emitter(unit, flavor).emit()
    host = Printer("np", on_host=True, used=used)
    choices = []
    for program, suffix, (taken, lowered) in zip(unit.variants, suffixes(unit), origins, strict=True):
        functions.append(_fit(host, program, lowered.requirements, f"fit{suffix}"))
        choices.append(f"({literal(tuple(sorted(taken)))}, fit{suffix})")
    hypers, inputs = all_settings(spec, "hyper"), all_settings(spec, "input")
    defaults = dict_text({name: literal(values[name]) for name in hypers})
    options = dict_text({name: literal(values[name]) for name in all_settings(spec, "option")})
    arguments = {
        "choices": f"[{', '.join(choices)}]",
        "dtype": quoted(next(operand.dtype for operand in unit.variants[0].stores if operand.role == "param")),
        "ranges": dict_text({name: _range(hyper.interval) for name, hyper in hypers.items() if hyper.interval}),
        "seed": literal(seed_word(check_runtime_settings(values).seed)),
        "model_inputs": literal(tuple(name for name in sorted(origins[0][0]) if inputs[name].level == "model")),
        "model_layout": _layout(host, unit.model_states),
        "reports": literal(tuple(unit.reports)),
    }
    refuses_shards = flavor == "jax" and any(reads_whole_tensor(lowered) for _, lowered in origins)
    library = "JAX_WITHOUT_SHARDS" if refuses_shards else flavor.upper()
    imports, support = bundle([*modules, "standalone", f"{flavor}_standalone"], {*used, library, "Standalone"})
    name, docstring = ascii_identifier(spec.name), _docstring(spec.docstring or spec.name)
    settings = f"HYPERS = {defaults}\nOPTIONS = {options}"
    return Context(name, docstring, imports, settings, functions, support, table, library, arguments)


def _docstring(text: str) -> str:
    """The text as the start of a docstring, whatever it holds."""
    lines = (line.encode("unicode_escape").decode().replace('"', '\\"') for line in text.split("\n"))
    return "\n".join(lines)


def _range(interval: Interval) -> str:
    lower, upper = ("<=" if closed else "<" for closed in (interval.includes_lower, interval.includes_upper))
    return (
        f'("{interval}", lambda x: {literal(float(interval.lower))} {lower} x {upper} {literal(float(interval.upper))})'
    )


def _test(host: Printer, condition: Node, failure: str, unknown: str | None = None) -> list[str]:
    """Lines that run `failure` unless the condition holds, and `unknown` if it reads a hyper that is not known yet."""
    lines, (holds,) = host.body([condition])
    lines += [f"if not ({holds}):", f"    {failure}"]
    if not (names := dict.fromkeys(node.attribute.name for node in find([condition], ["hyper"]))):
        return lines
    opening = f"if {' and '.join(f'{quoted(name)} in hypers' for name in names)}:"
    return [opening, *(f"    {line}" for line in lines), *(["else:", f"    {unknown}"] if unknown else [])]


def _fit(host: Printer, program: Program, requirements: Sequence[Requirement], name: str) -> str:
    lines = ["shape = param.shape"]
    for guard, outcome in program.guards.items():
        if outcome is not None:
            lines += _test(host, guard if outcome else apply("not", guard), "return None", "return None")
    for each in requirements:
        lines += _test(host, each.condition, f"raise ValueError({quoted(each.message)})")
    if program.view is None:
        lines.append("view = shape")
    else:
        statements, lengths = host.body(program.view)
        lines += [*statements, f"view = tuple(map(int, [{', '.join(lengths)}]))"]
    layout = _layout(host, program.tensor_states)
    lines += [*host.axes_of("view"), f"return view, {layout}"]
    doc = "If this is the tensor's variant: the shape that the rule sees, and each state's shape, fill and dtype."
    return function_text(f"{name}(param, name, hypers)", doc, lines)


def _layout(host: Printer, states: Sequence[Operand]) -> str:
    def entry(state: Operand) -> str:
        axes = {Level.ROW: "1", Level.COLUMN: "2", Level.MATRIX: "1, 2"}.get(state.level)
        like = f"{host.use('reduced')}(view, {axes})" if axes else "param" if state.level == Level.ELEMENT else "()"
        like = host.level_shape(state.level) if state.level.has_own_shape else like
        dtype = "int32" if state.name == "step" else state.dtype
        return f"({like}, {literal(first_fill(state, states))}, {quoted(dtype)})"

    return dict_text({state.name: entry(state) for state in states})
