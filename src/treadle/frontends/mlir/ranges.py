"""Which indices fit in 64 bits.

An `Index` is a mathematical integer that is evaluated in wrapping arithmetic, and MLIR's `index`
wraps. So a sum or a product is always right as a value, but a quotient, a minimum or a proof is
right only for an index that fits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import intervals
from treadle.ir.dtypes import DType
from treadle.ir.index import Atom, Derived, Index, Symbol
from treadle.ir.intervals import INT64, Range
from treadle.ir.nodes import Expr

LOWEST, HIGHEST = INT64
#: A sum of magnitudes below this, though rounded, is that of an index that fits.
SAFE = 1 << 62


def modular(index: Index) -> Index:
    """The same value, with factors that fit."""
    terms = ix.terms_of(index)
    if all(LOWEST <= factor <= HIGHEST for _, factor in terms):
        return index
    return ix.total(ix.product(atoms) * intervals.wrapped(n) for atoms, n in terms)


def atoms_of(index: Index) -> list[Atom]:
    return list(dict.fromkeys(atom for atoms, _ in ix.terms_of(index) for atom in atoms))


def magnitude(index: Index) -> Expr:
    return ex.apply("abs", ex.convert(ex.as_expr(index), DType.f64))


class Ranges:
    def __init__(self) -> None:
        self._known: dict[Index, Range] = {}

    def note(self, index: Index, low: int, high: int) -> None:
        """It must hold wherever the index's symbols are defined."""
        if not isinstance(index, int):
            self._known[index] = intervals.common(self.of(index), (low, high))

    def of(self, index: Index) -> Range:
        if isinstance(index, int):
            return index, index
        if index not in self._known:
            self._known[index] = self._measure(index)
        return self._known[index]

    def low(self, index: Index) -> int:
        return self.of(index)[0]

    def high(self, index: Index) -> int:
        return self.of(index)[1]

    def _measure(self, index: Index) -> Range:
        if isinstance(index, Symbol):
            low = LOWEST if index.low is None else self.low(index.low)
            high = HIGHEST if index.high is None else self.high(index.high)
            return intervals.common((low, high), INT64)
        if isinstance(index, Derived):
            return intervals.of_operation(index.kind, self.of(index.left), self.of(index.right))
        low, high = intervals.of_polynomial(ix.terms_of(index), self.of)
        return 0 if low < LOWEST and ix.is_nonnegative(index) else low, high

    def fits(self, index: Index) -> bool:
        """Whether it does, and so do the operands of its quotients, minima and maxima."""
        return modular(index) is index and all(map(self._is_in_range, parts_of(index)))

    def _is_in_range(self, index: Index) -> bool:
        return intervals.holds(INT64, self.of(index))

    def is_nonnegative(self, index: Index) -> bool:
        return self.low(index) >= 0 or ix.is_nonnegative(index)

    def test(self, rooms: Iterable[Index]) -> Expr | None:
        """True only if no room is negative, as a mathematical integer. Huge terms make it false."""
        open_ = [each for each in dict.fromkeys(rooms) if not self.is_nonnegative(each)]
        parts = dict.fromkeys(part for room in open_ for part in parts_of(room))
        is_huge = any(abs(n) >= SAFE for part in parts for _, n in ix.terms_of(part))
        if is_huge or any(self.high(room) < 0 or ix.at_most(room, -1) for room in open_):
            return ex.FALSE
        small = [_is_small(each) for each in parts if not self._is_in_range(each)]
        return _all([*small, *(ex.apply("le", 0, room) for room in open_)])


def parts_of(index: Index) -> Iterator[Index]:
    pending, seen = [index], set[Atom]()
    while pending:
        yield (part := pending.pop())
        for atom in atoms_of(part):
            if isinstance(atom, Derived) and atom not in seen:
                seen.add(atom)
                pending += atom.left, atom.right


def _is_small(index: Index) -> Expr:
    terms = [reduce(ex.mul, map(magnitude, atoms), magnitude(n)) for atoms, n in ix.terms_of(index)]
    return ex.apply("lt", reduce(ex.add, terms), float(SAFE))


def _all(conditions: list[Expr]) -> Expr | None:
    """As a balanced tree, since there may be thousands."""
    if len(conditions) <= 2:
        return ex.both(*conditions)
    return ex.both(_all(conditions[::2]), _all(conditions[1::2]))
