"""Translates a functional FX graph of ATen operators to the tensor graph, one node at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from treadle.errors import ModelError
from treadle.frontends.names import printable
from treadle.frontends.torch import strided
from treadle.frontends.torch.operators.complex import view_as_complex, view_as_real
from treadle.frontends.torch.registry import Result, find_operator, require_all
from treadle.frontends.torch.sizes import Sizes, expression_of
from treadle.frontends.torch.support import (
    ASSERT,
    ASSERT_TENSOR,
    CHECK_INFO,
    COND,
    ITEM,
    NUMBERS,
    WHILE,
    RefusedError,
    holds_complex,
    is_on_complex,
    is_random,
    label,
    needed_nodes,
    refuse_unsupported,
)
from treadle.frontends.torch.tensors import element_type
from treadle.graph import ops
from treadle.graph.builder import building, sourced
from treadle.graph.formulas import random
from treadle.graph.formulas.fourier import Complex
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import Array, DType

#: These say how a result is stored, or what `Result` says already.
_STORAGE_KEYWORDS = "device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"
#: No node has such a name.
SEED = "random seed"


def import_graph(
    graph: fx.Graph,
    inputs: Mapping[fx.Node, str],
    constants: Mapping[fx.Node, Array],
    outputs: Mapping[str, fx.Node],
    assumptions: Sequence[Any],
    orders: Mapping[fx.Node, Sequence[int]],
    is_seeded: bool = False,
) -> Model:
    """An input that is an integer becomes an i64 scalar. `assumptions` are SymPy relations.

    The model takes or gives a tensor transposed if it has an order of axes in `orders`. If it
    `is_seeded`, its last input is the i64 scalar `SEED`, from which all its random numbers follow.
    A complex input or output has its parts along a further axis.
    """
    nodes = needed_nodes(graph, outputs.values())
    refuse_unsupported(nodes)
    importer = _Importer(orders, constants)
    with building() as builder:
        declared = [importer.declare(node, name) for node, name in inputs.items()]
        if is_seeded:
            importer.seed = Value(DType.i64, ())
            declared.append(importer.seed)
        for claim in assumptions:
            importer.sizes.require(claim)
        importer.translate(nodes)
        built = builder.finish(declared, [*map(importer.give, outputs.values())])
    return Model(built, (*inputs.values(), *[SEED] * is_seeded), tuple(outputs))


class _Importer:
    def __init__(
        self, orders: Mapping[fx.Node, Sequence[int]], constants: Mapping[fx.Node, Array]
    ) -> None:
        self.sizes, self._orders, self._constants = Sizes(), orders, constants
        self.values: dict[fx.Node, Any] = {}
        self.seed: Value | None = None
        self._streams = itertools.count()

    def declare(self, node: fx.Node, name: str) -> Value:
        example = node.meta["val"]
        if isinstance(example, torch.SymInt):
            self.sizes.offer(example, scalar := Value(DType.i64, ()))
            return scalar
        order = self._orders.get(node, range(example.ndim))
        try:
            shape = self.sizes.declare([example.shape[axis] for axis in order])
            value = Value(element_type(example.dtype), shape + (2,) * example.is_complex())
        except ModelError as error:
            raise ModelError(f"input '{printable(name)}': {error}") from None
        self.values[node] = _transposed(_held(node, value), [*map(order.index, range(len(order)))])
        return value

    def give(self, node: fx.Node) -> Value:
        value = self.values[node] if holds_complex(node) else self._as_tensor(node)
        value = _transposed(value, self._orders[node]) if node in self._orders else value
        return view_as_real(None, value) if isinstance(value, Complex) else value

    def translate(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            try:
                with sourced(label(node)):
                    if node in self._constants:
                        self.values[node] = _held(node, ops.constant(self._constants[node]))
                    elif node.op == "call_function":
                        self._call(node)
            except ModelError as error:
                target = (node.args[0] if node.target is operator.getitem else node).target
                message = f"node '{label(node)}' ({target}): {error}"
                reason = f"{target} ({str(error).splitlines()[0]})"
                raise RefusedError(message, nodes=[node], reasons=[reason]) from None

    def _call(self, node: fx.Node) -> None:
        if str(node.target) == ASSERT:
            claim = node.args[0].meta["val"] if isinstance(node.args[0], fx.Node) else True
            if isinstance(claim, torch.SymBool):
                self.sizes.require(expression_of(claim))
        elif str(node.target) in ASSERT_TENSOR:
            message = printable(str(node.args[1])) if node.args[1:] else "an assertion failed"
            require_all(self.values[node.args[0]], message)
        elif str(node.target) == CHECK_INFO:
            message = f"{printable(node.args[1])}: a matrix is singular, or not positive definite"
            require_all(ops.equal(self.values[node.args[0]], 0), message)
        elif str(node.target) == ITEM:
            self.sizes.read(node.meta["val"], ops.reshape(self.values[node.args[0]], ()))
        elif str(node.target) in (COND, WHILE):
            build = self._cond if str(node.target) == COND else self._while
            self.values[node] = build(*node.args)
        elif node.target is operator.getitem:
            results, position = self.values[node.args[0]], node.args[1]
            if position >= len(results) or results[position] is None:
                raise ModelError(f"its result {position} is not supported")
            self.values[node] = self._as_inferred(results[position], node)
        elif strided.is_strided(node):
            self.values[node] = strided.translate(node, self.values, self.sizes)
        elif function := find_operator(node.target, is_complex=is_on_complex(node)):
            keywords = {k: v for k, v in node.kwargs.items() if k not in _STORAGE_KEYWORDS}
            arguments, keywords = fx.map_arg((node.args, keywords), self._operand)
            result = self._result(node)
            if self.seed and is_random(node):
                result = replace(result, seed=random.split(self.seed, next(self._streams)))
            built = function(result, *arguments, **keywords)
            self.values[node] = (
                self._as_inferred(built, node) if isinstance(built, Value | Complex) else built
            )

    def _cond(
        self, condition: fx.Node, then: fx.Node, otherwise: fx.Node, operands: Sequence[Any]
    ) -> Sequence[Value]:
        values = [self.values.get(each) for each in operands]
        return ops.branch(
            ops.cast(self._as_tensor(condition), DType.bool_),
            lambda: self._inline(then, values),
            lambda: self._inline(otherwise, values),
        )

    def _while(
        self, test: fx.Node, body: fx.Node, carried: Sequence[Any], others: Sequence[Any]
    ) -> Sequence[Value]:
        if not all(each in self.values for each in carried):
            raise ModelError("only tensors can be carried from step to step")
        fixed = [self.values.get(each) for each in others]

        def tested(state: Sequence[Value]) -> list[Value]:
            return [ops.condition_of(self._inline(test, [*state, *fixed])[0]), *state]

        seed, self.seed = self.seed, None  # every step would draw the same numbers
        first = tested([self.values[each] for each in carried])
        last = ops.loop(first, lambda state: tested(self._inline(body, [*state[1:], *fixed])))
        self.seed = seed
        return last[1:]

    def _inline(self, attribute: fx.Node, operands: Sequence[Value | None]) -> list[Value]:
        """The results of a subgraph. An operand that is a number is known by its expression."""
        graph = attribute.graph.owning_module.get_submodule(attribute.target).graph
        results = tree_leaves(graph.output_node().args[0])
        if not all(isinstance(each, fx.Node) for each in results):
            raise ModelError("its functions must return only tensors")
        refuse_unsupported(nodes := needed_nodes(graph, results))
        self.values.update(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        with self.sizes.scope():
            self.translate(nodes)
            return list(map(self._as_tensor, results))

    def _as_tensor(self, node: fx.Node) -> Value:
        operand, example = self._operand(node), node.meta.get("val")
        if isinstance(operand, Value):
            return operand
        kind = {bool: DType.bool_, float: DType.f64}.get(type(example), DType.i64)
        return ops.scalar(operand, kind)

    def _operand(self, node: fx.Node) -> Any:
        """A number's expression says all of it, so the nodes that compute it are not read."""
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt):
            return self.sizes.index(expression_of(example))
        if isinstance(example, torch.SymBool):
            return self.sizes.truth(expression_of(example))
        if isinstance(example, torch.SymFloat):
            return self.sizes.real(expression_of(example))
        return example if isinstance(example, NUMBERS) else self.values[node]

    def _result(self, node: fx.Node) -> Result:
        example, wants_more = node.meta["val"], False
        if isinstance(example, list | tuple):
            example = example[0]
            wants_more = any(reader.args[1] and reader.users for reader in node.users)
        is_known = "unbacked_bindings" not in node.meta or self.sizes.knows(example.shape)
        shape = ops.checked_shape(self.sizes.shape(example.shape)) if is_known else ()
        return Result(element_type(example.dtype), shape, wants_more, None, example.is_complex())

    def _as_inferred(self, value: Value | Complex, node: fx.Node) -> Any:
        """Sizes keep PyTorch's spelling, so that those which it knows to be equal look equal."""
        if isinstance(value, Complex):
            return value.map(lambda part: self._as_inferred(part, node))
        if not isinstance(example := node.meta["val"], torch.Tensor):
            raise ModelError("only results that are tensors are supported")
        self.sizes.learn(example.shape, value.shape)
        if "unbacked_bindings" in node.meta:
            self.sizes.disregard(example.storage_offset())
        result = self._result(node)
        return ops.with_shape(ops.cast(value, result.dtype), result.shape, "its result")


def _held(node: fx.Node, stored: Value) -> Value | Complex:
    return view_as_complex(None, stored) if holds_complex(node) else stored


def _transposed(x: Value | Complex, order: Sequence[int]) -> Value | Complex:
    if isinstance(x, Complex):
        return x.map(lambda part: ops.transpose(part, order))
    return ops.transpose(x, order)
