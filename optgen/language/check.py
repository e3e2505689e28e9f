"""Finds every fault that shows without knowing the settings.

After these checks each name read is assigned, each call matches its function, each def returns, each statement
stands where it may, and the rule can be inlined within the limits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from optgen.language import builtins, syntax
from optgen.language.calls import (
    CallSite,
    Footprint,
    Routine,
    check_arguments,
    check_call_graph,
    check_rule_arguments,
    stateless_alias,
)
from optgen.language.declarations import SettingDeclaration, evaluate_constant
from optgen.language.diagnostics import Faults, listing, suggest
from optgen.language.names import NamesInScope
from optgen.language.rules import Namespace, Rules
from optgen.language.spec import Rule, Setting, keeps_own_names
from optgen.language.syntax import Name, Span

_WRITABLE = ("param", "grad")
_RULE_ONLY = syntax.Evaluate | syntax.Report | syntax.Skip | syntax.Yield
_READS_TENSOR = (*builtins.REDUCTIONS, "named", "normal", "uniform", "zeros", "eye")


def check(main: Rule | None, rules: Rules) -> dict[syntax.Call, Routine]:
    """Checks every def of every file and every rule that is called.

    Returns the callees of the calls that `main` reaches.
    """
    faults, settings = rules.faults, main.settings if main else {}
    bodies: dict[Routine, Namespace] = {
        function: names for module, names in rules.namespaces.items() for function in module.functions
    }
    for function, names in bodies.items():
        rules.resolve_calls(function.body, names)
    footprints = {
        routine: _Body(routine, names, settings, rules).check() for routine, names in (bodies | rules.visible).items()
    }
    faults.extend(check_call_graph(footprints))
    faults.raise_any()
    return _reachable_calls(main, footprints) if main else {}


def _reachable_calls(main: Rule, footprints: Mapping[Routine, Footprint]) -> dict[syntax.Call, Routine]:
    reached: set[Routine] = set()
    pending: list[Routine] = [main]
    for routine in pending:
        if routine not in reached:
            reached.add(routine)
            pending += (site.callee for site in footprints[routine].sites)
    return {site.call: site.callee for each in footprints if each in reached for site in footprints[each].sites}


def main_optimizer(main: syntax.Module, faults: Faults) -> syntax.Optimizer | None:
    """Returns the file's one optimizer, and reports a fault if it has none or several."""
    if not main.optimizers:
        help = "a rule starts with `optimizer NAME:`"
        faults.add("no-optimizer", "this file defines no optimizer", replace(main.span, end=0), help)
    for other in main.optimizers[1:]:
        faults.add_duplicate("a file holds one optimizer", other.name.span, main.optimizers[0].name.span)
    return main.optimizers[0] if main.optimizers else None


def bound_names(statement: syntax.Syntax) -> list[Name]:
    """Returns the names that a statement gives values to."""
    match statement:
        case syntax.Assign():
            return [node for node in syntax.walk(statement.target) if isinstance(node, Name)]
        case syntax.State() | syntax.Report():
            return [statement.name]
        case syntax.For():
            return [statement.variable]
    return []


