"""Keeps live vectors within the register file, because LLVM aborts where it would spill one.

LLVM does spill masks. It is told not to optimize a function with vectors, so the only way left for
it to lengthen a life is to merge equal instructions within a basic block.
"""

from __future__ import annotations

import bisect
import itertools
from dataclasses import replace

from treadle.codegen.ve.unit import LANES, PREFIX, REGISTER, Unit
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var

#: Registers that are left for LLVM's own copies, and for one instruction's reloaded operands.
_RESERVED = 8
#: And these for what a basic block defines, so that blocks need not be very short.
_PER_BLOCK = 16


def fit_registers(function: Function, registers: int) -> Function:
    lives = _Lives(function.body)
    if not lives.spans:
        return function
    spilled = lives.choose_spills(registers - _RESERVED - _PER_BLOCK)
    if spilled:
        slots = {each: Var(ir.pointer_to(DType.i64, "private"), "spilled") for each in spilled}
        allocations = [ir.Allocate(slot, LANES) for slot in slots.values()]
        function = replace(function, body=(*allocations, *_spill(function.body, slots)))
        lives = _Lives(function.body)
    return replace(function, body=_cut_blocks(function.body, lives, registers - _RESERVED))


class _Lives:
    """For each register variable, the positions of the first and last statements that need it."""

    def __init__(self, body: Block) -> None:
        self.spans: dict[Expr, list[int]] = {}
        self._positions: dict[Stmt, int] = {}
        self._calls: list[int] = []
        self._counter = itertools.count()
        self._walk(body)
        self._starts, self._ends = (sorted(s[side] for s in self.spans.values()) for side in (0, 1))

    def live_at(self, statement: Stmt) -> int:
        position = self._positions[statement]
        return bisect.bisect(self._starts, position) - bisect.bisect_left(self._ends, position)

    def choose_spills(self, budget: int) -> list[Expr]:
        """Those that a call would destroy, and by linear scan, those that are needed last."""
        spilled: list[Expr] = []
        live: list[Expr] = []
        for variable, (start, end) in self.spans.items():
            if bisect.bisect(self._calls, start) != bisect.bisect(self._calls, end):
                spilled.append(variable)
                continue
            live = [each for each in (*live, variable) if self.spans[each][1] >= start]
            if len(live) > budget:
                spilled.append(max(live, key=lambda each: self.spans[each][1]))
                live.remove(spilled[-1])
        return spilled

    def _walk(self, block: Block) -> None:
        for statement in block:
            position = self._positions[statement] = next(self._counter)
            for variable in (*traverse.operands(statement), _written(statement)):
                if variable and variable.type == REGISTER:
                    self.spans.setdefault(variable, [position, position])[1] = position
            if _is_real_call(statement):
                self._calls.append(position)
            for inner in traverse.blocks(statement):
                self._walk(inner)
            if isinstance(statement, ir.For | ir.While):
                end = next(self._counter)
                for span in self.spans.values():
                    if span[0] < position < span[1]:
                        span[1] = end


def _written(statement: Stmt) -> Var | None:
    match statement:
        case ir.Let(Var() as variable) | ir.Assign(variable) | ir.Call(Var() as variable):
            return variable if variable.type == REGISTER else None
    return None


def _is_real_call(statement: Stmt) -> bool:
    if isinstance(statement, ir.Call):
        return not (isinstance(statement.callee, str) and statement.callee.startswith(PREFIX))
    return isinstance(statement, ir.Launch)


def _spill(block: Block, slots: dict[Expr, Var]) -> Block:
    unit = Unit()

    def reloaded(operand: Expr) -> Expr:
        return unit.vector("vld", 8, slots[operand], length=LANES) if operand in slots else operand

    for statement in block:
        unit.source, written = statement.source, _written(statement)
        if written in slots and isinstance(statement, ir.Let | ir.Assign):
            unit.write_memory("vst", reloaded(statement.value), 8, slots[written], length=LANES)
            continue
        statement = traverse.map_operands(statement, reloaded)
        unit.add(traverse.map_blocks(statement, lambda inner: _spill(inner, slots)))
        if written in slots:
            unit.write_memory("vst", written, 8, slots[written], length=LANES)
    return unit.finish()


def _cut_blocks(block: Block, lives: _Lives, most: int) -> Block:
    """Ends a basic block before it could fill the registers by keeping all that it defines."""
    statements: list[Stmt] = []
    held = None
    for statement in block:
        held = lives.live_at(statement) if held is None else held
        if isinstance(statement, ir.Call) and _written(statement):
            held += 1
            if held > most:
                statements.append(ir.If(ir.Const(ir.BOOL, 1), (), source=statement.source))
                held = lives.live_at(statement)
        elif traverse.blocks(statement):
            held = None
        statements.append(traverse.map_blocks(statement, lambda b: _cut_blocks(b, lives, most)))
    return tuple(statements)
