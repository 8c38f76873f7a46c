"""Depthwise convolution and pooling on a GPU. A thread makes a short strip of a few channels."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.ir.operations import identity
from treadle.kernels.frame import Frame
from treadle.kernels.gpu import grid
from treadle.kernels.gpu.access import map_lanes, vector_width, write_lanes
from treadle.kernels.sums import reducing
from treadle.kernels.windows import depthwise_weights, read_padded
from treadle.loops.vectorize import accumulator

#: A row of the window is unrolled, so wider ones are left to the generic kernel.
MOST_TAPS = 7
#: The most neighbouring outputs that one thread makes. They share loads of inputs and weights.
STRIP = 4


def suits(node: g.Node) -> bool:
    """A window that covers the image is a long reduction with few results, which wants teams."""
    op, x, result = node.op, node.inputs[0], node.outputs[0]
    assert isinstance(op, g.Conv | g.Pool)
    if len(x.shape) != 4 or op.window.taps[1] > MOST_TAPS or result.shape[2:] == (1, 1):
        return False
    return isinstance(op, g.Pool) or 1 < op.groups == x.shape[1] == result.shape[1]


def build(frame: Frame) -> None:
    b, op, x = frame.b, frame.node.op, frame.node.inputs[0]
    assert isinstance(op, g.Conv | g.Pool)
    window, operation = op.window, op.reducer if isinstance(op, g.Pool) else "add"
    images, channels, height, width = shape = frame.result.shape
    weight = depthwise_weights(frame) if isinstance(op, g.Conv) else None
    minor, fill = frame.group.minor[frame.result], identity(operation, DType.f32)

    def copy(at: Shape) -> None:
        element = frame.read(x, at)
        frame.write(at, ex.mul(element, weight(0, 0, at[1])) if weight else element)

    lanes = vector_width(frame, shape, 1, copy)
    strip = _strip(shape, lanes) if minor == 1 else 1

    def compute_strip(at: Shape) -> None:
        image, first, y, left = at[0], at[1] * lanes, at[2], at[3] * strip
        start = left * window.strides[1] - window.before[1]
        totals = [accumulator(b, operation, DType.f32, lanes) for _ in range(strip)]

        def widened(element: Callable[[Index], Expr]) -> Expr:
            return b.let(ex.convert(map_lanes(frame, lanes, first, element), DType.f32))

        with reducing(b, operation, totals, window.taps[:1], window.taps[1]) as (tap,):
            row = y * window.strides[0] - window.before[0] + tap * window.dilations[0]

            def read(column: Index, channel: Index) -> Expr:
                return read_padded(frame, x, (image, channel, row, column), fill)

            @cache
            def load(step: int) -> Expr:
                return widened(partial(read, start + step))

            for column in range(window.taps[1]):
                factor = weight and widened(partial(weight, tap, column))
                for n, total in enumerate(totals):
                    term = load(n * window.strides[1] + column * window.dilations[1])
                    if factor:
                        b.assign(total, ex.fma(term, factor, total))
                    else:
                        b.assign(total, ex.apply(operation, total, term))
        for n, total in enumerate(totals):
            with b.if_(ex.less(left + n, width) if n else None):
                write_lanes(frame, (image, first, y, left + n), 1, total)

    strips = images, channels // lanes, height, ix.ceildiv(width, strip)
    grid.launch(frame, grid.one_thread_each(frame, strips, minor, compute_strip))


def _strip(shape: Shape, lanes: int) -> int:
    """As long as leaves enough threads to fill the GPU."""
    affordable = grid.estimate(ix.product(shape)) // (lanes * grid.ENOUGH_THREADS)
    return max(min(affordable, STRIP, grid.estimate(shape[3])), 1)
