"""The reductions of linalg that have tuned kernels. A result has an axis for each loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from treadle.frontends.mlir.syntax import AffineExpr, AffineMap
from treadle.graph import match, ops
from treadle.graph import nodes as g
from treadle.graph.nodes import Reducer, Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape
from treadle.ir.operations import identity

Loops = Sequence[int]


def _grouped(x: Value, axes: Loops, groups: Sequence[Loops]) -> Value:
    """x, whose axes are these loops, with an axis for each group of them."""
    order = [axes.index(loop) for group in groups for loop in group]
    sizes = [ix.product(x.shape[axes.index(loop)] for loop in group) for group in groups]
    return ops.reshape(ops.transpose(x, order), sizes)


def _by_loops(x: Value, loops: Loops, counts: Shape) -> Value:
    """x, whose elements are in the order of these loops."""
    x = ops.reshape(x, [counts[loop] for loop in loops])
    x = ops.transpose(x, sorted(range(len(loops)), key=loops.__getitem__))
    return ops.unsqueeze(x, [loop for loop in range(len(counts)) if loop not in loops])


def product(left: Value, right: Value, counts: Shape, reduced: Loops) -> Value | None:
    if not left.shape or not right.shape or left.dtype is DType.bool_:
        return None
    first, second = ([n for n, size in enumerate(x.shape) if size != 1] for x in (left, right))
    depth = [loop for loop in reduced if counts[loop] != 1]
    if not all(loop in first and loop in second for loop in depth):
        return None
    batch = [[loop] for loop in first if loop in second and loop not in depth]
    rows, columns = ([n for n in a if n not in b] for a, b in ((first, second), (second, first)))
    left, right = (ops.reshape(x, [n for n in x.shape if n != 1]) for x in (left, right))
    a, b = (
        _grouped(left, first, [*batch, rows, depth]),
        _grouped(right, second, [*batch, depth, columns]),
    )
    loops = [*(loop for (loop,) in batch), *rows, *columns]
    return _by_loops(ops.matmul(a, b), loops, counts)


def _steps(expression: AffineExpr) -> dict[int, int] | None:
    """How far it moves with each loop, if it is a sum of such moves."""
    match expression:
        case "input", int(loop):
            return {loop: 1}
        case "muli", ("input", int(loop)), int(step) if step > 0:
            return {loop: step}
        case "addi", left, right:
            a, b = _steps(left), _steps(right)
            return a | b if a and b and a.keys().isdisjoint(b) else None
    return None


def windowed(
    reducer: Reducer, operands: Sequence[tuple[Value, AffineMap]], counts: Shape, kept: Loops
) -> Value | None:
    """A convolution of two operands or a pool of one, if that is what their maps say."""
    (x, map_), *filters = sorted(operands, key=lambda each: None not in each[1].positions)
    plain, spatial, taps = list[int](), list[int](), list[int]()
    axes, strides, dilations = list[int](), list[int](), list[int]()
    for loop, expression in zip(map_.positions, map_.results, strict=True):
        if loop is None:
            steps = _steps(expression) or {}
            if sorted(each in kept for each in steps) != [False, True]:
                return None
            tap, loop = sorted(steps, key=kept.__contains__)
            spatial, taps = [*spatial, loop], [*taps, tap]
            strides, dilations = [*strides, steps[loop]], [*dilations, steps[tap]]
        else:
            plain.append(loop)
        axes.append(loop)
    extents = match.static(tuple(counts[loop] for loop in taps))
    if not extents or 0 in extents or len({*axes, *taps}) < len(axes) + len(taps):
        return None
    window = g.Window(extents, tuple(strides), tuple(dilations), (0,) * len(taps))
    space = tuple(counts[loop] for loop in spatial)
    for n, loop in enumerate(spatial):
        reach, size = window.reach(n, space[n]), x.shape[axes.index(loop)]
        ops.require(reach, "le", size, "the windows need a size of ", reach, ", not ", size)
    x = ops.with_shape(
        x, tuple(counts[n] if n in plain else x.shape[at] for at, n in enumerate(axes)), "the image"
    )
    rest = [[loop] for loop in spatial]
    if not filters:
        if (
            {*axes, *taps} != set(range(len(counts)))
            or {*axes} != {*kept}
            or x.dtype is DType.bool_
        ):
            return None
        pooled = _pool(_grouped(x, axes, [plain[:1], plain[1:], *rest]), reducer, window, space)
        return _by_loops(pooled, [*plain, *spatial], counts)
    [(weights, of_weights)] = filters
    own = [loop for loop in of_weights.positions if loop is not None]
    batch, shared = [n for n in plain if n not in own], [n for n in plain if n in own]
    groups, channels = [n for n in shared if n in kept], [n for n in shared if n not in kept]
    features = [loop for loop in own if loop not in (*plain, *taps)]
    result, count = [*batch, *groups, *features, *spatial], ix.product(counts[n] for n in groups)
    is_whole = sorted([*result, *channels, *taps]) == list(range(len(counts)))
    is_plain = len({*own}) == len(weights.shape) and {*taps} <= {*own} and {*result} == {*kept}
    if not (is_whole and is_plain and x.dtype.is_float and match.static(weights.shape)):
        return None
    image = _grouped(x, axes, [batch, [*groups, *channels], *rest])
    weights = _grouped(weights, own, [[*groups, *features], channels, *([n] for n in taps)])
    return _by_loops(
        ops.conv(image, weights, window, space, ix.evaluate(count, {})), result, counts
    )


def _pool(x: Value, reducer: Reducer, window: g.Window, space: Shape) -> Value:
    """Padding that changes no window's result is left to the pool."""
    if isinstance(pad := match.producer(x), g.Pad):
        inner, fill = match.made_by(x, g.Pad)
        ends = zip(pad.before, inner.shape, x.shape, strict=True)
        only_adds = all(ix.at_most(0, n) and ix.at_most(n + old, new) for n, old, new in ends)
        is_neutral = match.uniform(fill) == identity(reducer, x.dtype)
        if only_adds and is_neutral and inner.shape[:2] == x.shape[:2]:
            return ops.pool(inner, reducer, replace(window, before=pad.before[2:]), space)
    return ops.pool(x, reducer, window, space)
