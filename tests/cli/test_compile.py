import errno
import functools
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from optgen import export, output
from optgen.emit.support_folder import folder_name
from optgen.language.resolve import load_spec

USUAL = {"__init__.py", "reference.py", "xla.py", "kernel.cu", "cpu.cpp"}
C_API = {"host.hpp", "CMakeLists.txt"}  # and a header named after the package


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def module(path):
    return runpy.run_path(str(path))


def optimizer_of(name):
    return module(f"generated/{name}/__init__.py")["__getattr__"]("Optimizer")


def write_spec(body, name="rule", file="rule.opt"):
    Path(file).write_text(f"optimizer {name}:\n" + "".join(f"    {line}\n" for line in body), encoding="utf-8")


def test_settings_reach_the_class_and_every_export(cli):
    cli("compile", "adamw", "--set", "amsgrad=true", "--set", "lr=0.1", "--set", "weight_decay=0.5")
    files = contents("generated/adamw")
    assert set(files) == {*USUAL, *C_API, "adamw.h"}
    assert all(b"max_exp_avg_sq" in text for name, text in files.items() if name != "CMakeLists.txt")
    ones = {"w": np.ones(3, np.float32)}
    reference = module("generated/adamw/reference.py")
    stepped, _ = reference["step"](ones, ones, reference["init"](ones))
    opt = optimizer_of("adamw")({"w": np.ones(3, np.float32)}, backend="numpy")
    opt.step(ones)
    np.testing.assert_allclose([stepped["w"], opt.params["w"]], 0.85, rtol=1e-6)
    assert "max_exp_avg_sq" in opt.state["w"]


def test_dtype_picks_the_variant(cli):
    cli("compile", "sgd", "--dtype", "bfloat16", "--backend", "cuda")
    assert set(contents("generated/sgd")) == {"__init__.py", "kernel.cu", *C_API, "sgd.h"}
    assert "Array<bfloat16> param_array" in Path("generated/sgd/kernel.cu").read_text()


def test_stablehlo_is_added_and_old_exports_go(cli):
    cli("compile", "sgd", "--backend", "stablehlo")
    assert set(contents("generated/sgd")) == {*USUAL, *C_API, "sgd.h", "step.mlir"}
    Path("generated/sgd/xla.py").write_text("mine")
    cli("compile", "sgd", "--backend", "cpu")
    assert set(contents("generated/sgd")) == {"__init__.py", "cpu.cpp", "xla.py", *C_API, "sgd.h"}


def test_a_copy_of_an_export_stays(cli):
    cli("compile", "sgd", "--backend", "numpy")
    kept = Path("generated/sgd/reference.py").rename("generated/sgd/without_momentum.py")
    cli("compile", "sgd", "--backend", "numpy", "--set", "momentum=0.9")
    assert kept.exists()


def test_the_stablehlo_module_takes_a_models_shapes_and_carries_the_defaults(cli):
    cli("compile", "adamw", "--backend", "stablehlo", "--shape", "w=4x3", "--shape", "b=n", "--set", "lr=0.5")
    text = Path("generated/adamw/step.mlir").read_text()
    for line in ["grads/w: float32[4,3]", "hypers/lr: float64[], by default 0.5", "tensors/b/exp_avg: float32[n], at"]:
        assert f"//   {line}" in text


def test_output_is_the_same_in_any_process_and_from_any_folder(cli):
    Path("a folder").mkdir()
    Path("a folder/adafactor.opt").write_text(load_spec("adafactor").source.text)
    cli("compile", "adafactor", "--set", "max_grad_norm=1", "--set", "lr=0.5")
    command = ["compile", Path("a folder/adafactor.opt").resolve(), "-o", "other", "--set", "lr=0.5"]
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-m", "optgen", *command, "--set", "max_grad_norm=1"], env=env, check=True)
    assert contents("other/adafactor") == contents("generated/adafactor")


@pytest.mark.parametrize("edit", [lambda text: b"mine\n", lambda text: b"\xff" + text, lambda text: text + b"x", None])
def test_other_files_are_never_overwritten(cli, edit):
    cli("compile", "sgd")
    path = Path("generated/sgd/cpu.cpp")
    if edit is None:  # a link, even to a file that optgen wrote
        path.symlink_to(path.rename("elsewhere.cpp").resolve())
    else:
        path.write_bytes(edit(path.read_bytes()))
    before = contents("generated/sgd")
    assert "cpu.cpp was not written by optgen" in cli("compile", "adamw", "sgd", "--set", "lr=0.5", status=1)
    assert contents("generated/sgd") == before
    assert not Path("generated/adamw").exists()


def test_its_own_files_are_replaced_even_with_other_line_endings(cli):
    cli("compile", "sgd")
    path = Path("generated/sgd/__init__.py")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    cli("compile", "sgd", "--set", "lr=0.5")
    assert module(path)["PRESETS"] == {"lr": 0.5}


