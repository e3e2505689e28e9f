"""Chooses who runs a case, from what was asked for and what is installed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from optgen.bench.case import BenchCase, Contender, ParamsAndGrads, Stepper, jax_arrays, numpy_arrays, torch_arrays
from optgen.bench.devices import Device, optional_module
from optgen.bench.peers import optax_peer
from optgen.errors import BackendError, SettingError
from optgen.language.diagnostics import listing
from optgen.optimizer import load

PEERS = (
    "torch",
    "torch foreach",
    "torch fused",
    "timm",
    "timm foreach",
    "pytorch_optimizer",
    "heavyball",
    "flashoptim",
    "bitsandbytes",
    "fbgemm",
    "optax",
)
_NEEDS = {"step": "numpy", "torch": "torch", "optax": "optax"}


@dataclass(frozen=True)
class Lineup:
    interfaces: Sequence[str] = ()  # by default, those whose framework is installed
    backends: Sequence[str] = ()  # by default, the device's own
    peers: Sequence[str] = PEERS
    compiled: bool = False  # adds torch.compile
    replay: bool = False  # adds CUDA graphs

    def check(self, device: Device) -> None:
        for backend in self.backends:
            if backend not in device.backends:
                raise SettingError(f"the backends for {device.name} are {', '.join(device.backends)}, not {backend}")
        for peer in self.peers:
            if peer not in PEERS:
                raise SettingError(f"the peers are {listing(PEERS, 'and')}, not `{peer}`")
        if self.replay and device.name != "cuda":
            raise SettingError("replaying a CUDA graph needs a GPU")
        needed = [_NEEDS[interface] for interface in self.interfaces]
        for module in [*needed, *["optax"] * ("xla" in self.backends), *["torch"] * self.compiled]:
            if optional_module(module) is None:
                raise BackendError(f"timing this needs {module}, which is not installed")


def optimizer_step(case: BenchCase, shared: ParamsAndGrads, backend: str) -> Stepper:
    params, grads = shared
    optimizer, cycle = load(case.source)(params, **case.settings, backend=backend), itertools.cycle(grads)
    inputs = case.inputs
    return lambda: optimizer.step(next(cycle), **inputs)


def shared_arrays(case: BenchCase, device: Device) -> ParamsAndGrads:
    """Makes the params and gradients. They are torch's if it is installed, so that its optimizers can use them."""
    return torch_arrays(case, device.name) if optional_module("torch") else numpy_arrays(case)


def contenders_of(case: BenchCase, device: Device, lineup: Lineup, shared: ParamsAndGrads) -> Iterator[Contender]:
    """Yields everything to time for a case: first those that step the `shared` arrays, then those with their own."""
    interfaces = lineup.interfaces or tuple(_NEEDS)
    is_steady = case.workload.gradients == "steady"
    replay = lineup.replay and is_steady and not case.workload.bags
    has_torch = optional_module("torch") is not None
    if has_torch:
        from optgen.bench import with_torch

    for backend in lineup.backends or [device.name]:
        builders: dict[str, Callable[..., Stepper]] = {}
        if backend != "xla" and "step" in interfaces:
            builders["opt.step"] = functools.partial(optimizer_step, case, shared, backend)
        if backend != "xla" and "torch" in interfaces and has_torch:
            builders["optgen.torch"] = functools.partial(with_torch.adapter_step, case, shared, backend)
        for interface, build in builders.items():
            contender = Contender(f"{interface} ({backend})", "optgen", build, is_in_place=backend == device.name)
            yield contender
            if replay:
                captured = functools.partial(build, capturable=True) if interface == "optgen.torch" else build
                build_replay = functools.partial(with_torch.replayed, captured)
                yield replace(contender, name=f"{contender.name}, replayed", build=build_replay, is_replay=True)
    if has_torch and (lineup.peers or lineup.compiled):
        peers = with_torch.peer_contenders(case, shared, device.name, lineup.compiled, replay)
        yield from (peer for peer in peers if peer.name in lineup.peers or peer.name not in PEERS)

    # JAX has neither layouts nor addresses to vary, and its trees cannot lose a leaf.
    wants_jax = "optax" in interfaces or "xla" in lineup.backends or "optax" in lineup.peers
    if wants_jax and is_steady and not case.workload.channels_last and optional_module("optax") is not None:
        from optgen.bench import with_jax

        make_arrays = functools.partial(jax_arrays, case, device.name)
        in_jax = functools.partial(Contender, has_own_arrays=True, make_arrays=make_arrays)
        if "xla" in lineup.backends and "step" in interfaces:
            yield in_jax("opt.step (xla)", "optgen", functools.partial(with_jax.optimizer_step, case))
        looped = functools.partial(in_jax, steps_per_call=with_jax.LOOP[device.name])
        if "optax" in interfaces:
            yield looped("optgen.optax", "optgen", functools.partial(with_jax.adapter_step, case, device.name))
        if "optax" in lineup.peers and (factory := optax_peer(case)) is not None:
            yield looped("optax", "peer", functools.partial(with_jax.peer_step, case, device.name, factory))
