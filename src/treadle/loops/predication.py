"""Takes a GPU's idle threads along to the barriers and shuffles, at which threads meet.

Such a thread loads zeros, and skips whatever could store, fail or loop for ever.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.nodes import Block, Expr, Stmt


def has_meeting(statement: Stmt) -> bool:
    return any(isinstance(x, ir.Barrier | ir.Exchange) for x in traverse.statements((statement,)))


def without_surplus(block: Block, is_real: Expr) -> Block:
    """For a workgroup that has more threads than were asked for.

    They all assign to variables alike, so that a loop around a barrier stays uniform.
    """

    def statement(node: Stmt) -> Stmt:
        if has_meeting(node):
            return traverse.map_blocks(node, lambda inner: tuple(map(statement, inner)))
        inside = traverse.statements((node,))
        if any(isinstance(x, ir.Store | ir.Call | ir.While | ir.For) for x in inside):
            return ir.If(is_real, (node,), source=node.source)
        return _masked(node, is_real)

    if not any(map(has_meeting, block)):
        return (ir.If(is_real, block),)
    return tuple(map(statement, block))


def with_whole_waves(block: Block, is_active: Expr | None = None) -> Block:
    """Lifts shuffles out of branches: `thread < 32` is a whole wave only on some chips."""
    lifted: list[Stmt] = []
    for each in block:
        if isinstance(each, ir.If) and has_meeting(each) and _can_lift(each):
            taken = ir.Var(ir.BOOL, "taken")
            lifted.append(ir.Let(taken, each.condition, source=each.source))
            lifted += with_whole_waves(each.then, ex.both(is_active, taken))
            lifted += with_whole_waves(each.otherwise, ex.both(is_active, ex.apply("not", taken)))
        elif has_meeting(each):
            lifted.append(traverse.map_blocks(each, lambda x: with_whole_waves(x, is_active)))
        elif is_active is None:
            lifted.append(each)
        elif isinstance(each, ir.Let):
            lifted.append(_masked(each, is_active))
        else:
            lifted.append(ir.If(is_active, (each,), source=each.source))
    return tuple(lifted)


def _can_lift(branch: ir.If) -> bool:
    """Whether an idle thread knows how often to go round each loop that has a shuffle."""
    return all(
        isinstance(each, ir.If | ir.Exchange)
        or (isinstance(each, ir.For) and isinstance(each.stop - each.start, int))
        for each in filter(has_meeting, traverse.statements((branch,)))
    )


def _masked(statement: Stmt, mask: Expr) -> Stmt:
    def load(node: Expr) -> Expr:
        return replace(node, mask=ex.both(mask, node.mask)) if isinstance(node, ir.Load) else node

    return traverse.rewrite((statement,), load)[0]
