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


def under_tap(window: Window, at: Shape, taps: Sequence[Index]) -> Shape:
    """The input that a tap reads for the output `at`, in the same image and channel."""
    axes = zip(at[2:], taps, window.strides, window.dilations, window.before, strict=True)
    return *at[:2], *(i * stride + tap * gap - before for i, tap, stride, gap, before in axes)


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
