"""Optimizers as things to call: each with the rules that it wraps filled in, and with all of its settings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from optgen.language import combinations, syntax
from optgen.language.builtins import LAYOUT_OPTIONS
from optgen.language.declarations import read_settings
from optgen.language.diagnostics import Diagnostic, Faults, SpecError, counted, fault, listing, suggest
from optgen.language.limits import MAX_RULES
from optgen.language.spec import Bounds, Rule, Setting, format_constant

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
        self.wrapped: set[syntax.Call] = set()  # the wrappers' calls of their rules
        self.inherited: set[syntax.Statement] = set()  # the wrappers' copies of their rules' `default` lines
        self._made: dict[tuple[syntax.Optimizer, tuple[Rule, ...]], Rule] = {}
        self._started = 0

    def make(self, optimizer: syntax.Optimizer, rules: tuple[Rule, ...] = (), at: syntax.Span | None = None) -> Rule:
        """`at` is where a wrapper is applied, which is what to change if its rules do not go together."""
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
        self.wrapped.update(calls)
        offered = {
            call: {name: each for name, each in rule.settings.items() if call in calls or name in LAYOUT_OPTIONS}
            for call, rule in self._reached(body, names).items()
        }
        own = read_settings(optimizer, self.step_options or (), self.faults)
        settings = _with_inherited(own, offered, at, self.faults)
        defaults = tuple(map(replace, _inherited_defaults(body, calls)))
        self.inherited.update(defaults)
        rule = Rule(
            optimizer.span, optimizer.name, optimizer.parameters, optimizer.docstring, body + defaults, settings
        )
        self.visible[rule] = names
        return rule

    def _names_around(self, owner: syntax.Function | syntax.Optimizer) -> Namespace:
        return next(names for each, names in self.namespaces.items() if owner in (*each.optimizers, *each.functions))

    def _reached(self, body: syntax.Block, names: Namespace) -> dict[syntax.Call, Rule]:
        """The calls of optimizers in the body, and in the defs that it calls."""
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
        """The rule behind each of the body's calls of an optimizer."""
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
    """A wrapper's calls reach other rules each time that it is applied, so each application has its own tree."""
    copies: dict[int, syntax.Syntax] = {}

    def copied(value: Any) -> Any:
        return tuple(map(copied, value)) if isinstance(value, tuple) else copies.get(id(value), value)

    for node in reversed(list(syntax.walk(body))):
        if id(node) not in copies:  # a chained comparison shares its operands
            copies[id(node)] = type(node)(**{field.name: copied(getattr(node, field.name)) for field in fields(node)})
    return tuple(map(copied, body))


def optimizer_named(name: syntax.Name, count: int, names: Namespace) -> syntax.Optimizer:
    """The optimizer with this name, once sure that it wraps `count` rules."""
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


def _with_inherited(
    own: Mapping[str, Setting],
    offered: Mapping[syntax.Call, Mapping[str, Setting]],
    at: syntax.Span | None,
    faults: Faults,
) -> dict[str, Setting]:
    """An optimizer's own settings, and then those that its callees offer and its calls do not give."""
    settings = dict(own)
    for call, theirs in offered.items():
        given = {keyword.name.text for keyword in call.keywords}
        for name, setting in theirs.items():
            first = settings.get(name)
            # `hyper lr` with no default stands for the rule's, even where the call gives the rule another value.
            if name not in given or (first and first.required):
                with faults.catching():
                    settings[name] = _merged(first, setting, at) if first else setting
    return settings


def _inherited_defaults(own: syntax.Block, calls: Mapping[syntax.Call, Rule]) -> Iterator[syntax.Default]:
    """The `default` lines of a wrapper's rules. The first for a name holds, unless the call gives what it reads."""
    taken = {statement.name.text for statement in own if isinstance(statement, syntax.Default)}
    for call, rule in calls.items():
        given = {keyword.name.text for keyword in call.keywords}
        for default in (statement for statement in rule.body if isinstance(statement, syntax.Default)):
            if default.name.text not in taken and not syntax.names_in(default.value) & given:
                taken.add(default.name.text)
                yield default


def _merged(first: Setting, second: Setting, at: syntax.Span | None) -> Setting:
    """One setting that suits both declarations. It has the first default that both accept."""
    bounds = _overlap(first.bounds, second.bounds)
    choices = first.choices or second.choices
    if first.choices and second.choices:
        choices = tuple(choice for choice in first.choices if choice in second.choices)
    merged = replace(first, bounds=bounds, choices=choices, comment=first.comment or second.comment)
    defaults = [each.default for each in (first, second) if not each.required]
    forms = {_form(first.kind, default) for default in defaults if default is not None}
    accepted = [default for default in defaults if _accepts(merged, default)]
    if (first.kind, first.level) != (second.kind, second.level) or len(forms) > 1 or (defaults and not accepted):
        message = f"`{first.name}` cannot be one setting: it is {_describe(first)}, and also {_describe(second)}"
        help = "write an optimizer that calls one of the rules and gives it this setting under another name"
        raise SpecError(
            Diagnostic(
                "clashing-settings", message, replace(second.span, call=at), help, ((first.span, "the first is here"),)
            )
        )
    return replace(merged, default=accepted[0], required=False) if accepted else merged


def _overlap(first: Bounds | None, second: Bounds | None) -> Bounds | None:
    if first is None or second is None:
        return first or second
    lower, upper = max(first.lower, second.lower), min(first.upper, second.upper)
    return Bounds(lower, upper, lower in first and lower in second, upper in first and upper in second)


def _form(kind: str, default: object) -> object:
    if kind == "option":
        return type(default)
    return len(default) if isinstance(default, tuple) else None


def _accepts(setting: Setting, value: Any) -> bool:
    if setting.choices is not None:
        return value in setting.choices
    numbers = value if isinstance(value, tuple) else (value,)
    return setting.bounds is None or all(number is None or number in setting.bounds for number in numbers)


def _describe(setting: Setting) -> str:
    if setting.kind == "input":
        return f"an input per {setting.level}"
    kind = "a hyper" if setting.kind == "hyper" else "an option"
    limits = listing(map(format_constant, setting.choices)) if setting.choices else setting.bounds
    default = "" if setting.required else f" of {format_constant(setting.default)}"
    return f"{kind}{default}{f' in {limits}' if limits else ''}"
