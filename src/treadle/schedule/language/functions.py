"""The functions of the kernel language, under their names in TVM."""

from __future__ import annotations

import builtins
import math
import operator
from dataclasses import field
from functools import partial, reduce

import ml_dtypes

from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol, at_most
from treadle.ir.nodes import BOOL, Function, Type
from treadle.schedule.refusals import caller, refusal
from treadle.schedule.terms import (
    I32,
    INDEX_TYPES,
    IndexTerm,
    Named,
    Operation,
    Reinterpret,
    Term,
    TermLike,
    Variable,
    apply,
    as_term,
    binary,
    cast,
    literal,
    parse_type,
    unify,
)


class Call(Term):
    """Of a C function, of an LLVM intrinsic, or of a function in loop IR."""

    callee: str | Function
    has_result: bool = True
    source: str = field(default_factory=caller)

    @property
    def label(self) -> str:
        return self.callee if isinstance(self.callee, str) else self.callee.name


class Shuffled(Term):
    """The chosen lanes of its operands, laid end to end."""

    lanes: tuple[int, ...]


def var(name: str = "tindex", dtype: object = "int32") -> Term:
    """A size, a stride or a scalar argument."""
    type_ = parse_type(dtype)
    if type_ in INDEX_TYPES:
        return Variable(type_, (), Symbol(name, low=None))
    return Named(type_, (), name)


def size_var(name: str = "size", dtype: object = "int32") -> Term:
    """A variable that is never negative."""
    if parse_type(dtype) not in INDEX_TYPES:
        raise refusal(f"make the size {name}", f"Its dtype is {dtype}.", "Use int32 or int64.")
    return Variable(parse_type(dtype), (), Symbol(name))


def const(value: TermLike, dtype: object = None) -> Term:
    """A constant of that dtype. One such as "float32x8" gives a vector."""
    if dtype is None:
        return as_term(value)
    if isinstance(value, int | float):
        return literal(value, parse_type(dtype))
    return as_term(value).astype(dtype)


def immediate(dtype: object, value: TermLike) -> Term:
    """`IntImm`, `FloatImm` and `Cast`, which take the dtype first."""
    return const(value, dtype)


def _largest_float(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def min_value(dtype: object) -> Term:
    """The least finite value."""
    element = parse_type(dtype).dtype
    return const(-_largest_float(element) if element.is_float else element.lowest, dtype)


def max_value(dtype: object) -> Term:
    """The greatest finite value."""
    element = parse_type(dtype).dtype
    return const(_largest_float(element) if element.is_float else element.highest, dtype)


def infinity(dtype: object) -> Term:
    """Positive infinity in a floating-point dtype."""
    return const(math.inf, dtype)


def as_condition(value: object) -> Term:
    term = as_term(value)
    if term.type.dtype is not DType.bool_:
        raise refusal(f"use {term} as a condition", f"It is {term.dtype}.", "Compare it with 0.")
    return term


def if_then_else(cond: TermLike, t: TermLike, f: TermLike) -> Term:
    """Only the chosen operand reads memory."""
    condition, (then, otherwise) = as_condition(cond), unify(t, f)
    if condition.type.lanes > 1:
        wide = Type(unify(condition, then)[1].type.dtype, condition.type.lanes)
        then, otherwise = cast(then, wide), cast(otherwise, wide)
    return Operation(then.type, (condition, then, otherwise), "select")


def all(*conditions: TermLike) -> Term:
    """True where every condition is."""
    return reduce(operator.and_, map(as_condition, conditions or [True]))


def any(*conditions: TermLike) -> Term:
    """True where some condition is."""
    return reduce(operator.or_, map(as_condition, conditions or [False]))


floordiv, floormod = partial(binary, "floordiv"), partial(binary, "mod")
div, truncdiv, truncmod = partial(apply, "div"), partial(apply, "div"), partial(apply, "rem")


def ceildiv(a: TermLike, b: TermLike) -> Term:
    """The quotient, rounded up."""
    a, b = unify(a, b)
    is_exact = isinstance(a, IndexTerm) and isinstance(b, IndexTerm) and at_most(1, b.index)
    if a.type.dtype.is_float or (is_exact and a.type == I32):
        return -floordiv(-a, b)
    # The lowest integer has no negative, nor has an unsigned one.
    return floordiv(a, b) + cast(floormod(a, b) != 0, a.type)


def reinterpret(dtype: object, value: TermLike) -> Term:
    """The same bits, read as another dtype of the same size."""
    to, term = parse_type(dtype), as_term(value)
    sizes = [8 if each.scope else each.dtype.size * each.lanes for each in (term.type, to)]
    if sizes[0] != sizes[1]:
        cause = f"They have {sizes[0]} and {sizes[1]} bytes."
        raise refusal(f"reinterpret {term.dtype} as {dtype}", cause, "Use a dtype of equal size.")
    return Reinterpret(to, (term,))


def broadcast(value: TermLike, lanes: int) -> Term:
    """A vector that has the value in every lane."""
    term = as_term(value)
    return cast(term, Type(term.type.dtype, operator.index(lanes)))


def shuffle(vectors: list[Term], indices: list[int]) -> Term:
    """A vector of these lanes of one or two vectors, numbered through both."""
    operands, lanes = tuple(unify(*vectors)), tuple(map(operator.index, indices))
    count = operands[0].type.lanes * len(operands)
    if len(operands) > 2 or not lanes or not builtins.all(0 <= lane < count for lane in lanes):
        remedy = "Give one or two vectors, and numbers of their lanes."
        raise refusal("shuffle vectors", f"The lanes are {list(lanes)}, of {count}.", remedy)
    return Shuffled(Type(operands[0].type.dtype, len(lanes)), operands, lanes)


def call_extern(dtype: object, func_name: str, *args: TermLike) -> Term:
    """Calls a function of the C library, or one that `import_llvm` brings. "" is no result."""
    if not isinstance(func_name, str) or not func_name or "\0" in func_name:
        remedy = 'Give the dtype and then the name, as in call_extern("int32", "f", x).'
        raise refusal(f"call {func_name!r}", "That is not the name of a function.", remedy)
    has_result = dtype not in ("", "void", "handle")
    returns = parse_type(dtype) if has_result else BOOL
    return Call(returns, tuple(map(as_term, args)), func_name, has_result)


def call_llvm_intrin(dtype: object, name: str, *args: TermLike) -> Term:
    """As in TVM, the intrinsic's arguments follow a count, which is not passed on."""
    if not str(name).startswith("llvm.") or not args or as_term(args[0]).operands:
        remedy = 'Write call_llvm_pure_intrin("int32", "llvm.ctpop", tir.const(1, "uint32"), x).'
        cause = "It needs the name of an LLVM intrinsic, a count, and then the arguments."
        raise refusal(f"call {name!r}", cause, remedy)
    return call_extern(dtype, name, *args[1:])
