"""Checks at run time.

Until it is known where a check runs, it is a branch to a call of `_FAIL`, whose arguments are the
check's number and the numbers of its message. The host then returns a status. A kernel writes the
status in a record that the host reads after the launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.frontends.mlir.ranges import modular
from treadle.frontends.mlir.scalars import TRUE, unsigned
from treadle.frontends.mlir.unit import CONTEXT, Check, Unit
from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var
from treadle.loops.predication import has_meeting

_FAIL = "treadle.fail"


def require(
    unit: Unit,
    b: Builder,
    condition: Expr | None,
    message: Sequence[str | Index],
    rooms: Sequence[Index] | None = None,
) -> None:
    """Ends the call with an error where the condition does not hold."""
    if condition is None or (rooms is not None and all(map(unit.ranges.is_nonnegative, rooms))):
        return
    pieces, details = [f"{b.source}: "], []
    for part in message:
        if isinstance(part, str | int):
            pieces[-1] += str(part)
        else:
            details.append(modular(part))
            pieces.append("")
    with b.if_(ex.apply("not", condition)):
        b.call(_FAIL, len(unit.pending), *details)
    unit.pending.append(Check(tuple(pieces), None if rooms is None else tuple(rooms)))


def is_below(index: Index | Expr, size: Index) -> Expr:
    """From 0 to below a size, whether or not the index has wrapped."""
    value = index if isinstance(index, Expr) else ex.as_expr(modular(index))
    return ex.apply("lt", unsigned(value), unsigned(ex.as_expr(modular(size))))


def is_failure(statement: Stmt) -> bool:
    return isinstance(statement, ir.Call) and statement.callee == _FAIL


def can_fail(block: Block) -> bool:
    return any(map(is_failure, traverse.statements(block)))


def check_of(unit: Unit, statement: Stmt) -> Check | None:
    match statement:
        case ir.If(then=(ir.Call(arguments=(ir.Const(value=n), *_)) as call,)) if is_failure(call):
            return unit.pending[int(n)]
    return None


def on_host(unit: Unit, body: Block) -> Block:
    return _lowered(unit, body, _leave)


def in_kernel(unit: Unit, kernel: Function, can_return: bool) -> Function:
    """The kernel takes the record last. Of several threads' failures, it keeps one."""
    record = Var(ir.pointer_to(DType.i64), "failure")

    def fail(b: Builder, status: int, details: Sequence[Expr]) -> None:
        before, operands = Var(ir.I64, "before"), (ex.as_expr(abi.OK), ex.as_expr(status))
        b.add(ir.Atomic(before, "compare_exchange", record, 0, operands, source=b.source))
        with b.if_(ex.apply("eq", before, abi.OK)):
            for n, detail in enumerate(details):
                b.store(record, 1 + n, detail)
        if can_return:
            b.return_()

    body = _lowered(unit, kernel.body, fail)
    return replace(kernel, parameters=(*kernel.parameters, record), body=body)


def pass_on(b: Builder, record: Var) -> None:
    status = b.let(ex.load(record, 0), "status")
    with b.if_(ex.apply("ne", status, abi.OK)):
        _leave(b, status, [ex.load(record, 1 + n) for n in range(abi.DETAILS)])


def confined(unit: Unit, block: Block) -> Block:
    """For a GPU's threads that must go on to a barrier after a failure, and so cannot return.

    No access leaves its block of memory, and a failure ends the `while` loops around it.
    """

    def masked(access: ir.Load | ir.Store) -> Expr | None:
        if access not in unit.accesses or isinstance(access.offset, Expr):
            return access.mask
        capacity = unit.accesses[access].memref.capacity
        if unit.ranges.test([access.offset, capacity - 1 - access.offset]) is None:
            return access.mask
        return ex.both(access.mask, is_below(access.offset, capacity))

    def each_of(statements: Block, flags: tuple[Var, ...]) -> Block:
        b = Builder()
        for each in statements:
            b.source = each.source
            match each:
                case ir.Let(value=ir.Load() as load):
                    b.add(replace(each, value=replace(load, mask=masked(load))))
                case ir.Store():
                    b.add(replace(each, mask=masked(each)))
                case ir.If() if check_of(unit, each):
                    stops = [ir.Assign(flag, ex.FALSE, source=b.source) for flag in flags]
                    b.add(replace(each, then=(*each.then, *stops)))
                case ir.While(condition, body) if can_fail(body) and not has_meeting(each):
                    flag = b.variable(TRUE, "is_sound")
                    with b.while_(ex.apply("and", condition, flag)):
                        b.add(*each_of(body, (*flags, flag)))
                case _:
                    b.add(traverse.map_blocks(each, lambda inner: each_of(inner, flags)))
        return b.finish()

    return each_of(block, ())


def _leave(b: Builder, status: int | Expr, details: Sequence[Expr]) -> None:
    for n, detail in enumerate(details):
        b.store(CONTEXT, Context.FIRST_DETAIL + n, detail)
    b.return_(status)


def _lowered(
    unit: Unit, block: Block, fail: Callable[[Builder, int, Sequence[Expr]], None]
) -> Block:
    b = Builder()
    for each in block:
        b.source = each.source
        if isinstance(each, ir.Call) and is_failure(each):
            number, *details = each.arguments
            assert isinstance(number, ir.Const)
            message = unit.pending[int(number.value)].message
            fail(b, abi.FIRST_CHECK + unit.checks.setdefault(message, len(unit.checks)), details)
        else:
            b.add(traverse.map_blocks(each, lambda inner: _lowered(unit, inner, fail)))
    return b.finish()
