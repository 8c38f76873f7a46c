"""Conversions and checks of what a model says: element types and operators' arguments."""

from treadle.errors import ModelError
from treadle.frontends.onnx.standard import CODES, TensorProto
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.operations import INTEGERS

_DTYPES = {code: dtype for dtype, code in CODES.items()}

#: A remedy that is open to the reader, who seldom made the file.
OTHER_FILES = (
    "If the model's publisher has other ONNX files of it, try the one that is neither "
    "optimized nor quantized. Otherwise run this one with the runtime it was made for."
)


def element_type(code: int) -> DType:
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        raise ModelError(
            f"the element type {TensorProto.DataType.Name(code) if known else code} is not "
            f"supported; those that are: {', '.join(map(str, DType))}"
        )
    return _DTYPES[code]


def as_float(x: Value) -> Value:
    """x in f32, or in f64 where f32 cannot hold it."""
    return ops.cast(x, DType.f32 if x.dtype.size < 4 or x.dtype is DType.f32 else DType.f64)


def constant_ints(x: Value, what: str) -> list[int]:
    ops.common_dtype([x], INTEGERS, what)
    known = ops.known_indices(ops.cast(x, DType.i64))
    numbers = None if known is None else match.static(tuple(known))
    if numbers is None:
        raise ops.NotConstantError(f"{what} must be constant", x)
    return list(numbers)


def constant_int(x: Value, what: str) -> int:
    return constant_ints(ops.reshape(x, ()), what)[0]


def checked_lengths(x: Value, count: Index, high: Index, what: str = "sequence_lens") -> Value:
    return ops.checked_within(ops.with_shape(x, (count,), what), high, what)


def unsupported(what: str) -> ModelError:
    return ModelError(f"{what} is not supported", OTHER_FILES)
