"""How a CPU holds a matrix of block weights: in the order that a tile reads it.

A *panel* is a few vectors of the product's columns, and a run of *records* along k. A record has
its scales and the like first, and then its codes, in *units* of 32 weights. Everything is stored
for all the panel's columns side by side, so a lane is always a column.

A *step* is four neighbours along k, whose codes have a byte each in a 32-bit word. Narrow codes
of several steps share those bytes, so one shift and one mask give a dot instruction its operand.
A width that does not divide a byte is split into *planes*: 6 bits are 4 and 2.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from treadle.frozen import frozen
from treadle.graph.blocks import BlockFormat, BlockMatrix, Blocks
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.layouts import scaled

STEP, UNIT = 4, 32


class Plane(NamedTuple):
    """Some bits of each code. It has as many words in a unit as it has bits."""

    bits: int
    #: The place of its bits in a code, and also that of its words in a unit.
    low: int

    def place(self, step: Index) -> tuple[Index, Index]:
        """The word of a unit that has a step's bits, and where they start in each of its bytes."""
        sharing = 8 // self.bits
        return self.low + step // sharing, step % sharing * self.bits


class Field(NamedTuple):
    """Where a record has one of the arrays of `Blocks`, other than the codes."""

    dtype: DType
    #: The weights that share an element.
    cover: int
    #: In bytes for each column.
    start: int
    #: If two fields share their bytes: this one's lowest bit.
    nibble: int | None = None


