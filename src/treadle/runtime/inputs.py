"""Checks a caller's arrays against a model's inputs. Compiled code trusts what passes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import Error, InputError
from treadle.ir.abi import RANDOM_INPUT
from treadle.ir.dtypes import Array
from treadle.ir.program import TensorInfo
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.dlpack import from_dlpack, is_dlpack


class DimensionError(InputError):
    """One name stands for two sizes."""


class Signature:
    def __init__(self, inputs: Sequence[TensorInfo], reads_unaligned: bool = False) -> None:
        """Tensors that are mapped from a file, as PyTorch's weights are, may start at any byte."""
        self._reads_unaligned = reads_unaligned
        self._inputs = tuple((info, info.dtype.numpy) for info in inputs)
        #: The shapes that last passed, and their dimensions. Most calls repeat them.
        self._last: tuple[list[tuple[int, ...]] | None, dict[str, int]] = None, {}
        self._names = dict.fromkeys(info.name for info in inputs).keys()
        self._runs = itertools.count()

    def bind(
        self, given: Mapping[str, Any], on_device: bool = False
    ) -> tuple[list[Any], dict[str, int]]:
        """The inputs in order, row-major and readable, and the size of each named dimension.

        They are NumPy's arrays, but for each `DeviceArray` of a run that may be `on_device`.
        """
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InputError(
                f"inputs must be a dict from name to array, not {type(given).__name__}. "
                + self._listing()
            )
        if given.keys() != self._names:
            given = self._completed(given)
        arrays: list[Any] = []
        shapes = []
        for info, dtype in self._inputs:
            array = given[info.name]
            if type(array) is not np.ndarray or array.dtype is not dtype:
                if on_device and type(array) is DeviceArray:
                    _check_dtype(info, array)
                    shapes.append(array.shape)
                    arrays.append(array)
                    continue
                array = _as_array(info, array)
            shapes.append(array.shape)
            flags = array.flags
            if not (flags.c_contiguous and (self._reads_unaligned or flags.aligned)):
                self._match_shape(info, array.shape, {})  # before it costs a copy
                array = _copy(info, array)
            arrays.append(array)
        last, sizes = self._last
        if shapes != last:
            sizes = {}
            for (info, _), shape in zip(self._inputs, shapes, strict=True):
                self._match_shape(info, shape, sizes)
            self._last = shapes, sizes
        return arrays, sizes

    def _completed(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if RANDOM_INPUT in self._names and RANDOM_INPUT not in given:
            entropy = int.from_bytes(os.urandom(8), signed=True)
            given = {**given, RANDOM_INPUT: np.array([entropy, next(self._runs)], np.int64)}
        if given.keys() != self._names:
            raise self._wrong_names(given)
        return given

    def _match_shape(self, info: TensorInfo, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
        if len(shape) != len(info.shape):
            raise _wrong_shape(info, shape, f"It needs {len(info.shape)} axes, not {len(shape)}.")
        for axis, (wanted, size) in enumerate(zip(info.shape, shape, strict=True)):
            if isinstance(wanted, int):
                if size != wanted:
                    raise _wrong_shape(info, shape, f"Axis {axis} must have size {wanted}.")
            elif sizes.setdefault(wanted, size) != size:
                other = next(each for each, _ in self._inputs if wanted in each.shape)
                raise DimensionError(
                    f"the inputs disagree on the dimension {wanted!r}: it is {sizes[wanted]} in "
                    f"axis {other.shape.index(wanted)} of {other.name!r}, but {size} in axis "
                    f"{axis} of {info.name!r}. Give both the same size. If the model only "
                    "uses one name for two sizes, compile it with these input_shapes."
                )

    def _wrong_names(self, given: Mapping[str, Any]) -> InputError:
        import difflib

        missing = [name for name in self._names if name not in given]
        for name in given:
            if name not in self._names:
                near = difflib.get_close_matches(str(name), missing or list(self._names), n=1)
                hint = f"Did you mean {near[0]!r}? " if near else ""
                return InputError(f"the model has no input {name!r}. {hint}{self._listing()}")
        names = ", ".join(map(repr, missing))
        return InputError(f"no array was given for {names}. {self._listing()}")

    def _listing(self) -> str:
        described = [
            f"{info.name!r} ({info.dtype.value} {_show(info.shape)})" for info, _ in self._inputs
        ]
        return f"The model takes {', '.join(described) or 'no inputs'}."


def _as_array(info: TensorInfo, value: Any) -> Array:
    """Converts what only differs in form. Changing the dtype is left to the caller."""
    wanted = info.dtype.numpy
    # What also has `__array__` may give more that way, such as bfloat16.
    if not isinstance(value, np.ndarray) and is_dlpack(value):
        try:
            value = from_dlpack(value, f"input {info.name!r}")
        except InputError:
            if not hasattr(value, "__array__"):
                raise
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {info.name!r} is not an array: {error}") from error
    if array.dtype.kind == "O" and not isinstance(value, np.ndarray):
        raise InputError(
            f"input {info.name!r} must be an array of {wanted.name}, not {type(value).__name__}."
        )
    if array.dtype != wanted and array.dtype.newbyteorder() != wanted:
        raise InputError(
            f"input {info.name!r} has dtype {array.dtype.name}, but the model takes {wanted.name}. "
            f"Convert it with np.asarray(..., dtype={wanted.name!r})."
        )
    return array if array.dtype == wanted else _copy(info, array)


def _check_dtype(info: TensorInfo, array: DeviceArray) -> None:
    if array.dtype != info.dtype.numpy:
        raise InputError(
            f"input {info.name!r} has dtype {array.dtype.name}, but the model takes "
            f"{info.dtype.numpy.name}. Convert it first."
        )


def _copy(info: TensorInfo, array: Array) -> Array:
    try:
        return array.astype(info.dtype.numpy, order="C")
    except MemoryError:
        raise Error(
            f"out of memory while making input {info.name!r} contiguous. Use a smaller input."
        ) from None


def _wrong_shape(info: TensorInfo, shape: tuple[int, ...], remedy: str) -> InputError:
    return InputError(
        f"input {info.name!r} has shape {_show(shape)}, but the model takes {_show(info.shape)}. "
        + remedy
    )


def _show(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
