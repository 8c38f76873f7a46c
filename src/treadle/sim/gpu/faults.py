"""Puts a fault into words."""

from __future__ import annotations

from treadle.errors import SimulationError, whence
from treadle.ir.device import Span
from treadle.sim.gpu.kernel import Step
from treadle.sim.gpu.launch import Run
from treadle.sim.gpu.records import Cause, Core, Fault, Region, Scope
from treadle.sim.llvm.accesses import Access, Kind

_VERBS = {Kind.LOAD: "loads", Kind.STORE: "stores", Kind.ATOMIC: "atomically accesses"}
_PAST = {Kind.LOAD: "loaded", Kind.STORE: "stored", Kind.ATOMIC: "atomically accessed"}


def describe(run: Run) -> SimulationError:
    fault = run.fault.tolist()
    step, other = run.kernel.sites[fault[Fault.SITE]], fault[Fault.OTHER_THREAD]
    source = step.source
    match Cause(fault[Fault.CAUSE]):
        case Cause.BAD_ACCESS:
            title, deed, remedy, source = _bad_access(run, step)
        case Cause.RACE:
            title, deed, remedy = _race(run, step.accesses[0].access)
        case Cause.UNINITIALISED:
            title = "read of uninitialised shared memory"
            deed = _deed(run, step.accesses[0].access, fault[Fault.OFFSET])
            remedy = "No thread of the workgroup has stored there. Store first, then add a barrier."
        case Cause.DIVERGENCE:
            rival = run.kernel.sites[fault[Fault.OTHER_ACTION]]
            waits = min(step, rival, key=lambda each: _BLAME.index(each.what))
            title, source = f"divergent {waits.what.removeprefix('a ')}", waits.source
            elsewhere = rival.what.replace("a ", "another ", rival.what == step.what)
            deed = f"reaches {step.what}{whence(step.source)}, "
            deed += f"but thread {other} reaches {elsewhere}{whence(rival.source)}"
            whole = "workgroup" if waits.what == "a barrier" else "wave"
            remedy = f"The whole {whole} must reach it. Move it out of the branch or the loop."
        case Cause.ABSENT_LANE:
            title = "incomplete wave"
            deed = f"reaches {step.what} that needs lane {other}, which its wave lacks"
            remedy = f"Give the workgroup a multiple of {run.core[Core.WAVE_SIZE]} threads."
        case _:
            title = "unequal copies of a matrix operand"
            deed = f"holds other values of {'AB'[fault[Fault.OTHER_ACTION]]} than lane {other}"
            remedy = "On this chip every 16 lanes must hold the same fragments of A and B."
    return SimulationError(
        f"{title} in kernel {run.kernel.device.name}{whence(source)}",
        f"Thread {fault[Fault.THREAD]} of workgroup {run.core[Core.WORKGROUP]} {deed}.",
        remedy,
    )


#: Where threads part ways, the first of these is the likeliest to be under the branch.
_BLAME = ("a shuffle", "a matrix instruction", "a barrier", "the kernel's end")


def _deed(run: Run, access: Access, offset: int) -> str:
    return f"{_VERBS[access.kind]} {access.width} bytes {_place(run, offset)}"


def _place(run: Run, offset: int) -> str:
    number = int(run.fault[Fault.REGION])
    if number < 0:
        return f"at {offset:#x}, through a pointer that comes from no buffer"
    buffer, size = run.buffers[number], run.regions[number, Region.SIZE]
    argument = run.arguments[number] if number < len(run.arguments) else None
    name = argument.name if isinstance(argument, Span) else buffer.name
    kind = "buffer" if buffer.scope is Scope.GLOBAL else f"{buffer.scope.name.lower()} array"
    return f"at byte {offset} of the {kind} {name!r}, which has {size} bytes"


def _bad_access(run: Run, step: Step) -> tuple[str, str, str, str]:
    """One check covers several accesses. This finds the first that is to blame."""
    number, start = int(run.fault[Fault.REGION]), int(run.fault[Fault.OFFSET])
    size = run.regions[number, Region.SIZE] if number >= 0 else 0
    for access, displacement in step.accesses:
        if not 0 <= start + displacement <= size - access.width:
            deed = _deed(run, access, start + displacement)
            return "out-of-bounds access", deed, "Mask the access, or fix its index.", access.source
    access, displacement = step.accesses[0]
    remedy = (
        f"The access claims an alignment of {access.alignment}. Align the buffer and the index."
    )
    return "misaligned access", _deed(run, access, start + displacement), remedy, access.source


def _race(run: Run, access: Access) -> tuple[str, str, str]:
    fault = run.fault.tolist()
    scope = run.buffers[fault[Fault.REGION]].scope.name.lower()
    deed = _deed(run, access, fault[Fault.OFFSET])
    rival, did = f"Thread {fault[Fault.OTHER_THREAD]}", _PAST[Kind(fault[Fault.OTHER_ACTION])]
    if fault[Fault.OTHER_EPOCH] == run.core[Core.EPOCH]:
        remedy = f"{rival} {did} there, with no barrier in between. Add one, or use atomics."
    else:
        started = run.first_epochs[: run.core[Core.WORKGROUP]]
        workgroup = started.searchsorted(fault[Fault.OTHER_EPOCH], "right") - 1
        remedy = (
            f"{rival} of workgroup {workgroup} {did} there, and workgroups run in any order. "
            "Use atomics, or a second kernel."
        )
    return f"race on {scope} memory", deed, remedy
