"""Lays out the right operand of a product in panels: a few vectors wide, row after row."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type
from treadle.kernels.cpu.turning import transpose
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_loop

#: Each row of a wide matrix is on a page of its own, so the processor does not fetch ahead.
_ROWS_AHEAD = 16
#: Columns that are a multiple of this apart share a few sets of the cache, and evict each other.
_ALIASED_BYTES = 2048


def pack_panels(matrix: Array, width: int) -> Array:
    """[..., columns] as [panels, ..., width], with zeros after the last column."""
    *depth, columns = matrix.shape
    packed = np.empty((-(-columns // width), *depth, width), matrix.dtype)
    if columns % width:
        packed[-1] = 0
    is_aliased = columns >= width and matrix.strides[-1] % _ALIASED_BYTES == 0
    staggered = _staggered(matrix[..., :width]) if is_aliased and matrix.size else None
    for panel, start in zip(packed, range(0, columns, width), strict=True):
        part = matrix[..., start : start + width]
        if staggered is not None and part.shape == staggered.shape:
            staggered[...], part = part, staggered
        panel[..., : columns - start] = part
    return packed


def _staggered(like: Array) -> Array:
    """Room for columns that lie as these do, but for a line of the cache between each two."""
    *depth, width = like.shape
    order, length = (
        sorted(range(len(depth)), key=lambda axis: -like.strides[axis]),
        like.size // width,
    )
    lines = np.empty((width, length + 64 // like.itemsize), like.dtype)[:, :length]
    return lines.reshape(width, *[depth[axis] for axis in order]).transpose(
        *np.argsort(order) + 1, 0
    )


def panel_rows(frame: Frame, depth: Index) -> Index:
    """The rows to allow for a panel that `copy_panel` fills."""
    return ix.round_up(depth, frame.lanes)


def copy_panel(
    frame: Frame,
    panel: Buffer,
    depth: Index,
    columns: Index,
    element: Callable[[Index, Index], Expr],
    is_transposed: bool,
    interleaved: int = 1,
    prefetch: Callable[[Index, Index], None] | None = None,
) -> None:
    """Fills a panel at run time with `element(k, column)`, and with zeros after its columns.

    `is_transposed` says that elements lie side by side along k. Then square blocks are turned
    in registers, which is several times faster than gathering them. Its rows may be dealt out in
    turn to `interleaved` parts of the panel. `prefetch` asks for an element, which need not exist.
    """
    b, count, width = frame.b, frame.lanes, panel.shape[1]
    dtype = panel.pointer.type.dtype
    zeros = ir.Const(Type(dtype, count), 0)

    def copy_block(first: Index, lanes: Lanes) -> None:
        block = b.allocate(dtype, [count, count], "block")
        with b.loop("column", count) as column:
            b.write(block, [column, 0], zeros)
            with b.if_(ex.less(first + column, columns)):
                b.write(block, [column, 0], lanes.map(lambda k: element(k, first + column)))
            if prefetch:
                prefetch(lanes.first, first + column + count)
        if interleaved == 1:
            transpose(frame, count, block.pointer, count, panel.address(lanes.first, first), width)
            return
        transpose(frame, count, block.pointer, count, turned.pointer, count)
        with b.loop("row", count) as row:
            k, part = ix.unravel(lanes.first + row, (depth // interleaved, interleaved))
            line = turned.load(row, 0, lanes=count)
            b.write(panel, [part * (depth // interleaved) + k, first], line)

    if interleaved > 1:
        turned = frame.scratch("turned", [count, count])
    if is_transposed:
        with b.loop("vector", width // count) as vector:
            vector_loop(b, depth, count, partial(copy_block, vector * count))
        return
    with b.loop("k", depth) as k:
        if prefetch:
            line = frame.target.line_bytes // dtype.size
            with b.loop("line", ix.ceildiv(width, line)) as nth:
                prefetch(k + _ROWS_AHEAD, nth * line)
        if columns != width:
            with b.loop("vector", width // count, columns // count) as vector:
                b.write(panel, [k, vector * count], zeros)

        def copy(column: Index) -> None:
            b.write(panel, [k, column], element(k, column))

        vector_loop(b, columns, count, lambda lanes: lanes.run(copy))
