import struct

import numpy as np
import pytest

import optgen
from optgen.language.resolve import spec_from_text
from optgen.lowering.defaults import resolve_settings
from optgen.optimizer import optimizer_class
from optgen.tpu import import_tpu
from tests.support import conformance

RATE = "learning_rate { constant: 0.25 } "
DISABLED = "gradient_accumulation_status: DISABLED "
ALGORITHM_FIELDS = {
    "tpu_sgd": "stochastic_gradient_descent",
    "tpu_rmsprop": "rms_prop",
    "tpu_centered_rmsprop": "centered_rms_prop",
}
OUTER_FIELDS = ("use_gradient_accumulation", "weight_decay_factor", "clipping_limits", "gradient_clipping_limits")

# Each algorithm's number and its fields' numbers, from optimization_parameters.proto.
NUMBERS = {
    "adagrad": (3, {"initial_accumulator": 1}),
    "stochastic_gradient_descent": (4, {}),
    "ftrl": (
        5,
        {"l1": 1, "l2": 2, "lr_power": 3, "initial_accum": 4, "initial_linear": 5}
        | {"multiply_linear_by_lr": 6, "beta": 7},
    ),
    "adam": (
        6,
        {"beta1": 3, "beta2": 4, "epsilon": 5, "initial_m": 6, "initial_v": 7}
        | {"use_non_lazy_adam": 8, "use_sum_inside_sqrt": 10},
    ),
    "momentum": (8, {"momentum": 1, "use_nesterov": 2, "initial_accum": 3}),
    "rms_prop": (9, {"rho": 1, "momentum": 2, "epsilon": 3, "initial_ms": 4, "initial_mom": 5}),
    "centered_rms_prop": (
        10,
        {"rho": 1, "momentum": 2, "epsilon": 3, "initial_ms": 4, "initial_mom": 5, "initial_mg": 6},
    ),
    "mdl_adagrad_light": (
        11,
        {"l2": 1, "lr_power": 2, "min_servable_mdl_benefit": 3, "mdl_mix_in_margin": 4, "mdl_benefit_rampup_coeff": 5}
        | {"mdl_hard_limit": 10, "hard_limit_min_benefit": 11}
        | {"initial_accumulator": 13, "initial_weight": 14, "initial_benefit": 15},
    ),
    "adadelta": (12, {"rho": 1, "epsilon": 2, "initial_accumulator": 3, "initial_update": 4}),
    "proximal_adagrad": (14, {"l1": 1, "l2": 2, "initial_accumulator": 3}),
    "adagrad_momentum": (26, {"momentum": 1, "use_nesterov": 2, "exponent": 3, "beta2": 4, "epsilon": 5}),
    "lion": (29, {"beta1": 1, "beta2": 2, "use_non_lazy_lion": 3}),
}
PRIVATE = {"bounded_adagrad": 19, "online_yogi": 20, "proximal_yogi": 21, "frequency_estimator": 23}
PRIVATE |= {"user_defined_program": 24, "assign": 25, "frequency_aware_adagrad": 30}


def imported(message, name="table"):
    data = message if isinstance(message, bytes) else message.encode()
    return optimizer_class(spec_from_text(import_tpu(data, name)))


def settings_of(message):
    return resolve_settings(imported(message).spec, {})


def as_text(name, value):
    if isinstance(value, dict):
        return f"{name} {{ {' '.join(as_text(*item) for item in value.items())} }}"
    return f"{name}: {str(value).lower()}"


def as_binary(number, value):
    """One field on the wire: a bool or small integer, a float, or a message of under 128 bytes."""
    if isinstance(value, int):
        wire_type, payload = 0, bytes([value])
    elif isinstance(value, float):
        wire_type, payload = 5, struct.pack("<f", value)
    else:
        wire_type, payload = 2, bytes([len(value)]) + value
    tag = number << 3 | wire_type
    return bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7]) + payload


BINARY_RATE = as_binary(13, as_binary(1, 0.25))


@pytest.mark.parametrize("name", [name for name in conformance.NAMES if name.startswith("tpu_")])
def test_a_vectors_settings_as_a_message_reproduce_it(name):
    vector = conformance.read(name)
    inner = dict(vector["settings"])
    outer = {field: inner.pop(field) for field in OUTER_FIELDS if field in inner}
    for field in ("clipping_limits", "gradient_clipping_limits"):
        if field in outer:
            outer[field] = {side: {"value": limit} for side, limit in outer[field].items()}
    outer.setdefault("use_gradient_accumulation", True)
    outer["learning_rate"] = {"constant": inner.pop("lr")}
    outer[ALGORITHM_FIELDS.get(vector["spec"], vector["spec"].removeprefix("tpu_"))] = inner
    conformance.replay(vector, "numpy", imported("\n".join(as_text(*item) for item in outer.items())))


