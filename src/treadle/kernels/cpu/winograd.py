"""Winograd convolution: fewer multiplications, for larger weights and two transforms.

The output is cut into small patches. A task transforms the input under a block of patches,
multiplies each point of the transform as a matrix of its own, and transforms the products back,
all within the second-level cache. In floats, `outliers` keeps one input from spoiling a patch.

With dilation, a patch's pixels lie that far apart. `pieces` cuts up long filters and volumes'.

Bytes are transformed into 16-bit integers, and their results are exact. The transforms then have
no fractions, and give a multiple of each result. That may wrap around, and is divided at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.quantized import weight_range
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Type
from treadle.kernels.cpu import tiling, toom_cook
from treadle.kernels.cpu.combine import combine
from treadle.kernels.cpu.dealing import CELL, Side, rectangle
from treadle.kernels.cpu.dots import F32, Dot, choose_dot, integer_dot
from treadle.kernels.cpu.outliers import Footprint, Outliers, Tensors
from treadle.kernels.cpu.panels import pack_panels
from treadle.kernels.cpu.pieces import Pieces
from treadle.kernels.cpu.recovery import has_extreme_weights
from treadle.kernels.cpu.tiling import Multiplier, Runs, Stream, TileShape, named
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.group import Group
from treadle.kernels.windows import read_padded, under_tap
from treadle.loops.vectorize import Lanes, vector_loop

#: What one core can stream from memory while it computes.
MEMORY_BYTES_PER_CYCLE = 5
#: To take one vector of one point through both passes of a transform.
TRANSFORM_CYCLES = 5
#: Tiles whose arithmetic takes well longer than fetching the weights that they share.
STREAMING_TILES = 9
#: An image size to plan for when the real one is known only at run time.
USUAL_SIZE = 56
#: The same for an image of one line.
USUAL_LENGTH = 512
#: What cutting a long filter into runs must gain, since its weights grow the most.
_GAIN_OF_RUNS = 1.3


@frozen
class Patch:
    """The outputs that one transform gives."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


