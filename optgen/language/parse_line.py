"""Parses one logical line with grammar.lark. The header of a block comes back with an empty body."""

from __future__ import annotations

import functools
import io
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib import resources
from typing import Any

import lark

from optgen.cache import cached_bytes
from optgen.language import syntax
from optgen.language.diagnostics import SpecError, fault
from optgen.language.lex import LITERAL_WORDS, Line, Token
from optgen.language.limits import MAX_EXPRESSION_DEPTH, MAX_NODES_PER_TOKEN, MAX_PARAMETERS
from optgen.language.syntax import Expression, Name, Span, Syntax
from optgen.language.syntax_errors import END, diagnose

# Every other backslash stays, so that regular expressions and LaTeX mean what they say.
_ESCAPE = re.compile(r"""\\(?:\n|([\\"']))""")


class Else(Syntax):
    """The line `else:`."""


def parse_line(line: Line) -> Syntax:
    parser = _grammar()[0].parse_interactive("")
    end = Token(END, "", replace(line.span, start=line.span.end))
    tokens = (*line.tokens, end)
    for position, token in enumerate(tokens):
        try:
            node: Syntax = parser.feed_token(_terminal(token))
        except lark.UnexpectedToken:
            raise SpecError(diagnose(tokens, position, _expected_after(tokens[:position]))) from None
    _check_size(node, line)
    return node


@functools.cache
def _grammar() -> tuple[lark.Lark, dict[str, str]]:
    """Returns the parser, and its name for each keyword and symbol."""
    text = (resources.files("optgen.language") / "grammar.lark").read_text(encoding="utf-8")

    def build() -> bytes:
        saved = io.BytesIO()
        lark.Lark(text, parser="lalr", lexer="basic", keep_all_tokens=True, transformer=_Builder()).save(saved)
        return saved.getvalue()

    grammar = lark.Lark.load(io.BytesIO(cached_bytes([text, lark.__version__, __name__], ".parser", build)))
    return grammar, {END: "$END", **{terminal.pattern.value: terminal.name for terminal in grammar.terminals}}


def _expected_after(tokens: Iterable[Token]) -> set[str]:
    """Returns the kinds of token that may come next. It parses again, as a failed parser has lost some of them."""
    grammar, terminals = _grammar()
    parser = grammar.parse_interactive("")
    for token in tokens:
        parser.feed_token(_terminal(token))
    kinds = {name: kind for kind, name in terminals.items()}
    return {kinds.get(name, name) for name in parser.accepts()}  # type: ignore[no-untyped-call]


def _terminal(token: Token) -> lark.Token:
    terminal = lark.Token(_grammar()[1].get(token.kind, token.kind), token.text)
    terminal.value = token
    return terminal


def _check_size(root: Syntax, line: Line) -> None:
    budget = MAX_NODES_PER_TOKEN * len(line.tokens)
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_EXPRESSION_DEPTH:
            message = f"this expression is more than {MAX_EXPRESSION_DEPTH} operations deep"
            raise fault("too-deep", message, line.span, "split it over several assignments")
        children = [(child, depth + 1) for child in syntax.children(node)]
        if (budget := budget - len(children)) < 0:
            raise fault("too-large", "too many nested chains of comparisons", line.span, "name the inner ones")
        pending += children


def _join(first: Syntax | Token, last: Syntax | Token) -> Span:
    return Span(first.span.source, first.span.start, last.span.end)


def _with_span(method: Callable[..., Syntax], _rule: str, children: list[Any], _meta: object) -> Syntax:
    """Calls a builder's method with the span of the whole match, and with optgen's tokens in place of Lark's."""
    parts = [child.value if isinstance(child, lark.Token) else child for child in children]
    present = [part for part in parts if part is not None]
    return method(_join(present[0], present[-1]), *parts)


def _expressions(parts: Iterable[object]) -> tuple[Expression, ...]:
    return tuple(part for part in parts if isinstance(part, Expression))


def _unquote(text: str) -> str:
    quoted = text.lstrip("rR").replace("\r\n", "\n")
    quotes = 3 if quoted.startswith(('"""', "'''")) else 1
    body = quoted[quotes:-quotes]
    return body if text[0] in "rR" else _ESCAPE.sub(r"\1", body)


