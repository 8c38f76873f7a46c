"""Where a model comes from: a file, memory, the Hugging Face Hub or the zoo."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from treadle.errors import InputError, ModelError
from treadle.frontends import hub, zoo
from treadle.frontends.binding import UNBOUND, Binding
from treadle.frontends.mlir.text import MlirFile, is_mlir
from treadle.frontends.onnx.files import OnnxFile
from treadle.frozen import frozen

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.nn import Module

    from treadle.graph.nodes import Model

OnnxLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"
ModelLike: TypeAlias = "OnnxLike | Module | ExportedProgram | Source"
InputShapes: TypeAlias = Mapping[str, Sequence[int]]


@runtime_checkable
class Source(Protocol):
    """A model that has been found, but not yet imported: a cache hit never imports it."""

    @property
    def name(self) -> str:
        """What messages call the model."""

    def fingerprint(self) -> str:
        """Equal only for sources that give the same graph, under one version of Treadle."""

    def initialized_inputs(self) -> frozenset[str]:
        """The inputs that the model has a value for, which a caller may override."""

    def load(self, input_shapes: InputShapes | None = None, binding: Binding = UNBOUND) -> Model:
        """The graph as the model spells it, with these inputs' shapes fixed."""

    def to_onnx(self) -> ModelProto:
        """The model, with all of its weights inside it."""


def open_source(model: ModelLike, example_inputs: object = None) -> Source:
    """Opens what `open_onnx` does, an MLIR file, or PyTorch's `nn.Module` or `ExportedProgram`."""
    # Whoever holds one of those has imported PyTorch already.
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from treadle.frontends.torch.source import open_module

        return open_module(model, example_inputs)
    if example_inputs is not None:
        raise InputError("example_inputs is for an nn.Module. For this model, use input_shapes.")
    is_remote = isinstance(model, str) and "://" in model
    if isinstance(model, str | os.PathLike) and not is_remote and is_mlir(model):
        return MlirFile.open(os.fspath(model))
    if isinstance(model, str | os.PathLike) and not is_remote and is_loop_ir(model):
        raise ModelError(
            f"{os.fspath(model)} is loop IR, which has no entry to run",
            "Give it to `treadle compile`, `treadle check` or `treadle reduce`.",
        )
    return model if isinstance(model, Source) else open_onnx(model)


def is_loop_ir(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith((".tir", ".ir"))


def open_onnx(model: OnnxLike) -> OnnxFile | _ZooSource:
    """Opens a path, `hf://ORG/REPO/FILE`, `zoo:NAME`, a `ModelProto` or its serialized bytes."""
    if isinstance(model, str) and model.startswith(zoo.PREFIX):
        return _ZooSource(model, zoo.find(model.removeprefix(zoo.PREFIX)))
    if isinstance(model, str) and (model.startswith(hub.PREFIX) or hub.parse(model)):
        return _fetch(model)
    if isinstance(model, str) and model.startswith(("http://", "https://")):
        raise ModelError(
            f"cannot read {model}: it is a web address",
            "Download the file first, or name a file on the Hugging Face Hub as "
            "hf://ORG/REPO/FILE.",
        )
    if isinstance(model, str | os.PathLike):
        return OnnxFile.open(Path(model), name=os.fspath(model))
    if isinstance(model, bytes | bytearray | memoryview):
        return OnnxFile(bytes(model), name="the model in memory")
    # Whoever holds a ModelProto has imported onnx already.
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        return OnnxFile(serialize(model), name="the ModelProto")
    raise ModelError(
        f"cannot read a model from an object of type {type(model).__name__}",
        'Give the path of an ONNX or MLIR file, a ModelProto, its bytes, "hf://ORG/REPO/FILE", '
        '"zoo:NAME" or an nn.Module.',
    )


def _fetch(address: str) -> OnnxFile:
    """With its external data."""
    remote = hub.locate(address)
    file = OnnxFile.open(remote.download(remote.path), name=address)
    for location in file.external_locations:
        remote.download(posixpath.join(posixpath.dirname(remote.path), location))
    return file


def serialize(proto: ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise ModelError(
            "cannot read the ModelProto: it is larger than protobuf's limit of 2 GB",
            "Save it with onnx.save(model, path, save_as_external_data=True) and give the path.",
        ) from error


@frozen
class _ZooSource:
    name: str
    make: zoo.Maker

    def fingerprint(self) -> str:
        # The network is a function of Treadle's own code, which the cache key holds too.
        return self.name

    def initialized_inputs(self) -> frozenset[str]:
        return frozenset()

    @property
    def proto(self) -> ModelProto:
        return self.make().skeleton

    def load(self, input_shapes: InputShapes | None = None, binding: Binding = UNBOUND) -> Model:
        from treadle.frontends.onnx.importer import import_model

        network = self.make()
        return import_model(network.skeleton, network.read_tensor, input_shapes or {}, binding)

    def to_onnx(self) -> ModelProto:
        return self.make().to_proto()
