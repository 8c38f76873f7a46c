"""Contexts, and the call of a model's entry: the functions that `ir.abi` offers to a caller."""

from __future__ import annotations

from treadle.codegen.support import linux, memory, pool, signals, teams
from treadle.codegen.support.layout import Block, Call, Runtime
from treadle.codegen.support.words import WORD, WordBuilder, eq, ne, routine
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir.abi import Context
from treadle.ir.index import Index

_TABLE = {
    Context.PARALLEL_FOR: pool.parallel_for,
    Context.RESERVE: memory.reserve,
    Context.ALLOCATE: memory.allocate,
    Context.FREE: memory.free,
    Context.COPY: memory.copy,
    Context.POLL: signals.poll,
}


@routine(abi.CREATE_RUNTIME, is_cold=True)
def _create_runtime(b: WordBuilder, processors: Index, interpreter: Index) -> None:
    runtime = b.result("calloc", int(Runtime.WORDS), WORD)
    b.return_if(eq(runtime, 0))
    b.set(runtime, Runtime.PROCESSORS, ex.apply("min", processors, abi.MAX_THREADS))
    b.set(runtime, Runtime.INTERPRETER, interpreter)
    b.return_(runtime)


@routine(abi.CREATE_CONTEXT, is_cold=True)
def _create_context(b: WordBuilder, runtime: Index, threads: Index) -> None:
    context = b.result("calloc", int(Call.WORDS), WORD)
    b.return_if(eq(context, 0))
    for field, function in _TABLE.items():
        b.set(context, field, function.address)
    b.set(context, Context.THREADS, ex.apply("min", threads, abi.MAX_THREADS))
    b.set(context, Call.RUNTIME, runtime)
    b.set(context, Call.INTERPRETER, b.get(runtime, Runtime.INTERPRETER))
    b.set(context, Call.NEXT_BLOCK, memory.ring_of(context))
    b.set(context, Call.PREVIOUS_BLOCK, memory.ring_of(context))
    b.return_(context)


@routine(abi.DESTROY_CONTEXT, is_cold=True)
def _destroy_context(b: WordBuilder, context: Index) -> None:
    linux.unmap(b, b.get(context, Call.ARENA), b.get(context, Call.ARENA_BYTES))
    b.call("free", context)


@routine(abi.CALL)
def _call(
    b: WordBuilder,
    context: Index,
    entry: Index,
    weights: Index,
    inputs: Index,
    outputs: Index,
    ranks: Index,
    profile: Index,
) -> None:
    b.set(context, Call.PROFILE, profile)
    with signals.without_lock(b, context):
        given = b.result(ex.as_expr(entry), context, weights, inputs, outputs)
        is_stopped = ne(b.get(context, Context.STOPPED), 0)
        status = b.word(ex.select(is_stopped, ex.as_expr(abi.STOPPED), given))
        teams.disband(b, context)

        with b.if_(eq(status, abi.OK)):
            position = b.variable(ex.as_expr(0), "position")
            with b.loop("output", b.get(ranks, 0)) as output:
                memory.unlink(b, b.get(outputs, b.word(position)))
                b.assign(position, ex.add(position, 1 + b.get(ranks, 1 + output)))
        ring = memory.ring_of(context)
        header = b.variable(ex.as_expr(b.get(ring, Block.NEXT)), "header")
        with b.while_(ne(header, ring)):
            memory.free(b, context, ex.add(header, memory.HEADER))
            b.assign(header, b.get(ring, Block.NEXT))
    b.return_(status)


ROUTINES = (_create_runtime, _create_context, _destroy_context, _call)
