"""Runs several threads on one, each in turn from one barrier or shuffle to the next.

The code is cut at those meetings, and each piece is a loop over the threads. What lives across a
cut is an array, and a branch or a loop with a cut in it, unless all threads go the same way,
becomes an array of flags that says which threads are inside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Stmt, Var
from treadle.loops.predication import has_meeting

#: Gives memory for so many elements, with a name, which lasts for all the pieces.
_NewArray: TypeAlias = Callable[[DType, Index, str], Expr]


def whole_workgroup(threads: ir.For, wave_size: int, scratch: Var) -> tuple[Block, Index]:
    """A loop over all of a workgroup's threads, for a CPU, and the bytes of `scratch` it uses."""
    b = Builder()
    size: Index = 0

    def new_array(dtype: DType, count: Index, name: str) -> Expr:
        nonlocal size
        start = ex.reinterpret(ex.address(scratch, size), ir.pointer_to(dtype))
        size += ix.round_up(count * dtype.size, abi.ALIGNMENT)
        return b.let(start, name)

    body = []
    for each in threads.body:
        if isinstance(each, ir.Allocate) and each.variable.type.scope == "shared":
            array = new_array(each.variable.type.dtype, each.count, each.variable.name)
            b.add(ir.Let(each.variable, ex.reinterpret(array, each.variable.type)))
        else:
            body.append(each)
    b.add(*_in_lockstep(replace(threads, body=tuple(body)), new_array, wave_size))
    return b.finish(), size


def interleaved(threads: ir.For) -> Block:
    """A fixed loop of virtual threads on a GPU, whose real ones still meet at its barriers."""
    b = Builder(threads.source)

    def new_array(dtype: DType, count: Index, name: str) -> Expr:
        return b.allocate(dtype, [ix.evaluate(count, {})], name).pointer

    b.add(*_in_lockstep(threads, new_array, None))
    return b.finish()


def _no_array(dtype: DType, count: Index, name: str) -> Expr:
    return Var(ir.pointer_to(dtype), name)


def _in_lockstep(threads: ir.For, new_array: _NewArray, wave_size: int | None) -> Block:
    """Without a `wave_size`, these are only some of the threads, and have no shuffle."""
    if not has_meeting(threads):
        return (threads,)
    threads = replace(threads, body=_with_plain_loops(threads.body, {threads.variable}))
    survey = _Turns(threads, _no_array, wave_size, set())
    survey.run()
    crossing = survey.crossing
    inside = traverse.statements(threads.body)
    allocations = {each.variable for each in inside if isinstance(each, ir.Allocate)}
    # Any other pointer may lead into any of them.
    if any(ex.as_expr(each).type.scope for each in crossing - allocations):
        crossing |= allocations
    return _Turns(threads, new_array, wave_size, crossing).run()


def _with_plain_loops(block: Block, varying: set[Symbol]) -> Block:
    """Makes a `while` of each `for` that has a meeting, unless all threads share its limits."""
    b = Builder()
    for statement in block:
        b.source = statement.source
        if isinstance(statement, ir.Let) and isinstance(statement.variable, Symbol):
            varying.add(statement.variable)
        if not has_meeting(statement):
            b.add(statement)
        elif isinstance(statement, ir.For) and varying & ix.symbols_of(
            statement.start, statement.stop
        ):
            varying.add(statement.variable)
            counter = b.variable(ex.as_expr(statement.start), "counter")
            with b.while_(ex.apply("lt", counter, statement.stop)):
                b.add(ir.Let(statement.variable, counter, source=b.source))
                b.add(*_with_plain_loops(statement.body, varying))
                b.assign(counter, ex.add(counter, 1))
        else:
            b.add(traverse.map_blocks(statement, lambda inner: _with_plain_loops(inner, varying)))
    return b.finish()


