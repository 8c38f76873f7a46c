"""Asks for the memory of large tensors before it is needed.

A processor follows a few plain streams by itself. It loses those that jump from row to row, and
some processors follow no masked access at all. Those are common: short rows that share a vector
and strided loads are masked, and LLVM folds a `select` into the load of its operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Stmt
from treadle.kernels.frame import Frame
from treadle.kernels.nests import SHORT_ROW

#: How far ahead one stream is fetched, and each of many that go down the rows of a matrix.
_AHEAD_BYTES, _COLUMN_AHEAD_BYTES = 4096, 512
#: A table is fetched this far ahead, which is more than most rows or planes that are gathered in.
_TABLE_AHEAD_BYTES = 16384
#: The denominator of a table's size over a result's.
_FRACTION = 1 << 14


@contextmanager
def only_prefetching(frame: Frame) -> Iterator[None]:
    """In place of the scalar code inside, asks for the memory that it would touch."""
    with frame.b.capture() as statements:
        yield
    large = frame.large_tensors()
    named = {each.variable for each in statements if isinstance(each, ir.Let)}
    for _, node in traverse.nodes(tuple(statements)):
        if not isinstance(node, ir.Load | ir.Store) or isinstance(node.offset, Expr):
            continue
        if node.pointer in large and named.isdisjoint(ix.symbols_of(node.offset)):
            frame.b.prefetch(node.pointer, node.offset, level=1)


def prefetch_gathered_row(frame: Frame, term: Callable[[Index], Expr], column: Index) -> None:
    """Asks for what `term` loads at a column of rows that it gathers. The rows must exist."""
    b, along = frame.b, Symbol("column")
    with b.capture() as statements:
        term(along)
    lets = [each for each in statements if isinstance(each, ir.Let)]
    named, large = {each.variable for each in lets}, frame.large_tensors()
    wanted: list[Stmt] = [
        ir.Prefetch(load.pointer, ix.substitute(load.offset, {along: column}), 1, source=b.source)
        for load in (each.value for each in lets)
        if isinstance(load, ir.Load) and load.pointer in large
        if not isinstance(load.offset, Expr) and ix.stride_of(load.offset, along) == 1
        if not named.isdisjoint(ix.symbols_of(load.offset))
    ]
    needed = set(traverse.free_variables(tuple(wanted)))
    for each in reversed(lets):
        if each.variable in needed:
            wanted.insert(0, each)
            needed.update(traverse.free_variables((each,)))
    if along not in needed:
        b.add(*wanted)


@contextmanager
def streaming(frame: Frame) -> Iterator[None]:
    """Adds prefetches to the loops inside that need them, and have none."""
    with frame.b.capture() as statements:
        yield
    block = tuple(statements)
    frame.b.add(*(_Streams(frame, block).fetched(block, ()) if frame.large_tensors() else block))


@frozen
class _Stream:
    pointer: Expr
    #: An offset in each line that a later step will touch.
    later: tuple[Index, ...]
    #: Whether the processor follows it. Asking as well would cost a tenth where it is cached.
    is_plain: bool


class _Streams:
    def __init__(self, frame: Frame, body: Block) -> None:
        self._large, self._line = frame.large_tensors(), frame.target.line_bytes
        self._sizes = frame.sizes()
        #: Positions that come from a tensor, after which any other may follow.
        self._gathered = {
            each.variable
            for each in traverse.statements(body)
            if isinstance(each, ir.Let) and isinstance(each.variable, Symbol)
            if isinstance(each.value, ir.Var) and not each.value.mutable
        }

    def fetched(self, block: Block, loops: Sequence[ir.For]) -> Block:
        asked = {each.pointer for each in block if isinstance(each, ir.Prefetch)}
        own = [*traverse.nodes(tuple(each for each in block if not traverse.blocks(each)))]
        found = [(statement, self._stream(node, loops)) for statement, node in own if loops]
        streams = [
            (statement, stream)
            for statement, stream in found
            if stream and stream.pointer not in asked
        ]
        if all(each.is_plain for _, each in streams) and not any(_selects(x) for _, x in own):
            streams = []
        # Each goes before the first statement that needs it, where its symbols are defined.
        firsts = {(x.pointer, at): statement for statement, x in streams[::-1] for at in x.later}
        changed: list[Stmt] = []
        for each in block:
            places = (place for place, first in firsts.items() if first is each)
            changed += [ir.Prefetch(*place, 1, source=each.source) for place in places]
            inner = (*loops, each) if isinstance(each, ir.For) else loops
            changed.append(traverse.map_blocks(each, partial(self.fetched, loops=inner)))
        return (*changed, *self._sweeps(block))

    def _sweeps(self, block: Block) -> Iterator[Stmt]:
        """A gather of single elements waits for each line in turn.

        Its table is most often gone through in step with the result, a row or a plane at a time.
        So each vector of results asks for its share of the table, if that is a few lines.
        """
        stores = (x for x in block if isinstance(x, ir.Store) and x.pointer in self._sizes)
        store = next(stores, None)
        if not store or isinstance(store.offset, Expr) or (lanes := store.value.type.lanes) == 1:
            return
        loads = (x for _, x in traverse.nodes(block) if isinstance(x, ir.Load))
        tables = (x.pointer for x in loads if x.pointer in self._large and _gathers(x))
        for table in dict.fromkeys(tables):
            size, per_line = table.type.dtype.size, self._line // table.type.dtype.size
            results = ix.maximum(self._sizes[store.pointer], 1)
            share = ix.minimum(self._sizes[table] // results, 2 * per_line) * _FRACTION
            share += self._sizes[table] % results * _FRACTION // results
            lines = ix.ceildiv(share * lanes, per_line * _FRACTION)
            b = Builder(store.source)
            start = b.symbol(store.offset * share // _FRACTION, "start", None)
            is_few = ix.minimum(ix.maximum(lanes + 1 - lines, 0), 1)
            with b.loop("line", ix.minimum(lines * is_few, lanes)) as line:
                b.prefetch(table, start + _TABLE_AHEAD_BYTES // size + line * per_line, level=1)
            yield from b.finish()

    def _stream(self, access: Stmt | Expr, loops: Sequence[ir.For]) -> _Stream | None:
        if not isinstance(access, ir.Load | ir.Store) or access.pointer not in self._large:
            return None
        vector = access.type if isinstance(access, ir.Load) else access.value.type
        match access.offset:
            case ir.FromIndex(_, first, int(step)) if 0 < abs(step) <= SHORT_ROW:
                pass
            case Expr():
                return None
            case first:
                step = 1
        if vector.lanes == 1 or not self._gathered.isdisjoint(ix.symbols_of(first)):
            return None
        size, sign = vector.dtype.size, 1 if step > 0 else -1
        *outer, near = (ix.stride_of(first, each.variable) for each in loops)
        jumps = any(ix.symbols_of(far) for far in outer[1:] if far is not None)
        ahead: Index = sign * _AHEAD_BYTES // size
        if near is not None and not ix.at_most(near * size, _AHEAD_BYTES):
            ahead, jumps = sign * _COLUMN_AHEAD_BYTES // size, True
        elif isinstance(near, int) and outer and (far := outer[-1]) is not None:
            run = abs(near) * size * ix.range_of(loops[-1].stop - loops[-1].start)[1]
            if 0 < run <= _AHEAD_BYTES and not ix.at_most(far * size, run + self._line):
                ahead, jumps = far * (_AHEAD_BYTES // run), True
        lines = range(0, vector.lanes * abs(step), self._line // size)
        later = tuple(first + ahead + sign * each for each in lines)
        return _Stream(access.pointer, later, step == 1 and not access.mask and not jumps)


def _gathers(load: ir.Load) -> bool:
    """Whether its lanes' positions come from a tensor, and are not arithmetic on the lane."""
    if not isinstance(load.offset, Expr):
        return False
    parts = traverse.free_variables((ir.Return(load.offset),))
    return any(isinstance(each, ir.Var) and each.type.lanes > 1 for each in parts)


def _selects(node: Stmt | Expr) -> bool:
    """A running extreme of floats does too, to keep a NaN."""
    if isinstance(node, ir.Assign) and isinstance(value := node.value, ir.Apply):
        return value.operation in ("min", "max") and value.type.dtype.is_float
    return isinstance(node, ir.Apply) and node.operation == "select" and node.type.lanes > 1
