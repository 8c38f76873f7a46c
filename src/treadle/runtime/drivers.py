"""Real GPUs, through HIP's module API and CUDA's driver API. The two differ in little but names."""

from __future__ import annotations

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from treadle.errors import Error, InputError, TargetError
from treadle.ir.device import DeviceKernel, Span
from treadle.system import probe
from treadle.targets import drivers, installed
from treadle.targets.drivers import APIS

#: The most workgroups along y or z.
MAX_GRID_SIDE = 65_535
#: The flag of an event that only orders work.
_WITHOUT_TIMING = 2


class Driver(ABC):
    """One GPU. As a `Device`, it launches on the default stream and waits for each copy.

    Memory may still be freed once it is closed.
    """

    _VENDOR: str
    #: The GPU's number among the visible ones.
    number: int
    #: What makes it current: CUDA's context, or HIP's number.
    handle: int

    def __init__(self, chip: str, number: int | None = None) -> None:
        self.api, self._chip = APIS[self._VENDOR], chip
        #: By their code, which several kernels may share.
        self._modules: dict[bytes, c_void_p] = {}
        #: With the dynamic shared memory of each, which takes a search of its code to find.
        self._kernels: dict[str, tuple[c_void_p, DeviceKernel, int]] = {}
        #: The addresses of the tables of arguments, by their kernels' names.
        self._tables: dict[str, int] = {}
        try:
            self._library = probe.open_library(installed.driver_libraries(self._VENDOR))
        except OSError as error:
            raise self._no_device(str(error)) from None
        count = c_int()
        for name, argument in (("Init", c_uint(0)), ("DeviceGetCount", byref(count))):
            if status := self._status(name, argument):
                raise self._no_device(self._describe(name, status))
        if count.value < 1:
            raise self._no_device("the driver sees none")
        if number is not None and number >= count.value:
            raise TargetError(
                f"there is no device '{self.api.device}:{number}': the driver sees {count.value}, "
                "numbered from 0. Choose one of those."
            )
        self._open(number)

    @property
    def name(self) -> str:
        return f"{self.api.device}:{self.number}"

    def load(self, kernels: Sequence[DeviceKernel]) -> None:
        with self._current():
            for kernel in kernels:
                module, function = self._module(kernel), c_void_p()
                self._call("ModuleGetFunction", byref(function), module, kernel.name.encode())
                self._kernels[kernel.name] = function, kernel, (shared := kernel.dynamic_shared)
                if shared and self.api.symbol("FuncSetAttribute"):
                    limit = drivers.MAX_DYNAMIC_SHARED, shared
                    status = self._status("FuncSetAttribute", function, *limit)
                    self._check("FuncSetAttribute", status, f" in loading {kernel.name}")

    def allocate(self, size: int) -> int:
        address = c_uint64()
        with self._current():
            status = self._status("MemAlloc", byref(address), c_size_t(size))
        if status == drivers.OUT_OF_MEMORY:
            return 0
        self._check("MemAlloc", status)
        return address.value

    def free(self, address: int) -> None:
        """A driver need not wait by itself for the work that uses the memory."""
        with self._current():
            self._call("CtxSynchronize")
            self._call("MemFree", c_uint64(address))

    def upload(self, address: int, host_address: int, size: int) -> None:
        self.move("HtoD", address, host_address, size, self.api.default_stream)

    def download(self, host_address: int, address: int, size: int) -> None:
        self.move("DtoH", host_address, address, size, self.api.default_stream)

    def copy(self, address: int, source: int, size: int) -> None:
        self.move("DtoD", address, source, size, self.api.default_stream)

    def move(
        self, kind: str, destination: int, source: int, size: int, stream: int, waits: bool = True
    ) -> None:
        """A copy on a stream. Its `kind` is HtoD, DtoH or DtoD."""
        places = c_uint64(destination), c_uint64(source), c_size_t(size)
        with self._current():
            if size:
                self._call(f"Memcpy{kind}Async", *places, c_void_p(stream))
            if waits:
                self._call("StreamSynchronize", c_void_p(stream))

    def wait(self, stream: int) -> None:
        with self._current():
            self._call("StreamSynchronize", c_void_p(stream))

    def order(self, first: int, second: int) -> None:
        """Makes the second stream's later work wait for what the first has now."""
        event = c_void_p()
        with self._current():
            self._call("EventCreate", byref(event), c_uint(_WITHOUT_TIMING))
            try:
                self._call("EventRecord", event, c_void_p(first))
                self._call("StreamWaitEvent", c_void_p(second), event, c_uint(0))
            finally:
                self._call("EventDestroy", event)

    def launch(self, kernel: str, workgroups: int, arguments: Sequence[Span | int]) -> None:
        values = [each.address if isinstance(each, Span) else each for each in arguments]
        words = (ctypes.c_int64 * len(values))(*values)
        if table := self._table(self._kernels[kernel][1]):
            # The copy is on the same stream, so it waits for the launch that last read the table.
            self.upload(table, ctypes.addressof(words), ctypes.sizeof(words))
        self.launch_packed(kernel, (workgroups, 1, 1), bytes(c_uint64(table) if table else words))

    def launch_packed(self, kernel: str, grid: tuple[int, int, int], arguments: bytes) -> None:
        """For a kernel of another compiler, whose arguments are not all 64-bit words."""
        function, described, shared = self._kernels[kernel]
        threads = described.workgroup
        if grid[0] > self.api.most_workgroups(threads) or max(grid[1:]) > MAX_GRID_SIDE:
            raise self.too_many_workgroups(described, grid)
        words = ctypes.create_string_buffer(arguments, len(arguments))
        size = c_size_t(ctypes.sizeof(words))
        extra = (c_void_p * 5)(
            drivers.BUFFER_POINTER,
            ctypes.addressof(words),
            drivers.BUFFER_SIZE,
            ctypes.addressof(size),
            self.api.extra_end,
        )
        sizes = map(c_uint, (*grid, threads, 1, 1, shared))
        stream = c_void_p(self.api.default_stream)
        with self._current():
            status = self._status("LaunchKernel", function, *sizes, stream, None, extra)
        self._check("LaunchKernel", status, f" in the launch of {kernel}")

    def synchronize(self) -> None:
        with self._current():
            self._call("CtxSynchronize")

    def close(self) -> None:
        self._kernels.clear()
        while self._tables:
            self.free(self._tables.popitem()[1])
        if self._modules:
            with self._current():
                self._call("CtxSynchronize")
                while self._modules:
                    self._call("ModuleUnload", self._modules.popitem()[1])

    def kernel_handle(self, kernel: str) -> int:
        return self._kernels[kernel][0].value or 0

    def function_address(self, name: str, is_optional: bool = False) -> int:
        """Or 0, for one that this vendor has no use for."""
        symbol = self.api.symbol(name)
        if not symbol or (is_optional and not hasattr(self._library, symbol)):
            return 0
        return ctypes.cast(self._function(name), c_void_p).value or 0

    def failure(self, name: str, status: int, place: str = "") -> TargetError:
        return TargetError(
            f"the GPU failed{place}: {self._describe(name, status)}. "
            "To look for a fault in a kernel, run with `--device sim:check`."
        )

    def too_many_workgroups(self, kernel: DeviceKernel, grid: Sequence[int]) -> InputError:
        most = self.api.most_workgroups(kernel.workgroup), MAX_GRID_SIDE, MAX_GRID_SIDE
        wanted, limit = (" by ".join(map(str, each[: len(grid)])) for each in (grid, most))
        return InputError(
            f"the kernel {kernel.name} needs {wanted} workgroups of {kernel.workgroup} threads for "
            f"these inputs, but a launch on an {self.api.maker} GPU has at most {limit}. "
            "Use smaller inputs."
        )

    @abstractmethod
    def _open(self, number: int | None) -> None:
        """Sets `number` and `handle`."""

    @abstractmethod
    def _current(self) -> AbstractContextManager[None]:
        """Makes the device this thread's current one, and then gives the caller's back."""

    @abstractmethod
    def _error_name(self, status: int) -> bytes | None:
        """The vendor's name for a return code."""

    def _module(self, kernel: DeviceKernel) -> c_void_p:
        if kernel.code not in self._modules:
            module = c_void_p()
            # As bytes, PTX comes with the zero that ends it.
            if status := self._status("ModuleLoadData", byref(module), kernel.code):
                raise TargetError(
                    f"the GPU refused the kernel {kernel.name}, which was built for {self._chip}: "
                    f"{self._describe('ModuleLoadData', status)}. Compile the model for the "
                    "installed GPU with the target 'rocm' or 'cuda', or update the driver."
                )
            self._modules[kernel.code] = module
        return self._modules[kernel.code]

    def _table(self, kernel: DeviceKernel) -> int:
        if kernel.takes_table and kernel.name not in self._tables:
            if not (address := self.allocate(8 * len(kernel.parameters))):
                raise Error(
                    f"out of memory: the device has no room for the arguments of {kernel.name}. "
                    "Free some of its memory."
                )
            self._tables[kernel.name] = address
        return self._tables.get(kernel.name, 0)

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, self.api.symbol(name) or name)
        except AttributeError as error:
            raise TargetError(f"the GPU's driver is too old ({error}). Update it.") from None

    def _status(self, name: str, *arguments: object) -> int:
        return int(self._function(name)(*arguments))

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, self._status(name, *arguments))

    def _check(self, name: str, status: int, place: str = "") -> None:
        if status:
            raise self.failure(name, status, place)

    def _describe(self, name: str, status: int) -> str:
        error = (self._error_name(status) or b"an unknown error").decode(errors="replace")
        return f"{self.api.symbol(name)} gave {error} ({status})"

    def _no_device(self, cause: str) -> TargetError:
        return TargetError(
            f"the model was built for {self._chip}, but no {self.api.maker} GPU can be used: "
            f"{cause}. To run it in the simulator, add `--device sim`, or in Python device='sim'."
        )


