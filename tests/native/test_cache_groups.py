"""A CPU takes a few tensors at a time through the passes that reread them."""

import pytest

import optgen
from optgen.ir.node import Level
from optgen.plan import cache_groups
from tests.support.rules import contents, normal

SHAPES = [(40, 30), (7,), (9,), (3, 8, 8), (50, 50), (), (0, 4), (300,)]


def stepped(rule, **settings):
    opt = optgen.load(rule)(normal(*SHAPES), backend="cpu", **settings)
    for seed in (1, 2, 3):
        opt.step(normal(*SHAPES, seed=seed))
    return opt


def sweeps_of(opt):
    step = opt._engine.parameters.plan_like_params(opt._engine._groups)
    return [run.rows for run in step.runs_once_started if run.stage.level == Level.ELEMENT]


@pytest.mark.parametrize(
    ("rule", "settings"),
    [("cautious(lion)", {}), ("lamb", {"max_grad_norm": 1.0}), ("adafactor", {}), ("lookahead(lamb)", {})],
)
def test_the_groups_leave_every_bit_as_it_was(monkeypatch, rule, settings):
    whole = stepped(rule, **settings)
    sweeps = len(sweeps_of(whole))
    monkeypatch.setattr(cache_groups, "CACHED_ELEMENTS", 400)
    grouped = stepped(rule, **settings)
    assert len(sweeps_of(grouped)) > sweeps
    assert contents(grouped) == contents(whole)


def test_a_group_has_both_its_passes_before_the_next_has_one(monkeypatch):
    monkeypatch.setattr(cache_groups, "CACHED_ELEMENTS", 400)
    groups = [range(1), range(1, 4), range(4, 5), range(5, 8)]
    assert sweeps_of(stepped("cautious(lion)")) == [group for group in groups for _ in range(2)]


def test_a_norm_of_the_model_is_whole_before_any_tensor_steps(monkeypatch):
    monkeypatch.setattr(cache_groups, "CACHED_ELEMENTS", 400)
    assert sweeps_of(stepped("adamw", max_grad_norm=1.0)) == [range(len(SHAPES))] * 2
