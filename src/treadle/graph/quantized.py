"""Finds the products of 8-bit integers in a quantized model, and makes them explicit.

`(q - zero) * scale` times weights that are whole multiples of a step becomes

    (q @ whole_weights - zero * column_sums) * (scale * step)

where `@` is a `MatMul` or `Conv` of an 8- or 16-bit left operand and i8 weights, into i32. Only
templates take such mixed dtypes, so the plan applies this.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.frozen import frozen
from treadle.graph import match, ops
from treadle.graph.evaluator import compute
from treadle.graph.liveness import indices_in
from treadle.graph.nodes import Cast, Conv, Graph, If, Loop, MatMul, Node, Reshape, Value
from treadle.graph.passes.affine import fold_affine
from treadle.graph.passes.exactness import delicate_nodes
from treadle.graph.rewrite import readers, rewrite
from treadle.ir import index as ix
from treadle.ir.dtypes import Array, DType

_BYTES = DType.u8, DType.i8
#: No sum of this many products of two bytes overflows an i32.
_MOST_TERMS = 1 << 15
_EXACT_IN_F32 = 1 << 24
#: How far from a whole multiple, as a share of the largest, a few f32 roundings can put a weight.
_ROUNDING = 1e-6
#: Winograd's largest transforms in integers multiply a sum by 24 * 24, or 9 * 2 ** 6.
_USEFUL_SPARE_BITS = 6


@frozen
class _Quantized:
    """(integers - zero) * scale, with one i32 zero and one scale for the whole tensor."""

    integers: Value
    zero: Value
    scale: Value | None = None


@frozen
class Operands:
    """What a target multiplies by i8 weights."""

    usual: DType
    #: Whether u8 is faster, but each sum of two products that overflows 16 bits costs a repair.
    has_paired_bytes: bool = False
    #: Picks the depthwise convolutions that are multiplied as integers too.
    takes_depthwise: Callable[[Node], bool] | None = None
    #: Whether its convolutions may have more than two spatial axes.
    takes_volumes: bool = False

    def left_for(self, x: _Quantized, weights: Array) -> DType:
        """A zero point at the bottom of the range marks rectified numbers, which are mostly small.

        An image's few channels have one too, but are not small. The second axis of `weights` is
        the one that is summed in pairs.
        """
        is_rectified = match.uniform(x.zero) == x.integers.dtype.lowest and weights.shape[1] > 4
        is_paired = self.has_paired_bytes and (is_rectified or not _can_overflow(weights))
        return DType.u8 if is_paired else self.usual


@frozen
class WeightRange:
    """All that the kernel for a product of bytes may know of its weights' values."""

    #: Whether two neighbours along the sum, times u8, can overflow 16 bits.
    overflows_pairs: bool
    #: How many of an i32's top bits no sum needs, up to the most that are of any use.
    spare_bits: int


def is_byte_product(node: Node) -> bool:
    """Whether `narrow_products` made the node. No other product of integers mixes dtypes."""
    if not isinstance(node.op, MatMul | Conv):
        return False
    return node.inputs[1].dtype is not node.outputs[0].dtype and node.outputs[0].dtype.is_integer


def weight_range(node: Node) -> WeightRange | None:
    """None unless it `is_byte_product`. This reads every weight."""
    if not is_byte_product(node) or (weights := match.constant(node.inputs[1])) is None:
        return None
    weights = weights.T if isinstance(node.op, MatMul) else weights
    rows = weights.reshape(len(weights), -1)
    positive, negative = (f(rows, 0).sum(axis=1, dtype=np.int32) for f in (np.maximum, np.minimum))
    largest = 256 * int(max(positive.max(), -negative.min()))
    return WeightRange(_can_overflow(weights), min(31 - largest.bit_length(), _USEFUL_SPARE_BITS))


def _can_overflow(weights: Array) -> bool:
    """One weight by itself cannot, and nor can two of opposite signs."""
    paired = weights.shape[1] // 2 * 2
    sums = weights[:, :paired:2].astype(np.int16) + weights[:, 1:paired:2]
    return bool(np.abs(sums).max(initial=0) > 128)


def narrow_products(graph: Graph, operands: Operands, *, is_exact: bool) -> Graph:
    """`is_exact` leaves float products alone."""
    if not _has_bytes(graph):
        return graph
    graph = rewrite(graph, partial(_narrow, operands=operands, is_exact=is_exact))
    graph = rewrite(graph, _stay_in_float)
    return graph if is_exact else rewrite(graph, fold_affine, spare=delicate_nodes)


def _has_bytes(graph: Graph) -> bool:
    """Errs toward yes where there are subgraphs."""
    return any(
        isinstance(node.op, If | Loop) or any(x.dtype in _BYTES for x in node.inputs)
        for node in graph.nodes
    )


