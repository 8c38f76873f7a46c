"""Branches and loops, from Python functions that build their bodies.

Such a function may use any value of the graph around it. Those that it does use become the
arguments of its subgraph, apart from constants, which are repeated inside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.errors import ModelError
from treadle.graph import match
from treadle.graph.builder import building, current
from treadle.graph.folding import emit, full
from treadle.graph.liveness import defined_symbols
from treadle.graph.nodes import Graph, If, Loop, Value
from treadle.graph.ops.arithmetic import add, less, scalar
from treadle.graph.ops.checks import NotConstantError, checked_shape, known_indices, require
from treadle.graph.ops.hoisting import hoist
from treadle.graph.ops.views import concat, reshape, unsqueeze
from treadle.graph.rewrite import replay
from treadle.graph.sizes import entries_of, indices_of
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol, minimum
from treadle.ir.sizes import roots_of

Step: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]


def condition_of(x: Value) -> Value:
    """A bool tensor with one element, as a scalar."""
    if x.dtype is not DType.bool_:
        raise ModelError(f"a condition must be bool, not {x.dtype}")
    return reshape(x, ())


def branch(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> Sequence[Value]:
    """The results of one of two functions. With a constant condition, only that one is built."""
    condition = condition_of(condition)
    if (entries := entries_of(condition)) and isinstance(entries[0].value, int):
        return then() if known_indices(condition) == [1] else otherwise()
    graphs = []
    for body in (then, otherwise):
        with building(current()) as builder:
            graphs.append(builder.finish((), body()))
    try:
        _check_alike(graphs[0].outputs, graphs[1].outputs, "the two branches")
    except ModelError as error:
        raise NotConstantError(f"{error}, so the condition must be constant", condition) from None
    defines: list[Symbol] = []
    types = []
    for first, second in zip(graphs[0].outputs, graphs[1].outputs, strict=True):
        sizes = zip(first.shape, second.shape, strict=True)
        shape = tuple(a if a == b else _fresh("chosen", defines) for a, b in sizes)
        types.append((first.dtype, shape))
    arguments = _captured(graphs)
    op = If(_closed(graphs[0], arguments), _closed(graphs[1], arguments), tuple(defines))
    return current().append(op, [condition, *arguments], types)


def repeat(
    trips: Index,
    initial: Sequence[Value],
    step: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """As `loop`, for a number of steps that is not negative. `step` is also given the step's own.

    The stacked results then have a size that is known ahead.
    """

    def advance(state: Sequence[Value]) -> list[Value]:
        following = add(state[1], 1)
        return [less(following, trips), following, *step(state[1], state[2:])]

    return _loop([less(0, scalar(trips)), scalar(0), *initial], advance, trips)[2:]


def loop(initial: Sequence[Value], step: Step) -> Sequence[Value]:
    """Repeats `step` for as long as the first value of the state, a bool scalar, is true.

    `step` maps the state to the next state, followed by any further results. The loop gives the
    last state, followed by each further result stacked over all the steps.
    """
    return _loop(initial, step, None)


def _loop(initial: Sequence[Value], step: Step, trips: Index | None) -> Sequence[Value]:
    count = len(initial)
    changing: set[tuple[int, int]] = set()
    # Every size is first taken to stay as it is. The step is built again when that proves wrong.
    while True:
        varying: list[Symbol] = []
        state = []
        for position, value in enumerate(initial):
            shape = tuple(
                _fresh("varying", varying) if (position, axis) in changing else size
                for axis, size in enumerate(value.shape)
            )
            state.append(Value(value.dtype, shape))
        with building(current()) as builder:
            results = list(step(state))
            _check_alike(state, results[:count], "the loop's state and its next state")
            changed = {
                (position, axis)
                for position, value in enumerate(state)
                for axis, size in enumerate(value.shape)
                if size != results[position].shape[axis]
            }
            if changed <= changing:
                unchanged = {n for n in range(1, count) if results[n] is state[n]}
                local = {*varying, *(s for node in builder.nodes for s in defined_symbols(node.op))}
                rows = results[count:]
                if any(roots_of(*row.shape) & local for row in rows):
                    stacks = [_stack(row, local, varying) for row in rows]
                    state += [stack for stack, _ in stacks]
                    results[count:], rows = [grown for _, grown in stacks], []
                body = builder.finish(state, results)
                break
        changing |= changed
    if unchanged:
        return _without(unchanged, initial, step, trips)
    empty = [
        full(tuple(0 if size in varying else size for size in stack.shape), 0, stack.dtype)
        for stack in state[count:]
    ]
    defines: list[Symbol] = []
    types = [
        (value.dtype, tuple(_fresh("final", defines) if s in varying else s for s in value.shape))
        for value in state
    ]
    if rows and trips is None:
        steps = _fresh("steps", defines)
        types += [(row.dtype, (steps, *row.shape)) for row in rows]
    elif trips is not None:
        types += [(row.dtype, checked_shape((trips, *row.shape))) for row in rows]
    body = hoist(body, varying, trips)
    arguments = _captured([body])
    op = Loop(_closed(body, arguments), tuple(varying), tuple(defines), len(rows))
    return current().append(op, [*initial, *empty, *arguments], types)


def _without(
    unchanged: set[int], initial: Sequence[Value], step: Step, trips: Index | None
) -> Sequence[Value]:
    """The loop, with a step that sees the first values of the state that it only passes on.

    That is how TensorFlow gives a loop its weights, which are then constants again.
    """

    def carried(values: Sequence[Value]) -> list[Value]:
        return [x for n, x in enumerate(values) if n not in unchanged]

    def whole(values: Sequence[Value]) -> list[Value]:
        rest = iter(values)
        return [*(x if n in unchanged else next(rest) for n, x in enumerate(initial)), *rest]

    return whole(_loop(carried(initial), lambda state: carried(step(whole(state))), trips))


def _stack(row: Value, local: set[Symbol], varying: list[Symbol]) -> tuple[Value, Value]:
    """State that gathers a result of every step, and that state with `row` added to it."""
    steps = _fresh("steps", varying)
    sizes = [_fresh("varying", varying) if roots_of(size) & local else size for size in row.shape]
    stack = Value(row.dtype, (steps, *sizes))
    for before, now in zip(sizes, row.shape, strict=True):
        message = "a stacked result changed its shape from ", tuple(sizes), " to ", row.shape
        require(minimum(steps, 1) * (before - now), "eq", 0, *message)
    return stack, concat([reshape(stack, (steps, *row.shape)), unsqueeze(row, [0])], 0)


def _fresh(name: str, symbols: list[Symbol]) -> Index:
    symbols.append(Symbol(f"{name}{len(symbols)}"))
    return symbols[-1]


def _check_alike(first: Sequence[Value], second: Sequence[Value], what: str) -> None:
    if [(v.dtype, len(v.shape)) for v in first] != [(v.dtype, len(v.shape)) for v in second]:
        a, b = (", ".join(f"{v.dtype}{list(v.shape)}" for v in side) for side in (first, second))
        raise ModelError(f"{what} must agree in number, type and rank, but are ({a}) and ({b})")


def _outer_values(graph: Graph) -> list[Value]:
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    used = [*(value for node in graph.nodes for value in node.inputs), *graph.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def _captured(graphs: Sequence[Graph]) -> list[Value]:
    values = dict.fromkeys(value for graph in graphs for value in _outer_values(graph))
    variables = (v for v in values if not match.is_packed_view(v) and not match.widened(v))
    return [v for v in variables if match.constant(v) is None and indices_of(v) is None]


def _closed(graph: Graph, arguments: Sequence[Value]) -> Graph:
    """The graph with further inputs that stand for `arguments`, and no use of any outer value."""
    values = {value: Value(value.dtype, value.shape) for value in (*graph.inputs, *arguments)}
    inputs = list(values.values())
    with building(current()) as builder:
        for value in _outer_values(graph):
            if value not in values:
                values[value] = _repeated(value)
        return builder.finish(inputs, replay(graph, values))


def _repeated(value: Value) -> Value:
    assert value.node
    return emit(value.node.op, list(map(_repeated, value.node.inputs)), value.dtype, value.shape)
