"""Refuses, in Treadle's own terms, a function that its target cannot run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypeAlias

from treadle.errors import ScheduleError
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.nodes import Expr, Function, Stmt
from treadle.ir.text import show_line
from treadle.ir.uniformity import divergent_barrier
from treadle.targets import ptx
from treadle.targets.matrix import INSTRUCTIONS
from treadle.targets.processors import PACKED_MULTIPLY_ADD
from treadle.targets.target import Gpu, Target

#: The statement at fault, or None for the whole function, and the cause with its remedy.
Refusal: TypeAlias = tuple[Stmt | None, str]

#: The families of intrinsics that only some targets have, by how their triples start.
_INTRINSICS = {"amdgcn": "amdgcn", "nvvm": "nvptx", "x86": "x86_64", "aarch64": "aarch64"}


def refuse(function: Function, target: Target, refusals: Iterator[Refusal]) -> None:
    """Raises the first, if there is one."""
    for statement, reason in refusals:
        sources = [statement.source] if statement else traverse.sources(function.body)[:3]
        origin = f" (from {', '.join(sources)})" if any(sources) else ""
        line = f"\n    {show_line(function, statement)}" if statement else ""
        raise ScheduleError(
            f"cannot compile the kernel {function.name}{origin} for {target.name}{line}", reason
        )


def refusals_on_cpu(function: Function, _: Target) -> Iterator[Refusal]:
    if function.workgroup is not None:
        yield None, "It has a workgroup, which only a GPU has. Choose a GPU's target."


def refusals_on_gpu(kernel: Function, target: Target) -> Iterator[Refusal]:
    from treadle.codegen.llvm.device import shared_bytes  # A CPU's compile has no use for it.

    gpu = target.gpu
    assert gpu
    if kernel.workgroup is None:
        yield None, "A GPU runs only kernels that have a workgroup. Bind its loops to threads."
        return
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", kernel.name):
        yield None, "Name it with a letter, and then only letters, digits and underscores."
    if kernel.workgroup > gpu.max_threads:
        cause = f"A workgroup has {kernel.workgroup} threads, but the most is {gpu.max_threads}."
        yield None, f"{cause} Use more workgroups, each with fewer threads."
    if (size := shared_bytes(kernel)) > gpu.shared_bytes:
        cause = f"It needs {size} bytes of shared memory, but the most is {gpu.shared_bytes}."
        yield None, f"{cause} Use smaller tiles."
    for parameter in kernel.parameters:
        if isinstance(parameter, ir.Var) and parameter.type.scope != "global":
            cause = f"Its parameter {parameter.name} points to {parameter.type.scope} memory."
            yield None, f"{cause} Pass a global pointer, or allocate the buffer in the kernel."
    for statement, node in traverse.nodes(kernel.body):
        if reason := _fault(node, kernel.workgroup, target, gpu):
            yield statement, reason
    if found := divergent_barrier(kernel):
        barrier, parting = found
        cause = f"Some threads may not reach it, as they differ at `{show_line(kernel, parting)}`"
        yield barrier, f"{cause}. Move the barrier to where every thread of the workgroup passes."


def refusals_on_ve(function: Function, target: Target) -> Iterator[Refusal]:
    yield from refusals_on_cpu(function, target)
    remedy = "On the Vector Engine, pass a pointer to the elements."
    passed = [each.type for each in function.parameters if isinstance(each, ir.Var)]
    if any(type_ and type_.lanes > 1 for type_ in (*passed, function.returns)):
        yield None, f"It takes or returns a vector. {remedy}"
    for statement, node in traverse.nodes(function.body):
        match node:
            case ir.Intrinsic(type_, name, operands) if name != PACKED_MULTIPLY_ADD:
                if max(each.lanes for each in (type_, *(x.type for x in operands))) > 1:
                    cause = f"The Vector Engine has no {name} for vectors."
                    yield statement, f"{cause} Use the loop IR's own operations."
            case ir.Call(result, _, arguments):
                if any(each and each.type.lanes > 1 for each in (result, *arguments)):
                    yield statement, f"The call takes or returns a vector. {remedy}"


def _fault(node: Stmt | Expr, threads: int, target: Target, gpu: Gpu) -> str | None:
    match node:
        case ir.Reinterpret(ir.Type(scope="global"), ir.Load(pointer=table)) if (
            table.type.scope == "global"
        ):
            return None  # An entry of a table of pointers.
        case ir.Reinterpret(to, value) if to.scope and to.scope != value.type.scope:
            what = f"pointer to {value.type.scope} memory" if value.type.scope else "number"
            return (
                f"A {what} is used as a pointer to {to.scope} memory, which is another address "
                "space. Copy the data there, or keep the pointer's scope."
            )
        case ir.Atomic(pointer=pointer) if pointer.type.scope == "private":
            return "An atomic needs global or shared memory. Use a plain load and store."
        case ir.Intrinsic(name=name) | ir.Call(callee=str(name)) if name.startswith("llvm."):
            if not target.triple.startswith(_INTRINSICS.get(name.split(".")[1], "")):
                return (
                    f"{name} is an instruction of another kind of machine. Use the loop IR's own."
                )
        case ir.Call(callee=str(name)) if name.startswith(ptx.PREFIX):
            if not ptx.has(target, ptx.parse(name)[0]):
                return f"The chip lacks the instruction {name}. Use the loop IR's own statements."
        case ir.Call() | ir.Launch() | ir.FunctionAddress():
            return "A GPU's kernel cannot call a function. Put the function's body in the kernel."
        case ir.MatrixMultiply(_, name, a, b, c):
            if name not in gpu.matrix_instructions:
                others = ", ".join(gpu.matrix_instructions)
                remedy = f"Choose from {others}." if others else "Use multiply-adds."
                return f"The chip lacks the matrix instruction {name}. {remedy}"
            if (given := (a.type, b.type, c.type)) != (wanted := INSTRUCTIONS[name].operand_types):
                takes, got = (", ".join(map(str, types)) for types in (wanted, given))
                return f"{name} takes {takes} in each lane, not {got}."
            if threads % gpu.wave_size:
                return f"{name} needs whole waves. Use a multiple of {gpu.wave_size} threads."
    return None
