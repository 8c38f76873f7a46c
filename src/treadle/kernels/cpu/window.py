"""Depthwise convolution and pooling: each channel by itself, with channels across the lanes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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
from treadle.kernels.cpu.tiling import Runs, named
from treadle.kernels.frame import Frame
from treadle.kernels.group import Group
from treadle.kernels.sums import BLOCK, Totals
from treadle.kernels.windows import depthwise_weights
from treadle.loops.vectorize import Lanes, accumulator

#: A row of the window is unrolled, so wider ones are left to the generic kernel.
MOST_TAPS = 15
#: Neighbouring outputs that are made together, where the width is known only at run time. They
#: share loads, and hide each other's latency.
STRIP = 4
_LONGEST_STRIP = 8
#: A window of up to this many taps has no loop over its rows either.
_MOST_UNROLLED_TAPS = 9
#: A task has at least so many vectors of channels, if there are as many.
_FEWEST_VECTORS = 4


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
    """A task makes a line or two, for some of the channels."""
    b, (images, channels, height, width) = frame.b, frame.result.shape
    lines = _choose_lines(frame)
    bands, vectors = ix.ceildiv(height, lines), ix.ceildiv(channels, frame.lanes)
    # Threads divide a small image by its channels, as they did the product that made it.
    is_small = ix.at_most(height * width, channels)
    wanted = ix.ceildiv(frame.machine.threads, ix.maximum(images * (1 if is_small else bands), 1))
    parts = ix.maximum(ix.minimum(wanted, vectors // _FEWEST_VECTORS), 1)
    task = frame.split_into(images * parts * bands)
    runs = Runs.of(b, vectors, parts)
    image, part, band = (named(b, n, "part") for n in ix.unravel(task, (images, runs.count, bands)))
    _Strips(frame, image, band * lines, lines).build(*runs.span(b, part))


def build_line(frame: Frame, image: Index, y: Index) -> None:
    _Strips(frame, image, y, 1).build(0, ix.ceildiv(frame.result.shape[1], frame.lanes))


def _choose_lines(frame: Frame) -> int:
    """Loading from the second-level cache takes longer than the sums. Two lines share loads."""
    op, result = frame.node.op, frame.result
    assert isinstance(op, g.Conv | g.Pool)
    window = op.window
    do_share = window.strides[0] == window.dilations[0] == 1 < window.taps[0]
    is_unrolled = math.prod(window.taps) <= _MOST_UNROLLED_TAPS and result.dtype.is_float
    if not (do_share and is_unrolled) or frame.target.vector_registers < 32:
        return 1
    return frame.pick("lines", 2, (1,))


class _Strips:
    """Some lines of the result, from `y` on. Only the first is sure to exist."""

    def __init__(self, frame: Frame, image: Index, y: Index, lines: int) -> None:
        op, dtype, width = frame.node.op, frame.result.dtype, frame.result.shape[3]
        assert isinstance(op, g.Conv | g.Pool)
        self._frame, self._image, self._y, self._lines = frame, image, y, lines
        self._window = window = op.window
        self._operation = op.reducer if isinstance(op, g.Pool) else "add"
        usual = _choose_strip(frame, width, window.strides[1])
        self._strip = frame.pick("strip", usual, (2, STRIP, 7))
        has_weights = isinstance(op, g.Conv) and dtype.is_float
        self._weight = depthwise_weights(frame) if has_weights else None
        self._top = y * window.strides[0] - window.before[0]
        #: The outputs and the columns of the window that read each input of a strip's line.
        self._readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for n, column in itertools.product(range(self._strip), range(window.taps[1])):
            self._readers[n * window.strides[1] + column * window.dilations[1]].append((n, column))
        self._words = None if dtype.is_float else _Words(frame, self._readers)

    def build(self, first: Index, vectors: Index) -> None:
        """For some vectors of channels."""
        frame, b, (_, channels, _, width) = self._frame, self._frame.b, self._frame.result.shape
        whole, rest = channels // frame.lanes, channels % frame.lanes
        stop = first + vectors if rest == 0 else ix.minimum(first + vectors, whole)
        with b.loop("strip", ix.ceildiv(width, self._strip)) as nth:
            left = nth * self._strip
            if whole != 0:
                with b.loop("vector", stop, first) as vector:
                    self._compute(Lanes(b, frame.lanes, vector * frame.lanes), left)
            if rest != 0:
                with b.if_(ex.less(whole, first + vectors)):
                    self._compute(Lanes(b, frame.lanes, whole * frame.lanes, rest), left)

    def _compute(self, lanes: Lanes, left: Index) -> None:
        frame, b, window, top = self._frame, self._frame.b, self._window, self._top
        (height, width), (taps, _), gap = frame.result.shape[2:], window.taps, window.dilations[0]
        start, inputs = left * window.strides[1] - window.before[1], frame.node.inputs[0].shape[2]
        dtype = frame.result.dtype
        totals = [
            [accumulator(b, self._operation, dtype, lanes.count) for _ in range(self._strip)]
            for _ in range(self._lines)
        ]
        if math.prod(window.taps) <= _MOST_UNROLLED_TAPS:
            for row in range(taps + self._lines - 1):
                users = [(row - n, each) for n, each in enumerate(totals) if 0 <= row - n < taps]
                with b.if_(ex.within(top + row * gap, inputs)):
                    self._add_line(lanes, top + row * gap, start, users)
        else:
            first = b.symbol(ix.maximum(ix.ceildiv(-top, gap), 0), "first_tap")
            last = b.symbol(ix.minimum(ix.ceildiv(inputs - top, gap), taps), "last_tap", low=None)
            sums = Totals(b, totals[0], math.prod(window.taps), self._operation)
            with sums.loop("tap", last - first, BLOCK // window.taps[1]) as tap:
                self._add_line(lanes, top + (first + tap) * gap, start, [(first + tap, totals[0])])
        for line, each in enumerate(totals):
            y, exists = self._y + line, line == 0 or height % self._lines == 0
            with b.if_(None if exists else ex.less(y, height)):
                for n, total in enumerate(each):
                    with b.if_(ex.less(left + n, width)):
                        lanes.run(partial(self._write, y, left + n), total)

    def _write(self, y: Index, x: Index, channel: Index, total: Expr) -> None:
        self._frame.write((self._image, channel, y, x), total)

    def _add_line(
        self, lanes: Lanes, line: Index, start: Index, users: Sequence[tuple[Index, list[Var]]]
    ) -> None:
        """Each user is a row of the window, and the totals to which it adds this line.

        An input is used up as it is loaded, which leaves the registers to the totals.
        """
        frame, b, x = self._frame, self._frame.b, self._frame.node.inputs[0]
        fill, weight = identity(self._operation, frame.result.dtype), self._weight

        def load(step: int) -> Expr:
            guard = ex.within(start + step, x.shape[3])
            return lanes.map(
                lambda c: frame.read_or(x, (self._image, c, line, start + step), guard, fill)
            )

        if self._words:
            ((tap, totals),) = users
            self._words.add_line(lanes, totals, load, tap)
            return
        columns = range(self._window.taps[1])
        weights = [
            [lanes.map(partial(weight, tap, n)) for n in columns if weight] for tap, _ in users
        ]
        for step, uses in sorted(self._readers.items()):
            term = load(step)
            for (_, totals), factors in zip(users, weights, strict=True):
                for n, column in uses:
                    if factors:
                        b.assign(totals[n], ex.fma(term, factors[column], totals[n]))
                    else:
                        b.assign(totals[n], ex.apply(self._operation, totals[n], term))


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
