"""What the spec calls a value, and where. Labels change no result: they are for the people who read the output."""

from collections.abc import Mapping
from typing import NamedTuple

from optgen.ir.node import Node


class Label(NamedTuple):
    order: int  # how many values lowering had named before this one
    name: str
    path: str = ""  # of the file that has the statement; empty for a value that no statement makes, such as `step`
    line: int = 0  # the statement's first, counted from 1
    text: str = ""  # the statement, on one line


Labels = Mapping[Node, Label]


def relabelled(labels: Labels, new: Mapping[Node, Node]) -> dict[Node, Label]:
    """The labels after a rewrite. Where it has merged values, the one that was named first keeps its label."""
    moved: dict[Node, Label] = {}
    for node, label in labels.items():
        if node in new:
            moved.setdefault(new[node], label)
    return moved
