"""A few rows by a matrix of blocks, at the speed of memory.

Weights go from memory straight to the registers that multiply them, and the first are on their way
before the rows are read. A thread has one column, and one *slice* of its depth. The slices meet in
shared memory, so no second kernel adds them up.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type, Var
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.blocks.layout import CHUNK, PANEL, Panels
from treadle.kernels.gpu.blocks.rows import PIECE, Rows, block_of, matrix_of, takes_bytes
from treadle.kernels.gpu.blocks.runs import F32, I32, Run, Weights
from treadle.kernels.gpu.gemm.registers import join
from treadle.kernels.gpu.gemm.staging import SharedTile, bounded
from treadle.kernels.gpu.gemm.tiling import widest
from treadle.kernels.gpu.grid import THREADS, power_of_two
from treadle.targets.dots import DOTS, byte_dot_of

#: The bytes of weights that a thread has in flight, if its workgroup has a compute unit to itself.
HELD_BYTES = 160
#: The shared memory for the rows. Their factors and the slices' sums take the rest.
STAGED_BYTES = 32 << 10
#: The pieces of a row that a thread loads together, and the steps that it asks the cache for.
MOST_TURNS, MOST_PREFETCHED = 4, 4


@frozen
class Spread:
    """How a workgroup's threads share its weights."""

    panels: int
    slices: int
    #: In each step, a thread takes `runs` runs of `length` weights.
    runs: int
    length: int
    #: The steps for which shared memory holds the rows.
    staged_steps: int
    #: More workgroups than a compute unit gets, so that the next kernel's fit beside them.
    resident: int

    @property
    def threads(self) -> int:
        return self.panels * PANEL * self.slices

    @property
    def step(self) -> int:
        return self.slices * self.runs * self.length


