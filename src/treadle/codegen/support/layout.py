"""The records of the native runtime, as the number of each field's word."""

import enum

from treadle.ir import abi

__all__ = ["LINE", "SPARES", "Block", "Call", "Pool", "Runtime", "Share", "Shelf"]

#: Words that keep two fields out of one cache line, and out of a pair that is fetched together.
LINE = 16

#: The most blocks that a shelf can hold: enough for the caches of a language model's layers.
SPARES = 64


class Shelf(enum.IntEnum):
    """Blocks that were freed, and are kept for reuse."""

    #: Counts the blocks that became spares, so that a new one displaces the oldest.
    TURN = 0
    FIRST_SPARE = 1
    WORDS = FIRST_SPARE + SPARES


class Runtime(enum.IntEnum):
    """What all contexts share. It has no lock, which a fork could leave held."""

    POOL = 0
    HEAP_SHELF = 1
    MAPPED_SHELF = HEAP_SHELF + Shelf.WORDS
    WORDS = MAPPED_SHELF + Shelf.WORDS


class Call(enum.IntEnum):
    """The runtime's own part of a context."""

    RUNTIME = abi.Context.WORDS
    #: The pool of this run, or 0 to run on one thread.
    POOL = enum.auto()
    PROFILE = enum.auto()
    ARENA = enum.auto()
    ARENA_BYTES = enum.auto()
    #: These two are laid out like a `Block`'s links, and close the ring of this run's blocks.
    NEXT_BLOCK = enum.auto()
    PREVIOUS_BLOCK = enum.auto()
    WORDS = enum.auto()


class Block(enum.IntEnum):
    """The header in the `abi.ALIGNMENT` bytes before a block."""

    NEXT = 0
    PREVIOUS = 1
    #: With the header. They also tell whether it was mapped or came from the C library's heap.
    BYTES = 2


class Pool(enum.IntEnum):
    #: The process that the workers belong to.
    PROCESS = 0
    #: Whoever sets this owns the pool, and alone writes the fields up to `REMAINING`.
    BUSY = 1
    WORKERS = 2
    #: The system refused a thread, so no more are asked for.
    EXHAUSTED = 3
    #: Workers end, where they would have slept.
    STOPPING = 4
    KERNEL = LINE
    ARGUMENTS = LINE + 1
    FIRST_TASK = LINE + 2
    #: Tasks of this launch that are not known to have finished.
    REMAINING = 2 * LINE
    #: A `Share` for each thread, `LINE` words apart.
    FIRST_SHARE = 3 * LINE
    WORDS = FIRST_SHARE + abi.MAX_THREADS * LINE


class Share(enum.IntEnum):
    """One thread's part of a launch."""

    #: Its unclaimed tasks, packed into one word.
    TASKS = 0
    #: A futex: 1 while the worker sleeps or is about to.
    ASLEEP = 1
    POOL = 2
    THREAD = 3
    #: The worker's `pthread_t`.
    HANDLE = 4
