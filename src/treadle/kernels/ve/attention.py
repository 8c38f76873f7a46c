"""Attention as one kernel, with a query in each lane.

Both products and the softmax then have the same vector length, and no sum runs across lanes.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.attention import exponential, key_and_value, masked
from treadle.kernels.frame import Frame
from treadle.kernels.product import Operand, Product
from treadle.kernels.sums import reducing
from treadle.kernels.ve.tile import column_block, multiply, place_in_grid, row_tiles
from treadle.loops.vectorize import Lanes, accumulator

#: Fewer queries make short vectors. Then two matmuls and a softmax, along the keys, do better.
FEWEST_QUERIES = 16


def suits(node: g.Node) -> bool:
    return not ix.at_most(node.inputs[0].shape[-2], FEWEST_QUERIES - 1)


def build(frame: Frame) -> None:
    b, op, (q, _, v, *_) = frame.b, frame.node.op, frame.node.inputs
    assert isinstance(op, g.Attention)
    *heads, queries, depth = q.shape
    keys, features = v.shape[-2:]
    *head, block = place_in_grid(frame, (*heads, ix.ceildiv(queries, frame.lanes)))
    lanes = column_block(frame, queries, block)
    scaled, scores, scales = (
        _by_query(frame.scratch(name, [rows, lanes.count]), lanes)
        for name, rows in (("queries", depth), ("scores", keys), ("scales", 1))
    )

    def fetch(query: Index) -> None:
        b.write(scaled, (i, query), ex.mul(frame.read(q, (*head, query, i)), op.scale))

    def score(_: Index, key: Index, query: Index, element: Expr) -> None:
        b.write(scores, (key, query), masked(frame, (*head, query, key), element))

    def finish(_: Index, feature: Index, query: Index, element: Expr) -> None:
        frame.write((*head, query, feature), ex.mul(element, scales.load(0, query)))

    def run(rows: Index, left: Operand, right: Buffer, write: Callable[..., None]) -> None:
        by_query = Operand(lambda _, query, k, guard: right.load(k, query, mask=guard), False)
        product = Product(1, rows, queries, right.shape[0], DType.f32, left, by_query, write)
        with b.loop("tile", row_tiles(product)) as tile:
            multiply(frame, product, 0, tile, lanes)

    with b.loop("feature", depth) as i:
        lanes.run(fetch)
    key, value = key_and_value(frame, tuple(head))
    run(keys, key, scaled, score)
    _weigh(frame, op, lanes, scores, scales)
    run(features, value, scores, finish)


def _by_query(buffer: Buffer, lanes: Lanes) -> Buffer:
    return Buffer(buffer.pointer, buffer.shape, buffer.strides, -lanes.first)


def _weigh(frame: Frame, op: g.Attention, lanes: Lanes, scores: Buffer, scales: Buffer) -> None:
    """Turns scores into weights, and finds the factors that make them add up to 1."""
    b, function = frame.b, exponential(frame)
    largest, total = (accumulator(b, each, DType.f32, lanes.count) for each in ("max", "add"))
    with b.loop("key", scores.shape[0]) as key:
        # A NaN is passed over here, and reaches the sum.
        new = lanes.map(lambda query: scores.load(key, query))
        b.assign(largest, ex.select(ex.apply("lt", largest, new), new, largest))
    if op.zero_masked:
        b.assign(largest, ex.select(ex.apply("ne", largest, DType.f32.lowest), largest, 0))
    with reducing(b, "add", [total], scores.shape[:1]) as (key,):

        def weight(query: Index, largest: Expr) -> Expr:
            power = b.let(ex.apply(function, ex.sub(scores.load(key, query), largest)))
            b.write(scores, (key, query), power)
            return power

        b.assign(total, ex.add(total, lanes.map(weight, largest)))
    if op.zero_nan:
        b.assign(total, ex.select(ex.apply("eq", total, total), total, 0))

        def clear(query: Index, total: Expr) -> None:
            with b.if_(ex.apply("eq", total, 0)):
                b.write(scores, (key, query), 0)

        lowest = ex.reduce_lanes("min", ex.select(lanes.mask, total, 1))
        with b.if_(ex.apply("eq", lowest, 0)), b.loop("key", scores.shape[0]) as key:
            lanes.run(clear, total)
    # The largest weight is 1, so this changes only the sum of no weights at all.
    factors = ex.apply("div", 1, ex.apply("max", total, 1))
    lanes.run(lambda query, factor: b.write(scales, (0, query), factor), factors)
