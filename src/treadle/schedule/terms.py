"""The expressions that users write, with the typing rules of TVM.

Sums, products, minima and maxima of axes, sizes and whole numbers are kept as one `IndexTerm`, and
so are their quotients by what is provably positive. That arithmetic is exact, and is narrowed to
its dtype only where it is used as a value. All other arithmetic is typed, and wraps around.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeAlias, dataclass_transform

import numpy as np

from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Type
from treadle.ir.operations import OPERATIONS
from treadle.schedule.refusals import refusal

TermLike: TypeAlias = "Term | int | float | np.generic"

I32 = Type(DType.i32)
INDEX_TYPES = I32, Type(DType.i64)

_EXACT: dict[str, Callable[[Any, Any], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": ix.minimum,
    "max": ix.maximum,
}


def _operators(name: str) -> tuple[Callable[[Any, TermLike], Term], ...]:
    """The method and its reflection."""
    return lambda x, y: binary(name, x, y), lambda x, y: binary(name, y, x)


class Arithmetic:
    """What may be an operand: a term, or a tensor with no axes."""

    #: Makes `np.float32(2) * term` come here, and not become an array of objects.
    __array_ufunc__ = None

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")
    __pow__, __rpow__ = _operators("pow")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")

    def as_term(self) -> Term:
        raise NotImplementedError


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class Node:
    """Each subclass is a frozen dataclass that keeps the `==` and the `repr` that it inherits."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, eq=False, repr=False)


class Term(Node, Arithmetic):
    type: Type
    operands: tuple[Term, ...]

    __hash__ = object.__hash__

    def as_term(self) -> Term:
        return self

    def __eq__(self, other: object) -> Any:
        return binary("eq", self, other) if isinstance(other, _TERM_LIKE) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return binary("ne", self, other) if isinstance(other, _TERM_LIKE) else NotImplemented

    def __neg__(self) -> Term:
        return binary("mul", self, -1) if isinstance(self, IndexTerm) else apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __invert__(self) -> Term:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise refusal(
            f"use {self} as a Python truth value",
            "Its value is not known until the kernel runs.",
            "Use te.if_then_else, te.all, te.any, te.min or te.max.",
        )

    def __repr__(self) -> str:
        return f"{self.label}({', '.join(map(repr, self.operands))})"

    @property
    def label(self) -> object:
        """What tells this node from others of its class, apart from its type and operands."""
        return type(self).__name__.lower()

    @property
    def dtype(self) -> str:
        return type_name(self.type)

    def astype(self, dtype: object) -> Term:
        return cast(self, parse_type(dtype))

    def equal(self, other: TermLike) -> Term:
        return binary("eq", self, other)


_TERM_LIKE = Term, int, float, np.generic


