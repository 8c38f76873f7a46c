"""For a GPU, lets the host's own loads and stores reach memrefs, which live on the device.

`Context.MAP` gives a copy that lasts until the next launch. It is asked for outside every loop
that launches nothing.
"""

from __future__ import annotations

from functools import partial

from treadle.frontends.mlir.unit import CONTEXT, Unit
from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.nodes import Block, Expr, Stmt


def map_memory(unit: Unit, block: Block) -> Block:
    b = Builder()
    mapped: dict[Expr, Expr] = {}
    writable: set[Expr] = set()
    for statement in block:
        b.source, inside = statement.source, list(traverse.statements((statement,)))
        if any(isinstance(x, ir.Launch | ir.Call) or unit.chooses_pointer(x) for x in inside):
            b.add(traverse.map_blocks(statement, partial(map_memory, unit)))
            mapped, writable = {}, set()
            continue
        nodes = [each.value if isinstance(each, ir.Let) else each for each in inside]
        accesses = [x for x in nodes if isinstance(x, ir.Load | ir.Store) and x in unit.accesses]
        written = {each.pointer for each in accesses if isinstance(each, ir.Store)}
        for pointer in dict.fromkeys(each.pointer for each in accesses):
            is_ready = pointer in writable if pointer in written else pointer in mapped
            if not is_ready and pointer not in unit.on_stack:
                mapped[pointer] = _map(b, pointer, pointer in written)
        writable |= written
        b.add(*_through(statement, mapped))
    return b.finish()


def _map(b: Builder, pointer: Expr, writes: bool) -> Expr:
    address = b.call_for(ir.I64, ex.load(CONTEXT, abi.Context.MAP), CONTEXT, pointer, int(writes))
    is_null = ex.apply("eq", ex.reinterpret(pointer, ir.I64), 0)
    with b.if_(ex.both(ex.apply("eq", address, 0), ex.apply("not", is_null))):
        b.return_(abi.OUT_OF_MEMORY)
    return b.let(ex.reinterpret(address, pointer.type), "on_host")


def _through(statement: Stmt, mapped: dict[Expr, Expr]) -> Block:
    """Only accesses change. A pointer that is passed on stays the device's."""

    def moved(node: traverse.Node) -> traverse.Node:
        is_access = isinstance(node, ir.Load | ir.Store)
        return traverse.map_operands(node, lambda x: mapped.get(x, x)) if is_access else node

    return traverse.rewrite(traverse.map_statements((statement,), moved), moved)
