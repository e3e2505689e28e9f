"""The StableHLO export, compiled and run by IREE with nothing but what its header says."""

import importlib.util
import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen.emit.stablehlo import emit_stablehlo
from optgen.errors import ExportError
from optgen.language.resolve import load_spec
from tests.support.whole_array import draw, spec_of

needs_iree = pytest.mark.skipif(not importlib.util.find_spec("iree"), reason="needs IREE")
FLAGS = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
FLAGS += ["--iree-llvmcpu-target-cpu=generic", "--iree-input-demote-f64-to-f32=false"]
ENTRY = re.compile(r"^//   (\S+): (\w+)\[.*\](?:, at first (\S+))?", re.MULTILINE)
TYPES = {"float64": "f64", "float32": "f32", "bfloat16": "bf16"}


def tool(name, *arguments):
    subprocess.run([Path(sysconfig.get_path("scripts"), name), *map(str, arguments)], check=True)


class Module:
    """`values` has each argument's and result's flat array by its name."""

    def __init__(self, folder, text, params):
        self.folder, self.params = folder, params
        (folder / "step.mlir").write_text(text)
        tool("iree-compile", *FLAGS, folder / "step.mlir", "-o", folder / "step.vmfb")
        self.arguments, self.results = map(ENTRY.findall, text.split("// Results"))
        self.values = self.call("defaults", [], [each for each in self.arguments if each[0].startswith("hypers/")])
        self.values |= {f"tensors/{name}/param": param for name, param in params.items()}
        for name, dtype, first in self.arguments:
            self.values |= {name: np.full(self.shape_of(name, dtype), float(first), dtype)} if first else {}

    def shape_of(self, name, dtype):
        return () if dtype == "float64" else self.params[name.split("/")[1]].shape

    def call(self, function, arguments, results):
        flags = [f"--module={self.folder / 'step.vmfb'}", "--device=local-sync", f"--function={function}"]
        for index, (name, dtype, _) in enumerate(arguments):
            (path := self.folder / f"in{index}.bin").write_bytes(self.values[name].tobytes())
            flags.append(f"--input={'x'.join([*map(str, self.shape_of(name, dtype)), TYPES[dtype]])}=@{path}")
        paths = [self.folder / f"out{index}.bin" for index in range(len(results))]
        tool("iree-run-module", *flags, *(f"--output=@{path}" for path in paths))
        return {name: np.fromfile(path, dtype) for (name, dtype, _), path in zip(results, paths, strict=True)}

    def step(self, grads):
        self.values |= {f"grads/{name}": grad for name, grad in grads.items()}
        self.values |= self.call("main", self.arguments, self.results)


@needs_iree
def test_clipping_spans_a_model_whose_tensors_have_names(tmp_path):
    settings, shapes = {"lr": 0.1, "weight_decay_rate": 0.5, "max_grad_norm": 0.01}, [(4, 3), (5,)]
    settings |= {"exclude_from_weight_decay": ("bias",), "epsilon": 0.01}
    text = emit_stablehlo(load_spec("hf_adam_weight_decay"), settings, [("w", "4, 3"), ("bias", "n")])
    params = dict(zip(("w", "bias"), draw(shapes, 0), strict=True))
    module = Module(tmp_path, text, params)
    opt = optgen.load("hf_adam_weight_decay")({k: x.copy() for k, x in params.items()}, backend="numpy", **settings)
    for seed in (1, 2):
        grads = dict(zip(params, draw(shapes, seed), strict=True))
        module.step(grads)
        opt.step(grads)
    assert module.values["reports/grad_norm"][0] == pytest.approx(opt.grad_norm)
    for name in params:
        np.testing.assert_allclose(module.values[f"tensors/{name}/param"], opt.params[name].ravel(), rtol=1e-5)


@needs_iree
def test_bfloat16_of_any_shape_is_rounded_with_the_runtimes_noise(tmp_path):
    param, *grads = (draw([(7, 9)], seed)[0].astype("bfloat16") for seed in range(3))
    module = Module(tmp_path, emit_stablehlo(load_spec("adamw"), {"lr": 0.01}, dtype="bfloat16"), {"0": param})
    opt = optgen.load("adamw")([param.copy()], lr=0.01, backend="numpy")
    for grad in grads:
        module.step({"0": grad})
        opt.step([grad])
    np.testing.assert_array_equal(module.values["tensors/0/param"], opt.params[0].ravel())


@pytest.mark.parametrize(
    ("body", "settings", "reason"),
    [
        ("Q, _ = qr(grad @ transpose(grad))\nparam -= Q @ grad", {}, "decomposes"),
        ("P = normal(rows, min(columns, 2))\nparam -= P @ transpose(P) @ grad", {}, "computes the lengths"),
        ("P = normal(rows if rows < columns else columns, 2)\nparam -= grad * sum(P)", {}, "computes the lengths"),
        ("state m = 0\nm = lerp(m, grad, 0.1)\nparam -= m", {"state_dtype": "int8"}, "8-bit"),
    ],
)
def test_what_the_module_could_not_do_is_refused(body, settings, reason):
    with pytest.raises(ExportError, match=reason):
        emit_stablehlo(spec_of(body), settings)
