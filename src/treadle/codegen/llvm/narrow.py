"""Indices on a GPU, whose registers have 32 bits: 64 are used only where bounds demand it.

Sums and products wrap, so only a result has to fit in 32 bits, and not the steps on the way.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import attrgetter

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.indices import quotient, split_constant, step
from treadle.codegen.llvm.syntax import Value, integer
from treadle.ir import index as ix
from treadle.ir import intervals
from treadle.ir.index import Atom, Derived, Index, Monomial, Symbol
from treadle.ir.intervals import INT32, INT64, Range

_depth = attrgetter("depth")


class NarrowIndices:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._ranges: dict[Atom, Range] = {}
        self._multiples: dict[Symbol, int] = {}

    def learn(self, symbol: Symbol, bounds: Range, multiple: int = 1) -> None:
        """Adds to what a symbol says of itself, at each place that defines it."""
        if symbol in self._ranges:
            self._ranges = {a: each for a, each in self._ranges.items() if symbol not in a.symbols}
        low, high = self._atom_range(symbol)
        self._ranges[symbol] = max(low, bounds[0]), min(high, bounds[1])
        self._multiples[symbol] = multiple

    def range_of(self, index: Index) -> Range:
        return intervals.of_polynomial(ix.terms_of(index), self._atom_range)

    def multiple_of(self, index: Index) -> int:
        """A number that divides the index, which is 0 for the index 0."""
        if isinstance(index, Symbol):
            return self._multiples.get(index, 1)
        if isinstance(index, Derived):
            sides = index.left, index.right
            return 1 if index.kind == "floordiv" else math.gcd(*map(self.multiple_of, sides))
        terms = ix.terms_of(index)
        return math.gcd(*[n * math.prod(map(self.multiple_of, atoms)) for atoms, n in terms])

    def type_for(self, *indices: Index) -> str:
        fits = all(intervals.holds(INT32, self.range_of(index)) for index in indices)
        return "i32" if fits else "i64"

    def emit(self, index: Index, type_: str) -> Value:
        """As an i32, an index that does not fit loses its upper bits."""
        code = self._code
        if isinstance(index, int):
            return _number(index, type_)
        if type_ == "i64" and self.type_for(index) == "i32":
            # AMD's loads and stores can add an offset of 32 bits only if it is unsigned.
            is_unsigned = self.range_of(index)[0] >= 0 or ix.is_nonnegative(index)
            return code.cast("zext" if is_unsigned else "sext", self.emit(index, "i32"), type_)
        if isinstance(index, Atom):
            value = self._atom(index)
            return code.cast("trunc" if type_ == "i32" else "sext", value, type_)
        terms, constant = split_constant(index)
        values = sorted([self._term(atoms, factor, type_) for atoms, factor in terms], key=_depth)
        values += [_number(constant, type_)] if constant else []
        return reduce(partial(code.binary, "add"), values)

    def address(self, pointer: Value, size: int, offset: Index, is_global: bool) -> Value:
        """A base, an offset in bytes and a constant, as one instruction can add them."""
        code, constant = self._code, split_constant(offset)[1]
        if (rest := (offset - constant) * size) != 0:
            pointer = step(code, pointer, 1, self.emit(rest, "i64" if is_global else "i32"))
        return step(code, pointer, size, integer(constant)) if constant else pointer

    def _term(self, atoms: Monomial, factor: int, type_: str) -> Value:
        first, *others = sorted([self.emit(atom, type_) for atom in atoms], key=_depth)
        scale = [] if factor == 1 else [_number(factor, type_)]
        return reduce(partial(self._code.binary, "mul"), [*scale, *others], first)

    def _atom(self, atom: Atom) -> Value:
        code = self._code
        if atom in code.known:
            return code.known[atom]
        assert isinstance(atom, Derived), f"{atom} is not defined"
        type_ = self.type_for(atom.left, atom.right)
        left, right = self.emit(atom.left, type_), self.emit(atom.right, type_)
        if atom.kind != "floordiv":
            return code.remember(atom, code.overloaded(f"s{atom.kind}", left, right))
        return code.remember(atom, quotient(code, left, right, self._atom_range(atom)[0] >= 0))

    def _atom_range(self, atom: Atom) -> Range:
        if atom not in self._ranges:
            low, high = self._find_range(atom)
            self._ranges[atom] = (
                max(low, 0 if atom.is_nonnegative else INT64[0]),
                min(high, INT64[1]),
            )
        return self._ranges[atom]

    def _find_range(self, atom: Atom) -> Range:
        if isinstance(atom, Symbol):
            low = INT64[0] if atom.low is None else self.range_of(atom.low)[0]
            return low, INT64[1] if atom.high is None else self.range_of(atom.high)[1]
        assert isinstance(atom, Derived)
        sides = (intervals.common(self.range_of(side), INT64) for side in (atom.left, atom.right))
        return intervals.of_operation(atom.kind, *sides)


def _number(number: int, type_: str) -> Value:
    return integer(intervals.wrapped(number, INT32 if type_ == "i32" else INT64), type_)
