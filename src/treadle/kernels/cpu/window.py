"""Depthwise convolution and pooling: each channel by itself, with channels across the lanes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import Array
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Var
from treadle.ir.operations import identity
from treadle.kernels.cpu.dots import integer_dot
from treadle.kernels.frame import Frame
from treadle.kernels.group import Group
from treadle.kernels.sums import BLOCK, Totals
from treadle.kernels.windows import depthwise_weights
from treadle.loops.vectorize import Lanes, accumulator, vector_loop

#: A row of the window is unrolled, so wider ones are left to the generic kernel.
MOST_TAPS = 15
#: Neighbouring outputs that are made together, where the width is known only at run time. They
#: share loads, and hide each other's latency.
STRIP = 4
_LONGEST_STRIP = 8
#: A window of up to this many taps has no loop over its rows either.
_MOST_UNROLLED_TAPS = 9


def is_depthwise(node: g.Node) -> bool:
    """Whether a 2-D convolution has one filter for each channel, and suits this template."""
    op, x, result = node.op, node.inputs[0], node.outputs[0]
    is_conv = isinstance(op, g.Conv) and 1 < op.groups == x.shape[1] == result.shape[1]
    return is_conv and len(x.shape) == 4 and ix.at_most(node.inputs[1].shape[-1], MOST_TAPS)


def is_pool(group: Group) -> bool:
    """Whether a group is a pool over channels-last images, and suits this template."""
    op, x = group.root.op, group.root.inputs[0]
    is_image = len(x.shape) == 4 and group.minor[x] == 1
    return isinstance(op, g.Pool) and is_image and op.window.taps[1] <= MOST_TAPS


def is_small(node: g.Node) -> bool:
    """Whether a window does too little with each input to repay the copy that `sliding` makes.

    Bytes always do, since here several are multiplied at once.
    """
    assert isinstance(node.op, g.Conv | g.Pool)
    (result,), taps = node.outputs, math.prod(node.op.window.taps)
    return result.shape[2] != 1 and (taps <= _MOST_UNROLLED_TAPS or result.dtype.is_integer)


def build(frame: Frame) -> None:
    images, _, height, _ = frame.result.shape
    build_line(frame, *ix.unravel(frame.split_into(images * height), (images, height)))


def build_line(frame: Frame, image: Index, y: Index) -> None:
    b, op, x = frame.b, frame.node.op, frame.node.inputs[0]
    assert isinstance(op, g.Conv | g.Pool)
    window, operation = op.window, op.reducer if isinstance(op, g.Pool) else "add"
    _, channels, _, width = frame.result.shape
    strip = frame.pick("strip", _choose_strip(frame, width, window.strides[1]), (2, STRIP, 7))
    is_convolution, dtype = isinstance(op, g.Conv), frame.result.dtype
    weight = depthwise_weights(frame) if is_convolution and dtype.is_float else None

    top = y * window.strides[0] - window.before[0]
    first_tap = b.symbol(ix.maximum(ix.ceildiv(-top, window.dilations[0]), 0), "first_tap")
    inside = ix.minimum(ix.ceildiv(x.shape[2] - top, window.dilations[0]), window.taps[0])
    last_tap = b.symbol(inside, "last_tap", low=None)
    fill = identity(operation, dtype)
    #: The outputs and the columns of the window that read each input of a strip's line.
    readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for n, column in itertools.product(range(strip), range(window.taps[1])):
        readers[n * window.strides[1] + column * window.dilations[1]].append((n, column))

    words = None if dtype.is_float else _Words(frame, readers)

    def add_line(lanes: Lanes, totals: list[Var], start: Index, tap: Index) -> None:
        """Each input is used up as it is loaded, which leaves the registers to the totals."""
        line = top + tap * window.dilations[0]

        def load(step: int) -> Expr:
            guard = ex.within(start + step, x.shape[3])
            return lanes.map(
                lambda c: frame.read_or(x, (image, c, line, start + step), guard, fill)
            )

        if words:
            words.add_line(lanes, totals, load, tap)
            return
        columns = range(window.taps[1])
        factors = [lanes.map(partial(weight, tap, column)) for column in columns if weight]
        for step, uses in sorted(readers.items()):
            term = load(step)
            for n, column in uses:
                if factors:
                    b.assign(totals[n], ex.fma(term, factors[column], totals[n]))
                else:
                    b.assign(totals[n], ex.apply(operation, totals[n], term))

    def compute_strip(lanes: Lanes, left: Index) -> None:
        start = left * window.strides[1] - window.before[1]
        totals = [accumulator(b, operation, dtype, lanes.count) for _ in range(strip)]
        if math.prod(window.taps) <= _MOST_UNROLLED_TAPS:
            for row in range(window.taps[0]):
                with b.if_(ex.within(top + row * window.dilations[0], x.shape[2])):
                    add_line(lanes, totals, start, row)
        else:
            sums = Totals(b, totals, math.prod(window.taps), operation)
            with sums.loop("tap", last_tap - first_tap, BLOCK // window.taps[1]) as tap:
                add_line(lanes, totals, start, first_tap + tap)
        for n, total in enumerate(totals):
            with b.if_(ex.less(left + n, width)):
                lanes.run(lambda c, value, n=n: frame.write((image, c, y, left + n), value), total)

    with b.loop("strip", ix.ceildiv(width, strip)) as nth:
        vector_loop(b, channels, frame.lanes, lambda lanes: compute_strip(lanes, nth * strip))


class _Words:
    """Multiplies bytes. Neighbouring inputs of a line share a word, whichever outputs read them.

    So the weights are packed once for each *pattern*: the columns of the window, if any, that a
    word's inputs lie under.
    """

    def __init__(self, frame: Frame, readers: Mapping[int, list[tuple[int, int]]]) -> None:
        self._b, self._dot = frame.b, integer_dot(frame.target)
        group, filters = self._dot.group, frame.node.inputs[1]
        channels, _, height, width = (ix.evaluate(size, {}) for size in filters.shape)
        self._steps = set(readers)
        #: By a word's first input, and then by output. Column `width` stands for none.
        self._uses: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for step, uses in sorted(readers.items()):
            for n, column in uses:
                pattern = self._uses[step - step % group].setdefault(n, [width] * group)
                pattern[step % group] = column
        patterns = sorted({tuple(p) for each in self._uses.values() for p in each.values()})
        self._patterns, form = patterns, self._dot.right

        def pack(array: Array) -> Array:
            taps = np.pad(np.moveaxis(array[:, 0], 0, -1), ((0, 0), (0, 1), (0, 0)))
            return np.ascontiguousarray(form.pack(taps[:, np.array(patterns)]))

        self._weights = frame.packed(filters, (height, len(patterns), channels), pack, form.stored)

    def add_line(
        self, lanes: Lanes, totals: list[Var], load: Callable[[int], Expr], tap: Index
    ) -> None:
        dot = self._dot
        zero = ex.splat(ex.as_expr(0, dot.left), lanes.count)
        for first, uses in self._uses.items():
            steps = range(first, first + dot.group)
            word = self._b.let(dot.word([load(x) if x in self._steps else zero for x in steps]))
            for n, pattern in uses.items():
                number = self._patterns.index(tuple(pattern))
                weights = lanes.map(partial(self._weights.load, tap, number))
                self._b.assign(totals[n], dot.accumulate(totals[n], word, weights))


def _choose_strip(frame: Frame, width: Index, stride: int) -> int:
    """A ragged last strip is computed whole, and each strip loads a little beyond its ends."""
    if not isinstance(width, int):
        return STRIP
    longest = _LONGEST_STRIP if stride == 1 else frame.target.vector_registers // 4
    return min(range(1, longest + 1), key=lambda strip: -(-width // strip) * (strip + 1))
