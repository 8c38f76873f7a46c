"""How each vendor's chips move 16 bytes into shared memory without passing through registers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Const, Expr, Type
from treadle.targets import Target, direct_loads, ptx

PIECE_BYTES = 16


class Piece(NamedTuple):
    """One for each thread. They lie side by side in shared memory, in the order of the threads."""

    #: Where the first thread's goes.
    start: Expr
    source: Expr
    #: Where this is false, the piece is zeros and its source is not read.
    is_read: Expr | None = None
    #: Where this is false, the thread has no piece.
    exists: Expr | None = None


@frozen
class Copies(ABC):
    b: Builder
    thread: Index

    @abstractmethod
    def start(self, pieces: Sequence[Piece]) -> None: ...

    @abstractmethod
    def commit(self) -> None:
        """Closes a group of this thread's copies."""

    @abstractmethod
    def wait(self, most: int) -> None:
        """Until at most so many of the latest groups are under way."""


def copies_for(b: Builder, target: Target, thread: Index) -> Copies:
    return _DirectLoads(b, thread) if direct_loads.has(target) else _AsyncCopies(b, thread)


def _after(start: Expr, pieces: Index) -> Expr:
    return ex.address(start, pieces * (PIECE_BYTES // start.type.dtype.size))


def _word(number: int) -> Expr:
    return ex.as_expr(number, DType.i32)


class _AsyncCopies(Copies):
    def start(self, pieces: Sequence[Piece]) -> None:
        for start, source, is_read, exists in pieces:
            size = ex.select(is_read, _word(PIECE_BYTES), 0)
            with self.b.if_(exists):
                self.b.call(ptx.name_of("copy"), _after(start, self.thread), source, size)

    def commit(self) -> None:
        self.b.call(ptx.name_of("commit_copies"))

    def wait(self, most: int) -> None:
        self.b.call(ptx.name_of("await_copies", most))


class _DirectLoads(Copies):
    """LLVM awaits all of these before any access to shared memory, so zeros are stored first."""

    def start(self, pieces: Sequence[Piece]) -> None:
        b, first = self.b, self.thread // direct_loads.LANES * direct_loads.LANES
        for start, _, is_read, exists in pieces:
            if is_read:
                zeros = Const(Type(start.type.dtype, PIECE_BYTES // start.type.dtype.size), 0)
                is_empty = ex.both(exists, ex.apply("not", is_read))
                b.store(_after(start, self.thread), 0, zeros, is_empty)
        for start, source, is_read, exists in pieces:
            with b.if_(ex.both(exists, is_read)):
                words = map(_word, (PIECE_BYTES, 0, 0))
                b.call(direct_loads.LOAD, source, _after(start, first), *words)

    def commit(self) -> None:
        """A wait is for all of them."""

    def wait(self, most: int) -> None:
        self.b.call(direct_loads.WAIT, _word(direct_loads.ALL_LOADS))
