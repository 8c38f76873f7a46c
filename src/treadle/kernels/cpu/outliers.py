"""Keeps each output of a Winograd convolution in floats true to the inputs that it reads.

The transforms mix all the inputs of a patch. So they would spread a NaN, and the rounding error of
a huge value, to outputs whose windows do not hold it. Sizes are compared as *energies*: sums of
squares, with each channel scaled by its weights. An output is *spoiled* if its patch has far more
energy than its own window, or so much that a transform might overflow. A spoiled output is 0 if
its window is, and is otherwise computed directly, with weights from `recovery`.

The input's transform adds up a patch's energy in passing, and that of a few *cores*: pixels that
the windows of two by two outputs all hold. A window has at least its core's energy, which shows
that nearly all patches are sound. The rest are surveyed window by window.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Type, Var
from treadle.kernels.cpu.recovery import pack_signs, recover_function, sign_planes
from treadle.kernels.cpu.tiling import (
    MOST_ROWS,
    DeepSums,
    Multiplier,
    Stream,
    count_calls,
    in_calls,
)
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes, accumulator, vector_for, vector_reduce

#: How many times a window's energy its patch may have. Even inputs give 4, and the
#: activations of pretrained ResNets stay below this.
MOST_RATIO = 128
#: With less energy than this, nothing overflows, whatever the channels' scales are.
_MOST_ENERGY = 1e30
#: Sums of squares start here, and so are never subnormal, which would slow a CPU down.
_TINY = float(np.finfo(np.float32).tiny)
#: A patch's record starts with a bit for each spoiled output, their number, and how many of them
#: are direct. Then come their numbers, the direct ones first, and the offsets of their windows.
_BITS, _SPOILED, _DIRECT, _NUMBERS = range(4)


@frozen
class Footprint:
    """A patch's outputs and a window's taps, each down and across."""

    outputs: tuple[int, int]
    taps: tuple[int, int]

    @property
    def pixels(self) -> tuple[int, int]:
        return self.outputs[0] + self.taps[0] - 1, self.outputs[1] + self.taps[1] - 1

    def cores(self, axis: int) -> list[range]:
        """Along one axis, some of the pixels that each pair of outputs share. None overlap."""
        taps, firsts = self.taps[axis], range(0, self.outputs[axis], 2)
        return [range(first + min(taps - 1, 1), first + min(taps, 3)) for first in firsts]

    @property
    def offsets_field(self) -> int:
        return _NUMBERS + math.prod(self.outputs)

    @property
    def record_size(self) -> int:
        """A last tile reads offsets for all its rows."""
        return self.offsets_field + math.prod(self.outputs) + MOST_ROWS


@frozen
class Tensors:
    """A convolution, seen as one of two dimensions without dilation."""

    #: The transformed weights, as [panels, points, channels, width].
    points: Buffer
    #: Gives the original ones as [filters, channels, taps down, taps across].
    arrange: Callable[[Array], Array]
    #: Both take a patch's corner, a row and a column of the patch, and a channel or a filter.
    read: Callable[[Shape, Index, Index, Index], Expr]
    write: Callable[[Shape, Index, Index, Index, Expr], None]


class Outliers:
    """For the patches of one block. A patch's `corner` is its image and its first output pixel."""

    def __init__(
        self,
        frame: Frame,
        footprint: Footprint,
        capacity: Index,
        multiplier: Multiplier,
        tensors: Tensors,
    ) -> None:
        self._frame, self._b, self._footprint = frame, frame.b, footprint
        self._multiplier, self._read, self._write = multiplier, tensors.read, tensors.write
        weights, width, arrange = frame.node.inputs[1], multiplier.width, tensors.arrange
        self._channels = channels = ix.evaluate(tensors.points.shape[2], {})
        self._scales = frame.packed(weights, [channels], lambda w: _squared_scales(arrange(w)))
        planes = ix.evaluate(multiplier.panels, {}), sign_planes(footprint.taps), channels, width
        self._signs = frame.packed(
            weights, planes, lambda w: pack_signs(arrange(w), width), DType.i8
        )
        #: The taps of one panel, and its number.
        self._weights = frame.scratch("taps", [math.prod(footprint.taps), channels, width])
        self._points, self._recovered = tensors.points, self._b.variable(ex.as_expr(-1), "panel")
        self._records = frame.scratch("records", [capacity, footprint.record_size], DType.i64)
        self._pixels = frame.scratch("pixels", [capacity, *footprint.pixels, channels])
        #: The energy in each column of a patch's pixels, in the rows of each core, and the rest.
        shape = footprint.pixels[1], len(footprint.cores(0)), frame.lanes
        self._in_cores = self._b.allocate(DType.f32, shape, "energies")
        self._tiny = ir.Const(Type(DType.f32, frame.lanes), _TINY)
        self._elsewhere = self._b.variable(self._tiny, "energy")

    @contextmanager
    def watching(self, patch: Index, corner: Shape, outputs: Sequence[Index]) -> Iterator[None]:
        """Around the transform of a patch with so many `outputs`, which is `adding` its inputs."""
        b, footprint = self._b, self._footprint
        b.assign(self._elsewhere, self._tiny)
        for cell in np.ndindex(footprint.pixels[1], len(footprint.cores(0))):
            b.write(self._in_cores, (*cell, 0), self._tiny)
        yield
        record, pixels = self._records[patch], self._pixels[patch]
        b.write(record, [_BITS], 0)
        with b.if_(ex.apply("not", self._is_sound(outputs))):
            with b.loop("y", footprint.pixels[0]) as y, b.loop("x", footprint.pixels[1]) as x:

                def gather(channel: Index) -> None:
                    b.write(pixels, (y, x, channel), self._read(corner, y, x, channel))

                vector_for(b, self._channels, self._frame.lanes, gather)
            b.call(
                self._frame.callee(_survey_function(footprint, self._frame.lanes)),
                *(pixels.address(0, 0, 0), self._scales.pointer, self._channels),
                *(*outputs, record.address(0)),
            )

    @contextmanager
    def adding(self, channels: Lanes) -> Iterator[Callable[[Index, Sequence[Expr]], None]]:
        """Gives what takes each column of a patch's pixels in these channels, and its number."""
        b, cores = self._b, self._footprint.cores(0)
        scales, squares = channels.map(self._scales.load), b.variable(self._tiny, "squares")

        def with_squares(total: Expr, vectors: Iterable[Expr]) -> Expr:
            return reduce(lambda total, vector: ex.fma(vector, vector, total), vectors, total)

        def with_scaled(energy: Expr, squares: Expr) -> Expr:
            return ex.select(channels.mask, ex.fma(squares, scales, energy), energy)

        def add(column: Index, vectors: Sequence[Expr]) -> None:
            for n, rows in enumerate(cores):
                old = b.let(self._in_cores.load(column, n, 0, lanes=channels.count))
                own = with_squares(self._tiny, (vectors[row] for row in rows))
                b.write(self._in_cores, (column, n, 0), with_scaled(old, own))
            others = (x for row, x in enumerate(vectors) if not any(row in each for each in cores))
            b.assign(squares, with_squares(squares, others))

        yield add
        b.assign(self._elsewhere, with_scaled(self._elsewhere, squares))

    def spoiled(self, patch: Index) -> Expr:
        """A bit for each output that `mend` writes, row after row."""
        return self._b.let(self._records.load(patch, _BITS), "spoiled")

    def mend(self, patch: Index, corner: Shape, panel: Index, like: Sequence[Stream]) -> None:
        """Writes a patch's spoiled outputs in one panel.

        It prefetches nothing, but with streams `like` the transformed product's it shares a tile.
        """
        frame, b, multiplier = self._frame, self._b, self._multiplier
        footprint, record, height = self._footprint, self._records[patch], multiplier.tallest
        outputs, taps = math.prod(footprint.outputs), math.prod(footprint.taps)
        calls = count_calls(self._channels)
        sums = DeepSums(frame, "direct", (outputs + height, multiplier.width), taps * calls)
        spoiled, direct = (b.symbol(record.load(each), "count") for each in (_SPOILED, _DIRECT))
        columns, no_offset = multiplier.columns_of(panel), record.address(footprint.record_size - 1)
        nowhere = ex.reinterpret(no_offset, ir.pointer_to(DType.u8))
        with b.if_(ex.both(ex.less(0, direct), ex.apply("ne", self._recovered, panel))):
            b.call(
                frame.callee(recover_function(footprint.outputs, footprint.taps, frame.lanes)),
                *(each.address(panel, 0, 0, 0) for each in (self._points, self._signs)),
                *(self._weights.strides[0], self._weights.pointer),
            )
            b.assign(self._recovered, panel)
        with b.loop("tile", ix.ceildiv(direct, height)) as tile, b.loop("tap", taps) as tap:
            own = sums.tile(tile * height * multiplier.width, height, columns)
            with in_calls(b, self._channels) as (call, k, depth):
                multiplier.multiply(
                    height=height,
                    panel=panel,
                    a=self._pixels.address(patch, *ix.unravel(tap, footprint.taps), k),
                    row_offsets=record.address(footprint.offsets_field + tile * height),
                    segment_offsets=no_offset,
                    depth=depth,
                    weights=self._weights.address(tap, k, 0),
                    sums=own,
                    accumulate=tap * calls + call,
                    ahead=[replace(each, pointer=nowhere, step=0) for each in like],
                )
                sums.end_call(own, tap * calls + call)
        with b.loop("output", spoiled) as nth:
            number = b.symbol(record.load(_NUMBERS + nth), "output", 0, outputs - 1)
            y, x = ix.unravel(number, footprint.outputs)

            def write(column: Index) -> None:
                total = sums.buffer.load(nth, column, mask=ex.less(nth, direct))
                self._write(corner, y, x, panel * multiplier.width + column, total)

            vector_for(b, columns, frame.lanes, write)

    def _is_sound(self, outputs: Sequence[Index]) -> Expr:
        """Whether the cores show it, for so many outputs. Not if the energy is not finite."""
        b, footprint, lanes = self._b, self._footprint, self._frame.lanes
        cells = {
            (column, n): b.let(self._in_cores.load(column, n, 0, lanes=lanes))
            for column, n in np.ndindex(footprint.pixels[1], len(footprint.cores(0)))
        }
        least, parts = ex.as_expr(math.inf, DType.f32), []
        for down in range(len(footprint.cores(0))):
            for across, columns in enumerate(footprint.cores(1)):
                parts.append(b.let(reduce(ex.add, [cells.pop((x, down)) for x in columns])))
                core = b.let(ex.reduce_lanes("add", parts[-1]), "core")
                exists = ex.both(ex.less(2 * down, outputs[0]), ex.less(2 * across, outputs[1]))
                is_less = ex.both(exists, ex.apply("lt", core, least))
                least = b.let(ex.select(is_less, core, least), "least")
        whole = ex.reduce_lanes("add", reduce(ex.add, [*cells.values(), *parts, self._elsewhere]))
        return ex.apply("lt", whole, ex.mul(least, MOST_RATIO))


