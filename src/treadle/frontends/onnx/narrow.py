"""ONNX's numbers of 2 and 4 bits, which lie several to a byte."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnx import TensorProto

    from treadle.ir.dtypes import Array

FLOAT4 = 23
#: UINT4, INT4, FLOAT4E2M1, UINT2 and INT2 of onnx.proto: their bits, and whether they are signed
#: integers.
NARROW_TYPES = {21: (4, False), 22: (4, True), FLOAT4: (4, False), 25: (2, False), 26: (2, True)}


def packed_size(tensor: TensorProto) -> int:
    return -(-math.prod(tensor.dims) * NARROW_TYPES[tensor.data_type][0] // 8)


def packed_bytes(tensor: TensorProto, detached: memoryview | None = None) -> Array:
    """Raises ValueError if there are too many or too few."""
    raw = detached or tensor.raw_data
    data = np.frombuffer(raw, np.uint8) if raw else np.array(tensor.int32_data).astype(np.uint8)
    return data.reshape(packed_size(tensor))