def test_a_kill_leaves_whole_files_and_the_next_run_finishes(cli):
    cli("compile", "sgd", "-o", "wanted", "--set", "momentum=0.9")
    cli("compile", "sgd")
    old, new = contents("generated/sgd"), contents("wanted/sgd")
    script = """
import os, pathlib, signal
from optgen.cli import main
write = pathlib.Path.write_bytes
def die_in_the_kernel(path, data):
    if b"KERNEL(" in data:
        write(path, data[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, data)
pathlib.Path.write_bytes = die_in_the_kernel
main(["compile", "sgd", "--set", "momentum=0.9"])
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    found = contents("generated/sgd")
    assert all(found[name] in (old[name], new[name]) for name in USUAL)
    cli("compile", "sgd", "--set", "momentum=0.9")
    assert new.items() <= contents("generated/sgd").items()


def test_a_full_disk_is_an_error_that_loses_nothing(cli, monkeypatch):
    cli("compile", "sgd")
    before = contents("generated/sgd")

    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in cli("compile", "sgd", "--set", "momentum=0.9", status=1)
    assert contents("generated/sgd") == before


def test_users_text_stays_text(cli):
    awkward = "'''' */ {{ 7 * 7 }} {% raw %} \\\\N{x} \\\\ é \u2028 ??/ # coding: rot13"
    Path("helper.opt").write_text(f"def twice(x):\n    return 2 * x  # {awkward}'", encoding="utf-8")
    body = [f'"""{awkward}"""', 'option tag = ""', f'require ndim > 0, "{awkward}"', "param -= twice(grad)"]
    write_spec(body, name="β", file="it's {{ a }}.opt")
    path = Path("it's {{ a }}.opt")
    path.write_text("from helper import twice\n" + path.read_text(encoding="utf-8"), encoding="utf-8")
    tag = "'''\n#error */\\"
    cli("compile", path, "--set", f"tag={tag!r}")
    original = load_spec(path)
    Path("helper.opt").unlink()

    compiled = optimizer_of("beta")
    assert compiled.spec.source.text == original.source.text
    assert compiled.spec.libraries["helper"].text == original.libraries["helper"].text
    assert (compiled.__doc__, compiled.presets) == (original.docstring, {"tag": tag})
    assert module("generated/beta/reference.py")["OPTIONS"]["tag"] == tag
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", "generated/beta/cpu.cpp"], check=True)


def test_the_python_exports_need_no_optgen(cli):
    cli("compile", "adafactor", "--set", "max_grad_norm=1")
    script = """if True:
        import sys
        sys.modules["optgen"] = None
        import numpy, generated.adafactor.reference as reference
        assert not {"ml_dtypes", "jax"} & set(sys.modules)
        import generated.adafactor.xla as xla
        ones = [numpy.ones((2, 2), "f4")]
        (ours,), (theirs,) = (each.step(ones, ones, each.init(ones))[0] for each in (reference, xla))
        assert numpy.allclose(ours, theirs) and ours[0, 0] < 1
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_a_target_cannot_do_is_left_out_with_the_reason(cli):
    assert "There is no kernel.cu or cpu.cpp: the rule takes matrix products" in cli("compile", "muon")
    assert set(contents("generated/muon")) == {"__init__.py", "reference.py", "xla.py"}
    assert "There is no kernel.cu" in module("generated/muon/__init__.py")["__doc__"]


def test_a_setting_for_sparse_gradients_gives_a_sparse_export(cli):
    cli("compile", "adam", "--set", "lazy=true", "--set", "weight_decay=1", "--backend", "numpy")
    param, _ = module("generated/adam/reference.py")["update"](np.ones((2, 1), "f4"), ([1], [[1.0]]), {})
    assert param[0] == 1 > param[1]


def test_support_code_stays_while_a_package_needs_it(cli, monkeypatch):
    def supports():
        return {path.name for path in Path("generated").glob("_optgen_*")}

    with monkeypatch.context() as earlier:
        for user in (export, output):
            earlier.setattr(user, "folder_name", lambda: "_optgen_earlier")
        cli("compile", "sgd", "lion")
    cli("compile", "sgd")
    assert supports() == {"_optgen_earlier", folder_name()}
    cli("compile", "lion")
    assert supports() == {folder_name()}


def test_a_keyword_names_an_importable_package(cli):
    write_spec(["param -= grad"], name="global")
    cli("compile", "rule.opt")
    assert set(contents("generated/global_")) == {*USUAL, *C_API, "global_.h"}


