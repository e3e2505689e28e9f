"""Finds what compiles, but is unlikely to be what the author meant. A name that starts with `_` may go unused."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

from optgen.language import builtins, syntax
from optgen.language.check import bound_names
from optgen.language.declarations import SettingDeclaration
from optgen.language.diagnostics import Diagnostic, suggest
from optgen.language.limits import MAX_ERRORS
from optgen.language.spec import Rule, Spec
from optgen.language.syntax import Name

_KEEP_GRAM = ("rounded", "transpose", "lerp")
_KEEP_SIGN = ("sign", "split_decay")


def lint(spec: Spec) -> list[Diagnostic]:
    checks = [_ignored_gradient(spec), _gram_powers(spec)]
    for body, parameters in _bodies(spec):
        checks += [_unused_values(body, parameters), _unused_settings(spec, body), _idle_states(body)]
        checks.append(_misused_changes(spec, body))
    # A wrapper that is applied twice has two bodies with the same text.
    found = set(itertools.islice(itertools.chain(*checks), MAX_ERRORS))
    return sorted(found, key=lambda each: (each.span.source.path, each.span.start, each.code))


def _warning(code: str, message: str, span: syntax.Span, help: str = "") -> Diagnostic:
    return Diagnostic(code, message, span, help, severity="warning")


def _bodies(spec: Spec) -> Iterator[tuple[syntax.Block, tuple[Name, ...]]]:
    """Yields the body and the parameters of the optimizer, and of each def and rule that it calls."""
    yield spec.body, ()
    for callee in dict.fromkeys(spec.callees.values()):
        yield callee.body, () if isinstance(callee, Rule) else tuple(each.name for each in callee.parameters)


def _reads(tree: object) -> set[str]:
    """Returns the names that an expression or some statements read."""
    nodes = list(syntax.walk(tree))
    labels = {name for node in nodes for name in bound_names(node)}
    labels |= {node.name for node in nodes if isinstance(node, syntax.Keyword | syntax.Declaration)}
    labels |= {name for node in nodes if isinstance(node, syntax.Call) for name in (node.function, node.alias) if name}
    return {node.text for node in nodes if isinstance(node, Name) and node not in labels}


def _states(body: syntax.Block) -> list[syntax.State]:
    return [node for node in syntax.walk(body) if isinstance(node, syntax.State)]


def _unused_values(body: syntax.Block, parameters: tuple[Name, ...]) -> Iterator[Diagnostic]:
    """Warns of values that nothing reads, by tracking the live names backwards through the body."""
    states = {state.name.text for state in _states(body)}
    assigned: list[Name] = []
    used: set[Name] = set()

    def live_before(block: syntax.Block, live: set[str]) -> set[str]:
        for statement in reversed(block):
            match statement:
                case syntax.If():
                    sides = live_before(statement.then, live) | live_before(statement.otherwise, live)
                    live = sides | _reads(statement.condition)
                case syntax.For():  # any round may follow, so whatever the body reads is live at its end
                    live = live | live_before(statement.body, live | _reads(statement.body)) | _reads(statement.count)
                case _:
                    targets = bound_names(statement) if isinstance(statement, syntax.Assign) else []
                    assigned.extend(targets)
                    used.update(name for name in targets if name.text in live)
                    is_call = any(isinstance(node, syntax.Call | syntax.Yield) for node in syntax.walk(statement))
                    rest = set() if isinstance(statement, syntax.Return) else live - {name.text for name in targets}
                    live = rest | _reads(statement) | ({"grad"} if is_call else set())  # a def may read `grad`
        return live

    live = live_before(body, set())
    for name in assigned:
        if name not in used and name.text not in (*states, "param") and not name.text.startswith("_"):
            help = suggest(name.text, states) or "remove it, or start its name with `_`"
            yield _warning("unused-value", f"the value given to `{name.text}` is never used", name.span, help)
    for name in parameters:
        if name.text not in live and not name.text.startswith("_"):
            yield _warning("unused-value", f"the parameter `{name.text}` is never used", name.span)


def _unused_settings(spec: Spec, body: syntax.Block) -> Iterator[Diagnostic]:
    read = _reads(body)
    if not spec.callees.keys().isdisjoint(syntax.walk(body)):
        read.update(builtins.LAYOUT_OPTIONS)  # they pass through every call
    for call in spec.wrapped.keys() & syntax.walk(body):
        read.update(spec.wrapped[call].values())
    for node in body:
        if isinstance(node, SettingDeclaration) and node.name.text not in read and not node.name.text.startswith("_"):
            message = f"the {type(node).__name__.lower()} `{node.name.text}` is never used"
            yield _warning("unused-setting", message, node.name.span)


def _idle_states(body: syntax.Block) -> Iterator[Diagnostic]:
    """Warns of states that are never read, or never assigned."""
    statements = [node for node in syntax.walk(body) if isinstance(node, syntax.Statement)]
    assigned = {name.text for node in statements if isinstance(node, syntax.Assign) for name in bound_names(node)}
    read: set[str] = set()  # the names that something other than their own update reads
    for node in statements:
        own = {node.target.text} if isinstance(node, syntax.Assign) and isinstance(node.target, Name) else set()
        head = node.condition if isinstance(node, syntax.If) else node.count if isinstance(node, syntax.For) else node
        read |= _reads(head) - own
    settings = {node.name.text for node in body if isinstance(node, SettingDeclaration)}
    for state in (state for state in _states(body) if not state.name.text.startswith("_")):
        name = state.name.text
        # A state may be there only to remember its first value, as of the weights, of noise or of a scheduled rate.
        steady = {*builtins.CONSTANTS, "rows", "columns", *(() if state.level else settings)}
        calls = {node.function.text for node in syntax.walk(state.initial) if isinstance(node, syntax.Call)}
        if name not in read:
            yield _warning("unused-state", f"the state `{name}` is never used", state.name.span)
        elif name not in assigned and _reads(state.initial) <= steady and calls <= {"zeros", "eye"}:
            message = f"the state `{name}` is never assigned, so it keeps its first value"
            yield _warning("unassigned-state", message, state.name.span)


def _reached(body: syntax.Block, names: set[str], carries: Callable[[syntax.Expression, set[str]], bool]) -> set[str]:
    """Returns these names, and every name that is ever assigned a value which `carries` one of them."""
    pending = [node for node in syntax.walk(body) if isinstance(node, syntax.Assign | syntax.State | syntax.Report)]
    readers = defaultdict(list)
    for statement in pending:
        for name in _reads(statement):
            readers[name].append(statement)
    names = set(names)
    while pending:
        statement = pending.pop()
        targets = {name.text for name in bound_names(statement)} - names
        if targets and carries(statement.initial if isinstance(statement, syntax.State) else statement.value, names):
            names |= targets
            pending += (reader for name in targets for reader in readers[name])
    return names


def _ignored_gradient(spec: Spec) -> Iterator[Diagnostic]:
    readers = {
        call for call, callee in spec.callees.items() if not isinstance(callee, Rule) and _reads_grad(spec, callee)
    }

    def carries(value: syntax.Expression, names: set[str]) -> bool:
        return not names.isdisjoint(_reads(value)) or not readers.isdisjoint(syntax.walk(value))

    names = _reached(spec.body, {"grad"}, carries)
    conditions = (node.condition for node in syntax.walk(spec.body) if isinstance(node, syntax.If))
    if "param" not in names and not any(carries(condition, names) for condition in conditions):
        updates = (name for node in syntax.walk(spec.body) for name in bound_names(node) if name.text == "param")
        yield _warning("ignored-gradient", "the new weights do not depend on `grad`", list(updates)[-1].span)


def _reads_grad(spec: Spec, function: syntax.Function) -> bool:
    """Says whether a def reads `grad` itself, or calls anything that may."""
    return "grad" in _reads(function.body) or not spec.callees.keys().isdisjoint(syntax.walk(function.body))


def _misused_changes(spec: Spec, body: syntax.Block) -> Iterator[Diagnostic]:
    """Warns of `param -= adam(grad)`, which climbs the gradient, since an optimizer's result has its sign in it."""
    changes: set[str] = set()

    def is_change(value: syntax.Expression) -> bool:
        match value:
            case Name():
                return value.text in changes
            case syntax.Call() if value not in spec.callees:
                return value.function.text in _KEEP_SIGN and any(map(is_change, value.arguments))
            case syntax.Call():
                return isinstance(spec.callees[value], Rule)
            case syntax.Binary(operator="*"):
                return is_change(value.left) != is_change(value.right)
            case syntax.Binary(operator="/"):
                return is_change(value.left)
            case syntax.Binary(operator="+"):
                return is_change(value.left) and is_change(value.right)
        return False

    for statement in (node for node in syntax.walk(body) if isinstance(node, syntax.Assign)):
        value, targets = statement.value, {name.text for name in bound_names(statement)}
        if any(isinstance(node, syntax.Unary) for node in syntax.walk(value)):  # the author has seen to the sign
            changes -= targets
        elif targets != {"param"}:
            changes = changes | targets if is_change(value) else changes - targets
        elif is_change(value.right if isinstance(value, syntax.Binary) and value.operator == "-" else value):
            message = "an optimizer returns the change to add to the weights, and this does not add it"
            yield _warning("misused-change", message, statement.span, "write `param += ...`")
        elif not changes.isdisjoint(_reads(value)):
            changes.clear()  # what has been added may be taken back


