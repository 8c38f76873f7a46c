"""Slides a window over a block of outputs, whatever lies across a vector's lanes.

A task copies the inputs under its block into a padded *band*, which stays in the cache. That runs
the prologue once for each, and leaves the loops over the window with no tests and fixed offsets.
A *strip* of neighbouring outputs then shares its loads, in registers. The sums wait in memory, so
the epilogue is built only once. A *unit* is the channels that go through all this together.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce

from treadle.frozen import frozen
from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.quantized import is_byte_product
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Var
from treadle.ir.operations import identity
from treadle.kernels.cpu.tiling import named
from treadle.kernels.frame import Frame
from treadle.kernels.sums import reducing
from treadle.loops.vectorize import accumulator

#: So many products of two bytes add up exactly in f32.
_MOST_EXACT_TERMS = (1 << 24) // (255 * 128)
#: A larger window would need a band that is far beyond the cache.
_MOST_REACH = 1 << 14
#: A longer step would leave most of a band unused.
_MOST_STRIDE = 4
#: Operations on vectors, beside which handing out a task and padding its band cost little.
_TASK_STEPS = 1 << 15
#: A window with so few operations for each input waits for memory.
_MOST_STREAMED_STEPS = 4
#: Along a strip, the most taps of a convolution and of a pool that are unrolled.
_MOST_UNROLLED, _MOST_UNROLLED_IN_POOL = 7, 15


def group_size(node: g.Node) -> tuple[int, int] | None:
    """The channels and the filters of a group, if a window of this kind can slide."""
    op = node.op
    if not isinstance(op, g.Conv | g.Pool) or any(
        0 in x.shape for x in (*node.inputs, *node.outputs)
    ):
        return None
    window, is_float = op.window, node.outputs[0].dtype is DType.f32
    reach = ix.product(window.reach(axis, 1) for axis in range(len(window.taps)))
    if not ix.at_most(reach, _MOST_REACH) or max(window.strides) > _MOST_STRIDE:
        return None
    if isinstance(op, g.Pool):
        return (1, 1) if is_float else None
    shape = match.static(node.inputs[1].shape)
    if shape and (
        is_float or (is_byte_product(node) and math.prod(shape[1:]) <= _MOST_EXACT_TERMS)
    ):
        return shape[1], shape[0] // op.groups
    return None


@frozen
class Span:
    """A block along one spatial axis."""

    first: Index
    count: Index
    #: The input at the band's edge, and how far the block's outputs read from there.
    start: Index
    reach: Index
    #: The part of that which is not padding, from the band's edge.
    skipped: Index
    inside: Index


@contextmanager
def loops(b: Builder, shape: Sequence[Index]) -> Iterator[Shape]:
    with ExitStack() as stack:
        yield tuple(stack.enter_context(b.loop("position", size)) for size in shape)


class Sliding(ABC):
    """A subclass sets the attributes below, and then calls `build`."""

    units: Index
    #: Vectors of a unit's inputs that each pixel has. A sum runs over them.
    depth: int
    #: The spatial axis of a strip, and its vectors for each filter.
    axis: int
    strip: int
    #: The outputs in a vector along the last axis.
    pixels: int

    def __init__(self, frame: Frame) -> None:
        op, sizes = frame.node.op, group_size(frame.node)
        assert isinstance(op, g.Conv | g.Pool) and sizes
        self.frame, self.b, self.window, self.x = frame, frame.b, op.window, frame.node.inputs[0]
        self.channels, self.filters = sizes
        self.space, self.is_pool = frame.result.shape[2:], isinstance(op, g.Pool)
        self.operation = op.reducer if isinstance(op, g.Pool) else "add"
        self.fill = identity(self.operation, DType.f32)

    @abstractmethod
    def allocate(self, block: Sequence[int], reach: Shape) -> Buffer:
        """Sets memory aside, and gives the band. Its axes are depth, space, and any others."""

    @abstractmethod
    def channel(self, unit: Index, k: Index) -> Index:
        """The input's first channel at this depth of a unit."""

    @abstractmethod
    def begin(self, unit: Index) -> None:
        """Comes before the rest of a unit's work."""

    @abstractmethod
    def stage_line(self, line: Expr, at: Shape, count: Index, k: Index) -> None:
        """Copies `count` pixels, from the input `at` on. That has a unit for its channel."""

    @abstractmethod
    def load(self, band: Buffer, at: Shape) -> Expr:
        """What a tap multiplies."""

    @abstractmethod
    def weight(self, unit: Index, k: Index, taps: Shape, filter_: int) -> Expr: ...

    @abstractmethod
    def keep(self, corner: Shape, totals: list[list[Var]]) -> None:
        """Stores a strip's sums, which are by output and then by filter."""

    @abstractmethod
    def write_line(self, line: Shape, at: Shape, count: Index) -> None:
        """Takes a line of the block's sums through the epilogue, to the outputs from `at` on."""

    def build(self, inputs: Sequence[int]) -> None:
        """`inputs` is about how many a block should read, beside its margins, along each axis."""
        frame, b, axes = self.frame, self.b, range(len(self.space))
        block = [self._block_size(axis, inputs[axis]) for axis in axes]
        band = self.allocate(block, tuple(map(self.window.reach, axes, block)))
        steps = self.depth * self.filters * math.prod(self.window.taps)
        work = ix.product(map(ix.minimum, self.space, block)) * steps
        per_task = ix.minimum(_TASK_STEPS * self.pixels // ix.maximum(work, 1) + 1, 64)
        blocks, runs = list(map(ix.ceildiv, self.space, block)), ix.ceildiv(self.units, per_task)
        counts = [frame.result.shape[0], *blocks, runs]
        task = frame.split_into(ix.product(counts))
        grid = [named(b, count, "count") for count in counts]
        image, *place, run = (named(b, each, "part") for each in ix.unravel(task, grid))
        per_task = named(b, per_task, "units")
        spans = list(map(self._span, axes, place, block))
        *outer, last = spans

        self._pad(band, spans)
        with b.loop("unit", ix.minimum(self.units - run * per_task, per_task)) as nth:
            unit = b.symbol(run * per_task + nth, "unit", 0, self.units - 1)
            self.begin(unit)
            # After the last unit comes the first, further down the first axis that has blocks.
            is_last = named(b, (unit + 1) // ix.maximum(self.units, 1), "is_last")
            down = next((axis for axis in axes if blocks[axis] != 1), 0)
            shift = [is_last * block[n] * self.window.strides[n] * (n == down) for n in axes]
            following = image, named(b, (unit + 1) * (1 - is_last), "following"), *shift
            with loops(b, [self.depth, *(span.inside for span in outer)]) as (k, *line):
                line = [i + span.skipped for i, span in zip((*line, 0), spans, strict=True)]
                at = image, unit, *(i + span.start for i, span in zip(line, spans, strict=True))
                start = ex.address(band.pointer, reduce(Buffer.__getitem__, line, band[k]).offset)
                if self._is_streamed:
                    self._prefetch_line(following, at[2:], last.inside, k)
                self.stage_line(b.let(start, "line"), at, last.inside, k)
            strips = [ix.ceildiv(spans[axis].count, self._strip_size(axis)) for axis in axes]
            with loops(b, strips) as strip:
                corner = tuple(strip[axis] * self._strip_size(axis) for axis in axes)
                if not self._is_streamed:
                    self._prefetch(following, spans, corner)
                slide = self._pool if self.is_pool else partial(self._convolve, unit)
                self.keep(corner, slide(band, corner))
            with loops(b, [span.count for span in outer]) as row:
                pixel = (i + span.first for i, span in zip((*row, 0), spans, strict=True))
                self.write_line(row, (image, unit, *pixel), last.count)

    def as_result(self, total: Expr) -> Expr:
        return ex.convert(total, self.frame.result.dtype)

    def read(self, at: Shape) -> Expr:
        return ex.convert(self.frame.read(self.x, at), DType.f32)

    def even_strip(self, longest: int, pixels: int = 1) -> int:
        """A ragged last strip is computed whole, and each takes about two steps to start."""
        size = self.space[self.axis]
        if not isinstance(size, int):
            return longest
        return min(range(longest, 0, -1), key=lambda n: -(-size // (n * pixels)) * (n + 2))

    def in_strip(self, corner: Shape, number: int) -> Shape:
        """Where one of a strip's vectors starts."""
        return self._moved(corner, number * self._pixels_along(self.axis))

    def _strip_size(self, axis: int) -> int:
        return (self.strip if axis == self.axis else 1) * self._pixels_along(axis)

    def _pixels_along(self, axis: int) -> int:
        return self.pixels if axis == len(self.space) - 1 else 1

    def _block_size(self, axis: int, inputs: int) -> int:
        """Whole strips. Where the margin is wide, so is the block, or copying would be the work."""
        window, size, strip = self.window, self.space[axis], self._strip_size(axis)
        outputs = -(-max(inputs, ix.evaluate(window.reach(axis, 1), {})) // window.strides[axis])
        if isinstance(size, int):
            outputs = -(-size // max(round(size / outputs), 1))
        return -(-outputs // strip) * strip

    def _span(self, axis: int, number: Index, most: int) -> Span:
        b, window = self.b, self.window

        def bounded(index: Index, name: str, high: Index) -> Index:
            return index if isinstance(index, int) else b.symbol(index, name, 0, high)

        first, widest = number * most, window.reach(axis, most)
        count = bounded(ix.minimum(self.space[axis] - first, most), "outputs", most)
        start, reach = first * window.strides[axis] - window.before[axis], window.reach(axis, count)
        skipped = bounded(ix.minimum(ix.maximum(-start, 0), widest), "skipped", widest)
        inside = ix.maximum(ix.minimum(self.x.shape[2 + axis] - start, reach) - skipped, 0)
        return Span(first, count, start, reach, skipped, bounded(inside, "inside", widest))

    def _pad(self, band: Buffer, spans: Sequence[Span]) -> None:
        """Every unit of a task has its padding in the same places."""
        b, lanes, (*outer, last) = self.b, self.frame.lanes, spans
        padding = ix.total(span.reach - span.inside for span in spans)
        vectors = ix.ceildiv(last.reach * band.strides[len(spans)], lanes)
        with (
            b.if_(ex.less(0, padding)),
            loops(b, [self.depth, *(span.reach for span in outer), vectors]) as (*line, vector),
        ):
            start = reduce(Buffer.__getitem__, line, band).offset + vector * lanes
            b.store(band.pointer, start, ir.Const(ir.Type(DType.f32, lanes), self.fill))

    @property
    def _is_streamed(self) -> bool:
        """Whether the copy is most of the work, so that memory must be kept busy during it."""
        steps = self.filters * math.prod(self.window.taps) // math.prod(self.window.strides)
        has_short_lines = self.pixels > 1 and self.axis != len(self.space) - 1
        return has_short_lines and self._is_large and steps <= _MOST_STREAMED_STEPS

    @property
    def _is_large(self) -> bool:
        size = ix.product(self.x.shape) * self.x.dtype.size
        return not ix.at_most(size, self.frame.target.l2_bytes // 4)

    def _prefetch_line(self, following: Shape, start: Shape, count: Index, k: Index) -> None:
        frame, (image, unit, *shift) = self.frame, following
        *outer, left = (i + by for i, by in zip(start, shift, strict=True))
        per_line = frame.target.line_bytes // self.x.dtype.size
        with self.b.loop("line", ix.ceildiv(count, per_line)) as n:
            frame.prefetch(self.x, (image, self.channel(unit, k), *outer, left + n * per_line), 1)

    def _prefetch(self, following: Shape, spans: Sequence[Span], corner: Shape) -> None:
        """Each strip asks for its share of the next unit's inputs, which arrive as it computes."""
        frame, strides, axes = self.frame, self.window.strides, range(len(spans))
        if not self._is_large:
            return
        per_line = max(frame.target.line_bytes // 4, self.pixels)
        steps = [*(1 for _ in spans[1:]), per_line if self.pixels > 1 else 1]
        counts = [-(-self._strip_size(axis) * strides[axis] // steps[axis]) for axis in axes]
        with loops(self.b, [self.depth, *counts[: self.axis], *counts[self.axis + 1 :]]) as (
            k,
            *nth,
        ):
            for n in range(counts[self.axis]):
                moves = zip(
                    spans,
                    corner,
                    strides,
                    (*nth[: self.axis], n, *nth[self.axis :]),
                    steps,
                    following[2:],
                    strict=True,
                )
                at = (
                    span.start + span.skipped + i * stride + j * step + shift
                    for span, i, stride, j, step, shift in moves
                )
                frame.prefetch(self.x, (following[0], self.channel(following[1], k), *at), 1)

    def _unrolled(self, most: int) -> int:
        taps = self.window.taps[self.axis]
        return max(n for n in range(1, most + 1) if taps % n == 0)

    def _step(self, output: int, tap: int) -> int:
        """How far along a strip's axis one of its outputs reads."""
        pixel, window = output * self._pixels_along(self.axis), self.window
        return pixel * window.strides[self.axis] + tap * window.dilations[self.axis]

    def _moved(self, position: Sequence[Index], by: Index) -> Shape:
        return tuple(i + by if axis == self.axis else i for axis, i in enumerate(position))

    def _input(self, band: Buffer, k: Index, corner: Shape, taps: Shape, step: int) -> Expr:
        axes = zip(corner, self.window.strides, taps, self.window.dilations, strict=True)
        at = self._moved([i * stride + tap * gap for i, stride, tap, gap in axes], step)
        return self.b.let(self.load(band, (k, *at)), "x")

    def _total(self) -> Var:
        return accumulator(self.b, self.operation, DType.f32, self.frame.lanes)

    def _convolve(self, unit: Index, band: Buffer, corner: Shape) -> list[list[Var]]:
        """Taps are unrolled only where that brings each input under several."""
        b, all_taps = self.b, self.window.taps
        unrolled = self._unrolled(_MOST_UNROLLED) if self._step(1, 0) == self._step(0, 1) else 1
        totals = [[self._total() for _ in range(self.filters)] for _ in range(self.strip)]
        steps = [unrolled if axis == self.axis else 1 for axis in range(len(all_taps))]
        passes = self.depth, *(taps // step for taps, step in zip(all_taps, steps, strict=True))
        every = [total for each in totals for total in each]
        with reducing(b, "add", every, passes, unrolled) as (k, *nth):
            taps = tuple(i * step for i, step in zip(nth, steps, strict=True))
            load = cache(partial(self._input, band, k, corner, taps))
            for tap in range(unrolled):
                for filter_ in range(self.filters):
                    weight = b.let(self.weight(unit, k, self._moved(taps, tap), filter_), "w")
                    for n, each in enumerate(totals):
                        x, total = load(self._step(n, tap)), each[filter_]
                        b.assign(total, ex.fma(x, weight, total))
        return totals

    def _pool(self, band: Buffer, corner: Shape) -> list[list[Var]]:
        """It reduces across the strip first, since neighbouring outputs can share those results."""
        b, all_taps, combine = self.b, self.window.taps, partial(ex.apply, self.operation)
        is_shared = self._pixels_along(self.axis) == 1
        # The taps of a strided line come from the same few vectors.
        is_strided = (
            self.pixels > 1 and self.window.strides[-1] > 1 and all_taps[-1] <= _MOST_STRIDE
        )
        unrolled = self._unrolled(_MOST_UNROLLED_IN_POOL) if is_shared or is_strided else 1
        windows = [[self._step(n, tap) for tap in range(unrolled)] for n in range(self.strip)]
        totals, along = [self._total() for _ in windows], all_taps[self.axis]
        across, terms = self._moved(all_taps, 1 - along), math.prod(all_taps) // along * unrolled
        together = all_taps[-1] if is_strided and is_shared else 1
        across = *across[:-1], across[-1] // together
        with reducing(b, self.operation, totals, (along // unrolled,), terms) as (nth,):
            parts = {step: self._total() for step in sorted(set().union(*windows))}
            with reducing(b, self.operation, [*parts.values()], across, together) as taps:
                for (step, part), n in itertools.product(parts.items(), range(together)):
                    own = self._moved((*taps[:-1], taps[-1] + n), nth * unrolled)
                    x = self._input(band, 0, corner, own, step)
                    b.assign(part, combine(part, x))
            for total, steps in zip(totals, windows, strict=True):
                for step in steps:
                    b.assign(total, combine(total, parts[step]))
        return [[total] for total in totals]
