"""What each backend stores, bit for bit against an independent statement of each format."""

import functools

import numpy as np
import pytest

import optgen
from tests.support.formats import BFLOAT16, BLOCK, rounding_noise, to_bfloat16, to_blocks, to_float16
from tests.support.rules import BACKENDS, rule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of casts and sums of NaN and infinity
every_backend = pytest.mark.parametrize("backend", BACKENDS)

# Stores the gradient, and adds what was stored before to the weights.
Hold = rule("""
    option where = "param"
    if where == "param":
        param = grad
    elif where == "signed":
        state held = 0
        param += held
        held = grad
    else:
        state held = 0
        param += sqrt(held)
        held = abs(grad)
""")
TENSORS = {
    "bfloat16": (BFLOAT16, {}),
    "float16": (np.float16, {}),
    "master bfloat16": (BFLOAT16, {"master_weights": True}),
    "master float16": (np.float16, {"master_weights": True}),
    "bfloat16 state": (np.float32, {"where": "signed", "state_dtype": "bfloat16"}),
    "int8": (np.float32, {"where": "signed", "state_dtype": "int8"}),
    "uint8": (np.float32, {"where": "unsigned", "state_dtype": "int8"}),
}
NANS = np.uint32([0x7F800001, 0x7F80FFFF, 0x7FC00000, 0x7FFF8000, 0x7FFFFFFF]).view(np.float32)
EDGES = [
    0,
    1e-45,
    2e-38,
    2**-25,
    2**-24,
    2**-14 - 2**-26,
    2**-14,
    65504,
    65519,
    65535,
    65666.5,
    3.39e38,
    3.4e38,
    np.inf,
]


@functools.cache
def values(backend):
    """Blocks that are narrow, wide, zero, or have one special element; then every low half of a float32."""
    random = np.random.default_rng(0)
    spread = np.repeat([0, 1, 8, 20, 80], 256)[:, None] * random.random((1280, BLOCK))
    blocks = np.float32(2.0 ** (random.uniform(-135, 127, (1280, 1)) - spread) * random.choice([-1, 1], spread.shape))
    halves = np.float32(2.0 ** random.uniform(-27, 17, (256, BLOCK)) * random.choice([-1, 1], (256, BLOCK)))
    special = np.concatenate([np.float32(EDGES), NANS])
    special = np.concatenate([special, -special])
    among_others = np.float32(random.normal(size=(len(special), BLOCK)))
    among_others[:, 5] = special
    low_halves = np.uint32([[0x3F800000], [0xBF7F0000]]) + np.arange(2**16, dtype=np.uint32)
    parts = [blocks, halves, among_others, special.repeat(BLOCK), low_halves.view(np.float32)]
    x = np.concatenate([part.ravel() for part in parts]).reshape(-1, 2 * BLOCK)
    if backend == "xla":  # which takes float32's subnormals for zero
        x[np.abs(x) < 2.0**-126] = 0
    return x


@functools.cache
def stored(backend):
    """Each tensor's weights and state after storing the values, and its weights after reading them back."""
    x = values(backend)
    grads = dict.fromkeys(TENSORS, x)
    params = {name: np.zeros(x.shape, dtype) for name, (dtype, _) in TENSORS.items()}
    opt = Hold(params, [{"params": [name], **settings} for name, (_, settings) in TENSORS.items()], backend=backend)
    opt.step(grads)
    first = {
        name: {"param": params[name].copy()} | {k: v.copy() for k, v in opt.state[name].items()} for name in params
    }
    opt.step(grads)
    return {name: first[name] | {"read": params[name]} for name in params}


def case(backend, name):
    x = np.float64(values(backend))
    return x, rounding_noise(x.shape, list(TENSORS).index(name)), stored(backend)[name]


@every_backend
@pytest.mark.parametrize(
    ("name", "key", "statement"),
    [("bfloat16", "param", to_bfloat16), ("float16", "param", to_float16), ("bfloat16 state", "held", to_bfloat16)],
)
def test_stochastic_rounding(backend, name, key, statement):
    x, noise, found = case(backend, name)
    expected, is_number = statement(x, noise), ~np.isnan(x)
    np.testing.assert_array_equal(np.isnan(np.float32(found[key])), ~is_number)
    expected_bits = expected.astype(found[key].dtype).view(np.uint16)
    np.testing.assert_array_equal(found[key].view(np.uint16)[is_number], expected_bits[is_number])


