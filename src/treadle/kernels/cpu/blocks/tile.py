"""The register tile of a product by block weights, compiled once for a model and a height.

It goes along a panel in *passes*, each of one or two *runs* of activations that share a scale.
The sums of a run are in registers. They are then scaled, and added to totals in the first-level
cache: that leaves the registers to twice as many rows, which share the work of unpacking.

The activations of a tile lie as [runs, rows, run], and their scales and sums as [runs, rows].
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cache, partial, reduce

import numpy as np

from treadle.graph.blocks import BlockFormat
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.cpu.blocks.instructions import (
    Block,
    as_bytes,
)
from treadle.kernels.cpu.blocks.layout import (
    STEP,
    UNIT,
    as_pointer,
    in_each_byte,
    select_entry,
)
from treadle.kernels.cpu.blocks.method import Method

#: Chains of multiply-adds that hide each other's latency.
_CHAINS = 8


@cache
def tile_function(method: Method, rows: int) -> Function:
    """Adds the products of some passes to `totals`, which is [rows, panel's width].

    Each pass also prefetches `pass_lines` addresses from `ahead` on, which are `gap` bytes apart.
    """
    b, form = Builder("tile"), method.panel.format
    left, sums = Var(ir.pointer_to(method.left), "x"), Var(ir.pointer_to(DType.i32), "sums")
    scales, totals = (Var(ir.pointer_to(DType.f32), name) for name in ("scales", "totals"))
    panel, ahead = (Var(ir.pointer_to(DType.u8), name) for name in ("panel", "ahead"))
    start, stop, gap = Symbol("start"), Symbol("stop"), Symbol("gap")
    tile = _Tile(b, method, rows, totals)
    runs, fetched = method.pass_depth // method.run, b.variable(ahead, "fetched")
    with b.loop("pass", stop, start) as nth:
        for _ in range(method.pass_lines):
            b.prefetch(fetched, 0, level=1)
            b.assign(fetched, ex.address(fetched, gap))
        for run in range(runs):
            first = (nth * runs + run) * rows
            x = b.let(ex.address(left, first * method.run), "x")
            weights = _Weights(b, method, panel, nth, run)
            if method.instructions:
                tile.add_bytes(weights, x, ex.address(scales, first), ex.address(sums, first))
            else:
                tile.add_floats(weights, x)
    kind = f"{method.left}_w{form.bits}_{zlib.crc32(repr(form).encode()):08x}"
    parameters = left, scales, sums, panel, start, stop, totals, ahead, gap
    return Function(f"tile_{kind}_{rows}x{method.panel.width}", parameters, b.finish())


class _Weights:
    """Reads a panel over one run of one pass."""

    def __init__(self, b: Builder, method: Method, panel: Expr, nth: Index, run: int) -> None:
        self._b, self._layout, self._lanes, self._panel = b, method.panel, method.lanes, panel
        self._k = nth * method.pass_depth + run * method.run
        self._first_step = run * method.run // STEP
        offset = self._layout.unit_offset(nth * (method.pass_depth // UNIT))
        self._units = b.let(ex.address(panel, offset), "units")
        self._loaded: dict[Index, Expr] = {}

    def number(self, name: str, vector: int) -> Expr:
        pointer = ex.address(self._panel, self._layout.field_offset(name, self._k))
        field = self._layout.load_field(name, pointer, vector * self._lanes, self._lanes)
        return self._b.let(ex.convert(field, DType.f32), name)

    def factor(self, name: str, vector: int) -> Expr:
        """The run's scales or offsets."""
        factor = self.number(name, vector)
        if self._layout.format.sub_bits:
            factor = self._b.let(ex.mul(factor, self.number(f"sub{name}", vector)), name)
        return factor

    def codes(self, step: int, vector: int, byte: Index | None = None, *, is_clean: bool) -> Expr:
        """A step's codes in the bytes of each word, or only that in one `byte`, in the lowest bits.

        Unless `is_clean`, the bits above a code may be anything.
        """
        layout, pieces = self._layout, []
        unit, step = divmod(self._first_step + step, UNIT // STEP)
        for plane in layout.planes:
            word, bit = plane.place(step)
            offset = (unit * layout.format.bits + word) * layout.width + vector * self._lanes
            if offset not in self._loaded:
                # A load that is not aligned saves a shift.
                words = as_pointer(ex.address(self._units, 0 if byte is None else byte), DType.u32)
                self._loaded[offset] = self._b.let(ex.load(words, offset, self._lanes))
            piece, shift = self._loaded[offset], bit - plane.low
            assert isinstance(shift, int)
            if shift:
                piece = ex.apply("shr" if shift > 0 else "shl", piece, abs(shift))
            mask = (1 << plane.bits) - 1 << plane.low
            if len(layout.planes) > 1 or is_clean:
                piece = ex.apply("and", piece, in_each_byte(mask) if byte is None else mask)
            pieces.append(piece)
        codes = reduce(partial(ex.apply, "or"), pieces)
        return self._b.let(ex.reinterpret(codes, Type(DType.i32, self._lanes)), "codes")


class _Tile:
    def __init__(self, b: Builder, method: Method, rows: int, totals: Expr) -> None:
        self._b, self._method, self._rows, self._totals = b, method, rows, totals
        self._form, self._lanes = method.panel.format, method.lanes
        self._vectors = range(method.panel.width // method.lanes)
        self._tables = _tables(b, method)

    def add_bytes(self, weights: _Weights, x: Expr, scales: Expr, sums: Expr) -> None:
        b, method, lanes = self._b, self._method, self._lanes
        steps, rows, form = method.run // STEP, range(self._rows), self._form
        assert method.instructions

        def initial(row: int) -> Expr:
            is_corrected = method.excess and not form.is_affine
            number = ex.load(sums, row) if is_corrected else ex.as_expr(0, DType.i32)
            return b.let(ex.splat(number, lanes))

        starts = [ex.address(as_pointer(x, DType.i32), row * steps) for row in rows]
        block = Block(steps, partial(self._bytes, weights), method.largest, starts)
        initials = [[initial(row)] * len(self._vectors) for row in rows]
        products = method.instructions.add(b, initials, block)
        factors = [weights.factor("scales", vector) for vector in self._vectors]
        offsets = [self._offsets(weights, *each) for each in enumerate(factors) if form.is_affine]
        # With stores among the arithmetic, LLVM loads operands too early, and spills them. But
        # it would keep totals that are stored last in registers for a second run of the pass.
        stores_last, waiting = method.run == method.pass_depth, {}
        for row in rows:
            scale = b.let(ex.splat(ex.load(scales, row), lanes), "scale")
            if offsets:
                summed = b.let(ex.splat(ex.load(as_pointer(sums, DType.f32), row), lanes), "sum")
            for vector, factor in enumerate(factors):
                total = self._total(row, vector)
                if offsets:
                    total = ex.fma(offsets[vector], summed, total)
                product = ex.mul(ex.convert(products[row][vector], DType.f32), factor)
                total = b.let(ex.fma(product, scale, total))
                if stores_last:
                    waiting[row, vector] = total
                else:
                    self._set_total(row, vector, total)
        for place, total in waiting.items():
            self._set_total(*place, total)

    def _bytes(self, weights: _Weights, step: int) -> list[Expr]:
        method, operands = self._method, []
        assert method.instructions
        for vector in self._vectors:
            words = weights.codes(step, vector, is_clean=True)
            if self._tables:
                (table,), codes = self._tables, as_bytes(words)
                found = ir.Intrinsic(codes.type, method.instructions.lookup, (table, codes))
                words = ex.reinterpret(found, words.type)
            elif method.is_signed:
                words = ex.apply("xor", words, in_each_byte(0x80) - (1 << 32))
            operands.append(self._b.let(words, "w"))
        return operands

    def _offsets(self, weights: _Weights, vector: int, scales: Expr) -> Expr:
        """What each weight has beyond its byte times its scale."""
        terms, excess = [], self._method.excess
        if self._form.has_zero_points:
            terms.append(ex.mul(ex.sub(-excess, weights.number("zero_points", vector)), scales))
        elif excess:
            terms.append(ex.mul(scales, -excess))
        if self._form.has_offsets:
            terms.append(weights.factor("offsets", vector))
        return self._b.let(reduce(ex.add, terms), "offsets")

    def add_floats(self, weights: _Weights, x: Expr) -> None:
        """Goes through the bytes of the words in a loop, which keeps the code short."""
        b, form, lanes, run = self._b, self._form, self._lanes, self._method.run
        vectors, zero = self._vectors, ir.Const(Type(DType.f32, lanes), 0)
        scales = [weights.factor("scales", vector) for vector in vectors]
        offsets = [weights.factor("offsets", vector) for vector in vectors if form.has_offsets]
        zeros = [weights.number("zero_points", each) for each in vectors if form.has_zero_points]
        chains = range(max(_CHAINS // (self._rows * len(vectors)), 1))
        sums = [
            [[b.variable(zero, "sum") for _ in chains] for _ in vectors] for _ in range(self._rows)
        ]
        with b.loop("byte", STEP) as byte:
            for step in range(run // STEP):
                levels = [self._levels(weights, step, vector, byte) for vector in vectors]
                if zeros:
                    levels = list(map(ex.sub, levels, zeros))
                if offsets:
                    levels = list(map(ex.fma, levels, scales, offsets))
                levels = [b.let(each, "w") for each in levels]
                for row, own in enumerate(sums):
                    factor = b.let(ex.splat(ex.load(x, row * run + step * STEP + byte), lanes), "x")
                    for chained, level in zip(own, levels, strict=True):
                        total = chained[step % len(chained)]
                        b.assign(total, ex.fma(level, factor, total))
        for row, own in enumerate(sums):
            for vector, chained in enumerate(own):
                product, old = reduce(ex.add, list[Expr](chained)), self._total(row, vector)
                new = ex.add(product, old) if offsets else ex.fma(product, scales[vector], old)
                self._set_total(row, vector, new)

    def _levels(self, weights: _Weights, step: int, vector: int, byte: Index) -> Expr:
        form, tables = self._form, self._tables
        codes = weights.codes(step, vector, byte, is_clean=not tables)
        if tables:
            found = [ir.Intrinsic(x.type, self._method.permute, (x, codes)) for x in tables]
            if len(found) == 1:
                return found[0]
            is_upper = ex.apply("lt", ex.apply("shl", codes, 32 - form.bits), 0)
            return ex.select(is_upper, found[1], found[0])
        if form.table:
            return select_entry(self._b, form.table, codes)
        return ex.convert(ex.sub(codes, form.zero) if form.zero else codes, DType.f32)

    def _total(self, row: int, vector: int) -> Expr:
        return ex.load(self._totals, self._place(row, vector), self._lanes)

    def _set_total(self, row: int, vector: int, total: Expr) -> None:
        self._b.store(self._totals, self._place(row, vector), total)

    def _place(self, row: int, vector: int) -> int:
        return row * self._method.panel.width + vector * self._lanes


def _tables(b: Builder, method: Method) -> list[Expr]:
    """The registers in which codes are looked up, if they are.

    A permutation ignores the upper bits of a code, so it beats a mask and a conversion as well.
    """
    form, lanes = method.panel.format, method.lanes
    if method.instructions and form.table:
        raised = np.array(form.table, np.int16) + method.excess
        return [_constant(b, np.resize(raised.astype(np.int8), 4 * lanes))]
    if method.instructions or not method.permute or not _is_short(form, lanes):
        return []
    levels = np.array(form.table or np.arange(1 << form.bits) - form.zero, np.float32)
    whole = np.resize(levels, max(len(levels), lanes))
    return [_constant(b, each) for each in whole.reshape(-1, lanes)]


def _is_short(form: BlockFormat, lanes: int) -> bool:
    return 1 << form.bits <= (2 * lanes if form.table else lanes)


def _constant(b: Builder, elements: Array) -> Expr:
    numbers: Sequence[float] = elements.tolist()
    memory = b.allocate(DType.of(elements), [len(numbers)], "table")
    for position, number in enumerate(numbers):
        b.write(memory, [position], number)
    return b.let(memory.load(0, lanes=len(numbers)), "table")
