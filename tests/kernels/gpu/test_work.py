"""Scans, scatters and selections are right at any size, and their work grows as it should."""

import pytest

from tests.support.graphs import artifact_of, assert_close, check, model_of, normal
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.ir.dtypes import DType
from treadle.module import Module


def rows_by(x, height):
    """Indices that repeat, from floats."""
    return ops.elementwise("mod", ops.cast(ops.mul(x, 1e6), DType.i64), height)


def scatter(reducer):
    return lambda x: ops.scatter(
        ops.unsqueeze(ops.neg(x), [1]), rows_by(x, x.shape[0]), ops.unsqueeze(x, [1]), reducer
    )


#: For a vector of f32: the most bytes moved for each element, and for each doubling of the length.
WORK = {
    "sum": (lambda x: ops.reduce_all(x, "max"), 5, 0),
    "scan": (lambda x: ops.scan(x, "add", 0), 21, 0),
    "nonzero": (lambda x: ops.true_positions(ops.less(x, 0)), 90, 0),
    "scatter": (scatter(None), 80, 0),
    "scatter-add": (scatter("add"), 300, 60),
    "top-k": (lambda x: ops.top_k(x, 20, 0, largest=True)[1], 16, 0),
    "sort": (lambda x: ops.top_k(x, x.shape[0], 0, largest=True)[1], 300, 60),
}


@pytest.mark.parametrize("name", WORK)
@pytest.mark.simulator
def test_work_for_each_element(name):
    function, most, most_growth = WORK[name]
    model = model_of(function, ("n",))
    module, moved, shares = Module(artifact_of(model, "sm_80"), device="sim:check"), [], []
    for length in (1 << 14, 1 << 15):
        inputs = {"x0": normal(length)}
        assert_close(module.run(inputs)["y0"], evaluate(model, inputs)["y0"])
        counts = module.device.counts
        moved.append(sum(each.bytes_loaded + each.bytes_stored for each in counts) / length)
        shares.append(max(each.bytes_loaded / each.workgroups for each in counts))
        counts.clear()
    assert moved[1] <= most and moved[1] - moved[0] <= most_growth + 1
    assert shares[1] <= 1.25 * shares[0], "a longer input gets more workgroups, not busier ones"


@pytest.mark.parametrize("reducer", [None, "add"])
def test_a_scatter_of_any_size_has_the_bits_of_one_in_order(reducer):
    def graph(x, indices, updates):
        return ops.scatter(x, rows_by(indices, x.shape[0]), updates, reducer), ops.neg(x)

    shapes = (1, 0, 3), (1, 70, 1), (40, 2500, 3), (300, 5, 0), (300, 40, 33)
    sizes = [dict(zip("hnw", shape, strict=True)) for shape in shapes]
    check(graph, ("h", "w"), ("n",), ("n", "w"), sizes=sizes, target="gfx906", tolerance=0)


def test_a_scatter_leaves_what_is_read_later():
    def graph(x, indices):
        table, rows = ops.exp(x), rows_by(indices, 50)
        first = ops.scatter(table, rows, ops.take(table, ops.flip(rows, 0), 0))
        return ops.scatter(first, rows, ops.take(first, rows, 0), "max"), ops.add(table, first)

    check(graph, (50, 3), (100,), target="sm_80")


@pytest.mark.parametrize(("shape", "axis"), [((2, 9001), 1), ((9001, 3), 0), (("n", 2), 0)])
def test_a_long_scan_is_divided(shape, axis):
    def graph(x):
        return ops.scan(ops.cast(ops.mul(x, 99), DType.i32), "add", axis)

    sizes = [{"n": n} for n in (0, 1, 1025, 5000)] if "n" in shape else [{}]
    assert check(graph, shape, sizes=sizes, target="gfx906").count("generic_scan") == 2
