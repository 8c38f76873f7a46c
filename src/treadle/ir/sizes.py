"""Names for derived sizes, which keep a size's expression small however deep the model is.

A `Named` size is a symbol to whatever reads it, a kernel's parameter for instance, and the host
computes it once. Equal expressions get the same name, so they still compare equal. Nothing here
recurses from one name to the next.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from treadle.ir import index as ix
from treadle.ir import intervals, samples
from treadle.ir.index import Derived, Index, IndexExpr, Shape, Symbol

#: A quotient, minimum or maximum that costs more than this gets a name.
MOST_ATOM_COST = 3
#: So does a whole size that costs more than this, or has a larger coefficient.
MOST_COST = 24
MOST_COEFFICIENT = 1 << 32
#: The terms that a shape's number of elements may have, when it is multiplied out.
_MOST_SHAPE_TERMS = 256
#: A size is shown as a formula over the inputs' dimensions if that costs no more than this.
_MOST_SHOWN_COST = 64
#: A name keeps outside it those of its factors that divide this, and so a small coefficient.
_KEPT_FACTORS = 2**10 * 3**3 * 5**2 * 7

_by_age = attrgetter("key")


class Named(Symbol):
    """A symbol that stands for its `definition`, and has that one's range as its bounds."""

    __slots__ = ("full_cost", "roots")
    definition: IndexExpr

    def __init__(self, definition: IndexExpr) -> None:
        low, high = intervals.common(ix.range_of(definition), intervals.INT64)
        if low < 0 and ix.is_nonnegative(definition):
            low = 0
        digest = hashlib.blake2b(ix.show(definition).encode(), digest_size=6).hexdigest()
        super().__init__(f"size_{digest}", low, high)
        self.definition, self.samples = definition, samples.of_polynomial(definition.terms)
        self.roots, self.full_cost = roots_of(definition), _full_cost(definition)


def bounded(size: Index) -> Index:
    """The same size, with a name for whatever is costly in it. What divides it still shows."""
    if isinstance(size, int | Symbol):
        return size
    if any(atom.cost > MOST_ATOM_COST for atoms, _ in size.terms for atom in atoms):
        size = ix.total(ix.product(map(_bounded_atom, atoms)) * n for atoms, n in size.terms)
    if ix.cost_of(size) <= MOST_COST and _has_small_coefficients(size):
        return size
    return _as_one_atom(size)


def bounded_shape(sizes: Iterable[Index]) -> Shape:
    shape = tuple([bounded(size) for size in sizes])
    if math.prod([len(ix.terms_of(size)) for size in shape]) <= _MOST_SHAPE_TERMS:
        return shape
    return tuple(named(size) if len(ix.terms_of(size)) > 1 else size for size in shape)


def named(size: Index) -> Index:
    """The newest symbol keeps the names, so they last as long as anything could ask for them."""
    if isinstance(size, int | Symbol):
        return size
    names = max(size.symbols, key=_by_age).names
    if size not in names:
        names[size] = Named(size)
    return names[size]


def roots_of(*indices: Index) -> frozenset[Symbol]:
    """The symbols behind these that are not names: dimensions, and what is read from data."""
    roots: frozenset[Symbol] = frozenset()
    for symbol in ix.symbols_of(*indices):
        more = symbol.roots if isinstance(symbol, Named) else symbol.symbols
        roots = more if roots <= more else roots | more
    return roots


def names_in(*indices: Index, skip: Callable[[Named], bool] = lambda _: False) -> list[Named]:
    """Every name that these need, each after those that it needs itself."""
    found: set[Named] = set()
    waiting = list(ix.symbols_of(*indices))
    while waiting:
        symbol = waiting.pop()
        if isinstance(symbol, Named) and symbol not in found and not skip(symbol):
            found.add(symbol)
            waiting += symbol.definition.symbols
    return sorted(found, key=_by_age)


def spelled(size: Index) -> str:
    """For people: a formula over the symbols that they know, unless that would be long."""
    return ix.show(_unfolded(size) if _full_cost(size) <= _MOST_SHOWN_COST else size)


def may_overflow(index: Index) -> Iterator[IndexExpr]:
    """The sums in an index, itself among them, that are not known to fit in 64 bits."""
    if isinstance(index, Derived):
        yield from may_overflow(index.left)
        yield from may_overflow(index.right)
    elif isinstance(index, ix.Sum):
        for atom in dict.fromkeys(atom for atoms, _ in index.terms for atom in atoms):
            yield from may_overflow(atom)
        if not intervals.holds(intervals.INT64, ix.range_of(index)):
            yield index


def is_meant_to_wrap(index: Index) -> bool:
    """Arithmetic on huge numbers is, as in a hash. With small coefficients it counts elements."""
    return any(abs(n) > MOST_COEFFICIENT for each in may_overflow(index) for _, n in each.terms)


class Values(dict[Symbol, int]):
    """The values of symbols, which works out that of a name when it is first asked for."""

    def __missing__(self, symbol: Symbol) -> int:
        if not isinstance(symbol, Named):
            raise KeyError(f"no value for {symbol}")
        for name in names_in(symbol, skip=self.__contains__):
            self[name] = intervals.wrapped(ix.evaluate(name.definition, self))
        return self[symbol]


def _bounded_atom(atom: ix.Atom) -> Index:
    if atom.cost <= MOST_ATOM_COST or not isinstance(atom, Derived):
        return atom
    unit = 1 if atom.kind == "floordiv" else _common_factor([atom.left, atom.right])
    if unit == 1:
        return named(atom)
    choose = ix.minimum if atom.kind == "min" else ix.maximum
    return bounded(choose(atom.left // unit, atom.right // unit)) * unit


def _has_small_coefficients(index: Index) -> bool:
    return all(abs(factor) <= MOST_COEFFICIENT for atoms, factor in ix.terms_of(index) if atoms)


def _as_one_atom(size: Index) -> Index:
    constant = sum(factor for atoms, factor in ix.terms_of(size) if not atoms)
    unit = math.gcd(_common_factor([size - constant]), _KEPT_FACTORS)
    return named((size - constant) // unit) * unit + constant


def _common_factor(indices: Sequence[Index]) -> int:
    return math.gcd(*[factor for index in indices for _, factor in ix.terms_of(index)])


def _full_cost(index: Index) -> int:
    """An upper bound on the cost without names, which stops growing once it is large."""
    if isinstance(index, Named):
        return index.full_cost
    if isinstance(index, int | Symbol):
        return ix.cost_of(index)
    if isinstance(index, Derived):
        return 1 + _full_cost(index.left) + _full_cost(index.right)
    cost = sum(math.prod(map(_full_cost, atoms)) * len(atoms) for atoms, _ in index.terms)
    return min(cost + 1, _MOST_SHOWN_COST + 1)


def _unfolded(size: Index) -> Index:
    names = (each for each in ix.symbols_of(size) if isinstance(each, Named))
    return ix.substitute(size, {name: _unfolded(name.definition) for name in names})