def _squared_scales(weights: Array) -> Array:
    """By channel, the most energy that one filter's taps have."""
    energies = np.einsum("fcyx,fcyx->fc", weights, weights)
    return np.asarray(np.maximum(energies.max(axis=0), np.float32(_TINY)))


@cache
def _survey_function(footprint: Footprint, lanes: int) -> Function:
    """Fills the record of a patch, of which `rows` by `columns` outputs exist.

    In f64 no square overflows or vanishes, so a window has no energy only if it is all zeros.
    """
    pixels, scales = (Var(ir.pointer_to(DType.f32), name) for name in ("pixels", "scales"))
    record = Var(ir.pointer_to(DType.i64), "record")
    channels, rows, columns = Symbol("channels"), Symbol("rows"), Symbol("columns")
    b, inputs = Builder("outliers"), Buffer.dense(pixels, (*footprint.pixels, channels))
    energies = b.allocate(DType.f64, footprint.pixels, "energies")
    of_patch = accumulator(b, "add", DType.f64)
    with b.loop("y", footprint.pixels[0]) as y, b.loop("x", footprint.pixels[1]) as x:

        def scaled_square(channel: Index) -> Expr:
            element = b.let(ex.convert(inputs.load(y, x, channel), DType.f64))
            return ex.mul(ex.mul(element, element), ex.convert(ex.load(scales, channel), DType.f64))

        squares = accumulator(b, "add", DType.f64, lanes // 2)
        vector_reduce(b, channels, lanes // 2, squares, "add", scaled_square)
        of_pixel = b.let(ex.reduce_lanes("add", squares))
        b.write(energies, (y, x), of_pixel)
        b.assign(of_patch, ex.add(of_patch, of_pixel))

    with b.loop("field", footprint.record_size) as field:
        b.store(record, field, 0)
    bits, count = (b.variable(ex.as_expr(0), name) for name in ("bits", "count"))
    with b.loop("are_zeros", 2) as are_zeros:
        b.store(record, _DIRECT, count)
        with b.loop("y", rows) as y, b.loop("x", columns) as x:
            taps = (energies.load(y + i, x + j) for i, j in np.ndindex(footprint.taps))
            of_window = b.let(reduce(ex.add, taps))
            allowed = ex.apply("min", ex.mul(of_window, MOST_RATIO), _MOST_ENERGY)
            is_spoiled = ex.apply("not", ex.apply("le", of_patch, allowed))
            is_due = ex.apply("eq", ex.apply("eq", of_window, 0), ex.apply("eq", are_zeros, 1))
            with b.if_(ex.both(is_spoiled, is_due)):
                number, nth = y * footprint.outputs[1] + x, b.symbol(count, "nth")
                b.store(record, _NUMBERS + nth, number)
                b.store(record, footprint.offsets_field + nth, inputs.position((y, x, 0)))
                b.assign(bits, ex.apply("or", bits, ex.apply("shl", 1, number)))
                b.assign(count, nth + 1)
    b.store(record, _BITS, bits)
    b.store(record, _SPOILED, count)
    name = "survey_{}x{}_by_{}x{}".format(*footprint.outputs, *footprint.taps)
    return Function(name, (pixels, scales, channels, rows, columns, record), b.finish())