class _Body:
    """Follows every path through one optimizer or def."""

    def __init__(self, routine: Routine, functions: Namespace, settings: Mapping[str, Setting], rules: Rules) -> None:
        self.routine = routine
        self.is_rule = isinstance(routine, Rule)
        self.rule_settings = settings
        self.rules = rules
        self.step_options = rules.step_options
        self.faults = rules.faults
        self.footprint = Footprint()
        self.bindings = {name.text: name.span for node in syntax.walk(routine.body) for name in bound_names(node)}
        self.names = NamesInScope(functions, self._readable(routine, functions) if isinstance(routine, Rule) else {})
        self.aliases: dict[str, Name] = {}
        self.in_loop = False

    def _readable(self, rule: Rule, functions: Namespace) -> dict[str, Setting]:
        """Returns the settings that the rule's body can read.

        A wrapper cannot know what its rules call their settings, so any other meaning of a name hides an inherited one.
        """
        declared = {node.name.text for node in syntax.walk(rule.body) if isinstance(node, SettingDeclaration)}
        hidden = {*self.bindings, *functions, *builtins.FUNCTIONS} - declared
        return {name: setting for name, setting in rule.settings.items() if name not in hidden}

    def check(self) -> Footprint:
        name = self.routine.name
        if isinstance(self.routine, syntax.Function):
            self._parameters(self.routine.parameters)
        self._block(self.routine.body, depth=1)
        if self.is_rule and "param" not in self.bindings:
            help = "end it with an update such as `param -= lr * grad`"
            self.faults.add("no-update", f"`{name.text}` never assigns `param`", name.span, help)
        if not self.is_rule and not self.names.returned:
            self.faults.add("missing-return", f"`{name.text}` does not return a value on every path", name.span)
        return self.footprint

    def _visit(self, depth: int) -> None:
        self.footprint.size += 1
        self.footprint.depth = max(self.footprint.depth, depth)

    def _parameters(self, parameters: tuple[syntax.Parameter, ...]) -> None:
        for parameter in parameters:
            self._declare(parameter.name)
            if parameter.default:
                with self.faults.catching():
                    evaluate_constant(parameter.default)
                    self._expression(parameter.default, depth=1)

    def _block(self, block: syntax.Block, depth: int) -> None:
        for statement in (each for each in block if each not in self.rules.inherited):
            if self.names.returned:
                self.faults.add("unreachable", "every path has returned before this line", statement.span)
                return
            self._visit(depth)
            if rule := self._broken_placement_rule(statement, depth):
                self.faults.add("misplaced-statement", f"`{type(statement).__name__.lower()}` {rule}", statement.span)
            self._statement(statement, depth + 1)
            if not self.is_rule and any(isinstance(node, syntax.Return) for node in syntax.walk(statement)):
                depth += 1  # what follows an early return is in effect an `else`

    def _broken_placement_rule(self, statement: syntax.Statement, depth: int) -> str:
        if isinstance(statement, syntax.Yield) and self.step_options is not None:
            return "belongs to the built-in step options alone"
        if isinstance(statement, syntax.Declaration) and not (self.is_rule and depth == 1):
            return "stands only at the top level of the optimizer"
        if isinstance(statement, _RULE_ONLY) and not self.is_rule:
            return "stands only in the optimizer, not in a `def`"
        if isinstance(statement, syntax.Return) and self.is_rule:
            return "stands only in a `def`; the optimizer assigns `param` instead"
        if self._block_sizes(statement) is not None and (self.is_rule or statement is not self.routine.body[0]):
            return "of blocks stands only as the first statement of a `def`"
        if isinstance(statement, _RULE_ONLY | syntax.View | syntax.Return) and self.in_loop:
            return "cannot stand in a loop"
        return ""

    def _statement(self, statement: syntax.Statement, depth: int) -> None:
        match statement:
            case syntax.Assign():
                self._expression(statement.value, depth)
                for name in bound_names(statement):
                    self._assign(name)
            case syntax.State():
                self._state(statement, depth)
            case syntax.If():
                self._if(statement, depth)
            case syntax.For():
                self._for(statement, depth)
            case syntax.Default():
                self._default(statement, depth)
            case syntax.Require():
                self._expression(statement.condition, depth)
            case syntax.View():
                self._once("`view`", statement.span)
                sizes = self._block_sizes(statement)
                if sizes is not None and (len(sizes) != 2 or syntax.children(statement.shape)[1:] != list(sizes)):
                    self.faults.add("arity", "`blocks` takes two sizes", statement.span, "the form is `blocks(m, n)`")
                for expression in [statement.shape] if sizes is None else sizes:
                    self._expression(expression, depth)
            case syntax.Evaluate():
                self._once("`evaluate`", statement.span)
                self._expression(statement.value, depth)
            case syntax.Report():
                self._once(f"`report {statement.name.text}`", statement.span)
                self._expression(statement.value, depth)
                self._bind(statement.name)
            case syntax.Return():
                self._expression(statement.value, depth)
                self.names.returned = not self.is_rule
            case syntax.Input():
                self._level(statement.level)
        if isinstance(statement, SettingDeclaration) and not self.is_rule:
            self.names.bind(statement.name)  # it is misplaced, and its uses need no errors of their own

    def _block_sizes(self, statement: syntax.Statement) -> tuple[syntax.Expression, ...] | None:
        return builtins.block_sizes(statement, lambda call: call.function.text in self.names.functions)

    def _level(self, level: syntax.Expression | None) -> None:
        word = level.text if isinstance(level, Name) else ""
        if level and word not in builtins.LEVELS:
            help = suggest(word, builtins.LEVELS) or f"write {listing(builtins.LEVELS)}"
            self.faults.add(
                "unknown-level", f"`{word}` is not a level" if word else "expected a level", level.span, help
            )

    def _once(self, what: str, span: Span) -> None:
        """Reports a statement that may stand only once on a path, if this path has had it already."""
        if first := self.names.declared.get(what):
            self.faults.add_duplicate(f"{what} stands twice on one path", span, first)
        self.names.declared.setdefault(what, span)

    def _bind(self, name: Name) -> None:
        self.faults.extend(self.names.check_binding(name))
        self.names.bind(name)

    def _declare(self, name: Name) -> None:
        if name.text in self.names.settings or name.text in self.names.possible:
            first = self.names.possible.get(name.text) or self.names.settings[name.text].span
            self.faults.add_duplicate(f"the name `{name.text}` is already in use", name.span, first)
            self.names.bind(name)
        else:
            self._bind(name)

    def _assign(self, name: Name) -> None:
        if name.text not in builtins.VALUES:
            self._bind(name)
        elif name.text not in _WRITABLE:
            self.faults.add(
                "read-only", f"the built-in `{name.text}` cannot be assigned", name.span, "choose another name"
            )
        elif not self.is_rule:
            help = "return the new value, and assign it in the optimizer"
            self.faults.add("read-only", f"a `def` cannot assign `{name.text}`", name.span, help)

    def _state(self, state: syntax.State, depth: int) -> None:
        if self.in_loop:
            self.faults.add(
                "state-in-loop", "state cannot be declared in a loop", state.span, "move it above the `for`"
            )
        self._level(state.level)
        self._expression(state.initial, depth)
        self._declare(state.name)
        self.footprint.state = self.footprint.state or state

    def _if(self, statement: syntax.If, depth: int) -> None:
        self._expression(statement.condition, depth)
        otherwise = self.names.branch()
        self._block(statement.then, depth)
        then, self.names = self.names, otherwise
        self._block(statement.otherwise, depth)
        self.names = then.join(self.names)

    def _for(self, loop: syntax.For, depth: int) -> None:
        self._expression(loop.count, depth)
        skipped, was_in_loop = self.names.branch(), self.in_loop
        self.in_loop = True
        self._bind(loop.variable)
        self._block(loop.body, depth)
        self.in_loop = was_in_loop
        count = loop.count.value if isinstance(loop.count, syntax.Literal) else None
        if not (isinstance(count, int) and count > 0):
            self.names = self.names.join(skipped)

    def _default(self, default: syntax.Default, depth: int) -> None:
        name = default.name.text
        options = (option.name for option in (self.step_options or {}).values() if option.kind != "input")
        targets = (*builtins.RUNTIME_SETTINGS, *options)
        if name not in targets:
            message = f"`{name}` is neither a runtime setting nor a step option that takes a default"
            help = suggest(name, targets) or f"write {listing(targets)}"
            self.faults.add("unknown-setting", message, default.name.span, help)
        self._once(f"`default {name}`", default.span)
        reported = len(self.faults)
        self._expression(default.value, depth)
        if len(self.faults) == reported:
            for node in filter(self._varies_between_steps, syntax.walk(default.value)):
                self.faults.add("not-constant", "a `default` reads only hypers, options and constants", node.span)

    def _varies_between_steps(self, node: syntax.Syntax) -> bool:
        if isinstance(node, syntax.Call):
            return node.function.text in self.names.functions or node.function.text in _READS_TENSOR
        if isinstance(node, Name) and node.text in self.names.settings:
            return self.names.settings[node.text].kind == "input"
        return isinstance(node, Name) and (node.text in self.names.possible or node.text in builtins.VALUES)

    def _expression(self, expression: syntax.Syntax, depth: int) -> None:
        self._visit(depth)
        if isinstance(expression, Name):
            self._read(expression)
        operands = self._call(expression, depth) if isinstance(expression, syntax.Call) else syntax.children(expression)
        for operand in operands:
            self._expression(operand, depth + 1)

    def _read(self, name: Name) -> None:
        for error in self.names.check_read(name, self.bindings.get(name.text)):
            if error.code == "unknown-name" and name.text in self.rule_settings:
                error = replace(error, help="a `def` does not see the optimizer's settings: pass it as an argument")
            self.faults.extend([error])

    def _call(self, call: syntax.Call, depth: int) -> tuple[syntax.Expression, ...]:
        """Checks the call itself, and returns those of its arguments that are values."""
        callee = self.names.functions.get(call.function.text)
        if unresolved := list(self.names.check_callee(call.function)):
            self.faults.extend(unresolved)
        elif isinstance(callee, syntax.Optimizer):
            if rule := self.rules.called.get(call):
                check_rule_arguments(call, rule, call in self.rules.wrapped, self.faults)
                self.footprint.sites.append(CallSite(call, rule, depth, self.in_loop))
        elif call.rules:
            message = f"`{call.function.text}` is not a wrapper, so its result cannot be called"
            self.faults.add("not-a-function", message, call.span, "a product needs its `*`")
        else:
            check_arguments(call, callee, self.faults)
            if callee:
                self.footprint.sites.append(CallSite(call, callee, depth, self.in_loop))
            else:
                self.faults.extend(stateless_alias(call))
        alias = None if keeps_own_names(call, callee) else call.alias
        if alias and (first := self.aliases.setdefault(alias.text, alias)) is not alias:
            self.faults.add_duplicate(f"two calls are named `{first.text}`", alias.span, first.span)
        levels = [] if callee else [keyword for keyword in call.keywords if keyword.name.text == "per"]
        for keyword in levels:
            self._level(keyword.value)
        return *call.arguments, *(keyword.value for keyword in call.keywords if keyword not in levels)