def _stay_in_float(node: Node) -> Value | None:
    """A number that is quantized only to be dequantized needs rounding and clipping, no more."""
    (output,) = node.outputs
    x = _quantized(node.inputs[0]) if isinstance(node.op, Cast) else None
    if x is None or output.dtype is not DType.f32 or readers(x.integers) > 1:
        return None
    zero, (real,) = match.uniform(x.zero), match.made_by(x.integers, Cast) or (x.integers,)
    whole = next((a for a, b in match.either_order(real, "add") if match.uniform(b) == zero), None)
    whole = real if zero == 0 else whole
    if (
        zero is None
        or not whole
        or whole.dtype is not DType.f32
        or not match.operands(whole, "round")
    ):
        return None
    low, high = x.integers.dtype.lowest - zero, x.integers.dtype.highest - zero
    # A cast makes 0 of NaN, which for an unsigned byte is its lowest.
    if x.integers.dtype.is_signed:
        whole = ops.where(ops.is_nan(whole), -zero, whole)
    return ops.minimum(ops.where(ops.less(low, whole), whole, low), high)


def _narrow(node: Node, operands: Operands, is_exact: bool) -> Value | None:
    (output,) = node.outputs
    if not _is_product(node, operands) or output.dtype not in (DType.i32, DType.f32):
        return None
    x = _quantized(node.inputs[0])
    weights = _weights_of(node.inputs[1]) if x else None
    if x is None or weights is None or weights.shape != node.inputs[1].shape:
        return None
    if match.constant(x.integers) is not None or not _is_zero_in_range(x):
        return None
    # With one row for each filter, or for each column of the result.
    rows = weights.T if isinstance(node.op, MatMul) else weights.reshape(len(weights), -1)
    if not 1 < rows.shape[1] <= _MOST_TERMS:
        return None
    is_depthwise = isinstance(node.op, Conv) and 1 < node.op.groups == node.inputs[0].shape[1]
    is_taken = not is_depthwise or (operands.takes_depthwise and operands.takes_depthwise(node))
    if output.dtype is DType.i32:
        sums = _product(node, x, rows, operands) if is_taken else None
        return sums or (_depthwise_in_float(node, rows) if is_depthwise else None)
    if is_exact or not is_taken or (grid := _whole_multiples(rows)) is None:
        return None
    if (sums := _product(node, x, grid[0], operands)) is None:
        return None
    steps = _per_column(node, grid[1].astype(np.float32))
    return ops.mul(ops.cast(sums, DType.f32), ops.mul(steps, x.scale) if x.scale else steps)


def _weights_of(value: Value) -> Array | None:
    """Packed weights are decoded a layer at a time, unless their scales change along a row."""
    if not match.is_packed_view(value):
        return match.constant(value)
    node, shape = value.node, match.static(value.shape)
    if matrix := match.packed(value):
        return matrix.decode() if matrix.format.block >= matrix.shape[1] else None
    if node is None or shape is None or any(map(ix.symbols_of, indices_in(node))):
        return None
    if (inner := _weights_of(node.inputs[0])) is None:
        return None
    if isinstance(node.op, Cast) and value.dtype is DType.i32 and np.abs(inner).max() < 1 << 31:
        return inner.astype(np.int32)
    return compute(node.op, [inner], value.dtype, shape, {})


def _is_product(node: Node, operands: Operands) -> bool:
    if any(0 in x.shape for x in (*node.inputs, *node.outputs)):
        return False
    if isinstance(node.op, Conv):
        return operands.takes_volumes or len(node.op.window.taps) == 2
    return isinstance(node.op, MatMul) and len(node.inputs[1].shape) == 2


def _depthwise_in_float(node: Node, rows: Array) -> Value | None:
    """Where no instruction helps. The sums of so few bytes are exact in f32."""
    sizes = np.abs(rows.astype(np.int64))
    if sizes.max() > 255 or 255 * sizes.sum(axis=1).max() > _EXACT_IN_F32:
        return None
    operands = [ops.cast(each, DType.f32) for each in node.inputs]
    return ops.cast(ops.emit(node.op, operands, DType.f32, node.outputs[0].shape), DType.i32)


def _quantized(value: Value) -> _Quantized | None:
    if (inner := match.made_by(value, Cast)) and value.dtype in (DType.i32, DType.f32):
        if inner[0].dtype in _BYTES:
            return _Quantized(inner[0], ops.scalar(0, DType.i32))
        return _quantized(inner[0]) if inner[0].dtype is DType.i32 else None
    if (inner := match.made_by(value, Reshape)) and (x := _quantized(inner[0])):
        return replace(x, integers=ops.reshape(x.integers, value.shape))
    if (pair := match.operands(value, "sub")) and (zero := _zero_point(pair[1])):
        x = _quantized(pair[0])
        return replace(x, zero=zero) if x and not x.scale and match.uniform(x.zero) == 0 else None
    for factor, other in match.either_order(value, "mul") if value.dtype.is_float else ():
        if (scale := _single(other)) and (x := _quantized(factor)) and not x.scale:
            return replace(x, scale=scale)
    return None


def _is_zero_in_range(x: _Quantized) -> bool:
    """Whether the zero point is a number of the integers' own dtype, and so can pad them."""
    dtype, number = x.integers.dtype, match.uniform(x.zero)
    if number is None:
        return match.made_by(x.zero, Cast)[0].dtype is dtype
    return dtype.lowest <= number <= dtype.highest


