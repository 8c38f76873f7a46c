"""The elementwise operations of the graph and the loop IR. `meanings` computes each.

Operands have one dtype, apart from the bool condition of `select`. Integers wrap around, and
NaN passes through every floating-point operation. Nothing traps.
"""

from __future__ import annotations

from treadle.frozen import frozen
from treadle.ir.dtypes import DType

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.bool_}
ANY = frozenset(DType)

#: Below this, `exp_flush` is zero.
EXP_FLUSH_LIMIT = -64.0


@frozen
class Operation:
    arity: int
    dtypes: frozenset[DType]
    #: The result is bool, whatever the operands are.
    compares: bool = False
    #: Compiled as a polynomial with an error bound. Its meaning is the function in f64.
    approximate: bool = False


def _function(arity: int = 1) -> Operation:
    return Operation(arity, FLOATS, approximate=True)


OPERATIONS = {
    "add": Operation(2, NUMBERS),
    "sub": Operation(2, NUMBERS),
    "mul": Operation(2, NUMBERS),
    # Integer `div` and `rem` round toward zero, `floordiv` and `mod` down. By zero, all give 0.
    "div": Operation(2, NUMBERS),
    # Of floats these three are C's fmod and Python's // and %, whatever the size of the quotient.
    "rem": Operation(2, NUMBERS),
    "floordiv": Operation(2, NUMBERS),
    "mod": Operation(2, NUMBERS),
    "min": Operation(2, ANY),
    "max": Operation(2, ANY),
    "neg": Operation(1, NUMBERS),
    "abs": Operation(1, NUMBERS),
    # a * b + c, rounded once where the target can.
    "fma": Operation(3, FLOATS),
    "sqrt": Operation(1, FLOATS),
    "floor": Operation(1, FLOATS),
    "ceil": Operation(1, FLOATS),
    "trunc": Operation(1, FLOATS),
    "round": Operation(1, FLOATS),
    "and": Operation(2, BITS),
    "or": Operation(2, BITS),
    "xor": Operation(2, BITS),
    "not": Operation(1, BITS),
    # A count outside the width shifts every bit out.
    "shl": Operation(2, INTEGERS),
    "shr": Operation(2, INTEGERS),
    "eq": Operation(2, ANY, compares=True),
    "ne": Operation(2, ANY, compares=True),
    "lt": Operation(2, ANY, compares=True),
    "le": Operation(2, ANY, compares=True),
    "select": Operation(3, ANY),
    "exp": _function(),
    # exp(x) for x <= 0, without the subnormal results that slow a CPU down: for softmax.
    "exp_flush": _function(),
    "expm1": _function(),
    "log": _function(),
    "log1p": _function(),
    "pow": _function(arity=2),
    "sin": _function(),
    "cos": _function(),
    "tanh": _function(),
    "erf": _function(),
    "sigmoid": _function(),
    "gelu": _function(),
    "gelu_tanh": _function(),
}


def identity(name: str, dtype: DType) -> int | float:
    """Where a reduction by `add`, `mul`, `min` or `max` starts."""
    return {"add": 0, "mul": 1, "min": dtype.highest, "max": dtype.lowest}[name]
