"""The model that the tests of drivers and streams run."""

from functools import cache

import numpy as np

from tests.support.graphs import artifact_of, assert_close, model_of, normal, weights
from treadle.graph import ops
from treadle.graph.evaluator import evaluate


def _layers(x):
    """Four kernels, of which only the first reads the input and only the last writes a result."""
    y = ops.add(x, weights(40))
    for _ in range(4):
        y = ops.softmax(ops.mul(y, 9), axis=1)
    return y, x


MODEL = model_of(_layers, ("rows", 40))


@cache
def built(chip):
    return artifact_of(MODEL, chip, back_end=True)


def _steered(x, limit):
    """Each pass has a branch, and doubles a tensor's length."""

    def step(state):
        _, y = state
        y = ops.concat([y, ops.softmax(ops.softmax(y, axis=0), axis=0)], 0)
        total = ops.reduce_all(y, "add")
        [y] = ops.branch(ops.less(total, 2), lambda: [ops.add(y, 0.125)], lambda: [y])
        return ops.less(total, limit), y, total

    return tuple(ops.loop([ops.less(0, limit), x], step)[1:])


STEERED = model_of(_steered, ("n",), ())


def steer(module):
    for size, limit in [(2, 6), (3, 0), (2, 9), (5, 6)]:
        inputs = {"x0": np.full(size, 0.1, np.float32), "x1": np.array(limit, np.float32)}
        for stream in (None, 0):
            found = module.run(inputs, stream=stream)
            for name, expected in evaluate(STEERED, inputs).items():
                assert_close(np.asarray(found[name]), expected, 1e-4)


def compare(outputs, x):
    for name, expected in evaluate(MODEL, {"x0": x}).items():
        assert_close(np.asarray(outputs[name]), expected, 1e-3)


def run_and_compare(module, rows):
    compare(module.run({"x0": (x := normal(rows, 40))}), x)
