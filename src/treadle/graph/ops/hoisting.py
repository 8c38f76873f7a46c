"""Takes out of a loop's body what can be done once, ahead of the loop.

A body here may still use values of the current graph, to which that work is added.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.builder import building, current, sourced
from treadle.graph.folding import emit
from treadle.graph.liveness import defined_symbols, indices_in, prune
from treadle.graph.nodes import Cast, Gather, Graph, MatMul, Node, Require, Reshape, Value
from treadle.graph.ops.indexing import take
from treadle.graph.ops.views import reshape
from treadle.graph.rewrite import replay
from treadle.graph.sizes import entries_of
from treadle.ir.index import Index, Symbol
from treadle.ir.sizes import roots_of

#: The products of all the steps take up to this many times the memory of the sequence.
_MOST_GROWTH = 16
_COSTLY = g.MatMul, g.Conv, g.Pool, g.Reduce, g.Scan, g.RowWise, g.Attention, g.Sort
#: These move only to serve a costly one. None of them takes an index that must be checked.
_CHEAP = (
    *(g.Constant, g.Packed, g.Sizes, g.Iota, g.Elementwise, g.Cast, g.Reinterpret),
    *(g.Reshape, g.Transpose, g.Slice, g.Broadcast, g.Pad, g.Concat),
)

#: Builds what stands for a value, given what stands for the earlier ones.
_Make: TypeAlias = Callable[[Mapping[Value, Value]], Value]


def hoist(body: Graph, varying: Collection[Symbol], trips: Index | None) -> Graph:
    return _hoist_products(_hoist_invariants(body, varying), trips)


def _hoist_invariants(body: Graph, varying: Collection[Symbol]) -> Graph:
    """The costly nodes that are the same in every step, and are valid even if there is none."""
    changing, movable = set(body.inputs), list[Node]()
    #: The sizes that the body defines, or has checked something of.
    unsafe = set(varying)
    for node in body.nodes:
        unsafe.update(defined_symbols(node.op))
        if isinstance(node.op, Require):
            unsafe.update(roots_of(node.op.left, node.op.right))
        sizes = roots_of(*indices_in(node), *(size for x in node.inputs for size in x.shape))
        is_same = changing.isdisjoint(node.inputs) and unsafe.isdisjoint(sizes)
        if is_same and isinstance(node.op, _CHEAP + _COSTLY):
            movable.append(node)
        else:
            changing.update(node.outputs)
    results = [node.outputs[0] for node in movable if isinstance(node.op, _COSTLY)]
    if not results:
        return body
    ahead = Graph((), prune(movable, results), tuple(results))
    outer = replay(ahead, {x: x for node in movable for x in node.inputs})
    return _rebuilt(
        body, {old: partial(_itself, new) for old, new in zip(results, outer, strict=True)}
    )


def _hoist_products(body: Graph, trips: Index | None) -> Graph:
    """Those of each step's slice of a sequence, which read all the weights for a few rows."""
    own = {*body.inputs, *(x for node in body.nodes for x in node.outputs)}
    counters = {x for x, new in zip(body.inputs, body.outputs, strict=False) if _counts(x, new)}
    lengths = [*_limits(body.outputs[0], own)] if trips is None else [trips]
    ahead: dict[Value, _Make] = {}
    for node in body.nodes:
        if not isinstance(node.op, MatMul) or not (found := _slice_behind(node.inputs[0])):
            continue
        (sequence, index, axis), weights = found, node.inputs[1]
        # A table in which the loop looks up only some rows would be multiplied in vain.
        state = _ancestors(index, own) & {*body.inputs}
        is_walked = sequence.shape[axis] in lengths and state and state <= counters
        if is_walked and sequence not in own and _suits(weights, own):
            shape = *sequence.shape[:-1], weights.shape[1]
            with sourced(*node.sources):
                product = emit(node.op, [sequence, _outside(weights, own)], weights.dtype, shape)
            ahead[node.outputs[0]] = partial(_looked_up, product, index, axis)
    return _rebuilt(body, ahead) if ahead else body


def _rebuilt(body: Graph, replaced: Mapping[Value, _Make]) -> Graph:
    values = {x: x for node in body.nodes for x in node.inputs} | {x: x for x in body.outputs}
    with building(current()) as builder:
        for node in body.nodes:
            if node.outputs and (result := node.outputs[0]) in replaced:
                with sourced(*node.sources):
                    values[result] = reshape(replaced[result](values), result.shape)
            else:
                replay(Graph((), (node,), ()), values)
        return builder.finish(body.inputs, [values[x] for x in body.outputs])


def _itself(value: Value, _: Mapping[Value, Value]) -> Value:
    return value


def _looked_up(table: Value, index: Value, axis: int, values: Mapping[Value, Value]) -> Value:
    return take(table, values[index], axis)


def _slice_behind(rows: Value) -> tuple[Value, Value, int] | None:
    """The tensor, the index and the axis, if these are whole rows from one place along an axis."""
    (part,) = match.made_by(rows, Reshape) or (rows,)
    if not isinstance(op := match.producer(part), Gather):
        return None
    sequence, index = match.made_by(part, Gather)
    has_rows = op.axis < len(sequence.shape) - 1 and sequence.shape[-1] == rows.shape[-1]
    return (sequence, index, op.axis) if has_rows and set(index.shape) <= {1} else None


def _suits(weights: Value, own: Container[Value]) -> bool:
    """Whether they are one matrix for all the steps, which does not widen the rows too much."""
    shape = match.static(weights.shape)
    if shape is None or len(shape) != 2 or shape[1] > _MOST_GROWTH * shape[0]:
        return False
    is_constant = match.constant(weights) is not None or match.widened(weights)
    return weights not in own or bool(is_constant) or match.is_packed_view(weights)


def _outside(weights: Value, own: Container[Value]) -> Value:
    if weights not in own:
        return weights
    assert weights.node
    inputs = [_outside(x, own) for x in weights.node.inputs]
    return emit(weights.node.op, inputs, weights.dtype, weights.shape)


def _counts(state: Value, following: Value) -> bool:
    sums = (*match.either_order(following, "add"), match.operands(following, "sub"))
    return any(pair and pair[0] is state and match.uniform(pair[1]) in (1, -1) for pair in sums)


def _limits(condition: Value, own: Container[Value]) -> Iterator[Index]:
    """The sizes that a loop's condition compares something with."""
    for x in _ancestors(condition, own):
        for limit in match.operands(x, "lt")[1:]:
            while match.made_by(limit, Cast) and not entries_of(limit):
                (limit,) = match.made_by(limit, Cast)
            if entries := entries_of(limit):
                yield entries[0].value
            elif isinstance(number := match.uniform(limit), float) and number.is_integer():
                yield int(number)


def _ancestors(value: Value, own: Container[Value]) -> set[Value]:
    """The value, and those of the body that it is made from."""
    found, pending = set[Value](), [value]
    while pending:
        if (x := pending.pop()) in own and x not in found:
            found.add(x)
            pending += x.node.inputs if x.node else ()
    return found
