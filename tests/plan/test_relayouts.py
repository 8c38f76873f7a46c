import pytest

from tests.kernels.test_conv import conv
from tests.support.graphs import check, weights
from tests.support.processors import LEVELS
from treadle.graph import ops


@pytest.mark.parametrize("target", LEVELS)
def test_convolutions_between_row_major_tensors(target):
    def function(x):
        positive = ops.maximum(x, 0)
        y = conv(positive, 33, (3, 3), groups=3, pads=(1, 1))
        y = ops.add(conv(positive, 33, (1, 1)), y)
        return y, conv(y, 3, (1, 1)), y

    sizes = {"n": 1, "w": 16}, {"n": 2, "w": 37}, {"n": 1, "w": 1}, {"n": 0, "w": 5}
    kernels = check(function, ("n", 21, 9, "w"), sizes=sizes, target=target)
    assert kernels.count("relayout") == 2


def test_direct_convolutions_turn_their_own_blocks():
    def function(x, line, image):
        biased = ops.add(conv(ops.neg(x), 70, (1, 1), groups=2), weights(70, 1, 1))
        return biased, conv(line, 24, (1,)), conv(image, 20, (3, 3), stride=2, pads=(1, 1))

    shapes = ("n", 22, 9, "w"), ("n", 1100, "w"), ("n", 3, 9, "w")
    sizes = {"n": 2, "w": 37}, {"n": 1, "w": 1}, {"n": 0, "w": 5}
    assert check(function, *shapes, sizes=sizes) == ["conv1x1", "conv1x1", "conv3x3"]


def test_a_transposed_output_is_turned_in_blocks():
    assert check(lambda x: ops.swap_axes(ops.neg(x), 0, 2), (70, 3, 45)) == ["relayout"]
