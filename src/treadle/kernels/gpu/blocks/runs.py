"""A run of one column's weights in a thread's registers, and the ways to unpack it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type
from treadle.kernels.gpu.blocks.layout import Field, Panels
from treadle.kernels.gpu.gemm.registers import join

F32, I32 = DType.f32, DType.i32
_EACH_BYTE = 0x01010101


class Weights:
    """The matrix, as a kernel has it. A barrier must come between this and any `Run.levels`."""

    def __init__(self, b: Builder, layout: Panels, pointer: Expr, thread: Index, threads: int):
        self.b, self.layout, self.format, self.pointer = b, layout, layout.format, pointer
        self.table: Expr | None = None
        if entries := len(self.format.table):
            self.table = b.allocate(F32, [entries], "levels", "shared").pointer
            for at in (first + thread for first in range(0, entries, threads)):
                with b.if_(ex.less(at, entries)):
                    b.store(self.table, at, ex.load(layout.table(pointer), at))

    def places(
        self, column: tuple[Index, Index], run: Index, length: int
    ) -> Iterator[tuple[Field, Index, int]]:
        """Of the loads for a run. A column is given by its panel and its place in that."""
        for field in self.layout.fields:
            for piece, within, lanes in field.loads(run, length):
                yield field, field.position(*column, piece, within), lanes

    def prefetch(self, column: tuple[Index, Index], run: Index, length: int) -> None:
        for field, position, _ in self.places(column, run, length):
            self.b.prefetch(field.pointer(self.pointer), position, level=2)


class Run:
    """`length` weights, from a multiple of that on. Methods take an offset among them."""

    def __init__(self, weights: Weights, column: tuple[Index, Index], run: Index, length: int):
        self._weights, self._column, self.length = weights, column, length
        self._b, self.format = weights.b, weights.format
        self._loaded = [(field, self._b.variable(x, field.name)) for field, x in self._load(run)]

    def move_to(self, run: Index) -> None:
        for (_, variable), (_, value) in zip(self._loaded, self._load(run), strict=True):
            self._b.assign(variable, value)

    def signed_quad(self, offset: int) -> Expr:
        """Four codes as the bytes of an i32. Those of 8 bits are less 128, so that they fit."""
        quad = self._quad(offset)
        quad = ex.apply("xor", quad, 128 * _EACH_BYTE) if self.format.bits == 8 else quad
        return self._b.let(ex.reinterpret(quad, Type(I32)), "quad")

    def bias(self, offset: int) -> Expr | None:
        """A weight is its byte of `signed_quad`, times `scale`, plus this."""
        form, shift = self.format, 128 * (self.format.bits == 8)
        if not form.has_zero_points and form.zero == shift:
            return self.offset(offset)
        bias = ex.mul(ex.sub(shift, self._zero(offset)), self.scale(offset))
        return self._b.let(ex.add(bias, added) if (added := self.offset(offset)) else bias, "bias")

    def levels(self, offset: int) -> Expr:
        """Four, as f32."""
        if self.format.is_half:
            (field,) = self._weights.layout.fields
            return ex.convert(vector([self._entry(field, offset + n) for n in range(4)]), F32)
        quad = self._b.let(self._quad(offset), "quad")
        return self._b.let(vector([self._level(quad, n, offset) for n in range(4)]), "levels")

    def weights(self, offset: int) -> Expr:
        """Four, as f32."""
        if self.format.is_half:
            return self._b.let(self.levels(offset), "weights")
        weights, added = ex.mul(self.levels(offset), self.scale(offset)), self.offset(offset)
        return self._b.let(ex.add(weights, added) if added else weights, "weights")

    def scale(self, offset: int) -> Expr:
        return self._factor("scales", offset)

    def offset(self, offset: int) -> Expr | None:
        return self._factor("offsets", offset) if self.format.has_offsets else None

    def _load(self, run: Index) -> list[tuple[Field, Expr]]:
        places, pointer = (
            self._weights.places(self._column, run, self.length),
            self._weights.pointer,
        )
        return [(field, ex.load(field.pointer(pointer), at, n)) for field, at, n in places]

    def _entry(self, field: Field, offset: int) -> Expr:
        vectors = [each for owner, each in self._loaded if owner is field]
        number, lane = divmod(offset // field.grain(self.length), vectors[0].type.lanes)
        return join([(vectors[number], lane)])

    def _number(self, name: str, offset: int) -> Expr:
        field = next(each for each in self._weights.layout.fields if each.name == name)
        return ex.convert(self._entry(field, offset), F32)

    def _factor(self, name: str, offset: int) -> Expr:
        shared = self._number(name, offset)
        return (
            ex.mul(shared, self._number(f"sub{name}", offset)) if self.format.sub_bits else shared
        )

    def _zero(self, offset: int) -> Expr:
        if self.format.has_zero_points:
            return self._number("zero_points", offset)
        return ex.as_expr(self.format.zero, F32)

    def _quad(self, offset: int) -> Expr:
        def part(field: Field) -> Expr:
            shift = offset % field.span // 4 * field.bits - field.low_bit
            moved = ex.apply("shr" if shift > 0 else "shl", self._entry(field, offset), abs(shift))
            return ex.apply("and", moved, ((1 << field.bits) - 1 << field.low_bit) * _EACH_BYTE)

        parts = [part(field) for field in self._weights.layout.fields if field.bits]
        return reduce(lambda low, high: ex.apply("or", low, high), parts)

    def _level(self, quad: Expr, byte: int, offset: int) -> Expr:
        if table := self._weights.table:
            code = ex.convert(ex.apply("and", ex.apply("shr", quad, 8 * byte), 255), DType.i64)
            return ex.load(table, self._b.symbol(code, "code", 0, len(self.format.table) - 1))
        # Converting is slow. Left in place under the right exponent, a code is added to 2 ** power.
        place = 8 * (byte % 2)
        code, power = (
            ex.apply("and", ex.apply("shr", quad, 8 * byte - place), 255 << place),
            23 - place,
        )
        number = ex.reinterpret(ex.apply("or", code, 127 + power << 23), Type(F32))
        return ex.sub(number, ex.add(self._zero(offset), 2.0**power))


def vector(scalars: Sequence[Expr]) -> Expr:
    return join([(each, 0) for each in scalars])
