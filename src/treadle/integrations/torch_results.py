"""Makes a graph's results lie in memory as in eager mode: their strides, and what they share."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from treadle.frontends.torch.sizes import expression_of
from treadle.frontends.torch.strided import is_view
from treadle.frontends.torch.tensors import memory_order, to_tensor
from treadle.ir.dtypes import Array
from treadle.runtime.device_array import DeviceArray

#: Strides and an offset.
Layout: TypeAlias = tuple[tuple[Any, ...], Any]
#: Dynamo infers other strides for these than eager mode gives.
_MISLAID = torch.ops.aten.unique_consecutive.default, torch.ops.aten.unique_dim.default


def split(
    graph: fx.Graph, eager: Mapping[int, torch.Tensor]
) -> tuple[list[fx.Node], Callable[..., Any]]:
    """What Treadle computes, and a function from the arguments and those arrays to the results.

    Treadle computes only tensors that own their memory, with their axes in memory order. The
    function works out the results that are sizes, and makes the views as the views that they are.

    Making a graph functional and decomposing it can change layouts. So `eager` has, by position, an
    example from before that of each result that is not a view of an input.
    """
    nodes, finish = graph.output_node().args[0], _Finish(graph)
    results = list(fx.map_arg(nodes, finish.make))
    traced = [node.meta["val"] if isinstance(node, fx.Node) else node for node in nodes]
    owners = _by_storage(dict(enumerate([*traced, *finish.examples])))
    # Dynamo infers a wrong rank for a few operators.
    eager = {
        n: x for n, x in eager.items() if getattr(x, "ndim", 0) == getattr(traced[n], "ndim", 0)
    }
    if any(node.target in _MISLAID for node in graph.nodes):
        eager = {n: x for n, x in eager.items() if not free_unbacked_symbols(x)}
    for group in _by_storage(eager):
        if group in owners and all(_is_alike(traced[n], eager[n]) for n in group):
            continue
        tensors, layouts = [results[n] for n in group], [finish.layout(eager[n]) for n in group]
        moved = finish.call(_in_new_storage, tensors, layouts)
        for nth, position in enumerate(group):
            results[position] = finish.call(operator.getitem, moved, nth)
    return finish.computed, finish.function(results)


def symbol_nodes(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The first node that gives each symbol. PyTorch passes those of the inputs as inputs."""
    found: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        if isinstance(x := node.meta.get("val"), torch.SymInt) and expression_of(x).is_Symbol:
            found.setdefault(expression_of(x), node)
    return found


def _by_storage(examples: Mapping[int, Any]) -> list[list[int]]:
    groups = defaultdict(list)
    for position, example in examples.items():
        if isinstance(example, torch.Tensor):
            groups[example.untyped_storage()._cdata].append(position)
    return list(groups.values())


