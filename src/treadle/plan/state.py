"""Finds which updates of a model's state can be made in place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Model, Node, Value
from treadle.kernels.group import Group


def given_outputs(model: Model) -> dict[str, Value]:
    """Those that a caller gets, which the state's are not."""
    kept = {name for _, name in model.state}
    outputs = zip(model.output_names, model.graph.outputs, strict=True)
    return {name: value for name, value in outputs if name not in kept}


def is_made_by(value: Value, kind: type[g.Op]) -> bool:
    return value.node is not None and isinstance(value.node.op, kind)


def may_reuse(append: Group) -> bool:
    """Whether the new rows are not made from the cache that they are written to."""
    operands = [x for node in append.nodes for x in node.inputs]
    return operands.count(append.root.inputs[0]) == 1


def leaving(graph: Graph) -> set[Value]:
    """The outputs, and the tensors that become outputs by being changed in place."""
    return {value for output in graph.outputs for value in _history(output, g.InPlace)}


def appended_in_place(
    updates: Mapping[Value, Value],
    last_part: Mapping[Value, Group | Node],
    outputs: Sequence[Value],
) -> set[Value]:
    """The results of the appends that lead from a state to its next value.

    That is, unless something reads one of the earlier values after it has been replaced.
    """

    def ends_in_append(old: Value, new: Value) -> bool:
        last = last_part[old]
        is_last = isinstance(last, Group) and last.root is new.node and may_reuse(last)
        return is_last and old not in outputs

    found: set[Value] = set()
    for state, result in updates.items():
        *newer, oldest = chain = [*_history(result, g.Append)]
        if oldest is state and all(map(ends_in_append, chain[1:], newer)):
            found.update(newer)
    return found


def _history(value: Value, kind: type[g.Op]) -> Iterable[Value]:
    yield value
    while value.node and is_made_by(value, kind):
        yield (value := value.node.inputs[0])
