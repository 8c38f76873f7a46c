"""The onnx package's messages and schemas, without the rest of that package.

`import onnx` takes most of a second, because it has ml_dtypes register its types with NumPy. So its
two modules that need no other are loaded alone, and only rare models import the whole.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir.dtypes import Array, DType

__all__ = [
    "CODES",
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OpSchema",
    "OperatorSetIdProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "attribute_value",
    "newest_opset",
    "numpy_dtype",
    "schemas",
    "tensor_type",
    "to_array",
]


class _Loaded:
    """Gives a later `import onnx` the modules that are loaded already, which cannot be twice."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        return ModuleSpec(name, self, origin=self._modules[name].__file__)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules[spec.name]

    def exec_module(self, _: ModuleType) -> None:
        pass


def _load_alone(*names: str) -> Sequence[Any]:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    specs = [spec for name in names if folders and (spec := PathFinder.find_spec(name, folders))]
    if len(specs) < len(names):
        return [*map(importlib.import_module, names)]
    modules = {spec.name: importlib.util.module_from_spec(spec) for spec in specs}
    sys.meta_path.insert(0, _Loaded(modules))
    for spec in specs:
        assert spec.loader
        spec.loader.exec_module(modules[spec.name])
    return [*modules.values()]


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
    from onnx.defs import OpSchema
    from onnx.onnx_cpp2py_export import defs as schemas
else:
    _messages, _native = _load_alone("onnx.onnx_ml_pb2", "onnx.onnx_cpp2py_export")
    AttributeProto, FunctionProto = _messages.AttributeProto, _messages.FunctionProto
    GraphProto, ModelProto = _messages.GraphProto, _messages.ModelProto
    NodeProto, OperatorSetIdProto = _messages.NodeProto, _messages.OperatorSetIdProto
    TensorProto, TypeProto = _messages.TensorProto, _messages.TypeProto
    ValueInfoProto = _messages.ValueInfoProto
    schemas, OpSchema = _native.defs, _native.defs.OpSchema

_NAMES = {DType.f32: "FLOAT", DType.f64: "DOUBLE"}
#: The element type of onnx.proto for each dtype.
CODES: dict[DType, int] = {x: getattr(TensorProto, _NAMES.get(x, x.value.upper())) for x in DType}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
#: For the types whose numbers, if they are not raw bytes, are stored as they are.
_DATA_FIELDS: dict[int, str] = {
    TensorProto.FLOAT: "float_data",
    TensorProto.DOUBLE: "double_data",
    TensorProto.INT32: "int32_data",
    TensorProto.INT64: "int64_data",
}


def newest_opset() -> int:
    return int(schemas.schema_version_map()[""][1])


def numpy_dtype(code: int) -> np.dtype[Any]:
    """Raises `KeyError` for what is no element type."""
    if code in _DTYPES:
        return _DTYPES[code].numpy
    from onnx import helper

    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def to_array(tensor: TensorProto) -> Array:
    """The data that a tensor holds itself."""
    code, shape = tensor.data_type, tuple(tensor.dims)
    if code in _DTYPES and not tensor.HasField("segment") and not tensor.data_location:
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, numpy_dtype(code)).reshape(shape)
        if code in _DATA_FIELDS:
            return np.array(getattr(tensor, _DATA_FIELDS[code]), numpy_dtype(code)).reshape(shape)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def attribute_value(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.INTS:
            return list(attribute.ints)
        case AttributeProto.FLOATS:
            return list(attribute.floats)
    from onnx import helper

    return helper.get_attribute_value(attribute)


def tensor_type(code: int, shape: Sequence[int | str | None]) -> TypeProto:
    dimensions = [{"dim_param" if isinstance(x, str) else "dim_value": x} for x in shape]
    return TypeProto(tensor_type={"elem_type": code, "shape": {"dim": dimensions}})