@pytest.mark.parametrize("algorithm", NUMBERS)
def test_binary_fields_reach_their_settings(algorithm):
    number, fields = NUMBERS[algorithm]
    values = {
        field: field.startswith(("use_", "hard_", "multiply_")) or (-0.5 if field == "lr_power" else position / 32)
        for field, position in fields.items()
    }
    parameters = b"".join(as_binary(fields[field], value) for field, value in values.items())
    settings = settings_of(BINARY_RATE + as_binary(15, True) + as_binary(number, parameters))
    assert {field: settings[field] for field in ("lr", *values)} == {"lr": 0.25, **values}


def test_binary_step_options():
    lower, upper = as_binary(1, as_binary(1, -np.inf)), as_binary(2, as_binary(1, 1e-7))
    at_zero = as_binary(1, b"")  # a limit of 0 is an empty FloatValue, which is not the same as no limit
    message = as_binary(2, at_zero) + as_binary(7, lower + upper) + as_binary(15, True) + as_binary(16, 0.1)
    settings = settings_of(BINARY_RATE + as_binary(4, b"") + message)
    assert [settings[field] for field in OUTER_FIELDS] == [True, 0.1, (0, None), (-np.inf, 1e-7)]


def test_unset_fields_are_the_protos_zeros():
    settings = settings_of(RATE + "adam {}")
    zeros = ("beta1", "beta2", "epsilon", "use_sum_inside_sqrt", "initial_m", "initial_v")
    assert [settings[field] for field in zeros] == [0] * len(zeros)
    assert (settings["lazy"], settings["clipping_limits"], settings["weight_decay_factor"]) == (True, None, None)


@pytest.mark.parametrize(
    ("message", "accumulates", "first_sum"),
    [
        (RATE + "adagrad {}", True, 0.1),
        (RATE + "proximal_adagrad {} gradient_accumulation_status: UNSPECIFIED", True, 0.1),
        (RATE + "mdl_adagrad_light {} gradient_accumulation_status: DISABLED", False, 0.1),
        (BINARY_RATE + as_binary(5, b"") + as_binary(17, 2), False, 0.1),
        (RATE + "adagrad { initial_accumulator: 0.5 }", False, 0.5),
        (RATE + "adagrad { initial_accumulator: 0 }", False, 0),
        (RATE + "adagrad {} use_gradient_accumulation: false", False, 0),
        (RATE + "ftrl { initial_linear: 1 }", False, 0),
        (BINARY_RATE + as_binary(3, b"") + as_binary(15, True), True, 0),
        (RATE + "adagrad { initial_accumulator: 0.5 } gradient_accumulation_status: ENABLED", True, 0.5),
    ],
)
def test_a_retired_field_gives_the_older_meaning(message, accumulates, first_sum):
    settings = settings_of(message)
    assert settings["use_gradient_accumulation"] is accumulates
    assert settings.get("initial_accumulator", settings.get("initial_accum")) == first_sum


def test_what_concerns_the_hardware_alone_changes_nothing():
    text = """
        hot_id_replication_configuration { status: MIGRATION_ONLY } low_dimensional_packing_status: ENABLED
        simulated_quantization { enabled: false num_buckets: 16 clipping_limits { upper { value: 1 } } }
        learning_rate { dynamic { tag: 3 } } ftrl { allow_zero_accumulator: true }
    """
    binary = as_binary(18, as_binary(1, 3)) + as_binary(28, 1) + as_binary(27, as_binary(3, 16))
    binary += as_binary(13, as_binary(2, as_binary(1, 3))) + as_binary(5, as_binary(8, True))
    plain = import_tpu(b"learning_rate { dynamic {} } ftrl {}", "table")
    assert import_tpu(text.encode(), "table") == import_tpu(binary, "table") == plain


@pytest.mark.parametrize("algorithm", [name for name in NUMBERS if name != "mdl_adagrad_light"])
def test_decay_that_is_multiplied_by_the_rate_follows_it(algorithm):
    number, fields = NUMBERS[algorithm]
    values = (as_binary(at, 0.5) for field, at in fields.items() if field in ("epsilon", "exponent"))
    message = as_binary(13, as_binary(2, b"")) + as_binary(number, b"".join(values))
    by_rate, by_hand = (
        imported(message + more)([np.ones((3, 2))], lr=1, backend="numpy")
        for more in (as_binary(16, 2.0) + as_binary(22, True), b"")
    )
    for lr, ids in ((0.25, [0, 0]), (0.125, [0, 1])):
        grads = [optgen.Rows(np.array(ids), np.ones((2, 2)))]
        by_rate.step(grads, lr=lr)
        by_hand.step(grads, lr=lr, weight_decay_factor=2 * lr)
    np.testing.assert_array_equal(by_rate.params, by_hand.params)
    assert by_rate.params[0][2].tolist() == [1, 1]


def test_ftrl_with_the_rate_in_its_linear_term_gathers_gradients_at_a_rate_of_zero():
    opt = optgen.load("tpu_ftrl")([np.ones(1)], lr=0, multiply_linear_by_lr=True, initial_accum=9, backend="numpy")
    opt.step([np.full(1, 4.0)])
    assert [opt.state[0]["accumulators"], opt.state[0]["linears"], opt.params[0]] == [25, -2, 0.4]


