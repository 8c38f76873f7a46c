"""Takes out of a loop the scalars that are the same in every step, loads among them.

LLVM's back end moves no load past a store. The caller knows that the loop stores to none of these.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Symbol
from treadle.ir.nodes import Stmt, Var


def hoisted(loop: ir.For) -> Stmt:
    """Only a `Let` may define a variable for the rest of the body."""
    varying: set[Var | Symbol] = {loop.variable}
    ahead: list[Stmt] = []
    body: list[Stmt] = []
    for statement in loop.body:
        if _is_invariant(statement, varying):
            ahead.append(statement)
        else:
            body.append(statement)
            varying.update([statement.variable] if isinstance(statement, ir.Let) else [])
    if not ahead:
        return loop
    # If the loop has no step, what it would load may not exist.
    runs = ex.less(loop.start, loop.stop) or ir.Const(ir.BOOL, 1)
    return ir.If(runs, (*ahead, replace(loop, body=tuple(body))), source=loop.source)


def _is_invariant(statement: Stmt, varying: set[Var | Symbol]) -> bool:
    if not isinstance(statement, ir.Let) or statement.value.type.lanes > 1:
        return False
    used = traverse.free_variables((statement,))
    is_mutable = any(isinstance(x, Var) and x.mutable for x in (statement.variable, *used))
    return not is_mutable and varying.isdisjoint(used)
