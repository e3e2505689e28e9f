"""The operators that Python and C++ spell alike, and how tightly an expression binds."""

from enum import IntEnum
from typing import NamedTuple

Binds = IntEnum("Binds", "CHOICE COMPARISON OR XOR AND SHIFT SUM PRODUCT UNARY POWER ATOM")  # in Python's order
BITWISE = (Binds.OR, Binds.XOR, Binds.AND, Binds.SHIFT)


class Code(NamedTuple):
    """An expression's text, and how tightly its outermost operator binds."""

    text: str
    binds: Binds = Binds.ATOM

    def within(self, binds: int) -> str:
        """Returns the text, in parentheses unless it binds at least this tightly."""
        return self.text if self.binds >= binds else f"({self.text})"


def _infix(binds: Binds, **symbols: str) -> dict[str, Code]:
    return {op: Code(f"{{}} {symbol} {{}}", binds) for op, symbol in symbols.items()}


OPERATORS = {
    **_infix(Binds.COMPARISON, lt="<", le="<=", eq="==", ne="!="),
    **_infix(Binds.OR, bits_or="|", **{"or": "|"}),
    **_infix(Binds.XOR, bits_xor="^"),
    **_infix(Binds.AND, bits_and="&", **{"and": "&"}),
    **_infix(Binds.SHIFT, shift_left="<<", shift_right=">>"),
    **_infix(Binds.SUM, add="+", sub="-", bits_add="+", bits_sub="-"),
    **_infix(Binds.PRODUCT, mul="*", div="/", bits_mul="*"),
}
