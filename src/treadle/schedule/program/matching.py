"""Proves that a tile of loops computes what an intrinsic describes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index, Shape, Symbol
from treadle.schedule.axis import Axis
from treadle.schedule.language.declared import with_values
from treadle.schedule.language.functions import Shuffled
from treadle.schedule.language.tensor import ComputeOp, Read, Tensor
from treadle.schedule.nest import Iteration
from treadle.schedule.program.binding import Refuse
from treadle.schedule.program.placement import axis_values, unenforced
from treadle.schedule.terms import IndexTerm, Named, Operation, Term, index_term, substitute

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor", "eq", "ne")
#: A tile with symmetries matches in several ways, whose strides differ. Few are worth trying.
MOST_MATCHES = 8


@frozen
class View:
    """Element `e` of an intrinsic's tensor is `tensor[origin + sum(e[n] * steps[n])]`."""

    tensor: Tensor
    origin: Shape
    steps: tuple[Shape, ...]

    def within(self, whole: Buffer, shape: Shape, at: Mapping[Symbol, Index]) -> Buffer:
        def distance(indices: Shape) -> Index:
            return whole.position([ix.substitute(each, at) for each in indices]) - whole.offset

        offset = whole.offset + distance(self.origin)
        return Buffer(whole.pointer, shape, tuple(map(distance, self.steps)), offset)


_Views: TypeAlias = Mapping[Tensor, View]


@frozen
class Match:
    #: The values of the variables in the intrinsic's shapes.
    sizes: Mapping[Symbol, Index]
    views: _Views


def match(
    wanted: ComputeOp,
    scalars: Mapping[Term, Term],
    op: ComputeOp,
    results: Sequence[Tensor],
    tile: Iteration,
    refuse: Refuse,
) -> list[Match]:
    """The ways in which `wanted`, given its scalars, is this tile of `op`. The first is natural."""
    spatial, reduced = (
        _in_reading_order([s for axis, s in tile.inner.items() if axis.is_reduction == kind], at)
        for kind, at in ((False, tile.indices), (True, tile.reduce_indices))
    )
    pairings = [
        (first | second, sizes)
        for first, outer in _pairings(wanted.axis, spatial, {})
        for second, sizes in _pairings(wanted.reduce_axis, reduced, outer)
    ]
    if not pairings:
        ours = [[_extent(each) for each in symbols] for symbols in (spatial, reduced)]
        theirs = [[axis.extent for axis in axes] for axes in (wanted.axis, wanted.reduce_axis)]
        raise refuse(
            f"The tile has extents {ours[0]} and reduces over {ours[1]}, "
            f"but the intrinsic has extents {theirs[0]} and reduces over {theirs[1]}.",
            "Split by the intrinsic's extents, and reorder those loops to be the innermost.",
        )
    dtypes = [[each.dtype for each in (*x.input_tensors, *x.outputs)] for x in (op, wanted)]
    if set(dtypes[0]) != set(dtypes[1]):
        raise refuse(
            f"The tile's tensors have dtypes {dtypes[0]}, but the intrinsic's have {dtypes[1]}.",
            "Declare the intrinsic with the same dtypes.",
        )
    conditions = op.conditions if wanted.conditions else unenforced(op)
    values = axis_values(op, tile.indices, tile.reduce_indices)
    at = tuple(map(index_term, tile.indices))
    actual = [Read(each.type, at, each) for each in results]
    actual_terms = *actual, *substitute(_parts(op, conditions), values)
    parts = with_values(_parts(wanted, wanted.conditions), scalars)
    described = [*(each(*wanted.axis) for each in wanted.outputs), *parts]
    matcher = _Matcher(frozenset(tile.inner.values()), wanted, op)
    found = (
        Match(sizes, views)
        for axes, sizes in pairings
        if bool(wanted.combiner) == bool(op.combiner) and len(wanted.initial) == len(op.initial)
        for views in matcher.all_same(substitute(described, axes | sizes), actual_terms, {})
    )
    if matches := list(itertools.islice(found, MOST_MATCHES)):
        return matches
    raise refuse(
        f"The tile's body is {_show(op, substitute(op.terms, values), conditions)}, "
        f"but the intrinsic's is {_show(wanted, wanted.terms, wanted.conditions)}.",
        "Describe the same arithmetic, on slices of tensors that are not inlined.",
    )


def _parts(op: ComputeOp, conditions: Sequence[Term]) -> tuple[Term, ...]:
    combining = (*op.combiner.results, *op.combiner.identity) if op.combiner else ()
    return *op.terms, *combining, *op.initial, *conditions


def _show(op: ComputeOp, terms: Sequence[Term], conditions: Sequence[Term]) -> str:
    text = ", ".join(map(repr, terms))
    if op.combiner:
        text += f" reduced by {', '.join(map(repr, op.combiner.results))}"
        text += f" from {', '.join(map(repr, op.initial or op.combiner.identity))}"
    return text + "".join(f" where {each}" for each in conditions)


