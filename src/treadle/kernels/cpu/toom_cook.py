"""The matrices of Winograd's minimal filtering, F(outputs, taps), in one dimension.

    y = output @ ((filter @ g) * (input @ d))

It is the transpose of multiplying two polynomials by evaluating both at a few points, one of
them infinity, and interpolating the product.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from treadle.frozen import frozen
from treadle.ir.dtypes import Array

#: The points that keep rounding error smallest come first.
POINTS = (0, 1, -1, 2, -2)
MOST_POINTS = len(POINTS) + 1
#: A weight of 8 bits that grows by this much along each of two axes still fits in 16.
_MOST_GROWTH = 15


@frozen
class Transforms:
    input: Array
    filter: Array
    output: Array
    #: The factor by which the results are too large.
    scale: int = 1


@cache
def transforms(outputs: int, taps: int) -> Transforms:
    if outputs == 1:
        return Transforms(np.eye(taps), np.eye(taps), np.ones((1, taps)))
    points = np.array(POINTS[: outputs + taps - 2], np.float64)

    def evaluation(coefficients: int) -> Array:
        return np.vstack(
            [np.vander(points, coefficients, increasing=True), np.eye(coefficients)[-1]]
        )

    # Each Lagrange polynomial has its divisor moved to the filter, where it is applied only once.
    others = [np.delete(points, position) for position in range(len(points))]
    numerators = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)] + [1]
    scaled = evaluation(taps) / np.array(divisors)[:, None]
    return Transforms(np.array(numerators), scaled, evaluation(outputs).T)


@cache
def whole_transforms(outputs: int, taps: int) -> Transforms | None:
    """In whole numbers, if bytes then fit in 16 bits when they are transformed along two axes."""
    real = transforms(outputs, taps)
    # The first coefficient of each row of the filter's is the reciprocal of its divisor.
    divisors = np.array([round(1 / row[row != 0][0]) for row in real.filter])
    plain, scale = np.rint(real.filter * divisors[:, None]), math.lcm(*divisors)
    growth, factors = np.abs(plain).sum(axis=1), scale // divisors
    if growth.max() > _MOST_GROWTH:
        return None
    # A factor costs nothing in the filter, where there is room for it.
    early = np.where(growth * np.abs(factors) <= _MOST_GROWTH, factors, 1)
    matrices = real.input, plain * early[:, None], real.output * (factors // early)
    first, second, third = (np.rint(each).astype(np.int64) for each in matrices)
    return Transforms(first, second, third, scale)
