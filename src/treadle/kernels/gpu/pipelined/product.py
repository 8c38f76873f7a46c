"""The kernel of a product. While a step is multiplied, later ones are being copied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import pointer_to
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.gemm.choice import SKINNY, instruction_for, typical
from treadle.kernels.gpu.gemm.kernel import count_tiles, find_tile
from treadle.kernels.gpu.gemm.staging import bounded
from treadle.kernels.gpu.gemm.tiling import CROWDED_CHAIN, widest
from treadle.kernels.gpu.operands import in_tiles, vector_width, width_of
from treadle.kernels.gpu.pipelined.choice import pipelines
from treadle.kernels.gpu.pipelined.copies import Copies, Piece, copies_for
from treadle.kernels.gpu.pipelined.sums import (
    THREADS_PER_ROW,
    CoreSums,
    Sums,
    WaveSums,
    drained_elements,
)
from treadle.kernels.gpu.pipelined.tiles import (
    PIECE,
    ROW,
    Copier,
    Tile,
    lies_in_pieces,
    shuffle_pieces,
)
from treadle.kernels.product import FusedProduct, Product, View
from treadle.targets import direct_loads, ptx

HALVES = DType.f16, DType.bf16


def suits(frame: Frame, fused: FusedProduct) -> bool:
    """A deeper sum must be added in blocks, for which the registers have no room."""
    is_plain = fused.weights is None or fused.weights.format.stored is fused.dtype
    is_wide = min(typical(fused.rows), typical(fused.columns)) > SKINNY
    is_shallow = isinstance(fused.depth, int) and fused.depth <= CROWDED_CHAIN
    if not (fused.dtype in HALVES and is_plain and is_wide and is_shallow):
        return False
    if not direct_loads.has(frame.target):
        return ptx.has(frame.target, "copy")
    # For any other tensor, the kernel that fetches into registers a step ahead hides more.
    tensors = [(fused.left, fused.rows), (fused.right, fused.columns)][: 1 if fused.weights else 2]
    return all(
        width_of(view) == PIECE and lies_in_pieces(frame.b, view, fused.dtype, (lines, fused.depth))
        for view, lines in tensors
    )


def build(frame: Frame, fused: FusedProduct, is_turned: bool) -> None:
    """If the result's rows are neighbours in memory, the product `is_turned`."""
    b, result, dtype = frame.b, frame.result, fused.dtype
    product: Product = fused.transposed() if is_turned else fused
    sizes = map(typical, (product.batch, product.rows, product.columns, product.depth))
    best, *others = pipelines(frame.target, *sizes)
    pipeline = frame.pick("pipeline", best, others)
    high, wide = count_tiles(product, pipeline.shape)
    threads = pipeline.rows * THREADS_PER_ROW
    task, thread = frame.split_into_workgroups(product.batch * high * wide, threads)
    mapping = widest(high, 8) if isinstance(high, int) and typical(wide) > 8 else 1
    batch, *place = find_tile(b, product, pipeline.shape, mapping, task)

    drained = drained_elements(*pipeline.shape) * result.dtype.size
    capacity = max(pipeline.stages * pipeline.stage_bytes, drained) // dtype.size
    shared = b.allocate(dtype, [capacity], "tiles", "shared").pointer
    copies, feeds = copies_for(b, frame.target, thread), list[_Feed]()
    views = (fused.right, fused.left) if is_turned else (fused.left, fused.right)
    for side, view in enumerate(views):
        ring = Buffer(
            ex.address(shared, side * pipeline.rows * ROW),
            (pipeline.stages, pipeline.shape[side] * ROW),
            (pipeline.stage_bytes // dtype.size, 1),
        )
        kind = _Weights if view is fused.right and fused.weights else _Tensor
        feeds.append(kind(frame, fused, view, ring, (batch, place[side]), copies, threads))
    sums = _new_sums(frame, dtype, pipeline.shape, thread)
    _walk_depth(frame, pipeline.stages, feeds, sums, ix.ceildiv(product.depth, ROW))

    top, left = place[0] * pipeline.rows, place[1] * pipeline.columns
    run = result.shape[fused.axes[not is_turned]]
    sums.drain(
        ex.reinterpret(shared, pointer_to(result.dtype, "shared")),
        min(vector_width(size, result.dtype) for size in (run, product.columns)),
        (product.rows - top, product.columns - left),
        lambda row, column, total: product.write(batch, top + row, left + column, total),
    )


def _new_sums(frame: Frame, dtype: DType, shape: tuple[int, int], thread: Index) -> Sums:
    if not direct_loads.has(frame.target):
        return WaveSums(frame.b, shape, thread, across=2)
    matrix = frame.target.gpu and instruction_for(frame.target.gpu, dtype)
    assert matrix
    return CoreSums(frame.b, shape, thread, matrix)


def _walk_depth(frame: Frame, stages: int, feeds: list[_Feed], sums: Sums, steps: Index) -> None:
    # A stage is filled again once every wave has passed a barrier after it was multiplied.
    b, ahead = frame.b, stages if ix.at_most(steps, stages) else stages - 1
    early: list[_Feed] = [feed for feed in feeds if isinstance(feed, _Weights)]
    late, copies = [feed for feed in feeds if feed not in early], feeds[0].copies

    def start(step: Index, chosen: list[_Feed]) -> None:
        if not ix.at_most(steps, step):
            with b.if_(ex.less(step, steps)):
                step = bounded(b, step, "next", steps)
                for feed in chosen:
                    feed.start(step)

    def refill(step: Index, chosen: list[_Feed]) -> None:
        start(step, chosen)
        copies.commit()

    with b.loop("early", ahead) as step:
        start(step, early)
    frame.await_inputs()
    with b.loop("first", ahead) as step:
        refill(step, late)
    with b.loop("step", steps) as step:
        copies.wait(ahead - 1)
        b.barrier()
        left, right = (feed.tile(step) for feed in feeds)
        sums.accumulate(left, right, partial(refill, step + ahead, late + early))


@dataclass(eq=False)
class _Feed(ABC):
    """Brings an operand's tiles, one for each step, into a ring of stages."""

    frame: Frame
    fused: FusedProduct
    view: View
    ring: Buffer
    #: The batch, and which tile of the operand's lines this workgroup takes.
    place: tuple[Index, Index]
    copies: Copies
    threads: int

    def __post_init__(self) -> None:
        self._stages, elements = (ix.evaluate(size, {}) for size in self.ring.shape)
        self._lines, self._along_depth = elements // ROW, True

    @abstractmethod
    def start(self, step: Index) -> None:
        """Begins the copies of a step's tile."""

    def tile(self, step: Index) -> Tile:
        """It may be read after the barrier that follows the wait for this step's copies."""
        stage = bounded(self.frame.b, step % self._stages, "stage", self._stages)
        return Tile(self.ring.address(stage, 0), self._along_depth)


class _Tensor(_Feed):
    """It is read through the prologue."""

    def __post_init__(self) -> None:
        super().__post_init__()
        fused, view = self.fused, self.view
        self._limits = fused.rows if view is fused.left else fused.columns, fused.depth
        self._copier = Copier(self.copies, view, width_of(view), self._lines, self.threads)
        self._along_depth = self._copier.along_depth

    def start(self, step: Index) -> None:
        batch, panel = self.place
        first = panel * self._lines, step * ROW
        self._copier.copy(self.tile(step).pointer, batch, first, self._limits)


class _Weights(_Feed):
    """They are packed as whole tiles."""

    def __post_init__(self) -> None:
        super().__post_init__()
        along_depth = replace(self.fused, right=replace(self.view, along_depth=True))
        self._tiles = in_tiles(self.frame, along_depth, self._lines, ROW, shuffle_pieces)

    def start(self, step: Index) -> None:
        tile, packed = self.tile(step).pointer, self._tiles.address(*self.place, step, 0, 0)
        own = ex.address(packed, self.copies.thread * PIECE)
        firsts = range(0, self._lines * ROW, self.threads * PIECE)
        self.copies.start([Piece(ex.address(tile, n), ex.address(own, n)) for n in firsts])
