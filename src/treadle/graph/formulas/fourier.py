"""Complex numbers as pairs of tensors, and Fourier transforms as matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import MOST_ELEMENTS, Index, ceildiv, evaluate, product

#: Up to this length, one product with the whole matrix beats splitting the transform.
_DIRECT_LENGTH = 64
#: The matrix of a longer transform that has no factors would not fit a cache.
_LONGEST_PRIME = 512
_SMALL_PRIMES = [n for n in range(2, _DIRECT_LENGTH) if all(n % d for d in range(2, n))]
#: The factors that one stage takes out of an open length. Its matrix is made in mid-run.
_RADICES = sorted({*range(1, 17), *_SMALL_PRIMES})
_FINE_ROOTS = 32
_USUAL_LANES = 16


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


def _roots_of_unity(order: Index, sign: int, dtype: DType) -> Complex:
    """A run makes them as products of coarse and fine ones, which cost far less than sines."""

    def roots(powers: Value) -> Complex:
        angles = ops.mul(ops.div(ops.cast(powers, DType.f64), order), 2 * math.pi)
        cosines, sines = (ops.elementwise(f, angles) for f in ("cos", "sin"))
        return Complex(cosines, ops.mul(sines, sign))

    if isinstance(order, int):
        return roots(ops.iota(order)).map(lambda part: ops.cast(part, dtype))
    rows = ceildiv(order, _FINE_ROOTS)
    table = times(roots(ops.mul(ops.iota(rows, 0, 2), _FINE_ROOTS)), roots(ops.iota(_FINE_ROOTS)))
    return table.map(lambda part: ops.reshape(ops.cast(part, dtype), [rows * _FINE_ROOTS]))


def _unit(powers: Value, order: Index, sign: int, dtype: DType) -> Complex:
    """exp(sign * 2 pi i * power / order), looked up among the `order` roots of unity."""
    powers = ops.elementwise("rem", powers, order)
    return _roots_of_unity(order, sign, dtype).map(lambda part: ops.take(part, powers, 0))


def _roots(rows: Index, columns: Index, order: Index, sign: int, dtype: DType) -> Complex:
    return _unit(ops.mul(ops.iota(rows, 0, 2), ops.iota(columns)), order, sign, dtype)


def transform(x: Complex | Value, sign: int, bins: Index | None = None) -> Complex:
    """Along the last axis. It gives the first `bins` frequencies, or all."""
    *batch, length = _real(x).shape
    bins = length if bins is None else bins
    if not isinstance(length, int):
        y = _of_open_length(x, sign)
    elif _largest_factor(length) > _LONGEST_PRIME:
        y = _by_convolution(x, sign, 1 << (2 * length - 2).bit_length(), transform)
    else:
        parts = [x] if isinstance(x, Value) else [x.real, x.imaginary]
        planes = ops.reshape(ops.stack(parts, -2), (product(batch), len(parts), length))
        planes = _split(planes, sign, bins)
        planes = ops.reshape(planes, (*batch, *planes.shape[1:]))
        y = Complex(ops.pick(planes, -2, 0), ops.pick(planes, -2, 1))
    return y.map(lambda part: ops.slice_axis(part, len(batch), 0, bins))


def _largest_factor(number: int) -> int:
    """Of its primes, or else a number above `_LONGEST_PRIME`."""
    for factor in range(2, _LONGEST_PRIME + 1):
        while number % factor == 0 and number > factor:
            number //= factor
    return number


def _split(x: Value, sign: int, bins: Index) -> Value:
    """Cooley and Tukey's, from [count, 1 or 2, length] to [count, 2, `bins` or more]."""
    (count, parts, length), dtype = x.shape, x.dtype
    if (radix := _radix(length)) == 1:
        matrix = ops.swap_axes(_matrix(length, bins, parts, sign, dtype), 0, 1)
        return ops.reshape(ops.matmul(ops.flatten(x, 1), matrix), (count, 2, bins))
    rest, wanted = length // radix, ceildiv(bins, radix)
    y = ops.reshape(x, (count, parts * radix, rest))
    y = ops.matmul(_matrix(radix, radix, parts, sign, dtype), y)
    twiddles = ops.move_axis(_as_reals(_roots(radix, rest, length, sign, dtype)), 0, 2)
    y = _twiddled(ops.reshape(y, (count, 2, radix, 1, rest)), twiddles)
    if _radix(rest) == 1:
        # With the matrix on the left, the frequencies come out in order.
        y = ops.swap_axes(ops.reshape(y, (count, radix, 2 * rest)), 1, 2)
        y = ops.matmul(_matrix(rest, wanted, 2, sign, dtype), y)
        return ops.reshape(y, (count, 2, wanted * radix))
    y = _split(ops.reshape(y, (count * radix, 2, rest)), sign, wanted)
    y = ops.move_axis(ops.reshape(y, (count, radix, *y.shape[1:])), 1, -1)
    return ops.reshape(y, (count, 2, product(y.shape[2:])))


