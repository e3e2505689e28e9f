"""Exports one step as a StableHLO module, by tracing the emitted JAX module."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from optgen.emit.python_module import load_rule
from optgen.emit.stablehlo_header import header_text
from optgen.emit.support.core import Tensor
from optgen.errors import ExportError, SettingError
from optgen.ir.known import Known
from optgen.ir.node import Level, Node, const, find, in_order, rewrite
from optgen.ir.noise import SEED
from optgen.ir.ops import DECOMPOSITIONS, SOLVES, Type
from optgen.ir.printer import format_condition
from optgen.ir.program import Program
from optgen.language.diagnostics import SpecError
from optgen.language.settings import all_settings, input_names
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_settings
from optgen.lowering.variants import enforce
from optgen.plan.binding import Binding
from optgen.plan.driver import plan
from optgen.plan.settings import check_runtime_settings, seed_word, settings_of
from optgen.plan.step import Step
from optgen.plan.tensors import HOST, Layout, TensorType

Shape = tuple[Any, ...]  # of integers and symbolic lengths
Shapes = Sequence[str | tuple[str | None, str]]  # each tensor's lengths, such as "rows, 128", alone or after its name
_MATRIX = "rows, columns"
_NEEDS_NUMBERS = "the rule computes the lengths of its matrices: give the tensors' as numbers, with --shape"
_LENGTH_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}


def emit_stablehlo(
    spec: Spec,
    settings: Mapping[str, Any],
    shapes: Shapes = (),
    dtype: str = "float32",
    constraints: Sequence[str] = (),
    grad_dtype: str | None = None,
) -> str:
    """Returns the text of `export_step`'s module and of a function `defaults`, under a comment that describes them.

    By default the module steps one matrix; a wide one, if the rule's products depend on which side is longer.
    """
    values = resolve_settings(spec, settings)
    try:
        planned = _plan(spec, values, shapes, dtype, constraints, grad_dtype)
    except _NeedsConstraints:
        if shapes or constraints:
            raise
        return emit_stablehlo(spec, settings, shapes, dtype, ["rows <= columns"], grad_dtype)
    exported, defaults = _exported(spec, values, planned), _defaults(spec, values)
    header = header_text(spec, planned, exported, defaults, [*constraints, *_open_requirements(planned)])
    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        module = mlir.ir.Module.parse(exported.mlir_module())
        with mlir.ir.InsertionPoint.at_block_begin(module.body):
            numbers = [np.array(x, np.float64) for x in jax.tree.leaves(defaults)]
            func.FuncOp.from_py_func(name="defaults")(lambda: [_constant(x) for x in numbers])  # type: ignore[attr-defined]
        text = module.operation.get_asm(enable_debug_info=False)  # The locations hold this machine's paths.
    return header + str(text)


def _constant(number: Any) -> Any:
    return stablehlo.constant(mlir.ir.DenseElementsAttr.get(number))


def _defaults(spec: Spec, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the default of each hyper and model-level input, or NaN if it has none."""
    hypers = {name: values[name] for name in all_settings(spec, "hyper") if values[name] is not None}
    hypers |= {name: math.nan for name in input_names(spec) if spec.settings[name].level == "model"}
    return dict(jax.tree.map(lambda x: float(x) if isinstance(x, int | float) else math.nan, hypers))


def _open_requirements(planned: Step) -> list[str]:
    """Lists the rule's requirements on a named length or on a hyper, which the module cannot test."""
    conditions = (
        _settled(requirement.condition, binding.param.shape)
        for binding in planned.bindings
        for requirement in binding.lowered.requirements
    )
    return list(dict.fromkeys(format_condition(each, True) for each in conditions if find([each], ["fact", "hyper"])))


def export_step(
    spec: Spec,
    settings: Mapping[str, Any],
    shapes: Shapes = (),
    dtype: str = "float32",
    constraints: Sequence[str] = (),
) -> jax.export.Exported:
    """Exports a step of one tensor for each of `shapes`, whose lengths are names or numbers, under these constraints.

    It maps {"grads", "hypers", "inputs", "model", "tensors"} to {"applied", "model", "reports", "tensors"}; a tensor
    is a dict of its "param" and its state. Every input is given, those of the model level among the hypers. Scalars
    are float64. Conditions that the shapes leave open are decided at run time.
    """
    values = resolve_settings(spec, settings)
    return _exported(spec, values, _plan(spec, values, shapes, dtype, constraints))


