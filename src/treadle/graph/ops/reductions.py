"""Operators that combine many elements into each of their results."""

import math
from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.graph.folding import emit
from treadle.graph.nodes import (
    Attention,
    Conv,
    MatMul,
    Normalize,
    Pool,
    Reduce,
    Reducer,
    Scan,
    Softmax,
    Value,
    Window,
)
from treadle.graph.ops.arithmetic import add, both, cast, div, elementwise, less, mul
from treadle.graph.ops.checks import (
    check_rank,
    checked_axes,
    checked_axis,
    checked_shape,
    common_dtype,
    require,
)
from treadle.graph.ops.views import (
    broadcast_shapes,
    broadcast_to,
    flatten,
    plainest,
    replaced,
    reshape,
    squeeze,
    swap_axes,
    unsqueeze,
    with_shape,
)
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape, product
from treadle.ir.operations import FLOATS, NUMBERS, OPERATIONS


def reduce(x: Value, reducer: Reducer, axes: Sequence[int]) -> Value:
    """The reduced axes stay, with size 1."""
    common_dtype([x], OPERATIONS[reducer].dtypes, reducer)
    axes = sorted(axis for axis in checked_axes(axes, len(x.shape)) if x.shape[axis] != 1)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return emit(Reduce(reducer, tuple(axes)), [x], x.dtype, shape) if axes else x


def reduce_all(x: Value, reducer: Reducer) -> Value:
    return reshape(reduce(x, reducer, range(len(x.shape))), ())


def mean(x: Value, axes: Sequence[int]) -> Value:
    """That of integers is exact however large their sum, and rounds toward zero."""
    count = product(x.shape[axis] for axis in axes)
    if not x.dtype.is_integer:
        return div(reduce(x, "add", axes), count)
    if x.dtype.size >= 4:
        require(count, "le", 1 << 32, "a mean takes at most 2^32 integers, not ", count)
    wide = DType.u64 if x.dtype is DType.u64 else DType.i64
    if x.dtype.size < 8:
        return cast(div(reduce(cast(x, wide), "add", axes), count), x.dtype)
    # Nothing is wider, so the quotients and the remainders are added up apart.
    whole = reduce(elementwise("floordiv", x, count), "add", axes)
    rests = reduce(cast(elementwise("mod", x, count), DType.u64), "add", axes)
    floor = add(whole, cast(div(rests, count), wide))
    was_rounded_away = both(less(floor, 0), less(0, elementwise("rem", rests, count)))
    return add(floor, cast(was_rounded_away, wide))


def scan(x: Value, reducer: Reducer, axis: int) -> Value:
    common_dtype([x], NUMBERS, "a running sum or product")
    return emit(Scan(reducer, checked_axis(axis, len(x.shape))), [x], x.dtype, x.shape)


def softmax(x: Value, axis: int = -1) -> Value:
    common_dtype([x], FLOATS, "softmax")
    rows = swap_axes(x, checked_axis(axis, len(x.shape)), -1)
    return swap_axes(emit(Softmax(), [rows], x.dtype, rows.shape), axis, -1)


def normalize(x: Value, axis: int, epsilon: float, *, centered: bool) -> Value:
    """Layer or RMS normalization over all the axes from `axis` on."""
    common_dtype([x], FLOATS, "normalization")
    rows = x if checked_axis(axis, len(x.shape)) == len(x.shape) - 1 else flatten(x, axis)
    return reshape(emit(Normalize(epsilon, centered), [rows], x.dtype, rows.shape), x.shape)


def matmul(a: Value, b: Value) -> Value:
    """As `numpy.matmul`."""
    dtype = common_dtype([a, b], NUMBERS, "a matrix product")
    for operand in (a, b):
        check_rank(operand, "an operand of a matrix product", 1)
    if len(b.shape) == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if len(a.shape) == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2])
    require(a.shape[-1], "eq", b.shape[-2], "cannot multiply ", a.shape, " by ", b.shape)
    rows, depth, columns = a.shape[-2], plainest(a.shape[-1], b.shape[-2]), b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # One matrix for the whole batch stays one matrix, so that it can be packed once.
    shared = all(size == 1 for size in b.shape[:-2])
    a = broadcast_to(a, (*batch, rows, depth))
    b = reshape(b, b.shape[-2:]) if shared else b
    b = broadcast_to(b, (depth, columns) if shared else (*batch, depth, columns))
    return emit(MatMul(), [a, b], dtype, (*batch, rows, columns))


def attention(
    q: Value,
    k: Value,
    v: Value,
    scale: float,
    bias: Value | None,
    keep: Value | None,
    *,
    zero_nan: bool = False,
    zero_masked: bool = False,
) -> Value:
    """softmax(q @ k * scale + bias) @ v, over the keys that `keep` allows.

    Everything is broadcast to the batch axes of q.
    """
    dtype = common_dtype([q, k, v, *([bias] if bias else [])], FLOATS, "attention")
    require(q.shape[-1], "eq", k.shape[-2], "queries ", q.shape, " do not fit keys ", k.shape)
    require(k.shape[-1], "eq", v.shape[-2], "keys ", k.shape, " do not fit values ", v.shape)
    if not 0 < scale < math.inf:
        q, scale = mul(q, scale), 1.0
    *batch, queries, depth = q.shape
    keys = k.shape[-1]
    k, v = broadcast_to(k, (*batch, depth, keys)), broadcast_to(v, (*batch, keys, v.shape[-1]))
    masks = [broadcast_to(mask, (*batch, queries, keys)) for mask in (bias, keep) if mask]
    op = Attention(scale, bias is not None, -math.inf if keep else None, zero_nan, zero_masked)
    return emit(op, [q, k, v, *masks], dtype, (*batch, queries, v.shape[-1]))


def conv(x: Value, weights: Value, window: Window, space: Shape, groups: int = 1) -> Value:
    """`space` is the spatial shape of the output."""
    dtype = common_dtype([x, weights], NUMBERS, "a convolution")
    if len(space) == 1:
        x, weights = unsqueeze(x, [2]), unsqueeze(weights, [2])
        return squeeze(conv(x, weights, _as_2d(window), (1, *space), groups), [2])
    if groups < 1:
        raise ModelError(f"the number of groups must be positive, not {groups}")
    filters, channels = weights.shape[0], weights.shape[1] * groups
    require(filters % groups, "eq", 0, filters, f" filters do not divide into {groups} groups")
    x = with_shape(x, replaced(x.shape, 1, channels), "the convolution's input")
    shape = checked_shape((x.shape[0], filters, *space))
    return emit(Conv(window, groups), [x, weights], dtype, shape)


def pool(x: Value, reducer: Reducer, window: Window, space: Shape) -> Value:
    """`space` is the spatial shape of the output."""
    common_dtype([x], NUMBERS, "pooling")
    if len(space) == 1:
        return squeeze(pool(unsqueeze(x, [2]), reducer, _as_2d(window), (1, *space)), [2])
    return emit(Pool(reducer, window), [x], x.dtype, checked_shape((*x.shape[:2], *space)))


def _as_2d(line: Window) -> Window:
    return Window((1, *line.taps), (1, *line.strides), (1, *line.dilations), (0, *line.before))
