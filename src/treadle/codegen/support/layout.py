"""The records of the native runtime, as the number of each field's word."""

import enum

from treadle.ir import abi

#: Words that keep two fields out of one cache line, and out of a pair that is fetched together.
LINE = 16

#: The most blocks that a shelf can hold: enough for the caches of a language model's layers.
SPARES = 64

#: The most calls at once that have workers. One more runs alone until another has ended.
MOST_TEAMS = 64


class Shelf(enum.IntEnum):
    """Blocks that were freed, and are kept for reuse."""

    #: Counts the spares that found no empty place, so that they take turns with all.
    TURN = 0
    FIRST_SPARE = 1
    WORDS = FIRST_SPARE + SPARES


class Runtime(enum.IntEnum):
    """What all contexts share. It has no lock, which a fork could leave held."""

    POOL = 0
    #: The arguments of `abi.CREATE_RUNTIME`.
    PROCESSORS = 1
    INTERPRETER = 2
    HEAP_SHELF = 3
    MAPPED_SHELF = HEAP_SHELF + Shelf.WORDS
    WORDS = MAPPED_SHELF + Shelf.WORDS


class Call(enum.IntEnum):
    """The runtime's own part of a context."""

    RUNTIME = abi.Context.WORDS
    INTERPRETER = enum.auto()
    #: What the interpreter gave for its lock, and when it should next handle its signals, or 0.
    TOKEN = enum.auto()
    DEADLINE = enum.auto()
    #: That of this run, or 0 while it has had no need of one.
    TEAM = enum.auto()
    PROFILE = enum.auto()
    ARENA = enum.auto()
    ARENA_BYTES = enum.auto()
    #: These two are laid out like a `Block`'s links, and close the ring of this run's blocks.
    NEXT_BLOCK = enum.auto()
    PREVIOUS_BLOCK = enum.auto()
    #: The most bytes asked for since the last `abi.TRIM`: of the arena, and of that or a block.
    ARENA_NEEDED = enum.auto()
    LARGEST = enum.auto()
    WORDS = enum.auto()


class Block(enum.IntEnum):
    """The header in the `abi.ALIGNMENT` bytes before a block."""

    NEXT = 0
    PREVIOUS = 1
    #: With the header. They also tell whether it was mapped or came from the C library's heap.
    BYTES = 2
    #: What the heap gave, before it was aligned.
    ORIGIN = 3
    #: Of a spare: whether it has been one since the last `abi.TRIM_SPARES`.
    IS_STALE = 4


class Share(enum.IntEnum):
    """One thread's part of a launch."""

    #: Its unclaimed tasks, packed into one word.
    TASKS = 0
    #: The thread went to help another team, and may find tasks to steal when it comes back.
    UNFINISHED = 1


class Team(enum.IntEnum):
    """The threads of one call, and its launch."""

    #: Whoever sets this holds the team, and alone writes the fields up to `REMAINING`.
    BUSY = 0
    POOL = 1
    #: The number of its last worker, and how many it has.
    LAST = 2
    HELPERS = 3
    KERNEL = LINE
    ARGUMENTS = LINE + 1
    FIRST_TASK = LINE + 2
    #: Tasks of this launch that are not known to have finished.
    REMAINING = 2 * LINE
    #: A `Share` for the caller, and for each worker by its number, `LINE` words apart.
    FIRST_SHARE = 3 * LINE
    WORDS = FIRST_SHARE + abi.MAX_THREADS * LINE


class Worker(enum.IntEnum):
    #: A futex: 1 while the worker sleeps or is about to.
    ASLEEP = 0
    POOL = 1
    #: From 1 on.
    NUMBER = 2
    #: Its `pthread_t`.
    HANDLE = 3


class Pool(enum.IntEnum):
    #: The process that the workers belong to.
    PROCESS = 0
    #: Whoever sets this alone writes the next three fields.
    GROWING = 1
    WORKERS = 2
    #: The system refused a thread, so no more are asked for.
    EXHAUSTED = 3
    #: How many have ever been held, which are those that a worker looks at.
    TEAMS = 4
    #: Workers end, where they would have slept.
    STOPPING = 5
    #: A `Worker` for each number, `LINE` words apart.
    FIRST_WORKER = LINE
    FIRST_TEAM = FIRST_WORKER + abi.MAX_THREADS * LINE
    WORDS = FIRST_TEAM + MOST_TEAMS * Team.WORDS
