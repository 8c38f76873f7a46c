"""`torch.linalg`, in f64.

Eigenvectors and singular vectors are left out, because their signs would not be LAPACK's.
"""

from __future__ import annotations

import math

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, aten, require_all
from treadle.graph import ops
from treadle.graph.formulas import indefinite, linear
from treadle.graph.formulas.linear import transposed
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, maximum, minimum


def _wide(x: Value) -> Value:
    return ops.cast(x, DType.f64)


def _turned(x: Value, is_turned: bool) -> Value:
    return transposed(_wide(x)) if is_turned else _wide(x)


def _one(rows: Index, columns: Index) -> Value:
    return linear.identity(rows, columns, DType.f64)


def _info(fails: Value, problem: str, is_checked: bool) -> Value:
    """As in LAPACK: the first step that fails, counted from 1, or else 0."""
    if is_checked:
        require_all(ops.invert(fails), f"a matrix is {problem}")
    steps = fails.shape[-1]
    first = ops.reduce(ops.where(fails, ops.iota(steps), steps), "min", [-1])
    return ops.squeeze(ops.where(ops.less(first, steps), ops.add(first, 1), 0), [-1])


def _singularity(factors: Value, is_checked: bool) -> Value:
    return _info(ops.equal(linear.diagonal(factors), 0), "singular", is_checked)


def _factored(a: Value, pivot: bool = True) -> tuple[Value, Value]:
    if not pivot:
        raise ModelError("only LU with pivoting is supported")
    return linear.lu(_wide(a))


def _exchanges(pivots: Value, height: Index) -> Value:
    """LAPACK counts rows from 1."""
    rows = ops.checked_within(ops.sub(pivots, 1), height - 1, "the pivots, less 1,")
    return ops.unsqueeze(rows, [-1])


@aten("linalg_lu_factor_ex")
def lu_factor(
    result: Result, a: Value, pivot: bool = True, check_errors: bool = False
) -> list[Value]:
    factors, pivots = _factored(a, pivot)
    return [factors, ops.add(ops.squeeze(pivots, [-1]), 1), _singularity(factors, check_errors)]


def _unpacked(factors: Value, pivots: Value | None) -> list[Value]:
    (height, width), axis = factors.shape[-2:], len(factors.shape) - 2
    steps = minimum(height, width)
    lower = ops.slice_axis(factors, axis + 1, 0, steps)
    lower = ops.where(
        ops.equal(*linear.grid(height, steps)), 1, linear.triangle(lower, upper=False)
    )
    upper = linear.triangle(ops.slice_axis(factors, axis, 0, steps), upper=True)
    if pivots is None:
        return [ops.full((0,), 0, factors.dtype), lower, upper]
    order = transposed(linear.order_of(pivots, height))
    return [ops.equal(ops.iota(height, 0, 2), order), lower, upper]


@aten("linalg_lu")
def lu(result: Result, a: Value, pivot: bool = True) -> list[Value]:
    return _unpacked(*_factored(a, pivot))


@aten("lu_unpack")
def lu_unpack(
    result: Result, factors: Value, pivots: Value, data: bool = True, with_pivots: bool = True
) -> list[Value]:
    parts = _unpacked(factors, _exchanges(pivots, factors.shape[-2]) if with_pivots else None)
    return parts if data else [parts[0], *[ops.full((0,), 0, factors.dtype)] * 2]


@aten("linalg_lu_solve")
def lu_solve(
    result: Result,
    factors: Value,
    pivots: Value,
    b: Value,
    left: bool = True,
    adjoint: bool = False,
) -> Value:
    pivots, b = _exchanges(pivots, factors.shape[-2]), _turned(b, not left)
    return _turned(linear.solve_lu(_wide(factors), pivots, b, transpose=adjoint == left), not left)


@aten("_linalg_solve_ex")
def solve(
    result: Result, a: Value, b: Value, left: bool = True, check_errors: bool = False
) -> list[Value | None]:
    is_vector = len(b.shape) == 1 or b.shape == a.shape[:-1]
    b = _turned(ops.unsqueeze(b, [-1]) if is_vector else b, not left)
    factors, pivots = _factored(a)
    x = _turned(linear.solve_lu(factors, pivots, b, transpose=not left), not left)
    return [ops.reshape(x, result.shape), None, None, _singularity(factors, check_errors)]


