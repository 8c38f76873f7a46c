"""Treadle's math functions, as branch-free expressions of f32 or f64 with any number of lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.codegen.math import exponential, gaussian, logarithm, remainder, trigonometric
from treadle.codegen.math.number import Context, Number
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr
from treadle.targets.target import MathMode, Target

_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "cos": trigonometric.cos,
    "erf": gaussian.erf,
    "exp": exponential.exp,
    "exp_flush": exponential.exp_flush,
    "expm1": exponential.expm1,
    "floordiv": remainder.floored_quotient,
    "gelu": gaussian.gelu,
    "gelu_tanh": gaussian.gelu_tanh,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "mod": remainder.floored,
    "pow": logarithm.power,
    "rem": remainder.truncated,
    "sigmoid": exponential.sigmoid,
    "sin": trigonometric.sin,
    "tanh": exponential.tanh,
}


def is_math_function(operation: str, dtype: DType) -> bool:
    return dtype.is_float and operation in _FUNCTIONS


def expand(operation: str, operands: Sequence[Expr], target: Target, math: MathMode) -> Expr:
    """A math function in terms of operations that are instructions."""
    return _FUNCTIONS[operation](Context(target, math), *map(Number, operands)).expr
