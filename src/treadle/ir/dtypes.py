"""Element types, shared by the graph and the loop IR."""

from __future__ import annotations

import enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:  # A compile's workers start far sooner without it.
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"


class DType(enum.Enum):
    """An element type. Its value is NumPy's name for it."""

    bool_ = "bool"
    i8 = "int8"
    i16 = "int16"
    i32 = "int32"
    i64 = "int64"
    u8 = "uint8"
    u16 = "uint16"
    u32 = "uint32"
    u64 = "uint64"
    f16 = "float16"
    bf16 = "bfloat16"
    f32 = "float32"
    f64 = "float64"

    def __init__(self, numpy_name: str) -> None:
        self.is_float = "float" in numpy_name
        self.is_integer = "int" in numpy_name
        self.is_signed = numpy_name.startswith("int")
        #: Bytes in memory. A bool is one byte that holds 0 or 1.
        self.size = int(numpy_name.lstrip("abfilnotu") or 8) // 8

    def __str__(self) -> str:
        return self.name.rstrip("_")

    __repr__ = __str__
    __hash__ = object.__hash__  # An enumeration's own is slow, and every type's hash takes it.

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        if self is DType.bf16:
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name)

        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    @property
    def lowest(self) -> int | float:
        """The identity of `max`."""
        if self.is_float:
            return -float("inf")
        return -(1 << 8 * self.size - 1) if self.is_signed else 0

    @property
    def highest(self) -> int | float:
        """The identity of `min`."""
        if self.is_float:
            return float("inf")
        return (1 << 8 * self.size - self.is_signed) - 1 if self.is_integer else 1

    @staticmethod
    def of(array: Array) -> DType:
        return DType(array.dtype.name)
