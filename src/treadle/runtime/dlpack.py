"""Shares tensors with other libraries, through either version of DLPack."""

from __future__ import annotations

import ctypes
import functools
import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import InputError
from treadle.ir.dtypes import Array, DType

_UNVERSIONED, _VERSIONED = b"dltensor", b"dltensor_versioned"
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

#: A DLTensor: data, device and its number, rank, type code, bits, lanes, shape, strides, offset.
_TENSOR = struct.Struct("PiiiBBHPPQ")
_TensorBytes = ctypes.c_char * _TENSOR.size
#: What precedes it in a DLManagedTensorVersioned: the version, two pointers and the flags.
_HEADER = struct.Struct("IIPPQ")
_MAJOR_VERSION = 1
#: The flags of a tensor through which its maker's cannot be written: read-only, or a copy.
_NOT_WRITABLE = 0b11
#: DLDataTypeCode, by NumPy's kind. That of bfloat16 is "V".
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}


class Tensor(NamedTuple):
    """What DLPack says of a tensor."""

    address: int
    #: Its DLDeviceType and number.
    device: tuple[int, int]
    #: None for a type that Treadle lacks.
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]
    #: In elements. None stands for those of a row-major tensor.
    strides: tuple[int, ...] | None
    is_writable: bool = True


class Outline(np.ndarray[Any, np.dtype[Any]]):
    """A GPU's tensor, for NumPy's questions about layout. Its elements must not be touched."""

    @staticmethod
    def of(tensor: Tensor, owner: object) -> Outline:
        assert tensor.dtype is not None
        place = tensor.address, not tensor.is_writable
        words = _array_at(place, tensor.dtype.itemsize, tensor.shape, tensor.strides, owner)
        return words.view(tensor.dtype).view(Outline)

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on a GPU>"

    __str__ = __repr__


def is_dlpack(value: object) -> bool:
    """Whether it is a tensor, or a capsule that has not been used."""
    return hasattr(value, "__dlpack__") or any(
        _is_capsule(value, name) for name in (_UNVERSIONED, _VERSIONED)
    )


def in_place(value: object, what: str) -> Array:
    """The caller's own memory, and never a copy."""
    if isinstance(value, np.ndarray):
        return value
    if is_dlpack(value):
        return from_dlpack(value, what)
    raise InputError(f"{what} is a {type(value).__name__}. Give a NumPy array or a DLPack tensor.")


def from_dlpack(tensor: Any, what: str) -> Array:
    offer = _Offer(tensor)
    try:
        array = np.from_dlpack(offer)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{what} cannot be shared through DLPack ({error}). "
            "Give a plain tensor on the CPU, or a NumPy array."
        ) from error
    # Such a capsule cannot say that it is read-only, so its maker must refuse to export what is.
    # NumPy takes every one to be read-only all the same.
    return np.asarray(_Writable(array)) if offer.is_unversioned else array


class _Offer:
    """Hands NumPy a tensor's capsule, and notes its kind."""

    is_unversioned = False

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **wishes: Any) -> Any:
        tensor = self._tensor
        capsule = tensor.__dlpack__(**wishes) if hasattr(tensor, "__dlpack__") else tensor
        self.is_unversioned = bool(_is_capsule(capsule, _UNVERSIONED))
        return capsule


class _Writable:
    def __init__(self, array: Array) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def type_code(dtype: np.dtype[Any]) -> int:
    if dtype not in _dtypes().values():
        raise InputError(f"a GPU's array cannot have the dtype {dtype}. Convert it first.")
    return _CODES[dtype.kind]


def capsule(
    address: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    device: tuple[int, int],
    owner: object,
    max_version: tuple[int, int] | None,
) -> Any:
    """Offers row-major memory on any device, and keeps its owner alive.

    NumPy makes the capsule, without touching the memory, because its deleter is native code: a
    consumer may call that from any thread, or while Python exits.
    """
    words = _array_at((address, False), dtype.itemsize, shape, None, owner)
    made = words.__dlpack__(max_version=max_version)
    record = _TensorBytes.from_address(_tensor_in(made))
    data, _, _, rank, _, *rest = _TENSOR.unpack(record)
    _TENSOR.pack_into(record, 0, data, *device, rank, _CODES[dtype.kind], *rest)
    return made


def open_capsule(offered: Any) -> Tensor:
    """The tensor, which lasts as long as the capsule."""
    address, flags = _tensor_in(offered), 0
    if _is_capsule(offered, _VERSIONED):
        major, *_, flags = _HEADER.unpack(ctypes.string_at(address - _HEADER.size, _HEADER.size))
        if major != _MAJOR_VERSION:
            raise BufferError(f"it has DLPack's version {major}")
    return _read(_TensorBytes.from_address(address))._replace(is_writable=not flags & _NOT_WRITABLE)


class Exchange:
    """A library's DLPackExchangeAPI, which orders nothing and is many times quicker."""

    def __init__(self, describe: int, current_stream: int) -> None:
        status, pointer = ctypes.c_int, ctypes.c_void_p
        self._describe = ctypes.PYFUNCTYPE(status, ctypes.py_object, pointer)(describe)
        self._stream = ctypes.PYFUNCTYPE(status, ctypes.c_int, ctypes.c_int, pointer)(
            current_stream
        )

    def describe(self, tensor: object) -> Tensor:
        self._describe(tensor, record := _TensorBytes())
        return _read(record)

    def current_stream(self, device: tuple[int, int]) -> int:
        self._stream(*device, stream := (ctypes.c_uint64 * 1)())
        return int(stream[0])


@functools.lru_cache(64)
def exchange_of(kind: type) -> Exchange | None:
    offered, name = getattr(kind, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api"
    if not _is_capsule(offered, name):
        return None
    table = _contents(offered, name)
    if ctypes.c_uint32.from_address(table).value != _MAJOR_VERSION:
        return None
    *_, describe, current_stream = (ctypes.c_uint64 * 7).from_address(table)
    return Exchange(describe, current_stream) if describe and current_stream else None


@functools.cache
def _dtypes() -> dict[tuple[int, int, int], np.dtype[Any]]:
    """By code, bits and lanes. Not on import, because bfloat16 brings in a library."""
    return {(_CODES[each.numpy.kind], 8 * each.size, 1): each.numpy for each in DType}


def _array_at(
    place: tuple[int, bool],
    size: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    owner: object,
) -> Array:
    """Of unsigned integers. `place` has their address, and whether they are read-only."""
    steps = strides and tuple(step * size for step in strides)
    interface = {
        "version": 3,
        "data": place,
        "typestr": f"u{size}",
        "shape": shape,
        "strides": steps,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _tensor_in(offered: Any) -> int:
    if _is_capsule(offered, _VERSIONED):
        return int(_contents(offered, _VERSIONED)) + _HEADER.size
    return int(_contents(offered, _UNVERSIONED))


def _read(record: ctypes.Array[ctypes.c_char]) -> Tensor:
    data, kind, number, rank, code, bits, lanes, sizes, steps, offset = _TENSOR.unpack(record)
    words = (ctypes.c_int64 * rank).from_address
    shape, is_row_major, span = tuple(words(sizes)[:]), True, 1
    if steps and 0 not in shape:
        for size, step in zip(shape[::-1], words(steps)[::-1], strict=True):
            is_row_major &= size == 1 or step == span
            span *= size
    dtype, strides = (
        _dtypes().get((code, bits, lanes)),
        None if is_row_major else tuple(words(steps)),
    )
    return Tensor(data + offset, (kind, number), dtype, shape, strides)
