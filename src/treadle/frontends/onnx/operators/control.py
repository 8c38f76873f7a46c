"""Branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from treadle.errors import ModelError
from treadle.frontends.onnx import draws
from treadle.frontends.onnx.appends import with_stacked_appends
from treadle.frontends.onnx.crossings import Crossing
from treadle.frontends.onnx.items import Item, Lone, Maybe, Nothing, as_tensor
from treadle.frontends.onnx.registry import Subgraph, operator
from treadle.graph import match, ops
from treadle.graph.builder import building, current
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol, maximum


@operator("If", since=1)
def branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Item]:
    """A branch that is invalid for these sizes is an error only in a run that takes it."""
    bodies, condition = (else_branch, then_branch), ops.condition_of(condition)
    crossing, unfinished = Crossing(condition), list[int]()
    if (certain := match.uniform(condition)) is not None:
        return bodies[bool(certain)](())

    def build(side: int) -> Sequence[Value]:
        unfinished.append(side)
        results = bodies[side](())
        unfinished.pop()
        return crossing.flatten(results)

    try:
        both = crossing.settled(lambda: ops.branch(condition, lambda: build(1), lambda: build(0)))
        return crossing.restore(both)
    except ModelError as error:
        if not unfinished or isinstance(error, ops.NotConstantError):
            raise
        valid, cause = 1 - unfinished[0], str(error)
    taken = ops.read_size(ops.cast(condition, DType.i64), "taken", 0, 1)
    ops.require(taken, "eq", valid, f"it takes a branch that is not valid: {cause}")
    return bodies[valid](())


@operator("Loop", since=1, containers=True)
def loop(trips: Item | None, condition: Item | None, *carried: Item, body: Subgraph) -> list[Item]:
    return with_stacked_appends(partial(_loop_of_items, trips, condition), carried, body)


def _loop_of_items(
    trips: Item | None, condition: Item | None, carried: Sequence[Item], body: Subgraph
) -> list[Item]:
    if trips is None and condition is None:
        raise ModelError("it has neither a trip count nor a condition, so it would never end")
    most, first = (_element(x) if x else None for x in (trips, condition))
    true, count = ops.full(first.shape if first else (), True, DType.bool_), len(carried)
    # The places of state whose first value has another rank than its next. Paddle's exporter
    # starts a result so, with any number, and no step reads it.
    unread: set[int] = set()
    crossing = Crossing()

    def hiding(items: Sequence[Item]) -> list[Item]:
        return [Nothing() if n in unread else x for n, x in enumerate(items)]

    def run_body(step: Value, values: Sequence[Value]) -> list[Value]:
        state = hiding(crossing.restore(values))
        with draws.at_step(step):
            results = body([step, true, *state])
        if len(results) <= count:
            raise ModelError(f"its body must have at least {count + 1} outputs")
        verdict, following = _element(results[0]), results[1 : count + 1]
        if changed := {n for n in range(count) if _changes_rank(state[n], following[n])}:
            unread.update(changed)
            crossing.start_again()
        return [verdict, *crossing.flatten(following), *_tensors(results[count + 1 :])]

    try:
        last = crossing.settled(
            lambda: _loop(most, first, crossing.flatten(hiding(carried)), run_body)
        )
    except ModelError as error:
        if unread and not isinstance(error, ops.NotConstantError):
            raise ModelError(
                f"its state {min(unread)} has another rank after a step, so no step may read it",
                str(error),
            ) from None
        raise
    absence = "a loop took no step, so its result would have another rank"
    return [
        replace(x, absence=absence) if n in unread and isinstance(x, Maybe) else x
        for n, x in enumerate(crossing.restore(last))
    ]


def _changes_rank(before: Item, after: Item) -> bool:
    """And in more than the ways of writing one element."""
    if not (isinstance(before, Value) and isinstance(after, Value)):
        return False
    return len(before.shape) != len(after.shape) and {*before.shape, *after.shape} != {1}


def _loop(
    trips: Value | None,
    condition: Value | None,
    carried: Sequence[Value],
    body: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    true = ops.scalar(True, DType.bool_)
    verdicts: list[Value] = []

    def run_body(step: Value, values: Sequence[Value]) -> Sequence[Value]:
        verdict, *results = body(step, values)
        verdicts.append(verdict)
        return results

    def keeps_going() -> bool:
        """Whether the body's condition is always true. What this builds is thrown away."""
        with building(current()):
            ops.repeat(Symbol("trips"), carried, run_body)
        return bool(match.uniform(verdicts[-1]))

    if trips and (condition is None or (match.uniform(condition) and keeps_going())):
        (count,) = ops.read_sizes(ops.reshape(trips, ()), "the trip count")
        return ops.repeat(maximum(count, 0), carried, run_body)

    def goes_on(step: Value, wanted: Value) -> Value:
        # Without a condition among the node's inputs, the body's own is ignored.
        wanted = ops.condition_of(wanted) if condition else true
        return ops.both(wanted, ops.less(step, ops.reshape(trips, ()))) if trips else wanted

    def advance(state: Sequence[Value]) -> list[Value]:
        _, step, *values = state
        results, step = run_body(step, values), ops.add(step, 1)
        return [goes_on(step, verdicts[-1]), step, *results]

    first = ops.scalar(0)
    return ops.loop([goes_on(first, condition or true), first, *carried], advance)[2:]


