"""Divides the depth of a product that has too few tiles to fill a GPU.

The parts become a batch, or the groups of a convolution, and a second kernel adds them up. Unlike
atomic additions, that gives the same bits in every run, and leaves a place for the epilogue.
The parts of a product of halves are f32.
"""

from __future__ import annotations

import math
from functools import partial

from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.graph.rewrite import rewrite
from treadle.ir.dtypes import DType
from treadle.kernels.gpu.gemm.choice import choose_tile
from treadle.targets.matrix import accumulator_of
from treadle.targets.target import Target

#: With this many workgroups, more do not repay a second launch and its traffic.
ENOUGH_WORKGROUPS = 48
#: A part is at least this deep, and has whole cache lines of each pixel or row.
LEAST_DEPTH, GRANULE_BYTES = 512, 128


def divide_deep_products(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, partial(_in_parts, target))


def _in_parts(target: Target, node: Node) -> Value | None:
    (result,) = node.outputs
    if not isinstance(node.op, g.MatMul | g.Conv) or not result.dtype.is_float:
        return None
    x, weights = node.inputs
    shape, weight_shape = match.static(result.shape), match.static(weights.shape)
    if not shape or not weight_shape or 0 in shape or match.packed_right(node):
        return None
    total = accumulator_of(result.dtype)

    def added(partials: Value, axis: int) -> Value:
        return ops.cast(ops.reshape(ops.reduce(partials, "add", [axis]), shape), result.dtype)

    match node.op, weight_shape:
        case g.MatMul(), (depth, columns):
            rows = math.prod(shape[:-1])
            if (parts := _count_parts(target, result.dtype, rows, columns, depth, 1)) > 1:
                left = ops.swap_axes(ops.reshape(x, (rows, parts, depth // parts)), 0, 1)
                right = ops.reshape(weights, (parts, depth // parts, columns))
                return added(ops.emit(node.op, [left, right], total, (parts, rows, columns)), 0)
        case g.Conv(window, groups=1), (filters, channels, *taps):
            images, _, *space = shape
            sizes = images * math.prod(space), filters, channels, math.prod(taps)
            if (parts := _count_parts(target, result.dtype, *sizes)) > 1:
                own = channels // parts, *taps
                grouped = ops.swap_axes(ops.reshape(weights, (filters, parts, *own)), 0, 1)
                grouped = ops.reshape(grouped, (parts * filters, *own))
                wide = images, parts * filters, *space
                partials = ops.emit(g.Conv(window, parts), [x, grouped], total, wide)
                return added(ops.reshape(partials, (images, parts, filters, *space)), 1)
    return None


def _count_parts(
    target: Target, dtype: DType, rows: int, columns: int, channels: int, taps: int
) -> int:
    assert target.gpu
    high, wide = choose_tile(target, dtype, 1, rows, columns, channels * taps)
    tiles, parts = -(-rows // high) * -(-columns // wide), 1
    while (
        tiles * parts < min(target.gpu.compute_units, ENOUGH_WORKGROUPS)
        and channels % (2 * parts * max(GRANULE_BYTES // dtype.size, 32)) == 0
        and channels * taps >= 2 * parts * LEAST_DEPTH
    ):
        parts *= 2
    return parts
