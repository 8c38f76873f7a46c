"""Direct, pointwise and grouped convolution, as a product whose rows are the output's pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.quantized import is_byte_product
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.cpu import gemm, turning
from treadle.kernels.cpu.dots import Dot
from treadle.kernels.cpu.matmul import MatrixRows, dot_for, stage
from treadle.kernels.cpu.reading import Reading, RowBlock, Rows, Wanted
from treadle.kernels.cpu.shuffles import picked
from treadle.kernels.cpu.sliding.blocks import loops
from treadle.kernels.cpu.tiling import named
from treadle.kernels.elements import regroups
from treadle.kernels.frame import Frame
from treadle.kernels.group import Group
from treadle.kernels.product import FusedProduct, of_convolution
from treadle.kernels.windows import read_padded, under_tap
from treadle.loops.vectorize import Lanes

#: Up to this many channel planes are interleaved with shuffles.
MOST_PLANES = 4
#: A panel with one vector of channels for each of so many taps still fits the cache.
_MOST_TAPS = 49
#: The most filters of a group that any target slides.
_MOST_NARROW = 8
#: With fewer pixels in a block, fetching the weights would take longer than using them.
_FEWEST_ROWS = 96


def keeps_pixels(node: g.Node) -> bool:
    """Whether each output pixel mixes all the channels of the input pixel in its place."""
    is_plain = node.op == g.Conv(g.Window((1, 1), (1, 1), (1, 1), (0, 0)), 1)
    return is_plain and node.inputs[0].shape[2:] == node.outputs[0].shape[2:]


def reads_planes(node: g.Node, minor: int) -> bool:
    """Whether it needs no copy of an input with this contiguous axis, as it makes one anyway."""
    op, (x, *_), (result,) = node.op, node.inputs, node.outputs
    is_cut = x.node is not None and isinstance(x.node.op, g.Slice | g.Pad)
    if not isinstance(op, g.Conv) or minor != len(x.shape) - 1 or is_cut:
        return False
    is_pointwise = set(op.window.taps) == set(op.window.strides) == {1} and set(
        op.window.before
    ) == {0}
    return is_pointwise and x.shape[2:] == result.shape[2:] and _may_turn(node)


def writes_planes(group: Group) -> bool:
    """Whether all that it stores is row-major, with the pixels where they were."""
    is_row_major = all(group.minor[x] == len(x.shape) - 1 > 1 for x in group.outputs)
    return is_row_major and _keeps_places(group) and _may_turn(group.root)


def _keeps_places(group: Group) -> bool:
    """Whether the epilogue is elementwise, but for dropping the height of a line."""

    def keeps(node: g.Node) -> bool:
        is_view = (
            isinstance(node.op, g.Reshape) and node.outputs[0].shape[:2] == node.inputs[0].shape[:2]
        )
        return isinstance(node.op, g.Elementwise | g.Cast) or (is_view and not regroups(node))

    return all(map(keeps, group.epilogue))


def _may_turn(node: g.Node) -> bool:
    """Whether a convolution is left to this template, and each image is worth a product."""
    assert isinstance(node.op, g.Conv)
    if ix.at_most(2 * ix.product(node.outputs[0].shape[2:]), _FEWEST_ROWS):
        return False
    has_template = node.outputs[0].dtype is DType.f32 or is_byte_product(node)
    shape = match.static(node.inputs[1].shape)
    return has_template and shape is not None and shape[0] // node.op.groups > _MOST_NARROW


def build(frame: Frame) -> None:
    gemm.build(frame, *_product(frame, writes_planes(frame.group)))


def build_line(frame: Frame, image: Index, y: Index, wanted: tuple[Wanted, ...]) -> None:
    """One line of a convolution with a single group, on the calling thread."""
    (product, reading), (_, _, height, width) = _product(frame, False), frame.result.shape
    if isinstance(reading.left, MatrixRows) and product.batch == 1:
        image, y = 0, image * height + y
    gemm.build_rows(frame, product, replace(reading, wanted=wanted), image, y * width, width)


def _product(frame: Frame, to_planes: bool) -> tuple[FusedProduct, Reading]:
    op, (x, weights) = frame.node.op, frame.node.inputs
    assert isinstance(op, g.Conv)
    window, space, channels = op.window, frame.result.shape[2:], weights.shape[1]
    is_pointwise = set(window.taps) == {1} and set(window.before) == {0}
    is_pointwise &= all(
        ix.at_most((size - 1) * stride + 1, whole)
        for size, stride, whole in zip(space, window.strides, x.shape[2:], strict=True)
    )
    is_variable, taps = not frame.group.has_constant_weights, math.prod(window.taps)
    has_whole_vectors, minor = channels % frame.lanes == 0, frame.group.minor[weights]
    is_interleaved = is_variable and has_whole_vectors and minor > 1 and taps <= _MOST_TAPS
    is_transposed = is_interleaved or (minor == 1 and (taps == 1 or has_whole_vectors))
    dot = dot_for(frame)
    from_planes = reads_planes(frame.node, frame.group.minor[x])
    # A pointwise convolution has no neighbours to keep together, so images are just more rows.
    by_image = from_planes or to_planes or not is_pointwise
    product = of_convolution(
        frame, dot.right.dtype, dot.group, channels_last=not is_interleaved, by_image=by_image
    )
    left: Rows = (
        (_Planes if from_planes else MatrixRows)(frame, dot, product, 1)
        if is_pointwise
        else _Band(frame, dot, op, may_join=not is_interleaved)
    )
    return product, Reading(dot, left, is_transposed, taps if is_interleaved else 1, to_planes)


class _Planes(MatrixRows):
    """The pixels of a row-major image, which are turned in blocks as they are copied."""

    def _stage(self, staged: Buffer, count: Index, at: Callable[[Index, Index], Shape]) -> None:
        frame, dot, x = self._frame, self._dot, self._view.value

        def copy(channels: Lanes, pixels: Lanes) -> None:
            def load(n: Index) -> Expr:
                frame.prefetch(x, at(pixels.first, channels.first + channels.count + n))
                return pixels.map(lambda pixel: frame.read(x, at(pixel, channels.first + n)))

            def store(n: Index, vector: Expr) -> None:
                row = ex.reinterpret(staged.address(pixels.first + n, 0), ir.pointer_to(dot.left))
                frame.b.store(row, channels.first, dot.narrow(ex.select(channels.mask, vector, 0)))

            turning.turn(frame, channels.active, load, pixels.active, store)

        turning.in_blocks(frame, self._length, count, copy)


class _Band:
    """The lines of the input under a block of pixels, padded and with channels last.

    Then a row of the filter is one contiguous segment for every pixel, and a tile needs no
    test at the edges. The copy is also where the prologue runs, once for each element.
    An image of one line has only the block's part of it copied, and a volume has each plane
    under the filter.
    """

    is_staged = True

    def __init__(self, frame: Frame, dot: Dot, op: g.Conv, may_join: bool) -> None:
        self._frame, self._dot, self._window, self._groups = frame, dot, op.window, op.groups
        self._x, weights = frame.node.inputs
        self._channels, taps = weights.shape[1], op.window.taps
        *self._planes, self._height, self._line = frame.result.shape[2:]
        joined = taps[-1] if may_join and op.window.dilations[-1] == 1 else 1
        self._segment_taps = *taps[:-1], taps[-1] // joined
        self.segments = math.prod(self._segment_taps)
        self._pixel_words = ix.ceildiv(self._channels, dot.group)
        self.depth = joined * self._pixel_words

    def most_rows(self, budget: int, step_depth: int) -> Index:
        """Enough that the inputs shared with the next block are a small part of the copy."""
        window = self._window
        per_pixel = self._pixel_words * math.prod((*window.strides[-2:], *window.taps[:-2]))
        least = self._line * ix.maximum(
            (window.taps[-2] - 1) * (window.dilations[-2] - 1) // window.strides[-2], 2
        )
        if self._height == 1:
            least = ix.maximum(window.reach(-1, 1) // window.strides[-1], _FEWEST_ROWS)
        return ix.maximum(ix.minimum(budget // per_pixel, 1024), least)

    def block(self, batch: Index, first: Index, count: Index, capacity: Index) -> RowBlock:
        frame, b, window, line = self._frame, self._frame.b, self._window, self._line
        top: Index = 0
        lines: Index = 1
        left, columns, most_columns = first, count, capacity
        if self._height != 1:
            top = named(b, first // line, "top")
            lines = named(b, (first + count - 1) // line - top + 1, "lines")
            left, columns, most_columns = 0, line, line
        most_lines = ix.minimum(ix.ceildiv(capacity, line) + 1, self._height)
        width = ix.round_up(window.reach(-1, most_columns), frame.lanes if self._is_planar else 1)
        shape = *window.taps[:-2], window.reach(-2, most_lines), width, self._pixel_words
        # A pixel's last vector spills into the pixels after it, which are stored later.
        memory = frame.scratch("band", [ix.product(shape) + frame.lanes], self._dot.total)
        band = Buffer.dense(memory.pointer, shape)
        image, *plane, group = ix.unravel(batch, (self._x.shape[0], *self._planes, self._groups))
        corner = image, group * self._channels, *plane, top, left
        with loops(b, [*window.taps[:-2], window.reach(-2, lines)]) as (*taps, y):
            *outer, first_y, x = under_tap(window, corner, (*taps, 0, 0))
            own = reduce(Buffer.__getitem__, (*taps, y), band)
            self._copy_line(own, (*outer, first_y + y, x), window.reach(-1, columns))

        def offset(row: Index) -> Index:
            y, x = (0, row - left) if self._height == 1 else (row // line - top, row % line)
            return (
                y * window.strides[-2] * band.strides[-3]
                + x * window.strides[-1] * band.strides[-2]
            )

        segment_offsets = tuple(
            band.position((*taps, y * window.dilations[-2], x * window.dilations[-1], 0))
            for *taps, y, x in itertools.product(*map(range, self._segment_taps))
        )
        return RowBlock(band.pointer, offset, segment_offsets)

    @property
    def _is_planar(self) -> bool:
        is_row_major = self._frame.group.minor[self._x] == len(self._x.shape) - 1
        return is_row_major and ix.at_most(self._channels, MOST_PLANES)

    def _copy_line(self, line: Buffer, start: Shape, pixels: Index) -> None:
        """From the input at `start` on, which may lie in the padding."""
        frame, b, (image, first_channel, *outer, left) = self._frame, self._frame.b, start

        def at(column: Index, channel: Index) -> Shape:
            return image, first_channel + channel, *outer, left + column

        def element(column: Index, channel: Index) -> Expr:
            return read_padded(frame, self._x, at(column, channel), 0)

        def unguarded(column: Index, channel: Index) -> Expr:
            return frame.read(self._x, at(column, channel))

        def clear(first: Index, end: Index) -> None:
            with b.loop("vector", ix.ceildiv((end - first) * self._pixel_words, frame.lanes)) as n:
                b.write(
                    line,
                    [first, n * frame.lanes],
                    ir.Const(ir.Type(self._dot.total, frame.lanes), 0),
                )

        *sizes, width = self._x.shape[2:]
        if not self._is_planar:
            skipped = named(b, ix.minimum(ix.maximum(-left, 0), pixels), "skipped")
            inside = ex.as_expr(ix.maximum(ix.minimum(width - left, pixels), skipped))
            end = b.symbol(
                ex.select(ex.both(*map(ex.within, outer, sizes)), inside, skipped), "end"
            )
            clear(0, skipped)
            with b.loop("x", end, skipped) as x:
                stage(frame, self._dot, line.address(x, 0), self._channels, partial(unguarded, x))
            clear(end, pixels)
            return

        def interleave(first: Index, read: Callable[[Index, Index], Expr]) -> None:
            lanes, channels = Lanes(b, frame.lanes, first), range(ix.evaluate(self._channels, {}))
            planes = [lanes.map(lambda column, c=c: read(column, c)) for c in channels]
            words = _in_words(self._dot, planes)
            order = [n * frame.lanes + x for x in range(frame.lanes) for n in range(len(words))]
            for part in range(0, len(order), frame.lanes):
                b.write(line, [first, part], picked(words, order[part : part + frame.lanes]))

        with b.loop("vector", ix.ceildiv(pixels, frame.lanes)) as vector:
            first = vector * frame.lanes
            starts_inside = ex.both(*map(ex.within, outer, sizes), ex.less(-1, left + first))
            is_inside = ex.both(starts_inside, ex.less(left + first + frame.lanes - 1, width))
            for channel in range(ix.evaluate(self._channels, {}) if self._height != 1 else 0):
                # Lines of several planes are too short for the processor to get ahead of them.
                *place, y, x = at(first, channel)
                frame.prefetch(self._x, (*place, y + 2 * self._window.strides[-2], x), level=1)
            with b.if_(is_inside):
                interleave(first, unguarded)
            if is_inside:
                with b.else_():
                    interleave(first, element)


def _in_words(dot: Dot, planes: list[Expr]) -> list[Expr]:
    """Packs each pixel's elements of neighbouring planes into one word."""
    if dot.group == 1:
        return planes
    lanes, bits = planes[0].type.lanes, 8 * dot.left.size

    def placed(plane: Expr, place: int) -> Expr:
        unsigned = ex.reinterpret(dot.narrow(plane), ir.Type(DType[f"u{bits}"], lanes))
        return ex.apply("shl", ex.convert(unsigned, DType.u32), place * bits)

    groups = (planes[first : first + dot.group] for first in range(0, len(planes), dot.group))
    words = (
        reduce(partial(ex.apply, "or"), map(placed, each, range(dot.group))) for each in groups
    )
    return [ex.reinterpret(each, ir.Type(dot.total, lanes)) for each in words]
