"""The syntax tree. Nodes compare by identity, so each one also stands for its place in the source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import dataclass_transform


@dataclass(frozen=True)
class Source:
    path: str
    text: str = field(repr=False)
    is_bundled: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Span:
    """Characters `start` to `end` of the source's text."""

    source: Source
    start: int
    end: int
    call: Span | None = field(default=None, compare=False)  # for a place in a bundled file, the user's call of it


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _ByIdentity:
    """Makes each subclass a frozen dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Syntax(_ByIdentity):
    span: Span = field(repr=False)


class Literal(Syntax):
    value: bool | int | float | str | None


class Name(Syntax):
    text: str


class Tuple(Syntax):
    """`(a, b)`, `a, b` or `[a, b]`."""

    items: tuple[Expression, ...]


class Index(Syntax):
    value: Expression
    index: Expression


class Unary(Syntax):
    operator: str  # - + not
    operand: Expression


class Binary(Syntax):
    """Chained comparisons arrive as an `and` of pairs, and `x += y` as `x = x + y`."""

    operator: str  # + - * / ** % @ < <= > >= == != and or
    left: Expression
    right: Expression


class IsNone(Syntax):
    """`x is not none` arrives as the `not` of this."""

    operand: Expression


class Conditional(Syntax):
    condition: Expression
    then: Expression
    otherwise: Expression


class Keyword(Syntax):
    name: Name
    value: Expression  # a Name for the level in `per=row`


class Call(Syntax):
    """`function(arguments, keywords) as alias`, or for a wrapper `function(rules)(arguments, keywords) as alias`."""

    function: Name
    arguments: tuple[Expression, ...]
    keywords: tuple[Keyword, ...]
    alias: Name | None
    rules: tuple[Expression, ...] = ()


Expression = Literal | Name | Tuple | Index | Unary | Binary | IsNone | Conditional | Call


class Range(Syntax):
    lower: Expression
    upper: Expression
    includes_lower: bool
    includes_upper: bool


class Hyper(Syntax):
    name: Name
    default: Expression | None
    range: Range | None


class Option(Syntax):
    name: Name
    default: Expression | None
    choices: Tuple | None


class Input(Syntax):
    name: Name
    level: Name | None


class State(Syntax):
    name: Name
    initial: Expression
    level: Name | None


class Assign(Syntax):
    target: Name | Tuple  # a Tuple holds targets
    value: Expression


class If(Syntax):
    """`elif` arrives as an `If` alone in `otherwise`."""

    condition: Expression
    then: Block
    otherwise: Block


class For(Syntax):
    variable: Name
    count: Expression
    body: Block


class Require(Syntax):
    condition: Expression
    message: str


class Default(Syntax):
    name: Name
    value: Expression


class View(Syntax):
    shape: Expression


class Evaluate(Syntax):
    value: Expression


class Report(Syntax):
    """`report NAME = EXPR` binds a local, and makes its model-level value readable after the step."""

    name: Name
    value: Expression


class Skip(Syntax):
    """`skip` abandons the whole step."""


class Yield(Syntax):
    """`yield` is where the step options run the rule; no other spec may use it."""


class Return(Syntax):
    value: Expression


Declaration = Hyper | Option | Input | Default
Statement = Declaration | State | Assign | If | For | Require | View | Evaluate | Report | Skip | Yield | Return
Block = tuple[Statement, ...]


class Parameter(Syntax):
    name: Name
    default: Expression | None


class Function(Syntax):
    name: Name
    parameters: tuple[Parameter, ...]
    docstring: str
    body: Block


class Import(Syntax):
    module: Name
    names: tuple[Name, ...]


class Optimizer(Syntax):
    name: Name
    parameters: tuple[Name, ...]  # the rules that it wraps
    docstring: str
    body: Block


class Module(Syntax):
    imports: tuple[Import, ...]
    functions: tuple[Function, ...]
    optimizers: tuple[Optimizer, ...]


def children(node: Syntax) -> list[Syntax]:
    """Returns the nodes directly under this one, from left to right."""
    values = (getattr(node, each.name) for each in fields(node))
    parts = (part for value in values for part in (value if isinstance(value, tuple) else (value,)))
    return [part for part in parts if isinstance(part, Syntax)]


def walk(tree: object) -> Iterator[Syntax]:
    """Yields every node in a tree or a tuple of trees, parents first and then from left to right."""
    pending = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, Syntax):
            yield item
            pending.extend(reversed(children(item)))
        elif isinstance(item, tuple):
            pending.extend(reversed(item))


def names_in(tree: object) -> set[str]:
    return {node.text for node in walk(tree) if isinstance(node, Name)}
