"""Spells narrow storage formats in the IR, so that every backend stores the same bits.

A codec maps one variable of the rule to the operands that hold it. `noise` is 16 random bits; `HALF` rounds to nearest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from optgen.ir.node import Level, Node, Operand, apply, const, load, make
from optgen.ir.ops import BLOCK, Type

HALF = const(0x8000, Type.BITS)
SCALE_SUFFIX = ".scale"
_DROPPED_BITS = 20  # the low bits of a float32 that 8-bit state drops, which leaves 3 bits of mantissa
_CODE_BITS = 11  # the bits that are then left of its magnitude
_INFINITE_CODE, _NAN_CODE = 0x7F8, 0x7F9


@dataclass(frozen=True)
class Codec:
    """Stores the value as a float, stochastically rounded if that has 16 bits."""

    variable: Operand
    dtype: str

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (replace(self.variable, dtype=self.dtype),)

    @property
    def needs_noise(self) -> bool:
        return self.dtype in ("bfloat16", "float16")

    def decode(self) -> Node:
        return load(self.operands[0])

    def encode(self, x: Node, noise: Node) -> tuple[Node, ...]:
        return (_round(x, self.dtype, noise),)


@dataclass(frozen=True)
class MasterWeights(Codec):
    """A 16-bit weight, and beside it what makes it an exact float32. A weight that the user overwrote prevails."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        name, dtype = ("param.remainder", "int16") if self.dtype == "bfloat16" else ("param.master", "float32")
        return (*super().operands, Operand("master", name, Level.ELEMENT, dtype))

    @property
    def needs_noise(self) -> bool:
        return False

    def decode(self) -> Node:
        weight, extra = map(load, self.operands)
        if self.dtype == "float16":
            return apply("select", apply("eq", _round(extra, self.dtype, HALF), weight), extra, weight)
        # A stale negative remainder under a zero weight wraps around to a NaN.
        joined = apply("from_pattern", apply("bits_add", apply("pattern", weight), extra))
        return apply("select", apply("eq", joined, joined), joined, weight)

    def encode(self, x: Node, noise: Node) -> tuple[Node, ...]:
        return _round(x, self.dtype, HALF), apply("pattern", x) if self.dtype == "bfloat16" else x


