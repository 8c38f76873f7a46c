"""Many rows by a matrix of blocks. A workgroup unpacks a tile of it into shared memory at a time.

Rows that may be rounded meet the codes as bytes, in the chip's matrix instruction. Each block's
exact sum is then scaled, so a row has the result that it would have alone, but for f32's rounding.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.graph.blocks import BlockFormat
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Type, Var
from treadle.kernels.frame import Frame
from treadle.kernels.gpu.blocks.layout import CHUNK, PANEL
from treadle.kernels.gpu.blocks.rows import Rows, block_of, matrix_of, takes_bytes
from treadle.kernels.gpu.blocks.runs import F32, I32, Run, Weights, vector
from treadle.kernels.gpu.gemm import Tiling
from treadle.kernels.gpu.gemm.choice import THREADS, instruction_for, spread
from treadle.kernels.gpu.gemm.registers import Sums, join, new_sums
from treadle.kernels.gpu.gemm.staging import SharedTile, bounded
from treadle.kernels.gpu.operands import may_flush, multiplied_as
from treadle.targets.dots import byte_dot_of
from treadle.targets.matrix import INSTRUCTIONS

#: A tile is wide, because its rows cost more to bring in than its weights do.
ROWS, COLUMNS = 64, 128
#: A step takes this much of each line.
STEP_BYTES = 128


def build(frame: Frame, wanted: Index) -> None:
    """It has no workgroup if `wanted` is 0, and not 1."""
    b, (layout, pointer) = frame.b, matrix_of(frame)
    block = block_of(layout.format)
    dtype = _operand_dtype(frame, layout.format)
    depth, tiling = STEP_BYTES // dtype.size, _choose_tiling(frame, dtype, block)
    high, wide = (
        ix.ceildiv(ix.product(frame.result.shape[:-1]), ROWS),
        -(-layout.shape[0] // COLUMNS),
    )
    task, thread = frame.split_into_workgroups(wide * high * wanted, THREADS)
    across, down = bounded(b, task // high, "across", wide), bounded(b, task % high, "down", high)

    # The sums leave through the memory that the operands came through.
    stride, line = tiling.sums_stride(F32), depth + tiling.padding[0]
    size = max(ROWS * stride, (ROWS + COLUMNS) * line * dtype.size // F32.size)
    shared = b.allocate(F32, [size], "tiles", "shared").pointer
    operands = ex.reinterpret(shared, ir.pointer_to(dtype, "shared"))
    tiles = [
        SharedTile(operands, start * line, lines, depth, True, tiling.padding[0])
        for start, lines in ((0, ROWS), (ROWS, COLUMNS))
    ]
    right = _Columns(Weights(b, layout, pointer, thread, THREADS), tiles[1], across, thread)
    left = Rows(frame, tiles[0], block, down * ROWS, thread, THREADS)
    turns, steps = range(left.turns), -(-layout.shape[1] // depth)
    frame.await_inputs()
    ahead = [b.variable(piece, "ahead") for piece in left.fetch(0, turns)]
    sums = new_sums(b, tiling, dtype, (True, True), thread)
    totals = {own: own for own in sums.places}
    if dtype is DType.i8:
        totals = {own: b.variable(Const(Type(F32, own.type.lanes), 0), "totals") for own in totals}

    with sums.totals(layout.shape[1]).loop("step", steps, sums.steps_per_block) as step:
        left.store(step * depth, turns, ahead)
        right.store()
        b.barrier()
        with b.if_(ex.less(step + 1, steps)):
            right.fetch(step + 1)
            for variable, piece in zip(ahead, left.fetch((step + 1) * depth, turns), strict=True):
                b.assign(variable, piece)
        if dtype is DType.i8:
            with b.loop("block", depth // block) as number:
                _add_block(sums, totals, left, right, number)
        else:
            sums.accumulate(*tiles)
        b.barrier()

    for own, places in sums.places.items():
        for lane, (row, column) in enumerate(places):
            at = (sums.row + row) * stride + sums.column + column
            b.store(shared, at, join([(totals[own], lane)]))
    left.measure()
    b.barrier()
    left.write(
        across * COLUMNS, COLUMNS, lambda row, column: ex.load(shared, row * stride + column)
    )


def _operand_dtype(frame: Frame, form: BlockFormat) -> DType:
    """Weights are rounded to halves only in a model of halves, or at the user's request."""
    if takes_bytes(frame, form):
        return DType.i8
    dtype = multiplied_as(frame)
    is_asked = frame.machine.precision == dtype.name
    return dtype if is_asked or all(x.dtype is dtype for x in frame.group.outputs) else F32


