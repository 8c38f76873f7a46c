"""Makes functions check every load and store against the block that its pointer came from.

Each pointer carries that block's start and size through variables and calls. A checked function
takes those two after its own parameters, for each pointer among them, and last the address of a
`Fault`. At a bad access it fills that in and returns, so nothing outside a block is touched.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import I64, Block, Expr, Function, Stmt, Type, Var

REPORTER = "treadle_report_fault"


class Fault(enum.IntEnum):
    """The words that describe the first bad access, in bytes from the start of its block."""

    FIRST = 0
    LAST = 1
    BLOCK_BYTES = 2
    #: 0 until there is a fault.
    FOUND = 3


class _Block(NamedTuple):
    start: Expr
    size: Expr


#: For a pointer that was made from a number.
_ANYWHERE = _Block(ex.as_expr(0), ex.as_expr(DType.i64.highest))


def checked(function: Function, callees: Collection[str]) -> Function:
    """`callees` names the functions that are checked too, and so take the further arguments."""
    checker = _Checker(function, callees)
    extra: list[Var | Symbol] = []
    for parameter in function.parameters:
        if isinstance(parameter, Var) and parameter.type.scope:
            start, size = Symbol("start"), Symbol("size")
            checker.blocks[parameter] = _Block(ex.as_expr(start), ex.as_expr(size))
            extra += start, size
    parameters = (*function.parameters, *extra, checker.fault)
    return replace(function, parameters=parameters, body=checker.block(function.body))


def reporter() -> Function:
    """The function that checked code calls. Of several threads' faults, it keeps one."""
    fault, numbers = Var(ir.pointer_to(DType.i64), "fault"), ("first", "last", "size")
    symbols = [Symbol(name, low=None) for name in numbers]
    b, before = Builder("debug"), Var(I64, "before")
    b.add(ir.Atomic(before, "exchange", fault, Fault.FOUND.value, (ex.as_expr(1),)))
    with b.if_(ex.apply("eq", before, 0)):
        for word, symbol in enumerate(symbols):
            b.store(fault, word, symbol)
    return Function(REPORTER, (fault, *symbols), b.finish())


class _Checker:
    def __init__(self, function: Function, callees: Collection[str]) -> None:
        self.fault = Var(ir.pointer_to(DType.i64), "fault")
        self.blocks: dict[Expr, _Block] = {}
        self._b, self._callees = Builder(), callees
        self._result = ir.Const(function.returns, 0) if function.returns else None

    def block(self, block: Block) -> Block:
        with self._b.capture() as statements:
            for statement in block:
                self._b.source = statement.source
                self._check_loads(statement, set())
                self._b.add(self._statement(statement))
        return tuple(statements)

    def _statement(self, statement: Stmt) -> Stmt:
        b = self._b
        match statement:
            case ir.Let(Var() as variable, value) if variable.type.scope:
                keep = b.variable if variable.mutable else b.let
                self.blocks[variable] = _Block(*map(keep, self._block_of(value)))
            case ir.Assign(variable, value) if variable.type.scope:
                for held, new in zip(self.blocks[variable], self._block_of(value), strict=True):
                    assert isinstance(held, Var)
                    b.assign(held, new)
            case ir.Allocate(variable, count):
                size = ex.as_expr(count * variable.type.dtype.size)
                self.blocks[variable] = _Block(ex.reinterpret(variable, I64), size)
            case ir.Store(pointer, offset, value, mask):
                self._check(pointer, offset, value.type.lanes, mask)
            case ir.Atomic(_, _, pointer, offset):
                self._check(pointer, offset, 1, None)
            case ir.Call(_, callee, arguments) if (
                isinstance(callee, Expr) or callee in self._callees
            ):
                # At an address there may be a C function, which ignores further arguments.
                blocks = [self._block_of(each) for each in arguments if each.type.scope]
                further = [word for block in blocks for word in block]
                return replace(statement, arguments=(*arguments, *further, self.fault))
            case ir.For():
                return replace(statement, body=self.block(statement.body))
            case ir.While():
                with b.capture() as again:
                    self._check_loads(statement, set())
                return replace(statement, body=(*self.block(statement.body), *again))
            case ir.If(_, then, otherwise):
                return replace(statement, then=self.block(then), otherwise=self.block(otherwise))
        return statement

    def _check_loads(self, node: Expr | Stmt, seen: set[Expr]) -> None:
        """Innermost first, because a check evaluates the offset and mask of its load."""
        for operand in traverse.operands(node):
            if operand not in seen:
                seen.add(operand)
                self._check_loads(operand, seen)
        if isinstance(node, ir.Load):
            self._check(node.pointer, node.offset, node.type.lanes, node.mask)

    def _check(self, pointer: Expr, offset: Index | Expr, lanes: int, mask: Expr | None) -> None:
        b, block, width = self._b, self._block_of(pointer), pointer.type.dtype.size
        span = width
        if not isinstance(offset, Expr):
            if mask is None or mask.type.lanes == 1:
                offset, span = ex.as_expr(offset), width * lanes
            else:
                offset = ir.FromIndex(Type(DType.i64, lanes), offset, 1)
        starts = ex.add(ex.sub(ex.reinterpret(pointer, I64), block.start), ex.mul(offset, width))
        # With no lane active, these make an empty range that passes both tests.
        first = b.let(ex.reduce_lanes("min", ex.select(mask, starts, DType.i64.highest)))
        last = b.let(ex.reduce_lanes("max", ex.select(mask, ex.add(starts, span - 1), -1)))
        with b.if_(ex.apply("or", ex.apply("lt", first, 0), ex.apply("le", block.size, last))):
            b.call(REPORTER, self.fault, first, last, block.size)
            b.return_(self._result)

    def _block_of(self, pointer: Expr) -> _Block:
        match pointer:
            case ir.Address(_, inner) | ir.Reinterpret(_, inner):
                return self._block_of(inner)
            case ir.Apply(_, "select", (condition, then, otherwise)):
                pairs = zip(self._block_of(then), self._block_of(otherwise), strict=True)
                return _Block(*(ex.select(condition, *pair) for pair in pairs))
        return self.blocks.get(pointer, _ANYWHERE)
