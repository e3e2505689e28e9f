"""Keeps the step option `ema_decay` exact for a table that is stepped lazily, by averaging every row in each step."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from optgen.ir.node import Hyper, Level, Node, Operand, apply, in_order, load, load_hyper
from optgen.lowering.lower import Lowered

EXCEPT_EMA = "except_ema"  # a value of `lazy`: the touched rows are stepped, and every row is averaged
_DECAY, _AVERAGE = "ema_decay", "param_ema"  # the setting and the state, as specs/lib/step_options.opt names them


def with_exact_average(lazy: object, settings: Mapping[str, object]) -> object:
    """Adapts a rule's own default for `lazy`. The average is no part of the rule, so it still covers every row."""
    return EXCEPT_EMA if lazy is True and settings.get(_DECAY) is not None else lazy


@functools.lru_cache(maxsize=128)
def averaging_every_row(lowered: Lowered) -> Lowered:
    """Splits the average's update in two parts that add up to the usual one, for a lazy step.

    A pass over the table moves it towards the old weights, and the step adds a share of each touched row's change.
    """
    stores = lowered.program.stores
    share = apply("sub", 1, load_hyper(Hyper(_DECAY), Level.TENSOR))
    if share not in in_order(stores.values()):  # the step option is not set
        return lowered
    average = next(state for state in lowered.starts if state.name == _AVERAGE)
    param = next(operand for operand in stores if operand.role == "param")

    def moved(value: Node, new: Node, old: Node) -> dict[Operand, Node]:
        return {average: apply("add", value, apply("mul", share, apply("sub", new, old)))}

    start = lowered.starts[average]
    program = replace(lowered.program, stores={**stores, **moved(load(average), stores[param], load(param))})
    return replace(lowered, program=program, every_row=moved(start, load(param), start))
