"""What an exported library's code and its header agree on. Every field is a 64-bit word."""

from __future__ import annotations

import enum

from treadle.ir.dtypes import DType

#: The numbers are those of ONNX's `TensorProto.DataType`.
DTYPE_CODES = {
    DType.f32: 1,
    DType.u8: 2,
    DType.i8: 3,
    DType.u16: 4,
    DType.i16: 5,
    DType.i32: 6,
    DType.i64: 7,
    DType.bool_: 9,
    DType.f16: 10,
    DType.f64: 11,
    DType.u32: 12,
    DType.u64: 13,
    DType.bf16: 16,
}

#: In a description, the size of a dimension that may differ from run to run.
OPEN = -1


class Status(enum.IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    BAD_INPUT = 2
    INTERNAL_ERROR = 3
    WRONG_PROCESSOR = 4


class Tensor(enum.IntEnum):
    DATA = 0
    DTYPE = 1
    RANK = 2
    SHAPE = 3
    WORDS = 4


class Info(enum.IntEnum):
    NAME = 0
    DTYPE = 1
    RANK = 2
    #: After the sizes come the distances from here to their names, or 0 for a fixed size.
    SHAPE = 3
