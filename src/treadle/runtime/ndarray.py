"""Arrays that know their device, as programs for TVM use them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.ir.dtypes import Array
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.drivers import Cuda, Driver, Hip
from treadle.targets import installed, parse_target

_GPUS: dict[str, tuple[str, Callable[[str, int], Driver]]] = {
    "cuda": ("nvidia", Cuda),
    "rocm": ("amd", Hip),
}


@frozen
class Device:
    """A CPU or a GPU. On a machine with no such GPU, the simulator stands in, with a warning."""

    #: "cpu", "cuda" or "rocm".
    kind: str
    device_id: int = 0

    @property
    def exist(self) -> bool:
        """Whether this machine really has one of the kind."""
        return _is_installed(self.kind)

    @property
    def compute_version(self) -> str:
        """Such as "8.0" for sm_80, and "9.0" for gfx90a."""
        digits = _target(self.kind).cpu.removeprefix("sm_")
        digits = digits[3:-1] if digits.startswith("gfx") else digits.rstrip("af")
        return f"{digits[:-1]}.{digits[-1]}" if self.kind != "cpu" else ""

    @property
    def warp_size(self) -> int:
        """The threads of a wave."""
        gpu = _target(self.kind).gpu
        return gpu.wave_size if gpu else 1

    @property
    def name(self) -> str:
        """What `device=` calls it."""
        if self.kind == "cpu":
            return "cpu"
        return f"{self.kind}:{self.device_id}" if self.exist else "sim"

    def sync(self) -> None:
        """A named function returns only when it has finished, so there is nothing to wait for."""

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


_target = functools.cache(parse_target)


@functools.cache
def _is_installed(kind: str) -> bool:
    return kind == "cpu" or bool(installed.usable_chips(_GPUS[kind][0]))


@functools.cache
def _driver(device: Device) -> Driver | None:
    if device.kind == "cpu":
        return None
    if not device.exist:
        message = f"this machine has no {device.kind} GPU, so {device} is the simulator. "
        warnings.warn(f"{message}Its times say nothing about a GPU's.", stacklevel=4)
        return None
    return _GPUS[device.kind][1](_target(device.kind).name, device.device_id)


class NDArray:
    """A tensor that named functions work on in place. `nd.array` and `nd.empty` make one."""

    def __init__(self, contents: Array | DeviceArray, device: Device) -> None:
        self.contents, self.device = contents, device

    @staticmethod
    def of(array: Array, device: Device) -> NDArray:
        """A copy, aligned for any kernel."""
        if driver := _driver(device):
            return NDArray(DeviceArray.upload(driver, array), device)
        room = np.empty(array.nbytes + abi.ALIGNMENT, np.uint8)
        start, dtype = -room.ctypes.data % abi.ALIGNMENT, array.dtype.newbyteorder("=")
        copy = np.ndarray(array.shape, dtype, room, start)
        copy[...] = array
        return NDArray(copy, device)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self.contents.shape

    @property
    def dtype(self) -> str:
        """Its name, such as "float32"."""
        return self.contents.dtype.name

    def numpy(self) -> Array:
        """A copy on the host."""
        own = self.contents
        return own.numpy() if isinstance(own, DeviceArray) else own.copy()

    def copyfrom(self, source_array: Any) -> NDArray:
        """Takes the elements of an array of the same shape."""
        source = np.asarray(source_array, self.contents.dtype)
        if source.shape != self.shape:
            shapes = f"shape {list(source.shape)} to one of {list(self.shape)}"
            raise InputError(f"cannot copy an array of {shapes}. Reshape it first.")
        if isinstance(self.contents, DeviceArray):
            self.contents.fill_from_host(source)
        else:
            self.contents[...] = source
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        """Copies it into another array, or to a new one on a device."""
        if isinstance(target, Device):
            return NDArray.of(self.numpy(), target)
        return target.copyfrom(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        own = self.contents
        return np.array(own.numpy() if isinstance(own, DeviceArray) else own, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        own = self.contents
        if isinstance(own, np.ndarray) and not (own.flags.writeable or options.get("max_version")):
            own = own.copy()  # Before version 1, DLPack cannot say that it is read-only.
        return own.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.contents.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<treadle.nd.NDArray shape={self.shape}, {self.device}>\n{self.numpy()!r}"
