"""ONNX files and their external data. Each is read once, and weights are views of its bytes."""

from __future__ import annotations

import math
import os
import posixpath
import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.binding import UNBOUND, Binding
from treadle.frontends.fingerprint import Contents, hash_contents, hash_page
from treadle.frontends.onnx import impostors, wire
from treadle.frontends.onnx.narrow import NARROW_TYPES, packed_bytes, packed_size
from treadle.system.snapshots import Snapshot

# Importing onnx takes longer than loading a cached model, so that waits until there is a parse.
if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, ModelProto, TensorProto

    from treadle.graph.nodes import Model
    from treadle.ir.dtypes import Array


class OnnxFile:
    """A serialized model. One that has no `path` cannot have external data."""

    def __init__(
        self, data: bytes | memoryview | Contents, name: str, path: Path | None = None
    ) -> None:
        self.name = name
        self._path = path
        self._contents = data if isinstance(data, Contents) else Contents(memoryview(data))
        self._data = self._contents.data
        self._external_files: dict[str, Contents] = {}
        self._skeleton, self._weights = self._split()

    @staticmethod
    def open(path: Path, name: str) -> OnnxFile:
        try:
            return OnnxFile(_read(path), name, path.absolute())
        except FileNotFoundError:
            cause = "there is no such file"
            remedy = 'Give the path of an ONNX file, "hf://ORG/REPO/FILE" or "zoo:NAME".'
        except IsADirectoryError:
            cause = "it is a folder"
            remedy = f"Give the ONNX file itself, as in {next(path.glob('*.onnx'), 'model.onnx')}"
            if any(path.glob("*.safetensors")):
                remedy += ". For a language model, use `treadle generate` or treadle.LanguageModel."
        except OSError as error:
            cause, remedy = str(error.strerror), "Give the path of an ONNX file that you may read."
        raise ModelError(f"cannot read {name}: {cause}", remedy)

    @cached_property
    def proto(self) -> ModelProto:
        """The model's structure. Only `read_tensor` knows where its tensors' data are."""
        from google.protobuf.message import DecodeError

        from treadle.frontends.onnx.standard import ModelProto

        try:
            proto: ModelProto = ModelProto.FromString(self._skeleton)
        except DecodeError as error:
            raise self._damaged() from error
        # Writers put the operator sets after the graph, so a file that ends there still parses.
        if proto.ir_version >= 3 and not proto.opset_import:
            raise self._error(
                "it names no operator set, so it is truncated or was written wrongly",
                "Download or export it again.",
            )
        return proto

    @cached_property
    def external_locations(self) -> tuple[str, ...]:
        """The files that hold external data, relative to the model's folder."""
        if not wire.may_have_external_data(self._skeleton):
            return ()
        external = (t for t in _tensors_of_model(self.proto) if t.data_location == t.EXTERNAL)
        return tuple(sorted({self._location(tensor) for tensor in external}))

    def initialized_inputs(self) -> frozenset[str]:
        try:
            return wire.initialized_inputs(self._skeleton)
        except wire.Malformed:
            raise self._damaged() from None

    def fingerprint(self) -> str:
        """A hash of the model's bytes and of its external data."""
        return hash_contents([self._contents, *map(self._external_file, self.external_locations)])

    def load(
        self, input_shapes: Mapping[str, Sequence[int]] | None = None, binding: Binding = UNBOUND
    ) -> Model:
        from treadle.frontends.onnx.importer import import_model

        return import_model(self.proto, self.read_tensor, input_shapes or {}, binding)

    def read_tensor(self, tensor: TensorProto) -> Array:
        """The data of a tensor of `proto`. Integers of 2 or 4 bits come as their packed bytes."""
        from treadle.frontends.onnx.standard import numpy_dtype, to_array

        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("a size is negative")
            dtype = numpy_dtype(tensor.data_type)
            if tensor.data_type in NARROW_TYPES:
                return packed_bytes(tensor, self._detached_data(tensor, packed_size(tensor)))
            data = self._detached_data(tensor, math.prod(tensor.dims) * dtype.itemsize)
            if data is None:
                return to_array(tensor)
            return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise self._error(
                f"the data of tensor {tensor.name!r} do not fit its element type and its shape "
                f"{list(tensor.dims)}",
                "The file is damaged: download or export it again.",
            ) from error

    def to_onnx(self) -> ModelProto:
        """A copy of `proto` whose tensors hold their own data."""
        from onnx import ModelProto, numpy_helper

        model = ModelProto()
        model.CopyFrom(self.proto)
        for tensor in _tensors_of_model(model):
            if tensor.external_data and tensor.data_type in NARROW_TYPES:
                tensor.raw_data = self.read_tensor(tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
            elif tensor.external_data:
                tensor.CopyFrom(numpy_helper.from_array(self.read_tensor(tensor), tensor.name))
        return model

    def _split(self) -> wire.Split:
        if not self._data:
            raise self._error("it is empty", "Download or export it again.")
        if impostor := impostors.identify(self._data):
            kind, remedy = impostor
            raise self._error(f"it is {kind}, not an ONNX model", remedy)
        try:
            return wire.split(self._data)
        except wire.Malformed as error:
            if isinstance(error, wire.Truncated) and wire.starts_like_a_model(self._data):
                cause = f"it is truncated after {len(self._data):,} bytes"
                raise self._error(cause, "Download or export it again.") from None
            raise self._damaged() from None

    def _detached_data(self, tensor: TensorProto, expected_bytes: int) -> memoryview | None:
        """The bytes of a tensor that does not hold them itself."""
        entries = _entries(tensor)
        if wire.WEIGHT_KEY in entries:
            return self._weights[int(entries[wire.WEIGHT_KEY])]
        if tensor.data_location != tensor.EXTERNAL:
            return None
        location = self._location(tensor)
        file = self._external_file(location).data
        start = int(entries.get("offset", 0))
        end = start + int(entries.get("length", expected_bytes))
        if not 0 <= start <= end <= len(file):
            raise self._error(
                f"its external data file {location!r} has {len(file):,} bytes, but tensor "
                f"{tensor.name!r} is at bytes {start:,} to {end:,}",
                "That file is truncated, or belongs to another model: download or export it again.",
            )
        return file[start:end]

    def _location(self, tensor: TensorProto) -> str:
        written = _entries(tensor).get("location")
        if not isinstance(written, str) or not written or "\0" in written:
            raise self._error(
                f"tensor {tensor.name!r} has external data, but names no file for them",
                "The file is damaged: download or export it again.",
            )
        location = posixpath.normpath(written)
        if posixpath.isabs(location) or location.split("/")[0] == "..":
            raise self._outside(written)
        return location

    def _external_file(self, location: str) -> Contents:
        if location not in self._external_files:
            self._external_files[location] = self._read_external(location)
        return self._external_files[location]

    def _read_external(self, location: str) -> Contents:
        if self._path is None:
            raise self._error(
                f"its weights are in the external data file {location!r}, and it has no folder",
                "Give the path of the model's file, or load the data with onnx.load first.",
            )
        path = Path(os.path.realpath(self._path.parent / location))
        if not _belongs_to(self._path, path):
            raise self._outside(location)
        try:
            data = _read(path)
        except FileNotFoundError:
            raise self._error(
                f"its external data file {location!r} is missing",
                f"That file holds the weights: put it in {self._path.parent}",
            ) from None
        except OSError as error:
            raise self._error(
                f"its external data file {location!r} cannot be read ({error.strerror})",
                "That file holds the weights: make it readable.",
            ) from None
        if impostors.is_lfs_pointer(data.data):
            raise self._error(
                f"its external data file {location!r} is a Git LFS pointer",
                "Fetch the real file with: git lfs pull",
            )
        return data

    def _outside(self, location: str) -> ModelError:
        return self._error(
            f"its external data file {location!r} is outside the model's folder",
            "A model may only read its own folder: save it again with its data beside it.",
        )

    def _damaged(self) -> ModelError:
        return self._error(
            "it is not an ONNX model, or it is damaged",
            "Give a file that onnx.save or an ONNX exporter wrote, or MLIR named *.mlir.",
        )

    def _error(self, cause: str, remedy: str) -> ModelError:
        return ModelError(f"cannot read {self.name}: {cause}", remedy)


def _read(path: Path) -> Contents:
    with path.open("rb") as file:
        if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            return Contents(memoryview(file.read()))
        snapshot = Snapshot.of_file(file, hash_page)
    return Contents(snapshot.data, snapshot.summaries)


def _belongs_to(model: Path, data: Path) -> bool:
    """Whether a file, with its links resolved, counts as being in the model's folder."""
    folder = model.parent.resolve()
    if data.is_relative_to(folder) or data.parent == model.resolve().parent:
        return True
    # In the Hub's cache, every file of a snapshot is a link to a blob of its repository, or to
    # one that all repositories share.
    return any(
        data.is_relative_to(store / "blobs")
        for ancestor in folder.parents
        if ancestor.match("models--*/snapshots")
        for store in ancestor.parents[:2]
    )


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _tensors_of_model(model: ModelProto) -> Iterator[TensorProto]:
    yield from _tensors_of_graph(model.graph)
    for function in model.functions:
        attributes = [attribute for node in function.node for attribute in node.attribute]
        for attribute in (*attributes, *function.attribute_proto):
            yield from _tensors_of_attribute(attribute)


def _tensors_of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        for attribute in node.attribute:
            yield from _tensors_of_attribute(attribute)


def _tensors_of_attribute(attribute: AttributeProto) -> Iterator[TensorProto]:
    if attribute.HasField("t"):
        yield attribute.t
    if attribute.HasField("sparse_tensor"):
        yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
    if attribute.HasField("g"):
        yield from _tensors_of_graph(attribute.g)
