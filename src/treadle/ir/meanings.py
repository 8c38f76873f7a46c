"""What each elementwise operation and conversion gives, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import EXP_FLUSH_LIMIT, OPERATIONS


def _div(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _fma(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.longdouble) * b + c


def _erfc(x: Array) -> Array:
    return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64).reshape(x.shape)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64).reshape(x.shape)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Any:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _div,
    "rem": np.fmod,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "fma": _fma,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "exp": np.exp,
    "exp_flush": lambda x: np.where(x < EXP_FLUSH_LIMIT, 0, np.exp(x)),
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "gelu": lambda x: 0.5 * x * _erfc(np.asarray(-x / math.sqrt(2))),
    "gelu_tanh": _gelu_tanh,
}


def apply(name: str, *operands: Array) -> Array:
    """Computes an operation with NumPy."""
    operation = OPERATIONS[name]
    dtype = np.bool_ if operation.compares else operands[-1].dtype
    with np.errstate(all="ignore"):
        if operation.approximate:
            operands = tuple(operand.astype(np.float64) for operand in operands)
        return np.asarray(MEANINGS[name](*operands)).astype(dtype, copy=False)


def cast(array: Array, dtype: DType) -> Array:
    """Converts as C does, except that a float saturates an integer, and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if DType.of(array).is_float and dtype.is_integer:
            wide = np.nan_to_num(array.astype(np.float64)).astype(np.longdouble)
            array = np.clip(wide, np.longdouble(dtype.lowest), np.longdouble(dtype.highest))
        return np.asarray(array).astype(dtype.numpy, copy=False)
