"""What a matrix product multiplies, on any machine. Each family turns a `Product` into loops.

A *line* is a row of the left operand or a column of the right one. Both run along k.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.formats import WIDENED, WeightFormat, choose_format
from treadle.kernels.frame import Frame
from treadle.kernels.windows import read_padded, under_tap

#: Finds an element of a batch of matrices in a tensor.
Indices: TypeAlias = Callable[[Index, Index, Index], Shape]


@frozen
class Operand:
    """A batch of matrices, each seen as lines."""

    #: Builds the element at (batch, line, k), or 0 with no access where the guard is false. It is
    #: written for one element and then vectorized. It may have a wider dtype than the product.
    read: Callable[[Index, Index, Index, Expr | None], Expr]
    #: Whether neighbours in memory are neighbours along k, and not in neighbouring lines.
    along_depth: bool
    #: Whether zeros follow it up to whole tiles, so that it needs no guard.
    is_padded: bool = False
    #: On a GPU, what makes a vector that was read at a tile's (line, k) into the product's dtype.
    #: It comes when the vector is needed, and so does not make a prefetch wait.
    decode: Callable[[Expr, Index, Index], Expr] | None = None


@frozen
class Product:
    """`batch` products of [rows, depth] by [depth, columns]. It knows nothing of graphs."""

    batch: Index
    rows: Index
    columns: Index
    depth: Index
    #: What the weights are multiplied as.
    dtype: DType
    left: Operand
    right: Operand
    #: Builds what becomes of the sum at (batch, row, column). It is vectorized like `read`.
    write: Callable[[Index, Index, Index, Expr], None]

    @property
    def along_depth(self) -> tuple[bool, bool]:
        return self.left.along_depth, self.right.along_depth

    def transposed(self) -> Product:
        """The same sums, with the operands exchanged."""

        def write(batch: Index, row: Index, column: Index, total: Expr) -> None:
            self.write(batch, column, row, total)

        sizes = self.batch, self.columns, self.rows, self.depth
        return Product(*sizes, self.dtype, self.right, self.left, write)


@frozen(kw_only=True)
class View(Operand):
    """A tensor as an operand, which is read through the prologue."""

    value: Value
    #: Of (batch, line, k).
    indices: Indices
    #: Neighbours in memory come in runs of this many.
    run: Index


@frozen
class Weights:
    """How a constant right operand is packed. Batch `n` uses matrix `n % matrices`."""

    format: WeightFormat
    matrices: int
    #: Views the constant as [matrices, ..., k, columns]. No block spans two of the middle axes.
    arrange: Callable[[Array], Array]


@frozen
class FusedProduct(Product):
    """The product at the root of a group, whose sums go through the epilogue."""

    left: View
    right: View
    weights: Weights | None
    #: Finds (batch, row, column) in the result.
    place: Indices
    #: The result's axes along which rows and columns move fastest.
    axes: tuple[int, int]


def strided(frame: Frame, value: Value, indices: Indices, axes: tuple[int, int]) -> View:
    """Lines and k move fastest along `axes`."""
    along_depth = frame.group.minor[value] != axes[0] % len(value.shape)
    return _view(frame, value, indices, along_depth, value.shape[axes[along_depth]])


def of_matmul(frame: Frame, dtype: DType, step: int = 1) -> FusedProduct:
    """For a multiplier that takes `step` weights of `dtype` at a time."""
    x, y = frame.node.inputs
    *batch_shape, depth, columns = y.shape
    # With one matrix on the right, the left's batch axes are just more rows.
    row_shape = x.shape[len(batch_shape) : -1]

    def in_rows(batch: Index, row: Index, last: Index) -> Shape:
        return *ix.unravel(batch, batch_shape), *ix.unravel(row, row_shape), last

    def in_columns(batch: Index, column: Index, k: Index) -> Shape:
        return *ix.unravel(batch, batch_shape), k, column

    sizes = ix.product(batch_shape), ix.product(row_shape), columns, depth
    views = strided(frame, x, in_rows, (-2, -1)), strided(frame, y, in_columns, (-1, -2))
    weights = _weights(frame, dtype, step, sizes[0], lambda w: w.reshape(-1, *w.shape[-2:]))
    return FusedProduct(*sizes, dtype, *views, _writer(frame, in_rows), weights, in_rows, (-2, -1))


def of_convolution(
    frame: Frame, dtype: DType, step: int = 1, *, channels_last: bool = True, by_image: bool = False
) -> FusedProduct:
    """Rows are the output's pixels, and the batch is the groups, or `by_image` those of each image.

    A volume is then several images, each of its last two axes.
    k runs through the channels of each tap if `channels_last`, and else the taps of each channel.
    """
    op, (x, filters) = frame.node.op, frame.node.inputs
    assert isinstance(op, g.Conv)
    groups, window, (images, outputs, *space) = op.groups, op.window, frame.result.shape
    columns, channels = outputs // groups, filters.shape[1]
    outer = len(space) - 1 if by_image else 0
    batch_shape, row_shape = (*(images, *space)[:outer], groups), (images, *space)[outer:]

    def split_depth(k: Index) -> Shape:
        if not channels_last:
            return ix.unravel(k, (channels, *window.taps))
        *taps, channel = ix.unravel(k, (*window.taps, channels))
        return channel, *taps

    def place(batch: Index, row: Index, column: Index, per_group: Index = columns) -> Shape:
        *plane, group = ix.unravel(batch, batch_shape)
        image, *pixel = *plane, *ix.unravel(row, row_shape)
        return image, group * per_group + column, *pixel

    def in_image(batch: Index, row: Index, k: Index) -> Shape:
        channel, *taps = split_depth(k)
        return under_tap(window, place(batch, row, channel, channels), taps)

    def read_image(batch: Index, row: Index, k: Index, guard: Expr | None) -> Expr:
        return read_padded(frame, x, in_image(batch, row, k), 0, guard)

    def in_filters(batch: Index, column: Index, k: Index) -> Shape:
        return batch % groups * columns + column, *split_depth(k)

    def arrange(array: Array) -> Array:
        grouped = array.reshape(groups, -1, *array.shape[1:])
        return np.moveaxis(np.moveaxis(grouped, 2, -1) if channels_last else grouped, 1, -1)

    run = channels if channels_last else 1
    left = View(read_image, channels_last, value=x, indices=in_image, run=run)
    right = _view(frame, filters, in_filters, True, 1)
    sizes = ix.product(batch_shape), ix.product(row_shape), columns, ix.product(filters.shape[1:])
    weights = _weights(frame, dtype, step, groups, arrange)
    return FusedProduct(*sizes, dtype, left, right, _writer(frame, place), weights, place, (-1, 1))


def _view(frame: Frame, value: Value, indices: Indices, along_depth: bool, run: Index) -> View:
    def read(batch: Index, line: Index, k: Index, guard: Expr | None) -> Expr:
        return frame.read_or(value, indices(batch, line, k), guard, 0)

    return View(read, along_depth, value=value, indices=indices, run=run)


def _weights(
    frame: Frame, dtype: DType, step: int, matrices: Index, arrange: Callable[[Array], Array]
) -> Weights | None:
    if (array := frame.group.constant_weights) is None:
        return None
    widened = WIDENED.get(DType.of(array)) if dtype is DType.f32 else None
    return Weights(widened or choose_format(dtype, step), ix.evaluate(matrices, {}), arrange)


def _writer(frame: Frame, place: Indices) -> Callable[[Index, Index, Index, Expr], None]:
    def write(batch: Index, row: Index, column: Index, total: Expr) -> None:
        frame.write(place(batch, row, column), ex.convert(total, frame.result.dtype))

    return write
