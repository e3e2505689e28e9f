"""`init` and `step` of an exported module: they check their arguments, and choose each tensor's variant."""

import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .core import Array, Arrays, Function, Model, Shape, Tensor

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


class Choice(NamedTuple):
    """Which tensors a variant is for."""

    fit: Function
    inputs: tuple[str, ...] = ()
    is_sparse: bool = False


def by_keyword(update: Function, /, **renamed: str) -> Function:
    """Adapts an `update(param, grad, state, ...)` to a `Variant`.

    `renamed` maps keywords to the settings' own names.
    """
    keywords = {key: renamed.get(key, key) for key in list(inspect.signature(update).parameters)[3:]}

    def call(tensor: Tensor, model: Model) -> Arrays:
        known, objects = tensor.hypers | tensor.inputs, {"tensor": tensor, "model": model}
        given = {key: objects[key] if key in objects else known[name] for key, name in keywords.items()}
        param, state = update(tensor.param, tensor.grad, tensor.state, **given)
        return {"param": param, **state}

    return call


@dataclass
class Standalone:
    library: Library
    rule: Any
    defaults: dict[str, Any]
    choices: list[Choice]  # one for each variant
    dtypes: tuple[str, ...]
    ranges: dict[str, str] = field(default_factory=dict)
    seed: float = 0
    model_inputs: tuple[str, ...] = ()
    input_shapes: Function = lambda shape, view: {}  # those of a tensor's own inputs
    model_layout: Layout = field(default_factory=dict)
    reports: tuple[str, ...] = ()

    def init(self, params: Any, given: dict[str, Any]) -> dict[str, Any]:
        known = self.known(self.checked(given))
        names, params, rebuild = self.library.flatten(params)
        layouts: list[Layout] = [{} for _ in params]
        for inputs in dict.fromkeys(choice.inputs for choice in self.choices):
            for name, param, layout in zip(names, params, layouts, strict=True):
                layout |= self.choose(name, param, known, inputs)[2] | layout
        layouts += [self.model_layout, dict.fromkeys(self.reports, ((), 0.0, "float64"))]
        full = self.library.full
        *tensors, model, reports = [{key: full(*each) for key, each in layout.items()} for layout in layouts]
        reports |= {key: rebuild([full((), 0.0, "float64") for _ in params]) for key in self.rule.tensor_reports}
        return {"tensors": rebuild(tensors), "model": model, "applied": full((), False, "bool"), "reports": reports}

    def step(self, params: Any, grads: Any, state: dict[str, Any], given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        allowed = dict.fromkeys(choice.inputs for choice in self.choices)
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
            grad = self.gradient(f"the gradient of parameter {name or index}", grad, param.shape)
            if self.library.is_refused_shard(param):
                raise ValueError(f"the rule depends on all of parameter {name or index}: call step() outside shard_map")
            variant, view, layout = self.choose(name, param, known, tuple(extra), isinstance(grad, tuple))
            own = self.held(f"parameter {name or index}", own, layout)
            read = {key: array(items[index]) for key, items in inputs.items()}
            for key, shape in self.input_shapes(param.shape, view).items():
                if key in read and read[key].shape != shape:
                    raise ValueError(f"`{key}` for parameter {name or index} must be an array of shape {shape}")
            tensors.append(Tensor(variant, index, param.shape, view, owned(param), grad, own, hypers, read))
        model = self.held("the model", state["model"], self.model_layout)
        arrays, model, applied, reports = self.library.run(self.rule, tensors, hypers, model)
        reports |= {key: rebuild(reports[key]) for key in self.rule.tensor_reports}
        params = rebuild([each.pop("param") for each in arrays])
        return params, {"tensors": rebuild(arrays), "model": model, "applied": applied, "reports": reports}

    def update(self, param: Array, grad: Any, state: Arrays, given: dict[str, Any]) -> tuple[Array, Arrays]:
        """Steps one tensor, whose state also holds the model's, under names that start with `model.`."""
        inputs = {key for choice in self.choices for key in choice.inputs if key not in self.model_inputs}
        if state:
            own = dict(state)
            whole: dict[str, Any] = {
                "tensors": [own],
                "model": {key: own.pop(f"model.{key}") for key in self.model_layout},
            }
        else:
            whole = self.init([param], {key: given[key] for key in given.keys() & self.defaults})
        given = {key: [x] if key in inputs and x is not None else x for key, x in given.items()}
        (param,), whole = self.step([param], [grad], whole, given)
        return param, whole["tensors"][0] | {f"model.{key}": x for key, x in whole["model"].items()}

    def gradient(self, what: str, grad: Any, shape: Shape) -> Any:
        """Checks a gradient, and returns it as an array, or as a tuple of arrays if it is sparse."""
        if not isinstance(grad, tuple):
            if grad is None or np.shape(grad) != shape:
                raise ValueError(f"{what} must be an array of shape {shape}")
            return self.library.array(grad)
        if not any(choice.is_sparse for choice in self.choices):
            raise ValueError(f"{what} is a tuple, but this module takes no sparse rows: compile it with --sparse")
        grad = [x if x is None or self.library.is_traced(x) else np.asarray(x) for x in grad]
        self.rule.variants[-1].check(what, grad, shape, self.library.is_traced)
        return tuple(None if x is None else self.library.array(x) for x in grad)

    def held(self, owner: str, state: Arrays, layout: Layout) -> Arrays:
        """Checks a state, and gives it the dtypes of `init`: an integer put there would truncate what a step stores."""
        for key, (like, _, _) in layout.items():
            shape = like if isinstance(like, tuple) else like.shape
            if key not in state or np.shape(state[key]) != shape:
                raise ValueError(f"the state `{key}` of {owner} must be an array of shape {shape}, as init() makes it")
        return {key: self.library.owned(x, layout[key][2] if key in layout else None) for key, x in state.items()}

    @np.errstate(all="ignore")
    def choose(
        self, name: Any, param: Array, known: Arrays, inputs: tuple[str, ...], is_sparse: bool = False
    ) -> tuple[Any, Shape, Layout]:
        if param.dtype not in self.dtypes:
            raise ValueError(f"this module takes {' or '.join(self.dtypes)}, not {param.dtype}: see compile's --dtype")
        for variant, (fit, *kind) in zip(self.rule.variants, self.choices, strict=True):
            if kind == [inputs, is_sparse] and (fitted := fit(param, name, known)):
                return variant, *fitted
        raise ValueError(
            f"this module was not compiled for a tensor of shape {param.shape} with these hypers "
            "(a hyper that decides whether a state exists must stay a plain number, on its default's side)"
        )

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        known = self.known(given)
        for name, value in given.items():
            if name not in self.defaults:
                raise TypeError(f"there is no hyper `{name}`; there are {', '.join(self.defaults)}")
            if form(value) != form(default := self.defaults[name]):
                raise ValueError(f"`{name}` was compiled in the form {default}: compile again to give it {value}")
            if name in self.ranges and name in known and not all(is_in(self.ranges[name], x) for x in numbers(value)):
                raise ValueError(f"`{name}` must be in {self.ranges[name]}, not {value}")
        return self.defaults | given | {"seed": self.seed}

    def known(self, hypers: dict[str, Any]) -> dict[str, Any]:
        """Picks the hypers whose numbers can be tested now, since they are neither missing nor traced."""
        is_traced = self.library.is_traced
        return {key: x for key, x in hypers.items() if not any(n is ... or is_traced(n) for n in numbers(x))}


def is_in(interval: str, x: float) -> bool:
    """Whether the number lies in an interval that is written as in a spec, such as "[0, 1)"."""
    lower, upper = map(float, interval[1:-1].split(","))
    return lower < x < upper or (x == lower and interval[0] == "[") or (x == upper and interval[-1] == "]")


def form(value: Any) -> Any:
    return [form(item) for item in value] if isinstance(value, tuple | list) else value is None


def numbers(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [number for item in value for number in numbers(item)]
    return [] if value is None else [value]


def reduced(view: Shape, *from_end: int) -> Shape:
    return tuple(1 if len(view) - axis in from_end else length for axis, length in enumerate(view))

# optgen replaces this file only while it is unedited: 1ad0162e7eff6fc4
