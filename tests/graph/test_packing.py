"""`weights=` on float models, and models whose own weights have 16 bits."""

import numpy as np
import onnx
import pytest

import treadle
from tests.frontends.onnx import engines
from tests.frontends.onnx.test_blocks import model_of as onnx_model
from tests.frontends.onnx.test_blocks import node
from tests.kernels.test_conv import window_of
from tests.support.graphs import artifact_of, assert_close, check, model_of, normal, runners
from treadle.errors import InputError
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.packing import with_weights
from treadle.ir.dtypes import DType
from treadle.plan.program import plan
from treadle.targets import parse_target

TABLE, MATRIX = normal(512, 128), normal(128, 128) / 11
IDS = {"i": np.array([3, 511, 0])}
#: The bytes of a weight, and the error of this model.
CHOICES = {"q8": (1.02, 3e-2), "q4": (0.57, 0.25), "f16": (2, 1e-3), "bf16": (2, 8e-3)}


def tied():
    nodes = [
        node("Gather", "table,i", "x"),
        node("MatMul", "x,matrix", "h"),
        node("Gemm", "h,table", transB=1),
    ]
    return onnx_model(nodes, IDS, table=TABLE, matrix=MATRIX)


def weight_bytes(model, target="cpu"):
    return plan(model, parse_target(target), "default").weight_bytes


@pytest.mark.parametrize("choice", CHOICES)
def test_each_choice_has_its_size_and_its_error(choice):
    (size, error), exact = CHOICES[choice], TABLE[IDS["i"]] @ MATRIX @ TABLE.T
    result = treadle.compile(tied(), weights=choice).run(IDS)["y"]
    assert error / 20 < np.abs(result - exact).max() / np.abs(exact).max() < error
    model = with_weights(engines.import_model(tied()), choice)
    assert weight_bytes(model) <= 1.05 * size * (TABLE.size + MATRIX.size)


def test_an_unknown_choice_is_refused():
    with pytest.raises(InputError, match="weights is 'q3'"):
        treadle.compile(tied(), weights="q3")


