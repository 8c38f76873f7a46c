"""Finds out how code for one element touches memory, so that threads can be laid out to suit it.

Fusion hides views and broadcasts inside that code, so the layouts of its operands do not tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Stmt
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import Lanes

#: Elements in the widest access of a thread, or twice as many if it stores only halves.
VECTOR = 4


def contiguity(frame: Frame, shape: Shape, body: Callable[[Shape], object]) -> list[int]:
    """For each axis, how many of the body's accesses run along it, less those that stride."""
    indices = tuple(0 if size == 1 else Symbol("i", 0, size - 1) for size in shape)
    with frame.b.capture() as statements:
        body(indices)
    offsets = [each.offset for each in _accesses(statements) if not isinstance(each.offset, Expr)]

    def score(index: Index) -> int:
        if not isinstance(index, Symbol):
            return -len(offsets) - 1
        strides = [ix.stride_of(offset, index) for offset in offsets]
        return sum(1 if stride in (1, -1) else -1 for stride in strides if stride != 0)

    return [score(index) for index in indices]


def vector_width(frame: Frame, shape: Shape, axis: int, body: Callable[[Shape], object]) -> int:
    """The most neighbours along an axis that one thread can take with whole vector accesses."""
    is_halves = all(x.dtype.size == 2 for x in frame.group.outputs)
    for lanes in (2 * VECTOR,) * is_halves + (VECTOR, VECTOR // 2):
        if shape and shape[axis] % lanes == 0 and _is_whole(frame, shape, axis, body, lanes):
            return lanes
    return 1


def along(indices: Shape, axis: int, position: Index) -> Shape:
    return *indices[:axis], position, *indices[axis + 1 :]


def run_lanes(frame: Frame, lanes: int, first: Index, body: Callable[[Index], object]) -> None:
    """Runs `body` at `lanes` positions from `first` on."""
    if lanes == 1:
        body(first)
    else:
        Lanes(frame.b, lanes, first).run(body)


def map_lanes(frame: Frame, lanes: int, first: Index, body: Callable[[Index], Expr]) -> Expr:
    """Like `run_lanes`, and gives the vector of the results."""
    return frame.b.let(body(first)) if lanes == 1 else Lanes(frame.b, lanes, first).map(body)


def write_lanes(frame: Frame, indices: Shape, axis: int, vector: Expr) -> None:
    """Writes results that are neighbours along an axis, rounded to the result's dtype."""
    vector = ex.convert(vector, frame.result.dtype)
    if vector.type.lanes == 1:
        frame.write(indices, vector)
    else:
        lanes = Lanes(frame.b, vector.type.lanes, indices[axis])
        lanes.run(lambda i, element: frame.write(along(indices, axis, i), element), vector)


def _is_whole(
    frame: Frame, shape: Shape, axis: int, body: Callable[[Shape], object], lanes: int
) -> bool:
    indices = tuple(0 if size == 1 else Symbol("i", 0, size - 1) for size in shape)
    first = lanes * Symbol("vector", 0, shape[axis] // lanes - 1)
    with frame.b.capture() as statements:
        run_lanes(frame, lanes, first, lambda i: body(along(indices, axis, i)))
    return not any(
        isinstance(each.offset, Expr) or (each.mask and each.mask.type.lanes > 1)
        for each in _accesses(statements)
    )


def _accesses(block: list[Stmt]) -> Iterator[ir.Load | ir.Store]:
    pending: list[Expr | Stmt] = list(traverse.statements(tuple(block)))
    seen: set[Expr | Stmt] = set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += traverse.operands(node)
            if isinstance(node, ir.Load | ir.Store):
                yield node
