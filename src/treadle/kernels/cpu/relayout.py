"""Elements that are read along one axis and stored along another, turned a block at a time."""

from __future__ import annotations

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels import generic
from treadle.kernels.axes import Axes, Usage
from treadle.kernels.cpu.prefetching import only_prefetching
from treadle.kernels.cpu.turning import turn
from treadle.kernels.frame import Frame
from treadle.kernels.nests import SHORT_ROW, Nest
from treadle.loops.vectorize import Lanes, vector_loop
from treadle.schedule.compute import Compute

DTYPES = DType.f32, DType.i32, DType.i16, DType.u8, DType.i8
#: A tile reads and writes runs of so many bytes, while the next tile's are fetched.
_READ_BYTES, _WRITTEN_BYTES = 128, 512


def build(frame: Frame) -> None:
    """A copy into another layout, which is turned whatever its prologue does."""
    old = frame.group.minor[frame.node.inputs[0]]

    def always_turned(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
        if old not in axes.owners[:-1]:
            return turned(frame, compute, usage, axes)
        return _in_tiles(frame, compute, axes, axes.owners.index(old))

    generic.build(frame, always_turned)


def turned(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
    """None where vectors along the last of the axes read as well as any."""
    strides = [usage.load_strides(axis) for axis in axes.owners]
    far = [sum(not _is_near(each) for each in along) for along in strides]
    long = [n for n, size in enumerate(axes.extents) if not ix.at_most(size, SHORT_ROW)]
    last = len(axes.extents) - 1
    read = min((n for n in long if 1 in strides[n]), key=far.__getitem__, default=last)
    if usage.gathers or last not in long or far[read] >= far[last]:
        return None
    return _in_tiles(frame, compute, axes, read)


def _is_near(stride: Index | None) -> bool:
    return stride is not None and ix.at_most(-SHORT_ROW, stride) and ix.at_most(stride, SHORT_ROW)


def _in_tiles(frame: Frame, compute: Compute, axes: Axes, read: int) -> Nest:
    b, dtype, shape, written = frame.b, frame.result.dtype, axes.extents, len(axes.extents) - 1
    count = frame.machine.lanes(dtype)
    lengths = (read, _READ_BYTES), (written, _WRITTEN_BYTES)
    runs = {axis: max(length // dtype.size, count) for axis, length in lengths}
    others = [axis for axis in range(len(shape)) if axis not in runs]
    along_read, along_written = (ix.ceildiv(shape[axis], run) for axis, run in runs.items())
    # The shorter way is the inner, so that on one side each tile goes on where the last ended.
    longer, shorter = ix.maximum(along_read, along_written), ix.minimum(along_read, along_written)
    tiles = (*(shape[axis] for axis in others), longer, shorter)

    def corner(position: Shape) -> dict[int, Index]:
        *outer, slow, fast = position
        reads_on = ex.less(along_read, along_written + 1)
        nth = b.symbol(ex.select(reads_on, ex.as_expr(fast), slow), "tile")
        moved = {
            read: nth * runs[read],
            written: b.symbol(slow + fast - nth, "tile") * runs[written],
        }
        return dict(zip(others, outer, strict=True)) | moved

    def tile(position: Shape) -> None:
        at, following = corner(position), corner(_following(frame, position, tiles))

        def element(start: dict[int, Index], across: Index, down: Index) -> Shape:
            moved = {read: across, written: down}
            return axes.element(tuple(start[a] + moved.get(a, 0) for a in range(len(shape))))

        def side(axis: int) -> Index:
            run = runs[axis]
            if shape[axis] % run == 0:
                return run
            unit = count if shape[axis] % count == 0 else 1
            length = ix.minimum(shape[axis] - at[axis], run) // unit
            return b.symbol(length, "length", 0, run // unit) * unit

        def block(across: Lanes, down: Lanes) -> None:
            def load(row: Index) -> Expr:
                with only_prefetching(frame):
                    compute.terms(element(following, across.first, down.first + row), ())
                return across.map(lambda i: compute.terms(element(at, i, down.first + row), ())[0])

            def store(row: Index, vector: Expr) -> None:
                down.run(lambda i, x: compute.store(element(at, across.first + row, i), x), vector)
                with only_prefetching(frame):
                    later = element(following, across.first + row, down.first)
                    compute.store(later, ex.as_expr(0, dtype))

            turn(frame, down.active, load, across.active, store)

        def blocks(across: Lanes) -> None:
            vector_loop(b, side(written), count, lambda down: block(across, down))

        vector_loop(b, side(read), count, blocks)

    return Nest(tiles, ix.product(ix.minimum(shape[axis], run) for axis, run in runs.items()), tile)


def _following(frame: Frame, at: Shape, shape: Shape) -> Shape:
    """The next row-major position. After the last one it is out of range."""
    carry: Index = 1
    position = list(at)
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1:
            moved = at[axis] + carry
            wraps = ex.convert(ex.apply("eq", moved, shape[axis]), DType.i64)
            carry = frame.b.symbol(wraps, "carry", 0, 1)
            position[axis] = frame.b.symbol(moved - carry * shape[axis], "next")
    return tuple(position)
