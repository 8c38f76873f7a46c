"""`lower` and `build`: the pipeline from a schedule to a loaded artifact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.artifact import Artifact
from treadle.codegen.workers import Workers
from treadle.driver.compilation import Compilation
from treadle.driver.options import Options
from treadle.errors import InputError, TargetError
from treadle.module import Module, resolve_threads
from treadle.runtime import check_device
from treadle.schedule.language.schedule import Schedule
from treadle.schedule.program.function import Lowered, lower_schedule
from treadle.targets import Target, parse_target


class BuiltFunction(Module):
    """A module of one function, which still knows its loop IR."""

    def __init__(self, built: Artifact, threads: int, device: str | None, lowered: Lowered) -> None:
        super().__init__(built, threads, device)
        self._lowered = lowered

    def get_source(self, fmt: str = "ll") -> str:
        """The LLVM IR ("ll") or the assembly ("asm"). For a GPU, that of the kernels."""
        from treadle.driver import back_half, foreign  # A cache hit needs neither.

        if fmt not in ("", "ll", "asm", "s"):
            raise InputError(f"there is no source in the format {fmt!r}. Use 'll' or 'asm'.")
        program, target = self._lowered.program, self.target
        on_host, on_device = back_half.host_and_device_functions(program, target)
        functions = on_device if target.family.has_own_memory else on_host
        units: list[Any] = [*functions, *foreign.modules(program)]
        with Workers() as workers:
            objects = workers.submit(units, target, "default", want_text=True).result()
        return "\n".join(each.llvm_ir if fmt in ("", "ll") else each.assembly for each in objects)

    @property
    def imported_modules(self) -> list[DeviceCode]:
        """For a GPU, one that has the kernels. Otherwise none."""
        return [DeviceCode(self)] if self._artifact.kernels else []


class DeviceCode:
    """A built function's kernels."""

    def __init__(self, function: BuiltFunction) -> None:
        self._function = function

    def get_source(self, fmt: str = "") -> str:
        """The assembly, which for NVIDIA is PTX; or with "ll", the LLVM IR."""
        return self._function.get_source("asm" if fmt in ("", "ptx") else fmt)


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
    program = lowered.program
    fingerprint = repr((lowered, program.exports, program.checks, list(program.imports)))
    built = Compilation(lowered.name, Options(target)).build(fingerprint, lambda _: program)
    return BuiltFunction(built.artifact, threads, device, lowered)


def _lowered_for(lowered: Lowered, target: Target) -> Lowered:
    if replace(lowered.target, name=target.name) != target:
        raise TargetError(
            f"{lowered.name} was lowered for {lowered.target.name}, not for {target.name}. "
            "Give lower the same target=, or give build the schedule."
        )
    return lowered
