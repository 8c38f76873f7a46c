"""A graph as text, for people to read."""

import dataclasses
from collections.abc import Iterator, Sequence

from treadle.graph.liveness import subgraphs
from treadle.graph.nodes import Constant, Elementwise, Graph, Model, Node, Packed, Require, Value

_MAX_SHOWN = 8


def show(model: Model) -> str:
    names = dict(zip(model.graph.inputs, map(repr, model.input_names), strict=True))
    lines = list(_graph(model.graph, names))
    lines[-1] += f" as {', '.join(map(repr, model.output_names))}"
    return "\n".join(lines) + "\n"


def _graph(graph: Graph, names: dict[Value, str]) -> Iterator[str]:
    yield f"graph({_declare(graph.inputs, names)}):"
    for node in graph.nodes:
        results = f"{_declare(node.outputs, names)} = " if node.outputs else ""
        comment = f"  # {', '.join(node.sources)}" if node.sources else ""
        yield f"  {results}{_call(node, names)}{comment}"
        for inner in subgraphs(node.op):
            yield from (f"    {line}" for line in _graph(inner, names))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}"


def _declare(values: Sequence[Value], names: dict[Value, str]) -> str:
    for value in values:
        names.setdefault(value, f"%{len(names)}")
    return ", ".join(f"{names[value]}: {value.dtype}{list(value.shape)}" for value in values)


def _call(node: Node, names: dict[Value, str]) -> str:
    op, arguments = node.op, [names[value] for value in node.inputs]
    match op:
        case Constant(array):
            return f"Constant({array.ravel().tolist() if array.size <= _MAX_SHOWN else '...'})"
        case Packed(matrix):
            return f"Packed({matrix.format})"
        case Elementwise(function):
            return f"{function}({', '.join(arguments)})"
        case Require(left, relation, right):
            return f"Require({left} {'==' if relation == 'eq' else '<='} {right})"
    assert dataclasses.is_dataclass(op)
    for field in dataclasses.fields(op):
        if not isinstance(setting := getattr(op, field.name), Graph):
            arguments.append(f"{field.name}={setting}")
    return f"{type(op).__name__}({', '.join(arguments)})"
