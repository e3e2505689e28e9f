"""Records what the spec calls each value, and where. Labels change no result: they are for readers of the output."""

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
    """Moves the labels onto rewritten nodes. Of values that were merged, the one named first keeps its label."""
    moved: dict[Node, Label] = {}
    for node, label in labels.items():
        if node in new:
            moved.setdefault(new[node], label)
    return moved
