"""Index arithmetic: sizes, strides and offsets as integer polynomials in a normal form.

An `Index` is an `int`, or a polynomial over atoms: symbols, quotients, minima and maxima. Equal
normal forms compare equal, so `==` means "provably equal" and `!=` means "not known to be".
A remainder is `a - a // b * b`, so splitting an index and joining it again cancels by itself.

Division rounds down and takes its divisor to be positive. Dividing by zero does not trap, and
gives an unspecified value: it happens only in the arithmetic of tensors that are empty.

Generated code computes an index in 64 bits. Sums and products may wrap on the way, which changes
no result that fits, but the operands of a quotient, minimum or maximum must fit themselves. No
rewrite here makes an operand that could overflow where the one that it was given does not.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal, TypeAlias

from treadle.ir import intervals, proofs, samples
from treadle.ir.intervals import INT64, Range
from treadle.ir.samples import Samples

Index: TypeAlias = "int | IndexExpr"
Shape: TypeAlias = "tuple[Index, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Kind: TypeAlias = Literal["floordiv", "min", "max"]

#: Of a tensor, a memref or a matrix. No machine has the memory for more.
MOST_ELEMENTS = 1 << 48
#: A symbol with a lower bound alone counts something in memory, and is taken to be at most this.
MOST_SIZE = 2 * MOST_ELEMENTS

_NONE: frozenset[Symbol] = frozenset()
_MINUS: Terms = (((), -1),)
_serials = itertools.count()
_atom_key, _atom_range = attrgetter("key"), attrgetter("range")


class IndexExpr:
    """An index that is not a plain number."""

    __slots__ = ("__weakref__", "symbols", "terms")
    terms: Terms
    symbols: frozenset[Symbol]

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, int):
            return total((self, other))
        if not other:
            return self
        # The commonest sum by far. It needs no sorting, as the constant term comes first.
        terms, constant = self.terms, other
        if not terms[0][0]:
            terms, constant = terms[1:], terms[0][1] + other
        return _from_sorted((((), constant), *terms) if constant else terms, self.symbols)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            terms = tuple([(atoms, factor * other) for atoms, factor in self.terms])
            return _from_sorted(terms, self.symbols)
        return _from_terms(proofs.plus_product((), self.terms, other.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        if not isinstance(other, IndexExpr):
            return self + -other
        return _from_terms(proofs.plus_product(self.terms, other.terms, _MINUS))

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return self - self // other * other

    def __rmod__(self, other: Index) -> Index:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self} is not known while compiling")

    def __repr__(self) -> str:
        return show(self)


class Atom(IndexExpr):
    """A factor of a term. Equal atoms are the same object."""

    __slots__ = ("cost", "is_nonnegative", "key", "range", "samples")
    is_nonnegative: bool
    #: How many symbols and operations it has, when it is written out.
    cost: int
    range: Range
    samples: Samples
    #: Orders atoms, so that an atom comes after everything that it or its bounds mention.
    key: tuple[Any, ...]


class Symbol(Atom):
    """A named 64-bit integer, with inclusive bounds where they are known."""

    __slots__ = ("definition", "high", "low", "name", "names")
    kind = "symbol"

    def __init__(self, name: str, low: Index | None = 0, high: Index | None = None) -> None:
        self.name, self.key, self.cost = name, (next(_serials), 0), 1
        self.terms = (((self,), 1),)
        self.symbols = frozenset((self,))
        #: For `sizes`: what a name stands for, and the names whose newest symbol this is.
        self.definition: IndexExpr | None = None
        self.names: dict[Index, Symbol] = {}
        self.bound(low, high)

    def bound(self, low: Index | None, high: Index | None) -> None:
        self.low, self.high = low, high
        self.is_nonnegative = low is not None and is_nonnegative(low)
        least = INT64[0] if low is None else range_of(low)[0]
        most = INT64[1] if low is None else max(least, 0) + MOST_SIZE
        self.range = intervals.common((least, most if high is None else range_of(high)[1]), INT64)
        last = None if high is None else terms_of(high)
        self.samples = samples.of_symbol(self.name, terms_of(0 if low is None else low), last)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.low, self.high)


class Derived(Atom):
    """A quotient, minimum or maximum that does not simplify."""

    __slots__ = ("kind", "left", "right")
    kind: Kind
    left: Index
    right: Index

    def __reduce__(self) -> tuple[Any, ...]:
        return _derived, (self.kind, self.left, self.right)


class Sum(IndexExpr):
    """A polynomial that is more than one bare atom."""

    __slots__ = ("_hash",)

    def __init__(self, terms: Terms, symbols: frozenset[Symbol] | None = None) -> None:
        self.terms = terms
        self.symbols = symbols or _NONE.union(*[a.symbols for atoms, _ in terms for a in atoms])
        self._hash = hash(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_unsorted, (self.terms,)


def terms_of(index: Index) -> Terms:
    """The (atoms, factor) pairs that add up to `index`. The constant term has no atoms."""
    if isinstance(index, IndexExpr):
        return index.terms
    return (((), index),) if index else ()


def symbols_of(*indices: Index) -> frozenset[Symbol]:
    return frozenset().union(*[index.symbols for index in indices if isinstance(index, IndexExpr)])


def cost_of(index: Index) -> int:
    return sum([atom.cost for atoms, _ in terms_of(index) for atom in atoms])


def range_of(index: Index) -> Range:
    return intervals.of_polynomial(terms_of(index), _atom_range)


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for index in indices:
        for atoms, factor in terms_of(index):
            terms[atoms] = terms.get(atoms, 0) + factor
    return _from_terms(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def ceildiv(dividend: Index, divisor: Index) -> Index:
    if may_be_extreme(dividend) or may_be_extreme(divisor):
        return dividend // divisor + minimum(dividend % divisor, 1)
    return (dividend + divisor - 1) // divisor


def round_up(index: Index, multiple: int) -> Index:
    return ceildiv(index, multiple) * multiple


def minimum(left: Index, right: Index) -> Index:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else _extreme("min", left, right)


def maximum(left: Index, right: Index) -> Index:
    if at_most(right, left):
        return left
    return right if at_most(left, right) else _extreme("max", left, right)


def ravel(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of `indices` in `shape`."""
    flat: Index = 0
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def unravel(flat: Index, shape: Sequence[Index]) -> Shape:
    """The inverse of `ravel`, for a position inside the shape."""
    indices: list[Index] = []
    for size in reversed(shape[1:]):
        rest = flat // size
        indices.append(flat - rest * size)
        flat = rest
    return (flat if shape[0] != 1 else 0, *reversed(indices)) if shape else ()


