"""Takes a caller's tensors that are on a GPU, for one run on one stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.runtime import dlpack
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.drivers import Driver
from treadle.targets.drivers import APIS, PER_THREAD_STREAM

#: What `device=` calls the GPUs of each DLDeviceType.
_GPUS = {api.dlpack_device: api.device for api in APIS.values()}
_REFUSALS = BufferError, RuntimeError, TypeError, ValueError


class Borrower:
    """Unless the caller names a stream, the first such tensor does."""

    __slots__ = ("_device", "_driver", "must_wait", "stream")

    def __init__(self, driver: Driver, stream: object) -> None:
        self._driver, self._device = driver, (driver.api.dlpack_device, driver.number)
        #: None while there is no sign that the caller works on the device.
        self.stream = None if stream is None else _handle(stream) or driver.api.default_stream
        #: A tensor's library may reuse its memory, once it is let go, without regard to the stream.
        self.must_wait = False

    def borrow_all(self, given: Mapping[str, Any], what: str, writes: bool = False) -> Any:
        """With a `DeviceArray` for each that is on the GPU. `what` is a pattern for their names."""
        if type(given) is not dict and not isinstance(given, Mapping):
            return given
        found = dict(given)
        for name, value in found.items():
            if type(value) is not np.ndarray:
                try:
                    found[name] = self._borrow(value, writes)
                except _REFUSALS as error:
                    raise _refusal(what.format(name), error) from error
        return found

    def outline(self, value: Any, what: str) -> Any:
        """A `dlpack.Outline`, with any strides, if the value is on the GPU."""
        try:
            taken = self._take(value)
        except _REFUSALS as error:
            raise _refusal(what, error) from error
        return dlpack.Outline.of(*taken) if taken else value

    def _borrow(self, value: Any, writes: bool) -> Any:
        if type(value) is DeviceArray:
            self._is_here(value.__dlpack_device__())
            self.stream = value.stream if self.stream is None else self.stream
            value.use_on(self.stream)
            return value
        if not (taken := self._take(value)):
            return value
        (address, _, dtype, shape, strides, is_writable), owner = taken
        if strides:
            raise BufferError("it is not contiguous. Make it so, as with PyTorch's contiguous().")
        if writes and not is_writable:
            raise BufferError("it is read-only. Give a copy of it.")
        assert dtype is not None and self.stream is not None
        return DeviceArray(self._driver, address, dtype, shape, self.stream, owner)

    def _take(self, value: Any) -> tuple[dlpack.Tensor, object] | None:
        """A tensor on the GPU, ready for the stream, and what keeps its memory."""
        default = self._driver.api.default_stream
        if exchange := dlpack.exchange_of(value.__class__):
            tensor = exchange.describe(value)
            if not self._is_here(tensor.device):
                return None
            current = exchange.current_stream(tensor.device) or default
            if current != PER_THREAD_STREAM and self.stream in (None, current):
                self.stream = current
                return _with_known_dtype(tensor), value
        elif not (hasattr(value, "__dlpack_device__") and self._is_here(value.__dlpack_device__())):
            return None
        self.stream, self.must_wait = default if self.stream is None else self.stream, True
        try:
            capsule = value.__dlpack__(stream=self.stream, max_version=(1, 0))
        except TypeError:
            capsule = value.__dlpack__(stream=self.stream)
        return _with_known_dtype(dlpack.open_capsule(capsule)), capsule

    def _is_here(self, device: tuple[int, int]) -> bool:
        if device[0] in _GPUS and tuple(device) != self._device:
            raise BufferError(
                f"it is on {_GPUS[device[0]]}:{device[1]}, but the module runs on "
                f"{self._driver.name}. Move it, or load the module with that device."
            )
        return device[0] in _GPUS


def _with_known_dtype(tensor: dlpack.Tensor) -> dlpack.Tensor:
    if tensor.dtype is None:
        raise BufferError("Treadle has no such dtype. Convert it.")
    return tensor


def _refusal(what: str, error: Exception) -> InputError:
    return InputError(f"{what} cannot be shared through DLPack: {error}")


def _handle(stream: Any) -> int:
    """PyTorch's streams and CuPy's had names of their own for it, before the common protocol."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 1 << 63:
        raise InputError(f"stream must be a GPU's stream, or its handle as an int, not {stream!r}.")
    if handle == PER_THREAD_STREAM:
        raise InputError("a run cannot use the per-thread default stream. Create a stream for it.")
    return handle
