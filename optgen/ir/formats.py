"""Picks each state's storage format from how the rule uses it. Reads the IR as lowered, before any codec."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from optgen.ir.node import Hyper, Level, Node, Operand, const, find, in_order, load, rewrite
from optgen.ir.ops import BLOCK_OPS, DECOMPOSITIONS, SOLVES, Type
from optgen.ir.program import MODEL_STEP, STEP, Program

# In a signed 8-bit average of a noisy gradient, rounding adds 7% to the variance at a decay of 0.99, and 250% at 0.999.
_SLOWEST_SIGNED_DECAY = 0.995
_LATE_STEP = 100_000  # where decays that depend on the step are read
_CHOICES = ("select", "min", "max")
_MOVES = ("transpose", "recast", "broadcast", *BLOCK_OPS)  # These only put values in other places.


class Format(NamedTuple):
    dtype: str  # a float's name; or "int8" or "uint8", for signed or unsigned blocks
    reason: str


def choose_formats(
    program: Program,
    weights: Collection[Node],
    nonnegative: Collection[str],
    wanted: str,
    byte_levels: Collection[Level],
    defaults: Mapping[Hyper, float],
) -> dict[Operand, Format]:
    """Picks a format for each state that is as large as a matrix. `byte_levels` are those that 8-bit blocks fit.

    `weights`, `nonnegative` and `defaults` are as in `Lowered`.
    The hypers' defaults stand in for their values, so that a state keeps its format when those change.
    """
    states = [operand for operand in program.states if operand.level.is_fine]
    if wanted not in ("bfloat16", "int8"):
        working = Format(program.dtype, "a matrix of its own shape has the dtype of the arithmetic")
        return {state: working if state.level.has_own_shape else Format(wanted, "") for state in states}
    usage = _Usage(program, states, weights, nonnegative, defaults)

    def choose(state: Operand) -> Format:
        if state.level.has_own_shape and (reason := usage.why_preconditioner(state)):
            return Format(program.dtype, reason)
        if reason := usage.why_float32(state):
            return Format("float32", reason)
        if wanted == "bfloat16":
            return Format(wanted, "")
        if state.level not in byte_levels:
            parts = "its rows" if state.level.has_own_shape else "the tensor's slices"
            return Format("bfloat16", f"{parts} are not whole blocks")
        return usage.byte_format(state)

    return {state: choose(state) for state in states}


class _Usage:
    """Records how a rule uses its large states. Each set holds those that one reason below applies to."""

    def __init__(
        self,
        program: Program,
        states: list[Operand],
        weights: Collection[Node],
        declared: Collection[str],
        defaults: Mapping[Hyper, float],
    ) -> None:
        self.stores = program.stores
        self.declared = declared
        self.nodes = nodes = in_order(program.roots)
        self.typical = rewrite(program.roots, functools.partial(_at_defaults, defaults))  # each node, at the defaults
        self.decomposed = _states_in(node for node in nodes if node.op in (*DECOMPOSITIONS, *SOLVES))
        self.peaks = {x for state in states for x in _running_extremes(state, self.stores[state])}
        self.compounding = _states_in(x for state in states for x in _products_with(state, self.stores[state]))

        sensitive = [x for node in nodes for x in _sensitive_arguments(node)]
        self.sensitive = _states_in(sensitive)
        self.rooted = _states_in(node.arguments[0] for node in nodes if node.op in ("sqrt", "log"))
        behind = in_order(sensitive, stop=lambda node: _is_magnitude(node) or not node.level.is_fine)
        self.divisors = {node.attribute for node in behind if node.op == "load"}
        lerp_gaps = {gap for node in nodes if (gap := _lerp_gap(node))}
        squared = [x for node in behind if _is_magnitude(node) for x in node.arguments if x.op == "sub"]
        self.cancelling = _states_in(x for x in (*behind, *squared) if x not in lerp_gaps and _cancels(x))
        self.centers = _states_in(squared)

        compared = [x for node in nodes if node.op in ("lt", "le", "eq", "ne", "sign") for x in node.arguments]
        factors = in_order(compared, stop=lambda node: node.op not in ("mul", "neg", "select"))
        self.compared = {node.attribute for node in factors if node.op == "load"}
        self.compared |= _states_in(node for node in factors if node.op == "matmul")

        weightlike = _weightlike(nodes, weights)
        self.copies = {state for state in states if self.stores[state] in weightlike}
        self.rebuilding = self._rebuilding(states, weights)

    def _rebuilding(self, states: list[Operand], weights: Collection[Node]) -> set[Operand]:
        """Finds the states from which the weights are computed anew, instead of being moved by a small change.

        A called rule's weights count too, though its caller may scale their change or join it from blocks.
        """
        ends = [*weights, *(value for operand, value in self.stores.items() if operand.role == "param")]
        stored = {x for state in states for x in (self.stores[state], *self._updates(state))}.difference(weights)
        nodes = in_order(ends)
        carried = _flows([node for node in nodes if node not in stored], "param")
        # Dual averaging draws the weights towards their first values minus a total, which rebuilds them too.
        origins = {self.stores[state] for state in self.copies if set(self._updates(state)).issubset(weights)}
        offsets = [x for x in nodes if x.op in ("add", "sub") and origins.intersection(x.arguments)]
        results = (x for end in ends for x in _outcomes(end, (*_CHOICES, *_MOVES)))
        return _states_in(x for x in (*results, *offsets) if x not in carried)

    def why_preconditioner(self, state: Operand) -> str:
        """Returns the reason why a state of its own shape may be a preconditioner or a basis, or "" if it is not.

        Those must stay definite or orthogonal, which rounding would undo.
        """
        if state in self.decomposed:
            return "it feeds a decomposition or a solve"
        if state.level.down is state.level.across:
            return "it is square, as a preconditioner is"
        decays = self._decays(state)
        return "" if decays and all(0 < decay <= 1 for decay in decays) else "it is not a running average or sum"

    def why_float32(self, state: Operand) -> str:
        """Returns the reason why the state cannot be narrowed at all, or "" if it can."""
        if state in self.cancelling:
            return "a difference with it feeds a root or a divisor"
        if any(x.op == "part" for x in _outcomes(self.stores[state], ("select", "recast", "transpose"))):
            return "it keeps a factor of a decomposition"
        if state in self.copies:
            return "it copies the weights"
        if state in self.rebuilding:
            return "the weights are rebuilt from it"
        if self._updates(state) and not _is_fed(state, self.stores[state]):
            return "it only counts or compounds, so errors would never fade"
        return ""

    def byte_format(self, state: Operand) -> Format:
        if not math.isfinite(state.fill):
            return Format("bfloat16", "its first value would swamp a block")
        if not self._updates(state):
            return Format("bfloat16", "the rule never changes it")
        if state in self.peaks:
            return Format("bfloat16", "a running extreme would keep its errors")
        if state in self.centers:
            return Format("bfloat16", "the distance from it feeds a root or a divisor")
        if state in self.compounding:
            return Format("bfloat16", "it is in a product that feeds back into a state, so errors compound")
        decays = self._decays(state)
        if any(map(math.isnan, decays)):
            return Format("bfloat16", "its decay is not a known number")
        if state in self.sensitive and min(decays) >= 0 and self._is_nonnegative(state):
            return Format("uint8", "it reaches a divisor and is never negative")
        if state in self.divisors:
            return Format("bfloat16", "it reaches a divisor and may be negative")
        if state in self.compared:
            return Format("bfloat16", "its sign counts, however small it is")
        if max(map(abs, decays)) > _SLOWEST_SIGNED_DECAY:
            return Format("bfloat16", "it forgets too slowly for errors to fade")
        return Format("int8", "")

    def _updates(self, state: Operand) -> list[Node]:
        """Lists the values that may be stored to the state, except its old one: storing that again rounds nothing."""
        return [x for x in _outcomes(self.stores[state], ("select",)) if x is not load(state)]

    def _decays(self, state: Operand) -> list[float]:
        """Lists the share of its old value that each of the state's updates keeps, at the hypers' defaults."""
        return [_slopes(state, x).get(x, 0.0) for x in map(self.typical.__getitem__, self._updates(state))]

    def _is_nonnegative(self, state: Operand) -> bool:
        """Says whether the state is never negative if it was not before.

        A share such as `1 - beta` is trusted as a factor, unless the defaults make it negative. So is a hyper with no
        declared range, but only for a state under a root, where a negative value would be no good in any format.
        """
        proven: set[Node] = set()
        factors: set[Node] = set()
        for node in self.nodes:
            if (
                (node.op == "hyper" and node.attribute.name in self.declared)
                or (node.op == "load" and node.attribute in (state, STEP))
                or _stays_nonnegative(node, proven, factors)
            ):
                proven.add(node)
            is_share = node.op == "sub" and node.arguments[0].op == "const" and factors.issuperset(node.arguments)
            is_rate = node.op == "hyper" and state in self.rooted
            is_trusted = is_share or is_rate or _stays_nonnegative(node, factors, factors)
            is_refuted = self.typical[node].op == "const" and self.typical[node].attribute < 0
            if node in proven or (is_trusted and not is_refuted and node.level.within(Level.TENSOR)):
                factors.add(node)
        return state.fill >= 0 and self.stores[state] in proven


def _at_defaults(defaults: Mapping[Hyper, float], node: Node) -> Node:
    if node.op == "hyper" and node.attribute in defaults:
        return const(defaults[node.attribute])
    return const(_LATE_STEP) if node.op == "load" and node.attribute in (STEP, MODEL_STEP) else node


def _outcomes(value: Node, choices: Collection[str]) -> list[Node]:
    """Lists the values that a tree of the ops in `choices` picks from."""
    order = in_order([value], stop=lambda node: node.op not in choices)
    return [node for node in order if node.op not in choices and node.type is Type.REAL]


def _slopes(state: Operand, value: Node) -> dict[Node, float]:
    """Returns the state's coefficient in each node on the way to the value, or NaN where that is not a constant."""
    slopes = {load(state): 1.0}
    for node in in_order([value], stop=lambda node: not node.level.is_fine or node.type is not Type.REAL):
        if not node.level.is_fine or node.type is not Type.REAL or not any(x in slopes for x in node.arguments):
            continue
        parts = [slopes.get(x, 0.0) for x in node.arguments]
        factor = next((x.attribute for x in node.arguments if x.op == "const"), math.nan)
        if node.op in ("add", "sub", "neg"):
            slopes[node] = sum(parts) if node.op == "add" else sum(parts[:-1]) - parts[-1]
        elif node.op in ("select", "min", "max"):
            slopes[node] = max(parts, key=lambda part: (math.isnan(part), abs(part)))
        elif node.op == "mul":
            slopes[node] = sum(parts) * factor
        else:
            is_scaled = node.op == "div" and node.arguments[1].op == "const" and factor != 0
            slopes[node] = parts[0] / factor if is_scaled else math.nan
    return slopes


