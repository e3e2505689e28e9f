"""Lowers `sum`, `mean` and the other reductions. Each is over its argument's own shape."""

import functools

from optgen.ir.node import TRUE, Gather, Level, Node, const, in_order, make
from optgen.ir.ops import IDENTITIES, PRODUCT_OPS, REDUCTIONS
from optgen.ir.shapes import elements_per_value
from optgen.language.diagnostics import fault
from optgen.language.syntax import Span
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import apply, bare, broadcast


def reduce(scope: Scope, name: str, x: Node, span: Span, per: Level, site: tuple[int, ...]) -> Node:
    if not scope.condition_level().within(per.reduced(Level.MATRIX) | Level.TENSOR):
        whole = "tensor" if per.within(Level.TENSOR) else "matrix"
        message = f"`{name}` reads the whole {whole}, but stands under a condition per {scope.condition_level()}"
        raise fault("reduction-under-condition", message, span, "compute it before the condition")
    scope.tensor_used |= per != Level.ELEMENT
    source = _source(scope, x)
    shape = source.reduced(per)
    if scope.blocks and per.within(Level.TENSOR) and shape != source:
        message = f"`{name}` reads the whole {per}, but stands under `view blocks`"
        raise fault("bad-view", message, span, "`per=matrix` reduces each block")
    if shape == source:
        return apply("abs", x) if name in ("norm", "rms") else x
    # A lone matrix is reduced as a tensor is, which spares the kernels from telling its rows apart.
    target = Level.TENSOR if per == Level.MODEL or (per == Level.MATRIX and not scope.is_stack()) else shape

    op, x = {"mean": "sum", "norm": "sum_squares", "rms": "sum_squares"}.get(name, name), bare(x)
    # Squaring inside the reduction happens in float64, where a float32 cannot overflow.
    if op == "sum" and (x.op, x.arguments[1:]) in (("mul", x.arguments[:1]), ("pow", (const(2),))):
        op, x = "sum_squares", x.arguments[0]
    if source == target:
        value = apply("mul", x, x) if op == "sum_squares" else x
    else:
        value = make(op, (x,), source, target)
        scope.origins[value] = scope.span
    count = elements_per_value(scope.view, source, target)
    if per == Level.MODEL:
        value = _gather(scope, REDUCTIONS[op], value, (*site, 0))
    if name in ("mean", "rms"):
        value = apply("div", value, _gather(scope, "add", count, (*site, 1)) if per == Level.MODEL else count)
    return broadcast(apply("sqrt", value) if name in ("norm", "rms") else value, shape)


def _source(scope: Scope, x: Node) -> Level:
    """Returns the level to reduce from. A constant counts as one number for each tensor, as a hyper does."""
    if scope.language == 1 and not _is_matrix_local(x):
        return Level.ELEMENT
    return Level.TENSOR if x.level == Level.CONSTANT else x.level


def _is_matrix_local(x: Node) -> bool:
    """Says whether version 1 of the language reduced this value in its own shape, and not in the tensor's."""
    if x.level in (Level.ELEMENT, Level.TENSOR, Level.MODEL, Level.CONSTANT):
        return False
    alike = in_order([x], stop=lambda node: node.level != x.level or node.op in REDUCTIONS)
    return x.level.has_own_shape or any(node.op in PRODUCT_OPS and node.level == x.level for node in alike)


def _gather(scope: Scope, combine: str, share: Node, site: tuple[int, ...]) -> Node:
    gather = make("gather", (), Gather(combine, site), Level.MODEL)
    # An early `return` runs the statements after it once for each way of reaching them.
    elsewhere = scope.contributions.get(gather, IDENTITIES[combine])
    reached = functools.reduce(lambda a, b: apply("and", a, b), scope.conditions, TRUE)
    scope.contributions[gather] = bare(apply("select", reached, share, elsewhere))
    return gather
