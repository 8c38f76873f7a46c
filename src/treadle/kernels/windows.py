"""What convolutions and pools read, on any machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from treadle.graph.nodes import Value, Window
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame

#: A loop over up to this many taps keeps its fixed length.
_FEW_TAPS = 16


def under_tap(window: Window, at: Shape, taps: Sequence[Index]) -> Shape:
    """The input that a tap reads for the output `at`, in the same image and channel."""
    axes = zip(at[2:], taps, window.strides, window.dilations, window.before, strict=True)
    return *at[:2], *(i * stride + tap * gap - before for i, tap, stride, gap, before in axes)


def useful_taps(window: Window, x: Value) -> Shape:
    """How many neighbouring taps cover all that lie in the image, which may be far smaller."""
    axes = zip(window.taps, x.shape[2:], window.dilations, strict=True)
    return tuple(
        n if n <= _FEW_TAPS else ix.minimum(n, ix.ceildiv(size, gap)) for n, size, gap in axes
    )


def skip_padding(window: Window, x: Value, at: Shape, useful: Shape) -> Shape:
    """The tap that is at this position among the `useful_taps` of the output `at`."""
    starts = under_tap(window, at, [0] * len(useful))[2:]
    axes = zip(useful, starts, window.dilations, window.taps, useful_taps(window, x), strict=True)
    return tuple(
        tap + ix.minimum(ix.maximum(ix.ceildiv(-start, gap), 0), taps - count)
        if count != taps
        else tap
        for tap, start, gap, taps, count in axes
    )


def read_padded(frame: Frame, x: Value, at: Shape, fill: float, guard: Expr | None = None) -> Expr:
    """`fill` outside the image, and where the guard is false."""
    return frame.read_or(x, at, ex.both(guard, *map(ex.within, at[2:], x.shape[2:])), fill)


def depthwise_weights(frame: Frame) -> Callable[[Index, Index, Index], Expr]:
    """Reads by (tap row, tap column, channel). Constant weights are laid out in that order."""
    weights = frame.node.inputs[1]
    if not frame.group.has_constant_weights:
        return lambda y, x, channel: frame.read(weights, (channel, 0, y, x))
    channels, _, *taps = (ix.evaluate(size, {}) for size in weights.shape)
    shape = *taps, channels
    return frame.packed(weights, shape, lambda w: np.moveaxis(w[:, 0], 0, -1).copy()).load
