"""Chooses the pieces of a matrix product that stay in the caches."""

from __future__ import annotations

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.halves import panels_of
from treadle.kernels.cpu.reading import Reading
from treadle.kernels.cpu.tiling import TileShape
from treadle.kernels.frame import Frame
from treadle.kernels.product import FusedProduct


@frozen
class Blocking:
    tile: TileShape
    #: A step of the sum covers this many segments, or this much of one.
    step_segments: int
    step_depth: int
    #: Elements of cache for a block of rows, and for the sums that wait between steps.
    rows_budget: int
    sums_budget: int
    #: Where the weights stay in the cache and the rows stream past them: the rows in a block.
    resident_rows: int | None


def choose_blocking(frame: Frame, product: FusedProduct, reading: Reading) -> Blocking:
    """Two panels, a block of rows and the waiting sums share the second-level cache."""
    left = reading.left
    if panels := panels_of(frame):
        tile = panels.tile
    else:
        tile = tiling.pick_tile(frame, product.columns, dot=reading.dot, may_widen=True)
    kibibytes = min(frame.target.l2_bytes // 1024, 1024)
    cache = frame.pick("cache", kibibytes, (kibibytes // 2, kibibytes * 3 // 2))
    cache *= 1024 // reading.dot.total.size
    deepest = min(cache * 3 // 16 // (tile.vectors * frame.lanes), 1024)
    if ix.at_most(256, left.segments * left.depth):
        deepest = frame.pick("depth", deepest, (192, 1536))
    depth = left.depth if isinstance(left.depth, int) else deepest
    if left.segments * depth > deepest:
        deepest = deepest * 2 // 3
    segments = max(deepest // depth, 1)
    while left.segments % segments:
        segments -= 1
    if reading.interleaved > 1:
        segments = left.segments
        deepest = max(deepest // segments // 16, 1) * 16
    steps = -(-depth // deepest)
    step_depth = min(-(-depth // (16 * steps)) * 16, depth)
    resident_rows = None
    is_one_step = not left.is_staged and step_depth == left.depth
    if is_one_step and product.weights and not reading.writes_planes:
        columns = ix.evaluate(product.columns, {})
        if depth * columns <= cache * 3 // 8 and ix.at_most(depth + columns, product.rows):
            rows = max(cache // 16 // (depth + columns), 2 * tile.rows)
            resident_rows = frame.pick("resident_rows", rows, (4 * rows, None))
    return Blocking(tile, segments, step_depth, cache * 2 // 5, cache * 2 // 5, resident_rows)
