"""What lowering knows at one point of a rule: the names in scope, the values so far, and the conditions above it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from optgen.ir.node import (
    COLUMNS,
    FALSE,
    ONE,
    ROWS,
    TRUE,
    Level,
    Node,
    Operand,
    fact,
    in_order,
    join,
    length_text,
    load,
)
from optgen.ir.program import STEP
from optgen.ir.shapes import whole_length
from optgen.language import syntax
from optgen.language.diagnostics import SpecError, fault
from optgen.language.spec import LANGUAGE, Spec
from optgen.lowering.shapes import apply, bare, broadcast, recast
from optgen.lowering.values import Builder, Unusable, Value

Decide = Callable[[Node], bool | None]
Side = Callable[[], Value]
Returned = TypeVar("Returned")

EVALUATE = Operand("state", "evaluate", Level.ELEMENT, "")  # a slot for `evaluate`, so that branches merge it


@dataclass(frozen=True)
class Requirement:
    condition: Node
    message: str
    span: syntax.Span
    help: str = ""


@dataclass(frozen=True)
class Provisional(Unusable):
    """A value to which a branch's sides gave differently written shapes. They have to agree only if it is read."""

    value: Value
    requirements: tuple[Requirement, ...]


@dataclass
class CallFrame:
    """The names and settings of the optimizer's body, or of one inlined call."""

    spec: Spec
    body: syntax.Block
    settings: Mapping[str, Value] = field(default_factory=dict)
    names: dict[str, Value | Operand] = field(default_factory=dict)  # an Operand is a state
    prefix: str = ""  # of the names that its states are saved under
    site: tuple[int, ...] = ()  # the calls and loop rounds that lead here


class MatrixBlocks(Protocol):
    """Moves what is lowered under `view blocks` to the levels that it has outside."""

    def operand(self, operand: Operand) -> Operand: ...

    def node(self, root: Node) -> Node: ...


def _longest(lengths: list[Node | None], preferred: Node) -> Node | None:
    """Returns the length that the others broadcast to. The tensor's own wins, since its fused passes can hold that."""
    return max(lengths, key=lambda length: (length is preferred, length is not None, length is not ONE))


def _state_shape_help(operands: Iterable[Node | float]) -> str:
    """Explains the usual cause of a clash of shapes, which is `state L = 0` for the average of a product."""
    weight_shaped = [x for x in operands if isinstance(x, Node) and x.level == Level.ELEMENT]
    sources = in_order(weight_shaped, stop=lambda node: node.op == "matmul" or node.level != Level.ELEMENT)
    states = [
        x.attribute.name for x in sources if x.op == "load" and x.attribute.role == "state" and x.level == Level.ELEMENT
    ]
    if not states:
        return ""
    return f"`{states[0]}` has the shape of the weights; for another, start it as a matrix, such as `zeros(rows, rows)`"


