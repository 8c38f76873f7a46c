"""How hard LLVM's back end works on a function. Much of it would only repeat what emission did."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from treadle.codegen.llvm.statements import is_crowded
from treadle.codegen.subnormals import is_poll
from treadle.ir import abi, traverse
from treadle.ir import nodes as ir
from treadle.targets.target import Target

#: LLVM's optimizations take quadratic time in an entry with more launches and checks than this,
#: and they only save nanoseconds between two kernels.
_MOST_OPTIMIZED_STEPS = 300
#: The same for an entry without a loop, each of whose steps runs once.
_MOST_STRAIGHT_STEPS = 48

#: The options that leave out a pass. Each is a plain switch, so its usual value restores it.
_STRENGTH_REDUCTION = ("disable-lsr",)
_TIDYING = (
    *("disable-machine-cse", "disable-machine-sink", "disable-postra-machine-sink"),
    *("disable-early-taildup", "disable-tail-duplicate", "disable-constant-hoisting"),
)
SWITCHES = _STRENGTH_REDUCTION + _TIDYING


class Effort(NamedTuple):
    level: int = 2
    #: Those of `SWITCHES` that are on.
    switches: tuple[str, ...] = ()


def effort_for(function: ir.Function, target: Target) -> Effort:
    kinds = Counter(map(type, traverse.statements(function.body)))
    steps = kinds[ir.Launch] + kinds[ir.Return]
    most = _MOST_OPTIMIZED_STEPS if kinds[ir.For] + kinds[ir.While] else _MOST_STRAIGHT_STEPS
    if function.is_cold or (function.name == abi.ENTRY and steps > most):
        return Effort(0)
    if not target.triple.startswith("x86_64"):
        return Effort()
    # Level 2 only adds a second scheduler, and these processors reorder by themselves.
    return Effort(1, _TIDYING if _addresses_matter(function) else SWITCHES)


def _addresses_matter(function: ir.Function) -> bool:
    """Not if the time goes to what the loops call, unless one of them is short of registers."""
    loops = [x for x in traverse.statements(function.body) if isinstance(x, ir.For | ir.While)]
    inside = (each for loop in loops for each in traverse.statements(loop.body))
    calls = (each for each in inside if isinstance(each, ir.Call) and not is_poll(each))
    if all((traverse.callee(call) or "").startswith("llvm.") for call in calls):
        return True
    return any(isinstance(loop, ir.For) and is_crowded(loop) for loop in loops)
