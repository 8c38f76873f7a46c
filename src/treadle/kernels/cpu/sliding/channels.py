"""Windows over channels-last images, with the input's channels across the lanes.

A unit is as many groups as fill a vector, or else one. Each lane has a sum for every filter of its
own group, and the lanes of a group are added at the end. No zero weight stands between groups, so
an infinite input stays within its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Var
from treadle.kernels.cpu.shuffles import picked
from treadle.kernels.cpu.sliding.blocks import Sliding, group_size, loops
from treadle.kernels.cpu.tiling import named
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.group import Group
from treadle.loops.vectorize import Lanes, vector_for

_LONGEST_STRIP = 14


def suits(group: Group, machine: Machine) -> bool:
    """Whether it fills more of the lanes than a product would, which has filters across them."""
    node, lanes, sizes = group.root, machine.lanes(), group_size(group.root)
    if sizes is None or not isinstance(node.op, g.Conv):
        return sizes is not None and group.minor[node.inputs[0]] == 1
    channels, filters = sizes
    filled = channels * min(_groups_in_vector(channels, lanes), node.op.groups)
    is_few = filters <= min(lanes // 2, machine.target.vector_registers // 4)
    return is_few and filled / -(-filled // lanes) > filters


def build(frame: Frame) -> None:
    _AcrossChannels(frame).slide()


def _groups_in_vector(channels: int, lanes: int) -> int:
    return lanes // channels if lanes % channels == 0 else 1


class _AcrossChannels(Sliding):
    def slide(self) -> None:
        frame, rank = self.frame, len(self.space)
        self._groups = _groups_in_vector(self.channels, frame.lanes)
        self._outputs = self._groups * self.filters
        self.units = ix.ceildiv(frame.result.shape[1], self._outputs)
        self.depth, self.axis, self.pixels = -(-self.channels // frame.lanes), rank - 1, 1
        longest = (frame.target.vector_registers - 2) // (self.filters + 1)
        if self.is_pool:
            longest //= self.window.strides[-1]
        self.strip = self.even_strip(max(min(longest, _LONGEST_STRIP), 1))
        if self.space[-2] == 1:
            inputs = 1, max(256 // self.depth, 32)
        else:
            inputs = 14 if self.depth == 1 and rank == 2 else 8, 28
        self.build((*[4] * (rank - 2), *inputs))

    def allocate(self, block: Sequence[int], reach: Shape) -> Buffer:
        """A strip's last vector of sums spills into the strips after it, which are stored later."""
        frame, shape = self.frame, (*block, self._outputs)
        self._sums = Buffer.dense(
            frame.scratch("sums", [math.prod(shape) + frame.lanes]).pointer, shape
        )
        return frame.scratch("band", [self.depth, *reach, frame.lanes])

    def channel(self, unit: Index, k: Index) -> Index:
        return unit * self._groups * self.channels + k * self.frame.lanes

    def begin(self, unit: Index) -> None:
        """Lays the unit's weights out by vector, tap, filter and lane."""
        if self.is_pool:
            return
        frame, b, value = self.frame, self.b, self.frame.node.inputs[1]
        shape = self.depth, *self.window.taps, self.filters, frame.lanes
        if frame.group.has_constant_weights:
            units = ix.evaluate(self.units, {})
            pack = partial(_packed, self.filters, self._groups, frame.lanes)
            self._weights = frame.packed(value, (units, *shape), pack, DType.f32)[unit]
            return
        self._weights = frame.scratch("weights", shape)
        with loops(b, shape[:-1]) as (k, *taps, filter_):

            def copy(lane: Index) -> None:
                group, channel = ix.unravel(lane, (self._groups, frame.lanes // self._groups))
                row = (unit * self._groups + group) * self.filters + filter_
                at = row, k * frame.lanes + channel
                exists = ex.both(*map(ex.less, at, value.shape))
                weight = frame.read_or(value, (*at, *taps), exists, 0)
                b.write(self._weights, (k, *taps, filter_, lane), weight)

            Lanes(b, frame.lanes).run(copy)

    def stage_line(self, line: Expr, at: Shape, count: Index, k: Index) -> None:
        b, (image, unit, *outer, left) = self.b, at
        first = self.channel(unit, k)

        def copy(lanes: Lanes) -> None:
            with b.loop("x", count) as x:
                vector = lanes.map(lambda c: self.read((image, first + c, *outer, left + x)))
                b.store(line, x * lanes.count, ex.select(lanes.mask, vector, 0))

        if self._groups == 1:
            self._in_vector(self.channels, k, copy)
        else:
            self._in_vector(self.x.shape[1], unit, copy)

    def load(self, band: Buffer, at: Shape) -> Expr:
        return band.load(*at, 0, lanes=self.frame.lanes)

    def weight(self, unit: Index, k: Index, taps: Shape, filter_: int) -> Expr:
        return self._weights.load(k, *taps, filter_, 0, lanes=self.frame.lanes)

    def keep(self, corner: Shape, totals: list[list[Var]]) -> None:
        b, lanes = self.b, self.frame.lanes
        vectors: list[Expr] = [total for each in totals for total in each]
        for _ in range((lanes // self._groups).bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [
                b.let(ex.add(*(picked(pair, range(n, 2 * lanes, 2)) for n in range(2))))
                for pair in pairs
            ]
        numbers = np.arange(self.strip * self._outputs).reshape(-1, self.filters, self._groups)
        order = numbers.swapaxes(1, 2).ravel().tolist()
        for first in range(0, len(order), lanes):
            positions = (order[first : first + lanes] + order[-1:] * lanes)[:lanes]
            b.write(self._sums, (*corner, first), picked(vectors, positions))

    def write_line(self, line: Shape, at: Shape, count: Index) -> None:
        frame, b, (image, unit, *outer, left) = self.frame, self.b, at
        filters, first = frame.result.shape[1], unit * self._outputs

        def write(x: Index, filter_: Index) -> None:
            total = self.as_result(self._sums.load(*line, x, filter_))
            frame.write((image, first + filter_, *outer, left + x), total)

        def each_pixel(lanes: Lanes, start: Index = 0) -> None:
            with b.loop("x", count) as x:
                lanes.run(lambda lane: write(x, start + lane))

        if filters == 1:
            vector_for(b, count, frame.lanes, lambda x: write(x, 0))
        elif self._outputs % frame.lanes:
            own = ix.minimum(filters - first, self._outputs) if self._groups > 1 else self._outputs
            with b.loop("x", count) as x:
                vector_for(b, own, frame.lanes, partial(write, x))
        else:
            with b.loop("vector", self._outputs // frame.lanes) as n:
                body = partial(each_pixel, start=n * frame.lanes)
                self._in_vector(filters, first // frame.lanes + n, body)

    def _in_vector(self, extent: Index, number: Index, body: Callable[[Lanes], None]) -> None:
        """Builds `body` for one vector of `range(extent)`, whose lanes count from 0."""
        b, lanes = self.b, self.frame.lanes
        whole, rest = extent // lanes, named(b, extent % lanes, "rest")
        if whole != 0:
            with b.if_(ex.less(number, whole)):
                body(Lanes(b, lanes))
        if rest != 0:
            with b.if_(ex.both(ex.apply("eq", number, whole), ex.less(0, rest))):
                body(Lanes(b, lanes, 0, rest))


def _packed(filters: int, groups: int, lanes: int, weights: Array) -> Array:
    """For units of `groups`, which each have `filters`. Zeros fill the lanes that are left."""
    grouped = weights.astype(np.float32).reshape(-1, filters, weights.shape[1], weights[0, 0].size)
    span = lanes // groups
    ends = -len(grouped) % groups, 0, -weights.shape[1] % span, 0
    grouped = np.pad(grouped, [(0, end) for end in ends])
    parts = grouped.reshape(len(grouped) // groups, groups, filters, -1, span, grouped.shape[-1])
    return np.ascontiguousarray(parts.transpose(0, 3, 5, 2, 1, 4))
