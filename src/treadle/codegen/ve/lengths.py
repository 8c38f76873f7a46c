"""Finds the vector length of each operation: how many of its first lanes anything uses.

So the mask of a tail costs nothing. It becomes the length of the store that it guards, and of all
the arithmetic and the loads that lead there.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var


class Guard(NamedTuple):
    """A mask, taken apart. A lane is on if it is below `length`, and all the rest are true."""

    length: Index
    conditions: tuple[Expr, ...] = ()
    masks: tuple[Expr, ...] = ()


class Lengths:
    """Of a function that has been flattened."""

    def __init__(self, function: Function) -> None:
        self._definitions: dict[Expr, Expr] = {}
        #: The symbols that a variable's length may mention.
        self._visible: dict[Expr, frozenset[Symbol]] = {}
        self._lengths: dict[Expr, Index] = {}
        symbols = frozenset(each for each in function.parameters if isinstance(each, Symbol))
        self._survey(function.body, symbols)
        backward = list(traverse.statements(function.body))[::-1]
        before = None
        while self._lengths != before:
            before = dict(self._lengths)
            for statement in backward:
                for operand, length in self._uses(statement):
                    self._demand(operand, length)

    def of(self, variable: Var) -> Index | None:
        """None if nothing uses it."""
        return self._lengths.get(variable)

    def guard(self, mask: Expr | None, lanes: int) -> Guard:
        match mask and self._definitions.get(mask, mask):
            case None | ir.Const(value=1):
                return Guard(lanes)
            case ir.Const():
                return Guard(0)
            case ir.ActiveLanes(ir.Type(lanes=count), active) if count > 1:
                return Guard(ix.minimum(ix.maximum(active, 0), lanes))
            case ir.Splat(_, condition):
                return Guard(lanes, (condition,))
            case ir.Apply(ir.Type(lanes=count), "and", operands) if count > 1:
                first, second = (self.guard(each, lanes) for each in operands)
                return Guard(
                    ix.minimum(first.length, second.length),
                    first.conditions + second.conditions,
                    first.masks + second.masks,
                )
        assert mask
        return Guard(lanes, (mask,)) if mask.type.lanes == 1 else Guard(lanes, (), (mask,))

    def _survey(self, block: Block, symbols: frozenset[Symbol]) -> None:
        for statement in block:
            match statement:
                case ir.Let(Symbol() as symbol):
                    symbols |= {symbol}
                case ir.Let(Var() as variable, value) if value.type.lanes > 1:
                    self._visible[variable] = symbols
                    if not variable.mutable:
                        self._definitions[variable] = value
            counter = {statement.variable} if isinstance(statement, ir.For) else set()
            for inner in traverse.blocks(statement):
                self._survey(inner, symbols | counter)

    def _demand(self, operand: Expr, length: Index) -> None:
        if operand not in self._visible:
            return
        known = self._lengths.get(operand, length)
        if isinstance(known, int) and isinstance(length, int):
            length = max(known, length)
        elif known != length or not ix.symbols_of(length) <= self._visible[operand]:
            length = operand.type.lanes
        self._lengths[operand] = length

    def _uses(self, statement: Stmt) -> Iterator[tuple[Expr, Index]]:
        match statement:
            case ir.Store(_, offset, value, mask) if value.type.lanes > 1:
                guard = self.guard(mask, value.type.lanes)
                offsets = [offset] if isinstance(offset, Expr) else []
                yield from ((each, guard.length) for each in (value, *guard.masks, *offsets))
            case ir.Let(variable, value) | ir.Assign(variable, value):
                length = self._lengths.get(variable) if isinstance(variable, Var) else None
                if value.type.lanes == 1 or length is not None:
                    yield from self._operands(value, 1 if length is None else length)

    def _operands(self, node: Expr, length: Index) -> Iterator[tuple[Expr, Index]]:
        match node:
            case Var():
                yield node, length
            case ir.Shuffle(_, first, second, lanes):
                count = first.type.lanes
                yield first, 1 + max((lane for lane in lanes if lane < count), default=0)
                yield second, 1 + max(*lanes, count) - count
            case ir.ReduceLanes(_, _, value):
                yield value, value.type.lanes
            case ir.Load(type_, _, offset, mask):
                offsets = [offset] if isinstance(offset, Expr) else []
                masks = self.guard(mask, type_.lanes).masks
                yield from ((each, length) for each in (*masks, *offsets))
            case ir.Apply(type_, "select", (mask, then, otherwise)) if not (
                guard := self.guard(mask, type_.lanes)
            ).masks:
                yield then, ix.minimum(guard.length, length)
                yield otherwise, length
            case _:
                yield from ((each, length) for each in traverse.operands(node))
