"""What runs the code of each family of targets: its devices, its launcher and its simulator."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from treadle.artifact import Artifact
from treadle.errors import Error, TargetError
from treadle.frozen import frozen
from treadle.ir.device import Device
from treadle.runtime.executable import Executable, check_machine
from treadle.runtime.stream_executable import StreamExecutable
from treadle.targets import Target, families, host

if TYPE_CHECKING:
    from treadle.runtime.device_executable import DeviceExecutable

Loaded: TypeAlias = "Executable | DeviceExecutable | StreamExecutable"

#: Whether each runs the costly checks.
_SIMULATORS = {"sim": False, "sim:check": True}


@frozen
class Launcher:
    """What only a GPU or a simulator needs is imported late, so that loading stays quick."""

    #: As a message calls it.
    hardware: str
    #: The names that `device` takes.
    devices: tuple[str, ...]
    #: Takes an artifact, the device that was asked for, and the count of threads.
    load: Callable[[Artifact, str | None, int], Loaded]
    #: The simulator that counts what each kernel does.
    counting_device: str | None = None
    #: Opens the real device, given its chip and any number. Without one, the host runs the code.
    driver: Callable[[str, int | None], Device] | None = None


def _load_on_host(artifact: Artifact, _: str | None, threads: int) -> Loaded:
    return Executable(artifact, threads)


def _load_on_gpu(artifact: Artifact, device: str | None, _: int) -> Loaded:
    from treadle.runtime.device_executable import DeviceExecutable
    from treadle.runtime.drivers import Driver

    manifest = artifact.manifest
    opened = open_device(device, manifest.target)
    if isinstance(opened, Driver) and manifest.entry and manifest.copy_takes_context:
        return StreamExecutable(artifact, opened)
    return DeviceExecutable(artifact, opened)


def _load_on_vector_engine(artifact: Artifact, device: str | None, threads: int) -> Loaded:
    if device is None:
        remedy = "Use the device 'sim', or export a library to link on the Vector Engine's host."
        check_machine(artifact, remedy)
    from treadle.runtime.simulated import SimulatedExecutable

    return SimulatedExecutable(artifact, threads)


def _hip(chip: str, number: int | None) -> Device:
    from treadle.runtime.drivers import Hip

    return Hip(chip, number)


def _cuda(chip: str, number: int | None) -> Device:
    from treadle.runtime.drivers import Cuda

    return Cuda(chip, number)


LAUNCHERS = {
    families.CPU: Launcher("a CPU", ("cpu",), _load_on_host),
    families.AMD: Launcher("a GPU", ("rocm", *_SIMULATORS), _load_on_gpu, "sim:check", _hip),
    families.NVIDIA: Launcher("a GPU", ("cuda", *_SIMULATORS), _load_on_gpu, "sim:check", _cuda),
    families.VECTOR_ENGINE: Launcher("a Vector Engine", ("sim",), _load_on_vector_engine, "sim"),
}


def is_simulator(device: str | None) -> bool:
    return device in _SIMULATORS


def check_device(device: str | None, target: Target | None = None) -> None:
    """None stands for the target's own kind of device."""
    if device is None:
        return
    device, _ = _split(device)
    real = [name for each in LAUNCHERS.values() for name in each.devices if not is_simulator(name)]
    if device not in (known := [*real, *_SIMULATORS]):
        raise TargetError(f"unknown device {device!r}. Choose from {', '.join(known)}.")
    if target and device not in (fitting := LAUNCHERS[target.family].devices):
        raise TargetError(
            f"the device {device!r} cannot run code for the target {target.name!r}. Use the "
            f"device {' or '.join(map(repr, fitting))}, or compile for another target."
        )


def open_device(device: str | None, target: Target) -> Device:
    """For a target whose kernels have memory of their own."""
    if device in _SIMULATORS:
        from treadle.sim import Simulator

        return Simulator(target, checks=_SIMULATORS[device])
    driver = LAUNCHERS[target.family].driver
    assert driver
    return driver(target.name, _split(device)[1] if device else None)


def _split(device: str) -> tuple[str, int | None]:
    """A GPU's name may end in its number, as "cuda:1" does."""
    kinds = "|".join(each.devices[0] for each in LAUNCHERS.values() if each.driver)
    found = re.fullmatch(rf"({kinds}):([0-9]{{1,9}})", str(device))
    return (found[1], int(found[2])) if found else (device, None)


def runs_here(target: Target) -> bool:
    """Whether this machine runs the target's code, without the simulator."""
    if not (driver := LAUNCHERS[target.family].driver):
        return host.can_run(target)
    try:
        driver(target.name, None).close()
    except Error:
        return False
    return True
