"""The standard backend interface, through the compile workers and the cache."""

import numpy as np
import onnx
import pytest

import treadle
from tests.frontends.onnx.texts import ints, parse
from tests.support.graphs import normal

backend = treadle.onnx_backend
MODEL = parse(
    "(float[n] a, float[n] b) => (float[n] sum, float[n] gap) { sum = Add(a, b) gap = Sub(a, b) }"
)


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared, a, b = backend.prepare(MODEL, threads=1), normal(3), normal(3, seed=1)
    for inputs in ([a, b], {"b": b, "a": a}):
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal([outputs[0], outputs["gap"]], [a + b, a - b])
    with pytest.raises(treadle.InputError, match="1 arrays were given"):
        prepared.run(a)


def test_one_node():
    node = onnx.helper.make_node("Unsqueeze", ["x", "axes"], ["y"])
    (y,) = backend.run_node(node, [normal(3), ints(-1)], opset_version=13)
    np.testing.assert_array_equal(y, normal(3)[:, None])


def test_what_it_supports():
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse("(float[1] x) => (y) { y = ImageDecoder(x) }"))
    assert not backend.supports_device("CUDA:0")
    with pytest.raises(treadle.TargetError, match="'CUDA'"):
        backend.prepare(MODEL, "CUDA")