def _products_with(state: Operand, value: Node) -> list[Node]:
    """Lists the nodes on the way to the value that scale the state by something that differs between elements."""
    products = (node for node in _slopes(state, value) if node.op in ("mul", "div"))
    return [node for node in products if all(x.level.is_fine for x in node.arguments)]


def _is_fed(state: Operand, value: Node) -> bool:
    """Says whether any of the tensor's data is added to the state, rather than only steering or rescaling it."""
    own: set[Node] = {load(state)}
    fed: set[Node] = set()
    for node in in_order([value]):
        if node in own or node.type is Type.BOOL or node.op == "sign":
            continue
        is_data = node.op in ("load", "position") and not node.level.within(Level.TENSOR)
        if not own.isdisjoint({"mul": node.arguments, "div": node.arguments[:1]}.get(node.op, ())):
            own.add(node)
        elif is_data or not fed.isdisjoint(node.arguments):
            fed.add(node)
        elif not own.isdisjoint(_linear_arguments(node)):
            own.add(node)
    return value in fed


def _running_extremes(state: Operand, value: Node) -> set[Operand]:
    """Returns the other states whose largest or smallest value so far this one keeps."""
    contests = [_outcomes(x, _CHOICES) for x in _outcomes(value, ("select",)) if x.op in ("min", "max")]
    return _states_in(x for contest in contests if load(state) in contest for x in contest) - {state}


