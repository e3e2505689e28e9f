"""Checks what is timed and how it is accounted for, never how long it takes."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from optgen.bench import run
from optgen.bench.case import make_case, numpy_arrays, torch_arrays
from optgen.bench.contenders import Lineup, contenders_of
from optgen.bench.devices import Host
from optgen.bench.results import Measurement, Timing, summarize
from optgen.bench.workloads import WORKLOADS, Workload
from optgen.cli import main
from optgen.runtime.native import cpu

SMALL = Workload([(6, 4, 3, 2), (8, 32), (5,), (7,), (9,)])
TABLES = Workload([(50, 8), (9, 8)], ids=20, zipf=1.05)


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(run, "_TURN_SECONDS", 0)
    monkeypatch.setattr(Host, "copy_size", 2**16)


def bench(*arguments, status=0):
    result = CliRunner().invoke(main, ["bench", *map(str, arguments), "--rounds", "1"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("gpt2", 148, 124_439_808),
        ("llama_1b", 146, 1_235_814_400),
        ("resnet50", 161, 25_557_032),
        ("lora_8b", 448, 41_943_040),
    ],
)
def test_models_have_their_published_sizes(name, tensors, elements):
    assert (len(WORKLOADS[name].shapes), WORKLOADS[name].elements) == (tensors, elements)


def test_bytes_of_a_step():
    assert make_case("adamw", SMALL, "float32", {"max_grad_norm": 1.0}).moved_bytes == 32 * SMALL.elements
    missing = make_case("adamw", replace(SMALL, gradients="missing"), "bfloat16", {})
    assert missing.moved_bytes == pytest.approx(0.8 * 14 * SMALL.elements)
    rows = sum(len(set(ids)) for ids in TABLES.draw_ids())
    assert make_case("adamw", TABLES, "float32", {}).moved_bytes == 8 * (24 * rows + 4 * 40)
    assert make_case("adamw", TABLES, "float32", {"lazy": False}).moved_bytes == 8 * (24 * 59 + 4 * 40)
    assert make_case("muon", SMALL, "float32", {}).workload.shapes == [(6, 4, 3, 2), (8, 32)]


@pytest.mark.parametrize("make", [numpy_arrays, lambda case: torch_arrays(case, "cpu")])
def test_arrays_are_random_and_laid_out_as_asked(make):
    params, sets = make(make_case("sgd", replace(SMALL, channels_last=True, gradients="moving"), "float32", {}))
    kernels = [np.asarray(each["tensor0"]) for each in (params, *sets)]
    assert [kernel.strides for kernel in kernels] == [(96, 4, 32, 16)] * 3
    assert len(np.unique(kernels)) > 400


@pytest.mark.parametrize(
    ("spec", "workload", "settings", "count"),
    [
        ("adamw", SMALL, {"max_grad_norm": 1e-7, "lr": 0.1, "betas": (0.5, 0.6)}, 5),
        ("adamw", replace(SMALL, gradients="missing"), {}, 5),
        ("adamw", replace(SMALL, gradients="moving", channels_last=True), {}, 5),
        ("sparse_adam", TABLES, {}, 3),
        ("sparse_adam", replace(TABLES, bags=4), {}, 3),
    ],
)
def test_contenders_do_the_same_work(spec, workload, settings, count):
    case = make_case(spec, workload, "float32", settings)
    lineup = Lineup(["step", "torch"], ["numpy"], ["torch", "torch foreach", "torch fused"])
    results = []
    for index, listed in enumerate(contenders_of(case, Host(), lineup, None)):
        if listed.role != "reference":
            torch.manual_seed(0)
            arrays = torch_arrays(case, "cpu")
            before = torch.cat([param.flatten() for param in arrays.params.values()])
            step = list(contenders_of(case, Host(), lineup, arrays))[index].build()
            for _ in range(1 if settings else 3):  # torch clips the gradients in place
                step()
            results.append(torch.cat([param.flatten() for param in arrays.params.values()]) - before)
    assert len(results) == count
    assert results[0].abs().max() > 1e-3
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-4, atol=1e-7)


def test_replay_is_compared_with_replay_and_the_worst_case_comes_first():
    def result(workload, ours):
        timings = [Timing("ours", "optgen", ms=ours), Timing("ours, replayed", "optgen", True, 0.5)]
        timings += [Timing("slow", "peer", ms=9), Timing("fast", "peer", ms=8), Timing("graph", "peer", True, 1)]
        timings += [Timing("broken", "peer", skipped="no"), Timing("sort", "reference", ms=0.1)]
        made = Measurement("rule", workload, "float32", {}, moved_bytes=1e6, timings=timings)
        made.compare(1e9)
        return made

    eager, replayed = summarize([result("a", 1), result("b", 4)])
    assert (eager.mean_speedup, eager.mean_times_floor, replayed.mean_speedup) == pytest.approx((4, 2, 2))
    assert (eager.worst_speedups[0].value, eager.worst_speedups[0].case) == (2, "rule, b, float32, against fast")
    assert eager.worst_times_floor[0].case == "rule, b, float32"


def test_one_run_covers_every_interface_and_peer(tmp_path):
    path = tmp_path / "results.json"
    backends = ("--backend", "cpu", "--backend", "xla")
    output = bench("adamw", "-w", "8x32*2+5", "-w", "1000000x1000000", *backends, "--json", path)
    assert "geometric mean" in output
    small, vast = json.loads(path.read_text())["results"]
    timed = {timing["name"] for timing in small["timings"] if timing["ms"]}
    ours = {"opt.step (cpu)", "opt.step (xla)", "optgen.torch (cpu)", "optgen.optax"}
    assert timed == ours | {"torch", "torch foreach", "torch fused", "optax"}
    assert small["moved_bytes"] == 28 * 517
    assert vast["skipped"] == "does not fit in memory"


def test_a_cold_start_finds_no_kernel_in_the_cache(tmp_path, monkeypatch):
    arguments = ("adamw", "-w", "8x32", "--interface", "step", "--peer", "none", "--json", tmp_path / "out.json")
    bench(*arguments)
    log, compiler = tmp_path / "log", tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho "$OPTGEN_CACHE_DIR $TORCHINDUCTOR_CACHE_DIR" >> {log}\nexec c++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    bench(*arguments, "--cold")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["timings"][0]["cold_first_step_ms"] > 0 and result["bytes_beyond_state"] > 0
    ours, of_torch = log.read_text().splitlines()[-1].split()
    assert ours == of_torch and not os.path.exists(ours)


def test_torch_compile_joins_when_asked_for_without_the_other_peers():
    case = make_case("rmsprop", SMALL, "float32", {})
    contenders = contenders_of(case, Host(), Lineup(["step"], (), (), compiled=True), None)
    assert [contender.name for contender in contenders] == ["opt.step (cpu)", "torch.compile"]


def test_a_rule_that_takes_the_loss_is_given_one():
    output = bench("polyak_sgd", "-w", "8x8", "--backend", "numpy")
    assert "skipped" not in output and "optax" in output


def test_a_backend_that_fails_is_not_passed_over_as_skipped(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    cpu.build.cache_clear()
    arguments = ("--interface", "step", "--backend", "numpy", "--backend", "cpu", "--peer", "none")
    assert "compiler does not work" in bench("adamw", "-w", "8", *arguments, status=1)


def test_a_peer_that_lacks_a_setting_is_skipped():
    arguments = ("--interface", "step", "--backend", "numpy", "--peer", "torch", "--set", "ema_decay=0.9")
    assert "it has no `ema_decay`" in bench("adamw", "-w", "8", *arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a spec"),
        (["adamw", "-w", "gtp2"], "did you mean `gpt2`"),
        (["adamw", "-w", "8x0"], "not a shape"),
        (["adamw", "--peer", "apex"], "the peers are"),
        (["adamw", "--set", "lrr=1"], "did you mean `lr`"),
        (["adamw", "--device", "cpu", "--replay"], "needs a GPU"),
        (["adamw", "--device", "cpu", "--backend", "cuda"], "the backends for cpu"),
        (["muon", "-w", "8"], "matrices only"),
    ],
)
def test_faults(arguments, message):
    assert message in bench(*arguments, status=1)


@pytest.mark.parametrize("spec", ["cautious(lion)", "lookahead(agc(adamw))"])
def test_combinations_have_a_peer(spec, tmp_path):
    lineup = ["--interface", "step", "--backend", "numpy", "--peer", "pytorch_optimizer"]
    bench(spec, "-w", "8x4", *lineup, "--json", tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [timing["name"] for timing in result["timings"] if timing["ms"]] == ["opt.step (numpy)", "pytorch_optimizer"]
