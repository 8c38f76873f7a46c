"""Rounds runs of floats to signed bytes, each run with a scale of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.cpu.blocks.instructions import LARGEST

#: Added to a small number, this leaves the nearest integer in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
#: The bits of the least size that a run is taken to have, 2 ** -119. Its scale is just normal.
_LEAST_BITS = 8 << 23


@frozen
class Rounding:
    run: int
    lanes: int
    #: Each run also gets its sum: as an i32 times this, or with None as the f32 that it stands for.
    sum_factor: int | None

    @property
    def name(self) -> str:
        factor = "scaled" if self.sum_factor is None else str(self.sum_factor).replace("-", "minus")
        return f"round_runs_of{self.run}_sums_{factor}"

    @property
    def sum_dtype(self) -> DType:
        return DType.f32 if self.sum_factor is None else DType.i32


@cache
def rounding_function(rounding: Rounding) -> Function:
    """Takes a vector's count of runs at a time, so that one division serves them all.

    Sizes are compared by their bits, so a run that is not finite gets a scale that is not.
    """
    run, lanes, b = rounding.run, rounding.lanes, Builder("round")
    floats, scales = (Var(ir.pointer_to(DType.f32), name) for name in ("floats", "scales"))
    codes = Var(ir.pointer_to(DType.i8), "codes")
    sums, batches = Var(ir.pointer_to(rounding.sum_dtype), "sums"), Symbol("batches")
    integers, reals = Type(DType.i32, lanes), Type(DType.f32, lanes)
    inverses = b.allocate(DType.f32, [lanes], "inverses")
    by_run = b.allocate(DType.i32, [lanes, lanes], "by_run")

    def combined(operation: str, term: Callable[[int], Expr]) -> Expr:
        total = term(0)
        for start in range(lanes, run, lanes):
            total = b.let(ex.apply(operation, total, term(start)))
        return total

    def across_lanes(operation: str) -> Expr:
        """Lane n of the result combines the lanes of run n."""
        vectors = [b.let(by_run.load(n, 0, lanes=lanes)) for n in range(lanes)]
        halves = [tuple(range(first, 2 * lanes, 2)) for first in (0, 1)]
        while len(vectors) > 1:
            vectors = [
                b.let(ex.apply(operation, *(ex.shuffle(low, high, each) for each in halves)))
                for low, high in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    def size(start: int) -> Expr:
        bits = ex.reinterpret(ex.load(floats, (first + nth) * run + start, lanes), integers)
        return ex.apply("and", bits, DType.i32.highest)

    def rounded(start: int) -> Expr:
        place = (first + nth) * run + start
        biased = ex.fma(ex.load(floats, place, lanes), inverses.load(nth), _ROUNDER)
        bits = b.let(ex.reinterpret(biased, integers))
        b.store(codes, place, ex.convert(bits, DType.i8))
        return bits

    with b.loop("batch", batches) as batch:
        first = batch * lanes
        with b.loop("run", lanes) as nth:
            b.write(by_run, [nth, 0], combined("max", size))
        largest = b.let(ex.reinterpret(ex.apply("max", across_lanes("max"), _LEAST_BITS), reals))
        scale = b.let(ex.mul(largest, 1 / LARGEST), "scale")
        b.store(scales, first, scale)
        b.write(inverses, [0], ex.apply("div", LARGEST, largest))
        with b.loop("run", lanes) as nth:
            total = combined("add", rounded)
            if rounding.sum_factor != 0:
                b.write(by_run, [nth, 0], total)
        if rounding.sum_factor != 0:
            total = ex.sub(across_lanes("add"), ex.mul(ir.Const(integers, _ROUNDER_BITS), run))
            if rounding.sum_factor is None:
                b.store(sums, first, ex.mul(ex.convert(total, DType.f32), scale))
            else:
                b.store(sums, first, ex.mul(total, rounding.sum_factor))
    return Function(rounding.name, (floats, codes, scales, sums, batches), b.finish())
