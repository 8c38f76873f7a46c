"""Copies a tensor into another layout, in square blocks that are turned in registers."""

from __future__ import annotations

from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.kernels.cpu.panels import transpose_function
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_loop


def build(frame: Frame) -> None:
    """A task takes one vector of the axis that has the most, and all of the other."""
    b, (x,), count = frame.b, frame.node.inputs, frame.lanes
    old, new = frame.group.minor[x], frame.group.minor[frame.result]
    block, turned = b.allocate(DType.f32, [count, count]), frame.scratch("turned", [count, count])
    # Between channels-last and row-major, this keeps the pixels of a task together in both.
    outer, inner = max(old, new), min(old, new)
    grid = [1 if axis == inner else size for axis, size in enumerate(x.shape)]
    grid[outer] = ix.ceildiv(x.shape[outer], count)
    place = [b.symbol(i, "at") for i in ix.unravel(frame.split_into(ix.product(grid)), grid)]

    def at(along_old: Index, along_new: Index) -> Shape:
        moved = {old: along_old, new: along_new}
        return tuple(moved.get(axis, index) for axis, index in enumerate(place))

    def copy(spans: dict[int, Lanes]) -> None:
        def active(axis: int) -> Index:
            left = x.shape[axis] - spans[axis].first
            return count if spans[axis].mask is None else ix.minimum(left, count)

        with b.loop("read", active(new)) as row:
            vector = spans[old].map(lambda i: frame.read(x, at(i, spans[new].first + row)))
            b.write(block, [row, 0], vector)
        b.call(frame.callee(transpose_function(count)), block.pointer, turned.pointer, count)
        with b.loop("write", active(old)) as row:
            spans[new].run(
                lambda i, element: frame.write(at(spans[old].first + row, i), element),
                turned.load(row, 0, lanes=count),
            )

    first, size = place[outer] * count, x.shape[outer]
    own = Lanes(b, count, first, None if size % count == 0 else size - first)
    vector_loop(b, x.shape[inner], count, lambda lanes: copy({outer: own, inner: lanes}))
