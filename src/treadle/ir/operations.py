"""The elementwise operations of the graph and the loop IR, and what each one means.

Operands have one dtype, apart from the bool condition of `select`. Integers wrap around, and
NaN passes through every floating-point operation. Nothing traps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.ir.dtypes import Array, DType

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.bool_}
ANY = frozenset(DType)

#: Below this, `exp_flush` is zero.
EXP_FLUSH_LIMIT = -64.0


@dataclass(frozen=True)
class Operation:
    arity: int
    dtypes: frozenset[DType]
    meaning: Callable[..., Any]
    #: The result is bool, whatever the operands are.
    compares: bool = False
    #: Compiled as a polynomial with an error bound. Its meaning is the function in f64.
    approximate: bool = False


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


def _function(meaning: Callable[..., Any], arity: int = 1) -> Operation:
    return Operation(arity, FLOATS, meaning, approximate=True)


OPERATIONS = {
    "add": Operation(2, NUMBERS, np.add),
    "sub": Operation(2, NUMBERS, np.subtract),
    "mul": Operation(2, NUMBERS, np.multiply),
    # Integer `div` and `rem` round toward zero, `floordiv` and `mod` down. By zero, all give 0.
    "div": Operation(2, NUMBERS, _div),
    # Of floats these three are C's fmod and Python's // and %, whatever the size of the quotient.
    "rem": Operation(2, NUMBERS, np.fmod),
    "floordiv": Operation(2, NUMBERS, np.floor_divide),
    "mod": Operation(2, NUMBERS, np.mod),
    "min": Operation(2, ANY, np.minimum),
    "max": Operation(2, ANY, np.maximum),
    "neg": Operation(1, NUMBERS, np.negative),
    "abs": Operation(1, NUMBERS, np.abs),
    # a * b + c, rounded once where the target can.
    "fma": Operation(3, FLOATS, _fma),
    "sqrt": Operation(1, FLOATS, np.sqrt),
    "floor": Operation(1, FLOATS, np.floor),
    "ceil": Operation(1, FLOATS, np.ceil),
    "trunc": Operation(1, FLOATS, np.trunc),
    "round": Operation(1, FLOATS, np.rint),
    "and": Operation(2, BITS, np.bitwise_and),
    "or": Operation(2, BITS, np.bitwise_or),
    "xor": Operation(2, BITS, np.bitwise_xor),
    "not": Operation(1, BITS, np.invert),
    # A count outside the width shifts every bit out.
    "shl": Operation(2, INTEGERS, np.left_shift),
    "shr": Operation(2, INTEGERS, np.right_shift),
    "eq": Operation(2, ANY, np.equal, compares=True),
    "ne": Operation(2, ANY, np.not_equal, compares=True),
    "lt": Operation(2, ANY, np.less, compares=True),
    "le": Operation(2, ANY, np.less_equal, compares=True),
    "select": Operation(3, ANY, np.where),
    "exp": _function(np.exp),
    # exp(x) for x <= 0, without the subnormal results that slow a CPU down: for softmax.
    "exp_flush": _function(lambda x: np.where(x < EXP_FLUSH_LIMIT, 0, np.exp(x))),
    "expm1": _function(np.expm1),
    "log": _function(np.log),
    "log1p": _function(np.log1p),
    "pow": _function(np.power, arity=2),
    "sin": _function(np.sin),
    "cos": _function(np.cos),
    "tanh": _function(np.tanh),
    "erf": _function(_erf),
    "sigmoid": _function(_sigmoid),
    "gelu": _function(lambda x: 0.5 * x * _erfc(np.asarray(-x / math.sqrt(2)))),
    "gelu_tanh": _function(_gelu_tanh),
}


def apply(name: str, *operands: Array) -> Array:
    """Computes an operation with NumPy."""
    operation = OPERATIONS[name]
    dtype = np.bool_ if operation.compares else operands[-1].dtype
    with np.errstate(all="ignore"):
        if operation.approximate:
            operands = tuple(operand.astype(np.float64) for operand in operands)
        return np.asarray(operation.meaning(*operands)).astype(dtype, copy=False)


def cast(array: Array, dtype: DType) -> Array:
    """Converts as C does, except that a float saturates an integer, and NaN becomes 0."""
    with np.errstate(all="ignore"):
        if DType.of(array).is_float and dtype.is_integer:
            wide = np.nan_to_num(array.astype(np.float64)).astype(np.longdouble)
            array = np.clip(wide, np.longdouble(dtype.lowest), np.longdouble(dtype.highest))
        return np.asarray(array).astype(dtype.numpy, copy=False)


def identity(name: str, dtype: DType) -> int | float:
    """Where a reduction by `add`, `mul`, `min` or `max` starts."""
    return {"add": 0, "mul": 1, "min": dtype.highest, "max": dtype.lowest}[name]
