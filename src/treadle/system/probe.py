"""Asks a GPU's driver for its chips. This is also a script, so it imports nothing of Treadle."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

#: CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY = (75, 76)
#: Each form of hipGetDeviceProperties, with the size of its record and the offset of gcnArchName.
_PROPERTIES = (("hipGetDevicePropertiesR0600", 1472, 1160), ("hipGetDeviceProperties", 792, 396))


def open_library(names: Sequence[str]) -> ctypes.CDLL:
    """One that the process has already, since two runtimes in it clash. Otherwise the first."""
    for name in names:
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    causes = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            causes.append(str(error))
    # A library that is there but does not load says more than one that is missing.
    absent = tuple(f"{name}: cannot open" for name in names)
    raise OSError(min(causes, key=lambda cause: cause.startswith(absent)))


def hip_chips(hip: ctypes.CDLL) -> list[str]:
    """By the devices' numbers, with "" for one that does not say."""
    count, chips = ctypes.c_int(), []
    form = next((each for each in _PROPERTIES if hasattr(hip, each[0])), None)
    if not form or hip.hipInit(0) or hip.hipGetDeviceCount(ctypes.byref(count)):
        return []
    function, size, offset = form
    for number in range(count.value):
        record = ctypes.create_string_buffer(size)
        failed = getattr(hip, function)(record, number)
        target_id = b"" if failed else ctypes.string_at(ctypes.addressof(record) + offset)
        chips.append(target_id.decode().partition(":")[0])
    return chips


def cuda_chips(cuda: ctypes.CDLL) -> list[str]:
    """Of the first device alone."""
    device, numbers = ctypes.c_int(), [ctypes.c_int() for _ in _CAPABILITY]
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        return []
    for number, attribute in zip(numbers, _CAPABILITY, strict=True):
        if cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, device):
            return []
    return [f"sm_{numbers[0].value}{numbers[1].value}"]


if __name__ == "__main__":
    vendor, *libraries = sys.argv[1:]
    for chip in {"amd": hip_chips, "nvidia": cuda_chips}[vendor](open_library(libraries)):
        print(f"\nchip {chip}", flush=True)  # The driver may write here too.
