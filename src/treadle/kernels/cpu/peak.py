"""A kernel of nothing but multiply-adds in registers, against which others are measured."""

from __future__ import annotations

from functools import reduce

from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.nodes import Function, Var
from treadle.ir.program import LaunchSite, Program
from treadle.kernels.cpu.dots import F32, choose_dot
from treadle.targets.target import Target

TASKS, STEPS = 256, 8192


def peak_program(target: Target, steps: int | None = None, *, of_bytes: bool = False) -> Program:
    """It has no inputs or outputs. By default, its one launch takes a few milliseconds."""
    steps = steps or STEPS
    lanes, chains = target.vector_bytes // 4, target.vector_registers * 3 // 4
    task, thread = Symbol("task"), Symbol("thread")
    b = Builder("peak")
    half = b.let(ex.splat(ex.mul(ex.convert(ex.as_expr(task % 2 + 1), DType.f32), 0.25), lanes))
    dot = choose_dot(target, "f32", DType.u8) if of_bytes else F32
    factor = ex.reinterpret(half, ir.Type(dot.total, lanes))
    totals = [b.variable(ex.add(factor, chain)) for chain in range(chains)]
    with b.loop("step", steps):
        for total in totals:
            b.assign(
                total,
                dot.accumulate(total, total, factor) if of_bytes else ex.fma(total, half, half),
            )
    # No task has this number, but the compiler cannot know that, and so must work the sums out.
    result = ex.reduce_lanes("add", reduce(ex.add, totals[1:], ex.as_expr(totals[0])))
    with b.if_(ex.both(ex.apply("lt", result, 0), ex.apply("eq", task, TASKS))):
        b.call("llvm.trap")
    kernel = Function("peak", (task, thread), b.finish(), is_kernel=True)

    words = ir.pointer_to(DType.i64)
    context, *unused = (Var(words, name) for name in ("context", "weights", "inputs", "outputs"))
    body = ir.Launch(context, kernel.name, TASKS, (), 0), ir.Return(ex.as_expr(abi.OK))
    entry = Function(abi.ENTRY, (context, *unused), body, ir.I64)
    site = LaunchSite(kernel.name, (), 2 * dot.group * lanes * chains * steps * TASKS)
    return Program((entry, kernel), (), (), (), 0, (), (site,))
