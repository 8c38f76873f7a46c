"""The loop IR of a library's kernels.

With GlobalSplitU, each part of K writes its sums to a workspace. A second kernel adds them in
order, and applies alpha and beta. So results are the same in every run.
"""

from __future__ import annotations

import math

from treadle.frozen import frozen
from treadle.gemm.arguments import SUM_THREADS
from treadle.gemm.assertions import allowed_values
from treadle.gemm.given import Given
from treadle.gemm.matrices import Epilogue, operand
from treadle.gemm.problem import ProblemType
from treadle.gemm.solution import Solution
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Type
from treadle.kernels.gpu import gemm
from treadle.kernels.gpu.gemm.staging import bounded
from treadle.loops.vectorize import Lanes
from treadle.targets.matrix import accumulator_of


@frozen
class PartSums:
    """Stands for a second kernel of the solutions that have GlobalSplitU."""

    kind: ProblemType
    #: Of D, for each workgroup.
    elements: int


def build_kernel(recipe: Solution | PartSums, name: str) -> ir.Function:
    return _product(recipe, name) if isinstance(recipe, Solution) else _part_sums(recipe, name)


def _product(solution: Solution, name: str) -> ir.Function:
    kind, tiling, parts = solution.kind, solution.tiling, solution.global_split
    b = Builder("gemm")
    given = Given(b, kind, solution.conditions, "d" if parts > 1 else None)
    m, n, k = given["m"] * kind.scalar.parts, given["n"], given["k"] * kind.element("a").parts
    workgroup, thread = Symbol("workgroup"), Symbol("thread", 0, tiling.threads - 1)
    batch, tile, part = _place(b, solution, given, workgroup)
    first, depth = _share_of_depth(b, k, part, solution)

    def write_part(_: Index, j: Index, i: Index, total: Expr) -> None:
        position = ix.ravel((part, batch, j, i), (parts, given["batch"], n, m))
        b.store(given.workspace, position, total)

    left, right = (operand(b, kind, given, matrix, batch, first) for matrix in "ba")
    write = Epilogue(b, kind, given, batch) if parts == 1 else write_part
    gemm.build(
        b, gemm.Product(1, n, m, depth, kind.dtype, left, right, write), tiling, tile, thread
    )
    parameters = workgroup, thread, *given.parameters
    return ir.Function(name, parameters, b.finish(), None, True, tiling.threads)


def _place(b: Builder, solution: Solution, given: Given, x: Index) -> tuple[Index, Index, Index]:
    """A workgroup's batch, its tile in that, and its part of K."""
    parts, (high, wide, _) = solution.global_split, solution.tile
    down, across = ix.ceildiv(given["m"], high), ix.ceildiv(given["n"], wide)
    if solution.kind.convention == "treadle":
        batch, tile, part = ix.unravel(x, (given["batch"], down * across, parts))
    else:
        y, batch = (_workgroup(b, axis) for axis in "yz")
        tile, part = y // parts * down + x, y % parts
    return bounded(b, batch, "batch", given["batch"]), tile, bounded(b, part, "part", parts)


def _workgroup(b: Builder, axis: str) -> Index:
    number = ir.Intrinsic(Type(DType.u32), f"llvm.amdgcn.workgroup.id.{axis}", ())
    return b.symbol(ex.convert(number, DType.i64), axis, 0, (1 << 32) - 1)


def _share_of_depth(b: Builder, k: Index, part: Index, solution: Solution) -> tuple[Index, Index]:
    """Where a part of K starts, and its length. Each starts at a whole step."""
    parts, step = solution.global_split, solution.tiling.depth
    if parts == 1:
        return 0, k
    most = allowed_values("k", solution.conditions)[1] * solution.kind.element("a").parts
    unit = math.gcd(step, *[factor for _, factor in ix.terms_of(k)])
    share = ix.ceildiv(k, parts * step) * (step // unit)
    first = b.symbol(ix.minimum(part * share, k // unit), "first", 0, most // unit)
    longest = ix.ceildiv(most, parts * step) * step
    length = b.symbol(ix.minimum(share, k // unit - first), "length", 0, longest // unit)
    return first * unit, length * unit


def _part_sums(recipe: PartSums, name: str) -> ir.Function:
    b, kind, width = Builder("gemm"), recipe.kind, recipe.kind.scalar.parts
    given = Given(b, kind, (), "a")
    shape = given["batch"], given["n"], given["m"]
    workgroup, thread = Symbol("workgroup"), Symbol("thread", 0, SUM_THREADS - 1)
    with b.loop("turn", -(-recipe.elements // SUM_THREADS)) as turn:
        own, count = turn * SUM_THREADS + thread, ix.product(shape)
        element = workgroup * recipe.elements + own
        with b.if_(ex.both(ex.less(own, recipe.elements), ex.less(element, count))):
            total = b.variable(ir.Const(Type(accumulator_of(kind.dtype), width), 0), "total")
            with b.loop("part", given["k"]) as part:
                term = ex.load(given.workspace, (part * count + element) * width, width)
                b.assign(total, ex.add(total, term))
            places = zip(ix.unravel(element, shape), ("batch", "j", "i"), shape, strict=True)
            batch, j, i = (bounded(b, *each) for each in places)
            write = Epilogue(b, kind, given, batch)
            if width == 1:
                write(batch, j, i, total)
            else:
                Lanes(b, width, i * width).run(lambda at, sum_: write(batch, j, at, sum_), total)
    parameters = workgroup, thread, *given.parameters
    return ir.Function(name, parameters, b.finish(), None, True, SUM_THREADS)
