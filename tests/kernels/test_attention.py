from dataclasses import replace
from functools import partial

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
from tests.support.processors import LEVELS
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.folding import emit
from treadle.graph.nodes import Attention
from treadle.plan.program import plan
from treadle.targets import parse_target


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


def masks(queries, keys):
    """One for each sequence of a batch."""
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    kept = ahead <= 0, abs(ahead) < 70, np.arange(keys) >= keys // 2, ahead % 200 < 90, ahead < -9
    return np.stack(np.broadcast_arrays(*kept))[:, None]


@pytest.mark.parametrize("target", ["cpu", "x86-64-v3"])
def test_hidden_keys_are_passed_over(target):
    def both(q, k, v, bias, keep):
        keep = ops.less(0, keep)
        return attend(q, k, v, bias, bias=True), attend(q, k, v, keep, fill=-np.inf, zero_nan=True)

    q, k, mask = (5, "m", 2, 16), (5, "n", 2, 16), (5, 1, "m", "n")
    model = model_of(both, q, k, k, mask, mask)
    compiled = artifact_of(model, target)
    assert sum(site.kernel.startswith("key_spans") for site in compiled.manifest.sites) == 2
    runs = runners(compiled, (1, 7))
    for m, n in (1, 600), (23, 23), (41, 1100), (200, 200), (19, 17000), (3, 0):
        keep, (k, v) = masks(m, n), normal(2, 5, n, 2, 16)
        bias = np.where(keep, 0, np.finfo(np.float32).min).astype(np.float32)
        bias[..., 100:103] += 2
        k[2, : n // 2] *= 100  # No query of the third sequence sees these scores.
        arrays = normal(5, m, 2, 16) * 4, k, v, bias, keep.astype(np.float32)
        inputs = {f"x{i}": x for i, x in enumerate(arrays)}
        expected = evaluate(model, inputs)
        # Nor are their values even read.
        v[2, : n // 2 // 64 * 64] = np.nan
        for run in runs:
            for name, actual in run(inputs).items():
                assert_close(actual, expected[name])


def test_blocks_of_keys_agree_on_nan_and_infinity():
    def each(*xs):
        ways = {}, {"zero_nan": True}, {"zero_masked": True}
        return tuple(attend(*xs, bias=True, **way) for way in ways)

    q, (k, v), bias = normal(1, 8, 1, 4), normal(2, 1, 9000, 1, 4), np.zeros((8, 9000), np.float32)
    bias[0], bias[1, :8600], bias[2, 600:] = -np.inf, -np.inf, -np.inf
    bias[3, 5], bias[4, 700], bias[5, 700], bias[6, 8999] = np.inf, np.inf, np.nan, 200
    v[0, 3, 0, 1] = np.nan
    check(each, q, k, v, bias, math="strict")


@pytest.mark.parametrize("level", ["cpu", "x86-64-v3"])
def test_operands_in_any_layout_are_read_within_their_bounds(level):
    def turned(x, axis):
        return ops.swap_axes(ops.reshape(x, ops.swap_axes(x, axis, 3).shape), axis, 3)

    def layouts(q, k, v, bias):
        others = *(turned(x, 1) for x in (q, k, v)), turned(bias, 2)
        return attend(q, k, v, bias, bias=True), attend(*others, bias=True)

    cases = (49, 49, 20, 48), (5, 3, 3, 5), (300, 150, 32, 80), (17, 9, 1100, 16)
    sizes = [dict(zip("mnde", case, strict=True)) for case in cases]
    shapes = (1, "m", 2, "d"), (1, "n", 2, "d"), (1, "n", 2, "e"), (1, 2, "m", "n")
    target = replace(parse_target(level), debug=True)
    check(layouts, *shapes, sizes=sizes, target=target, tolerance=1e-4)
    check(layouts, (1, 21, 2, 20), (1, 75, 2, 20), (1, 75, 2, 80), (1, 2, 21, 75), target=target)


def test_a_causal_mask_takes_no_memory():
    def causal(x):
        tokens = x.shape[1]
        keep = ops.less_equal(ops.iota(tokens, 1, 2), ops.iota(tokens, 0, 2))
        for _ in range(2):
            x = attend(x, x, x, ops.where(keep, ops.scalar(0, x.dtype), -np.inf), bias=True)
        return x

    kernels = check(causal, (1, "n", 1, 8), sizes=[{"n": 1030}])
    assert kernels == ["key_spans", "attention", "attention"]
    arena = plan(model_of(causal, (1, 1 << 16, 1, 8)), parse_target("cpu"), "default").arena
    assert arena.scratch < 1 << 20 and sum(arena.slots) < 8 << 20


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
