"""Has x86 take subnormal numbers as zero inside the kernels that ask for it.

Each task sets the mode of its own thread and puts the old one back. So it holds on any thread of
any pool, and no code but the kernel and its tiles ever runs in it.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Block, Function, Stmt
from treadle.targets.target import Target

#: The bits of MXCSR that flush results and operands.
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 1 << 15, 1 << 6
_GET_MODE, _SET_MODE = "llvm.x86.sse.stmxcsr", "llvm.x86.sse.ldmxcsr"


def with_flushing(function: Function, target: Target) -> Function:
    """Comes after polls are added. Other processors are not slowed, and keep their mode."""
    if not function.may_flush or not target.triple.startswith("x86_64"):
        return function
    b = Builder()
    modes = b.allocate(DType.u32, [2], "modes")
    b.call(_GET_MODE, modes.address(0))
    b.write(modes, [1], ex.apply("or", modes.load(0), _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO))
    leave, enter = (ir.Call(None, _SET_MODE, (modes.address(n),)) for n in range(2))

    def guarded(block: Block) -> Block:
        statements: list[Stmt] = []
        for each in block:
            if isinstance(each, ir.Return):
                statements += leave, each
            elif is_poll(each):
                statements += leave, each, enter
            else:
                statements.append(traverse.map_blocks(each, guarded))
        return tuple(statements)

    return replace(function, body=(*b.finish(), enter, *guarded(function.body), leave))


def is_poll(statement: Stmt) -> bool:
    """It may run the caller's signal handlers."""
    match statement:
        case ir.Call(callee=ir.Load(offset=offset)):
            return offset == Context.POLL.value
    return False
