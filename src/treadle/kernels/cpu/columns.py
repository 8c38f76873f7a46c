"""Softmax of short rows that lie side by side, as an image's channels do: a row in each lane."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph.nodes import Node
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.kernels import nests
from treadle.kernels.axes import Usage, memory_order
from treadle.kernels.cpu.prefetching import streaming
from treadle.kernels.frame import Frame
from treadle.kernels.rowwise import exponential
from treadle.loops.vectorize import Lanes, accumulator

#: Each element of a row is in a stream of its own, and the caches hold only so many apart.
_LONGEST_ROW = 128


def suits(node: Node, minor: int) -> bool:
    x = node.inputs[0]
    if not isinstance(node.op, g.Softmax) or x.dtype is not DType.f32 or 0 in x.shape:
        return False
    is_short = isinstance(x.shape[-1], int) and x.shape[-1] <= _LONGEST_ROW
    return (
        is_short and minor != len(x.shape) - 1 and not ix.at_most(x.shape[minor], nests.SHORT_ROW)
    )


def softmax(frame: Frame) -> None:
    b, (x,), length = frame.b, frame.node.inputs, frame.result.shape[-1]
    usage = Usage(b, x.shape, lambda i: frame.write(i, frame.read(x, i)))
    rows = usage.loops(memory_order(len(x.shape) - 1, frame.group.minor[x]))
    # Two registers hide each other's latency.
    lanes = 2 * frame.lanes
    kept = frame.scratch("rows", [length, lanes])

    def vector(at: Shape, first: Index, active: Index | None) -> None:
        side_by_side = Lanes(b, lanes, first, active)
        largest, total = (accumulator(b, each, DType.f32, lanes) for each in ("max", "add"))

        def element(row: Index) -> Shape:
            return *rows.element((*at, row)), n

        with b.loop("score", length) as n:
            scores = side_by_side.map(lambda row: frame.read(x, element(row)))
            b.write(kept, (n, 0), scores)
            b.assign(largest, ex.apply("max", largest, scores))
        with b.loop("weight", length) as n:
            shifted = ex.sub(kept.load(n, 0, lanes=lanes), largest)
            weights = b.let(ex.apply(exponential(frame.machine.math), shifted))
            b.write(kept, (n, 0), weights)
            b.assign(total, ex.add(total, weights))
        scale = b.let(ex.apply("div", 1, total), "scale")
        with b.loop("share", length) as n:
            shares = ex.mul(kept.load(n, 0, lanes=lanes), scale)
            side_by_side.run(lambda row, share: frame.write(element(row), share), shares)

    with streaming(frame):
        nests.run(frame, [nests.in_steps(b, rows.extents, lanes, length, vector)])
