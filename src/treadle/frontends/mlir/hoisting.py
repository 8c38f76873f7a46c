"""Takes checks out of loops and kernels.

A check that is proved to pass is dropped. For others there may be a test before the loop, which
shows that they pass in every iteration. It chooses between a copy of the loop without them and the
loop as it was, so a test that is too cautious costs time, and never makes an error.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from treadle.frontends.mlir.checks import check_of
from treadle.frontends.mlir.extremes import Extremes
from treadle.frontends.mlir.unit import Unit
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Stmt
from treadle.loops.predication import has_meeting

#: Of the operations in a branch's condition, those that are looked into.
_MOST_TERMS = 64


class Versions(NamedTuple):
    #: Comes first, on the host.
    before: Block
    #: None if `fast` always serves.
    test: Expr | None
    fast: Block
    checked: Block


class _Site(NamedTuple):
    statement: Stmt
    rooms: tuple[Index, ...]
    #: None of these is negative where the check runs.
    facts: tuple[Index, ...]
    is_under_branch: bool


def hoist(unit: Unit, body: Block) -> Block:
    body = _with_invariants_first(unit, body)
    hoister = _Hoister(unit, body, {})
    return hoister.loops(hoister.without_proved(body, ()))


def kernel_versions(unit: Unit, body: Block, grid: Mapping[Symbol, Sequence[Index]]) -> Versions:
    """`grid` has the sizes that the kernel's task and thread count through, in row-major order."""
    before, body = _invariants(unit, body, grid)
    body = _with_invariants_first(unit, body)
    places = {x: [Symbol("axis", 0, n - 1) if n != 1 else 0 for n in grid[x]] for x in grid}
    axes = [axis for place in places.values() for axis in place if isinstance(axis, Symbol)]
    hoister = _Hoister(unit, body, {x: ix.ravel(places[x], grid[x]) for x in grid})
    body = hoister.without_proved(body, axes)
    rooms, sites = hoister.hoistable(body, axes)
    fast = hoister.loops(_without(body, {each.statement for each in sites}))
    return Versions(before, unit.ranges.test(rooms), fast, body)


def _with_invariants_first(unit: Unit, block: Block) -> Block:
    """A name for an index should not come between two loops, or look as if it varied."""
    statements: list[Stmt] = []
    for each in block:
        if isinstance(each, ir.For | ir.While):
            before, (each,) = _invariants(unit, (each,), ())
            statements += before
        statements.append(traverse.map_blocks(each, partial(_with_invariants_first, unit)))
    return tuple(statements)


def _invariants(unit: Unit, block: Block, varying: Collection[Symbol]) -> tuple[Block, Block]:
    """The definitions that can come before a block, and the block without them."""
    inner: set[object] = {*varying, *_defined(block)}
    moved: list[Stmt] = []
    for each in traverse.statements(block):
        is_movable = isinstance(each, ir.Let) and each.variable in unit.movable
        if is_movable and inner.isdisjoint(traverse.free_variables((each,))):
            inner.difference_update(_defined((each,)))
            moved.append(each)
    return tuple(moved), _without(block, set(moved))


