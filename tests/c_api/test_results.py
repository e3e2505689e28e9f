"""A step through the C API has the bits of `opt.step`."""

import numpy as np
import pytest

import optgen
from optgen.language.spec import format_constant
from tests.support.c_package import COUNT, Optimizer, Package, address
from tests.support.rules import normal

BACKENDS = {"cpu": "cpu", "cuda": "emulated"}
both_devices = pytest.mark.parametrize("device", BACKENDS)

# Its variants depend on names, shapes and an input. It also has a view, noise, a report and a state of the model.
MIXED = """
optimizer mixed:
    hyper lr
    hyper double = (0.9, 0.5) in [0, 1)
    input loss per model
    input curvature
    if ndim > 2:
        view (shape[0], -1)
    state m = 0.25
    state best = 100 per model
    state first = param
    best = min(best, loss)
    m = double[0] * m + grad
    if curvature is not none:
        state h = 1
        h = double[1] * h + curvature
        m /= h
    if named(["^norm\\\\.\\\\d+", "(^|[._])bias$"]):
        m *= 0.5
    elif ndim > 2:
        m /= 1 + mean(abs(m), per=row)
    report size = norm(m, per=model)
    param -= lr * best * m / (1 + size) + 0.01 * (param - first) + 0.001 * uniform()
"""


def arrays(shapes, seed, dtype="float32"):
    return dict(zip(shapes, normal(*shapes.values(), seed=seed, dtype=dtype), strict=True))


class Twins:
    """The same tensors under the C API and under `optgen.load`."""

    def __init__(self, compiled, device, spec, shapes, *flags, dtype="float32", group=None, **settings):
        assignments = (f"--set={name}={format_constant(value)}" for name, value in settings.items())
        package = Package(compiled(spec, f"--dtype={dtype}", *flags, *assignments), device)
        self.c = Optimizer(package, arrays(shapes, 0, dtype), group["params"] if group else ())
        required = {"lr": 1.0} if package.name == "mixed" else {}
        given = {"backend": BACKENDS[device], "groups": [group] * bool(group), **required, **settings}
        self.python = optgen.load(spec)(arrays(shapes, 0, dtype), **given)
        self.second = {name: value for name, value in (group or {}).items() if name != "params"}

    def step(self, grads, **hypers):
        self.c.step(grads, *[{}, self.second] * bool(self.second), **hypers)
        self.python.step({name: grads.get(name) for name in self.c.params}, **hypers)
        self.compare()

    def compare(self):
        for index, (name, param) in enumerate(self.c.params.items()):
            assert param.tobytes() == self.python.params[name].tobytes(), name
            for key, state in self.python.state[name].items():
                assert self.c.state(index, key).tobytes() == np.asarray(state).tobytes(), (name, key)
        for key, state in self.python.model_state.items():
            assert self.c.state(-1, key) == state


@both_devices
def test_groups_reports_skips_and_gradients_that_come_and_go(compiled, device):
    shapes = {"weight": (70, 300), "bias": (5,), "scalar": (), "empty": (0, 3)}
    group = {"params": ["bias"], "weight_decay": 0.0}
    twins = Twins(compiled, device, "adamw", shapes, group=group, max_grad_norm=1.0, skip_nonfinite=True)
    for step in range(5):
        grads = arrays(shapes, 1 + step)
        if step == 1:
            del grads["bias"]
        if step == 3:
            grads["weight"][3, 3] = np.inf
        twins.step(grads, lr=0.1 / (1 + step))
        assert twins.c.updated() == (step != 3)
        assert twins.c.report("grad_norm") == twins.python.grad_norm
    assert [twins.c.state(index, "step") for index in range(4)] == [4, 3, 4, 4]


@both_devices
def test_each_shape_gets_the_variant_that_opt_step_gives_it(compiled, device):
    shapes = {
        "kernel": (20, 6, 3, 3),
        "vector": (100,),
        "matrix": (70, 130),
        "pointwise": (8, 5, 1, 1),
        "none": (2, 0, 3),
    }
    twins = Twins(compiled, device, "adafactor", shapes)
    for step in range(2):
        twins.step(arrays(shapes, 1 + step))


