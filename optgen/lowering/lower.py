"""Lowers a checked spec to the IR of one variant, with the step options around it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from optgen.ir.node import FALSE, LEVELS, Hyper, Level, Node, Operand, apply, load, load_hyper
from optgen.ir.program import MODEL_STEP, STEP, Program
from optgen.language import syntax
from optgen.language.diagnostics import SpecError, fault
from optgen.language.resolve import step_options
from optgen.language.settings import Configuration, Structure, all_settings, input_names, numbers_of
from optgen.language.spec import Spec
from optgen.lowering.expressions import level_named
from optgen.lowering.scope import CallFrame, Decide, Requirement, Scope
from optgen.lowering.shapes import bare
from optgen.lowering.statements import Statements
from optgen.lowering.values import Value, from_constant, nonnegative_hypers


@dataclass(frozen=True, eq=False)
class Lowered:
    """One variant's program, with what later passes need to know of how it was made."""

    program: Program
    requirements: tuple[Requirement, ...]
    evaluation: Program | None  # stores the weights to evaluate with, in `param`
    starts: Mapping[Operand, Node]  # for each state with a flag: the stored value if the flag is set, else INIT
    weights: frozenset[Node]  # every value that `param` held
    nonnegative: frozenset[str]  # the hypers whose ranges hold no negative number
    defaults: Mapping[Hyper, float]  # the hypers' defaults, which show how slowly each state forgets
    origins: Mapping[Node, syntax.Span]  # where each reduction, product, state and start is written
    siblings: tuple[Lowered, ...] = ()  # the same variant with none and with all of the rule's inputs
    # What a pass over the whole table stores before every lazy step, in place of these states' first values.
    every_row: Mapping[Operand, Node] = field(default_factory=dict)


def lower(spec: Spec, configuration: Configuration, decide: Decide, flagged: frozenset[str] = frozenset()) -> Lowered:
    """Lowers the variant that `decide` picks, by answering conditions on shapes, names and hypers.

    The program's guards record the answers. The `flagged` states take even a constant first value in a step.
    """
    lowered = _lower_once(spec, configuration, decide, flagged)
    siblings = []
    for inputs in (configuration.inputs - input_names(spec), configuration.inputs | input_names(spec)):
        if inputs != configuration.inputs:
            with contextlib.suppress(SpecError):  # the rule may insist on an input
                siblings.append(_lower_once(spec, replace(configuration, inputs=inputs), decide, flagged))
    # A state is allocated before its first step's inputs are known, so one whose start depends on them needs a flag.
    firsts = {(s.name, None if s in x.starts else s.fill) for x in (lowered, *siblings) for s in x.program.states}
    unsettled = {name for name, count in Counter(name for name, _ in firsts).items() if count > 1}
    if not unsettled <= flagged:
        return lower(spec, configuration, decide, flagged | unsettled)
    guards = {guard: holds for each in (lowered, *siblings) for guard, holds in each.program.guards.items()}
    return replace(lowered, program=replace(lowered.program, guards=guards), siblings=tuple(siblings))


def _lower_once(spec: Spec, configuration: Configuration, decide: Decide, flagged: frozenset[str]) -> Lowered:
    # A setting of the rule hides the step option of the same name.
    outer = _frame(step_options(), configuration, site=0, hidden=spec.settings)
    scope = Scope(outer, decide, configuration.dtype, spec.language)
    statements = Statements(scope, _frame(spec, configuration, site=1), flagged)
    try:
        statements.block(scope.frame.body)
    except SpecError as error:
        # After `require x is not none`, the rule's own message says more than that `x` is no number.
        unmet = next((each for each in scope.requirements if each.condition is FALSE), None)
        if unmet is not None and error.diagnostics[0].code == "not-a-number":
            raise fault("requirement", unmet.message, unmet.span) from None
        raise
    stores = {operand: bare(scope.read(operand)) for operand in (scope.param, *statements.states.operands.values())}
    program = Program(
        spec.name,
        scope.dtype,
        {**stores, STEP: scope.step},
        apply("not", statements.skipped),
        statements.reports,
        scope.contributions,
        scope.matrix_views[0] if scope.matrix_views else scope.view,
        scope.guards,
        statements.labels,
    )
    requirements, evaluation = tuple(scope.requirements), statements.evaluation.program_beside(program)
    # Other variants may read the count, so a rule with a model level of its own always keeps it.
    if _has_model_level(spec) or any(MODEL_STEP in each.operands for each in (program, evaluation) if each):
        program = replace(program, stores={**program.stores, MODEL_STEP: scope.promote(scope.step)})
    hypers = all_settings(spec, "hyper").values()
    return Lowered(
        program,
        requirements,
        evaluation,
        statements.states.starts,
        frozenset(scope.weights),
        nonnegative_hypers(spec),
        {number: float(x) for hyper in hypers for number, x in numbers_of(hyper.name, hyper.default)},
        scope.origins,
    )


def _frame(spec: Spec, configuration: Configuration, site: int, hidden: Collection[str] = ()) -> CallFrame:
    """Returns the frame of an optimizer's body. The `hidden` settings keep their defaults."""
    options, structures = dict(configuration.options), dict(configuration.hypers)
    settings: dict[str, Value] = {}
    for name, setting in spec.settings.items():
        level = LEVELS[setting.level]
        if name in hidden:
            settings[name] = from_constant(setting.default)
        elif setting.kind == "option":
            settings[name] = from_constant(options[name])
        elif setting.kind == "hyper":
            settings[name] = _hyper(name, structures[name])
        elif name not in configuration.inputs:
            settings[name] = None
        elif level == Level.MODEL:
            settings[name] = load_hyper(Hyper(name), level)
        else:
            settings[name] = load(Operand("input", name, level, configuration.dtype))
    return CallFrame(spec, spec.body, settings, site=(site,))


def _hyper(name: str, structure: Structure, path: tuple[int, ...] = ()) -> Value:
    if isinstance(structure, tuple):
        return tuple(_hyper(name, item, (*path, index)) for index, item in enumerate(structure))
    return load_hyper(Hyper(name, path), Level.TENSOR) if structure else None


def _has_model_level(spec: Spec) -> bool:
    declarations = (
        n for n in syntax.walk((spec.body, *spec.callees.values())) if isinstance(n, syntax.State | syntax.Input)
    )
    return any(level_named(node.level, Level.ELEMENT) == Level.MODEL for node in declarations)
