"""What a session is made from, an ONNX model or a compiled one, and what it says of that."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any

from treadle.artifact import Artifact
from treadle.artifact.files import saving
from treadle.driver.compiler import compile
from treadle.errors import InputError
from treadle.frontends.source import OnnxLike, open_onnx, serialize
from treadle.frozen import frozen
from treadle.integrations import providers
from treadle.integrations.foreign_options import adopt, initializers_of
from treadle.integrations.io_binding import type_name
from treadle.integrations.session_options import ExecutionMode, SessionOptions
from treadle.ir.abi import RANDOM_INPUT
from treadle.ir.dtypes import Array
from treadle.ir.interface import Port
from treadle.ir.program import TensorInfo
from treadle.module import Module, module_of
from treadle.runtime.conversion import described, numpy_dtype

if TYPE_CHECKING:
    from onnx import ModelProto, TensorShapeProto, TypeProto, ValueInfoProto


@frozen
class NodeArg:
    """An input or output, as the model declares it. An open dimension is its name, or None."""

    name: str
    #: As in "tensor(float)".
    type: str
    shape: list[int | str | None]


@frozen
class ModelMetadata:
    """What the model's file says of itself."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class OnnxModel:
    def __init__(self, model: OnnxLike, options: object) -> None:
        self._source = source = open_onnx(model)
        self.options = adopt(options, lambda: source.proto)
        self._dimensions = dict(self.options._dimensions)
        self._denotations = dict(self.options._denotations)
        if self.options._initializers:
            self._source = open_onnx(_replaced(source.to_onnx(), self.options._initializers))

    def module(self, gpus: Mapping[str, int | None], *, falls_back: bool) -> tuple[str, Module]:
        shapes, threads = self._fixed_shapes(), _threads(self.options)
        build = functools.partial(compile, self._source, input_shapes=shapes, threads=threads)
        return providers.compile_for_first(gpus, build, falls_back=falls_back)

    def inputs(self, *, initialized: bool = False) -> list[NodeArg]:
        optional, declared = self._initialized, self._proto.graph.input
        return [self._describe(x) for x in declared if (x.name in optional) == initialized]

    def outputs(self) -> list[NodeArg]:
        return [self._describe(each) for each in self._proto.graph.output]

    def metadata(self) -> ModelMetadata:
        proto, graph = self._proto, self._proto.graph
        return ModelMetadata(
            proto.producer_name,
            graph.name,
            graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version,
            {entry.key: entry.value for entry in proto.metadata_props},
        )

    def save_as_onnx(self, path: str) -> None:
        contents = serialize(self._source.to_onnx())
        with saving(path) as file:
            file.write(contents)

    @functools.cached_property
    def _initialized(self) -> frozenset[str]:
        """Libraries ask for the inputs at each run, and finding these reads the whole graph."""
        return self._source.initialized_inputs()

    @functools.cached_property
    def _proto(self) -> ModelProto:
        return self._source.proto

    def _describe(self, info: ValueInfoProto) -> NodeArg:
        kind = (
            info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
        )
        return NodeArg(
            info.name, _spelled(info.type), [*map(self._size, kind.tensor_type.shape.dim)]
        )

    def _size(self, axis: TensorShapeProto.Dimension) -> int | str | None:
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            return int(axis.dim_value)
        named = self._dimensions.get(axis.dim_param, axis.dim_param or None)
        return self._denotations.get(axis.denotation.lower(), named)

    def _fixed_shapes(self) -> dict[str, Any]:
        """An input with a dimension that is still open stays as it is."""
        declared = self.inputs() if self._dimensions or self._denotations else []
        declared = [x for x in declared if x.type.startswith("tensor")]
        return {x.name: x.shape for x in declared if x.shape and {*map(type, x.shape)} == {int}}


class CompiledModel:
    """A .trd file. It runs on what it was compiled for, and has none of the ONNX metadata."""

    def __init__(self, path: str | os.PathLike[str], options: object) -> None:
        self._artifact = artifact = Artifact.open(path)
        if not artifact.manifest.entry or artifact.manifest.state:
            raise InputError(
                f"{artifact.name} has named functions or keeps state, and a session can run "
                "neither. Open it with treadle.load or treadle.LanguageModel."
            )
        self.options = adopt(options, None)
        if self.options._initializers:
            raise InputError(
                f"the options replace initializers, but {artifact.name} has its weights compiled "
                "in. Give the ONNX model."
            )

    def module(self, gpus: Mapping[str, int | None], *, falls_back: bool) -> tuple[str, Module]:
        on_gpu = self._artifact.manifest.target.family.has_own_memory
        device = providers.first_device(gpus) if on_gpu else None
        module = module_of(self._artifact, _threads(self.options), device)
        return providers.provider_of(module), module

    def inputs(self, *, initialized: bool = False) -> list[NodeArg]:
        manifest = self._artifact.manifest
        ports = manifest.interface.inputs if manifest.interface else ()
        return [] if initialized else _describe(manifest.inputs, ports)

    def outputs(self) -> list[NodeArg]:
        manifest = self._artifact.manifest
        return _describe(manifest.outputs, manifest.interface.outputs if manifest.interface else ())

    def metadata(self) -> ModelMetadata:
        return ModelMetadata()

    def save_as_onnx(self, path: str) -> None:
        raise InputError(
            f"cannot write {path}: {self._artifact.name} is compiled, and cannot become ONNX "
            "again. End optimized_model_filepath in .trd, or leave it empty."
        )


def open_model(model: OnnxLike, options: object) -> OnnxModel | CompiledModel:
    if isinstance(model, str | os.PathLike) and is_compiled(model):
        return CompiledModel(model, options)
    return OnnxModel(model, options)


def is_compiled(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".trd")


def _threads(options: SessionOptions) -> int | None:
    threads = options.intra_op_num_threads
    if threads > 0 and options.execution_mode == ExecutionMode.ORT_PARALLEL:
        return max(threads, options.inter_op_num_threads)
    return threads if threads > 0 else None


def _describe(tensors: Sequence[TensorInfo], ports: Sequence[Port]) -> list[NodeArg]:
    ports = ports or [Port(x.name, x.dtype.numpy.name) for x in tensors if x.name != RANDOM_INPUT]
    return [
        NodeArg(port.name, _type_of(port), _sizes(info) if port.container == "tensor" else [])
        for port, info in zip(ports, described(ports, tensors), strict=False)
    ]


def _sizes(info: TensorInfo) -> list[int | str | None]:
    """The importer calls a dimension that the file leaves unnamed after its place, as in "x[0]"."""
    return [None if re.fullmatch(r".*\[\d+\]", str(size)) else size for size in info.shape]


def _type_of(port: Port) -> str:
    from onnx import helper

    kind = type_name(helper.np_dtype_to_tensor_dtype(numpy_dtype(port.element)))
    kind = f"map({port.key},{kind})" if port.key else kind
    kind = f"seq({kind})" if port.container in ("sequence", "maps") else kind
    return f"optional({kind})" if port.is_optional else kind


def _spelled(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            key = type_name(kind.map_type.key_type).removeprefix("tensor(").removesuffix(")")
            return f"map({key},{_spelled(kind.map_type.value_type)})"
    return type_name(kind.tensor_type.elem_type)


def _replaced(model: ModelProto, values: Mapping[str, Array]) -> ModelProto:
    """One set of options may serve several models, so a name that this one lacks is passed over."""
    from onnx import numpy_helper

    for tensor in initializers_of(model.graph):
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return model
