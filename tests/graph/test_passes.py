"""Each pass: that it finds what it should, leaves the rest alone, and keeps every value."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.support.graphs import assert_close, model_of, normal, weights
from treadle.graph import ops
from treadle.graph.builder import sourced
from treadle.graph.decompose import decompose
from treadle.graph.evaluator import evaluate
from treadle.graph.nodes import Attention, Elementwise, Model, Softmax, Window
from treadle.graph.ops import add, div, elementwise, mul, sub
from treadle.graph.passes import optimize
from treadle.graph.widening import widen
from treadle.ir.dtypes import DType

WINDOW = Window((3, 3), (1, 1), (1, 1), (0, 0))
QKV = ("b", 2, "t", 4), ("b", 2, 4, "t"), ("b", 2, "t", 3)
MASK = ("b", 1, "t", "t")


def census(graph):
    names = (
        n.op.function if isinstance(n.op, Elementwise) else type(n.op).__name__ for n in graph.nodes
    )
    return Counter(name for name in names if name not in ("Constant", "Broadcast", "Reshape"))


def assert_same_values(model, graph, tolerance=2e-5):
    inputs = {}
    for seed, (name, value) in enumerate(zip(model.input_names, graph.inputs, strict=True)):
        shape = [size if isinstance(size, int) else 3 for size in value.shape]
        inputs[name] = normal(*shape, seed=seed, dtype=value.dtype.numpy)
    results = evaluate(Model(graph, model.input_names, model.output_names), inputs)
    for name, expected in evaluate(model, inputs).items():
        assert_close(results[name], expected, tolerance)


def optimized(function, *inputs, math="default"):
    """What is left of the function, which must compute the same, decomposed again or not."""
    model = model_of(function, *inputs)
    graph = optimize(model, math).graph
    assert_same_values(model, graph)
    primitives = decompose(graph, keep=lambda node: False)
    assert census(primitives).keys().isdisjoint({"Softmax", "Normalize", "Attention"})
    assert_same_values(model, primitives)
    return census(graph)


def erf_gate(x, root=2**0.5):
    return add(elementwise("erf", div(x, root)), 1)


def tanh_gate(argument):
    return add(1, elementwise("tanh", argument))


def cubic(x):
    return mul(add(x, mul(mul(mul(x, x), x), 0.044715)), math.sqrt(2 / math.pi))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: mul(mul(x, erf_gate(x)), 0.5)),
        ("gelu", lambda x: mul(mul(0.5, x), erf_gate(x))),
        ("gelu", lambda x: mul(div(erf_gate(x), 2), x)),
        ("gelu", lambda x: mul(x, add(0.5, mul(0.5, elementwise("erf", mul(x, 0.5**0.5)))))),
        ("gelu_tanh", lambda x: mul(mul(x, 0.5), tanh_gate(cubic(x)))),
        (
            "gelu_tanh",
            lambda x: mul(
                mul(x, 0.5), tanh_gate(mul(mul(x, 0.7978845608), add(1, mul(mul(x, 0.044715), x))))
            ),
        ),
    ],
)
def test_gelu(name, function):
    assert optimized(function, ("n", 8)) == {name: 1}
    assert optimized(lambda x: function(mul(x, 3)), ("n", 8))[name] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: mul(mul(x, erf_gate(x, root=1.4)), 0.5),
        lambda x, y: mul(mul(x, erf_gate(x)), 0.6),
        lambda x, y: mul(mul(y, erf_gate(x)), 0.5),
        lambda x, y: mul(mul(x, 0.5), tanh_gate(add(cubic(x), 1))),
    ],
)
def test_near_misses_of_gelu(function):
    assert optimized(function, (8,), (8,)).keys().isdisjoint({"gelu", "gelu_tanh"})


def variance(y, axes):
    return add(ops.mean(ops.square(y), axes), 1e-3)


@pytest.mark.parametrize("shape", [(2, 3, 8), ("b", "t", "d")])
@pytest.mark.parametrize("axes", [[2], [1, 2]])
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize(
    "scale",
    [
        lambda y, v: div(y, ops.sqrt(v)),
        lambda y, v: mul(div(1, ops.sqrt(v)), y),
        lambda y, v: mul(y, elementwise("pow", v, -0.5)),
    ],
)
def test_normalize(shape, axes, centered, scale):
    def function(x):
        y = sub(x, ops.mean(x, axes)) if centered else x
        return scale(y, variance(y, axes))

    assert optimized(function, shape) == {"Normalize": 1}


@pytest.mark.parametrize(
    "radicand",
    [
        lambda x: variance(x, [0]),
        lambda x: add(div(ops.reduce(ops.square(x), "add", [1]), 7), 1e-3),
        lambda x: add(ops.reduce(ops.square(x), "add", [1]), 1e-3),
        lambda x: ops.transpose(variance(x, [1]), [1, 0]),
    ],
)
def test_near_misses_of_normalize(radicand):
    assert "Normalize" not in optimized(lambda x: div(x, ops.sqrt(radicand(x))), (8, 8))


@pytest.mark.parametrize(("axis", "found"), [(1, 1), (0, 0)])
def test_softmax(axis, found):
    def function(x):
        powers = ops.exp(sub(x, ops.reduce(x, "max", [1])))
        return div(powers, ops.reduce(powers, "add", [axis])), powers

    assert optimized(function, ("n", 5))["Softmax"] == found


def without_nan(x):
    return ops.where(ops.is_nan(x), 0, x)


@pytest.mark.parametrize(
    "logits",
    [
        lambda q, k, m: ops.matmul(q, k),
        lambda q, k, m: add(ops.matmul(mul(q, 0.5), mul(k, 0.5)), m),
        lambda q, k, m: add(m, div(ops.matmul(q, k), 2)),
        lambda q, k, m: mul(sub(ops.matmul(q, k), m), 0.3),
        lambda q, k, m: add(add(ops.matmul(q, k), m), ops.neg(ops.absolute(m))),
        lambda q, k, m: add(ops.where(ops.less(m, 0), ops.matmul(q, k), -1e4), m),
        lambda q, k, m: ops.where(ops.less(m, 0), -np.inf, ops.matmul(q, k)),
        lambda q, k, m: mul(ops.where(ops.less(m, 0), add(ops.matmul(q, k), m), -2), 3),
    ],
)
@pytest.mark.parametrize("after", [lambda weights: weights, without_nan])
def test_attention(logits, after):
    found = optimized(
        lambda q, k, v, m: ops.matmul(after(ops.softmax(logits(q, k, m))), v), *QKV, MASK
    )
    assert (found["Attention"], found["MatMul"], found["Softmax"]) == (1, 0, 0)


def test_attention_with_heads_merged_into_the_batch():
    def function(q, k, v, mask):
        def merged(x):
            return ops.reshape(x, (x.shape[0] * 2, *x.shape[2:]))

        scores = ops.matmul(merged(q), merged(k))
        scores = add(ops.reshape(scores, (*q.shape[:3], q.shape[2])), mask)
        return ops.matmul(ops.softmax(merged(scores)), merged(v))

    assert optimized(function, *QKV, MASK) == {"Attention": 1}


@pytest.mark.parametrize(
    "shapes",
    [
        (("a", "m", 4), ("b", 4, "n"), ("c", "k", 3), ("m", "n")),
        (("a", "m", 4), ("a", 4, "n"), ("a", 3, 2), ("m", "n")),
        (("a", "m", 4), (1, 4, "n"), ("n", 3), (1, "n")),
    ],
)
def test_attention_whose_inputs_name_their_sizes_differently(shapes):
    def function(q, k, v, mask):
        return ops.matmul(ops.softmax(add(ops.matmul(q, k), mask)), v)

    assert optimized(function, *shapes)["Attention"] == 1


def test_attention_whose_weights_are_read_is_left_alone():
    def function(q, k, v):
        weights = ops.softmax(ops.matmul(q, k))
        return ops.matmul(without_nan(weights), v), weights

    assert "Attention" not in optimized(function, *QKV)


def test_a_pattern_stands_for_all_of_its_nodes():
    def function(q, k, v):
        with sourced("scores"):
            scores = ops.matmul(q, k)
        with sourced("weights"):
            weights = ops.softmax(scores)
        return ops.matmul(weights, v)

    (node,) = optimize(model_of(function, *QKV), "strict").graph.nodes
    assert node.sources == ("scores", "weights", "node")


def chain(x, *shape):
    for seed, function in enumerate((add, mul, sub, div, add)):
        x = function(x, ops.constant(normal(*shape, seed=seed) + 4))
    return x


def convolve(x):
    return ops.conv(x, weights(4, 2, 3, 3), WINDOW, (x.shape[2] - 2, x.shape[3] - 2))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: chain(convolve(x), 4, 1, 1), {"Conv": 1, "add": 1}),
        (lambda x: chain(convolve(x), 3), {"Conv": 1, "mul": 1, "add": 1}),
        (lambda x: chain(ops.matmul(x, weights(5, 5)), 5), {"MatMul": 1, "add": 1}),
        (lambda x: chain(ops.matmul(x, weights(5, 5)), 5, 1), {"MatMul": 1, "mul": 1, "add": 1}),
        (lambda x: chain(x, 2, 1, 1), {"mul": 1, "add": 1}),
        (lambda x: (mul(y := convolve(x), 2), y), {"Conv": 1, "mul": 1}),
        (lambda x: sub(add(x, 12582912), 12582912), {"add": 1, "sub": 1}),
        (lambda x: mul(mul(mul(x, 1e30), 1e-30), 1e-30), {"mul": 1}),
        (lambda x: div(x, weights(5, 5)), {"mul": 1}),
        (lambda x: div(mul(x, x), 1e-39), {"mul": 1, "div": 1}),
    ],
)
def test_scales_and_shifts(function, expected):
    assert optimized(function, ("n", 2, 5, 5)) == expected


def test_strict_math_keeps_divisions_and_the_order_of_constants():
    assert optimized(lambda x: chain(x, 5), (5,), math="strict") == {
        "add": 2,
        "mul": 1,
        "sub": 1,
        "div": 1,
    }


@pytest.mark.parametrize(
    ("before", "after", "fill", "pads"),
    [((1, 2), (0, 1), 0, 0), ((1, 1), (1, 1), 1, 1), ((1, 1), (-1, 1), 0, 1)],
)
def test_padding(before, after, fill, pads):
    def function(x):
        return convolve(ops.pad(x, (0, 0, *before), (0, 0, *after), ops.scalar(fill, DType.f32)))

    assert optimized(function, (1, 2, 5, 5))["Pad"] == pads


def test_decompose_keeps_what_it_is_asked_to():
    def function(q, k, v):
        return ops.emit(Attention(0.5, False, None, False), [q, k, v], v.dtype, v.shape)

    graph = decompose(model_of(function, *QKV).graph, lambda node: isinstance(node.op, Softmax))
    assert census(graph) == {"MatMul": 2, "mul": 1, "Softmax": 1}


def test_widen():
    x = normal(4, 4, dtype=np.float16)
    model = model_of(lambda x: ops.reduce(ops.softmax(ops.matmul(x, x)), "add", [0]), x)
    graph = widen(model.graph)
    assert [node.outputs[0].dtype for node in graph.nodes[1::3]] == [DType.f32] * 3
    assert_same_values(model, graph, tolerance=1e-3)
