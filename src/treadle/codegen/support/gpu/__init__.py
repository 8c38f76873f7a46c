"""The native runtime for a GPU, in loop IR: the context that a model's entry is given.

The entry runs on the host in every call, but its launches are only recorded. They go to the
stream together when something must follow them: a copy, a read, or the end of the run. So what
changes between calls, be it a pointer or a size, is seen as a changed word of a known sequence
of kernels, and costs one update of a graph's node.

The same code serves both vendors, through the tables of `layout.Gpu`.
"""

from functools import cache

from treadle.codegen.support import signals
from treadle.codegen.support.gpu import blocks, driver, graphs, launches, profiles, queues
from treadle.ir.nodes import Function
from treadle.targets import Target


@cache
def gpu_support_functions(host: Target) -> tuple[Function, ...]:
    parts = blocks, driver, graphs, launches, profiles, queues
    routines = (*(routine for part in parts for routine in part.ROUTINES), signals.poll)
    return tuple(routine.build(host) for routine in routines)
