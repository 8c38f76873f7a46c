"""Vectorizes a finished loop of scalar code, whose iterations are known to be independent."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from treadle.errors import ScheduleError
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr
from treadle.loops.vectorize import Lanes
from treadle.targets.target import Target


def vectorized(loop: ir.For, target: Target) -> Block | None:
    """None unless every store runs along the loop, and every load does or stays in place."""
    sizes = []
    for statement in traverse.statements(loop.body):
        match statement:
            case ir.Store(_, offset, value) if _stride(offset, loop) == 1:
                sizes.append(value.type.dtype.size)
            case ir.Let(_, ir.Load(type_, _, offset)) if _stride(offset, loop) in (0, 1):
                sizes.append(type_.dtype.size)
            case ir.Store() | ir.Let(_, ir.Load()) | ir.Let(_, Expr(ir.Type(scope=str()))):
                return None
            case ir.For(_, start, stop) if loop.variable in ix.symbols_of(start, stop):
                return None
    lanes = target.vector_bytes // max([target.lane_bytes, *sizes])
    extent = ix.maximum(loop.stop - loop.start, 0)
    if not sizes or ix.at_most(extent, 3):
        return None
    b, whole, rest = Builder(loop.source), extent // lanes, extent % lanes

    def body(first: Index, active: Index | None) -> Block:
        with b.capture() as statements:
            Lanes(b, lanes, loop.start + first, active).run(
                lambda position: b.add(*_at(loop.body, loop.variable, position))
            )
        return tuple(statements)

    try:
        if whole != 0:
            vector = Symbol("vector", 0, whole - 1)
            b.add(ir.For(vector, 0, whole, body(vector * lanes, None), source=loop.source))
        if rest != 0:
            # Even a sure branch is a scope: another loop may define the same variables.
            with b.if_(ex.less(0, rest) or ir.Const(ir.BOOL, 1)):
                b.add(*body(whole * lanes, rest))
    except ScheduleError:  # It has a statement that lanes cannot run together.
        return None
    return b.finish()


def _stride(offset: Index | Expr, loop: ir.For) -> Index | None:
    return None if isinstance(offset, Expr) else ix.stride_of(offset, loop.variable)


def _at(block: Block, variable: Symbol, position: Index) -> Block:
    def moved(node: Any) -> Any:
        match node:
            case ir.Load() | ir.Store() if not isinstance(node.offset, Expr):
                return replace(node, offset=ix.substitute(node.offset, {variable: position}))
            case ir.FromIndex(_, index):
                return replace(node, index=ix.substitute(index, {variable: position}))
        return node

    return traverse.map_statements(traverse.rewrite(block, moved), moved)
