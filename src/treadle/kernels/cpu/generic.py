"""The generic kernel, with what a CPU adds to it: turned blocks, better vectors and prefetches."""

from __future__ import annotations

from dataclasses import replace

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.index import Index, Shape, Symbol
from treadle.kernels import generic, nests
from treadle.kernels.axes import Axes, Usage
from treadle.kernels.cpu import relayout
from treadle.kernels.cpu.plain import plain_copy
from treadle.kernels.cpu.prefetching import prefetch_gathered_row, streaming
from treadle.kernels.frame import Frame
from treadle.kernels.nests import SHORT_ROW, Nest
from treadle.loops.vectorize import Lanes
from treadle.schedule.compute import Compute

#: Gathered rows are fetched about this far ahead.
_AHEAD_BYTES = 4096
#: A longer run is worth a call to copy it.
_LONG_COPY_BYTES = 8192


def build(frame: Frame) -> None:
    def better(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
        return relayout.turned(frame, compute, usage, axes) or _rows(frame, compute, usage, axes)

    with streaming(frame):
        generic.build(frame, better)


def _rows(frame: Frame, compute: Compute, usage: Usage, axes: Axes) -> Nest | None:
    if not axes.extents or ix.at_most(axes.extents[-1], SHORT_ROW):
        return None
    b, (*outer, length), lanes = frame.b, axes.extents, _lanes(frame, usage, axes)
    size = frame.result.dtype.size

    def term(*at: Index) -> ir.Expr:
        return compute.terms(axes.element(at), ())[0]

    def element(at: Shape) -> None:
        compute.store(axes.element(at), term(*at))

    def vector(at: Shape, first: Index, active: Index | None) -> None:
        if usage.gathers and outer:
            rows = ix.ceildiv(_AHEAD_BYTES, ix.maximum(length * size, 1))
            later = ix.minimum(at[-1] + rows, outer[-1] - 1)
            prefetch_gathered_row(frame, lambda column: term(*at[:-1], later, column), first)
        Lanes(b, lanes, first, active).run(lambda i: element((*at, i)))

    nest = nests.in_steps(b, axes.extents, lanes, 1, vector)
    return _with_long_copies(frame, nest, length, element)


def _with_long_copies(frame: Frame, nest: Nest, length: Index, element: nests.Body) -> Nest:
    """The C library copies with an x86 instruction that does not read the lines that it fills."""
    b, size, column = frame.b, frame.result.dtype.size, Symbol("column")
    is_suited = frame.target.triple.startswith("x86_64") and not frame.target.debug
    if not is_suited or ix.at_most(length * size, _LONG_COPY_BYTES):
        return nest

    def chunk(at: Shape) -> None:
        with b.capture() as statements:
            element((*at[:-1], column))
        ends = plain_copy(statements, column)
        if not ends or ends[1].pointer not in frame.large_tensors():
            nest.body(at)
            return
        if not ix.at_most(_LONG_COPY_BYTES + 1, length * size):
            with b.if_(ex.less(length * size, _LONG_COPY_BYTES + 1)):
                nest.body(at)
        with b.if_(ex.less(_LONG_COPY_BYTES, length * size)):
            first = at[-1] * each
            source, destination = (ex.address(x.pointer, x.offset + first) for x in ends)
            b.call(
                "memmove",
                destination,
                source,
                ix.maximum(ix.minimum(length - first, each), 0) * size,
            )

    each = ix.round_up(ix.ceildiv(length, ix.maximum(nest.shape[-1], 1)), frame.target.line_bytes)
    return replace(nest, body=chunk)


def _lanes(frame: Frame, usage: Usage, axes: Axes) -> int:
    """Where nothing is as wide as a lane, a register holds more elements than it has lanes."""
    target, length = frame.target, axes.extents[-1]
    full = min(target.vector_bytes // usage.widest, target.most_lanes)
    is_narrow = usage.widest < target.lane_bytes and not usage.approximates
    can_end = length % full == 0 or "avx512bw" in target.features
    is_dense = {0, 1}.issuperset(usage.load_strides(axes.owners[-1]))
    if is_narrow and can_end and is_dense and not ix.at_most(length, full - 1):
        return full
    return frame.machine.lanes(frame.result.dtype)
