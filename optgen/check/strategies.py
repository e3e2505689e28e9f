"""Draws settings, tensors and steps with Hypothesis, whatever the rule accepts. `cases.py` drops what it refuses."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import hypothesis
from hypothesis import configuration
from hypothesis import strategies as st

from optgen.check.arrays import LAYOUTS, PARAM_LAYOUTS
from optgen.check.case import CaseTensor
from optgen.dtypes import FLOATS
from optgen.language.settings import all_settings
from optgen.language.spec import Bounds, Setting, Spec

Drawn = TypeVar("Drawn")
Alternatives = Mapping[str, tuple[Any, ...]]  # for each setting, values to try in turn

NAMES = ("weight", "bias", "embedding", "norm.scale", "head.weight")
MAX_STEPS = 4

# Around the widths of vectors, of a warp and a block of 8-bit state, and of the backends' chunks.
_SHORT = st.sampled_from((2, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17))
_MEDIUM = st.sampled_from((31, 32, 33, 63, 64, 65, 96, 128, 129, 257))
_LONG = st.sampled_from((1023, 1024, 1025, 4095, 4096, 4097, 8197, 16383, 16384, 16385, 20011))
_FEW = st.integers(1, 3)
_IN_BLOCKS = st.tuples(_SHORT, st.sampled_from((32, 64, 96, 1056))) | st.tuples(_FEW, _FEW, st.sampled_from((32, 4128)))

SHAPES: st.SearchStrategy[tuple[int, ...]] = st.one_of(
    st.tuples(_SHORT, _SHORT),
    st.tuples(_SHORT | _MEDIUM),
    st.tuples(_LONG),
    st.tuples(_SHORT, _MEDIUM),
    st.tuples(_MEDIUM, _SHORT),
    _IN_BLOCKS,
    st.tuples(_FEW, _LONG),
    st.tuples(_LONG, _FEW),
    st.sampled_from(((2, 2), (8, 8), (33, 33), (2, 5, 5), (128, 128), (129, 131), (65, 257))),
    st.tuples(_FEW, _SHORT, _SHORT | _MEDIUM),
    st.tuples(_SHORT, _FEW, _FEW, _SHORT),
    st.sampled_from(((), (), (1,), (1, 1))),
    st.sampled_from(((0,), (0, 3), (3, 0), (2, 0, 32))),
)

_NUMBERS = (0.0, 1e-8, 1e-3, 0.01, 0.1, 0.25, 0.3, 0.5, 0.7, 0.9, 0.99, 1.0, 1.5, 2.0, 3.0, 10.0)
_RUNTIME = {
    "state_dtype": ("int8", "bfloat16", "float32"),
    "master_weights": (True,),
    "matmul_dtype": ("bfloat16", "float32", "float64"),
    "lazy": (True, False),
    "use_gradient_accumulation": (False,),
}


@dataclass(frozen=True)
class Setup:
    """All that decides which kernels are compiled."""

    settings: Alternatives
    group: Alternatives
    tensors: tuple[CaseTensor, ...]
    inputs: tuple[frozenset[str], ...]  # those that are given, in odd and in even steps


@dataclass(frozen=True)
class Example:
    """All that can differ between cases without another compile."""

    hypers: Alternatives
    overrides: Alternatives  # for the last step
    tensors: tuple[tuple[CaseTensor, tuple[tuple[int, ...], ...]], ...]  # each with other shapes to try
    inputs: Sequence[Mapping[str, Any]]  # a value of every input, for each step
    # One set of tensors sits out, since XLA compiles again for each set that has gradients.
    absent: frozenset[int]
    gaps: frozenset[int]  # the steps in which they do
    earlier_steps: int
    seed: int


def numbers(bounds: Bounds | None, default: object) -> list[float]:
    """Lists values for a hyper. Most are far above a usual rate, decay or epsilon, so that a misplaced one shows."""
    usual = default if isinstance(default, int | float) else 0.0
    if bounds is not None:
        share = [bounds.lower + (bounds.upper - bounds.lower) * x for x in (0.3, 0.5)]
        beyond = [bounds.lower + 1, bounds.upper - 1]
        candidates = [usual, *_NUMBERS, *(-x for x in _NUMBERS if x), *share, *beyond]
        return [x for x in dict.fromkeys(candidates) if x in bounds and (x == usual or abs(x) < float("inf"))]
    # Without a declared range, keep the default's sign, and a share below 1.
    return list(dict.fromkeys([usual, *(x if usual >= 0 else -x for x in _NUMBERS if x < 1 or abs(usual) >= 1)]))


def guesses(setting: Setting) -> list[Any]:
    """Lists values to try for a required setting, the likeliest first."""
    if setting.kind == "option":
        return list(setting.choices or (1, True, ("bias",)))
    nearest = sorted(numbers(setting.bounds, None), key=lambda x: abs(x - 0.1))[0]
    return [nearest, (nearest, nearest), (nearest,) * 3, max(numbers(setting.bounds, 1))]


def _like(setting: Setting, default: object) -> st.SearchStrategy[Any]:
    if isinstance(default, tuple):
        return st.tuples(*(_like(setting, item) for item in default))
    number = st.sampled_from(numbers(setting.bounds, default))
    return number if default is not None or setting.default is None else st.none() | number


def _hyper(setting: Setting) -> st.SearchStrategy[tuple[Any, ...]]:
    """Draws values to try in turn, since only the rule's use of a hyper says whether it may be none or a pair."""
    value = _like(setting, setting.default)
    if setting.default is not None:
        return st.tuples(st.sampled_from((False, False, False, True)), value).map(lambda x: (None,) * x[0] + x[1:])
    sides = st.tuples(value, value)
    return st.tuples(value, sides, st.integers(0, 3)).map(
        lambda x: (x[0], *_pairs(*x[1])[x[2] :], *_pairs(*x[1])[: x[2]])
    )


