"""Proves that a polynomial is not negative, by replacing each atom in turn with its worst case.

The effort is counted in steps and not in time, so the answer is the same on every machine. A proof
works on bare terms, since it would use nothing of the normal form that an index is given.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

from treadle.ir import samples

#: A proof gives up once it has looked at this many terms, or replaced this many atoms in a row.
STEPS, _DEPTH = 400, 12

#: The atoms of `ir.index`, which is built on this, each term's in the order of their keys.
Atom: TypeAlias = Any
Terms: TypeAlias = Iterable[tuple[tuple[Atom, ...], int]]
#: The factor of each term. None is zero.
Polynomial: TypeAlias = dict[tuple[Atom, ...], int]

_key, _is_nonnegative = attrgetter("key"), attrgetter("is_nonnegative")


def is_nonnegative(claim: Polynomial, floors: Mapping[Atom, int]) -> bool:
    """Given that some atoms are at least their `floors`."""
    return _Proof(floors).holds(claim, _DEPTH)


def plus_product(start: Terms, left: Terms, right: Terms) -> Polynomial:
    """`start + left * right`."""
    result = dict(start)
    for first, a in left:
        for second, b in right:
            atoms = tuple(sorted(first + second, key=_key)) if first and second else first or second
            if total := result.get(atoms, 0) + a * b:
                result[atoms] = total
            else:
                del result[atoms]
    return result


def slope_and_rest(terms: Terms, atom: Atom) -> tuple[Polynomial, Polynomial]:
    """Such that the terms add up to `slope * atom + rest`. The rest keeps its order."""
    slope, rest = {}, {}
    for atoms, factor in terms:
        if atom in atoms:
            position = atoms.index(atom)
            slope[atoms[:position] + atoms[position + 1 :]] = factor
        else:
            rest[atoms] = factor
    return slope, rest


def whole_part(dividend: Terms, leading: tuple[Atom, ...], scale: int) -> Polynomial:
    """The quotients of those terms that a divisor's leading term divides."""
    whole = {}
    for atoms, factor in dividend:
        others = list(atoms)
        for atom in leading:
            if atom in others:
                others.remove(atom)
        is_multiple = len(others) + len(leading) == len(atoms) and not (atoms and factor % scale)
        if is_multiple and factor // scale:
            whole[tuple(others)] = factor // scale
    return whole


def _terms(index: Any) -> Terms:
    return index.terms if not isinstance(index, int) else (((), index),) if index else ()


def _negated(terms: Terms) -> Polynomial:
    return {atoms: -factor for atoms, factor in terms}


class _Proof:
    def __init__(self, floors: Mapping[Atom, int]) -> None:
        self._floors, self._steps = floors, STEPS

    def holds(self, claim: Polynomial, depth: int) -> bool:
        terms = claim.items()
        if len(claim) <= (() in claim):
            return claim.get((), 0) >= 0
        if min(claim.values()) > 0 and all(map(_is_nonnegative, chain(*claim))):
            return True
        self._steps -= len(claim)
        is_spent = depth == 0 or self._steps < 0
        if is_spent or samples.can_be_negative(terms, only_large=bool(self._floors)):
            return False
        atom = max([atoms[-1] for atoms in claim if atoms], key=_key)
        slope, rest = slope_and_rest(terms, atom)
        rising = self.holds(slope, depth - 1)
        is_monotonic = rising or self.holds(_negated(slope.items()), depth - 1)
        if is_monotonic and self._at_worst(atom, slope.items(), rest.items(), rising, depth - 1):
            return True
        exact = atom.definition if atom.kind == "symbol" else None
        return exact is not None and self.holds(
            plus_product(rest.items(), slope.items(), exact.terms), depth - 1
        )

    def _at_worst(self, atom: Atom, slope: Terms, rest: Terms, rising: bool, depth: int) -> bool:
        def holds_at(bound: Any) -> bool:
            return bound is not None and self.holds(plus_product(rest, slope, _terms(bound)), depth)

        if rising and holds_at(self._floors.get(atom)):
            return True
        if atom.kind == "symbol":
            return holds_at(atom.low if rising else atom.high)
        if atom.kind != "floordiv":
            needs = all if rising == (atom.kind == "min") else any
            return needs(map(holds_at, (atom.left, atom.right)))
        if rising and atom.is_nonnegative and holds_at(0):
            return True
        # The quotient times its divisor lies in (dividend - divisor, dividend].
        divisor = atom.right
        worst = _terms(atom.left - divisor + 1 if rising else atom.left)
        if isinstance(divisor, int):
            scaled = plus_product(_terms(divisor - 1), rest, _terms(divisor))
            return self.holds(plus_product(scaled.items(), slope, worst), depth)
        multiple = whole_part(slope, *divisor.terms[-1]).items()
        if plus_product((), multiple, divisor.terms) == dict(slope):
            return self.holds(plus_product(rest, multiple, worst), depth)
        return not rising and atom.is_nonnegative and holds_at(atom.left)
