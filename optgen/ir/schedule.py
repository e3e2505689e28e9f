"""Orders a unit's work into the stages of `stages.py`.

Nothing is stored until the step is known to apply, and a state is stored in or after the last pass that loads it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from optgen.ir.cut import cut, decides_first, is_element_reduction, is_product
from optgen.ir.link import NOT_REPORTED, Unit
from optgen.ir.node import TRUE, Level, Node, Operand, apply, load
from optgen.ir.ops import REDUCTIONS
from optgen.ir.stages import MODEL, AllReduce, Fold, MatrixProducts, Pass, Stage, Work, nodes_of_pass

_FOLDS = (Level.ROW, Level.COLUMN, Level.MATRIX, Level.TENSOR, Level.MODEL)


class _Task(NamedTuple):
    """One thing that a step has to do, such as storing an operand or exporting a value to another level."""

    kind: Literal["export", "reduce", "store", "decide", "all_reduce", "sweep", "products"]
    variant: int = MODEL
    subject: Node | Operand | int | None = None


@functools.lru_cache(maxsize=128)
def schedule(unit: Unit) -> tuple[Stage, ...]:
    stages = _Scheduler(_part(unit, is_prelude=False)).run()
    if any(program.is_prelude for program in unit.variants):
        alone = replace(_part(unit, is_prelude=True), gathers=(), applied=TRUE, stores={}, reports={})
        preludes = [stage for stage in _Scheduler(alone).run() if isinstance(stage, Pass)]
        decided = 1 + next(index for index, stage in enumerate(stages) if _decides(stage))
        stages[decided:decided] = (_if_applied(each, unit.applied) for each in preludes if MODEL not in each.work)
        # What they read of the model's state has to be taken before the step replaces it.
        stages[:0] = (stage for stage in preludes if MODEL in stage.work)
    return tuple(stages)


def _part(unit: Unit, is_prelude: bool) -> Unit:
    """Returns the unit with work only for its preludes, or only for its other variants."""
    idle = functools.partial(replace, stores={}, contributions={}, when=TRUE)
    return replace(unit, variants=tuple(p if p.is_prelude == is_prelude else idle(p) for p in unit.variants))


def _decides(stage: Stage) -> bool:
    return isinstance(stage, Pass) and isinstance(work := stage.work.get(MODEL), Fold) and None in work.outputs


def _if_applied(stage: Pass, applied: Node) -> Pass:
    work = {v: replace(w, applied=applied) if isinstance(w, Fold) and w.stores else w for v, w in stage.work.items()}
    return Pass(stage.level, work)


class _Scheduler:
    """Finds what each task waits for, and gathers the tasks that are ready into as few stages as it can."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._sweeps, self._decides_first = cut(unit), decides_first(unit)
        self._pass_of = {
            (variant, item): index
            for variant, sweeps in enumerate(self._sweeps)
            for index, sweep in enumerate(sweeps)
            for item in (*sweep.reductions, *sweep.stores)
        }
        self._stores = {MODEL: dict(unit.stores)} | {v: dict(program.stores) for v, program in enumerate(unit.variants)}
        # A skipped step leaves out the passes that a tensor's report may wait for.
        for stores, report in itertools.product(self._stores.values(), unit.tensor_reports):
            if report in stores:
                stores[report] = apply("select", unit.applied, stores[report], NOT_REPORTED)
        self._needs: dict[_Task, list[_Task]] = {}
        self._done: set[_Task] = set()
        self._stages: list[Stage] = []

    def run(self) -> list[Stage]:
        goals = [_Task("sweep", subject=index) for index in range(len(self._sweeps[0]))]
        if self._unit.applied.op != "const" or self._unit.reports:
            goals.append(_Task("decide"))
        for variant, stores in self._stores.items():
            kept = (o for o, value in stores.items() if o.level != Level.ELEMENT and value is not load(o))
            goals += [_Task("store", variant, operand) for operand in kept]
        self._closure(goals)
        self._complete([_Task("export", v, p.when) for v, p in enumerate(self._unit.variants) if p.when is not TRUE])
        for goal in goals:
            if goal.kind == "sweep":
                assert isinstance(goal.subject, int)
                self._complete([*self._needs[goal], *self._early_scalars(goal.subject + 1)])
                sweeps = {variant: each[goal.subject] for variant, each in enumerate(self._sweeps)}
                work: dict[int, Work] = {v: sweep for v, sweep in sweeps.items() if sweep.reductions or sweep.stores}
                if work:
                    self._stages.append(Pass(Level.ELEMENT, work))
                self._done.add(goal)
                self._complete([task for task in self._products_fed_by(goal.subject) if task in self._needs])
        self._complete(goals)
        return self._stages

    def _early_scalars(self, index: int) -> list[_Task]:
        """Lists a sweep's tensor- and model-level needs that wait for no sweep.

        Doing those early keeps chains whole.
        """
        needs = self._closure(self._needs.get(_Task("sweep", subject=index), ()))
        scalars = [task for task in needs if self._place(task) in (Level.TENSOR, Level.MODEL)]
        waiting = {task.variant for task in scalars if any(each.kind == "sweep" for each in self._closure([task]))}
        if not waiting:
            return scalars
        # One kind of tensor may need a norm between two passes, while the others go through both a row at a time.
        chained = {v for v, program in enumerate(self._unit.variants) if program.is_tiled and v not in waiting}
        return [] if MODEL in waiting else [task for task in scalars if task.variant in chained]

    def _products_fed_by(self, index: int) -> list[_Task]:
        stored = (operand for sweeps in self._sweeps for operand in sweeps[index].stores)
        return [_Task("products", subject=operand.stage) for operand in stored if operand.role == "scratch"]

    def _closure(self, tasks: Iterable[_Task]) -> list[_Task]:
        """Lists those of the tasks that are not done, and all that they wait for."""
        found: dict[_Task, None] = {}
        pending = list(tasks)
        for task in pending:
            if task not in found and task not in self._done:
                found[task] = None
                if task not in self._needs:
                    self._needs[task] = self._find_needs(task)
                pending += self._needs[task]
        return list(found)

    def _complete(self, goals: list[_Task]) -> None:
        """Emits stages until the goals are done. Each takes along whatever else it can, to spare a later launch."""
        while wanted := self._closure(goals):
            ready = self._ready()
            places = [place for place in (*_FOLDS, "all_reduce", "products") if ready.get(place)]
            waiting = {self._place(task) for task in wanted if task not in ready.get(self._place(task), ())}
            useful = [place for place in places if not set(wanted).isdisjoint(ready[place])]
            # The model's decision goes first if it can, since the tensors' stores wait for it.
            place = min(useful, key=lambda place: (place in waiting, place in waiting or place != Level.MODEL))
            self._stages.append(self._stage(place, ready[place]))
            self._done.update(ready[place])

    def _ready(self) -> dict[object, list[_Task]]:
        left = [task for task in self._needs if task not in self._done]
        blocked = {task for task in left if not self._done.issuperset(self._needs[task])}
        unfinished = {(task.variant, self._place(task)) for task in blocked}
        ready: dict[object, list[_Task]] = {}
        for task in left:
            is_commit = task.kind == "store" and isinstance(task.subject, Operand) and task.subject.role == "state"
            if task not in blocked and not (is_commit and (task.variant, self._place(task)) in unfinished):
                ready.setdefault(self._place(task), []).append(task)
        return ready

    def _place(self, task: _Task) -> object:
        if task.kind == "decide":
            return Level.MODEL
        if isinstance(task.subject, Node | Operand) and task.kind in ("export", "store"):
            return task.subject.level
        return task.subject.attribute if isinstance(task.subject, Node) and task.kind == "reduce" else task.kind

    def _stage(self, place: object, tasks: list[_Task]) -> Stage:
        if place == "products":
            assert isinstance(tasks[0].subject, int)
            return MatrixProducts(tasks[0].subject)
        variants = sorted({task.variant for task in tasks})

        def nodes(variant: int, kind: str) -> tuple[Node, ...]:
            return tuple(
                t.subject for t in tasks if (t.variant, t.kind) == (variant, kind) and isinstance(t.subject, Node)
            )

        if not isinstance(place, Level):
            return AllReduce({variant: nodes(variant, "all_reduce") for variant in variants})
        outputs = self._outputs() if _Task("decide") in tasks else {}
        work: dict[int, Work] = {}
        for variant in variants:
            stores = {o: value for o, value in self._stores[variant].items() if _Task("store", variant, o) in tasks}
            applied = self._unit.applied if any(operand.role == "state" for operand in stores) else TRUE
            work[variant] = Fold(place, nodes(variant, "export"), nodes(variant, "reduce"), stores, outputs, applied)
        return Pass(place, work)

    def _outputs(self) -> dict[str | None, Node]:
        outputs: dict[str | None, Node] = {name: value for name, value in self._unit.reports.items()}  # noqa: C416
        return outputs if self._unit.applied.op == "const" else outputs | {None: self._unit.applied}

    def _find_needs(self, task: _Task) -> list[_Task]:
        kind, variant, subject = task
        applied = self._unit.applied
        decision = [] if applied.op == "const" else [_Task("export", MODEL, applied), _Task("decide")]
        if kind == "decide":
            return self._reads(MODEL, nodes_of_pass(self._outputs().values(), Level.MODEL), Level.MODEL)
        if kind == "products":
            assert isinstance(subject, int)
            factors = [(v, o) for v, stores in self._stores.items() for o in stores if o.role == "scratch"]
            return decision * self._decides_first + [
                _Task("sweep", subject=self._pass_of[v, o]) if o.level == Level.ELEMENT else _Task("store", v, o)
                for v, o in factors
                if o.stage == subject
            ]
        if isinstance(subject, int):
            sweeps = [each[subject] for each in self._sweeps]
            reads = [need for v, sweep in enumerate(sweeps) for need in self._reads(v, sweep.nodes(), Level.ELEMENT)]
            stores = (operand for sweep in sweeps for operand in sweep.stores)
            return reads + (decision if any(self._decides_first or o.role != "scratch" for o in stores) else [])
        if isinstance(subject, Operand):
            roots = [self._stores[variant][subject], *([applied] if variant == MODEL else [])]
            reads = self._reads(variant, nodes_of_pass(roots, subject.level), subject.level)
            return reads + (decision if subject.role == "state" and variant != MODEL else [])
        assert isinstance(subject, Node)
        if kind == "all_reduce":
            return [_Task("export", variant, subject.arguments[0])]
        root, level = (subject, subject.level) if kind == "export" else (subject.arguments[0], subject.attribute)
        return self._reads(variant, nodes_of_pass([root], level), level)

    def _reads(self, variant: int, nodes: Iterable[Node], level: Level | None) -> list[_Task]:
        """Lists the tasks that must be done before a pass of this level can compute these nodes."""
        needs = []
        for node in nodes:
            if node.op == "const":
                continue
            if node.level != level:
                needs.append(_Task("export", MODEL if node.level == Level.MODEL else variant, node))
            elif is_element_reduction(node):
                needs.append(_Task("sweep", subject=self._pass_of[variant, node]))
            elif node.op in REDUCTIONS or node.op == "all_reduce":
                needs.append(_Task("reduce" if node.op in REDUCTIONS else "all_reduce", variant, node))
            elif is_product(node):
                needs.append(_Task("products", subject=node.attribute.stage))
            elif node.op == "gather":
                for index, program in enumerate(self._unit.variants):
                    needs += self._reads(index, filter(None, [program.contributions.get(node)]), None)
        return needs
