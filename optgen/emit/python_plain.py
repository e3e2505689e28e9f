"""Prints a variant's update as people would write it: `update(param, grad, state, lr=..., ...)`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from optgen.emit.python_leaves import FOLLOWS_PARAM
from optgen.emit.python_module import Emitter, Flavor
from optgen.emit.python_printer import RESERVED, Printer
from optgen.emit.python_text import dict_text, filled, literal, quoted
from optgen.emit.render import public_names
from optgen.ir.link import Unit
from optgen.ir.node import TRUE, Level, Node, Operand, in_order
from optgen.ir.ops import REDUCTIONS
from optgen.ir.printer import format_case
from optgen.ir.program import Access, Program

_ARGUMENTS = ("param", "grad", "state")


@dataclass(frozen=True, kw_only=True)
class PlainPrinter(Printer):
    """Reads arrays and hypers from the function's own arguments, instead of from a `Tensor`."""

    keywords: Mapping[str, str] = field(default_factory=dict)  # the argument for each hyper and input
    has_tensor: bool = False  # whether the function also takes a `Tensor`, for what the param's shape does not tell

    def _reserved(self) -> Collection[str]:
        return {*RESERVED, "state", *self.keywords.values(), *filter(None, map(self._argument, self.needs))}

    def _argument(self, node: Node) -> str | None:
        if node.level != Level.MODEL and node.op == "hyper" and not node.attribute.path:
            return self.keywords[node.attribute.name]
        return self._array(node.attribute, "") if node.op == "load" and node.attribute.role != "state" else None

    def _hyper(self, name: str, owner: str) -> str:
        return super()._hyper(name, owner) if owner == "model." else self.keywords[name]

    def _array(self, operand: Operand, owner: str) -> str:
        if operand.role == "state":
            return super()._array(operand, owner if owner == "model." else "")
        return self.keywords[operand.name] if operand.role == "input" else operand.role

    def _cast(self, level: Level) -> str:
        if self.on_host or self._dtype(level) == FOLLOWS_PARAM:
            return super()._cast(level)
        return f"{self.xp}.{self._dtype(level)}"

    def _whole_shape(self) -> str:
        return super()._whole_shape() if self.has_tensor else self.use("shape")

    def _shape(self, level: Level) -> str:
        return super()._shape(level) if self.has_matrices or self.has_tensor else self.use("shape")

    def stored(self, operand: Operand, value: Node, text: str) -> str:
        """Returns the value in its state's shape, even if it is one number, so that the next step can take it back."""
        text = super().stored(operand, value, text)
        if self.has_tensor or operand.level.within(Level.TENSOR):
            return text
        text = self._spread(text, value.level, operand.level) if value.level.within(Level.TENSOR) else text
        if self.has_matrices and operand.level == Level.ELEMENT:
            return f"{text if text.isidentifier() else f'({text})'}.reshape({self.use('shape')})"
        return text

    def first(self, state: Operand) -> str:
        """Returns the expression for a state's first value."""
        if state.level.within(Level.TENSOR):
            return literal(state.fill)
        suffix, like = ("_like", "param") if state.level == Level.ELEMENT else ("", self._shape(state.level))
        function, arguments = ("full", f"{like}, {literal(state.fill)}") if state.fill else ("zeros", like)
        return f"{self.xp}.{function}{suffix}({arguments})"


