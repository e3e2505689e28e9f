"""The contenders that are torch optimizers: optgen.torch, torch.optim, timm, FlashOptim, bitsandbytes and FBGEMM."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import optgen.torch
from optgen.bench.case import BenchCase, Contender, ParamsAndGrads, Stepper
from optgen.bench.devices import optional_module
from optgen.bench.peers import accepted, fbgemm_rule, rule_settings, torch_peers
from optgen.rows import Rows

_FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


def adapter_step(case: BenchCase, shared: ParamsAndGrads, backend: str, **extra: Any) -> Stepper:
    def make(params: dict[str, torch.nn.Parameter]) -> Stepper:
        optimizer = optgen.torch.load(case.source)(list(params.items()), **case.settings, backend=backend, **extra)
        return functools.partial(optimizer.step, **case.inputs)

    return (
        _with_backward(shared, make, optgen.torch.EmbeddingBag) if case.workload.bags else _with_gradients(shared, make)
    )


def replayed(build: Callable[[], Stepper]) -> Stepper:
    """Captures one step in a CUDA graph, after the warm-up on a side stream that torch asks for."""
    cuda: Any = torch.cuda
    step, stream, graph = build(), cuda.Stream(), cuda.CUDAGraph()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        for _ in range(3):
            step()
            cuda.synchronize()
    with cuda.graph(graph, stream=stream):
        step()
    return lambda: (graph.replay(), step)  # the step owns the memory that the graph uses


def peer_contenders(
    case: BenchCase, shared: ParamsAndGrads, device: str, compiled: bool, replay: bool
) -> Iterator[Contender]:
    for package, peer, fixed in torch_peers(case):
        takes = inspect.signature(peer).parameters
        build = functools.partial(_peer_step, case, shared, peer, fixed)
        modes: dict[str, dict[str, bool]] = {package: {}}
        # On a GPU, timm picks its foreach mode by itself.
        if not case.workload.ids and (package == "torch" or (package, device) == ("timm", "cpu")):
            names = [name for name in ("foreach", "fused") if name in takes]
            if device == "cuda" and "foreach" in takes:
                modes.clear()  # there the default is foreach
            modes |= {f"{package} {name}": {name: True} for name in names}
        for name, mode in modes.items():
            yield Contender(name, "peer", functools.partial(build, **mode))
        if compiled and not case.workload.ids and package in ("torch", "timm"):
            yield Contender("torch.compile", "peer", functools.partial(build, compiled=True))
        # Only those made for it, since a capture that fails can leave torch unable to go on.
        if replay and not case.workload.ids and package in ("torch", "timm") and {"capturable", "fused"} & set(takes):
            name, mode = list(modes.items())[-1]
            captured = functools.partial(build, **mode, **({"capturable": True} if "capturable" in takes else {}))
            yield Contender(f"{name}, replayed", "peer", functools.partial(replayed, captured), is_replay=True)
    if case.workload.ids:
        yield Contender("sorting the ids", "reference", functools.partial(_sort_step, shared))
    if (rule := fbgemm_rule(case)) and (fbgemm := optional_module(_FBGEMM)):
        build_fbgemm = functools.partial(_fbgemm_step, case, shared, fbgemm, rule, device)
        yield Contender("fbgemm", "peer", build_fbgemm, has_own_arrays=True)


def _peer_step(
    case: BenchCase, shared: ParamsAndGrads, peer: Any, fixed: Mapping[str, Any], compiled: bool = False, **mode: bool
) -> Stepper:
    arguments = {**fixed, **accepted(peer, rule_settings(case)), **mode}
    if "master_weight_bits" in inspect.signature(peer).parameters and case.dtype == "float32":
        arguments["master_weight_bits"] = None  # FlashOptim refuses its default for float32 weights
    max_norm = case.settings.get("max_grad_norm")

    def make(named: dict[str, torch.nn.Parameter]) -> Stepper:
        params = list(named.values())
        optimizer = peer(params, **arguments)

        def step() -> None:
            if max_norm is not None:
                torch.nn.utils.clip_grad_norm_(params, max_norm)
            optimizer.step()

        if compiled:
            torch.compiler.reset()  # or earlier cases would use up its allowance of recompilations
        return torch.compile(step) if compiled else step

    return _with_backward(shared, make, torch.nn.EmbeddingBag) if case.workload.bags else _with_gradients(shared, make)


def _with_gradients(arrays: ParamsAndGrads, make: Callable[[dict[str, torch.nn.Parameter]], Stepper]) -> Stepper:
    """Gives the optimizer parameters of its own over the shared memory, and before each step that step's gradients."""
    params = {name: torch.nn.Parameter(array) for name, array in arrays.params.items()}
    sets = [[_gradient(grad, params[name]) for name, grad in grads.items()] for grads in arrays.grads]
    cycle = itertools.cycle(sets)

    def set_gradients() -> None:
        for param, grad in zip(params.values(), next(cycle), strict=True):
            param.grad = grad

    set_gradients()
    step = make(params)
    return step if len(sets) == 1 else lambda: (step(), set_gradients())  # type: ignore[func-returns-value]


def _with_backward(
    arrays: ParamsAndGrads, make: Callable[[dict[str, torch.nn.Parameter]], Stepper], module: Any
) -> Stepper:
    """Makes each table a module of this class. A step goes back through one forward pass, and updates them."""
    tables = {
        name: module.from_pretrained(array, freeze=False, mode="sum", sparse=True)
        for name, array in arrays.params.items()
    }
    grads = arrays.grads[0]
    outputs = [table(grads[name].indices, grads[name].offsets) for name, table in tables.items()]
    params = {name: table.weight for name, table in tables.items()}
    values, update = [bags.values for bags in grads.values()], make(params)

    def step() -> None:
        torch.autograd.backward(outputs, values, retain_graph=True)
        update()
        for param in params.values():
            param.grad = None

    return step


def _gradient(grad: Any, param: torch.Tensor) -> Any:
    if isinstance(grad, Rows):
        return torch.sparse_coo_tensor(grad.indices[None], grad.values, param.shape, check_invariants=False)
    return grad


def _sort_step(shared: ParamsAndGrads) -> Stepper:
    ids = [rows.indices for rows in shared.grads[0].values()]
    return lambda: list(map(torch.sort, ids))


def _fbgemm_step(case: BenchCase, shared: ParamsAndGrads, fbgemm: Any, rule: str, device: str) -> Stepper:
    """FBGEMM updates inside its backward pass, so this times that pass. `Rows` are bags of one id."""
    accepted(None, {name: value for name, value in case.settings.items() if name != "lazy"})
    where = ("DEVICE", "CUDA") if device == "cuda" else ("HOST", "CPU")
    place = (fbgemm.EmbeddingLocation[where[0]], fbgemm.ComputeDevice[where[1]])
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in case.workload.shapes],
        optimizer=fbgemm.OptimType[rule],
        weights_precision=fbgemm.SparseType.from_dtype(getattr(torch, case.dtype)),
    )
    grads = shared.grads[0].values()
    ids = torch.cat([rows.indices for rows in grads])
    length = case.workload.ids // (case.workload.bags or case.workload.ids)
    output = tables(ids, torch.arange(0, len(ids) + 1, length, device=device))
    gradient = torch.cat([rows.values for rows in grads], dim=1).to(output.dtype)
    return lambda: output.backward(gradient, retain_graph=True)
