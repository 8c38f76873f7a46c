"""How a matrix of `graph.blocks` lies in an artifact.

A target has one layout for each matrix, which all its kernels read. So an embedding that is also
the output layer is stored once, and one artifact serves one row and many.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import Literal, NamedTuple, Protocol

import numpy as np

from treadle.frozen import frozen
from treadle.graph.blocks import BlockFormat, BlockMatrix
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type


class BlockLayout(Protocol):
    """Holds a format and a shape, and no weights. Equal layouts of one matrix share their bytes."""

    def __hash__(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def pack(self, matrix: BlockMatrix) -> Array:
        """A C-contiguous array of `nbytes`."""

    def element(self, b: Builder, pointer: Expr, row: Index, k: Index, guard: Expr | None) -> Expr:
        """One weight as f32, from a pointer to bytes. It reads nothing where the guard is false."""


class Stored(NamedTuple):
    """A matrix as a kernel has it."""

    layout: BlockLayout
    pointer: Expr


def scaled(
    form: BlockFormat, field: Callable[[str], Expr], entry: Callable[[Expr], Expr] | None = None
) -> Expr:
    """A weight as f32, as `Blocks.decode` defines it.

    `field` loads the weight's element of the array of `Blocks` that has this name, in any dtype
    that holds it. `entry` looks a code up in the format's table.
    """

    def number(name: str) -> Expr:
        return ex.convert(field(name), DType.f32)

    def factor(name: str) -> Expr:
        return ex.mul(number(name), number(f"sub{name}")) if form.sub_bits else number(name)

    if form.is_half:
        return number("codes")
    if form.table:
        assert entry
        level = entry(field("codes"))
    elif form.has_zero_points:
        level = ex.sub(number("codes"), number("zero_points"))
    else:
        level = ex.sub(number("codes"), form.zero) if form.zero else number("codes")
    weight = ex.mul(level, factor("scales"))
    return ex.add(weight, factor("offsets")) if form.has_offsets else weight


class _Plane(NamedTuple):
    """Some bits of each element of an array of `Blocks`, as 32-bit words [words, rows]."""

    name: str
    #: The weights that share an element.
    span: int
    low_bit: int
    bits: int
    #: Its first word and its number of words, for each row.
    start: int
    words: int


@frozen
class Planes:
    """Any format in no more bits than it has, for any target.

    Neighbouring words belong to neighbouring rows, so a vector of a product's columns takes plain
    loads and one shift. A width that does not divide a word is split: 6 bits are 4 and 2.
    """

    format: BlockFormat
    shape: tuple[int, int]
    #: Keeps the words of each row together instead, for a table that is only looked up.
    by_rows: bool = False

    @property
    def nbytes(self) -> int:
        return 4 * (self._table_start + len(self.format.table))

    def pack(self, matrix: BlockMatrix) -> Array:
        packed = np.empty(self.nbytes // 4, np.uint32)
        packed[self._table_start :] = np.array(self.format.table, np.float32).view(np.uint32)
        order: Literal["C", "F"] = "F" if self.by_rows else "C"
        words = packed[: self._table_start].reshape(-1, self.shape[0], order=order)
        for first, blocks in matrix.chunks(16):
            for plane in self._planes:
                part = _in_words(getattr(blocks, plane.name), plane)
                words[plane.start : plane.start + plane.words, first : first + len(part)] = part.T
        return packed

    def element(self, b: Builder, pointer: Expr, row: Index, k: Index, guard: Expr | None) -> Expr:
        form, rows = self.format, self.shape[0]
        row_step, word_step = (self._table_start // rows, 1) if self.by_rows else (1, rows)

        def load(dtype: DType, offset: Index) -> Expr:
            return ex.load(_as_pointer(pointer, dtype), offset, mask=guard)

        def piece(plane: _Plane) -> Expr:
            per_word, position = 32 // plane.bits, k // plane.span
            first = row * row_step + plane.start * word_step
            if per_word == 1 or (self.by_rows and plane.bits >= 8):
                whole = load(DType[f"u{plane.bits}"], first * per_word + position * word_step)
                return ex.convert(whole, DType.u32)
            word = load(DType.u32, first + position // per_word * word_step)
            shift = ex.convert(ex.as_expr(position % per_word * plane.bits), DType.u32)
            bits = ex.apply("and", ex.apply("shr", word, shift), (1 << plane.bits) - 1)
            return ex.apply("shl", bits, plane.low_bit) if plane.low_bit else bits

        def field(name: str) -> Expr:
            bits = reduce(ex.add, (piece(each) for each in self._planes if each.name == name))
            if form.is_half or name in ("scales", "offsets"):
                own = ex.convert(bits, DType[f"u{8 * form.dtype.size}"])
                return b.let(ex.reinterpret(own, Type(form.dtype)), name)
            whole = ex.reinterpret(bits, Type(DType.i32))
            if name == "subscales" and not form.has_offsets:
                spare = 32 - form.sub_bits
                whole = ex.apply("shr", ex.apply("shl", whole, spare), spare)
            return b.let(whole, name)

        def entry(code: Expr) -> Expr:
            return load(
                DType.f32, self._table_start + b.symbol(ex.convert(code, DType.i64), "code")
            )

        return scaled(form, field, entry)

    @property
    def _table_start(self) -> int:
        return sum(plane.words for plane in self._planes) * self.shape[0]

    @cached_property
    def _planes(self) -> tuple[_Plane, ...]:
        planes, start, length = [], 0, self.format.padded(self.shape[1])
        for name, span, bits in _fields(self.format):
            for width in (size for size in (32, 16, 8, 4, 2, 1) if bits & size):
                words = -(-length // span * width // 32)
                planes.append(_Plane(name, span, bits - bits % (2 * width), width, start, words))
                start += words
        return tuple(planes)


def _as_pointer(pointer: Expr, dtype: DType) -> Expr:
    return ex.reinterpret(pointer, ir.pointer_to(dtype))


def _fields(form: BlockFormat) -> Iterator[tuple[str, int, int]]:
    """Each array that `Blocks` has: its name, the weights that share an element, and its bits."""
    yield "codes", 1, form.bits
    if form.has_zero_points:
        yield "zero_points", form.block, form.bits
    for name in () if form.is_half else ("scales", "offsets")[: 1 + form.has_offsets]:
        yield name, form.group, 8 * form.dtype.size
        if form.sub_bits:
            yield f"sub{name}", form.block, form.sub_bits


def _in_words(array: Array, plane: _Plane) -> Array:
    """[rows, words], with the first element of a word in its lowest bits."""
    unsigned = array.view(f"u{array.itemsize}")
    padded = np.zeros((len(array), plane.words * 32 // plane.bits), unsigned.dtype)
    padded[:, : array.shape[1]] = unsigned >> plane.low_bit & (1 << plane.bits) - 1
    per_byte = max(8 // plane.bits, 1)
    parts = (padded[:, n::per_byte] << n * plane.bits for n in range(per_byte))
    return np.ascontiguousarray(reduce(np.bitwise_or, parts)).view(np.uint32)
