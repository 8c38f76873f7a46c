"""Makes it an error to use or free a block of the heap that has been freed.

Each pointer that may be to such a block has a variable with its state. Freeing changes that of
every pointer in sight that has the same address.
"""

from __future__ import annotations

from collections.abc import Iterable

from treadle.frontends.mlir import checks
from treadle.frontends.mlir.unit import CONTEXT, WEIGHTS, Unit
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.nodes import Block, Expr, Stmt, Var
from treadle.loops.outlining import to_word

#: Stands for `memref.dealloc` until this pass.
DEALLOC = "treadle.dealloc"
#: What is lent is a caller's, a global or an alloca. Freeing it is left to its owner.
_FREED, _OWN, _LENT = range(3)


def track_heap(unit: Unit, body: Block) -> Block:
    return _Tracker(unit, body).block(body, []) if _deallocs(body) else body


def _deallocs(block: Block) -> list[Expr]:
    calls = [each for each in traverse.statements(block) if isinstance(each, ir.Call)]
    return [each.arguments[0] for each in calls if each.callee == DEALLOC]


def _pointer_set_by(statement: Stmt) -> Var | None:
    match statement:
        case ir.Let(Var() as variable) | ir.Assign(variable) if variable.type.scope:
            return variable
    return None


class _Tracker:
    def __init__(self, unit: Unit, body: Block) -> None:
        self._unit, self._b = unit, Builder()
        self._parents: dict[Expr, Expr] = {}
        for each in traverse.statements(body):
            if isinstance(each, ir.Let | ir.Assign) and (pointer := _pointer_set_by(each)):
                copied = [each.value] if isinstance(each.value, Var) else []
                for source in unit.returned.get(pointer, copied):
                    if self._family(source) is not self._family(pointer):
                        self._parents[self._family(source)] = self._family(pointer)
        self._tracked = set(map(self._family, _deallocs(body)))
        #: The families of which a member may have been freed by now.
        self._suspect: set[Expr] = set()
        self._states: dict[Expr, Var] = {}

    def _family(self, pointer: Expr) -> Expr:
        """The same for all pointers that may be equal."""
        while pointer in self._parents:
            pointer = self._parents[pointer]
        return pointer

    def block(self, block: Block, outer: list[Expr]) -> Block:
        b, visible = self._b, list(outer)
        with b.capture() as statements:
            for each in block:
                b.source = each.source
                self._statement(each, visible)
        return tuple(statements)

    def _statement(self, statement: Stmt, visible: list[Expr]) -> None:
        b, inside = self._b, list(traverse.statements((statement,)))
        if isinstance(statement, ir.Call) and statement.callee == DEALLOC:
            self._free(statement.arguments[0], visible)
        elif isinstance(statement, ir.Let | ir.Assign) and (pointer := _pointer_set_by(statement)):
            b.add(statement)
            if isinstance(statement, ir.Assign) and pointer in self._states:
                b.assign(self._states[pointer], self._state(pointer, statement.value))
            elif self._family(pointer) in self._tracked:
                self._states[pointer] = b.variable(self._state(pointer, statement.value), "state")
                visible.append(pointer)
        elif isinstance(statement, ir.If | ir.While) or (
            isinstance(statement, ir.For) and any(map(self._changes_state, inside))
        ):
            if not isinstance(statement, ir.If):
                freed = set(map(self._family, _deallocs((statement,))))
                self._suspect |= freed.intersection(map(self._family, visible))
            b.add(traverse.map_blocks(statement, lambda inner: self.block(inner, visible)))
        else:
            self._check_uses(inside)
            b.add(statement)

    def _changes_state(self, statement: Stmt) -> bool:
        pointer = _pointer_set_by(statement)
        is_tracked = pointer is not None and self._family(pointer) in self._tracked
        return is_tracked or traverse.callee(statement) == DEALLOC

    def _state(self, pointer: Var, value: Expr) -> Expr:
        if pointer not in self._unit.returned:
            return ex.as_expr(_OWN) if pointer in self._unit.heap else self._state_of(value)
        # A callee gives a global, one of its arguments, or a new block.
        distance = ex.sub(to_word(pointer), to_word(WEIGHTS))
        is_global = ex.both(
            ex.apply("le", 0, distance), ex.apply("le", distance, self._unit.weight_bytes)
        )
        state = ex.select(is_global, ex.as_expr(_LENT), _OWN)
        for argument in self._unit.returned[pointer]:
            state = ex.select(_same(argument, pointer), self._state_of(argument), state)
        return state

    def _state_of(self, pointer: Expr) -> Expr:
        return self._states.get(pointer) or ex.as_expr(_LENT)

    def _check_uses(self, statements: Iterable[Stmt]) -> None:
        if not self._suspect:
            return
        leaves = [each for each in statements if not traverse.blocks(each)]
        users = {x: each for each in reversed(leaves) for x in traverse.free_variables((each,))}
        for used, user in users.items():
            if isinstance(used, Var):
                self._b.source = user.source
                self._check(used, "is used after it was freed. Free it after its last use.")

    def _check(self, pointer: Expr, message: str) -> None:
        if self._unit.checks_bounds and self._family(pointer) in self._suspect:
            is_alive = ex.apply("ne", self._state_of(pointer), _FREED)
            checks.require(self._unit, self._b, is_alive, [f"the memref {message}"])

    def _free(self, pointer: Expr, visible: list[Expr]) -> None:
        b, family = self._b, self._family(pointer)
        self._check(pointer, "is freed twice. Free it once.")
        self._suspect.add(family)
        with b.if_(ex.apply("eq", self._state_of(pointer), _OWN)):
            b.call(ex.load(CONTEXT, Context.FREE), CONTEXT, pointer)
            for each in visible:
                if self._family(each) is family:
                    state = self._states[each]
                    b.assign(state, ex.select(_same(each, pointer), ex.as_expr(_FREED), state))


def _same(first: Expr, second: Expr) -> Expr:
    return ex.apply("eq", to_word(first), to_word(second))
