"""Answers a program's questions about one tensor before the step, from its shape, its name and its settings."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optgen.errors import SettingError
from optgen.ir.evaluate import evaluate
from optgen.ir.node import Hyper, Node
from optgen.ir.program import Program


@dataclass(frozen=True)
class Known:
    """One tensor as the host sees it. Scheduled, traced and device hypers are absent from `hypers`."""

    shape: tuple[int, ...]
    name: str | None = None
    hypers: Mapping[Hyper, float] = field(default_factory=dict)
    index: int = 0

    def value(self, root: Node) -> Any:
        """Returns the node's value, or None where it depends on something unknown."""
        return evaluate([root], self.leaf)[0]

    def decide(self, condition: Node) -> bool | None:
        value = self.value(condition)
        return None if value is None else bool(value)

    def selects(self, program: Program) -> bool:
        """Says whether the program's guards have the outcomes that this tensor gives them."""
        return all(self.decide(guard) is outcome for guard, outcome in program.guards.items())

    def viewed(self, program: Program) -> tuple[int, ...]:
        """Returns the tensor's shape as the program views it."""
        return self.shape if program.view is None else tuple(int(self.value(length)) for length in program.view)

    def leaf(self, node: Node) -> Any:
        if node.op == "hyper":
            return self.hypers.get(node.attribute)
        if node.op == "named":
            if self.name is None:
                raise SettingError(
                    f"the name patterns {list(node.attribute)} need tensors with names: "
                    "give a dict of parameters, or named_parameters()"
                )
            return any(re.search(pattern, self.name) for pattern in node.attribute)
        kind, axis = node.attribute
        if kind == "extent":
            return float(self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else 1)
        return float({"ndim": len(self.shape), "numel": math.prod(self.shape), "index": self.index}[kind])
