"""Turns square blocks of elements in registers, so that rows become columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Stmt, Type, Var
from treadle.kernels.cpu.plain import Strided, plain_loads, plain_stores
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_loop

#: Only bits are moved, so one function serves all dtypes of a size.
_CARRIERS = {1: DType.u8, 2: DType.u16, 4: DType.f32, 8: DType.f64}
#: Within so many bytes, every processor interleaves two vectors in one instruction.
_SEGMENT_BYTES = 16


def in_blocks(
    frame: Frame, outer: Index, inner: Index, body: Callable[[Lanes, Lanes], None]
) -> None:
    """Builds `body` for each pair of vectors of two ranges."""
    b, count = frame.b, frame.lanes
    vector_loop(b, outer, count, lambda first: vector_loop(b, inner, count, partial(body, first)))


def turn(
    frame: Frame,
    loads: Index,
    load: Callable[[Index], Expr],
    stores: Index,
    store: Callable[[Index, Expr], None],
) -> None:
    """Loads some rows of a square block, and stores some of its columns. Both are by number.

    A side goes through the stack unless it is only a whole block of plain accesses.
    """
    b, row = frame.b, Symbol("row", 0, frame.lanes - 1)
    with b.capture() as loading:
        loaded = b.let(load(row))
    dtype, count = loaded.type.dtype, loaded.type.lanes
    stored = Var(loaded.type, "column")
    with b.capture() as storing:
        store(row, stored)
    source = plain_loads(loading, loaded, row) if loads == count else None
    destination = plain_stores(storing, stored, row) if stores == count else None

    def on_stack() -> Strided:
        return Strided(b.allocate(dtype, [count, count]).pointer, 0, count)

    def repeat(times: Index, statements: Sequence[Stmt]) -> None:
        if statements:
            b.add(ir.For(row, 0, times, tuple(statements), source=b.source))

    if source:
        loading = _prefetches(loading)
    else:
        source = on_stack()
        loading.append(ir.Store(source.pointer, row * count, loaded, source=b.source))
    if destination:
        storing = _prefetches(storing)
    else:
        destination = on_stack()
        column = ex.load(destination.pointer, row * count, count)
        storing.insert(0, ir.Let(stored, column, source=b.source))
    repeat(loads, loading)
    transpose(frame, count, source.start, source.stride, destination.start, destination.stride)
    repeat(stores, storing)


def transpose(
    frame: Frame, count: int, source: Expr, source_stride: Index, destination: Expr, stride: Index
) -> None:
    """Writes the transpose of a square block."""
    carrier = _CARRIERS[source.type.dtype.size]
    source, destination = (ex.reinterpret(x, ir.pointer_to(carrier)) for x in (source, destination))
    function = frame.callee(_transpose_function(count, carrier))
    frame.b.call(function, source, source_stride, destination, stride)


def _prefetches(statements: Sequence[Stmt]) -> list[Stmt]:
    return [each for each in statements if isinstance(each, ir.Prefetch)]


@cache
def _transpose_function(count: int, dtype: DType) -> Function:
    source, destination = (Var(ir.pointer_to(dtype), name) for name in ("source", "destination"))
    source_stride, stride = Symbol("source_stride", None), Symbol("stride", None)
    b = Builder("transpose")
    rows = [b.let(ir.Load(Type(dtype, count), source, n * source_stride)) for n in range(count)]
    for row, vector in enumerate(transposed(b, rows)):
        b.store(destination, row * stride, vector)
    parameters = source, source_stride, destination, stride
    return Function(f"transpose_{count}_{dtype}", parameters, b.finish())


def transposed(b: Builder, rows: Sequence[Expr]) -> Sequence[Expr]:
    """Interleaving turns the small squares of a segment. Then whole segments change places."""
    count = len(rows)
    lanes, side = range(count), min(_SEGMENT_BYTES // rows[0].type.dtype.size, count)

    def interleaved(row: int) -> Expr:
        first, half = row - row % side + row % side // 2, row % 2 * side // 2
        order = (n - n % side + half + n % side // 2 + n % 2 * count for n in lanes)
        return b.let(ex.shuffle(rows[first], rows[first + side // 2], tuple(order)))

    def swapped(row: int, bit: int) -> Expr:
        order = ((n - bit + count if n & bit else n) + (row & bit) for n in lanes)
        return b.let(ex.shuffle(rows[row & ~bit], rows[row | bit], tuple(order)))

    for bit in (1 << shift for shift in range(count.bit_length() - 1)):
        rows = [interleaved(row) if bit < side else swapped(row, bit) for row in lanes]
    return rows
