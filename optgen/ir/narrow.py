"""Puts codecs around a program's loads and stores. A value is rounded once, as it is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from optgen.ir.codecs import HALF, Codec
from optgen.ir.node import Level, Node, Operand, apply
from optgen.ir.noise import next_bits, random_bits
from optgen.ir.program import Program


def narrow(program: Program, codecs: Mapping[Operand, Codec], stochastic: bool = True) -> Program:
    def rule(node: Node) -> Node:
        return codecs[node.attribute].decode() if node.op == "load" and node.attribute in codecs else node

    program = program.rewritten(rule)
    noises: dict[Level, Iterator[Node]] = {Level.ELEMENT: _noises("rounding", Level.ELEMENT)}
    stores: dict[Operand, Node] = {}
    for variable, value in program.stores.items():
        codec = codecs.get(variable, Codec(variable, variable.dtype))
        noise = HALF
        if stochastic and codec.needs_noise:
            noise = next(noises.setdefault(variable.level, _noises(f"rounding {variable.name}", variable.level)))
        stores.update(zip(codec.operands, codec.encode(value, noise), strict=True))
    return replace(program, stores=stores)


def _noises(stream: str, level: Level) -> Iterator[Node]:
    """Yields 16 random bits for each element, independent of those that it has yielded before."""
    bits = random_bits(stream, level)
    while True:
        yield apply("shift_right", bits, 16)
        yield apply("bits_and", bits, 0xFFFF)
        bits = next_bits(bits)
