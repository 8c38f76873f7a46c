"""Gets a filter's taps back from Winograd's transform of them, so that they need not be stored.

Rounding leaves each tap near to what it was, beside the filter's largest. But its sign, and whether
it is zero, decide what an infinite input gives. So those are stored, in two bits.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Symbol
from treadle.ir.nodes import Function, Var
from treadle.kernels.cpu import toom_cook
from treadle.kernels.cpu.combine import combine
from treadle.kernels.cpu.panels import pack_panels
from treadle.kernels.group import Group

_SIGNS_IN_BYTE = 4
_TINY = float(np.finfo(np.float32).tiny)


def has_extreme_weights(group: Group) -> bool:
    """Whether a convolution's filters have a weight so large that a transform might lose it."""
    op = group.root.op
    if not isinstance(op, g.Conv) or set(op.window.taps) == {1}:
        return False
    if (weights := group.constant_weights) is None or not DType.of(weights).is_float:
        return False
    flat = weights.astype(np.float32, copy=False).ravel()
    with np.errstate(all="ignore"):
        return not np.isfinite(np.einsum("i,i", flat, flat))


def sign_planes(taps: tuple[int, int]) -> int:
    return -(-math.prod(taps) // _SIGNS_IN_BYTE)


def pack_signs(weights: Array, width: int) -> Array:
    """From [filters, channels, *taps] to [panels, planes, channels, width]."""
    signs = ((weights > 0).view(np.int8) - (weights < 0).view(np.int8)) & 3
    planes = np.zeros((sign_planes(weights.shape[2:]), *weights.shape[:2]), np.int8)
    for tap, at in enumerate(np.ndindex(weights.shape[2:])):
        planes[tap // _SIGNS_IN_BYTE] |= signs[..., *at] << 2 * (tap % _SIGNS_IN_BYTE)
    return pack_panels(planes.swapaxes(1, 2), width)


@cache
def recover_function(outputs: tuple[int, int], taps: tuple[int, int], lanes: int) -> Function:
    """From a panel's `size` weights for each point, and their signs, to as many for each tap."""
    points, result = (Var(ir.pointer_to(DType.f32), name) for name in ("points", "result"))
    signs, size, b = Var(ir.pointer_to(DType.i8), "signs"), Symbol("size"), Builder("outliers")
    (rows, down), (columns, across) = map(_inverse, outputs, taps)
    with b.loop("vector", size // lanes) as vector:
        first, lines = vector * lanes, []
        for row in rows:
            numbers = (row * (outputs[1] + taps[1] - 1) + column for column in columns)
            line = [b.let(ex.load(points, n * size + first, lanes)) for n in numbers]
            lines.append(list(combine(b, across, line)))
        for x, column in enumerate(zip(*lines, strict=True)):
            for y, near in enumerate(combine(b, down, column)):
                plane, place = divmod(tap := y * taps[1] + x, _SIGNS_IN_BYTE)
                bits = ex.convert(ex.load(signs, plane * size + first, lanes), DType.i32)
                sign = ex.apply("shr", ex.apply("shl", bits, 30 - 2 * place), 30)
                magnitude = ex.apply("max", ex.apply("abs", near), _TINY)
                b.store(result, tap * size + first, ex.mul(ex.convert(sign, DType.f32), magnitude))
    name = "recover_{}x{}_by_{}x{}".format(*outputs, *taps)
    return Function(name, (points, signs, size, result), b.finish())


def _inverse(outputs: int, taps: int) -> tuple[list[int], Array]:
    """The points that round least, and the matrix from them to the taps."""
    matrix = toom_cook.transforms(outputs, taps).filter
    chosen = [*range(taps - 1), len(matrix) - 1]
    return chosen, np.linalg.inv(matrix[chosen]).round(9)
