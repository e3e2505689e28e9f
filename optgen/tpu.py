"""Turns a TPU embedding `OptimizationParameters` message into a spec: a catalogue rule with the message's defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from optgen.emit.render import ascii_identifier
from optgen.errors import SettingError
from optgen.language import syntax
from optgen.language.diagnostics import SpecError
from optgen.language.parse import parse
from optgen.language.resolve import load_spec
from optgen.language.settings import check_value
from optgen.language.spec import Constant, Spec, format_constant
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.tensors import typical_tensor
from optgen.tpu_message import ALGORITHMS, STATUSES, MessageError, read_message

# Today's message holds no first values. TensorFlow's Python classes start these sums at 0.1, and all other state at 0.
_FIRST_SUM = 0.1
_SUMS = {
    "adagrad": "initial_accumulator",
    "ftrl": "initial_accum",
    "mdl_adagrad_light": "initial_accumulator",
    "proximal_adagrad": "initial_accumulator",
}


def import_tpu(data: bytes, name: str) -> str:
    """Returns the text of a spec called `name`, for a text or binary message. Unset fields are 0, as in the proto."""
    message = read_message(data)
    if message.simulated_quantization.enabled:
        raise MessageError("`simulated_quantization` acts in the forward pass: quantize in the model, and remove it")
    algorithm = message.WhichOneof("parameters")
    spec, parameters = load_spec(str(ALGORITHMS[algorithm].spec)), getattr(message, algorithm)
    # `allow_zero_accumulator` only makes a TPU take the care that the spec always takes.
    fields = [field.name for field in parameters.DESCRIPTOR.fields if field.name != "allow_zero_accumulator"]
    settings = {field: _value(parameters, field) for field in fields}
    notes = [f"{spec.name}, with the values of a TPU embedding OptimizationParameters message as its defaults."]

    is_older = message.HasField("use_gradient_accumulation") or any(
        field.startswith("initial_") and parameters.HasField(field) for field in fields
    )
    if not is_older and algorithm in _SUMS:
        settings[_SUMS[algorithm]] = _FIRST_SUM
        notes.append(f"The message has no `{_SUMS[algorithm]}`: change it here if the table did not use {_FIRST_SUM}.")
    match message.learning_rate.WhichOneof("learning_rate"):
        case "constant":
            settings["lr"] = _value(message.learning_rate, "constant")
        case "dynamic":
            notes.append(
                "The learning rate is dynamic: give `lr` a schedule, or a first value that each step overrides."
            )
        case _:
            raise MessageError("`learning_rate` must be either `constant` or `dynamic`")

    step_options = {"use_gradient_accumulation": _accumulates(message, is_older), **_limits(message)}
    decay_by_rate = None
    if message.weight_decay_factor:
        if algorithm == "mdl_adagrad_light":
            raise MessageError("`weight_decay_factor` does not work with `mdl_adagrad_light`")
        if message.multiply_weight_decay_factor_by_learning_rate:
            decay_by_rate = _value(message, "weight_decay_factor")
        else:
            step_options["weight_decay_factor"] = _value(message, "weight_decay_factor")
    _check(spec, settings | step_options, decay_by_rate)
    header = "".join(f"# {note}\n" for note in notes)
    return header + _rewrite(spec, _spec_name(name), settings, step_options, decay_by_rate)


def _value(message: Any, field: str) -> Constant:
    """Reads a field. A float becomes the shortest decimal that is the same float32, which is what its author wrote."""
    value = getattr(message, field)
    return value if isinstance(value, bool) else float(str(np.float32(value)))


def _accumulates(message: Any, is_older: bool) -> bool:
    status = STATUSES[message.gradient_accumulation_status]
    if status == "UNSPECIFIED":
        return bool(message.use_gradient_accumulation) or not is_older
    if message.HasField("use_gradient_accumulation") and message.use_gradient_accumulation != (status == "ENABLED"):
        raise MessageError(f"`use_gradient_accumulation` contradicts `gradient_accumulation_status: {status}`")
    return status == "ENABLED"


def _limits(message: Any) -> dict[str, Constant]:
    options: dict[str, Constant] = {}
    for name in ("gradient_clipping_limits", "clipping_limits"):
        limits = getattr(message, name)
        sides = {side: _value(getattr(limits, side), "value") for side in ("lower", "upper") if limits.HasField(side)}
        if len(sides) == 2 and limits.lower.value > limits.upper.value:
            raise MessageError(f"in `{name}`, the lower limit is above the upper one")
        if sides:
            options[name] = (sides.get("lower"), sides.get("upper"))
    return options


def _check(spec: Spec, settings: Mapping[str, Constant], decay_by_rate: Constant) -> None:
    """Refuses what TensorFlow refuses, and whatever breaks the spec's own ranges and requirements."""
    for name in ("use_non_lazy_adam", "use_non_lazy_lion", "gradient_clipping_limits"):
        if settings.get(name) and not settings["use_gradient_accumulation"]:
            raise MessageError(f"`{name}` needs gradient accumulation: set `gradient_accumulation_status: ENABLED`")
    try:
        check_value(replace(spec.settings["lr"], name="weight_decay_factor"), decay_by_rate)  # it has the same range
        plan(spec, [settings_of(spec, resolve_settings(spec, settings))], [typical_tensor("float32", (1, 1))], "numpy")
    except SettingError as error:
        raise MessageError(str(error)) from None
    except SpecError as error:
        raise MessageError(error.diagnostics[0].message) from None


def _rewrite(
    spec: Spec,
    name: str,
    settings: Mapping[str, Constant],
    step_options: Mapping[str, Constant],
    decay_by_rate: Constant,
) -> str:
    """Returns the catalogue spec's text with new defaults. A dynamic rate has none, and so becomes required."""
    text = spec.source.text
    (optimizer,) = parse(spec.source).optimizers
    edits = [(optimizer.name.span.start, optimizer.name.span.end, name)]
    for statement in optimizer.body:
        start = statement.span.start
        if isinstance(statement, syntax.Hyper | syntax.Option) and statement.default is not None:
            setting = statement.name.text
            default = f" = {format_constant(settings[setting])}" if setting in settings else ""
            edits.append((statement.name.span.end, statement.default.span.end, default))
        elif isinstance(statement, syntax.Default):
            lines = [f"default {option} = {format_constant(value)}" for option, value in step_options.items()]
            if decay_by_rate is not None:
                lines.insert(0, f"hyper weight_decay = {format_constant(decay_by_rate)} in [0, inf)")
            edits.append((start, start, "".join(f"{line}\n    " for line in lines)))
    if decay_by_rate is not None:
        # The step option `weight_decay_factor` cannot see the rate, so this decay becomes the rule's first line.
        rule = next(each for each in optimizer.body if isinstance(each, syntax.Assign | syntax.If))
        edits.append((rule.span.start, rule.span.start, "param -= lr * weight_decay * param\n    "))
    for start, end, replacement in reversed(edits):
        text = text[:start] + replacement + text[end:]
    return text


def _spec_name(wanted: str) -> str:
    name = ascii_identifier(wanted)
    try:
        parse(syntax.Source("", f"optimizer {name}:\n    skip\n"))
    except SpecError:  # it is one of the language's own words
        return f"tpu_{name}"
    return name
