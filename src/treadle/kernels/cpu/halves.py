"""Packed weights of 16 bits, in the panels that the f32 tile reads."""

from __future__ import annotations

import numpy as np

from treadle.frozen import frozen
from treadle.graph.blocks import BlockFormat, BlockMatrix
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.dots import F32
from treadle.kernels.cpu.panels import pack_panels
from treadle.kernels.cpu.tiling import TileShape, tallest_tile
from treadle.kernels.frame import Frame, Machine

_VECTORS = 3


@frozen
class HalfPanels:
    dtype: DType
    tile: TileShape
    #: The panels, the length of a row, and the rows in a panel.
    shape: tuple[int, int, int]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.size

    def pack(self, matrix: BlockMatrix) -> Array:
        packed, width = np.empty(self.shape, self.dtype.numpy), self.shape[2]
        for first, blocks in matrix.chunks(width):
            panels = pack_panels(blocks.codes.T, width)
            packed[first // width :][: len(panels)] = panels
        return packed

    def buffer(self, pointer: Expr) -> Buffer:
        """As a batch of one matrix."""
        return Buffer.dense(ex.reinterpret(pointer, ir.pointer_to(self.dtype)), (1, *self.shape))

    def element(self, b: Builder, pointer: Expr, row: Index, k: Index, guard: Expr | None) -> Expr:
        width = self.shape[2]
        half = self.buffer(pointer).load(0, row // width, k, row % width, mask=guard)
        return ex.convert(half, DType.f32)


def half_panels(machine: Machine, form: BlockFormat, shape: tuple[int, int]) -> HalfPanels | None:
    if not form.is_half:
        return None
    rows, length = shape
    # A tall tile converts each weight for more rows, and takes eight sequences in one pass.
    tile = tallest_tile(machine.target, min(_VECTORS, max(-(-rows // machine.lanes()), 1)), F32)
    width = tile.vectors * machine.lanes()
    return HalfPanels(form.dtype, tile, (-(-rows // width), length, width))


def panels_of(frame: Frame) -> HalfPanels | None:
    """The layout of the root's weights, if it is this one."""
    weights = frame.group.block_weights
    layout = weights and frame.machine.layout_of(weights)
    return layout if isinstance(layout, HalfPanels) else None
