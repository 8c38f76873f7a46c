"""Reductions and scans, in the order in which their terms lie in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Const, Expr, Type, Var
from treadle.ir.operations import identity
from treadle.kernels import sums
from treadle.kernels.axes import Usage, memory_order
from treadle.kernels.frame import Frame
from treadle.kernels.nests import SHORT_ROW, Nest, in_vectors, positions
from treadle.loops.vectorize import Lanes, accumulator, vector_for, vector_loop
from treadle.schedule.compute import Compute, Reduction

#: The partial results that a task keeps in the first-level cache while rows stream past.
_COLUMNS = 1024
#: So many rows can be read side by side, and the processor still fetches ahead in each.
_FEW_ROWS = 16
#: Registers of partial results, which hide each other's latency where a term takes so few steps.
_CHAINS, _CHEAP_STATEMENTS = 4, 8


@frozen
class _Fold:
    """For each `i` in `shape`, combines `term(i, r)` over each `r` in `terms`."""

    shape: Shape
    terms: Shape
    operation: str
    dtype: DType
    term: Callable[[Shape, Shape], Expr]
    store: Callable[[Shape, Expr], None]
    #: Whether it is a sum that is long enough to drift.
    carries: bool

    def in_f64(self) -> _Fold:
        """With no product to make, a sum waits for memory, and a wider one costs nothing."""
        return replace(
            self,
            dtype=DType.f64,
            term=lambda i, r: ex.convert(self.term(i, r), DType.f64),
            store=lambda i, total: self.store(i, ex.convert(total, self.dtype)),
            carries=False,
        )


def _drifts(operation: str, dtype: DType, terms: Index) -> bool:
    return operation == "add" and dtype.is_float and not ix.at_most(terms, sums.LONGEST_CHAIN)


def reduction(frame: Frame, compute: Compute) -> Nest:
    b, total, rank, op = frame.b, compute.reduction, len(compute.shape), frame.node.op
    assert isinstance(total, Reduction)
    usage = Usage(
        b,
        (*compute.shape, *total.shape),
        lambda at: compute.store(at[:rank], *compute.terms(at[:rank], at[rank:])),
    )
    contiguous = _contiguous_terms(frame, total.shape)
    results = usage.loops(memory_order(rank, frame.group.minor[frame.result]))
    terms = usage.loops(memory_order(len(total.shape), contiguous), rank)
    count, lanes = ix.product(total.shape), frame.machine.lanes(total.dtype)
    fold = _Fold(
        results.extents,
        terms.extents,
        total.operation,
        total.dtype,
        lambda i, r: compute.terms(results.element(i), terms.element(r))[0],
        lambda i, element: compute.store(results.element(i), element),
        _drifts(total.operation, total.dtype, count),
    )
    if fold.carries and isinstance(op, g.Reduce) and total.dtype is DType.f32:
        fold = fold.in_f64()
    if contiguous >= 0 and not (fold.shape and ix.at_most(count, min(SHORT_ROW, lanes // 2))):
        is_cheap = usage.statements <= _CHEAP_STATEMENTS and not usage.approximates
        registers = max(lanes * fold.dtype.size // frame.target.vector_bytes, 1)
        return _along_terms(frame, fold, lanes, _CHAINS // registers if is_cheap else 1)
    if isinstance(op, g.Reduce | g.MatMul) and _streams(fold.shape, count, lanes):
        return _by_rows(frame, fold, lanes)

    def in_turn(i: Shape) -> None:
        part = accumulator(b, fold.operation, fold.dtype)
        with sums.reducing(b, fold.operation, [part], fold.terms, carries=fold.carries) as r:
            b.assign(part, ex.apply(fold.operation, part, fold.term(i, r)))
        fold.store(i, b.let(part))

    return in_vectors(b, fold.shape, lanes, count, in_turn, packs_rows=not usage.gathers)


def _contiguous_terms(frame: Frame, shape: Shape) -> int:
    """The axis of a reduction along which its terms lie side by side, or -1."""
    op, minor = frame.node.op, frame.group.minor[frame.node.inputs[0]]
    axis = op.axes.index(minor) if isinstance(op, g.Reduce) and minor in op.axes else -1
    return axis if axis >= 0 and shape[axis] != 1 else -1


def _along_terms(frame: Frame, fold: _Fold, lanes: int, chains: int) -> Nest:
    """A result at a time. Its vectors of terms go to several partial results in turn."""
    b, (*outer, length) = frame.b, fold.terms
    chains = 1 if ix.at_most(length, 2 * chains * lanes) else chains
    whole, rest = length // lanes, length % lanes

    def result(i: Shape) -> None:
        parts = [accumulator(b, fold.operation, fold.dtype, lanes) for _ in range(chains)]

        def add(part: Var, vector: Lanes) -> None:
            vector.accumulate(part, fold.operation, vector.map(lambda n: fold.term(i, (*at, n))))

        each_row = ix.ceildiv(length, lanes)
        with sums.reducing(b, fold.operation, parts, (*outer,), each_row, fold.carries) as at:
            if whole != 0:
                totals = sums.Totals(b, parts, whole * fold.carries, fold.operation, sums.BLOCK)
                with totals.loop("vector", whole // chains) as step:
                    for chain, part in enumerate(parts):
                        add(part, Lanes(b, lanes, (step * chains + chain) * lanes))
            if whole % chains != 0:
                with b.loop("vector", whole, whole // chains * chains) as vector:
                    add(parts[0], Lanes(b, lanes, vector * lanes))
            if rest != 0:
                with b.if_(ex.less(0, rest)):
                    add(parts[-1], Lanes(b, lanes, whole * lanes, rest))
        fold.store(i, b.let(ex.reduce_lanes(fold.operation, _tree(fold.operation, parts))))

    return Nest(fold.shape, ix.product(fold.terms), result)


def _tree(operation: str, parts: Sequence[Expr]) -> Expr:
    if not (half := len(parts) // 2):
        return parts[0]
    return ex.apply(operation, _tree(operation, parts[:half]), _tree(operation, parts[half:]))


def _streams(shape: Shape, rows: Index, lanes: int) -> bool:
    """Whether a vector that went down all the rows would use too little of each."""
    if not shape or lanes * _FEW_ROWS > _COLUMNS:
        return False
    return not ix.at_most(shape[-1], 2 * lanes) and not ix.at_most(rows, _FEW_ROWS)


def _by_rows(
    frame: Frame,
    fold: _Fold,
    lanes: int,
    on_term: Callable[[Shape, Shape, Expr], None] | None = None,
) -> Nest:
    """A task adds row after row to its columns. `on_term` is given each result so far."""
    b, (*outer, length), count = frame.b, fold.shape, ix.product(fold.terms)
    # Each column is on its own, so the results do not depend on how they are shared out.
    shares = ix.ceildiv(frame.machine.threads, ix.maximum(ix.product(outer), 1))
    fair = ix.ceildiv(length, lanes * ix.maximum(shares, ix.ceildiv(length, _COLUMNS)))
    vectors = ix.minimum(ix.maximum(fair, _CHAINS), _COLUMNS // lanes)
    blocks = ix.ceildiv(count, sums.BLOCK) if fold.carries else 1

    def columns(at: Shape) -> None:
        first = b.symbol(at[-1] * vectors * lanes, "first")
        width = b.symbol(ix.minimum(length - first, vectors * lanes), "width", 0, _COLUMNS)
        padded = ix.round_up(width, lanes)
        parts, earlier = (
            Buffer.dense(b.allocate(fold.dtype, [_COLUMNS]).pointer, (1, padded)) for _ in range(2)
        )
        start = Const(Type(fold.dtype, lanes), identity(fold.operation, fold.dtype))
        with b.loop("vector", padded // lanes) as vector:
            for each in (parts, earlier) if fold.carries else (parts,):
                b.write(each, (0, vector * lanes), start)

        def element(column: Index) -> Shape:
            return *at[:-1], first + column

        def add(vector: Lanes) -> None:
            place = 0, vector.first
            new = vector.map(lambda column: fold.term(element(column), r))
            total = b.let(ex.apply(fold.operation, parts.load(*place, lanes=lanes), new))
            b.write(parts, place, total)
            if on_term:
                total = ex.add(earlier.load(*place, lanes=lanes), total) if fold.carries else total
                vector.run(lambda column, x: on_term(element(column), r, x), total)

        with b.loop("block", blocks) as block:
            start_row, rows = (
                sums.block_span(b, block, sums.BLOCK, count) if fold.carries else (0, count)
            )
            with positions(b, fold.terms, start_row, start_row + rows) as r:
                vector_loop(b, width, lanes, add)
            sums.carry_in_memory(b, parts, earlier, lanes, block, blocks)
        if not on_term:
            vector_for(b, width, lanes, lambda n: fold.store(element(n), parts.load(0, n)))

    chunks = ix.ceildiv(length, vectors * lanes)
    return Nest((*outer, chunks), count * ix.minimum(length, vectors * lanes), columns)


def scan(frame: Frame, op: g.Scan) -> Nest:
    """Lines that lie side by side share vectors."""
    b, (x,), axis, minor = frame.b, frame.node.inputs, op.axis, frame.group.minor[frame.result]
    length, lanes = x.shape[axis], frame.machine.lanes(x.dtype)
    usage = Usage(b, x.shape, lambda i: frame.write(i, frame.read(x, i)))
    order = [each for each in memory_order(len(x.shape), minor) if each != axis]
    lines = replace(usage.loops(order), rank=len(x.shape))

    def element(line: Shape, position: Index) -> Shape:
        i = lines.element(line)
        return *i[:axis], position, *i[axis + 1 :]

    def alone(line: Shape) -> None:
        scan_line(frame, op, lambda position: element(line, position))

    if axis == minor:
        return Nest(lines.extents, length, alone)
    if not _streams(lines.extents, length, lanes):
        return in_vectors(b, lines.extents, lanes, length, alone, packs_rows=False)
    fold = _Fold(
        lines.extents,
        (length,),
        op.reducer,
        x.dtype,
        lambda line, r: frame.read(x, element(line, *r)),
        lambda line, total: None,
        _drifts(op.reducer, x.dtype, length),
    )
    return _by_rows(frame, fold, lanes, lambda line, r, y: frame.write(element(line, *r), y))


def scan_line(frame: Frame, op: g.Scan, indices: Callable[[Index], Shape]) -> None:
    """One line of a running sum or product, an element at a time."""
    b, (x,) = frame.b, frame.node.inputs
    part, length = accumulator(b, op.reducer, x.dtype), x.shape[op.axis]
    totals = sums.Totals(b, [part], length, op.reducer)
    with totals.loop("position", length) as position:
        b.assign(part, ex.apply(op.reducer, part, frame.read(x, indices(position))))
        frame.write(indices(position), totals.so_far(part))
