"""What the optax adapter changes in a specialized program."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from optgen.ir.change import difference
from optgen.ir.node import FALSE, Hyper, Level, Node, Operand, apply, const, in_order, load, rewrite
from optgen.ir.program import Program

DELTA = "param.delta"  # the state that `with_delta` stores to, which starts each step as zeros
_ZERO = const(0)
_KEEP_FINITE = ("add", "sub", "mul", "neg", "abs", "sign", "min", "max", "tanh")


def without_terms(program: Program, zeros: Collection[Hyper], unbounded: Collection[str]) -> Program:
    """Sets these hypers to zero and drops their products with the weights, so a rule without decay needs no params.

    The weights are taken to be finite. `unbounded` names the hypers and inputs that may not be.
    """

    def rule(node: Node) -> Node:
        if node.op == "add" and _ZERO in node.arguments and node not in written:
            return node.arguments[node.arguments[0] is _ZERO]
        return node if node in written and node.op != "hyper" else _folded(zeros, unbounded, {"param"}, node)

    written = set(in_order(program.roots))  # A zero that the spec itself has is left alone.
    return program.rewritten(rule)


def with_known_zeros(program: Program, zeros: Collection[Hyper], unbounded: Collection[str]) -> Program:
    """Settles the conditions and factors that these hypers decide, such as `1 - lr * weight_decay`.

    No result changes. A zero itself stays a hyper, since it has a sign, and zero times an array can be NaN.
    """
    folded = rewrite(program.roots, functools.partial(_folded, zeros, unbounded, set()))
    settled = {node: new for node, new in folded.items() if new.op == "const" and (new.attribute or new is FALSE)}
    return program.substituted(settled)


def _folded(zeros: Collection[Hyper], unbounded: Collection[str], finite_roles: Collection[str], node: Node) -> Node:
    """Returns the constant zero if the node is one of the `zeros`, or a product of zero and a finite value."""

    def is_finite(part: Node) -> bool:
        if part.op == "load":
            return part.attribute.role in finite_roles
        if part.op == "hyper":
            return part.attribute.name not in unbounded
        return math.isfinite(part.attribute) if part.op == "const" else part.op in _KEEP_FINITE

    is_zero = node.op == "hyper" and node.attribute in zeros
    is_product = node.op == "mul" and _ZERO in node.arguments
    return _ZERO if is_zero or (is_product and all(map(is_finite, in_order([node])))) else node


def with_state_dtypes(program: Program, dtypes: Mapping[str, str]) -> Program:
    """Stores the named states in these dtypes, rounded to nearest as optax does."""
    changed = {o: replace(o, dtype=dtypes[o.name]) for o in program.states if o.name in dtypes}
    program = program.substituted({load(old): load(new) for old, new in changed.items()})
    prelude = program.prelude and with_state_dtypes(program.prelude, dtypes)
    return replace(
        program, prelude=prelude, stores={changed.get(operand, operand): x for operand, x in program.stores.items()}
    )


def with_delta(program: Program, dtype: str) -> Program:
    """Stores what must be added to the param, in place of the param."""
    stores = dict(program.stores)
    param = next(operand for operand in stores if operand.role == "param")
    old, new = load(param), stores.pop(param)
    # A 16-bit weight is already rounded, and the difference of the two is what lands `apply_updates` on it.
    delta = difference(new, old) if param.dtype == program.dtype else apply("sub", new, old)
    if param.dtype == program.dtype and new is not old and new in in_order(stores.values()):
        # A state that has seen the new weight, as a compensated sum does, is right only if the delta lands on it.
        delta = apply("select", apply("eq", apply("add", old, delta), new), delta, apply("sub", new, old))
    return replace(program, stores={Operand("state", DELTA, Level.ELEMENT, dtype): delta, **stores})
