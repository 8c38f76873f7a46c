"""Leaves to PyTorch what Treadle cannot compile, and says so."""

from __future__ import annotations

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx

from treadle.frontends.torch.support import RefusedError, needed_nodes
from treadle.integrations.torch_results import symbol_nodes

#: From a graph and the nodes that its inputs stand for, a function of the list of those inputs.
Compiler = Callable[[fx.GraphModule, Sequence[fx.Node]], Callable[[list[Any]], Any]]


class Fallback:
    """Gathers the reasons of all the parts of one graph, so that they make one warning."""

    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self._new: list[str] = []
        self._told: set[str] = set()

    def accept(self, error: Exception) -> None:
        """Raises the error, unless PyTorch may take over."""
        if not self.is_allowed:
            raise error
        if isinstance(error, RefusedError):
            self._new += error.reasons
        else:
            cause = str(error).partition("\n")[0]
            self._new.append(f"a whole graph ({cause or type(error).__name__})")

    def warn(self) -> None:
        if not self._new:
            return
        reasons, self._new = [x for x in dict.fromkeys(self._new) if x not in self._told], []
        self._told.update(reasons)
        if reasons:
            warnings.warn(
                f"Treadle leaves to PyTorch: {', '.join(reasons)}. To make this an error, give "
                'torch.compile options={"fallback": False}.',
                stacklevel=2,
            )


def divide(
    module: fx.GraphModule,
    outputs: Sequence[fx.Node],
    refused: Collection[fx.Node],
    compiler: Compiler,
) -> Callable[..., Sequence[Any]]:
    """A function from the graph's inputs to `outputs`, in which PyTorch runs the `refused` nodes.

    Each run of nodes between those is compiled. Nothing is reordered, so effects keep their order.
    """
    graph, nodes = fx.Graph(), needed_nodes(module.graph, outputs)
    made = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    made |= {node: graph.node_copy(node) for node in nodes if node.op == "get_attr"}
    calls = _with_their_results([node for node in nodes if node not in made])
    symbols = symbol_nodes(module.graph).values()
    wanted = {*outputs, *symbols}
    # A refusal of one result is a refusal of the operator, since a list cannot leave a module.
    makers = set(map(_maker, refused))
    for is_refused, group in itertools.groupby(calls, lambda node: _maker(node) in makers):
        run = list(group)
        if not is_refused:
            later = set(calls[calls.index(run[-1]) + 1 :])
            results = [n for n in run if n in wanted or later & n.users.keys()]
            part, inputs = _extract(module, run, [n for n in symbols if n in made], results)
            # The layout of a result may rest on a size that no node gives.
            with contextlib.suppress(KeyError):
                compiled = _as_function(compiler(part, inputs))
                call = graph.call_function(compiled, ([made[node] for node in inputs],))
                for position, node in enumerate(results):
                    made[node] = graph.call_function(operator.getitem, (call, position))
                continue
        for node in run:
            made[node] = graph.node_copy(node, made.__getitem__)
    graph.output([made[node] for node in outputs])
    forward: Callable[..., Sequence[Any]] = fx.GraphModule(module, graph).forward
    return forward


def _maker(node: fx.Node) -> fx.Node:
    return _maker(node.args[0]) if node.target is operator.getitem else node


def _with_their_results(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Each `getitem` right after the operator that it reads."""
    positions = {node: position for position, node in enumerate(nodes)}
    return sorted(nodes, key=lambda node: positions.get(_maker(node), -1))


def _extract(
    module: fx.GraphModule,
    run: Sequence[fx.Node],
    symbols: Sequence[fx.Node],
    results: Sequence[fx.Node],
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A graph of these nodes, and its inputs. As PyTorch's own graphs do, it takes every symbol."""
    graph, own, copies = fx.Graph(), set(run), {}
    read = dict.fromkeys([*symbols, *(x for n in run for x in n.all_input_nodes if x not in own)])
    inputs = [node for node in read if node.op != "get_attr"]
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in (*(node for node in read if node.op == "get_attr"), *run):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    return fx.GraphModule(module, graph), inputs


def _as_function(part: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """FX calls only what has a name."""

    def compiled_part(arguments: list[Any]) -> Any:
        return part(arguments)

    return compiled_part
