"""Loop nests that any range of can be a task, with vectors along their last axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import For, Var
from treadle.kernels.frame import Frame
from treadle.loops.invariants import hoisted
from treadle.loops.vectorize import Lanes

#: Elements for a task: enough that handing it out costs little, and few enough to share out.
TASK_ELEMENTS = 8192
#: Up to this length, several rows share a vector, and loads that are a row apart are shuffles.
SHORT_ROW = 8
#: So few that a count of tasks times a count of elements cannot overflow.
_MOST_SHARED_TASKS = 4096

Body: TypeAlias = Callable[[Shape], object]


@frozen
class Nest:
    """`body` runs at each position of `shape`, and there does about `work` elements' worth."""

    shape: Shape
    work: Index
    body: Body


def run(frame: Frame, nests: Sequence[Nest]) -> None:
    """A task does the same share of each nest, so that pieces which lie together stay in cache."""
    b, counts = frame.b, [ix.product(nest.shape) for nest in nests]
    if len(nests) == 1:
        each = ix.maximum(TASK_ELEMENTS // ix.maximum(nests[0].work, 1), 1)
        is_one = ix.at_most(counts[0], each)
        first = frame.split_into(1 if is_one else ix.ceildiv(counts[0], each)) * each
        stop = first + 1 if each == 1 and not is_one else ix.minimum(first + each, counts[0])
        with positions(b, nests[0].shape, first, stop) as at:
            nests[0].body(at)
        return
    work = ix.total(count * nest.work for count, nest in zip(counts, nests, strict=True))
    tasks = ix.minimum(work // TASK_ELEMENTS + 1, _MOST_SHARED_TASKS)
    task = frame.split_into(tasks)
    for nest in nests:
        run_share(b, nest, task, tasks)


def run_share(b: Builder, nest: Nest, task: Index, tasks: Index) -> None:
    count = ix.product(nest.shape)
    with positions(b, nest.shape, count * task // tasks, count * (task + 1) // tasks) as at:
        nest.body(at)


@contextmanager
def positions(b: Builder, shape: Shape, first: Index, stop: Index) -> Iterator[Shape]:
    """A loop over a range of the row-major positions of a shape."""
    count = ix.product(shape)
    if stop - first == 1 or not ix.symbols_of(*shape[1:]):
        with b.loop("position", stop, first) as flat:
            is_plain = isinstance(flat, int) or ix.at_most(flat + 1, count)
            yield ix.unravel(flat if is_plain else b.symbol(flat, "flat", 0, count - 1), shape)
        return
    # Dividing by a symbol would take longer than a short row does, so count as an odometer does.
    digits = [b.variable(ex.as_expr(start), "digit") for start in ix.unravel(first, shape)]
    with b.loop("position", stop, first):
        yield tuple(
            b.symbol(digit, "at", 0, size - 1) if size != 1 else 0
            for digit, size in zip(digits, shape, strict=True)
        )
        _advance(b, digits, shape)


def _advance(b: Builder, digits: Sequence[Var], shape: Shape) -> None:
    *outer, last = (axis for axis, size in enumerate(shape) if size != 1)
    b.assign(digits[last], ex.add(digits[last], 1))
    if outer:
        with b.if_(ex.apply("eq", digits[last], shape[last])):
            b.assign(digits[last], 0)
            _advance(b, digits[:last], shape[:last])


def in_vectors(
    b: Builder, shape: Shape, lanes: int, work: Index, body: Body, *, packs_rows: bool = True
) -> Nest:
    """Runs `body`, which is `work` elements' worth, at each position of `shape`."""
    if not shape:
        return Nest((), work, body)
    *outer, length = shape
    if (
        packs_rows
        and outer
        and isinstance(length, int)
        and 0 < length <= min(SHORT_ROW, lanes // 2)
    ):
        return _in_packed_rows(b, (*outer,), length, lanes, work, body)

    def vector(at: Shape, first: Index, active: Index | None) -> None:
        Lanes(b, lanes, first, active).run(lambda i: body((*at, i)))

    return in_steps(b, shape, lanes, work, vector)


def _in_packed_rows(
    b: Builder, rows: Shape, length: int, lanes: int, work: Index, body: Body
) -> Nest:
    step = lanes // length

    def vector(at: Shape, first: Index, active: Index | None) -> None:
        used = (step if active is None else active) * length
        together = Lanes(b, lanes, 0, None if used == lanes else used)
        together.run(lambda lane: body((*at, first + lane // length, lane % length)))

    return in_steps(b, rows, step, work * length, vector)


def in_steps(
    b: Builder,
    shape: Shape,
    step: int,
    work: Index,
    body: Callable[[Shape, Index, Index | None], None],
) -> Nest:
    """Along the last axis, in chunks if it is long. `body` is told of a last step that is short."""
    *outer, length = shape
    whole, rest = length // step, length % step
    chunk = max(TASK_ELEMENTS // max(work, 1) // step, 4) if isinstance(work, int) else 4
    is_short = ix.at_most(length, 2 * chunk * step)
    chunks = 1 if is_short else ix.ceildiv(length, chunk * step)

    def run_chunk(at: Shape) -> None:
        row, first = at[:-1], at[-1] * chunk
        if whole != 0:
            stop = whole if is_short else ix.minimum(first + chunk, whole)
            with b.capture() as statements, b.loop("vector", stop, first) as n:
                body(row, n * step, None)
            b.add(
                *(hoisted(x) if isinstance(x, For) and x.variable is n else x for x in statements)
            )
        if rest != 0:
            with b.if_(ex.both(ex.less(0, rest), ex.less(chunks - 2, at[-1]))):
                body(row, whole * step, rest)

    size = length if is_short else ix.minimum(length, chunk * step)
    return Nest((*outer, chunks), work * size, run_chunk)
