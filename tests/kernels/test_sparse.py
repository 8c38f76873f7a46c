"""Convolutions that pass over the zeros of a ReLU."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.test_conv import check, conv, window_of
from tests.support.graphs import artifact_of, assert_close, model_of, normal, runners
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.ir.pass_runner import Passes
from treadle.plan.program import plan
from treadle.targets import parse_target

TARGET = replace(parse_target("x86-64-v4"), l1_bytes=48 << 10, l2_bytes=1 << 20)


def rectified(x):
    """With channels last, as inside a network."""
    return ops.maximum(ops.transpose(x, (0, 3, 1, 2)), 0)


def channels_last(x):
    return ops.transpose(x, (0, 2, 3, 1))


@pytest.mark.parametrize("debug", [False, True])
def test_any_window_panel_and_image(debug):
    def layers(x, y):
        x, y = rectified(x), ops.minimum(rectified(y), 1)
        residual = ops.add(conv(x, 128, (1, 1)), x)
        strided = conv(x, 128, (3, 3), stride=2, pads=(1, 1))
        return tuple(map(channels_last, (residual, strided, conv(y, 250, (1, 1), stride=2))))

    sizes = [dict(zip("bhw", each, strict=True)) for each in ((3, 7, 7), (1, 20, 31), (2, 1, 1))]
    shapes = ("b", "h", "w", 128), ("b", "h", "w", 144)
    sizes += [{"b": 0, "h": 2, "w": 2}, {"b": 2, "h": 0, "w": 2}]
    kernels = check(layers, *shapes, sizes=sizes, target=replace(TARGET, debug=debug))
    assert sorted(x for x in kernels if "conv" in x) == [*["sparse_conv1x1"] * 2, "sparse_conv3x3"]


def test_a_result_is_the_same_in_any_batch_and_on_any_threads():
    model = model_of(lambda x: channels_last(conv(rectified(x), 320, (1, 1))), ("b", 7, 7, 256))
    x = normal(3, 7, 7, 256)
    alone, *others = runners(artifact_of(model, TARGET), (1, 2, 5, 64))
    expected = np.concatenate([alone({"x0": image[None]})["y0"] for image in x])
    for run in alone, *others:
        np.testing.assert_array_equal(run({"x0": x})["y0"], expected)


def test_zeros_nan_and_infinities_keep_their_meaning():
    kernel, x = normal(64, 144, 1, 1), normal(1, 6, 6, 144)
    kernel[3, 70], kernel[9, 143] = np.inf, np.nan
    x[0, 0], x[0, 1], x[0, 2, 2, 5], x[0, 3, 3, 100] = -1, 1, np.nan, np.inf

    def layer(x):
        x = rectified(x)
        return channels_last(ops.conv(x, ops.constant(kernel), *window_of(x, (1, 1))))

    assert check(layer, x, target=TARGET) == ["sparse_conv1x1"]


def test_the_end_of_a_chain():
    def block(x):
        y = conv(ops.transpose(x, (0, 3, 1, 2)), 80, (3, 3), groups=80, pads=(1, 1))
        return conv(conv(ops.maximum(y, 0), 64, (1, 1)), 16, (1, 1))

    model = model_of(block, (2, "h", "w", 80))
    compiled = artifact_of(model, TARGET)
    names = {each.name for each in plan(model, TARGET, "default").functions}
    assert {"depthwise_chain_0", "sparse_tile_64"} <= names
    for run in runners(compiled):
        for height, width in (5, 33), (2, 600), (1, 1):
            inputs = {"x0": normal(2, height, width, 80)}
            assert_close(run(inputs)["y0"], evaluate(model, inputs)["y0"])


def test_other_inputs_and_machines_get_the_register_tile():
    def layers(x):
        y = conv(ops.maximum(conv(ops.transpose(x, (0, 3, 1, 2)), 128, (1, 1)), 0), 128, (1, 1))
        return channels_last(conv(conv(y, 128, (1, 1)), 128, (1, 1)))

    def kernels(target, **options):
        sites = plan(model_of(layers, (1, 8, 8, 128)), target, "default", **options).sites
        return [site.kernel.startswith("sparse") for site in sites]

    assert kernels(TARGET) == [False, True, False, False]
    assert not any(kernels(parse_target("x86-64-v3")))
    assert not any(kernels(TARGET, passes=Passes(disabled=frozenset({"sparse"}))))
