"""CUDA's driver API and HIP, as data. Treadle calls each function by CUDA's name for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from treadle.frozen import frozen
from treadle.ir import abi

#: hipErrorOutOfMemory and CUDA_ERROR_OUT_OF_MEMORY.
OUT_OF_MEMORY = 2
#: The keys of a launch's `extra` list, which gives all its arguments as one buffer.
BUFFER_POINTER, BUFFER_SIZE = 1, 2
#: CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES.
MAX_DYNAMIC_SHARED = 8
#: The handle that means another stream in each thread, so that no queue can serve it.
PER_THREAD_STREAM = 2


class KernelNode(NamedTuple):
    """Offsets in CUDA_KERNEL_NODE_PARAMS_v1 or hipKernelNodeParams, which fit in 64 bytes."""

    function: int
    grid: int
    block: int
    shared: int
    extra: int


@frozen
class Api:
    maker: str
    #: What `device=` calls such a GPU.
    device: str
    prefix: str
    #: The functions whose names differ by more than the prefix. None is for one that it lacks.
    renamed: Mapping[str, str | None]
    #: What ends the `extra` list.
    extra_end: int
    kernel_node: KernelNode
    #: In one launch.
    most_threads: int
    #: Whether it promises that a change to a graph leaves the launches under way as they were.
    updates_in_flight: bool
    #: The `DLDeviceType` of its memory.
    dlpack_device: int
    #: What both the driver and DLPack call the default stream.
    default_stream: int

    def symbol(self, name: str) -> str | None:
        own = self.renamed.get(name, name)
        return own and self.prefix + own

    def most_workgroups(self, threads: int) -> int:
        return min(abi.MAX_WORKGROUPS, self.most_threads // threads)


#: Without the suffix, these are older forms, such as with 32-bit addresses and sizes.
_SECOND_FORMS = (
    *("MemAlloc", "MemFree"),
    *("MemcpyHtoDAsync", "MemcpyDtoHAsync", "MemcpyDtoDAsync", "GraphAddDependencies"),
    *("DevicePrimaryCtxRelease", "CtxPushCurrent", "CtxPopCurrent"),
    *("StreamDestroy", "EventDestroy"),
)
_ONLY_CUDA = (
    *("DeviceGet", "DevicePrimaryCtxRetain", "DevicePrimaryCtxRelease"),
    *("CtxPushCurrent", "CtxPopCurrent"),
    # HIP's kernels need no leave to use all the shared memory, and cannot start early.
    *("FuncSetAttribute", "LaunchKernelEx", "GraphAddDependencies"),
)

#: By vendor.
APIS = {
    "nvidia": Api(
        maker="NVIDIA",
        device="cuda",
        prefix="cu",
        renamed={name: f"{name}_v2" for name in _SECOND_FORMS}
        | dict.fromkeys(("GetDevice", "SetDevice")),
        extra_end=0,
        kernel_node=KernelNode(function=0, grid=8, block=20, shared=32, extra=48),
        most_threads=1 << 62,
        updates_in_flight=True,
        dlpack_device=2,
        default_stream=1,
    ),
    "amd": Api(
        maker="AMD",
        device="rocm",
        prefix="hip",
        renamed={
            "DeviceGetCount": "GetDeviceCount",
            "MemAlloc": "Malloc",
            "MemFree": "Free",
            "MemHostAlloc": "HostMalloc",
            "MemFreeHost": "HostFree",
            "LaunchKernel": "ModuleLaunchKernel",
            "CtxSynchronize": "DeviceSynchronize",
            "StreamCreate": "StreamCreateWithFlags",
            "EventCreate": "EventCreateWithFlags",
            **dict.fromkeys(_ONLY_CUDA),
        },
        extra_end=3,
        kernel_node=KernelNode(function=24, grid=32, block=0, shared=56, extra=16),
        most_threads=(1 << 32) - 1,
        updates_in_flight=False,
        dlpack_device=10,
        default_stream=0,
    ),
}
