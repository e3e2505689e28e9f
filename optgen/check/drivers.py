"""Steps a case's tensors through one of the public interfaces: `Optimizer`, or the adapter for torch or optax."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optgen.check.case import IDS, OFFSETS, POOLED, WEIGHTS, Case
from optgen.check.intervals import Array
from optgen.check.oracle import report_of
from optgen.ir.program import STEP
from optgen.language.settings import all_settings
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_settings
from optgen.optimizer import optimizer_class
from optgen.rows import PADDING_ID, Bags, Rows
from optgen.runtime.libraries import to_numpy

StepArrays = Sequence[Mapping[str, Any]]  # each tensor's arrays for a step, as `Case.draw` names them


def gradient(arrays: Mapping[str, Any]) -> Any:
    if POOLED in arrays:
        return Bags(arrays[IDS], arrays.get(OFFSETS), arrays[POOLED], arrays.get(WEIGHTS))
    return Rows(arrays[IDS], arrays["grad"]) if IDS in arrays else arrays.get("grad")


class InterfaceDriver:
    """Takes a case's steps through one interface, and shows its params, state and reports."""

    params: list[Any]
    reports: Mapping[str, Any]  # of the last step; one of the tensor level has an entry for each tensor

    def __init__(self, spec: Spec, case: Case) -> None:
        self._spec, self._case = spec, case

    def _take_reports(self, reports: Mapping[str, Any], keys: Sequence[Any]) -> None:
        flat = {name: report for name, report in reports.items() if not isinstance(report, dict)}
        for name in reports.keys() - flat.keys():
            flat |= {report_of(name, at): x for at, x in enumerate(map(reports[name].get, keys)) if x is not None}
        self.reports = flat

    def step(self, given: StepArrays, keywords: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def states(self) -> list[Mapping[str, Any]]:
        """Returns each tensor's state, and last the model's."""
        raise NotImplementedError

    def variables(self) -> list[dict[str, Array]]:
        """Returns copies of `states`, with each tensor's param among them."""
        variables = [{name: to_numpy(array).copy() for name, array in state.items()} for state in self.states()]
        for arrays, param in zip(variables, self.params, strict=False):
            arrays["param"] = to_numpy(param).copy()
        return variables

    def _split(self, given: StepArrays, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Splits a step's keywords into hypers and inputs.

        An input finer than the model has an entry for each tensor.
        """
        declared = all_settings(self._spec, "input")
        inputs = {
            name: value if declared[name].level == "model" else self._by_key([arrays.get(name) for arrays in given])
            for name, value in keywords.items()
            if name in declared
        }
        return {name: value for name, value in keywords.items() if name not in inputs}, inputs

    def _by_key(self, items: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._case.keys, items, strict=True))


class CoreDriver(InterfaceDriver):
    """Drives `Optimizer` on one backend."""

    def __init__(self, spec: Spec, case: Case, params: list[Any], backend: str) -> None:
        super().__init__(spec, case)
        self.params = params
        grouped = [key for key, tensor in zip(case.keys, case.tensors, strict=True) if tensor.grouped]
        groups = [{"params": grouped, **case.group}] if grouped else []
        self._optimizer = optimizer_class(spec)(self._by_key(params), groups, backend=backend, **case.settings)
        for state in self.states():
            if case.earlier_steps and STEP.name in state:
                state[STEP.name] = np.array(float(case.earlier_steps))

    def step(self, given: StepArrays, keywords: Mapping[str, Any]) -> Any:
        hypers, inputs = self._split(given, keywords)
        updated = self._optimizer.step(self._by_key(list(map(gradient, given))), **hypers, **inputs)
        self._take_reports(self._optimizer.reports, self._case.keys)
        return updated

    def states(self) -> list[Any]:
        return [*self._optimizer.state.values(), self._optimizer.model_state]


class TorchDriver(InterfaceDriver):
    """Drives `optgen.torch`. Each tensor has its own group, which keeps the order that their noise depends on."""

    @staticmethod
    def fitted(case: Case) -> Case:
        """Returns the nearest case that torch can express: no negative strides, and one dtype for a param and grad."""

        def forwards(layout: str) -> str:
            return "strided" if layout == "reversed" else layout

        tensors = tuple(
            replace(t, grad_dtype=t.dtype, layout=forwards(t.layout), grad_layout=forwards(t.grad_layout))
            for t in case.tensors
        )
        return replace(case, tensors=tensors, earlier_steps=0)

    def __init__(self, spec: Spec, case: Case, params: list[Array]) -> None:
        from optgen.runtime.libraries.torch import from_numpy
        from optgen.torch.classes import spec_class

        super().__init__(spec, case)
        self.params = [from_numpy(param).requires_grad_() for param in params]
        groups = [
            {"params": [(key, param)], **(case.group if tensor.grouped else {})}
            for key, param, tensor in zip(case.keys, self.params, case.tensors, strict=True)
        ]
        self._optimizer: Any = spec_class(spec)(groups, **case.settings)

    def step(self, given: StepArrays, keywords: Mapping[str, Any]) -> None:
        import torch

        from optgen.runtime.libraries.torch import from_numpy
        from optgen.runtime.libraries.torch_pooled import PooledGradient

        given = [{name: from_numpy(array) for name, array in arrays.items()} for arrays in given]
        for param, arrays in zip(self.params, given, strict=True):
            grad = arrays.get("grad")
            if POOLED in arrays:
                grad = PooledGradient(param, [gradient(arrays)])
            elif IDS in arrays:
                is_real = arrays[IDS] != PADDING_ID  # torch has no way to mark padding.
                ids, values = arrays[IDS][is_real][None], arrays["grad"][is_real]
                grad = torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)
            param.grad = grad
        hypers, inputs = self._split(given, keywords)
        groups = self._optimizer.param_groups
        known = all_settings(self._spec, "hyper", "option")
        usual = [resolve_settings(self._spec, {k: x for k, x in group.items() if k in known}) for group in groups]
        for group in groups:
            group.update(hypers)
        self._optimizer.step(**{k: list(x.values()) if isinstance(x, dict) else x for k, x in inputs.items()})
        self._take_reports(self._optimizer.reports, self.params)
        for group, settings in zip(groups, usual, strict=True):
            group.update({name: settings[name] for name in hypers})

    def states(self) -> list[Mapping[str, Any]]:
        states = [self._optimizer.state.get(param, {}) for param in self.params]
        return [*({k: x for k, x in state.items() if x is not None} for state in states), self._optimizer.model_state]


class OptaxDriver(InterfaceDriver):
    """Drives `optgen.optax`, through `update` and `step` by turns where the gradients are dense."""

    @staticmethod
    def fitted(case: Case) -> Case:
        """Returns the nearest case that optax can express: it has no groups, and every leaf always has a gradient."""
        ungrouped = [tensor for tensor in case.tensors if not tensor.grouped]
        tensors = tuple(
            replace(tensor, grouped=False, grads=tuple(kind or "normal" for kind in tensor.grads))
            for tensor in ungrouped or case.tensors
        )
        settings = case.settings if ungrouped else {**case.settings, **case.group}
        return replace(case, tensors=tensors, settings=settings, group={}, earlier_steps=0)

    def __init__(self, spec: Spec, case: Case, params: list[Array]) -> None:
        import jax

        super().__init__(spec, case)
        self._precision = functools.partial(jax.enable_x64, case.has_float64)
        self._calls = 0
        with self._precision():
            self.params = list(map(jax.numpy.array, params))
            self._state = self._transformation({}).init(self._by_key(self.params))

    def _transformation(self, hypers: Mapping[str, Any]) -> Any:
        from optgen.optax.factory import spec_factory

        # Every option is spelled out, since this adapter has defaults of its own.
        usual = resolve_settings(self._spec, self._case.settings)
        options = {name: usual[name] for name in all_settings(self._spec, "option")}
        # On an accelerator it would also default to bfloat16 products, which the reference does not expect.
        options["matmul_dtype"] = usual.get("matmul_dtype") or ("float64" if self._case.has_float64 else "float32")
        settings = {**options, **self._case.settings, **hypers}
        if "lr" in settings and "learning_rate" not in self._spec.settings:
            settings["learning_rate"] = settings.pop("lr")
        return spec_factory(self._spec)(**settings)

    def step(self, given: StepArrays, keywords: Mapping[str, Any]) -> None:
        import jax
        import optax

        with self._precision():
            given = jax.tree.map(jax.numpy.array, given)
            hypers, inputs = self._split(given, keywords)
            transformation, params = self._transformation(hypers), self._by_key(self.params)
            grads = self._by_key(list(map(gradient, given)))
            if self._calls % 2 or any(IDS in arrays for arrays in given):
                params, self._state = transformation.step(grads, self._state, params, **inputs)
            else:
                updates, self._state = transformation.update(grads, self._state, params, **inputs)
                params = optax.apply_updates(params, updates)
        self.params = [params[key] for key in self._case.keys]
        self._take_reports(self._state.reports, self._case.keys)
        self._calls += 1

    def states(self) -> list[Mapping[str, Any]]:
        trees = self._state.tensors.items()
        states = [{name: tree[key] for name, tree in trees if hasattr(tree[key], "shape")} for key in self._case.keys]
        return [*states, self._state.model]


ADAPTERS: dict[str, type[TorchDriver | OptaxDriver]] = {"torch": TorchDriver, "optax": OptaxDriver}
