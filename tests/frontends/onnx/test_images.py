"""Resizing, sampling and transposed windows, at the edges where their arithmetic goes wrong."""

import itertools

import numpy as np
import pytest

from tests.frontends.onnx.engines import reference
from tests.frontends.onnx.texts import compare, compare_node, giving, ints, refuses
from tests.support.graphs import normal
from treadle.graph import nodes

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]


def floats(*numbers):
    return np.array(numbers, np.float32)


@pytest.mark.parametrize("transform", [*TRANSFORMS, "asymmetric"])
@pytest.mark.parametrize(
    "method",
    [
        'mode="linear"',
        'mode="linear", antialias=1',
        'mode="cubic", exclude_outside=1',
        'mode="cubic", antialias=1, cubic_coeff_a=-0.5',
    ],
)
def test_resize_between_any_sizes(transform, method):
    graph = f"""(float[2, n] x, int64[1] size) => (y) {{
        y = Resize<{method}, axes=[-1],
            coordinate_transformation_mode="{transform}">(x, "", "", size) }}"""
    runs = ([normal(2, n), ints(m)] for n, m in itertools.product((1, 2, 7), (1, 3, 7, 12)))
    compare(graph, *runs, opset=19, oracle=reference, atol=1e-5)


@pytest.mark.parametrize(
    ("rounding", "numerator"),
    [
        ("floor", lambda twice, length: twice),
        ("ceil", lambda twice, length: twice + 2 * length - 1),
        ("round_prefer_ceil", lambda twice, length: twice + length),
        ("round_prefer_floor", lambda twice, length: twice + length - 1),
    ],
)
def test_nearest_positions_are_exact(rounding, numerator):
    """49 * (1 / 49) is below 1, so a rounded scale or reciprocal picks the wrong pixel."""
    graph = f"""(int64[n] x) => (y) <int64[1] size = {{98}}> {{
        y = Resize<nearest_mode="{rounding}",
        coordinate_transformation_mode="asymmetric">(x, "", "", size) }}"""

    def exact(inputs):
        size = len(inputs["x"])
        return {"y": np.minimum(numerator(2 * size * np.arange(98), 98) // 196, size - 1)}

    compare(graph, *([np.arange(n)] for n in range(1, 200, 3)), oracle=lambda proto: exact)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(a)"),
        (9, 's = Constant<value=float[4]{1, 1, 2, 3}>() y = Upsample<mode="linear">(a, s)'),
        (10, "s = Constant<value=float[4]{1, 1, 0.6, 1.5}>() y = Resize(a, s)"),
        (13, 's = Constant<value=float[4]{1, 1, 2, 0.75}>() y = Resize<mode="cubic">(a, "", s)'),
    ],
)
def test_constant_scales_keep_sizes_symbolic(opset, node):
    model = compare_node(node, normal(2, 8, 5, 6), symbolic=(0, 2, 3), opset=opset)
    assert not any(isinstance(each.op, nodes.ReadSize) for each in model.graph.nodes)


