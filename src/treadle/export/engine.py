"""What runs a model behind a library's interface: here the processor, and in `gpu` a GPU."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from treadle.artifact import Manifest
from treadle.codegen.support import linux, memory, support_functions, teams
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, ne
from treadle.export import constants, processor
from treadle.export.constants import WEIGHTS, Constants, Refusals, address_of
from treadle.export.quota import within_quota
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.nodes import Function
from treadle.ir.program import TensorInfo
from treadle.targets import Target

#: In place of a stream: the tensors are the host's, or are so but for a state from `Engine.renew`.
ON_HOST, STATE_IN_PLACE = -1, -2


class Engine(ABC):
    """Each method adds code to a function of the interface. A handle has one `record`."""

    #: Where the interface runs, and the functions that it needs there.
    machine: Target
    support: Sequence[Function]
    routines: Sequence[Routine] = ()
    takes_streams = False
    #: What it needs of the system besides libc and pthreads, by name and version.
    libraries: Sequence[tuple[str, int]] = ()

    @abstractmethod
    def create(self, b: WordBuilder, threads: Index, gpu: Index) -> Index:
        """The record. The function returns 0 if memory runs out."""

    @abstractmethod
    def destroy(self, b: WordBuilder, record: Index, held: Index) -> None:
        """`held` lists the last run's outputs, or is all zeros."""

    @abstractmethod
    def objection(self, b: WordBuilder, record: Index) -> tuple[Index, Index]:
        """Why this machine cannot run the kernels, or 0; and the message's numbers."""

    @abstractmethod
    def call(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        lists: tuple[Index, Index],
        stream: Index,
    ) -> tuple[Index, Index]:
        """Runs the entry on the ABI's two lists. Gives its status, and its context."""

    @abstractmethod
    def call_function(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        entry: str,
        lists: tuple[Index, Index],
        buffers: Sequence[tuple[Listed, bool]],
    ) -> tuple[Index, Index]:
        """As `call`, for a named function. Each buffer is the host's, and may be written."""

    @abstractmethod
    def release_outputs(self, b: WordBuilder, record: Index, held: Index, stream: Index) -> None:
        """Frees the outputs before those of a run on this stream."""

    def attach(self, b: WordBuilder, refuse: Refusals, record: Index, owner: Index) -> None:  # noqa: B027
        """Readies a sequence, whose word at the address `owner` says where its cache is."""

    def detach(self, b: WordBuilder, owner: Index) -> None:  # noqa: B027
        """Here and below, `owner` is that word."""

    def renew(self, b: WordBuilder, owner: Index, old: Index, size: Index, kept: Index) -> Index:
        """Gives a block of a cache with the first bytes of the old one, and frees that; or 0."""
        new = b.result("aligned_alloc", abi.ALIGNMENT, ix.round_up(size, abi.ALIGNMENT))
        with b.if_(ex.both(ne(new, 0), ne(old, 0))):
            b.call("memmove", new, old, kept)
            b.call("free", old)
        return new

    def free(self, b: WordBuilder, owner: Index, block: Index) -> None:
        b.call("free", block)


class Listed(NamedTuple):
    """A tensor in a list of `ir.abi`."""

    name: str
    word: int
    address: Index
    #: In bytes.
    size: Index


def starts_of(tensors: Sequence[TensorInfo]) -> list[int]:
    """The first word of each tensor in a list of `ir.abi`, and then the length of the list."""
    starts = [0]
    for info in tensors:
        starts.append(starts[-1] + 1 + len(info.shape))
    return starts


def listed(b: WordBuilder, words: Index, tensors: Sequence[TensorInfo]) -> list[Listed]:
    found = []
    for info, start in zip(tensors, starts_of(tensors), strict=False):
        size: Index = info.dtype.size
        for axis in range(len(info.shape)):
            size = b.word(size * b.get(words, start + 1 + axis))
        found.append(Listed(info.name, start, b.get(words, start), size))
    return found


