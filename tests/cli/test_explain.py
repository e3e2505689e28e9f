import re
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen.explain import explain
from optgen.language.resolve import load_spec
from optgen.lowering.defaults import resolve_settings
from tests.support.staged_rules import DRIFTING


@pytest.mark.parametrize(
    ("arguments", "passes", "moved", "floor"),
    [
        (["adamw"], "1 pass", 28, 28),
        (["adamw", "--dtype", "bfloat16"], "1 pass", 14, 14),
        (["adamw", "--set", "max_grad_norm=1"], "2 passes", 32, 28),
        (["lamb"], "2 passes", 40, 28),
    ],
)
def test_passes_and_bytes(cli, arguments, passes, moved, floor):
    output = cli("explain", *arguments)
    assert f"{passes} over the elements" in output
    assert re.search(rf"^{moved} bytes per element; the floor.* is {floor}\.$", output, re.MULTILINE)


def test_states_show_their_kind_initial_value_and_format(cli):
    output = cli("explain", "adamw", "--set", "state_dtype=int8", "--dtype", "bfloat16", "--shape", "100x320")
    assert re.search(r"exp_avg_sq +saved +element +0 +uint8 +32 kB +it reaches a divisor", output)
    assert re.search(r"exp_avg\.scale +hidden +block of 32 ", output)
    assert "2.125 bytes per parameter; 6.125 with the weight" in output
    assert re.search(r"momenta +saved +element +initial_accum ", cli("explain", "tpu_momentum"))


@pytest.mark.parametrize("name", ["adafactor", "sophia", "rprop"])
@pytest.mark.parametrize("settings", [{}, {"state_dtype": "int8", "master_weights": True}])
def test_states_are_those_that_the_runtime_allocates(name, settings):
    spec = load_spec(name)
    states = explain(spec, resolve_settings(spec, settings), "float16", (6, 64), "w")[0].states
    opt = optgen.load(name)({"w": np.ones((6, 64), np.float16)}, backend="numpy", **settings)
    allocated = {key: (array.dtype.name, array.nbytes) for key, array in opt.state["w"].items()}
    assert {state.name: (state.format, state.size) for state in states} == allocated


def test_every_variant_is_shown_unless_a_tensor_is_named(cli):
    assert {"row_var", "variance"} <= set(cli("explain", "adafactor").split())
    assert "row_var" not in cli("explain", "adafactor", "--shape", "7")
    arguments = ("explain", "muon_adamw", "--shape", "(8, 4)", "--set", "adamw_names=head")
    assert "matrix products" in cli(*arguments)
    assert "matrix products" not in cli(*arguments, "--name", "head.weight")


def test_no_variant_is_shown_that_no_tensor_can_have(cli):
    shown = cli("explain", "agc(sgd)")
    assert shown.count("float32, where") == 3 and "not not" not in shown


def test_kinds_of_step_operations_and_syncs(cli):
    Path("rule.opt").write_text("optimizer rule:" + DRIFTING)
    output = cli("explain", "rule.opt", "--shape", "1000x2000")
    assert re.search(r"Q +saved +\(rows, rows\) = 1000x1000 +eye +float32 +4 MB", output)
    ordinary, refresh = (part for part in output.split("\nOn ")[1:] if "step 1:" not in part)
    assert re.search(r"product +1000x1000 @ 1000x2000 +1 +4e\+09\n", ordinary) and "qr" not in ordinary
    assert refresh.startswith("steps 2, 4, 6, ... (1,000 of the first 2,000), where") and "qr" in refresh
    assert "The host waits for the GPU to read back whether" in output
    assert "waits" not in cli("explain", "muon", "--shape", "8x4")


def test_ir(cli):
    assert "store exp_avg: float32 per element" in cli("explain", "adamw", "--ir")


def test_a_rule_with_a_required_hyper_an_input_and_model_state(cli):
    body = (
        "hyper lr\ninput loss per model\nstate best = inf per model\nbest = min(best, loss)\nparam -= lr * best * grad"
    )
    Path("rule.opt").write_text("optimizer rule:\n  " + body.replace("\n", "\n  "))
    assert re.search(r"best +saved +model +inf ", cli("explain", "rule.opt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adamw", "--shape", "3x-1"], "whole numbers"),
        (["adamw", "--shape", str(10**400)], "whole numbers"),
        (["adamw", "--name", "bias"], "--shape"),
        (["adamw", "--set", "backend=xla"], "only the CPU and CUDA backends run in passes"),
        (["sgd", "--set", "nesterov=true"], "nesterov needs a momentum"),
        (["muon", "--shape", "5"], "matrices only"),
        (["adamw", "--set", "state_dtype=int4"], "must be one of"),
    ],
)
def test_faults(cli, arguments, message):
    assert message in cli("explain", *arguments, status=1)
