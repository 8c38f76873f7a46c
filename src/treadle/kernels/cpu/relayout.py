"""Copies a tensor into another layout, in square blocks that are turned in registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Type
from treadle.kernels.cpu.panels import transpose_function
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_loop

DTYPES = DType.f32, DType.i32, DType.i16, DType.u8, DType.i8
#: A task takes this much of each plane, so that its pages and lines are used up together.
_PIXELS = 256


def build(frame: Frame) -> None:
    """The earlier of the two contiguous axes is taken as channels, and the later as pixels."""
    b, (x,), count = frame.b, frame.node.inputs, frame.lanes
    old, new = frame.group.minor[x], frame.group.minor[frame.result]
    channel_axis, pixel_axis = sorted((old, new))
    joined = range(channel_axis + 1 if _has_whole_planes(frame) else pixel_axis, pixel_axis + 1)
    plane = [x.shape[axis] for axis in joined]
    grid = [1 if axis in (channel_axis, *joined) else size for axis, size in enumerate(x.shape)]
    grid[pixel_axis] = ix.ceildiv(ix.product(plane), _PIXELS)
    place = [b.symbol(i, "at") for i in ix.unravel(frame.split_into(ix.product(grid)), grid)]
    first, ahead = place[pixel_axis] * _PIXELS, {channel_axis: count, pixel_axis: 2 * count}

    def at(along_old: Index, along_new: Index) -> Shape:
        channel, pixel = (along_old, along_new) if old < new else (along_new, along_old)
        moved = dict(zip(joined, ix.unravel(first + pixel, plane), strict=True))
        moved[channel_axis] = channel
        return tuple(moved.get(axis, index) for axis, index in enumerate(place))

    def copy(channels: Lanes, pixels: Lanes) -> None:
        read, written = (channels, pixels) if old < new else (pixels, channels)

        def load(row: Index) -> Expr:
            frame.prefetch(x, at(read.first + ahead[old], written.first + row))
            return read.map(lambda i: frame.read(x, at(i, written.first + row)))

        def store(row: Index, vector: Expr) -> None:
            written.run(lambda i, element: frame.write(at(read.first + row, i), element), vector)
            following = at(read.first + row, written.first + ahead[new])
            b.prefetch(frame.buffer(frame.result).address(*following), 0, level=2)

        turn(frame, written.active, load, read.active, store)

    length = ix.minimum(ix.product(plane) - first, _PIXELS)
    length = length if isinstance(length, int) else b.symbol(length, "pixels", 0, _PIXELS)
    in_blocks(frame, x.shape[channel_axis], length, copy)


def in_blocks(
    frame: Frame, outer: Index, inner: Index, body: Callable[[Lanes, Lanes], None]
) -> None:
    """Builds `body` for each pair of vectors of two ranges."""
    b, count = frame.b, frame.lanes
    vector_loop(b, outer, count, lambda first: vector_loop(b, inner, count, partial(body, first)))


def turn(
    frame: Frame,
    loads: Index,
    load: Callable[[Index], Expr],
    stores: Index,
    store: Callable[[Index, Expr], None],
) -> None:
    """Loads some rows of a square block, and stores some of its columns. Both are by number."""
    b, shape = frame.b, (frame.lanes, frame.lanes)
    block, turned = b.allocate(DType.f32, shape), frame.scratch("turned", shape)
    with b.loop("load", loads) as row:
        vector = load(row)
        b.write(block, [row, 0], _as_words(vector))
    b.call(
        frame.callee(transpose_function(frame.lanes)), block.pointer, turned.pointer, frame.lanes
    )
    with b.loop("store", stores) as row:
        store(row, _from_words(turned.load(row, 0, lanes=frame.lanes), vector.type.dtype))


def _has_whole_planes(frame: Frame) -> bool:
    """Whether the prologue leaves each line where the one before it ends."""
    moving = g.Slice, g.Pad, g.Transpose, g.Gather
    return not any(isinstance(node.op, moving) for node in frame.group.inlined)


def _as_words(vector: Expr) -> Expr:
    whole = vector if vector.type.dtype.size == 4 else ex.convert(vector, DType.i32)
    return ex.reinterpret(whole, Type(DType.f32, vector.type.lanes))


def _from_words(words: Expr, dtype: DType) -> Expr:
    whole = dtype if dtype.size == 4 else DType.i32
    return ex.convert(ex.reinterpret(words, Type(whole, words.type.lanes)), dtype)
