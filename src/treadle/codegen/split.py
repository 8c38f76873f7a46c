"""Splits long vectors into pieces. Pieces of one lane make a function scalar.

A vector stays whole only where something outside sees it: in a signature, a call or an
intrinsic, and where its bits are read as lanes of another size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Index
from treadle.ir.nodes import Block, Expr, Function, Stmt, Type, Var


def split_vectors(function: Function, most_lanes: int) -> Function:
    nodes = traverse.nodes(function.body)
    if not any(isinstance(x, Expr) and x.type.lanes > most_lanes for _, x in nodes):
        return function
    return replace(function, body=_Splitter(most_lanes).block(function.body))


class _Splitter:
    def __init__(self, most_lanes: int) -> None:
        self._most = most_lanes
        self._pieces: dict[Expr, list[Expr]] = {}

    def block(self, block: Block) -> Block:
        return tuple(each for statement in block for each in self._statement(statement))

    def _statement(self, statement: Stmt) -> Iterator[Stmt]:
        source = statement.source
        match statement:
            case ir.Let(Var() as variable, value) if variable.type.lanes > self._most:
                values = self._split(value)
                # Both sides of a branch may hold one loop, and so share its expressions.
                parts: list[Expr] = [replace(variable, type=each.type) for each in values]
                parts = self._pieces.setdefault(variable, parts)
                for part, piece in zip(parts, values, strict=True):
                    assert isinstance(part, Var)
                    yield ir.Let(part, piece, source=source)
            case ir.Assign(variable, value) if variable.type.lanes > self._most:
                lets: list[Stmt] = []
                values = _computed(self._split(value), lets, source)
                yield from lets
                for part, piece in zip(self._split(variable), values, strict=True):
                    assert isinstance(part, Var)
                    yield ir.Assign(part, piece, source=source)
            case ir.Store(_, _, value) if value.type.lanes > self._most:
                yield from self._store(statement)
            case _:
                yield traverse.map_blocks(traverse.map_operands(statement, self._whole), self.block)

    def _store(self, store: ir.Store) -> list[Stmt]:
        """Everything is read before any piece is stored."""
        lets: list[Stmt] = []
        stores: list[Stmt] = []

        def computed(number: int, operand: Expr) -> Expr:
            piece = self._piece(number, operand)
            # Strided offsets make a better instruction than any vector of offsets does.
            is_ramp = isinstance(piece, ir.FromIndex)
            return piece if is_ramp else _computed([piece], lets, store.source)[0]

        for number, first in enumerate(range(0, store.value.type.lanes, self._most)):
            piece = traverse.map_operands(store, partial(computed, number))
            stores.append(replace(piece, offset=_moved(piece.offset, first)))
        return lets + stores

    def _whole(self, node: Expr) -> Expr:
        pieces = self._split(node)
        return _assembled([(piece, lane) for piece in pieces for lane in range(piece.type.lanes)])

    def _piece(self, number: int, node: Expr) -> Expr:
        """A scalar operand serves every piece."""
        return self._split(node)[number if node.type.lanes > 1 else 0]

    def _split(self, node: Expr) -> list[Expr]:
        if node not in self._pieces:
            self._pieces[node] = self._make_pieces(node)
        return self._pieces[node]

    def _make_pieces(self, node: Expr) -> list[Expr]:
        lanes, most = node.type.lanes, self._most
        spans = [range(first, min(first + most, lanes)) for first in range(0, lanes, most)]
        match node:
            case ir.Shuffle(_, first, second, chosen):
                places = [
                    (piece, lane)
                    for piece in (*self._split(first), *self._split(second))
                    for lane in range(piece.type.lanes)
                ]
                return [_assembled([places[chosen[lane]] for lane in span]) for span in spans]
            case ir.ReduceLanes(_, operation, value):
                totals = [ex.reduce_lanes(operation, piece) for piece in self._split(value)]
                return [_combined(operation, totals)]
        regroups = isinstance(node, ir.Reinterpret) and node.value.type.lanes != lanes
        if lanes <= most or regroups or isinstance(node, Var | ir.Intrinsic):
            whole = traverse.map_operands(node, self._whole)
            return [_assembled([(whole, lane) for lane in span]) for span in spans]
        return [self._lane_by_lane(node, number, span) for number, span in enumerate(spans)]

    def _lane_by_lane(self, node: Expr, number: int, span: range) -> Expr:
        piece = traverse.map_operands(node, partial(self._piece, number))
        piece = replace(piece, type=Type(node.type.dtype, len(span)))
        match piece:
            case ir.FromIndex(_, index, stride):
                return replace(piece, index=index + span.start * stride)
            case ir.ActiveLanes(_, count):
                return replace(piece, count=count - span.start)
            case ir.Load(_, _, offset):
                return replace(piece, offset=_moved(offset, span.start))
        return piece


def _moved(offset: Index | Expr, first: int) -> Index | Expr:
    """A piece's offset. A gather's offsets were split with the rest."""
    return offset if isinstance(offset, Expr) else offset + first


def _computed(values: Sequence[Expr], statements: list[Stmt], source: str) -> list[Expr]:
    """Variables that hold the values. Their definitions are added to `statements`."""
    variables = [Var(value.type, "piece") for value in values]
    statements += map(partial(ir.Let, source=source), variables, values)
    return [*variables]


def _combined(operation: str, values: Sequence[Expr]) -> Expr:
    """A balanced tree, which keeps later passes from recursing once for each lane."""
    half = len(values) // 2
    if not half:
        return values[0]
    parts = [_combined(operation, each) for each in (values[:half], values[half:])]
    return ex.apply(operation, *parts)


def _assembled(places: Sequence[tuple[Expr, int]]) -> Expr:
    """The vector whose lanes are the given lanes of other vectors."""
    count = len(places)

    def taken_from(source: Expr) -> Expr:
        lanes = tuple(lane if vector is source else 0 for vector, lane in places)
        is_all = lanes == tuple(range(source.type.lanes))
        return source if is_all else ex.shuffle(source, source, lanes)

    def merged(result: Expr, source: Expr) -> Expr:
        lanes = tuple(n + count * (vector is source) for n, (vector, _) in enumerate(places))
        return ex.shuffle(result, taken_from(source), lanes)

    first, *others = dict.fromkeys(vector for vector, _ in places)
    return reduce(merged, others, taken_from(first))
