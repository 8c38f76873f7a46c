"""Floats of 8 and 4 bits, against ml_dtypes."""

import numpy as np
import onnx
import pytest

from tests.frontends.onnx.engines import compiled
from tests.frontends.onnx.node_cases import assert_same
from tests.frontends.onnx.texts import parse
from tests.support.graphs import normal


@pytest.mark.parametrize("code", [17, 18, 19, 20, 23])
def test_every_half_is_rounded_as_ml_dtypes_does(code):
    x = np.arange(1 << 16).astype("u2").view("f2").astype("f")
    x = x[~np.isnan(x)] if code == 23 else x
    graph = f"(float[n] x) => (y) {{ t = Cast<to={code}, saturate=0>(x)  y = Cast<to=1>(t) }}"
    with np.errstate(all="ignore"):
        x = np.concatenate([x, np.nextafter(x, 0), x / 1024])
        expected = x.astype(onnx.helper.tensor_dtype_to_np_dtype(code)).astype("f")
    np.testing.assert_array_equal(compiled(parse(graph, 23))({"x": x})["y"], expected)


@pytest.mark.parametrize("code", [17, 22, 23])
def test_weights_are_moved_and_dequantized(code):
    proto = parse(
        """(float[2, 3] x) => (y) <float scale = {0.5}> {
        t = Transpose(w)  real = DequantizeLinear(t, scale)  y = MatMul(x, real) }""",
        23,
    )
    w, x = (2 * normal(5, 3)).astype(onnx.helper.tensor_dtype_to_np_dtype(code)), normal(2, 3)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    assert_same(compiled(proto)({"x": x})["y"], x @ w.astype("f").T / 2)
