"""The emitted source of the hardest rules, kept so that a change to the compiler shows as a diff."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from optgen.emit.native.module import Export, emit_cuda
from optgen.emit.python_module import emit_module
from optgen.language.resolve import load_spec
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.tensors import typical_tensor


class Case(NamedTuple):
    spec: str
    settings: Mapping[str, Any] = {}
    dtype: str = "float32"
    is_sparse: bool = False


CASES = {
    "lamb_clipped_bfloat16": Case("lamb", {"max_grad_norm": 1.0}, "bfloat16"),
    "adafactor": Case("adafactor"),
    "muon": Case("muon", {"stacked": False, "matmul_dtype": "bfloat16"}),
    "sparse_adam_int8": Case("sparse_adam", {"state_dtype": "int8"}, is_sparse=True),
    "prodigy": Case("prodigy"),
}


def pinned_files(name: str) -> dict[str, str]:
    """Returns a case's JAX module and CUDA source by file name, without the headers that all rules share."""
    case = CASES[name]
    spec = load_spec(case.spec)
    settings = settings_of(spec, resolve_settings(spec, case.settings))
    step = plan(spec, [settings], [typical_tensor(case.dtype, is_sparse=case.is_sparse)], "cuda")
    return {
        f"{name}.cuda.txt": emit_cuda(step.schedule, export=Export(name, "support")),
        f"{name}.jax.txt": emit_module(replace(step, target="xla").unit, "jax"),
    }
