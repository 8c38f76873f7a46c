"""One linear layer as an ONNX model, for tests of how models are found and read."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from treadle.frontends.source import open_source
from treadle.graph.evaluator import evaluate

WEIGHTS = np.arange(1200, dtype=np.float32).reshape(30, 40)
BIAS = np.linspace(0, 1, 40, dtype=np.float32)


def linear(weights=WEIGHTS):
    """The weights are large enough to be read in place, and the bias small enough to be parsed."""
    graph = helper.make_graph(
        [
            helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(BIAS, "b")),
            helper.make_node("Gemm", ["x", "w", "b"], ["y"]),
        ],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 30])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 40])],
        [numpy_helper.from_array(weights, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def save_external(folder, weights=WEIGHTS, location="weights.bin", **options):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(
        linear(weights), path, save_as_external_data=True, location=location, size_threshold=0,
        **options,
    )  # fmt: skip
    return path


def assert_is_linear(model):
    x = np.ones((2, 30), np.float32)
    y = evaluate(open_source(model).load(), {"x": x})["y"]
    np.testing.assert_allclose(y, x @ WEIGHTS + BIAS, rtol=1e-6)
