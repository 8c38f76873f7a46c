"""The records that Python, the runtime and the kernels share, as each field's word number."""

import enum
from enum import auto

#: The site at which every thread returns from its kernel.
EXIT = 0

#: Room for the operands that a wave's lanes pass to each other.
MAILBOX_BYTES = 16 << 10


class Thread(enum.IntEnum):
    STACK_POINTER = 0
    CORE = auto()
    NUMBER = auto()
    LANE = auto()
    #: How many its wave has. The last wave of a workgroup may be short.
    LANES = auto()
    #: The record of the wave's next lane, in a ring.
    NEXT_LANE = auto()
    #: Used in turn, so that a lane that is one step ahead overwrites nothing still to be read.
    MAILBOX = auto()
    OTHER_MAILBOX = auto()
    WORDS = auto()


class Core(enum.IntEnum):
    """A host thread, which runs one workgroup at a time."""

    STACK_POINTER = 0
    KERNEL = auto()
    WORKGROUPS = auto()
    #: The workgroups along x and along y. They are numbered with x fastest.
    GRID_X = auto()
    GRID_Y = auto()
    #: The address of the word from which all cores take the numbers of workgroups.
    TICKETS = auto()
    THREADS = auto()
    WAVE_SIZE = auto()
    FIRST_THREAD = auto()
    STACKS = auto()
    STACK_BYTES = auto()
    MAILBOXES = auto()
    SHARED = auto()
    SHARED_BYTES = auto()
    #: Before the first is an empty one, for a pointer that comes from no buffer.
    REGIONS = auto()
    #: The numbers of the regions that tables of pointers lead to.
    FIRST_POINTEE = auto()
    REGION_COUNT = auto()
    WORKGROUP = auto()
    #: Where the first lane of the running wave stopped, and where the first thread did.
    WAVE_SITE = auto()
    BARRIER_SITE = auto()
    #: Counts the stretches between barriers, through all workgroups.
    EPOCH = auto()
    FIRST_EPOCH = auto()
    #: The address of a `Fault`.
    FAULT = auto()
    #: Python sets this in mid-run, to end the workgroup.
    STOPPED = auto()

    # The rest is set only with checks.
    #: A function that takes the core whenever a wave reaches a barrier or returns.
    AFTER_WAVE = auto()
    SITES = auto()
    #: Each workgroup's `FIRST_EPOCH`.
    FIRST_EPOCHS = auto()
    TALLY = auto()
    LINE_BYTES = auto()
    #: The lanes in the order in which shared memory serves their 16-byte loads.
    WIDE_LOAD_ORDER = auto()
    #: For each word of shared memory, the last phase that touched it.
    LAST_PHASES = auto()
    PHASE = auto()
    REQUESTS = auto()
    REQUEST_COUNT = auto()
    BUCKETS = auto()
    WORDS = auto()


class Scope(enum.IntEnum):
    GLOBAL = 0
    SHARED = auto()
    PRIVATE = auto()


class Region(enum.IntEnum):
    """An argument of the kernel, one of its arrays, or what a table of pointers leads to."""

    #: An argument's value.
    BASE = 0
    SIZE = auto()
    SCOPE = auto()
    #: The shadow cell of an address is number `(address - ORIGIN) >> SHIFT` of `CELLS`.
    #: Memory that the launch only reads has none.
    CELLS = auto()
    ORIGIN = auto()
    SHIFT = auto()
    WORDS = auto()


class Site(enum.IntEnum):
    """An access in the kernel's text."""

    KIND = 0
    WIDTH = auto()
    ALIGNMENT = auto()
    WORDS = auto()


class Cause(enum.IntEnum):
    NONE = 0
    #: Out of bounds, or misaligned.
    BAD_ACCESS = auto()
    DIVERGENCE = auto()
    ABSENT_LANE = auto()
    UNEQUAL_COPIES = auto()
    RACE = auto()
    UNINITIALISED = auto()
    STOPPED = auto()


class Fault(enum.IntEnum):
    CAUSE = 0
    THREAD = auto()
    SITE = auto()
    REGION = auto()
    OFFSET = auto()
    #: The other party, and what it did: a site, or for a race a kind of access.
    OTHER_THREAD = auto()
    OTHER_ACTION = auto()
    OTHER_EPOCH = auto()
    WORDS = auto()


class Tally(enum.IntEnum):
    FLOPS = 0
    #: Each of these pairs is indexed by whether the access writes.
    BYTES_LOADED = auto()
    BYTES_STORED = auto()
    LOAD_BYTES_USED = auto()
    STORE_BYTES_USED = auto()
    LOAD_LINE_BYTES = auto()
    STORE_LINE_BYTES = auto()
    SHARED_PHASES = auto()
    SHARED_CYCLES = auto()
    WORST_CONFLICT = auto()
    WORDS = auto()
