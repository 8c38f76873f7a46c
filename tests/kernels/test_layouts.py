"""Packed weights on every target, against f64 on the weights that they stand for."""

import numpy as np
import pytest

from tests.kernels.test_conv import window_of
from tests.support.blocks import FORMATS, random_matrix
from tests.support.graphs import artifact_of, assert_close, check, model_of, normal, runners
from treadle.graph import ops
from treadle.ir.dtypes import DType
from treadle.kernels.layouts import Planes
from treadle.plan.program import plan
from treadle.targets import parse_target

#: Between them, every field of a format.
VARIED = "q3_k", "q5_k", "iq4_xs", "nbits4", "f16"


def linear(x, matrix):
    return ops.matmul(x, ops.swap_axes(ops.packed(matrix), 0, 1))


def check_tied(names, target, rows, length, height):
    """Each matrix is an output layer and an embedding."""
    matrices = [random_matrix(FORMATS[name], rows, length) for name in names]
    x, ids = normal(height, length), np.array([rows - 1, 0, 3])

    def both(x, ids):
        products = [linear(x, matrix) for matrix, _ in matrices]
        return *products, *(ops.take(ops.packed(matrix), ids, 0) for matrix, _ in matrices)

    expected = [x @ w.T for _, w in matrices] + [w[ids] for _, w in matrices]
    (run,) = runners(artifact_of(model_of(both, x, ids), target), [2])
    for actual, wanted in zip(run({"x0": x, "x1": ids}).values(), expected, strict=True):
        assert_close(actual, wanted.astype(np.float32), 1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_gathers(name):
    check_tied([name], "cpu", 83, 330, 5)


@pytest.mark.parametrize("target", ["gfx90a", "sm_80", "ve", "riscv64", "aarch64"])
def test_other_targets(target):
    check_tied(VARIED, target, 19, 40, 2)


@pytest.mark.parametrize("name", FORMATS)
def test_the_decoder_and_the_size_of_planes(name):
    matrix, weights = random_matrix(FORMATS[name], 32, 2816)
    assert_close(matrix.decode(), weights.astype(np.float32), 2e-7)
    layout = Planes(matrix.format, matrix.shape)
    assert matrix.nbytes <= layout.pack(matrix).nbytes == layout.nbytes <= 1.01 * matrix.nbytes


@pytest.mark.parametrize("target", ["cpu", "sm_80", "ve"])
@pytest.mark.parametrize("name", ["q4_0", "q6_k", "f16"])
def test_an_embedding_that_is_the_output_layer_is_stored_once(name, target):
    matrix, _ = random_matrix(FORMATS[name], 1024, 512)
    model = model_of(lambda i: linear(ops.take(ops.packed(matrix), i, 0), matrix), np.arange(2))
    assert plan(model, parse_target(target), "default").weight_bytes <= 1.05 * matrix.nbytes


def test_any_operator_may_read_them():
    matrix, _ = random_matrix(FORMATS["q4_1"], 24, 36)

    def everything(x, image, flag):
        w = ops.packed(matrix)
        filters = ops.reshape(w, (24, 4, 3, 3))
        (chosen,) = ops.branch(flag, lambda: [w], lambda: [ops.mul(w, 2)])
        (state,) = ops.repeat(2, [w], lambda _, state: [ops.add(state[0], w)])
        return (
            *(w, chosen, state, ops.matmul(x, w), linear(w, matrix), ops.softmax(w)),
            ops.conv(image, filters, *window_of(image, (3, 3), pads=(1, 1)), 1),
        )

    check(everything, (3, 24), (1, 4, 6, 6), np.array(True))

    def in_f16(x):
        return ops.matmul(x, ops.cast(ops.packed(matrix), DType.f16))

    assert len(check(in_f16, normal(3, 24, dtype=np.float16), tolerance=1e-3)) == 1
