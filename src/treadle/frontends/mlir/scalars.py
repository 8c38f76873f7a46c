"""MLIR's integers have no sign, and each operation chooses one. Loop IR's have theirs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr, Type
from treadle.loops.outlining import bits

Binary: TypeAlias = Callable[[Expr, Expr], Expr]

TRUE = ir.Const(ir.BOOL, 1)


def signed(value: Expr) -> Expr:
    """With a sign, an i1 that is set is -1."""
    is_bit = value.type.dtype is DType.bool_
    return ex.apply("neg", ex.convert(value, DType.i8)) if is_bit else value


def unsigned(value: Expr) -> Expr:
    return ex.convert(value, DType[f"u{8 * value.type.dtype.size}"])


def wrapped(value: Expr, dtype: DType) -> Expr:
    """An integer's low bits, extended by its own sign if there are too few."""
    if isinstance(value, ir.Const) and value.type == ir.I64 and 0 <= value.value <= dtype.highest:
        return ir.Const(Type(dtype), value.value)
    if dtype is DType.bool_ and value.type.dtype is not DType.bool_:
        value = ex.apply("and", value, 1)
    return ex.convert(value, dtype)


def is_nan(value: Expr) -> Expr:
    return ex.apply("ne", value, value)


def with_sign_of(magnitude: Expr, sign: Expr) -> Expr:
    top = 1 << 8 * sign.type.dtype.size - 1
    parts = ex.apply("and", bits(magnitude), top - 1), ex.apply("and", bits(sign), top)
    return ex.reinterpret(ex.apply("or", *parts), sign.type)


def _integer(view: Callable[[Expr], Expr], operation: str | Binary) -> Binary:
    compute = partial(ex.apply, operation) if isinstance(operation, str) else operation
    return lambda a, b: wrapped(compute(view(a), view(b)), a.type.dtype)


def _ceildiv(a: Expr, b: Expr) -> Expr:
    is_inexact = ex.apply("ne", ex.apply("mod", a, b), 0)
    return ex.add(ex.apply("floordiv", a, b), ex.convert(is_inexact, a.type.dtype))


def _extreme(operation: str, a: Expr, b: Expr) -> Expr:
    """NaN wins, and -0 is less than +0."""
    either = ex.apply("or" if operation == "min" else "and", bits(a), bits(b))
    return ex.select(
        ex.apply("eq", a, b), ex.reinterpret(either, a.type), ex.apply(operation, a, b)
    )


def _extreme_number(operation: str, a: Expr, b: Expr) -> Expr:
    return ex.select(is_nan(a), b, ex.select(is_nan(b), a, ex.apply(operation, a, b)))


#: By their names in arith.
BINARY: dict[str, Binary] = {
    **{f"{x}f": partial(ex.apply, x) for x in ("add", "sub", "mul", "div", "rem")},
    **{f"{x}i": partial(ex.apply, x) for x in ("and", "or", "xor")},
    **{f"{x}i": _integer(signed, x) for x in ("add", "sub", "mul", "shl")},
    **{f"{x}si": _integer(signed, x) for x in ("div", "rem", "floordiv", "min", "max", "shr")},
    **{f"{x}ui": _integer(unsigned, x) for x in ("div", "rem", "min", "max", "shr")},
    "ceildivsi": _integer(signed, _ceildiv),
    "ceildivui": _integer(unsigned, _ceildiv),
    **{f"{x}imumf": partial(_extreme, x) for x in ("min", "max")},
    **{f"{x}numf": partial(_extreme_number, x) for x in ("min", "max")},
}


def combiner(kind: str) -> Binary:
    """Of a reduction in the gpu or the vector dialect, whose `add` serves floats and integers."""
    return BINARY.get(kind) or (
        lambda a, b: BINARY[kind + ("f" if a.type.dtype.is_float else "i")](a, b)
    )
