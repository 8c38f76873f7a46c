"""Puts a graph's nodes in order. ONNX Runtime's float16 converter, for one, does not."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from treadle.frontends.onnx.standard import NodeProto


def in_order(nodes: Sequence[NodeProto], defined: Container[str]) -> Iterator[NodeProto]:
    """Each node once its operands are `defined`, to which the caller adds that node's results.

    Those that are never ready come last, for the caller to refuse.
    """
    made = {name for node in nodes for name in node.output}
    waiting: dict[str, list[NodeProto]] = defaultdict(list)
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        missing = (name for name in names_read(node) if name in made and name not in defined)
        if name := next(missing, None):
            waiting[name].append(node)
            continue
        yield node
        pending += (each for name in node.output for each in reversed(waiting.pop(name, [])))
    yield from (node for each in waiting.values() for node in each)


def names_read(node: NodeProto) -> Iterator[str]:
    """Its operands, and what its subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        yield from (x for x in (*read, *(each.name for each in graph.output)) if x not in own)