@pytest.mark.parametrize("choice", ["q8", "bf16"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_on_the_left_in_a_branch_and_only_looked_up(choice, dtype):
    x, inputs = normal(2, 128, 5, dtype=dtype), {"x1": IDS["i"], "x2": np.array(True)}

    def function(x, ids, flag):
        matrix, table = (ops.constant(each.astype(dtype)) for each in (MATRIX, TABLE))
        (y,) = ops.branch(flag, lambda: [ops.matmul(matrix, x)], lambda: [x])
        return y, ops.take(table, ids, 0)

    model = model_of(function, x, *inputs.values())
    converted, inputs = with_weights(model, choice), {"x0": x, **inputs}
    (run,), expected = runners(artifact_of(converted), [2]), evaluate(model, inputs)
    for name, actual in run(inputs).items():
        assert_close(actual, expected[name], 2e-2)
    assert weight_bytes(converted) < 1.05 * CHOICES[choice][0] * (TABLE.size + MATRIX.size)


@pytest.mark.parametrize("wave", [np.cos, np.sin])
def test_a_table_for_rotary_embeddings_is_left_exact(wave, caplog):
    table = 1.2 * wave(np.arange(256)[:, None] * 0.9 ** np.arange(64)).astype(np.float32)
    model = model_of(lambda i: ops.take(ops.constant(table), i, 0), np.arange(3))
    assert with_weights(model, "q4") is model
    assert "no float matrix or embedding that q4 would change" in caplog.text


@pytest.mark.parametrize("target", ["cpu", "sm_80", "ve"])
@pytest.mark.parametrize("half", [DType.f16, DType.bf16])
def test_halves_stay_halves_under_f32_products(half, target):
    matrix, filters = (each.astype(half.numpy) for each in (normal(64, 256), normal(256, 16, 1, 2)))

    def function(x, image):
        w, f = (ops.cast(ops.constant(each), DType.f32) for each in (matrix, filters))
        return ops.matmul(x, w), ops.conv(image, f, *window_of(image, (1, 2), stride=2), 1)

    shapes = (3, 64), (1, 16, 2, 4)
    kernels = check(function, *shapes, target=target, tolerance=1e-5)
    assert not any("generic" in name for name in kernels)
    assert weight_bytes(model_of(function, *shapes), target) == matrix.nbytes + filters.nbytes


@pytest.mark.parametrize("half", [DType.f16, DType.bf16])
def test_a_model_in_halves_takes_the_tuned_templates(half):
    def function(image):
        for shape, groups in (((32, 32, 3, 3), 1), ((32, 1, 3, 3), 32)):
            filters = ops.constant((normal(*shape) / 9).astype(half.numpy))
            image = ops.conv(image, filters, *window_of(image, (3, 3), pads=(1, 1)), groups)
        rows = ops.reshape(image, (32, 256))
        return ops.softmax(
            ops.matmul(rows, ops.constant((normal(256, 48) / 32).astype(half.numpy)))
        )

    kernels = check(function, normal(1, 32, 16, 16).astype(half.numpy), tolerance=3e-2)
    assert not any(name in ("generic_conv", "generic_matmul", "generic_reduce") for name in kernels)


def test_a_normalization_that_is_spelled_out_in_f16_is_one_kernel():
    """Its squares are beyond f16, but not its result."""
    given = {"x": normal(4, 64, dtype=np.float16) * 500}
    nodes = [
        node("ReduceMean", "x,axes", "mean"),
        node("Sub", "x,mean", "centred"),
        node("Pow", "centred,two", "squares"),
        node("ReduceMean", "squares,axes", "variance"),
        node("Add", "variance,epsilon", "sum"),
        node("Sqrt", "sum", "deviation"),
        node("Div", "centred,deviation"),
    ]
    model = onnx_model(nodes, given, axes=[-1], two=np.float16(2), epsilon=np.float16(1e-5))
    module, x = treadle.compile(model), given["x"].astype(np.float64)
    expected = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    assert_close(module.run(given)["y"], expected.astype(np.float16), 1e-3)
    assert [each.kernel for each in module.profile(given, 1)] == ["normalize_0"]


@pytest.mark.parametrize(("math", "expected"), [("default", 1), ("strict", 0)])
def test_a_sum_stays_in_f32_until_the_model_asks_for_f16(math, expected):
    """2049 is no f16."""
    given = {"x": np.array([[2048, 1]], np.float16)}
    nodes = [node("MatMul", "x,ones", "sum"), node("Sub", "sum,large")]
    constants = {"ones": np.ones((2, 1), np.float16), "large": np.float16(2048)}
    assert (
        treadle.compile(onnx_model(nodes, given, **constants), math=math).run(given)["y"]
        == expected
    )
    nodes[1:1] = [
        node("Cast", "sum", "wide", to=onnx.TensorProto.FLOAT),
        node("Add", "wide,two", "more"),
        node("Cast", "more", "rounded", to=onnx.TensorProto.FLOAT16),
    ]
    nodes[-1].input[0] = "rounded"
    model = onnx_model(nodes, given, two=np.float32(2), **constants)
    assert treadle.compile(model, math=math).run(given)["y"] == 2 + 2 * expected


def test_branches_share_equal_weights():
    def function(x, flag):
        def product(rows):
            return [ops.reduce(ops.matmul(rows, ops.constant(MATRIX.copy())), "add", [0])]

        return ops.branch(flag, lambda: product(x), lambda: product(ops.slice_axis(x, 0, 0, 1)))[0]

    for flag in map(np.array, (True, False)):
        check(function, (9, 128), flag)
    assert weight_bytes(model_of(function, (9, 128), flag)) < 1.05 * MATRIX.nbytes