def _states_in(roots: Iterable[Node]) -> set[Operand]:
    loaded = (node.attribute for node in find(roots, ["load"]))
    return {operand for operand in loaded if operand.role == "state" and operand.level.is_fine}


def _is_magnitude(node: Node) -> bool:
    if node.op == "pow":
        return node.arguments[1].op == "const" and node.arguments[1].attribute % 2 == 0
    return node.op == "abs" or _weight_of_square(node) is not None


def _weight_of_square(node: Node) -> Node | None:
    """Returns the `c` of `c * x * x`, 1 for `x * x`, and None for any other node."""
    if node.op != "mul":
        return None
    left, x = node.arguments
    if left is x:
        return const(1)
    is_weighted = left.op == "mul" and left.arguments[1] is x and not left.arguments[0].level.is_fine
    return left.arguments[0] if is_weighted else None


def _sensitive_arguments(node: Node) -> tuple[Node, ...]:
    """Returns the arguments in which the node magnifies an error near zero without bound, such as a divisor."""
    if node.op in ("sqrt", "log") or (node.op == "pow" and not _is_magnitude(node)):
        return node.arguments[:1]
    return node.arguments[1:] if node.op in ("div", "atan2") else ()


def _lerp_gap(node: Node) -> Node | None:
    """Returns the `b - a` of a node that is `a + t * (b - a)` from either end, as `lerp` lowers, and else None."""
    if node.op != "add" or node.arguments[1].op != "mul":
        return None
    base, gap = node.arguments[0], node.arguments[1].arguments[1]
    ends = base.arguments[1:] if base.op == "select" and base not in gap.arguments else (base,)
    return gap if gap.op == "sub" and set(ends) <= set(gap.arguments) else None


