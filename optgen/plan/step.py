"""A step as a value: which variants run on which tensors, and in which stages. A host allocates and runs it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from optgen.ir.alternatives import next_tests
from optgen.ir.evaluate import evaluate
from optgen.ir.fuse import fuse
from optgen.ir.link import Unit, link
from optgen.ir.node import Hyper, Level, Node, Operand, apply, load_hyper
from optgen.ir.program import Access, Program
from optgen.ir.schedule import schedule
from optgen.ir.simplify import simplify
from optgen.ir.stages import MODEL, Pass, Schedule, Stage
from optgen.plan.binding import Binding, Member
from optgen.plan.cache_groups import cached_groups, rereading_stages
from optgen.plan.geometry import Geometry, chunk_level_of, geometry_of, known_columns, matrices_of, walk_of
from optgen.plan.packing import ranges_of
from optgen.plan.placeholders import keeping_edits
from optgen.plan.specialize import localize
from optgen.plan.strides import has_layouts
from optgen.plan.waves import Waves, plan_waves

# NumPy and XLA run a whole unit as one emitted function. The CPU and CUDA run the stages of its schedule.
Target = Literal["numpy", "xla", "cpu", "cuda"]
ROWS_VALID = Hyper("rows.valid")  # the sort clears it on finding a bad id


class Variant(NamedTuple):
    """A program as the target runs it."""

    program: Program
    chunk_level: Level = Level.ELEMENT  # the coarsest level of which a kernel's chunks hold whole values


class TableRow(NamedTuple):
    """One variant's work on one member. A member also has a row for its prelude, and for each other frame."""

    member: Member
    program: Program
    variant: int
    geometry: Geometry
    wave: int

    @property
    def elements(self) -> int:
        return self.geometry.batch * self.geometry.rows * self.geometry.columns


@dataclass(frozen=True, eq=False)
class Run:
    """A stage, on a range of the table's rows."""

    stage: Stage
    rows: range
    wave: int
    when: Node  # of each tensor; a host may leave the run out where it knows this to be false for all


