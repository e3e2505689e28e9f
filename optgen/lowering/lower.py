"""A checked spec to the IR of one variant, with the step options around it.

Calls are inlined and loops unrolled. Options, none-ness and guards pick branches; other conditions become selects.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.labels import Label
from optgen.ir.node import (
    FALSE,
    LEVELS,
    TRUE,
    Hyper,
    Level,
    Node,
    Operand,
    apply,
    const,
    fact,
    find,
    load,
    make,
)
from optgen.ir.program import FLAG_SUFFIX, MODEL_STEP, STEP, Program
from optgen.language import builtins, syntax
from optgen.language.diagnostics import SpecError, fault
from optgen.language.resolve import step_options
from optgen.language.settings import Configuration, Structure, all_settings, input_names, numbers_of
from optgen.language.spec import Spec
from optgen.lowering.blocks import for_each_block
from optgen.lowering.expressions import Expressions, level_named
from optgen.lowering.scope import EVALUATE, Decide, Frame, Provisional, Requirement, Scope
from optgen.lowering.shapes import bare, broadcast
from optgen.lowering.sizes import LONGEST
from optgen.lowering.values import (
    Shape,
    Unusable,
    Value,
    describe,
    from_constant,
    nonnegative_hypers,
    number,
    truth,
    whole_number,
)

MAX_ROUNDS = 1000  # of one loop
_EVERY_TENSOR = apply("le", 0, fact("ndim"))


@dataclass(frozen=True, eq=False)
class Lowered:
    program: Program
    requirements: tuple[Requirement, ...]
    evaluation: Program | None  # stores the weights to evaluate with, in `param`
    starts: Mapping[Operand, Node]  # for each state with a flag: the stored value if the flag is set, else INIT
    weights: frozenset[Node]  # every value that `param` held
    nonnegative: frozenset[str]  # the hypers whose ranges say so
    defaults: Mapping[Hyper, float]  # the spec's own, which show how slowly each state forgets
    origins: Mapping[Node, syntax.Span]  # of reductions, products, states and `starts`
    siblings: tuple[Lowered, ...] = ()  # with none and with all of the rule's inputs, which other steps may give
    # What a pass over the whole table stores before every lazy step, in place of these states' first values.
    every_row: Mapping[Operand, Node] = field(default_factory=dict)


def lower(spec: Spec, configuration: Configuration, decide: Decide, flagged: frozenset[str] = frozenset()) -> Lowered:
    """`decide` answers conditions on shapes, names and hypers; the program's guards record its answers.

    The `flagged` states take their first value in a step even if it is a constant.
    """
    lowered = _Lowering(spec, configuration, decide, flagged).run()
    own = input_names(spec)
    siblings = []
    for inputs in (
        each for each in (configuration.inputs - own, configuration.inputs | own) if each != configuration.inputs
    ):
        with contextlib.suppress(SpecError):  # the rule may insist on an input
            siblings.append(_Lowering(spec, replace(configuration, inputs=inputs), decide, flagged).run())
    # A state is allocated before anyone knows which inputs its first step will have.
    firsts = {(s.name, None if s in x.starts else s.fill) for x in (lowered, *siblings) for s in x.program.states}
    if (
        unsettled := frozenset(name for name, count in Counter(name for name, _ in firsts).items() if count > 1)
        - flagged
    ):
        return lower(spec, configuration, decide, flagged | unsettled)
    guards = {guard: holds for each in (lowered, *siblings) for guard, holds in each.program.guards.items()}
    return replace(lowered, program=replace(lowered.program, guards=guards), siblings=tuple(siblings))


def _hyper(name: str, structure: Structure, path: tuple[int, ...] = ()) -> Value:
    if isinstance(structure, tuple):
        return tuple(_hyper(name, item, (*path, index)) for index, item in enumerate(structure))
    return make("hyper", (), Hyper(name, path), Level.TENSOR) if structure else None


def _is_part_of_hyper(value: Node) -> bool:
    return value.op == "hyper" and bool(value.attribute.path)


def _has_model_level(spec: Spec) -> bool:
    declarations = (
        n for n in syntax.walk((spec.body, *spec.callees.values())) if isinstance(n, syntax.State | syntax.Input)
    )
    return any(level_named(node.level, Level.ELEMENT) == Level.MODEL for node in declarations)


class _Lowering:
    def __init__(self, spec: Spec, configuration: Configuration, decide: Decide, flagged: frozenset[str]) -> None:
        self.spec = spec
        self.flagged = flagged
        self.configuration = configuration
        self.scope = Scope(self._frame(step_options(), site=0), decide, configuration.dtype, spec.language)
        self.scope.recorders.append(self)
        self.expressions = Expressions(self.scope, self.block)
        self.states: dict[str, Operand] = {}
        self._claims: dict[str, tuple[str, syntax.Span, Frame]] = {}  # by each name that a state may be saved under
        self.starts: dict[Operand, Node] = {}
        self.evaluation_gathers: list[Node] = []
        self.skipped = FALSE
        self.reports: dict[str, Node] = {}
        self.labels = {self.scope.step: Label(0, "step")}

    def _frame(self, spec: Spec, site: int) -> Frame:
        options, structures = dict(self.configuration.options), dict(self.configuration.hypers)
        settings: dict[str, Value] = {}
        for name, setting in spec.settings.items():
            level = LEVELS[setting.level]
            if spec is not self.spec and name in self.spec.settings:  # a step option that the rule's setting hides
                settings[name] = from_constant(setting.default)
            elif setting.kind == "option":
                settings[name] = from_constant(options[name])
            elif setting.kind == "hyper":
                settings[name] = _hyper(name, structures[name])
            elif name not in self.configuration.inputs:
                settings[name] = None
            elif level == Level.MODEL:
                settings[name] = make("hyper", (), Hyper(name), level)
            else:
                settings[name] = load(Operand("input", name, level, self.configuration.dtype))
        return Frame(spec, spec.body, settings, site=(site,))

    def run(self) -> Lowered:
        scope = self.scope
        try:
            self.block(scope.frame.body)
        except SpecError as error:
            # After `require x is not none`, the rule's own message says more than that `x` is no number.
            unmet = next((each for each in scope.requirements if each.condition is FALSE), None)
            if unmet is not None and error.diagnostics[0].code == "not-a-number":
                raise fault("requirement", unmet.message, unmet.span) from None
            raise
        stores = {operand: bare(scope.read(operand)) for operand in (scope.param, *self.states.values())}
        program = Program(
            self.spec.name,
            scope.dtype,
            {**stores, STEP: scope.step},
            apply("not", self.skipped),
            self.reports,
            scope.contributions,
            scope.matrix_views[0] if scope.matrix_views else scope.view,
            scope.guards,
            self.labels,
        )
        requirements, evaluation = tuple(scope.requirements), self._evaluation(program)
        # Other variants may read the count, so a rule with a model level of its own always keeps it.
        if _has_model_level(self.spec) or any(MODEL_STEP in each.operands for each in (program, evaluation) if each):
            program = replace(program, stores={**program.stores, MODEL_STEP: scope.promote(scope.step)})
        hypers = all_settings(self.spec, "hyper").values()
        return Lowered(
            program,
            requirements,
            evaluation,
            self.starts,
            frozenset(scope.weights),
            nonnegative_hypers(self.spec),
            {number: float(x) for hyper in hypers for number, x in numbers_of(hyper.name, hyper.default)},
            scope.origins,
        )

    def _evaluation(self, program: Program) -> Program | None:
        if EVALUATE not in self.scope.current:
            return None
        param, value = load(self.scope.param), self.scope.current[EVALUATE]
        shares = [program.contributions[gather] for gather in self.evaluation_gathers]
        states = (node.attribute for node in find([value, *shares], ["load"]) if node.attribute.role == "state")
        # A state has a value of its own once its flag is set, or without a flag once a step has applied.
        flags = dict.fromkeys(self.states.get(s.name + FLAG_SUFFIX, STEP) for s in states if s != EVALUATE)
        is_ready = self.scope.all_of([truth(load(flag)) for flag in flags])
        evaluation = replace(
            program,
            stores={self.scope.param: apply("select", is_ready, value, param)},
            applied=TRUE,
            reports={},
            contributions={gather: program.contributions[gather] for gather in self.evaluation_gathers},
        )
        return evaluation.substituted({load(EVALUATE): param})

    def block(self, statements: syntax.Block) -> Value:
        """Runs the statements, and gives what they return."""
        for index, statement in enumerate(statements):
            if isinstance(statement, syntax.Return):
                return self.expressions.value(statement.value)
            if sizes := builtins.block_sizes(statement, self.scope.frame.spec.callees.__contains__):
                return self._blocks(sizes, statements[index + 1 :], statement.span)
            if isinstance(statement, syntax.If):
                returns = any(isinstance(node, syntax.Return) for node in syntax.walk(statement))
                # What follows a conditional return belongs to each side that does not return.
                result = self._if(statement, statements[index + 1 :] if returns else ())
                if returns:
                    return result
            else:
                self._statement(statement)
        return None

    def _if(self, statement: syntax.If, rest: syntax.Block) -> Value:
        return self.expressions.branch(
            statement,
            lambda: self.block(statement.then + rest),
            lambda: self.block(statement.otherwise + rest),
        )

    def _blocks(self, sizes: Sequence[syntax.Expression], rest: syntax.Block, span: syntax.Span) -> Value:
        self._refuse_blocks("`view`", span)
        height, width = (whole_number(self.expressions.value(x), x.span, "a block's size") for x in sizes)
        if not 0 <= min(height, width) <= max(height, width) <= LONGEST:
            raise fault("bad-view", f"a block's size must be from 1 to {LONGEST:,}, or 0 for a whole side", span)
        return for_each_block(self.scope, height, width, lambda: self.block(rest), self.labels, span)

    def _refuse_blocks(self, what: str, span: syntax.Span) -> None:
        if self.scope.blocks:
            raise fault("bad-view", f"{what} cannot stand under `view blocks`", span)

    def _statement(self, statement: syntax.Statement) -> None:
        scope, expressions = self.scope, self.expressions
        match statement:
            case syntax.Assign():
                self._assign(statement.target, expressions.value(statement.value), statement.value.span)
            case syntax.State():
                self._state(statement)
            case syntax.For():
                self._for(statement)
            case syntax.Require():
                scope.require(truth(expressions.value(statement.condition)), statement.message, statement.span)
            case syntax.View():
                self._view(statement)
            case syntax.Evaluate():
                self._evaluate(statement)
            case syntax.Report():
                self._report(statement)
            case syntax.Skip():
                reached = self._fit(scope.all_of(scope.conditions), Level.MODEL, "`skip`", statement.span)
                self.skipped = apply("or", self.skipped, reached)
            case syntax.Yield():
                scope.tensor_used = False
                scope.within(self._frame(self.spec, site=1), lambda: self.block(self.spec.body))

    def _report(self, statement: syntax.Report) -> None:
        """A value of settings and `step` alone is reported once, as a model-level one is."""
        self._need_static_path("a report", statement.span)
        self._refuse_blocks("a report", statement.span)
        given = self.expressions.number(statement.value)
        level = Level.MODEL if self.scope.promote(given).level.within(Level.MODEL) else Level.TENSOR
        value = self._fit(given, level, "a report", statement.value.span)
        # The level of what is computed tells the two kinds apart, even where every tensor has the same number.
        kept = (
            value if value.level == level or level == Level.MODEL else apply("select", _EVERY_TENSOR, value, math.nan)
        )
        name = self.scope.frame.prefix + statement.name.text
        if name in self.reports and name != "grad_norm":  # a rule may give its own in place of `max_grad_norm`'s
            message = f"`{name}` is reported twice, by the rule and by `stats=True` or a call that is `as self`"
            raise fault("duplicate", message, statement.name.span, "rename the rule's report")
        self.reports[name] = kept
        self._assign(statement.name, broadcast(value, level), statement.span)

    def _assign(self, target: syntax.Expression, value: Value, span: syntax.Span) -> None:
        scope = self.scope
        if isinstance(target, syntax.Tuple):
            for item, part in zip(target.items, self._unpack(value, len(target.items), span), strict=True):
                self._assign(item, part, span)
            return
        assert isinstance(target, syntax.Name)
        operand = scope.frame.names.get(target.text, {"param": scope.param, "grad": scope.grad}.get(target.text))
        if isinstance(operand, Operand):
            value = scope.current[operand] = self._fit(number(value, span), operand.level, f"`{target.text}`", span)
            (scope.weights if operand == scope.param else scope.gradients).add(value)
        else:
            scope.frame.names[target.text] = value
            value = bare(value) if isinstance(value, Node) else value
        if isinstance(value, Node) and (value.arguments or value.op == "gather" or _is_part_of_hyper(value)):
            self._label(value, target, span)

    def _label(self, value: Node, name: syntax.Name, rest: syntax.Span) -> None:
        """`rest` reaches into the last line of the statement that gives the name."""
        if value not in self.labels:
            source = name.span.source
            start = source.text.rfind("\n", 0, name.span.start) + 1
            end = source.text.find("\n", max(rest.end - 1, start))
            text = " ".join(map(str.strip, source.text[start : end if end >= 0 else None].split("\n")))
            line = 1 + source.text.count("\n", 0, start)
            self.labels[value] = Label(len(self.labels), name.text, source.path, line, text)

    def _unpack(self, value: Value, count: int, span: syntax.Span) -> Iterator[Value]:
        if isinstance(value, Shape):
            if self.scope.settle(apply("eq", fact("ndim"), count)) is FALSE:
                raise fault("no-such-axis", f"the tensor does not have {count} axes", span, "test `ndim` first")
            return (fact("extent", axis) for axis in range(count))
        if not isinstance(value, tuple) or len(value) != count:
            raise fault("bad-unpacking", f"expected a tuple of {count}, but this is {describe(value)}", span)
        return iter(value)

    def _fit(self, value: Node, level: Level, what: str, span: syntax.Span) -> Node:
        """The value, once sure that neither it nor a condition above it is finer than the level."""
        self.scope.span = span
        for subject, x in (*(("a condition above it", x) for x in self.scope.conditions), ("this value", value)):
            clash = f"{what} is a {level.lengths} matrix, so {subject} cannot be a {x.level.lengths} one"
            x = self.scope.promote(x) if level == Level.MODEL else self.scope.fitted(x, level, clash)
            if not x.level.within(level):
                found = f"a {x.level} matrix" if x.level.has_own_shape else f"per {x.level}"
                message = f"{what} is one value per {level}, but {subject} is {found}"
                raise fault("level-mismatch", message, span, f"reduce it first, as in `mean(x, per={level})`")
        return bare(x)

    def _need_static_path(self, what: str, span: syntax.Span) -> None:
        if self.scope.conditions:
            raise fault("not-static", f"{what} can stand under conditions on options, shapes and none-ness only", span)

    def _state(self, statement: syntax.State) -> None:
        scope = self.scope
        if not all(map(scope.is_static, scope.conditions)):
            message = "a state can stand under conditions on options, hypers and shapes only"
            raise fault("not-static", message, statement.span, "declare it, or call what keeps it, above the condition")
        name = scope.frame.prefix + statement.name.text
        self._claim(name, statement.span)
        initial = self.expressions.number(statement.initial)
        has_own_shape = initial.level.has_own_shape and scope.language > 1
        level = level_named(statement.level, initial.level if has_own_shape else Level.ELEMENT)
        initial = self._fit(initial, level, f"`{name}`", statement.initial.span)
        operand = Operand("state", name, level, "float64" if level.within(Level.TENSOR) else scope.dtype)
        if initial.op == "const" and initial.attribute == initial.attribute and name not in self.flagged:
            operand, start = replace(operand, fill=initial.attribute), None
        else:
            flag = Operand("flag", name + FLAG_SUFFIX, level.reduced(Level.TENSOR), "float64", of=name)
            start = scope.current[operand] = apply("select", truth(load(flag)), load(operand), initial)
            scope.origins[start] = statement.span
            scope.current[flag] = const(1)
            self.states[flag.name] = flag
        stored = scope.blocks.operand(operand) if scope.blocks else operand
        if start is not None:
            self.starts[stored] = scope.blocks.node(start) if scope.blocks else start
        if self.states.setdefault(name, stored) != stored:
            message = f"the state `{name}` is declared twice, differently, and both can be reached"
            raise fault("duplicate-state", message, statement.span, "give each its own name")
        scope.frame.names[statement.name.text] = operand
        scope.origins[load(stored)] = statement.span
        self._label(bare(scope.read(operand)), statement.name, statement.initial.span)

    def _claim(self, name: str, span: syntax.Span) -> None:
        """Keeps two states from sharing an array. One body may declare the same state in several branches."""
        if name.startswith("param."):
            message = f"`{name}` is a name for the weights' own state"
            raise fault("duplicate-state", message, span, "rename the function")
        for saved in (name, name + FLAG_SUFFIX, name + SCALE_SUFFIX):
            other, first, frame = self._claims.setdefault(saved, (name, span, self.scope.frame))
            if other != name:
                message = f"the states `{other}` and `{name}` would both be saved as `{saved}`"
                raise fault("duplicate-state", message, span, "rename one of them")
            if frame.spec is not self.scope.frame.spec:
                raise fault("duplicate-state", f"a step option has a state `{name}` too", first, "choose another name")
            if frame.site != self.scope.frame.site:
                message = f"another state is saved as `{name}` too"
                raise fault("duplicate-state", message, span, "give a call that is `as self` a name of its own")

    def _for(self, statement: syntax.For) -> None:
        frame = self.scope.frame
        rounds = whole_number(self.expressions.value(statement.count), statement.count.span, "the count of a loop")
        if rounds > MAX_ROUNDS:
            raise fault("too-large", f"a loop can have at most {MAX_ROUNDS:,} rounds", statement.count.span)
        site = frame.site
        for index in range(rounds):
            self.expressions.spend(statement.span)
            frame.site = (*site, -1 - index)
            self._assign(statement.variable, const(index), statement.span)
            self.block(statement.body)
        frame.site = site

    def _view(self, statement: syntax.View) -> None:
        scope, span = self.scope, statement.shape.span
        self._need_static_path("`view`", statement.span)
        self._refuse_blocks("`view`", statement.span)
        if scope.tensor_used:
            raise fault("late-view", "`view` must come once, before any use of the tensor", statement.span)
        value = self.expressions.value(statement.shape)
        lengths = [bare(number(length, span)) for length in (value if isinstance(value, tuple) else (value,))]
        if any(scope.reads(length) - {"shape"} for length in lengths) or lengths.count(const(-1)) > 1:
            raise fault("bad-view", "a view's lengths come from the shape and options, with at most one -1", span)

        def product(factors: list[Node]) -> Node:
            return functools.reduce(lambda a, b: apply("mul", a, b), factors, const(1))

        rest = apply("div", fact("numel"), apply("max", product([x for x in lengths if x is not const(-1)]), 1))
        lengths = [rest if length is const(-1) else length for length in lengths]
        whole = [apply("eq", length, apply("abs", apply("floor", length))) for length in lengths]
        fits = scope.all_of([*whole, apply("eq", product(lengths), fact("numel"))])
        scope.require(fits, "the tensor's elements do not fill this view", span)
        scope.view = tuple(lengths)

    def _evaluate(self, statement: syntax.Evaluate) -> None:
        """Lowers the expression as of between steps: states and `param` are what was stored, and `grad` is gone."""
        scope = self.scope
        self._refuse_blocks("`evaluate`", statement.span)
        if not all(map(scope.is_static, scope.conditions)):
            raise fault(
                "not-static", "`evaluate` can stand under conditions on settings and shapes only", statement.span
            )
        gone = Unusable("`evaluate` runs between steps, so it reads only `param`, states, settings and shapes")

        def between_steps(value: Value | Operand) -> Value | Operand:
            if isinstance(value, tuple):
                return value if all(between_steps(item) is item for item in value) else gone
            is_gone = isinstance(value, Provisional) or (isinstance(value, Node) and not scope.is_static(value))
            return gone if is_gone else value

        inputs = dict.fromkeys(input_names(self.spec) & scope.frame.settings.keys(), gone)
        values = {**scope.frame.settings, **inputs, **scope.frame.names}
        frame = replace(scope.frame, names={name: between_steps(value) for name, value in values.items()})
        current, step, states = scope.current, scope.step, len(self.states)
        scope.current, scope.step, gathers = {}, load(STEP), len(scope.contributions)
        value = scope.within(frame, lambda: self.expressions.number(statement.value))
        value = self._fit(value, Level.ELEMENT, "`evaluate`", statement.value.span)
        shares = list(scope.contributions.values())[gathers:]
        if load(scope.grad) in find([value, *shares], ["load"]) or len(self.states) > states:
            raise fault("unusable-value", gone.reason, statement.value.span)
        self.evaluation_gathers += list(scope.contributions)[gathers:]
        scope.current, scope.step = current | {EVALUATE: value}, step
