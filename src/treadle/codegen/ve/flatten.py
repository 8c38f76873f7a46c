"""Gives each vector operation a statement of its own.

Afterwards a vector operand is an immutable variable or a *pattern*: a constant, a splat of a
variable, a ramp or the mask of a tail. Patterns stay in place because most need no register: they
become an instruction's scalar operand, its stride or its vector length.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var

_PATTERNS = ir.Const | ir.Splat | ir.FromIndex | ir.ActiveLanes


def flatten(function: Function) -> Function:
    return replace(function, body=_Flattener().block(function.body))


class _Flattener:
    def __init__(self) -> None:
        self._b = Builder()
        self._aliases: dict[Expr, Expr] = {}
        #: For one statement, since a load or a mutable variable may differ in the next.
        self._done: dict[Expr, Expr] = {}

    def block(self, block: Block) -> Block:
        with self._b.capture() as statements:
            for statement in block:
                self._statement(statement)
        return tuple(statements)

    def _statement(self, original: Stmt) -> None:
        b = self._b
        b.source, self._done = original.source, {}
        with b.capture() as before:
            statement = traverse.map_operands(original, self._operand)
        b.add(*before)
        match statement:
            case ir.Let(Var(mutable=False) as variable, value) if value.type.lanes > 1:
                self._aliases[variable] = value
            case ir.While(condition, body) if before:
                assert isinstance(original, ir.While)
                goes_on = b.variable(condition, "goes_on")
                again = ir.Assign(goes_on, original.condition, source=original.source)
                b.add(replace(statement, condition=goes_on, body=self.block((*body, again))))
            case _:
                b.add(traverse.map_blocks(statement, self.block))

    def _operand(self, node: Expr) -> Expr:
        if node in self._aliases:
            return self._aliases[node]
        if node not in self._done:
            self._done[node] = self._flat(traverse.map_operands(node, self._operand))
        return self._done[node]

    def _flat(self, node: Expr) -> Expr:
        match node:
            case ir.Splat(type_, value):
                return ex.splat(self._b.let(value), type_.lanes)
            case ir.Reinterpret(to, value) if to.lanes != value.type.lanes:
                return self._regrouped(value, to)
        is_vector = any(each.type.lanes > 1 for each in (node, *traverse.operands(node)))
        if not is_vector or isinstance(node, _PATTERNS):
            return node
        # A mask is taken apart where it is used, which may be after its operands have changed.
        return self._b.let(traverse.map_operands(node, self._fixed))

    def _fixed(self, node: Expr) -> Expr:
        return node if isinstance(node, _PATTERNS) else self._b.let(node)

    def _regrouped(self, value: Expr, to: ir.Type) -> Expr:
        """Bits cannot move between lanes, except through memory."""
        b = self._b
        value = ex.reinterpret(value, ir.I64) if value.type.scope else value
        place = b.allocate(value.type.dtype, [value.type.lanes], "bits").pointer
        b.store(place, 0, value)
        read = ir.I64 if to.scope else to
        pointer = ex.reinterpret(place, ir.pointer_to(read.dtype, "private"))
        return ex.reinterpret(b.let(ex.load(pointer, 0, read.lanes)), to)
