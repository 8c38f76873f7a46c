"""A language model's calls on token ids, in loop IR. Each sequence has a cache of its own."""

from __future__ import annotations

import enum
from collections.abc import Callable

from treadle.artifact import Manifest
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, lt, ne
from treadle.errors import InputError
from treadle.export.constants import Refusals
from treadle.export.engine import Engine
from treadle.export.records import DTYPE_CODES, Status, Tensor
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index

_INPUTS = ("ids", "positions", "sequences", "table", "rows")
#: A longer prompt takes several passes, which bounds the working memory.
_MOST_TOKENS = 512


class _Sequence(enum.IntEnum):
    LENGTH = 0
    PAGES = 1
    #: For the engine, which has the state's memory.
    OWNER = 2
    #: The numbers of the pages, and then a block for each tensor of the state.
    TABLE = 3
    BLOCKS = 4


class Sequences:
    def __init__(self, manifest: Manifest, engine: Engine, context: int) -> None:
        state, names = manifest.state, tuple(info.name for info in manifest.inputs)
        shapes = {(len(info.shape), *info.shape[:1], *info.shape[2:3]) for info in state}
        is_paged = len(shapes) == 1 and all(isinstance(n, int) for x in state for n in x.shape[1:])
        if not is_paged or names != _INPUTS or [len(x.shape) for x in manifest.outputs] != [2]:
            raise InputError("only a language model has a context. Export this model without one.")
        if isinstance(context, bool) or not isinstance(context, int) or not 0 < context < 1 << 31:
            raise InputError(f"context must be a whole number from 1 to 2^31 - 1, not {context!r}.")
        self._manifest, self._engine, self.context = manifest, engine, context
        self.vocabulary, self._page = int(manifest.outputs[0].shape[1]), int(state[0].shape[2])
        #: Of one page, in each block.
        self._bytes = [ix.product(map(int, x.shape[1:])) * x.dtype.size for x in state]
        self.resize = Routine("sequence_resize", self._resize)
        self.public: dict[str, Callable[..., None]] = {
            "sequence_new": self._new,
            "sequence_free": self._free,
            "sequence_length": _length,
            "sequence_truncate": self._truncate,
        }

    def extend(
        self,
        b: WordBuilder,
        refuse: Refusals,
        record: Index,
        run: Callable[[Index, Index], Index],
        arguments: tuple[Index, Index, Index, Index],
    ) -> None:
        """`run(inputs, outputs)` gives a status. The length changes only if every pass succeeds."""
        sequence, ids, count, logits = arguments
        self._check(b, refuse, sequence, ids, count)
        self._engine.attach(b, refuse, record, sequence + _Sequence.OWNER * WORD)
        held, pages = b.get(sequence, _Sequence.LENGTH), b.get(sequence, _Sequence.PAGES)
        needed = b.word(ix.ceildiv(held + count, self._page))
        with b.if_(lt(pages, needed)):
            failed = ne(self.resize(b, sequence, ix.maximum(needed, pages + pages // 8)), 0)
            message = "out of memory: there is no room for a cache of ", held + count, " tokens."
            refuse.when(failed, *message, status=Status.OUT_OF_MEMORY)
        positions, zeros, row = b.local(_MOST_TOKENS), b.local(_MOST_TOKENS), b.local(1)
        output, blocks = b.local(Tensor.WORDS), sequence + _Sequence.BLOCKS * WORD
        with b.loop("turn", ix.ceildiv(count, _MOST_TOKENS)) as turn:
            first = turn * _MOST_TOKENS
            tokens = b.word(ix.minimum(count - first, _MOST_TOKENS))
            with b.loop("token", tokens) as token:
                b.set(positions, token, held + first + token)
                b.set(zeros, token, 0)
            b.set(row, 0, tokens - 1)
            width, state = ix.ceildiv(held + first + tokens, self._page), self._manifest.state
            inputs: list[tuple[Index, tuple[Index, ...]]] = [
                *((data, (tokens,)) for data in (ids + first * WORD, positions, zeros)),
                (b.get(sequence, _Sequence.TABLE), (1, width)),
                (row, (1,)),
                *(
                    (b.get(blocks, n), (needed, *map(int, x.shape[1:])))
                    for n, x in enumerate(state)
                ),
            ]
            status = run(self._listed(b, inputs), output)
            b.return_if(ne(status, Status.OK.value), status)
        b.set(sequence, _Sequence.LENGTH, held + count)
        with b.if_(ne(logits, 0)):
            b.set(logits, 0, b.get(output, Tensor.DATA))

    def _check(
        self, b: WordBuilder, refuse: Refusals, sequence: Index, ids: Index, count: Index
    ) -> None:
        refuse.when(eq(sequence, 0), "the sequence is NULL: sequence_new needs memory.")
        refuse.when(eq(ids, 0), "the ids are NULL. Give the address of the first.")
        refuse.when(lt(count, 1), "there must be at least one id, not ", count, ".")
        held = b.get(sequence, _Sequence.LENGTH)
        refuse.when(
            lt(self.context - held, count),
            *("the sequence has ", held, " tokens, and ", count),
            f" more do not fit in the context of {self.context}. Truncate it, or give fewer.",
        )
        with b.loop("token", count) as token:
            found = b.get(ids, token)
            is_outside = ex.apply("or", lt(found, 0), lt(self.vocabulary - 1, found))
            ending = f" is outside the vocabulary, which is from 0 to {self.vocabulary - 1}."
            refuse.when(is_outside, "the id ", found, ending)

    def _listed(self, b: WordBuilder, inputs: list[tuple[Index, tuple[Index, ...]]]) -> Index:
        tensors, infos = (
            b.local(len(inputs) * Tensor.WORDS),
            self._manifest.inputs + self._manifest.state,
        )
        for n, (info, (data, sizes)) in enumerate(zip(infos, inputs, strict=True)):
            shape = b.local(len(sizes))
            for axis, size in enumerate(sizes):
                b.set(shape, axis, size)
            for field, word in enumerate((data, DTYPE_CODES[info.dtype], len(sizes), shape)):
                b.set(tensors, n * Tensor.WORDS + field, word)
        return tensors

    def _new(self, b: WordBuilder) -> None:
        b.return_(b.result("calloc", _Sequence.BLOCKS + len(self._bytes), WORD))

    def _free(self, b: WordBuilder, sequence: Index) -> None:
        b.return_if(eq(sequence, 0))
        owner = b.get(sequence, _Sequence.OWNER)
        with b.loop("block", len(self._bytes)) as block:
            self._engine.free(b, owner, b.get(sequence, _Sequence.BLOCKS.value + block))
        self._engine.detach(b, owner)
        b.call("free", b.get(sequence, _Sequence.TABLE))
        b.call("free", sequence)

    def _truncate(self, b: WordBuilder, sequence: Index, length: Index) -> None:
        b.return_if(ex.apply("or", eq(sequence, 0), lt(length, 0)), Status.BAD_INPUT.value)
        b.return_if(lt(b.get(sequence, _Sequence.LENGTH), length), Status.BAD_INPUT.value)
        b.set(sequence, _Sequence.LENGTH, length)
        with b.if_(lt(2 * (needed := length // self._page + 1), b.get(sequence, _Sequence.PAGES))):
            self.resize(b, sequence, needed)

    def _resize(self, b: WordBuilder, sequence: Index, pages: Index) -> None:
        """Gives 1 if memory runs out. Some blocks are then larger than they need be."""
        kept, sizes = (
            b.word(ix.minimum(b.get(sequence, _Sequence.PAGES), pages)),
            b.local(len(self._bytes)),
        )
        b.set(sequence, _Sequence.PAGES, kept)
        for number, page_bytes in enumerate(self._bytes):
            b.set(sizes, number, page_bytes)
        with b.loop("block", len(self._bytes)) as n:
            size, old = b.get(sizes, n), b.get(sequence, _Sequence.BLOCKS.value + n)
            owner = b.get(sequence, _Sequence.OWNER)
            new = self._engine.renew(b, owner, old, pages * size, kept * size)
            b.return_if(eq(new, 0), 1)
            b.set(sequence, _Sequence.BLOCKS.value + n, new)
        table = b.result("calloc", pages, WORD)
        b.return_if(eq(table, 0), 1)
        b.call("free", b.get(sequence, _Sequence.TABLE))
        b.set(sequence, _Sequence.TABLE, table)
        with b.loop("page", pages) as page:
            b.set(table, page, page)
        b.set(sequence, _Sequence.PAGES, pages)


def _length(b: WordBuilder, sequence: Index) -> None:
    with b.if_(ne(sequence, 0)):
        b.return_(b.get(sequence, _Sequence.LENGTH))
