"""`lower` and `build`: the pipeline from a schedule to a loaded artifact."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

from treadle import artifact
from treadle.artifact import Artifact, cache
from treadle.codegen.device import PendingKernels
from treadle.codegen.objects import CompiledObject, ForeignCode
from treadle.codegen.polls import with_polls
from treadle.codegen.signatures import wrong_calls
from treadle.codegen.workers import Pending, Workers
from treadle.errors import InputError, InternalError, TargetError
from treadle.ir.verifier import verify_calls
from treadle.module import Module, resolve_threads
from treadle.objects.linker import link
from treadle.runtime import check_device
from treadle.schedule.language.schedule import Schedule
from treadle.schedule.program.function import Lowered, lower_schedule
from treadle.schedule.refusals import refusal
from treadle.targets import Target, host_target, parse_target

__all__ = ["BuiltFunction", "build", "lower"]


class BuiltFunction(Module):
    """A module of one function, which still knows its loop IR."""

    def __init__(self, built: Artifact, threads: int, device: str | None, lowered: Lowered) -> None:
        super().__init__(built, threads, device)
        self._lowered = lowered

    def get_source(self, fmt: str = "ll") -> str:
        """The LLVM IR ("ll") or the assembly ("asm"). For a GPU, that of the kernels."""
        if fmt not in ("", "ll", "asm", "s"):
            raise InputError(f"there is no source in the format {fmt!r}. Use 'll' or 'asm'.")
        with Workers() as workers:
            if self.target.gpu:
                objects = _kernels(workers, self._lowered, self.target, want_text=True).objects()
            else:
                objects = _compile(workers, self._lowered, self.target, want_text=True)
        return "\n".join(each.llvm_ir if fmt in ("", "ll") else each.assembly for each in objects)


def lower(
    inp: Schedule,
    args: Sequence[Any],
    name: str = "main",
    binds: Mapping[Any, Any] | None = None,
    simple_mode: bool = False,
    target: str = "cpu",
    bounds_checks: bool = True,
) -> Lowered:
    """The schedule as loop IR, to print. It is always simple, whatever `simple_mode` is."""
    return lower_schedule(inp, args, name, binds or {}, parse_target(target), bounds_checks)


def build(
    inputs: Schedule | Lowered,
    args: Sequence[Any] = (),
    target: str = "cpu",
    device: str | None = None,
    name: str = "default_function",
    binds: Mapping[Any, Any] | None = None,
    threads: int | None = None,
    bounds_checks: bool = True,
) -> BuiltFunction:
    """Compiles a schedule to a function of `args`, which writes its results in place.

    What `lower` gave keeps the arguments, the name and the checks that it has.
    """
    machine = parse_target(target)
    threads = resolve_threads(threads, machine)
    check_device(device, machine)
    lowered = (
        _lowered_for(inputs, machine)
        if isinstance(inputs, Lowered)
        else lower_schedule(inputs, args, name, binds or {}, machine, bounds_checks)
    )

    def compile_for_gpu(file: BinaryIO) -> None:
        verify_calls(lowered.program.functions)
        with Workers() as workers:
            functions = with_polls(lowered.program, machine)
            on_host = [each for each in functions if each.workgroup is None]
            host = workers.submit(on_host, host_target(), "default")
            kernels = _kernels(workers, lowered, machine).result()
            code = [(each.name, each.code) for each in host.result()]
        artifact.write(
            file, lowered.program, machine, "default", lambda: code, tuple, lambda: kernels
        )

    def compile_for_cpu(file: BinaryIO) -> None:
        with Workers() as workers:
            from treadle.codegen.support import support_functions  # while the workers start

            support = workers.submit(support_functions(machine), machine, "default")
            objects = _compile(workers, lowered, machine)
            runtime = [(each.name, each.code) for each in support.result()]
        code, own = [(each.name, each.code) for each in objects], len(lowered.program.functions)
        artifact.write(
            file,
            lowered.program,
            machine,
            "default",
            lambda: code,
            lambda: runtime,
            llvm_ir=lambda: [(each.name, each.llvm_ir) for each in objects[:own]],
        )

    parts = {"exports": repr(lowered.program.exports), "imports": list(lowered.imports)}
    parts["checks"] = repr(lowered.program.checks)
    key = cache.key(repr(lowered), parts, machine)
    built = cache.get_or_build(key, compile_for_gpu if machine.gpu else compile_for_cpu)
    return BuiltFunction(built, threads, device, lowered)


def _kernels(
    workers: Workers, lowered: Lowered, target: Target, want_text: bool = False
) -> PendingKernels:
    on_device = [each for each in lowered.program.functions if each.workgroup is not None]
    pending = PendingKernels(workers, on_device, target, "default", want_text)
    _blame_intrinsics(pending, lowered)
    return pending


def _lowered_for(lowered: Lowered, target: Target) -> Lowered:
    if replace(lowered.target, name=target.name) != target:
        raise TargetError(
            f"{lowered.name} was lowered for {lowered.target.name}, not for {target.name}. "
            "Give lower the same target=, or give build the schedule."
        )
    return lowered


def _compile(
    workers: Workers, lowered: Lowered, target: Target, want_text: bool = False
) -> list[CompiledObject]:
    verify_calls(lowered.program.functions)
    functions = with_polls(lowered.program, target)
    own = workers.submit(functions, target, "default", want_text=want_text)
    imported: list[tuple[Pending, str]] = []
    for n, (text, source) in enumerate(lowered.imports.items()):
        code = ForeignCode(f"{lowered.name}.import{n}", text)
        imported.append((workers.submit([code], target, "default", want_text=want_text), source))
    _blame_intrinsics(own, lowered)
    objects = own.result()
    # Where two imports define a function, the linker takes the later one.
    defined = {each.name for each in objects}
    is_loadable = target.triple == host_target().triple
    for pending, source in imported:
        objects += _imported_object(pending, source, defined if is_loadable else None)
    if is_loadable:
        _check_symbols(objects, lowered)
    for name, cause in wrong_calls(lowered.program.functions, objects):
        remedy = "Pass one argument of each type. Sizes and strides are int32 until astype."
        raise refusal(f"call {name}", cause, remedy, lowered.externs.get(name, ""))
    return objects


def _blame_intrinsics(pending: Pending | PendingKernels, lowered: Lowered) -> None:
    """If LLVM fails where there are intrinsics that the user named, those are the likely cause."""
    intrinsics = [name for name in lowered.externs if name.startswith("llvm.")]
    if intrinsics and (cause := pending.failure()):
        remedy = "Check the name, the types of the arguments, and that the target has it."
        source = lowered.externs[intrinsics[0]]
        raise refusal(f"call {', '.join(intrinsics)}", f"LLVM says: {_gist(cause)}", remedy, source)


def _imported_object(
    pending: Pending, source: str, defined: set[str] | None
) -> list[CompiledObject]:
    """`defined` is None for another machine, whose own linker must find what is wrong."""
    action = "import LLVM IR"
    if cause := pending.failure():
        remedy = "Give a whole module, for this target."
        raise refusal(action, f"LLVM says: {_gist(cause)}", remedy, source)
    objects = pending.result()
    if defined is None:
        return objects
    try:
        exports = link([each.code for each in objects]).exports
    except InternalError as error:
        remedy = "Use no global variables, other than constants."
        raise refusal(action, f"It cannot be loaded: {error}.", remedy, source) from None
    if twice := defined.intersection(exports):
        raise refusal(
            action, f"{min(twice)} is also the name of the kernel.", "Rename one.", source
        )
    return objects


def _check_symbols(objects: Sequence[CompiledObject], lowered: Lowered) -> None:
    if not lowered.externs and not lowered.imports:
        return
    library = ctypes.CDLL(None)
    for name in link([each.code for each in objects]).imports:
        try:
            library[name]
        except AttributeError:
            raise refusal(
                f"call {name}",
                "The symbol is undefined: it is not in the C library, or in any imported LLVM IR.",
                'Attach its definition with s[T].pragma(axis, "import_llvm", text). '
                'It must not be static, and in C++ it needs extern "C".',
                lowered.externs.get(name, ""),
            ) from None


def _gist(cause: str) -> str:
    """The message, without the traceback that may lead up to it."""
    return "\n  ".join(cause.rpartition("RuntimeError: ")[2].strip().splitlines()[:4])
