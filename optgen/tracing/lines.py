"""Summarizes each line's values, and finds the operation that first makes an infinity or a NaN."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optgen.ir.labels import Label
from optgen.ir.node import Level, Node, Operand, in_order, load
from optgen.ir.ops import ARITHMETIC_SYMBOLS, OPS, Type
from optgen.ir.shapes import level_shape, operand_shape
from optgen.plan.binding import Member
from optgen.tracing.values import Values


class Line(NamedTuple):
    """One value that the rule names. Its range and counts leave out the elements for which a branch discards it."""

    name: str
    path: str
    number: int  # 0 for what the step is given
    text: str
    shape: tuple[int, ...]
    used: int  # how many of its elements the step uses
    low: float | None  # the range of the finite ones
    high: float | None
    nans: int
    infinities: int


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity comes from."""

    tensor: Any
    line: Line
    cause: str  # such as "sqrt(-0.5) is nan at [0, 2]"
    order: int  # of the line, among those of the step

    def __str__(self) -> str:
        if not self.line.number:
            return f"for {self.tensor!r}, {self.cause}"
        return f"{self.line.path}:{self.line.number}, `{self.line.text}`: for {self.tensor!r}, {self.cause}"


class TensorTrace:
    """One tensor's trace. `lines` is in the order that the rule computes, and `ids` has a lazy step's rows, or None."""

    def __init__(self, key: Any, member: Member, source: Values) -> None:
        self._key, self._member, self._source = key, member, source
        self.ids = source.ids.get(member.position)
        program = member.binding.lowered.program
        given = (load(Operand(kind, kind, Level.ELEMENT, program.dtype)) for kind in ("param", "grad"))
        self._labels = {node: Label(-1, node.attribute.name) for node in given} | dict(program.labels)
        values = source.of(member, [*self._labels, *program.roots])
        used = _used_elements(program.roots, values)
        if self.ids is not None:
            used = {node: mask & source.stepped(member, node.level) for node, mask in used.items()}
        self.applies = bool(values[program.applied].all())
        lines = {node: self._line(node, values[node], used.get(node, True)) for node in self._labels}
        self.lines = list(lines.values())
        self.first_nan = self._origin(np.isnan, lines, values, used)
        self.first_infinity = self._origin(np.isinf, lines, values, used)

    def values(self) -> dict[str, Any]:
        """Computes the last array that each name is given. `param` and the states are what would be stored."""
        lowered = self._member.binding.lowered
        # What a lazy step stores in an average of every row is only its own share.
        stores = {operand: x for operand, x in lowered.program.stores.items() if operand not in lowered.every_row}
        nodes = {label.name: node for node, label in self._labels.items()}
        nodes |= {operand.name: node for operand, node in stores.items() if operand.kind != "flag"}
        levels = {operand.name: operand.level for operand in stores}
        values = self._source.of(self._member, nodes.values())
        return {name: self._stepped(values[node], levels.get(name, node.level)) for name, node in nodes.items()}

    def __repr__(self) -> str:
        rows = [["line", "name", "shape", "min", "max", "nan", "inf", ""]]
        has_one_file = len({line.path for line in self.lines if line.number}) == 1
        for line in self.lines:
            place = f"{line.path.rpartition('/')[2]}:" * (not has_one_file) + str(line.number) if line.number else ""
            size = int(np.prod(line.shape))
            note = "" if line.used == size else f"  [used for {line.used} of {size}]" if line.used else "  [not used]"
            numbers = ("" if x is None else f"{x:.4g}" for x in (line.low, line.high))
            counts = (str(x or "") for x in (line.nans, line.infinities))
            rows.append([place, line.name, str(line.shape), *numbers, *counts, line.text + note])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = (zip(row, "><<>>>><", widths, strict=True) for row in rows)
        return "\n".join("  ".join(f"{x:{side}{width}}" for x, side, width in row).rstrip() for row in cells)

    def _whole(self, value: Any, level: Level) -> Any:
        """Broadcasts a value to the shape that a state of this level has."""
        binding = self._member.binding
        shape = operand_shape(Operand("state", "", level, ""), binding.param.shape, binding.viewed)
        return np.broadcast_to(value, level_shape(level, binding.viewed)).reshape(shape)

    def _stepped(self, value: Any, level: Level) -> Any:
        """Copies a value, keeping only the rows in `ids` if the step is lazy."""
        whole = self._whole(value, level)
        return whole[self.ids] if self.ids is not None and level in (Level.ELEMENT, Level.ROW) else whole.copy()

    def _line(self, node: Node, value: Any, used: Any) -> Line:
        label, value = self._labels[node], self._whole(value, node.level)
        mask = self._source.stepped(self._member, node.level) & (used if label.line else True)
        seen = value[self._whole(mask, node.level)].astype(float)
        finite = seen[np.isfinite(seen)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
        counts = int(np.isnan(seen).sum()), int(np.isinf(seen).sum())
        return Line(label.name, label.path, label.line, label.text, value.shape, seen.size, low, high, *counts)

    def _origin(
        self, is_bad: Callable[[Any], Any], lines: Mapping[Node, Line], values: Mapping[Node, Any], used: Any
    ) -> Origin | None:
        """Finds the first operation that makes a bad number. An operation belongs to the first line that needs it."""
        seen: set[Node] = set()
        for named, line in lines.items():
            for node in self._unseen(named, seen):
                if node in used and node.type is Type.REAL and (cause := self._cause(node, is_bad, values, used[node])):
                    return Origin(self._key, line, cause, self._labels[named].order)
        return None

    def _unseen(self, root: Node, seen: set[Node]) -> Iterator[Node]:
        """Yields the nodes behind the root that are not yet seen, with this tensor's share of each model reduction."""
        contributions = self._member.binding.lowered.program.contributions
        for node in in_order([root], seen.__contains__):
            if node in contributions and node not in seen:
                yield from self._unseen(contributions[node], seen)
            if node not in seen:
                seen.add(node)
                yield node

    def _cause(self, node: Node, is_bad: Callable[[Any], Any], values: Mapping[Node, Any], used: Any) -> str:
        """Says how the node makes such a value, if it does so from arguments that have none."""
        arguments = self._source.shares(node) if node.op == "gather" else [values[x] for x in node.arguments]
        if node.op == "part":
            arguments = [values[node.arguments[0].arguments[0]]]
        is_setting = node.op in ("const", "hyper") and is_bad is np.isinf  # A limit may well be infinite.
        if node.op == "select" or is_setting or isinstance(values[node], list):
            return ""
        made = is_bad(values[node]) & used
        for argument in arguments if made.any() else ():
            made = made & ~(is_bad(argument) if node.op in OPS else is_bad(argument).any())
        if not made.any():
            return ""
        index = tuple(np.argwhere(self._whole(made, node.level))[0].tolist())
        result = f"{self._whole(values[node], node.level)[index]}" + f" at {list(index)}" * bool(index)
        if node.op in ("load", "hyper"):
            return f"`{node.attribute.name}` is {result} before the step"
        if node.op not in OPS:
            name = {"const": "a constant", "gather": "a reduction over the model", "matmul": "a product"}.get(node.op)
            return f"{name or (node.arguments[0].op if node.op == 'part' else node.op)} is {result}"
        with np.errstate(over="ignore"):  # A number that is too large for float32 reaches the operation as infinity.
            held = (x.astype(values[node].dtype) if is_bad is np.isnan else x for x in arguments)
            shown = [f"{self._whole(x, node.level)[index]:.4g}" for x in held]
        symbol = ARITHMETIC_SYMBOLS.get(node.op)
        call = f" {symbol} ".join(shown) if symbol else f"{node.op}({', '.join(shown)})"
        return f"{call} is {result}"


class Trace(Mapping[Any, TensorTrace]):
    """A step's traces, by the name or position of each tensor that has a gradient."""

    def __init__(self, tensors: Mapping[Any, TensorTrace]) -> None:
        self._tensors = tensors
        self.first_nan = _first([each.first_nan for each in tensors.values()])
        self.first_infinity = _first([each.first_infinity for each in tensors.values()])
        self.applies = bool(tensors) and all(each.applies for each in tensors.values())

    def __getitem__(self, key: Any) -> TensorTrace:
        return self._tensors[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        """Shows the findings, and the lines of the tensor that they concern, or else of the first."""
        if not self:
            return "No tensor has a gradient."
        found = {"infinity": self.first_infinity, "NaN": self.first_nan}
        texts = [f"The first {what}: {origin}" for what, origin in found.items() if origin]
        texts = texts or ["All values are finite."]
        texts += ["The step would be skipped."] * (not self.applies)
        key = origin.tensor if (origin := self.first_nan or self.first_infinity) else next(iter(self))
        others = f" (1 of {len(self)} tensors; index the trace for another)" * (len(self) > 1)
        return "\n".join([*texts, "", f"{key!r}{others}", repr(self[key])])


def _first(origins: Sequence[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.order, default=None)


def _used_elements(roots: Sequence[Node], values: Mapping[Node, Any]) -> dict[Node, Any]:
    """Returns a mask of the elements that the roots use, for each node. A branch computes both sides, and uses one."""
    used: dict[Node, Any] = dict.fromkeys(roots, np.True_)
    for node in reversed(in_order(roots)):
        masks = [used[node] if node.op in OPS else used[node].any()] * len(node.arguments)
        if node.op == "select":
            condition = values[node.arguments[0]]
            masks[1:] = used[node] & condition, used[node] & ~condition
        for argument, mask in zip(node.arguments, masks, strict=True):
            shape = () if isinstance(values[argument], list) else np.shape(values[argument])
            used[argument] = used.get(argument, np.False_) | _any_to(mask, shape)
    return used


def _any_to(mask: Any, shape: tuple[int, ...]) -> Any:
    """Undoes a broadcast from this shape."""
    padded = (1,) * (mask.ndim - len(shape)) + shape
    axes = tuple(axis for axis in range(-mask.ndim, 0) if padded[axis] == 1)
    return mask.any(axes, keepdims=True) if shape else mask.any()
