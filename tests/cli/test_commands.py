import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen import plot, schedules
from optgen.cli.options import parse_value
from optgen.language.resolve import load_spec
from optgen.optimizer import Optimizer


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("-inf", -np.inf),
        ("true", True),
        ("None", None),
        ("0.9,.95", (0.9, 0.95)),
        ("(none, -1)", (None, -1)),
        ('["bias", norm]', ("bias", "norm")),
        ("int8", "int8"),
        (r"layer\.[0-9]+", r"layer\.[0-9]+"),
        ("os.getpid()", "os.getpid()"),
        ("", ""),
        ("cosine(1, 10, num_warmup_steps=2)", schedules.cosine(1, 10, 2)),
    ],
)
def test_values(text, value):
    assert repr(parse_value(text)) == repr(value)


def test_help_loads_neither_the_compiler_nor_a_framework():
    script = "import sys, optgen.cli; print({'numpy', 'lark', 'rich', 'jinja2', 'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_list(cli):
    assert set(optgen.catalogue()) <= {line.partition(" ")[0] for line in cli("list").splitlines()}
    assert re.search(r"^Layer-wise\n.*\n(\w+ .*\n)*lamb ", cli("list"), re.MULTILINE)
    output = cli("list", "adamw")
    assert re.search(r"betas +hyper +\(0.9, 0.999\) +\[0, 1\) +decay rates", output)
    assert "max_grad_norm" in output


def test_list_prints_markup_as_text(cli):
    Path("rule.opt").write_text("optimizer rule:\n  hyper lr  # [bold]x[i][/oops] :smile:\n  param -= lr * grad\n")
    assert re.search(r"required +\[bold]x\[i]\[/oops] :smile:", cli("list", "rule.opt"))


def test_a_failed_check_prints_a_command_that_replays_it(cli, monkeypatch):
    arguments = ("check", "tpu_sgd", "--backend", "numpy", "--examples", "3")
    step = Optimizer.step
    with monkeypatch.context() as planted:
        planted.setattr(Optimizer, "step", lambda *given, **named: [step(*given, **named) for _ in range(2)][1])
        command = re.search(r"optgen (check .*)", cli(*arguments, status=1))[1]
        assert "failed" in cli(*shlex.split(command), status=1)
    assert "passed" in cli(*shlex.split(command))
    assert "tpu_sgd on numpy: passed: 3 cases" in cli(*arguments)
    assert "--replay alone" in cli(*shlex.split(command), "--seed", "1", status=1)


def test_check_faults(cli):
    assert "`lr` is a schedule" in cli("check", "sgd", "--set", "lr=cosine(1, 10)", status=1)
    case = '{"backend": "numpy", "tensors": [{}], "earlier_steps": "many"}'
    assert "not a case" in cli("check", "sgd", "--replay", case, status=1)


def test_import_tpu_prints_a_spec_that_compiles(cli):
    message = "learning_rate { dynamic {} } adagrad { initial_accumulator: 0.1 }"
    Path("clicks.pbtxt").write_text(message)
    Path("clicks.opt").write_text(cli("import-tpu", "clicks.pbtxt"))
    assert "generated/clicks" in cli("compile", "clicks.opt")
    assert cli("import-tpu", "-", "--name", "clicks", input=message) == Path("clicks.opt").read_text()
    assert "absent.pbtxt: No such file" in cli("import-tpu", "absent.pbtxt", status=1)
    assert "adagrod" in cli("import-tpu", "-", input="adagrod {}", status=1)


@pytest.mark.parametrize("landscape", plot.LANDSCAPES.values(), ids=plot.LANDSCAPES)
def test_a_path_ends_at_a_marked_minimum(landscape):
    path = plot.path_of(load_spec("sgd"), landscape, {"lr": 1e-3, "momentum": 0.95}, 1000)
    assert np.linalg.norm(np.array(landscape.minima) - path[-1], axis=1).min() < 0.1


def test_a_diverging_path_is_cut_and_labelled():
    figure = plot.draw_paths([load_spec("sgd")], ["rosenbrock"], {"lr": 1.0}, 50)
    assert [text.get_text() for text in figure.axes[1].get_legend().get_texts()] == ["sgd, diverged"]


def test_plots_are_written(cli):
    cli("plot", "sgd", "muon", "--function", "beale", "--steps", "5", "--set", "dampening=0.5")
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    cli("plot", "--schedule", "linear(0, 1, 10)", "--schedule", "linear(1, 0, 1e20)", "-o", "new/rate.svg")
    assert "linear(0, 1, 10)" in Path("new/rate.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either specs"),
        (["sgd", "-o", "plot.gif"], ".png or .svg"),
        (["sgd", "--set", "momentun=0.9"], "did you mean `momentum`"),
        (["--schedule", "0.1"], "not a schedule"),
        (["--schedule", "sine(1)"], "there are cosine"),
        (["--schedule", "cosine(1)"], "num_train_steps"),
    ],
)
def test_plot_faults(cli, arguments, message):
    assert message in cli("plot", *arguments, status=1)
    assert not list(Path().iterdir())
