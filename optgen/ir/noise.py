"""Spells counter-based noise in the IR, so that every backend and every sharding draws the same numbers."""

import math
import zlib

from optgen.ir.node import Hyper, Level, Node, apply, const, fact, load, load_hyper, make
from optgen.ir.ops import Type
from optgen.ir.program import STEP

SEED = Hyper("seed")
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


def _fold(x: Node, shift: int) -> Node:
    # Folding by half the width undoes itself.
    if shift == 16 and x.op == "bits_xor" and x.arguments[1] is apply("shift_right", x.arguments[0], shift):
        return x.arguments[0]
    return apply("bits_xor", x, apply("shift_right", x, shift))


def _scramble(x: Node, key: Node | None = None) -> Node:
    """Mixes 32 bits one to one, with the constants of Chris Wellons's lowbias32. A key enters halfway."""
    x = _fold(apply("bits_mul", _fold(x, 16), 0x7FEB352D), 15)
    return _fold(apply("bits_mul", x if key is None else apply("bits_xor", x, key), 0x846CA68B), 16)


def _key(stream: str) -> Node:
    key = apply("to_bits", zlib.crc32(stream.encode()))
    # This is the count modulo 2**32, without the remainder in float64 that IREE's runtime lacks.
    count = apply("sub", load(STEP), apply("mul", apply("floor", apply("mul", load(STEP), 2.0**-32)), 2**32))
    for part in (load_hyper(SEED, Level.TENSOR), fact("index"), count):
        key = _scramble(apply("bits_add", key, apply("to_bits", part)))
    return key


def random_bits(stream: str, level: Level = Level.ELEMENT) -> Node:
    """Returns 32 bits for each element, independent across streams, seeds, tensors and steps."""
    if level == Level.ELEMENT:
        low, high = (make("position", (), half, level, Type.BITS) for half in (0, 1))
    else:
        low, high = make("place", (), None, level, Type.BITS), const(0, Type.BITS)
    # With the first key alone, two streams would be shifted copies of each other.
    first = _key(stream)
    second = apply("bits_add", _scramble(apply("bits_xor", first, _GOLDEN)), high)
    # Two rounds on a plain counter leave the high halves of nearby elements dependent.
    return _scramble(apply("bits_add", apply("bits_mul", low, _GOLDEN), first), second)


def next_bits(bits: Node) -> Node:
    """Derives 32 more bits for the same element, at a third of the cost. Each half is independent of earlier ones."""
    return _fold(apply("bits_mul", bits, 0x2C1B3C6D), 16)


def uniform(stream: str, level: Level) -> Node:
    """Returns uniform noise in (0, 1), on a grid that float32 holds exactly."""
    return _fraction(_scramble(random_bits(stream, level)))


def _fraction(bits: Node) -> Node:
    grid_point = apply("from_bits", apply("shift_right", bits, 9))
    return apply("mul", apply("add", grid_point, 0.5), 2.0**-23)


def normal(stream: str, level: Level) -> Node:
    radius = apply("sqrt", apply("mul", -2, apply("log", uniform(f"{stream}/radius", level))))
    return apply("mul", radius, apply("cos", apply("mul", 2 * math.pi, uniform(f"{stream}/angle", level))))


def is_part_of_normal(node: Node) -> bool:
    """Says whether the node is the logarithm or the cosine in `normal`, whose argument lies in a narrow range."""
    if node.op not in ("log", "cos"):
        return False
    bits = node
    while bits.type is Type.REAL and bits.arguments:
        bits = max(bits.arguments, key=lambda argument: len(argument.arguments))
    if bits.op != "shift_right":
        return False
    draw = _fraction(bits.arguments[0])
    return node.arguments[0] is (draw if node.op == "log" else apply("mul", 2 * math.pi, draw))
