"""The host's copy of the counts, which only a GPU needs, tried on CPU tensors that are passed off as a GPU's."""

import copy

import pytest
import torch

from optgen.runtime.libraries.torch import TorchLibrary
from optgen.runtime.native import counts
from optgen.torch.classes import spec_class
from tests.support.rules import spec_of
from tests.support.torch_steps import make_params, params_of, random

PERIODIC = """\
hyper every = none
state L = zeros(rows, rows)
if every is not none and step % every == 0:
    L += grad @ transpose(grad)
param -= 0.1 * (grad + L @ grad)
"""


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Each read that would wait for a GPU."""
    found, read = [], TorchLibrary.read
    monkeypatch.setattr(counts, "HOST", "elsewhere")
    monkeypatch.setattr(TorchLibrary, "read", lambda self, arrays: found.append(arrays) or read(self, arrays))
    monkeypatch.setattr(TorchLibrary, "read_later", lambda self, arrays: read(self, arrays).copy)
    return found


def run(backend, interfere=lambda opt, param: None):
    opt = spec_class(spec_of(PERIODIC))(make_params([(3, 3), (3, 3)], torch.float64), every=3, backend=backend)
    for step in range(10):
        for place, param in enumerate(params_of(opt)):
            param.grad = random(param.shape, 10 * step + place, param.dtype)
        if step == 4:
            interfere(opt, params_of(opt)[0])
        opt.step()
    return params_of(opt)


def step_without_the_branch(opt, _):
    opt.param_groups[0]["every"] = None
    opt.step()
    opt.param_groups[0]["every"] = 3


def load_another_count(opt, _):
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][0]["step"] += 1
    opt.load_state_dict(saved)


INTERFERENCES = {
    "a step without the branch": step_without_the_branch,
    "a load": load_another_count,
    "a write": lambda opt, param: opt.state[param]["step"].fill_(2),
    "a replacement": lambda opt, param: opt.state[param].update(step=torch.tensor(2.0)),
    "a removal": lambda opt, param: opt.state.pop(param),
    "a missing gradient": lambda opt, param: setattr(param, "grad", None),
    "a skip": lambda opt, param: opt.step(update_signal=False),
}


@pytest.mark.parametrize("interfere", INTERFERENCES.values(), ids=INTERFERENCES)
def test_the_copy_follows(interfere):
    torch.testing.assert_close(run("cpu", interfere), run("numpy", interfere), rtol=1e-12, atol=1e-12)


def test_a_steady_run_reads_the_counts_once(reads):
    run("cpu")
    assert len(reads) == 1