def substitute(index: Index, values: Mapping[Symbol, Index]) -> Index:
    if isinstance(index, int) or index.symbols.isdisjoint(values):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Derived):
        left, right = substitute(index.left, values), substitute(index.right, values)
        return {"floordiv": _floordiv, "min": minimum, "max": maximum}[index.kind](left, right)
    return total(
        product(substitute(atom, values) for atom in atoms) * factor
        for atoms, factor in index.terms
    )


def evaluate(index: Index, values: Mapping[Symbol, int]) -> int:
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Derived):
        left, right = evaluate(index.left, values), evaluate(index.right, values)
        return samples.apply(index.kind, left, right)
    return sum(n * math.prod([evaluate(a, values) for a in atoms]) for atoms, n in index.terms)


def stride_of(index: Index, symbol: Symbol) -> Index | None:
    """How far `index` moves when `symbol` grows by one, or None if that is not uniform."""
    if isinstance(index, int) or symbol not in index.symbols:
        return 0
    stride, rest = slope_and_rest(index, symbol)
    return None if symbol in symbols_of(stride, rest) else stride


def at_most(left: Index, right: Index) -> bool:
    """Whether `left <= right` can be proved."""
    if isinstance(left, int) and isinstance(right, int):
        return left <= right
    return proofs.is_nonnegative(proofs.plus_product(terms_of(right), terms_of(left), _MINUS), {})


def is_nonnegative(index: Index, floors: Mapping[Atom, int] | None = None) -> bool:
    """Whether `index >= 0` can be proved, given that some atoms are at least their `floors`."""
    if isinstance(index, int):
        return index >= 0
    return proofs.is_nonnegative(dict(index.terms), floors or {})


def show(index: Index, names: Mapping[Symbol, str] | None = None) -> str:
    """`index` as a Python expression."""
    if isinstance(index, int):
        return str(index)
    if isinstance(index, Symbol):
        return names[index] if names else index.name
    if isinstance(index, Derived):
        left, right = show(index.left, names), show(index.right, names)
        if index.kind != "floordiv":
            return f"{index.kind}({left}, {right})"
        left = f"({left})" if isinstance(index.left, Sum) else left
        return f"({left} // ({right}))" if isinstance(index.right, Sum) else f"({left} // {right})"
    text = ""
    for atoms, factor in sorted(index.terms, key=lambda term: not term[0]):
        factors = [show(atom, names) for atom in atoms]
        if abs(factor) != 1 or not atoms:
            factors.append(str(abs(factor)))
        text += (" - " if factor < 0 else " + ") + " * ".join(factors)
    return text[3:] if text[1] == "+" else "-" + text[3:]


def _term_key(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    atoms, factor = term
    return len(atoms), [*map(_atom_key, atoms)], factor


def _from_sorted(terms: Terms, symbols: frozenset[Symbol] | None = None) -> Index:
    """With their `symbols`, if those are known."""
    if len(terms) == 1:
        atoms, factor = terms[0]
        if not atoms:
            return factor
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    return Sum(terms, symbols) if terms else 0


def _from_terms(terms: Mapping[Monomial, int]) -> Index:
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=_term_key)
    return _from_sorted(tuple(kept))


def _from_unsorted(terms: Terms) -> Index:
    return _from_terms({tuple(sorted(atoms, key=_atom_key)): factor for atoms, factor in terms})


_interned: weakref.WeakValueDictionary[tuple[Kind, Index, Index], Derived]
_interned = weakref.WeakValueDictionary()


