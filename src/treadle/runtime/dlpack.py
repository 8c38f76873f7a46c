"""Shows another library's tensor as an array, through either version of DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.ir.dtypes import Array

_UNVERSIONED, _VERSIONED = b"dltensor", b"dltensor_versioned"
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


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
