from dataclasses import replace

import pytest

from tests.kernels.test_conv import conv
from tests.support.graphs import check, weights
from treadle.graph import ops
from treadle.targets import parse_target

SIZES = {"n": 1, "h": 9}, {"n": 3, "h": 4}, {"n": 0, "h": 4}


@pytest.mark.parametrize("debug", [False, True])
def test_each_layer_of_a_dense_block_writes_its_own_channels(debug):
    def block(x):
        x = conv(x, 20, (1, 1))
        for _ in range(3):
            x = ops.concat([x, conv(ops.maximum(x, 0), 7, (3, 3), pads=(1, 1))], 1)
        return conv(x, 5, (1, 1))

    target = replace(parse_target("cpu"), debug=debug)
    assert "generic_concat" not in check(block, ("n", 4, "h", 6), sizes=SIZES, target=target)


@pytest.mark.parametrize("axis", range(3))
def test_pieces_outlive_the_reader_of_the_whole(axis):
    def function(x):
        a, b = ops.softmax(x), ops.matmul(x, weights(6, 6))
        whole = ops.concat([a, b], axis)
        later = ops.softmax(ops.add(ops.softmax(ops.neg(whole)), whole))
        return ops.matmul(later, ops.swap_axes(later, 1, 2)), ops.softmax(ops.mul(a, b))

    assert "generic_concat" not in check(function, ("n", "h", 6), sizes=SIZES)


def test_a_tensor_can_lie_in_only_one_place():
    def function(x):
        a, b = ops.softmax(x), ops.matmul(x, weights(6, 6))
        wholes = [a, b], [b, a], [a, a], [x, b]
        return tuple(ops.softmax(ops.concat(parts, 1)) for parts in wholes)

    assert check(function, (5, 6)).count("generic_concat") == 3


def test_an_output_in_another_shape_is_not_copied():
    def graph(x):
        joined = ops.concat([x, ops.exp(x)], 1)
        return ops.reshape(joined, (x.shape[0], 2, 5)), ops.neg(joined)

    kernels = check(graph, ("n", 5), sizes=[{"n": 0}, {"n": 33}])
    assert kernels == ["generic_concat", "generic_elementwise"]
