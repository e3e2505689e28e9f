# mypy: allow-untyped-calls
"""A step in JAX, as a pure function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .core import Array, Arrays, Function, Model, Rule, Tensor, Variant, stored
from .jax_batches import batches, for_any_tensor, together
from .linalg import solved

f32, f64, u32 = jnp.float32, jnp.float64, jnp.uint32
TRACED, STATIC = ["param", "grad", "state", "hypers", "inputs"], ["variant", "index", "shape", "view", "mesh_axes"]
jax.tree_util.register_dataclass(Tensor, TRACED, STATIC)


def folded(x: Array, axis: Any) -> Array:
    """Sums a large array in groups of 16, in a loop that XLA's CPU backend fuses with the work that makes the array."""

    def add(a: Array, b: Array) -> Array:
        return jnp.where(b == b, a + b, b)  # XLA gives a plain sum to a library, which is slow in float64.

    if jax.default_backend() == "cpu" and isinstance(x.size, int) and x.size >= 2**16:
        *outer, length = x.shape
        if axis != -2 and length % 16 == 0:
            runs = x.reshape(*outer, -1, 16, length // 16 if length % 128 else 8)  # Short runs read in order.
            return jax.lax.reduce(runs, f64(0), add, [x.ndim]).reshape(*outer, -1)
        if axis != -1 and outer and outer[-1] % 16 == 0:
            return jax.lax.reduce(x.reshape(*outer[:-1], -1, 16, length), f64(0), add, [x.ndim - 1])
    return x


def sum_of(x: Array, axis: Any = None) -> Array:
    return jnp.sum(folded(f64(x), axis), axis, f64, keepdims=axis is not None)


def sum_squares_of(x: Array, axis: Any = None) -> Array:
    if axis == -2:
        x = jnp.abs(x)  # Otherwise XLA stores the float64 squares, to share them with the sums along the rows.
    return sum_of(jnp.square(f64(x)), axis)


def with_nan(extreme: Array, x: Array, axis: Any) -> Array:
    """Makes an extreme NaN if `x` has a NaN, which XLA's CPU backend drops from the extremes of a large array."""
    # A sum of squares is NaN only if `x` has one, whereas a plain sum may also add opposite infinities.
    return jnp.where(jnp.isnan(jnp.sum(x * x, axis, keepdims=axis is not None)), np.nan, extreme)


def amax_of(x: Array, axis: Any = None) -> Array:
    return with_nan(f64(jnp.max(x, axis, keepdims=axis is not None, initial=-np.inf)), x, axis)


def amin_of(x: Array, axis: Any = None) -> Array:
    return with_nan(f64(jnp.min(x, axis, keepdims=axis is not None, initial=np.inf)), x, axis)


def keeping_nan(extreme: Any, a: Array, b: Array) -> Array:
    """Takes a `maximum` or `minimum` that keeps a NaN, even where XLA's CPU backend fuses it into a sum."""
    return jnp.where(jnp.isnan(a) | jnp.isnan(b), np.nan, extreme(a, b))


def rounded(x: Array, dtype: str) -> Array:
    # XLA may skip a conversion that is undone at once, but not this.
    return (jax.lax.reduce_precision(x, 8, 7) if dtype == "bfloat16" else x).astype(dtype)


def product(a: Array, b: Array, dtype: str) -> Array:
    wide = f64 if np.dtype(dtype) == np.float64 else f32
    return jnp.matmul(rounded(a, dtype), rounded(b, dtype), precision="highest", preferred_element_type=wide)


def solve_triangular(u: Array, b: Array, transposed: bool = False) -> Array:
    return solved(jnp, lambda u, b: jax.lax.linalg.triangular_solve(u, b, left_side=True, transpose_a=transposed), u, b)


def only_if(is_taken: Array, branch: Function) -> Any:
    """Runs the branch only if it is taken, and returns its results. Otherwise it returns zeros of their shapes."""
    results = jax.eval_shape(branch)
    return jax.lax.cond(for_any_tensor(is_taken), branch, lambda: jax.tree.map(jnp.zeros_like, results))


def computed_once(x: Array) -> Array:
    """Keeps XLA from computing `x` anew for each reader, by dividing it by a hidden 1.

    A barrier alone is gone before XLA fuses, but XLA never repeats a division.
    """
    return x / jnp.where(jax.lax.optimization_barrier(jnp.bool_(True)), 1, x)


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    counts = [jax.lax.axis_size(names) for names in tensor.mesh_axes] or [1] * len(tensor.shape)
    return tuple(length * count for length, count in zip(tensor.shape, counts, strict=True))


def shard_of(tensor: Tensor) -> list[Array]:
    return [jax.lax.axis_index(names) if names else 0 for names in tensor.mesh_axes]


def across_shards(x: Array, tensor: Tensor, combine: str, crossed: tuple[str, ...]) -> Array:
    """Combines a reduction across the shards. `crossed` names the reduced axes: "batch", "rows" or "columns"."""
    kinds = [{1: "columns", 2: "rows"}.get(len(tensor.view) - axis, "batch") for axis in range(len(tensor.mesh_axes))]
    names = tuple(name for axis, names in enumerate(tensor.mesh_axes) if kinds[axis] in crossed for name in names)
    if not names:
        return x
    varying = jax.typeof(x).manual_axis_type.varying
    x = jax.lax.pcast(x, tuple(name for name in names if name not in varying), to="varying")
    if combine == "add":
        return jax.lax.psum(x, names)
    extreme = (jax.lax.pmax if combine == "max" else jax.lax.pmin)(x, names)
    return jnp.where(jax.lax.psum(f32(jnp.isnan(x)), names) > 0, np.nan, extreme)


def commit(arrays: Arrays, values: Arrays, applied: Array) -> Arrays:
    values = stored(jnp, values, arrays)
    return arrays | (values if applied is True else {k: jnp.where(applied, x, arrays[k]) for k, x in values.items()})


class Dense(Variant):
    is_batched = False

    def allows(self, tensor: Tensor, applied: Array) -> Array:
        """Whether the step still applies, given this tensor's gradient."""
        return applied

    def apply(self, tensor: Tensor, part: Any, model: Model, applied: Array) -> Arrays:
        return commit(tensor.arrays, self.update(part, model), applied)


class Batched(Dense):
    """A dense variant with matrix work, which is done for equal shapes at once."""

    is_batched = True


class JaxRule(Rule):
    def run(self, tensors: list[Tensor], hypers: dict[str, Any], state: Arrays) -> tuple[Any, ...]:
        """Takes a step.

        Returns each tensor's new arrays, the model's new state, whether it applied, and its reports.
        """
        report_dtype = jax.dtypes.canonicalize_dtype(f64)
        meshes = [jax.typeof(tensor.param).sharding.mesh for tensor in tensors]
        # Scalars and sums are float64 whatever the caller's setting: in float32, 1 - 0.999 ** 2 has four good digits.
        with jax.enable_x64(True), np.errstate(all="ignore"):
            if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
                arrays, state, applied, reports = self.advance(tensors, hypers, state)
            else:
                # XLA lays out the views and products; each array then goes back to the sharding that it came with.
                specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, ([t.arrays for t in tensors], state))
                with jax.sharding.use_abstract_mesh(mesh):
                    automatic = jax.sharding.auto_axes(self.advance, out_sharding=(*specs, jax.P(), jax.P()))
                    arrays, state, applied, reports = automatic(tensors, hypers, state)
            return arrays, state, applied, jax.tree.map(lambda x: x.astype(report_dtype), reports)

    def advance(self, tensors: list[Tensor], hypers: dict[str, Any], state: Arrays) -> tuple[Any, ...]:
        tensors = self.with_reports(jnp, tensors)
        parts = [tensor.variant.reached(tensor) for tensor in tensors]
        model = self.gather(parts, hypers, state)
        applied, reports, new_state = self.decide(model)
        for tensor in tensors:
            applied = tensor.variant.allows(tensor, applied)
        names = tuple(dict.fromkeys(name for tensor in tensors for names in tensor.mesh_axes for name in names))
        if names and applied is not True:  # If one shard skips the step, all do.
            applied = jax.lax.pmin(jnp.int32(applied), names) > 0
        new: dict[int, Arrays] = {}
        for first, *others in batches(tensors):
            if others:
                batch = [tensors[place] for place in (first, *others)]
                results = together(lambda each: each.variant.apply(each, each, model, applied), batch)
            else:
                results = [tensors[first].variant.apply(tensors[first], parts[first], model, applied)]
            new.update(zip((first, *others), results, strict=True))
        arrays = [new[place] for place in range(len(tensors))]
        return arrays, commit(state, new_state, applied), jnp.asarray(applied), reports | self.take_reports(arrays)

# optgen replaces this file only while it is unedited: 5790e8b467986dd1