def _single(value: Value) -> Value | None:
    source = match.unbroadcast(value)
    return ops.reshape(source, ()) if ix.product(source.shape) == 1 else None


def _zero_point(value: Value) -> Value | None:
    """An i32 scalar that is known to have come from a byte."""
    if (number := match.uniform(value)) is not None:
        return ops.scalar(int(number), DType.i32) if number in range(-128, 256) else None
    value = match.unbroadcast(value)
    source = match.made_by((match.made_by(value, Reshape) or (value,))[0], Cast)
    if source and source[0].dtype in _BYTES and (byte := _single(source[0])):
        return ops.cast(byte, DType.i32)
    return None


def _as(x: _Quantized, dtype: DType) -> _Quantized:
    """Between signed and unsigned bytes, flipping the top bit moves every number by 128."""
    if dtype.size > 1 or x.integers.dtype is dtype:
        return replace(x, integers=ops.cast(x.integers, dtype))
    shift = int(dtype.lowest - x.integers.dtype.lowest)
    flipped = ops.elementwise("xor", ops.cast(x.integers, dtype), shift)
    return replace(x, integers=flipped, zero=ops.add(x.zero, shift))


def _whole_multiples(rows: Array) -> tuple[Array, Array] | None:
    """The integers and each row's step, if every row is whole multiples of a step.

    Folding has multiplied quantized weights out, whichever way the model spelled them. The
    largest of a row is at most 255 steps, and usually 127.
    """
    largest = np.abs(rows).max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        return None
    shares = rows / np.where(largest > 0, largest, 1)
    counts, pending = np.zeros(len(rows), np.float32), np.arange(len(rows))

    def fit(part: Array, count: int) -> Array:
        multiples = part * np.float32(count)
        return np.asarray(np.abs(multiples - np.rint(multiples)).max(axis=1) <= _ROUNDING * count)

    for count in (127, *range(1, 256)):
        likely = pending[fit(shares[pending, :16], count)]
        counts[likely[fit(shares[likely], count)]] = count
        if not len(pending := pending[counts[pending] == 0]):
            return np.rint(shares * counts[:, None]).astype(np.int16), largest[:, 0] / counts
    return None


def _product(node: Node, x: _Quantized, rows: Array, operands: Operands) -> Value | None:
    """The exact sums of (integers - zero) * rows, if each row spans no more than a byte."""
    low, high = (each.astype(np.int64) for each in (rows.min(axis=1), rows.max(axis=1)))
    if (high - low).max() > 255 or max(-low.min(), high.max()) > 255:
        return None
    shifts = np.clip(0, high - 127, low + 128).astype(np.int32)
    if not shifts.any():
        return _byte_product(node, x, rows.astype(np.int8), operands)
    if isinstance(node.op, Conv) and node.op.groups > 1:
        return None
    sums = _byte_product(node, x, (rows - shifts[:, None]).astype(np.int8), operands)
    totals = _byte_product(node, x, np.ones((1, rows.shape[1]), np.int8), operands)
    return ops.add(sums, ops.mul(totals, _per_column(node, shifts)))


def _byte_product(node: Node, x: _Quantized, rows: Array, operands: Operands) -> Value:
    op, shape = node.op, node.outputs[0].shape
    filter_shape = match.static(node.inputs[1].shape[1:]) if isinstance(op, Conv) else None
    weights = rows.reshape(len(rows), *filter_shape) if filter_shape else rows
    x = _as(x, operands.left_for(x, weights))
    integers, has_zero, axis = x.integers, match.uniform(x.zero) != 0, 1
    if not isinstance(op, Conv):
        weights, axis = rows.T, len(shape) - 1
    elif has_zero:
        op, integers = _padded(op, x, shape)
    shape = ops.replaced(shape, axis, len(rows))
    sums = ops.emit(op, [integers, ops.constant(weights)], DType.i32, shape)
    column_sums = _per_column(node, rows.sum(axis=1, dtype=np.int32))
    return ops.sub(sums, ops.mul(column_sums, x.zero)) if has_zero else sums


def _padded(op: Conv, x: _Quantized, shape: ix.Shape) -> tuple[Conv, Value]:
    """What stands for 0 outside the image is the zero point."""
    window = op.window
    reach = [window.reach(axis, size) for axis, size in enumerate(shape[2:])]
    sizes = zip(reach, window.before, x.integers.shape[2:], strict=True)
    after = [ix.maximum(end - before - size, 0) for end, before, size in sizes]
    fill = ops.cast(x.zero, x.integers.dtype)
    padded = ops.pad(x.integers, (0, 0, *window.before), (0, 0, *after), fill)
    return replace(op, window=replace(window, before=(0,) * len(after))), padded


def _per_column(node: Node, numbers: Array) -> Value:
    space = node.op.window.taps if isinstance(node.op, Conv) else ()
    return ops.constant(numbers.reshape(-1, *(1 for _ in space)))