class _Hoister:
    def __init__(self, unit: Unit, body: Block, renamed: Mapping[Symbol, Index]) -> None:
        """`renamed` spells a kernel's task and thread by their coordinates."""
        self._unit, self._ranges, self._renamed = unit, unit.ranges, renamed
        lets = [each for each in traverse.statements(body) if isinstance(each, ir.Let)]
        self._conditions: dict[Expr, Expr] = {
            x.variable: x.value
            for x in lets
            if isinstance(x.variable, ir.Var) and not x.variable.mutable
        }
        #: Their bounds are only those of a type, which few arrays are long enough for.
        self._data = {
            x.variable
            for x in lets
            if isinstance(x.variable, Symbol)
            and all(isinstance(end, int | None) for end in (x.variable.low, x.variable.high))
        }

    def without_proved(self, body: Block, axes: Sequence[Symbol]) -> Block:
        inner = _numbered(axes, body)
        proved = set()
        for site in self._sites(body, (), False):
            extremes = Extremes(self._ranges, inner, site.facts, self._renamed)
            bounds = map(extremes.lowest, self._open(site))
            if all(each is not None and self._ranges.is_nonnegative(each) for each in bounds):
                proved.add(site.statement)
        return _without(body, proved)

    def loops(self, block: Block) -> Block:
        """Gives two versions of each outermost loop that a check can leave."""
        versioned: list[Stmt] = []
        for each in block:
            # On a GPU, a branch around a barrier must be the same for all threads.
            is_loop = isinstance(each, ir.For | ir.While) and not has_meeting(each)
            rooms, sites = self.hoistable((each,), None) if is_loop else ([], [])
            (fast,) = _without((each,), {site.statement for site in sites}) if sites else (each,)
            fast = traverse.map_blocks(fast, self.loops)
            if test := self._ranges.test(rooms):
                fast = ir.If(test, (fast,), (each,), source=each.source)
                if not any(site.is_under_branch for site in sites):
                    self._unit.doomed.add(each)
            versioned.append(fast)
        return tuple(versioned)

    def hoistable(
        self, block: Block, axes: Sequence[Symbol] | None
    ) -> tuple[list[Index], list[_Site]]:
        """Rooms that are known before the block, and the checks that pass if none is negative.

        `axes` is None unless the block is a whole kernel.
        """
        inner, renamed = _numbered(axes or (), block), {} if axes is None else self._renamed
        rooms, sites = [], []
        for site in self._sites(block, (), False):
            extremes = Extremes(self._ranges, inner, site.facts, renamed, self._data)
            bounds = [extremes.lowest(each) for each in self._open(site)]
            known = [each for each in bounds if each is not None]
            if len(known) == len(bounds) and self._ranges.test(known) is not ex.FALSE:
                rooms += known
                sites.append(site)
        return rooms, sites

    def _open(self, site: _Site) -> list[Index]:
        return [each for each in site.rooms if not self._ranges.is_nonnegative(each)]

    def _sites(self, block: Block, facts: tuple[Index, ...], is_branch: bool) -> Iterator[_Site]:
        for each in block:
            match each:
                case ir.If(condition, then, otherwise):
                    if check := check_of(self._unit, each):
                        if check.rooms is not None:
                            yield _Site(each, check.rooms, facts, is_branch)
                        continue
                    yield from self._sites(then, facts + self._facts(condition, True), True)
                    yield from self._sites(otherwise, facts + self._facts(condition, False), True)
                case ir.For(variable, body=body):
                    own = self._unit.loop_facts.get(variable, ())
                    yield from self._sites(body, facts + own, is_branch)
                case ir.While(_, body):
                    yield from self._sites(body, facts, True)

    def _facts(self, condition: Expr, holds: bool) -> tuple[Index, ...]:
        facts: list[Index] = []
        pending = [(condition, holds)]
        for condition, holds in pending:
            if len(pending) > _MOST_TERMS:
                break
            match self._conditions.get(condition, condition):
                case ir.Apply(_, "not", (inner,)) | ir.Apply(_, "xor", (inner, ir.Const(value=1))):
                    pending.append((inner, not holds))
                case ir.Apply(_, "and" | "or" as kind, operands) if holds == (kind == "and"):
                    pending += [(each, holds) for each in operands]
                case ir.Apply(_, "lt" | "le" | "eq" | "ne" as relation, (left, right)):
                    facts += self._compared(relation, left, right, holds)
        return tuple(facts)

    def _compared(self, relation: str, left: Expr, right: Expr, holds: bool) -> list[Index]:
        a, b = self._index(left), self._index(right)
        if a is None or b is None:
            return []
        if relation in ("eq", "ne"):
            if holds == (relation == "eq"):
                return [a - b, b - a]
            return [x - 1 for x in (a - b, b - a) if self._ranges.is_nonnegative(x)]
        a, b = (a, b) if holds else (b, a)
        room = b - a - int((relation == "lt") == holds)
        if left.type.dtype.is_signed:
            return [room]
        # Below a number that has no sign bit, an unsigned one has none either.
        return [room, a] if self._ranges.is_nonnegative(b) else []

    def _index(self, value: Expr) -> Index | None:
        match value:
            case ir.Convert(ir.Type(DType.u64), inner) if inner.type == ir.I64:
                return self._index(inner)
            case ir.Const(type_, number) if type_ == ir.I64:
                return int(number)
            case ir.FromIndex(_, index) if self._ranges.fits(index):
                return index
        return None


def _defined(block: Block) -> list[Symbol]:
    variables = [x.variable for x in traverse.statements(block) if isinstance(x, ir.Let | ir.For)]
    return [each for each in variables if isinstance(each, Symbol)]


def _numbered(axes: Sequence[Symbol], block: Block) -> dict[Symbol, int]:
    return {symbol: n for n, symbol in enumerate([*axes, *_defined(block)])}


def _without(block: Block, dropped: Collection[Stmt]) -> Block:
    return traverse.map_statements(block, lambda each: None if each in dropped else each)
