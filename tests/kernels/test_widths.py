"""The division of work among more threads than this machine has cores."""

import numpy as np
import pytest

from tests.kernels.test_attention import attend
from tests.support.graphs import artifact_of, assert_close, model_of, normal, runners
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.folding import constant
from treadle.graph.nodes import Window
from treadle.ir import index as ix
from treadle.ir.pass_runner import Passes
from treadle.plan.program import plan
from treadle.plan.steps import Launch
from treadle.targets import parse_target


def dense(columns):
    return lambda x: ops.matmul(x, constant(normal(x.shape[-1], columns)))


def convolution(filters, taps):
    def convolve(x):
        window = Window((taps, taps), (1, 1), (1, 1), (taps // 2, taps // 2))
        return ops.conv(x, constant(normal(filters, x.shape[1], taps, taps)), window, x.shape[2:])

    return convolve


def depthwise(x):
    window, channels = Window((3, 3), (1, 1), (1, 1), (1, 1)), x.shape[1]
    return ops.conv(x, constant(normal(channels, 1, 3, 3)), window, x.shape[2:], channels)


def self_attention(x):
    return attend(x, x, x)


def tasks_of(layer, shape, widths):
    """Those of its product, at each number of threads."""
    results = {}
    passes = Passes(watch=lambda name, result, _: results.update({name: result}))
    plan(model_of(layer, shape), parse_target("x86-64-v4"), "default", passes=passes)
    launches = (step for step in results["plan"].body.steps if isinstance(step, Launch))
    (launch,) = (each for each in launches if not each.kernel.startswith("relayout"))
    return [ix.evaluate(launch.tasks, {results["plan"].machine.threads: n}) for n in widths]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (dense(384), (128, 384)),
        (dense(1536), (128, 384)),
        (dense(768), (197, 3072)),
        (convolution(256, 1), (1, 1024, 14, 14)),
        (convolution(128, 3), (1, 128, 56, 56)),
        (self_attention, (1, 128, 12, 64)),
        (self_attention, (8, 128, 12, 32)),
        (self_attention, (1, 2048, 1, 64)),
    ],
)
def test_every_thread_gets_as_many_tasks(layer, shape):
    widths = 2, 12, 16, 64
    for threads, tasks in zip(widths, tasks_of(layer, shape, widths), strict=True):
        assert tasks >= threads and (tasks % threads == 0 or tasks >= 8 * threads)


@pytest.mark.parametrize(
    ("layer", "shape", "fewest"),
    [
        (convolution(512, 3), (1, 512, 7, 7), 64),
        (convolution(32, 3), (1, 128, 28, 28), 13),
        (lambda x: depthwise(ops.transpose(x, (0, 3, 1, 2))), (1, 14, 14, 512), 56),
    ],
)
def test_a_small_image_is_cut_finely(layer, shape, fewest):
    assert tasks_of(layer, shape, [64])[0] >= fewest


def test_a_small_product_is_not_divided():
    assert tasks_of(dense(128), (1, 32), [64]) == [1]


def test_every_division_gives_the_same_result():
    def layers(x, image):
        heads = ops.reshape(dense(450)(x), (1, x.shape[0], 5, 90))
        batched = ops.matmul(ops.transpose(heads, (0, 2, 1, 3)), ops.transpose(heads, (0, 2, 3, 1)))
        apart = depthwise(convolution(200, 1)(ops.slice_axis(image, 2, 0, 5)))
        return self_attention(ops.mul(heads, 0.02)), batched, convolution(80, 3)(image), apart

    model = model_of(layers, ("n", 200), (1, 32, 20, 20))
    alone, *others = runners(artifact_of(model), (1, 5, 16, 64))
    for rows in (0, 7, 131):
        inputs = {"x0": normal(rows, 200), "x1": normal(1, 32, 20, 20)}
        expected = alone(inputs)
        for name, result in evaluate(model, inputs).items():
            assert_close(expected[name], result)
        for run in others:
            np.testing.assert_equal(dict(run(inputs)), dict(expected))
