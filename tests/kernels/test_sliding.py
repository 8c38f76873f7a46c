"""Pools and narrow convolutions, with pixels or with channels across the lanes."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.kernels.test_conv import check, conv, window_of
from tests.support.graphs import artifact_of, model_of, normal, runners, weights
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.nodes import Window
from treadle.ir.dtypes import DType
from treadle.targets import parse_target

LAYOUTS = pytest.mark.parametrize("across", ["pixels", "channels"])


def laid_out(across, channels, *space):
    return ("n", *space, channels) if across == "channels" else ("n", channels, *space)


def image(x, across):
    return ops.move_axis(x, -1, 1) if across == "channels" else x


@pytest.mark.parametrize(
    ("across", "target"), [("channels", "cpu"), ("channels", "x86-64-v3"), ("pixels", "x86-64-v2")]
)
def test_groups_and_large_windows_on_any_image(across, target):
    def layers(x):
        x = image(x, across)
        return (
            ops.maximum(ops.add(conv(x, 36, (7, 7), 36, pads=(3, 3)), weights(36, 1, 1)), 0),
            conv(x, 18, (3, 3), 9, stride=2, pads=(1, 1)),
            conv(x, 72, (2, 3), 36, dilation=3, pads=(0, 7)),
            conv(x, 1, (3, 3), pads=(1, 1)),
            ops.pool(x, "max", *window_of(x, (5, 5), pads=(2, 2))),
        )

    shapes = (1, 37, 150), (2, 1, 1), (0, 5, 5)
    sizes = [dict(zip("nhw", shape, strict=True)) for shape in shapes]
    kernels = check(layers, laid_out(across, 36, "h", "w"), sizes=sizes, target=target)
    assert kernels == [f"conv_across_{across}"] * 4 + [f"pool_across_{across}"]


@LAYOUTS
@pytest.mark.parametrize("seed", range(3))
def test_random_windows_stay_within_their_memory(across, seed):
    rng = random.Random(seed)
    rank, channels = seed % 3 + 1, rng.choice([8, 24, 40])
    space = [rng.randint(*((1, 2300), (9, 40), (5, 11))[rank - 1]) for _ in range(rank)]

    def any_layer(x):
        taps = tuple(rng.randint(1, (40, 9, 3)[rank - 1]) for _ in space)
        options = {"stride": rng.randint(1, 4), "dilation": rng.choice([1, 1, 2])}
        options["pads"] = rng.randint(0, 6), rng.randint(0, 6)
        if rng.random() < 0.3:
            return ops.pool(x, rng.choice(["max", "add"]), *window_of(x, taps, **options))
        groups = rng.choice([n for n in range(1, channels + 1) if channels % n == 0])
        return conv(x, groups * rng.randint(1, 8), taps, groups, **options)

    def layers(x):
        return tuple(any_layer(ops.neg(image(x, across))) for _ in range(4))

    target = replace(parse_target("cpu"), debug=True)
    check(layers, laid_out(across, channels, *space), sizes=[{"n": 2}], target=target)


def test_a_pool_visits_only_the_taps_in_its_image():
    def pools(x):
        x, huge = image(x, "channels"), Window((1 << 20,) * 2, (1 << 20,) * 2, (1, 1), (0, 0))
        wide = window_of(x, (40, 30), stride=7, dilation=2, pads=(70, 75))
        return ops.pool(x, "add", huge, (1, 1)), ops.pool(x, "max", *wide)

    x = normal(1, 7, 90, 20)
    (run,) = runners(artifact_of(model_of(pools, (1, "h", "w", 20))), [1])
    total, peaks = run({"x0": x}).values()
    np.testing.assert_allclose(total.ravel(), x.sum(axis=(0, 1, 2)), atol=1e-4)
    padded = np.pad(np.moveaxis(x, 3, 1), [(0, 0)] * 2 + [(70, 75)] * 2, constant_values=-np.inf)
    windows = sliding_window_view(padded, (79, 59), (2, 3))[:, :, ::7, ::7, ::2, ::2]
    np.testing.assert_array_equal(peaks, windows.max(axis=(4, 5)))


@LAYOUTS
def test_weights_that_are_an_input(across):
    def convolve(x, kernel):
        x = image(x, across)
        return ops.conv(x, kernel, *window_of(x, (3, 4), pads=(1, 1)), 10)

    kernels = check(convolve, laid_out(across, 20, 9, 9), (20, 2, 3, 4), sizes=[{"n": 1}])
    assert kernels == [f"conv_across_{across}"]


@LAYOUTS
def test_what_is_not_finite_stays_in_its_group_and_window(across):
    def layers(x):
        x = image(x, across)
        return conv(x, 12, (3, 3), 6), ops.pool(x, "max", *window_of(x, (4, 4)))

    x = normal(1, 24, 12, 12)
    x[0, 5, 3, 3], x[0, 22, 11, 0] = np.inf, np.nan
    x = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if across == "channels" else x
    check(layers, x)


@pytest.mark.parametrize(("across", "target"), [("channels", "cpu"), ("pixels", "x86-64-v3")])
def test_bytes_of_every_rank_are_exact(across, target):
    rng = np.random.default_rng(0)

    def integer_conv(x, filters, taps, groups):
        kernel = rng.integers(-128, 128, (filters, 32 // groups, *taps)).astype(np.int32)
        x = ops.sub(ops.cast(image(x, across), DType.i32), 7)
        return ops.conv(x, ops.constant(kernel), *window_of(x, taps, pads=(1, 1)), groups)

    def layers(line, volume):
        lines = integer_conv(line, 24, (5,), 1), integer_conv(line, 32, (9,), 32)
        return (
            *lines,
            integer_conv(volume, 24, (3, 3, 3), 1),
            integer_conv(volume, 16, (2, 3, 3), 8),
        )

    shapes = [(1, *laid_out(across, 32, *space)[1:]) for space in ([300], [4, 9, 11])]
    inputs = {f"x{n}": rng.integers(0, 256, shape, np.uint8) for n, shape in enumerate(shapes)}
    model = model_of(layers, *inputs.values())
    artifact = artifact_of(model, target)
    assert not any("generic_conv" in site.kernel for site in artifact.manifest.sites)
    for run in runners(artifact, [3]):
        np.testing.assert_equal(run(inputs), evaluate(model, inputs))
