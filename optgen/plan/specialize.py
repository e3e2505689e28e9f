"""Gives a lowered rule its storage formats, and the rows that it runs on. The result is the NumPy reference's IR."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from optgen.dtypes import FLOATS
from optgen.ir.codecs import ByteBlocks, Codec, MasterWeights
from optgen.ir.collapse import collapse
from optgen.ir.formats import Format, choose_formats
from optgen.ir.narrow import narrow
from optgen.ir.node import TRUE, Level, Operand, any_of, apply, load
from optgen.ir.ops import BLOCK
from optgen.ir.products import split_products
from optgen.ir.program import Access, Program
from optgen.ir.shapes import level_shape
from optgen.ir.shard import shard
from optgen.ir.simplify import simplify
from optgen.lowering.lazy import split_lazy
from optgen.lowering.lower import Lowered
from optgen.plan.geometry import fits_blocks


@dataclass(frozen=True)
class Storage:
    """How one tensor's arrays are held."""

    param: str = "float32"
    grad: str = "float32"
    state: str | None = None  # None follows the param
    master_weights: bool = False
    has_blocks: bool = True  # whether 8-bit state fits the tensor: see `has_blocks`
    matmul: str | None = None  # None is the working dtype
    inputs: tuple[tuple[str, str], ...] = ()  # names and dtypes; the working dtype for the rest
    own_byte_levels: frozenset[Level] = frozenset()  # the states' shapes of their own that 8-bit blocks fit


def has_blocks(program: Program, shape: tuple[int, ...], viewed: tuple[int, ...]) -> bool:
    return fits_blocks(program.is_tiled, math.prod(shape[1:]), math.prod(viewed[-1:]))


def own_byte_levels(program: Program, viewed: tuple[int, ...]) -> frozenset[Level]:
    """Returns those of the states' shapes of their own whose rows are whole 8-bit blocks."""
    levels = (state.level for state in program.states if state.level.has_own_shape)
    return frozenset(level for level in levels if level_shape(level, viewed)[-1] % BLOCK == 0)


@dataclass(frozen=True, eq=False)
class Specialized:
    """A lowered rule with its storage formats and its access chosen."""

    program: Program
    evaluation: Program | None
    codecs: Mapping[Operand, Codec]  # by the operands of the lowered program
    formats: Mapping[Operand, Format]


@functools.lru_cache(maxsize=512)
def specialize(lowered: Lowered, storage: Storage, access: Access = Access.DENSE) -> Specialized:
    dtype = lowered.program.dtype
    wanted = storage.state or ("bfloat16" if storage.param == "bfloat16" else dtype)
    byte_levels = storage.own_byte_levels | {Level.ELEMENT} if storage.has_blocks else storage.own_byte_levels
    formats, *others = (
        choose_formats(each.program, each.weights, each.nonnegative, wanted, byte_levels, each.defaults)
        for each in (lowered, *lowered.siblings)
    )
    # A state keeps one format whether or not a step is given its inputs.
    formats = {s: max([f, *(other.get(s, f) for other in others)], key=_capacity) for s, f in formats.items()}
    codecs = {state: (ByteBlocks if "int" in f.dtype else Codec)(state, f.dtype) for state, f in formats.items()}
    for operand in lowered.program.operands:
        if operand.role == "param":
            is_split = storage.master_weights and storage.param != dtype
            codecs[operand] = (MasterWeights if is_split else Codec)(operand, storage.param)
        elif operand.role != "state":
            given = storage.grad if operand.role == "grad" else dict(storage.inputs).get(operand.name, dtype)
            codecs[operand] = Codec(operand, given)

    def stored(program: Program, stochastic: bool) -> Program:
        return replace(narrow(program, codecs, stochastic), matmul_dtype=storage.matmul or dtype)

    program, firsts = split_lazy(lowered, access) if access.is_lazy else (lowered.program, None)
    prelude = None
    if firsts is not None:
        # Narrowed beside the step's other stores, each state is rounded with the noise that a dense step gives it.
        whole = stored(replace(firsts, stores={**program.stores, **firsts.stores}), stochastic=True)
        arrays = (operand for state in firsts.stores for operand in codecs.get(state, Codec(state, dtype)).operands)
        flags = (flag for flag in program.stores if flag.kind == "flag" and flag.of in {s.name for s in firsts.stores})
        waiting = any_of(apply("lt", load(flag), 1) for flag in flags)
        stores = {operand: whole.stores[operand] for operand in arrays}
        prelude = replace(whole, stores=stores, when=TRUE if lowered.every_row else waiting, is_prelude=True)
    evaluation = None
    if lowered.evaluation is not None:
        evaluation = stored(lowered.evaluation, stochastic=False)
        # The rest of a master weight belongs to the training weight, which comes back.
        evaluation = replace(evaluation, stores={o: v for o, v in evaluation.stores.items() if o.role == "param"})
    program = replace(stored(program, stochastic=True), access=access, prelude=prelude)
    return Specialized(program, evaluation, codecs, formats)


def _capacity(format: Format) -> int:
    """Ranks the formats by what they can hold. Of the two with 8 bits, the one with a sign is the safer."""
    return ("uint8", "int8", *reversed(FLOATS)).index(format.dtype)


@functools.lru_cache(maxsize=512)
def localize(program: Program, sharded_axes: int = 0, has_unit_matrices: bool = False) -> Program:
    """Optimizes a program, and splits off all that a kernel cannot do by itself on its own shard."""
    if has_unit_matrices and program.is_tiled and program.access is Access.DENSE and not program.has_products:
        program = collapse(program)
    return shard(split_products(simplify(program), sharded_axes), sharded_axes)
