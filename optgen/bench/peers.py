"""Other libraries' optimizers that do the work of a catalogue rule, and how a case's settings reach them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from optgen.bench.case import BenchCase
from optgen.bench.devices import optional_module
from optgen.errors import SettingError
from optgen.language.builtins import RUNTIME_SETTINGS


class Peer(NamedTuple):
    path: str  # of its class
    arguments: Mapping[str, Any] = {}
    group: Mapping[str, Any] = {}  # the settings that it takes only in a group, with the rule's defaults


# Rules that differ from these only in details which cost nothing.
_ALIKE = {
    **dict.fromkeys(("ort_adamw", "hf_adam_weight_decay"), "adamw"),
    **dict.fromkeys(("tpu_adam", "sparse_adam"), "adam"),
    **{f"tpu_{name}": name for name in ("sgd", "adagrad", "adadelta", "rmsprop")},
}
_MOMENTUM = ("classical_momentum", "declearn_momentum", "tpu_momentum")
_TORCH_NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD"
_DENSE = {
    **{name.lower(): Peer(f"torch.optim.{name}") for name in _TORCH_NAMES.split()},
    **dict.fromkeys(_MOMENTUM, Peer("torch.optim.SGD", {"momentum": 0.9})),
    "tpu_centered_rmsprop": Peer("torch.optim.RMSprop", {"centered": True, "momentum": 0.9}),
    "adabelief": Peer("timm.optim.AdaBelief", {"rectify": False}),
    "adan": Peer("timm.optim.Adan"),
    "adopt": Peer("timm.optim.Adopt"),
    "cautious_adamw": Peer("timm.optim.AdamWLegacy", {"caution": True}),
    "cautious_lion": Peer("timm.optim.Lion", {"caution": True, "weight_decay": 1e-3}),
    "lamb": Peer("timm.optim.Lamb", {"max_grad_norm": None, "always_adapt": True}),
    "lars": Peer("timm.optim.Lars", {"lr": 1e-3, "momentum": 0.9, "always_adapt": True}),
    "lion": Peer("timm.optim.Lion"),
    "mars": Peer("timm.optim.Mars"),
    "novograd": Peer("timm.optim.NvNovoGrad"),
}
_LOW_RANK = {"rank": 128, "update_proj_gap": 50, "scale": 1, "projection_type": "std"}
_PYTORCH_OPTIMIZER = {
    "cautious_lion": Peer("pytorch_optimizer.Lion", {"cautious": True, "weight_decay": 1e-3}),
    "adamuon": Peer("pytorch_optimizer.AdaMuon", group={"use_muon": True}),
    "apollo": Peer("pytorch_optimizer.APOLLO", group=_LOW_RANK),
    "galore": Peer("pytorch_optimizer.GaLore", group=_LOW_RANK),
    "kl_soap": Peer("pytorch_optimizer.KLSOAP"),
    "psgd_kron": Peer("pytorch_optimizer.Kron"),
    "scion": Peer("pytorch_optimizer.SCION"),
    "shampoo": Peer("pytorch_optimizer.ScalableShampoo"),
    "soap": Peer("pytorch_optimizer.SOAP"),
    "splus": Peer("pytorch_optimizer.SPlus"),
}
# HeavyBall is fastest with its whole step compiled. By default it also drops the gradients, which the bench reuses.
_WHOLE_STEP = {"compile_step": True, "consume_grad": False}
_HEAVYBALL = {
    "adamw": Peer("heavyball.AdamW", _WHOLE_STEP),
    "cautious_adamw": Peer("heavyball.AdamW", {"caution": True, **_WHOLE_STEP}),
    "muon": Peer("heavyball.Muon", _WHOLE_STEP),
    "nadam": Peer("heavyball.NAdam", _WHOLE_STEP),
    "rmsprop": Peer("heavyball.RMSprop", _WHOLE_STEP),
    "soap": Peer("heavyball.SOAP", {"precondition_frequency": 10, "max_precond_dim": 10000, "consume_grad": False}),
}
_EIGHT_BIT = (
    {name.lower(): Peer(f"flashoptim.Flash{name}") for name in ("Adam", "AdamW", "Lion", "SGD")},
    {name.lower(): Peer(f"bitsandbytes.optim.{name}8bit") for name in ("Adam", "AdamW", "AdEMAMix", "Lion", "SGD")},
)
_SPARSE = {
    "adam": Peer("torch.optim.SparseAdam"),
    "adagrad": Peer("torch.optim.Adagrad"),
    "sgd": Peer("torch.optim.SGD"),
}
_FBGEMM = {"adam": "ADAM", "adagrad": "EXACT_ADAGRAD", "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD", "sgd": "EXACT_SGD"}
# optax's lookahead wraps another optimizer, its sophia needs the loss, and its muon is Muon and AdamW together.
_OPTAX_NAMES = {"lookahead": "", "sophia": "", "muon_adamw": "muon", "optimistic_adam": "optimistic_adam_v2"}


def torch_peers(case: BenchCase) -> Iterator[tuple[str, Callable[..., Any], Mapping[str, Any]]]:
    """Yields the package, class and fixed arguments of each torch peer that is installed."""
    rule = _ALIKE.get(case.rule, case.rule)
    if case.workload.ids:
        peers = [_SPARSE.get(rule)] if case.settings["lazy"] else []
    else:
        others = _EIGHT_BIT if case.settings.get("state_dtype") == "int8" else (_PYTORCH_OPTIMIZER, _HEAVYBALL)
        peers = [table.get(rule) for table in (_DENSE, *others)]
    for peer in filter(None, peers):
        module, _, name = peer.path.rpartition(".")
        if (found := getattr(optional_module(module), name, None)) is not None:
            yield module.partition(".")[0], _in_one_group(found, peer.group) if peer.group else found, peer.arguments
    if rule == "lookahead_agc_adamw" and not case.workload.ids:
        if timm := optional_module("timm.optim.lookahead"):
            clip = optional_module("timm.utils.agc").adaptive_clip_grad
            yield "timm", functools.partial(_clipped_lookahead, timm.Lookahead, clip), {}
        if package := optional_module("pytorch_optimizer"):

            def clip_each(params: Any) -> None:
                for param in params:
                    param.grad.copy_(package.agc(param.detach(), param.grad))

            yield "pytorch_optimizer", functools.partial(_clipped_lookahead, package.Lookahead, clip_each), {}


def _in_one_group(peer: Callable[..., Any], group: Mapping[str, Any]) -> Callable[..., Any]:
    """Wraps a peer that takes some settings only in a group, so that it takes them as arguments."""

    def make(params: Any, **settings: Any) -> Any:
        own = {name: settings.pop(name, default) for name, default in group.items()}
        return peer([{"params": params, **own}], **settings)

    names = {**inspect.signature(peer).parameters, **group}
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    make.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return make


def _clipped_lookahead(lookahead: Any, clip: Callable[[Any], None], params: Any) -> Any:
    """Puts a peer's Lookahead and its clipping around the fastest AdamW that torch has."""
    import torch

    inner = torch.optim.AdamW(params, fused=True)
    inner.register_step_pre_hook(lambda *_: clip(params))
    return lookahead(inner, k=5)


