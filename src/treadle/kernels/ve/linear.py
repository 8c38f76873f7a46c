"""Matrix multiplication and convolution, as products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from treadle.ir import index as ix
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.product import Operand, Product, Weights, of_convolution, of_matmul
from treadle.kernels.ve.tile import in_tasks

#: With fewer channels, a convolution's rows are gathered across all taps, for longer vectors.
FEWEST_CHANNELS = 16


def matmul(frame: Frame) -> None:
    product: Product = of_matmul(frame, DType.f32)
    columns = product.columns
    if isinstance(columns, int) and columns < frame.lanes and ix.at_most(2 * columns, product.rows):
        # A narrow result has longer vectors down its columns.
        product = product.transposed()
    in_tasks(frame, product, frame.node.inputs[1].shape[:-2])


def conv(frame: Frame) -> None:
    """Vectors run along the output's channels."""
    fused, (_, channels, *taps) = of_convolution(frame, DType.f32), frame.node.inputs[1].shape
    product: Product = fused
    if fused.weights:
        product = replace(product, right=_packed(frame, product, fused.weights))
    runs = ix.product(taps) if ix.at_most(FEWEST_CHANNELS, channels) else 1
    in_tasks(frame, product, (product.batch,), runs)


def _packed(frame: Frame, product: Product, weights: Weights) -> Operand:
    """For each k, the columns of all the matrices side by side."""

    def pack(array: Array) -> Array:
        return np.moveaxis(weights.format.pack(weights.arrange(array)), 0, -2).copy()

    shape = [ix.evaluate(size, {}) for size in (product.depth, product.batch, product.columns)]
    blocks = frame.packed(frame.node.inputs[1], shape, pack, weights.format.stored)

    def read(batch: Index, column: Index, k: Index, guard: Expr | None) -> Expr:
        return weights.format.load(blocks.pointer, blocks.position((k, batch, column)), 1, guard)

    return Operand(read, along_depth=False)
