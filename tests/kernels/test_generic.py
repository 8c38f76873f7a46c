import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graphs import artifact_of, check, model_of, normal, runners, weights
from tests.support.processors import LEVELS
from treadle.graph import ops
from treadle.graph.formulas.normalization import log_softmax
from treadle.ir.dtypes import DType


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("shape", [(), (1, 1), (100_003,), (3000, 7), (5, 1, 300, 32)])
def test_elementwise(shape, target):
    kernels = check(lambda x, y: ops.mul(ops.exp(x), ops.add(y, 2)), shape, shape, target=target)
    assert kernels == ["generic_elementwise"]


@pytest.mark.parametrize("reducer", ["add", "max"])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_reductions_at_any_size(reducer, axes):
    shapes = [(1, 1, 1), (3, 50, 19), (2, 0, 3), (2, 3, 9000)]
    sizes = [dict(zip("abc", shape, strict=True)) for shape in shapes]
    check(lambda x: ops.reduce(ops.sub(x, 5), reducer, axes), ("a", "b", "c"), sizes=sizes)


@pytest.mark.parametrize("dtype", [DType.bool_, DType.i8, DType.u16, DType.i64, DType.f64])
def test_reductions_in_other_dtypes(dtype):
    x = (np.abs(normal(5, 37)) * 20).astype(dtype.numpy)
    check(lambda x: (ops.reduce(x, "min", [1]), ops.reduce(x, "max", [0])), x)


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather(axis, target):
    indices = np.array([[0, -1, 3], [2, 2, -4]])
    check(lambda x, i: ops.gather(ops.exp(x), i, axis), (4, 5, 21), indices, target=target)


@pytest.mark.parametrize("reducer", [None, "add"])
@pytest.mark.parametrize("width", [1, 19])
def test_scatter_applies_updates_in_order(reducer, width):
    rows = np.array([3, 0, 3])
    check(lambda x, i, u: ops.scatter(x, i, u, reducer), (5, width), rows, (3, width))


def test_scan():
    check(lambda x: (ops.scan(x, "add", 1), ops.exp(ops.scan(x, "mul", 0))), (3, 20, 2))


