"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.graph import match, ops
from treadle.graph.nodes import Value, Window
from treadle.ir.index import Index, Shape, ceildiv, maximum, minimum


@frozen
class Placement:
    window: Window
    #: The spatial shape of the output.
    space: Shape
    #: The padding behind each spatial axis. A last window of `ceil_mode` may reach beyond it.
    after: Shape


def checked_steps(
    x: Value,
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str = "NOTSET",
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The strides, dilations and pads, or their defaults."""
    ops.check_rank(x, "the input", 3)
    rank = len(x.shape) - 2
    ops.check_choice("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if auto_pad != "NOTSET" and any(pads):
        raise ModelError(f"it has both pads and auto_pad={auto_pad}")
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    for name, items, count, least in (
        ("kernel_shape", taps, rank, 1),
        ("strides", strides, rank, 1),
        ("dilations", dilations, rank, 1),
        ("pads", pads, 2 * rank, 0),
    ):
        ops.check_length(name, items, count)
        ops.check_extents(name, items, least)
    return strides, dilations, pads


def checked_taps(
    x: Value, weights: Value, kernel_shape: Sequence[int]
) -> tuple[Value, Sequence[int]]:
    """The weights of a convolution, and the fixed size of its window."""
    ops.check_rank(weights, "the tensor of weights", len(x.shape), len(x.shape))
    taps = kernel_shape or match.static(weights.shape[2:])
    if taps is None:
        raise ModelError(f"its weights {list(weights.shape)} do not have a fixed window")
    return ops.with_shape(weights, (*weights.shape[:2], *taps), "the tensor of weights"), taps


def biased(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    bias = ops.with_shape(bias, y.shape[1:2], "the bias")
    return ops.add(y, ops.reshape(bias, (1, y.shape[1], *[1] * (len(y.shape) - 2))))


def tap_positions(placed: Placement, axis: int) -> Value:
    """[taps, windows]: where each tap of each window lies along one spatial axis."""
    window = placed.window
    starts = ops.mul(ops.iota(placed.space[axis]), window.strides[axis])
    offsets = ops.mul(ops.iota(window.taps[axis], 0, 2), window.dilations[axis])
    return ops.add(ops.sub(starts, window.before[axis]), offsets)


def place(
    x: Value,
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
) -> Placement:
    strides, dilations, pads = checked_steps(x, taps, strides, dilations, pads, auto_pad)
    rank = len(taps)
    axes: list[tuple[Index, Index, Index]] = []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        span = (taps[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            axes.append(_same_padding(size, span, stride, auto_pad))
        else:
            before, after = pads[axis], pads[axis + rank]
            rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
            axes.append((before, after, _count(size, span, stride, before, after, rounds_up)))
    befores, afters, space = zip(*axes, strict=True)
    return Placement(Window(tuple(taps), tuple(strides), tuple(dilations), befores), space, afters)


def _same_padding(size: Index, span: int, stride: int, auto_pad: str) -> tuple[Index, Index, Index]:
    """The padding before and after an axis, and the number of windows along it."""
    count = ceildiv(size, stride)
    padding = maximum((count - 1) * stride + span - size, 0)
    before = padding // 2 if auto_pad == "SAME_UPPER" else ceildiv(padding, 2)
    return before, padding - before, count


def _count(size: Index, span: int, stride: int, before: int, after: int, rounds_up: bool) -> Index:
    """The number of windows along an axis."""
    slack = before + size + after - span + (stride - 1 if rounds_up else 0)
    ops.require(
        0, "le", slack, f"a window of {span} does not fit a size of ", size, " and its pads"
    )
    count = slack // stride + 1
    # Rounding up adds no window that would start in the padding behind the input.
    return (
        minimum(count, maximum(ceildiv(before + size, stride), count - 1)) if rounds_up else count
    )
