"""Indices as JSON data: a number, the name of a dimension, or `[operation, operand, ...]`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TypeAlias

from treadle.ir.index import Derived, Index, Symbol

Formula: TypeAlias = int | str | list["Formula"]

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "min": min,
    "max": max,
}


def encode(index: Index) -> Formula:
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol):
        return index.name
    if isinstance(index, Derived):
        return [index.kind, encode(index.left), encode(index.right)]
    return ["add", *(["mul", factor, *map(encode, atoms)] for atoms, factor in index.terms)]


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return sizes[formula]
    operation, *operands = formula
    values = [evaluate(operand, sizes) for operand in operands]
    return functools.reduce(_OPERATIONS[str(operation)], values)
