"""Runs a rule's matrix products in the host library, a batch of equal matrices at a time."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optgen.ir.evaluate import Known
from optgen.ir.node import Level, Node, Operand, in_order, load
from optgen.ir.ops import OPS, REDUCTIONS, Type
from optgen.ir.products import first_stages, is_rounded, read_unrounded
from optgen.ir.program import Products, level_shape
from optgen.plan.geometry import ceil_div
from optgen.runtime.groups import Group
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.native.algebra import Algebra, Terms, algebra_for
from optgen.runtime.native.owners import Owners
from optgen.runtime.native.waves import Batch, Waves

_ALIGNMENT = 64  # elements, for the kernels' vectors and the library's fastest routines


class MatrixProducts:
    """Owns the scratch operands. Each batch's are stacked, and all waves share the element-level ones' memory."""

    def __init__(self, library: Library, like: Array, waves: Waves) -> None:
        self._library, self._batches = library, waves.batches
        self._algebra = algebra_for(library, like)
        starts: dict[tuple[int, Operand], int] = {}
        used: Counter[tuple[int, str]] = Counter()
        for number, batch in enumerate(self._batches):
            for operand, shape in _stacks(batch).items():
                if operand.level == Level.ELEMENT:
                    starts[number, operand] = used[batch.wave, operand.dtype]
                    used[batch.wave, operand.dtype] += ceil_div(math.prod(shape), _ALIGNMENT) * _ALIGNMENT
        sizes = {dtype: max(size for (_, other), size in used.items() if other == dtype) for _, dtype in used}
        pools = {dtype: library.full(like, (size,), dtype, 0.0) for dtype, size in sizes.items()}

        def stack(number: int, operand: Operand, shape: tuple[int, ...]) -> Array:
            if (start := starts.get((number, operand))) is None:
                return library.full(like, shape, operand.dtype, 0.0)
            return pools[operand.dtype][start : start + math.prod(shape)].reshape(shape)

        self._arrays = [{o: stack(i, o, shape) for o, shape in _stacks(b).items()} for i, b in enumerate(self._batches)]
        self._places = {
            m.position: (i, k) for i, batch in enumerate(self._batches) for k, m in enumerate(batch.members)
        }
        self._owners = Owners.of_batches(library, like, self._algebra, self._batches)
        self._running: dict[int, _Interpreter] = {}  # by batch, between two stages

    def array(self, position: int, operand: Operand) -> Array:
        number, place = self._places[position]
        return self._arrays[number][operand][place]

    def run(self, wave: int, stage: int, groups: Sequence[Group]) -> None:
        numbers = [number for number, batch in enumerate(self._batches) if batch.wave == wave]
        if stage == 0:
            self._running = {number: self._interpreter(number, groups) for number in numbers}
        with self._algebra.context():
            # All gathers come first, so that ranks work on different batches at the same time.
            inputs = {number: self._gathered(number, stage) for number in numbers}
            results = {number: self._running[number].outputs(given, stage) for number, given in inputs.items()}
            for number, outputs in results.items():
                for operand, value in outputs.items():
                    self._owners[number].scatter(operand, value, self._arrays[number][operand])

    def _interpreter(self, number: int, groups: Sequence[Group]) -> _Interpreter:
        batch = self._batches[number]
        first = batch.members[0]
        known = replace(first.binding.known, hypers=groups[first.tensor.group].known)
        return _Interpreter(self._algebra, batch, known, self._owners[number])

    def _gathered(self, number: int, stage: int) -> dict[Operand, Array]:
        operands = (operand for operand in _products(self._batches[number]).inputs if operand.stage == stage)
        return {operand: self._owners[number].gather(operand, self._arrays[number][operand]) for operand in operands}


def _products(batch: Batch) -> Products:
    assert batch.program.products is not None
    return batch.program.products


def _stacks(batch: Batch) -> dict[Operand, tuple[int, ...]]:
    products, viewed = _products(batch), batch.members[0].binding.viewed
    return {o: (len(batch.members), *level_shape(o.level, viewed)) for o in (*products.inputs, *products.outputs)}


@functools.lru_cache(maxsize=128)
def _analysis(products: Products) -> tuple[dict[int, list[Node]], set[Node], Counter[Node]]:
    """Each stage's nodes in order, the nodes that are read unrounded, and how often each is read."""
    needed = first_stages((value, operand.stage) for operand, value in products.outputs.items())
    results = products.outputs.values()
    nodes = in_order(results)
    stages = {stage: [node for node in nodes if needed[node] == stage] for stage in set(needed.values())}
    return stages, read_unrounded(nodes, results), Counter([*results, *(x for node in nodes for x in node.arguments)])