def test_lion_is_lazy_unless_the_message_says_otherwise():
    for flag, expected in (("false", -0.25), ("true", -0.5)):
        opt = imported(f"{RATE} lion {{ beta1: 0.5 use_non_lazy_lion: {flag} }}")([np.zeros((2, 1))], backend="numpy")
        for row in (0, 1):
            opt.step([optgen.Rows(np.array([row]), np.ones((1, 1)))])
        assert opt.params[0][0] == expected


@pytest.mark.parametrize("algorithm", PRIVATE)
def test_a_private_algorithm_is_refused_by_name(algorithm):
    text = f'{RATE} {algorithm} {{ l1: 1 program {{ name: "update" }} }}'
    for message in (text, BINARY_RATE + as_binary(PRIVATE[algorithm], as_binary(1, 1.0))):
        with pytest.raises(optgen.Error, match=f"`{algorithm}` is not supported"):
            imported(message)


def test_a_dynamic_rate_must_be_given():
    Optimizer = imported("learning_rate { dynamic {} } stochastic_gradient_descent {}")
    with pytest.raises(optgen.UsageError, match="needs a value for `lr`"):
        Optimizer([np.zeros(1)], backend="numpy")
    opt = Optimizer([np.zeros(1)], lr=lambda count: count + 1, backend="numpy")
    opt.step([np.ones(1)])
    opt.step([np.ones(1)], lr=0.5)
    assert opt.params[0] == -1.5


def test_the_spec_reads_as_the_message_was_written():
    text = import_tpu(f"\ufeff# café\n{RATE} weight_decay_factor: 1e-3 ftrl {{ l1: 0.1 l2: 2 }}".encode(), "ads")
    for line in ("optimizer ads:", "hyper l1 = 0.1 in", "hyper l2 = 2 in", "default weight_decay_factor = 0.001\n"):
        assert line in text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_comment_ends_with_its_line(newline):
    assert settings_of(f"{RATE} adam {{}} # note{newline}weight_decay_factor: 0.5")["weight_decay_factor"] == 0.5


@pytest.mark.parametrize(
    ("wanted", "name"), [("user-table.v2", "user_table_v2"), ("7", "x7"), ("if", "tpu_if"), ("a:\n  skip", "a_skip")]
)
def test_any_file_name_becomes_a_name(wanted, name):
    assert imported(RATE + "adagrad {}", wanted).spec.name == name


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("", "names no algorithm"),
        ("adagrad {}", "`learning_rate` must be"),
        (RATE + "adam { beta3: 1 }", 'no field named "beta3"'),
        (RATE + "yogi {}", 'no field named "yogi"'),
        (RATE + "adam {} ftrl {}", '"ftrl" is specified along with field "adam"'),
        (RATE + "adam {", "cannot read the message as text"),
        (RATE + "adam { beta1: 1.5 }", "`beta1` must be in"),
        (RATE + "ftrl { initial_linear: nan }", "`initial_linear` is NaN"),
        ("learning_rate { constant: -1 } adam {}", "`lr` must be in"),
        (RATE + "adam {} weight_decay_factor: 2", "`weight_decay_factor` must be in"),
        (RATE + "adam { use_non_lazy_adam: true initial_m: 0 }", "`use_non_lazy_adam` needs gradient accumulation"),
        (RATE + DISABLED + "lion { use_non_lazy_lion: true }", "`use_non_lazy_lion` needs"),
        (RATE + DISABLED + "adam {} use_gradient_accumulation: true", "contradicts"),
        (RATE + "adam {} gradient_accumulation_status: 7", "no value with number 7"),
        (BINARY_RATE + as_binary(4, b"") + as_binary(17, 7), "gradient_accumulation_status has a value"),
        (RATE + "adam {} simulated_quantization { enabled: true }", "`simulated_quantization` acts in the forward"),
        (RATE + "adagrad_momentum {}", "`exponent` must be in"),
        (
            RATE + "adam {} weight_decay_factor: -1 multiply_weight_decay_factor_by_learning_rate: true",
            "`weight_decay_factor` must be in",
        ),
        pytest.param("a { " * 5000, "nested too deeply", id="nested"),
        (RATE + DISABLED + "adam {} gradient_clipping_limits { upper {} }", "`gradient_clipping_limits` needs"),
        (RATE + "adam {} clipping_limits { lower { value: 1 } upper {} }", "in `clipping_limits`, the lower"),
        (RATE + "mdl_adagrad_light {} weight_decay_factor: 0.1", "does not work with `mdl_adagrad_light`"),
        (RATE + "mdl_adagrad_light { max_event_benefit: 1 }", "max_event_benefit has no public meaning"),
        (BINARY_RATE + as_binary(4, b"") + as_binary(31, True), "OptimizationParameters has unknown .* 31"),
        (BINARY_RATE + as_binary(6, as_binary(9, True)), r"OptimizationParameters\.adam has unknown .* 9"),
        (BINARY_RATE[:-1], "not a whole binary"),
        (b"\xff\xfe", "cannot read the message as text"),
    ],
)
def test_faults_are_named(message, fault):
    with pytest.raises(optgen.Error, match=fault):
        imported(message)
