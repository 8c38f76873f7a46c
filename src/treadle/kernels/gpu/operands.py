"""How a GPU takes the operands of a product: their dtype, their vectors, and packed weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.gemm.staging import is_multiple
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES
from treadle.kernels.product import FusedProduct, Operand, View, Weights


def vector_width(size: Index, dtype: DType) -> int:
    """The widest vector that divides an axis."""
    return max(w for w in (1, 2, 4, 8) if w * dtype.size <= VECTOR_BYTES and is_multiple(size, w))


def width_of(view: View) -> int:
    """The widest vector whose elements are always neighbours in the tensor."""
    return vector_width(view.run, view.value.dtype)


def multiplied_as(frame: Frame) -> DType:
    dtype = frame.node.inputs[0].dtype
    return DType.f16 if (dtype, frame.machine.precision) == (DType.f32, "f16") else dtype


def may_flush(frame: Frame) -> bool:
    """Whether the user has traded the subnormal operands of a product for speed."""
    return frame.machine.math == "fast" or frame.machine.precision == multiplied_as(frame).name


def in_tiles(
    frame: Frame,
    product: FusedProduct,
    lines: int,
    depth: int,
    finish: Callable[[Array], Array] = np.asarray,
) -> Buffer:
    """The weights as [batch, panels, steps] tiles of this size, which `finish` may rearrange."""
    weights, along_depth = product.weights, product.right.along_depth
    assert weights
    grid = product.batch, ix.ceildiv(product.columns, lines), ix.ceildiv(product.depth, depth)
    tile = (lines, depth) if along_depth else (depth, lines)
    shape = [ix.evaluate(size, {}) for size in (*grid, *tile)]
    pack = partial(_pack, weights, shape, along_depth)
    return frame.packed(
        product.right.value, shape, lambda w: finish(pack(w)), weights.format.stored
    )


def packed(frame: Frame, product: FusedProduct, lines: int, depth: int) -> Operand:
    """The weights, in tiles of this size, in the order in which a workgroup reads them."""
    weights, along_depth = product.weights, product.right.along_depth
    assert weights
    tiles, order = in_tiles(frame, product, lines, depth), 1 if along_depth else -1

    def read(batch: Index, line: Index, k: Index, guard: Expr | None) -> Expr:
        at = batch, line // lines, k // depth, *(line % lines, k % depth)[::order]
        return frame.b.let(weights.format.load(tiles.pointer, tiles.position(at), 1, guard))

    return Operand(read, along_depth, is_padded=True)


def _pack(weights: Weights, shape: list[int], along_depth: bool, array: Array) -> Array:
    matrices, blocks = weights.arrange(array), np.empty(shape, weights.format.stored.numpy)
    tiles = blocks if along_depth else blocks.swapaxes(3, 4)
    batch, panels, steps, lines, depth = tiles.shape
    # A panel at a time, so that large weights are not copied whole a second time.
    for panel in range(panels):
        part = weights.format.pack(matrices[..., panel * lines : (panel + 1) * lines])
        part = np.moveaxis(part, -1, 1).reshape(batch, part.shape[-1], -1)
        padded = np.zeros((batch, lines, steps * depth), blocks.dtype)
        padded[:, : part.shape[1], : part.shape[2]] = part
        tiles[:, panel] = padded.reshape(batch, lines, steps, depth).swapaxes(1, 2)
    return blocks
