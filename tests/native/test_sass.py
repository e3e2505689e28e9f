"""Holds the main kernels' machine code to a budget, on a consumer GPU (sm_89) and a data-center one (sm_90)."""

import functools
import re
from dataclasses import replace
from typing import NamedTuple

import pytest

from optgen.emit.native import sweeps
from optgen.emit.native.module import emit_cuda, without_spills
from optgen.runtime.toolchain import build_cuda
from tests.support.rules import native_step
from tests.support.sass import FLOAT64, LOCAL_MEMORY, count, hot_loop, kernels_of

STEPS = {
    "adamw": lambda: native_step("adamw", max_grad_norm=1),
    "adamw bfloat16": lambda: native_step("adamw", "bfloat16", max_grad_norm=1),
    "adamw int8": lambda: native_step("adamw", "bfloat16", state_dtype="int8"),
    "adafactor": lambda: native_step("adafactor"),
    "adafactor bfloat16": lambda: native_step("adafactor", "bfloat16"),
    "rowwise_adagrad": lambda: native_step("rowwise_adagrad"),
    "sparse_adam": lambda: native_step("sparse_adam", is_sparse=True, lazy=True),
}


class Budget(NamedTuple):
    step: str
    kernel: int
    registers: int
    elements: int  # that a thread takes in one round of the hot loop
    loads: int  # and stores, of 16 bytes in that round
    stores: int
    products: int  # at least so many, which tells the loop that computes from one that only skips
    instructions: tuple[float, float]  # an element, on sm_89 and on sm_90
    float64: float = 0  # operations an element


BUDGETS = {
    "a norm": Budget("adamw", 0, 64, 16, 4, 0, 16, (6, 6)),
    "adamw": Budget("adamw", 3, 64, 4, 4, 3, 0, (40, 40)),
    "a norm in bfloat16": Budget("adamw bfloat16", 0, 64, 32, 4, 0, 32, (4.5, 4.5)),
    "adamw in bfloat16": Budget("adamw bfloat16", 3, 64, 8, 4, 3, 0, (65, 65)),
    "adamw in int8": Budget("adamw int8", 1, 128, 8, 2, 1, 0, (77, 70)),
    "adafactor's sums": Budget("adafactor", 1, 80, 8, 4, 0, 24, (28, 28), 0.25),
    "adafactor's sums in bfloat16": Budget("adafactor bfloat16", 1, 128, 16, 4, 0, 48, (20, 20), 0.125),
    "a sum per row": Budget("rowwise_adagrad", 1, 64, 8, 4, 0, 8, (24, 24), 0.25),
    "sparse_adam": Budget("sparse_adam", 2, 64, 4, 4, 3, 0, (46, 46)),
}
every_architecture = pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])


@functools.cache
def source_of(step, has_layouts=False):
    return emit_cuda(replace(STEPS[step]().schedule, has_layouts=has_layouts))


@functools.cache
def compiled(step, architecture, has_layouts):
    """As it is emitted, with no second try after a spill."""
    return kernels_of(build_cuda(source_of(step, has_layouts), architecture))


def loop_of(budget, architecture, has_layouts=False):
    kernel = compiled(budget.step, architecture, has_layouts)[f"optgen_pass_{budget.kernel}"]
    work = {r"LDG\.E\.128": budget.loads, r"STG\.E\.128": budget.stores, "FFMA": budget.products}
    return kernel, hot_loop(kernel, work)


@every_architecture
@pytest.mark.parametrize("step", STEPS)
def test_no_kernel_spills(step, architecture):
    spills = {
        name: count(each.instructions, LOCAL_MEMORY) for name, each in compiled(step, architecture, False).items()
    }
    assert not any(spills.values()), spills


@every_architecture
@pytest.mark.parametrize("name", BUDGETS)
def test_hot_loops_keep_to_their_budget(name, architecture):
    budget = BUDGETS[name]
    kernel, loop = loop_of(budget, architecture)
    assert kernel.registers <= budget.registers
    assert len(loop) <= budget.instructions[architecture == "sm_90"] * budget.elements
    assert count(loop, FLOAT64) <= budget.float64 * budget.elements


@every_architecture
@pytest.mark.parametrize("name", BUDGETS)
def test_all_loads_come_before_the_arithmetic(name, architecture):
    _, loop = loop_of(BUDGETS[name], architecture)
    first = next(place for place, each in enumerate(loop) if re.match("FMUL|FFMA|FADD|PRMT", each.opcode))
    # A tile's loop reads a few words of the tensor's table later, to find where a row's sum goes.
    assert count(loop[first:], r"LDG\.E\.128" if BUDGETS[name].float64 else r"LDG?\.") == 0


@pytest.mark.parametrize("name", ["adamw", "adamw in bfloat16"])
def test_an_exported_kernel_which_also_takes_strided_arrays_has_no_spill_in_its_hot_loop(name):
    _, loop = loop_of(BUDGETS[name], "sm_90", has_layouts=True)
    assert count(loop, LOCAL_MEMORY) == 0


def test_a_kernel_that_spills_is_built_again_with_more_registers(monkeypatch):
    estimate = sweeps.occupancy
    monkeypatch.setattr(sweeps, "occupancy", lambda *given: estimate(*given)._replace(resident_blocks=3))
    cramped = STEPS["adamw int8"]().schedule
    revisions = (None, without_spills(cramped))
    first, second = (kernels_of(build_cuda(emit_cuda(cramped), "sm_90", revise)) for revise in revisions)
    assert count(first["optgen_pass_1"].instructions, LOCAL_MEMORY) > 0
    assert count(second["optgen_pass_1"].instructions, LOCAL_MEMORY) == 0


def test_8_bit_state_makes_only_its_own_tensors_arithmetic_approximate():
    exact, quick = native_step("adamw"), STEPS["adamw int8"]()
    both = replace(exact, members=[*exact.members, *quick.members])
    ptx = build_cuda(emit_cuda(both.schedule), "compute_90").decode()
    assert {"div.rn.f32", "sqrt.rn.f32", "rcp.approx.ftz.f32", "sqrt.approx.f32"} <= set(ptx.split())
