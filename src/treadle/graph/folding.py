"""`emit`: adds a node to the current graph, unless something simpler has the same value.

Broadcasts are never materialised. They move outward past elementwise operations and views, so
that work is done on the small tensor and a constant stays visible behind one `Broadcast`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.graph import match
from treadle.graph.blocks import BlockMatrix
from treadle.graph.bounds import bounds_of
from treadle.graph.builder import current
from treadle.graph.evaluator import compute
from treadle.graph.match import made_by, producer, static, unbroadcast, uniform
from treadle.graph.nodes import (
    Attention,
    Broadcast,
    Cast,
    Concat,
    Constant,
    Conv,
    Elementwise,
    Gather,
    MatMul,
    Node,
    Op,
    Origin,
    Packed,
    Pad,
    Pool,
    Reshape,
    Sizes,
    Slice,
    Transpose,
    Value,
)
from treadle.graph.sizes import fold_sizes
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape, at_most, symbols_of
from treadle.ir.sizes import bounded, bounded_shape

#: A folded constant has at most this many elements, or as many as its inputs have together.
MAX_FOLDED = 4096
#: Nor does it outgrow the constants that it all comes from by more than this factor.
_MOST_GROWTH = 2
#: On its way there, the evaluator may take this many times as much.
_MOST_TEMPORARY = 64
#: Two slices are one only up to this step, which multiplies a stride.
_MOST_MERGED_STEP = 1 << 16
#: One simplification may lead to the next this often, as a slice moves up a chain of nodes.
_MOST_NESTED = 48
#: Constants up to this size are the same value if they have the same bytes.
_MAX_COMPARED = 64
_HALVES = DType.f16, DType.bf16


def emit(op: Op, inputs: Sequence[Value], dtype: DType, shape: Shape) -> Value:
    """The output of an operator that has exactly one. Its operands must already be valid.

    Every size enters the graph here, and a costly one is given a name.
    """
    if isinstance(op, Constant):
        return constant(op.array, dtype, op.origins)
    builder, inputs, op, shape = current(), tuple(inputs), _bounded(op), bounded_shape(shape)
    key = op, inputs, dtype, shape
    result = builder.results.get(key)
    if result is None:
        if builder.nesting < _MOST_NESTED:
            builder.nesting += 1
            try:
                result = _simplify(op, inputs, dtype, shape)
            finally:
                builder.nesting -= 1
        result = builder.results[key] = result or builder.append(op, inputs, [(dtype, shape)])[0]
    return result


def constant(
    array: Array, dtype: DType | None = None, origins: frozenset[Origin] = frozenset()
) -> Value:
    """A constant, which keeps the array without copying it. `dtype` converts it first."""
    builder = current()
    dtype = dtype or DType.of(array)
    array = np.asarray(array, dtype.numpy)
    key = _key_of(array, dtype)
    if key not in builder.results:
        is_own = not origins or array.size <= MAX_FOLDED
        op = Constant(array, frozenset([Origin(array.size)]) if is_own else origins)
        (builder.results[key],) = builder.append(op, (), [(dtype, array.shape)])
    return builder.results[key]


def keep(node: Node) -> Value:
    """Adds a node that `emit` has made before, and so has nothing simpler."""
    builder, op, (output,) = current(), node.op, node.outputs
    key: Hashable = op, node.inputs, output.dtype, output.shape
    if isinstance(op, Constant):
        key = _key_of(op.array, output.dtype)
    known = len(builder.results)
    result = builder.results.setdefault(key, output)
    if len(builder.results) > known:
        builder.nodes.append(node)
    return result


def _key_of(array: Array, dtype: DType) -> Hashable:
    return (dtype, array.shape, array.tobytes()) if array.size <= _MAX_COMPARED else id(array)


def packed(matrix: BlockMatrix, turned: BlockMatrix | None = None) -> Value:
    """The f32 weights that a matrix stands for. They are never folded, so they stay small."""
    return emit(Packed(matrix, turned), (), DType.f32, matrix.shape)


def sizes(values: Sequence[Index], shape: tuple[int, ...], dtype: DType = DType.i64) -> Value:
    """A small tensor that holds these indices."""
    if not symbols_of(*values):
        wrapped = [value % (1 << 64) for value in values]
        return constant(np.array(wrapped, np.uint64).view(np.int64).reshape(shape), dtype)
    result = _append_once(_bounded(Sizes(tuple(values))), (), DType.i64, shape)
    return result if dtype is DType.i64 else _append_once(Cast(), (result,), dtype, shape)


def full(shape: Shape, number: match.Scalar, dtype: DType) -> Value:
    with np.errstate(over="ignore"):
        one = constant(np.array(number, dtype.numpy, ndmin=len(shape)), dtype)
    return _broadcast(one, shape)


def _bounded(op: Op) -> Op:
    match op:
        case Sizes(values):
            return Sizes(tuple(map(bounded, values)))
        case Slice(starts, steps):
            return Slice(tuple(map(bounded, starts)), steps)
        case Pad(before):
            return Pad(tuple(map(bounded, before)))
        case Conv(window=window) | Pool(window=window):
            return replace(op, window=replace(window, before=tuple(map(bounded, window.before))))
    return op


def _append_once(op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value:
    builder, key = current(), (op, inputs, dtype, shape)
    if key not in builder.results:
        (builder.results[key],) = builder.append(op, inputs, [(dtype, shape)])
    return builder.results[key]


def _broadcast(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else emit(Broadcast(), [x], x.dtype, shape)


def _simplify(op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    numbers = static(shape)
    if numbers is not None and 0 in numbers:
        return constant(np.empty(numbers, dtype.numpy), dtype)
    rule = _RULES.get(type(op))
    if rule and (result := rule(op, inputs, dtype, shape)):
        return result
    if isinstance(op, (Transpose, Reshape, Slice, Gather)) and (
        weights := _before_narrowing(inputs[0]) or match.widened(inputs[0])
    ):
        return emit(Cast(), [emit(op, (weights, *inputs[1:]), weights.dtype, shape)], dtype, shape)
    if numbers is None or isinstance(op, (Broadcast, Sizes, Packed)):
        return None
    is_widening = op == Cast() and dtype is DType.f32 and inputs[0].dtype in _HALVES
    if is_widening and math.prod(numbers) > MAX_FOLDED:
        return None
    if folded := _fold_constants(op, inputs, dtype, numbers):
        return folded
    entries = fold_sizes(op, inputs, dtype, numbers)
    if entries is None:
        return None
    if not any(entry.narrowed for entry in entries):
        return sizes([entry.value for entry in entries], numbers, dtype)
    result = _append_once(op, inputs, dtype, shape)
    current().entries[result] = entries
    return result


def _fold_constants(
    op: Op, inputs: tuple[Value, ...], dtype: DType, shape: tuple[int, ...]
) -> Value | None:
    arrays, stored, origins = [], [], frozenset[Origin]()
    sources = [producer(match.widened(x) or x) for x in map(unbroadcast, inputs)]
    if not all(isinstance(source, Constant) for source in sources):
        return None
    for value, source in zip(inputs, sources, strict=True):
        if not isinstance(source, Constant) or (expanded := static(value.shape)) is None:
            return None
        array = source.array.astype(value.dtype.numpy, copy=False)
        origins |= source.origins
        arrays.append(array if array.shape == expanded else np.broadcast_to(array, expanded))
        stored.append(array.size)
    most = min(sum(stored), _MOST_GROWTH * sum(origin.elements for origin in origins))
    most = max(most, MAX_FOLDED, *stored)
    if max([math.prod(shape), *(array.size for array in arrays)]) > most:
        return None
    if _temporary_elements(op, arrays, shape) > _MOST_TEMPORARY * most:
        return None
    match op:
        case Slice(offsets) | Pad(offsets) if symbols_of(*offsets):
            return None
        case Conv(window=window) | Pool(window=window) if symbols_of(*window.before):
            return None
    return constant(compute(op, arrays, dtype, shape, {}), dtype, origins)


def _temporary_elements(op: Op, arrays: Sequence[Array], shape: tuple[int, ...]) -> int:
    """What the evaluator makes on its way to a result, which may be far more than that."""
    match op:
        case Conv(window=window) | Pool(window=window):
            axes = zip(shape[2:], window.strides, window.taps, window.dilations, strict=True)
            padded = math.prod(size * stride + taps * step for size, stride, taps, step in axes)
            return math.prod(arrays[0].shape[:2]) * (padded + math.prod((*shape[2:], *window.taps)))
        case Attention():
            return math.prod((*shape[:-1], arrays[1].shape[-1]))
    return 0


def _compact(value: Value) -> Value:
    """The smallest tensor that broadcasts to this one."""
    source = unbroadcast(value)
    if any(size != 1 for size in source.shape) and (number := uniform(source)) is not None:
        return full((1,) * len(source.shape), number, source.dtype)
    return source


def _before_broadcast(
    op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape
) -> Value | None:
    """Computes an elementwise operator only once along the axes on which no operand varies."""
    if any(value.node is None for value in inputs):
        return None
    sources = [_compact(value) for value in inputs]
    narrow = tuple(
        size if any(source.shape[axis] != 1 for source in sources) else 1
        for axis, size in enumerate(shape)
    )
    if narrow == shape:
        return None
    return _broadcast(emit(op, [_broadcast(x, narrow) for x in sources], dtype, narrow), shape)


#: For each function, the right operand that leaves the left one as it is.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "or": 0, "xor": 0, "pow": 1}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})


def _elementwise(
    op: Elementwise, inputs: tuple[Value, ...], dtype: DType, shape: Shape
) -> Value | None:
    function = op.function
    if function == "select":
        if (condition := uniform(inputs[0])) is not None:
            return inputs[1] if condition else inputs[2]
        if inputs[1] is inputs[2]:
            return inputs[1]
    elif function == "not" and (inner := match.operands(inputs[0], "not")):
        return inner[0]
    elif function in ("lt", "le") and inputs[0].dtype.is_integer:
        left, right, gap = bounds_of(inputs[0]), bounds_of(inputs[1]), int(function == "lt")
        if left and right and at_most(left[1] + gap, right[0]):
            return full(shape, True, dtype)
        if left and right and at_most(right[1] + 1 - gap, left[0]):
            return full(shape, False, dtype)
    elif function in _NEUTRAL or function == "and":
        for x, other in (inputs, inputs[::-1]) if function in _COMMUTATIVE else (inputs,):
            if (number := uniform(other)) is None:
                continue
            if dtype is DType.bool_ and function != "xor":
                return x if number == (function == "and") else other
            if number == _NEUTRAL.get(function):
                return x
    return _before_broadcast(op, inputs, dtype, shape)


def _holds_every(wide: DType, narrow: DType) -> bool:
    if narrow is DType.bool_:
        return True
    if wide.is_integer and narrow.is_integer:
        return wide.lowest <= narrow.lowest and narrow.highest <= wide.highest
    return wide.is_float and wide.size > narrow.size and narrow.is_float


def _cast(op: Cast, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    (x,) = inputs
    if x.dtype is dtype:
        return x
    if (inner := made_by(x, Cast)) and _holds_every(x.dtype, inner[0].dtype):
        return emit(op, inner, dtype, shape)
    return _before_broadcast(op, inputs, dtype, shape) if made_by(x, Broadcast) else None


def _rebroadcast(_: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    (x,) = inputs
    if x.shape == shape:
        return x
    return _broadcast(inner[0], shape) if (inner := made_by(x, Broadcast)) else None


def _reshape(op: Reshape, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    (x,) = inputs
    if x.shape == shape:
        return x
    if inner := made_by(x, Reshape):
        return emit(op, inner, dtype, shape)
    if inner := made_by(x, Broadcast):
        narrow = _reshaped_source(inner[0].shape, x.shape, shape)
        return None if narrow is None else _broadcast(emit(op, inner, dtype, narrow), shape)
    # Exporters swap the last two axes by flattening the others and then restoring them.
    if producer(x) == Transpose((0, 2, 1)) and x.shape[1:] == shape[-2:]:
        inner = made_by(made_by(x, Transpose)[0], Reshape)
        if inner and inner[0].shape == (*shape[:-2], shape[-1], shape[-2]):
            last = len(shape) - 1
            return emit(Transpose((*range(last - 1), last, last - 1)), inner, dtype, shape)
    return None


def _reshaped_source(source: Shape, before: Shape, after: Shape) -> Shape | None:
    """The shape to give a broadcast's source, if a reshape from `before` to `after` allows one."""
    if all(size == 1 for size in source):
        return (1,) * len(after)
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = (small for small, size in zip(source, before, strict=True) if size != 1)
    return tuple(1 if size == 1 else next(kept) for size in after)


