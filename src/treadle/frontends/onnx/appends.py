"""Sequences that a loop only adds to become stacked results, whose length is then known ahead."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.frontends.onnx import stacks
from treadle.frontends.onnx.crossings import Crossing
from treadle.frontends.onnx.items import (
    Item,
    OpenSequence,
    Stack,
    Tail,
    TailRead,
    Tensors,
    as_tensor,
)
from treadle.frontends.onnx.registry import Subgraph
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.index import product

#: What a `Loop`'s body takes and gives before its state.
_TAKEN, _GIVEN = 2, 1


def with_stacked_appends(
    loop: Callable[[Sequence[Item], Subgraph], list[Item]], carried: Sequence[Item], body: Subgraph
) -> list[Item]:
    """As `loop(carried, body)`. The body is built again for each sequence that it does read."""
    tails = {
        n: Tail(object()) for n, x in enumerate(carried) if isinstance(x, Tensors | OpenSequence)
    }
    while tails:
        try:
            return _stacked(loop, carried, body, tails)
        except TailRead as read:
            others = {n: tail for n, tail in tails.items() if tail.origin is not read.origin}
            if len(others) == len(tails):
                raise
            tails = others
    return loop(carried, body)


def _stacked(
    loop: Callable[[Sequence[Item], Subgraph], list[Item]],
    carried: Sequence[Item],
    body: Subgraph,
    tails: dict[int, Tail],
) -> list[Item]:
    outside, has_grown = Crossing(), dict.fromkeys(tails, False)

    def stacking(inputs: Sequence[Item]) -> list[Item]:
        state = list(inputs)
        for place, tail in tails.items():
            state.insert(_TAKEN + place, tail)
        results, rows = dict(enumerate(body(state))), []
        for place, tail in tails.items():
            grown = results.pop(_GIVEN + place, None)
            if not isinstance(grown, Tail) or grown.origin is not tail.origin:
                raise TailRead(tail.origin)
            kinds = {(x.dtype, x.shape) for x in grown.items}
            if len(kinds) > 1 or any(None in outside.outer(shape) for _, shape in kinds):
                raise TailRead(tail.origin)
            has_grown[place] = bool(grown.items)
            rows += [ops.stack(grown.items, 0)] if grown.items else []
        return [*results.values(), *rows]

    results = loop([x for n, x in enumerate(carried) if n not in tails], stacking)
    rows = {n: as_tensor(results.pop(), "a result") for n in reversed(tails) if has_grown[n]}
    for place in tails:
        first = carried[place]
        results.insert(place, _extended(first, rows[place]) if place in rows else first)
    return results


def _extended(first: Item, rows: Value) -> OpenSequence:
    added = Stack(ops.reshape(rows, (product(rows.shape[:2]), *rows.shape[2:])))
    if isinstance(first, Tensors) and first.items:
        first = stacks.of_tensors(first.items)
    return stacks.joined([first, added]) if isinstance(first, OpenSequence) else added
