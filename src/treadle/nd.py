"""Arrays and devices, named as in TVM 0.19. Named functions take NumPy's arrays too."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.errors import InputError, TargetError
from treadle.runtime.families import LAUNCHERS
from treadle.runtime.ndarray import Device, NDArray
from treadle.schedule.terms import parse_type
from treadle.targets import parse_target

__all__ = ["Device", "NDArray", "array", "cpu", "cuda", "device", "empty", "rocm"]


def cpu(dev_id: int = 0) -> Device:
    """This machine's processor."""
    return Device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    """An NVIDIA GPU, or with none the simulator."""
    return Device("cuda", dev_id)


def rocm(dev_id: int = 0) -> Device:
    """An AMD GPU, or with none the simulator."""
    return Device("rocm", dev_id)


def device(dev_type: str, dev_id: int = 0) -> Device:
    """The device that runs a target's code."""
    kind = LAUNCHERS[parse_target(dev_type).family].devices[0]
    if kind == "sim":
        raise TargetError(f"{dev_type!r} has no device here. Use NumPy arrays, and device='sim'.")
    return Device(kind, dev_id)


def array(arr: Any, device: Device | None = None) -> NDArray:
    """A copy of an array on a device, by default the CPU."""
    return NDArray.of(np.asarray(arr), device or cpu())


def empty(shape: Any, dtype: object = "float32", device: Device | None = None) -> NDArray:
    """An array to be written. A vector dtype adds a last axis for its lanes."""
    type_, sizes = parse_type(dtype), [int(each) for each in np.atleast_1d(shape)]
    if min(sizes, default=0) < 0:
        raise InputError(f"cannot make an array of shape {sizes}. Give no negative size.")
    sizes += [type_.lanes] * (type_.lanes > 1)
    return NDArray.of(np.zeros(sizes, type_.dtype.numpy), device or cpu())
