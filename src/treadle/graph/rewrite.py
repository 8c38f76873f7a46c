"""Rewriting a graph by replaying its nodes through the builder."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeAlias

from treadle.graph.builder import Builder, building, current
from treadle.graph.folding import emit, keep
from treadle.graph.match import constant
from treadle.graph.nodes import Graph, If, Loop, Node, Op, Require, Value

#: Given a node with one output, whose inputs are already rewritten, a rule may use `graph.ops` to
#: build a value of the same dtype and shape to stand for that output. Otherwise it returns None.
Rule: TypeAlias = Callable[[Node], Value | None]
#: Finds the nodes of a graph that no rule may replace.
Spare: TypeAlias = Callable[[Graph], Container[Node]]


def rewrite(graph: Graph, *rules: Rule, spare: Spare | None = None) -> Graph:
    """Applies to each node, in subgraphs too, the first rule that has a replacement for it.

    A rule replaces only the node that it is shown. The rest of a pattern is dropped afterwards
    if nothing else reads it, so a rewrite is sound whatever does.
    """
    return _rewrite(graph, rules, spare, None)


def _rewrite(
    graph: Graph, rules: Sequence[Rule], spare: Spare | None, outer: Builder | None
) -> Graph:
    with building(outer) as builder:
        outputs = _replay(
            graph, {value: value for value in graph.inputs}, rules, spare, bool(rules)
        )
        return builder.finish(graph.inputs, outputs)


def replay(graph: Graph, values: dict[Value, Value]) -> list[Value]:
    """Builds the graph's nodes again, on `values` in place of its inputs."""
    return _replay(graph, values, (), None, keeps=False)


def _replay(
    graph: Graph,
    values: dict[Value, Value],
    rules: Sequence[Rule],
    spare: Spare | None,
    keeps: bool,
) -> list[Value]:
    """If it `keeps`, a node that nothing has changed is the same node in the new graph."""
    builder = current()
    reads = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    sources, spared = builder.sources, spare(graph) if spare else ()
    for node in graph.nodes:
        builder.sources = node.sources
        inputs = tuple([values[value] for value in node.inputs])
        results = _replay_node(node, inputs, () if node in spared else rules, spare, keeps)
        for old, new in zip(node.outputs, results, strict=True):
            values[old] = new
            builder.readers[new] += reads[old]
    builder.sources = sources
    return [values[value] for value in graph.outputs]


def _replay_node(
    node: Node, inputs: tuple[Value, ...], rules: Sequence[Rule], spare: Spare | None, keeps: bool
) -> Sequence[Value]:
    builder, op = current(), node.op
    if len(node.outputs) != 1 or isinstance(op, (If, Loop)):
        if isinstance(op, Require):
            builder.assume(op.left, op.right)
            if op.relation == "eq":
                builder.assume(op.right, op.left)
        types = [(value.dtype, value.shape) for value in node.outputs]
        return builder.append(_with_subgraphs(op, rules, spare), inputs, types)
    dtype, shape = node.outputs[0].dtype, node.outputs[0].shape
    is_kept = keeps and inputs == node.inputs
    if rules and not is_kept:
        output = Value(dtype, shape)
        output.node = node = Node(op, inputs, (output,), node.sources)
    for rule in rules:
        if result := rule(node):
            assert (result.dtype, result.shape) == (dtype, shape), f"{rule} changed a type"
            return [result]
    return [keep(node) if is_kept else emit(op, inputs, dtype, shape)]


def _with_subgraphs(op: Op, rules: Sequence[Rule], spare: Spare | None) -> Op:
    if isinstance(op, If):
        then, otherwise = (
            _rewrite(graph, rules, spare, current()) for graph in (op.then, op.otherwise)
        )
        return If(then, otherwise, op.defines)
    if isinstance(op, Loop):
        return dataclasses.replace(op, body=_rewrite(op.body, rules, spare, current()))
    return op


def readers(value: Value) -> int:
    """For a rule: how many operands and graph outputs are this value.

    Absorbing a value that something else reads would compute it twice.
    """
    return current().readers[value]


def sources_between(root: Node, leaves: Iterable[Value]) -> tuple[str, ...]:
    """The sources of the pattern that ends in `root` and starts from `leaves`."""
    seen, pending, names = set(leaves), [root], list[str]()
    while pending:
        node = pending.pop()
        names += reversed(node.sources)
        for value in node.inputs:
            # Constants are shared between patterns, and so are their sources.
            if value not in seen and value.node and constant(value) is None:
                seen.add(value)
                pending.append(value.node)
    return tuple(dict.fromkeys(reversed(names)))