def _radix(size: Index) -> int:
    """The factor to take out first, or 1 for a length that is better left whole."""
    length = evaluate(size, {})
    factors = [n for n in range(2, min(length, _LONGEST_PRIME + 1)) if length % n == 0]
    if length <= _DIRECT_LENGTH or not factors:
        return 1

    def multiply_adds(radix: int) -> int:
        """Of two stages, each of which has the other's factor across the lanes of its vectors."""
        rest = length // radix
        return sum(a * a * math.ceil(b / _USUAL_LANES) for a, b in [(radix, rest), (rest, radix)])

    return min([n for n in factors if 2 * n <= _DIRECT_LENGTH] or factors[:1], key=multiply_adds)


def _as_reals(z: Complex) -> Value:
    """[2, 2, *shape]: each number as the real matrix that multiplies by it."""
    entries = ops.stack([z.real, ops.neg(z.imaginary), z.imaginary, z.real], 0)
    return ops.reshape(entries, (2, 2, *z.real.shape))


def _matrix(length: Index, bins: Index, parts: Index, sign: int, dtype: DType) -> Value:
    """[2 * bins, parts * length]: a transform, with the real parts before the imaginary ones."""
    matrix = ops.slice_axis(_as_reals(_roots(bins, length, length, sign, dtype)), 1, 0, parts)
    return ops.reshape(ops.swap_axes(matrix, 1, 2), (2 * bins, parts * length))


def _twiddled(y: Value, twiddles: Value) -> Value:
    """The sum of their two products along the fourth axis from the end."""
    return ops.add(*(ops.mul(ops.pick(y, -4, n), ops.pick(twiddles, -4, n)) for n in (0, 1)))


def _real(x: Complex | Value) -> Value:
    return x if isinstance(x, Value) else x.real


def _by_convolution(
    x: Complex | Value, sign: int, whole: Index, by: Callable[[Complex, int], Complex]
) -> Complex:
    """Bluestein's: 2jk is j² + k² - (k - j)², so the transform is a convolution with a chirp.

    That is done `by` transforms of the length `whole`, which is at least twice x's, less one.
    """
    dtype, (*batch, length) = _real(x).dtype, _real(x).shape
    count = product(batch)

    def resized(y: Complex, size: Index) -> Complex:
        zero = ops.scalar(0, dtype)
        return y.map(lambda part: ops.with_length(part, len(part.shape) - 1, size, zero))

    lags = ops.minimum(ops.iota(whole), ops.sub(whole, ops.iota(whole)))
    chirp = _unit(ops.square(lags), 2 * length, sign, dtype)
    near = resized(chirp, length)
    signal = resized(times(x, near), whole).map(lambda part: ops.reshape(part, (count, whole)))
    response = chirp.conjugate().map(lambda part: ops.unsqueeze(ops.div(part, whole), [0]))
    y = times(by(signal, -1), by(response, -1))
    y = times(resized(by(y, 1), length), near)
    return y.map(lambda part: ops.reshape(part, (*batch, length)))


