"""The emitted source of the hardest rules, kept so that a change to the compiler shows as a diff."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from optgen.emit.native.module import Export, emit_cuda
from optgen.emit.python_module import emit_module
from optgen.export import lower_variants, schedule_of
from optgen.ir.link import link
from optgen.ir.program import Access
from optgen.language.resolve import load_spec
from optgen.lowering.defaults import resolve_settings
from optgen.plan.specialize import Storage, optimize, specialize


class Case(NamedTuple):
    spec: str
    settings: Mapping[str, Any] = {}
    storage: Storage = Storage()
    access: Access = Access.DENSE


CASES = {
    "lamb_clipped_bfloat16": Case("lamb", {"max_grad_norm": 1.0}, Storage("bfloat16", "bfloat16")),
    "adafactor": Case("adafactor"),
    "muon": Case("muon", {"stacked": False}, Storage(matmul="bfloat16")),
    "sparse_adam_int8": Case("sparse_adam", storage=Storage(state="int8"), access=Access.LAZY),
    "prodigy": Case("prodigy"),
}


def pinned_files(name: str) -> dict[str, str]:
    """The JAX module and the CUDA source, without the headers that all rules share."""
    case = CASES[name]
    spec = load_spec(case.spec)
    variants = lower_variants(spec, resolve_settings(spec, case.settings), case.storage.param)
    programs = [specialize(lowered, case.storage, case.access).program for lowered in variants]
    return {
        f"{name}.cuda.txt": emit_cuda(schedule_of(programs), export=Export(name, "support")),
        f"{name}.jax.txt": emit_module(link(tuple(map(optimize, programs))), "jax"),
    }
