"""Ways to make loop IR smaller. Each lists its parts, and builds the function with only some."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Index, IndexExpr, Symbol
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var


class Edit(NamedTuple):
    parts: Callable[[Function], list[Any]]
    keeping: Callable[[Function, Collection[Any]], Function]


def _one(type_: ir.Type) -> Expr:
    return ir.Const(type_, 1.0 if type_.dtype.is_float else 1)


class _Pruner:
    """Removes statements, and mends what used their definitions.

    A value becomes 1, a symbol its least value, and a pointer what it was defined as. A loop or
    a branch leaves its body behind.
    """

    def __init__(self, kept: Collection[Stmt]) -> None:
        self._kept = kept
        self._values: dict[Expr, Expr] = {}
        self._symbols: dict[Symbol, Index] = {}

    def block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: Stmt) -> Iterator[Stmt]:
        is_orphan = isinstance(statement, ir.Assign) and statement.variable in self._values
        if statement in self._kept and not is_orphan:
            yield self._mended(statement)
            return
        defined = getattr(statement, "variable", getattr(statement, "result", None))
        if isinstance(defined, Symbol):
            self._symbols[defined] = ix.substitute(
                0 if defined.low is None else defined.low, self._symbols
            )
        elif isinstance(defined, Var) and not isinstance(statement, ir.Assign):
            if not defined.type.scope:
                self._values[defined] = _one(defined.type)
            elif isinstance(statement, ir.Let):
                self._values[defined] = self._field(statement.value)
        for inner in traverse.blocks(statement):
            yield from self.block(inner)

    def _mended(self, node: Any) -> Any:
        return replace(node, **{x.name: self._field(getattr(node, x.name)) for x in fields(node)})

    def _field(self, item: Any) -> Any:
        match item:
            case Var():
                return self._values.get(item, item)
            case Expr():
                if item not in self._values:
                    self._values[item] = self._mended(item)
                return self._values[item]
            case IndexExpr():
                return ix.substitute(item, self._symbols)
            case (Stmt(), *_):
                return self.block(item)
            case tuple():
                return tuple(map(self._field, item))
        return item


def _with_statements(function: Function, kept: Collection[Stmt]) -> Function:
    return replace(function, body=_Pruner(kept).block(function.body))


def _expressions(function: Function) -> list[Expr]:
    """Operands come before what reads them."""
    found: list[Expr] = []

    def note(node: Expr) -> Expr:
        if not isinstance(node, ir.Const | Var):
            found.append(node)
        return node

    traverse.rewrite(function.body, note)
    return found


def _map_expressions(statement: Stmt, rule: Callable[[Expr, Expr], Expr]) -> Stmt:
    """`rule` is given each expression as it was, and with its new operands."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rule(node, traverse.map_operands(node, visit))
        return done[node]

    return traverse.map_operands(statement, visit)


def _map_statements(function: Function, change: Callable[[Stmt], Stmt]) -> Function:
    return replace(function, body=traverse.map_statements(function.body, change))


def _with_expressions(function: Function, kept: Collection[Expr], by_operand: bool) -> Function:
    """The others become 1, or else their most complex operand of the same type."""

    def rule(old: Expr, new: Expr) -> Expr:
        if old in kept or isinstance(old, ir.Const | Var):
            return new
        if not by_operand:
            return new if new.type.scope else _one(new.type)
        alike = [each for each in traverse.operands(new) if each.type == new.type]
        return max(alike, key=lambda each: len(traverse.operands(each)), default=new)

    return _map_statements(function, lambda each: _map_expressions(each, rule))


def _details_of(node: Expr | Stmt) -> dict[str, Any]:
    """The plainest value of each field that has a plainer one."""
    plain: dict[str, Any] = {"offset": 0, "index": 0, "start": 0, "stop": 2, "count": 2}
    found = {x: v for x, v in plain.items() if isinstance(getattr(node, x, None), IndexExpr)}
    if getattr(node, "mask", None):
        found["mask"] = None
    return found | ({"source": ""} if getattr(node, "source", "") else {})


def _details(function: Function) -> list[Hashable]:
    nodes: list[Expr | Stmt] = [*traverse.statements(function.body), *_expressions(function)]
    return [(node, name) for node in nodes for name in _details_of(node)]


def _with_details(function: Function, kept: Collection[Hashable]) -> Function:
    def plainer(old: Any, new: Any) -> Any:
        changes = {x: v for x, v in _details_of(old).items() if (old, x) not in kept}
        return replace(new, **changes) if changes else new

    return _map_statements(function, lambda each: plainer(each, _map_expressions(each, plainer)))


def _parameters(function: Function) -> list[Var | Symbol]:
    """Those that nothing uses."""
    used = traverse.free_variables(function.body)
    return [x for x in function.parameters[2 * function.is_kernel :] if x not in used]


def _with_parameters(function: Function, kept: Collection[Var | Symbol]) -> Function:
    dropped = [each for each in _parameters(function) if each not in kept]
    return replace(function, parameters=tuple(x for x in function.parameters if x not in dropped))


#: From the coarsest to the finest.
EDITS = (
    Edit(lambda function: list(traverse.statements(function.body)), _with_statements),
    Edit(_expressions, lambda function, kept: _with_expressions(function, kept, False)),
    Edit(_expressions, lambda function, kept: _with_expressions(function, kept, True)),
    Edit(_details, _with_details),
    Edit(_parameters, _with_parameters),
)
