"""Conversions and checks of what a model says: names, element types and operators' arguments."""

from collections.abc import Collection, Sequence

from onnx import TensorProto

from treadle.errors import ModelError
from treadle.graph import match, ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.operations import INTEGERS

_DTYPES: dict[int, DType] = {
    TensorProto.BOOL: DType.bool_,
    TensorProto.INT8: DType.i8,
    TensorProto.INT16: DType.i16,
    TensorProto.INT32: DType.i32,
    TensorProto.INT64: DType.i64,
    TensorProto.UINT8: DType.u8,
    TensorProto.UINT16: DType.u16,
    TensorProto.UINT32: DType.u32,
    TensorProto.UINT64: DType.u64,
    TensorProto.FLOAT16: DType.f16,
    TensorProto.BFLOAT16: DType.bf16,
    TensorProto.FLOAT: DType.f32,
    TensorProto.DOUBLE: DType.f64,
}
_MAX_NAME_LENGTH = 200
#: A larger window, stride or block could overflow the arithmetic of positions.
_MAX_EXTENT = 1 << 24


def printable(name: str | bytes) -> str:
    """A name from a model, made safe to show. Protobuf gives bytes for one that is not UTF-8."""
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
    if len(text) > _MAX_NAME_LENGTH:
        text = f"{text[: _MAX_NAME_LENGTH // 2]}...{text[-_MAX_NAME_LENGTH // 2 :]}"
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def element_type(code: int) -> DType:
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        raise ModelError(
            f"the element type {TensorProto.DataType.Name(code) if known else code} is not "
            f"supported; those that are: {', '.join(map(str, DType))}"
        )
    return _DTYPES[code]


def element_code(dtype: DType) -> int:
    return next(code for code, each in _DTYPES.items() if each is dtype)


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


def check_choice(name: str, value: str | int, choices: Collection[str | int]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_length(name: str, items: Collection[object], length: int) -> None:
    if len(items) != length:
        raise ModelError(f"{name} must have {length} entries, not {len(items)}")


def check_extents(name: str, extents: Sequence[int], least: int = 1) -> None:
    if not all(least <= extent <= _MAX_EXTENT for extent in extents):
        raise ModelError(f"{name} is {list(extents)}, but must be from {least} to 2^24")


def checked_within(x: Value, high: Index, what: str) -> Value:
    """An integer tensor as i64, made sure to have only elements from 0 to `high`."""
    ops.common_dtype([x], INTEGERS, what)
    x = ops.cast(x, DType.i64)
    outside = ops.either(ops.less(x, 0), ops.less(high, x))
    found = ops.read_size(ops.cast(ops.reduce_all(outside, "max"), DType.i64), "outside", 0, 1)
    ops.require(found, "eq", 0, f"the elements of {what} must be from 0 to ", high)
    return x


def checked_lengths(x: Value, count: Index, high: Index, what: str = "sequence_lens") -> Value:
    return checked_within(ops.with_shape(x, (count,), what), high, what)
