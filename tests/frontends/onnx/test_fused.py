"""What ONNX Runtime's optimizer and dynamic quantizer write, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from tests.frontends.onnx.texts import agrees, compare_node, parse
from tests.support.graphs import normal

X, IMAGE = normal(2, 3, 8), normal(1, 2, 5, 5)


def codes(*shape, dtype="u1"):
    """Small enough that ONNX Runtime's pairs of products do not saturate."""
    low = -60 if dtype == "i1" else 0
    return np.random.default_rng(sum(shape)).integers(low, low + 120, shape).astype(dtype)


def scales(*shape):
    return np.asarray(0.01 + abs(normal(*shape, 1)[..., 0]) / 100, "f")


def with_weights(graph, **weights):
    proto = parse(graph)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return proto


def optimized(proto, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return onnx.load(path)


def kinds(proto):
    return {node.op_type for node in proto.graph.node}


def test_a_file_that_the_optimizer_wrote(tmp_path):
    graph = """(float[n, 2, 5, 5] x) => (float[n, 3] y) {
        c = Conv(x, w)  a = LeakyRelu<alpha=0.1>(c)  f = Flatten(a)
        g = Gemm<transB=1>(f, m)  y = HardSigmoid<alpha=0.05>(g) }"""
    proto = with_weights(graph, w=normal(4, 2, 3, 3), m=normal(3, 36))
    proto = optimized(proto, tmp_path / "m.onnx")
    assert kinds(proto) >= {"FusedConv", "FusedGemm"}
    agrees(proto, [IMAGE])


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_file_that_the_quantizer_wrote(tmp_path, per_channel):
    graph = """(float[t, 1, 80] x) => (float[t, 2, 1, 70] y, float[t, 1, 70] z) {
        h = LSTM<hidden_size=20, direction="bidirectional">(x, w, r, b)
        p = MatMul(h, m)  y = Add(p, c)  u = MatMul(x, k)  v = MatMul(x, l)
        z = Max(u, v) }"""
    weights = {"w": normal(2, 80, 80) / 9, "r": normal(2, 80, 20) / 4, "b": normal(2, 160)}
    weights |= {"m": normal(20, 70), "c": normal(70), "k": normal(80, 70), "l": normal(80, 70) / 2}
    onnx.save(with_weights(graph, **weights), path := tmp_path / "m.onnx")
    quantize_dynamic(
        path, path, per_channel=per_channel, reduce_range=True, weight_type=QuantType.QInt8
    )
    proto = optimized(onnx.load(path), tmp_path / "optimized.onnx")
    assert kinds(proto) >= {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    agrees(proto, [normal(4, 1, 80)], atol=1e-4)


@pytest.mark.parametrize(
    "activation",
    [
        '"Tanh"',
        '"Clip", activation_params=[-0.5, 1.0]',
        '"HardSigmoid", activation_params=[0.3, 0.4]',
    ],
)
def test_a_convolution_adds_its_residual_before_its_activation(activation):
    node = f"y = com.microsoft.FusedConv<pads=[1, 1, 1, 1], activation={activation}>(a, b, c, a)"
    compare_node(node, IMAGE, normal(2, 2, 3, 3), normal(2))


@pytest.mark.parametrize(
    "activation",
    [
        '"Softsign"',
        '"Selu", activation_alpha=1.5, activation_gamma=2.0',
        '"ScaledTanh", activation_alpha=1.5, activation_beta=0.2',
        '"ParametricSoftplus", activation_alpha=1.5, activation_beta=0.2',
    ],
)
def test_a_product_with_an_activation(activation):
    node = f"y = com.microsoft.FusedGemm<beta=0.5, activation={activation}>(a, b, c)"
    compare_node(node, X[0], normal(8, 4), normal(4))


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("DynamicQuantizeMatMul(a, b, c, d, e)", [X, codes(8, 4), scales(4), codes(4), normal(4)]),
        ("MatMulIntegerToFloat(a, b, c, d)", [codes(2, 3, 8), codes(8, 4), scales(), scales(4)]),
        ("QuantizeLinear<axis=2>(a, b, c)", [X, scales(8), codes(8).astype("i2")]),
        ("DequantizeLinear(a, b, c)", [codes(2, 3), scales(3), codes(3)]),
        (
            "QLinearConv<channels_last=1>(a, b, c, d, b, c, e, c)",
            [codes(1, 5, 5, 2), scales(), np.uint8(60), codes(3, 2, 3, 3), np.float32(0.1)],
        ),
    ],
)
def test_quantized_operator(node, inputs):
    compare_node(f"y = com.microsoft.{node}", *inputs, symbolic=[0])


def test_quantized_attention():
    node = """y, present = com.microsoft.QAttention<num_heads=2, unidirectional=1>
        (a, b, c, d, e, f, g, h, i)"""
    inputs = [codes(2, 3, 8), codes(8, 24, dtype="i1"), normal(24), scales(), scales(24)]
    inputs += [np.int32([5, 4]), np.uint8(60), np.zeros(24, "i1"), normal(2, 2, 2, 2, 4)]
    compare_node(node, *inputs, outputs="y, present")


def test_quantized_embedding():
    node = """y, count = com.microsoft.QEmbedLayerNormalization
        (a, b, c, d, e, f, g, b, h, i, h, i, h, j, k, j, k, j)"""
    inputs = [np.int32([[8, 0, 3], [1, 1, 7]]), np.int32([[1, 1, 0], [1, 0, 0]])]
    inputs += [codes(9, 8), codes(5, 8), codes(2, 8), codes(8), codes(8)[::-1].copy()]
    inputs += [scales(), np.float32(0.03), np.uint8(60), np.uint8(7)]
    compare_node(node, *inputs, outputs="y, count", symbolic=True)


def test_distances_between_rows():
    nodes = """y = com.microsoft.CDist<metric="euclidean">(a, b)
        z = com.microsoft.CDist<metric="sqeuclidean">(a, b)"""
    compare_node(nodes, normal(3, 5), normal(4, 5) + 1, outputs="y, z", symbolic=[0])