def _extent(symbol: Symbol) -> Index:
    assert symbol.high is not None
    return symbol.high + 1


def _in_reading_order(symbols: list[Symbol], indices: Shape) -> list[Symbol]:
    def first_use(symbol: Symbol) -> int:
        return next((n for n, each in enumerate(indices) if symbol in ix.symbols_of(each)), 0)

    return sorted(symbols, key=first_use)


def _pairings(
    axes: Sequence[Axis], symbols: Sequence[Symbol], known: dict[Symbol, Index]
) -> Iterator[tuple[dict[Symbol, Index], dict[Symbol, Index]]]:
    """Each way to give the axes the tile's loops, and the sizes that follow from it."""
    long = [axis for axis in axes if axis.extent != 1]
    if len(symbols) > len(long):
        return
    for order in itertools.permutations([*[None] * (len(long) - len(symbols)), *symbols]):
        sizes, extents = dict(known), [1 if each is None else _extent(each) for each in order]
        for axis, extent in zip(long, extents, strict=True):
            if isinstance(axis.extent, Symbol):
                sizes.setdefault(axis.extent, extent)
        if [ix.substitute(axis.extent, sizes) for axis in long] == extents:
            values = {axis.index: ix.substitute(axis.start, sizes) for axis in axes}
            for axis, symbol in zip(long, order, strict=True):
                values[axis.index] += 0 if symbol is None else symbol
            yield values, sizes


class _Matcher:
    """Yields the views, added to those known, under which a description equals the actual term."""

    def __init__(self, inner: frozenset[Symbol], wanted: ComputeOp, op: ComputeOp) -> None:
        self._inner = inner
        sides = [
            (*x.combiner.totals, *x.combiner.terms) if x.combiner else () for x in (wanted, op)
        ]
        self._names = dict(zip(*sides, strict=False))

    def all_same(
        self, described: Sequence[Term], actual: Sequence[Term], views: _Views
    ) -> Iterator[_Views]:
        if not described and not actual:
            yield views
        elif len(described) == len(actual):
            for more in self._same(described[0], actual[0], views):
                yield from self.all_same(described[1:], actual[1:], more)

    def _same(self, described: Term, actual: Term, views: _Views) -> Iterator[_Views]:
        if described.type != actual.type:
            return
        match described, actual:
            case Read(), Read():
                view = self._view(described, actual, views.get(described.tensor))
                if view:
                    yield {**views, described.tensor: view}
            case IndexTerm(index=left), IndexTerm(index=right):
                if left == right:
                    yield views
            case Named(), _:
                if self._names.get(described, described) is actual:
                    yield views
            case Shuffled(lanes=left_lanes), Shuffled(lanes=lanes) if left_lanes != lanes:
                return
            case _ if type(described) is type(actual) and described.label == actual.label:
                yield from self.all_same(described.operands, actual.operands, views)
                if isinstance(actual, Operation) and actual.name in _COMMUTATIVE:
                    yield from self.all_same(described.operands, actual.operands[::-1], views)

    def _view(self, described: Read, actual: Read, known: View | None) -> View | None:
        ours, theirs = (
            [each.index for each in read.operands if isinstance(each, IndexTerm)]
            for read in (actual, described)
        )
        if (len(ours), len(theirs)) != (actual.tensor.ndim, described.tensor.ndim):
            return None
        steps = (
            known.steps if known else tuple(self._step(n, theirs, ours) for n in range(len(theirs)))
        )
        origin = tuple(
            index - ix.total(each * step[axis] for each, step in zip(theirs, steps, strict=True))
            for axis, index in enumerate(ours)
        )
        view = View(actual.tensor, origin, steps)
        is_slice = self._inner.isdisjoint(ix.symbols_of(*origin, *itertools.chain(*steps)))
        return view if is_slice and known in (None, view) else None

    def _step(self, n: int, theirs: Sequence[Index], ours: Sequence[Index]) -> Shape:
        """A guess at how our indices move with their `n`th, which the origin then bears out."""
        others = ix.symbols_of(*theirs[:n], *theirs[n + 1 :])
        for symbol in sorted(
            (ix.symbols_of(theirs[n]) & self._inner) - others, key=lambda s: s.key
        ):
            unit, moves = ix.stride_of(theirs[n], symbol), [ix.stride_of(x, symbol) for x in ours]
            if isinstance(unit, int) and unit and None not in moves:
                sign = 1 if unit > 0 else -1
                return tuple(each * sign // abs(unit) for each in moves if each is not None)
        return tuple(int(len(ours) - axis == len(theirs) - n) for axis in range(len(ours)))
