"""Checks each call's arguments, and then the faults that show only once all calls are followed."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from optgen.language import builtins, syntax
from optgen.language.diagnostics import Diagnostic, Faults, listing, suggest
from optgen.language.limits import MAX_CALL_DEPTH, MAX_INLINED_DEPTH, MAX_INLINED_SIZE
from optgen.language.spec import Rule

Routine = syntax.Function | Rule  # what has a body, and can be called


@dataclass(frozen=True)
class CallSite:
    """A call of a def or of an optimizer, and where it stands in its caller."""

    call: syntax.Call
    callee: Routine
    depth: int  # how deeply the call is nested in its caller's body
    in_loop: bool


@dataclass
class Footprint:
    """What inlining a body adds to its caller: further calls, state, size and depth."""

    sites: list[CallSite] = field(default_factory=list)
    state: syntax.State | None = None  # one of the states that it declares, for errors to point at
    size: int = 0
    depth: int = 0
    call_depth: int = 0


def check_arguments(call: syntax.Call, callee: syntax.Function | None, faults: Faults) -> None:
    """Matches a call's arguments to the parameters of a def, or of a built-in function if `callee` is None."""
    name, given = call.function.text, len(call.arguments)
    if callee:
        positional = tuple(parameter.name.text for parameter in callee.parameters)
        required = tuple(parameter.name.text for parameter in callee.parameters if parameter.default is None)
    else:
        positional = builtins.FUNCTIONS[name]
        required = positional[: len(positional) - builtins.OPTIONAL.get(name, 0)]
    is_reduction = not callee and name in builtins.REDUCTIONS
    is_variadic = not callee and name in builtins.VARIADIC
    accepted = (*positional, "per") if is_reduction else positional
    shown = (*positional, "per=LEVEL") if is_reduction else (*positional, "...") if is_variadic else positional
    form = f"the form is `{name}({', '.join(shown)})`"

    bound = {parameter: argument.span for parameter, argument in zip(positional, call.arguments, strict=False)}
    unknown = [keyword.name for keyword in call.keywords if keyword.name.text not in accepted]
    for word in unknown:
        message = f"`{name}` has no parameter `{word.text}`"
        faults.add("unknown-keyword", message, word.span, suggest(word.text, accepted) or form)
    for keyword in call.keywords:
        if keyword.name.text in bound:
            faults.add_duplicate(f"`{keyword.name.text}` is given twice", keyword.span, bound[keyword.name.text])
        bound[keyword.name.text] = keyword.span
    if given > len(positional) and not is_variadic:
        faults.add("arity", f"too many arguments for `{name}`", call.arguments[len(positional)].span, form)
    elif not unknown and (missing := [parameter for parameter in required if parameter not in bound]):
        if is_variadic and given:
            form += f"; the {name}imum over a tensor is `a{name}(x)`"
        faults.add("arity", f"this call of `{name}` lacks {listing(missing, 'and')}", call.span, form)


def check_rule_arguments(call: syntax.Call, rule: Rule, is_wrapped: bool, faults: Faults) -> None:
    """Checks that a rule gets one gradient and its settings by keyword. A wrapper may leave required ones out."""
    name = call.function.text
    if len(call.arguments) != 1:
        span = call.arguments[1].span if call.arguments else call.span
        message = f"`{name}` takes one gradient, and its settings by keyword"
        faults.add("arity", message, span, f"the form is `{name}(grad, SETTING=VALUE)`")
    given: dict[str, syntax.Keyword] = {}
    for keyword in call.keywords:
        word = keyword.name.text
        if word not in rule.settings:
            known = listing(rule.settings, "and") if rule.settings else "none"
            help = suggest(word, rule.settings) or f"it has {known}"
            faults.add("unknown-keyword", f"`{rule.name.text}` has no setting `{word}`", keyword.name.span, help)
        elif (first := given.setdefault(word, keyword)) is not keyword:
            faults.add_duplicate(f"`{word}` is given twice", keyword.span, first.span)
    missing = [word for word, setting in rule.settings.items() if setting.required and word not in given]
    if missing and not is_wrapped:
        faults.add("arity", f"this call of `{name}` lacks {listing(missing, 'and')}", call.span)


def stateless_alias(call: syntax.Call) -> Iterator[Diagnostic]:
    """Reports an `as NAME` on a call whose callee keeps no state."""
    if call.alias:
        message = f"`{call.function.text}` keeps no state for `as` to name"
        yield Diagnostic("needless-alias", message, call.alias.span, f"remove `as {call.alias.text}`")


def check_call_graph(footprints: Mapping[Routine, Footprint]) -> Iterator[Diagnostic]:
    """Adds each callee's footprint to its callers', and reports recursion, misplaced state and excessive size."""
    graph: dict[Routine, list[Routine]] = {
        routine: [site.callee for site in footprint.sites] for routine, footprint in footprints.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        yield _recursion(error.args[1][::-1], footprints)
        return
    for routine in order:
        footprint = footprints[routine]
        seen: set[syntax.Call] = set()
        for site in footprint.sites:
            inlined = footprints[site.callee]
            yield from _check_state(site, inlined.state, is_repeated=site.call in seen)
            seen.add(site.call)
            footprint.state = footprint.state or inlined.state
            footprint.size += inlined.size
            footprint.depth = max(footprint.depth, site.depth + inlined.depth)
            footprint.call_depth = max(footprint.call_depth, 1 + inlined.call_depth)
            if excess := _excess(footprint, site.call.span):
                yield excess
                return


def _recursion(cycle: Sequence[Routine], footprints: Mapping[Routine, Footprint]) -> Diagnostic:
    call = next(site.call for site in footprints[cycle[0]].sites if site.callee is cycle[1])
    message = f"`{cycle[0].name.text}` calls itself: {' -> '.join(routine.name.text for routine in cycle)}"
    return Diagnostic("recursion", message, call.span, "calls are inlined; repeat with `for _ in range(COUNT):`")


def _check_state(site: CallSite, state: syntax.State | None, is_repeated: bool) -> Iterator[Diagnostic]:
    if state is None:
        # An optimizer may gain a state, and a wrapper cannot know whether its rule has one.
        yield from () if isinstance(site.callee, Rule) else stateless_alias(site.call)
        return
    name, notes = site.call.function.text, ((state.span, "the state is declared here"),)
    if site.in_loop:
        message = f"`{name}` keeps state, so it cannot be called in a loop"
        yield Diagnostic("state-in-loop", message, site.call.span, notes=notes)
    elif is_repeated:
        message = f"`{name}` keeps state, and a chained comparison would update it twice"
        yield Diagnostic("repeated-state", message, site.call.span, "assign the result to a name first", notes)


def _excess(footprint: Footprint, span: syntax.Span) -> Diagnostic | None:
    if footprint.call_depth > MAX_CALL_DEPTH:
        return Diagnostic("too-deep", f"calls are nested more than {MAX_CALL_DEPTH} deep", span)
    if footprint.depth > MAX_INLINED_DEPTH:
        return Diagnostic("too-deep", f"inlining this call nests the rule more than {MAX_INLINED_DEPTH} deep", span)
    if footprint.size > MAX_INLINED_SIZE:
        return Diagnostic("too-large", f"inlining this call gives more than {MAX_INLINED_SIZE:,} operations", span)
    return None
