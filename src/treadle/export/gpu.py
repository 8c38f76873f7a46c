"""What a library for a GPU does behind its interface."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from treadle.artifact import Artifact
from treadle.codegen.support.gpu import blocks, driver, gpu_support_functions, queues
from treadle.codegen.support.gpu.layout import OWN_STREAM, Failure, Gpu, Move, Queue
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, lt, ne
from treadle.export import constants
from treadle.export.constants import Constants, Refusals, address_of
from treadle.export.engine import ON_HOST, Engine, Listed, listed
from treadle.export.gpu_loading import Card, Loading
from treadle.export.records import Status
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.targets import Target
from treadle.targets.drivers import OUT_OF_MEMORY, PER_THREAD_STREAM

_NO_MEMORY = (
    "out of memory: the model's tensors do not fit. Use smaller inputs, or free some memory."
)


class _Record(enum.IntEnum):
    CARD = 0
    #: Made by the first run, and again when the stream changes.
    QUEUE = 1
    STREAM = 2
    #: Whether the outputs of the last run are the device's blocks, or else the C library's.
    HAS_DEVICE_OUTPUTS = 3
    WORDS = 4


class GpuEngine(Engine):
    takes_streams = True
    libraries = (("dl", 2),)

    def __init__(self, artifact: Artifact, machine: Target, texts: Constants) -> None:
        self._manifest, self._texts = artifact.manifest, texts
        self._loading = Loading(artifact, texts)
        self._renew = Routine("library_renew_cache", self._renew_block)
        self._free = Routine("library_free_cache", self._free_block)
        self.machine, self.support = machine, gpu_support_functions(machine)
        self.routines = *self._loading.routines, self._renew, self._free

    def create(self, b: WordBuilder, threads: Index, gpu: Index) -> Index:
        record = b.result("calloc", int(_Record.WORDS), WORD)
        b.return_if(eq(record, 0))
        b.set(record, _Record.CARD, card := self._loading.open(b, gpu))
        with b.if_(eq(card, 0)):
            b.call("free", record)
            b.return_(0)
        return record

    def destroy(self, b: WordBuilder, record: Index, held: Index) -> None:
        self.release_outputs(b, record, held, ON_HOST)
        self._end_queue(b, record)
        self._loading.release(b, b.get(record, _Record.CARD))
        b.call("free", record)

    def objection(self, b: WordBuilder, record: Index) -> tuple[Index, Index]:
        card = b.get(record, _Record.CARD)
        return b.get(card, Card.OBJECTION), card + Card.DETAIL * WORD

    def call(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        lists: tuple[Index, Index],
        stream: Index,
    ) -> tuple[Index, Index]:
        manifest, (inputs, outputs) = self._manifest, lists
        message = "the stream is the per-thread default one, or none at all. Create a stream."
        refuse.when(eq(stream, PER_THREAD_STREAM), message)
        queue, card = self._queue_for(b, refuse, record, stream), b.get(record, _Record.CARD)
        tensors = listed(b, inputs, manifest.inputs + manifest.state)
        state, moves = tensors[len(manifest.inputs) :], _Moves(b, len(tensors))
        is_on_host = lt(stream, 0)
        for each in tensors:
            is_aligned = eq(ex.apply("and", each.address, abi.ALIGNMENT - 1), 0)
            stays = ex.apply(
                "and", ex.apply("and", lt(-1, stream), is_aligned), ne(each.address, 0)
            )
            if any(each is own for own in state):
                message = f"the state {each.name!r} is not aligned to {abi.ALIGNMENT} bytes."
                is_lost = ex.both(lt(-1, stream), eq(is_aligned, 0), ne(each.size, 0))
                refuse.when(is_lost, f"{message} Put it at a multiple of that.")
                stays = ex.apply("or", stays, lt(stream, ON_HOST))
            with b.if_(eq(stays, 0)):
                moves.add(each.word, each.address, each.size, b.word(_flag(lt(-1, stream))))
        entry, weights = address_of(b, manifest.entry), b.get(card, Card.WEIGHTS)
        status = queues.run(b, queue, entry, weights, inputs, outputs, moves.address, 0)
        self._refuse_if_failed(b, refuse, queue)
        with b.if_(eq(status, abi.OK)):
            results = listed(b, outputs, manifest.outputs)
            with b.if_(is_on_host):
                self._download(b, refuse, queue, lists, (state, results), stream)
            with b.else_():
                for each in results:
                    blocks.hand_over(b, queue, each.address)
        return status, queue

    def call_function(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        entry: str,
        lists: tuple[Index, Index],
        buffers: Sequence[tuple[Listed, bool]],
    ) -> tuple[Index, Index]:
        queue, moves = self._queue_for(b, refuse, record, ON_HOST), _Moves(b, len(buffers))
        for each, _ in buffers:
            moves.add(each.word, each.address, each.size, 0)
        weights = b.get(b.get(record, _Record.CARD), Card.WEIGHTS)
        status = queues.run(b, queue, address_of(b, entry), weights, *lists, moves.address, 0)
        with b.if_(eq(status, abi.OK)):
            back = _Moves(b, len(buffers))
            for each in (each for each, is_written in buffers if is_written):
                back.add(each.address, b.get(lists[0], each.word), each.size, 0)
            queues.deliver(b, queue, back.address)
        self._refuse_if_failed(b, refuse, queue)
        return status, queue

    def release_outputs(self, b: WordBuilder, record: Index, held: Index, stream: Index) -> None:
        for each in listed(b, held, self._manifest.outputs):
            with b.if_(ne(b.get(record, _Record.HAS_DEVICE_OUTPUTS), 0)):
                blocks.adopt(b, b.get(record, _Record.QUEUE), each.address, each.size)
            with b.else_():
                b.call("free", each.address)
        b.set(record, _Record.HAS_DEVICE_OUTPUTS, _flag(lt(-1, stream)))

    def attach(self, b: WordBuilder, refuse: Refusals, record: Index, owner: Index) -> None:
        card, field = b.get(record, _Record.CARD), Card.GPU + Gpu.DEVICE
        with b.if_(eq(b.get(owner, 0), 0)):
            b.atomic("add", card, Card.USERS, 1)
            b.set(owner, 0, card)
        is_elsewhere = ne(b.get(b.get(owner, 0), field), b.get(card, field))
        refuse.when(
            is_elsewhere, "the sequence is on another GPU. Extend it with a model on that one."
        )

    def detach(self, b: WordBuilder, owner: Index) -> None:
        self._loading.release(b, owner)

    def renew(self, b: WordBuilder, owner: Index, old: Index, size: Index, kept: Index) -> Index:
        return self._renew(b, owner, old, size, kept)

    def free(self, b: WordBuilder, owner: Index, block: Index) -> None:
        self._free(b, owner, block)

    def _renew_block(
        self, b: WordBuilder, card: Index, old: Index, size: Index, kept: Index
    ) -> None:
        new = b.variable(ex.as_expr(0), "new")
        with self._loading.queue_on(b, card) as queue:
            b.assign(new, driver.make(b, queue, "MemAlloc", size))
            with b.if_(ne(kept, 0)):
                driver.enqueue(b, queue, "MemcpyDtoDAsync", new, old, kept)
                driver.wait(b, queue)
        has_failed = driver.is_stopped(b, queue)
        self._free(b, card, ex.select(has_failed, new, old))
        b.return_(ex.select(has_failed, ex.as_expr(0), new))

    def _free_block(self, b: WordBuilder, card: Index, block: Index) -> None:
        b.return_if(eq(block, 0))
        with self._loading.queue_on(b, card) as queue:
            driver.call(b, queue, "MemFree", block)

    def _queue_for(self, b: WordBuilder, refuse: Refusals, record: Index, stream: Index) -> Index:
        wanted = b.word(ex.apply("max", stream, OWN_STREAM))
        is_first = eq(b.get(record, _Record.QUEUE), 0)
        with b.if_(ex.apply("or", is_first, ne(b.get(record, _Record.STREAM), wanted))):
            new = queues.create(b, b.get(record, _Record.CARD) + Card.GPU * WORD, wanted, 0)
            refuse.when(eq(new, 0), _NO_MEMORY, status=Status.OUT_OF_MEMORY)
            with b.if_(driver.is_stopped(b, new)):
                failed = b.local(int(Queue.WORDS))
                b.call("memmove", failed, new, Queue.WORDS * WORD)
                queues.destroy(b, new)
                self._refuse_if_failed(b, refuse, failed)
            self._end_queue(b, record)
            b.set(record, _Record.QUEUE, new)
            b.set(record, _Record.STREAM, wanted)
        return b.get(record, _Record.QUEUE)

    def _end_queue(self, b: WordBuilder, record: Index) -> None:
        queue = b.get(record, _Record.QUEUE)
        with b.if_(ne(queue, 0)):
            b.set(queue, Queue.IS_BUSY, 1)  # with the caller's own work on the outputs
            queues.destroy(b, queue)

    def _download(
        self,
        b: WordBuilder,
        refuse: Refusals,
        queue: Index,
        lists: tuple[Index, Index],
        tensors: tuple[Sequence[Listed], Sequence[Listed]],
        stream: Index,
    ) -> None:
        """Each output's address becomes that of a copy on the host."""
        (inputs, outputs), (state, results) = lists, tensors
        moves, missing = _Moves(b, len(state) + len(results)), b.variable(ex.FALSE, "missing")
        for each in results:
            b.set(outputs, each.word, copy := b.result("malloc", each.size + 1))
            b.assign(missing, ex.apply("or", missing, eq(copy, 0)))
            moves.add(copy, each.address, each.size, 0)
        with b.if_(eq(stream, ON_HOST)):
            for each in state:
                moves.add(each.address, b.get(inputs, each.word), each.size, 0)
        with b.if_(missing):
            driver.fail(b, queue, Failure.OUT_OF_MEMORY.value, 0, 0)
        with b.else_():
            queues.deliver(b, queue, moves.address)
        with b.if_(driver.is_stopped(b, queue)):
            for each in results:
                b.call("free", b.get(outputs, each.word))
            self._refuse_if_failed(b, refuse, queue)

    def _refuse_if_failed(self, b: WordBuilder, refuse: Refusals, queue: Index) -> None:
        failure, number = b.get(queue, Queue.FAILURE), b.get(queue, Queue.FAILED_WITH)
        is_call = lt(Failure.FIRST_FUNCTION - 1, failure)
        is_full = ex.apply("and", is_call, eq(number, OUT_OF_MEMORY))
        is_full = ex.apply("or", is_full, eq(failure, Failure.OUT_OF_MEMORY.value))
        refuse.when(is_full, _NO_MEMORY, status=Status.OUT_OF_MEMORY)
        refuse.when(
            eq(failure, Failure.TOO_MANY_WORKGROUPS.value),
            *("a kernel needs ", number, " workgroups, which no launch has. Use smaller inputs."),
        )
        refuse.when(
            eq(failure, Failure.IS_CAPTURING.value),
            "the stream is being captured into a graph. Call the model outside the capture.",
        )
        with b.if_(is_call):
            base = address_of(b, constants.SYMBOL)
            table = base + self._loading.failures("the GPU failed", ".")
            text = base + b.get(table, failure - int(Failure.FIRST_FUNCTION))
            refuse.with_text(text, queue + Queue.FAILED_WITH * WORD, Status.INTERNAL_ERROR)


class _Moves:
    """A list of `Move` on the stack."""

    def __init__(self, b: WordBuilder, most: int) -> None:
        self._b, self.address = b, b.local(1 + most * Move.WORDS)
        b.set(self.address, 0, 0)

    def add(self, *words: Index) -> None:
        b, count = self._b, self._b.get(self.address, 0)
        for field, word in enumerate(words, 1):
            b.set(self.address, count * int(Move.WORDS) + field, word)
        b.set(self.address, 0, count + 1)


def _flag(condition: Expr) -> Expr:
    return ex.select(condition, ex.as_expr(1), 0)
