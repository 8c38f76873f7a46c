"""An attention's two products. Both are a register tile whose left operand has any strides.

Scores are keys times turned queries, so a vector holds one key's score for several queries. Mixing
takes the weights one at a time from where they then lie, so its results need no turning back.
"""

from __future__ import annotations

from functools import cache

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.attention.weighing import larger
from treadle.kernels.cpu.dots import F32, Dot
from treadle.kernels.cpu.tiling import TileShape
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import accumulator

_UNROLLED = 4


def scoring_tile(frame: Frame, queries: Index) -> TileShape:
    """Keys by vectors of queries. Few queries go together, since a causal mask parts them."""
    rows = 8 if frame.target.vector_registers >= 32 else 4
    widths = [n for n in (3, 2) if tiling.tallest_tile(frame.target, n, F32).rows >= rows]
    vectors = 2 if frame.lanes >= 16 else widths[0]
    if isinstance(queries, int):
        vectors = min(vectors, max(-(-queries // frame.lanes), 1))
    return frame.pick("tile", TileShape(rows, vectors), (TileShape(rows, n) for n in widths))


def mixing_tile(frame: Frame, queries: Index, features: Index) -> TileShape:
    """Queries, of which a vector holds a whole number of tiles, by vectors of features."""
    needed = max(-(-features // frame.lanes), 1) if isinstance(features, int) else 4
    shapes = []
    for vectors in range(min(needed, 5), 0, -1):
        most = min(tiling.tallest_tile(frame.target, vectors, F32).rows, frame.lanes)
        rows = 8 if most >= 8 else 4
        if most >= rows:
            is_few = isinstance(queries, int) and 0 < queries < rows
            shapes.append(TileShape(ix.evaluate(queries, {}) if is_few else rows, vectors))
    return frame.pick("value_tile", tiling.fastest(shapes, needed), shapes)


def multiply(
    frame: Frame,
    dot: Dot,
    shape: TileShape,
    operands: tuple[Buffer, Buffer],
    depth: Index,
    sums: Buffer,
    adds: Index = 0,
    *,
    fading: Expr | None = None,
    peaks: Expr | None = None,
) -> None:
    """`sums[i, j] = sum over k of left[i, k] * right[k, j]`, where sizes count words.

    If `adds` is positive, the old sums are added, each row's times its number from `fading`.
    A product that never adds can instead raise `peaks` to the largest sum of each column.
    """
    left, right = operands
    strides = *left.strides, right.strides[0], sums.strides[0]
    tile = _Tile(
        shape,
        frame.lanes,
        dot,
        tuple(each if isinstance(each, int) else None for each in strides),
        depth % _UNROLLED == 0,
        ("peaks" if peaks else "") if adds == 0 else "fading" if fading else "adding",
    )
    pointers = left.address(0, 0), right.address(0, 0), sums.address(0, 0)
    unknown = (each for each in strides if not isinstance(each, int))
    callee = frame.callee(_tile_function(tile))
    frame.b.call(callee, *pointers, depth, adds, fading or peaks or pointers[2], *unknown)


@frozen
class _Tile:
    shape: TileShape
    lanes: int
    dot: Dot
    #: Both of the left operand, then the right one's and the sums'. None stands for a parameter.
    strides: tuple[int | None, ...]
    #: Whether the depth is a whole number of passes.
    is_exact: bool
    #: What follows the loop: nothing, "adding", "fading" or "peaks".
    ending: str

    @property
    def name(self) -> str:
        strides = "_".join("n" if each is None else str(each) for each in self.strides)
        loop = "by" if self.is_exact else "upto"
        return f"attend_{self.dot.left}_{self.shape}x{self.lanes}_{strides}_{loop}{self.ending}"


@cache
def _tile_function(tile: _Tile) -> Function:
    floats, lanes = ir.pointer_to(DType.f32), tile.lanes
    left, right, result, other = (Var(floats, x) for x in ("left", "right", "result", "other"))
    depth, adds = Symbol("depth"), Symbol("adds")
    strides = [Symbol("stride") if each is None else each for each in tile.strides]
    row_stride, k_stride, right_stride, result_stride = strides
    rows, columns = range(tile.shape.rows), range(0, tile.shape.vectors * lanes, lanes)
    b = Builder(tile.name)
    sums = {(i, j): accumulator(b, "add", DType.f32, lanes) for i in rows for j in columns}
    factors, vectors = b.variable(left, "factors"), b.variable(right, "vectors")

    def steps(count: int) -> None:
        for k in range(count):
            loaded = {j: b.let(ex.load(vectors, k * right_stride + j, lanes)) for j in columns}
            for i in rows:
                x = b.let(ex.splat(ex.load(factors, i * row_stride + k * k_stride), lanes), "x")
                for j, vector in loaded.items():
                    b.assign(sums[i, j], tile.dot.accumulate(sums[i, j], x, vector))
        b.assign(factors, ex.address(factors, count * k_stride))
        b.assign(vectors, ex.address(vectors, count * right_stride))

    with b.loop("pass", depth // _UNROLLED):
        steps(_UNROLLED)
    if not tile.is_exact:
        with b.loop("k", depth % _UNROLLED):
            steps(1)
    if tile.ending == "peaks":
        for j in columns:
            peak = b.let(ex.load(other, j, lanes), "peak")
            for i in rows:
                peak = b.let(larger(sums[i, j], peak), "peak")
            b.store(other, j, peak)
    elif tile.ending:
        with b.if_(ex.less(0, adds)):
            for i in rows:
                factor = b.let(ex.load(other, i)) if tile.ending == "fading" else 1
                for j in columns:
                    old = ex.load(result, i * result_stride + j, lanes)
                    b.assign(sums[i, j], ex.fma(old, factor, sums[i, j]))
    for (i, j), total in sums.items():
        b.store(result, i * result_stride + j, total)
    unknown = (each for each in strides if isinstance(each, Symbol))
    return Function(tile.name, (left, right, result, depth, adds, other, *unknown), b.finish())
