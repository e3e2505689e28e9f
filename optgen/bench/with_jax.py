"""The contenders that hold JAX arrays: optgen.optax and optax, jitted and donated, and `opt.step`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import optgen.optax
from optgen.bench.case import BenchCase, ParamsAndGrads, Stepper
from optgen.bench.peers import accepted, rule_settings

# On a GPU, dispatching a large tree from Python takes longer than its kernels, so the steps run in a jitted loop.
# It is long enough that a dispatch of several milliseconds adds little to each step.
LOOP = {"cpu": 1, "cuda": 100}


def optimizer_step(case: BenchCase, arrays: ParamsAndGrads) -> Stepper:
    params, (grads,) = arrays
    optimizer = optgen.load(case.source)(params, **case.settings)
    step = functools.partial(optimizer.step, grads, **case.inputs)
    return lambda: (step(), jax.block_until_ready(optimizer.params))  # type: ignore[no-untyped-call]


def adapter_step(case: BenchCase, device: str, arrays: ParamsAndGrads) -> Stepper:
    transformation = optgen.optax.load(case.source)(**_renamed(case.settings))
    return _jitted(arrays, device, transformation.init, functools.partial(transformation.step, **case.inputs))


def _renamed(settings: Any) -> dict[str, Any]:
    return {"learning_rate" if name == "lr" else name: value for name, value in settings.items()}


def peer_step(case: BenchCase, device: str, peer: Callable[..., Any], arrays: ParamsAndGrads) -> Stepper:
    settings = _renamed({"lr": 1e-3} | rule_settings(case))
    settings |= {f"b{index}": beta for index, beta in enumerate(settings.pop("betas", ()), 1)}
    transformation = peer(**accepted(peer, settings))
    if (max_norm := case.settings.get("max_grad_norm")) is not None:
        transformation = optax.chain(optax.clip_by_global_norm(max_norm), transformation)

    extra = {"value": case.inputs["loss"]} if case.inputs else {}

    def step(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = transformation.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return _jitted(arrays, device, transformation.init, step)


def _jitted(
    arrays: ParamsAndGrads, device: str, init: Callable[[Any], Any], step: Callable[..., tuple[Any, Any]]
) -> Stepper:
    params, (grads,) = arrays
    # Copied, since a state that starts as the params themselves could not be donated beside them.
    carry = params, jax.tree.map(lambda array: array.copy(), init(params))

    @functools.partial(jax.jit, donate_argnums=0)
    def run(carry: Any, grads: Any) -> Any:
        def body(index: Any, carry: Any) -> Any:
            # Tied to the index, so that no work on the gradients can be hoisted out of the loop.
            fresh, _ = jax.lax.optimization_barrier((grads, index))  # type: ignore[no-untyped-call]
            return step(fresh, carry[1], carry[0])

        return step(grads, carry[1], carry[0]) if LOOP[device] == 1 else jax.lax.fori_loop(0, LOOP[device], body, carry)

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(run(carry, grads))  # type: ignore[no-untyped-call]

    return call
