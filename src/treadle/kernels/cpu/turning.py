"""Elements that are read along one axis and stored along another, turned a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.kernels.axes import Axes, Usage
from treadle.kernels.cpu.panels import transpose_function
from treadle.kernels.frame import Frame
from treadle.kernels.nests import SHORT_ROW, Nest
from treadle.loops.vectorize import Lanes, vector_loop
from treadle.schedule.compute import Compute

#: A tile reads this much of a vector's worth of rows, so that few are read side by side.
_RUN = 256
#: How far along that run memory is asked for. The processor foresees neither side.
_AHEAD = 32


def turned(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
    """None where vectors along the last of the axes read as well as any."""
    strides = [usage.load_strides(axis) for axis in axes.owners]
    far = [sum(not _is_near(each) for each in along) for along in strides]
    long = [n for n, size in enumerate(axes.extents) if not ix.at_most(size, SHORT_ROW)]
    last = len(axes.extents) - 1
    read = min((n for n in long if 1 in strides[n]), key=far.__getitem__, default=last)
    if usage.gathers or last not in long or far[read] >= far[last]:
        return None
    return _in_blocks(frame, compute, axes, read, last)


def _is_near(stride: Index | None) -> bool:
    return stride is not None and ix.at_most(-SHORT_ROW, stride) and ix.at_most(stride, SHORT_ROW)


def _in_blocks(frame: Frame, compute: Compute, axes: Axes, read: int, written: int) -> Nest:
    b, dtype, shape = frame.b, frame.result.dtype, axes.extents
    count, held = frame.machine.lanes(dtype), DType.u8 if dtype is DType.bool_ else dtype
    transpose = frame.callee(transpose_function(count, held))
    rows, columns = b.allocate(held, [count, count]), frame.scratch("turned", [count, count], held)

    sides = {read: _RUN, written: count}

    def tile(at: Shape) -> None:
        corner = {axis: at[axis] * size for axis, size in sides.items()}

        def element(along_read: Index, along_written: Index) -> Shape:
            moved = {read: corner[read] + along_read, written: corner[written] + along_written}
            return axes.element(tuple(moved.get(axis, index) for axis, index in enumerate(at)))

        def side(axis: int) -> Index:
            is_whole = shape[axis] % count == 0
            if is_whole:
                return (
                    ix.minimum((shape[axis] - corner[axis]) // count, sides[axis] // count) * count
                )
            return ix.minimum(shape[axis] - corner[axis], sides[axis])

        def active(axis: int, lanes: Lanes) -> Index:
            return count if lanes.mask is None else side(axis) - lanes.first

        def block(across: Lanes, down: Lanes) -> None:
            with b.loop("read", active(written, down)) as row:
                vector = across.map(lambda i: compute.terms(element(i, down.first + row), ())[0])
                b.write(rows, [row, 0], ex.convert(vector, held))
                with _only_prefetching(b):
                    compute.terms(element(across.first + _AHEAD, down.first + row), ())
            b.call(transpose, rows.pointer, columns.pointer, count)
            with b.loop("write", active(read, across)) as row:
                vector = ex.convert(columns.load(row, 0, lanes=count), dtype)
                down.run(lambda i, x: compute.store(element(across.first + row, i), x), vector)
                with _only_prefetching(b):
                    later = element(across.first + row + _AHEAD, down.first)
                    compute.store(later, ex.as_expr(0, dtype))

        def blocks(down: Lanes) -> None:
            vector_loop(b, side(read), count, lambda across: block(across, down))

        vector_loop(b, side(written), count, blocks)

    tiles = tuple(ix.ceildiv(size, sides.get(axis, 1)) for axis, size in enumerate(shape))
    return Nest(tiles, ix.minimum(shape[read], _RUN) * count, tile)


@contextmanager
def _only_prefetching(b: Builder) -> Iterator[None]:
    """In place of the code inside, asks for the memory that it would touch."""
    with b.capture() as statements:
        yield
    named = {each.variable for each in statements if isinstance(each, ir.Let)}
    for _, node in traverse.nodes(tuple(statements)):
        if isinstance(node, ir.Load | ir.Store) and not isinstance(node.offset, ir.Expr):
            is_plain = node.pointer not in named and named.isdisjoint(ix.symbols_of(node.offset))
            if is_plain:
                b.prefetch(node.pointer, node.offset, level=2)
