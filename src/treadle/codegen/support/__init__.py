"""The native runtime, in loop IR: contexts, memory and the thread pool.

It is compiled with each model, so loading an artifact compiles nothing. A process runs the first
copy that it loads for each `abi.VERSION`. All state is on the heap.
"""

from functools import cache

from treadle.codegen.support import context, memory, pool, signals, teams
from treadle.ir.nodes import Function
from treadle.targets import Target


@cache
def support_functions(target: Target) -> tuple[Function, ...]:
    routines = (*context.ROUTINES, *memory.ROUTINES, *pool.ROUTINES, *teams.ROUTINES, signals.poll)
    return tuple(routine.build(target) for routine in routines)
