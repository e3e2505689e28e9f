"""Reads a TPU embedding `OptimizationParameters` message, with today's fields and those that TensorFlow has retired."""

from __future__ import annotations

import functools
import io
import re
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, wrappers_pb2
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from optgen.errors import Error


class MessageError(Error, ValueError):
    """A message is unreadable, or asks for something that has no meaning."""


class Algorithm(NamedTuple):
    number: int  # of its field in OptimizationParameters
    spec: str | None  # None where the update is not public
    fields: str = ""  # written as in `_MESSAGES`


_RMS_PROP = "rho momentum epsilon initial_ms initial_mom"
ALGORITHMS = {
    "adagrad": Algorithm(3, "tpu_adagrad", "initial_accumulator"),
    "stochastic_gradient_descent": Algorithm(4, "tpu_sgd"),
    "ftrl": Algorithm(
        5,
        "tpu_ftrl",
        "l1 l2 lr_power initial_accum initial_linear multiply_linear_by_lr:bool beta allow_zero_accumulator:bool",
    ),
    "adam": Algorithm(
        6, "tpu_adam", "beta1=3 beta2 epsilon initial_m initial_v use_non_lazy_adam:bool use_sum_inside_sqrt:bool=10"
    ),
    "momentum": Algorithm(8, "tpu_momentum", "momentum use_nesterov:bool initial_accum"),
    "rms_prop": Algorithm(9, "tpu_rmsprop", _RMS_PROP),
    "centered_rms_prop": Algorithm(10, "tpu_centered_rmsprop", f"{_RMS_PROP} initial_mg"),
    "mdl_adagrad_light": Algorithm(
        11,
        "tpu_mdl_adagrad_light",
        "l2 lr_power min_servable_mdl_benefit mdl_mix_in_margin mdl_benefit_rampup_coeff mdl_min_weight "
        "benefit_revisit_scale max_event_benefit max_total_benefit mdl_hard_limit hard_limit_min_benefit:bool "
        "mdl_regularize:bool initial_accumulator initial_weight initial_benefit",
    ),
    "adadelta": Algorithm(12, "tpu_adadelta", "rho epsilon initial_accumulator initial_update"),
    "proximal_adagrad": Algorithm(14, "tpu_proximal_adagrad", "l1 l2 initial_accumulator"),
    "adagrad_momentum": Algorithm(26, "tpu_adagrad_momentum", "momentum use_nesterov:bool exponent beta2 epsilon"),
    "lion": Algorithm(29, "tpu_lion", "beta1 beta2 use_non_lazy_lion:bool"),
    "bounded_adagrad": Algorithm(19, None),
    "online_yogi": Algorithm(20, None),
    "proximal_yogi": Algorithm(21, None),
    "frequency_estimator": Algorithm(23, None),
    "user_defined_program": Algorithm(24, None),
    "assign": Algorithm(25, None),
    "frequency_aware_adagrad": Algorithm(30, None),
}
_SUPPORTED = ", ".join(name for name, algorithm in ALGORITHMS.items() if algorithm.spec)

# Each field is written `name:type=number`. By default it is a float, with the number after that of the last field.
_MESSAGES = {
    "ClippingLimits": "lower:.google.protobuf.FloatValue upper:.google.protobuf.FloatValue",
    "DynamicInput": "tag:int32",
    "LearningRate": "constant dynamic:DynamicInput",
    "HotIdReplicationConfiguration": "status:HotIdReplicationConfiguration.Status",
    "SimulatedQuantization": "enabled:bool clipping_limits:ClippingLimits num_buckets:int32",
    "OptimizationParameters": (
        "clipping_limits:ClippingLimits=2 gradient_clipping_limits:ClippingLimits=7 learning_rate:LearningRate=13 "
        "use_gradient_accumulation:bool=15 weight_decay_factor gradient_accumulation_status:Status "
        "hot_id_replication_configuration:HotIdReplicationConfiguration "
        "multiply_weight_decay_factor_by_learning_rate:bool=22 simulated_quantization:SimulatedQuantization=27 "
        "low_dimensional_packing_status:Status"
    ),
}
STATUSES = ("UNSPECIFIED", "ENABLED", "DISABLED")

