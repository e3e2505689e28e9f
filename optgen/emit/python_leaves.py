"""Prints the leaves of the IR as Python over whole arrays, with the dtypes and shapes that values have there.

Every value is an array with exactly the shape of its level, so that broadcasting does the rest. The helpers that the
printed code calls are in `support/`, and the printer records which.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from optgen.emit.operators import Binds, Code
from optgen.emit.python_text import literal, quoted
from optgen.ir.node import Level, Node, Operand, length_text
from optgen.ir.ops import BLOCK, Type

FOLLOWS_PARAM = "real"  # in place of a dtype: float64 for such a param, and else float32
_CASTS = {"float32": "f32", "float64": "f64", FOLLOWS_PARAM: FOLLOWS_PARAM}


@dataclass(frozen=True, kw_only=True)
class LeafPrinter:
    xp: str  # "np" or "jnp"
    dtype: str = "float64"
    matmul_dtype: str = "float64"
    has_matrices: bool = False  # whether arrays are seen as (*batch, rows, columns)
    has_padding: bool = False  # whether some rows are only there to keep shapes static
    has_ids: bool = False  # whether the arrays hold only the rows `tensor.ids`
    has_repeats: bool = False  # whether an id may come more than once
    has_shards: bool = False  # whether an array may be one shard of its tensor, under shard_map
    on_host: bool = False  # whether the function takes `shape`, `name` and `hypers` in place of a tensor
    used: set[str] = field(default_factory=set)  # the names that the printed code needs from outside its function

    def use(self, name: str) -> str:
        """Records that the printed code needs this name, and returns it."""
        self.used.add(name)
        return name

    def took(self, name: str) -> bool:
        """Whether the code printed since the last call has used this name, which each function defines for itself."""
        was_used = name in self.used
        self.used.discard(name)
        return was_used

    def _constant(self, value: float, type: Type) -> Code:
        if type is Type.BITS:
            return Code(f"0x{int(value):X}" if value > 255 else str(value))
        text = literal(value)
        return Code(text, Binds.UNARY if text.startswith("-") else Binds.ATOM)

    def _leaf(self, node: Node) -> str:
        owner = "" if self.on_host else "model." if node.level == Level.MODEL else "tensor."
        if node.op == "hyper":
            path = "".join(f"[{index}]" for index in node.attribute.path)
            return f"{self._cast(node.level)}({self._hyper(node.attribute.name, owner)}{path})"
        if node.op == "named":
            return f"{self.use('named')}(name, [{', '.join(map(quoted, node.attribute))}])"
        if node.op == "position":
            return self._shaped(self._positions(node.attribute), node.level)
        if node.op == "load":
            return self._load(node.attribute, owner)
        if node.op == "eye":
            return f"{self._cast(node.level)}({self.use('eye')}({self.xp}, {self._shape(node.level)}))"
        if node.op == "place":
            firsts = f"{self._shaped(self._positions(0), Level.ELEMENT)}[..., :1, :1]" if self.has_shards else ""
            matrices = f", {firsts} // max(rows * columns, 1)" * self.has_shards
            return f"{self.use('places')}({self.xp}, {self._shape(node.level)}{matrices})"
        kind, axis = node.attribute
        if kind == "extent":
            text = f"{self.use('axis_length')}({self._whole_shape()}, {axis})"
        elif kind == "numel":
            text = f"{self.use('math')}.prod({self._whole_shape()})"
        else:
            text = f"len({self._whole_shape()})" if kind == "ndim" else "tensor.index"
        return f"{self._cast(node.level)}({text})"

    def _load(self, operand: Operand, owner: str) -> str:
        text = self._array(operand, owner)
        if operand.block > 1 and operand.level.has_own_shape:
            text = f"{text}.repeat({BLOCK}, axis=-1)"
        elif operand.block > 1:
            text = f"{text}.repeat({BLOCK}, axis=1).reshape(tensor.param.shape)"
        cast = self.use("u32") if operand.type is Type.BITS else self._cast(operand.level)
        return f"{cast}({self._shaped(text, operand.level)})"

    def _hyper(self, name: str, owner: str) -> str:
        return f"{owner}hypers[{quoted(name)}]"

    def _array(self, operand: Operand, owner: str) -> str:
        holder = {"state": "state", "input": "inputs"}.get(operand.role)
        return f"{owner}{holder}[{quoted(operand.name)}]" if holder else f"tensor.{operand.role}"

    def _positions(self, half: int) -> str:
        ids = ", tensor.ids" if self.has_ids else ""
        shard = f", shard={self.use('shard_of')}(tensor)" if self.has_shards else ""
        text = f"{self.use('positions')}({self.xp}, tensor, {half}, {self._whole_shape()}{ids}{shard})"
        return f"{self.use('repeated')}({text}, tensor)" if half and self.has_repeats else text

    def _dtype(self, level: Level) -> str:
        return self.dtype if level.is_fine else "float64"

    def _cast(self, level: Level) -> str:
        return "np.float64" if self.on_host else self.use(_CASTS[self._dtype(level)])

    def _converted(self, text: str, dtype: str | None, level: Level) -> str:
        return text if dtype == self._dtype(level) else f"{self._cast(level)}({text})"

    def _matmul_dtype(self) -> str:
        return self.use(FOLLOWS_PARAM) if self.matmul_dtype == FOLLOWS_PARAM else quoted(self.matmul_dtype)

    def level_shape(self, level: Level) -> str:
        """Prints a level's shape in terms of the names that `axes_of` defines."""
        return f"(*{self.use('batch')}, {', '.join(map(self._length, level.axes))})"

    def _length(self, length: Node | None) -> str:
        text = re.sub("floor|ceil|sqrt", lambda name: f"{self.use('math')}.{name[0]}", length_text(length))
        return f"int({text})" if re.search("[/.]", text) else text

    def _shape(self, level: Level) -> str:
        return self.level_shape(level) if self.has_matrices else "tensor.param.shape"

    def _whole_shape(self) -> str:
        return f"{self.use('whole_shape')}(tensor)" if self.has_shards else "shape" if self.on_host else "tensor.shape"

    def _shaped(self, text: str, level: Level) -> str:
        return f"{text}.reshape{self._shape(level)}" if self.has_matrices and not level.within(Level.TENSOR) else text

    def _spread(self, text: str, level: Level, target: Level) -> str:
        return text if level == target else f"{self.xp}.broadcast_to({text}, {self._shape(target)})"
