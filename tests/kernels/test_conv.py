import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import graphs
from tests.support.graphs import normal, weights
from tests.support.processors import LEVELS
from treadle.graph import ops
from treadle.graph.nodes import Window
from treadle.ir import index as ix
from treadle.kernels.cpu import toom_cook, winograd


def check(*arguments, **options):
    """The kernels, without the copies that only a row-major input or output needs."""
    return [name for name in graphs.check(*arguments, **options) if name != "relayout"]


def window_of(x, taps, stride=1, dilation=1, pads=(0, 0)):
    rank = len(taps)
    space = tuple(
        ix.maximum((size + sum(pads) - (tap - 1) * dilation - 1) // stride + 1, 0)
        for size, tap in zip(x.shape[2:], taps, strict=True)
    )
    return Window(taps, (stride,) * rank, (dilation,) * rank, (pads[0],) * rank), space


def conv(x, filters, taps, groups=1, **window):
    kernel = weights(filters, x.shape[1] // groups, *taps)
    return ops.conv(x, kernel, *window_of(x, taps, **window), groups)


def layer(x, filters, taps, **options):
    """Between two pointwise convolutions, as it would be inside a network."""
    y = conv(conv(x, x.shape[1], (1, 1)), filters, taps, **options)
    return conv(ops.maximum(ops.add(y, weights(filters, 1, 1)), 0), 3, (1, 1))


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(
    ("shape", "filters", "taps", "options", "kernel"),
    [
        ((1, 32, 30, 27), 40, (3, 3), {"pads": (1, 1)}, "winograd"),
        ((2, 20, 9, 11), 70, (3, 3), {"stride": 2, "pads": (1, 0)}, "conv3x3"),
        ((1, 400, 5, 5), 24, (3, 3), {"stride": 2, "pads": (1, 1)}, "conv3x3"),
        ((1, 24, 12, 12), 36, (3, 2), {"groups": 3, "dilation": 2, "pads": (2, 2)}, "conv3x2"),
        ((2, 40, 9, 13), 40, (3, 3), {"groups": 40, "stride": 2, "pads": (1, 1)}, "depthwise"),
        ((2, 48, 9, 9), 100, (1, 1), {"stride": 2}, "conv1x1"),
    ],
)
def test_each_template(shape, filters, taps, options, kernel, target):
    kernels = check(lambda x: layer(x, filters, taps, **options), shape, target=target)
    assert len(kernels) == 3
    assert kernels[1].startswith(kernel)


@pytest.mark.parametrize(
    ("channels", "target"), [(1, "cpu"), (5, "cpu"), *((3, x) for x in LEVELS)]
)
def test_first_layer_reads_planes(channels, target):
    check(
        lambda x: conv(x, 24, (7, 7), stride=2, pads=(3, 3)), (2, channels, 70, 75), target=target
    )


@settings(max_examples=25)
@given(st.data())
def test_any_convolution(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    groups, taps = data.draw(st.sampled_from([1, 1, 2, 17])), (draw(1, 5), draw(1, 5))
    channels, filters = (groups * draw(1, 40 // groups) for _ in range(2))
    options = {"stride": draw(1, 3), "dilation": draw(1, 2), "pads": (draw(0, 3), draw(0, 3))}
    shape = draw(1, 2), channels, draw(9, 20), draw(9, 20)
    check(lambda x: conv(x, filters, taps, groups, **options), shape)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"groups": 32}])
def test_symbolic_images(options):
    shapes = [(1, 1, 1), (2, 7, 30), (0, 5, 5), (1, 61, 45)]
    sizes = [dict(zip("nhw", shape, strict=True)) for shape in shapes]
    check(lambda x: layer(x, 32, (3, 3), pads=(1, 1), **options), ("n", 32, "h", "w"), sizes=sizes)


@pytest.mark.parametrize("groups", [1, 6])
def test_weights_that_are_an_input(groups):
    def convolve(x, kernel):
        return ops.conv(x, kernel, *window_of(x, (3, 3), pads=(1, 1)), groups)

    check(convolve, (1, 6, 8, 8), (6, 6 // groups, 3, 3))


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(
    ("channels", "taps", "groups", "window", "channels_last"),
    [
        (208, (3, 3), 1, {"pads": (1, 1)}, False),
        (32, (2, 5), 2, {"stride": 2, "dilation": 2, "pads": (2, 1)}, False),
        (208, (3, 3), 1, {"pads": (1, 1)}, True),
        (37, (1, 1), 1, {}, False),
    ],
)
def test_weights_that_are_turned_in_blocks(channels, taps, groups, window, channels_last, target):
    def convolve(x, kernel):
        kernel = ops.move_axis(kernel, 3, 1) if channels_last else kernel
        return ops.conv(x, kernel, *window_of(x, taps, **window), groups)

    each = (*taps, channels) if channels_last else (channels // groups, *taps)
    check(convolve, (2, channels, 5, 9), (70, *each), target=target)


def test_padding_is_zero_after_the_prologue():
    check(lambda x: conv(ops.exp(x), 8, (1, 1), pads=(1, 1)), (1, 5, 6, 6))


def test_one_and_three_dimensions_and_f64():
    check(lambda x: conv(x, 20, (3,), pads=(1, 1)), (2, 32, 50))
    check(lambda x: conv(x, 20, (2, 3, 3), groups=2, pads=(1, 1)), (1, 4, 5, 6, 7))
    x, kernel = normal(1, 3, 6, 6, dtype=np.float64), normal(4, 3, 3, 3, dtype=np.float64)
    check(lambda x, w: ops.conv(x, w, *window_of(x, (3, 3))), x, kernel, tolerance=1e-14)


def test_volumes_and_long_lines_of_any_size():
    def layers(volume, line):
        return (
            conv(volume, 24, (3, 3, 3), pads=(1, 1)),
            conv(volume, 20, (2, 3, 3), dilation=3, pads=(3, 4)),
            conv(volume, 20, (3, 1, 2), stride=2, pads=(2, 1)),
            conv(line, 40, (10,), stride=5, pads=(7, 7)),
            conv(conv(line, 32, (1,)), 20, (7,), dilation=3, pads=(9, 9)),
        )

    shapes = (2, 3, 14, 17, 3000), (1, 1, 1, 1, 1), (1, 0, 2, 2, 0)
    sizes = [dict(zip("ndhwl", shape, strict=True)) for shape in shapes]
    kernels = check(layers, ("n", 32, "d", "h", "w"), ("n", 2, "l"), sizes=sizes)
    assert [name[:8] for name in kernels[:3]] == ["winograd", "winograd", "conv3x1x"]


@pytest.mark.parametrize(("outputs", "taps"), [(1, 3), (2, 3), (3, 3), (4, 3), (2, 5), (5, 2)])
def test_transforms_give_a_correlation(outputs, taps):
    d, g = normal(outputs + taps - 1, dtype=np.float64), normal(taps, dtype=np.float64)
    t = toom_cook.transforms(outputs, taps)
    np.testing.assert_allclose(t.output @ (t.filter @ g * (t.input @ d)), np.correlate(d, g))


@pytest.mark.parametrize(("height", "width"), [(1, 2), (3, 4), (4, 2)])
def test_every_winograd_patch(height, width, monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: winograd.Patch(height, width))
    check(lambda x: conv(x, 70, (3, 3), pads=(1, 0)), (2, 19, 14, 11))


def test_strict_math_rules_out_winograd():
    x = normal(1, 32, 28, 28)
    assert check(lambda x: conv(x, 32, (3, 3), pads=(1, 1)), x, math="strict") == ["conv3x3"]


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("reducer", ["max", "add"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_pooling(reducer, channels_last, target):
    def pool(x):
        x = ops.transpose(x, (0, 3, 1, 2)) if channels_last else x
        return ops.pool(x, reducer, *window_of(x, (3, 3), stride=2, dilation=2, pads=(2, 1)))

    x = normal(2, 13, 21, 19) - 3
    x[0, 4, 4, 4] = np.nan
    assert check(pool, x, target=target) == ["pool" if channels_last else "pool_across_pixels"]


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(
    ("channels", "first", "window"),
    [
        (20, {"taps": (1, 1)}, {"taps": (3, 3), "pads": (1, 1)}),
        (20, {"taps": (1, 1)}, {"taps": (5, 3), "stride": 2, "pads": (2, 1)}),
        (20, {"taps": (1, 1)}, {"taps": (1, 2), "stride": 2}),
        (3, {"taps": (3, 3), "pads": (1, 1)}, {"taps": (3, 3), "dilation": 2, "pads": (0, 3)}),
    ],
)
def test_a_depthwise_convolution_takes_in_its_neighbours(channels, first, window, target):
    def block(x):
        wide = ops.clip(ops.add(conv(x, 88, **first), weights(88, 1, 1)), 0, 6)
        narrow = conv(ops.maximum(conv(wide, 88, groups=88, **window), 0), channels, (1, 1))
        return ops.add(narrow, x) if narrow.shape == x.shape else narrow

    sizes = {"n": 1}, {"n": 2}, {"n": 0}
    assert check(block, ("n", channels, 61, 53), sizes=sizes, target=target) == ["depthwise_chain"]


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("reducer", ["max", "add"])
@pytest.mark.parametrize("window", [{"stride": 2, "pads": (1, 1)}, {"stride": 4}])
def test_a_pool_takes_in_its_neighbours(reducer, window, target):
    def stem(x):
        wide = ops.add(conv(x, 48, (7, 7), stride=2, pads=(3, 3)), weights(48, 1, 1))
        return conv(ops.pool(wide, reducer, *window_of(wide, (3, 3), **window)), 16, (1, 1))

    sizes = {"n": 1}, {"n": 2}
    assert check(stem, ("n", 3, 141, 205), sizes=sizes, target=target) == ["pool_chain"]


def test_a_chain_takes_images_of_any_size():
    def block(x):
        wide = conv(x, 40, (3, 3), stride=2, pads=(1, 1))
        return conv(conv(wide, 40, (3, 3), groups=40, pads=(1, 1)), 20, (1, 1))

    sizes = [
        dict(zip("nhw", x, strict=True)) for x in ((2, 9, 700), (1, 1, 1), (1, 0, 4), (1, 33, 5))
    ]
    assert check(block, ("n", 3, "h", "w"), sizes=sizes) == ["depthwise_chain"]


def test_a_tensor_that_is_read_elsewhere_is_not_chained_away():
    def block(x):
        wide = conv(x, 88, (1, 1))
        return conv(ops.add(conv(wide, 88, (3, 3), groups=88, pads=(1, 1)), wide), 4, (1, 1))

    assert check(block, (1, 4, 61, 53)) == ["conv1x1", "depthwise_chain"]