_PACKAGE = "tensorflow.tpu"
_Field = descriptor_pb2.FieldDescriptorProto
# In the binary form every complete message has a tag or a length below 32 that is not white space.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def read_message(data: bytes) -> Any:
    """Reads text or binary. The message that comes back names a supported algorithm, and has no unknown field."""
    message = _message_class()()
    if _CONTROL_BYTE.search(data):
        try:
            message.ParseFromString(data)
        except DecodeError:
            raise MessageError("this is not text, and not a whole binary OptimizationParameters message") from None
        _refuse_private_algorithm(message)
        _refuse_unknown_fields(message, "OptimizationParameters")
    else:
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
            # The fields of a private algorithm are not described here, so a lenient pass looks for its name first.
            _refuse_private_algorithm(text_format.Parse(text, _message_class()(), allow_unknown_field=True))
            text_format.Parse(text, message)
        except (UnicodeDecodeError, text_format.ParseError) as error:
            raise MessageError(f"cannot read the message as text: {error}") from None
        except RecursionError:
            raise MessageError("cannot read the message as text: it is nested too deeply") from None
    if message.WhichOneof("parameters") is None:
        raise MessageError(f"the message names no algorithm: set one of {_SUPPORTED}")
    return message


def _refuse_private_algorithm(message: Any) -> None:
    if (name := message.WhichOneof("parameters")) and ALGORITHMS[name].spec is None:
        raise MessageError(f"`{name}` is not supported, since its update is not fully public: use one of {_SUPPORTED}")


def _refuse_unknown_fields(message: Any, path: str) -> None:
    unknown = UnknownFieldSet(message)
    numbers = sorted({unknown[index].field_number for index in range(len(unknown))})
    for field in message.DESCRIPTOR.fields:
        if field.number in numbers:
            raise MessageError(f"{path}.{field.name} has a value that its type does not allow")
    if numbers:
        raise MessageError(f"{path} has unknown fields, numbered {', '.join(map(str, numbers))}")
    for field, value in message.ListFields():
        if field.message_type is not None:
            _refuse_unknown_fields(value, f"{path}.{field.name}")


@functools.cache
def _message_class() -> Any:
    """Describes the proto here, in a pool of its own, so that it needs no protoc and cannot clash with TensorFlow.

    It is declared as proto2, which has the same encodings, and tells a field that is set to zero from an unset one.
    """
    wrappers = wrappers_pb2.DESCRIPTOR
    file = descriptor_pb2.FileDescriptorProto(
        name="optimization_parameters.proto", package=_PACKAGE, syntax="proto2", dependency=[wrappers.name]
    )
    messages = {name: _describe(file, name, fields) for name, fields in _MESSAGES.items()}
    for owner, names in ((file, STATUSES), (messages["HotIdReplicationConfiguration"], (*STATUSES, "MIGRATION_ONLY"))):
        status = owner.enum_type.add(name="Status")
        for number, name in enumerate(names):
            status.value.add(name=name, number=number)

    messages["LearningRate"].oneof_decl.add(name="learning_rate")
    for field in messages["LearningRate"].field:
        field.oneof_index = 0
    top = messages["OptimizationParameters"]
    top.oneof_decl.add(name="parameters")
    for name, algorithm in ALGORITHMS.items():
        parameters = _describe(file, f"{name.title().replace('_', '')}Parameters", algorithm.fields)
        top.field.add(name=name, number=algorithm.number, type_name=parameters.name, oneof_index=0)

    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.OptimizationParameters"))


def _describe(file: descriptor_pb2.FileDescriptorProto, name: str, fields: str) -> descriptor_pb2.DescriptorProto:
    message, number = file.message_type.add(name=name), 0
    for field in fields.split():
        declaration, _, given = field.partition("=")
        field_name, _, kind = declaration.partition(":")
        number = int(given or number + 1)
        if kind in ("", "bool", "int32"):
            message.field.add(name=field_name, number=number, type=_Field.Type.Value(f"TYPE_{kind or 'float'}".upper()))
        else:
            message.field.add(name=field_name, number=number, type_name=kind)
    return message
