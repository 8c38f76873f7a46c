"""The built-in networks are the published architectures, and compile to what ONNX Runtime gives."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest

import treadle
from treadle import zoo
from treadle.debug.check import relative_error
from treadle.frontends.zoo import find

# The learned parameters of each architecture, which a wrong or missing layer would change.
PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnet50v2": 25_549_486,
    "mobilenet": 4_231_976,
    "mobilenetv2": 3_504_872,
    "vgg16": 138_357_544,
    "densenet121": 7_978_856,
    "squeezenet1.1": 1_235_496,
    "bert-base": 109_482_240,
}


def example(name, seed):
    random = np.random.default_rng(seed)
    if name == "bert-base":
        return {
            "input_ids": random.integers(0, 30522, (2, 19)),
            "attention_mask": (np.arange(19) < np.array([[19], [11]])) * 1,
            "token_type_ids": random.integers(0, 2, (2, 19)),
        }
    # Patches of colour under the noise, since averaging makes all images of pure noise alike.
    batch = 2 if name == "resnet50v2" else 1
    patches = np.kron(random.standard_normal((batch, 3, 4, 4)), np.ones((56, 56)))
    return {"data": (0.7 * (patches + random.standard_normal(patches.shape))).astype(np.float32)}


def learned_parameters(graph):
    statistics = {n for node in graph.node if "BatchNorm" in node.op_type for n in node.input[3:]}
    return sum(
        math.prod(tensor.dims)
        for tensor in graph.initializer
        if tensor.name.startswith("weight") and tensor.name not in statistics
    )


def test_names():
    assert zoo.names() == tuple(PARAMETERS)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_network_matches_onnx_runtime(name):
    model = zoo.model(name)
    assert learned_parameters(model.graph) == PARAMETERS[name]

    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = example(name, seed=0)
    expected, for_other_inputs = session.run(None, inputs), session.run(None, example(name, seed=1))
    outputs = treadle.compile(f"zoo:{name}").run(inputs)

    assert list(outputs) == [output.name for output in model.graph.output]
    for ours, theirs, other in zip(outputs.values(), expected, for_other_inputs, strict=True):
        assert 0.2 < theirs.std() < 5, "outputs are of order 1"
        assert relative_error(other, theirs) > 0.03, "outputs depend on the input"
        assert relative_error(ours, theirs) <= 1e-4


def test_a_network_is_valid_onnx_and_always_the_same():
    model = zoo.model("mobilenetv2")
    onnx.checker.check_model(model, full_check=True)
    assert model.SerializeToString() == zoo.model("mobilenetv2").SerializeToString()


def test_resnet50v2_has_the_form_of_an_old_export():
    model = find("resnet50v2")().skeleton
    assert model.opset_import[0].version == 7
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "N"
    assert sum(node.op_type == "BatchNormalization" for node in model.graph.node) == 51
