from functools import partial

import numpy as np
import pytest

from tests.support.graphs import check, normal, weights
from tests.support.processors import LEVELS
from treadle.graph import ops
from treadle.graph.folding import emit
from treadle.graph.nodes import Attention


def attend(q, k, v, *masks, bias=False, fill=None, zero_nan=False, zero_masked=False):
    """Over [batch, tokens, heads, features], as a transformer has them."""
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    masks = [ops.broadcast_to(mask, (*q.shape[:-1], k.shape[2])) for mask in masks]
    operands = q, ops.swap_axes(k, 2, 3), v, *masks
    op = Attention(0.3, bias, fill, zero_nan, zero_masked)
    result = emit(op, operands, q.dtype, (*q.shape[:-1], v.shape[-1]))
    return ops.transpose(result, (0, 2, 1, 3))


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 1, 1), (50, 197, 64), (7, 33, 20)])
def test_attention(queries, keys, depth, target):
    shapes = (1, queries, 2, depth), (1, keys, 2, depth), (1, keys, 2, depth + 8)
    assert check(attend, *shapes, target=target) == ["attention"]


def test_symbolic_tokens_with_a_bias():
    shapes = [(1, 1, 1), (2, 9, 70), (1, 130, 130), (1, 3, 0), (0, 4, 4)]
    sizes = [dict(zip("bmn", shape, strict=True)) for shape in shapes]
    q, k, bias = ("b", "m", 3, 32), ("b", "n", 3, 32), ("b", 1, 1, "n")
    check(lambda *xs: attend(*xs, bias=True), q, k, k, bias, sizes=sizes)


@pytest.mark.parametrize("math", ["strict", "default"])
@pytest.mark.parametrize(("fill", "zero_nan"), [(-np.inf, False), (-np.inf, True), (-3e38, False)])
def test_a_wholly_masked_row(fill, zero_nan, math):
    keep = np.tril(np.ones((1, 1, 20, 20), bool), -1)
    x = (1, 20, 2, 16)
    check(lambda *xs: attend(*xs, fill=fill, zero_nan=zero_nan), x, x, x, keep, math=math)


@pytest.mark.parametrize("target", ["cpu", "gfx906", "ve"])
@pytest.mark.parametrize("zeroed", ["zero_nan", "zero_masked"])
def test_which_rows_are_zeros_and_which_nan(zeroed, target):
    q, k, v = normal(3, 1, 40, 2, 16)
    bias = np.where(np.tril(np.ones((1, 1, 40, 40)), -2), 0, -np.inf).astype(np.float32)
    q[0, 1, 0, 0] = q[0, 5, 0, 0] = v[0, 35, 1, 3] = k[0, 2, 1, 0] = np.nan
    q[0, 7, 0, 0], v[0, 3, 0, 5], bias[0, 0, 9, 1] = np.inf, np.inf, np.inf
    masked = partial(attend, bias=True, **{zeroed: True})
    check(masked, q, k, v, bias, target=target, math="strict")
    # Otherwise a block of keys that is wholly masked need not be read.
    v[0, 35, 1, 3], v[0, 25, 1, 3] = 0, np.nan
    check(masked, q, k, v, bias, target=target)


def test_f64_is_spelled_out():
    x = normal(1, 5, 2, 4, dtype=np.float64)
    assert "attention" not in check(attend, x, x + 1, x - 1, tolerance=1e-13)


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("shape", [(1,), (3, 1000), (200, 64), (2, 5, 7)])
def test_softmax(shape, target):
    assert check(lambda x: ops.softmax(ops.mul(x, 30)), shape, target=target) == ["softmax"]


def test_softmax_along_other_axes_and_at_any_length():
    sizes = [{"n": n} for n in (0, 1, 17, 300)]
    check(lambda x: ops.softmax(x, 1), (2, "n", 5), sizes=sizes)


def test_softmax_keeps_small_probabilities_and_nan():
    x = np.array([[0, -80, -np.inf], [np.nan, 1, 2], [-np.inf] * 3], np.float32)
    check(lambda x: ops.log(ops.softmax(x)), x)


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("centered", [False, True])
def test_normalization_with_its_neighbours(centered, target):
    def block(x, residual):
        y = ops.normalize(ops.add(x, residual), 2, 1e-5, centered=centered)
        return ops.add(ops.mul(y, weights(100)), weights(100, seed=2))

    assert check(block, (2, 90, 100), (2, 90, 100), target=target) == ["normalize"]


def test_normalization_of_a_large_mean():
    x = (normal(4, 768) + 1000).astype(np.float32)
    check(lambda x: ops.normalize(x, 1, 1e-5, centered=True), x, tolerance=1e-3)
