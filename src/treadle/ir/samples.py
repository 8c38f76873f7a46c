"""An index's values under a few fixed choices of its symbols.

Most claims that the prover is asked about are false, and an example shows that far sooner than a
search does.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from treadle.ir.intervals import INT64

#: A value under each of three choices of the symbols: large, large with every bounded symbol at
#: its end, and least. It is None where that choice leaves a symbol no value, or divides by zero.
Samples: TypeAlias = tuple[int | None, ...]
Polynomial: TypeAlias = "Iterable[tuple[Iterable[Sampled], int]]"

_CHOICES = range(3)


class Sampled(Protocol):
    samples: Samples


def of_symbol(name: str, low: Polynomial, high: Polynomial | None) -> Samples:
    """The name tells symbols apart, because serial numbers differ from one build to the next."""
    large = (1 << 14) + zlib.crc32(name.encode(errors="replace")) % (1 << 14)
    samples: list[int | None] = []
    for choice, step in zip(_CHOICES, (large, 3 * large + 1, 0), strict=True):
        least, most = _value(low, choice), None if high is None else _value(high, choice)
        if least is None or (high is not None and (most is None or most < least)):
            samples.append(None)
        else:
            samples.append(least + step if most is None else (least, most, least)[choice])
    return tuple(samples)


def of_polynomial(terms: Polynomial) -> Samples:
    found = (_value(terms, choice) for choice in _CHOICES)
    return tuple([n if n is not None and INT64[0] <= n <= INT64[1] else None for n in found])


def of_operation(kind: str, left: Polynomial, right: Polynomial) -> Samples:
    return tuple(
        None if a is None or b is None or (kind == "floordiv" and b < 1) else apply(kind, a, b)
        for a, b in zip(of_polynomial(left), of_polynomial(right), strict=True)
    )


def can_be_negative(terms: Polynomial, *, only_large: bool) -> bool:
    for choice in _CHOICES[:-1] if only_large else _CHOICES:
        if (_value(terms, choice) or 0) < 0:
            return True
    return False


def apply(kind: str, left: int, right: int) -> int:
    if kind == "floordiv":
        return left // right if right else 0
    return min(left, right) if kind == "min" else max(left, right)


def _value(terms: Polynomial, choice: int) -> int | None:
    result = 0
    for atoms, term in terms:
        for atom in atoms:
            if (value := atom.samples[choice]) is None:
                return None
            term *= value
        result += term
    return result