def _choose_tiling(frame: Frame, dtype: DType, block: int) -> Tiling:
    gpu = frame.target.gpu
    assert gpu
    if dtype is not DType.i8:
        matrix = instruction_for(gpu, dtype, may_flush(frame))
        return replace(
            spread((ROWS, COLUMNS), THREADS, matrix, dtype), depth=STEP_BYTES // dtype.size
        )
    offered = (INSTRUCTIONS[name] for name in gpu.matrix_instructions)
    small = (each for each in offered if each.shape[0] <= 16 and each.shape[2] <= block)
    matrix = next((each for each in small if each.dtype is dtype), None)
    tiling = spread((ROWS, COLUMNS), THREADS, matrix, dtype)
    # A line's lanes read a block between them, so a block of padding moves the next to other banks.
    padding = (block, block) if matrix else tiling.padding
    return replace(tiling, depth=block, padding=padding, dot=byte_dot_of(frame.target))


class _Columns:
    """Brings weights into a tile: as floats, or as codes with a scale and a bias for each block."""

    def __init__(self, weights: Weights, tile: SharedTile, across: Index, thread: Index) -> None:
        b, layout = weights.b, weights.layout
        self._b, self._chunks, self.tile = b, layout.chunks, tile
        self._block = block_of(layout.format)
        self._column = bounded(b, thread % COLUMNS, "column", COLUMNS)
        sharers = THREADS // COLUMNS
        part = bounded(b, thread // COLUMNS, "part", sharers)
        self._own = [first + part for first in range(0, tile.depth // CHUNK, sharers)]
        panel = ix.minimum(across * (COLUMNS // PANEL) + self._column // PANEL, layout.panels - 1)
        column = bounded(b, panel, "panel", layout.panels), self._column % PANEL
        self._runs = [Run(weights, column, chunk, CHUNK) for chunk in self._numbers(0)]
        self.factors: Buffer | None = None
        self.has_bias = False
        if tile.pointer.type.dtype is DType.i8:
            self.factors = b.allocate(
                F32, [tile.depth // self._block, COLUMNS, 2], "factors", "shared"
            )
        if weights.table:
            b.barrier()

    def fetch(self, step: Index) -> None:
        for run, chunk in zip(self._runs, self._numbers(step), strict=True):
            run.move_to(chunk)

    def store(self) -> None:
        b, tile = self._b, self.tile
        for run, chunk in zip(self._runs, self._own, strict=True):
            with b.if_(ex.less(chunk, tile.depth // CHUNK)):
                if self.factors:
                    self._store_codes(run, chunk, self.factors)
                    continue
                for k in range(0, CHUNK, 4):
                    narrowed = ex.convert(run.weights(k), tile.pointer.type.dtype)
                    b.store(tile.pointer, tile.position(self._column, chunk * CHUNK + k), narrowed)

    def _store_codes(self, run: Run, chunk: Index, factors: Buffer) -> None:
        b, tile, block = self._b, self.tile, self._block
        words = ex.reinterpret(tile.pointer, ir.pointer_to(I32, "shared"))
        for start in range(0, CHUNK, block):
            quads = vector([run.signed_quad(start + k) for k in range(0, block, 4)])
            b.store(words, tile.position(self._column, chunk * CHUNK + start) // 4, quads)
            bias, number = run.bias(start), chunk * (CHUNK // block) + start // block
            self.has_bias = bias is not None
            pair = vector([run.scale(start), bias or ex.as_expr(0, F32)])
            b.store(factors.pointer, factors.position((number, self._column, 0)), pair)

    def _numbers(self, step: Index) -> list[Index]:
        """Past the end, the last chunk is repeated. The rows are zeros there."""
        chunks = (step * (self.tile.depth // CHUNK) + own for own in self._own)
        last = self._chunks - 1
        return [bounded(self._b, ix.minimum(n, last), "chunk", self._chunks) for n in chunks]


def _add_block(
    sums: Sums, totals: dict[Var, Var], left: Rows, right: _Columns, block: Index
) -> None:
    b, factors = sums.b, right.factors
    assert factors
    for own in sums.places:
        b.assign(own, Const(own.type, 0))
    skipped = block * left.block
    sums.accumulate(
        *[replace(tile, offset=tile.offset + skipped) for tile in (left.tile, right.tile)]
    )
    rows, columns = (
        sorted({at[side] for each in sums.places.values() for at in each}) for side in (0, 1)
    )
    of_rows = {row: left.factors(sums.row + row, block) for row in rows}
    of_columns = {
        column: b.let(
            ex.load(factors.pointer, factors.position((block, sums.column + column, 0)), 2)
        )
        for column in columns
    }
    for own, places in sums.places.items():
        factor, total = (vector([of_rows[row][n] for row, _ in places]) for n in (0, 1))
        scale, bias = (join([(of_columns[column], n) for _, column in places]) for n in (0, 1))
        term = ex.mul(ex.convert(own, F32), scale)
        term = ex.fma(bias, total, term) if right.has_bias else term
        b.assign(totals[own], ex.fma(term, factor, totals[own]))