class _Interpreter:
    """One step of one batch. It keeps what a later stage reads of an earlier one."""

    def __init__(self, algebra: Algebra, batch: Batch, known: Known, owners: Owners) -> None:
        self._algebra, self._known, self._owners = algebra, known, owners
        self._products, self._dtype = _products(batch), batch.program.dtype
        self._matmul_dtype = batch.program.matmul_dtype
        self._stages, self._exact, self._readers = _analysis(self._products)
        self._values: dict[Node, Array] = {}
        self._uses = self._readers.copy()

    def outputs(self, inputs: Mapping[Operand, Array], stage: int) -> dict[Operand, Array]:
        self._values |= {load(operand): self._algebra.adopt(array) for operand, array in inputs.items()}
        nodes = self._stages.get(stage, [])
        fused = {node: parts for node in nodes if (parts := self._as_one_call(node))}
        inside = {term for node, parts in fused.items() for term in (*node.arguments, parts[3]) if term is not parts[1]}
        for node in nodes:
            if node in fused:
                beta, addend, alpha, product = fused[node]
                may_round = node not in self._exact and is_rounded(addend)
                self._values[node] = self._matmul(product, may_round, Terms(alpha, beta, self._take(addend)))
            elif node not in inside and node.op not in ("load", "const"):
                self._values[node] = self._compute(node)
        results = ((o, value) for o, value in self._products.outputs.items() if o.stage == stage)
        return {o: self._algebra.broadcast(self._take(value), self._shape(o.level)) for o, value in results}

    def _as_one_call(self, node: Node) -> tuple[float, Node, float, Node] | None:
        """The parts of `beta * addend + alpha * product`, where the host knows both numbers."""
        if node.op not in ("add", "sub"):
            return None
        (a, left), (b, right) = map(self._scaled, node.arguments)
        terms = (a, left), (-b if node.op == "sub" else b, right)
        for (beta, addend), (alpha, product) in (terms, terms[::-1]):
            # A library ignores an addend times zero, where the rule would keep its NaNs.
            if (
                product.op == "matmul"
                and self._readers[product] == 1
                and addend.level == product.level
                and alpha
                and beta
            ):
                return beta, addend, alpha, product
        return None

    def _scaled(self, term: Node) -> tuple[float, Node]:
        if term.op == "mul" and self._readers[term] == 1:
            for factor, matrix in (term.arguments, term.arguments[::-1]):
                source = self._products.inputs[factor.attribute] if factor.op == "load" else factor
                if all(x.arguments or x.op in ("const", "hyper") for x in in_order([source])):
                    number = self._known.value(source) if source.level.within(Level.TENSOR) else None
                    if number is not None:
                        return float(number), matrix
        return 1.0, term

    def _take(self, node: Node) -> Array:
        """Lets go of a value at its last use, to keep the library's temporaries few."""
        if node.op == "const":
            return node.attribute
        self._uses[node] -= 1
        return self._values[node] if self._uses[node] else self._values.pop(node)

    def _shape(self, level: Level) -> tuple[int, ...]:
        return (self._owners.count, *level_shape(level, self._owners.viewed))

    def _matmul(self, product: Node, may_round: bool, terms: Terms) -> Array:
        """A result that is only rounded next can come out so, from the library's fastest routine."""
        left, right = (self._at(x, level) for x, level in zip(product.arguments, product.attribute, strict=True))
        dtype = self._matmul_dtype
        return self._algebra.matmul(left, right, dtype, dtype if may_round else self._dtype, terms)

    def _at(self, node: Node, level: Level) -> Array:
        return self._algebra.broadcast(self._take(node), self._shape(level))

    def _compute(self, node: Node) -> Array:
        algebra = self._algebra
        if node.op == "matmul":
            return self._matmul(node, node not in self._exact, Terms())
        if node.op in OPS:
            return algebra.apply(node.op, [self._operand(argument, node.level) for argument in node.arguments])
        value = self._at(node.arguments[0], node.attribute)
        if node.op in REDUCTIONS:
            return algebra.reduce(node.op, value, self._shape(node.level))
        if node.op == "rounded":
            return algebra.adopt(algebra.cast(value, self._matmul_dtype))
        return value.swapaxes(-1, -2) if node.op == "transpose" else value

    def _operand(self, node: Node, level: Level) -> Array:
        """In the precision that the kernels would compute in at this level."""
        if node.op == "const" or node.type is not Type.REAL:
            return self._take(node)
        return self._algebra.cast(self._take(node), self._dtype if level.is_fine else "float64")
