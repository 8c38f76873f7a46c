"""Walks and rewrites loop IR without naming every kind of node.

Expressions may share operands. Rewriting visits a shared one once, and keeps it shared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar

from treadle.ir import nodes as ir
from treadle.ir.index import IndexExpr, Symbol
from treadle.ir.nodes import Block, Expr, Stmt, Var

Node = TypeVar("Node", bound=Expr | Stmt)

_KINDS: list[type[Any]] = [*Expr.__subclasses__(), *Stmt.__subclasses__()]
_NESTING = ir.For, ir.While, ir.If
_OPERAND_FIELDS = {
    kind: tuple(field.name for field in fields(kind) if "Expr" in str(field.type))
    for kind in _KINDS
}


def blocks(statement: Stmt) -> tuple[Block, ...]:
    """The blocks directly inside a statement."""
    match statement:
        case ir.For(body=body) | ir.While(body=body):
            return (body,)
        case ir.If(then=then, otherwise=otherwise):
            return then, otherwise
    return ()


def map_blocks(statement: Stmt, change: Callable[[Block], Block]) -> Stmt:
    """The statement with `change` applied to each of its `blocks`."""
    match statement:
        case ir.For(body=body) | ir.While(body=body):
            return replace(statement, body=change(body))
        case ir.If(then=then, otherwise=otherwise):
            return replace(statement, then=change(then), otherwise=change(otherwise))
    return statement


def map_statements(block: Block, change: Callable[[Stmt], Stmt | None]) -> Block:
    """Replaces every statement, outermost first. One that becomes None is left out."""
    changed = filter(None, map(change, block))
    return tuple(map_blocks(each, lambda inner: map_statements(inner, change)) for each in changed)


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement at any depth, in the order of the text."""
    waiting = [*reversed(block)]
    while waiting:
        yield (statement := waiting.pop())
        if isinstance(statement, _NESTING):
            for inner in reversed(blocks(statement)):
                waiting += reversed(inner)


def sources(block: Block) -> list[str]:
    """Where the statements came from, each place once."""
    return list(dict.fromkeys(each.source for each in statements(block) if each.source))


def callee(statement: Stmt) -> str | None:
    """The name of the function that a statement calls or launches."""
    match statement:
        case ir.Call(callee=str(name)) | ir.Launch(kernel=name):
            return name
    return None


def callees(block: Block) -> list[str]:
    """The functions that a block calls, launches or takes the address of."""
    names = list(map(callee, statements(block)))

    def note(node: Expr) -> Expr:
        if isinstance(node, ir.FunctionAddress):
            names.append(node.name)
        return node

    rewrite(block, note)
    return [name for name in dict.fromkeys(names) if name]


def operands(node: Expr | Stmt) -> list[Expr]:
    """The expressions that a node itself reads."""
    found: list[Expr] = []
    for name in _OPERAND_FIELDS[type(node)]:
        value = getattr(node, name)
        if isinstance(value, tuple):
            found += value
        elif isinstance(value, Expr):
            found.append(value)
    return found


def nodes(block: Block) -> Iterator[tuple[Stmt, Stmt | Expr]]:
    """Every statement and every expression once, each with the first statement that has it."""
    seen: set[Expr] = set()
    for statement in statements(block):
        yield statement, statement
        pending = operands(statement)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += operands(node)
                yield statement, node


def free_variables(block: Block, *also: Symbol) -> list[Var | Symbol]:
    """What a block uses and does not define, with the symbols of their bounds and of `also`."""
    used: dict[Expr | Symbol, None] = {}
    defined: set[object] = set()
    waiting: list[object] = [*also]
    for statement in statements(block):
        if not isinstance(statement, ir.Assign):
            defined.update(getattr(statement, name, None) for name in ("variable", "result"))
        waiting += [getattr(statement, field.name) for field in fields(statement)]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Expr | Symbol):
            if item not in used:
                used[item] = None
                names = ("low", "high") if isinstance(item, Symbol) else item.__match_args__
                waiting += [getattr(item, name) for name in names]
        elif isinstance(item, IndexExpr | tuple):
            waiting += item if isinstance(item, tuple) else item.symbols
    free = [each for each in reversed(used) if each not in defined]
    symbols = sorted((each for each in free if isinstance(each, Symbol)), key=lambda s: s.key)
    return [*(each for each in free if isinstance(each, Var)), *symbols]


def map_operands(node: Node, change: Callable[[Expr], Expr]) -> Node:
    """`node` with `change` applied to each of its `operands`. Unchanged, it is the same object."""
    changes: dict[str, Any] = {}
    for name in _OPERAND_FIELDS[type(node)]:
        old = new = getattr(node, name)
        if isinstance(old, tuple):
            new = tuple([change(each) for each in old])
        elif isinstance(old, Expr):
            new = change(old)
        if new != old:
            changes[name] = new
    return replace(node, **changes) if changes else node


def rewrite(block: Block, rule: Callable[[Expr], Expr]) -> Block:
    """Replaces every expression by what `rule` makes of it, operands first."""
    done: dict[Expr, Expr] = {}

    def expression(node: Expr) -> Expr:
        result = done.get(node)
        if result is None:
            is_leaf = not _OPERAND_FIELDS[type(node)]
            result = done[node] = rule(node if is_leaf else map_operands(node, expression))
        return result

    def each_of(block: Block) -> Block:
        return tuple([map_blocks(map_operands(each, expression), each_of) for each in block])

    return each_of(block)
