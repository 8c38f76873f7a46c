"""Factorizations of matrices, with LAPACK's conventions. The axes before the last two are a batch.

Each is a loop whose steps rewrite the whole matrix, so they suit many small matrices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

#: Jacobi's method converges quadratically, and takes about ten sweeps.
_MOST_SWEEPS = 60
#: Of Taylor's series for exp, which in f64 is then exact for a norm up to a half.
_TERMS = 15


def transposed(a: Value) -> Value:
    return ops.swap_axes(a, -1, -2)


def grid(rows: Index, columns: Index) -> tuple[Value, Value]:
    """The row and the column of each element."""
    return ops.iota(rows, 0, 2), ops.iota(columns, 1, 2)


def identity(rows: Index, columns: Index, dtype: DType) -> Value:
    return ops.cast(ops.equal(*grid(rows, columns)), dtype)


def diagonal(a: Value) -> Value:
    *batch, rows, columns = a.shape
    positions = ops.mul(ops.iota(ix.minimum(rows, columns)), columns + 1)
    return ops.take(ops.reshape(a, (*batch, rows * columns)), positions, len(batch))


def triangle(a: Value, *, upper: bool) -> Value:
    rows, columns = grid(*a.shape[-2:])
    return ops.where(
        ops.less_equal(rows, columns) if upper else ops.less_equal(columns, rows), a, 0
    )


def symmetric(a: Value) -> Value:
    """From its lower triangle."""
    return ops.where(ops.less(*grid(*a.shape[-2:])), transposed(a), a)


def row_at(a: Value, k: Value) -> Value:
    return ops.take(a, ops.reshape(k, [1]), len(a.shape) - 2)


def column_at(a: Value, k: Value) -> Value:
    return ops.take(a, ops.reshape(k, [1]), len(a.shape) - 1)


def beside(b: Value, *others: Value) -> Value:
    """b, for each matrix of the others' batches too."""
    batch = ops.broadcast_shapes(*(each.shape[:-2] for each in (b, *others)))
    return ops.broadcast_to(b, (*batch, *b.shape[-2:]))


def sweep(
    steps: Index,
    state: Sequence[Value],
    step: Callable[..., Sequence[Value]],
    *,
    backward: bool = False,
) -> Sequence[Value]:
    """`step` takes its number, and then the state."""
    if steps == 0 or 0 in state[0].shape:
        return state
    return ops.repeat(
        steps, state, lambda k, xs: step(ops.sub(steps - 1, k) if backward else k, *xs)
    )


def permuted(a: Value, order: Value) -> Value:
    """`order` is a column that says which row of `a` each row of the result is."""
    a, order = beside(a, order), beside(order, a)
    *batch, rows, columns = a.shape
    count = ix.product(batch)
    positions = ops.add(ops.reshape(order, (count, rows)), ops.mul(ops.iota(count, 0, 2), rows))
    return ops.reshape(ops.take(ops.reshape(a, (count * rows, columns)), positions, 0), a.shape)


def exchanged(a: Value, k: Value, other: Value) -> Value:
    rows = ops.iota(a.shape[-2], 0, 2)
    return permuted(
        a, ops.where(ops.equal(rows, k), other, ops.where(ops.equal(rows, other), k, rows))
    )


def lu(a: Value) -> tuple[Value, Value]:
    """L below the diagonal and U from it on; and a column of the row that each step exchanged."""
    *batch, height, width = a.shape
    (rows, columns), steps = grid(height, width), ix.minimum(height, width)

    def eliminate(k: Value, a: Value, pivots: Value) -> list[Value]:
        sizes = ops.where(ops.less(rows, k), -1, ops.absolute(column_at(a, k)))
        largest = ops.position_of(sizes, "max", -2)
        a = exchanged(a, k, largest)
        pivot = row_at(column := column_at(a, k), k)
        shares = ops.where(ops.equal(pivot, 0), column, ops.div(column, pivot))
        rest = ops.where(ops.equal(columns, k), shares, ops.sub(a, ops.mul(shares, row_at(a, k))))
        a = ops.where(ops.both(ops.less(k, rows), ops.less_equal(k, columns)), rest, a)
        return [a, ops.where(ops.equal(ops.iota(steps, 0, 2), k), largest, pivots)]

    factors, pivots = sweep(steps, [a, ops.full((*batch, steps, 1), 0, DType.i64)], eliminate)
    return factors, pivots


def order_of(pivots: Value, height: Index, *, undone: bool = False) -> Value:
    """What all the exchanges come to, as `permuted` takes it."""
    first = beside(ops.iota(height, 0, 2), pivots)

    def exchange(k: Value, order: Value) -> list[Value]:
        return [exchanged(order, k, row_at(pivots, k))]

    return sweep(pivots.shape[-2], [first], exchange, backward=undone)[0]


