"""Translates a functional FX graph of ATen operators to the tensor graph, one node at a time."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from treadle.errors import ModelError
from treadle.frontends.names import printable
from treadle.frontends.torch import (
    operators,  # noqa: F401  (it fills the table)
    strided,
)
from treadle.frontends.torch.registry import Result, find_operator
from treadle.frontends.torch.sizes import Sizes, expression_of
from treadle.frontends.torch.tensors import element_type
from treadle.graph import ops
from treadle.graph.builder import building, sourced
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import Array, DType

#: These say how a result is stored, or what `Result` says already.
_STORAGE_KEYWORDS = "device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_NUMBERS = *_SYMBOLIC, bool, int, float
_ASSERT = "aten._assert_scalar.default"
#: Tracing has checked these already.
_SETTLED = "aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default"
_FOR_TRAINING = "dropout", "bernoulli", "batch_norm"


def import_graph(
    graph: fx.Graph,
    inputs: Mapping[fx.Node, str],
    constants: Mapping[fx.Node, Array],
    outputs: Mapping[str, fx.Node],
    assumptions: Sequence[Any],
    orders: Mapping[fx.Node, Sequence[int]],
) -> Model:
    """An input that is an integer becomes an i64 scalar. `assumptions` are SymPy relations.

    The model takes or gives a tensor transposed if it has an order of axes in `orders`.
    """
    nodes = _needed(graph, outputs)
    _refuse_unsupported(nodes)
    importer = _Importer(orders)
    with building() as builder:
        declared = [importer.declare(node, name) for node, name in inputs.items()]
        for claim in assumptions:
            importer.sizes.require(claim)
        for node in nodes:
            try:
                with sourced(label(node)):
                    if node in constants:
                        importer.values[node] = ops.constant(constants[node])
                    elif node.op == "call_function":
                        importer.call(node)
            except ModelError as error:
                raise ModelError(f"node '{label(node)}' ({node.target}): {error}") from None
        built = builder.finish(declared, [*map(importer.give, outputs.values())])
    return Model(built, tuple(inputs.values()), tuple(outputs))


class _Importer:
    def __init__(self, orders: Mapping[fx.Node, Sequence[int]]) -> None:
        self.sizes, self._orders = Sizes(), orders
        self.values: dict[fx.Node, Any] = {}

    def declare(self, node: fx.Node, name: str) -> Value:
        example = node.meta["val"]
        if isinstance(example, torch.SymInt):
            self.sizes.offer(example, scalar := Value(DType.i64, ()))
            return scalar
        order = self._orders.get(node, range(example.ndim))
        try:
            shape = self.sizes.declare([example.shape[axis] for axis in order])
            value = Value(element_type(example.dtype), shape)
        except ModelError as error:
            raise ModelError(f"input '{printable(name)}': {error}") from None
        self.values[node] = ops.transpose(value, [*map(order.index, range(example.ndim))])
        return value

    def give(self, node: fx.Node) -> Value:
        value: Value = self.values[node]
        return ops.transpose(value, self._orders[node]) if node in self._orders else value

    def call(self, node: fx.Node) -> None:
        if str(node.target) == _ASSERT:
            claim = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else True
            if isinstance(claim, torch.SymBool):
                self.sizes.require(expression_of(claim))
        elif node.target is operator.getitem:
            results, position = self.values[node.args[0]], node.args[1]
            if position >= len(results) or results[position] is None:
                raise ModelError(f"result {position} of {node.args[0].target} is not supported")
            self.values[node] = self._as_inferred(results[position], node)
        elif strided.is_strided(node):
            self.values[node] = strided.translate(node, self.values, self.sizes)
        elif function := find_operator(node.target):
            keywords = {k: v for k, v in node.kwargs.items() if k not in _STORAGE_KEYWORDS}
            arguments, keywords = fx.map_arg((node.args, keywords), self._operand)
            built = function(self._result(node), *arguments, **keywords)
            self.values[node] = (
                self._as_inferred(built, node) if isinstance(built, Value) else built
            )

    def _operand(self, node: fx.Node) -> Any:
        """A number's expression says all of it, so the nodes that compute it are not read."""
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt):
            return self.sizes.index(expression_of(example))
        if isinstance(example, _SYMBOLIC):
            return self.sizes.real(expression_of(example))
        return example if isinstance(example, _NUMBERS) else self.values[node]

    def _result(self, node: fx.Node) -> Result:
        example, wants_more = node.meta["val"], False
        if isinstance(example, list | tuple):
            example = example[0]
            wants_more = any(reader.args[1] and reader.users for reader in node.users)
        shape = ops.checked_shape(self.sizes.shape(example.shape))
        return Result(element_type(example.dtype), shape, wants_more)

    def _as_inferred(self, value: Value, node: fx.Node) -> Value:
        """Sizes keep PyTorch's spelling, so that those which it knows to be equal look equal."""
        result = self._result(node)
        return ops.with_shape(ops.cast(value, result.dtype), result.shape, "its result")


def _needed(graph: fx.Graph, outputs: Mapping[str, fx.Node]) -> list[fx.Node]:
    """What the outputs and the assertions depend on, in order."""
    needed = set(outputs.values())
    for node in reversed(graph.nodes):
        if str(node.target) == _ASSERT or (node.op == "call_function" and node.is_impure()):
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and str(node.target) not in _SETTLED]


def _is_supported(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem or strided.is_strided(node):
        return True
    if isinstance(node.meta.get("val"), _NUMBERS):
        return "unbacked_bindings" not in node.meta  # unless it is read from a tensor
    return str(node.target) == _ASSERT or find_operator(node.target) is not None


def _refuse_unsupported(nodes: Sequence[fx.Node]) -> None:
    lacking: dict[str, list[str]] = {}
    for node in nodes:
        if not _is_supported(node):
            lacking.setdefault(printable(str(node.target)), []).append(label(node))
    if not lacking:
        return
    lines = [
        f"{name}: node '{first}'" + (f" and {len(others)} more" if others else "")
        for name, (first, *others) in lacking.items()
    ]
    if any(word in name for name in lacking for word in _FOR_TRAINING):
        remedy = "The model seems to be in training mode. Call model.eval() first."
    else:
        remedy = "Write these steps with other operators, or keep them out of the compiled part."
    heading = "the model uses PyTorch operators that Treadle does not support"
    raise ModelError(heading, *lines, remedy)


def label(node: fx.Node) -> str:
    """The node's name, after that of the module which it came from."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    path = re.sub(r"^L\['\w+'\]\.?", "", paths[-1]) if paths else ""
    return printable(f"{path}/{node.name}" if path else node.name)