def _exported(spec: Spec, values: Mapping[str, Any], planned: Step) -> jax.export.Exported:
    rule = load_rule(planned.unit, "jax")

    def step(given: dict[str, Any]) -> dict[str, Any]:
        hypers = given["hypers"] | {SEED.name: seed_word(check_runtime_settings(values).seed)}
        tensors = []
        for index, _, binding in planned.members:
            variant, state = rule.variants[planned.variant_of(binding)], dict(given["tensors"][index])
            arrays = state.pop("param"), given["grads"][index], state, hypers, given["inputs"][index]
            tensors.append(Tensor(variant, index, binding.param.shape, binding.viewed, *arrays))
        results = rule.run(tensors, hypers, given["model"])
        return dict(zip(("tensors", "model", "applied", "reports"), results, strict=True))

    def struct(shape: Shape, dtype: str) -> Any:
        return jax.core.ShapedArray(shape, np.dtype(dtype))

    def structs(binding: Binding, *roles: str) -> dict[str, Any]:
        operands = (o for o in binding.program.operands if o.role in roles and o.level != Level.MODEL)
        return {operand.name: struct(binding.shape_of(operand), operand.dtype) for operand in operands}

    with jax.enable_x64(True):
        given = {
            "grads": [struct(member.tensor.param.shape, member.tensor.grad.dtype) for member in planned.members],
            "hypers": jax.tree.map(lambda _: struct((), "float64"), _defaults(spec, values)),
            "inputs": [structs(member.binding, "input") for member in planned.members],
            "model": {operand.name: struct((), operand.dtype) for operand in planned.model_states},
            "tensors": [structs(member.binding, "param", "state") for member in planned.members],
        }
        return jax.export.export(jax.jit(step, keep_unused=True), platforms=["cpu"])(given)


class _NeedsConstraints(SettingError):
    pass


class _Symbolic(Known):
    """A tensor whose lengths may be names. Every hyper is an argument of the module, so none settles a condition."""

    def decide(self, condition: Node) -> bool | None:
        if self.name is None and find([condition], ["named"]):
            raise ExportError("the rule asks for each tensor's name: give it with the shape, as in --shape bias=768")
        condition = _settled(condition, self.shape)
        return None if find([condition], ["fact"]) else Known((), self.name).decide(condition)

    def viewed(self, program: Program) -> Shape:
        view = self.shape if program.view is None else tuple(_length(length, self.shape) for length in program.view)
        if any(length is None for length in view):
            raise SettingError(
                "a StableHLO export needs a view made of whole numbers with + - *, min, max and exact divisions"
            )
        return view


def _plan(
    spec: Spec,
    values: Mapping[str, Any],
    shapes: Shapes,
    dtype: str,
    constraints: Sequence[str],
    grad_dtype: str | None = None,
) -> Step:
    named = [each if isinstance(each, tuple) else (None, each) for each in shapes or [_MATRIX]]
    try:
        scope = jax.export.SymbolicScope(constraints)
        symbolic: list[Shape] = [tuple(jax.export.symbolic_shape(shape, scope=scope)) for _, shape in named]
    except ValueError as error:
        raise SettingError(f'a shape is like "rows, 128", and a constraint like "rows >= 2": {error}') from None
    is_open = not all(isinstance(length, int) for shape in symbolic for length in shape)
    if is_open and values.get("state_dtype") == "int8":
        raise ExportError("8-bit state depends on each tensor's lengths: give them as numbers, with --shape")
    tensors = [
        TensorType(Layout(shape, (), dtype, HOST), Layout(shape, (), grad_dtype or dtype, HOST), (), name, index)
        for index, ((name, _), shape) in enumerate(zip(named, symbolic, strict=True))
    ]
    try:
        step = plan(spec, [settings_of(spec, values, input_names(spec))], tensors, "xla", _Symbolic)
    except SpecError as error:
        if is_open and error.diagnostics[0].code in ("bad-size", "unusable-value"):
            raise ExportError(_NEEDS_NUMBERS) from error
        raise
    if find(step.unit.roots, [*DECOMPOSITIONS, *SOLVES]):
        raise ExportError("the rule decomposes or solves matrices, for which JAX calls a library of its own")
    lengths = {x for node in in_order(step.unit.roots) for x in (node.level.down, node.level.across)}
    if is_open and any(length and length.arguments for length in lengths):
        raise ExportError(_NEEDS_NUMBERS)
    for binding in step.bindings:
        for requirement in binding.lowered.requirements:
            condition = _settled(requirement.condition, shape := binding.param.shape)
            if not find([condition], ["fact"]):
                enforce(replace(requirement, condition=condition), Known((), hypers=binding.known.hypers))
            elif binding.program.has_products:
                raise _NeedsConstraints(
                    f"the products of {spec.name} depend on the shape {shape}: give its lengths as numbers"
                )
    return step.pure


def _settled(root: Node, shape: Shape) -> Node:
    """Replaces with constants the lengths that are numbers, and the comparisons that the constraints decide."""

    def rule(node: Node) -> Node:
        if node.op == "fact" and isinstance(length := _length(node, shape), int):
            return const(length)
        if node.op in ("lt", "le"):
            left, right = (_length(side, shape) for side in node.arguments)
            if left is not None and right is not None:
                with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
                    return const(getattr(operator, node.op)(left, right), Type.BOOL)
        return node

    return rewrite([root], rule)[root]


def _length(node: Node, shape: Shape) -> Any:
    """Returns the node as an integer or a symbolic length, or None if it is neither."""
    if node.op == "const":
        return int(node.attribute) if node.attribute.is_integer() else None
    if node.op == "fact":
        kind, axis = node.attribute
        extent = shape[axis] if -len(shape) <= axis < len(shape) else 1
        return {"ndim": len(shape), "numel": math.prod(shape), "extent": extent}[kind]
    if node.op not in _LENGTH_OPS:
        return None
    left, right = (_length(argument, shape) for argument in node.arguments)
    if left is None or right is None or (node.op == "div" and (right == 0 or left % right != 0)):
        return None
    return _LENGTH_OPS[node.op](left, right)
