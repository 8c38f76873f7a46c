"""Complex numbers as pairs of tensors, and Fourier transforms as matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable

from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

#: Up to this length, one product with the whole matrix beats splitting the transform.
_DIRECT_LENGTH = 64
#: The matrix of a longer transform that has no factors would not fit a cache.
_LONGEST_PRIME = 512


@frozen
class Complex:
    real: Value
    imaginary: Value

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, ops.neg(self.imaginary))


def times(a: Complex | Value, b: Complex, by: Callable[[Value, Value], Value] = ops.mul) -> Complex:
    """`by` is a product of real tensors. A real `a` saves half of the work."""
    if isinstance(a, Value):
        return b.map(lambda part: by(a, part))
    return Complex(
        ops.sub(by(a.real, b.real), by(a.imaginary, b.imaginary)),
        ops.add(by(a.real, b.imaginary), by(a.imaginary, b.real)),
    )


def _unit(powers: Value, order: Index, sign: int, dtype: DType) -> Complex:
    """exp(sign * 2 pi i * power / order), looked up among the `order` roots of unity."""
    powers = ops.elementwise("rem", powers, order)
    turns = ops.div(ops.cast(ops.iota(order), DType.f64), order)
    cosines, sines = (ops.elementwise(f, ops.mul(turns, 2 * math.pi)) for f in ("cos", "sin"))
    roots = Complex(cosines, ops.mul(sines, sign))
    return roots.map(lambda part: ops.take(ops.cast(part, dtype), powers, 0))


def _roots(rows: Index, columns: Index, order: Index, sign: int, dtype: DType) -> Complex:
    return _unit(ops.mul(ops.iota(rows, 0, 2), ops.iota(columns)), order, sign, dtype)


def transform(x: Complex | Value, sign: int) -> Complex:
    """Along the last axis. A fixed length with factors is split as Cooley and Tukey do."""
    real = x if isinstance(x, Value) else x.real
    *batch, length = real.shape
    rows = 1
    if isinstance(length, int) and length > _DIRECT_LENGTH:
        rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if rows == 1 and length > _LONGEST_PRIME:
            return _by_convolution(x, length, sign, real.dtype)
    if rows == 1:
        return times(x, _roots(length, length, length, sign, real.dtype), ops.matmul)
    columns = length // rows

    def swapped(part: Value) -> Value:
        return ops.swap_axes(part, -1, -2)

    def folded(part: Value) -> Value:
        return swapped(ops.reshape(part, (*batch, rows, columns)))

    y = transform(folded(x) if isinstance(x, Value) else x.map(folded), sign)
    y = transform(times(y, _roots(columns, rows, length, sign, real.dtype)).map(swapped), sign)
    return y.map(lambda part: ops.reshape(swapped(part), (*batch, length)))


def _by_convolution(x: Complex | Value, length: int, sign: int, dtype: DType) -> Complex:
    """Bluestein's: 2jk is j² + k² - (k - j)², so the transform is a convolution with a chirp."""
    whole = 1 << (2 * length - 2).bit_length()

    def chirp(steps: Value) -> Complex:
        return _unit(ops.square(steps), 2 * length, sign, dtype)

    def resized(y: Complex, size: int) -> Complex:
        zero = ops.scalar(0, dtype)
        return y.map(lambda part: ops.with_length(part, len(part.shape) - 1, size, zero))

    lags = ops.minimum(ops.iota(whole), ops.sub(whole, ops.iota(whole)))
    response = transform(chirp(lags).conjugate(), -1).map(lambda part: ops.div(part, whole))
    signal = transform(resized(times(x, chirp(ops.iota(length))), whole), -1)
    y = resized(transform(times(signal, response), 1), length)
    return times(y, chirp(ops.iota(length)))


def is_own_mirror(bins: Value, length: Index) -> Value:
    """Those bins of a real signal's spectrum are real."""
    return ops.either(ops.equal(bins, 0), ops.equal(ops.mul(bins, 2), length))


def real_transform(half: Complex, length: Index, sign: int) -> Value:
    """The transform of a spectrum with Hermite's symmetry, from its first half."""
    bins, zero = ops.iota(length), ops.scalar(0, half.real.dtype)

    def whole(part: Value) -> Value:
        """Each bin with a mirror image counts twice, and only the real part of the sum is kept."""
        part = ops.with_length(part, len(part.shape) - 1, length, zero)
        doubled = ops.where(ops.less(ops.mul(bins, 2), length), ops.mul(part, 2), 0)
        return ops.where(is_own_mirror(bins, length), part, doubled)

    return transform(half.map(whole), sign).real
