"""Multiplies vectors by a small constant matrix, such as a Winograd transform, in few operations.

Transforms evaluate at opposite points, so their rows or their columns come in *twins*, which
differ only in some signs. Twins share the part in which they agree, and that in which they do not.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array
from treadle.ir.nodes import Expr
from treadle.kernels.cpu.dots import multiply_add


def combine(b: Builder, matrix: Array, vectors: Sequence[Expr]) -> list[Expr]:
    """`matrix @ vectors`."""
    matrix, terms = matrix.copy(), list(vectors)
    for i, j in list(_twins(matrix.T)):
        pair = terms[i], terms[j]
        terms[i], terms[j] = b.let(ex.add(*pair)), b.let(ex.sub(*pair))
        matrix[:, i], matrix[:, j] = _parts(matrix[:, i], matrix[:, j])
    results: dict[int, Expr] = {}
    for i, j in _twins(matrix):
        even, odd = _parts(matrix[i], matrix[j])
        factor = min(odd[odd != 0].tolist(), key=lambda c: (abs(c), -c))
        factor = 1 if (odd % factor).any() else factor
        shared = _dot(b, even.tolist(), terms), _dot(b, (odd // factor).tolist(), terms)
        results[i], results[j] = _dot(b, (1, factor), shared), _dot(b, (1, -factor), shared)
    return [results.get(n) or _dot(b, row, terms) for n, row in enumerate(matrix.tolist())]


def _twins(rows: Array) -> Iterator[tuple[int, int]]:
    """Those that save work. Opposite points are neighbours."""
    for i, j in itertools.pairwise(range(len(rows))):
        is_twin = np.array_equal(np.abs(rows[i]), np.abs(rows[j])) and np.count_nonzero(rows[i]) > 2
        if is_twin and all(part.any() for part in _parts(rows[i], rows[j])):
            yield i, j


def _parts(first: Array, second: Array) -> tuple[Array, Array]:
    """The coefficients of the first where its twin has the same, and where it has the opposite."""
    return np.where(first == second, first, 0), np.where(first == second, 0, first)


def _dot(b: Builder, coefficients: Sequence[float], vectors: Sequence[Expr]) -> Expr:
    """With no work for a coefficient of 0, and no product for one of 1."""
    terms = [(c, x) for c, x in zip(coefficients, vectors, strict=True) if c]
    (first, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if first == 1 else ex.mul(total, first)
    for coefficient, vector in others:
        if abs(coefficient) == 1:
            total = ex.apply("add" if coefficient == 1 else "sub", total, vector)
        else:
            total = multiply_add(vector, coefficient, total)
    return b.let(total)
