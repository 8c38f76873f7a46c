"""Transposed convolution, as ordinary convolutions whose results are interleaved."""

import itertools
from collections.abc import Sequence

import numpy as np

from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.formulas.placement import biased, checked_steps, checked_taps
from treadle.graph.nodes import Value, Window
from treadle.ir.index import Index, Shape, ceildiv, maximum, product


@frozen
class _Phases:
    """Along one axis, neighbouring remainders of the stride that read the same input positions."""

    #: For each remainder, its taps of the weights, in the order of the positions that they read.
    taps: list[list[int]]
    before: int
    dilation: int


def _phases(taps: int, stride: int, dilation: int) -> list[_Phases]:
    """Output `q * stride + r` gets input `q - t * dilation // stride` from each tap `t` with the
    remainder `r`. Without dilation there are at most two kinds of remainder."""
    by_remainder: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(taps)):
        by_remainder[tap * dilation % stride].append(tap)
    runs = itertools.groupby(by_remainder, lambda own: [t * dilation // stride for t in own])
    return [
        _Phases(list(run), back[0] if back else 0, back[0] - back[1] if len(back) > 1 else 1)
        for back, run in runs
    ]


def _convolve_phases(
    x: Value, weights: Value, kinds: Sequence[_Phases], space: Shape, groups: int
) -> Value:
    """[n, groups, *remainders, filters of a group, *space], from one ordinary convolution."""
    rank, (channels, filters) = len(kinds), weights.shape[:2]
    remainders, taps = [len(k.taps) for k in kinds], tuple(len(k.taps[0]) for k in kinds)
    shape = (x.shape[0], groups, *remainders, filters, *space)
    if 0 in taps:
        return ops.full(shape, 0, x.dtype)
    weights = ops.reshape(weights, (groups, channels // groups, *weights.shape[1:]))
    for axis, kind in enumerate(kinds):
        weights = ops.take(weights, ops.constant(np.array(kind.taps, np.int64)), 3 + 2 * axis)
    end = 3 + 2 * rank
    weights = ops.transpose(weights, (0, *range(3, end, 2), 2, 1, *range(4, end, 2)))
    weights = ops.reshape(weights, (product(shape[1 : 3 + rank]), channels // groups, *taps))
    dilations, before = tuple(k.dilation for k in kinds), tuple(k.before for k in kinds)
    window = Window(taps, (1,) * rank, dilations, before)
    return ops.reshape(ops.conv(x, weights, window, space, groups), shape)


def _spread(
    x: Value, weights: Value, strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Value:
    """The transposed convolution without pads, rounded up to whole strides. No zero is inserted."""
    rank, space, axes = len(strides), [], []
    for size, taps, stride, step in zip(
        x.shape[2:], weights.shape[2:], strides, dilations, strict=True
    ):
        assert isinstance(taps, int)
        space.append(size + (taps - 1) * step // stride)
        axes.append(_phases(taps, stride, step))

    def joined(chosen: Sequence[_Phases]) -> Value:
        if len(chosen) == rank:
            return _convolve_phases(x, weights, chosen, tuple(space), groups)
        return ops.concat([joined([*chosen, kind]) for kind in axes[len(chosen)]], 2 + len(chosen))

    pairs = [axis for each in range(rank) for axis in (3 + rank + each, 2 + each)]
    # The channels go last while the phases are interleaved, so that whole pixels move.
    y = ops.transpose(joined([]), (0, *pairs, 1, 2 + rank))
    sizes = (size * stride for size, stride in zip(space, strides, strict=True))
    return ops.move_axis(ops.reshape(y, (x.shape[0], *sizes, groups * weights.shape[1])), -1, 1)


def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    weights, taps = checked_taps(x, weights, kernel_shape)
    strides, dilations, pads = checked_steps(x, taps, strides, dilations, pads, auto_pad)
    rank, channels = len(taps), weights.shape[0]
    ops.check_extents("group", [group])
    ops.require(channels % group, "eq", 0, channels, f" channels do not make {group} groups")
    output_padding = output_padding or [0] * rank
    ops.check_length("output_padding", output_padding, rank)
    ops.check_extents("output_padding", output_padding, 0)
    if output_shape:
        # Older exporters put the batch and the channels in front.
        output_shape = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
        ops.check_length("output_shape", output_shape, rank)
    y = _spread(x, weights, strides, dilations, group)
    before: list[Index] = [0, 0]
    after: list[Index] = [0, 0]
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        whole = (size - 1) * stride + (taps[axis] - 1) * dilations[axis] + 1 + output_padding[axis]
        cut: Index = pads[axis]
        length = whole - cut - pads[axis + rank]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis] if output_shape else size * stride
            excess = maximum(whole - length, 0)
            cut = excess // 2 if auto_pad == "SAME_UPPER" else ceildiv(excess, 2)
        before.append(-cut)
        after.append(length + cut - y.shape[2 + axis])
    return biased(ops.pad(y, before, after, ops.scalar(0, y.dtype)), bias)
