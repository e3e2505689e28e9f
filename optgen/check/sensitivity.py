"""Keeps intervals useful through long chains of matrix products, such as the Newton-Schulz iteration.

Intervals forget that errors cancel, and grow a hundredfold or more in each round. So the chain is also run on a few
samples, each of which takes a random value within every operation's worst-case rounding, and a multiple of their
spread bounds the result. This alone of the intervals is statistical, and not a proof.

It does not hold for bfloat16 factors, where equal elements round alike and their errors outgrow any sample's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from optgen.check.intervals import Interval, where
from optgen.ir.node import Node, in_order
from optgen.ir.ops import Type

_SHORT_CHAIN = 3  # Plain intervals stay useful through this many products.
_SAMPLES = 12
_MARGIN = 6
_FALSE_AT_A_TIE = ("lt", "ne", "not")


class Sensitivity:
    def __init__(self, after_products: Collection[Node]) -> None:
        products = [node for node in after_products if node.op == "matmul"]
        self._chain = set(in_order(products)).intersection(after_products) if len(products) > _SHORT_CHAIN else set()
        self._samples: dict[Node, Any] = {}
        self._random = np.random.default_rng(0)

    def narrowed(
        self, node: Node, sources: Sequence[Node], arguments: list[Any], apply: Callable[[Node, list[Any]], Any]
    ) -> Any:
        """Returns what `apply` gives for the sources' values, cut to the samples' bound if the node is in a chain."""
        plain = apply(node, arguments)
        if node not in self._chain:
            return plain
        for argument, value in zip(sources, arguments, strict=True):
            if argument not in self._samples:
                self._samples[argument] = self._sample(argument, value)
        sampled = apply(node, [self._samples[argument] for argument in sources])
        # A condition that rounding could turn may turn in no sample, as `x == amax(x)` does not, so each picks a side.
        self._samples[node] = self._sample(node, plain if node.type is Type.BOOL else sampled)
        if node.type is not Type.REAL:
            return plain
        low, high, nan = sampled.map(lambda part: np.broadcast_to(part, (_SAMPLES, *part.shape[-3:])))
        center, radius = high.max(0) / 2 + low.min(0) / 2, _MARGIN * (high.max(0) - low.min(0)) / 2
        bound = Interval(np.fmax(plain.low, center - radius), np.fmin(plain.high, center + radius), plain.nan)
        return where(np.isfinite(radius) & ~nan.any(0), bound, plain)

    def _sample(self, node: Node, value: Any) -> Any:
        if node.type is Type.BITS:
            return value
        width = value.high - value.low
        shares = self._random.random(np.broadcast_shapes(width.shape, (_SAMPLES, 1, 1, 1)))
        if node.type is Type.BOOL:  # Half of the samples take each side, or now and then all would miss the true one.
            sides = shares > np.median(shares, axis=0)
            # The first takes the side of an exact tie everywhere, or none might meet several such conditions at once.
            shares = np.where(sides == sides[0], *((0.0, 1.0) if node.op in _FALSE_AT_A_TIE else (1.0, 0.0)))
        chosen = value.low + width * shares
        return where(np.isfinite(width), Interval(chosen, chosen, value.nan), value)
