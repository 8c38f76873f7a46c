"""Checks a caller's arguments against a named function. Compiled code trusts what passes."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from treadle.artifact import formula
from treadle.artifact.formula import Formula
from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.ir.program import FunctionInfo, Parameter
from treadle.runtime.dlpack import in_place

#: How hard NumPy may try to show that two interleaved arrays share no element.
_OVERLAP_WORK = 100_000


class Arguments:
    """The words for one call. It keeps the arrays alive. Nothing is copied or converted."""

    def __init__(self, function: FunctionInfo[Formula], given: Sequence[Any]) -> None:
        self.function = function
        parameters = function.parameters
        if len(given) != len(parameters):
            listing = ", ".join(f"{each.name}: {_describe(each)}" for each in parameters)
            cause = f"It takes {len(parameters)} arguments, not {len(given)}"
            raise self._error(f"{cause}: {function.name}({listing}).")
        self._sizes: dict[str, int] = {}
        self._arrays = {
            each.name: self._array(each, value)
            for each, value in zip(parameters, given, strict=True)
            if each.shape is not None
        }
        scalars = {
            each.name: self._scalar(each, value)
            for each, value in zip(parameters, given, strict=True)
            if each.shape is None
        }
        buffers = [(each, self._arrays[each.name]) for each in parameters if each.shape is not None]
        self._learn_sizes(buffers)
        self.words: list[int] = []
        #: Each buffer, by the position of the word that has its address.
        self.buffers: dict[int, tuple[Parameter[Formula], Array]] = {}
        for each in parameters:
            is_scalar = each.shape is None
            if not is_scalar:
                self.buffers[len(self.words)] = each, self._arrays[each.name]
            self.words += [scalars[each.name]] if is_scalar else self._layout(each)
        for room, cause in function.requirements:
            if formula.evaluate(room, self._sizes) < 0:
                raise self._error(f"{cause}{_where(self._sizes)} Use other sizes.")
        for (first, a), (second, b) in itertools.combinations(buffers, 2):
            if (first.is_written or second.is_written) and overlap(a, b):
                written = first.name if first.is_written else second.name
                cause = f"{first.name} and {second.name} overlap, and {written} is written."
                raise self._error(f"{cause} Give {written} memory of its own.")

    def results(self, words: bytes) -> list[np.generic]:
        """The scalars in the words that the function's entry gave."""
        dtypes = enumerate(self.function.results)
        return [np.frombuffer(words, dtype.numpy, 1, 8 * n)[0] for n, dtype in dtypes]

    def _array(self, parameter: Parameter[Formula], value: Any) -> Array:
        name, dtype = parameter.name, parameter.dtype.numpy
        array = in_place(value, f"cannot call {self.function.name}: {name}")
        if array.dtype != dtype or array.ndim != len(parameter.shape or ()):
            cause = f"{name} is {array.dtype} {list(array.shape)}"
            raise self._error(f"{cause}, but must be {_describe(parameter)}.")
        if parameter.is_written and not array.flags.writeable:
            raise self._error(f"{name} is read-only, but is written. Give a writable array.")
        alignment = max(parameter.alignment, dtype.itemsize)
        steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
        is_aligned = array.ctypes.data % alignment == 0 and not any(
            s % dtype.itemsize for s in steps
        )
        if array.size and not is_aligned:
            cause = f"{name} is not aligned to {alignment} bytes."
            raise self._error(f"{cause} Give an array that starts at a multiple of that.")
        if parameter.is_written and overlaps_itself(array):
            raise self._error(f"{name} is written, but its elements overlap. Give a copy of it.")
        return array

    def _scalar(self, parameter: Parameter[Formula], value: Any) -> int:
        dtype = parameter.dtype
        if dtype.is_float and isinstance(value, numbers.Real | dtype.numpy.type):
            with suppress(OverflowError):
                return int.from_bytes(
                    np.array(value, dtype.numpy).tobytes().ljust(8, b"\0"), "little", signed=True
                )
        elif (
            isinstance(value, numbers.Integral | np.bool_)
            and dtype.lowest <= int(value) <= dtype.highest
        ):
            self._sizes[parameter.name] = int(value)
            return int(value)
        raise self._error(f"{parameter.name} is {value!r}, but must be a value of {dtype.value}.")

    def _learn_sizes(self, buffers: Sequence[tuple[Parameter[Formula], Array]]) -> None:
        """A name takes the first value that it meets. A stride that is never stepped has none."""
        unused = []
        for parameter, array in buffers:
            for wanted, size in zip(parameter.shape or (), array.shape, strict=True):
                if isinstance(wanted, str):
                    self._sizes.setdefault(wanted, size)
            for wanted, size, step in zip(
                parameter.strides, array.shape, array.strides, strict=True
            ):
                if isinstance(wanted, str) and size > 1 and array.size:
                    self._sizes.setdefault(wanted, step // array.itemsize)
                elif isinstance(wanted, str):
                    unused.append(wanted)
        for name in unused:
            self._sizes.setdefault(name, 0)

    def _layout(self, parameter: Parameter[Formula]) -> list[int]:
        name, array = parameter.name, self._arrays[parameter.name]
        shape = [formula.evaluate(each, self._sizes) for each in parameter.shape or ()]
        if shape != list(array.shape):
            cause = f"{name} has shape {list(array.shape)}, but must have {shape}."
            raise self._error(cause + _where(self._sizes))
        strides = [formula.evaluate(each, self._sizes) for each in parameter.strides]
        found = [step // array.itemsize for step in array.strides]
        if array.size and any(
            n > 1 and a != b for n, a, b in zip(shape, strides, found, strict=True)
        ):
            cause = f"{name} has strides {found}, in elements, but must have {strides}."
            raise self._error(f"{cause} Use np.ascontiguousarray, or build with variable strides.")
        return [array.ctypes.data, *shape, *strides]

    def _error(self, message: str) -> InputError:
        return InputError(f"cannot call {self.function.name}: {message}")


def _describe(parameter: Parameter[Formula]) -> str:
    if parameter.shape is None:
        return parameter.dtype.value
    sizes = ("?" if isinstance(each, list) else str(each) for each in parameter.shape)
    return f"{parameter.dtype.value} [{', '.join(sizes)}]"


def _where(sizes: Mapping[str, int]) -> str:
    return f" Here {', '.join(f'{name} = {n}' for name, n in sizes.items())}." if sizes else ""


def overlap(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: Array) -> bool:
    """Whether some axis steps by less than the smaller ones span."""
    span = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and array.size:
            if step < span:
                return True
            span += step * (size - 1)
    return False
