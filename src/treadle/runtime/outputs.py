"""Fills a caller's own arrays with a run's results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.ir.dtypes import Array
from treadle.ir.program import TensorInfo
from treadle.runtime.arguments import overlap, overlaps_itself
from treadle.runtime.device_array import DeviceArray
from treadle.runtime.dlpack import in_place


class Destinations:
    """All but the shapes are checked before the run. Nothing is written unless all is well."""

    def __init__(
        self, outputs: Sequence[TensorInfo], given: Mapping[str, Any], on_device: bool = False
    ) -> None:
        known = {info.name: info for info in outputs}
        listing = f"The model's outputs are {', '.join(map(repr, known))}."
        if not isinstance(given, Mapping):
            raise InputError(
                f"out must be a dict from name to array, not {type(given).__name__}. {listing}"
            )
        for name in given.keys() - known.keys():
            raise InputError(f"out has {name!r}, but the model has no such output. {listing}")
        self._arrays = {
            name: _writable(known[name], value, on_device) for name, value in given.items()
        }
        for (first, a), (second, b) in itertools.combinations(self._arrays.items(), 2):
            if _overlap(a, b):
                raise InputError(
                    f"out[{first!r}] and out[{second!r}] overlap. Give each memory of its own."
                )

    def fill(self, results: Mapping[str, Any], waits: bool = True) -> dict[str, Any]:
        """Unless it `waits`, copies on a GPU are only put on the results' stream."""
        for name, array in self._arrays.items():
            if array.shape != results[name].shape:
                raise InputError(
                    f"out[{name!r}] has shape {list(array.shape)}, but the output has shape "
                    f"{list(results[name].shape)} for these inputs. Give an array of that shape."
                )
        for name, array in self._arrays.items():
            if isinstance(array, DeviceArray):
                array.assign(results[name], waits)
            else:
                array[...] = results[name]
        return {**results, **self._arrays}


def _overlap(a: Array | DeviceArray, b: Array | DeviceArray) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and overlap(a, b)


def _writable(info: TensorInfo, value: Any, on_device: bool) -> Array | DeviceArray:
    what, dtype = f"out[{info.name!r}]", info.dtype.numpy
    array = value if on_device and isinstance(value, DeviceArray) else in_place(value, what)
    if array.dtype != dtype:
        raise InputError(f"{what} has dtype {array.dtype}. Give an array of {dtype.name}.")
    if isinstance(array, np.ndarray) and (not array.flags.writeable or overlaps_itself(array)):
        raise InputError(f"{what} is read-only, or its elements overlap. Give a copy of it.")
    return array
