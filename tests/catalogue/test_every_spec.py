"""What holds for each file in specs/, so that a new one is tested by being there."""

import re

import numpy as np
import pytest

import optgen
from optgen.cli.listing import families
from optgen.language.resolve import load_spec
from optgen.language.settings import loss_input

every_spec = pytest.mark.parametrize("name", optgen.catalogue())
SETTINGS = {
    "dog": {"init_step": 1e-2},  # It would spend these few steps growing its rate.
    "nero": {"constraints": False},  # The solution's rows are not balanced.
    "schedule_free_sgd": {"lr": 0.01},  # Its default is for a mean, and this loss is a sum.
}


def least_squares_loss(name, rate_factor):
    """The loss after training, as a share of the first."""
    random = np.random.default_rng(0)
    inputs = 0.5 * random.normal(size=(64, 8))
    targets = inputs @ random.normal(size=(8, 4))
    weights = random.normal(size=(8, 4))
    settings = {"lr": load_spec(name).settings["lr"].default} | SETTINGS.get(name, {})
    opt = optgen.load(name)([weights], backend="numpy", **settings | {"lr": rate_factor * settings["lr"]})
    first = np.sum((inputs @ weights - targets) ** 2)
    for _ in range(60):
        errors = inputs @ weights - targets
        opt.step([inputs.T @ errors], **loss_input(opt.spec, np.sum(errors**2) / 2))
    opt.eval()
    return np.sum((inputs @ weights - targets) ** 2) / first


@every_spec
def test_lowers_a_loss(name):
    assert least_squares_loss(name, 1) < 1
    # Some default rates are meant for a million steps.
    assert any(least_squares_loss(name, 10**power) < 0.25 for power in range(6))


@every_spec
def test_a_rate_of_zero_keeps_everything_finite(name):
    """As on the first step of a warm-up."""
    opt = optgen.load(name)([np.ones((3, 2))], backend="numpy")
    for grad, overrides in ((0.0, {"lr": 0}), (1.0, {"lr": 0}), (1.0, {})):
        opt.step([np.full((3, 2), grad)], **overrides, **loss_input(opt.spec, grad))
        assert all(np.isfinite(array).all() for array in (*opt.params, *opt.state[0].values()))


@every_spec
def test_is_documented(name):
    spec = load_spec(name)
    assert spec.name == name
    summary = re.split(r"\.\s", spec.docstring + " ")[0]
    assert re.search(r"\(.+, \d{4}\)", summary), "the first sentence cites the paper"
    assert "\n" not in summary
    assert re.search(r"[Ff]ollow|after the paper", spec.docstring), "the docstring names the upstream"
    assert spec.settings["lr"].bounds is not None


def test_every_spec_names_a_family():
    lone = {family: specs[0].name for family, specs in families().items() if len(specs) == 1 or family == "Other"}
    assert not lone, "the `# family:` comment is missing or misspelt"