@dataclass(frozen=True, eq=False)
class Step:
    """A planned step. All but `members` is worked out when first asked for, so allocating state compiles nothing."""

    target: Target
    members: Sequence[Member]

    @functools.cached_property
    def bindings(self) -> list[Binding]:
        return list(dict.fromkeys(member.binding for member in self.members))

    def rewritten(self, rewrite: Callable[[Member], Program | None]) -> Step:
        """Gives each binding the program that `rewrite` makes from one of its members. None leaves its tensors out."""
        programs = {binding: rewrite(member) for binding, member in {m.binding: m for m in self.members}.items()}
        return self.running([programs[member.binding] for member in self.members])

    def running(self, programs: Sequence[Program | None]) -> Step:
        """Gives each member another program. None leaves it out."""
        bound = functools.cache(lambda binding, program: replace(binding, program=program))
        pairs = zip(self.members, programs, strict=True)
        return replace(self, members=[m._replace(binding=bound(m.binding, program)) for m, program in pairs if program])

    @property
    def has_branches(self) -> bool:
        """Says whether a host should make tests first, and run only what is left: see `ir/alternatives.py`."""
        return any(next_tests(binding.program) for binding in self.bindings)

    @property
    def evaluation(self) -> Step:
        """The step that swaps in the weights to evaluate with."""
        return self.rewritten(lambda member: member.binding.specialized.evaluation)

    @property
    def pure(self) -> Step:
        """The step for a host that is a pure function, which can tell a user's edit of a state only by its values."""
        return self.rewritten(lambda member: keeping_edits(member.program, member.binding.specialized))

    def variant_of(self, binding: Binding) -> int:
        """Returns the index, among the unit's variants, of the binding's own."""
        return self.variants_of(binding)[-1]

    def variants_of(self, binding: Binding) -> list[int]:
        """Returns the indices of the binding's variants: its prelude or other frames, if any, and last its own."""
        return [self.variants[each] for each in self._variants_of[binding]]

    @functools.cached_property
    def variants(self) -> dict[Variant, int]:
        distinct = dict.fromkeys(itertools.chain.from_iterable(self._variants_of.values()))
        return {variant: number for number, variant in enumerate(distinct)}

    @functools.cached_property
    def unit(self) -> Unit:
        return link(tuple(variant.program for variant in self.variants))

    @property
    def model_states(self) -> list[Operand]:
        programs = tuple(dict.fromkeys(binding.program for binding in self.bindings))
        return link(programs).model_states if programs else []

    @functools.cached_property
    def schedule(self) -> Schedule:
        chunk_levels, columns = zip(
            *((variant.chunk_level, self._columns(variant)) for variant in self.variants), strict=True
        )
        # On a CPU one build serves every layout, unless the tables are worth a build of their own.
        is_strided = (self.target == "cpu" and not any(columns)) or any(
            has_layouts(b.in_frame(x.program.frame), x.program) for b, each in self._variants_of.items() for x in each
        )
        return _native_schedule(self.unit, is_strided, chunk_levels, columns)

    def _columns(self, variant: Variant) -> int:
        if self.target != "cpu" or not variant.program.access.is_lazy:
            return 0
        tensors = (member.tensor for member in self.members if variant in self._variants_of[member.binding])
        return known_columns([() if tensor.is_generic else tensor.param.shape for tensor in tensors])

    @functools.cached_property
    def waves(self) -> Waves:
        programs = [self._variants_of[member.binding][-1].program for member in self.members]
        return plan_waves(self.schedule, self.members, programs, self.target == "cuda")

    @functools.cached_property
    def rows(self) -> list[TableRow]:
        """The kernels' table. The rows of each wave, and of each variant in it, lie together."""

        def placed(binding: Binding, variant: Variant) -> tuple[Binding, Program, int, Geometry]:
            walk, shape = walk_of(*variant, self.target == "cuda"), binding.walked_shape(variant.program)
            return binding, variant.program, self.variants[variant], geometry_of(walk, *matrices_of(shape))

        places = {
            binding: [
                placed(binding.in_frame(each.program.frame), each)
                for each in own
                if binding.is_owner or each.program.frame == Level.ELEMENT
            ]
            for binding, own in self._variants_of.items()
        }
        rows = (
            TableRow(member if program.is_main else member._replace(binding=binding), program, variant, geometry, wave)
            for member, wave in zip(self.members, self.waves.of_members, strict=True)
            for binding, program, variant, geometry in places[member.binding]
        )
        return sorted(rows, key=lambda row: (row.wave, row.program.frame != Level.ELEMENT, row.variant))

    @functools.cached_property
    def runs(self) -> list[Run]:
        """All that a step does, in order. Some stages run on one group of rows after another."""
        stages, (repeated, groups) = self.schedule.stages, self._groups()
        every_row = [range(len(self.rows))]
        order = [
            *itertools.product(every_row, stages[: repeated.start]),
            *itertools.product(groups, stages[repeated.start : repeated.stop]),
            *itertools.product(every_row, stages[repeated.stop :]),
        ]
        runs = []
        for group, stage in order:
            variants = stage.work if isinstance(stage, Pass) and MODEL not in stage.work else range(len(self.variants))
            if rows := [row for row in group if self.rows[row].variant in variants]:
                runs.append(
                    Run(stage, range(rows[0], rows[-1] + 1), self.rows[group[0]].wave, self.schedule.when(stage))
                )
        return runs

    def _groups(self) -> tuple[range, list[range]]:
        """Returns the stages that repeat, and each repeat's rows: a wave of products, or what fits a CPU's cache."""
        if self.waves.stages or self.target != "cpu":
            return self.waves.stages, ranges_of([row.wave for row in self.rows])
        return rereading_stages(self.schedule), cached_groups([row.elements for row in self.rows])

    @property
    def runs_once_started(self) -> list[Run]:
        """The runs that may still have something to do once every state has its first value."""

        def leaf(node: Node) -> float | None:
            return 1.0 if node.op == "load" and node.attribute.kind == "flag" else None

        return [run for run in self.runs if evaluate([run.when], leaf)[0] in (None, True)]

    @functools.cached_property
    def _variants_of(self) -> dict[Binding, list[Variant]]:
        return {binding: self._compiled(binding) for binding in self.bindings}

    def _compiled(self, binding: Binding) -> list[Variant]:
        if self.target in ("numpy", "xla"):
            # The reference is not optimized, so that comparing a backend with it tests the passes too.
            return [Variant(simplify(binding.program) if self.target == "xla" else binding.program)]
        programs = parts_of(localize(binding.program, binding.sharded_axes, binding.has_unit_matrices))
        return [
            Variant(program, chunk_level_of(program, binding.in_frame(program.frame).walked_shape(program)))
            for program in programs
        ]


@functools.lru_cache(maxsize=512)
def parts_of(program: Program) -> tuple[Program, ...]:
    """Splits a program into the variants that kernels run: its prelude or its other frames, and then itself."""
    if program.products is not None:
        return (*program.products.frames, program)
    return (program,) if program.prelude is None else (program.prelude, replace(program, prelude=None))


@functools.lru_cache(maxsize=128)
def _native_schedule(
    unit: Unit, has_layouts: bool, chunk_levels: tuple[Level, ...], columns: tuple[int, ...]
) -> Schedule:
    """Schedules a unit. The result is cached, so that steps that are alike share their compiled kernels."""
    if any(program.access is not Access.DENSE for program in unit.variants):
        # A bad row id cannot raise on a device, so there it skips the step.
        is_valid = apply("ne", load_hyper(ROWS_VALID, Level.MODEL), 0)
        unit = replace(unit, applied=apply("and", unit.applied, is_valid))
    return Schedule(unit, fuse(schedule(unit), chunk_levels), chunk_levels, has_layouts, columns)