def _pairs(a: float, b: float) -> tuple[tuple[float | None, float | None], ...]:
    return (None, b), (-a, None), (-a, b), (a, b)


def _option(setting: Setting) -> st.SearchStrategy[tuple[Any, ...]]:
    patterns = (("bias",), ("weight$", "norm"))
    by_type: dict[type, tuple[Any, ...]] = {
        bool: (not setting.default,),
        int: (1, 2, 3),
        tuple: (*patterns, ()),
        type(None): (*patterns, 1, 2, True),
    }
    return st.permutations(setting.choices or by_type.get(type(setting.default), ())).map(tuple)


def _some(choices: Mapping[str, st.SearchStrategy[tuple[Any, ...]]], one_in: int) -> st.SearchStrategy[Alternatives]:
    is_chosen = st.sampled_from((False,) * (one_in - 1) + (True,))

    @st.composite
    def some(draw: st.DrawFn) -> Alternatives:
        return {name: draw(values) for name, values in choices.items() if draw(is_chosen)}

    return some()


def _settings(settings: Mapping[str, Setting]) -> dict[str, st.SearchStrategy[tuple[Any, ...]]]:
    return {name: (_hyper if s.kind == "hyper" else _option)(s) for name, s in settings.items() if s.kind != "input"}


def _tensor_kinds(grouped: bool) -> st.SearchStrategy[CaseTensor]:
    def kind(shape: tuple[int, ...], name: str, dtype: str, grad_dtype: str | None, id_dtype: str | None) -> CaseTensor:
        return CaseTensor(shape, name, grouped, dtype, grad_dtype or dtype, id_dtype)

    shapes = (4, 64), (4, 64), (2, 3, 32), (3, 8, 5)  # The first one to try. Some rules treat a stack apart.
    choices = shapes, NAMES, ("float32", *FLOATS), (*[None] * 4, *FLOATS), (None, None, None, "int64", "int32")
    return st.tuples(*map(st.sampled_from, choices)).map(lambda drawn: kind(*drawn))


def setups(spec: Spec) -> st.SearchStrategy[Setup]:
    own, step_options = _settings(spec.settings), _settings(all_settings(spec, "hyper", "option"))
    step_options = {name: values for name, values in step_options.items() if name not in own}
    runtime = {name: st.permutations(values).map(tuple) for name, values in _RUNTIME.items()}
    inputs = st.frozensets(st.sampled_from(list(all_settings(spec, "input"))))
    return st.builds(
        Setup,
        settings=st.tuples(_some(own | runtime, 2), _some(step_options, 4)).map(lambda both: {**both[0], **both[1]}),
        group=_some(own | step_options | runtime, 5),
        tensors=st.tuples(_tensor_kinds(False), _tensor_kinds(True)),
        inputs=st.tuples(inputs) | st.tuples(inputs) | st.tuples(inputs, inputs),
    )


def examples(spec: Spec, tensors: int, values: Sequence[str]) -> st.SearchStrategy[Example]:
    hypers, kinds = _settings(all_settings(spec, "hyper")), st.sampled_from(values)
    tensor = st.builds(
        CaseTensor,
        layout=st.just("contiguous") | st.sampled_from(PARAM_LAYOUTS),
        grad_layout=st.just("contiguous") | st.sampled_from(LAYOUTS),
        values=st.just("normal") | kinds,
        grads=st.tuples(*[kinds] * MAX_STEPS),
        # Into wider ranges Hypothesis mixes numbers from whichever modules are loaded, and a seed would not repeat.
        seed=st.integers(0, 99),
    )
    inputs = {
        name: st.sampled_from((1.0, 0.5, 0.0, 2.5)) if setting.level == "model" else st.just("positive") | kinds
        for name, setting in all_settings(spec, "input").items()
    }
    return st.builds(
        Example,
        hypers=_some(hypers, 1),
        overrides=_some(hypers, 6),
        tensors=st.tuples(*[st.tuples(tensor, st.tuples(SHAPES, SHAPES, SHAPES, _IN_BLOCKS))] * tensors),
        inputs=st.lists(st.fixed_dictionaries(inputs), min_size=2, max_size=MAX_STEPS),
        absent=st.frozensets(st.integers(0, tensors - 1)),
        gaps=st.frozensets(st.integers(0, MAX_STEPS - 1), max_size=2),
        earlier_steps=st.sampled_from((0, 0, 0, 3, 8, 98, 4999, 2**24)),
        seed=st.sampled_from((0, 1, 2**32 + 5)),
    )


def sample(strategy: st.SearchStrategy[Drawn], count: int, seed: object) -> list[Drawn]:
    """Draws independent values, one for each run of Hypothesis, since a long run mostly mutates its earlier ones."""
    drawn: list[Drawn] = []

    @hypothesis.settings(
        max_examples=2,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    # The second value is made to differ from the first in its first choice, so that choice is a spare one.
    @hypothesis.given(st.booleans(), strategy)
    def keep(_: bool, value: Drawn) -> None:
        drawn.append(value)

    values = []
    with _temporary_home():
        for index in range(count):
            hypothesis.seed(f"{seed}/{index}")(keep)()
            values.append(drawn[-1])
    return values


@contextlib.contextmanager
def _temporary_home() -> Iterator[None]:
    """Keeps the files that Hypothesis caches, even without a database, out of the working directory."""
    previous = getattr(configuration, "__hypothesis_home_directory", None)
    with tempfile.TemporaryDirectory(prefix="optgen-") as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(previous)
