"""Equal terms round the same way at each step, so they show the drift of a long sum."""

import numpy as np
import pytest

from tests.kernels.test_conv import window_of
from tests.support.graphs import artifact_of, check, engines, model_of
from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.ir.dtypes import DType
from treadle.module import Module

TENTH = np.float32(0.1)
#: One chain of this many tenths is off by 6e-4.
LONG = 70001
#: A chain of 1,024 tenths is off by 1e-5.
TOLERANCE = 2e-5

everywhere = pytest.mark.parametrize("target", ["cpu", "gfx906", "ve"])
fixed_or_open = pytest.mark.parametrize("length", [LONG, "n"])


def results(function, *shapes, target, fills=(TENTH, 1), length=LONG):
    """Of inputs that each hold one number, and have `length` where their shape says "n"."""
    _, run = engines(model_of(function, *shapes), target)
    sizes = ([length if size == "n" else size for size in shape] for shape in shapes)
    arrays = (np.full(size, fill, np.float32) for size, fill in zip(sizes, fills, strict=False))
    return run({f"x{n}": x for n, x in enumerate(arrays)}).values()


def assert_all(outputs, expected, tolerance=TOLERANCE):
    for output in outputs:
        np.testing.assert_allclose(output, expected, rtol=tolerance)


@pytest.mark.parametrize("declared", [(512 * 512, 2), ("n", 2)])
@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_a_long_sum(declared, axes):
    _, run = engines(model_of(lambda x: ops.reduce(x, "add", axes), declared))
    total = run({"x0": np.full((512 * 512, 2), TENTH)})["y0"]
    np.testing.assert_allclose(total, 0.1 * 512 * 512 * len(axes), rtol=1e-6)


@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_a_long_sum_in_f64(axes):
    x = np.full((512 * 512, 2), 0.1)
    _, run = engines(model_of(lambda x: ops.reduce(x, "add", axes), x))
    np.testing.assert_allclose(run({"x0": x})["y0"], 0.1 * 512 * 512 * len(axes), rtol=1e-13)


@pytest.mark.parametrize("target", ["gfx906", "ve"])
@pytest.mark.parametrize(("shape", "axis"), [(("n", 64), 0), ((1, "n"), 1)])
def test_a_long_sum_on_a_device(shape, axis, target):
    length = LONG if axis == 0 else 64 * LONG
    sums = results(lambda x: ops.reduce(x, "add", [axis]), shape, target=target, length=length)
    assert_all(sums, 0.1 * length)


@pytest.mark.parametrize("math", ["strict", "default"])
def test_a_gram_matrix_of_a_million_rows(math):
    x = np.random.default_rng(0).random((10**6, 8), np.float32)
    model = model_of(lambda x: ops.matmul(ops.transpose(x, (1, 0)), x), x.shape)
    gram = Module(artifact_of(model, math=math)).run({"x0": x})["y0"]
    np.testing.assert_allclose(gram, x.astype(np.float64).T @ x, rtol=1e-6)


@pytest.mark.parametrize("length", [2 * 10**7, "n"])
def test_a_dot_product_of_more_ones_than_f32_can_count(length):
    model, ones = model_of(ops.matmul, (1, length), (length, 1)), np.ones(2 * 10**7, np.float32)
    assert Module(artifact_of(model)).run({"x0": ones[None], "x1": ones[:, None]})["y0"] == 2e7


@pytest.mark.parametrize("target", ["cpu", "gfx906", "gfx90a", "sm_80", "ve"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (17, 19)])
@fixed_or_open
def test_a_deep_product(length, rows, columns, target):
    products = results(ops.matmul, (rows, length), (length, columns), target=target)
    assert_all(products, 0.1 * LONG)


@everywhere
def test_a_deep_product_with_constant_weights(target):
    ones = np.ones((LONG, 5), np.float32)
    products = results(
        lambda x: ops.matmul(x, ops.constant(ones)), ("n", LONG), target=target, length=2
    )
    assert_all(products, 0.1 * LONG)


@everywhere
def test_an_infinity_stays_one_through_later_blocks(target):
    x = np.ones((4, LONG), np.float32)
    x[0, 5], x[1, -1], x[2, [7, -7]] = np.inf, -np.inf, (np.inf, -np.inf)
    check(ops.matmul, x, np.ones((LONG, 2), np.float32), target=target, tolerance=0)