def test_tensors_that_are_taken_through_the_cache_in_several_groups(compiled):
    shapes = {"small": (9,), "half": (700, 768), "kernel": (300, 200, 3, 3), "large": (1025, 1024), "last": (3, 5)}
    twins = Twins(compiled, "cpu", "adafactor", shapes)
    twins.step(arrays(shapes, 1))
    twins.step({name: grad for name, grad in arrays(shapes, 2).items() if name != "kernel"})


@both_devices
def test_8_bit_state_beside_16_bit_weights_and_32_bit_gradients(compiled, device):
    shapes = {"blocks": (9, 64), "odd": (9, 33), "vector": (64,)}
    settings = {"state_dtype": "int8", "seed": 2**40 + 7}
    twins = Twins(compiled, device, "adam", shapes, "--grad-dtype=float32", dtype="bfloat16", **settings)
    for step in range(3):
        twins.step(arrays(shapes, 1 + step))
    assert [twins.c.state(index, "exp_avg").dtype.name for index in range(2)] == ["int8", "bfloat16"]


def rows(count, shape, seed, id_type="int64"):
    ids = np.random.default_rng(seed).integers(0, shape[0] // 2, count).astype(id_type)
    return optgen.Rows(ids, normal((count, *shape[1:]), seed=seed)[0])


@both_devices
def test_lazy_rows_in_batches_that_grow_with_a_report_for_each_tensor(compiled, device):
    shapes = {"table": (100, 8), "dense": (7,), "other": (40, 2, 3)}
    twins = Twins(
        compiled, device, "adagrad", shapes, lazy=True, initial_accumulator_value=0.1, weight_decay=0.1, stats=True
    )
    untouched = twins.c.params["table"][50:].copy()
    for step, count in enumerate([30, 0, 2100, 5]):
        grads = {"table": rows(count, shapes["table"], step), "other": rows(9, shapes["other"], step, "int32")}
        twins.step(grads if step == 2 else arrays(shapes, step) | grads)
        norms = twins.python.reports["update_norms"]
        np.testing.assert_array_equal(twins.c.report("update_norms", 3), np.array([*map(norms.get, shapes)], float))
    ids, values = rows(30, shapes["table"], 0)
    for weights in (values[:, 0].copy(), None):
        twins.step({"table": optgen.Bags(ids, np.array([0, 4, 4, 20]), values[:4], weights)})
    assert np.array_equal(twins.c.params["table"][50:], untouched)


@pytest.mark.parametrize(
    ("spec", "settings"),
    [("adamw", {"lazy": False}), ("tpu_momentum", {"use_gradient_accumulation": False}), ("rowwise_adagrad", {})],
)
def test_the_other_ways_to_take_rows(compiled, spec, settings):
    twins = Twins(compiled, "cpu", spec, {"table": (100, 8)}, "--sparse", **settings)
    for step in range(2):
        twins.step({"table": rows(300, (100, 8), step)})
    twins.step(arrays({"table": (100, 8)}, 3))


def test_names_views_inputs_and_the_models_state(compiled, tmp_path):
    (spec := tmp_path / "mixed.opt").write_text(MIXED)
    shapes = {"norm.12.gain": (9,), "conv": (6, 4, 3), "fc_bias": (2, 2, 2), "unbiased": (4, 4), "norm.x": (3,)}
    twins = Twins(compiled, "cpu", spec, shapes)
    for step in range(4):
        grads, curvature = arrays(shapes, 1 + step), arrays(shapes, 9) if step % 2 else None
        for index, name in enumerate(shapes):
            twins.c("set_input", COUNT(index), b"curvature", address(curvature and curvature[name]))
        twins.c.step(grads, lr=0.1, loss=3.0 - step, double_=(0.8, 0.5))
        twins.python.step(grads, lr=0.1, loss=3.0 - step, double=(0.8, 0.5), curvature=curvature)
        twins.compare()
        assert twins.c.report("size") == twins.python.reports["size"]


def test_copying_every_state_resumes_a_run(compiled):
    package, shapes = Package(compiled("rprop"), "cpu"), {"weight": (10, 8)}
    with Optimizer(package, arrays(shapes, 0)) as first:
        first.step(arrays(shapes, 1))
        with Optimizer(package, {"weight": first.params["weight"].copy()}) as second:
            for key, state in second.states().items():
                state[:] = first.states()[key]
            for each in (first, second):
                each.step(arrays(shapes, 2), lr=0.5)
            assert first.contents() == second.contents()
