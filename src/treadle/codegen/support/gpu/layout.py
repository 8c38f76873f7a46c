"""The records of the GPU runtime, as the number of each field's word."""

from __future__ import annotations

import enum
from typing import cast

from treadle.codegen.support.layout import Call
from treadle.ir.device import DeviceKernel
from treadle.targets.drivers import Api

#: The driver's functions that a queue calls, and that an exported library loads its model with.
FUNCTIONS = (
    *("Init", "DeviceGet", "DevicePrimaryCtxRetain", "DevicePrimaryCtxRelease"),
    *("ModuleLoadData", "ModuleGetFunction", "FuncSetAttribute", "ModuleUnload"),
    *("CtxPushCurrent", "CtxPopCurrent", "GetDevice", "SetDevice", "CtxSynchronize"),
    *("MemAlloc", "MemFree", "MemHostAlloc", "MemFreeHost"),
    *("MemcpyHtoDAsync", "MemcpyDtoHAsync", "MemcpyDtoDAsync"),
    *("StreamCreate", "StreamDestroy", "StreamSynchronize", "StreamIsCapturing"),
    *("EventCreate", "EventDestroy", "EventElapsedTime", "LaunchKernel", "LaunchKernelEx"),
    *("GraphCreate", "GraphAddKernelNode", "GraphAddEventRecordNode", "GraphAddDependencies"),
    *("GraphInstantiateWithFlags", "GraphExecKernelNodeSetParams", "GraphLaunch"),
    *("GraphExecDestroy", "GraphDestroy"),
)
#: An older driver may lack these. Its kernels then do not start early.
OPTIONAL = "LaunchKernelEx", "GraphAddDependencies"

#: In place of a stream, asks for a queue with one of its own.
OWN_STREAM = -1
#: The sequences of kernels that a queue remembers.
GRAPHS = 32
#: Of the page-locked memory through which small inputs go up together.
STAGING_BYTES = 64 << 10


class Gpu(enum.IntEnum):
    """A module on one GPU. Its queues share this, and only read it."""

    #: CUDA's context, or HIP's number for the device.
    DEVICE = 0
    #: From here to the functions, the fields of `Api`.
    EXTRA_END = 1
    UPDATES_IN_FLIGHT = 2
    NODE_FUNCTION = 3
    NODE_GRID = 4
    NODE_BLOCK = 5
    NODE_SHARED = 6
    NODE_EXTRA = 7
    #: The address of each of `FUNCTIONS`, or 0.
    FIRST_FUNCTION = 8
    #: A `Site` for each launch site.
    FIRST_SITE = FIRST_FUNCTION + len(FUNCTIONS)


class Site(enum.IntEnum):
    FUNCTION = 0
    THREADS = 1
    MOST_WORKGROUPS = 2
    SHARED = 3
    ARGUMENTS = 4
    STARTS_EARLY = 5
    TAKES_TABLE = 6
    WORDS = 7


def gpu_words(api: Api, kernels: list[DeviceKernel]) -> list[int]:
    """A `Gpu` for the kernel of each site, with 0 for what only the driver can tell."""
    words = [0, api.extra_end, api.updates_in_flight, *api.kernel_node, *[0] * len(FUNCTIONS)]
    for each in kernels:
        words += 0, each.workgroup, api.most_workgroups(each.workgroup), each.dynamic_shared
        words += len(each.parameters), each.starts_early, each.takes_table
    return words


class Launch(enum.IntEnum):
    """In a list, each follows the last one's arguments."""

    SITE = 0
    WORKGROUPS = 1
    FIRST_ARGUMENT = 2


class Graph(enum.IntEnum):
    """A sequence of kernels that has been launched."""

    #: A list of `Launch` as the graph now has them, its length in words, and then their nodes.
    LAUNCHES = 0
    LENGTH = 1
    #: These are 0 until the sequence comes again.
    TEMPLATE = 2
    EXECUTABLE = 3
    #: The queue's `CLOCK` when it last came.
    USED = 4
    WORDS = 5


class Block(enum.IntEnum):
    """Device memory that a queue owns."""

    NEXT = 0
    ADDRESS = 1
    BYTES = 2
    #: The last of the queue's `RUNS` that took it, and the one that has it still, or 0.
    TAKEN = 3
    HELD = 4
    WORDS = 5


class Move(enum.IntEnum):
    """A copy of an input or an output. A list of them starts with their number."""

    #: For an input, which word of the list of inputs has its address, and gets the copy's.
    TO = 0
    FROM = 1
    BYTES = 2
    #: Whether an input is on the device already, but not aligned.
    IS_ON_DEVICE = 3
    WORDS = 4


class Failure(enum.IntEnum):
    """Why a queue stopped. A failed call of the driver is `FIRST_FUNCTION` plus its number."""

    NONE = 0
    OUT_OF_MEMORY = 1
    TOO_MANY_WORKGROUPS = 2
    IS_CAPTURING = 3
    FIRST_FUNCTION = 4


class Queue(enum.IntEnum):
    """A context for one stream. The stream's order is what makes it safe to reuse memory."""

    GPU = Call.WORDS
    STREAM = enum.auto()
    OWNS_STREAM = enum.auto()
    #: The first `Failure`, the driver's status or the count of workgroups, and the site plus 1.
    FAILURE = enum.auto()
    FAILED_WITH = enum.auto()
    FAILED_SITE = enum.auto()
    RUNS = enum.auto()
    BLOCKS = enum.auto()
    #: Page-locked: `STAGING_BYTES` for inputs, and then a word for `Context.READ`.
    STAGING = enum.auto()
    #: Whether anything has gone to the stream since the last wait, and from the staging memory.
    IS_BUSY = enum.auto()
    IS_STAGING = enum.auto()
    #: The list of `Launch` that has not gone yet: its words, its room for them, and its launches.
    PENDING = enum.auto()
    LENGTH = enum.auto()
    CAPACITY = enum.auto()
    COUNT = enum.auto()
    CLOCK = enum.auto()
    FIRST_GRAPH = enum.auto()
    WORDS = cast(int, FIRST_GRAPH) + GRAPHS * Graph.WORDS
