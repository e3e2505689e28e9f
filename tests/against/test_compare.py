"""A spec beside another library's optimizer, as an author has them: with other names, and with mistakes."""

import functools
import sys

import optax
import pytest
import schedulefree
import torch
from click.testing import CliRunner

import optgen
from optgen.cli import main
from tests.support.rules import spec_of

ADAM = """
    hyper lr = 1e-3
    hyper beta1 = 0.9 in [0, 1)
    hyper beta2 = 0.999 in [0, 1)
    hyper weight_decay = 0
    state m = 0
    state v = 0
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad ** 2
    param *= 1 - lr * weight_decay
    param -= lr / (1 - beta1 ** step) * m / (sqrt(v / (1 - beta2 ** step)) + 1e-8)
"""
THEIRS = """
import torch

class Heavy(torch.optim.Optimizer):
    def __init__(self, params, damping, rate=0.1, friction=0.5):
        super().__init__(params, {"damping": damping, "rate": rate, "friction": friction})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                total = self.state[p].setdefault("total", torch.zeros_like(p))
                p -= group["rate"] * total.mul_(group["friction"]).add_(p.grad, alpha=group["damping"])
"""
HEAVY = "optimizer heavy:\n  hyper lr = 0.1\n  hyper mu = 0.9\n  state u = 0\n  u = mu * u + grad\n  param -= lr * u\n"


def adam_with(old="", new=""):
    assert old in ADAM
    return spec_of(ADAM.replace(old, new))


@pytest.mark.parametrize(("peer", "states"), [(torch.optim.AdamW, "m = exp_avg"), (optax.adamw, "m = mu, v = nu")])
def test_a_right_spec_passes_under_other_names(peer, states):
    comparison = optgen.compare(adam_with(), peer)
    assert comparison and comparison.first is None
    assert "other values of lr, beta1, beta2, weight_decay" in str(comparison)
    assert states in str(comparison) and "not used here: weight_decay=" in str(comparison)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("old", "new", "first", "words"),
    [
        ("(1 - beta2) *", "(1 - beta1) *", (1, "weight", "v", "exp_avg_sq"), "100 times the peer's"),
        ("beta2 * v", "beta1 * v", (2, "weight", "v", "exp_avg_sq"), "in step 2, `v` of weight["),
        ("(1 - beta1) * grad", "(1 - beta1) * (grad if ndim > 1 else -grad)", (1, "bias", "m", "exp_avg"), "-1 times"),
        (")) + 1e-8)", ") + 1e-16))", (1, "faint", None, None), "moves by"),
        ("param *= 1 - lr * weight_decay", "param *= 1 - weight_decay", (1, "weight", None, None), "weight_decay=0.1"),
        ("param *= 1 -", "param *= (1 if step < 8 else sqrt(-step)) -", (8, "weight", None, None), "moves by nan"),
    ],
)
def test_a_mistake_is_found_where_it_first_shows(old, new, first, words):
    comparison = optgen.compare(adam_with(old, new), torch.optim.AdamW)
    found = comparison.first
    assert not comparison.passed and words in str(comparison)
    assert (found.step, found.tensor, found.state, found.peer_state) == first


def test_a_state_that_is_only_stored_differently_passes():
    spec = spec_of(ADAM.replace("(1 - beta1) * grad", "grad").replace("* m /", "* (1 - beta1) * m /"))
    comparison = optgen.compare(spec, torch.optim.AdamW)
    assert comparison.passed and "stored differently: in step 1, `m`" in str(comparison)


@pytest.mark.parametrize(
    ("spec", "peer"),
    [
        ("adam", lambda parameters: torch.optim.Adam(parameters)),
        ("adam", lambda model, lr=1.0: torch.optim.Adam(model.parameters(), lr)),
        ("adam", lambda named_parameters: torch.optim.Adam(named_parameters)),
        ("adamw", functools.partial(torch.optim.AdamW, foreach=True)),
        ("sgd", optax.sgd(1e-3)),
        ("schedule_free_adamw", schedulefree.AdamWScheduleFree),
        ("polyak_sgd", lambda lr: optax.polyak_sgd(lr)),
    ],
)
def test_the_forms_that_a_peer_takes(spec, peer):
    assert optgen.compare(spec, peer, steps=6)


def test_a_subclass_has_the_arguments_that_it_passes_on():
    class Mine(torch.optim.AdamW):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    assert "other values of lr, beta1, beta2, weight_decay" in str(optgen.compare(adam_with(), Mine, steps=2))


def test_tensors_that_the_rule_refuses_are_left_out_and_a_tolerance_allows_for_bfloat16():
    assert not optgen.compare("muon", torch.optim.Muon, steps=2)
    fixed = {name: optgen.load("muon").spec.settings[name].default for name in ("ns_coefficients", "eps")}
    assert "2 steps of weight, faint" in str(optgen.compare("muon", torch.optim.Muon, fixed, steps=2, tolerance=0.2))


def test_two_rules_that_stand_still_do_not_pass():
    assert "neither moves" in optgen.compare("sgd", torch.optim.SGD, {"lr": 0}).summary


@pytest.mark.parametrize(
    ("peer", "keywords", "message"),
    [
        (torch.optim.SGD([torch.zeros(1)]), {}, "cannot compare with a SGD"),
        ("torch.optim:Adem", {}, "no attribute 'Adem'"),
        ("nowhere.py:Adam", {}, "No such file"),
        (torch.optim.Adam, {"names": {"exp_avg": "m"}}, "no setting or state `exp_avg`"),
        (torch.optim.Adam, {"names": {"m": "first"}}, "has no state `first`"),
        (torch.optim.Adam, {"arguments": {"eps": -1}}, r"Adam\(.*eps=-1\) raised ValueError"),
    ],
)
def test_bad_requests_name_their_cause(peer, keywords, message):
    with pytest.raises(optgen.UsageError, match=message):
        optgen.compare(adam_with(), peer, steps=1, **keywords)


@pytest.mark.parametrize("peer", ["their_code:Heavy", "./their_code.py:Heavy"])
def test_the_command_finds_a_module_in_the_current_folder(peer, tmp_path, monkeypatch):
    (tmp_path / "their_code.py").write_text(THEIRS)
    (tmp_path / "heavy.opt").write_text(HEAVY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "their_code", raising=False)
    path = list(sys.path)

    def check(words):
        result = CliRunner().invoke(main, ["check", "heavy.opt", "--against", peer, *words.split()])
        return result.exit_code, result.output

    for words, status, text in [
        ("", 1, "Heavy needs `damping`"),
        ("--arg damping=1", 1, "settings of the spec alone: lr, mu"),
        ("--arg damping=1 --map lr=rate --map mu=friction --map u=total", 0, "other values of lr, mu"),
        ("--arg damping=1 --set mu=0.5 --shape w=2x3 --shape 4 --steps 3", 0, "3 steps of w, tensor1 agree"),
        ("--backend cpu", 1, "takes no --backend"),
    ]:
        found, output = check(words)
        assert (found, text in output) == (status, True), output
    assert sys.path == path
