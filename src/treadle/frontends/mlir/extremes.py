"""A lower bound of an index over a loop nest, in terms of what the nest does not change."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce

from treadle.frontends.mlir.ranges import SAFE, Ranges, atoms_of
from treadle.ir import index as ix
from treadle.ir.index import Derived, Index, Symbol

#: Steps, after which there is no bound.
_PATIENCE = 100


class Extremes:
    """Puts the worst case of the innermost symbol in its place, until none is left."""

    def __init__(
        self,
        ranges: Ranges,
        inner: Mapping[Symbol, int],
        facts: Sequence[Index],
        renamed: Mapping[Symbol, Index],
        unbounded: Collection[Symbol] = (),
    ) -> None:
        """`inner` numbers the symbols that vary, from the outermost. No fact is negative.

        `renamed` applies to all indices. The own bounds of the `unbounded` symbols are not used.
        """
        self._ranges, self._inner, self._renamed = ranges, inner, renamed
        self._facts = [ix.substitute(each, renamed) for each in facts]
        self._unbounded, self._steps = unbounded, 0

    def lowest(self, index: Index) -> Index | None:
        self._steps = 0
        return self._lowest(ix.substitute(index, self._renamed))

    def _lowest(self, index: Index) -> Index | None:
        symbol = self._innermost(index)
        if symbol is None:
            return index
        self._steps += 1
        if self._steps > _PATIENCE:
            return None
        derived = [x for x in atoms_of(index) if isinstance(x, Derived) and symbol in x.symbols]
        choices = self._without_derived(index, derived[-1]) if derived else None
        best: list[Index] = []
        for cases in choices or self._without_symbol(index, symbol):
            found = [each for each in map(self._lowest, cases) if each is not None]
            if len(found) == len(cases):
                best.append(reduce(ix.minimum, found))
                if self._ranges.is_nonnegative(best[-1]):
                    return best[-1]
        return reduce(ix.maximum, best) if best else None

    def _innermost(self, index: Index) -> Symbol | None:
        varying = [each for each in ix.symbols_of(index) if each in self._inner]
        return max(varying, key=self._inner.__getitem__, default=None)

    def _sign(self, slope: Index) -> int:
        """0 if it is not known."""
        return 1 if self._ranges.is_nonnegative(slope) else -self._ranges.is_nonnegative(-slope)

    def _without_symbol(self, index: Index, symbol: Symbol) -> Iterator[list[Index]]:
        """Each choice has cases, the least of which is at most the index."""
        slope, rest = ix.slope_and_rest(index, symbol)
        sign = self._sign(slope)
        for fact in self._facts:
            if sign and self._innermost(fact) is symbol:
                own, other = ix.slope_and_rest(fact, symbol)
                if symbol in ix.symbols_of(own, other) or self._sign(own) != sign:
                    continue
                times = ix.terms_of(slope)[-1][1] // ix.terms_of(own)[-1][1]
                if times > 0 and slope == own * times:
                    yield [index - fact * times]
                elif isinstance(own, int):
                    yield [rest - slope * sign * (other // abs(own))]
        ends = {1: [symbol.low], -1: [symbol.high], 0: [symbol.low, symbol.high]}[sign]
        useful = [x for x in ends if x is not None and not (isinstance(x, int) and abs(x) >= SAFE)]
        known = [ix.substitute(each, self._renamed) for each in useful]
        is_linear = sign or symbol not in ix.symbols_of(slope)
        if len(known) == len(ends) and is_linear and symbol not in self._unbounded:
            yield [slope * each + rest for each in known]

    def _without_derived(self, index: Index, atom: Derived) -> Iterator[list[Index]]:
        slope, rest = ix.slope_and_rest(index, atom)
        if not (sign := self._sign(slope)):
            return
        if atom.kind != "floordiv":
            cases = [slope * atom.left + rest, slope * atom.right + rest]
            yield from [cases] if (sign > 0) == (atom.kind == "min") else [cases[:1], cases[1:]]
            return
        dividend, divisor = atom.left, atom.right
        if (times := slope // divisor) * divisor == slope:
            # This finds a remainder: the quotient times its divisor is close to the dividend.
            yield [times * (dividend - divisor + 1 if sign > 0 else dividend) + rest]
        is_fixed = self._innermost(divisor) is None
        if is_fixed and (extreme := self._lowest(dividend * sign)) is not None:
            yield [slope * (extreme * sign // divisor) + rest]
