"""Cuts an ONNX model down to some of its nodes. What the others made becomes an input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from treadle.errors import Error
from treadle.frontends.onnx.importer import import_model
from treadle.frontends.onnx.order import names_read
from treadle.graph import nodes as g
from treadle.graph.evaluator import evaluate
from treadle.ir.dtypes import Array
from treadle.ir.interface import STRING, Interface
from treadle.runtime.conversion import Converter, Strangers


class Pieces:
    """Of a model whose tensors hold their own data."""

    def __init__(
        self, model: ModelProto, shapes: Mapping[str, Sequence[int]], inputs: Mapping[str, Array]
    ) -> None:
        self._model, graph = model, model.graph
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        #: The type of each tensor at which the model can be cut, and what it held in a run.
        self._types = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}
        self._arrays = dict(inputs)
        self._infer_types()
        # If the fault is in the import, only the nodes before it can be run.
        count = len(graph.node)
        while count and not self._run_first(count, shapes):
            count //= 2

    def model_of(self, kept: Sequence[int]) -> ModelProto | None:
        """The nodes at these positions. None if they read a tensor whose type is not known."""
        nodes = [self._model.graph.node[position] for position in kept]
        made = [name for node in nodes for name in node.output if name]
        read = dict.fromkeys(name for node in nodes for name in names_read(node))
        needed = [name for name in read if name not in made]
        inputs = [name for name in needed if name not in self._initializers]
        if not nodes or not all(name in self._types for name in inputs):
            return None
        results = {each.name for each in self._model.graph.output}
        outputs = [name for name in made if name in results or name not in read]
        return self._assemble(nodes, needed, outputs)

    def inputs_of(self, model: ModelProto) -> dict[str, Array]:
        """Those that are known."""
        return {x.name: self._arrays[x.name] for x in model.graph.input if x.name in self._arrays}

    def _assemble(
        self, nodes: Sequence[NodeProto], needed: Sequence[str], outputs: Sequence[str]
    ) -> ModelProto:
        graph = helper.make_graph(
            nodes,
            "reduced",
            [self._types[name] for name in needed if name not in self._initializers],
            [self._types.get(name, ValueInfoProto(name=name)) for name in outputs],
            [self._initializers[name] for name in needed if name in self._initializers],
        )
        return helper.make_model(
            graph,
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
            # Before version 4, an initializer had to be an input too.
            ir_version=max(self._model.ir_version, 4),
        )

    def _infer_types(self) -> None:
        with suppress(onnx.shape_inference.InferenceError, ValueError):
            inferred = onnx.shape_inference.infer_shapes(self._model, data_prop=True)
            known = (x for x in inferred.graph.value_info if x.type.tensor_type.HasField("shape"))
            self._types |= {each.name: each for each in known}

    def _run_first(self, count: int, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Learns the tensors of the first nodes from Treadle's own import, if that works."""
        graph = self._model.graph
        nodes = graph.node[:count]
        # ONNX's own inference tells the tensors from the sequences and optionals.
        names = [name for node in nodes for name in node.output if name]
        if any(word in node.op_type for node in nodes for word in ("Sequence", "Optional")):
            names = [name for name in names if name in self._types]
        needed = list(dict.fromkeys([*(each.name for each in graph.input), *self._initializers]))
        try:
            model = import_model(self._assemble(nodes, needed, names), input_shapes=shapes)
        except Error:
            return False
        values = dict(zip(model.input_names, model.graph.inputs, strict=True))
        values |= zip(model.output_names, model.graph.outputs, strict=True)
        interface = model.interface or Interface((), ())
        converter, strangers = Converter(interface), Strangers()
        with suppress(Error, KeyError):
            given = converter.with_codes({x: self._arrays[x] for x in model.input_names}, strangers)
            results = evaluate(model, {x: given[x] for x in model.input_names})
            self._arrays |= converter.with_strings(results, strangers)
        strings = {x.name for x in (*interface.inputs, *interface.outputs) if x.element == STRING}
        for name, value in values.items():
            self._learn(name, value, name in strings)
        return True

    def _learn(self, name: str, value: g.Value, is_string: bool) -> None:
        kind: TensorProto.DataType = helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        kind = TensorProto.STRING if is_string else kind
        self._types[name] = helper.make_tensor_value_info(name, kind, shape)
        # A constant stays one: its reader may need that, and its kernel depends on it.
        op = value.node.op if value.node and not is_string else None
        if isinstance(op, g.Constant):
            self._initializers[name] = numpy_helper.from_array(op.array, name)
        elif isinstance(op, g.Sizes) and name in self._arrays:
            self._initializers[name] = numpy_helper.from_array(self._arrays[name], name)
