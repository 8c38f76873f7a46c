"""The contract between the runtime and a device: HIP, CUDA or the simulator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Protocol

from treadle.frozen import frozen

#: Drivers take 4 KiB of arguments. A kernel that has more takes the address of a table of them.
MAX_ARGUMENTS = 512
#: That one parameter's name in LLVM IR.
TABLE = "%arguments"
#: The name of shared memory that a launch must ask for. Its bytes follow.
DYNAMIC_SHARED = "dynamic_shared_"


@frozen
class DeviceKernel:
    """A compiled kernel. Each of its arguments is one 64-bit word: a pointer or an index."""

    name: str
    workgroup: int
    #: The name of each argument, and whether it is a pointer.
    parameters: tuple[tuple[str, bool], ...]
    #: A code object for AMD, or PTX for NVIDIA.
    code: bytes
    #: As emitted, before optimization. This is what the simulator runs.
    llvm_ir: str

    @property
    def takes_table(self) -> bool:
        """Whether its arguments go to it in device memory, one word after another."""
        return len(self.parameters) > MAX_ARGUMENTS and f" {TABLE})" in self.llvm_ir

    @property
    def dynamic_shared(self) -> int:
        """The bytes of shared memory that its launch must ask for."""
        found = re.search(rf"\.extern \.shared .* {DYNAMIC_SHARED}(\d+)\[".encode(), self.code)
        return int(found[1]) if found else 0

    @property
    def starts_early(self) -> bool:
        """Whether it waits by itself for the kernel before it, so that its launch need not."""
        return b"griddepcontrol.wait;" in self.code


@frozen
class Span:
    """The part of device memory that a pointer argument stands for."""

    name: str
    address: int
    size: int
    #: If it is a table of pointers, what they stand for.
    pointees: tuple[Span, ...] = ()


class Device(Protocol):
    """Calls take effect in the order in which they are made. Addresses are the device's."""

    def load(self, kernels: Sequence[DeviceKernel]) -> None: ...

    def allocate(self, size: int) -> int:
        """Gives 0 if there is no room."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, host_address: int, size: int) -> None: ...

    def download(self, host_address: int, address: int, size: int) -> None: ...

    def copy(self, address: int, source: int, size: int) -> None: ...

    def launch(self, kernel: str, workgroups: int, arguments: Sequence[Span | int]) -> None: ...

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Unloads the kernels."""