def _is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As text, which adds no guard."""
    return str((a.stride(), a.storage_offset())) == str((b.stride(), b.storage_offset()))


class _Finish:
    """Builds the function that runs after Treadle's module."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs, self._graph = graph.find_nodes(op="placeholder"), fx.Graph()
        self._arguments, self._arrays = map(self._graph.placeholder, ("arguments", "arrays"))
        self._made: dict[fx.Node, fx.Node] = {}
        self.computed: list[fx.Node] = []
        self.examples = [node.meta["val"] for node in self._inputs]
        self._symbols = symbol_nodes(graph)

    def call(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        return self._graph.call_function(function, arguments)

    def make(self, node: fx.Node) -> fx.Node:
        if node in self._made:
            return self._made[node]
        if node.op == "placeholder":
            made = self.call(operator.getitem, self._arguments, self._inputs.index(node))
        elif _is_size(node) or is_view(node):
            made = self._graph.node_copy(node, self.make)
        else:
            array = self.call(operator.getitem, self._arrays, len(self.computed))
            self.computed.append(node)
            if isinstance(example := node.meta["val"], torch.Tensor):
                order = memory_order(example)
                axes = tuple(map(order.index, range(len(order))))
                if example.is_complex():
                    array = self.call(_joined, array, axes, example.is_cuda)
                made = self.call(_laid_out, array, axes, self.layout(example), example.is_cuda)
            else:
                made = self.call(_as_number, array)
        self._made[node] = made
        return made

    def layout(self, example: torch.Tensor) -> Layout:
        return tuple(map(self._number, example.stride())), self._number(example.storage_offset())

    def function(self, results: Sequence[Any]) -> Callable[..., Any]:
        self._graph.output(results)
        forward: Callable[..., Any] = fx.GraphModule(torch.nn.Module(), self._graph).forward
        return forward

    def _number(self, number: Any) -> Any:
        if isinstance(number, int):
            return number
        expression = expression_of(number)
        known = {symbol: self.make(self._symbols[symbol]) for symbol in expression.free_symbols}
        return sympy_interp(_Deferred(self.call), known, expression)


class _Deferred:
    """For `sympy_interp`: each step of Python's own arithmetic becomes a call in a graph."""

    constant = staticmethod(PythonReferenceAnalysis.constant)

    def __init__(self, call: Callable[..., fx.Node]) -> None:
        self._call = call

    def __getattr__(self, step: str) -> Callable[..., fx.Node]:
        return partial(self._call, _compute, step)


def _compute(step: str, *operands: Any) -> Any:
    """A few of PyTorch's steps give SymPy's numbers, which its other steps do not take."""
    result = getattr(PythonReferenceAnalysis, step)(*operands)
    if isinstance(result, int | float):
        return result
    return int(result) if result.is_Integer else float(result)


def _is_size(node: fx.Node) -> bool:
    """Not a number that is read from a tensor."""
    example = node.meta.get("val")
    if isinstance(example, torch.Tensor | list | tuple):
        return False
    # Arithmetic on such numbers is Python's.
    is_read = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
    return not (is_read and (free_unbacked_symbols(example) or "unbacked_bindings" in node.meta))


def _as_number(x: Array | DeviceArray | float) -> Any:
    if isinstance(x, int | float):
        return x
    return (x.numpy() if isinstance(x, DeviceArray) else x).item()


def _joined(
    parts: Array | DeviceArray | torch.Tensor, axes: Sequence[int], is_cuda: bool
) -> torch.Tensor:
    """A module gives the parts of complex numbers along a last axis."""
    if isinstance(parts, torch.Tensor):
        return parts
    pairs = torch.from_dlpack(parts) if is_cuda else to_tensor(np.asarray(parts))
    pairs = pairs if pairs.numel() else pairs.new_empty(pairs.shape)
    return torch.view_as_complex(pairs).permute(tuple(axes)).detach()


def _laid_out(
    array: Array | DeviceArray | torch.Tensor, axes: Sequence[int], layout: Layout, is_cuda: bool
) -> torch.Tensor:
    """Only a tensor with gaps between its elements, which is rare, is copied."""
    if isinstance(array, torch.Tensor):  # from a graph in parts
        dense = array
    elif is_cuda:
        dense = torch.from_dlpack(array)  # In place, since eager's result is no view.
        dense.as_strided_(*([each[n] for n in axes] for each in (dense.shape, dense.stride())))
    else:
        dense = to_tensor(np.asarray(array).transpose(axes))
    strides, offset = layout
    if dense.storage_offset() == offset and dense.stride() == strides:
        return dense
    steps = zip(dense.shape, dense.stride(), strides, strict=True)
    if not offset and all(old == new or size == 1 for size, old, new in steps):
        return dense.as_strided_(dense.shape, strides)
    return _in_new_storage([dense], [layout])[0]


def _in_new_storage(
    tensors: Sequence[torch.Tensor], layouts: Sequence[Layout]
) -> list[torch.Tensor]:
    """Copies that share one storage. Where they overlap, their elements are the same."""

    def end(x: torch.Tensor, layout: Layout) -> int:
        reach = sum((size - 1) * step for size, step in zip(x.shape, layout[0], strict=True))
        return int((layout[1] + reach + 1) * x.itemsize if x.numel() else 0)

    size, copies = max(map(end, tensors, layouts)), []
    storage = torch.UntypedStorage(size, device=tensors[0].device)
    for x, (strides, offset) in zip(tensors, layouts, strict=True):
        copies.append(x.new_empty(0).set_(storage, offset, x.shape, strides))
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        copies[-1][distinct] = x[distinct]
    return copies
