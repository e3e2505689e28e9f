"""Gives the IR's interpreter the reference's meaning of each operation, for the tensors of one prepared step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from optgen.dtypes import numpy_dtype
from optgen.emit.support import core, linalg, numpy_dense, numpy_sparse
from optgen.ir.codecs import Codec
from optgen.ir.evaluate import calls_of, evaluate_elements, run
from optgen.ir.node import ONE, Level, Node, Operand, argument_levels, in_order, scalar
from optgen.ir.ops import DECOMPOSITIONS, IDENTITIES, OPS, REDUCTIONS, SOLVES, Type
from optgen.ir.shapes import level_shape
from optgen.plan.binding import Member
from optgen.rows import PADDING_ID, Sparse
from optgen.runtime.runner import Call
from optgen.runtime.tensor import Owner, Tensor
from optgen.runtime.whole_array import check_ids


class Values:
    """Evaluates the rule as lowered, one tensor at a time. Only the sums over the whole model are kept."""

    def __init__(self, members: Sequence[Member], tensors: Sequence[Tensor], model: Owner, call: Call) -> None:
        self._members, self._tensors, self._model, self._call = members, tensors, model, call
        self._shares: dict[Node, list[Any]] = {}
        self._grads = list(call.grads.items)
        self.ids: dict[int, Any] = {}  # the rows that each lazy table's step runs on, by its position
        for member in members:
            if isinstance(grad := self._grads[member.position], Sparse):
                ids, self._grads[member.position] = _made_dense(grad, tensors[member.position])
                if member.program.access.is_lazy:
                    self.ids[member.position] = ids

    def of(self, member: Member, roots: Iterable[Node]) -> dict[Node, Any]:
        """Returns the value of each node that the roots depend on, in order. Each broadcasts to its level's shape."""
        nodes = in_order(roots)
        values = {node: self._leaf(member, node) for node in nodes if not node.arguments}
        inner = [node for node in nodes if node.arguments]
        with np.errstate(all="ignore"):
            run(calls_of(inner, set(nodes), functools.partial(self._meaning, member)), values)
        return {node: values[node] for node in nodes}

    def stepped(self, member: Member, level: Level) -> Any:
        """Returns a mask of the elements that the step computes at this level.

        A lazy step leaves out untouched rows.
        """
        if member.position not in self.ids or level not in (Level.ELEMENT, Level.ROW):
            return np.True_
        mask = np.zeros(member.binding.param.shape, bool)
        mask[self.ids[member.position]] = True
        return mask.reshape(member.binding.viewed) if level == Level.ELEMENT else mask.reshape(len(mask), -1)[:, :1]

    def shares(self, gather: Node) -> list[Any]:
        """Returns what each tensor contributes to a reduction over the model."""
        if gather not in self._shares:
            shares = ((member, member.binding.lowered.program.contributions.get(gather)) for member in self._members)
            self._shares[gather] = [self.of(member, [x])[x].reshape(()) for member, x in shares if x is not None]
        return self._shares[gather]

    def _meaning(self, member: Member, node: Node) -> Callable[..., Any]:
        function = _meaning(member, node)
        if node.op not in REDUCTIONS:
            return function
        (level,), identity = argument_levels(node), IDENTITIES[REDUCTIONS[node.op]]
        return lambda x: function(np.where(self.stepped(member, level), x, float(identity)))

    def _leaf(self, member: Member, node: Node) -> Any:
        tensor, shape = self._tensors[member.position], level_shape(node.level, member.binding.viewed)
        match node.op:
            case "const":
                return scalar(node)
            case "hyper":
                shared = self._call.model_numbers if node.level == Level.MODEL else {}
                return np.float64({**self._call.groups[tensor.group].numbers, **shared}[node.attribute])
            case "load":
                return self._load(member, node.attribute).astype(_dtype(member, node.level)).reshape(shape)
            case "gather":
                combine = node.attribute.combine
                with np.errstate(all="ignore"):
                    return functools.reduce(OPS[combine].evaluate, self.shares(node), np.float64(IDENTITIES[combine]))
            case "position":
                return (np.arange(math.prod(shape)) >> 32 * node.attribute).astype(np.uint32).reshape(shape)
            case "place":
                return linalg.places(np, shape)
            case "eye":
                return linalg.eye(np, shape).astype(_dtype(member, node.level))
        return np.asarray(replace(member.binding.known, index=tensor.index).value(node))

    def _load(self, member: Member, operand: Operand) -> Any:
        tensor = self._tensors[member.position]

        def stored(operand: Operand) -> Any:
            if operand.role == "state":
                return np.asarray((self._model if operand.level == Level.MODEL else tensor).get(operand.name))
            if operand.role == "param":
                return tensor.param
            return (self._grads if operand.role == "grad" else self._call.inputs[operand.name].items)[member.position]

        codec = member.binding.specialized.codecs.get(operand)
        if codec is None or type(codec) is Codec:
            return stored(operand)
        return evaluate_elements([codec.decode()], {each: stored(each) for each in codec.operands})[0]


