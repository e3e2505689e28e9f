"""Short runs that release 0.1.0 saved, and then took two more steps of.

To write the files again, run this file from the project's root with that release's `optgen` first on the path.
"""

import pickle
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import optgen

CORE_FILES = Path(__file__).parents[1] / "runtime" / "release-0.1.0"
TORCH_FILES = Path(__file__).parents[1] / "torch" / "release-0.1.0"
RUNS = {  # the rule, its settings, the weights' dtype, the steps before saving, and whether it saved after eval()
    "adamw_int8": ("adamw", {"lr": 0.1, "state_dtype": "int8", "master_weights": True}, torch.bfloat16, 2, False),
    "adamw_clipped": ("adamw", {"lr": 0.1, "max_grad_norm": 1.0, "ema_decay": 0.5}, torch.float32, 2, True),
    "sgd": ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}, torch.float32, 2, False),
    "prodigy": ("prodigy", {"d0": 0.01}, torch.float32, 2, False),
    "schedule_free_unstarted": ("schedule_free_adamw", {"lr": 0.1}, torch.float32, 0, False),
    "sgd_unstarted": ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}, torch.float32, 0, False),
    "adagrad_unstarted": ("adagrad", {"lr": 0.1, "initial_accumulator_value": 0.5}, torch.float32, 0, False),
    "rprop_unstarted": ("rprop", {"lr": 0.1}, torch.float32, 0, False),
    "asgd_unstarted": ("asgd", {"lr": 0.1}, torch.float32, 0, False),
}


def values(step, dtype):
    """Weights or gradients that need no random generator."""
    return [(torch.arange(size) * (0.37 + step)).sin().view(2, -1).to(dtype) for size in (64, 4)]


def make(run, weights, is_torch):
    rule, settings, *_ = RUNS[run]
    if not is_torch:
        return weights, optgen.load(rule)(weights, backend="numpy", **settings)
    model = torch.nn.ParameterList(weights)
    return model, optgen.torch.load(rule)(model.parameters(), backend="numpy", **settings)


def advance(optimizer, steps):
    is_torch = isinstance(optimizer, torch.optim.Optimizer)
    params = optimizer.param_groups[0]["params"] if is_torch else optimizer.params
    for step in steps:
        grads = values(step + 1, params[0].dtype)
        for param, grad in zip(params, grads, strict=True) if is_torch else ():
            param.grad = grad
        optimizer.step() if is_torch else optimizer.step(grads)
    for param in params:
        param.grad = None
    return [param.detach().clone() for param in params]


def write(run):
    _, _, dtype, steps, is_evaluating = RUNS[run]
    for is_torch in (False, True):
        model, optimizer = make(run, values(0, dtype), is_torch)
        advance(optimizer, range(steps))
        if is_evaluating:
            optimizer.eval()
        record = {"weights": advance(optimizer, [])}
        if is_torch:
            saved = {"by_name": get_optimizer_state_dict(model, optimizer), "state_dict": optimizer.state_dict()}
            record |= pickle.loads(pickle.dumps(saved))
            (TORCH_FILES / f"{run}.pickle").write_bytes(pickle.dumps(optimizer))
        else:
            optimizer.save(CORE_FILES / f"{run}.safetensors")
        optimizer.train()
        record["later"] = advance(optimizer, range(steps, steps + 2))
        torch.save(record, (TORCH_FILES if is_torch else CORE_FILES) / f"{run}.pt")


if __name__ == "__main__":
    for name in RUNS:
        write(name)
