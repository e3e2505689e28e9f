from dataclasses import replace

import pytest

import optgen
from optgen.ir.cut import Sweep
from optgen.ir.link import link
from optgen.ir.node import ROW_AXIS, Level, apply, const, find, in_order, load
from optgen.ir.ops import OPS
from optgen.ir.printer import format_program
from optgen.ir.program import STEP
from optgen.ir.schedule import schedule
from optgen.ir.simplify import simplify
from optgen.ir.stages import AllReduce
from optgen.ir.verify import InvalidProgram, verify
from optgen.plan.specialize import Storage, localize, specialize
from tests.support.rules import lowered, native_step, spec_of


def element_ops(body):
    program = simplify(lowered(spec_of(body))[0].program)
    return [node.op for node in in_order(program.roots) if node.level == Level.ELEMENT and node.op in OPS]


def test_constants_fold_and_repeats_and_dead_code_go():
    assert element_ops("unused = exp(grad)\nparam = sqrt(grad) * (3 - 2) + sqrt(grad)") == ["sqrt", "add"]


def test_scalars_leave_the_element_level():
    assert element_ops("hyper b = 0.9\nparam -= 1 / (1 - b ** step) * grad") == ["mul", "sub"]


def test_rewrites_keep_nans_and_signed_zeros():
    assert element_ops("param = grad * 0") == ["mul"]
    assert element_ops("param = grad + 0") == ["add"]
    assert element_ops("param = grad - -0.0") == ["sub"]
    assert const(0.0) is not const(-0.0)


@pytest.mark.parametrize("name", optgen.catalogue())
def test_every_pass_keeps_the_invariants(name):
    for each in lowered(name, lr=0.1, max_grad_norm=1, skip_nonfinite=True, ema_decay=0.9):
        program = specialize(each, Storage("bfloat16", "float32", "int8", master_weights=True)).program
        for stage in (each.program, each.evaluation, program, simplify(program), localize(program, ROW_AXIS)):
            verify(stage)
        assert "store param: bfloat16" in format_program(program)


def test_the_verifier_refuses_a_value_finer_than_its_store():
    program = lowered("sgd")[0].program
    grad = next(load(operand) for operand in program.operands if operand.role == "grad")
    with pytest.raises(InvalidProgram, match="does not fit"):
        verify(replace(program, stores={STEP: apply("abs", grad)}))


@pytest.mark.parametrize(
    ("name", "settings", "passes", "moved"),
    [
        ("adamw", {}, 1, 28),
        ("adamw", {"max_grad_norm": 1}, 2, 32),
        ("adamw", {"max_grad_norm": 1, "skip_nonfinite": True, "grad_scale": 2}, 2, 32),
        ("lamb", {}, 2, 40),
        ("lamb", {"max_grad_norm": 1}, 3, 44),
        ("adafactor", {}, 3, 24),
        ("muon", {}, 3, 36),
    ],
)
def test_bytes_moved(name, settings, passes, moved):
    planned = native_step(name, **settings).schedule
    assert sum(isinstance(work, Sweep) for work in planned.work_of(0)) == passes
    assert planned.bytes_per_element(0) == moved


def test_a_reduction_waits_for_a_pass_that_reads_its_operand_anyway():
    body = "state m = 0\nu = m + grad / norm(grad)\nm = u\nparam -= norm(m) * norm(param * m) * norm(param) * u"
    sweeps = [work for work in native_step(spec_of(body)).schedule.work_of(0) if isinstance(work, Sweep)]
    assert [operand.name for operand in sweeps[0].loads().values()] == ["grad"]


def test_nothing_is_stored_before_the_step_is_decided():
    body = "state m = 0\nm += grad\nu = m / norm(m)\nif norm(u, per=model) > 9:\n    skip\nparam -= u"
    sweeps = [work for work in native_step(spec_of(body)).schedule.work_of(0) if isinstance(work, Sweep)]
    assert [len(sweep.stores) for sweep in sweeps] == [0, 0, 2]


@pytest.mark.parametrize(("dtype", "state_dtype"), [("bfloat16", None), ("float64", "float32")])
def test_narrow_state_is_never_read_back_rounded(dtype, state_dtype):
    sweeps = native_step("lamb", dtype, state_dtype=state_dtype).schedule.work_of(0)
    assert not any(sweep.stores for sweep in [each for each in sweeps if isinstance(each, Sweep)][:-1])


def test_shards_exchange_once_a_phase_and_only_along_split_axes():
    def sharded(name):
        return localize(specialize(lowered(name)[0], Storage()).program, ROW_AXIS)

    (exchange,) = (stage for stage in schedule(link((sharded("lamb"),))) if isinstance(stage, AllReduce))
    assert len(exchange.nodes[0]) == 2
    assert not find(sharded("rowwise_adagrad").roots, ["all_reduce"])


def test_products_take_one_matrix_in_and_give_one_back():
    products = native_step("muon").unit.variants[0].products
    assert [sum(o.level == Level.ELEMENT for o in side) for side in (products.inputs, products.outputs)] == [1, 1]