def solve_triangular(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """The x of a @ x = b. It reads only one triangle of `a`, and no `unit` diagonal."""
    rows = ops.iota(a.shape[-2], 0, 2)

    def substitute(k: Value, b: Value) -> list[Value]:
        column = column_at(a, k)
        known = row_at(b, k) if unit else ops.div(row_at(b, k), row_at(column, k))
        is_ahead = ops.less(rows, k) if upper else ops.less(k, rows)
        b = ops.where(is_ahead, ops.sub(b, ops.mul(column, known)), b)
        return [ops.where(ops.equal(rows, k), known, b)]

    return sweep(a.shape[-2], [beside(b, a)], substitute, backward=upper)[0]


def solve_lu(factors: Value, pivots: Value, b: Value, *, transpose: bool = False) -> Value:
    order = order_of(pivots, factors.shape[-2], undone=transpose)
    if not transpose:
        b = solve_triangular(factors, permuted(b, order), upper=False, unit=True)
        return solve_triangular(factors, b, upper=True)
    b = solve_triangular(factors := transposed(factors), b, upper=False)
    return permuted(solve_triangular(factors, b, upper=True, unit=True), order)


def cholesky(a: Value) -> Value:
    """From the lower triangle. Where a minor is not positive definite, the diagonal is NaN."""
    columns = ops.iota(a.shape[-1], 1, 2)

    def eliminate(k: Value, a: Value) -> list[Value]:
        column = column_at(a, k)
        column = ops.div(column, ops.sqrt(row_at(column, k)))
        a = ops.where(ops.less(k, columns), ops.sub(a, ops.mul(column, transposed(column))), a)
        return [ops.where(ops.equal(columns, k), column, a)]

    return triangle(sweep(a.shape[-1], [a], eliminate)[0], upper=False)


def _scale_of(a: Value, axes: Sequence[int]) -> Value:
    """What to divide by, so that no square overflows."""
    largest = ops.reduce(ops.absolute(a), "max", axes)
    return ops.where(ops.less(0, largest), largest, 1)


def _dot(a: Value, b: Value) -> Value:
    """Of each column."""
    return ops.reduce(ops.mul(a, b), "add", [-2])


def _reflected(b: Value, k: Value, column: Value, tau: Value) -> Value:
    """Householder's vector is 1 in row k, and `column` below that."""
    rows = ops.iota(b.shape[-2], 0, 2)
    vector = ops.where(ops.less(k, rows), column, ops.cast(ops.equal(rows, k), b.dtype))
    return ops.sub(b, ops.mul(vector, ops.mul(tau, _dot(vector, b))))


def qr(a: Value) -> tuple[Value, Value]:
    """R, with Householder's vectors below it; and a column of their scales."""
    *batch, height, width = a.shape
    (rows, columns), steps = grid(height, width), ix.minimum(height, width)

    def reflect(k: Value, a: Value, taus: Value) -> list[Value]:
        column = ops.where(ops.less(rows, k), 0, column_at(a, k))
        head, scale = row_at(column, k), _scale_of(column, [-2])
        length = ops.mul(ops.sqrt(_dot(*[ops.div(column, scale)] * 2)), scale)
        is_done = ops.reduce(ops.either(ops.equal(column, 0), ops.equal(rows, k)), "min", [-2])
        new = ops.where(ops.less(ops.div(1, head), 0), length, ops.neg(length))
        tau = ops.where(is_done, 0, ops.div(ops.sub(new, head), new))
        vector = ops.where(is_done, 0, ops.div(column, ops.sub(head, new)))
        stored = ops.where(ops.equal(rows, k), ops.where(is_done, head, new), vector)
        a = ops.where(ops.less(k, columns), _reflected(a, k, vector, tau), a)
        a = ops.where(ops.both(ops.equal(columns, k), ops.less_equal(k, rows)), stored, a)
        return [a, ops.where(ops.equal(ops.iota(steps, 0, 2), k), tau, taus)]

    factors, taus = sweep(steps, [a, ops.full((*batch, steps, 1), 0, a.dtype)], reflect)
    return factors, taus


def times_q(factors: Value, taus: Value, b: Value, *, transpose: bool = False) -> Value:
    def reflect(k: Value, b: Value) -> list[Value]:
        return [_reflected(b, k, column_at(factors, k), row_at(taus, k))]

    return sweep(taus.shape[-2], [beside(b, factors)], reflect, backward=not transpose)[0]


def orthogonalized(a: Value, follower: Value | None = None) -> tuple[Value, Value, Value]:
    """Rotates pairs of columns until all are orthogonal, as Jacobi and Hestenes do.

    It gives a row of their lengths, which are the singular values; the columns, at length 1 or 0;
    and `follower` after the same rotations. They are in no order, and zeros make their count even.
    """
    axis, height, scale = len(a.shape) - 1, a.shape[-2], _scale_of(a, [-2, -1])
    half, a = ix.ceildiv(a.shape[-1], 2), ops.div(a, scale)
    a = ops.concat([a, beside(follower, a)], -2) if follower else a
    a = ops.with_length(a, axis, 2 * half, ops.scalar(0, a.dtype))
    # A round robin: the last column stays, and the others move round. Opposite ones are a pair.
    seats, rounds = ops.iota(2 * half), 2 * half - 1
    moved = ops.where(
        ops.equal(seats, rounds), seats, ops.elementwise("rem", ops.add(seats, 1), rounds)
    )

    def own(x: Value) -> Value:
        return ops.slice_axis(x, axis - 1, 0, height)

    def rotate(state: Sequence[Value]) -> list[Value]:
        _, count, quiet, x = state
        ours, theirs = own(x), own(ops.flip(x, axis))
        squares, inner = _dot(ours, ours), _dot(ours, theirs)
        others = ops.flip(squares, axis)
        is_skew = ops.less(ops.mul(ops.mul(squares, others), 1e-30), ops.square(inner))
        is_skew = ops.both(is_skew, ops.less(1e-40, ops.minimum(squares, others)))
        cotangent = ops.div(ops.sub(others, squares), ops.mul(inner, 2))
        root = ops.sqrt(ops.add(ops.square(cotangent), 1))
        # The two of a pair turn opposite ways, even if they are equally long.
        is_forward = ops.where(
            ops.equal(cotangent, 0), ops.less(seats, half), ops.less(0, cotangent)
        )
        tangent = ops.div(1, ops.add(cotangent, ops.where(is_forward, root, ops.neg(root))))
        tangent = ops.where(is_skew, tangent, 0)
        secant = ops.sqrt(ops.add(ops.square(tangent), 1))
        x = ops.div(ops.sub(x, ops.mul(tangent, ops.flip(x, axis))), secant)
        count, quiet = (
            ops.add(count, 1),
            ops.where(ops.reduce_all(is_skew, "max"), 0, ops.add(quiet, 1)),
        )
        goes_on = ops.both(ops.less(quiet, rounds), ops.less(count, _MOST_SWEEPS * rounds))
        return [goes_on, count, quiet, ops.take(x, moved, axis)]

    if 0 not in a.shape:
        a = ops.loop([ops.scalar(True, DType.bool_), ops.scalar(0), ops.scalar(0), a], rotate)[3]
    lengths = ops.sqrt(_dot(own(a), own(a)))
    units = ops.where(ops.equal(lengths, 0), 0, ops.div(own(a), lengths))
    return ops.mul(lengths, scale), units, ops.slice_axis(a, axis - 1, height, a.shape[-2] - height)


def norm_of(a: Value) -> Value:
    """The largest sum of a column's magnitudes, which no eigenvalue exceeds."""
    return ops.reduce(ops.reduce(ops.absolute(a), "add", [-2]), "max", [-1])


def exponential(a: Value) -> Value:
    """Halves the matrix until Taylor's series is short, and then squares the sum as often."""
    norm, one = norm_of(a), identity(a.shape[-1], a.shape[-1], a.dtype)
    is_finite = ops.less(norm, math.inf)
    halvings = ops.ceil(ops.div(ops.log(ops.maximum(ops.mul(norm, 2), 1)), math.log(2)))
    halvings = ops.where(is_finite, ops.minimum(halvings, 1025), 0)
    a = ops.mul(a, ops.elementwise("pow", 2, ops.neg(halvings)))

    def add_term(k: Value, total: Value) -> list[Value]:
        return [ops.add(one, ops.div(ops.matmul(a, total), ops.cast(ops.add(k, 1), a.dtype)))]

    def square(k: Value, x: Value) -> list[Value]:
        return [ops.where(ops.less(ops.cast(k, a.dtype), halvings), ops.matmul(x, x), x)]

    total = sweep(_TERMS, [beside(one, a)], add_term, backward=True)
    most = ops.maximum(ops.reduce_all(ops.cast(halvings, DType.i64), "max"), 0)
    return ops.where(is_finite, sweep(ops.read_size(most, "most", 0), total, square)[0], math.nan)
