"""A small builder of ONNX models with seeded weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from treadle.frozen import frozen
from treadle.ir.dtypes import Array


@frozen
class Network:
    """A model whose weights are kept beside it, so that compiling it never serializes them."""

    #: Its initializers have names, types and shapes, but no data.
    skeleton: ModelProto
    arrays: dict[str, Array]

    def read_tensor(self, tensor: TensorProto) -> Array:
        return self.arrays[tensor.name]

    def to_proto(self) -> ModelProto:
        proto = ModelProto()
        proto.CopyFrom(self.skeleton)
        for tensor in proto.graph.initializer:
            tensor.raw_data = self.read_tensor(tensor).tobytes()
        return proto


class Builder:
    """Collects the nodes of one graph. A value is its name."""

    def __init__(self, name: str, opset: int) -> None:
        self._name = name
        self._opset = opset
        self._bits = np.random.SFC64(list(name.encode()))
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._nodes: list[NodeProto] = []
        self._arrays: dict[str, Array] = {}
        self._counts: Counter[str] = Counter()

    def input(self, name: str, element_type: int, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def output(self, value: str, name: str, shape: Sequence[int | str]) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name], name=name))
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(operator.lower())
        self._nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def constant(self, array: Array, kind: str = "constant") -> str:
        name = self._fresh(kind)
        self._arrays[name] = array
        return name

    def scalar(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def random(self, *shape: int, deviation: float, mean: float = 0.0) -> Array:
        """Uniform values from raw bits: far quicker than normal ones, and the same in any NumPy."""
        size = math.prod(shape)
        integers = self._bits.random_raw(-(-size // 4)).view(np.int16)[:size].reshape(shape)
        values: Array = integers * np.float32(deviation * math.sqrt(3) / 2**15)
        return values + np.float32(mean) if mean else values

    def weight(self, *shape: int, deviation: float, mean: float = 0.0) -> str:
        return self.constant(self.random(*shape, deviation=deviation, mean=mean), "weight")

    def finish(self) -> Network:
        initializers = [
            TensorProto(
                name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype)
            )
            for name, array in self._arrays.items()
        ]
        graph = helper.make_graph(
            self._nodes, self._name, self._inputs, self._outputs, initializers
        )
        opsets = [helper.make_opsetid("", self._opset)]
        # The oldest that will do, since engines refuse a newer one than they know. Before
        # version 4, every initializer had to be an input too.
        ir_version = max(4, helper.find_min_ir_version_for(opsets))
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=ir_version, producer_name="treadle"
        )
        return Network(model, self._arrays)

    def _fresh(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}_{self._counts[kind]}"
