"""Takes the finished sums of a product's tiles through the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.ir.operations import OPERATIONS
from treadle.kernels.cpu import turning
from treadle.kernels.frame import Frame
from treadle.kernels.product import FusedProduct
from treadle.loops.vectorize import Lanes, vector_for

#: A tile's row of this many sums goes through the epilogue as one vector. Its registers
#: then share the constants, and hide each other's latency.
_JOINED_LANES = 16, 24
#: An epilogue of up to this many plain operations may be repeated for each register of a tile.
_MOST_REPEATED_NODES = 24


def is_short(frame: Frame) -> bool:
    ops = [node.op for node in frame.group.epilogue]
    return len(ops) <= _MOST_REPEATED_NODES and not any(
        isinstance(op, g.Elementwise) and OPERATIONS[op.function].approximate for op in ops
    )


@frozen
class TileResults:
    """The place of one tile in the product."""

    frame: Frame
    product: FusedProduct
    batch: Index
    row: Index
    height: Index
    column: Index
    width: Index

    def prefetch(self, panel_width: int, *, has_first_output: bool) -> None:
        """A tile's part of a large tensor is a few scattered lines, which no processor foresees."""
        frame, b = self.frame, self.frame.b
        skipped = frame.group.outputs[0] if has_first_output else None
        sizes = {x: ix.product(x.shape) * x.dtype.size for x in frame.counterparts()}
        small, alike = frame.target.l2_bytes // 4, dict[Index, list[g.Value]]()
        for x in (x for x in sizes if x is not skipped):
            alike.setdefault(sizes[x], []).append(x)
        has_large = not all(ix.at_most(size, small) for size in alike)
        if has_large and not frame.pick("prefetch_epilogue", True, (False,)):
            return
        for size, tensors in alike.items():
            # A test of two numbers costs nothing, and lets small layers share the code of large.
            is_tested = frame.may_share and isinstance(size, int)
            if ix.at_most(size, small) and not is_tested:
                continue
            is_large = ex.apply("lt", small, size) if is_tested else None
            with b.if_(is_large), b.loop("row", self.height) as row:
                first = self.product.place(self.batch, self._row(row), self.column)
                for x in tensors:
                    for line in range(0, panel_width, frame.target.line_bytes // x.dtype.size):
                        b.prefetch(frame.buffer(x).address(*first), line, level=2)

    def write_from_memory(self, sums: Buffer) -> None:
        frame = self.frame
        lanes = ix.evaluate(self.width, {}) if self._is_joined() else frame.lanes
        with frame.b.loop("row", self.height) as row:
            whole = self._row(row)

            def write(column: Index) -> None:
                self._write(whole, column, sums.load(row, column))

            vector_for(frame.b, self.width, lanes, write)

    def prefetch_planes(self) -> None:
        """For `write_planes`. One tile in a few asks for a line of each column."""
        frame, b = self.frame, self.frame.b
        output = Buffer.dense(frame.buffer(frame.group.outputs[0]).pointer, frame.result.shape)
        per_line = frame.target.line_bytes // output.pointer.type.dtype.size
        with b.if_(ex.less(self.row % per_line, self.height)), b.loop("column", self.width) as n:
            place = self.product.place(self.batch, self.row, self.column + n)
            b.prefetch(output.address(*place), per_line, level=2)

    def write_planes(self, sums: Buffer) -> None:
        """With rows across the lanes. This takes many tiles at once."""

        def write_block(columns: Lanes, rows: Lanes) -> None:
            def load(row: Index) -> Expr:
                return sums.load(rows.first + row, columns.first, lanes=columns.count)

            def store(n: Index, vector: Expr) -> None:
                rows.run(lambda i, x: self._write(self.row + i, columns.first + n, x), vector)

            turning.turn(self.frame, rows.active, load, columns.active, store)

        turning.in_blocks(self.frame, self.width, self.height, write_block)

    def write_from_registers(self, sums: Sequence[Sequence[Expr]]) -> None:
        frame = self.frame
        for row, vectors in enumerate(sums):
            write, pair = partial(self._write, self._row(row)), 2 * frame.lanes
            if len(vectors) == 2 and self._is_joined():
                joined = ex.shuffle(vectors[0], vectors[1], tuple(range(pair)))
                Lanes(frame.b, pair).run(write, joined)
                continue
            for n, vector in enumerate(vectors):
                Lanes(frame.b, frame.lanes, n * frame.lanes).run(write, vector)

    def _is_joined(self) -> bool:
        """Not if a reshape would part the lanes, as a split into heads of another size does."""
        group, width = self.frame.group, self.width
        reshaped = (node.outputs[0] for node in group.epilogue if isinstance(node.op, g.Reshape))
        runs = (x.shape[group.minor[x]] for x in reshaped)
        return width in _JOINED_LANES and all(run % width == 0 for run in runs)

    def _row(self, row: Index) -> Index:
        return self.frame.b.symbol(self.row + row, "row", 0, self.product.rows - 1)

    def _write(self, row: Index, column: Index, total: Expr) -> None:
        self.product.write(self.batch, row, self.column + column, total)
