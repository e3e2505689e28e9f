"""The standalone `reference.py` and `xla.py`: each variant's update, with `init` and `step` around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from optgen.emit.python_module import Flavor, suffixes
from optgen.emit.python_plain import PlainEmitter
from optgen.emit.python_printer import Printer
from optgen.emit.python_text import dict_text, docstring_text, filled, literal, quoted
from optgen.emit.render import ascii_identifier, render
from optgen.emit.support_folder import homes
from optgen.ir.node import LEVELS, Level, Node, Operand, const, find
from optgen.ir.ops import BLOCK
from optgen.ir.printer import describe_leaf, settled
from optgen.ir.program import Access
from optgen.language import syntax
from optgen.language.settings import all_settings, input_names, model_input_names
from optgen.language.spec import Bounds, Spec
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.locality import reads_whole_tensor
from optgen.plan.binding import Member
from optgen.plan.driver import plan
from optgen.plan.every_shape import with_optional_inputs
from optgen.plan.placeholders import first_fill
from optgen.plan.settings import check_runtime_settings, seed_word, settings_of
from optgen.plan.step import Step
from optgen.plan.tensors import typical_tensor

OWN_SUPPORT = "optgen.emit.support"
_LIBRARIES = {"jax": "jax", "jnp": "jax.numpy as jnp", "ml_dtypes": "ml_dtypes", "np": "numpy as np"}


class _Context(NamedTuple):
    """What `standalone.py.j2` lays out. All but the name, the docstring and the dtypes is Python."""

    name: str
    docstring: str
    dtypes: str
    is_sparse: bool
    library: str
    has_math: bool
    libraries: list[str]
    is_beside_support: bool
    imports: list[str]
    hypers: str
    options: str
    functions: list[str]
    has_own_update: bool
    rule_table: str
    arguments: dict[str, str]  # of `Standalone`


def export_module(
    spec: Spec,
    flavor: Flavor,
    settings: Mapping[str, Any],
    dtype: str = "float32",
    is_sparse: bool = False,
    support: str = OWN_SUPPORT,
) -> str:
    """Returns a module's source, for parameters of this dtype and any shape, with these settings as its defaults.

    `support` is where it imports the fixed code from: optgen itself, or a folder beside the module's package.
    """
    values = resolve_settings(spec, settings)
    step, inputs = _plan(spec, flavor, values, dtype, is_sparse)
    defaults, options = ({name: values[name] for name in all_settings(spec, kind)} for kind in ("hyper", "option"))
    follows_param = _follows_param(spec, step, dtype)
    dtypes = (dtype, "float64") if follows_param else (dtype,)
    emitter = PlainEmitter(step.unit, flavor, defaults, follows_param)
    _, table, modules, used = emitter.emit()
    host = Printer(xp="np", on_host=True, used=used)

    def choice(member: Member, suffix: str) -> str:
        doc = "If this is the tensor's variant: the shape that the rule sees, and each state's shape, fill and dtype."
        fields = [emitter.define(f"fit{suffix}", "(param, name, hypers)", doc, _fit(host, member, follows_param))]
        fields += [literal(taken)] if (taken := tuple(sorted(inputs[member.tensor.group]))) else []
        fields += ["is_sparse=True"] * (member.program.access is not Access.DENSE)
        return f"{host.use('Choice')}({', '.join(fields)})"

    variants = {member.program: member for member in step.members}.values()
    ranges = {name: x.bounds for name, x in all_settings(spec, "hyper").items() if defaults[name] is not None}
    has_noise = bool(find(step.unit.roots, ["position", "place"]))
    arguments = {
        "choices": filled("[", list(map(choice, variants, suffixes(step.unit))), "]"),
        "dtypes": literal(dtypes),
        "ranges": dict_text({name: _range(bounds) for name, bounds in ranges.items() if bounds}),
        "seed": literal(seed_word(check_runtime_settings(values).seed)) * has_noise,
        "model_inputs": literal(tuple(sorted(model_input_names(spec)))),
        "input_shapes": _input_shapes(host, spec),
        "model_layout": _layout(host, step.unit.model_states, follows_param),
        "reports": literal(tuple(step.unit.reports)),
    }
    refuses_shards = flavor == "jax" and any(reads_whole_tensor(binding.lowered) for binding in step.bindings)
    library = "JAX_WITHOUT_SHARDS" if refuses_shards else flavor.upper()
    imported = homes([*modules, "standalone", f"{flavor}_standalone"], {*used, library, "Standalone"})
    context = _Context(
        ascii_identifier(spec.name),
        docstring_text(spec.docstring or spec.name),
        " or ".join(dtypes),
        is_sparse,
        library,
        "math" in used,
        [text for name, text in _LIBRARIES.items() if name in used],
        support != OWN_SUPPORT,
        [f"from {support}.{module} import {_listed(names)}" for module, names in imported.items()],
        dict_text({name: literal(value) for name, value in defaults.items()}),
        dict_text({name: literal(value) for name, value in options.items()}),
        emitter.texts(),
        emitter.has_own_update,
        table,
        {key: text for key, text in arguments.items() if text not in ("", "()", "{}")},
    )
    return render("standalone.py.j2", context)


def support_of(flavor: Flavor, is_sparse: bool) -> list[str]:
    """Lists the files of `support/` that an export needs, apart from those that they import."""
    return [f"{flavor}_{part}.py" for part in ("standalone", "sparse" if is_sparse else "dense")]


def _input_shapes(host: Printer, spec: Spec) -> str:
    levels = {name: LEVELS[spec.settings[name].level] for name in sorted(input_names(spec) - model_input_names(spec))}
    shapes = {name: _level_shape(host, level, "shape", "view") for name, level in levels.items()}
    return f"lambda shape, view: {dict_text(shapes)}" if shapes else ""


def _level_shape(host: Printer, level: Level, whole: str, view: str) -> str:
    axes = {Level.ROW: "1", Level.COLUMN: "2", Level.MATRIX: "1, 2"}.get(level)
    return f"{host.use('reduced')}({view}, {axes})" if axes else whole if level == Level.ELEMENT else "()"


def _plan(
    spec: Spec, flavor: Flavor, values: Mapping[str, Any], dtype: str, is_sparse: bool
) -> tuple[Step, Sequence[frozenset[str]]]:
    """Plans a step with a member for each kind of tensor. Also returns the inputs that each of its groups is given."""
    tensors = [typical_tensor(dtype, is_sparse=rows) for rows in dict.fromkeys([False, is_sparse])]
    if values.get("state_dtype") == "int8":  # These come second, for the tensors that have no room for blocks.
        odd = [typical_tensor(dtype, (3, 3), is_sparse=rows) for rows in dict.fromkeys([False, is_sparse])]
        tensors += [tensor._replace(is_generic=True) for tensor in odd]

    def planned(*choices: frozenset[str]) -> tuple[Step, Sequence[frozenset[str]]]:
        groups = [settings_of(spec, values, inputs) for inputs in choices]
        kinds = [tensor._replace(group=group) for group in range(len(groups)) for tensor in tensors]
        step = plan(spec, groups, kinds, "xla" if flavor == "jax" else "numpy").pure
        step.unit  # noqa: B018  # Linking raises if the variants disagree about the model.
        return step, choices

    return with_optional_inputs(spec, planned)


def _follows_param(spec: Spec, step: Step, dtype: str) -> bool:
    """Whether the same code is right for float64 parameters: nothing in it may depend on the dtype."""
    names = (node.text for node in syntax.walk((spec.body, *spec.callees.values())) if isinstance(node, syntax.Name))
    programs = [binding.program for binding in step.bindings]
    dtypes = {o.dtype for program in programs for o in program.operands if not o.level.within(Level.TENSOR)}
    dtypes |= {dtype, *(program.matmul_dtype for program in programs)}
    return dtypes == {"float32"} and "machine_eps" not in names


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(", ".join(names)) < 72 else filled("(", names, ")", start=120)


def _range(bounds: Bounds) -> str:
    lower, upper = (describe_leaf(const(end)) for end in (bounds.lower, bounds.upper))
    return quoted(f"{'(['[bounds.includes_lower]}{lower}, {upper}{')]'[bounds.includes_upper]}")


def _test(host: Printer, condition: Node, failure: str, unknown: str | None = None) -> list[str]:
    """Returns lines that run `failure` unless the condition holds, or `unknown` if it reads a traced hyper."""
    is_negated = condition.op == "not"
    lines, (holds,) = host.body(condition.arguments if is_negated else [condition])
    lines += [f"if {holds}:" if is_negated else f"if not ({holds}):", f"    {failure}"]
    if not (names := dict.fromkeys(node.attribute.name for node in find([condition], ["hyper"]))):
        return lines
    opening = f"if {' and '.join(f'{quoted(name)} in hypers' for name in names)}:"
    return [opening, *(f"    {line}" for line in lines), *(["else:", f"    {unknown}"] if unknown else [])]


def _fit(host: Printer, member: Member, follows_param: bool) -> list[str]:
    """Returns the body of the function that tests whether a tensor belongs to this member's variant."""
    program, lowered, lines = member.program, member.binding.lowered, ["shape = param.shape"]
    conditions = settled(lowered.program.guards)
    facts = find([*conditions, *(each.condition for each in lowered.requirements), *(program.view or ())], ["fact"])
    reads, names = host.body(facts)
    host, lines = replace(host, given=dict(zip(facts, names, strict=True))), lines + reads
    for condition in conditions:
        lines += _test(host, condition, "return None", "return None")
    for each in lowered.requirements:
        lines += _test(host, each.condition, f"raise ValueError({quoted(each.message)})")
    view = "shape" if program.view is None else "view"
    lines += [] if program.view is None else host.view_lines(program.view)
    scales = dict.fromkeys(operand.level for operand in program.operands if operand.block > 1)
    if Level.ELEMENT in scales:
        within_rows = f" or math.prod({view}[-1:]) % {BLOCK}" * lowered.program.is_tiled
        lines += [f"if {host.use('math')}.prod(shape[1:]) % {BLOCK}{within_rows}:", "    return None"]
    if program.access is not Access.DENSE and lowered.program.is_tiled:
        message = "the rule has values per row, column or matrix, so a tensor with a sparse gradient must be a matrix"
        lines += [f"if len({view}) != 2 or {view}[0] != shape[0]:", f"    raise ValueError({quoted(message)})"]
    layout = _layout(host, program.tensor_states, follows_param, view)
    rests = " or ".join(f"{host.level_shape(level)}[-1] % {BLOCK}" for level in scales if level.has_own_shape)
    refusal = [f"if {rests}:", "    return None"] if rests else []
    return [*lines, *host.axes_of(view), *refusal, f"return {view}, {layout}"]


def _layout(host: Printer, states: Sequence[Operand], follows_param: bool, view: str = "") -> str:
    """Returns the text of a dict that gives each state's shape, first value and dtype."""

    def like(state: Operand) -> str:
        if state.level.has_own_shape:
            shape = host.level_shape(state.level)
            return shape if state.block == 1 else f"(*{shape}[:-1], {shape}[-1] // {state.block})"
        if state.block > 1:
            return f"(shape[0], math.prod(shape[1:]) // {state.block})"
        return _level_shape(host, state.level, "param", view)

    def entry(state: Operand) -> str:
        dtype = quoted("int32" if state.name == "step" else state.dtype)
        dtype = "param.dtype" if follows_param and state.dtype == "float32" else dtype
        return f"({like(state)}, {literal(first_fill(state, states))}, {dtype})"

    return dict_text({state.name: entry(state) for state in states})
