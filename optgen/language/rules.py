"""Makes optimizers ready to be called: each gets the rules that it wraps, and all of its settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from optgen.language import combinations, syntax
from optgen.language.builtins import LAYOUT_OPTIONS
from optgen.language.declarations import read_settings
from optgen.language.diagnostics import Faults, counted, fault, suggest
from optgen.language.inheritance import Passed, inherited_defaults, inherited_settings
from optgen.language.limits import MAX_RULES
from optgen.language.spec import Rule, Setting

Namespace = Mapping[str, syntax.Function | syntax.Optimizer]  # what one file or body can call


class Rules:
    """Makes a `Rule` of each optimizer that a spec calls."""

    def __init__(
        self, namespaces: Mapping[syntax.Module, Namespace], step_options: Mapping[str, Setting] | None
    ) -> None:
        """`namespaces` covers every file. `step_options` is None for the spec that defines them."""
        self.namespaces = namespaces
        self.step_options = step_options
        self.faults = Faults()
        self.visible: dict[Rule, Namespace] = {}  # what each rule can call
        self.called: dict[syntax.Call, Rule] = {}
        self.wrapped: dict[syntax.Call, Passed] = {}  # the wrappers' calls of their rules
        self.inherited: set[syntax.Statement] = set()  # the wrappers' copies of their rules' `default` lines
        self._made: dict[tuple[syntax.Optimizer, tuple[Rule, ...]], Rule] = {}
        self._started = 0

    def make(self, optimizer: syntax.Optimizer, rules: tuple[Rule, ...] = (), at: syntax.Span | None = None) -> Rule:
        """Applies an optimizer to its rules, if it is a wrapper. Errors point to `at`, where it is applied."""
        if isinstance(optimizer, Rule):
            return optimizer
        if (optimizer, rules) not in self._made:
            self._started += 1
            if self._started > MAX_RULES:
                message = f"the spec is made of more than {MAX_RULES} rules"
                raise fault("too-large", message, optimizer.name.span)
            self._made[optimizer, rules] = self._make(optimizer, rules, at)
        return self._made[optimizer, rules]

    def _make(self, optimizer: syntax.Optimizer, rules: tuple[Rule, ...], at: syntax.Span | None) -> Rule:
        given = {name.text: rule for name, rule in zip(optimizer.parameters, rules, strict=True)}
        if len(given) < len(rules):
            self.faults.add("duplicate", "two of the wrapper's rules have one name", optimizer.span)
        names = {**self._names_around(optimizer), **given}
        body = _copy(optimizer.body) if rules else optimizer.body
        calls = {
            call: rule
            for call, rule in self.resolve_calls(body, names).items()
            if not syntax.names_in((call.function, call.rules)).isdisjoint(given)
        }
        offered = {
            call: {name: each for name, each in rule.settings.items() if call in calls or name in LAYOUT_OPTIONS}
            for call, rule in self._reached(body, names).items()
        }
        own = read_settings(optimizer, self.step_options or (), self.faults)
        settings, passed = inherited_settings(own, offered, at, self.faults)
        self.wrapped |= {call: passed[call] for call in calls}
        defaults = tuple(map(replace, inherited_defaults(body, ((rule, passed[call]) for call, rule in calls.items()))))
        self.inherited.update(defaults)
        rule = Rule(
            optimizer.span, optimizer.name, optimizer.parameters, optimizer.docstring, body + defaults, settings
        )
        self.visible[rule] = names
        return rule

    def _names_around(self, owner: syntax.Function | syntax.Optimizer) -> Namespace:
        return next(names for each, names in self.namespaces.items() if owner in (*each.optimizers, *each.functions))

    def _reached(self, body: syntax.Block, names: Namespace) -> dict[syntax.Call, Rule]:
        """Returns the calls of optimizers in the body, and in the defs that it calls."""
        found: dict[syntax.Call, Rule] = {}
        pending, seen = [(body, names)], set[syntax.Function]()
        for block, visible in pending:
            found |= self.resolve_calls(block, visible)
            callees = (visible.get(node.function.text) for node in syntax.walk(block) if isinstance(node, syntax.Call))
            for callee in callees:
                if isinstance(callee, syntax.Function) and callee not in seen:
                    seen.add(callee)
                    pending.append((callee.body, self._names_around(callee)))
        return found

    def resolve_calls(self, body: syntax.Block, names: Namespace) -> dict[syntax.Call, Rule]:
        """Returns the rule behind each of the body's calls of an optimizer."""
        calls = [node for node in syntax.walk(body) if isinstance(node, syntax.Call)]
        applications = set(syntax.walk(tuple(call.rules for call in calls)))
        for call in calls:
            if call not in applications and isinstance(names.get(call.function.text), syntax.Optimizer):
                with self.faults.catching():
                    self.called[call] = self._applied(call.function, call.rules, names)
        return {call: self.called[call] for call in calls if call in self.called}

    def _applied(self, name: syntax.Name, rules: tuple[syntax.Expression, ...], names: Namespace) -> Rule:
        optimizer = optimizer_named(name, len(rules), names)
        return self.make(optimizer, tuple(self._argument(rule, names) for rule in rules), name.span)

    def _argument(self, rule: syntax.Expression, names: Namespace) -> Rule:
        match rule:
            case syntax.Name():
                return self._applied(rule, (), names)
            case syntax.Call(keywords=(), alias=None, rules=()):
                return self._applied(rule.function, rule.arguments, names)
        raise fault("not-a-rule", "expected an optimizer, or a wrapper with its rules", rule.span)


def _copy(body: syntax.Block) -> syntax.Block:
    """Copies a wrapper's body. Each application needs its own tree, since its calls reach other rules."""
    copies: dict[int, syntax.Syntax] = {}

    def copied(value: Any) -> Any:
        return tuple(map(copied, value)) if isinstance(value, tuple) else copies.get(id(value), value)

    for node in reversed(list(syntax.walk(body))):
        if id(node) not in copies:  # a chained comparison shares its operands
            copies[id(node)] = type(node)(**{field.name: copied(getattr(node, field.name)) for field in fields(node)})
    return tuple(map(copied, body))


def optimizer_named(name: syntax.Name, count: int, names: Namespace) -> syntax.Optimizer:
    """Returns the optimizer with this name, and raises unless it wraps `count` rules."""
    found = names.get(name.text)
    if not isinstance(found, syntax.Optimizer):
        help = suggest(name.text, (key for key, each in names.items() if isinstance(each, syntax.Optimizer)))
        raise fault("not-a-rule", f"`{name.text}` is not an imported optimizer", name.span, help)
    wanted = () if isinstance(found, Rule) else tuple(parameter.text for parameter in found.parameters)
    if len(wanted) == count:
        return found
    if not wanted:
        help = "settings do not go here: give them where the optimizer is made or called"
        raise fault("arity", f"`{name.text}` is not a wrapper, so it takes no rules", name.span, help)
    message = f"`{name.text}` wraps {counted(len(wanted), 'rule')}, but is given {count}"
    call = "" if name.span.source.path == combinations.PATH else "(grad)"
    raise fault("arity", message, name.span, f"the form is `{name.text}({', '.join(wanted)}){call}`")