class _Turns:
    def __init__(
        self,
        threads: ir.For,
        new_array: _NewArray,
        wave_size: int | None,
        crossing: set[Var | Symbol],
    ) -> None:
        self._loop, self._thread, self._threads = threads, threads.variable, threads.stop
        self._new_array, self._wave_size, self._b = new_array, wave_size, Builder()
        #: What one piece defines and a later one uses. A first run finds it out for the second.
        self.crossing = crossing
        self._defined: set[Var | Symbol] = set()
        self._homes: dict[Var | Symbol, Expr] = {}
        #: What gives a thread its own part of each allocation that crosses.
        self._private: dict[Var | Symbol, Stmt] = {}

    def run(self) -> Block:
        self._block(self._loop.body, None)
        return self._b.finish()

    def _block(self, block: Block, active: Expr | None) -> None:
        """`active` has a flag for each thread, or is None if all run."""
        b, thread = self._b, self._thread
        piece: list[Stmt] = []
        for statement in block:
            if isinstance(statement, ir.Allocate) and statement.variable in self.crossing:
                pointer, count = statement.variable, statement.count
                array = self._array(pointer.type.dtype, pointer.name, count)
                own = ex.reinterpret(ex.address(array, count * thread), pointer.type)
                self._private[pointer] = ir.Let(pointer, own, source=statement.source)
                continue
            if not has_meeting(statement):
                piece.append(statement)
                continue
            match statement:
                case ir.Exchange(result, value, lane):
                    assert self._wave_size
                    mailbox = self._array(value.type.dtype, "mailbox")
                    self._piece([*piece, ir.Store(mailbox, thread, value)], active)
                    source = thread - thread % self._wave_size + lane
                    piece = [ir.Let(result, ex.load(mailbox, source), source=statement.source)]
                    continue
                case ir.If(condition, then, otherwise) if self._may_differ(condition, piece):
                    flags = [self._array(DType.bool_, "flags") for _ in range(2)]
                    piece.append(ir.Store(flags[0], thread, condition))
                    piece.append(ir.Store(flags[1], thread, ex.apply("not", condition)))
                    self._piece(piece, active, *flags)
                    self._block(then, flags[0])
                    self._block(otherwise, flags[1])
                case ir.While(condition, body):
                    inside, any_ = self._array(DType.bool_, "flags"), b.variable(ex.FALSE)
                    either = ex.apply("or", any_, condition)
                    test = ir.Store(inside, thread, condition), ir.Assign(any_, either)
                    self._piece([*piece, *test], active, inside)
                    with b.while_(any_):
                        b.assign(any_, ex.FALSE)
                        self._block((*body, *test), inside)
                case ir.Barrier() if self._wave_size:
                    self._piece(piece, active)
                case _:
                    self._piece(piece, active)
                    b.add(traverse.map_blocks(statement, lambda inner: self._cut(inner, active)))
            piece = []
        self._piece(piece, active)

    def _cut(self, block: Block, active: Expr | None) -> Block:
        with self._b.capture() as statements:
            self._block(block, active)
        return tuple(statements)

    def _may_differ(self, condition: Expr, before: Sequence[Stmt]) -> bool:
        """Between threads. `before` is the piece that has not been added yet."""
        own = {self._thread, *self._defined, *_definitions(before)}
        return any(
            each in own or (isinstance(each, Var) and (each.mutable or each.type.scope))
            for each in traverse.free_variables((ir.If(condition, ()),))
        )

    def _piece(self, piece: list[Stmt], active: Expr | None, *cleared: Expr) -> None:
        """A loop over the threads. The flags in `cleared` are false for those that are inactive."""
        if not piece:
            return
        b, thread = self._b, self._thread
        b.source = piece[0].source
        free, defined = traverse.free_variables(tuple(piece)), _definitions(piece)
        used = [each for each in free if each in self._defined]
        assigned = {
            x.variable for x in traverse.statements(tuple(piece)) if isinstance(x, ir.Assign)
        }
        self.crossing.update(used)
        self._defined.update(defined)
        with b.capture() as body:
            with b.if_(active and b.let(ex.load(active, thread), "is_active")):
                b.add(*(self._private[x] for x in free if x in self._private))
                b.add(*(ir.Let(each, self._restored(each), source=b.source) for each in used))
                b.add(*piece)
                for each in (*defined, *(x for x in used if x in assigned)):
                    if each in self.crossing:
                        self._keep(each)
            if active and cleared:
                with b.else_():
                    for flags in cleared:
                        b.store(flags, thread, ex.FALSE)
        b.add(replace(self._loop, body=tuple(body), source=b.source))

    def _keep(self, variable: Var | Symbol) -> None:
        value = ex.as_expr(variable)
        value = ex.reinterpret(value, ir.I64) if value.type.scope else value
        self._b.store(self._home(variable), self._thread * value.type.lanes, value)

    def _restored(self, variable: Var | Symbol) -> Expr:
        type_ = ex.as_expr(variable).type
        value = ex.load(self._home(variable), self._thread * type_.lanes, type_.lanes)
        return ex.reinterpret(value, type_)

    def _home(self, variable: Var | Symbol) -> Expr:
        if variable not in self._homes:
            type_ = ex.as_expr(variable).type
            dtype = DType.i64 if type_.scope else type_.dtype
            self._homes[variable] = self._array(dtype, variable.name, type_.lanes)
        return self._homes[variable]

    def _array(self, dtype: DType, name: str, per_thread: int = 1) -> Expr:
        return self._new_array(dtype, per_thread * self._threads, name)


def _definitions(piece: Sequence[Stmt]) -> list[Var | Symbol]:
    return [each.variable for each in piece if isinstance(each, ir.Let | ir.Allocate)]