def _transpose(
    op: Transpose, inputs: tuple[Value, ...], dtype: DType, shape: Shape
) -> Value | None:
    (x,) = inputs
    if op.order == tuple(range(len(shape))):
        return x
    if isinstance(first := producer(x), Transpose):
        order = tuple(first.order[axis] for axis in op.order)
        return emit(Transpose(order), made_by(x, Transpose), dtype, shape)
    if inner := made_by(x, Broadcast):
        narrow = tuple(inner[0].shape[axis] for axis in op.order)
        return _broadcast(emit(op, inner, dtype, narrow), shape)
    return None


def _slice(op: Slice, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    (x,) = inputs
    if x.shape == shape and all(step == 1 for step in op.steps):
        return x
    inner = x.node.inputs if x.node else ()
    match producer(x):
        case Slice(starts, steps) if all(
            abs(a * b) <= _MOST_MERGED_STEP for a, b in zip(steps, op.steps, strict=True)
        ):
            starts = tuple(
                a + b * step for a, b, step in zip(starts, op.starts, steps, strict=True)
            )
            steps = tuple(a * b for a, b in zip(steps, op.steps, strict=True))
            return emit(Slice(starts, steps), inner, dtype, shape)
        case Broadcast() if all(a in (1, b) for a, b in zip(inner[0].shape, x.shape, strict=True)):
            axes = zip(inner[0].shape, op.starts, op.steps, shape, strict=True)
            starts, steps, narrow = zip(
                *[(0, 1, 1) if axis[0] == 1 else axis[1:] for axis in axes], strict=True
            )
            return _broadcast(emit(Slice(starts, steps), inner, dtype, narrow), shape)
        case Concat(axis) if op.steps[axis] == 1:
            start = op.starts[axis]
            for piece in inner:
                if at_most(0, start) and at_most(start + shape[axis], piece.shape[axis]):
                    starts = (*op.starts[:axis], start, *op.starts[axis + 1 :])
                    return emit(Slice(starts, op.steps), [piece], dtype, shape)
                start -= piece.shape[axis]
    return None


def _concat(op: Concat, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    pieces = [piece for piece in inputs if piece.shape[op.axis] != 0] or [inputs[0]]
    if len(pieces) == 1:
        return pieces[0]
    return emit(op, pieces, dtype, shape) if len(pieces) < len(inputs) else None


def _pad(op: Pad, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    unchanged = inputs[0].shape == shape and all(before == 0 for before in op.before)
    return inputs[0] if unchanged else None


def _before_narrowing(value: Value) -> Value | None:
    """The packed weights of which a value is a cast to 16 bits."""
    inner = made_by(value, Cast) if value.dtype in _HALVES else ()
    is_weights = inner and inner[0].dtype is DType.f32 and match.is_packed_view(inner[0])
    return inner[0] if is_weights else None


def _product(op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
    """Packed weights go to their product as they are, with their blocks along its sum."""
    x, weights = inputs
    if wide := _before_narrowing(weights):
        x = emit(Cast(), [x], wide.dtype, x.shape)
        return emit(Cast(), [emit(op, [x, wide], wide.dtype, shape)], dtype, shape)
    if isinstance(source := producer(weights), Packed) and source.turned:
        rows = packed(source.turned, source.matrix)
        return emit(op, [x, emit(Transpose((1, 0)), [rows], dtype, weights.shape)], dtype, shape)
    return None


_RULES: dict[type[Op], Callable[[Any, tuple[Value, ...], DType, Shape], Value | None]] = {
    Elementwise: _elementwise,
    Cast: _cast,
    Broadcast: _rebroadcast,
    Reshape: _reshape,
    Transpose: _transpose,
    Slice: _slice,
    Concat: _concat,
    Pad: _pad,
    MatMul: _product,
    Conv: _product,
}
