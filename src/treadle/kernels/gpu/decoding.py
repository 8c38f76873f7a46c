"""Attention over a paged cache. A workgroup takes one token's heads that share their keys.

Keys and values go from memory straight to registers, each spread over a team of lanes, and only
those that the token sees are read. Where tokens are too few to fill the GPU, several workgroups
share a long context, and a second kernel merges their *parts*. Otherwise that one is not launched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Const, Expr, Type, Var
from treadle.kernels.decoding import LEAST_SCORE, Cached
from treadle.kernels.frame import Frame
from treadle.kernels.gpu import grid
from treadle.kernels.gpu.gemm.registers import join
from treadle.kernels.gpu.gemm.staging import bounded
from treadle.kernels.gpu.grid import THREADS, power_of_two
from treadle.kernels.group import Group
from treadle.loops.vectorize import Lanes
from treadle.schedule.workgroup import Team

F32 = DType.f32
#: The keys that a team has in flight, in each step.
PASSES = 4
#: The most elements of queries that a thread holds. It has as many sums.
MOST_HELD = 64
#: A longer head would not fit in a team's registers.
LONGEST_HEAD = 512
#: Up to this many steps take less time than a second launch.
MOST_UNDIVIDED = 3
#: A part for each of so many lanes, so many times over, is merged with all loads in flight.
MERGERS, MOST_PARTS = 8, 32


def kernels_for(group: Group) -> list[tuple[str, Callable[[Frame], None]]]:
    op = group.root.op
    if not isinstance(op, g.CachedAttention) or op.is_partial:
        return []
    if max(ix.evaluate(cache.shape[3], {}) for cache in group.root.inputs[1:3]) > LONGEST_HEAD:
        return []
    return [("cached_attention", _attend), ("merge_attention", _merge)]


class _Division(Cached):
    """How the work is shared out, on which the two kernels agree."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        assert frame.target.gpu
        longest = power_of_two(max(self.depth, self.features))
        #: The lanes of a team, and the neighbouring elements of a key or a value that each has.
        self.lanes = min(max(longest // 8, 4), 32)
        self.width = max(longest // self.lanes, 4)
        self.teams = THREADS // self.lanes
        self.step = self.teams * PASSES
        #: A group's heads are shared by `bands` workgroups, each of which has `rows` of them.
        self.bands = -(-self.group // min(max(MOST_HELD // self.width, 1), 8))
        self.rows = -(-self.group // self.bands)
        self.places = self.tokens, self.keys.shape[1], self.bands
        seen = self.table.shape[1] * self.keys.shape[2]
        steps = ix.ceildiv(ix.minimum(seen, self.op.window) if self.op.window else seen, self.step)
        enough = 2 * frame.target.gpu.compute_units
        most = ix.minimum(enough // ix.maximum(ix.product(self.places), 1), MOST_PARTS)
        is_long = ix.minimum(ix.maximum(steps - MOST_UNDIVIDED, 0), 1)
        self.parts = ix.maximum(ix.minimum(steps, most) * is_long, 1)
        #: For each token, head and part: the sums, the largest score and the total of the weights.
        self.partials = frame.workspace("partials", [enough * self.rows, self.features + 2])

    def row_of(self, token: Index, head: Index, part: Index, parts: Index) -> Index:
        return (token * self.q.shape[1] + head) * parts + part


def _attend(frame: Frame) -> None:
    b, c = frame.b, _Division(frame)
    task, thread = frame.split_into_workgroups(ix.product(c.places) * c.parts, THREADS)
    # In a prompt, one workgroup's arithmetic then hides another's loads.
    held = c.width * (c.rows + PASSES * c.keys.dtype.size // F32.size)
    frame.resident = 2 if held <= 48 else 1
    parts = bounded(b, c.parts - 1, "parts", MOST_PARTS) + 1
    shape = *c.places, parts
    token, kv_head, band, part = (
        bounded(b, at, "place", size)
        for at, size in zip(ix.unravel(task, shape), shape, strict=True)
    )
    frame.await_inputs()
    sequence, position = c.sequence(token), c.position(token)
    first = b.symbol(c.first_key(position) + part * c.step, "first")
    team = Team(b, thread, THREADS, frame.target.wave_size, c.lanes)
    number = bounded(b, team.number, "team", c.teams)
    start = bounded(b, team.member, "member", c.lanes) * c.width

    def head_of(row: Index) -> Index:
        return kv_head * c.group + ix.minimum(band * c.rows + row, c.group - 1)

    def fetch(cache: Value, first: Index) -> list[Expr]:
        """Past the token, its own key is read again, because later rows may hold anything."""
        keys = (ix.minimum(first + n * c.teams + number, position) for n in range(PASSES))
        places = [c.place(sequence, b.symbol(key, "key")) for key in keys]
        return [_read(frame, cache, (page, kv_head, slot), start, c.width) for page, slot in places]

    def refill(held: list[Var], cache: Value, first: Index) -> None:
        with b.if_(ex.apply("le", first, position)):
            for variable, vector in zip(held, fetch(cache, first), strict=True):
                b.assign(variable, vector)

    keys, values = (
        [b.variable(x, "held") for x in fetch(each, first)] for each in (c.keys, c.values)
    )
    queries = _queries(c, thread, start, lambda row, i: c.query(token, head_of(row), i))
    softmax = _Softmax(c, thread)
    mixed = [b.variable(Const(Type(F32, c.width), 0), "mixed") for _ in queries]
    stride, following = parts * c.step, b.variable(ex.as_expr(first), "following")
    # To count the steps would take a division of 64 bits, which is slow.
    with b.while_(ex.apply("le", following, position)):
        own = b.symbol(following, "first")
        b.assign(following, own + stride)
        for n, key in enumerate(keys):
            with b.if_(ex.less(own + n * c.teams, position + 1) if n else None):
                wide = b.let(ex.convert(key, F32), "key")
                sums = team.reduce([_dot(query, wide) for query in queries], _add_each)
                with b.if_(ex.less(start, 1)):
                    at = softmax.scores.position((n * c.teams + number, 0))
                    b.store(softmax.scores.pointer, at, join([(each, 0) for each in sums]))
        refill(keys, c.keys, own + stride)
        b.barrier()
        softmax.weigh(position + 1 - own)
        b.barrier()
        for row, sums_of_row in enumerate(mixed):
            b.assign(sums_of_row, ex.mul(sums_of_row, softmax.fading.load(row)))
        for n, value in enumerate(values):
            with b.if_(ex.less(own + n * c.teams, position + 1) if n else None):
                wide = b.let(ex.convert(value, F32), "value")
                for row, sums_of_row in enumerate(mixed):
                    weight = softmax.weights.load(n * c.teams + number, row)
                    b.assign(sums_of_row, ex.fma(wide, weight, sums_of_row))
        refill(values, c.values, own + stride)
    totals = softmax.finish()

    def write(row: Index, i: Index, total: Expr) -> None:
        with b.if_(ex.apply("eq", parts, 1)):
            frame.write((token, head_of(row), i), ex.apply("div", total, totals.load(row, 1)))
        with b.else_():
            at = c.row_of(token, head_of(row), part, parts)
            b.write(c.partials, (at, i), total)
            with b.if_(ex.less(i, 1)):
                for n in range(2):
                    b.write(c.partials, (at, c.features + n), totals.load(row, n))

    _add_teams(c, thread, (number, start), mixed, c.group - band * c.rows, write)


def _read(frame: Frame, cache: Value, row: Shape, start: Index, width: int) -> Expr:
    size = cache.shape[3]

    def element(i: Index) -> Expr:
        return frame.read_or(cache, (*row, i), ex.less(start if size % width == 0 else i, size), 0)

    return Lanes(frame.b, width, start).map(element)


def _queries(
    c: _Division, thread: Index, start: Index, element: Callable[[Index, Index], Expr]
) -> list[Expr]:
    """This lane's elements of each. Their prologue is costly, so the workgroup runs it once."""
    b, length = c.frame.b, c.lanes * c.width
    staged = b.allocate(F32, [c.rows, length], "queries", "shared")

    def stage(flat: Index) -> None:
        row, i = flat // length, flat % length
        value = element(row, bounded(b, ix.minimum(i, c.depth - 1), "i", c.depth))
        b.write(staged, (row, i), ex.select(ex.less(i, c.depth), value, 0))

    _everyone(c, thread).share_out(c.rows * length, stage)
    b.barrier()
    starts = (staged.position((row, start)) for row in range(c.rows))
    return [b.let(ex.load(staged.pointer, at, c.width), "query") for at in starts]


def _dot(left: Expr, right: Expr) -> Expr:
    pairs = [(join([(left, n)]), join([(right, n)])) for n in range(left.type.lanes)]
    return reduce(lambda total, pair: ex.fma(pair[0], pair[1], total), pairs[1:], ex.mul(*pairs[0]))


def _add_each(left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    return list(map(ex.add, left, right))


def _everyone(c: _Division, thread: Index) -> Team:
    return Team(c.frame.b, thread, THREADS, c.frame.target.wave_size, THREADS)


class _Softmax:
    """The running softmax of each row, which 32 lanes keep together."""

    def __init__(self, c: _Division, thread: Index) -> None:
        b, self._c = c.frame.b, c
        self._team = Team(b, thread, THREADS, c.frame.target.wave_size, 32)
        self._row = bounded(b, self._team.number, "row", self._team.count)
        self._exists = ex.less(self._row, c.rows)
        self._is_first = ex.both(self._exists, ex.less(self._team.member, 1))
        shape = c.step, power_of_two(c.rows)
        self.scores, self.weights = (b.allocate(F32, shape, "scores", "shared") for _ in range(2))
        #: What each row's sums so far are to be multiplied by.
        self.fading = b.allocate(F32, [c.rows], "fading", "shared")
        self._largest = b.variable(ex.as_expr(LEAST_SCORE, F32), "largest")
        self._total = b.variable(ex.as_expr(0, F32), "total")

    def weigh(self, count: Index) -> None:
        """Turns a step's scores, of which up to `count` exist, into weights."""
        b, c, scores = self._c.frame.b, self._c, {}
        for key in (first + self._team.member for first in range(0, c.step, self._team.size)):
            is_seen = b.let(ex.apply("lt", key, count), "seen")
            product = self.scores.load(key, self._row, mask=ex.both(self._exists, is_seen))
            scores[key] = b.let(ex.select(is_seen, c.capped(product), F32.lowest), "score")
        own = reduce(partial(ex.apply, "max"), [self._largest, *scores.values()])
        largest = self._team.reduce_by("max", own)
        fading = c.weight(self._largest, largest)
        weights = {key: c.weight(score, largest) for key, score in scores.items()}
        b.assign(self._total, ex.fma(self._total, fading, reduce(ex.add, weights.values())))
        b.assign(self._largest, largest)
        with b.if_(self._exists):
            for key, weight in weights.items():
                b.write(self.weights, (key, self._row), weight)
        with b.if_(self._is_first):
            b.write(self.fading, [self._row], fading)

    def finish(self) -> Buffer:
        """After a barrier, this has each row's largest score and the total of its weights."""
        b, total = self._c.frame.b, self._team.reduce_by("add", self._total)
        totals = b.allocate(F32, [self._c.rows, 2], "totals", "shared")
        with b.if_(self._is_first):
            for n, each in enumerate((self._largest, total)):
                b.write(totals, (self._row, n), each)
        return totals


def _add_teams(
    c: _Division,
    thread: Index,
    place: tuple[Index, Index],
    mixed: Sequence[Expr],
    rows: Index,
    write: Callable[[Index, Index, Expr], None],
) -> None:
    """Gives `write` each row, feature and sum over the teams, for up to `rows` rows."""
    b, together = c.frame.b, min(max(32 // c.width, 1), c.rows)
    sums = b.allocate(F32, [together, c.teams, c.lanes * c.width], "sums", "shared")

    def add(first: int, flat: Index) -> None:
        row, i = flat // c.features, bounded(b, flat % c.features, "i", c.features)
        with b.if_(ex.less(first + row, rows)):
            terms = [sums.load(row, team, i) for team in range(c.teams)]
            write(first + row, i, b.let(reduce(ex.add, terms), "sum"))

    for first in range(0, c.rows, together):
        if first:
            b.barrier()
        some = mixed[first : first + together]
        for row, vector in enumerate(some):
            b.store(sums.pointer, sums.position((row, *place)), vector)
        b.barrier()
        _everyone(c, thread).share_out(len(some) * c.features, partial(add, first))


def _merge(frame: Frame) -> None:
    b, c = frame.b, _Division(frame)

    def merge(team: Team, at: Shape, is_wanted: Expr | None) -> None:
        parts, loaded = b.symbol(c.parts, "parts", 1, MOST_PARTS), []
        for part in (first + team.member for first in range(0, MOST_PARTS, MERGERS)):
            row = c.row_of(at[0], at[1], ix.minimum(part, parts - 1), parts)
            mixed, score, total = (
                b.let(c.partials.load(row, i)) for i in (at[2], c.features, c.features + 1)
            )
            loaded.append((ex.less(part, parts), mixed, score, total))
        largest = team.reduce_by("max", reduce(partial(ex.apply, "max"), [x[2] for x in loaded]))
        sums = [ex.as_expr(0, F32)] * 2
        for exists, mixed, score, total in loaded:
            share = c.weight(score, largest)
            sums = _add_each(sums, [ex.select(exists, ex.mul(x, share), 0) for x in (mixed, total)])
        sums = list(team.reduce(sums, _add_each))
        with b.if_(ex.both(is_wanted, ex.less(team.member, 1))):
            frame.write(at, ex.apply("div", *sums))

    job = grid.one_team_each(frame, frame.result.shape, 2, (MERGERS, 32 // MERGERS), merge)
    workgroups = job.workgroups * ix.minimum(c.parts - 1, 1)
    job.build(*frame.split_into_workgroups(workgroups, THREADS))