class Literal(Term):
    """A number in every lane. A scalar of int32 or int64 is an `IndexTerm` instead."""

    value: int | float

    @property
    def label(self) -> object:
        return repr(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class IndexTerm(Term):
    index: Index

    def __index__(self) -> int:
        if not isinstance(self.index, int):
            cause = "Its value is not known until the kernel runs."
            raise refusal(f"use {self} as a Python int", cause, "Use a fixed size.")
        return self.index

    value = property(__index__)

    def __repr__(self) -> str:
        return ix.show(self.index)


class Variable(IndexTerm):
    """A size, a stride or a whole-number argument."""

    index: Symbol

    @property
    def name(self) -> str:
        return self.index.name

    @property
    def var(self) -> Variable:
        return self


class Named(Term):
    """A value that is given elsewhere and is not an index: an argument, or a buffer's address."""

    name: str

    @property
    def label(self) -> object:
        return id(self)

    def __repr__(self) -> str:
        return self.name


class Operation(Term):
    """One of `ir.operations`. `select` reads no memory for the operand that it does not choose."""

    name: str

    @property
    def label(self) -> object:
        return self.name

    def __bool__(self) -> bool:
        """Lets Python compare sizes, and look for an axis in a list."""
        if self.name in ("eq", "ne"):
            left, right = self.operands
            if isinstance(left, IndexTerm) and isinstance(right, IndexTerm):
                are_variables = isinstance(left, Variable) and isinstance(right, Variable)
                if are_variables or not axis_symbols(left.index, right.index):
                    return (left.index == right.index) == (self.name == "eq")
        return super().__bool__()

    def __repr__(self) -> str:
        from treadle.ir.text import INFIX  # Compiling a model starts sooner without it.

        if self.name in INFIX:
            return f"({self.operands[0]} {INFIX[self.name]} {self.operands[1]})"
        return super().__repr__()


class Cast(Term):
    """Converts each lane, or repeats a scalar in every lane."""

    def __repr__(self) -> str:
        return f"{self.dtype}({self.operands[0]})"


class Reinterpret(Term):
    """The same bits as another type."""


class AxisSymbol(Symbol):
    """Tells the symbol of an axis from that of a size."""

    __slots__ = ()


def axis_symbols(*indices: Index) -> frozenset[Symbol]:
    return frozenset(each for each in ix.symbols_of(*indices) if isinstance(each, AxisSymbol))


def parse_type(dtype: object) -> Type:
    """From a name such as "float32" or "int8x16", or from NumPy's dtype."""
    is_numpy = isinstance(dtype, type) and issubclass(dtype, np.generic)
    text = np.dtype(dtype).name if is_numpy else str(dtype)  # type: ignore[call-overload]
    name, lanes = re.fullmatch(r"(.*?)(?:x([1-9]\d{0,3}))?", text, re.DOTALL).groups()  # type: ignore[union-attr]
    name = {"float": "float32", "int": "int32", "uint1": "bool"}.get(name, name)
    names = [each.value for each in DType]
    if name not in names:
        remedy = f"Use one of {', '.join(names)}, or a vector such as float32x8."
        raise refusal(f"use the dtype {text!r}", "There is no such dtype.", remedy)
    return Type(DType(name), int(lanes or 1))


def type_name(type_: Type) -> str:
    if type_.scope:
        return "handle"
    return type_.dtype.value + (f"x{type_.lanes}" if type_.lanes > 1 else "")


def index_term(index: Index, type_: Type = I32) -> IndexTerm:
    return IndexTerm(type_, (), index)


def literal(value: int | float, type_: Type) -> Term:
    dtype = type_.dtype
    if dtype.is_float:
        return Literal(type_, (), float(value))
    if not dtype.lowest <= value <= dtype.highest:
        cause = f"It lies outside {dtype.lowest} to {dtype.highest}."
        raise refusal(f"make {value} a constant of {dtype.value}", cause, "Use a wider dtype.")
    return index_term(int(value), type_) if type_ in INDEX_TYPES else Literal(type_, (), int(value))


def as_term(value: object) -> Term:
    if isinstance(value, Arithmetic):
        return value.as_term()
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return literal(value.item(), parse_type(value.dtype))
    if isinstance(value, bool | float):
        return literal(value, Type(DType.bool_ if isinstance(value, bool) else DType.f32))
    if isinstance(value, int):
        return literal(value, INDEX_TYPES[not DType.i32.lowest <= value <= DType.i32.highest])
    raise refusal(
        f"use {value!r} in an expression",
        f"It is a {type(value).__name__}, not a number or an expression.",
        "Give a tensor one index for each of its axes, as in A[i, j].",
    )


def cast(term: Term, to: Type) -> Term:
    if term.type == to:
        return term
    if term.type.scope or term.type.lanes not in (1, to.lanes):
        cause = "A cast keeps the number of lanes, and does not apply to an address."
        raise refusal(f"cast {term.dtype} to {type_name(to)}", cause, "Use tir.reinterpret.")
    if isinstance(term, IndexTerm):
        if to == INDEX_TYPES[1]:
            return index_term(term.index, to)
        if isinstance(term.index, int) and to.dtype.lowest <= term.index <= to.dtype.highest:
            return literal(term.index, to)
    return Cast(to, (term,))


def unify(*values: object) -> list[Term]:
    """The values in their common type: float over integer, wide over narrow, unsigned at a tie."""
    terms = [as_term(value) for value in values]
    dtype = max(
        (term.type.dtype for term in terms),
        key=lambda each: (each.is_float, each is not DType.bool_, each.size, not each.is_signed),
    )
    common = Type(dtype, max(term.type.lanes for term in terms))
    # A Python float is float32, yet keeps all its digits beside a float64.
    return [
        literal(term.value, common)
        if isinstance(term, Literal) and dtype.is_float
        else cast(term, common)
        for term in terms
    ]


def apply(name: str, *values: object) -> Term:
    operands, operation = unify(*values), OPERATIONS[name]
    type_ = operands[0].type
    if type_.dtype not in operation.dtypes:
        cause = f"It is not defined for {type_name(type_)}."
        raise refusal(f"apply {name} to {operands[0]}", cause, "Convert it first, with astype.")
    result = Type(DType.bool_, type_.lanes) if operation.compares else type_
    return Operation(result, tuple(operands), name)


def binary(name: str, first: object, second: object) -> Term:
    left, right = unify(first, second)
    if isinstance(left, IndexTerm) and isinstance(right, IndexTerm) and name in _EXACT:
        is_defined = name not in ("floordiv", "mod") or ix.at_most(1, right.index)
        if is_defined and _magnitude(exact := _EXACT[name](left.index, right.index)) < 1 << 62:
            return index_term(exact, left.type)
    if name == "div" and not left.type.dtype.is_float:
        raise refusal(
            f"divide {left} by {right} with /",
            "Both are integers, so the rounding is ambiguous.",
            "Use // or te.floordiv to round down, te.truncdiv, or convert one to a float.",
        )
    return apply(name, left, right)


def _magnitude(index: Index) -> int:
    """Roughly how large an index gets. Sizes count elements in memory, so their products fit."""
    if isinstance(index, Symbol):
        bounds = index.low, index.high
        return max(abs(bound) if isinstance(bound, int) else 1 << 10 for bound in bounds)
    if isinstance(index, ix.Derived):
        return max(_magnitude(index.left), _magnitude(index.right))
    total = 0
    for atoms, factor in ix.terms_of(index):
        for atom in atoms:
            factor *= max(_magnitude(atom), 1)
        total += abs(factor)
    return total


def walk(terms: Iterable[Term]) -> Iterator[Term]:
    """Every node once, however often it is shared."""
    seen: set[Term] = set()
    waiting = list(terms)[::-1]
    while waiting:
        if (term := waiting.pop()) not in seen:
            seen.add(term)
            waiting += reversed(term.operands)
            yield term


def rewrite(terms: Iterable[Term], rule: Callable[[Term], Term]) -> tuple[Term, ...]:
    """Replaces every node by what `rule` makes of it, operands first."""
    done: dict[Term, Term] = {}

    def visit(term: Term) -> Term:
        if term not in done:
            operands = tuple(map(visit, term.operands))
            done[term] = rule(replace(term, operands=operands) if operands else term)
        return done[term]

    return tuple(map(visit, terms))


def substitute(terms: Iterable[Term], values: Mapping[Symbol, Index | Term]) -> tuple[Term, ...]:
    plain = {
        key: each.index if isinstance(each, IndexTerm) else each for key, each in values.items()
    }
    exact = {key: each for key, each in plain.items() if not isinstance(each, Term)}
    typed = {key: each for key, each in plain.items() if isinstance(each, Term)}

    def spell(index: Index) -> Term:
        """What depends on data is no polynomial, and becomes typed arithmetic."""
        if ix.symbols_of(index).isdisjoint(typed):
            return index_term(ix.substitute(index, exact), INDEX_TYPES[1])
        if isinstance(index, Symbol):
            return cast(typed[index], INDEX_TYPES[1])
        if isinstance(index, ix.Derived):
            return binary(index.kind, spell(index.left), spell(index.right))
        products = (
            reduce(operator.mul, map(spell, atoms), spell(factor))
            for atoms, factor in ix.terms_of(index)
        )
        return reduce(operator.add, products)

    def rule(term: Term) -> Term:
        if not isinstance(term, IndexTerm):
            return term
        value = spell(term.index)
        is_exact = isinstance(value, IndexTerm)
        return replace(value, type=term.type) if is_exact else cast(value, term.type)

    return rewrite(rewrite(terms, _compared_wide) if typed else terms, rule)


def _compared_wide(term: Term) -> Term:
    """A comparison of indices is exact, and must stay so when they come to depend on data."""
    compares = isinstance(term, Operation) and OPERATIONS[term.name].compares
    if compares and all(isinstance(each, IndexTerm) for each in term.operands):
        return replace(term, operands=tuple(cast(each, INDEX_TYPES[1]) for each in term.operands))
    return term


def symbols_in(terms: Iterable[Term]) -> frozenset[Symbol]:
    return ix.symbols_of(*(each.index for each in walk(terms) if isinstance(each, IndexTerm)))