def _element(item: Item) -> Value:
    return item.scalar if isinstance(item, Lone) else as_tensor(item, "a count or a condition")


def _tensors(results: Sequence[Item]) -> list[Value]:
    return [as_tensor(each, "an output of its body") for each in results]


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Value]:
    initial, scanned = _state_and_scanned(inputs, num_scan_inputs)
    axes = _one_each("scan_input_axes", scan_input_axes, scanned)
    scanned = [ops.move_axis(x, axis, 0) for x, axis in zip(scanned, axes, strict=True)]
    steps = ops.plainest(*(x.shape[0] for x in scanned))
    scanned = [ops.with_shape(x, (steps, *x.shape[1:]), "a scanned input") for x in scanned]
    scanned = _directed("scan_input_directions", scan_input_directions, scanned)

    def advance(step: Value, state: Sequence[Value]) -> Sequence[Value]:
        with draws.at_step(step):
            return _tensors(body([*state, *(ops.take(x, step, 0) for x in scanned)]))

    results = ops.repeat(steps, initial, advance)
    stacks = _directed("scan_output_directions", scan_output_directions, results[len(initial) :])
    axes = _one_each("scan_output_axes", scan_output_axes, stacks)
    placed = (ops.move_axis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True))
    return [*results[: len(initial)], *placed]


@operator("Scan", since=8)
def scan_each_of_a_batch(
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> Sequence[Value]:
    """The first axis is a batch. Results are filled up with zeros behind each sequence's end."""
    count = len(_state_and_scanned(inputs, num_scan_inputs)[0])
    for position, x in enumerate(inputs):
        ops.check_rank(x, f"input {position + 1}", 1 if position < count else 2)
    batch, steps = inputs[-1].shape[:2]
    batched = [ops.with_shape(x, (batch, *x.shape[1:]), "an input") for x in inputs]
    lengths = lengths and ops.with_shape(lengths, (batch,), "sequence_lens")

    def scan_one(entry: Value, _: Sequence[Value]) -> Sequence[Value]:
        length = ops.read_count(ops.take(lengths, entry, 0), "a length") if lengths else steps
        own = [ops.take(x, entry, 0) for x in batched]
        for x in own[count:]:
            ops.require(length, "le", x.shape[0], "a length of ", length, " exceeds ", x.shape[0])
        own[count:] = [ops.slice_axis(x, 0, 0, length) for x in own[count:]]
        with draws.at_step(entry):
            results = scan(
                *own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
            )
        stacks = (ops.with_length(x, 0, steps, ops.scalar(0, x.dtype)) for x in results[count:])
        return [*results[:count], *stacks]

    return ops.repeat(batch, [], scan_one)


def _state_and_scanned(
    inputs: Sequence[Value], count: int
) -> tuple[Sequence[Value], Sequence[Value]]:
    if not 1 <= count <= len(inputs):
        raise ModelError(f"num_scan_inputs is {count}, but must be from 1 to {len(inputs)}")
    return inputs[:-count], inputs[-count:]


def _one_each(name: str, numbers: Sequence[int], values: Sequence[Value]) -> Sequence[int]:
    numbers = numbers or [0] * len(values)
    ops.check_length(name, numbers, len(values))
    return numbers


def _directed(name: str, directions: Sequence[int], values: Sequence[Value]) -> Sequence[Value]:
    pairs = zip(values, _one_each(name, directions, values), strict=True)
    return [ops.flip(x, 0) if backward else x for x, backward in pairs]