def choose_patch(group: Group, machine: Machine) -> Patch | None:
    """The patch with the least estimated time, or None where direct convolution has less.

    Large patches save the most arithmetic, but on a small image each of their many weights is
    used only a few times, and the time goes to fetching it.
    """
    op, weights = group.root.op, group.constant_weights
    assert isinstance(op, g.Conv)
    window, lanes = op.window, machine.lanes()
    pieces, is_plain = Pieces.of(window.taps), op.groups == 1 and window.strides[-2:] == (1, 1)
    if weights is None or not is_plain or pieces.taps == (1, 1):
        return None
    images, _, *planes, height, width = group.root.outputs[0].shape
    usual = USUAL_LENGTH if height == 1 else USUAL_SIZE
    space = [size if isinstance(size, int) else usual for size in (height, width)]
    count = math.prod(size if isinstance(size, int) else 1 for size in (images, *planes))
    taps, vectors = pieces.taps, -(-len(weights) // lanes)
    channels = int(weights.shape[1]) * pieces.count
    if weights.shape[1] < lanes or 4 * len(weights) <= lanes:
        return None
    if not ix.at_most(tiling.count_calls(channels), tiling.CALLS_PER_CARRY):
        return None

    # The transforms would magnify the rounding of bf16, so only direct convolution uses it.
    direct = choose_dot(machine.target, machine.precision, group.root.inputs[0].dtype)
    transformed, of_bytes = _dot_for(group, machine), weight_range(group.root)
    # Where bytes have an instruction of their own, 16-bit operands would lose what Winograd gains.
    is_suitable = transformed.left is DType.i16 if of_bytes else machine.math != "strict"
    if not is_suitable or (of_bytes and pieces.are_runs) or has_extreme_weights(group):
        return None
    if pieces.count > 1 and weights.shape[1] % (lanes * transformed.group):
        return None

    def is_possible(patch: Patch) -> bool:
        if of_bytes is None:
            return True
        both = _transforms(patch, taps, is_whole=True)
        return both is not None and _twos(both[0].scale * both[1].scale) <= of_bytes.spare_bits

    def cycles(patch: Patch | None) -> float:
        rows, columns = (patch.height, patch.width) if patch else (1, 1)
        points = (rows + taps[0] - 1) * (columns + taps[1] - 1)
        grid = map(_count_patches, space, (rows, columns), window.dilations[-2:])
        patches = count * ix.evaluate(ix.product(grid), {})
        dot = transformed if patch else direct
        words = channels / dot.group
        if patch is None:
            points, words = math.prod(window.taps), words / pieces.count
        arithmetic = points * patches * words * vectors * dot.cycles
        memory = points * words * vectors * lanes * 4 / MEMORY_BYTES_PER_CYCLE
        transforms = points * patches * (channels / lanes + vectors) * TRANSFORM_CYCLES
        overlapped = max(arithmetic, memory) + min(arithmetic, memory) / 4
        if patch is None:
            return overlapped
        return (overlapped + transforms) * (_GAIN_OF_RUNS if pieces.are_runs else 1)

    sizes = [range(1, toom_cook.MOST_POINTS - each + 2 if each > 1 else 2) for each in taps]
    patches = filter(is_possible, itertools.starmap(Patch, itertools.product(*sizes)))
    ranked = sorted([None, *patches], key=cycles)
    return machine.choices.pick("winograd", ranked[0], [*ranked[:5], None])


def build(frame: Frame, patch: Patch) -> None:
    _Winograd(frame, patch).build()


def _dot_for(group: Group, machine: Machine) -> Dot:
    return F32 if group.root.outputs[0].dtype.is_float else integer_dot(machine.target)


def _transforms(
    patch: Patch, taps: tuple[int, int], *, is_whole: bool
) -> tuple[toom_cook.Transforms, toom_cook.Transforms] | None:
    """Down and across."""
    make = toom_cook.whole_transforms if is_whole else toom_cook.transforms
    down, across = make(patch.height, taps[0]), make(patch.width, taps[1])
    return (down, across) if down and across else None


def _count_patches(size: Index, outputs: int, dilation: int) -> Index:
    """Along one axis. Those that interleave are numbered in a row."""
    run = outputs * dilation
    if dilation == 1:
        return ix.ceildiv(size, run)
    return size // run * dilation + ix.minimum(size % run, dilation)


def _twos(number: int) -> int:
    return (number & -number).bit_length() - 1


class _Winograd:
    def __init__(self, frame: Frame, patch: Patch) -> None:
        op = frame.node.op
        assert isinstance(op, g.Conv)
        self.frame, self.b, self.patch, self.window = frame, frame.b, patch, op.window
        self.x, self.weights = frame.node.inputs
        self.filters, self.channels = (ix.evaluate(size, {}) for size in self.weights.shape[:2])
        self.pieces = Pieces.of(op.window.taps)
        self.channels *= self.pieces.count
        self.outputs, self.gaps = (patch.height, patch.width), op.window.dilations[-2:]
        self.dot = _dot_for(frame.group, frame.machine)
        #: The channels, counted in the dot's words.
        self.depth = -(-self.channels // self.dot.group)
        both = _transforms(patch, self.pieces.taps, is_whole=self.dot is not F32)
        assert both
        self.down, self.across = both
        self.points = len(self.down.input), len(self.across.input)
        self.space = frame.result.shape[-2:]
        patches = map(_count_patches, self.space, self.outputs, self.gaps)
        self.grid = frame.result.shape[0], *frame.result.shape[2:-2], *patches
        #: None for integers, whose results are exact.
        self.outliers: Outliers | None = None

    def build(self) -> None:
        b, frame = self.b, self.frame
        patches, points = ix.product(self.grid), self.points[0] * self.points[1]
        shape = tiling.pick_tile(frame, self.filters, dot=self.dot, rows=patches)
        # Weights that fit in the cache stay there. Others are streamed, once for each block.
        weight_bytes = 4 * points * self.depth * self.filters
        is_streamed = weight_bytes > frame.target.l2_bytes * 5 // 8
        most = frame.pick("block_tiles", STREAMING_TILES if is_streamed else 2, (1, 4, 6, 12))
        block_tiles = ix.minimum(most, ix.ceildiv(patches, shape.rows))
        low, are_low = -(-shape.rows // 2), 0 if is_streamed else self._wants_low(shape, patches)
        tiles = ix.ceildiv(patches, shape.rows - are_low * (shape.rows - low))
        heights = tiling.tile_heights(patches, shape.rows) | ({low} if are_low != 0 else set())
        depths = tiling.call_factor(self.depth), self.depth
        multiplier = Multiplier(frame, shape, self.filters, heights, *depths, block_tiles, self.dot)
        width, panels = multiplier.width, ix.evaluate(multiplier.panels, {})

        sides = self._sides(tiles, block_tiles, panels, width)
        _, down, across = rectangle(frame, frame.machine.threads, 1, *sides)
        if are_low != 0:
            are_low, tiles = frame.argument(are_low, "are_low"), frame.argument(tiles, "tiles", 1)
        (first_tile, tile_count), (first_panel, panel_count) = down, across
        tile_rows = Runs.of(b, patches, tiles)
        first_patch, patch_count = tile_rows.span(b, first_tile, tile_count)

        capacity = block_tiles * shape.rows
        inputs = self._planes("inputs", capacity, ix.round_up(self.depth, frame.lanes))
        products = self._planes("products", capacity, width)
        row_offsets = tiling.strided_table(frame, shape.rows, inputs.strides[1])
        packed = frame.packed(
            self.weights, [panels, points, self.depth, width], self._pack(width), self.dot.total
        )
        if self.dot is F32:
            footprint = Footprint(self.outputs, self.pieces.taps)
            tensors = Tensors(packed, self.pieces.arrange, self._read, self._write)
            self.outliers = Outliers(frame, footprint, capacity, multiplier, tensors)

        def next_point(panel: Index, point: Index) -> list[Stream]:
            """The streamed weights push the transformed inputs out of the cache too."""
            # Among many threads, a task has fewer tiles in which to fetch as much.
            usual = max(width, 4 * frame.lanes) / tiling.usual_tiles(block_tiles)
            steps = tile_count * self.depth
            weights = packed.address(panel, point + 1, 0, 0)
            rows = inputs.address((point + 1) % points, 0, 0)
            return [
                Stream.over(b, weights, self.depth * width, steps, usual),
                Stream.over(b, rows, patch_count * self.depth, steps, shape.rows),
            ]

        with b.loop("patch", patch_count) as patch:
            corner = self._corner(first_patch + patch)
            sizes = [self._existing(corner, axis) for axis in range(2)]
            with self.outliers.watching(patch, corner, sizes) if self.outliers else nullcontext():
                vector_loop(
                    b,
                    self.channels,
                    frame.lanes * self.dot.group,
                    lambda v: self._transform_in(v, corner, inputs, patch),
                )
        with b.loop("panel", first_panel + panel_count, first_panel) as panel:
            with b.loop("point", points) as point:
                ahead = next_point(panel, point) if is_streamed else []
                with (
                    tile_rows.each(b, first_tile, tile_count) as (tile, row, height),
                    tiling.in_calls(b, self.depth) as (call, k, depth),
                ):
                    start = products.position((point, row - first_patch, 0))
                    multiplier.multiply(
                        # A low tile may go on into rows that the next one then writes.
                        height=height + are_low * (low - height),
                        panel=panel,
                        a=inputs.address(point, row - first_patch, k),
                        row_offsets=row_offsets.pointer,
                        segment_offsets=row_offsets.pointer,
                        depth=depth,
                        weights=packed.address(panel, point, k, 0),
                        sums=replace(products[point], offset=start),
                        accumulate=call,
                        ahead=[stream.after(tile * self.depth + k) for stream in ahead],
                    )
            columns = multiplier.columns_of(panel)
            with b.loop("patch", patch_count) as patch:
                corner = self._corner(first_patch + patch)
                spoiled = self.outliers.spoiled(patch) if self.outliers else None
                vector_loop(
                    b,
                    columns,
                    frame.lanes,
                    lambda v: self._transform_out(
                        v, corner, panel * width, products, patch, spoiled
                    ),
                )
                if self.outliers and spoiled:
                    with b.if_(ex.apply("ne", spoiled, 0)):
                        self.outliers.mend(patch, corner, panel, ahead)

    def _wants_low(self, shape: TileShape, patches: Index) -> Index:
        """1 where more than two threads have too few tiles, which are then half as tall. Else 0."""
        panels = -(-self.filters // (shape.vectors * self.frame.lanes))
        cells = ix.ceildiv(patches, shape.rows) * panels
        if ix.at_most(tiling.MANY_THREADS, cells) or ix.at_most(patches, shape.rows // 2):
            return 0
        enough = 3 * ix.maximum(self.frame.machine.threads - 2, 0) // 2
        return ix.minimum(enough // ix.maximum(cells, 1), 1)

    def _sides(
        self, tiles: Index, block_tiles: Index, panels: int, width: int
    ) -> tuple[Side, Side]:
        """Where one block holds every patch, threads divide the weights, which are the traffic."""
        threads = self.frame.machine.threads
        # Transforming a tile's inputs takes as long beside a narrow panel as beside a wide one.
        setup = CELL * max(4 * self.frame.lanes // width, 1)
        rows, columns = Side(tiles, ix.ceildiv(tiles, block_tiles), setup), Side(panels, 1, CELL)
        by_rows = not ix.at_most(ix.product(self.grid[1:]), self.filters // 4)
        if panels > 1 and not self.frame.pick("threads_divide_rows", by_rows, (True, False)):
            return rows, columns.halved(threads)
        return rows.halved(threads), columns

    def _planes(self, name: str, rows: Index, columns: Index) -> Buffer:
        """A matrix for each point, staggered so that they do not fall on the same cache sets."""
        line = self.frame.target.line_bytes // 4
        stride = ix.round_up(rows * columns, 2 * line) + line
        points = self.points[0] * self.points[1]
        pointer = self.frame.scratch(name, [points, stride], self.dot.total).pointer
        return Buffer(pointer, (points, rows, columns), (stride, columns, 1))

    def _pack(self, width: int) -> Callable[[Array], Array]:
        both = np.kron(self.down.filter, self.across.filter).astype(np.float32)
        dot, pieces = self.dot, self.pieces

        def pack(weights: Array) -> Array:
            panels = pack_panels(pieces.arrange(weights).transpose(2, 3, 1, 0), width)
            # In products so small that BLAS starts no threads, which would spin beside LLVM.
            columns = math.gcd(weights.shape[1], 4) * width
            taps = panels.reshape(len(panels), both.shape[1], -1, columns)
            points = np.empty((len(panels), len(both), *taps.shape[2:]), np.result_type(both, taps))
            # Whole numbers of this size are exact in f32.
            np.matmul(both, taps.swapaxes(1, 2), out=points.swapaxes(1, 2))
            return dot.right.pack(points.reshape(len(panels), len(both), -1, width))

        return pack

    def _corner(self, patch: Index) -> Shape:
        """The image, and the first output pixel, of a patch."""
        *outer, y, x = (named(self.b, each, "patch") for each in ix.unravel(patch, self.grid))
        axes = zip((y, x), self.outputs, self.gaps, strict=True)
        return *outer, *(n // gap * gap * outputs + n % gap for n, outputs, gap in axes)

    def _existing(self, corner: Shape, axis: int) -> Index:
        """How many of a patch's outputs lie in the image, down or across."""
        size, outputs, gap = self.space[axis], self.outputs[axis], self.gaps[axis]
        if size % (outputs * gap) == 0:
            return outputs
        return ix.minimum(ix.ceildiv(size - corner[axis - 2], gap), outputs)

    def _read(self, corner: Shape, row: Index, column: Index, channel: Index) -> Expr:
        """One of the inputs of a patch."""
        piece, channel = ix.unravel(channel, (self.pieces.count, self.weights.shape[1]))
        *taps, top, left = self.pieces.first_tap(piece)
        at = under_tap(
            self.window, (corner[0], channel, *corner[1:]), (*taps, top + row, left + column)
        )
        return read_padded(self.frame, self.x, at, 0)

    def _write(self, corner: Shape, row: Index, column: Index, filter_: Index, total: Expr) -> None:
        image, *planes, top, left = corner
        pixel = top + row * self.gaps[0], left + column * self.gaps[1]
        self.frame.write((image, filter_, *planes, *pixel), total)

    def _transform_in(self, lanes: Lanes, corner: Shape, inputs: Buffer, patch: Index) -> None:
        b, frame, (rows, columns) = self.b, self.frame, self.points
        dot = self.dot
        half_done = b.allocate(dot.left, [rows, columns, lanes.count], "half_done")

        def load(row: Index, column: Index) -> Expr:
            return b.let(ex.convert(lanes.map(partial(self._read, corner, row, column)), dot.left))

        with (
            self.outliers.adding(lanes) if self.outliers else nullcontext() as add_energy,
            b.loop("column", columns) as column,
        ):
            line = [load(row, column) for row in range(rows)]
            if add_energy:
                add_energy(column, line)
            for n, vector in enumerate(combine(b, self.down.input, line)):
                b.write(half_done, [n, column, 0], vector)
        with b.loop("row", rows) as row:
            line = [b.let(half_done.load(row, n, 0, lanes=lanes.count)) for n in range(columns)]
            for column, vector in enumerate(combine(b, self.across.input, line)):
                words = ex.reinterpret(vector, Type(dot.total, frame.lanes))
                b.write(inputs, [row * columns + column, patch, lanes.first // dot.group], words)

    def _transform_out(
        self,
        lanes: Lanes,
        corner: Shape,
        first_filter: Index,
        products: Buffer,
        patch: Index,
        spoiled: Expr | None,
    ) -> None:
        """Leaves the `spoiled` outputs unwritten, because an epilogue may overwrite its operand."""
        b, (rows, columns), width, gap = self.b, self.points, self.space[1], self.gaps[1]
        shape = self.patch.height, columns, lanes.count
        half_done = b.allocate(self.dot.total, shape, "half_done")

        def write(y: Index, x: Index, vector: Expr) -> None:
            vector = _divided(vector, self.down.scale * self.across.scale)
            lanes.run(lambda n, sum_: self._write(corner, y, x, first_filter + n, sum_), vector)

        with b.loop("column", columns) as column:
            line = [
                b.let(products.load(n * columns + column, patch, lanes.first, lanes=lanes.count))
                for n in range(rows)
            ]
            for n, vector in enumerate(combine(b, self.down.output, line)):
                b.write(half_done, [n, column, 0], vector)
        with b.loop("row", self._existing(corner, 0)) as row:
            line = [b.let(half_done.load(row, n, 0, lanes=lanes.count)) for n in range(columns)]
            of_row = spoiled and b.let(ex.apply("shr", spoiled, row * self.patch.width))
            for column, vector in enumerate(combine(b, self.across.output, line)):
                is_inside = ix.at_most(column, (width - 1) % self.patch.width if gap == 1 else 0)
                exists = None if is_inside else ex.less(corner[-1] + column * gap, width)
                is_sound = of_row and ex.apply("eq", ex.apply("and", of_row, 1 << column), 0)
                with b.if_(exists), b.if_(is_sound):
                    write(row, column, vector)


def _divided(multiple: Expr, divisor: int) -> Expr:
    """An odd number has an inverse modulo 2 ** 32, which undoes it even after an overflow."""
    twos = _twos(divisor)
    if (odd := divisor >> twos) > 1:
        multiple = ex.mul(multiple, int(np.uint32(pow(odd, -1, 1 << 32)).view(np.int32)))
    return ex.apply("shr", multiple, twos) if twos else multiple
