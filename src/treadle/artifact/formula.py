"""Indices as JSON data: a number, the name of a dimension, or `[operation, operand, ...]`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TypeAlias

Formula: TypeAlias = int | str | list["Formula"]

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "min": min,
    "max": max,
}


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return sizes[formula]
    operation, *operands = formula
    values = [evaluate(operand, sizes) for operand in operands]
    return functools.reduce(_OPERATIONS[str(operation)], values)