def _derived(kind: Kind, left: Index, right: Index) -> Derived:
    keys = [[_term_key(term) for term in terms_of(side)] for side in (left, right)]
    if kind != "floordiv" and keys[0] < keys[1]:
        left, right, keys = right, left, keys[::-1]
    atom = _interned.get((kind, left, right))
    if atom is None:
        atom = Derived()
        atom.kind, atom.left, atom.right = kind, left, right
        atom.terms, atom.symbols = (((atom,), 1),), symbols_of(left, right)
        inner = [a.key for side in (left, right) for atoms, _ in terms_of(side) for a in atoms]
        serial, nesting = max(inner)[:2]
        atom.key = (serial, nesting + 1, kind, keys)
        signs = is_nonnegative(left), kind == "floordiv" or is_nonnegative(right)
        atom.is_nonnegative = any(signs) if kind == "max" else all(signs)
        atom.cost = 1 + cost_of(left) + cost_of(right)
        ranges = (intervals.common(range_of(side), INT64) for side in (left, right))
        low, high = intervals.of_operation(kind, *ranges)
        atom.range = max(low, 0) if atom.is_nonnegative else low, high
        atom.samples = samples.of_operation(kind, terms_of(left), terms_of(right))
        atom = _interned.setdefault((kind, left, right), atom)
    return atom


def _extreme(kind: Kind, left: Index, right: Index) -> Index:
    """A chain of clamps is one clamp: `max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`."""
    limit, other = (left, right) if isinstance(left, int) else (right, left)
    atoms, factor = terms_of(other)[-1]
    inner, shift = atoms[0], other - atoms[0]
    is_shifted = isinstance(limit, int) and isinstance(shift, int) and factor == 1
    if is_shifted and isinstance(inner, Derived) and inner.kind == kind:
        choose, moved = minimum if kind == "min" else maximum, inner.left + shift
        if isinstance(inner.right, int) and _fits(moved, inner.right + shift):
            return choose(moved, choose(inner.right + shift, limit))
    return _derived(kind, left, right)


def _fits(*indices: Index) -> bool:
    return all(intervals.holds(INT64, range_of(index)) for index in indices)


def may_be_extreme(index: Index) -> bool:
    """Whether it has a number, or a symbol, that is nothing like a size."""
    numbers = [factor for _, factor in terms_of(index)]
    for atom in (atom for atoms, _ in terms_of(index) for atom in atoms):
        if not isinstance(atom, Derived) or may_be_extreme(atom.left) or may_be_extreme(atom.right):
            numbers += atom.range
    return any(abs(number) > 1 << 61 for number in numbers)


def _stays_in_range(part: Index, whole: Index) -> bool:
    """Whether some of an index's terms, with a small constant, fit if the index does."""
    if _fits(part):
        return True
    varying = [(atoms, factor) for atoms, factor in terms_of(whole) if atoms]
    is_rising = all(n > 0 and all(a.is_nonnegative for a in atoms) for atoms, n in varying)
    is_all = len(varying) == sum(1 for atoms, _ in terms_of(part) if atoms)
    return (is_rising or is_all) and not may_be_extreme(whole) and not may_be_extreme(part)


def slope_and_rest(index: Index, atom: Atom) -> tuple[Index, Index]:
    """`slope` and `rest` such that `index == slope * atom + rest`."""
    slope, rest = proofs.slope_and_rest(terms_of(index), atom)
    return _from_terms(slope), _from_sorted(tuple(rest.items()))


def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` such that `dividend == whole * divisor + rest`."""
    quotient = _from_terms(proofs.whole_part(terms_of(dividend), *terms_of(divisor)[-1]))
    return quotient, dividend - quotient * divisor


def _is_below(index: Index, limit: Index) -> bool:
    return index == 0 or (at_most(index + 1, limit) and is_nonnegative(index))


def _is_modest(divisor: Index) -> bool:
    """Whether it fits. A product of sizes does, as it counts the elements of some tensor."""
    is_small = all(abs(factor) <= MOST_SIZE for _, factor in terms_of(divisor))
    return _fits(divisor) or (is_small and not may_be_extreme(divisor))


def _floordiv(dividend: Index, divisor: Index) -> Index:
    if divisor in (0, 1):
        return dividend * divisor
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if _is_below(dividend, divisor):
        return 0
    whole, rest = _divide(dividend, divisor)
    if _is_below(rest, divisor):
        return whole
    if not isinstance(divisor, int) or (whole != 0 and not _stays_in_range(rest, dividend)):
        return _derived("floordiv", dividend, divisor)
    # (16 * vector + lane) // 64 is vector // 4, which keeps a vector's lanes side by side.
    for unit in sorted({math.gcd(factor, divisor) for _, factor in terms_of(rest)}, reverse=True):
        if unit > 1:
            coarse, fine = _divide(rest, unit)
            if _is_below(fine, unit):
                return whole + coarse // (divisor // unit)
    if isinstance(rest, Derived) and rest.kind == "floordiv" and _is_modest(rest.right * divisor):
        return whole + rest.left // (rest.right * divisor)
    return whole + _derived("floordiv", rest, divisor)