@aten("linalg_inv_ex")
def inverse(result: Result, a: Value, check_errors: bool = False) -> list[Value]:
    factors, pivots = _factored(a)
    x = linear.solve_lu(factors, pivots, _one(*a.shape[-2:]))
    return [x, _singularity(factors, check_errors)]


def _determinant_terms(a: Value) -> Value:
    factors, pivots = _factored(a)
    terms, stays = (
        linear.diagonal(factors),
        ops.equal(ops.squeeze(pivots, [-1]), ops.iota(a.shape[-1])),
    )
    return ops.where(stays, terms, ops.neg(terms))


@aten("_linalg_det")
def determinant(result: Result, a: Value) -> list[Value]:
    return [ops.reshape(ops.reduce(_determinant_terms(a), "mul", [-1]), result.shape)]


@aten("_linalg_slogdet")
def log_determinant(result: Result, a: Value) -> list[Value]:
    terms = _determinant_terms(a)
    signs = ops.sub(_wide(ops.less(0, terms)), _wide(ops.less(terms, 0)))
    both = ops.reduce(signs, "mul", [-1]), ops.reduce(ops.log(ops.absolute(terms)), "add", [-1])
    return [ops.reshape(each, result.shape) for each in both]


@aten("linalg_solve_triangular")
def solve_triangular(
    result: Result, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    a, b = _turned(a, not left), _turned(b, not left)
    return _turned(linear.solve_triangular(a, b, upper=upper == left, unit=unitriangular), not left)


@aten("triangular_solve")
def triangular_solve(
    result: Result, b: Value, a: Value, upper: bool = True, turn: bool = False, unit: bool = False
) -> list[Value]:
    x = linear.solve_triangular(_turned(a, turn), _wide(b), upper=upper != turn, unit=unit)
    return [x, ops.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


@aten("linalg_cholesky_ex")
def cholesky_ex(
    result: Result, a: Value, upper: bool = False, check_errors: bool = False
) -> list[Value]:
    lower = linear.cholesky(_turned(a, upper))
    info = _info(ops.is_nan(linear.diagonal(lower)), "not positive definite", check_errors)
    return [_turned(lower, upper), info]


@aten("cholesky")
def cholesky(result: Result, a: Value, upper: bool = False) -> Value:
    return cholesky_ex(result, a, upper, check_errors=True)[0]


@aten("cholesky_solve")
def cholesky_solve(result: Result, b: Value, factor: Value, upper: bool = False) -> Value:
    lower = _turned(factor, upper)
    b = linear.solve_triangular(lower, _wide(b), upper=False)
    return linear.solve_triangular(transposed(lower), b, upper=True)


@aten("cholesky_inverse")
def cholesky_inverse(result: Result, factor: Value, upper: bool = False) -> Value:
    _singularity(factor, is_checked=True)
    return cholesky_solve(result, _one(*factor.shape[-2:]), factor, upper)


@aten("linalg_ldl_factor_ex")
def ldl_factor(
    result: Result, a: Value, hermitian: bool = False, check_errors: bool = False
) -> list[Value]:
    factors, pivots = indefinite.factor(linear.symmetric(_wide(a)))
    pivots = ops.squeeze(pivots, [-1])
    fails = ops.both(ops.equal(linear.diagonal(factors), 0), ops.less(0, pivots))
    return [factors, pivots, _info(fails, "singular", check_errors)]


@aten("linalg_ldl_solve")
def ldl_solve(
    result: Result, factors: Value, pivots: Value, b: Value, hermitian: bool = False
) -> Value:
    rows = ops.add(_exchanges(ops.absolute(pivots), factors.shape[-1]), 1)
    pivots = ops.where(ops.less(ops.unsqueeze(pivots, [-1]), 0), ops.neg(rows), rows)
    return indefinite.solve(_wide(factors), pivots, _wide(b))


@aten("geqrf")
def reflectors(result: Result, a: Value) -> list[Value]:
    factors, taus = linear.qr(_wide(a))
    return [factors, ops.squeeze(taus, [-1])]


@aten("linalg_qr")
def qr(result: Result, a: Value, mode: str = "reduced") -> list[Value]:
    (height, width), (factors, taus) = a.shape[-2:], linear.qr(_wide(a))
    kept = height if mode == "complete" else minimum(height, width)
    r = linear.triangle(ops.slice_axis(factors, len(a.shape) - 2, 0, kept), upper=True)
    if mode == "r":
        return [ops.full((0,), 0, a.dtype), r]
    return [linear.times_q(factors, taus, _one(height, kept)), r]


@aten("ormqr")
def times_q(
    result: Result, factors: Value, taus: Value, b: Value, left: bool = True, turn: bool = False
) -> Value:
    taus, b = ops.unsqueeze(_wide(taus), [-1]), _turned(b, not left)
    return _turned(linear.times_q(_wide(factors), taus, b, transpose=turn == left), not left)


@aten("linalg_householder_product")
def householder_product(result: Result, factors: Value, taus: Value) -> Value:
    return times_q(result, factors, taus, _one(*factors.shape[-2:]))


def _finite(a: Value) -> Value:
    require_all(ops.less(ops.absolute(a), math.inf), "a matrix has NaN or an infinity")
    return _wide(a)


def _is_wide(a: Value) -> bool:
    """Jacobi's method takes either shape, but is faster with fewer columns."""
    height, width = a.shape[-2:]
    return isinstance(height, int) and isinstance(width, int) and height < width


def _singular_values(a: Value) -> Value:
    lengths = linear.orthogonalized(_turned(_finite(a), _is_wide(a)))[0]
    return ops.top_k(ops.squeeze(lengths, [-2]), minimum(*a.shape[-2:]), -1, largest=True)[0]


@aten("_linalg_svd")
def svd(result: Result, a: Value, *settings: object, driver: object = None) -> list[Value | None]:
    return [None, _singular_values(a)]


@aten("_linalg_eigh")
def eigh(result: Result, a: Value, triangle: str = "L", vectors: bool = True) -> list[Value]:
    """A shift leaves no eigenvalue negative, and so makes them the singular values."""
    if 0 in a.shape:
        return [ops.full(result.shape, 0, a.dtype)]
    shift = linear.norm_of(a := linear.symmetric(_turned(a, triangle.upper() == "U")))
    values = _singular_values(ops.add(a, ops.mul(_one(*a.shape[-2:]), shift)))
    return [ops.sub(ops.flip(values, len(values.shape) - 1), ops.squeeze(shift, [-1]))]


@aten("linalg_pinv.atol_rtol_tensor")
def pseudoinverse(
    result: Result,
    a: Value,
    atol: Value | None = None,
    rtol: Value | None = None,
    hermitian: bool = False,
) -> Value:
    if 0 in a.shape:
        return ops.full(result.shape, 0, a.dtype)
    atol = _wide(atol or ops.scalar(0))
    usual = ops.mul(
        ops.scalar(maximum(*a.shape[-2:]), DType.f64), float(np.finfo(a.dtype.numpy).eps)
    )
    rtol = _wide(rtol or ops.where(ops.less(0, atol), 0, usual))
    tall = _turned(_finite(linear.symmetric(a) if hermitian else a), _is_wide(a))
    lengths, u, v = linear.orthogonalized(tall, _one(tall.shape[-1], tall.shape[-1]))
    atol, rtol = (ops.reshape(each, (*each.shape, 1, 1)) for each in (atol, rtol))
    least = ops.maximum(atol, ops.mul(rtol, ops.reduce(lengths, "max", [-1])))
    v = ops.where(ops.less(least, lengths), ops.div(v, lengths), 0)
    return _turned(ops.matmul(v, transposed(u)), _is_wide(a))


@aten("linalg_matrix_exp")
def matrix_exp(result: Result, a: Value) -> Value:
    return a if 0 in a.shape else linear.exponential(_wide(a))
