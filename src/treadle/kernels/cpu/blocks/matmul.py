"""A product by a matrix of block weights, for any number of rows.

A task takes a block of rows through the prologue into its scratch memory, as bytes if the format
allows that, and then goes through its share of the panels. The weights are read once for each
block, front to back, so with a few rows a product takes as long as reading them.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from treadle.graph.blocks import BlockFormat
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.blocks.activations import rounding_function
from treadle.kernels.cpu.blocks.layout import Panel, Panels
from treadle.kernels.cpu.blocks.method import Method
from treadle.kernels.cpu.blocks.tile import tile_function
from treadle.kernels.cpu.dealing import CELL, Side, rectangle
from treadle.kernels.cpu.epilogue import TileResults
from treadle.kernels.cpu.tile import BYTES_AHEAD
from treadle.kernels.cpu.tiling import Runs, named
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.group import Group
from treadle.kernels.product import of_matmul
from treadle.kernels.sums import LONGEST_CHAIN, block_span, carry_in_memory
from treadle.loops.vectorize import vector_tile

#: A wider panel would leave the registers to fewer rows, which share the work of unpacking.
_VECTORS = 2
#: A table of more levels is not looked up in registers.
_MOST_LEVELS = 16
#: A thread takes rows of its own if that gives it this many tiles, and else panels of its own.
_FEWEST_OWN_TILES = 4
#: Each task stages its rows again, which is little work beside this many panels.
_FEWEST_SPARE_PANELS = 64
_MOST_GROUPS = 64


def choose_layout(machine: Machine, form: BlockFormat, shape: tuple[int, int]) -> Panels | None:
    if form.is_half or len(form.table) > _MOST_LEVELS or machine.target.most_lanes == 1:
        return None
    return Panels(Panel(form, _VECTORS * machine.lanes()), shape) if all(shape) else None


def suits(group: Group, machine: Machine) -> bool:
    """For a group whose root has a template."""
    weights = group.block_weights
    return weights is not None and isinstance(machine.layout_of(weights), Panels)


def build(frame: Frame) -> None:
    _Matmul(frame).build()


class _Matmul:
    def __init__(self, frame: Frame) -> None:
        assert frame.group.block_weights
        layout, self.weights = frame.blocks(frame.group.block_weights)
        assert isinstance(layout, Panels)
        self.frame, self.b, self.layout = frame, frame.b, layout
        self.product = of_matmul(frame, DType.f32)
        self.method = method = Method.of(layout.panel, frame.target)
        self.depth, self.width = layout.shape[1], layout.panel.width
        self.passes = -(-self.depth // method.pass_depth)
        self.runs = self.passes * method.pass_depth // method.run
        # Half the registers hold sums.
        self.tile_rows = frame.target.vector_registers // 2 // _VECTORS
        self.tiles = ix.ceildiv(self.product.rows, self.tile_rows)
        self.heights = sorted(tiling.tile_heights(self.product.rows, self.tile_rows))
        # Whole vectors of runs are rounded at a time.
        held = -(-self.runs // frame.lanes) * frame.lanes * self.heights[-1]
        tile_bytes = held * (method.run * method.left.size + 8)
        most_tiles = max(min(frame.target.l2_bytes, 1 << 20) * 2 // 5 // tile_bytes, 1)
        self.block_tiles = ix.minimum(most_tiles, self.tiles)
        self.left = frame.scratch("rows", [self.block_tiles, held * method.run], method.left)
        self.scales = frame.scratch("scales", [self.block_tiles, held])
        self.sums = frame.scratch("sums", [self.block_tiles, held], DType.i32)

    def build(self) -> None:
        b, frame, product, layout = self.b, self.frame, self.product, self.layout
        threads = frame.machine.threads
        _, down, across = rectangle(frame, threads, 1, *self._sides(threads))
        (first_tile, tiles), (first_panel, panels) = down, across
        tile_rows = Runs.of(b, product.rows, self.tiles)

        with tile_rows.each(b, first_tile, tiles) as (tile, row, height):
            self._stage(tile, row, height)
        # Each of a panel's tiles fetches its share of what lies further on.
        lines = self.passes * self.method.pass_lines
        gap = named(b, ix.ceildiv(layout.panel_bytes, lines * tiles), "gap")
        distance = BYTES_AHEAD + ix.minimum(tiles - 1, 1) * layout.panel_bytes
        with b.loop("panel", panels) as nth:
            number = first_panel + nth
            panel = b.let(ex.address(self.weights, number * layout.panel_bytes), "panel")
            columns = tiling.columns_of(frame, product.columns, self.width, number)
            with tile_rows.each(b, first_tile, tiles) as (tile, row, height):
                results = TileResults(frame, product, 0, row, height, number * self.width, columns)
                results.prefetch(self.width, has_first_output=False)
                ahead = ex.address(panel, distance + tile * lines * gap)
                self._multiply(tile, panel, results, ahead, gap)

    def _sides(self, threads: Index) -> tuple[Side, Side]:
        """Each task rounds its rows to bytes, which takes as long as a few panels do."""
        fewest, panels = ix.ceildiv(self.tiles, self.block_tiles), self.layout.count
        own = ix.maximum(self.tiles // _FEWEST_OWN_TILES, fewest)
        blocks = ix.minimum(Side(self.tiles, fewest, 0).halved(threads).fewest, own)
        # Where threads divide many panels, smaller groups let a faster thread take more of them.
        most, each = min(panels // _FEWEST_SPARE_PANELS, _MOST_GROUPS), threads // blocks
        groups = ix.minimum(each // 2, 1) * (most // ix.maximum(each, 1)) * each
        return Side(self.tiles, blocks, 2 * CELL), Side(panels, ix.maximum(groups, 1), CELL)

    def _stage(self, tile: Index, first_row: Index, height: Index) -> None:
        b, frame, method, lanes = self.b, self.frame, self.method, self.frame.lanes
        if not method.instructions:
            self._copy(self.left.address(tile, 0), first_row, height, 0, self.runs)
            return
        floats = frame.scratch("floats", [lanes * self.heights[-1] * method.run]).pointer
        with b.loop("piece", -(-self.runs // lanes)) as piece:
            first, count = block_span(b, piece, lanes, self.runs)
            self._copy(floats, first_row, height, first, count)
            b.call(
                frame.callee(rounding_function(method.rounding)),
                floats,
                self.left.address(tile, first * height * method.run),
                self.scales.address(tile, first * height),
                ex.reinterpret(
                    self.sums.address(tile, first * height),
                    ir.pointer_to(method.rounding.sum_dtype),
                ),
                ix.ceildiv(count * height, lanes),
            )

    def _copy(self, to: Expr, first_row: Index, height: Index, first: Index, runs: Index) -> None:
        """Takes some runs of a tile's rows through the prologue. Zeros follow a row's end."""
        b, length, product = self.b, self.method.run, self.product

        def copy(row: Index, run: Index, start: Index, position: Index) -> None:
            k = run * length + position
            guard = None if self.runs * length == self.depth else ex.less(k, self.depth)
            b.store(to, start + position, product.left.read(0, row, k, guard))

        with b.loop("row", height) as nth_row:
            row = b.symbol(first_row + nth_row, "row", 0, product.rows - 1)
            with b.loop("run", runs) as nth:
                run = b.symbol(first + nth, "run", 0, self.runs - 1)
                start = (nth * height + nth_row) * length
                vector_tile(b, length, self.frame.lanes, partial(copy, row, run, start))

    def _multiply(
        self, tile: Index, panel: Expr, results: TileResults, ahead: Expr, gap: Index
    ) -> None:
        b, frame, method, height = self.b, self.frame, self.method, results.height
        totals = frame.scratch("totals", [self.heights[-1], self.width])
        with b.loop("row", height) as row:
            vector_tile(b, self.width, frame.lanes, lambda n: b.write(totals, [row, n], 0))
        callee = tiling.by_height(frame, height, self.heights, partial(tile_function, method))
        operands = [each.address(tile, 0) for each in (self.left, self.scales, self.sums)]
        longest = LONGEST_CHAIN * method.run // method.pass_depth
        calls = -(-self.passes // longest)
        with b.loop("call", calls) as call:
            start, count = block_span(b, call, longest, self.passes)
            fetched = ex.address(ahead, start * method.pass_lines * gap)
            b.call(callee, *operands, panel, start, start + count, totals.pointer, fetched, gap)
            if calls > 1:
                own = replace(totals, shape=(height, self.width))
                earlier = frame.scratch("earlier", totals.shape)
                carry_in_memory(b, own, earlier, frame.lanes, call, calls)
        results.write_from_memory(totals)