def _of_open_length(x: Complex | Value, sign: int) -> Complex:
    length = _real(x).shape[-1]
    ops.require(1, "le", length, "the length of the transform is ", length)

    def in_stages() -> Sequence[Value]:
        y = _in_stages(x, sign)
        return y.real, y.imaginary

    def by_convolution() -> Sequence[Value]:
        lengths = ops.constant(np.outer(1 << np.arange(48), [4, 5, 6, 7]).ravel())
        enough = ops.where(ops.less(lengths, 2 * length - 1), 2 * MOST_ELEMENTS, lengths)
        whole = ops.read_size(ops.reduce_all(enough, "min"), "whole", 1, 2 * MOST_ELEMENTS)
        y = _by_convolution(x, sign, whole, _in_stages)
        return y.real, y.imaginary

    return Complex(*ops.branch(_has_small_factors(length), in_stages, by_convolution))


def _has_small_factors(number: Index) -> Value:
    pairs = [(p, p**n) for p in _SMALL_PRIMES for n in range(1, 49) if p**n <= MOST_ELEMENTS]
    primes, powers = (ops.constant(np.array(each)) for each in zip(*pairs, strict=True))
    divides = ops.equal(ops.elementwise("rem", number, powers), 0)
    return ops.equal(ops.reduce_all(ops.where(divides, primes, 1), "mul"), number)


def _in_stages(x: Complex | Value, sign: int) -> Complex:
    """Stockham's, for a length of small factors. Each step of a loop takes out the largest.

    The state has both parts of what is left of each transform, with the frequencies that are done
    and the signals innermost. So a step is one product, with many columns.
    """
    dtype, (*batch, length) = _real(x).dtype, _real(x).shape
    count, turns = product(batch), _as_reals(_roots_of_unity(length, sign, dtype))

    def step(state: Sequence[Value]) -> list[Value]:
        _, left, y = state
        candidates = ops.constant(np.array(_RADICES))
        divides = ops.equal(ops.elementwise("rem", left, candidates), 0)
        largest = ops.reduce_all(ops.where(divides, candidates, 1), "max")
        stride, left = ops.div(length, left), ops.div(left, largest)
        radix = ops.read_size(largest, "radix", 1, _RADICES[-1])
        rest, done = (ops.read_size(n, "part", 1, length) for n in (left, stride))

        powers = ops.elementwise("rem", ops.mul(ops.iota(radix, 0, 2), ops.iota(radix)), radix)
        matrix = ops.swap_axes(ops.take(turns, ops.mul(powers, rest * done), 2), 1, 2)
        matrix = ops.reshape(matrix, (2 * radix, 2 * radix))
        y = ops.matmul(matrix, ops.reshape(y, (2 * radix, rest * done * count)))
        y = ops.swap_axes(ops.reshape(y, (2, radix, rest, done * count)), 1, 2)
        powers = ops.mul(ops.mul(ops.iota(rest, 0, 3), ops.iota(radix, 1, 3)), done)
        return [ops.less(1, left), left, _twiddled(y, ops.take(turns, powers, 2))]

    parts = [x, ops.full(x.shape, 0, dtype)] if isinstance(x, Value) else [x.real, x.imaginary]
    first = ops.stack([ops.swap_axes(ops.reshape(p, (count, length)), 0, 1) for p in parts], 0)
    first = ops.reshape(first, (2, length, 1, count))
    last = ops.loop([ops.less(1, ops.scalar(length)), ops.scalar(length), first], step)[2]
    last = ops.swap_axes(ops.reshape(last, (2, length, count)), 1, 2)
    return Complex(*(ops.reshape(ops.pick(last, 0, n), (*batch, length)) for n in (0, 1)))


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
