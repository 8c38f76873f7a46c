"""Translates and launches a kernel of the gpu dialect, as a GPU's workgroups or a CPU's tasks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle.frontends.mlir import checks
from treadle.frontends.mlir.hoisting import kernel_versions
from treadle.frontends.mlir.launches import launch, per_thread_scratch
from treadle.frontends.mlir.syntax import Operation, Value
from treadle.frontends.mlir.translator import Kernel, Translator
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Block, Expr, Scope
from treadle.loops import lockstep, predication
from treadle.loops.outlining import outline

#: Translates the kernel's operations.
Body: TypeAlias = Callable[[Kernel], None]

#: A GPU's workgroup has a fixed size. One that is found at run time takes the next of these.
_CAPACITIES = 64, 256, 1024
#: As wide as any GPU's, so that every shuffle that a GPU can do is one that a CPU can.
_CPU_WAVE_SIZE = 64
_FEWER = "Use more workgroups, each with fewer threads."


def run_on_gpu(t: Translator, name: str, grid: Shape, block: Shape, body: Body) -> None:
    gpu, threads, fewer = t.unit.target.gpu, ix.product(block), 0
    assert gpu
    too_many = _too_many(threads, gpu.max_threads)
    if ix.at_most(gpu.max_threads + 1, threads):
        raise t.error("".join(map(str, too_many)), _FEWER)
    for capacity in [max(threads, 1)] if isinstance(threads, int) else _CAPACITIES:
        kernel, statements = _translate(t, grid, block, body, capacity, gpu.wave_size, capacity)
        if not fewer:
            t.require(ex.less(threads, gpu.max_threads + 1), *too_many, f". {_FEWER}")
        is_chosen = ex.both(ex.less(fewer, threads), ex.less(threads, capacity + 1))
        _launch_versions(t, name, kernel, statements, is_chosen, _launch_workgroups)
        if ix.at_most(threads, capacity):
            return
        fewer = capacity


def run_on_cpu(t: Translator, name: str, grid: Shape, block: Shape, body: Body) -> None:
    threads = ix.product(block)
    capacity = max(threads, 1) if isinstance(threads, int) else _CAPACITIES[-1]
    kernel, statements = _translate(t, grid, block, body, capacity, _CPU_WAVE_SIZE, 0)
    if kernel.relies_on_capacity:
        t.require(ex.less(threads, capacity + 1), *_too_many(threads, capacity), f". {_FEWER}")
    has_work = ex.both(ex.less(0, threads), ex.less(0, ix.product(grid)))
    _launch_versions(t, name, kernel, statements, has_work, _launch_tasks)


def _too_many(threads: Index, most: int) -> tuple[str | Index, ...]:
    return "a workgroup has ", threads, f" threads, but the most is {most}"


def _translate(
    t: Translator, grid: Shape, block: Shape, body: Body, capacity: int, wave_size: int, padded: int
) -> tuple[Kernel, Block]:
    """Unless it is 0, `padded` threads run. The spare ones are past the end of the block."""
    scopes: dict[tuple[Value, tuple[Operation, ...]], set[Scope]] = {}
    calls, operations, ranges = t.calls, t.operations, t.unit.ranges
    while True:
        task = Symbol("workgroup", 0, ix.product(grid) - 1)
        thread = Symbol("thread", 0, (padded or ix.product(block)) - 1)
        t.kernel = kernel = Kernel(grid, block, task, thread, capacity, wave_size, scopes)
        for place, sizes, least in [
            (kernel.block_ids, grid, 0),
            (kernel.thread_ids, block, padded),
        ]:
            for coordinate, size in zip(place, sizes, strict=True):
                ranges.note(coordinate, 0, max(ranges.high(size), least) - 1)
        t.calls, t.operations = [], 0
        with t.b.capture() as statements:
            body(kernel)
        t.kernel, t.calls, t.operations = None, calls, operations
        if not kernel.is_stale:
            return kernel, (*kernel.allocations.finish(), *statements)


def _launch_versions(
    t: Translator,
    name: str,
    kernel: Kernel,
    statements: Block,
    condition: Expr | None,
    run: Callable[[Translator, str, Kernel, Block], None],
) -> None:
    """The one without checks, where a test on the host shows that they would pass."""
    places = {kernel.task: kernel.grid[::-1], kernel.thread: kernel.block[::-1]}
    before, test, fast, checked = kernel_versions(t.unit, statements, places)
    t.b.add(*before)
    with t.b.if_(condition):
        with t.b.if_(test):
            run(t, name, kernel, fast)
        if test:
            with t.b.else_():
                run(t, name, kernel, checked)


def _launch_workgroups(t: Translator, name: str, kernel: Kernel, statements: Block) -> None:
    if checks.can_fail(statements) and any(map(predication.has_meeting, statements)):
        statements = checks.confined(t.unit, statements)
    statements = predication.with_whole_waves(statements)
    if is_real := ex.less(kernel.thread, ix.product(kernel.block)):
        statements = predication.without_surplus(statements, is_real)
    function, arguments = outline(name, kernel.task, kernel.thread, statements, kernel.capacity)
    launch(t.unit, t.b, function, ix.product(kernel.grid), arguments)


def _launch_tasks(t: Translator, name: str, kernel: Kernel, statements: Block) -> None:
    worker, stride = Symbol("worker"), Symbol("scratch_stride")
    own = ir.Var(ir.pointer_to(DType.u8), "own")
    threads = ir.For(kernel.thread, 0, ix.product(kernel.block), statements, source=t.b.source)
    body, size = lockstep.whole_workgroup(threads, kernel.wave_size, own)
    t.unit.parallel.add(kernel.thread)
    t.b.add(ir.Let(stride, ex.as_expr(size), source=t.b.source))
    with per_thread_scratch(t, stride) as scratch:
        start = ir.Let(own, ex.address(scratch, worker * stride), source=t.b.source)
        function, arguments = outline(name, kernel.task, worker, (start, *body), None)
        launch(t.unit, t.b, function, ix.product(kernel.grid), arguments)
