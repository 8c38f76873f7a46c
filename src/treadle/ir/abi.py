"""The contract between compiled code and whatever calls it. Everything in it is a 64-bit word.

    status = treadle_run(context, weights, inputs, outputs)

`inputs` and `outputs` list each tensor in turn: the address of its row-major elements, then its
dimensions. The caller fills in `inputs`, which are only read, and has checked their shapes. The
code fills in `outputs`, each with a block of its own from `Context.ALLOCATE`. A call has its
context to itself. When it returns, with any status, the blocks that are still allocated are the
caller's to free.

A program's state follows its inputs in `inputs`, in the same form, and is updated in place. A call
that fails has changed at most the rows that it was to append to a cache.

For a GPU the entry is still code for the host, but every tensor is on the device. `weights`, the
addresses in `inputs` and `outputs`, and what RESERVE and ALLOCATE give are the device's, and FREE
and COPY act there. The entry never loads or stores through them: it uses `Context.READ`. THREADS
is 1. Every pointer that is passed to a device kernel is a multiple of `ALIGNMENT`.

A named function has an entry of the same form, and works in place. Its `inputs` have, for each
buffer, its address, its dimensions and its strides in elements, and for each scalar, a word with
the value in its first bytes. Its `outputs` get a word of that kind for each result. For a GPU,
the buffers are on the device and no stride is negative; the two lists of words are the host's.
"""

import enum

VERSION = 2
#: Its code never polls, its context ends before POLL, and its support takes no interpreter.
OLDEST_VERSION = 1
ENTRY = "treadle_run"
#: The last input of a model that draws random numbers: two i64, which are fresh entropy and the
#: number of earlier runs.
RANDOM_INPUT = "treadle.random"

#: Of the arena, of allocated blocks, of the weights and of each tensor among them.
ALIGNMENT = 64

OK = 0
OUT_OF_MEMORY = 1
#: Status `FIRST_CHECK + n` says that check `n` of the program failed.
FIRST_CHECK = 2
#: Status `FIRST_FAULT - n` says the same of a debug build's check, which no input should fail.
FIRST_FAULT = -1
#: The run was told to stop.
STOPPED = 1 << 30

#: How many numbers a failed check can report.
DETAILS = 16


class Context(enum.IntEnum):
    """The words of a context that compiled code uses. The runtime's own come after `WORDS`."""

    #: parallel_for(context, kernel, arguments, tasks, site) calls kernel(arguments, task, thread)
    #: for each task, with thread < THREADS. `arguments` is the address of the kernel's words.
    #: For a device, `kernel` is 0, as the site names it, and the launch's extents follow its words.
    PARALLEL_FOR = 0
    #: reserve(context, bytes) gives this context's arena, grown if need be, or 0 if it cannot.
    #: Growing loses its contents.
    RESERVE = 1
    #: allocate(context, bytes) gives a new block, also for 0 bytes, or 0 if it cannot.
    ALLOCATE = 2
    #: free(context, block)
    FREE = 3
    #: copy(destination, source, bytes), and for a GPU the context after those.
    COPY = 4
    THREADS = 5
    #: read(context, address, bytes) waits for a device, and gives up to 8 of its bytes as a word.
    READ = 6
    #: map(context, address, writes) gives, for a GPU, where the host can use the block that an
    #: address is in, or 0. That lasts until the next launch or free. An address on the host's own
    #: stack stays as it is, and may be given to a launch too.
    MAP = 7
    #: The numbers for the message of a failed check.
    FIRST_DETAIL = 8
    #: poll(context) gives 1 if the run must stop, and then sets STOPPED. Any of the run's threads
    #: may call it, and code that may run long does so every few milliseconds.
    POLL = FIRST_DETAIL + DETAILS
    #: Once this is not 0, a launch may return with tasks not done.
    STOPPED = POLL + 1
    #: The code's own count of the calls between its functions, by which a recursion polls.
    CALLS = POLL + 2
    WORDS = POLL + 3


# What follows is the contract of the support code, which makes contexts. It comes with every
# artifact, and one copy can serve all the modules of a process.


class Interpreter(enum.IntEnum):
    """A caller that holds a lock, and handles signals only while it does, as Python."""

    #: unlock() gives a token for lock(token).
    UNLOCK = 0
    LOCK = 1
    #: handle_signals() gives an `int` that is not 0 if the run must stop.
    HANDLE_SIGNALS = 2
    #: The `pthread_t` of the one thread that handles them.
    THREAD = 3
    WORDS = 4


#: create_runtime(processors, interpreter) gives the state that contexts share, for the life of the
#: process, or 0. Calls at once get workers of their own as far as `processors` goes. With an
#: `Interpreter`, and not 0, `call` is made with its lock held, and lets go of it meanwhile.
CREATE_RUNTIME = "treadle_create_runtime"
#: create_context(runtime, threads) gives a context, or 0.
CREATE_CONTEXT = "treadle_create_context"
#: destroy_context(context)
DESTROY_CONTEXT = "treadle_destroy_context"
#: call(context, entry, weights, inputs, outputs, ranks, profile) runs an entry, gives its status,
#: and frees every block but the outputs of a run that succeeded. `ranks` has the number of
#: outputs, then the rank of each. `profile` is 0, or has two words for each launch site, to which
#: its nanoseconds and its number of launches are added.
CALL = "treadle_call"
#: release(runtime, block) frees an output.
RELEASE = "treadle_release"
#: trim(context), between calls, gives back an arena that is over twice what any call has needed
#: since the last trim. Early copies of the support lack this function and the next two.
TRIM = "treadle_trim"
#: trim_spares(runtime) gives back each freed block that no call has used since the last.
TRIM_SPARES = "treadle_trim_spares"
#: largest(context) gives the address of a word: the most bytes that a call has asked for at once
#: since the last trim.
LARGEST = "treadle_largest"

MAX_THREADS = 1024
#: In one launch of a device kernel.
MAX_WORKGROUPS = (1 << 31) - 1