def _gram_powers(spec: Spec) -> Iterator[Diagnostic]:
    """Warns of an elementwise root of a Gram matrix, where the root of the matrix was probably meant."""
    for body, _ in _bodies(spec):
        grams = _reached(body, set(), _is_gram)
        for node in syntax.walk(body):
            match node:
                case syntax.Binary(operator="**") if _is_fraction(node.right, spec) and _is_gram(node.left, grams):
                    what = "`**`"
                case syntax.Call(function=Name(text="sqrt" | "rsqrt"), arguments=(x,)) if _is_gram(x, grams):
                    what = f"`{node.function.text}`"
                case _:
                    continue
            message = f"{what} takes a root of each element of this Gram matrix, which is NaN for a negative one"
            yield _warning("gram-power", message, node.span, "for a root of the matrix, import linalg's `matrix_power`")


def _is_gram(value: syntax.Expression, grams: set[str]) -> bool:
    match value:
        case Name():
            return value.text in grams
        case syntax.Binary(operator="@"):
            return _transposes(value.left, value.right) or _transposes(value.right, value.left)
        case syntax.Binary(operator="+" | "-" | "*"):
            return _is_gram(value.left, grams) or _is_gram(value.right, grams)
        case syntax.Binary(operator="/"):
            return _is_gram(value.left, grams)
        case syntax.Conditional():
            return _is_gram(value.then, grams) or _is_gram(value.otherwise, grams)
        case syntax.Call() if value.function.text in _KEEP_GRAM:
            return any(_is_gram(argument, grams) for argument in value.arguments)
    return False


def _transposes(factor: syntax.Expression, other: syntax.Expression) -> bool:
    """Says whether one factor is the transpose of the other, give or take a multiple."""
    calls = (
        node for node in syntax.walk(factor) if isinstance(node, syntax.Call) and node.function.text == "transpose"
    )
    return any((read := _reads(call)) and read <= _reads(other) for call in calls)


def _is_fraction(exponent: syntax.Expression, spec: Spec) -> bool:
    nodes = list(syntax.walk(exponent))
    numbers: list[object] = [node.value for node in nodes if isinstance(node, syntax.Literal)]
    numbers += [spec.settings[name].default for name in _reads(exponent) if name in spec.settings]
    is_quotient = any(isinstance(node, syntax.Binary) and node.operator == "/" for node in nodes)
    return is_quotient or any(isinstance(number, float) and not number.is_integer() for number in numbers)