def _cancels(node: Node) -> bool:
    """Says whether the node is the difference of a state and something as steady: another state, or a setting."""
    if not node.level.is_fine or not (node.op == "sub" or (node.op == "add" and _is_negated(node))):
        return False
    left, right = (_states_in([argument]) for argument in node.arguments)
    return bool(left and right and left != right) or any(not x.level.is_fine for x in node.arguments)


def _is_negated(node: Node) -> bool:
    return any(x.op == "neg" or (x.op == "mul" and x.arguments[0].op == "neg") for x in node.arguments)


def _linear_arguments(node: Node) -> tuple[Node, ...]:
    """Returns the arguments that the node passes on, at most scaled or clipped."""
    if node.op in ("add", "sub", "neg", "min", "max", *_MOVES):
        return node.arguments
    if node.op == "select":
        return node.arguments[1:]
    if node.op == "mul":
        pairs = (node.arguments, node.arguments[::-1])
        return tuple(x for x, factor in pairs if not factor.level.is_fine)
    return node.arguments[:1] if node.op == "div" and not node.arguments[1].level.is_fine else ()


def _flows(nodes: list[Node], role: str) -> set[Node]:
    """Returns the nodes that carry on the value of the operand with this role, however it is scaled."""
    found: set[Node] = set()
    for node in nodes:
        passed = node.arguments if node.op in ("mul", "abs") else _linear_arguments(node)
        is_source = node.op == "load" and node.attribute.role == role
        if is_source or any(x in found for x in (node.arguments[:1] if node.op == "div" else passed)):
            found.add(node)
    return found


def _weightlike(nodes: list[Node], weights: Collection[Node]) -> set[Node]:
    """Returns the linear functions of the weights, except gradients that a multiple of the weights was added to."""
    gradients = _flows(nodes, "grad")
    whole, found = set(weights), set(weights)
    for node in nodes:
        passed = _linear_arguments(node)
        if node.op not in ("mul", "div") and not whole.isdisjoint(passed):
            whole.add(node)
        is_decayed_gradient = node.op != "select" and any(x in gradients and x not in found for x in passed)
        if node in whole or (not found.isdisjoint(passed) and not is_decayed_gradient):
            found.add(node)
    return found


def _stays_nonnegative(node: Node, terms: set[Node], factors: set[Node]) -> bool:
    if node.op == "const":
        return bool(node.attribute >= 0)
    if (weight := _weight_of_square(node)) is not None:
        return weight in factors or weight is const(1)
    if (gap := _lerp_gap(node)) is not None:
        return terms.issuperset(gap.arguments)
    if node.op in ("mul", "div"):
        return factors.issuperset(node.arguments) and not terms.isdisjoint(node.arguments)
    if node.op == "max":
        return not terms.isdisjoint(node.arguments)
    if _is_magnitude(node) or node.op in ("fact", "sqrt", "exp", "number", "sum_squares"):
        return True
    passed = {"add": node.arguments, "min": node.arguments, "select": node.arguments[1:], "pow": node.arguments[:1]}
    return node.op in passed and terms.issuperset(passed[node.op])