def _made_dense(grad: Sparse, tensor: Tensor) -> tuple[Any, Any]:
    """Returns the distinct ids, and the gradient of the whole table."""
    shape, variant = tensor.param.shape, SimpleNamespace(padding_id=PADDING_ID)
    check_ids(grad, shape[0], tensor.label, np.asarray)
    table = core.Tensor(variant, tensor.index, shape, shape, tensor.param, grad, {}, {}, {})
    ids, summed = numpy_sparse.summed_rows(table)
    return ids, numpy_sparse.dense_gradient(table, ids, summed, 0, shape[0])


def _dtype(member: Member, level: Level) -> str:
    return member.binding.lowered.program.dtype if level.is_fine else "float64"


def _meaning(member: Member, node: Node) -> Callable[..., Any]:
    dtype, viewed = _dtype(member, node.level), member.binding.viewed
    if node.op in OPS:
        kinds = OPS[node.op].arguments

        def elementwise(*arguments: Any) -> Any:
            held = (np.asarray(x, dtype) if kind is Type.REAL else x for x, kind in zip(arguments, kinds, strict=True))
            return np.asarray(OPS[node.op].evaluate(*held), dtype if node.type is Type.REAL else None)

        return elementwise
    if node.op == "part":
        return lambda factors: factors[node.attribute]
    function, shapes = _function(member, node), [level_shape(level, viewed) for level in argument_levels(node)]
    return lambda *arguments: function(*map(np.broadcast_to, arguments, shapes))


def _function(member: Member, node: Node) -> Callable[..., Any]:
    """Returns the NumPy function for a reduction or a matrix operation, whose arguments have their whole shapes."""
    shape, working = level_shape(node.level, member.binding.viewed), member.binding.lowered.program.dtype
    narrow = numpy_dtype(member.program.matmul_dtype).name
    if node.op in REDUCTIONS:
        axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
        return functools.partial(getattr(numpy_dense, f"{node.op}_of"), axis=axes)
    if node.op in DECOMPOSITIONS:
        rank = shape[-1:] if node.op == "svd" else ()
        return lambda a: getattr(linalg, node.op)(np, a.astype(working), *rank)
    if node.op in SOLVES:
        return lambda u, b: numpy_dense.solve_triangular(u.astype(working), b.astype(working), node.op != SOLVES[0])
    functions: dict[str, Callable[..., Any]] = {
        "matmul": lambda a, b: numpy_dense.product(a, b, narrow).astype(working),
        "rounded": lambda a: numpy_dense.rounded(a.astype(working), narrow).astype(working),
        "transpose": np.matrix_transpose,
        "recast": lambda a: a.astype(_dtype(member, node.level)),
        "triu": np.triu,
        "into_blocks": lambda a: linalg.into_blocks(a, shape[-2], shape[-1], *node.level.edges),
        "from_blocks": functools.partial(linalg.from_blocks, np, *shape[-2:]),
        "diagonal": functools.partial(linalg.diagonal, np),
        "argsort": functools.partial(linalg.argsort, np, axis=-1 if node.level.down in (None, ONE) else -2),
        "take_rows": functools.partial(linalg.take, np, axis=-2),
        "take_columns": functools.partial(linalg.take, np, axis=-1),
    }
    return functions[node.op]
