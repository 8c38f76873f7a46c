"""Windows over row-major images, with a line's pixels across the lanes. A unit is one group."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Var
from treadle.kernels.cpu.shuffles import picked
from treadle.kernels.cpu.sliding.blocks import Sliding, group_size
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, vector_for, vector_loop

#: With more in a group, it pays to turn the image so that channels come last.
_MOST_CHANNELS, _MOST_FILTERS = 64, 4


def suits(node: g.Node, minor: int) -> bool:
    """`minor` is the input's contiguous axis."""
    sizes = group_size(node)
    if sizes is None or minor != len(node.inputs[0].shape) - 1:
        return False
    return sizes[0] <= _MOST_CHANNELS and sizes[1] <= _MOST_FILTERS


def build(frame: Frame) -> None:
    _AcrossPixels(frame).slide()


class _AcrossPixels(Sliding):
    def slide(self) -> None:
        frame, rank = self.frame, len(self.space)
        self.units, self.depth = frame.result.shape[1] // self.filters, self.channels
        is_line = self.space[-2] == 1
        self.axis, self.pixels = rank - (1 if is_line else 2), frame.lanes
        spare = frame.target.vector_registers - 2
        longest = min(spare // (self.filters + 1) // (self.window.strides[self.axis] + 1 >> 1), 8)
        self.strip = self.even_strip(max(longest, 1), frame.lanes if is_line else 1)
        self._weights = None
        if not self.is_pool and frame.group.has_constant_weights:
            value = frame.node.inputs[1]
            shape = match.static(value.shape) or ()
            self._weights = frame.packed(
                value, shape, lambda w: w.astype(np.float32, "C"), DType.f32
            )
        is_flat = self.depth == 1 and rank == 2
        inputs = (1, 2048 if is_flat else 512) if is_line else (32 if self.depth == 1 else 8, 128)
        self.build((*[2 if self.depth == 1 else 4] * (rank - 2), *inputs))

    def allocate(self, block: Sequence[int], reach: Shape) -> Buffer:
        """A line's last vector may be stored, or loaded, from any of its pixels on."""
        frame = self.frame
        self._sums = frame.scratch("sums", [self.filters, *block])
        width = ix.round_up(reach[-1], frame.lanes) + frame.lanes
        return frame.scratch("band", [self.depth, *reach[:-1], width])

    def channel(self, unit: Index, k: Index) -> Index:
        return unit * self.channels + k

    def begin(self, unit: Index) -> None:
        pass

    def stage_line(self, line: Expr, at: Shape, count: Index, k: Index) -> None:
        image, unit, *outer, left = at

        def copy(lanes: Lanes) -> None:
            channel = self.channel(unit, k)
            vector = lanes.map(lambda x: self.read((image, channel, *outer, left + x)))
            padded = ex.select(lanes.mask, vector, self.fill)
            self.b.store(line, lanes.first, padded)

        vector_loop(self.b, count, self.frame.lanes, copy)

    def load(self, band: Buffer, at: Shape) -> Expr:
        lanes, stride = self.frame.lanes, self.window.strides[-1]
        # Where lanes are picked anyway, a known offset costs nothing, and the loads stay aligned.
        known = at[-1] % lanes
        first = known if isinstance(known, int) and stride > 1 and known < stride else 0
        start = at[-1] - first
        vectors = [band.load(*at[:-1], start + n * lanes, lanes=lanes) for n in range(stride)]
        return picked(vectors, range(first, stride * lanes, stride))

    def weight(self, unit: Index, k: Index, taps: Shape, filter_: int) -> Expr:
        frame, at = self.frame, (unit * self.filters + filter_, k, *taps)
        weight = self._weights.load(*at) if self._weights else frame.read(frame.node.inputs[1], at)
        return ex.splat(weight, frame.lanes)

    def keep(self, corner: Shape, totals: list[list[Var]]) -> None:
        for n, each in enumerate(totals):
            for filter_, total in enumerate(each):
                self.b.write(self._sums, (filter_, *self.in_strip(corner, n)), total)

    def write_line(self, line: Shape, at: Shape, count: Index) -> None:
        image, unit, *outer, left = at
        with self.b.loop("filter", self.filters) as filter_:

            def write(x: Index) -> None:
                place = image, unit * self.filters + filter_, *outer, left + x
                self.frame.write(place, self.as_result(self._sums.load(filter_, *line, x)))

            vector_for(self.b, count, self.frame.lanes, write)