@every_backend
@pytest.mark.parametrize("name", ["int8", "uint8"])
def test_blocks(backend, name):
    x, noise, found = case(backend, name)
    held, scale, read = to_blocks(x, noise, is_signed=name == "int8")
    assert found["held"].dtype == name
    np.testing.assert_array_equal(found["held"].view(np.uint8), held)
    np.testing.assert_array_equal(found["held.scale"], scale)
    np.testing.assert_array_equal(found["read"], np.float32(read) if name == "int8" else np.sqrt(np.float32(read)))


@pytest.mark.parametrize("name", ["int8", "uint8"])
def test_a_nonfinite_element_stays_itself_and_leaves_its_block_finite(name):
    x, _, found = case("cpu", name)
    np.testing.assert_array_equal(np.isnan(found["read"]), np.isnan(x))
    assert np.isinf(found["read"][np.isinf(x)]).all()
    assert np.isfinite(found["read"][np.abs(x) < 3e38]).all()


@every_backend
def test_blocks_whose_largest_code_is_nonfinite_still_load(backend):
    """As 0.1.0 stored them, with no mark."""
    opt = Hold([np.zeros((2, BLOCK), np.float32)], where="signed", state_dtype="int8", backend=backend)
    opt.state[0]["held"][:, :3] = 127, -1, 1
    opt.state[0]["held.scale"][:, 0] = 2040, 2044
    opt.step([np.zeros((2, BLOCK), np.float32)])
    expected = [[np.inf, -np.inf, 1.25 * 2.0**112, 0], [np.nan, np.nan, 1.75 * 2.0**112, 0]]
    np.testing.assert_array_equal(opt.params[0][:, :4], expected)


@every_backend
def test_a_bfloat16_weight_and_its_remainder_are_the_float32(backend):
    x, found = values(backend), stored(backend)["master bfloat16"]
    is_number = ~np.isnan(x)
    joined = (found["param"].view(np.uint16).astype(np.int64) << 16) + found["param.remainder"]
    np.testing.assert_array_equal(joined[is_number], x.view(np.uint32)[is_number])
    np.testing.assert_array_equal(np.float64(found["param"]), to_bfloat16(np.float64(x), 2**15))


@every_backend
def test_a_float16_weight_is_the_nearest_to_its_master(backend):
    x, found = values(backend), stored(backend)["master float16"]
    np.testing.assert_array_equal(found["param.master"], x)
    np.testing.assert_array_equal(np.float64(found["param"]), to_float16(np.float64(x), np.int64(2**15)))


@every_backend
def test_master_weights_load_exactly_what_was_stored(backend):
    x = values(backend)
    params = [np.zeros(x.shape, dtype) for dtype in (BFLOAT16, np.float16)]
    echo = rule("state seen = 0\nseen = param\nparam = grad")
    opt = echo(params, master_weights=True, state_dtype="float32", backend=backend)
    for _ in range(2):
        opt.step([x, x])
    for state in opt.state:
        np.testing.assert_array_equal(state["seen"], x)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16], ids=["bfloat16", "float16"])
def test_master_weights_yield_to_weights_that_the_user_wrote(dtype):
    random = np.random.default_rng(0)
    weights = random.normal(size=(64, 64)).astype(dtype)
    opt = optgen.load("sgd")([weights], lr=1, master_weights=True, backend="numpy")
    opt.step([np.float32(random.normal(size=weights.shape))])
    weights[:] = random.normal(size=weights.shape)
    weights[:4] = np.array([[0.0], [-0.0], [1.0], [-2.0]])
    written = np.float32(weights)
    opt.step([np.zeros_like(written)])
    np.testing.assert_array_equal(np.float32(weights), written)


@pytest.mark.parametrize(
    ("name", "value", "spacing"),
    [
        ("bfloat16", 1 + 2**-7 / 300, 2**-7),
        ("bfloat16", -2 + 2**-7 / 3, 2**-7),
        ("float16", -1 - 2**-10 / 300, 2**-10),
        ("float16", 2**-24 / 300, 2**-24),
        ("float16", -(2**-24) * 5.3, 2**-24),
        ("int8", -1 - 2**-3 / 300, 2**-3),
        ("uint8", 2 - 2**-3 / 3, 2**-3),
    ],
)
def test_rounding_is_unbiased(name, value, spacing):
    dtype, settings = TENSORS[name]
    x = np.full((2**14, BLOCK), value, np.float32)
    opt = Hold([np.zeros(x.shape, dtype)], backend="numpy", **settings)
    for _ in range(2):
        opt.step([x])
    rounded = np.float64(opt.params[0]) ** (2 if name == "uint8" else 1)
    share = np.float64(x[0, 0]) / spacing % 1
    assert np.ptp(rounded) == pytest.approx(spacing, rel=1e-4)
    assert abs(rounded.mean() - x[0, 0]) < 4 * spacing * np.sqrt(share * (1 - share) / x.size)
