"""Sorts, against NumPy's stable one."""

import numpy as np
import pytest

from tests.support.graphs import artifact_of, check, model_of, runners
from treadle.graph import ops
from treadle.graph.nodes import Suppress
from treadle.ir.dtypes import DType


def extremes(dtype, *shape):
    """Any bits, with many ties and both zeros."""
    random = np.random.default_rng(0)
    pool = random.integers(0, 256, 300 * dtype.size, np.uint8).view(dtype.numpy)
    pool[:3] = 0, dtype.lowest, dtype.highest
    if dtype.is_float:
        pool[3:6] = -0.0, np.nan, -np.nan
    return random.choice(pool, shape)


@pytest.mark.parametrize(
    ("target", "dtype", "length", "k", "largest"),
    [
        ("cpu", DType.f32, 1000, 1000, True),
        ("cpu", DType.u32, 77, 50, False),
        ("cpu", DType.i8, 5000, 40, True),
        ("cpu", DType.f64, 3000, 40, False),
        ("cpu", DType.u64, 300, 300, True),
        ("ve", DType.f16, 100, 100, False),
        ("sm_80", DType.f32, 9001, 9001, False),
        ("gfx906", DType.bf16, 40, 40, True),
        ("gfx1100", DType.i64, 700, 700, True),
    ],
    ids=str,
)
def test_the_order_is_stable(target, dtype, length, k, largest):
    x = extremes(dtype, 3, length)
    model = model_of(lambda x: ops.top_k(x, k, 1, largest=largest)[1], x)
    with np.errstate(invalid="ignore"):
        numbers = x.astype(np.float64) if dtype.is_float else x
    ranks = np.unique(numbers, return_inverse=True)[1].reshape(x.shape)
    expected = np.argsort(-ranks if largest else ranks, 1, kind="stable")[:, :k]
    for run in runners(artifact_of(model, target)):
        np.testing.assert_array_equal(run({"x0": x})["y0"], expected)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_rows_of_any_length(target):
    shapes = (2, 0), (0, 9), (1, 1), (90, 33), (2, 2048), (1, 2049), (2, 4500)
    sizes = [dict(zip("mn", shape, strict=True)) for shape in shapes]

    def sort(x):
        return ops.sort_pairs(ops.cast(ops.mul(x, 99), DType.i64), ops.iota(x.shape[1], 1, 2))

    check(sort, ("m", "n"), sizes=sizes, target=target)


@pytest.mark.parametrize("target", ["cpu", "x86-64-v2"])
def test_the_first_of_rows_in_any_order(target):
    """Rising rows keep every key for a while, and equal ones none."""

    def first(x, like):
        rows = x, ops.scan(ops.absolute(x), "add", 1), ops.floor(ops.cast(x, DType.f64))
        return [ops.top_k(each, like.shape[0], 1, largest=True)[1] for each in rows]

    run = runners(artifact_of(model_of(lambda *x: (*first(*x),), ("m", "n"), ("k",)), target))[-1]
    for count, length, k in (3, 5, 0), (700, 8, 2), (2, 999, 1), (3, 4000, 150), (1, 70, 69):
        x = np.random.default_rng(k).integers(-999, 999, (count, length)).astype("f4") / 256
        found = run({"x0": x, "x1": np.zeros(k, "f4")}).values()
        for positions, rows in zip(found, (x, abs(x).cumsum(1), np.floor(x)), strict=True):
            np.testing.assert_array_equal(positions, np.argsort(-rows, 1, kind="stable")[:, :k])


@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_suppression(target):
    def kept(x, like):
        top, left, score = (ops.pick(x, 2, n) for n in range(3))
        edges = top, ops.add(top, 1), left, ops.add(left, 0.5)
        operands = *edges, ops.less(-1, score), ops.scalar(0.3, DType.f32)
        return ops.emit(Suppress(), operands, DType.i64, (x.shape[0], like.shape[0]))

    sizes = [{"m": 2, "n": n, "k": k} for n, k in ((0, 3), (9, 9), (90, 4), (90, 80))]
    check(kept, ("m", "n", 3), ("k",), sizes=sizes, target=target)


def test_keys_that_are_in_order_but_for_one():
    x = np.tile(np.arange(50, dtype=np.float32), (51, 1))
    x[np.arange(50), np.arange(50)] -= 1.5
    model = model_of(lambda x: ops.top_k(x, 50, 1, largest=False)[1], x)
    found = runners(artifact_of(model))[0]({"x0": x})["y0"]
    np.testing.assert_array_equal(found, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.i8, DType.u32], ids=str)
def test_positions_of_extremes(dtype):
    def positions(x):
        return tuple(ops.position_of(x, end, axis, last=last) for end, axis, last in ways)

    ways = [("max", 0, False), ("max", 1, True), ("min", 0, True), ("min", 1, False)]
    x = extremes(dtype, 70, 90)
    x[:2], x[2, ::2], x[2, 1::2] = dtype.lowest, 0, -0.0
    found = runners(artifact_of(model_of(positions, x)))[0]({"x0": x})
    for (end, axis, last), ours in zip(ways, found.values(), strict=True):
        first = getattr(np, f"arg{end}")(np.flip(x, axis) if last else x, axis, keepdims=True)
        np.testing.assert_array_equal(ours, x.shape[axis] - 1 - first if last else first)
