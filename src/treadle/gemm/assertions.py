"""Tensile's `Assert` parameters as predicates, and the values that predicates allow."""

from __future__ import annotations

import math
from collections.abc import Iterator

from treadle.gemm.geometry import Parameters, RejectedError
from treadle.gemm.problem import MAX_SIZE, SIZE_NAMES, Predicate

_MULTIPLES = {
    "AssertFree0ElementMultiple": "m",
    "AssertFree1ElementMultiple": "n",
    "AssertSummationElementMultiple": "k",
}
_SIZE_RELATIONS = {
    "AssertSizeEqual": "==",
    "AssertSizeGreaterThan": ">",
    "AssertSizeLessThan": "<",
    "AssertSizeMultiple": "%",
}


def predicates_of(given: Parameters) -> tuple[Predicate, ...]:
    found = tuple(sorted(set(_predicates(given))))
    for name in SIZE_NAMES:
        low, high, _ = allowed_values(name, found)
        if low > high:
            rules = " and ".join(str(each) for each in found if each.quantity == name)
            raise RejectedError(f"no size has {rules}")
    return found


def allowed_values(
    quantity: str, predicates: tuple[Predicate, ...], most: int = MAX_SIZE
) -> tuple[int, int, int]:
    """The least and the greatest value that a size or a stride may have, and the step between."""
    low, high, step = 0, most, 1
    for _, relation, value in (each for each in predicates if each.quantity == quantity):
        step = math.lcm(step, value) if relation == "%" else step
        low = max(low, {"==": value, ">": value + 1}.get(relation, 0))
        high = min(high, {"==": value, "<": value - 1}.get(relation, most))
    return low + -low % step, high - high % step, step


def _predicates(given: Parameters) -> Iterator[Predicate]:
    for name, quantity in _MULTIPLES.items():
        if given.get(name, 1) > 1:
            yield Predicate(quantity, "%", given[name])
    for name, relation in _SIZE_RELATIONS.items():
        for index, value in given.get(name, ()):
            if (relation, value) == ("%", 0):
                raise RejectedError("AssertSizeMultiple asks for a multiple of 0")
            if (relation, value) != ("%", 1):
                yield Predicate(SIZE_NAMES[index], relation, value)
    for matrix in "abcd":
        for index, value in given.get(f"AssertStride{matrix.upper()}Equal", ()):
            if index:
                yield Predicate(("ld" if index == 1 else "stride_") + matrix, "==", value)
            elif value != 1:
                raise RejectedError(f"a column's elements are 1 apart, and never {value}")
    scalars = {"AssertAlphaValue": "alpha", "AssertBetaValue": "beta", "AssertCEqualsD": "c_is_d"}
    for name, quantity in scalars.items():
        if given.get(name):
            yield Predicate(quantity, "==", given[name])
