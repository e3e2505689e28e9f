"""A user's program, for mypy to check against the stubs. It reports an `ignore` that no longer hides an error."""

from typing import Any, assert_type

import optax
import torch

import optgen


def with_torch(model: torch.nn.Module) -> torch.optim.Optimizer:
    opt = optgen.torch.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), max_grad_norm=1, state_dtype=torch.bfloat16)
    assert_type(opt, optgen.torch.AdamW)
    optgen.torch.RMSprop(model.named_parameters(), lr=optgen.schedules.cosine(0.1, 100), skip_nonfinite=True)
    optgen.torch.Lion(model.parameters(), lr=torch.tensor(1e-4), fused=True)
    optgen.torch.load("my.opt")(model.parameters(), any_setting=1)
    optgen.torch.AdamW(model.parameters(), weight_decya=0.1)  # type: ignore[call-arg]
    optgen.torch.AdamW(model.parameters(), amsgrad="yes")  # type: ignore[arg-type]
    return opt


def with_optax(params: Any) -> None:
    tx = optgen.optax.adamw(optax.constant_schedule(1e-3), b2=0.95, mask={"w": True}, ema_decay=0.99)
    assert_type(tx, optgen.optax.Transformation)
    tx.eval_params(tx.init(params), params)
    optgen.optax.adamw()  # type: ignore[call-arg]
    optgen.optax.polyak_sgd(variant="sps-")  # type: ignore[arg-type]