def fbgemm_rule(case: BenchCase) -> str | None:
    return _FBGEMM.get(_ALIKE.get(case.rule, case.rule)) if case.workload.ids and case.settings["lazy"] else None


def optax_peer(case: BenchCase) -> Callable[..., Any] | None:
    import optax

    rule = _ALIKE.get(case.rule, case.rule)
    if case.workload.ids:
        return None
    if rule in _MOMENTUM:
        return functools.partial(optax.sgd, momentum=0.9)
    if rule == "polyak_sgd":
        return lambda learning_rate: optax.polyak_sgd(max_learning_rate=learning_rate)
    name = _OPTAX_NAMES.get(rule, rule)
    found: Callable[..., Any] | None = getattr(optax, name, None) or getattr(optax.contrib, name, None)
    return found if inspect.isfunction(found) or isinstance(found, functools.partial) else None


def rule_settings(case: BenchCase) -> dict[str, Any]:
    """Returns the settings that a peer has to honour, apart from clipping, which goes in front of it."""
    return {name: value for name, value in case.settings.items() if name not in (*RUNTIME_SETTINGS, "max_grad_norm")}


def accepted(peer: Callable[..., Any] | None, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Raises unless the peer takes them all: one that skipped some work would win unfairly."""
    for name in settings:
        if peer is None or name not in inspect.signature(peer).parameters:
            raise SettingError(f"it has no `{name}`")
    return settings
