"""Reports a function that could not be compiled, and saves what it takes to try again."""

from __future__ import annotations

import platform
import shlex
import tempfile
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from treadle.codegen.families import rules_of
from treadle.codegen.limits import refuse
from treadle.codegen.lower import deep_recursion, lower_to_llvm
from treadle.codegen.objects import LlvmText
from treadle.codegen.protocol import Job
from treadle.errors import CompileFailure, Error, InternalError, TargetError
from treadle.ir import nodes as ir
from treadle.ir import traverse, verifier
from treadle.ir.pass_runner import Passes
from treadle.ir.program import Program
from treadle.ir.text import show
from treadle.targets import MathMode, Target, list_targets, parse_target
from treadle.targets.gpus import CHIPS

_SOURCES_SHOWN = 6


def failure(job: Job, cause: str, callees: Sequence[ir.Function] = ()) -> CompileFailure:
    """`callees` are functions that the job's own disagrees with."""
    function = job.function
    sources = [] if isinstance(function, LlvmText) else traverse.sources(function.body)
    if len(sources) > _SOURCES_SHOWN:
        sources[_SOURCES_SHOWN:] = [f"{len(sources) - _SOURCES_SHOWN} more"]
    origin = f" (from {', '.join(sources)})" if sources else ""
    stage, llvm_ir = ("verify", "") if callees else _lower_again(job)
    heading = f"cannot compile {function.name}{origin} for {job.target.name}, in the pass {stage}"

    files = {"error.txt": f"{heading}\n{cause}\n", "kernel.ll": llvm_ir}
    if not isinstance(function, LlvmText):
        # The fault may be in the very step that makes a file. The others are still worth having.
        with suppress(Exception):
            files |= {"kernel.tir": show([function, *callees]), "replay.sh": _replay(job)}
    try:
        folder = _save(files | {"versions.txt": _versions()})
        remedy = f"Please report it, with the files in {folder}."
    except OSError as error:
        folder, remedy = None, f"Please report it. A reproducer could not be saved: {error}."
    details = textwrap.indent(f"{cause.strip()}\nThis is a fault in Treadle. {remedy}", "  ")
    return CompileFailure(f"{heading}\n{details}", cause, folder)


def verify_program(program: Program, target: Target, math: MathMode) -> None:
    """Checks the calls, which no one function's compile can, and refuses kernels at once."""
    functions = program.functions
    for caller in functions:
        try:
            verifier.verify_calls(functions, [caller], is_whole=program.is_whole)
        except InternalError as error:
            names = {caller.name, *traverse.callees(caller.body)}
            callees = [each for each in functions if each.name in names and each is not caller]
            raise failure(Job(caller, target, math, False), str(error), callees) from None
    for kernel in (each for each in functions if each.workgroup is not None):
        try:
            verifier.verify(kernel)
        except InternalError as error:
            raise failure(Job(kernel, target, math, False), str(error)) from None
        refuse(kernel, target, rules_of(target).refusals(kernel, target))


def _lower_again(job: Job) -> tuple[str, str]:
    """The pass that fails, and the LLVM IR. What does not fail here can only be LLVM's part."""
    if isinstance(job.function, LlvmText):
        return "llvm", job.function.text
    passes = Passes()
    try:
        with deep_recursion():
            return "llvm", lower_to_llvm(job.function, job.target, job.math, passes)
    except Error:
        return passes.current, ""


def _save(files: dict[str, str]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="treadle-reproducer-"))
    for name, text in files.items():
        if text:
            (folder / name).write_text(text, "utf-8", "backslashreplace")
    return folder


def _replay(job: Job) -> str:
    flags = ["--target", _spelling(job.target), "--math", job.math]
    flags += ["--no-vectorize"] * (job.target.most_lanes == 1)
    return shlex.join(["treadle", "compile", "kernel.tir", *flags]) + "\n"


def _spelling(target: Target) -> str:
    """A name that means the same on any machine, which `cpu` does not."""
    if target.cpu in CHIPS or target.name in [each.name for each in list_targets()[1:]]:
        return target.name
    name = f"llvm -mtriple={target.triple} -mcpu={target.cpu}"
    try:
        usual = parse_target(name).features
    except TargetError:
        return target.name
    changes = [f"-{each}" for each in sorted(usual - target.features)]
    changes += [f"+{each}" for each in sorted(target.features - usual)]
    return f"{name} -mattr={','.join(changes)}" if changes else name


def _versions() -> str:
    from importlib.metadata import version  # Like LLVM, it takes long to import.

    from llvmlite.binding import llvm_version_info

    lines = [f"{name} {version(name)}" for name in ("treadle", "llvmlite", "numpy")]
    lines += [f"LLVM {'.'.join(map(str, llvm_version_info))}"]
    lines += [f"Python {platform.python_version()}", platform.platform()]
    return "\n".join(lines) + "\n"
