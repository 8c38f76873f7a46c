"""Which symbols a node defines and uses, and which nodes a graph can do without."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from treadle.graph.nodes import (
    Conv,
    Graph,
    If,
    Loop,
    Node,
    Op,
    Pad,
    Pool,
    ReadSize,
    Require,
    Sizes,
    Slice,
    Value,
)
from treadle.ir.index import Index, Symbol
from treadle.ir.sizes import roots_of


def subgraphs(op: Op) -> tuple[Graph, ...]:
    if isinstance(op, If):
        return op.then, op.otherwise
    return (op.body,) if isinstance(op, Loop) else ()


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Those of its subgraphs too."""
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node.op):
            yield from all_nodes(inner)


def defined_symbols(op: Op) -> tuple[Symbol, ...]:
    """The symbols that have a value only after this operator has run."""
    if isinstance(op, ReadSize):
        return (op.symbol,)
    return op.defines if isinstance(op, (If, Loop)) else ()


def used_symbols(node: Node) -> set[Symbol]:
    """Every symbol behind the sizes that the node or one of its subgraphs mentions."""
    symbols = set(roots_of(*indices_in(node)))
    for graph in subgraphs(node.op):
        symbols.update(*map(used_symbols, graph.nodes))
    return symbols


def indices_in(node: Node) -> Iterator[Index]:
    """Those of its results and of its operator."""
    for value in node.outputs:
        yield from value.shape
    match node.op:
        case Sizes(indices) | Slice(indices) | Pad(indices):
            yield from indices
        case Conv(window=window) | Pool(window=window):
            yield from window.before
        case ReadSize(symbol):
            yield from (bound for bound in (symbol.low, symbol.high) if bound is not None)
        case Require(left, _, right, message):
            yield from (left, right, *(part for part in message if not isinstance(part, str)))


def prune(nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[Node, ...]:
    """The checks, and the nodes that they or the outputs depend on."""
    values, symbols, live = set(outputs), set[Symbol](), []
    defines_any = any(defined_symbols(node.op) for node in nodes)
    for node in reversed(nodes):
        if (
            not values.isdisjoint(node.outputs)
            or isinstance(node.op, Require)
            or not symbols.isdisjoint(defined_symbols(node.op))
        ):
            live.append(node)
            values.update(node.inputs)
            if defines_any:
                symbols |= used_symbols(node)
    return tuple(reversed(live))
