"""Gives a wrapper the settings and the `default` lines of its rules, and merges the settings that share a name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from optgen.language import syntax
from optgen.language.builtins import LAYOUT_OPTIONS
from optgen.language.diagnostics import Diagnostic, Faults, listing
from optgen.language.spec import Bounds, Rule, Setting, format_constant

Passed = dict[str, str]  # for each setting that a call takes from its caller, the caller's name for it


def inherited_settings(
    own: Mapping[str, Setting],
    offered: Mapping[syntax.Call, Mapping[str, Setting]],
    at: syntax.Span | None,
    faults: Faults,
) -> tuple[dict[str, Setting], dict[syntax.Call, Passed]]:
    """Returns an optimizer's own settings followed by those that its calls leave open, and what each call takes.

    Where two rules' settings of one name cannot be merged, the later one gets its call's name as a prefix. Errors point
    to `at`, where the optimizer is applied to its rules, or else to the call.
    """
    settings = dict(own)
    passed: dict[syntax.Call, Passed] = {call: {} for call in offered}
    for call, theirs in offered.items():
        given = {keyword.name.text for keyword in call.keywords}
        for name, setting in theirs.items():
            first = settings.get(name)
            # `hyper lr` with no default stands for the rule's, even where the call gives the rule another value.
            if name in given and not (first and first.required):
                continue
            if first and name not in (*own, *given, *LAYOUT_OPTIONS) and _merged(first, setting) is None:
                setting = replace(setting, name=f"{call.function.text}_{name}")
                first = settings.get(setting.name)
            if merged := _merged(first, setting) if first else setting:
                settings[setting.name] = merged
            elif first:
                faults.extend([_clash(first, setting, at or call.function.span)])
            if name not in given:
                passed[call][name] = setting.name
    return settings, passed


def inherited_defaults(own: syntax.Block, rule_calls: Iterable[tuple[Rule, Passed]]) -> Iterator[syntax.Default]:
    """Yields the first `default` line for each name among a wrapper's rules, unless the wrapper has its own.

    A line is left out if it reads a setting that the wrapper does not have under that name.
    """
    taken = {statement.name.text for statement in own if isinstance(statement, syntax.Default)}
    for rule, passed in rule_calls:
        hidden = {name for name in rule.settings if passed.get(name) != name}
        for default in (statement for statement in rule.body if isinstance(statement, syntax.Default)):
            if default.name.text not in taken and hidden.isdisjoint(syntax.names_in(default.value)):
                taken.add(default.name.text)
                yield default


def _merged(first: Setting, second: Setting) -> Setting | None:
    """Returns a setting that suits both declarations, with the first default that both accept, if there is one."""
    bounds = _overlap(first.bounds, second.bounds)
    choices = first.choices or second.choices
    if first.choices and second.choices:
        choices = tuple(choice for choice in first.choices if choice in second.choices)
    merged = replace(first, bounds=bounds, choices=choices, comment=first.comment or second.comment)
    defaults = [each.default for each in (first, second) if not each.required]
    forms = {_form(first.kind, default) for default in defaults if default is not None}
    accepted = [default for default in defaults if _accepts(merged, default)]
    if (first.kind, first.level) != (second.kind, second.level) or len(forms) > 1 or (defaults and not accepted):
        return None
    return replace(merged, default=accepted[0], required=False) if accepted else merged


def _clash(first: Setting, second: Setting, at: syntax.Span) -> Diagnostic:
    message = f"`{first.name}` cannot be one setting: it is {_describe(first)}, and also {_describe(second)}"
    help = "write an optimizer that calls one of the rules and gives it this setting under another name"
    notes = ((first.span, "the first is here"),)
    return Diagnostic("clashing-settings", message, replace(second.span, call=at), help, notes)


def _overlap(first: Bounds | None, second: Bounds | None) -> Bounds | None:
    if first is None or second is None:
        return first or second
    lower, upper = max(first.lower, second.lower), min(first.upper, second.upper)
    return Bounds(lower, upper, lower in first and lower in second, upper in first and upper in second)


def _form(kind: str, default: object) -> object:
    """Returns what two defaults must share to be merged: an option's type, or the length of a hyper's tuple."""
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