def test_scales_from_data_are_checked():
    model = compare_node('y = Resize(a, "", b)', normal(4), floats(1.5))
    for scale in (0, -1, np.nan, np.inf):
        refuses(model, "greater than 0", a=normal(4), b=floats(scale))


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ((2, 2), "strides=[2, 2]"),
        ((4, 4), "strides=[2, 2], pads=[1, 1, 1, 1], group=2"),
        ((3, 3), "strides=[2, 2], pads=[1, 0, 1, 2], output_padding=[1, 0]"),
        ((1, 2), "strides=[3, 3], group=4"),
        ((3, 4), "strides=[2, 3], dilations=[2, 2]"),
        ((3, 3), "dilations=[2, 1], pads=[3, 0, 0, 1]"),
        ((3, 3), 'strides=[2, 2], auto_pad="SAME_LOWER"'),
        ((3, 3), "strides=[2, 2], output_shape=[8, 10]"),
        ((5,), "strides=[3], pads=[2, 1]"),
        ((2, 3, 2), "strides=[2, 2, 1]"),
    ],
)
def test_transposed_convolution(taps, attributes):
    x, w = normal(2, 4, *(4, 5, 3)[: len(taps)]), normal(4, 3, *taps)
    node = f"y = ConvTranspose<{attributes}>(a, b)"
    compare_node(node, x, w, symbolic=(0, 2) if len(taps) < 3 else ())


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    "attributes", ["pads=[1, 1, 1, 1], ceil_mode=1", "dilations=[2, 1], pads=[1, 0, 1, 1]"]
)
def test_pooling_indices_are_those_of_the_first_peak(order, attributes):
    window = f"kernel_shape=[3, 2], strides=[2, 2], {attributes}"
    node = f"y, at = MaxPool<{window}, storage_order={order}>(a)"
    compare_node(node, normal(2, 3, 6, 5).round(), outputs="y, at", symbolic=True)


def test_unpooling_puts_peaks_back():
    window = "<kernel_shape=[2, 2], strides=[2, 2]>"
    compare_node(f"p, at = MaxPool{window}(a) y = MaxUnpool{window}(p, at)", normal(2, 3, 4, 6))
    model = compare_node(
        "y = MaxUnpool<kernel_shape=[2]>(a, b)", normal(1, 1, 1), ints(1).reshape(1, 1, 1)
    )
    refuses(model, "from 0 to 1", a=normal(1, 1, 1), b=ints(2).reshape(1, 1, 1))


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_sampling_far_outside_the_image(mode, padding, corners):
    node = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(a, b)'
    compare_node(node, normal(2, 3, 4, 5), 2 * normal(2, 3, 6, 2), opset=16)


def test_a_grid_that_is_not_finite_reads_nothing_outside():
    grid = floats(np.inf, -np.inf, 1e30, 0, 0, 0).reshape(1, 1, 3, 2)
    expected = floats(0, 0, 1).reshape(1, 1, 1, 3)
    compare_node(
        "y = GridSample(a, b)", np.ones((1, 1, 2, 2), np.float32), grid, oracle=giving(expected)
    )


REGIONS = floats(0, 0, 9, 7, 2.5, 1, 3, 6, -4, -3, 14, 12, 5, 5, 5, 5).reshape(4, 4)


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [(10, "spatial_scale=0.5"), (16, "sampling_ratio=2"), (16, 'mode="avg"'), (16, 'mode="max"')],
)
def test_regions_of_different_sizes(opset, attributes):
    node = f"y = RoiAlign<output_height=2, output_width=3, {attributes}>(a, b, c)"
    x = normal(2, 3, 8, 10)
    model = compare_node(node, x, REGIONS, ints(1, 0, 1, 0), symbolic=True, opset=opset)
    refuses(model, "batch_indices must be from 0 to 1", a=x, b=REGIONS, c=ints(0, 0, 2, 0))


def test_max_roi_pool():
    regions = np.concatenate([floats(1, 0, 1, 0)[:, None], REGIONS], 1)
    compare_node("y = MaxRoiPool<pooled_shape=[2, 3]>(a, b)", normal(2, 3, 8, 10), regions)


def test_deformable_convolution_in_groups():
    node = (
        "y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 1]>(a, b, c, d, e)"
    )
    inputs = (
        normal(2, 4, 4, 3),
        normal(2, 2, 2, 2),
        normal(2, 16, 2, 3),
        normal(2),
        normal(2, 8, 2, 3),
    )
    compare_node(node, *inputs, opset=19, oracle=reference)


@pytest.mark.parametrize("scales", ["s = Constant<value=float[1]{0.35}>()", "s = Identity(b)"])
def test_a_scale_that_f32_holds_a_little_short(scales):
    compare_node(f'{scales} y = Resize(a, "", s)', np.ones(480, "f4"), floats(0.35), symbolic=True)
