"""Gives independent loops to a GPU's grid, or to a CPU's threads and vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from treadle.frontends.mlir.dependence import is_parallel
from treadle.frontends.mlir.launches import launch
from treadle.frontends.mlir.unit import Unit
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr
from treadle.loops.autovectorize import vectorized
from treadle.loops.outlining import outline

#: Launches a nest as a kernel, or gives False if that is not worth it.
Spread: TypeAlias = Callable[[Unit, Builder, Sequence[ir.For]], bool]

#: Fewer iterations would not fill one wave.
_FEWEST_ON_GPU = 32
_WORKGROUP = 256
#: Of a thread on a GPU. A loop that needs more stays on the host.
_MOST_PRIVATE_BYTES = 64 << 10
#: The statements that a CPU's task must run to be worth handing to another thread.
_GRAIN = 32_768
_MOST_TASKS = 256
#: Stands in for the length of an inner loop that is not known beforehand.
_USUAL_COUNT = 16


def distribute(unit: Unit, spread: Spread, block: Block) -> Block:
    """Makes a kernel of each outermost nest of the host's that is worth it."""
    b = Builder()
    for each in block:
        b.source = each.source
        if each in unit.doomed:
            b.add(each)
            continue
        nest = _nest(unit, each) if isinstance(each, ir.For) else []
        if not nest or not spread(unit, b, nest):
            b.add(traverse.map_blocks(each, partial(distribute, unit, spread)))
    return b.finish()


def vectorize(unit: Unit, body: Block) -> Block:
    """Takes the innermost loop of each nest that suits a CPU's vectors."""
    count = 0

    def block(statements: Block) -> Block:
        nonlocal count
        b = Builder()
        for each in statements:
            before, inner = count, traverse.map_blocks(each, block)
            wide = None
            if isinstance(each, ir.For) and count == before and is_parallel(unit, each):
                wide = vectorized(each, unit.target)
            count += wide is not None
            b.add(*wide or [inner])
        return b.finish()

    return block(body)


def _nest(unit: Unit, loop: ir.For) -> list[ir.For]:
    """The parallel loops, one directly in another, that span a box. They all start at 0."""
    nest: list[ir.For] = []
    while ix.symbols_of(loop.stop).isdisjoint(x.variable for x in nest) and is_parallel(unit, loop):
        nest.append(loop)
        if len(loop.body) != 1 or not isinstance(inner := loop.body[0], ir.For):
            break
        loop = inner
    return nest


def _counts(nest: Sequence[ir.For]) -> list[Index]:
    return [ix.maximum(loop.stop, 0) for loop in nest]


def _iteration(b: Builder, nest: Sequence[ir.For], number: Index, body: Block) -> None:
    for loop, position in zip(nest, ix.unravel(number, _counts(nest)), strict=True):
        b.add(ir.Let(loop.variable, ex.as_expr(position), source=b.source))
    b.add(*body)


def to_grid(unit: Unit, b: Builder, nest: Sequence[ir.For]) -> bool:
    """One thread for each iteration, with the innermost loop on neighbours."""
    assert unit.target.gpu
    total, body = ix.product(_counts(nest)), nest[-1].body
    allocations = [x for x in traverse.statements(body) if isinstance(x, ir.Allocate)]
    private_bytes = sum(x.count * x.variable.type.dtype.size for x in allocations)
    if ix.at_most(total + 1, _FEWEST_ON_GPU) or private_bytes > _MOST_PRIVATE_BYTES:
        return False
    threads = _WORKGROUP
    if isinstance(total, int):
        threads = min(threads, total + -total % unit.target.gpu.wave_size)
    tasks, inside = ix.ceildiv(total, threads), Builder(b.source)
    task, thread = Symbol("workgroup", 0, tasks - 1), Symbol("thread", 0, threads - 1)
    with inside.if_(ex.less(task * threads + thread, total)):
        number = inside.symbol(task * threads + thread, "iteration", 0, total - 1)
        _iteration(inside, nest, number, _with_private_allocas(unit, body))
    kernel, arguments = outline("grid", task, thread, inside.finish(), threads)
    launch(unit, b, kernel, tasks, arguments)
    return True


def _with_private_allocas(unit: Unit, body: Block) -> Block:
    """The host casts a pointer to its stack to a global one, which a device must not."""
    defined = {each.variable for each in traverse.statements(body) if isinstance(each, ir.Let)}
    own: dict[Expr, Expr] = {x: private for x, private in unit.on_stack.items() if x in defined}

    body = traverse.map_statements(body, lambda x: None if unit.is_stack_pointer(x) else x)
    return traverse.rewrite(body, lambda node: own.get(node, node))


def to_threads(unit: Unit, b: Builder, nest: Sequence[ir.For]) -> bool:
    """Each task is a run of iterations. The innermost of several loops is left for vectors."""
    work = _work(nest[:1], frozenset())
    if ix.at_most(work, 2 * _GRAIN):
        return False
    nest = nest[:-1] or nest
    total, step = ix.product(_counts(nest)), unit.target.vector_bytes // unit.target.lane_bytes
    wanted = ix.maximum(ix.minimum(work // _GRAIN, _MOST_TASKS), 1)
    size = ix.maximum(ix.ceildiv(total, wanted), 1)
    is_innermost = not any(isinstance(x, ir.For) for x in traverse.statements(nest[-1].body))
    size = ix.round_up(size, step) if is_innermost else size
    size = size if isinstance(size, int) else b.symbol(size, "run", 1)
    tasks, inside = ix.ceildiv(total, size), Builder(b.source)
    task = Symbol("task", 0, tasks - 1)
    start, stop = task * size, ix.minimum(task * size + size, total)
    if len(nest) == 1:
        inside.add(replace(nest[0], start=start, stop=stop))
    else:
        with inside.loop("iteration", stop, start) as number:
            _iteration(inside, nest, number, nest[-1].body)
    kernel, arguments = outline("tasks", task, Symbol("worker"), inside.finish(), None)
    launch(unit, b, kernel, tasks, arguments)
    return True


def _work(block: Sequence[ir.Stmt], inner: frozenset[object]) -> Index:
    """About how many statements run. `inner` are the variables that are not known beforehand."""
    work: Index = 0
    for each in block:
        inner |= {each.variable} if isinstance(each, ir.Let | ir.For) else set()
        count: Index = 1
        if isinstance(each, ir.For) and inner.isdisjoint(ix.symbols_of(each.stop)):
            count = ix.maximum(each.stop, 0)
        elif isinstance(each, ir.For | ir.While):
            count = _USUAL_COUNT
        work += 1 + count * ix.total(_work(x, inner) for x in traverse.blocks(each))
    return work
