"""Copies a block of pixels with a bit for each input that is not zero, and multiplies it.

No pair has pixels of two images, so that an image's result is the same in any batch.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol
from treadle.kernels.cpu.dealing import CELL, Side, rectangle, threads_for
from treadle.kernels.cpu.epilogue import TileResults
from treadle.kernels.cpu.panels import pack_panels
from treadle.kernels.cpu.reading import Wanted
from treadle.kernels.cpu.sparse.choice import FEWEST_PIXELS, panel_width
from treadle.kernels.cpu.sparse.tile import LANES, STEP, nonzero_bits, tile_function
from treadle.kernels.cpu.tiling import Runs, columns_of, named
from treadle.kernels.frame import Frame
from treadle.kernels.product import of_convolution
from treadle.loops.vectorize import Lanes

_MOST_PAIRS = 128
#: How far ahead the results' memory is fetched.
_PAIRS_AHEAD = 3
#: What a task pays for each pair's copy and for each panel's weights, beside `CELL` for both.
_PAIR_SETUP, _PANEL_SETUP = CELL // 4, 12 * CELL


def build(frame: Frame) -> None:
    images, _, *space = frame.result.shape
    sparse, frame.may_share = _Sparse(frame, 0, images, ix.product(space)), True
    product, pairs = sparse.product, sparse.pairs
    threads = threads_for(frame, product.rows * product.columns * product.depth)
    rows = Side(pairs, ix.ceildiv(pairs, sparse.capacity), _PAIR_SETUP)
    _, down, across = rectangle(frame, threads, 1, rows, Side(sparse.panels, 1, _PANEL_SETUP))
    sparse.build(down, across, sparse.following(down[0] + down[1]), are_weights_cached=False)


def build_line(frame: Frame, image: Index, y: Index, wanted: Wanted | None) -> None:
    """On the calling thread, with weights that stay in the second-level cache."""
    b, (_, _, height, width) = frame.b, frame.result.shape
    sparse = _Sparse(frame, named(b, (image * height + y) * width, "row"), 1, width)
    blocks = Runs.of(b, sparse.pairs, ix.ceildiv(sparse.pairs, sparse.capacity))
    with b.loop("block", blocks.count) as block:
        down = blocks.span(b, block)
        ahead = wanted and replace(
            wanted, start=ex.address(wanted.start, 2 * down[0] * wanted.per_row)
        )
        sparse.build(down, (0, sparse.panels), ahead, are_weights_cached=True)


class _Sparse:
    def __init__(self, frame: Frame, first_row: Index, runs: Index, pixels: Index) -> None:
        """For some runs of so many pixels, which follow each other among the product's rows."""
        self.frame, self.b, self.product = frame, frame.b, of_convolution(frame, DType.f32)
        self.first_row, self.runs, self.pixels = first_row, runs, pixels
        filters, self.channels, *taps = (ix.evaluate(n, {}) for n in frame.node.inputs[1].shape)
        self.taps, self.width = math.prod(taps), panel_width(filters)
        self.steps, self.panels = self.taps * -(-self.channels // STEP), -(-filters // self.width)
        self.pairs = runs * ix.ceildiv(pixels, 2)
        fitting = frame.target.l2_bytes // 2 // (2 * 4 * (self.steps * STEP + self.width))
        self.capacity = ix.minimum(min(max(fitting, FEWEST_PIXELS), _MOST_PAIRS), self.pairs)
        self.inputs = frame.scratch("inputs", [self.steps, self.capacity, 2, STEP])
        self.masks = frame.scratch("masks", [self.steps, self.capacity, 2], DType.u64)
        self.sums = frame.scratch("sums", [self.capacity, 2, self.width])

    def build(
        self,
        down: tuple[Index, Index],
        across: tuple[Index, Index],
        wanted: Wanted | None,
        *,
        are_weights_cached: bool,
    ) -> None:
        """Some pairs by some panels, each given as a first and a count."""
        frame, b, steps = self.frame, self.b, self.steps
        (first, count), (first_panel, panels) = down, across
        filters, shape = frame.node.inputs[1], (self.panels, steps, STEP, self.width)
        weights = frame.packed(filters, shape, partial(_pack, self.width))
        needed = frame.packed(filters, [steps], _needed_inputs, DType.u64)
        with b.loop("pair", count) as pair:
            self._copy(pair, *self._rows_of(first + pair), needed)

        # The vectors that each tile fetches, of the next step's weights and of what is wanted.
        own_share = 0 if are_weights_cached else ix.ceildiv(STEP * self.width // LANES, count)
        share = ix.ceildiv(2 * wanted.per_row // LANES, steps * panels) if wanted else 0
        own_share, share = (named(b, n, "vectors") for n in (own_share, share))
        later = b.variable(wanted.start if wanted else self.inputs.pointer, "later")
        with (
            b.loop("panel", first_panel + panels, first_panel) as panel,
            b.loop("step", steps) as step,
            b.loop("pair", count) as pair,
        ):
            b.call(
                frame.callee(tile_function(self.width)),
                *(self.inputs.address(step, pair, 0, 0), self.masks.address(step, pair, 0)),
                *(weights.address(panel, step, 0, 0), self.sums.address(pair, 0, 0), step),
                *(weights.address(panel, step + 1, 0, pair * own_share * LANES), own_share),
                *(later, share),
            )
            b.assign(later, ex.address(later, share * LANES))
            with b.if_(ex.less(steps - 2, step)):
                self._finish(first + pair, panel, self.sums[pair])

    def following(self, pair: Index) -> Wanted | None:
        """The inputs from a pair on, if they lie back to back. After the last, its own copy."""
        left, row = self.product.left, Symbol("row")
        place = self.frame.locate(left.value, left.indices(0, row, 0))
        if self.taps > 1 or not place or ix.stride_of(place[1], row) != self.channels:
            return None
        start = self.b.variable(self.inputs.pointer, "following")
        with self.b.if_(ex.less(pair, self.pairs)):
            self.b.assign(start, ex.address(place[0], ix.substitute(place[1], {row: 2 * pair})))
        return Wanted(start, self.channels)

    def _rows_of(self, pair: Index) -> tuple[Index, Index]:
        """Its first row of the product, and how many it has."""
        if self.pixels % 2 == 0:
            return self.first_row + named(self.b, pair, "pair") * 2, 2
        run, own = ix.unravel(pair, (self.runs, ix.ceildiv(self.pixels, 2)))
        pixel = self.b.symbol(2 * own, "pixel")
        height = self.b.symbol(ix.minimum(self.pixels - pixel, 2), "height", 1, 2)
        return named(self.b, self.first_row + run * self.pixels + pixel, "row"), height

    def _copy(self, pair: Index, first: Index, height: Index, needed: Buffer) -> None:
        """Takes a pair through the prologue. A lone pixel is copied twice."""
        b, left, (whole, rest) = self.b, self.product.left, divmod(self.channels, STEP)

        def copy_step(row: Index, nth: Index, step: Index, inputs: int) -> None:
            found = [needed.load(step)]
            for k in range(0, inputs, LANES):
                vector = Lanes(b, LANES, step * STEP + k).map(lambda i: left.read(0, row, i, None))
                b.write(self.inputs, [step, pair, nth, k], vector)
                found.append(ex.apply("shl", nonzero_bits(vector), k))
            b.write(self.masks, [step, pair, nth], reduce(partial(ex.apply, "or"), found))

        with b.loop("row", 2) as nth:
            row = b.symbol(first + ix.minimum(nth, height - 1), "row", 0, self.product.rows - 1)
            with b.loop("tap", self.taps) as tap, b.loop("step", whole) as step:
                copy_step(row, nth, tap * whole + step, STEP)
            if rest:
                copy_step(row, nth, whole, rest)

    def _finish(self, pair: Index, panel: Index, sums: Buffer) -> None:
        (row, height), width = self._rows_of(pair), self.width
        columns = panel * width, columns_of(self.frame, self.product.columns, width, panel)
        results = TileResults(self.frame, self.product, 0, row, height, *columns)
        later = ix.minimum(row + 2 * _PAIRS_AHEAD, self.product.rows - height)
        replace(results, row=later).prefetch(width, has_first_output=False)
        results.write_from_memory(sums)


def _as_matrix(weights: Array) -> Array:
    """A row for each channel of each tap."""
    return np.moveaxis(weights, (0, 1), (-1, -2)).reshape(-1, len(weights))


def _pack(width: int, weights: Array) -> Array:
    panels = pack_panels(_as_matrix(weights), width)
    missing = -panels.shape[1] % STEP
    return np.pad(panels, ((0, 0), (0, missing), (0, 0))) if missing else panels


def _needed_inputs(weights: Array) -> Array:
    """A bit for each that may have a weight which is not finite, and so makes NaN of a zero."""
    with np.errstate(all="ignore"):
        is_needed = ~np.isfinite(_as_matrix(weights.sum(0, keepdims=True))[:, 0])
    whole = np.pad(is_needed, (0, -len(is_needed) % STEP))
    return np.packbits(whole, bitorder="little").view("<u8")
