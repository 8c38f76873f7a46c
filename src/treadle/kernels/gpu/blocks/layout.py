"""How a matrix of blocks lies in a GPU's memory. A *column* of the product is a row of the matrix.

Codes, scales and the rest are each a `Field` of their own, so no bit is spent on alignment. In a
field, a column has 16 bytes at a time, beside those of the other columns of its *panel*. So a lane
takes the widest load from one column, and half a wave's loads are 256 neighbouring bytes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, reduce

import numpy as np

from treadle.frozen import frozen
from treadle.graph.blocks import BlockFormat, BlockMatrix, Blocks
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES
from treadle.kernels.gpu.grid import power_of_two
from treadle.kernels.layouts import scaled

#: The columns of a panel.
PANEL = 16
#: A column is padded to whole *chunks* of this many weights.
CHUNK = 32
_ALIGNMENT = PANEL * VECTOR_BYTES


@frozen
class Field:
    """An array of `Blocks`, or some bits of each code.

    A word of codes holds *quads*: four neighbours, each at the same place in a byte of its own. One
    shift and one mask then give the operand of a dot instruction.
    """

    name: str
    dtype: DType
    #: The weights that share an entry, and the entries of a column.
    span: int
    count: int
    #: In bytes.
    start: int
    #: For words of codes: how many bits of each code they hold, from which bit on.
    bits: int = 0
    low_bit: int = 0

    @property
    def width(self) -> int:
        """The entries that a column has side by side."""
        return min(VECTOR_BYTES // self.dtype.size, power_of_two(self.count))

    @property
    def pieces(self) -> int:
        return -(-self.count // self.width)

    def nbytes(self, panels: int) -> int:
        return panels * self.pieces * PANEL * self.width * self.dtype.size

    def pointer(self, matrix: Expr) -> Expr:
        return ex.reinterpret(ex.address(matrix, self.start), ir.pointer_to(self.dtype))

    def position(self, panel: Index, column: Index, piece: Index, within: Index) -> Index:
        return ((panel * self.pieces + piece) * PANEL + column) * self.width + within

    def grain(self, length: int) -> int:
        """How many of a run of `length` weights are sure to share an entry."""
        return length if self.count == 1 else math.gcd(self.span, length)

    def loads(self, run: Index, length: int) -> Iterator[tuple[Index, Index, int]]:
        """The piece, the place in it and the lanes of each load for a run of `length` weights."""
        if length % self.span or self.count == 1:
            for offset in range(0, length, self.grain(length)):
                entry = (run * length + offset) // self.span if self.count > 1 else 0
                yield entry // self.width, entry % self.width, 1
        elif (entries := length // self.span) < self.width:
            sharers = self.width // entries
            yield run // sharers, run % sharers * entries, entries
        else:
            for piece in range(entries // self.width):
                yield run * (entries // self.width) + piece, 0, self.width

    def entries(self, blocks: Blocks) -> Array:
        """[columns, up to `count`]"""
        array: Array = getattr(blocks, self.name)
        if not self.bits:
            return array
        codes = np.zeros((len(array), self.count * self.span), np.uint8)
        codes[:, : array.shape[1]] = array >> self.low_bit & (1 << self.bits) - 1
        quads = codes.view(np.uint32).reshape(len(array), self.count, -1)
        return reduce(
            np.bitwise_or, (quads[..., n] << n * self.bits for n in range(8 // self.bits))
        )


@frozen
class Panels:
    """The `BlockLayout` of GPUs."""

    format: BlockFormat
    shape: tuple[int, int]

    @property
    def panels(self) -> int:
        return -(-self.shape[0] // PANEL)

    @property
    def chunks(self) -> int:
        """Those of a column that hold any weight."""
        return -(-self.shape[1] // CHUNK)

    @property
    def nbytes(self) -> int:
        return self._table_start + 4 * len(self.format.table)

    @property
    def chunk_bytes(self) -> float:
        return sum(CHUNK / field.span * field.dtype.size for field in self.fields)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        length = -(-self.format.padded(self.shape[1]) // CHUNK) * CHUNK
        fields, start = [], 0
        for name, dtype, span, *plane in _kinds(self.format):
            fields.append(Field(name, dtype, span, -(-length // span), start, *plane))
            start += -(-fields[-1].nbytes(self.panels) // _ALIGNMENT) * _ALIGNMENT
        return tuple(fields)

    def table(self, matrix: Expr) -> Expr:
        return ex.reinterpret(ex.address(matrix, self._table_start), ir.pointer_to(DType.f32))

    def pack(self, matrix: BlockMatrix) -> Array:
        packed = np.zeros(self.nbytes, np.uint8)
        packed[self._table_start :] = np.array(self.format.table, np.float32).view(np.uint8)
        for first, blocks in matrix.chunks(PANEL):
            panels = -(-len(blocks.codes) // PANEL)
            for field in self.fields:
                entries = field.entries(blocks)
                padded = np.zeros((panels * PANEL, field.pieces * field.width), field.dtype.numpy)
                padded[: len(entries), : entries.shape[1]] = entries
                pieces = padded.view(np.uint8).reshape(panels, PANEL, field.pieces, -1)
                start = field.start + field.nbytes(first // PANEL)
                packed[start : start + pieces.size] = pieces.swapaxes(1, 2).ravel()
        return packed

    def element(self, b: Builder, pointer: Expr, row: Index, k: Index, guard: Expr | None) -> Expr:
        def part(field: Field) -> Expr:
            entry = k // field.span
            at = field.position(
                row // PANEL, row % PANEL, entry // field.width, entry % field.width
            )
            loaded = ex.load(field.pointer(pointer), at, mask=guard)
            if not field.bits:
                return loaded
            shift = ex.convert(ex.as_expr(k % 4 * 8 + k % field.span // 4 * field.bits), DType.u32)
            bits = ex.apply("and", ex.apply("shr", loaded, shift), (1 << field.bits) - 1)
            return ex.apply("shl", bits, field.low_bit)

        def load(name: str) -> Expr:
            return b.let(reduce(ex.add, [part(f) for f in self.fields if f.name == name]), name)

        def entry(code: Expr) -> Expr:
            at = b.symbol(ex.convert(code, DType.i64), "code")
            return ex.load(self.table(pointer), at, mask=guard)

        return scaled(self.format, load, entry)

    @property
    def _table_start(self) -> int:
        last = self.fields[-1]
        return last.start + last.nbytes(self.panels)


def _kinds(form: BlockFormat) -> Iterator[tuple[str, DType, int, int, int]]:
    """Each field's name, dtype, span, bits and low bit. Codes of 6 bits are split into 4 and 2."""
    if form.is_half:
        yield "codes", form.dtype, 1, 0, 0
        return
    low_bit = 0
    for bits in (size for size in (8, 4, 2, 1) if form.bits & size):
        yield "codes", DType.u32, 32 // bits, bits, low_bit
        low_bit += bits
    if form.has_zero_points:
        yield "zero_points", DType.u8, form.block, 0, 0
    for name in ("scales", "offsets")[: 1 + form.has_offsets]:
        yield name, form.dtype, form.group, 0, 0
        if form.sub_bits:
            yield f"sub{name}", DType.i8, form.block, 0, 0
