"""Prints the planner's integer functions as C++, so that a C host lays a step out exactly as Python does.

It knows a small part of Python: named tuples with methods, and functions of integers that are never negative, with
`if`, `while`, `for ... in range`, and `yield`, which becomes a call of a last argument.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Sequence

from optgen.plan import geometry, sorting

DEFINITIONS = (
    *(geometry.ceil_div, geometry.power_of_two, geometry.most_threads, geometry.fits_blocks, geometry.chunk_level_for),
    *(geometry.Walk, geometry.Geometry, geometry.geometry_of, sorting.SortBytes, sorting.SortLaunch),
    *(sorting.capacity_for, sorting.has_room, sorting.sort_bytes, sorting.sort_launches, sorting.merge_launches),
)
_TYPES = {"int": "i64", "str": "const char*"}
_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "/",
    ast.Mod: "%",
    ast.And: "&&",
    ast.Or: "||",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


@functools.cache
def sizes_text() -> str:
    constants = {name: getattr(sorting, name) for name in ("MAX_IDS", "MAX_TABLE_ROWS")}
    lines = []
    for definition in DEFINITIONS:
        (tree,) = ast.parse(inspect.getsource(definition)).body
        scope = vars(inspect.getmodule(definition))
        read = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        constants |= {name.lstrip("_"): scope[name] for name in read if type(scope.get(name)) is int}
        lines += ["", *_statement(tree, set())]
    declared = [f"{name} = {value}" for name, value in constants.items()]
    rows = (", ".join(declared[start : start + 4]) for start in range(0, len(declared), 4))
    text = "\n".join([*(f"[[maybe_unused]] constexpr i64 {row};" for row in rows), *lines])
    text = re.sub(r"(?m)(?:^ +i64 \w+;\n){2,}", lambda fields: fields[0].replace(";\n    i64", ","), text)
    return re.sub(r"\{\n +(return .{,60};)\n\}", r"{ \1 }", text)


def _type(annotation: ast.expr | None) -> str:
    assert annotation is not None
    return _TYPES.get(name := ast.unparse(annotation), name)


def _block(opening: str, body: Sequence[ast.stmt], declared: set[str], closing: str = "}") -> list[str]:
    """Prints a block in braces. A variable is declared in the block that first assigns it."""
    inner = set(declared)
    return [f"{opening} {{", *(f"    {line}" for each in body for line in _statement(each, inner)), closing]


def _statement(node: ast.stmt, declared: set[str]) -> Iterator[str]:
    match node:
        case ast.ClassDef(name=name, body=body):
            yield from _block(f"struct {name}", body, set(), "};")
        case ast.FunctionDef(name=name, args=arguments, body=body, returns=returns):
            parameters = [f"{_type(each.annotation)} {each.arg}" for each in arguments.args if each.arg != "self"]
            if _type(returns).startswith("Iterator"):
                opening = f"template <class Visit> void {name}({', '.join(parameters)}, Visit visit)"
            elif arguments.args[0].arg == "self":
                opening = f"{_type(returns)} {name}({', '.join(parameters)}) const"
            else:
                opening = f"inline {_type(returns)} {name}({', '.join(parameters)})"
            yield from _block(opening, body, {each.arg for each in arguments.args})
        case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=None):
            yield f"{_type(annotation)} {name};"
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            yield f"{'i64 ' * (name not in declared)}{name} = {_expression(value)};"
            declared.add(name)
        case ast.AugAssign(target=ast.Name(id=name), op=op, value=value):
            yield f"{name} {_OPERATORS[type(op)]}= {_expression(value)};"
        case ast.If(test=test, body=[ast.Assign() | ast.Return() as only], orelse=[]):
            yield f"if ({_expression(test)}) {next(_statement(only, set(declared)))}"
        case ast.If(test=test, body=body, orelse=otherwise):
            *lines, closing = _block(f"if ({_expression(test)})", body, declared)
            yield from lines
            yield from _block("} else", otherwise, declared) if otherwise else [closing]
        case ast.While(test=test, body=body):
            yield from _block(f"while ({_expression(test)})", body, declared)
        case ast.For(target=ast.Name(id=name), iter=ast.Call(func=ast.Name(id="range"), args=[end]), body=body):
            yield from _block(f"for (i64 {name} = 0; {name} < {_expression(end)}; ++{name})", body, declared)
        case ast.Return(value=ast.expr() as value):
            yield f"return {_expression(value)};"
        case ast.Expr(value=ast.Yield(value=ast.expr() as value)):
            yield f"visit({_expression(value)});"
        case ast.Expr(value=ast.Constant(value=str())):
            pass
        case _:
            raise NotImplementedError(f"this has no form in C++: {ast.unparse(node)}")


def _expression(node: ast.expr) -> str:
    match node:
        case ast.Constant(value=str() as text):
            return f'"{text}"'
        case ast.Constant(value=int() as number):
            return str(number).lower()
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self" | "Level" | "Access"), attr=name):
            return name.lstrip("_")
        case ast.Attribute(value=owner, attr=name):
            return f"{_expression(owner)}.{name}"
        case ast.Call(func=ast.Attribute(value=number, attr="bit_length")):
            return f"bit_length({_expression(number)})"
        case ast.Call(func=function, args=arguments, keywords=[]):
            name, listed = _expression(function), ", ".join(map(_expression, arguments))
            return f"{name}{{{listed}}}" if name[0].isupper() else f"{name}({listed})"
        case ast.BinOp(left=ast.Constant(value=1), op=ast.LShift(), right=right):
            return f"i64(1) << {_operand(right)}"
        case ast.BinOp(left=left, op=op, right=right):
            is_bare = isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult | type(op))
            return f"{_expression(left) if is_bare else _operand(left)} {_OPERATORS[type(op)]} {_operand(right)}"
        case ast.Compare(left=left, ops=[test], comparators=[right]):
            return f"{_operand(left)} {_OPERATORS[type(test)]} {_operand(right)}"
        case ast.BoolOp(op=joint, values=values):
            return f" {_OPERATORS[type(joint)]} ".join(_operand(value, ast.Compare) for value in values)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return f"!{_operand(operand)}"
        case ast.IfExp(test=test, body=then, orelse=otherwise):
            return f"{_operand(test, ast.Compare, ast.BoolOp)} ? {_expression(then)} : {_expression(otherwise)}"
    raise NotImplementedError(f"this has no form in C++: {ast.unparse(node)}")


def _operand(node: ast.expr, *bare: type) -> str:
    is_bare = isinstance(node, (ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.UnaryOp, *bare))
    return _expression(node) if is_bare else f"({_expression(node)})"