class Hip(Driver):
    """By default the first visible device that is the chip, or else the first of all."""

    _VENDOR = "amd"

    def _open(self, number: int | None) -> None:
        if number is None:
            # A processor's own GPU may come before the card that the code is for.
            chips, wanted = probe.hip_chips(self._library), self._chip.partition(":")[0]
            number = chips.index(wanted) if wanted in chips else 0
        self.number = self.handle = number

    @contextmanager
    def _current(self) -> Iterator[None]:
        before = c_int()
        self._call("GetDevice", byref(before))
        if before.value == self.number:
            yield
            return
        self._call("SetDevice", c_int(self.number))
        try:
            yield
        finally:
            self._call("SetDevice", before)

    def _error_name(self, status: int) -> bytes | None:
        self._library.hipGetErrorName.restype = c_char_p
        name: bytes | None = self._library.hipGetErrorName(status)
        return name


class Cuda(Driver):
    """By default the first visible device. It works in the primary context, as PyTorch does."""

    _VENDOR = "nvidia"

    def _open(self, number: int | None) -> None:
        self.number, device, context = number or 0, c_int(), c_void_p()
        self._call("DeviceGet", byref(device), c_int(self.number))
        self._call("DevicePrimaryCtxRetain", byref(context), device)
        self.handle = context.value or 0
        # Not at exit, when the driver may have gone already.
        weakref.finalize(self, self._function("DevicePrimaryCtxRelease"), device).atexit = False

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("CtxPushCurrent", c_void_p(self.handle))
        try:
            yield
        finally:
            self._call("CtxPopCurrent", byref(c_void_p()))

    def _error_name(self, status: int) -> bytes | None:
        name = c_char_p()
        return None if self._status("GetErrorName", c_int(status), byref(name)) else name.value
