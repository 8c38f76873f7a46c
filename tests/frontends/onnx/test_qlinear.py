"""ONNX Runtime's own quantized operators, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.numpy_helper import from_array

import treadle
from tests.frontends.onnx.engines import onnx_runtime
from tests.frontends.onnx.texts import parse


def model_of(kind, inputs, result, **attributes):
    """The first tensor is the model's input, and the others are constants. The last may be None."""
    inputs = [x for x in inputs if x is not None]
    names = [f"x{n}" for n in range(len(inputs))]
    first = int(np.argmax([np.ndim(x) > 0 and x.dtype != bool for x in inputs]))
    given = {names[first]: inputs[first]}

    def info(name, dtype, shape):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    graph = helper.make_graph(
        [helper.make_node(kind, names, ["y"], domain="com.microsoft", **attributes)],
        kind,
        [info(name, x.dtype, x.shape) for name, x in given.items()],
        [info("y", result, None)],
        [
            from_array(np.asarray(x), n)
            for n, x in zip(names, inputs, strict=True)
            if n not in given
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), given


def compare(kind, inputs, result, **attributes):
    model, given = model_of(kind, inputs, result, **attributes)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    actual = treadle.compile(model).run(given)["y"]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 4
    if result is np.float32:
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    else:
        # A result that falls on a tie may round to the neighbouring step.
        difference = np.abs(actual.astype(int) - expected)
        assert difference.max() <= 1
        assert difference.mean() < 0.02


def tensor(dtype, *shape, scale=0.031, zero=3):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)
    return x, np.float32(scale), dtype(zero)


def output(dtype, scale=0.047, zero=9):
    return np.float32(scale), None if zero is None else dtype(zero)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
class TestEachDtype:
    @pytest.mark.parametrize("kind", ["QLinearAdd", "QLinearMul"])
    @pytest.mark.parametrize("zero", [5, None])
    def test_arithmetic(self, dtype, kind, zero):
        operands = *tensor(dtype, 4, 9, 7), *tensor(dtype, 9, 1, scale=0.013)
        compare(kind, [*operands, *output(dtype, zero=zero)], dtype)

    @pytest.mark.parametrize(
        ("kind", "scale", "attributes"),
        [
            ("QLinearSigmoid", 1 / 111, {}),
            ("QLinearLeakyRelu", 0.047, {"alpha": 0.2}),
            ("QLinearGlobalAveragePool", 0.047, {}),
            ("QLinearGlobalAveragePool", 0.047, {"channels_last": 1}),
            ("QLinearAveragePool", 0.047, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
            (
                "QLinearAveragePool",
                0.047,
                {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "channels_last": 1},
            ),
        ],
    )
    def test_one_operand(self, dtype, kind, scale, attributes):
        inputs = *tensor(dtype, 3, 20, 7, 9, zero=60), *output(dtype, scale)
        compare(kind, inputs, dtype, **attributes)

    @pytest.mark.parametrize("opset", [11, 13])
    def test_softmax(self, dtype, opset):
        inputs = *tensor(dtype, 30, 4, 3), *output(dtype, 1 / 256, np.iinfo(dtype).min)
        compare("QLinearSoftmax", inputs, dtype, axis=1, opset=opset)

    def test_concat(self, dtype):
        pieces = *tensor(dtype, 2, 30), *tensor(dtype, 2, 41, scale=0.02, zero=50)
        compare("QLinearConcat", [*output(dtype), *pieces], dtype, axis=-1)

    def test_where(self, dtype):
        choices = *tensor(dtype, 6, 30), *tensor(dtype, 30, scale=0.02, zero=50)
        compare("QLinearWhere", [np.arange(30) % 3 == 0, *choices, *output(dtype)], dtype)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm(is_quantized, transposed):
    a = tensor(np.uint8, *((20, 6) if transposed else (6, 20)))
    # ONNX Runtime's sums saturate on some processors, but not with weights of 7 bits.
    b = tensor(np.int8, *((9, 20) if transposed else (20, 9)))[0] // 2
    by_column = np.linspace(0.001, 0.002, 9, dtype=np.float32), np.zeros(9, np.int8)
    inputs = [*a, b, *by_column, np.arange(9, dtype=np.int32) * 900]
    inputs += output(np.uint8, zero=120) if is_quantized else ()
    result = np.uint8 if is_quantized else np.float32
    compare("QGemm", inputs, result, alpha=0.7, transA=transposed, transB=transposed)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (tensor(np.uint8, 2, 3)[:2], "must come with a scale and a zero point"),
        ((tensor(np.uint8, 2, 3)[0], np.ones(3, np.float32), np.uint8(0)), "must be one number"),
    ],
)
def test_malformed_parameters_are_refused(inputs, message):
    model, _ = model_of("QLinearConcat", [*output(np.uint8), *inputs], np.uint8, axis=0)
    with pytest.raises(treadle.ModelError, match=message):
        treadle.compile(model)


def test_dynamic_quantization_after_a_product_has_the_same_scale():
    """In a range that is symmetric, the scale's last bit decides the zero point."""
    model = parse("""(float[5, 1] x) => (uint8[5, 1] y, float scale, uint8 zero)
        <float[1, 1] w = {1}> { p = MatMul(x, w)  y, scale, zero = DynamicQuantizeLinear(p) }""")
    given = {"x": np.float32([[-3], [-1], [0], [1], [3]])}
    expected = onnx_runtime(model)(given).values()
    for found, wanted in zip(treadle.compile(model).run(given).values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