@dataclass(frozen=True)
class ByteBlocks(Codec):
    """One byte an element. A code is the top 11 bits of a magnitude; the byte counts down from its block's largest.

    Byte 0 is zero. "int8" spends a bit on the sign and flushes underflow; "uint8" clamps it up, as a divisor needs.
    An infinity or a NaN must not swamp its neighbours. So a block that holds one is marked in its scale, keeps the
    two highest bytes for them, and counts down from its largest finite code plus two.
    """

    @property
    def _top_byte(self) -> int:
        return 127 if self.dtype == "int8" else 255

    @property
    def operands(self) -> tuple[Operand, ...]:
        fill = self.variable.fill
        code = (int(np.float32(abs(fill)).view(np.uint32)) + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS
        byte = 0 if fill == 0 else self._top_byte - 128 * (fill < 0)
        name = self.variable.name
        scale = Operand("scale", name + SCALE_SUFFIX, self.variable.level, "int16", code, BLOCK, of=name)
        return replace(self.variable, dtype=self.dtype, fill=byte), scale

    @property
    def needs_noise(self) -> bool:
        return True

    def decode(self) -> Node:
        byte, scale = map(load, self.operands)
        height = apply("bits_and", byte, 127) if self.dtype == "int8" else byte
        is_marked = _seldom_bit(scale, _CODE_BITS)
        is_nonfinite = apply("bits_and", is_marked, _at_least(height, self._top_byte - 1))
        top = _either(is_nonfinite, _NAN_CODE, apply("bits_sub", scale, apply("shift_left", is_marked, _CODE_BITS)))
        # Only `top` is the same for a whole block, so what can be is worked out from it alone.
        base = apply("shift_left", apply("bits_sub", top, self._top_byte), _DROPPED_BITS)
        highest_zero = _less(const(self._top_byte, Type.BITS), top)
        raised = apply("bits_max", height, highest_zero)
        # This wraps around to nearly 2**32, except for the bytes that stand for zero.
        limit = apply("bits_sub", highest_zero, raised)
        bits = apply("bits_min", apply("bits_add", apply("shift_left", raised, _DROPPED_BITS), base), limit)
        if self.dtype == "int8":  # Loading a signed byte has extended its sign to bit 31.
            bits = apply("bits_or", bits, apply("bits_and", byte, 2**31))
        return apply("from_pattern", bits)

    def encode(self, x: Node, noise: Node) -> tuple[Node, ...]:
        level, magnitude = self.variable.level, apply("pattern", apply("abs", x))
        # The code is the high half of this, and is left there until the end.
        rounded = apply("bits_add", apply("shift_right", magnitude, _DROPPED_BITS - 16), noise)
        is_marked = _seldom_bit(apply("bits_add", _block_max(rounded, level), 2**31 - (_INFINITE_CODE << 16)), 31)
        is_nonfinite = apply("bits_and", is_marked, _at_least(rounded, _INFINITE_CODE << 16))
        largest = apply("shift_right", _block_max(_either(is_nonfinite, 0, rounded), level), 16)
        top = apply("bits_add", largest, apply("shift_left", is_marked, 1))
        least = _less(top, const(self._top_byte - (self.dtype == "uint8"), Type.BITS))
        code = apply("shift_right", apply("bits_max", rounded, apply("shift_left", least, 16)), 16)
        height = apply("bits_add", code, apply("bits_sub", self._top_byte, top))
        is_nan = _at_least(magnitude, (_INFINITE_CODE << _DROPPED_BITS) + 1)
        height = _either(is_nonfinite, apply("bits_add", is_nan, self._top_byte - 1), height)
        scale = apply("bits_or", top, apply("shift_left", is_marked, _CODE_BITS))
        if self.dtype == "int8":
            sign = apply("bits_and", apply("shift_right", apply("pattern", x), 24), 128)
            return apply("bits_or", height, sign), scale
        return apply("bits_min", height, magnitude), scale


def _less(a: Node, b: Node) -> Node:
    """Returns `a - b`, or 0 where that would be negative."""
    return apply("bits_sub", apply("bits_max", a, b), b)


def _block_max(x: Node, level: Level) -> Node:
    return make("block_max", (x,), None, level, Type.BITS)


def _seldom_bit(x: Node, place: int) -> Node:
    return apply("shift_right", apply("seldom", apply("bits_and", x, 1 << place)), place)


def _at_least(x: Node, bound: int) -> Node:
    """Returns 1 where `x >= bound`, and else 0. Both must be below 2**31."""
    return apply("shift_right", apply("bits_add", x, 2**31 - bound), 31)


def _either(flag: Node, if_one: Node | int, if_zero: Node) -> Node:
    """Selects by arithmetic, for a flag that is 1 or 0."""
    return apply("bits_add", if_zero, apply("bits_mul", flag, apply("bits_sub", if_one, if_zero)))


def _round(x: Node, dtype: str, noise: Node) -> Node:
    """Rounds to a value that the dtype holds exactly, so that no backend's own conversion has a choice to make."""
    if dtype == "bfloat16":
        return _truncate(apply("select", apply("eq", x, x), x, np.nan), 16, noise)  # noise could carry out of a payload
    if dtype != "float16":
        return x
    noise = apply("shift_right", noise, 3)
    offset = apply("mul", apply("from_bits", noise), 2.0**-13)
    subnormal = apply("mul", apply("floor", apply("add", apply("mul", x, 2.0**24), offset)), 2.0**-24)
    rounded = apply("select", apply("le", 2.0**-14, apply("abs", x)), _truncate(x, 13, noise), subnormal)
    return apply("select", apply("lt", apply("abs", rounded), 2.0**16), rounded, apply("mul", x, np.inf))


def _truncate(x: Node, dropped: int, noise: Node) -> Node:
    return apply("from_pattern", apply("bits_and", apply("bits_add", apply("pattern", x), noise), 2**32 - 2**dropped))
