"""Recognises code that only loads or stores at even steps, which a shared routine can do."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Stmt, Var


@frozen
class Strided:
    pointer: Expr
    offset: Index
    stride: Index

    @property
    def start(self) -> Expr:
        return ex.address(self.pointer, self.offset)


def plain_loads(statements: Sequence[Stmt], value: Expr, step: Symbol) -> Strided | None:
    """Where `value` is loaded from, if it is no more than that."""
    load = _definition(statements, value)
    return _strided(statements, load, step) if isinstance(load, ir.Load) else None


def plain_stores(statements: Sequence[Stmt], value: Expr, step: Symbol) -> Strided | None:
    """Where `value` is stored, if nothing else is."""
    match [each for each in statements if isinstance(each, ir.Store)]:
        case [store] if _definition(statements, store.value) is _definition(statements, value):
            return _strided(statements, store, step)
    return None


def plain_copy(statements: Sequence[Stmt], step: Symbol) -> tuple[Strided, Strided] | None:
    """The source and the destination, if consecutive elements are only copied."""
    if not isinstance(store := statements[-1], ir.Store):
        return None
    source = plain_loads(statements, store.value, step)
    destination = plain_stores(statements, store.value, step)
    is_dense = source and destination and source.stride == destination.stride == 1
    return (source, destination) if source and destination and is_dense else None


def _definition(statements: Sequence[Stmt], value: Expr) -> Expr:
    for statement in reversed(statements):
        if isinstance(statement, ir.Let) and statement.variable is value:
            value = statement.value
    return value


def _strided(
    statements: Sequence[Stmt], access: ir.Load | ir.Store, step: Symbol
) -> Strided | None:
    if not all(isinstance(each, ir.Let | ir.Store | ir.Prefetch) for each in statements):
        return None
    named = [each.variable for each in statements if isinstance(each, ir.Let)]
    if any(isinstance(each, Symbol) or each.type.scope for each in named):
        return None
    if access.mask or isinstance(access.offset, Expr) or not isinstance(access.pointer, Var):
        return None
    stride = ix.stride_of(access.offset, step)
    return (
        None if stride is None else Strided(access.pointer, access.offset - stride * step, stride)
    )
