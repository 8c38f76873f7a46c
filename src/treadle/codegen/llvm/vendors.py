"""How LLVM spells, for each vendor, what only a GPU has."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.syntax import Value, integer
from treadle.frozen import frozen
from treadle.ir.nodes import Scope


@frozen
class Vendor:
    convention: str
    #: The type of a pointer into each scope.
    pointers: Mapping[Scope, str]
    #: The intrinsics that give the numbers of the workgroup and of the thread in it.
    task: str
    thread: str
    #: The kernel's attributes, given its threads and its resident workgroups.
    attributes: str
    #: What follows the function in its module.
    trailer: tuple[str, ...]
    #: The most bytes of shared memory that a kernel may have without its launch asking for them.
    static_shared: float
    barrier: Callable[[Code], None]
    #: The i32 that another lane has.
    exchange: Callable[[Code, Value, Value], Value]


def call(code: Code, name: str, returns: str, *operands: Value) -> Value:
    """An intrinsic that stays in its place, since other threads take part in it."""
    callee = code.declare(name, returns, *operands)
    return code.here(returns, f"call {returns} {callee}({', '.join(map(str, operands))})")


def _amd_barrier(code: Code) -> None:
    # The instruction alone orders no memory.
    code.do('fence syncscope("workgroup") release')
    call(code, "llvm.amdgcn.s.barrier", "void")
    code.do('fence syncscope("workgroup") acquire')


def _amd_exchange(code: Code, value: Value, lane: Value) -> Value:
    if code.target.cpu.startswith("gfx11") and "wavefrontsize64+" in code.target.features:
        # Here the instruction reaches only the lane's own half of the wave.
        return call(code, "llvm.amdgcn.wave.shuffle.i32", "i32", value, lane)
    byte = code.binary("shl", lane, integer(2, "i32"))
    return call(code, "llvm.amdgcn.ds.bpermute", "i32", byte, value)


def _nvidia_barrier(code: Code) -> None:
    call(code, "llvm.nvvm.barrier.cta.sync.aligned.all", "void", integer(0, "i32"))


def _nvidia_exchange(code: Code, value: Value, lane: Value) -> Value:
    members, last_lane = integer(-1, "i32"), integer(31, "i32")
    return call(code, "llvm.nvvm.shfl.sync.idx.i32", "i32", members, value, lane, last_lane)


_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"

AMD = Vendor(
    convention="amdgpu_kernel",
    pointers={"global": _GLOBAL, "shared": _SHARED, "private": "ptr addrspace(5)"},
    task="llvm.amdgcn.workgroup.id.x",
    thread="llvm.amdgcn.workitem.id.x",
    attributes='"amdgpu-flat-work-group-size"="{0},{0}" "uniform-work-group-size"="true"',
    # Version 6, LLVM's default, needs ROCm 6.3.
    trailer=(
        "!llvm.module.flags = !{!0}",
        '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}',
    ),
    static_shared=math.inf,
    barrier=_amd_barrier,
    exchange=_amd_exchange,
)
NVIDIA = Vendor(
    convention="ptx_kernel",
    pointers={"global": _GLOBAL, "shared": _SHARED, "private": "ptr"},
    task="llvm.nvvm.read.ptx.sreg.ctaid.x",
    thread="llvm.nvvm.read.ptx.sreg.tid.x",
    # Unless it is told how many workgroups are enough, ptxas may spill to make room for more.
    attributes='"nvvm.reqntid"="{0}" "nvvm.minctasm"="{1}"',
    trailer=(),
    static_shared=48 << 10,
    barrier=_nvidia_barrier,
    exchange=_nvidia_exchange,
)
