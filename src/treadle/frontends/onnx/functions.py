"""The bodies of functions: a model's own, and those by which the standard defines an operator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.names import printable
from treadle.frontends.onnx.definitions import all_nodes
from treadle.frontends.onnx.standard import (
    CODES,
    FunctionProto,
    NodeProto,
    OpSchema,
    TypeProto,
    tensor_type,
)
from treadle.graph.nodes import Value


def standard_body(
    schema: OpSchema, opset: int, node: NodeProto, inputs: Sequence[Value | None]
) -> FunctionProto:
    """The function that defines this node. Some depend on its attributes and its inputs' types."""
    import onnx.defs  # noqa: F401  (It gives a schema's attributes their `default_value`.)

    source: Any = schema
    if source.has_context_dependent_function:
        version = _newest(source.context_dependent_function_opset_versions, opset)
        types = [_type_of(x).SerializeToString() for x in inputs]
        types += [b""] * (len(node.input) - len(types))
        try:
            data = source.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except Exception as error:  # The bindings raise many kinds, which share no other base.
            raise ModelError(f"it is not valid: {printable(str(error))}") from None
    else:
        data = source.get_function_with_opset_version(
            _newest(source.function_opset_versions, opset)
        )
    function: FunctionProto = FunctionProto.FromString(data)
    if not function.node:
        raise ModelError("the standard does not define it for these attributes and input types")
    for name, attribute in source.attributes.items():
        function.attribute.append(name)
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
    return function


def _newest(versions: Iterable[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=opset)


def _type_of(x: Value | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return tensor_type(CODES[x.dtype], shape)


def instantiate(function: FunctionProto, call: NodeProto) -> Sequence[NodeProto]:
    """The function's nodes with the call's attributes, less the inputs that it leaves out."""
    for kind, given, declared in (
        ("inputs", call.input, function.input),
        ("outputs", call.output, function.output),
    ):
        if any(given[len(declared) :]):
            raise ModelError(f"it has {len(given)} {kind}, but its function has {len(declared)}")
    attributes = {each.name: each for each in function.attribute_proto}
    for attribute in call.attribute:
        if attribute.name not in attributes and attribute.name not in function.attribute:
            raise ModelError(f"its function has no attribute '{printable(attribute.name)}'")
        attributes[attribute.name] = attribute
    passed = {name for name, given in zip(function.input, call.input, strict=False) if given}
    absent = set(function.input) - passed
    body = FunctionProto(node=function.node)
    for node, _ in list(all_nodes(body.node)):
        for position, name in enumerate(node.input):
            if name in absent:
                node.input[position] = ""
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if (value := attributes.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
    return list(body.node)
