"""A class's constructor: its signature, the keys of its groups, and what it refuses."""

from __future__ import annotations

import inspect
import itertools
import keyword
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from optgen.errors import SettingError
from optgen.language.settings import all_settings, refuse_unknown
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_live_settings, with_runtime_defaults
from optgen.lowering.locality import reads_shape
from optgen.plan.binding import Binding
from optgen.plan.driver import plan_one_group
from optgen.plan.settings import RuntimeSettings, check_runtime_settings
from optgen.plan.step import Step
from optgen.plan.tensors import typical_tensor
from optgen.runtime.groups import has_schedule
from optgen.torch.distributed import is_flattened
from optgen.torch.errors import UnsupportedError, translated

# These pick among torch's implementations. Every step here is fused and can be captured.
_FLAGS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
RUNTIME_DEFAULTS = {**RuntimeSettings._field_defaults, "backend": None}
# Keys of the first group that are state, not settings: torch.distributed allows only parameters as keys of `state`.
MODEL_STATE = "model_state"
CALLS = "schedule_calls"  # if any hyper is a schedule
EVALUATING = "is_evaluating"  # if the rule has weights to evaluate with
PROGRESS = (MODEL_STATE, CALLS, EVALUATING)
# A group holds these only if they are given, so that a distributed checkpoint without them loads.
_MATRIX_LAYOUT = ("stacked", "stacked_names", "output_axis")
_Parameter = inspect.Parameter