@pytest.mark.parametrize("target", LEVELS)
def test_lanes_that_lie_apart(target):
    """Small strides, reversals and short rows that share a vector, with and without masks."""

    def graph(pixels, planes):
        zero, width = ops.scalar(0, DType.f32), pixels.shape[1]
        return (
            ops.sub(pixels, weights(3)),
            ops.cast(ops.transpose(pixels, (2, 0, 1)), DType.i8),
            ops.transpose(planes, (1, 2, 0)),
            ops.pad(pixels, [0, 2, 1], [1, 2, 1], zero),
            ops.slice_axis(ops.pad(planes, [0, 0, 3], [0, 0, 0], zero), 2, 0, width // 2, 2),
            ops.concat([pixels, ops.slice_axis(pixels, 2, 1, 2)], 2),
            ops.flip(planes, 2),
            ops.reduce(pixels, "max", [2]),
        )

    sizes = [{"h": h, "w": w} for h, w in ((1, 1), (2, 0), (3, 37), (2, 9000))]
    check(graph, ("h", "w", 3), (2, "h", "w"), sizes=sizes, target=target)


@pytest.mark.parametrize("dtype", [DType.f32, DType.bool_, DType.i64], ids=str)
def test_transposes_in_blocks(dtype):
    def graph(x):
        return ops.cast(ops.floor(ops.transpose(x, (0, 2, 1))), dtype)

    sizes = [{"m": m, "n": n} for m, n in ((1, 1), (5, 70), (64, 128), (131, 17))]
    check(graph, (2, "m", "n"), sizes=sizes)


def test_rows_that_stream_past():
    def graph(x):
        wide = ops.cast(x, DType.f64)
        return ops.scan(x, "add", 1), ops.scan(x, "max", 1), ops.reduce(wide, "add", [0, 1])

    sizes = [{"m": m, "n": n} for m, n in ((0, 5), (1, 1), (600, 70), (3, 2100))]
    check(graph, (2, "m", "n"), sizes=sizes)


def test_rows_that_lie_side_by_side():
    """Pixels are channels-last, as a convolution leaves them."""

    def graph(pixels, pairs):
        image = ops.move_axis(pixels, 3, 1)
        count, _, height, width = image.shape

        def in_groups(groups):
            rows = ops.reshape(image, (count, groups, 12 // groups * height * width))
            return ops.reshape(ops.normalize(rows, 2, 1e-5, centered=True), image.shape)

        across = ops.softmax(pixels, 1), ops.normalize(image, 3, 1e-5, centered=False)
        return in_groups(12), in_groups(3), *across, ops.softmax(pairs)

    sizes = [{"h": 1, "w": 2}, {"h": 19, "w": 70}]
    kernels = check(graph, (2, "h", "w", 12), ("w", 2), sizes=sizes)
    assert not {"softmax", "normalize"} & set(kernels)


@pytest.mark.parametrize("target", LEVELS[1:3])
def test_log_softmax_keeps_what_is_left_beside_the_peak(target):
    def function(x):
        return log_softmax(x), log_softmax(ops.neg(x))

    x = normal(6, 603)
    x[0, 5], x[1, [0, 602]], x[2, 7], x[3, 9], x[4, :300] = 30, 30, np.nan, np.inf, -np.inf
    compiled = artifact_of(model_of(function, ("n", "w")), target)
    assert [site.kernel[:-2] for site in compiled.manifest.sites] == ["log_softmax"] * 2
    with np.errstate(invalid="ignore"):
        shifted = np.sort(x.astype("f8")) - x.max(1, keepdims=True)
        peak = -np.log1p(np.exp(shifted[:, :-1]).sum(1, keepdims=True))
        expected = x - x.max(1, keepdims=True) + peak + shifted[:, -1:]
    np.testing.assert_allclose(runners(compiled)[0]({"x0": x})["y0"], expected, rtol=3e-6)
    check(function, (3, 603), target=target)


@pytest.mark.parametrize("groups", [6, 2])
def test_a_normalization_of_planes_takes_what_follows_it(groups):
    def function(x, by_row):
        rows = ops.reshape(x, (2, groups, 6 // groups * x.shape[2] * x.shape[3]))
        y = ops.reshape(ops.normalize(rows, 2, 1e-5, centered=True), x.shape)
        y = ops.mul(y, weights(6, 1, 1))
        return ops.maximum(ops.add(y, by_row), x)

    sizes = [{"h": h, "w": w} for h, w in ((1, 2), (7, 7), (3, 0), (40, 33))]
    assert check(function, (2, 6, "h", "w"), ("h", 1), sizes=sizes) == ["normalize"]
    for target in ("cpu", "ve", "gfx906"):
        assert check(function, (2, 6, 5, 7), (5, 1), target=target) == ["normalize"]


def test_both_extremes_take_one_pass():
    def extremes(*tensors):
        return tuple(ops.reduce_all(x, end) for x in tensors for end in ("min", "max"))

    with_nan, integers = normal(9001), (normal(100, 90) * 999).astype(np.int16)
    with_nan[-1] = np.nan
    kernels = check(
        lambda x, *others: extremes(ops.swap_axes(ops.slice_axis(x, 1, 1, 37), 0, 2), *others),
        ("a", 40, "b"),
        with_nan,
        integers,
        sizes=[{"a": a, "b": b} for a, b in ((1, 1), (0, 3), (3, 0), (70, 45))],
    )
    assert kernels.count("extremes") == 3


def test_narrow_elements_fill_their_registers():
    flags, codes = normal(3, 200) < 0, (normal(2, 128) * 40).astype(np.int8)
    check(lambda a, b, c: (ops.both(a, b), ops.maximum(c, 3)), flags, flags[:1, ::-1].copy(), codes)


def test_long_runs_are_copied_whole():
    def function(x, y):
        return ops.concat([y, x, y], 1), ops.pad(x, (1, 3), (0, 2), ops.scalar(7, DType.f32))

    sizes = [{"m": m, "n": n} for m, n in ((2, 0), (3, 2048), (3, 2049), (2, 8193), (1, 70_001))]
    check(function, ("m", "n"), ("m", 3), sizes=sizes)


def test_gathers_from_tables_that_may_be_large():
    def function(x, first, second):
        picked = ops.take(ops.take(x, second, 0), first, 0)
        return picked, ops.take(x, first, 1), ops.true_positions(ops.less(x, -2))

    first, second = np.array([[3, 0, 1], [2, 2, 3]]), np.array([4, 1, 0, 2])
    sizes = [{"m": 5, "n": 4}, {"m": 9, "n": 37}, {"m": 5, "n": 3000}]
    check(function, ("m", "n"), first, second, sizes=sizes)


@pytest.mark.parametrize("target", LEVELS[1:3])
def test_softmax_of_channels_has_a_pixel_in_each_lane(target):
    def function(x, special):
        return ops.mul(ops.softmax(ops.neg(x), 1), x), ops.softmax(special, 0)

    special = normal(5, 300)
    special[1, :3], special[:, 3] = (np.nan, np.inf, -np.inf), -np.inf
    sizes = [{"h": h, "w": w} for h, w in ((1, 1), (0, 4), (5, 13), (40, 40))]
    kernels = check(function, (2, 21, "h", "w"), special, sizes=sizes, target=target)
    assert kernels == ["softmax_across_rows"] * 2


def test_padding_that_also_cuts():
    def graph(x, like):
        shift = like.shape[0] - 3
        return ops.pad(x, [shift, 1, -1], [4 - shift, 0, shift + 4], ops.scalar(7, x.dtype))

    sizes = [{"n": n, "k": k} for n, k in ((0, 3), (2, 0), (40, 1), (900, 9))]
    check(graph, (2, "n", 5), ("k",), sizes=sizes)


def test_a_symbolic_size_may_broadcast():
    sizes = [{"m": 1, "n": 40}, {"m": 40, "n": 1}, {"m": 20, "n": 20}, {"m": 0, "n": 1}]
    check(ops.add, (3, "m"), (3, "n"), sizes=sizes)


@settings(max_examples=60)
@given(st.data())
def test_any_mixture_of_nodes(data):
    """Views, reductions and products in any order, with values that several nodes read."""

    def pick(options):
        return data.draw(st.sampled_from(list(options)))

    def step(x, values):
        axis = pick(range(len(x.shape)))
        size = x.shape[axis]
        match pick(range(11)):
            case 0:
                return ops.transpose(x, data.draw(st.permutations(range(len(x.shape)))))
            case 1:
                part = pick(n for n in range(1, size + 1) if size % n == 0)
                shape = (*x.shape[:axis], part, size // part, *x.shape[axis + 1 :])
                return ops.reshape(x, shape) if len(shape) < 6 else x
            case 2:
                return ops.flatten(x, axis)
            case 3:
                return ops.slice_axis(x, axis, size - 1, (size + 1) // 2, -2)
            case 4:
                before = [pick([0, 0, 2]) for _ in x.shape]
                return ops.pad(x, before, before[::-1], ops.scalar(0.5, x.dtype))
            case 5:
                return ops.concat([x, pick(y for y in values if y.shape == x.shape)], axis)
            case 6:
                return ops.sub(x, ops.reduce(x, "max", [axis]))
            case 7:
                return ops.matmul(x, weights(x.shape[-1], pick([x.shape[-1], 32])))
            case 8:
                return ops.softmax(x, axis)
        other = pick(y for y in values if y.shape == x.shape)
        return ops.add(ops.elementwise("tanh", x), other)

    def graph(x):
        values = [x]
        for _ in range(pick(range(2, 9))):
            values.append(step(pick(values[-2:]), values))
        return values[-1], pick(values)

    check(graph, pick([(4, 4, 4), (2, 17, 32), (6, 6)]), tolerance=1e-4)
