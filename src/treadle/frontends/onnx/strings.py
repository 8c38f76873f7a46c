"""Tensors of strings, as codes. A model can move and compare them, and make no new ones."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.names import printable
from treadle.frontends.onnx.arguments import OTHER_FILES
from treadle.frontends.onnx.items import Item, Strings, as_tensor
from treadle.frontends.onnx.registry import MOVERS, Operator
from treadle.frontends.onnx.standard import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
)
from treadle.graph import ops
from treadle.ir.index import product

#: What operators give by default. These have the first codes in every model.
_DEFAULTS = ("", "_Unused", "0.f")

#: The operators that work on codes as they would on strings, and which inputs those are.
_OPERANDS = {
    **dict.fromkeys(
        (*MOVERS, "Compress", "GatherElements", "GatherND", "Identity", "Shape", "Size", "Split"),
        slice(1),
    ),
    "Concat": slice(None),
    "Equal": slice(None),
    "Where": slice(1, None),
}
_GIVE_NO_STRINGS = frozenset({"Equal", "Shape", "Size"})


class Vocabulary:
    """Every string that a model has as data."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model

    @property
    def strings(self) -> tuple[str, ...]:
        return tuple(each.decode(errors="surrogateescape") for each in self._codes)

    def of_tensor(self, tensor: TensorProto) -> Strings:
        if len(tensor.string_data) != product(ops.checked_shape(tensor.dims)):
            raise ModelError(
                f"the strings of tensor '{printable(tensor.name)}' do not fit its shape "
                f"{list(tensor.dims)}"
            )
        return self._constant(tensor.string_data, tensor.dims)

    def of_attribute(self, attribute: AttributeProto) -> Strings:
        is_one = attribute.type == AttributeProto.STRING
        return self._constant(_in_attribute(attribute), () if is_one else [len(attribute.strings)])

    def _constant(self, texts: Iterable[bytes], shape: Sequence[int]) -> Strings:
        codes = np.array([self._codes[each] for each in texts], np.int64)
        return Strings(ops.constant(codes.reshape(tuple(shape))))

    @functools.cached_property
    def _codes(self) -> dict[bytes, int]:
        """Found beforehand, so that every variant of the model has the same."""
        found = [*map(str.encode, _DEFAULTS), *_in_graph(self._model.graph)]
        for function in self._model.functions:
            found += _in_nodes([*function.node, NodeProto(attribute=function.attribute_proto)])
        return {text: code for code, text in enumerate(dict.fromkeys(found))}


def is_data(attribute: AttributeProto) -> bool:
    """As opposed to the name of a mode. The standard has "string" in the name of each."""
    is_text = attribute.type in (AttributeProto.STRING, AttributeProto.STRINGS)
    return is_text and "string" in printable(attribute.name)


def default(text: str) -> Strings:
    return Strings(ops.scalar(_DEFAULTS.index(text)))


def through(
    kind: str, meaning: Operator, inputs: Sequence[Item | None], keywords: dict[str, Any]
) -> list[Item | None]:
    """Builds an operator that knows nothing of strings, for inputs that have some."""
    if kind == "Cast" and keywords["to"] == TensorProto.STRING:
        return list(inputs)
    if kind not in _OPERANDS:
        raise ModelError(f"it has an input of strings, which {kind} cannot take here", OTHER_FILES)
    positions = range(len(inputs))[_OPERANDS[kind]]
    if any(isinstance(x, Strings) != (n in positions) for n, x in enumerate(inputs)):
        raise ModelError("its inputs mix strings and numbers")
    plain = [x.codes if isinstance(x, Strings) else x and as_tensor(x, "an input") for x in inputs]
    results = meaning.build(plain, keywords)
    if kind in _GIVE_NO_STRINGS:
        return results
    return [x and Strings(as_tensor(x, "its result")) for x in results]


def _in_attribute(attribute: AttributeProto) -> Iterable[bytes]:
    return [attribute.s] if attribute.type == AttributeProto.STRING else attribute.strings


def _in_graph(graph: GraphProto) -> Iterator[bytes]:
    for tensor in graph.initializer:
        yield from tensor.string_data
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[NodeProto]) -> Iterator[bytes]:
    for node in nodes:
        # The attribute of a call may become data under another name.
        is_call = node.domain not in ("", "ai.onnx", "ai.onnx.ml")
        for attribute in node.attribute:
            if is_data(attribute) or is_call or not node.op_type:
                yield from _in_attribute(attribute)
            yield from attribute.t.string_data
            if attribute.type == AttributeProto.GRAPH:
                yield from _in_graph(attribute.g)
