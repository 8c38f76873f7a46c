"""The functions that `call_packed` reaches, and the way to them from compiled code."""

from __future__ import annotations

import ctypes
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.errors import InputError, TargetError
from treadle.ir import packed
from treadle.ir.dtypes import Array, DType
from treadle.runtime import blas, printing
from treadle.runtime.ndarray import Device, NDArray

_registered: dict[str, Callable[..., Any]] = {
    packed.PRINT: printing.print_parts,
    packed.PRINT_ELEMENT: printing.print_element,
}
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)


def register_func(
    func_name: Any, f: Callable[..., Any] | None = None, override: bool = False
) -> Any:
    """Lets `tir.call_packed` call a function. It also serves as a decorator, with a name or none.

    A Python function gets each buffer as an `nd.NDArray`, which it must not keep. A C function,
    from `ctypes` and with its `argtypes` set, gets the buffer's address.
    """
    if callable(func_name):
        return register_func(func_name.__name__, func_name, override)
    if f is None:
        return functools.partial(register_func, func_name, override=override)
    if not isinstance(func_name, str) or not callable(f):
        raise InputError(f"cannot register {f!r} as {func_name!r}. Give a name and a function.")
    if getattr(f, "argtypes", ()) is None:
        raise InputError(f"cannot register {func_name!r}: it has no argtypes. Set those first.")
    if func_name in _registered and not override:
        raise InputError(f"{func_name!r} is registered already. To replace it, give override=True.")
    _registered[func_name] = f
    return f


def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    """The function that has a name. With `allow_missing`, None if there is none."""
    try:
        if name == blas.MATMUL and name not in _registered:
            return blas.matmul()
        if name not in _registered:
            raise InputError(f"no function is named {name!r}. Give it to treadle.register_func.")
    except (InputError, TargetError):
        if allow_missing:
            return None
        raise
    return _registered[name]


def callback(symbol: str, raised: dict[int, BaseException]) -> Any:
    """An exception is left in `raised` under the run's context, and its other calls are skipped."""
    return _CALLBACK(functools.partial(_call, raised, *packed.parse(symbol)))


def _call(
    raised: dict[int, BaseException],
    name: str,
    arguments: list[packed.Argument],
    context: int,
    words: int,
) -> int:
    if context in raised:
        return 0
    try:
        function = get_global_func(name)
        assert function
        values = list(_values(arguments, words))
        if types := getattr(function, "argtypes", None):
            values = list(map(_for_c, values, types)) + values[len(types) :]
        result = function(*values)
        return int(result) if isinstance(result, numbers.Integral) else 0
    except BaseException as error:
        raised.setdefault(context, error)
        return 0


def _values(arguments: list[packed.Argument], address: int) -> Iterator[Any]:
    def take(count: int, type_: Any = ctypes.c_int64) -> list[Any]:
        nonlocal address
        address += 8 * count
        return list((type_ * count).from_address(address - 8 * count))

    for kind, detail, rank in arguments:
        if kind == "text":
            yield detail
        elif kind == "address":
            yield ctypes.c_void_p(*take(1))
        elif kind == "number" and (dtype := DType(detail)).is_float:
            yield take(1, ctypes.c_double)[0]
        elif kind == "number":
            [number] = take(1, ctypes.c_int64 if dtype.is_signed else ctypes.c_uint64)
            yield bool(number) if dtype is DType.bool_ else number
        else:
            (data,), shape, strides = take(1), take(rank), take(rank)
            view = _view(data, DType(detail), shape, strides)
            view.flags.writeable = kind != "input"
            yield NDArray(view, Device("cpu"))


def _view(address: int, dtype: DType, shape: list[int], strides: list[int]) -> Array:
    """`as_strided` knows no bfloat16, so it is given the bits."""
    memory = memoryview((ctypes.c_char * dtype.size).from_address(address))
    first = np.frombuffer(memory, f"u{dtype.size}")
    return as_strided(first, shape, [step * dtype.size for step in strides]).view(dtype.numpy)


def _for_c(value: Any, type_: Any) -> Any:
    if isinstance(value, NDArray):
        value = ctypes.c_void_p(np.asarray(value).ctypes.data)
    if isinstance(value, ctypes.c_void_p):
        return ctypes.cast(value, type_)
    return value.encode() if isinstance(value, str) else value
