"""Multiplies two pixels' channels that are not zero, with AVX-512.

It takes those that only the first has, then those of both, then the second's. The weights of a step
stay in the first-level cache, from which they load as fast as they are multiplied. So with no zeros
at all it is about as fast as the register tile.
"""

from __future__ import annotations

from functools import cache

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.loops.vectorize import accumulator

#: The channels of a step, which have a bit each in a word.
STEP = 64
LANES = 16


def nonzero_bits(vector: Expr) -> Expr:
    signs = ex.select(ex.apply("ne", vector, 0), ir.Const(Type(DType.i8, LANES), -1), 0)
    bits = ir.Intrinsic(Type(DType.u32), "llvm.x86.sse2.pmovmskb.128", (signs,))
    return ex.convert(bits, DType.u64)


@cache
def tile_function(width: int) -> Function:
    """One step of a pair's sums, to which it `adds` if that is positive.

    It first asks for some vectors of two stretches of memory. The first is the next step's weights,
    for which the first-level cache has no room.
    """
    floats = ir.pointer_to(DType.f32)
    inputs, weights, sums = (Var(floats, name) for name in ("inputs", "weights", "sums"))
    masks, adds = Var(ir.pointer_to(DType.u64), "masks"), Symbol("adds")
    streams = [(Var(floats, "ahead"), Symbol("vectors")) for _ in range(2)]
    b, columns = Builder("sparse_tile"), range(0, width, LANES)
    for (pointer, vectors), level in zip(streams, (2, 1), strict=True):
        with b.loop("vector", vectors) as vector:
            b.prefetch(pointer, vector * LANES, level=level)
    totals = {(row, j): accumulator(b, "add", DType.f32, LANES) for row in (0, 1) for j in columns}

    def add_channels(mask: Expr, *rows: int) -> None:
        left = b.variable(mask, "left")
        with b.while_(ex.apply("ne", left, 0)):
            lowest = ir.Intrinsic(left.type, "llvm.cttz.i64", (left, ir.Const(ir.BOOL, 1)))
            k = b.symbol(ex.convert(lowest, DType.i64), "k", 0, STEP - 1)
            b.assign(left, ex.apply("and", left, ex.sub(left, 1)))
            factors = [b.let(ex.splat(ex.load(inputs, row * STEP + k), LANES)) for row in rows]
            for j in columns:
                weight = b.let(ex.load(weights, k * width + j, LANES), "weight")
                for row, factor in zip(rows, factors, strict=True):
                    b.assign(totals[row, j], ex.fma(factor, weight, totals[row, j]))

    first, second = (b.let(ex.load(masks, row)) for row in (0, 1))
    both = b.let(ex.apply("and", first, second), "both")
    add_channels(ex.apply("xor", first, both), 0)
    add_channels(both, 0, 1)
    add_channels(ex.apply("xor", second, both), 1)
    with b.if_(ex.less(0, adds)):
        for (row, j), total in totals.items():
            b.assign(total, ex.add(total, ex.load(sums, row * width + j, LANES)))
    for (row, j), total in totals.items():
        b.store(sums, row * width + j, total)
    fetched = (each for stream in streams for each in stream)
    return Function(
        f"sparse_tile_{width}", (inputs, masks, weights, sums, adds, *fetched), b.finish()
    )
