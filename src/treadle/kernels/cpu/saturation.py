"""Keeps products of bytes exact on x86 without VNNI.

`pmaddubsw` adds two neighbouring products in 16 bits, and saturates. That takes two weights whose
sum is beyond 128 and two activations whose sum is beyond 256. Few rectified activations are so
large, so a task lists the words that hold such a pair. The tile then runs at full speed, and for
each listed word the sums gain the difference between its exact products and what the tile added.
Where a block of rows has too many such words, it takes a careful tile, which needs no repair.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.cpu.dots import EVEN_BYTES, Dot
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_loop

_WORDS, _TABLE = ir.pointer_to(DType.i32), ir.pointer_to(DType.i64)
#: The fields of an entry in the list: its row, its place along the sum, and the word itself.
_ROW, _K, _WORD, _FIELDS = range(4)
#: Activations that add up to no more than this, times any i8 weights, fit in 16 bits.
_SAFE_SUM = 256
#: Repairing more than one word in this many would cost more than the careful tile does.
_WORDS_PER_REPAIR = 8


class LargePairs:
    """The listed words of a block of rows, which the tables locate as they do for a tile."""

    def __init__(
        self,
        frame: Frame,
        dot: Dot,
        a: Expr,
        rows: tuple[Buffer, Index],
        segments: Buffer,
        depth: Index,
    ) -> None:
        """`rows` is the table of their offsets, and how many of those are filled in."""
        (row_offsets, count), (segment_count,) = rows, segments.shape
        (capacity,), self._frame, self._dot = row_offsets.shape, frame, dot
        self._starts = frame.scratch("starts", [capacity + 1], DType.i64)
        most = capacity * segment_count * depth // _WORDS_PER_REPAIR + depth
        self._entries = frame.scratch("entries", [most + 1, _FIELDS], DType.i32)
        is_listed = frame.b.call_for(
            ir.I64,
            frame.callee(_list_function(dot, frame.lanes)),
            *(a, row_offsets.pointer, count, segments.pointer, segment_count, depth),
            *(self._starts.pointer, self._entries.pointer),
        )
        #: Then none is listed.
        self.are_many = frame.b.let(ex.apply("eq", is_listed, 0), "are_many")

    @contextmanager
    def if_any(self, first_row: Index, height: Index) -> Iterator[Callable[[Expr, Buffer], None]]:
        """A branch for a tile whose rows have listed words.

        Gives what corrects its finished sums, from the start of the panel.
        """
        frame, b = self._frame, self._frame.b
        start, end = (b.symbol(self._starts.load(first_row + n), "entry") for n in (0, height))

        def repair(panel: Expr, sums: Buffer) -> None:
            function = _repair_function(self._dot, frame.lanes, ix.evaluate(sums.strides[0], {}))
            entries = self._entries.address(start, 0), end - start
            b.call(frame.callee(function), *entries, panel, sums.address(0, 0), first_row)

        with b.if_(ex.less(start, end)):
            yield repair


def _is_large(word: Expr) -> Expr:
    """Whether either pair of bytes adds up to more than `_SAFE_SUM`."""
    even, odd = (ex.apply("and", x, EVEN_BYTES) for x in (word, ex.apply("shr", word, 8)))
    carried = ex.add(ex.add(even, odd), (511 - _SAFE_SUM) * 0x10001)
    return ex.apply("ne", ex.apply("and", carried, 512 * 0x10001), 0)


@cache
def _list_function(dot: Dot, lanes: int) -> Function:
    """Fills `entries`, and `starts` with each row's first entry and the end of the last.

    Gives 1, or else 0 with every row's entries empty if there would be too many.
    """
    a, entries = Var(_WORDS, "a"), Var(_WORDS, "entries")
    row_offsets, segment_offsets, starts = (
        Var(_TABLE, name) for name in ("row_offsets", "segment_offsets", "starts")
    )
    rows, segments, depth = Symbol("rows"), Symbol("segments"), Symbol("depth")
    b = Builder("large pairs")
    count = b.variable(ex.as_expr(0), "count")
    most = rows * segments * depth // _WORDS_PER_REPAIR
    with b.loop("row", rows) as row:
        b.store(starts, row, count)
        with b.loop("segment", segments) as segment:
            offset = ex.add(ex.load(row_offsets, row), ex.load(segment_offsets, segment))
            words = b.let(ex.address(a, b.symbol(offset, "offset", low=None)))
            largest = b.variable(ir.Const(Type(DType.i16, 2 * lanes), 0), "largest")

            def add_pairs(each: Lanes) -> None:
                loaded = b.let(ex.load(words, each.first, lanes, each.mask))
                sums = dot.pair_sums(loaded, ir.Const(loaded.type, 0x01010101))
                b.assign(largest, ex.apply("max", largest, sums))

            vector_loop(b, depth, lanes, add_pairs)
            has_large = ex.apply("lt", _SAFE_SUM, ex.reduce_lanes("max", largest))
            with b.if_(has_large), b.loop("k", depth) as k:
                # Every word is written and few are kept, which needs no branch.
                word, entry = b.let(ex.load(words, k)), b.symbol(count, "entry") * _FIELDS
                for field, index in ((_ROW, row), (_K, segment * depth + k)):
                    b.store(entries, entry + field, ex.convert(ex.as_expr(index), DType.i32))
                b.store(entries, entry + _WORD, word)
                b.assign(count, ex.add(count, ex.convert(_is_large(word), DType.i64)))
            with b.if_(ex.apply("lt", ex.as_expr(most), count)):
                with b.loop("row", rows + 1) as cleared:
                    b.store(starts, cleared, 0)
                b.return_(0)
    b.store(starts, rows, count)
    b.return_(1)
    parameters = a, row_offsets, rows, segment_offsets, segments, depth, starts, entries
    return Function(f"list_large_pairs_{lanes}", parameters, b.finish(), ir.I64)


@cache
def _repair_function(dot: Dot, lanes: int, width: int) -> Function:
    entries, sums = Var(_WORDS, "entries"), Var(_WORDS, "sums")
    panel, name = Var(ir.pointer_to(dot.right.stored), "panel"), f"repair_pairs_{width}"
    count, first_row = Symbol("count"), Symbol("first_row")
    careful = replace(dot, is_careful=True)
    b = Builder("large pairs")
    with b.loop("entry", count) as entry:
        row, k = (
            b.symbol(ex.convert(ex.load(entries, entry * _FIELDS + field), DType.i64), "place")
            for field in (_ROW, _K)
        )
        word = b.let(ex.splat(ex.load(entries, entry * _FIELDS + _WORD), lanes))
        for column in range(0, width, lanes):
            weights = b.let(dot.right.load(panel, k * width + column, lanes, None))
            place = (row - first_row) * width + column
            total = careful.accumulate(ex.load(sums, place, lanes), word, weights)
            added = dot.accumulate(ir.Const(word.type, 0), word, weights)
            b.store(sums, place, ex.sub(total, added))
    return Function(name + dot.right.suffix, (entries, count, panel, sums, first_row), b.finish())