def choose_spread(layout: Panels, rows: int, dtype: DType, compute_units: int) -> Spread:
    """Each workgroup reads the rows again, so have as few as fill the GPU about twice."""
    panels = max(n for n in (1, 2, 4, 8) if n == 1 or layout.panels >= 1.8 * n * compute_units)
    sharers = 1 if layout.panels <= compute_units else 2
    slices = max(min(THREADS // (panels * PANEL), power_of_two(layout.chunks)), 4 // panels)
    # A byte of a row brings up to half a byte of factors.
    staged = STAGED_BYTES // (rows * max(dtype.size, 2)) // CHUNK
    most = min(max(int(HELD_BYTES / sharers / layout.chunk_bytes), 1), staged // slices)
    each = -(-layout.chunks // slices)
    chunks = widest(layout.chunks, 1 << min(most, each).bit_length() - 1)
    runs = min(most // chunks, -(-each // chunks))
    steps = min(-(-each // (runs * chunks)), staged // (slices * runs * chunks))
    # A row of more than one piece for each thread needs more registers on its way in.
    resident = 2 * sharers if layout.shape[1] <= THREADS * PIECE else 1 + sharers
    return Spread(panels, slices, runs, chunks * CHUNK, steps, resident if rows == 1 else 1)


def build(frame: Frame, rows: int, wanted: Index) -> None:
    """A workgroup takes `rows` rows. There is none if `wanted` is 0, and not 1."""
    b, gpu, (layout, pointer) = frame.b, frame.target.gpu, matrix_of(frame)
    assert gpu
    dtype = DType.i8 if takes_bytes(frame, layout.format) else F32
    spread = choose_spread(layout, rows, dtype, gpu.compute_units)
    frame.resident = spread.resident
    wide = -(-layout.panels // spread.panels)
    high = ix.ceildiv(ix.product(frame.result.shape[:-1]), rows) if rows > 1 else 1
    task, thread = frame.split_into_workgroups(wide * high * wanted, spread.threads)
    # Workgroups that read the same weights run together.
    across, down = bounded(b, task // high, "across", wide), bounded(b, task % high, "down", high)
    shape = spread.panels, spread.slices, PANEL
    own_panel, slice_, within = (
        bounded(b, at, "place", size)
        for at, size in zip(ix.unravel(thread, shape), shape, strict=True)
    )
    panel = ix.minimum(across * spread.panels + own_panel, layout.panels - 1)
    column = bounded(b, panel, "panel", layout.panels), within
    count = layout.chunks * CHUNK // spread.length
    steps = -(-count // (spread.slices * spread.runs))

    def numbers(step: Index) -> list[Index]:
        return [(step * spread.runs + n) * spread.slices + slice_ for n in range(spread.runs)]

    def existing(step: Index) -> list[Index]:
        return [bounded(b, ix.minimum(n, count - 1), "run", count) for n in numbers(step)]

    weights = Weights(b, layout, pointer, thread, spread.threads)
    runs = [Run(weights, column, number, spread.length) for number in existing(0)]
    with b.loop("later", min(steps, 1 + MOST_PREFETCHED), 1) as later:
        for number in existing(later):
            weights.prefetch(column, number, spread.length)
    depth = spread.staged_steps * spread.step
    staged = b.allocate(dtype, [rows, depth], "rows", "shared").pointer
    tile = SharedTile(staged, 0, rows, depth, True, 0)
    left = Rows(frame, tile, block_of(layout.format), down * rows, thread, spread.threads)
    left.prefetch_gains()
    frame.await_inputs()

    is_staged_once = steps == spread.staged_steps
    if is_staged_once:
        _stage(frame, left, 0)
    sums = [b.variable(Const(Type(F32, dtype.size), 0), "sums") for _ in range(rows)]
    with b.loop("step", steps) as step:
        if not is_staged_once:
            with b.if_(ex.less(step % spread.staged_steps, 1)):
                b.barrier()
                _stage(frame, left, step * spread.step)
        staged_numbers = numbers(step % spread.staged_steps)
        for run, number, in_tile in zip(runs, numbers(step), staged_numbers, strict=True):
            with b.if_(ex.less(number, count)):
                multiply = _multiply_bytes if dtype is DType.i8 else _multiply_floats
                multiply(frame, run, left, in_tile, sums)
        if steps > 1:
            with b.if_(ex.less(step + 1, steps)):
                for run, number in zip(runs, existing(step + 1), strict=True):
                    run.move_to(number)

    columns = spread.panels * PANEL
    parts = b.allocate(F32, [rows, spread.slices, columns], "parts", "shared")
    for row, own in enumerate(sums):
        b.write(parts, (row, slice_, own_panel * PANEL + within), ex.reduce_lanes("add", own))
    left.measure()
    b.barrier()

    def total(row: Index, column: Index) -> Expr:
        return reduce(ex.add, [parts.load(row, part, column) for part in range(spread.slices)])

    left.write(across * columns, columns, total)


def _stage(frame: Frame, left: Rows, first: Index) -> None:
    together = max(n for n in range(1, MOST_TURNS + 1) if left.turns % n == 0)
    with frame.b.loop("turns", left.turns // together) as batch:
        turns = [batch * together + turn for turn in range(together)]
        left.store(first, turns, left.fetch(first, turns))
    frame.b.barrier()


def _multiply_bytes(frame: Frame, run: Run, left: Rows, number: Index, sums: Sequence[Var]) -> None:
    b, dot, block = frame.b, DOTS[byte_dot_of(frame.target) or ""], left.block
    words = ex.reinterpret(left.tile.pointer, ir.pointer_to(I32, "shared"))
    for start in range(0, run.length, block):
        quads = [run.signed_quad(start + k) for k in range(0, block, 4)]
        scale, bias = b.let(run.scale(start), "scale"), run.bias(start)
        for row, own in enumerate(sums):
            at = left.tile.position(row, number * run.length + start) // 4
            loaded, whole = b.let(ex.load(words, at, len(quads)), "bytes"), ex.as_expr(0, I32)
            for lane, quad in enumerate(quads):
                whole = dot(quad, join([(loaded, lane)]), whole)
            factor, total = left.factors(row, number * (run.length // block) + start // block)
            term = ex.mul(ex.convert(whole, F32), scale)
            b.assign(own, ex.fma(ex.fma(bias, total, term) if bias else term, factor, own))


def _multiply_floats(
    frame: Frame, run: Run, left: Rows, number: Index, sums: Sequence[Var]
) -> None:
    """Where a block is only scaled, its sum is scaled in place of each weight."""
    b, tile, form = frame.b, left.tile, run.format
    scales_sum = not form.is_half and not form.has_offsets
    for start in range(0, run.length, left.block):
        parts = [b.variable(Const(own.type, 0), "block") for own in sums]
        for k in range(start, start + left.block, 4):
            right = run.levels(k) if scales_sum else run.weights(k)
            for row, part in enumerate(parts):
                loaded = ex.load(tile.pointer, tile.position(row, number * run.length + k), 4)
                b.assign(part, ex.fma(loaded, right, part))
        for own, part in zip(sums, parts, strict=True):
            b.assign(own, ex.fma(part, run.scale(start), own) if scales_sum else ex.add(part, own))
