"""Chooses a tiling from a product's sizes, without running anything."""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.sizes import Values, roots_of
from treadle.kernels.choices import Choices
from treadle.kernels.gpu.gemm.tiling import (
    CROWDED_CHAIN,
    VECTOR_BYTES,
    Tiling,
    shared_bytes,
    widest,
)
from treadle.kernels.gpu.grid import power_of_two
from treadle.targets.dots import byte_dot_of
from treadle.targets.matrix import INSTRUCTIONS, MatrixInstruction
from treadle.targets.target import Gpu, Target

THREADS = 256
#: Up to this many rows or columns, a product is bound by reading its other operand.
SKINNY = 8
#: What a size that is known only at run time is taken to be.
TYPICAL_SIZE = 128
#: With this many of the largest tiles, their halved traffic is preferred to more workgroups.
ENOUGH_LARGE_TILES = 64
#: Operands up to this size stay in any GPU's L2 cache, so small tiles cost little traffic.
CACHED_BYTES = 1 << 21


def choose_tiling(
    target: Target,
    dtype: DType,
    sizes: tuple[Index, Index, Index, Index],
    along_depth: tuple[bool, bool],
    widths: tuple[int, int, int],
    may_flush: bool = False,
    choices: Choices | None = None,
) -> Tiling:
    """`sizes` are the batch, rows, columns and depth.

    `widths` are the widest vectors that suit the left operand, the right one and the result.
    """
    gpu = target.gpu
    assert gpu
    batch, rows, columns, depth = map(typical, sizes)
    tile = choose_tile(target, dtype, batch, rows, columns, sizes[3])
    if choices and min(rows, columns) > SKINNY:
        tiles = [*_large_tiles(dtype, sizes[3]), (64, 64), (32, 32)]
        tile = choices.pick("tile", tile, [_clipped(each, rows, columns) for each in tiles])
    matrix = instruction_for(gpu, dtype, may_flush) if min(tile) >= 16 else None
    tiling = spread(tile, THREADS, matrix, dtype)
    # A step takes a whole cache line of each row, and gives every thread something to load.
    in_flight = THREADS * VECTOR_BYTES // dtype.size * (2 if min(tile) <= SKINNY else 1)
    step = max(min(target.line_bytes // dtype.size, 32), min(in_flight // max(tile), 128))
    step = max(min(step, power_of_two(depth)), tiling.unit[2], 4)
    # Threads that the tile has no work for take a part of the depth.
    split = max(min(THREADS // tiling.threads, step // max(tiling.unit[2], 4)), 1)
    tiling = fit_vectors(replace(tiling, depth=step, local_split=split), along_depth, widths)
    if matrix and target.family.pairs_distant_lanes and matrix.a.lane_bits[4] != "-":
        # Lanes 0-3 are served with 20-23, which read the next vector along k.
        left, right = (tiling.padding[side] * (1 + along_depth[side]) for side in (0, 1))
        tiling = replace(tiling, padding=(left, right))
    high = ix.ceildiv(sizes[1], tile[0])
    tiling = replace(tiling, mapping=widest(high, 8) if isinstance(high, int) else 1)
    fits = shared_bytes(tiling, dtype, along_depth) <= gpu.shared_bytes
    if dtype is DType.i8:
        tiling = replace(tiling, dot=byte_dot_of(target))
    return tiling if fits else replace(tiling, double_buffer=False)


def instruction_for(gpu: Gpu, dtype: DType, may_flush: bool = False) -> MatrixInstruction | None:
    """With `may_flush`, the chip's own even if it takes subnormal numbers as zero."""
    offered = (INSTRUCTIONS[name] for name in gpu.matrix_instructions)
    suited = (each for each in offered if not (may_flush and each.is_widened))
    return next((each for each in suited if each.dtype is dtype), None)


def spread(
    tile: tuple[int, int],
    threads: int,
    matrix: MatrixInstruction | None,
    dtype: DType,
) -> Tiling:
    """Shares a tile among at most `threads`, so that each part is as square as it can be."""
    unit = matrix.shape if matrix else (1, 1, 1)
    workers, least = (threads // matrix.wave_size, 1) if matrix else (threads, 4)
    repeats, grid = [tile[0] // unit[0], tile[1] // unit[1]], [1, 1]
    while grid[0] * grid[1] < workers and repeats[0] * repeats[1] > least:
        side = max((0, 1), key=lambda side: (repeats[side] > 1, repeats[side] * unit[side]))
        repeats[side] //= 2
        grid[side] *= 2
    # One vector of padding moves each run to other banks, and keeps it aligned.
    per_vector = VECTOR_BYTES // dtype.size
    return Tiling(
        matrix.name if matrix else None,
        (repeats[0], repeats[1]),
        (grid[0], grid[1]),
        depth=unit[2],
        vector_width=per_vector,
        padding=(per_vector, per_vector),
    )


def fit_vectors(
    tiling: Tiling, along_depth: tuple[bool, bool], widths: tuple[int, int, int]
) -> Tiling:
    left, right = (
        min(widths[side], tiling.depth if along_depth[side] else tiling.tile[side])
        for side in (0, 1)
    )
    return replace(tiling, read_widths=(left, right), store_width=min(widths[2], tiling.tile[1]))


def typical(size: Index) -> int:
    if isinstance(size, int):
        return size
    guesses = Values(dict.fromkeys(roots_of(size), TYPICAL_SIZE))
    if len(guesses) > 1:
        # The first of several is likely to be a batch, and small.
        guesses[min(guesses, key=lambda symbol: symbol.key)] = 1
    return max(ix.evaluate(size, guesses), 1)


def choose_tile(
    target: Target, dtype: DType, batch: int, rows: int, columns: int, depth: Index
) -> tuple[int, int]:
    gpu = target.gpu
    assert gpu

    def clipped(high: int, wide: int) -> tuple[int, int]:
        return _clipped((high, wide), rows, columns)

    def count(tile: tuple[int, int]) -> int:
        return batch * -(-rows // tile[0]) * -(-columns // tile[1])

    if min(rows, columns) <= SKINNY:
        # The long operand is read once whatever the tile, so have many, each a cache line wide.
        return clipped(target.line_bytes // 4, target.line_bytes // 4)
    for tile in (clipped(*each) for each in _large_tiles(dtype, depth)):
        is_full = count(tile) * tile[0] * tile[1] <= 1.25 * batch * rows * columns
        if is_full and count(tile) >= min(gpu.compute_units, ENOUGH_LARGE_TILES):
            return tile
    is_cached = batch * (rows + columns) * typical(depth) * dtype.size <= CACHED_BYTES
    if is_cached and 2 * count(clipped(64, 64)) <= gpu.compute_units:
        return clipped(32, 32)
    return clipped(64, 64)


def _large_tiles(dtype: DType, depth: Index) -> list[tuple[int, int]]:
    # A large tile of f64 would take half of the registers for its sums alone.
    large = [(128, 128), (128, 64)] if dtype.size < 8 else []
    # So would the largest of any dtype, where a deep sum needs two sets of them.
    return large if ix.at_most(depth, CROWDED_CHAIN) else large[1:]


def _clipped(tile: tuple[int, int], rows: int, columns: int) -> tuple[int, int]:
    return min(tile[0], power_of_two(rows)), min(tile[1], power_of_two(columns))