@everywhere
def test_open_depths_around_the_ends_of_blocks(target):
    depths = (0, 1, 1023, 1024, 1025, 2048, 65536, 65537)
    check(ops.matmul, (3, "k"), ("k", 2), sizes=[{"k": k} for k in depths], target=target)


@everywhere
@pytest.mark.parametrize(
    ("channels", "taps", "groups"),
    [
        (8000, (3, 3), 1),
        (1, (LONG,), 1),
        (2, (5000, 14), 2),
        (2, (265, 265), 2),
        (9, (20,) * 3, 1),
    ],
)
def test_a_deep_convolution(channels, taps, groups, target):
    ones = np.ones((2, channels // groups, *taps), np.float32)
    window = g.Window(taps, *[(fill,) * len(taps) for fill in (1, 1, 0)])

    def convolve(x):
        return ops.conv(x, ops.constant(ones), window, (1,) * len(taps), groups)

    assert_all(results(convolve, (1, channels, *taps), target=target), 0.1 * ones[0].size)


@everywhere
@pytest.mark.parametrize("taps", [(5000, 14), (265, 265)])
def test_a_large_pool(taps, target):
    def pool(x):
        x = ops.transpose(x, (0, 3, 1, 2))
        return ops.pool(x, "add", *window_of(x, taps))

    assert_all(results(pool, (1, *taps, 2), target=target), 0.1 * np.prod(taps))


@everywhere
@pytest.mark.parametrize("declared", [(10**6 + 3,), ("n",)])
def test_a_long_softmax(declared, target):
    x = np.full(10**6 + 3, np.log(TENTH))
    x[0] = 0
    _, run = engines(model_of(ops.softmax, declared), target)
    np.testing.assert_allclose(run({"x0": x})["y0"].sum(dtype=np.float64), 1, rtol=1e-5)


@everywhere
def test_a_long_normalization(target):
    def normalize(x):
        return ops.normalize(x, 1, 0.0, centered=False)

    assert_all(results(normalize, (1, "n"), target=target, length=4 * 10**6), 1, 5e-6)


@everywhere
@fixed_or_open
def test_a_flat_row_is_normalized_about_its_own_mean(length, target):
    _, run = engines(
        model_of(lambda x: ops.normalize(x, 1, 1e-5, centered=True), (3, length)), target
    )
    x = np.full((3, LONG), 1000.1, np.float32)
    x[1] = -3.3
    x[2, ::2] += 0.25
    deviations = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    expected = deviations / np.sqrt(np.mean(deviations**2, axis=1, keepdims=True) + 1e-5)
    found = run({"x0": x})["y0"]
    np.testing.assert_allclose(found[:2], 0, atol=1e-6)
    # Half of the mean's last bit is 2.4e-4 of this row's deviation.
    np.testing.assert_allclose(found[2], expected[2], atol=3e-4)


@everywhere
@pytest.mark.parametrize("shape", [("n", 1), ("n", 3)])
def test_a_long_running_sum(shape, target):
    def scan(x):
        return ops.emit(g.Scan("add", 0), [x], DType.f32, x.shape)

    (sums,) = results(scan, shape, target=target, length=8 * LONG)
    assert_all(sums.T, 0.1 * np.arange(1, 8 * LONG + 1))


@everywhere
@pytest.mark.parametrize("keys", [LONG // 2, "n"])
def test_attention_over_many_keys(keys, target):
    """The first key has a weight of 1, and the others each a tenth."""

    def attend(q, k, v):
        return ops.emit(g.Attention(1.0, False, None, False), [q, k, v], DType.f32, (1, 16, 2))

    k, v = np.full((1, 1, LONG // 2), np.log(TENTH)), np.ones((1, LONG // 2, 2), np.float32)
    k[..., 0], v[:, 1:, 1] = 0, 0
    expected = np.tile([1, 1 / (1 + 0.1 * (LONG // 2 - 1))], (1, 16, 1))
    _, run = engines(model_of(attend, (1, 16, 1), (1, 1, keys), (1, keys, 2)), target)
    assert_all(run({"x0": np.ones((1, 16, 1), np.float32), "x1": k, "x2": v}).values(), expected)
