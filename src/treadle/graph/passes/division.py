"""Turns division by a constant into multiplication."""

from __future__ import annotations

import numpy as np

from treadle.graph import match, ops
from treadle.graph.nodes import Node, Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import product


def multiply_by_reciprocal(node: Node) -> Value | None:
    """A lone quotient gains nothing, and may be the scale on which a quantizer's codes depend."""
    (output,) = node.outputs
    if product(output.shape) == 1:
        return None
    pair = match.operands(output, "div")
    factor = reciprocal(pair[1]) if pair else None
    return None if factor is None else ops.mul(pair[0], ops.constant(factor))


def reciprocal(divisor: Value) -> Array | None:
    """1 / divisor, for an f32 or f64 constant whose reciprocal keeps its full precision."""
    array = match.constant(divisor)
    if array is None or divisor.dtype not in (DType.f32, DType.f64):
        return None
    with np.errstate(all="ignore"):
        inverse = np.asarray(1 / array)
    return inverse if is_normal(inverse) else None


def is_normal(array: Array) -> bool:
    """Whether no element is zero, subnormal, infinite or NaN."""
    limits, sizes = np.finfo(array.dtype), np.abs(array)
    return bool(((sizes >= limits.tiny) & (sizes <= limits.max)).all())