@frozen
class Panel:
    """The layout of one panel, of any depth."""

    format: BlockFormat
    width: int

    @property
    def span(self) -> int:
        """The weights of one column in a record."""
        return math.lcm(self.format.group, UNIT)

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        bits = self.format.bits
        return tuple(Plane(size, bits - bits % (2 * size)) for size in (8, 4, 2, 1) if bits & size)

    @cached_property
    def fields(self) -> dict[str, Field]:
        form, fields = self.format, dict[str, Field]()

        def add(name: str, dtype: DType, cover: int, nibble: int | None = None) -> None:
            fields[name] = Field(dtype, cover, self._bytes_of(fields), nibble)

        add("scales", form.dtype, form.group)
        if form.has_offsets:
            add("offsets", form.dtype, form.group)
        if form.has_zero_points:
            add("zero_points", DType.u8, form.block)
        if form.has_offsets and 0 < form.sub_bits <= 4:
            add("subscales", DType.u8, form.block, 0)
            fields["suboffsets"] = fields["subscales"]._replace(nibble=4)
        elif form.sub_bits:
            for name in ("subscales", "suboffsets")[: 1 + form.has_offsets]:
                add(name, DType.u8 if form.has_offsets else DType.i8, form.block)
        return fields

    @property
    def unit_bytes(self) -> int:
        return 4 * self.format.bits * self.width

    @property
    def header_bytes(self) -> int:
        return self._bytes_of(self.fields) * self.width

    @property
    def record_bytes(self) -> int:
        return self.header_bytes + self.span // UNIT * self.unit_bytes

    def field_offset(self, name: str, k: Index) -> Index:
        """In bytes from the panel's start to its first column's element for the weight at k."""
        field = self.fields[name]
        within = field.start + k % self.span // field.cover * field.dtype.size
        return k // self.span * self.record_bytes + within * self.width

    def unit_offset(self, unit: Index) -> Index:
        """In bytes from the panel's start to a unit's codes."""
        return (unit // (self.span // UNIT) + 1) * self.header_bytes + unit * self.unit_bytes

    def load_field(
        self, name: str, pointer: Expr, offset: Index, lanes: int = 1, guard: Expr | None = None
    ) -> Expr:
        """`offset` counts the field's own elements."""
        field = self.fields[name]
        value = ex.load(as_pointer(pointer, field.dtype), offset, lanes, guard)
        if not field.dtype.is_float:
            value = ex.convert(value, DType.i32)
        if field.nibble is None:
            return value
        return ex.apply("and", ex.apply("shr", value, field.nibble), 15)

    def pack(self, blocks: Blocks, panels: Array) -> None:
        """Fills bytes [panels, records, record's bytes] that are zero so far."""
        count, records, _ = panels.shape

        def whole(array: Array, cover: int) -> Array:
            shape = count * self.width, records * self.span // cover
            if array.shape != shape:
                array = np.pad(array, [(0, n - m) for n, m in zip(shape, array.shape, strict=True)])
            return np.ascontiguousarray(array)

        def by_column(elements: Array) -> Array:
            """As [panels, records, elements of a column, width]."""
            return elements.reshape(count, self.width, records, -1).transpose(0, 2, 3, 1)

        for name, field in self.fields.items():
            unsigned = f"u{field.dtype.size}"
            elements = by_column(whole(getattr(blocks, name), field.cover).view(unsigned))
            start = field.start * self.width
            place = panels[..., start : start + elements[0, 0].nbytes].view(unsigned)
            place |= (elements << (field.nibble or 0)).reshape(place.shape)
        steps = whole(blocks.codes, 1).view(np.uint32)
        words = panels[..., self.header_bytes :].view(np.uint32)
        units = words.reshape(count, records, -1, self.format.bits, self.width)
        for plane in self.planes:
            place = units[:, :, :, plane.low : plane.low + plane.bits]
            place[...] = by_column(self._plane_words(steps, plane)).reshape(place.shape)

    def _plane_words(self, steps: Array, plane: Plane) -> Array:
        if len(self.planes) > 1:
            steps = steps >> plane.low & in_each_byte((1 << plane.bits) - 1)
        sharing = steps.reshape(-1, 8 // plane.bits).T
        shifted = (each << n * plane.bits for n, each in enumerate(sharing) if n)
        return np.asarray(reduce(np.bitwise_or, shifted, sharing[0]))

    def _bytes_of(self, fields: dict[str, Field]) -> int:
        ends = (each.start + self.span // each.cover * each.dtype.size for each in fields.values())
        return max(ends, default=0)


@frozen
class Panels:
    """A whole matrix, as a `BlockLayout`. Zeros fill its last panel and its last records."""

    panel: Panel
    shape: tuple[int, int]

    @property
    def count(self) -> int:
        return -(-self.shape[0] // self.panel.width)

    @property
    def panel_bytes(self) -> int:
        return -(-self.shape[1] // self.panel.span) * self.panel.record_bytes

    @property
    def nbytes(self) -> int:
        """With a word to spare, because a tile may load from any byte of the last."""
        return self.count * self.panel_bytes + 4

    def pack(self, matrix: BlockMatrix) -> Array:
        width, packed = self.panel.width, np.zeros(self.nbytes, np.uint8)
        panels = packed[:-4].reshape(self.count, -1, self.panel.record_bytes)
        for first, blocks in matrix.chunks(width):
            self.panel.pack(
                blocks, panels[first // width : -(-(first + len(blocks.codes)) // width)]
            )
        return packed

    def element(self, b: Builder, pointer: Expr, row: Index, k: Index, guard: Expr | None) -> Expr:
        panel = self.panel
        start, column = row // panel.width * self.panel_bytes, row % panel.width

        def pieces() -> Iterator[Expr]:
            for plane in panel.planes:
                word, bit = plane.place(k // STEP % (UNIT // STEP))
                offset = (start + panel.unit_offset(k // UNIT)) // 4 + word * panel.width + column
                bits = ex.load(as_pointer(pointer, DType.i32), offset, mask=guard)
                shift = ex.convert(ex.as_expr(k % STEP * 8 + bit), DType.i32)
                own = ex.apply("and", ex.apply("shr", bits, shift), (1 << plane.bits) - 1)
                yield ex.apply("shl", own, plane.low)

        def field(name: str) -> Expr:
            if name == "codes":
                return b.let(reduce(ex.add, pieces()), "code")
            offset = (start + panel.field_offset(name, k)) // panel.fields[name].dtype.size
            return panel.load_field(name, pointer, offset + column, guard=guard)

        return scaled(panel.format, field, lambda code: select_entry(b, panel.format.table, code))


def select_entry(b: Builder, table: tuple[float, ...], code: Expr) -> Expr:
    """Looks up an i32 in a short table, by one of its bits after another."""
    entries = [ex.splat(ex.as_expr(each, DType.f32), code.type.lanes) for each in table]
    for bit in range(len(table).bit_length() - 1):
        is_set = b.let(ex.apply("ne", ex.apply("and", code, 1 << bit), 0))
        pairs = zip(entries[1::2], entries[::2], strict=True)
        entries = [b.let(ex.select(is_set, odd, even)) for odd, even in pairs]
    return entries[0]


def in_each_byte(byte: int) -> int:
    return byte * 0x01010101


def as_pointer(pointer: Expr, dtype: DType) -> Expr:
    return ex.reinterpret(pointer, ir.pointer_to(dtype))
