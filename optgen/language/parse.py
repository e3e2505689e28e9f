"""Builds a file's syntax tree by nesting its lines, and reports the syntax errors of all of them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from optgen.language import syntax
from optgen.language.diagnostics import Faults, SpecError, fault
from optgen.language.lex import BLOCK_WORDS, Line, logical_lines
from optgen.language.limits import MAX_BLOCK_DEPTH, MAX_FILE_SIZE
from optgen.language.parse_line import Else, parse_line
from optgen.language.syntax import Source, Span, Syntax


def parse(source: Source) -> syntax.Module:
    if len(source.text) > MAX_FILE_SIZE:
        message = f"this file is longer than {MAX_FILE_SIZE:,} characters"
        raise fault("too-large", message, Span(source, 0, 0))
    parser = _Parser()
    module = parser.module(source)
    parser.faults.raise_any()
    return module


@dataclass
class _Outline:
    """A line, and the lines indented under it."""

    line: Line
    children: list[_Outline] = field(default_factory=list)

    @property
    def word(self) -> str:
        return self.line.tokens[0].kind


class _Parser:
    """Parses one file. A faulty line is reported and left out, and the lines around it are still parsed."""

    def __init__(self) -> None:
        self.faults = Faults()

    def module(self, source: Source) -> syntax.Module:
        _, nodes = _split_docstring(self._nodes(self._outline(logical_lines(source)), depth=0))
        for node in nodes:
            if not isinstance(node, syntax.Import | syntax.Function | syntax.Optimizer):
                help = "indent it under `optimizer NAME:` or a `def`"
                self.faults.add("misplaced-statement", "this stands outside any optimizer or `def`", node.span, help)
        return syntax.Module(
            Span(source, 0, len(source.text)),
            tuple(node for node in nodes if isinstance(node, syntax.Import)),
            tuple(node for node in nodes if isinstance(node, syntax.Function)),
            tuple(node for node in nodes if isinstance(node, syntax.Optimizer)),
        )

    def _outline(self, lines: Iterable[Line]) -> list[_Outline]:
        top: list[_Outline] = []
        blocks: list[tuple[str, list[_Outline]]] = []  # the open ones, each with its indentation
        for line in lines:
            if not blocks:
                blocks.append((line.indent, top))
            indent, siblings = blocks[-1]
            if line.indent != indent and line.indent.startswith(indent):
                blocks.append((line.indent, siblings[-1].children))
            elif line.indent != indent:
                self._dedent(line, blocks)
            blocks[-1][1].append(_Outline(line))
        return top

    def _dedent(self, line: Line, blocks: list[tuple[str, list[_Outline]]]) -> None:
        indents = [indent for indent, _ in blocks]
        if line.indent in indents:
            del blocks[indents.index(line.indent) + 1 :]
            return
        is_mixed = len(set(line.indent + indents[-1])) > 1
        help = "indent with tabs or with spaces, not both" if is_mixed else "line it up with the rest of its block"
        self.faults.add("indentation", "this indentation matches no enclosing block", line.tokens[0].span, help)
        blocks.append((line.indent, blocks[-1][1]))

    def _nodes(self, outlines: Sequence[_Outline], depth: int) -> list[Syntax]:
        chains: list[list[_Outline]] = []  # an `if` with its `elif`s and its `else`, or any other line alone
        for outline in outlines:
            if outline.word in ("elif", "else") and chains and chains[-1][-1].word in ("if", "elif"):
                chains[-1].append(outline)
            else:
                chains.append([outline])
        nodes: list[Syntax] = []
        for chain in chains:
            is_orphan = chain[0].word in ("elif", "else")
            if is_orphan and not self.faults:  # an earlier fault may have hidden its `if`
                help = "line it up with its `if`"
                self.faults.add("syntax", f"this `{chain[0].word}` follows no `if`", chain[0].line.tokens[0].span, help)
            parsed = self._chain(chain, depth + is_orphan)
            nodes += () if is_orphan else parsed
        return nodes

    def _chain(self, chain: Sequence[_Outline], depth: int) -> Sequence[Syntax]:
        outline, *alternatives = chain
        if depth > MAX_BLOCK_DEPTH:
            message = f"blocks are nested more than {MAX_BLOCK_DEPTH} deep, counting each `elif`"
            self.faults.add("too-deep", message, outline.line.span)
            return ()
        node = self._header(outline)
        is_block = outline.word in BLOCK_WORDS or outline.line.tokens[-1].kind == ":"
        children = [_Outline(outline.line.inline)] if outline.line.inline else outline.children
        if node is None and (outline.line.inline or not is_block):
            children = []  # these are more likely the rest of the faulty line than statements
        body = self._nodes(children, depth + (outline.word != "else"))
        otherwise = self._chain(alternatives, depth + 1) if alternatives else ()
        match node:
            case syntax.Optimizer() | syntax.Function():
                docstring, body = _split_docstring(body)
                return (replace(node, docstring=docstring, body=self._block(body)),)
            case syntax.If():
                return (replace(node, then=self._block(body), otherwise=self._block(otherwise)),)
            case syntax.For():
                return (replace(node, body=self._block(body)),)
            case Else():
                return body
        return () if node is None else (node,)

    def _header(self, outline: _Outline) -> Syntax | None:
        """Parses the outline's own line, and checks that lines are indented under it only if it opens a block."""
        try:
            node = parse_line(outline.line)
        except SpecError as error:
            self.faults.extend(error.diagnostics)
            return None
        needs_block = outline.word in BLOCK_WORDS and not outline.line.inline
        if needs_block and not outline.children:
            self.faults.add("indentation", "expected an indented block after this line", outline.line.span)
        elif outline.children and not needs_block:
            help = "to continue the line above, wrap its expression in `(` and `)`"
            span = outline.children[0].line.tokens[0].span
            self.faults.add("indentation", "this line is indented, but the one above opens no block", span, help)
            outline.children.clear()
        return node

    def _block(self, nodes: Sequence[Syntax]) -> syntax.Block:
        for node in nodes:
            if isinstance(node, syntax.Name) and node.text in ("pass", "break", "continue"):
                self.faults.add("syntax", f"there is no `{node.text}` statement", node.span)
            elif isinstance(node, syntax.Expression):
                help = (
                    "assign it to a name"
                    if _text(node) is None
                    else "a docstring comes first; a comment starts with `#`"
                )
                self.faults.add("unused-value", "this value is not used", node.span, help)
            elif not isinstance(node, syntax.Statement):
                help = "move it to the top level of the file"
                self.faults.add("misplaced-statement", "this cannot stand inside a block", node.span, help)
        return tuple(node for node in nodes if isinstance(node, syntax.Statement))


def _text(node: Syntax) -> str | None:
    return node.value if isinstance(node, syntax.Literal) and isinstance(node.value, str) else None


def _split_docstring(nodes: list[Syntax]) -> tuple[str, list[Syntax]]:
    if nodes and (text := _text(nodes[0])) is not None:
        return inspect.cleandoc(text).strip(), nodes[1:]
    return "", nodes