class _Record(enum.IntEnum):
    RUNTIME = 0
    CONTEXT = 1
    OBJECTION = 2
    #: Named functions may write to their weights, so a handle has its own.
    GLOBALS = 3
    WORDS = 4


class ProcessorEngine(Engine):
    """A record has a runtime of its own, so there is no global state, and its threads can end."""

    def __init__(self, manifest: Manifest, texts: Constants) -> None:
        self._manifest, self._texts = manifest, texts
        self.machine, self.support = manifest.target, support_functions(manifest.target)

    def create(self, b: WordBuilder, threads: Index, gpu: Index) -> Index:
        count = b.variable(ex.as_expr(threads), "count")
        with b.if_(eq(threads, 0)):
            b.assign(count, self.machine.cores or within_quota(b, self._texts, linux.processors(b)))
        record = b.result("calloc", int(_Record.WORDS), WORD)
        b.return_if(eq(record, 0))
        b.set(record, _Record.OBJECTION, processor.objection(b, self._texts, self.machine))
        if size := bool(self._manifest.functions) * self._manifest.weight_bytes:
            own = b.result("aligned_alloc", abi.ALIGNMENT, ix.round_up(size, abi.ALIGNMENT))
            with b.if_(eq(own, 0)):
                b.call("free", record)
                b.return_(0)
            b.set(record, _Record.GLOBALS, b.result("memmove", own, address_of(b, WEIGHTS), size))
        b.set(record, _Record.RUNTIME, runtime := b.result(abi.CREATE_RUNTIME, count, 0))
        with b.if_(ne(runtime, 0)):
            b.set(record, _Record.CONTEXT, b.result(abi.CREATE_CONTEXT, runtime, count))
        with b.if_(eq(b.get(record, _Record.CONTEXT), 0)):
            b.call("free", runtime)
            b.call("free", b.get(record, _Record.GLOBALS))
            b.call("free", record)
            b.return_(0)
        return record

    def destroy(self, b: WordBuilder, record: Index, held: Index) -> None:
        runtime = b.get(record, _Record.RUNTIME)
        teams.stop(b, runtime)
        self.release_outputs(b, record, held, ON_HOST)
        b.call(abi.DESTROY_CONTEXT, b.get(record, _Record.CONTEXT))
        memory.free_spares(b, runtime)
        b.call("free", runtime)
        b.call("free", b.get(record, _Record.GLOBALS))
        b.call("free", record)

    def objection(self, b: WordBuilder, record: Index) -> tuple[Index, Index]:
        return b.get(record, _Record.OBJECTION), 0

    def call(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        lists: tuple[Index, Index],
        stream: Index,
    ) -> tuple[Index, Index]:
        context, ranks = (
            b.get(record, _Record.CONTEXT),
            [len(x.shape) for x in self._manifest.outputs],
        )
        entry, weights = address_of(b, self._manifest.entry), address_of(b, WEIGHTS)
        counts = address_of(b, constants.SYMBOL) + self._texts.words([len(ranks), *ranks])
        return b.result(abi.CALL, context, entry, weights, *lists, counts, 0), context

    def call_function(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        entry: str,
        lists: tuple[Index, Index],
        buffers: Sequence[tuple[Listed, bool]],
    ) -> tuple[Index, Index]:
        context, weights = b.get(record, _Record.CONTEXT), b.get(record, _Record.GLOBALS)
        no_outputs = address_of(b, constants.SYMBOL) + self._texts.words([0])
        code = address_of(b, entry)
        return b.result(abi.CALL, context, code, weights, *lists, no_outputs, 0), context

    def release_outputs(self, b: WordBuilder, record: Index, held: Index, stream: Index) -> None:
        for start in starts_of(self._manifest.outputs)[:-1]:
            block = b.get(held, start)
            with b.if_(ne(block, 0)):
                memory.release(b, b.get(record, _Record.RUNTIME), block)
