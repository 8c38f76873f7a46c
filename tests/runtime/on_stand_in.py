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


def compare(outputs, x):
    for name, expected in evaluate(MODEL, {"x0": x}).items():
        assert_close(np.asarray(outputs[name]), expected, 1e-3)


def run_and_compare(module, rows):
    compare(module.run({"x0": (x := normal(rows, 40))}), x)
