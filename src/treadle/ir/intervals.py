"""Arithmetic on inclusive ranges of integers. A result covers every value, and perhaps more."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

Range: TypeAlias = tuple[int, int]
Factor = TypeVar("Factor")

INT32: Range = -(1 << 31), (1 << 31) - 1
INT64: Range = -(1 << 63), (1 << 63) - 1


def holds(outer: Range, inner: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def common(first: Range, second: Range) -> Range:
    return max(first[0], second[0]), min(first[1], second[1])


def wrapped(number: int, within: Range = INT64) -> int:
    """What is left of a number in an integer type."""
    return (number - within[0]) % (within[1] - within[0] + 1) + within[0]


def of_polynomial(
    terms: Iterable[tuple[Iterable[Factor], int]], range_of: Callable[[Factor], Range]
) -> Range:
    low = high = 0
    for factors, coefficient in terms:
        least = most = coefficient
        for factor in factors:
            a, b = range_of(factor)
            ends = least * a, least * b, most * a, most * b
            least, most = min(ends), max(ends)
        low, high = low + least, high + most
    return low, high


def of_operation(kind: str, left: Range, right: Range) -> Range:
    """Of "min", "max", or "floordiv" by a positive number."""
    if kind == "floordiv":
        ends = [end // max(divisor, 1) for end in left for divisor in right]
        return min(ends), max(ends)
    choose = min if kind == "min" else max
    return choose(left[0], right[0]), choose(left[1], right[1])
