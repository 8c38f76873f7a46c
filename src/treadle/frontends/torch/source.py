"""FX graphs, exported programs and `nn.Module`s as sources of a model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from treadle.errors import InputError, ModelError
from treadle.frontends.binding import UNBOUND, Binding
from treadle.frontends.fingerprint import Contents, hash_contents
from treadle.frontends.torch.decomposed import decompositions
from treadle.frontends.torch.importer import import_graph
from treadle.frontends.torch.strided import addresses_an_input
from treadle.frontends.torch.support import holds_complex, label, nodes_of
from treadle.frontends.torch.tensors import memory_order, to_array, unsupported_kind
from treadle.frozen import frozen

if TYPE_CHECKING:
    from treadle.graph.nodes import Model
    from treadle.ir.dtypes import Array


@frozen
class GraphSource:
    """A functional graph of ATen operators, whose nodes have example values."""

    name: str
    module: fx.GraphModule
    inputs: Mapping[fx.Node, str]
    #: The placeholders that are compiled in.
    weights: Mapping[fx.Node, torch.Tensor]
    outputs: Mapping[str, fx.Node]
    assumptions: Sequence[Any] = ()
    #: Whether the axes of inputs and outputs are in the order of their examples' strides.
    in_memory_order: bool = False
    #: Whether the model takes a seed, without which random numbers are refused.
    is_seeded: bool = False

    def fingerprint(self) -> str:
        nodes = [
            (node.format_node(), label(node), _type_of(node)) for node in nodes_of(self.module)
        ]
        constants = self._constants()
        layouts = [(node, array.shape, array.dtype) for node, array in constants.items()]
        ends = self.inputs, self.outputs, self.in_memory_order, self.is_seeded
        text = repr((nodes, layouts, ends, self.assumptions))
        data = [np.ravel(array).view(np.uint8).data for array in constants.values()]
        return hash_contents([*map(Contents, (memoryview(text.encode()), *data))])

    def initialized_inputs(self) -> frozenset[str]:
        return frozenset()

    def to_onnx(self) -> NoReturn:
        raise ModelError(f"{self.name} is not an ONNX model", "Export it as one first.")

    def load(
        self, input_shapes: Mapping[str, Sequence[int]] | None = None, binding: Binding = UNBOUND
    ) -> Model:
        if input_shapes:
            raise InputError(
                "input_shapes is for ONNX models. Give example_inputs of those shapes instead."
            )
        ends = self.inputs, self._constants(), self.outputs
        return import_graph(
            self.module.graph, *ends, self.assumptions, self._orders(), self.is_seeded
        )

    def _orders(self) -> dict[fx.Node, tuple[int, ...]]:
        ends = (*self.inputs, *self.outputs.values()) if self.in_memory_order else ()
        examples = {node: node.meta["val"] for node in ends}
        return {n: memory_order(x) for n, x in examples.items() if isinstance(x, torch.Tensor)}

    def _constants(self) -> dict[fx.Node, Array]:
        tensors = dict(self.weights)
        for node in nodes_of(self.module):
            if node.op == "get_attr":
                path = node.target.split(".")
                tensors[node] = functools.reduce(getattr, path, node.graph.owning_module)
        return {
            node: to_array(x)
            for node, x in tensors.items()
            if isinstance(x, torch.Tensor) and not unsupported_kind(x)
        }


def _type_of(node: fx.Node) -> object:
    def describe(example: Any) -> object:
        if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
            return example
        return example.dtype, example.shape, example.stride(), example.storage_offset()

    return pytree.tree_map(describe, node.meta.get("val"))


def open_module(model: Any, example_inputs: Any) -> GraphSource:
    """`model` is an `nn.Module`, or an `ExportedProgram`, which has its examples already."""
    name = type(model).__name__
    if isinstance(model, torch.nn.Module) == (example_inputs is None):
        raise InputError(
            f"cannot compile the {name}: example_inputs must be given for an nn.Module, and only "
            "then",
            "Give a tuple or a dict of its arguments, as in example_inputs=(x,).",
        )
    try:
        with torch.no_grad():
            if isinstance(model, torch.nn.Module):
                model = torch.export.export(model, *_arguments(example_inputs))
            program = model.run_decompositions(dict(decompositions()))
    except Exception as error:  # tracing runs the user's own code
        raise ModelError(
            f"PyTorch cannot export the {name}: {type(error).__name__}: {error}",
            'Check example_inputs, or use torch.compile(model, backend="treadle").',
        ) from error
    return _source_of(program, name)


def _arguments(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # Each is a tensor of its own, or the export would take two inputs for one.
    examples = pytree.tree_map_only(np.ndarray, torch.tensor, examples)
    if isinstance(examples, Mapping):
        return (), pytree.tree_map_only(torch.Tensor, torch.clone, dict(examples))
    listed = tuple(examples) if isinstance(examples, list | tuple) else (examples,)
    return pytree.tree_map_only(torch.Tensor, torch.clone, listed), {}


def _source_of(program: Any, name: str) -> GraphSource:
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    inputs, weights = {}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.target in stored:
            weights[node] = stored[spec.target]
        elif isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt):
            inputs[node] = node.name
    for spec in signature.output_specs:
        if spec.kind.name != "USER_OUTPUT":
            raise ModelError(
                f"cannot compile the {name}: it changes {spec.target!r} in place",
                'Call model.eval() first, or use torch.compile(model, backend="treadle").',
            )
    if any(map(addresses_an_input, program.graph.nodes)):
        raise ModelError(
            f"cannot compile the {name}: its as_strided depends on how an input lies in memory",
            'Use torch.compile(model, backend="treadle").',
        )
    results = program.graph.output_node().args[0]
    outputs = {
        key: node
        for key, node in zip(_output_names(program.call_spec.out_spec), results, strict=True)
        if node is not None
    }
    for key, node in outputs.items():
        if not isinstance(node, fx.Node) or not isinstance(node.meta["val"], torch.Tensor):
            raise ModelError(
                f"cannot compile the {name}: its result {key!r} is not a tensor",
                "Return only tensors.",
            )
    for node, key in (*inputs.items(), *((node, key) for key, node in outputs.items())):
        if holds_complex(node):
            raise ModelError(
                f"cannot compile the {name}: {key!r} is complex, but a module's arrays are real",
                "Convert it inside the model, with torch.view_as_complex or torch.view_as_real.",
            )
    return GraphSource(name, program.graph_module, inputs, weights, outputs, _ranges(program))


def _output_names(structure: Any) -> list[str]:
    """A dict's own keys, and otherwise numbers."""
    positions = list(range(structure.num_leaves))
    results = pytree.tree_unflatten(positions, structure)
    if isinstance(results, Mapping) and list(results.values()) == positions:
        return list(map(str, results))
    return [f"output_{position}" for position in positions]


def _ranges(program: Any) -> list[Any]:
    """Tracing takes every size to be at least 2, but PyTorch lets 0 and 1 through as well."""
    claims = []
    for size, bounds in program.range_constraints.items():
        claims += [size >= bounds.lower] if bounds.lower > 2 else []
        claims += [size <= bounds.upper] if bounds.upper.is_Integer else []
    return claims
