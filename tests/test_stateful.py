"""Seeded scripts that mix steps with moving, editing, saving and loading state, and with changes of groups.

Each script is played on an optgen optimizer and on torch's own, in float64, and they must agree after every action.
"""

import copy
import pickle
import random

import pytest
import torch

import optgen
from tests.support.torch_steps import through_a_file

RULES = {
    "AdamW": {"amsgrad": True},
    "SGD": {"momentum": 0.9, "dampening": 0.25},
    "Adagrad": {"initial_accumulator_value": 0.5, "lr_decay": 0.1},
    "RMSprop": {"momentum": 0.5},
    "NAdam": {},
    "RAdam": {},
    "ASGD": {"t0": 3},
    "Rprop": {},
    "Adafactor": {},
    "SparseAdam": {},
}
HYPERS = {
    "lr": (0.0, 0.003, 0.05),
    "weight_decay": (0.0, 0.1),
    "betas": ((0.5, 0.9), (0.9, 0.99)),
    "momentum": (0.5, 0.9),
}
SHAPES = ((6, 5), (33,), (4, 64), (3, 2, 4))
ACTIONS = 60


@pytest.fixture(autouse=True)
def float64_scalars():
    """torch keeps its counts and other scalars in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class TorchSide:
    def __init__(self, make, params):
        self.make, self.params = make, params
        self.optimizer = make([{"params": params[:2]}, {"params": params[2:], "lr": 0.02}])

    groups = property(lambda self: self.optimizer.param_groups)

    def state(self, index):
        return self.optimizer.state[self.params[index]]

    def step(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        self.optimizer.step()

    def renew(self):
        self.optimizer = self.make([{"params": list(group["params"])} for group in self.groups])


class CoreSide(TorchSide):
    """`optgen.load`'s class, on torch's tensors."""

    def __init__(self, make, params):
        self.make, self.params = make, params
        self.renew()

    groups = property(lambda self: self.optimizer.groups)

    def state(self, index):
        return self.optimizer.state[index]

    def step(self, grads):
        rows = [optgen.Rows(g.indices()[0], g.values()) if g is not None and g.is_sparse else g for g in grads]
        self.optimizer.step(rows)

    def renew(self):
        self.optimizer = self.make(self.params, [{"params": [0, 1]}, {"params": [2, 3], "lr": 0.02}])


class Script:
    """Each public method is an action. It makes its choices once, and does the same to both sides."""

    def __init__(self, name, side, make, seed):
        self._name, self._random, self._generator = name, random.Random(seed), torch.Generator().manual_seed(seed)
        first = [self._values(shape) for shape in SHAPES]
        self._ours = side(make, [x.clone() for x in first])
        self._theirs = TorchSide(
            lambda groups: getattr(torch.optim, name)(groups, lr=0.01, **RULES[name]), [x.clone() for x in first]
        )
        self._sides = self._ours, self._theirs
        self._stepped = set()  # Only these have state on both sides, since torch's Adagrad makes it at once.
        self._shares = seed % 2 == 1
        self._saved = None
        self._bystanders = []
        self._log = []

    def play(self, actions):
        for _ in range(ACTIONS):
            action = self._random.choice(actions) if self._random.random() < 0.6 else "step"
            self._log.append(action)
            try:
                getattr(self, action)()
                self._compare()
            except Exception as error:
                error.add_note(f"after {', '.join(self._log)}")
                raise

    def _compare(self):
        torch.testing.assert_close(self._ours.params, self._theirs.params, rtol=1e-10, atol=1e-10)
        for index in self._stepped:
            theirs = {name: torch.as_tensor(x) for name, x in self._theirs.state(index).items()}
            ours = {name: self._ours.state(index)[name] for name in theirs}
            torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10, check_dtype=False)
        assert not any(x.any() for x in self._bystanders), "a step wrote to memory that the state had left"

    def _values(self, shape):
        return torch.randn(shape, generator=self._generator)

    def _pick(self, choices):
        choice = self._random.choice(list(choices))
        self._log[-1] += f" {getattr(choice, '__name__', choice)}"
        return choice

    def _entries(self, with_count=True):
        """One entry of one tensor's state, as each side's dict and the key, if there is any state yet."""
        entries = [(i, name) for i in sorted(self._stepped) for name in self._theirs.state(i)]
        entries = [(i, name) for i, name in entries if with_count or name != "step"]
        entries = [(i, name) for i, name in entries if torch.is_tensor(self._theirs.state(i)[name])]
        if not entries:
            return []
        index, name = self._pick(entries)
        return [(side.state(index), name) for side in self._sides]

    def step(self):
        grads = [self._values(param.shape) if self._random.random() < 0.8 else None for param in self._ours.params]
        if self._name == "SparseAdam":
            for grad in filter(torch.is_tensor, grads):
                grad[self._random.randrange(2) :: 2] = 0
            grads = [None if grad is None else grad.to_sparse(1) for grad in grads]
        for side in self._sides:
            side.step(copy.deepcopy(grads))
        self._stepped |= {index for index, grad in enumerate(grads) if grad is not None}

    def _assign_data(self, x):
        old, x.data = x.data, x.data.clone()
        self._bystanders.append(old.zero_())

    def _transpose_memory(self, x):
        x.data = x.data.transpose(0, -1).contiguous().transpose(0, -1)

    def _offload(self, x):
        if x.untyped_storage().resizable() and not x.is_shared():
            kept, size = x.clone(), x.untyped_storage().nbytes()
            x.untyped_storage().resize_(0)
            self._bystanders += [torch.zeros_like(kept) for _ in range(3)]
            x.untyped_storage().resize_(size)
            x.copy_(kept)

    def _share(self, x):
        x.share_memory_()

    def _mover(self):
        # A script does not do both, since shared state that would have to be laid out anew is refused.
        return self._pick([self._assign_data, self._offload, self._share if self._shares else self._transpose_memory])

    def move_state(self):
        move = self._mover()
        for state, name in self._entries():
            move(state[name])

    def move_param(self):
        move, index = self._mover(), self._pick(range(len(self._ours.params)))
        for side in self._sides:
            move(side.params[index])

    def edit_state(self):
        for state, name in self._entries(with_count=False):
            state[name].mul_(0.5)

    def replace_state(self):
        for state, name in self._entries(with_count=False):
            old, state[name] = state[name], state[name] * 0.75
            self._bystanders.append(old.zero_())

    def set_count(self):
        count = self._pick([1, 7, 1000])
        for index in self._stepped:
            if torch.is_tensor(self._theirs.state(index).get("step")):
                for side in self._sides:
                    side.state(index)["step"].fill_(count)

    def forget_state(self):
        index, how = self._pick(range(len(self._ours.params))), self._pick(["clear", "delete"])
        if how == "clear" or isinstance(self._ours, CoreSide):
            self._ours.state(index).clear()
        else:
            self._ours.optimizer.state.pop(self._ours.params[index], None)
        self._theirs.optimizer.state.pop(self._theirs.params[index], None)  # torch's Adagrad cannot load an empty one.
        self._stepped.discard(index)

    def set_hyper(self):
        place = self._pick(range(len(self._theirs.groups)))
        name = self._pick(name for name in HYPERS if name in self._theirs.groups[place])
        value = self._pick(HYPERS[name])
        for side in self._sides:
            side.groups[place][name] = value

    def save(self):
        self._saved = [copy.deepcopy(side.optimizer.state_dict()) for side in self._sides], set(self._stepped)

    def rewind(self):
        if self._saved:
            for side, saved in zip(self._sides, self._saved[0], strict=True):
                side.optimizer.load_state_dict(copy.deepcopy(saved))
            self._stepped = set(self._saved[1])

    def resume(self):
        for side in self._sides:
            saved = copy.deepcopy(side.optimizer.state_dict())
            side.renew()
            side.optimizer.load_state_dict(saved)

    # The core interface has none of the rest.

    def flip_maximize(self):
        place = self._pick(range(len(self._theirs.groups)))
        for side in self._sides:
            side.groups[place]["maximize"] = not side.groups[place]["maximize"]

    def swap_checkpoints(self):
        saved = [through_a_file(side.optimizer.state_dict()) for side in self._sides]
        for side, other in zip(self._sides, saved[::-1], strict=True):
            side.optimizer.load_state_dict(other)

    def copy_optimizer(self):
        how = self._pick(["deepcopy", "pickle"])
        for side in self._sides:
            both = side.params, side.optimizer
            side.params, side.optimizer = copy.deepcopy(both) if how == "deepcopy" else pickle.loads(pickle.dumps(both))

    def edit_through_state_dict(self):
        """As in torch, it shares the state's memory."""
        for side in self._sides:
            for state in side.optimizer.state_dict()["state"].values():
                for name, value in state.items():
                    if name != "step" and float(state.get("step", 1)) > 0:
                        value.mul_(0.9)

    def add_group(self):
        value = self._values(self._pick(SHAPES))
        for side in self._sides:
            side.params.append(value.clone())
            side.optimizer.add_param_group({"params": side.params[-1:], "lr": 0.03})
        self._saved = None

    def regroup(self):
        source, target = (self._pick(range(len(self._theirs.groups))) for _ in range(2))
        if len(self._theirs.groups[source]["params"]) > 1:
            for side in self._sides:
                side.groups[target]["params"].append(side.groups[source]["params"].pop(0))
            self._saved = None

    def replace_group(self):
        place = self._pick(range(len(self._theirs.groups)))
        for side in self._sides:
            side.groups[place] = {**side.groups[place], "lr": 0.004}

    def prune(self):
        """Drops a row of a param and of its state, as pruning and Gaussian splatting do."""
        prunable = [index for index in sorted(self._stepped) if len(self._ours.params[index]) > 2]
        for index in prunable[:1]:
            for side in self._sides:
                old, new = side.params[index], side.params[index][1:].clone()
                for group in side.groups:
                    group["params"] = [new if param is old else param for param in group["params"]]
                side.optimizer.state[new] = {
                    name: x[1:].clone() if torch.is_tensor(x) and x.shape[:1] == old.shape[:1] else x
                    for name, x in side.optimizer.state.pop(old).items()
                }
                side.params[index] = new
            self._saved = None


TORCH_ACTIONS = [name for name in vars(Script) if not name.startswith("_") and name != "play"]
CORE_ACTIONS = TORCH_ACTIONS[: TORCH_ACTIONS.index("flip_maximize")]

# Addresses matter to compiled kernels, and they handle them alike for every rule.
rules_and_backends = pytest.mark.parametrize(
    ("name", "backend"), [*((name, "numpy") for name in RULES), ("AdamW", "cpu"), ("SGD", "cpu")]
)


@pytest.mark.parametrize("seed", range(3))
@rules_and_backends
def test_the_torch_adapter(name, backend, seed):
    def make(groups):
        return getattr(optgen.torch, name)(groups, lr=0.01, backend=backend, **RULES[name])

    Script(name, TorchSide, make, seed).play(TORCH_ACTIONS)


@pytest.mark.parametrize("seed", range(2))
@rules_and_backends
def test_the_core_interface(name, backend, seed):
    def make(params, groups):
        rule = optgen.load(getattr(optgen.torch, name).spec.name)
        return rule(params, groups, lr=0.01, backend=backend, **RULES[name])

    Script(name, CoreSide, make, seed).play(CORE_ACTIONS)
