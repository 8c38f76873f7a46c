"""Questions about how a value was made, for writing rewrite rules."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from treadle.graph.blocks import BlockMatrix
from treadle.graph.nodes import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    MatMul,
    Node,
    Op,
    Packed,
    Reshape,
    Slice,
    Transpose,
    Value,
)
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Shape

Scalar: TypeAlias = bool | int | float


def producer(value: Value) -> Op | None:
    return value.node.op if value.node else None


def made_by(value: Value, kind: type[Op]) -> tuple[Value, ...]:
    """The inputs of the value's node if it is of this kind, and otherwise nothing."""
    node = value.node
    return node.inputs if node and isinstance(node.op, kind) else ()


def operands(value: Value, function: str) -> tuple[Value, ...]:
    """The value's operands if this elementwise function made it, and otherwise nothing."""
    node = value.node
    if node and isinstance(node.op, Elementwise) and node.op.function == function:
        return node.inputs
    return ()


def either_order(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """Both orders of the operands of a commutative function."""
    if pair := operands(value, function):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def unbroadcast(value: Value) -> Value:
    node = value.node
    return node.inputs[0] if node and isinstance(node.op, Broadcast) else value


def static(shape: Shape) -> tuple[int, ...] | None:
    """The shape, if it has no symbols."""
    sizes = tuple([size for size in shape if isinstance(size, int)])
    return sizes if len(sizes) == len(shape) else None


def constant(value: Value) -> Array | None:
    """A constant's array. It has the value's rank, and size 1 on the axes that are broadcast."""
    op = producer(unbroadcast(value))
    return op.array if isinstance(op, Constant) else None


def widened(value: Value) -> Value | None:
    """The constant of 16-bit floats that an f32 value is a cast of. A large one is not folded."""
    inner = made_by(value, Cast) if value.dtype is DType.f32 else ()
    is_half = inner and inner[0].dtype in (DType.f16, DType.bf16)
    return inner[0] if is_half and isinstance(producer(inner[0]), Constant) else None


def packed(value: Value) -> BlockMatrix | None:
    op = producer(value)
    return op.matrix if isinstance(op, Packed) else None


def packed_right(node: Node) -> Value | None:
    """`w`, if the node is `x @ transpose(w)` for packed weights `w`."""
    inner = made_by(node.inputs[1], Transpose) if isinstance(node.op, MatMul) else ()
    return inner[0] if inner and packed(inner[0]) else None


def is_packed_view(value: Value) -> bool:
    """Whether it is packed weights, perhaps seen in another shape or dtype."""
    while value.node and isinstance(value.node.op, Transpose | Reshape | Slice | Cast):
        value = value.node.inputs[0]
    return packed(value) is not None


def uniform(value: Value) -> Scalar | None:
    """The one number that fills a constant."""
    array = constant(value)
    if array is None or array.size == 0:
        return None
    first: Scalar = array.item(0)
    if array.size == 1:
        return first
    # Two samples rule out nearly every weight without reading it.
    if array.item(-1) != first or array.item(array.size // 2) != first:
        return None
    bits = array.view(f"u{array.itemsize}")  # -0.0 is not 0.0
    return first if (bits == bits.item(0)).all() else None


def scaling(value: Value) -> tuple[Value, float] | None:
    """`x` and `factor`, if the value is a float `x` times or over one finite, nonzero number."""
    if value.dtype.is_float:
        for x, other in either_order(value, "mul"):
            if (factor := uniform(other)) and math.isfinite(factor):
                return x, factor
        pair = operands(value, "div")
        if pair and (divisor := uniform(pair[1])) and math.isfinite(divisor):
            return pair[0], 1 / divisor
    return None


def scalings(value: Value) -> Iterator[tuple[Value, float]]:
    """Ever deeper ways to see the value as `x * factor`, starting with `value * 1`."""
    step: tuple[Value, float] | None = value, 1.0
    factor = 1.0
    # No exporter chains more, and a limit keeps matching linear in the size of the graph.
    for _ in range(4):
        if step is None:
            return
        value, factor = step[0], factor * step[1]
        yield value, factor
        step = scaling(value)


def unscaled(value: Value) -> tuple[Value, float]:
    *_, deepest = scalings(value)
    return deepest


def is_close(found: float, expected: float, dtype: DType) -> bool:
    """Whether a model's constant is `expected`, up to the rounding of its dtype."""
    tolerance = {DType.f16: 1e-3, DType.bf16: 8e-3, DType.f32: 1e-6}.get(dtype, 1e-14)
    return math.isclose(found, expected, rel_tol=tolerance)


def quotient(value: Value) -> tuple[Value, Value] | None:
    """`a` and `b` if the value is `a / b` or `a * (1 / b)`, with b before its broadcast."""
    if not value.dtype.is_float:
        return None
    if pair := operands(value, "div"):
        return pair[0], unbroadcast(pair[1])
    for a, other in either_order(value, "mul"):
        if (inverse := operands(unbroadcast(other), "div")) and uniform(inverse[0]) == 1:
            return a, inverse[1]
    return None