class Scope(Builder):
    """The state of lowering one variant, with the operations that read and change it."""

    def __init__(self, frame: CallFrame, decide: Decide, dtype: str, language: int = LANGUAGE) -> None:
        super().__init__()
        self.language = language
        self.frame = frame
        self.dtype = dtype
        self.param = Operand("param", "param", Level.ELEMENT, dtype)
        self.grad = Operand("grad", "grad", Level.ELEMENT, dtype)
        self.step = apply("add", load(STEP), 1)
        self.current: dict[Operand, Node] = {}  # the operands assigned so far
        self.conditions: list[Node] = []  # the enclosing conditions that only the step can settle
        self.view: tuple[Node, ...] | None = None
        self.matrix_views: list[tuple[Node, ...] | None] = []  # the views under which rows met columns
        self.blocks: MatrixBlocks | None = None  # set while the view is that of one block
        self.tensor_used = False
        self.weights = {load(self.param)}  # every value that `param` has held
        self.gradients: set[Node] = set()  # every value that `grad` or a state has been given
        self.sums: dict[Node, Node] = {}  # for the weights plus a called rule's change, that rule's own new weights
        self.guards: dict[Node, bool | None] = {}
        self.requirements: list[Requirement] = []
        self.contributions: dict[Node, Node] = {}
        self.span: syntax.Span = frame.body[0].span  # of the expression or statement in hand
        self.origins: dict[Node, syntax.Span] = {}
        self.recorders: list[object] = [self]  # whose attributes hold what lowering has done so far
        self._decide = decide
        self._is_rehearsal = False

    def apply(self, op: str, *operands: Node | float) -> Node:
        """Applies an elementwise operation, and requires lengths that are written differently to be equal."""
        levels = [x.level for x in operands if isinstance(x, Node)]
        if any(level.has_own_shape for level in levels):
            down, across = _longest([x.down for x in levels], ROWS), _longest([x.across for x in levels], COLUMNS)
            shapes = " and ".join(dict.fromkeys(level.lengths for level in levels if level.down or level.across))
            target, clash = Level.matrix(down, across), f"cannot broadcast the shapes {shapes}"
            help = _state_shape_help(operands)
            operands = tuple(self.fitted(x, target, clash, help) if isinstance(x, Node) else x for x in operands)
        return super().apply(op, *operands)

    def fitted(self, value: Node, target: Level, clash: str, help: str = "") -> Node:
        """Gives the value the target's lengths on the axes that both have, or requires them.

        A length of 1 broadcasts.
        """
        if value.level.within(target) or target.within(Level.TENSOR):
            return value

        def length(own: Node | None, wanted: Node | None) -> Node | None:
            if own is not wanted and own in (None, ONE):
                return None
            if wanted is not None:
                self.require_equal(own, wanted, clash, help)
            return wanted or own

        level = Level.matrix(length(value.level.down, target.down), length(value.level.across, target.across))
        return recast(value, level)

    def require_equal(self, length: Node | None, other: Node | None, clash: str, help: str = "") -> None:
        left, right = (whole_length(self.view, x) for x in (length, other))
        if left is not right:
            are_equal = apply("eq", left, right)
            unless = "" if are_equal is FALSE else f" unless {length_text(length)} equals {length_text(other)}"
            self.requirements.append(Requirement(are_equal, clash + unless, self.span, help))

    def use_matrices(self) -> None:
        """Notes that rows and columns are told apart here. A step has one view, so all such places must agree on it."""
        if self.view not in self.matrix_views:
            self.matrix_views.append(self.view)
            views = self.matrix_views[0], self.view
            equal = [apply("eq", *(whole_length(view, length) for view in views)) for length in (ROWS, COLUMNS)]
            if len(self.matrix_views) > 1:
                message = "the rules must agree on a tensor's rows and columns, but they view it differently"
                help = "for a convolution's kernel, `flatten_kernels(RULE)` makes a rule see it as one matrix"
                self.requirements.append(Requirement(self.all_of(equal), message, self.span, help))

    def read(self, operand: Operand) -> Node:
        self.tensor_used |= not operand.level.within(Level.TENSOR)
        value = self.current.get(operand, load(operand))
        return value if self.language == 1 else broadcast(value, operand.level)

    def require(self, condition: Node, message: str, span: syntax.Span) -> None:
        # The host cannot know whether a step will take a branch, so it checks the requirement as if the step did.
        known = [each for each in self.conditions if self.is_static(each)]
        holds = bare(apply("or", apply("not", self.all_of(known)), condition))
        if not self.is_static(holds):
            raise fault(
                "not-static",
                "a requirement is checked before the step, so it can depend on settings and shapes only",
                span,
                "to abandon a step because of its data, use `skip`",
            )
        if holds is not TRUE:
            self.requirements.append(Requirement(holds, message, span))

    def settle(self, condition: Node, ask_host: bool = False) -> Node:
        """Makes the condition a constant if a variant can depend on it: always for shapes, and for hypers if asked."""
        reads = self.reads(condition)
        if reads != {"shape"} and not (reads and ask_host and self.is_static(condition) and not self._is_rehearsal):
            return condition
        outcome = self.guards[bare(condition)] = self._decide(bare(condition))
        if outcome is None:
            return condition
        settled = TRUE if outcome else FALSE
        return broadcast(settled, condition.level) if condition.op == "broadcast" else settled

    def is_stack(self) -> bool:
        """Says whether the tensor has axes before its last two. Blocks are a stack."""
        return self.has_axis(2) if self.view is None else len(self.view) > 2 or self.blocks is not None

    def has_axis(self, axis: int) -> bool:
        return self.settle(apply("lt", axis if axis >= 0 else -axis - 1, fact("ndim"))) is TRUE

    def condition_level(self) -> Level:
        return join(self.promote(condition).level for condition in self.conditions)

    def branch(
        self, condition: Node, then: Side, otherwise: Side, assigned: Iterable[str] = (), ask_host: bool = False
    ) -> Value:
        """Runs the side that the variant picks, or else runs both and selects between all that they did.

        The result and the `assigned` names have at least the condition's shape, even where both sides agree.
        """
        settled = self.settle(condition, ask_host)
        shapes: Value = None
        names: Mapping[str, Value | Operand] = {}
        if bare(settled).op != "const":
            result = self._both(settled, then, otherwise)
        else:
            if "hyper" in self.reads(condition) and self.language > 1:
                # A schedule would have left both sides, and no shape may depend on how a hyper is given.
                with self._rehearsal():
                    shapes, names = self.branch(condition, then, otherwise, assigned), self.frame.names
            result = then() if bare(settled) is TRUE else otherwise()
        for name in assigned:
            if not isinstance(value := self.frame.names.get(name), Operand | None):
                self.frame.names[name] = self._widened(value, settled, names.get(name))
        return self._widened(result, settled, shapes)

    def _widened(self, value: Value, condition: Node, like: Value | Operand) -> Value:
        if isinstance(value, tuple):
            likes = like if isinstance(like, tuple) and len(like) == len(value) else (None,) * len(value)
            return tuple(self._widened(item, condition, other) for item, other in zip(value, likes, strict=True))
        if not isinstance(value, Node):
            return value
        if isinstance(like, Node) and value.level.within(like.level) and self.promote(like) is like:
            value = broadcast(value, like.level)
        return value if condition.level.within(Level.TENSOR) else self.apply("select", condition, value, value)

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Undoes all that is lowered inside, faults too. Only the guards that it needed are kept."""
        saved = [(owner, dict(vars(owner))) for owner in (*self.recorders, self.frame)]
        for owner, attributes in saved:
            changing = {k: v for k, v in attributes.items() if isinstance(v, dict | list | set) and k != "guards"}
            vars(owner).update({name: copy.copy(value) for name, value in changing.items()})
        self._is_rehearsal = True
        with contextlib.suppress(SpecError):
            yield
        for owner, attributes in saved:
            vars(owner).update(attributes)

    def _both(self, condition: Node, then: Side, otherwise: Side) -> Value:
        names, current = self.frame.names, self.current
        sides = []
        for holds, run in ((condition, then), (apply("not", condition), otherwise)):
            self.frame.names, self.current = dict(names), dict(current)
            self.conditions.append(holds)
            sides.append((run(), self.frame.names, self.current))
            self.conditions.pop()
        (result, names, current), (other_result, other_names, other_current) = sides
        self.frame.names = {
            name: self._merge_name(condition, value, other_names[name])
            for name, value in names.items()
            if name in other_names
        }
        self.current = {}
        for operand in {**current, **other_current}:
            values = (side.get(operand, load(operand)) for side in (current, other_current))
            merged = self.select(self.promote(condition) if operand.level == Level.MODEL else condition, *values)
            assert isinstance(merged, Node)
            self.current[operand] = bare(
                self.fitted(merged, operand.level, f"the condition does not fit `{operand.name}`")
            )
        return self.select(condition, result, other_result)

    def _merge_name(self, condition: Node, then: Value | Operand, otherwise: Value | Operand) -> Value | Operand:
        if isinstance(then, Operand) or isinstance(otherwise, Operand):
            return then if then == otherwise else Unusable("it is not the same state on every path")
        count = len(self.requirements)
        value = self.select(condition, self.relied_on(then), self.relied_on(otherwise))
        added, self.requirements[count:] = tuple(dict.fromkeys(self.requirements[count:])), []
        return Provisional("its shape depends on a branch", value, added) if added else value

    def relied_on(self, value: Value) -> Value:
        """Returns a name's value for reading, and adds the requirements that a provisional one comes with."""
        if not isinstance(value, Provisional):
            return value
        self.requirements += value.requirements
        return value.value

    def within(self, frame: CallFrame, run: Callable[[], Returned]) -> Returned:
        outer, self.frame = self.frame, frame
        result = run()
        self.frame = outer
        return result
