"""A tensor in a GPU's memory."""

from __future__ import annotations

import math
import sys
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import Error, InputError
from treadle.ir.dtypes import Array
from treadle.runtime import dlpack

if TYPE_CHECKING:
    from treadle.runtime.drivers import Driver

_CPU = 1, 0
#: A consumer's way to say that it sees to the order itself.
_UNORDERED = -1


class DeviceArray:
    """A row-major tensor on a GPU. `torch.from_dlpack` and the like share it without a copy.

    The work that fills it may still be under way, on `stream`.
    """

    __slots__ = ("_driver", "_owner", "address", "dtype", "shape", "stream")

    def __init__(
        self,
        driver: Driver,
        address: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        stream: int,
        owner: object,
    ) -> None:
        self._driver, self._owner = driver, owner
        self.address, self.dtype, self.shape, self.stream = address, dtype, shape, stream

    @staticmethod
    def upload(driver: Driver, array: Array) -> DeviceArray:
        """A copy of a host's array."""
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        dlpack.type_code(array.dtype)
        if not (address := driver.allocate(max(array.nbytes, 1))):
            raise Error(
                f"out of memory: the device has no room for {array.nbytes} more bytes. "
                "Free some of its memory."
            )
        lease = Lease(Lender(driver, is_open=False), address, array.nbytes)
        made = DeviceArray(
            driver, address, array.dtype, array.shape, driver.api.default_stream, lease
        )
        made.fill_from_host(array)
        return made

    @property
    def nbytes(self) -> int:
        """The memory that the elements take."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def device(self) -> str:
        """Such as 'cuda:0'."""
        return self._driver.name

    def numpy(self) -> Array:
        """A copy on the host. This waits for the stream."""
        array = np.empty(self.shape, self.dtype)
        self._driver.move("DtoH", array.ctypes.data, self.address, array.nbytes, self.stream)
        return array

    def fill_from_host(self, array: Array) -> None:
        """Copies in an array of the same dtype and shape, and waits."""
        assert (array.dtype, array.shape) == (self.dtype, self.shape)
        array = np.asarray(array, order="C")
        self._driver.move("HtoD", self.address, array.ctypes.data, self.nbytes, self.stream)

    def use_on(self, stream: int) -> None:
        """Makes what that stream does from now on see the elements."""
        if stream != self.stream:
            if isinstance(self._owner, Lease):
                self._owner.has_left_stream = True
            if stream != _UNORDERED:
                self._driver.order(self.stream, stream)

    def assign(self, source: DeviceArray, waits: bool) -> None:
        """Copies an array of the same size in, on that array's stream."""
        self._driver.move("DtoD", self.address, source.address, self.nbytes, source.stream, waits)
        if not waits and self.stream != source.stream:
            self._driver.order(source.stream, self.stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._driver.api.dlpack_device, self._driver.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        own = self.__dlpack_device__()
        if dl_device == _CPU and copy is not False:
            array = self.numpy()
            return dlpack.capsule(
                array.ctypes.data, self.dtype, self.shape, _CPU, array, max_version
            )
        if copy or dl_device not in (None, own):
            raise BufferError(f"this array can be shared on {self.device}, or copied to the CPU.")
        self.use_on(stream or self._driver.api.default_stream)
        return dlpack.capsule(self.address, self.dtype, self.shape, own, self, max_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"this array is on {self.device}, so NumPy can only have a copy.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("an array on a GPU cannot be copied or pickled. Use its numpy().")

    def __repr__(self) -> str:
        return f"<treadle.DeviceArray {self.dtype.name} {list(self.shape)} on {self.device}>"


class Lender:
    """Takes blocks back from any thread. While it is open, it keeps them for their queue."""

    def __init__(self, driver: Driver, is_open: bool = True) -> None:
        self._driver, self._is_open = driver, is_open
        #: The address and size of each, and whether other streams may still be using it.
        self.returned: deque[tuple[int, int, bool]] = deque()

    def take_back(self, address: int, size: int, has_left_stream: bool) -> None:
        self.returned.append((address, size, has_left_stream))
        if not self._is_open:
            self.close()

    def close(self) -> None:
        self._is_open = False
        # After a fault a driver refuses every call, and that fault has been reported.
        with suppress(IndexError, Error):
            while True:
                self._driver.free(self.returned.pop()[0])


class Lease:
    """Owns a block, for as long as any library's tensor shows it."""

    __slots__ = ("_address", "_lender", "_size", "has_left_stream")

    def __init__(self, lender: Lender, address: int, size: int) -> None:
        self._lender, self._address, self._size = lender, address, size
        self.has_left_stream = False

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():  # when the driver may have gone already
            self._lender.take_back(self._address, self._size, self.has_left_stream)