class Arguments:
    """Binds and checks the constructor's arguments for one spec.

    Groups hold the keys of torch's class, or else the spec's own settings, and any other only if it was given. The
    distributed checkpoint matches groups key by key, so this is what lets it load one that torch's class saved.
    """

    def __init__(self, spec: Spec, peer: type[torch.optim.Optimizer] | None) -> None:
        """`peer` is the class of torch.optim that this one stands in for."""
        self.spec, self.peer = spec, peer
        for name, setting in spec.settings.items():
            if name in (("closure",) if setting.kind == "input" else ("param_names", *PROGRESS)):
                raise SettingError(f"a torch optimizer has its own use for `{name}`: rename it in {spec.source.path}")
        settings = all_settings(spec, "hyper", "option")
        defaults = {name: _Parameter.empty if each.required else each.default for name, each in settings.items()}
        self._known = defaults | RUNTIME_DEFAULTS
        if peer is None:
            self._keys = {name: default for name, default in defaults.items() if name in spec.settings}
            leading = _positional(self._keys)
            if "stacked" in spec.settings:
                self._keys = {name: default for name, default in self._keys.items() if name not in _MATRIX_LAYOUT}
        else:
            self._keys = peer([_matrix()]).defaults  # type: ignore[call-arg]
            leading = list(inspect.signature(peer).parameters.values())
        self._leading = [parameter.name for parameter in leading]
        others = [
            _Parameter(name, _Parameter.KEYWORD_ONLY, default=default)
            for name, default in (_FLAGS | {"in_backward": False} | self._known).items()
            if name not in self._leading and _is_spellable(name)
        ]
        if not all(map(_is_spellable, defaults)):
            others.append(_Parameter("_settings", _Parameter.VAR_KEYWORD))
        self.signature = inspect.Signature([_Parameter("self", _Parameter.POSITIONAL_ONLY), *leading, *others])
        self._accepted = dict.fromkeys([*self._leading, *_FLAGS, "in_backward", *self._known])
        # torch's class has these in its groups, but the user cannot choose them: AdamW's decoupled_weight_decay is one.
        self.fixed = {name: value for name, value in self._keys.items() if name not in self._accepted}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the parameters, and the defaults for their groups."""
        refuse_unknown(kwargs, self._accepted, self.spec.name)
        spelled = {name: value for name, value in kwargs.items() if _is_spellable(name)}
        with translated():
            given = dict(self.signature.bind(None, *args, **spelled).arguments)
            del given["self"]
            params = given.pop("params")
            if self.peer is not None:
                plain = {name: v for name, v in given.items() if name in self._leading and not has_schedule(v)}
                self.peer([_matrix()], **plain)
        defaults = {**self._keys, **given, **{name: kwargs[name] for name in kwargs if name not in spelled}}
        return params, {name: value for name, value in defaults.items() if value is not _Parameter.empty}

    def check_params(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Refuses the parameters that torch's class refuses, or else those that break the rule's requirements."""
        if self.peer is not None:
            # torch's class sees stand-ins, as it may allocate state for them.
            stand_ins = [
                {"params": [_matrix() if self._is_for_rule(p) else _stand_in(p) for p in group["params"]]}
                for group in groups
            ]
            with translated():
                self.peer(stand_ins)  # type: ignore[call-arg]
        for group in groups:
            self.plan_of(group, (each for each in named_params(group) if self._is_for_rule(each[1])))

    def check_complex(self, groups: Sequence[Mapping[str, Any]], stepped: Container[torch.Tensor]) -> None:
        """Refuses complex parameters by their own shapes, before the rule can complain of their real views' shapes."""
        for group in groups:
            params = [(name, param) for name, param in named_params(group) if param.is_complex() and param in stepped]
            for binding in self.plan_of(group, params).bindings if params else ():
                refuse_complex(self.spec.name, binding)

    def plan_of(self, group: Mapping[str, Any], params: Iterable[tuple[str | None, torch.Tensor]]) -> Step:
        """Plans a step for some of a group's named parameters. Raises if the rule refuses one."""
        tensors = [typical_tensor("float32", tuple(param.shape), name) for name, param in params]
        return plan_one_group(self.spec, with_runtime_defaults(self.spec, self.resolve(group)), tensors, "numpy")

    def _is_for_rule(self, param: torch.Tensor) -> bool:
        """Whether the rule checks this shape, and not torch's class.

        torch's Muon refuses stacks that the rule takes.
        """
        if self.peer is None:
            return is_trainable(param) and not is_flattened(param)
        return "stacked" in self.spec.settings and not torch.nn.parameter.is_lazy(param) and param.ndim > 2

    def resolve(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Checks a group, and returns every setting that the engine reads."""
        if group.get("differentiable") and "differentiable" not in self._known:
            raise UnsupportedError("differentiable=True is not supported: autograd cannot see into a generated kernel")
        for name, value in self.fixed.items():
            if group.get(name, value) != value:
                raise SettingError(f"{self.spec.name} always has {name}={value!r}")
        given = {name: value for name, value in group.items() if name in self._known}
        settings = RUNTIME_DEFAULTS | resolve_live_settings(self.spec, given)
        check_runtime_settings(with_runtime_defaults(self.spec, settings))
        return settings


def refuse_complex(rule: str, binding: Binding) -> None:
    """Refuses a rule that reads the shape, since it would see a complex tensor as a real one with an extra axis."""
    if reads_shape(binding.lowered):
        raise UnsupportedError(
            f"{rule.capitalize()} does not support complex parameters: its rule depends on the tensor's axes"
        )


def is_trainable(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def named_params(group: Mapping[str, Any]) -> Iterator[tuple[str | None, torch.Tensor]]:
    return zip(group.get("param_names") or itertools.repeat(None), group["params"], strict=False)


def _positional(defaults: Mapping[str, Any]) -> list[inspect.Parameter]:
    """Makes the settings positional in the spec's order, up to the first one that Python does not allow there."""
    parameters = [_Parameter("params", _Parameter.POSITIONAL_OR_KEYWORD)]
    for name, default in defaults.items():
        if not _is_spellable(name) or (default is _Parameter.empty and parameters[-1].default is not _Parameter.empty):
            break
        parameters.append(_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return parameters


def _is_spellable(name: str) -> bool:
    """Whether a signature can hold the name. One such as `lambda` is given as `**{"lambda": 0.1}`."""
    return name != "self" and not keyword.iskeyword(name)


def _matrix() -> torch.Tensor:
    return torch.empty(1, 1, device="meta")


def _stand_in(param: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(param):
        return _matrix()
    return param.detach() if param.is_sparse else torch.empty(param.shape, dtype=param.dtype, device="meta")
