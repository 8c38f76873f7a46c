"""The bodies of loops and branches are planned as well as the graph around them."""

import numpy as np
import pytest

from tests.support.graphs import (
    artifact_of,
    assert_close,
    check,
    model_of,
    normal,
    runners,
    weights,
)
from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.folding import constant
from treadle.ir.dtypes import DType


def products_in_body(model):
    (loop,) = (node.op for node in model.graph.nodes if isinstance(node.op, g.Loop))
    return [node for node in loop.body.nodes if isinstance(node.op, g.MatMul)]


def keras_layer(x):
    """It carries its weights and its length as state, and compares its step as a float."""

    def goes_on(time, length):
        return ops.less(ops.cast(time, DType.f32), ops.cast(length, DType.f32))

    def step(state):
        _, time, hidden, length, w, r = state
        sums = ops.add(ops.matmul(ops.gather(x, time, 0), w), ops.matmul(hidden, r))
        time, hidden = ops.add(time, 1), ops.elementwise("tanh", sums)
        return [goes_on(time, length), time, hidden, length, w, r, hidden]

    time, length = ops.scalar(0, DType.i32), ops.cast(ops.scalar(x.shape[0]), DType.i32)
    w, r = constant(normal(8, 20) / 4), constant(normal(20, 20) / 8)
    first = [goes_on(time, length), time, ops.full((2, 20), 0, DType.f32), length, w, r]
    *_, last, _, _, passed_on, history = ops.loop(first, step)
    return last, passed_on, history


@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_a_recurrent_layer_as_tensorflow_writes_it(target):
    model = model_of(keras_layer, ("t", 2, 8))
    (recurrence,) = products_in_body(model)
    assert isinstance(recurrence.inputs[1].node.op, g.Constant)
    run = runners(artifact_of(model, target))[-1]
    for steps in (0, 1, 2, 5):
        x, states = normal(steps, 2, 8), [np.zeros((2, 20), np.float32)]
        for rows in x:
            states.append(np.tanh(rows @ normal(8, 20) / 4 + states[-1] @ normal(20, 20) / 8))
        expected = states[-1], normal(20, 20) / 8, np.array(states)[1:]
        for actual, wanted in zip(run({"x0": x}).values(), expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize(("trips", "is_chosen", "inside"), [(9, 0, 0), (3, 0, 1), (9, 1, 1)])
def test_only_a_sequence_that_is_walked_through_is_multiplied_ahead(trips, is_chosen, inside):
    def walk(x):
        def step(time, state):
            row = ops.take(x, state[0] if is_chosen else time, 0)
            return [ops.elementwise("mod", ops.add(state[0], 4), 9), ops.matmul(row, weights(4, 6))]

        return ops.repeat(trips, [ops.scalar(0)], step)[1]

    assert len(products_in_body(model_of(walk, (9, 4)))) == inside


@pytest.mark.parametrize(("is_checked", "inside"), [(False, 0), (True, 1)])
def test_what_every_step_would_repeat_is_done_once_unless_a_check_guards_it(is_checked, inside):
    def repeated(x, w):
        def step(_, state):
            right = w if is_checked else weights(3, 3)
            return [ops.add(state[0], ops.matmul(ops.neg(x), right))]

        return ops.repeat(x.shape[0], [x], step)[0]

    model = model_of(repeated, ("n", 3), ("k", 3))
    assert len(products_in_body(model)) == inside
    x, w = normal(2, 3), normal(3, 3, seed=1)
    assert_close(evaluate(model, {"x0": x, "x1": w})["y0"], x - 2 * x @ w)
    assert evaluate(model, {"x0": x[:0], "x1": w[:2]})["y0"].shape == (0, 3)


def test_a_convolution_in_a_loop_gets_its_layout():
    def blur(x):
        window = g.Window((3, 3), (1, 1), (1, 1), (1, 1))

        def step(_, state):
            return [ops.conv(state[0], weights(16, 16, 3, 3), window, (20, 20))]

        return ops.repeat(2, [x], step)[0]

    assert check(blur, (1, 16, 20, 20)).count("relayout") == 2
