"""`init` and `step` of an exported module: they check their arguments, and choose each tensor's variant."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .core import Array, Arrays, Function, Shape, Tensor

Layout = dict[str, tuple[Any, float, str]]  # for each state: an array or shape that it is like, its fill, its dtype


class Library(NamedTuple):
    """What differs between NumPy and JAX."""

    array: Function
    owned: Function  # an array of a given dtype, which `run` may overwrite
    full: Function
    flatten: Function  # the names, the arrays, and a function that puts such a list back in the params' structure
    leaves_like: Function
    run: Function  # each tensor's new arrays, the model's new state, whether the step applied, and its reports
    is_traced: Function = lambda number: False
    is_refused_shard: Function = lambda param: False


@dataclass
class Standalone:
    library: Library
    rule: Any
    defaults: dict[str, Any]
    choices: list[tuple[tuple[str, ...], Function]]  # for each variant: the inputs that it takes, and its `fit`
    dtype: str
    ranges: dict[str, tuple[str, Function]]
    seed: float
    model_inputs: tuple[str, ...]
    model_layout: Layout
    reports: tuple[str, ...]

    def init(self, params: Any, given: dict[str, Any]) -> dict[str, Any]:
        known = self.known(self.checked(given))
        names, params, rebuild = self.library.flatten(params)
        layouts: list[Layout] = [{} for _ in params]
        for inputs in dict.fromkeys(inputs for inputs, _ in self.choices):
            for name, param, layout in zip(names, params, layouts, strict=True):
                layout |= self.choose(name, param, known, inputs)[2] | layout
        layouts += [self.model_layout, dict.fromkeys(self.reports, ((), 0.0, "float64"))]
        full = self.library.full
        *tensors, model, reports = [{key: full(*each) for key, each in layout.items()} for layout in layouts]
        return {"tensors": rebuild(tensors), "model": model, "applied": full((), False, "bool"), "reports": reports}

    def step(self, params: Any, grads: Any, state: dict[str, Any], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        allowed = dict.fromkeys(inputs for inputs, _ in self.choices)
        extra = {key: x for key in sorted(set().union(*allowed)) if (x := given.pop(key, None)) is not None}
        if tuple(extra) not in allowed:
            raise TypeError(f"step() takes the inputs {' or '.join(map(str, allowed))}, not {tuple(extra)}")
        hypers = self.checked(given) | {key: extra[key] for key in self.model_inputs}
        if missing := [key for key, value in hypers.items() if any(x is ... for x in numbers(value))]:
            raise TypeError(f"step() needs a value for `{missing[0]}`")
        leaves_like, array, owned = self.library.leaves_like, self.library.array, self.library.owned
        grads, states = leaves_like(params, grads), leaves_like(params, state["tensors"])
        inputs = {key: leaves_like(params, tree) for key, tree in extra.items() if key not in self.model_inputs}
        names, params, rebuild = self.library.flatten(params)
        tensors, known = [], self.known(hypers)
        for index, (name, param, grad, own) in enumerate(zip(names, params, grads, states, strict=True)):
            if np.shape(grad) != param.shape or grad is None:
                raise ValueError(f"the gradient of parameter {name or index} must be an array of shape {param.shape}")
            if self.library.is_refused_shard(param):
                raise ValueError(f"the rule depends on all of parameter {name or index}: call step() outside shard_map")
            variant, view, layout = self.choose(name, param, known, tuple(extra))
            own, read = self.held(own, layout), {key: array(items[index]) for key, items in inputs.items()}
            tensors.append(Tensor(variant, index, param.shape, view, owned(param), array(grad), own, hypers, read))
        model = self.held(state["model"], self.model_layout)
        arrays, model, applied, reports = self.library.run(self.rule, tensors, hypers, model)
        params = rebuild([each.pop("param") for each in arrays])
        return params, {"tensors": rebuild(arrays), "model": model, "applied": applied, "reports": reports}

    def held(self, state: Arrays, layout: Layout) -> Arrays:
        """The state in the dtypes that `init` gives it. An integer put there would truncate what a step stores."""
        return {key: self.library.owned(x, layout[key][2] if key in layout else None) for key, x in state.items()}

    @np.errstate(all="ignore")
    def choose(self, name: Any, param: Array, known: Arrays, inputs: tuple[str, ...]) -> tuple[Any, Shape, Layout]:
        for variant, (taken, fit) in zip(self.rule.variants, self.choices, strict=True):
            if param.dtype == self.dtype and inputs == taken and (fitted := fit(param, name, known)):
                return variant, *fitted
        raise ValueError(
            f"this module was not compiled for a {param.dtype} tensor of shape {param.shape} with these hypers "
            "(a hyper that decides whether a state exists must stay a plain number, on its default's side)"
        )

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        known = self.known(given)
        for name, value in given.items():
            if name not in self.defaults:
                raise TypeError(f"there is no hyper `{name}`; there are {', '.join(self.defaults)}")
            if form(value) != form(default := self.defaults[name]):
                raise ValueError(f"`{name}` was compiled in the form {default}: compile again to give it {value}")
            if name in self.ranges and name in known and not all(map(self.ranges[name][1], numbers(value))):
                raise ValueError(f"`{name}` must be in {self.ranges[name][0]}, not {value}")
        return self.defaults | given | {"seed": self.seed}

    def known(self, hypers: dict[str, Any]) -> dict[str, Any]:
        """Those whose numbers can be tested now."""
        is_traced = self.library.is_traced
        return {key: x for key, x in hypers.items() if not any(n is ... or is_traced(n) for n in numbers(x))}


def form(value: Any) -> Any:
    return [form(item) for item in value] if isinstance(value, tuple | list) else value is None


def numbers(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [number for item in value for number in numbers(item)]
    return [] if value is None else [value]


def reduced(view: Shape, *from_end: int) -> Shape:
    return tuple(1 if len(view) - axis in from_end else length for axis, length in enumerate(view))