@lark.v_args(wrapper=_with_span)
class _Builder(lark.Transformer[lark.Token, Syntax]):
    """Makes the node for each rule of the grammar. Lark calls these as it reduces, so nothing here recurses."""

    def __default__(self, rule: str, children: list[Any], meta: object) -> Any:
        """Builds the node for a rule that has no method: the class of the rule's name, from all but its tokens."""
        if rule.startswith("_"):  # Lark splices these into the rules that use them.
            return lark.Tree(rule, children)
        node = getattr(syntax, rule.title())
        return _with_span(lambda *parts: node(*(x for x in parts if not isinstance(x, Token))), rule, children, meta)

    def optimizer(self, span: Span, _: Token, name: Name, *parts: object) -> Syntax:
        return syntax.Optimizer(span, name, tuple(part for part in parts if isinstance(part, Name)), "", ())

    def function(self, span: Span, _: Token, name: Name, *parts: object) -> Syntax:
        parameters = tuple(part for part in parts if isinstance(part, syntax.Parameter))
        if len(parameters) > MAX_PARAMETERS:
            raise fault("too-large", f"`{name.text}` has more than {MAX_PARAMETERS} parameters", name.span)
        return syntax.Function(span, name, parameters, "", ())

    def parameter(self, span: Span, name: Name, _: Token | None, default: Expression | None) -> Syntax:
        return syntax.Parameter(span, name, default)

    def branch(self, span: Span, _: Token, condition: Expression, _colon: Token) -> Syntax:
        return syntax.If(span, condition, (), ())

    def otherwise(self, span: Span, *_: Token) -> Syntax:
        return Else(span)

    def loop(self, span: Span, _: Token, variable: Name, _in: Token, over: Expression, _colon: Token) -> Syntax:
        match over:
            case syntax.Call(function=Name(text="range"), arguments=(count,), keywords=(), alias=None, rules=()):
                return syntax.For(span, variable, count, ())
        raise fault("bad-loop", "a loop runs over `range(COUNT)` only", over.span)

    def imports(self, span: Span, _: Token, module: Name, *parts: object) -> Syntax:
        return syntax.Import(span, module, tuple(part for part in parts if isinstance(part, Name)))

    def interval(
        self, span: Span, _: Token, left: Token, lower: Expression, _comma: Token, upper: Expression, right: Token
    ) -> Syntax:
        return syntax.Range(_join(left, right), lower, upper, left.kind == "[", right.kind == "]")

    def option(
        self, span: Span, _: Token, name: Name, default: Expression | None, choices: Expression | None
    ) -> Syntax:
        if choices is not None and not (isinstance(choices, syntax.Tuple) and choices.items):
            raise fault("bad-choices", "an option's choices are a list of values", choices.span, "write `in (A, B)`")
        return syntax.Option(span, name, default, choices)

    def require(self, span: Span, _: Token, condition: Expression, _comma: Token, message: syntax.Literal) -> Syntax:
        return syntax.Require(span, condition, str(message.value))

    def assign(self, span: Span, target: Expression, value: Expression) -> Syntax:
        pending = [target]
        while pending:
            part = pending.pop()
            if isinstance(part, syntax.Tuple) and part.items:
                pending.extend(part.items)
            elif not isinstance(part, Name):
                raise fault("bad-target", "only names can be assigned", part.span)
        assert isinstance(target, Name | syntax.Tuple)
        return syntax.Assign(span, target, value)

    def update(self, span: Span, target: Expression, operator: Token, value: Expression) -> Syntax:
        if not isinstance(target, Name):
            raise fault("bad-target", f"`{operator.text}` assigns one name", target.span)
        return syntax.Assign(span, target, syntax.Binary(span, operator.text[0], replace(target), value))

    def last(self, span: Span, _: Token, node: Syntax) -> Syntax:
        return node

    def sequence(self, span: Span, *parts: object) -> Syntax:
        return syntax.Tuple(span, _expressions(parts))

    def conditional(self, span: Span, *parts: object) -> Syntax:
        then, condition, otherwise = _expressions(parts)
        return syntax.Conditional(span, condition, then, otherwise)

    def binary(self, span: Span, left: Expression, operator: Token, right: Expression) -> Syntax:
        return syntax.Binary(span, operator.text, left, right)

    def unary(self, span: Span, operator: Token, operand: Expression) -> Syntax:
        return syntax.Unary(span, operator.text, operand)

    def compare(self, span: Span, *parts: Any) -> Syntax:
        pairs = zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True)
        tests = (syntax.Binary(_join(left, right), operator.text, left, right) for left, operator, right in pairs)
        return functools.reduce(lambda left, right: syntax.Binary(_join(left, right), "and", left, right), tests)

    def is_none(self, span: Span, operand: Expression, _: Token, negation: Token | None, other: Expression) -> Syntax:
        if not isinstance(other, syntax.Literal) or other.value is not None:
            raise fault("syntax", "`is` compares with `none` only", other.span, "compare values with `==` or `!=`")
        test = syntax.IsNone(span, operand)
        return syntax.Unary(span, "not", test) if negation else test

    def number(self, span: Span, token: Token) -> Syntax:
        if math.isinf(value := float(token.text)):
            raise fault("bad-number", "this number is too large for a float", span, "infinity is `inf`")
        digits = token.text.replace("_", "")
        # Leading zeros count towards Python's limit on the length of an integer.
        return syntax.Literal(span, int(digits.lstrip("0") or "0") if digits.isdigit() else value)

    def literal(self, span: Span, token: Token) -> Syntax:
        return syntax.Literal(span, LITERAL_WORDS[token.text])

    def string(self, span: Span, *tokens: Token) -> Syntax:
        return syntax.Literal(span, "".join(_unquote(token.text) for token in tokens))

    def name(self, span: Span, token: Token) -> Syntax:
        return Name(span, token.text)

    def call(self, span: Span, function: Name, *parts: Any) -> Syntax:
        *inside, alias = parts
        last = max(index for index, part in enumerate(inside) if isinstance(part, Token) and part.kind == "(")
        rules, inside = _expressions(inside[:last]), inside[last:]
        if last and (not rules or any(isinstance(part, syntax.Keyword) for part in parts[:last])):
            help = "a wrapper is called as `WRAPPER(RULE)(grad, SETTING=VALUE)`, and a product needs its `*`"
            raise fault("syntax", "the first of two pairs of brackets holds rules alone", span, help)
        arguments = _expressions(inside)
        keywords = tuple(part for part in inside if isinstance(part, syntax.Keyword))
        if arguments and keywords and arguments[-1].span.start > keywords[0].span.start:
            raise fault("syntax", "a positional argument follows a keyword argument", arguments[-1].span)
        return syntax.Call(span, function, arguments, keywords, alias, rules)

    def group(self, span: Span, _: Token, inner: Expression, _right: Token) -> Syntax:
        return replace(inner, span=span)