def test_required_hypers_and_inputs_stay_arguments(cli):
    write_spec(["hyper lr", "input curvature", "param -= lr * grad / curvature"])
    cli("compile", "rule.opt")
    reference, ones = module("generated/rule/reference.py"), [np.ones(2, np.float32)]
    state = reference["init"](ones, lr=0.5)
    stepped, _ = reference["step"](ones, ones, state, lr=0.5, curvature=[2 * ones[0]])
    assert stepped[0].tolist() == [0.75, 0.75]
    with pytest.raises(TypeError, match="lr"):
        optimizer_of("rule")(ones)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adamw", "--set", "amsgard=true"], "did you mean `amsgrad`"),
        (["adamw", "--set", "lr=-1"], "must be in [0, inf)"),
        (["adamw", "--set", "lr"], "NAME=VALUE"),
        (["adamw", "--set", f"lr={10**400}"], "too large for a float"),
        (["sgd", "--set", "nesterov=true", "--backend", "numpy"], "nesterov needs a momentum"),
        (["adafactor", "--set", "clipping_limits=2,1"], "the lower limit is above"),
        (["muon_adamw", "--set", "adamw_names=embed,head.weight"], "a list or one string"),
        (["muon_adamw", "--set", "adamw_names=[head.weight]"], "a list or one string"),
        (["adamw", "--set", "lr=cosine(1, 10)"], "plain value"),
        (["adamw", "--set", "backend=gpu"], "serves every backend"),
        (["muon", "--backend", "numpy", "--backend", "cuda"], "muon cannot have a kernel.cu: the rule takes matrix"),
        (["muon_adamw", "--backend", "stablehlo", "--set", "adamw_names=head"], "as in --shape"),
        (["adamw", "--shape", "4x3"], "add --backend stablehlo"),
        (["adamw", "--backend", "stablehlo", "--shape", "w=-3,4"], "a shape is like"),
        (["adamw", "--backend", "stablehlo", "--shape", "table=rowsx8"], "table=rows,128, not `table=rowsx8`"),
        (["adamw", "--name", "../up"], "a package's name"),
        (["adamw", "adamv"], "did you mean `adam"),
        (["adamw", "broken.opt"], "broken.opt:2:14"),
        (["adamw", "twin.opt"], "both be written"),
        (["adamw", "-o", "twin.opt"], "twin.opt"),
    ],
)
def test_faults_are_named_and_nothing_is_written(cli, arguments, message):
    write_spec(["param -= gard"], file="broken.opt")
    write_spec(["param -= grad"], name="adamw", file="twin.opt")
    assert message in cli("compile", *arguments, status=1)
    assert not Path("generated").exists()


def test_a_setting_keeps_its_name_wherever_it_can(cli):
    hypers = ["β", "beta", "int", "int_", "lambda_", "I", "M_PI"]
    body = [f"hyper {name} = {10**power}" for power, name in enumerate(hypers)]
    write_spec([*body, f"param -= ({' + '.join(hypers)}) * grad"], name="adamé")
    cli("compile", "rule.opt", "--backend", "numpy", "--backend", "cpu")
    update = module("generated/adame/reference.py")["update"]
    assert update(np.zeros(1), np.ones(1), {}, beta=0, int_=0, lambda_=0)[0] == -1100101
    header = Path("generated/adame/adame.h").read_text(encoding="utf-8")
    fields = re.findall(r"double (\w+); /\* \S+ \*/", header)
    assert fields == ["beta_", "beta", "int__", "int_", "lambda_", "I_", "M_PI_"]
    program = '#include <complex.h>\n#include <math.h>\n#include "generated/adame/adame.h"\n'
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=program.encode(), check=True)


def test_prose_in_any_script_reaches_the_c_files_as_written(cli):
    write_spec(
        ['"""Nach Müller."""', "hyper lr = 1  # 学习率 \u202e \\", "state μ = 0", "μ += grad", "param -= lr * μ"]
    )
    cli("compile", "rule.opt", "--backend", "cpu")
    files = {name: text.decode() for name, text in contents("generated/rule").items()}
    assert "/* 1: 学习率 <U+202E> <U+005C> */" in files["rule.h"]
    assert "One of: μ, step." in files["rule.h"]  # These are the names that `rule_cpu_state` takes.
    assert "Nach Müller." in files["cpu.cpp"]
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", "generated/rule/cpu.cpp"], check=True)


def test_a_module_names_the_dtype_that_it_takes(cli):
    write_spec(["param -= grad + machine_eps"])
    cli("compile", "rule.opt", "--backend", "numpy")
    with pytest.raises(ValueError, match="takes float32, not float64: see compile's --dtype"):
        module("generated/rule/reference.py")["init"]([np.ones(2)])


@pytest.mark.parametrize(("name", "shape"), [("h", (3,)), ("h", (3, 2, 2)), ("r", (2, 2)), ("s", (1,))])
def test_an_input_of_another_shape_is_refused(cli, name, shape):
    inputs = ["input h", "input r per row", "input s per tensor"]
    write_spec([*inputs, "view (shape[0], -1)", "param -= h * r * s * grad"])
    cli("compile", "rule.opt", "--backend", "numpy")
    reference, ones = module("generated/rule/reference.py"), [np.ones((2, 2, 3))]
    step = functools.partial(reference["step"], ones, ones, reference["init"](ones), h=ones, r=[[[1], [1]]], s=[1])
    assert not step()[0][0].any()
    with pytest.raises(ValueError, match=f"`{name}` for parameter 0 must be an array of shape"):
        step(**{name: [np.ones(shape)]})
