"""Python's operators on expressions, so that numerical code reads as its formulas do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Const, Expr, Type
from treadle.targets.target import MathMode, Target

Operand: TypeAlias = "Number | float"

_UNSIGNED = {2: DType.u16, 4: DType.u32, 8: DType.u64}


class Number:
    """An expression under construction. A plain number beside it takes its type."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.dtype = expr.type.dtype
        self.lanes = expr.type.lanes

    def apply(self, operation: str, *others: Operand) -> Number:
        return Number(ex.apply(operation, self.expr, *map(_unwrap, others)))

    def like(self, number: float) -> Number:
        return Number(Const(self.expr.type, number))

    def __add__(self, other: Operand) -> Number:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Number:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Number:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Number:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Number:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Number:
        return self.like(other) / self

    def __neg__(self) -> Number:
        return self.apply("neg")

    def __abs__(self) -> Number:
        return self.apply("abs")

    def __and__(self, other: Operand) -> Number:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Number:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Number:
        return self.apply("xor", other)

    def __invert__(self) -> Number:
        return self.apply("not")

    def __lshift__(self, count: int) -> Number:
        return self.apply("shl", count)

    def __rshift__(self, count: int) -> Number:
        return self.apply("shr", count)

    def __lt__(self, other: Operand) -> Number:
        return self.apply("lt", other)

    def __gt__(self, other: float) -> Number:
        return self.like(other) < self

    def equals(self, other: Operand) -> Number:
        return self.apply("eq", other)

    def is_nan(self) -> Number:
        return self.apply("ne", self)

    def fma(self, factor: Operand, addend: Operand) -> Number:
        """Not every target fuses this, so nothing may depend on its rounding once."""
        return self.apply("fma", factor, addend)

    def at_most(self, limit: float) -> Number:
        return self.apply("min", limit)

    def at_least(self, limit: float) -> Number:
        return self.apply("max", limit)

    def to(self, dtype: DType) -> Number:
        return Number(ex.convert(self.expr, dtype))

    def only(self, lanes: tuple[int, ...]) -> Number:
        return Number(ex.shuffle(self.expr, self.expr, lanes))

    def bits(self) -> Number:
        return Number(ex.reinterpret(self.expr, Type(_UNSIGNED[self.dtype.size], self.lanes)))

    def as_float(self) -> Number:
        dtype = DType.f32 if self.dtype.size == 4 else DType.f64
        return Number(ex.reinterpret(self.expr, Type(dtype, self.lanes)))

    @property
    def fraction_bits(self) -> int:
        return 23 if self.dtype.size == 4 else 52

    @property
    def exponent_bias(self) -> int:
        return 127 if self.dtype.size == 4 else 1023

    def leading(self, count: int) -> Number:
        """Only the first `count` significant bits. Products of such short numbers are exact."""
        kept = (1 << 8 * self.dtype.size) - (1 << self.fraction_bits + 1 - count)
        return (self.bits() & kept).as_float()

    def times_sign_of(self, other: Number) -> Number:
        return (self.bits() ^ other.bits() & 1 << 8 * self.dtype.size - 1).as_float()

    def polynomial(self, coefficients: Sequence[float]) -> Number:
        """By Horner's rule. The coefficients start at the lowest power."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total


def where(condition: Number, then: Operand, otherwise: Operand) -> Number:
    return condition.apply("select", then, otherwise)


def _unwrap(operand: Operand) -> Expr | float:
    return operand.expr if isinstance(operand, Number) else operand


@frozen
class Context:
    """What decides between the ways to compute a function."""

    target: Target
    math: MathMode

    def choose(self, table: Mapping[str, Sequence[float]], x: Number) -> Sequence[float]:
        """The polynomial that is accurate enough for `x`."""
        if x.dtype is DType.f32 and self.math == "fast" and "fast" in table:
            return table["fast"]
        return table[str(x.dtype)]

    def must_be_tight(self, x: Number) -> bool:
        return x.dtype is DType.f64 or self.math == "strict"

    def fills_avx512(self, x: Number) -> bool:
        return (
            x.dtype is DType.f32 and x.lanes in (16, 32, 64) and "avx512dq" in self.target.features
        )
