"""How LLVM spells types, constants and names."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from treadle.codegen.rounding import float_bits, rounded
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Type

#: f16 and bf16 are carried as their bits, so LLVM never calls a library to convert them.
_ELEMENTS = {DType.bool_: "i1", DType.f32: "float", DType.f64: "double"}
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}


class Value(NamedTuple):
    """An operand of an LLVM instruction."""

    type: str
    text: str
    #: How many scopes deep it is defined. Constants and parameters have depth 0.
    depth: int = 0
    #: The number in every lane, if it is a constant.
    number: int | float | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def vector_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes > 1 else element


@cache
def type_of(type_: Type) -> str:
    if type_.scope:
        return "ptr"
    return vector_of(_ELEMENTS.get(type_.dtype, f"i{8 * type_.dtype.size}"), type_.lanes)


def in_memory(type_: Type) -> Type:
    """The type as it is loaded and stored: a bool takes a byte."""
    return Type(DType.u8, type_.lanes) if type_.dtype is DType.bool_ and not type_.scope else type_


@cache
def mangled(llvm_type: str) -> str:
    """A type as it appears in the name of an overloaded intrinsic."""
    lanes, _, element = llvm_type.strip("<>").rpartition(" x ")
    return (f"v{lanes}" if lanes else "") + _MANGLED.get(element, element)


def constant(type_: Type, number: int | float) -> Value:
    return _constant(type_, number, repr(number))


@lru_cache(1024)
def _constant(type_: Type, number: int | float, _: str) -> Value:
    """Its spelling tells apart numbers that are equal, as the two zeros are."""
    dtype = type_.dtype
    if type_.scope:
        return Value("ptr", f"inttoptr (i64 {int(number)} to ptr)")
    if dtype is DType.bool_:
        text = "true" if number else "false"
    elif dtype in (DType.f32, DType.f64):
        number = rounded(number, dtype)
        text = "0x" + struct.pack(">d", number).hex()
    else:
        bits = float_bits(number, dtype) if dtype.is_float else int(number)
        half = 1 << 8 * dtype.size - 1
        text = str((bits + half) % (2 * half) - half)
    if type_.lanes > 1:
        text = f"splat ({type_of(Type(dtype))} {text})"
    return Value(type_of(type_), text, 0, number)


def integer(number: int, llvm_type: str = "i64") -> Value:
    return Value(llvm_type, str(number), 0, number)


def integers(element: str, numbers: Iterable[int]) -> Value:
    """A constant vector."""
    lanes = [f"{element} {number}" for number in numbers]
    return Value(f"<{len(lanes)} x {element}>", f"<{', '.join(lanes)}>")


@lru_cache(1024)
def global_name(name: str) -> str:
    """A function's name, quoted so that no character of it is read as syntax."""
    escaped = re.sub(rb"[^\w.$-]", lambda found: b"\\%02X" % found[0][0], name.encode())
    return f'@"{escaped.decode()}"'
