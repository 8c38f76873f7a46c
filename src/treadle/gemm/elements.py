"""The types of a matrix's elements, and the combinations of them that can be multiplied."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from treadle.frozen import frozen
from treadle.ir.dtypes import DType


@frozen
class Element:
    #: Tensile's names for it, in a kernel's name and in a library file.
    letter: str
    name: str
    #: What memory holds, and how many: a complex number's two parts, or four neighbours along K.
    part: DType
    parts: int = 1
    #: NumPy's type, unless it is that of a part.
    holder: Any = None

    @property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self.holder) if self.holder else self.part.numpy
        return dtype

    @property
    def limits(self) -> np.finfo[Any]:
        """Of a float."""
        limits: np.finfo[Any] = ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]
        return limits

    @property
    def size(self) -> int:
        return self.part.size * self.parts

    @property
    def is_complex(self) -> bool:
        return self.parts == 2

    @property
    def is_packed(self) -> bool:
        return self.parts == 4

    @property
    def is_float8(self) -> bool:
        return self.part is DType.u8


_S, _D = Element("S", "Float", DType.f32), Element("D", "Double", DType.f64)
_H, _B = Element("H", "Half", DType.f16), Element("B", "BFloat16", DType.bf16)
_C = Element("C", "ComplexFloat", DType.f32, 2, np.complex64)
_Z = Element("Z", "ComplexDouble", DType.f64, 2, np.complex128)
_I, _I8 = Element("I", "Int32", DType.i32), Element("I8", "Int8", DType.i8)
_4XI8 = Element("4xi8", "Int8x4", DType.i8, 4)
_F8 = Element("F8", "Float8", DType.u8, holder=ml_dtypes.float8_e4m3fnuz)
_B8 = Element("B8", "BFloat8", DType.u8, holder=ml_dtypes.float8_e5m2fnuz)


class Types(NamedTuple):
    a: Element
    b: Element
    #: Of C and D.
    result: Element
    #: Of alpha and beta.
    scalar: Element

    @property
    def inputs(self) -> str:
        """Tensile's DataType."""
        return self.a.letter + self.b.letter * (self.a != self.b)


def _name(types: Types) -> str:
    is_one = len(set(types)) == 1 and types.a != _H
    return types.inputs + (types.result.letter + types.scalar.letter) * (not is_one)


#: By Tensile's names. `treadle_gemm.h` numbers them in this order.
TYPES = {
    _name(types): types
    for types in (
        *[Types(each, each, each, each) for each in (_S, _D)],
        *[Types(each, each, result, _S) for each in (_H, _B) for result in (each, _S)],
        *[Types(each, each, _I, _I) for each in (_I8, _4XI8)],
        *[Types(each, each, each, each) for each in (_C, _Z)],
        *[
            Types(a, b, result, _S)
            for a, b in ((_F8, _F8), (_B8, _B8), (_F8, _B8), (_B8, _F8))
            for result in (_S, _H, a if a == b else _B8)
        ],
        Types(_H, _H, _H, _H),
    )
}
#: What a DataType alone stands for.
SHORT_TYPES = {types.inputs: name for name, types in reversed(TYPES.items())}


def find_types(name: str) -> str | None:
    """A key of `TYPES`, from that or from one of `SHORT_TYPES`, in either case."""
    names = {**dict(zip(TYPES, TYPES, strict=True)), **SHORT_TYPES}
    return next((key for each, key in names.items() if each.lower() == name.lower()), None)
