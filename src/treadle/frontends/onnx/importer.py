"""Translates an ONNX model to the tensor graph, one node at a time."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from treadle.errors import ModelError
from treadle.frontends.binding import UNBOUND, Binding
from treadle.frontends.names import printable
from treadle.frontends.onnx import dependence, draws, functions, lone, small, strings
from treadle.frontends.onnx.arguments import element_type, unsupported
from treadle.frontends.onnx.boundary import Boundary
from treadle.frontends.onnx.codes import Codes
from treadle.frontends.onnx.definitions import (
    Definition,
    Definitions,
    Opsets,
    domain_of,
    label,
    opsets_of,
)
from treadle.frontends.onnx.items import Item, Lone, Maybe, Small, Strings, as_tensor
from treadle.frontends.onnx.narrow import NARROW_TYPES, packed_bytes
from treadle.frontends.onnx.order import in_order
from treadle.frontends.onnx.registry import MOVERS, Operator
from treadle.frontends.onnx.signature import declare_inputs, given_inputs
from treadle.frontends.onnx.standard import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    attribute_value,
    to_array,
)
from treadle.frontends.onnx.state import Caches
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.builder import building, sourced
from treadle.graph.nodes import Model, Value
from treadle.ir.abi import RANDOM_INPUT
from treadle.ir.dtypes import Array

Scope: TypeAlias = "ChainMap[str, Item]"

#: Before opset 6 this told a runtime which inputs it could overwrite. It changes no result.
_IN_PLACE_HINT = "consumed_inputs"


def read_embedded_tensor(tensor: TensorProto) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ModelError(
            f"the data of tensor '{printable(tensor.name)}' are in another file",
            "Give the model's path instead, or load it with its external data.",
        )
    try:
        is_narrow = tensor.data_type in NARROW_TYPES
        return packed_bytes(tensor) if is_narrow else to_array(tensor)
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(
            f"the data of tensor '{printable(tensor.name)}' do not fit its element type and its "
            f"shape {list(tensor.dims)}"
        ) from error


def import_model(
    proto: ModelProto,
    read_tensor: Callable[[TensorProto], Array] = read_embedded_tensor,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    binding: Binding = UNBOUND,
) -> Model:
    """The model as a graph. `read_tensor` gives the data of each of its tensors."""
    model = _import(proto, read_tensor, input_shapes, binding, None)
    if not binding.keeps_state:
        return model
    caches = Caches(model)
    return caches.kept(_import(proto, read_tensor, input_shapes, binding, caches))


def _import(
    proto: ModelProto,
    read_tensor: Callable[[TensorProto], Array],
    input_shapes: Mapping[str, Sequence[int]] | None,
    binding: Binding,
    caches: Caches | None,
) -> Model:
    if not proto.graph.output:
        raise ModelError("the model has no outputs")
    vocabulary, declared = strings.Vocabulary(proto), given_inputs(proto.graph, binding)
    importer = _Importer(Definitions(proto), opsets_of(proto.opset_import), read_tensor, vocabulary)
    boundary = Boundary(proto.graph, declared, input_shapes or {}, binding.forms, vocabulary)
    with boundary.explaining(), building() as builder, draws.drawing() as randomness:
        inputs = declare_inputs(boundary.declarations(), boundary.shapes, binding)
        bound = {name: ops.constant(array) for name, array in binding.values.items()}
        try:
            filled = caches.declare(inputs) if caches else {}
            seen = boundary.items({**inputs, **bound, **filled})
            items = importer.main(proto.graph, ChainMap(seen), inputs, bound, binding.until)
            by_name = boundary.results(items)
        except ops.SizeError as error:
            if not input_shapes:
                raise
            given = ", ".join(f"{name!r} is {list(sizes)}" for name, sizes in input_shapes.items())
            raise ModelError(
                str(error),
                f"Here, input {given}. Give the inputs sizes that the model was made for.",
            ) from None
        for name in (*inputs, *by_name):
            if not isinstance(name, str):
                raise ModelError(f"the name '{printable(name)}' is not UTF-8 text")
        if caches:
            caches.fitted(inputs, by_name)
        if randomness.draws:
            inputs[RANDOM_INPUT] = randomness.run
        graph = builder.finish(list(inputs.values()), list(by_name.values()))
    operators = Counter(printable(node.op_type) for node in proto.graph.node).most_common()
    return Model(graph, tuple(inputs), tuple(by_name), tuple(operators), (), boundary.interface)


@frozen
class _Importer:
    definitions: Definitions
    opsets: Opsets
    read_tensor: Callable[[TensorProto], Array]
    vocabulary: strings.Vocabulary
    #: Inside a body from the standard, whose nodes are not the model's own.
    is_standard_body: bool = False

    def main(
        self,
        graph: GraphProto,
        scope: Scope,
        inputs: Mapping[str, Value],
        bound: Mapping[str, Value],
        until: str | None,
    ) -> dict[str, Item]:
        """The outputs of the model's own graph, or else the tensor `until`."""
        self._initialize(graph, scope)
        for node in in_order(graph.node, scope):
            try:
                self._nodes([node], scope)
                for name in node.output if node.op_type == "If" else ():
                    # Here a call can tell the condition, and so the rank.
                    if isinstance(item := scope.get(name), Lone):
                        raise item.refusal(f"the output '{printable(name)}' of an If")
            except ops.NotConstantError as error:
                operands = {n: x for n in node.input if isinstance(x := scope.get(n), Value)}
                raise dependence.explain(error, inputs, bound, operands) from None
            if until and until in scope:
                return {until: scope[until]}
            scope.update({name: bound[name] for name in node.output if name in bound})
        return {info.name: _output(info.name, scope) for info in graph.output}

    def _initialize(self, graph: GraphProto, scope: Scope) -> None:
        if graph.sparse_initializer:
            raise unsupported("a sparse initializer")
        for tensor in graph.initializer:
            with sourced(printable(tensor.name)):
                scope.maps[0].setdefault(tensor.name, self._tensor(tensor))

    def _nodes(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            if self.is_standard_body:
                self._node(node, scope)
                continue
            try:
                with sourced(label(node)):
                    self._node(node, scope)
            except ModelError as error:
                error.args = (f"node '{label(node)}' ({printable(node.op_type)}): {error}",)
                raise

    def _tensor(self, tensor: TensorProto) -> Value | Codes | Small | Strings:
        if tensor.data_type == TensorProto.STRING:
            return self.vocabulary.of_tensor(tensor)
        name, narrow = printable(tensor.name), NARROW_TYPES.get(tensor.data_type)
        try:
            dtype = None if tensor.data_type in small.TYPES else element_type(tensor.data_type)
            ops.checked_shape(tensor.dims)
        except ModelError as error:
            raise ModelError(f"tensor '{name}': {error}") from None
        if narrow:
            codes = Codes.of_stream(name, tuple(tensor.dims), *narrow, self.read_tensor(tensor))
            is_float = tensor.data_type in small.FLOATS
            return Small(small.bits_of(codes), tensor.data_type) if is_float else codes
        if dtype is None:
            return Small(ops.constant(self.read_tensor(tensor).view("u1")), tensor.data_type)
        return ops.constant(self.read_tensor(tensor), dtype)

    def _node(self, node: NodeProto, scope: Scope) -> None:
        inputs = [_look_up(name, scope, "its input") if name else None for name in node.input]
        match self.definitions.find(node, self.opsets):
            case str(description):
                raise unsupported(f"it needs the operator {description}, which")
            case Definition() as definition:
                built = self._operator(node, definition, lone.operands(node.op_type, inputs), scope)
                results = [lone.result(node.op_type, inputs, each) for each in built]
            case function:
                results = self._call(node, function, inputs)
        for position, name in enumerate(node.output):
            if not name:
                continue
            result = results[position] if position < len(results) else None
            if result is None:
                raise unsupported(f"its output {position}, '{printable(name)}',")
            if name in scope.maps[0]:
                raise ModelError(f"its output '{printable(name)}' is defined twice")
            scope[name] = result

    def _call(
        self, node: NodeProto, function: FunctionProto, inputs: Sequence[Item | None]
    ) -> list[Item | None]:
        passed = zip(function.input, inputs, strict=False)
        scope: Scope = ChainMap({name: item for name, item in passed if item})
        inner = replace(self, opsets={**self.opsets, **opsets_of(function.opset_import)})
        inner._nodes(in_order(functions.instantiate(function, node), scope), scope)
        return [scope.get(name) for name in function.output]

    def _operator(
        self, node: NodeProto, definition: Definition, inputs: list[Item | None], scope: Scope
    ) -> list[Item | None]:
        inputs, meaning = _checked_inputs(inputs, definition), definition.meaning
        opset = self.opsets[domain_of(node)]
        attributes = _checked_attributes(node, definition, opset)
        if not isinstance(meaning, Operator):
            body = functions.standard_body(meaning, opset, node, _as_tensors(inputs, node))
            return replace(self, is_standard_body=True)._call(node, body, inputs)
        if unknown := attributes.keys() - meaning.keywords - {_IN_PLACE_HINT}:
            raise unsupported(f"its attribute '{min(unknown)}'")
        keywords = {
            name: self._attribute(attribute, scope, node.op_type == "Constant", meaning.strings)
            for name, attribute in attributes.items()
            if name != _IN_PLACE_HINT
        }
        if "outputs" in meaning.keywords:
            keywords["outputs"] = len(node.output)
        if not meaning.strings and any(isinstance(x, Strings) for x in inputs):
            return strings.through(node.op_type, meaning, inputs, keywords)
        moved = (
            inputs[0] if node.op_type in MOVERS and isinstance(inputs[0], Codes | Small) else None
        )
        if moved:
            inputs = [small.bits_of(moved), *inputs[1:]]
        for position, (item, name) in enumerate(zip(inputs, node.input, strict=False)):
            if item and not meaning.takes(position, item):
                inputs[position] = _as_tensor(item, "its input", name)
        results = meaning.build(inputs, keywords)
        if moved:
            return [x and Small(as_tensor(x, "its result"), small.type_of(moved)) for x in results]
        return results

    def _attribute(
        self, attribute: AttributeProto, scope: Scope, is_constant: bool, has_strings: bool
    ) -> Any:
        if attribute.ref_attr_name:
            raise ModelError(f"its attribute '{attribute.name}' refers to that of a function")
        match attribute.type:
            case AttributeProto.TENSOR:
                tensor = self._tensor(attribute.t)
                is_kept = is_constant or (has_strings and isinstance(tensor, Strings))
                return tensor if is_kept else _as_tensor(tensor, "its value", attribute.name)
            case _ if has_strings and strings.is_data(attribute):
                return self.vocabulary.of_attribute(attribute)
            case AttributeProto.GRAPH:
                return functools.partial(self._subgraph, attribute.g, scope)
            case AttributeProto.STRING:
                return printable(attribute.s)
            case AttributeProto.STRINGS:
                return [*map(functools.cache(printable), attribute.strings)]
        return attribute_value(attribute)

    def _subgraph(self, graph: GraphProto, outer: Scope, inputs: Sequence[Item]) -> list[Item]:
        if len(graph.input) != len(inputs):
            raise ModelError(f"its subgraph has {len(graph.input)} inputs, not {len(inputs)}")
        names = (info.name for info in graph.input)
        scope = outer.new_child(dict(zip(names, inputs, strict=True)))
        self._initialize(graph, scope)
        self._nodes(in_order(graph.node, scope), scope)
        return [_look_up(info.name, scope, "the output") for info in graph.output]


def _checked_inputs(inputs: list[Item | None], definition: Definition) -> list[Item | None]:
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    # Loop counts its optional inputs even when they are left out.
    inputs = inputs + [None] * (definition.input_counts.start - len(inputs))
    if len(inputs) not in definition.input_counts:
        raise ModelError(f"it has {len(inputs)} inputs, which is too many")
    for position, value in enumerate(inputs):
        if value is None and position not in definition.optional_inputs:
            raise ModelError(f"its input {position} is required, but is missing")
    return inputs


def _checked_attributes(
    node: NodeProto, definition: Definition, opset: int
) -> dict[str, AttributeProto]:
    attributes = {}
    for attribute in node.attribute:
        name = attribute.name
        expected = definition.attribute_types.get(name)
        if expected is None:
            raise ModelError(f"it has no attribute '{printable(name)}' in opset {opset}")
        if attribute.type != expected or name in attributes:
            kind = AttributeProto.AttributeType.Name(expected)
            raise ModelError(f"its attribute '{name}' must be given once, with the type {kind}")
        attributes[name] = attribute
    if missing := definition.required - attributes.keys():
        raise ModelError(f"its attribute '{min(missing)}' is required, but is missing")
    return attributes


def _as_tensors(inputs: Sequence[Item | None], node: NodeProto) -> list[Value | None]:
    named = zip(inputs, node.input, strict=False)
    tensors = [_as_tensor(item, "its input", name) if item else None for item, name in named]
    return tensors + [None] * (len(inputs) - len(tensors))


def _as_tensor(item: Item, what: str, name: str) -> Value:
    return item if isinstance(item, Value) else as_tensor(item, f"{what} '{printable(name)}'")


def _output(name: str, scope: Scope) -> Item:
    item = _look_up(name, scope, "the output")
    is_tensor = isinstance(item, Lone) or (isinstance(item, Maybe) and item.absence)
    return _as_tensor(item, "the output", name) if is_tensor else item


def _look_up(name: str, scope: Scope, what: str) -> Item:
    try:
        return scope[name]
    except KeyError:
        raise ModelError(
            f"{what} '{printable(name)}' is not an input, an initializer or an earlier node's "
            "output, so the graph is incomplete or has a cycle"
        ) from None
