"""Fills a caller's own arrays with a run's results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.ir.program import TensorInfo
from treadle.runtime.arguments import overlap, overlaps_itself
from treadle.runtime.dlpack import in_place


class Destinations:
    """All but the shapes are checked before the run. Nothing is written unless all is well."""

    def __init__(self, outputs: Sequence[TensorInfo], given: Mapping[str, Any]) -> None:
        known = {info.name: info for info in outputs}
        listing = f"The model's outputs are {', '.join(map(repr, known))}."
        if not isinstance(given, Mapping):
            raise InputError(
                f"out must be a dict from name to array, not {type(given).__name__}. {listing}"
            )
        for name in given.keys() - known.keys():
            raise InputError(f"out has {name!r}, but the model has no such output. {listing}")
        self._arrays = {name: _writable(known[name], value) for name, value in given.items()}
        for (first, a), (second, b) in itertools.combinations(self._arrays.items(), 2):
            if overlap(a, b):
                raise InputError(
                    f"out[{first!r}] and out[{second!r}] overlap. Give each memory of its own."
                )

    def fill(self, results: Mapping[str, Array]) -> dict[str, Array]:
        for name, array in self._arrays.items():
            if array.shape != results[name].shape:
                raise InputError(
                    f"out[{name!r}] has shape {list(array.shape)}, but the output has shape "
                    f"{list(results[name].shape)} for these inputs. Give an array of that shape."
                )
        for name, array in self._arrays.items():
            array[...] = results[name]
        return {**results, **self._arrays}


def _writable(info: TensorInfo, value: Any) -> Array:
    what, dtype = f"out[{info.name!r}]", info.dtype.numpy
    array = in_place(value, what)
    if array.dtype != dtype:
        raise InputError(f"{what} has dtype {array.dtype}. Give an array of {dtype.name}.")
    if not array.flags.writeable or overlaps_itself(array):
        raise InputError(f"{what} is read-only, or its elements overlap. Give a copy of it.")
    return array
