"""What the operators of `ai.onnx.ml` share: rows of features, tables, labels and scores.

The standard leaves much of this open, and exporters write what ONNX Runtime gives a meaning to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx.items import Strings
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import NUMBERS

Tensor: TypeAlias = Value | Strings

DOMAIN = "ai.onnx.ml"
#: In the order of their numbers.
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
#: Up to this many classes are compared one by one, in the kernel of what comes next.
_FEW_CLASSES = 12


def plain(x: Tensor) -> Value:
    return x.codes if isinstance(x, Strings) else x


def like(x: Tensor, result: Value) -> Tensor:
    return Strings(result) if isinstance(x, Strings) else result


def numbers_of(attribute: Tensor) -> Array:
    array = match.constant(plain(attribute))
    assert array is not None
    return array.reshape(-1)


def floats(numbers: Sequence[float] | Array, *shape: int, what: str = "") -> Value:
    if shape and len(numbers) != math.prod(shape):
        raise ModelError(f"{what} must have {math.prod(shape)} entries, not {len(numbers)}")
    return ops.constant(np.array(numbers, np.float32).reshape(shape or -1))


def rows_of(x: Value, dtype: DType = DType.f32) -> Value:
    """A vector is one row."""
    ops.common_dtype([x], NUMBERS, "a row of features")
    ops.check_rank(x, "the input", 1, 2)
    return ops.cast(ops.flatten(x, -1), dtype)


def labels_of(numbers: Sequence[int], texts: Strings | None) -> Tensor:
    has_texts = texts is not None and texts.codes.shape != (0,)
    if bool(numbers) == has_texts:
        raise ModelError("it must have either integers or strings as its labels")
    return texts if texts and has_texts else ops.constant(np.array(numbers, np.int64))


def chosen(table: Tensor, positions: Value) -> Tensor:
    """The caller makes sure that the positions are valid."""
    numbers, positions = numbers_of(table), ops.cast(positions, DType.i64)
    if numbers.dtype == np.int64 and np.array_equal(numbers, range(len(numbers))):
        return like(table, positions)
    return like(table, ops.take(plain(table), positions, 0))


def best(scores: Value) -> Value:
    """The first column in each row with the highest score."""
    count = scores.shape[1]
    if not isinstance(count, int) or not 1 < count <= _FEW_CLASSES:
        return ops.squeeze(ops.position_of(scores, "max", 1), [1])
    highest, position = ops.pick(scores, 1, 0), ops.scalar(0)
    for column in range(1, count):
        is_higher = ops.less(highest, score := ops.pick(scores, 1, column))
        highest = ops.where(is_higher, score, highest)
        position = ops.where(is_higher, column, position)
    return position


def position_in(keys: Array, x: Value) -> Value:
    """Where each element is last found among keys of its dtype, or else their number."""
    if x.dtype.is_float:
        return position_in(numbers_of(_bits(ops.constant(keys))), _bits(x))
    x, absent = ops.cast(x, DType.i64), len(keys)
    keys, from_end = np.unique(keys[::-1].astype(np.int64), return_index=True)
    if not absent:
        return ops.full(x.shape, 0, DType.i64)
    low, high, places = int(keys[0]), int(keys[-1]), absent - 1 - from_end
    if high - low < 4 * absent + 1024:
        table = np.full(high - low + 1, absent)
        table[keys - low] = places
        near = ops.clip(x, low, high)
        found = ops.take(ops.constant(table), ops.sub(near, low), 0)
        return ops.where(ops.equal(near, x), found, absent)
    steps, at = (len(keys) - 1).bit_length(), ops.scalar(0)
    padded = (np.pad(each, (0, 2**steps - len(keys)), "edge") for each in (keys, places))
    sorted_keys, table_of_places = map(ops.constant, padded)
    for step in reversed(range(steps)):
        further = ops.add(at, 2**step)
        at = ops.where(ops.less_equal(ops.take(sorted_keys, further, 0), x), further, at)
    is_found = ops.equal(ops.take(sorted_keys, at, 0), x)
    return ops.where(is_found, ops.take(table_of_places, at, 0), absent)


def _bits(x: Value) -> Value:
    """Equal for equal floats, and for any two NaN."""
    bits = ops.reinterpret(x, DType[f"i{8 * x.dtype.size}"])
    return ops.where(ops.is_nan(x), -1, ops.where(ops.equal(x, 0), 0, bits))


def transformed(scores: Value, transform: str) -> Value:
    """A lone column takes no transform but PROBIT."""
    ops.check_choice("post_transform", transform, TRANSFORMS)
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return ops.elementwise("sigmoid", scores)
    if transform == "SOFTMAX":
        return ops.softmax(scores)
    highest = ops.reduce(scores, "max", [1])
    is_zero = ops.less_equal(ops.absolute(scores), 1e-7)
    powers = ops.where(
        is_zero, ops.mul(scores, ops.exp(ops.neg(highest))), ops.exp(ops.sub(scores, highest))
    )
    return ops.div(powers, ops.reduce(powers, "add", [1]))


def both_classes(score: Value, transform: str, *, is_probability: bool) -> Value:
    """Two columns from the second's score, which is a probability or else a margin."""
    ops.check_choice("post_transform", transform, TRANSFORMS)
    first = ops.sub(1, score) if is_probability and transform != "LOGISTIC" else ops.neg(score)
    pair = ops.where(ops.equal(ops.iota(2), 0), first, score)
    return pair if transform.startswith("SOFTMAX") else transformed(pair, transform)


def _probit(p: Value) -> Value:
    """By Winitzki's formula for the inverse of erf, as in ONNX's reference and ONNX Runtime."""
    a, x = 0.147, ops.sub(ops.mul(p, 2), 1)
    logarithm = ops.log(ops.mul(ops.sub(1, x), ops.add(1, x)))
    middle = ops.add(ops.mul(logarithm, 0.5), 2 / (math.pi * a))
    root = ops.sqrt(ops.sub(ops.square(middle), ops.div(logarithm, a)))
    size = ops.sqrt(ops.mul(ops.sub(root, middle), 2))
    return ops.where(ops.less(x, 0), ops.neg(size), size)
