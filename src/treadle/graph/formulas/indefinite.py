"""Bunch and Kaufman's L D L' of symmetric matrices, stored as LAPACK stores it.

D has blocks of one row or two. A column of pivots gives the row that each block's last was
exchanged with, counted from 1, and is negative in both rows of a pair.
"""

from __future__ import annotations

import math

from treadle.graph import ops
from treadle.graph.formulas import linear
from treadle.graph.formulas.linear import column_at, exchanged, row_at, transposed
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

#: With this threshold, the elements can grow the least.
_ALPHA = (1 + math.sqrt(17)) / 8


def _pivot(a: Value, k: Value) -> tuple[Value, Value]:
    """The row to bring in, and whether it makes a pair with row k."""
    (rows, columns), sizes = linear.grid(*a.shape[-2:]), ops.absolute(a)
    below = ops.where(ops.less(k, rows), column_at(sizes, k), 0)
    own, largest = row_at(column_at(sizes, k), k), ops.reduce(below, "max", [-2])
    rival = ops.position_of(below, "max", -2)
    line = ops.reduce(ops.where(ops.equal(rows, rival), sizes, 0), "max", [-2])
    is_other = ops.both(ops.less_equal(k, columns), ops.elementwise("ne", columns, rival))
    rivals_own, across = (
        ops.reduce(ops.where(part, line, 0), "max", [-1])
        for part in (ops.equal(columns, rival), is_other)
    )
    moves = ops.less(own, ops.mul(ops.mul(largest, _ALPHA), ops.div(largest, across)))
    return ops.where(moves, rival, k), ops.both(
        moves, ops.less(rivals_own, ops.mul(across, _ALPHA))
    )


def _divided(x: Value, y: Value, own: Value, other: Value, shared: Value) -> Value:
    """The first row of [[own, shared], [shared, other]]⁻¹ [x, y]."""
    own, other = ops.div(own, shared), ops.div(other, shared)
    return ops.div(ops.sub(ops.mul(other, x), y), ops.mul(ops.sub(ops.mul(own, other), 1), shared))


def factor(a: Value) -> tuple[Value, Value]:
    size = a.shape[-1]
    rows, columns = linear.grid(size, size)

    def eliminate(k: Value, old: Value, pivots: Value) -> list[Value]:
        other, is_pair = _pivot(old, k)
        last = ops.add(ops.cast(is_pair, DType.i64), k)
        a = exchanged(transposed(exchanged(old, last, other)), last, other)
        following = ops.minimum(ops.add(k, 1), size - 1)
        x, y = column_at(a, k), column_at(a, following)
        first, second, shared = row_at(x, k), row_at(y, following), row_at(x, following)
        alone = ops.where(ops.equal(first, 0), 0, ops.div(x, first))
        u = ops.where(is_pair, _divided(x, y, first, second, shared), alone)
        v = ops.where(is_pair, _divided(y, x, second, first, shared), 0)
        rest = ops.sub(a, ops.add(ops.mul(u, transposed(x)), ops.mul(v, transposed(y))))
        rest = ops.where(ops.equal(columns, k), u, ops.where(ops.equal(columns, last), v, rest))
        a = ops.where(ops.less(last, rows), rest, a)
        # The step before has seen to the second row of its pair.
        is_due = ops.both(ops.equal(row_at(pivots, k), 0), ops.less_equal(k, rows))
        pivot = ops.where(is_pair, ops.sub(-1, other), ops.add(other, 1))
        return [
            ops.where(ops.both(is_due, ops.less_equal(k, columns)), a, old),
            ops.where(ops.both(is_due, ops.less_equal(rows, last)), pivot, pivots),
        ]

    factors, pivots = linear.sweep(size, [a, ops.full((*a.shape[:-1], 1), 0, DType.i64)], eliminate)
    return linear.triangle(factors, upper=False), pivots


def solve(factors: Value, pivots: Value, b: Value) -> Value:
    """The caller makes sure that the pivots name rows."""
    size = factors.shape[-1]
    (rows, columns), is_paired = linear.grid(size, size), ops.less(pivots, 0)
    is_odd = ops.elementwise("and", ops.scan(ops.cast(is_paired, DType.i64), "add", -2), 1)
    is_first = ops.both(is_paired, ops.equal(is_odd, 1))
    is_second = ops.both(is_paired, ops.equal(is_odd, 0))
    last = ops.minimum(ops.add(rows, ops.cast(is_first, DType.i64)), size - 1)
    others = ops.where(is_second, rows, ops.sub(ops.absolute(pivots), 1))
    lower = ops.where(ops.less(transposed(last), rows), factors, 0)

    def exchange(k: Value, b: Value) -> Value:
        return exchanged(b, row_at(last, k), row_at(others, k))

    def down(k: Value, b: Value) -> list[Value]:
        b = exchange(k, b)
        return [ops.sub(b, ops.mul(column_at(lower, k), row_at(b, k)))]

    def up(k: Value, b: Value) -> list[Value]:
        known = ops.reduce(ops.mul(column_at(lower, k), b), "add", [-2])
        return [exchange(k, ops.where(ops.equal(rows, k), ops.sub(b, known), b))]

    (b,) = linear.sweep(size, [linear.beside(b, factors)], down)
    partners = ops.where(is_second, ops.maximum(ops.sub(rows, 1), 0), last)
    own = ops.unsqueeze(linear.diagonal(factors), [-1])
    shared = ops.where(ops.equal(columns, partners), linear.symmetric(factors), 0)
    theirs = linear.permuted(b, partners), own, linear.permuted(own, partners)
    pair = _divided(b, *theirs, ops.reduce(shared, "add", [-1]))
    return linear.sweep(size, [ops.where(is_paired, pair, ops.div(b, own))], up, backward=True)[0]
