"""Inputs as people have them: in files of several kinds, and not always of the model's dtypes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from treadle.data.arrays import read_arrays
from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.ir.interface import Interface
from treadle.ir.program import TensorInfo
from treadle.runtime.conversion import Converter, Strangers

#: Arrays by the name of their input. One that has no name is listed by its position.
Given: TypeAlias = Mapping[str | int, Array]


def read_given(arguments: Iterable[str] | None) -> Given:
    """Each argument is `FILE` or `NAME=FILE`."""
    given: dict[str | int, Array] = {}
    for position, argument in enumerate(arguments or ()):
        name, path = _split(argument)
        arrays = read_arrays(path)
        if name and len(arrays) != 1:
            raise InputError(
                f"{path} holds {len(arrays)} arrays, so it cannot be the input {name!r}",
                f"Leave out `{name}=` to use the names in the file.",
            )
        for own_name, array in arrays.items():
            key = name or own_name or position
            if key in given:
                raise InputError(f"input {key!r} is given twice", "Give it once.")
            given[key] = array
    return given


def fit(
    given: Given,
    inputs: Sequence[TensorInfo],
    interface: Interface | None = None,
    strangers: Strangers | None = None,
) -> tuple[dict[str, Array], list[str]]:
    """The arrays by name and in their inputs' dtypes, and a notice of each conversion.

    Strings become the interface's codes. Those that it lacks are added to `strangers`.
    """
    if interface:
        given = Converter(interface).with_codes(given, {} if strangers is None else strangers)
    arrays, notices = _by_name(given, [info.name for info in inputs]), []
    for info in inputs:
        array = arrays.get(info.name)
        if array is not None and array.dtype.name != info.dtype.numpy.name:
            arrays[info.name] = _converted(array, info)
            notices.append(
                f"Converted input {info.name!r} from {array.dtype.name} to {info.dtype.numpy.name}."
            )
    return arrays, notices


def _split(argument: str) -> tuple[str, Path]:
    """A name and a path may both hold `=`, so the file that exists decides."""
    cuts = [index for index, letter in enumerate(argument) if letter == "="]
    readings = [("", argument), *((argument[:cut], argument[cut + 1 :]) for cut in cuts)]
    # A shell expands `~` at the start of a word, but not always after `=`.
    readings = [(name, os.path.expanduser(path)) for name, path in readings]
    name, path = next((each for each in readings if os.path.exists(each[1])), readings[bool(cuts)])
    return name, Path(path)


def _by_name(given: Given, names: Sequence[str]) -> dict[str, Array]:
    if all(isinstance(key, str) for key in given):
        return {str(key): array for key, array in given.items()}
    pairs = list(zip(given, names, strict=False))
    if len(given) != len(names) or any(isinstance(key, str) and key != name for key, name in pairs):
        raise InputError(
            "an array has no name, and the files are not one for each input in order",
            f"Write -i NAME=FILE. The inputs are: {', '.join(map(repr, names)) or 'none'}",
        )
    return {name: given[key] for key, name in pairs}


def _converted(array: Array, info: TensorInfo) -> Array:
    """Floats may be rounded, but not to infinity. Any other value must stay as it is."""
    change = (
        f"input {info.name!r} is {array.dtype.name}, but the model takes {info.dtype.numpy.name}"
    )
    remedy = f"Save it as {info.dtype.numpy.name}."
    is_float = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
    if not is_float and array.dtype.kind not in "biu":
        raise InputError(change, remedy)
    with np.errstate(all="ignore"):
        result = array.astype(info.dtype.numpy)
        if is_float and info.dtype.is_float:
            changed = np.isfinite(array) & ~np.isfinite(result)
        else:
            # The way back finds lost digits, and the signs find a value that wrapped both ways.
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if changed.any():
        raise InputError(f"{change}, which cannot hold its value {array[changed][0]}", remedy)
    return result