class PlainEmitter(Emitter):
    def __init__(self, unit: Unit, flavor: Flavor, defaults: Mapping[str, Any], follows_param: bool) -> None:
        """With `follows_param`, what the unit computes in float32 is computed in float64 for such a param."""
        super().__init__(unit, flavor)
        self._defaults, self._follows_param = defaults, follows_param
        self.has_own_update = len(unit.variants) == 1 and unit.model_roots == [TRUE] and not unit.tensor_reports

    def _printer_of(self, program: Program) -> Printer:
        printer = super()._printer_of(program)
        return replace(printer, dtype=FOLLOWS_PARAM, matmul_dtype=FOLLOWS_PARAM) if self._follows_param else printer

    def _update(self, program: Program, printer: Printer, stores: Mapping[Operand, Node], suffix: str) -> str:
        nodes = in_order(stores.values(), printer.given.__contains__)
        has_model = any(node.level == Level.MODEL for node in nodes)
        # What is stored in a narrower format is not a result yet: the support code casts it.
        has_tensor = any(map(_needs_tensor, nodes)) or any(o.dtype not in (program.dtype, "float64") for o in stores)
        if program.access is not Access.DENSE:  # The arrays then hold some of the table's rows.
            has_tensor |= printer.has_matrices or any(node.op in ("fact", *REDUCTIONS) for node in nodes)
        self.has_own_update &= not (has_tensor or has_model)
        keywords = self._keywords(nodes)
        inherited = {each.name: getattr(printer, each.name) for each in fields(printer)}
        plain = PlainPrinter(**inherited, keywords=keywords, has_tensor=has_tensor)

        lines, results = plain.body(list(stores.values()))
        new = {o: plain.stored(o, value, text) for (o, value), text in zip(stores.items(), results, strict=True)}
        param = next(text for operand, text in new.items() if operand.role == "param")
        lines.append(f"return {param}, {dict_text({o.name: text for o, text in new.items() if o.role != 'param'})}")
        doc = "One step of one tensor: its new weights and state."
        if not has_tensor:
            doc += " At first the state may be empty."
            lines.insert(0, f"state = state or {dict_text({o.name: plain.first(o) for o in program.tensor_states})}")
        lines[:0] = self._opening(program, plain)

        defaults = {key: self._defaults.get(name, float) for name, key in keywords.items()}
        optional = [f"{key}={text}" for key, value in defaults.items() if (text := literal(value)) != "..."]
        required = [key for key, value in defaults.items() if literal(value) == "..."]
        required += ["tensor"] * has_tensor + ["model"] * has_model
        parameters = filled("(", [*_ARGUMENTS, *optional, *["*"] * bool(required), *required], ")", start=16)
        name = "update" if self.has_own_update else f"update{suffix or '_0'}"
        decorator = f"@{printer.use('jax')}.enable_x64(True)\n" if self.flavor == "jax" else ""
        name = self.define(name, parameters, doc, lines, decorator, format_case(program))
        renamed = "".join(f", {key}={quoted(setting)}" for setting, key in keywords.items() if key != setting)
        return f"{printer.use('by_keyword')}({name}{renamed})"

    def _keywords(self, nodes: Collection[Node]) -> dict[str, str]:
        """Names an argument for each hyper and input that the nodes read, in the spec's order."""
        inputs = [node for node in nodes if node.op == "load" and node.attribute.role == "input"]
        hypers = [node for node in nodes if node.op == "hyper" and node.level != Level.MODEL]
        read = dict.fromkeys(node.attribute.name for node in (*hypers, *inputs))
        wanted = (name for name in {**self._defaults, **read} if name in read)
        return public_names(wanted, {*RESERVED, *_ARGUMENTS}.__contains__)

    def _opening(self, program: Program, printer: PlainPrinter) -> list[str]:
        """Returns the lines that define the working dtype and the lengths, if the function has used them."""
        if printer.has_tensor or program.view is None:
            lines = printer.axes_of("tensor.view" if printer.has_tensor else "shape")
        else:
            lines = [*replace(printer, xp="np", on_host=True).view_lines(program.view), *printer.axes_of("view")]
        has_shape = printer.took("shape") | bool(lines and not printer.has_tensor)
        return [*printer.dtype_of("param"), *["shape = param.shape"] * has_shape, *lines]


def _needs_tensor(node: Node) -> bool:
    """Whether the node needs the tensor's index or its elements' positions, as noise does."""
    return node.op in ("position", "place") or (node.op == "fact" and node.attribute.kind == "index")
