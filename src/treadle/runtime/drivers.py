"""Real GPUs, through HIP's module API and CUDA's driver API. The two differ in little but names."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from treadle.errors import Error, InputError, TargetError
from treadle.ir.device import DeviceKernel, Span
from treadle.system import probe
from treadle.targets import installed

#: hipErrorOutOfMemory and CUDA_ERROR_OUT_OF_MEMORY.
_OUT_OF_MEMORY = 2
#: The keys of a launch's `extra` list, which gives all its arguments as one buffer.
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
#: The most workgroups along y or z.
MAX_GRID_SIDE = 65_535


class _Driver(ABC):
    """One device. All work goes to its default stream, and so stays in order."""

    _VENDOR: str
    _MAKER: str
    _PREFIX: str
    #: The functions whose names differ by more than the prefix.
    _RENAMED: dict[str, str]
    #: What ends the `extra` list.
    _END: int

    def __init__(self, chip: str) -> None:
        self._chip = chip
        #: By their code, which several kernels may share.
        self._modules: dict[bytes, c_void_p] = {}
        self._kernels: dict[str, tuple[c_void_p, int]] = {}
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

    def load(self, kernels: Sequence[DeviceKernel]) -> None:
        with self._current():
            for kernel in kernels:
                module, function = self._module(kernel), c_void_p()
                self._call("ModuleGetFunction", byref(function), module, kernel.name.encode())
                self._kernels[kernel.name] = function, kernel.workgroup
                if kernel.takes_table:
                    self._tables[kernel.name] = self._new_table(kernel)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        with self._current():
            status = self._status("MemAlloc", byref(address), c_size_t(size))
        if status == _OUT_OF_MEMORY:
            return 0
        self._check("MemAlloc", status)
        return address.value

    def free(self, address: int) -> None:
        with self._current():
            self._call("MemFree", c_uint64(address))

    def upload(self, address: int, host_address: int, size: int) -> None:
        self._move("MemcpyHtoD", address, host_address, size)

    def download(self, host_address: int, address: int, size: int) -> None:
        self._move("MemcpyDtoH", host_address, address, size)

    def copy(self, address: int, source: int, size: int) -> None:
        self._move("MemcpyDtoD", address, source, size)

    def launch(self, kernel: str, workgroups: int, arguments: Sequence[Span | int]) -> None:
        values = [each.address if isinstance(each, Span) else each for each in arguments]
        words = (ctypes.c_int64 * len(values))(*values)
        if table := self._tables.get(kernel):
            # The copy is on the same stream, so it waits for the launch that last read the table.
            self.upload(table, ctypes.addressof(words), ctypes.sizeof(words))
        self.launch_packed(kernel, (workgroups, 1, 1), bytes(c_uint64(table) if table else words))

    def launch_packed(self, kernel: str, grid: tuple[int, int, int], arguments: bytes) -> None:
        """For a kernel of another compiler, whose arguments are not all 64-bit words."""
        function, threads = self._kernels[kernel]
        words = ctypes.create_string_buffer(arguments, len(arguments))
        size = c_size_t(ctypes.sizeof(words))
        extra = (c_void_p * 5)(
            _BUFFER_POINTER,
            ctypes.addressof(words),
            _BUFFER_SIZE,
            ctypes.addressof(size),
            self._END,
        )
        # The grid, the block and the dynamic shared memory. Then no stream, and no `kernelParams`.
        sizes = map(c_uint, (*grid, threads, 1, 1, 0))
        with self._current():
            status = self._status("LaunchKernel", function, *sizes, None, None, extra)
        self._check("LaunchKernel", status, f" in the launch of {kernel}")

    def synchronize(self) -> None:
        with self._current():
            self._call("CtxSynchronize")

    def close(self) -> None:
        self._kernels.clear()
        with self._current():
            while self._tables:
                self.free(self._tables.popitem()[1])
            while self._modules:
                self._call("ModuleUnload", self._modules.popitem()[1])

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

    def _new_table(self, kernel: DeviceKernel) -> int:
        if address := self.allocate(8 * len(kernel.parameters)):
            return address
        raise Error(
            f"out of memory: the device has no room for the arguments of {kernel.name}. "
            "Free some of its memory."
        )

    def _move(self, name: str, destination: int, source: int, size: int) -> None:
        with self._current():
            self._call(name, c_uint64(destination), c_uint64(source), c_size_t(size))

    def _symbol(self, name: str) -> str:
        return self._PREFIX + self._RENAMED.get(name, name)

    def _status(self, name: str, *arguments: object) -> int:
        try:
            function = getattr(self._library, self._symbol(name))
        except AttributeError as error:
            raise TargetError(f"the GPU's driver is too old ({error}). Update it.") from None
        return int(function(*arguments))

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, self._status(name, *arguments))

    def _check(self, name: str, status: int, place: str = "") -> None:
        if status:
            raise TargetError(
                f"the GPU failed{place}: {self._describe(name, status)}. "
                "To look for a fault in a kernel, run with `--device sim:check`."
            )

    def _describe(self, name: str, status: int) -> str:
        error = (self._error_name(status) or b"an unknown error").decode(errors="replace")
        return f"{self._symbol(name)} gave {error} ({status})"

    def _no_device(self, cause: str) -> TargetError:
        return TargetError(
            f"the model was built for {self._chip}, but no {self._MAKER} GPU can be used: {cause}. "
            "To run it in the simulator, add `--device sim`, or in Python device='sim'."
        )


class Hip(_Driver):
    """The first visible device that is the chip, or else the first of all."""

    _VENDOR, _MAKER, _PREFIX, _END = "amd", "AMD", "hip", 3
    _RENAMED = {  # noqa: RUF012
        "DeviceGetCount": "GetDeviceCount",
        "MemAlloc": "Malloc",
        "MemFree": "Free",
        "LaunchKernel": "ModuleLaunchKernel",
        "CtxSynchronize": "DeviceSynchronize",
    }

    def __init__(self, chip: str) -> None:
        super().__init__(chip)
        # A processor's own GPU may come before the card that the code is for.
        chips, wanted = probe.hip_chips(self._library), chip.partition(":")[0]
        self._device = chips.index(wanted) if wanted in chips else 0

    def launch_packed(self, kernel: str, grid: tuple[int, int, int], arguments: bytes) -> None:
        threads = self._kernels[kernel][1]
        if grid[0] * threads >> 32 or max(grid[1:]) > MAX_GRID_SIDE:
            raise InputError(
                f"the kernel {kernel} needs {' by '.join(map(str, grid))} workgroups of {threads} "
                "threads for these inputs, but a launch on an AMD GPU has fewer than 2**32 threads "
                f"along x, and at most {MAX_GRID_SIDE} workgroups along y and z. "
                "Use smaller inputs."
            )
        super().launch_packed(kernel, grid, arguments)

    @contextmanager
    def _current(self) -> Iterator[None]:
        before = c_int()
        self._call("GetDevice", byref(before))
        if before.value == self._device:
            yield
            return
        self._call("SetDevice", c_int(self._device))
        try:
            yield
        finally:
            self._call("SetDevice", before)

    def _error_name(self, status: int) -> bytes | None:
        self._library.hipGetErrorName.restype = c_char_p
        name: bytes | None = self._library.hipGetErrorName(status)
        return name


class Cuda(_Driver):
    """The first visible device, in its primary context."""

    _VENDOR, _MAKER, _PREFIX, _END = "nvidia", "NVIDIA", "cu", 0
    #: Without the suffix, these are older forms, such as with 32-bit addresses and sizes.
    _RENAMED = {  # noqa: RUF012
        name: f"{name}_v2"
        for name in (
            *("MemAlloc", "MemFree", "MemcpyHtoD", "MemcpyDtoH", "MemcpyDtoD"),
            *("DevicePrimaryCtxRelease", "CtxPushCurrent", "CtxPopCurrent"),
        )
    }

    def __init__(self, chip: str) -> None:
        super().__init__(chip)
        self._device, self._context = c_int(), c_void_p()
        self._call("DeviceGet", byref(self._device), c_int(0))
        self._call("DevicePrimaryCtxRetain", byref(self._context), self._device)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._call("DevicePrimaryCtxRelease", self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("CtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("CtxPopCurrent", byref(c_void_p()))

    def _error_name(self, status: int) -> bytes | None:
        name = c_char_p()
        return None if self._status("GetErrorName", c_int(status), byref(name)) else name.value
